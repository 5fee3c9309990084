"""The range of a random variable, read from the transform that PyMC would give it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform, circular
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.xtensor import as_xtensor

from pymc_mee._distributions.families import family_of
from pymc_mee._graphs.ranges import Ends, image_of, support_of
from pymc_mee._graphs.tracing import UndrawnError, evaluate, trace
from pymc_mee._graphs.traversal import has_named_dims, plain
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

type Givens = dict[Variable, Array]

_ELEMENTWISE = ("log", "logodds", "interval", "circular")  # the transforms of `pymc.dims`
_OUTSIDE = np.logspace(-12, 12, 241)[:, None]  # distances past an end, at which to look for density


def support(rv: Variable, givens: Givens) -> list[Array] | None:
    """Return the ends of a continuous variable's range, or None if it is no known box."""
    if family_of(rv).is_unbounded:
        return [np.array(-np.inf), np.array(np.inf)]
    return None if (ends := support_of(rv)) is None else evaluate(ends, givens)


def check_transform(rv: Variable, transform: Transform | None) -> None:
    """Refuse a transform that constrains a variable beyond what its distribution shows."""
    if transform is not None and constrains(transform, rv):
        raise ModelError(
            f"The transform of '{rv.name}' ({transform.name}) constrains it beyond its "
            "distribution. Put the constraint in the prior instead: a truncated distribution for "
            "bounds; for an order, pt.sort of the variable or a cumulative sum of positive "
            "increments."
        )


def only_orders(transform: Transform | None, rv: Variable) -> bool:
    """Whether `transform` puts `rv` in order, and otherwise keeps it only within its own range."""
    *others, last = getattr(transform, "transform_list", [transform])
    return getattr(last, "name", None) == "ordered" and not any(constrains(x, rv) for x in others)


def constrains(transform: Transform, rv: Variable) -> bool:
    """Whether `transform` may keep `rv` from values that its distribution allows."""
    if not has_named_dims(rv):
        default = _default_transform(rv.owner.op, rv)
        if type(transform) is type(default) and _bounds_code(transform) == _bounds_code(default):
            return False
        return _cuts(image_of(transform, rv), rv)

    [drawn], dims = plain([rv]), rv.type.dims
    while isinstance(drawn.owner.op, DimShuffle):
        order, [drawn] = drawn.owner.op.new_order, drawn.owner.inputs
        dims = tuple(dims[order.index(axis)] for axis in range(drawn.ndim))
    if transform.name not in _ELEMENTWISE:
        default = _default_transform(drawn.owner.op, drawn)
        return transform.name != getattr(default, "name", None)
    if transform.name == "circular":
        return _cuts(image_of(circular, drawn), drawn)
    limits = (as_xtensor(pt.full(drawn.shape, end), dims=dims) for end in (-np.inf, np.inf))
    lower, upper = (transform.backward(limit).values for limit in limits)
    return _cuts((lower, upper), drawn)


def _cuts(allowed: Ends | None, rv: Variable) -> bool:
    """Whether `rv` may have some density outside the ends `allowed`."""
    if allowed is None:
        return True
    try:
        lower, upper = evaluate(allowed)
        if whole := support(rv, {}):
            return not np.all((lower <= whole[0]) & (upper >= whole[1]))
        distance = pt.dscalar()
        outside = [pt.full(rv.shape, end) for end in (lower - distance, upper + distance)]
        logps = [pm.logp(rv, value, warn_rvs=False) for value in outside]
        return bool(np.isfinite(trace(logps, [distance], is_log_density=True)(_OUTSIDE)).any())
    except (UndrawnError, NotImplementedError):
        return True


def _bounds_code(transform: Transform) -> object:
    """Return what tells a distribution's own interval from one with the user's bounds."""
    return getattr(getattr(transform, "args_fn", None), "__code__", None)
