"""The ends of a random variable's range, read from a transform."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.mixture import _BaseMixtureRV
from pymc.distributions.transforms import _default_transform
from pytensor.graph.basic import Variable

type Ends = tuple[Variable, Variable]


def support_of(rv: Variable) -> Ends | None:
    """Return the ends of a scalar distribution, if its default transform shows any."""
    op = rv.owner.op
    if getattr(op, "ndim_supp", None) != 0:
        return None
    if not isinstance(op, _BaseMixtureRV):
        return image_of(_default_transform(op, rv), rv)
    components = rv.owner.inputs[2:]
    ranges = [ends for component in components if (ends := support_of(component))]
    if len(ranges) < len(components):
        return None
    lower, upper = (pt.stack(pt.broadcast_arrays(*ends), -1) for ends in zip(*ranges, strict=True))
    if len(components) == 1:  # they lie along its last axis
        lower, upper = (pt.atleast_1d(end[..., 0]) for end in (lower, upper))
    return lower.min(axis=-1), upper.max(axis=-1)


def image_of(transform: Any, rv: Variable) -> Ends | None:
    """Return the ends that an elementwise transform keeps `rv` between."""
    if transform is None or transform.ndim_supp != 0:
        return None
    if transform.name == "circular":
        return pt.constant(-np.pi), pt.constant(np.pi)
    ends = [transform.backward(pt.constant(end), *rv.owner.inputs) for end in (-np.inf, np.inf)]
    return pt.minimum(*ends), pt.maximum(*ends)
