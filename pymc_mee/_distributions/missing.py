"""Stand-ins for the NaN predictors and noise parameters that go with missing observations."""

from collections.abc import Mapping

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Constant, Variable
from pytensor.scalar import IsNan

from pymc_mee._graphs.traversal import is_elementwise, rebuild, sources
from pymc_mee._utils.typing import Array


def fill_noise(noise: Variable, missing: Array) -> Variable:
    """Give a distribution's parameters their median where they and the data are both NaN."""
    gaps = gaps_under(noise) if missing.any() else {}
    own = {x: v for x, v in gaps.items() if v.shape == missing.shape and missing[np.isnan(v)].all()}
    return _filled(noise, own)


def differentiable(mu: Variable) -> Variable:
    """Return `mu` with the same values, and a gradient that its NaN entries do not spoil."""
    if not (gaps := gaps_under(mu)):
        return mu
    filled = _filled(mu, gaps)
    return disconnected_grad(mu) + (filled - disconnected_grad(filled))


def gaps_under(tensor: Variable) -> dict[Variable, Array]:
    """Return the data under `tensor` that are NaN in part."""
    gaps = {}
    for x in sources([tensor]):
        if isinstance(x, Constant | SharedVariable):
            values = x.data if isinstance(x, Constant) else x.get_value(borrow=True)
            is_float = isinstance(values, np.ndarray) and values.dtype.kind == "f"
            if is_float and 0 < np.isnan(values).sum() < values.size:
                gaps[x] = values
    return gaps


def _filled(tensor: Variable, gaps: Mapping[Variable, Array]) -> Variable:
    def replace(old: Variable, new: Variable) -> Variable:
        if (values := gaps.get(old)) is None:
            return old if old.owner and is_elementwise(old.owner, IsNan) else new
        return old.type.make_constant(np.where(np.isnan(values), np.nanmedian(values), values))

    return rebuild([tensor], replace)[tensor]
