"""The ends of a random variable's range, read from a transform."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pytensor.graph.basic import Variable

type Ends = tuple[Variable, Variable]


def support_of(rv: Variable) -> Ends | None:
    """Return the ends of a scalar distribution, if its default transform shows any."""
    op = rv.owner.op
    return image_of(_default_transform(op, rv), rv) if getattr(op, "ndim_supp", None) == 0 else None


def image_of(transform: Any, rv: Variable) -> Ends | None:
    """Return the ends that an elementwise transform keeps `rv` between."""
    if transform is None or transform.ndim_supp != 0:
        return None
    if transform.name == "circular":
        return pt.constant(-np.pi), pt.constant(np.pi)
    ends = [transform.backward(pt.constant(end), *rv.owner.inputs) for end in (-np.inf, np.inf)]
    return pt.minimum(*ends), pt.maximum(*ends)
