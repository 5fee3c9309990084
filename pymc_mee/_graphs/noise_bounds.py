"""Noise that is written as half-widths or as bounds."""

from typing import Any

import numpy as np

from pymc_mee._graphs.traversal import is_distribution
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.user_data import as_numbers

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
