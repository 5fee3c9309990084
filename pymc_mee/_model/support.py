"""The range of a random variable, read from the transform that PyMC would give it."""

import numpy as np
import pymc as pm
from pymc.dims.distributions.transforms import DimTransform
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import Transform
from pymc.pytensorf import rvs_in_graph
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import NormalRV

from pymc_mee._graphs.ranges import Ends, image_of, support_of
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

type Givens = dict[Variable, Array]

_UNBOUNDED = (pm.Normal, pm.MvNormal, pm.Laplace, pm.StudentT, pm.Cauchy, pm.Logistic, pm.Flat)


def support(rv: Variable, givens: Givens) -> list[Array] | None:
    """Return the ends of a continuous variable's range, or None if it is no known box."""
    if isinstance(rv.owner.op, _UNBOUNDED):
        return [np.array(-np.inf), np.array(np.inf)]
    return _values(support_of(rv), givens)


def check_transform(rv: Variable, transform: Transform | DimTransform | None) -> None:
    """Refuse a transform that constrains a variable beyond what its distribution shows."""
    if transform is None or is_default_transform(transform, rv):
        return
    if isinstance(transform, Transform) and not rvs_in_graph(rv.owner.inputs):
        allowed, whole = _values(image_of(transform, rv), {}), support(rv, {})
        if allowed and whole and np.all((allowed[0] <= whole[0]) & (allowed[1] >= whole[1])):
            return
    raise ModelError(
        f"The transform of '{rv.name}' ({transform.name}) constrains it beyond its distribution. "
        "Put the constraint in the prior instead: a truncated distribution for bounds; for an "
        "order, pt.sort of the variable or a cumulative sum of positive increments."
    )


def is_default_transform(transform: Transform | DimTransform, rv: Variable) -> bool:
    """Whether `transform` is the one that the variable's distribution brings."""
    if isinstance(transform, DimTransform):
        # These are fixed by each distribution's class, which the variable does not record.
        return not isinstance(getattr(rv.owner.op, "core_op", None), NormalRV)
    default = _default_transform(rv.owner.op, rv)
    return type(transform) is type(default) and _bounds_code(transform) == _bounds_code(default)


def _bounds_code(transform: Transform) -> object:
    """Return what tells a distribution's own interval from one with the user's bounds."""
    return getattr(getattr(transform, "args_fn", None), "__code__", None)


def _values(ends: Ends | None, givens: Givens) -> list[Array] | None:
    return None if ends is None else evaluate(ends, givens)
