"""Noise that is written as half-widths or as bounds, and the order of its entries."""

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pymc_mee._graphs.traversal import is_distribution, sources
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import Aligned
from pymc_mee._utils.user_data import as_array, as_numbers, as_vector, check_aligned, labels_of

_KINDS = "a half-width, 0, a tuple (lower, upper) or an unnamed `.dist()` of PyMC"


def is_mixed(noise: Any) -> bool:
    """Whether `noise` is a list with an entry for each observation that is not just a number."""
    return isinstance(noise, list) and any(
        isinstance(x, tuple) or is_distribution(x) for x in noise
    )


def bounds_of(noise: Any, subject: str) -> tuple[Any, Any]:
    """Return the ends, arrays or tensors, of noise given by half-widths or by bounds."""
    if noise is None or isinstance(noise, str | bool | type) or hasattr(noise, "rvs"):
        raise ModelError(f"{subject} is {noise!r}. Give {_KINDS}.")
    if is_mixed(noise):
        ends = zip(*(bounds_of(entry, subject) for entry in noise), strict=True)
        lower, upper = (as_numbers(list(end), subject) for end in ends)
        return lower, upper
    if not isinstance(noise, tuple):
        half_width = as_numbers(noise, subject)
        return -half_width, half_width
    if len(noise) != 2:
        raise ModelError(
            f"{subject} is a tuple of length {len(noise)}, but a tuple means (lower, upper). Give "
            "half-widths as a list."
        )
    lower, upper = (
        as_numbers(default if end is None else end, subject)
        for end, default in zip(noise, (-np.inf, np.inf), strict=True)
    )
    return lower, upper


def align_noise(
    noise: Any,
    align: Callable[[Any], Aligned],
    subject: str,
    beside: tuple[Any, Aligned] | None = None,
) -> Any:
    """Put labelled noise, or each of its ends, in the order of the observations.

    What has no labels could follow either order, so it is refused next to anything that moved.
    That includes the observations, if they are passed `beside` it as given and as aligned.
    """
    ends = [(end, align(end)) for end in (noise if isinstance(noise, tuple) else [noise])]
    parts = [beside, *ends] if beside else ends
    by_position = [as_vector(given) for given, aligned in parts if not aligned.by_label]
    for first, second in combinations(map(labels_of, by_position), 2):
        check_aligned(second, first, f"{subject} has entries that", "those beside them")
    # The order in which a dict of noise was typed says nothing about the observations.
    moved = [x.moved and not isinstance(given, Mapping) for given, x in ends]
    if (any(moved) or (beside and beside[1].moved)) and any(map(_varies, by_position)):
        raise ModelError(
            f"{subject} and its observations mix entries that were reordered by their labels with "
            "entries that have none, as in a list or inside a `.dist()`, and so could follow "
            "either order. Reorder the labelled ones first, with `.loc`, or label them all: "
            "half-widths as a Series, and in `reweight` laws as "
            "`sigma.map(lambda s: pm.Normal.dist(0, s))`."
        )
    values = [x.values for _, x in ends]
    values = [x.tolist() if getattr(x, "dtype", None) == np.dtype(object) else x for x in values]
    return tuple(values) if isinstance(noise, tuple) else values[0]


def _varies(entries: Any) -> bool:
    """Whether the order of the entries may matter."""
    if is_mixed(entries):
        return any(entry != entries[0] for entry in entries)
    if not isinstance(entries, Variable):
        return len(pd.unique(as_array(entries, "The noise").ravel())) > 1
    inputs = [x for x in sources([entries]) if x.owner is None and isinstance(x, TensorVariable)]
    data = (x.get_value(borrow=True) if hasattr(x, "get_value") else x.data for x in inputs)
    return entries.ndim > 0 and any(map(_varies, data))
