"""What makes bounds on noise valid, and what to tell the user where they are not."""

from typing import Any

import numpy as np

from pymc_mee._utils.typing import Array, Label

NOISE_RULE = (
    "`noise` must be a half-width of at least 0, or bounds with lower < upper of which at most "
    "one is infinite"
)


def valid_noise(lower: Any, upper: Any) -> Any:
    """Tell, for arrays or tensors, where `NOISE_RULE` holds."""
    exact = (abs(lower) <= 0) & (abs(upper) <= 0)
    return (exact | (lower < upper)) & ((abs(lower) < np.inf) | (abs(upper) < np.inf))


def noise_fault(lower: Array, upper: Array, label: Label) -> str | None:
    """Say what is wrong with the first invalid pair of flat bounds, as a predicate of the noise."""
    lower, upper = np.broadcast_arrays(*np.atleast_1d(lower, upper))
    if (valid := valid_noise(lower, upper)).all():
        return None
    first = int(valid.argmin())
    low, high, at = lower[first], upper[first], f" at {label(first)}" if len(valid) > 1 else ""
    if np.isnan(low) or np.isnan(high):
        return f"is NaN{at}. Give a number."
    if low > high and low == -high:
        return f"is negative ({high:g}){at}. Give a half-width of at least 0."
    if low >= high:
        return (
            f"has reversed or empty bounds ({low:g}, {high:g}){at}. A tuple bounds observed − mu, "
            "so give lower < upper, as in (-0.1, 0.2), or 0 for an exact balance."
        )
    return (
        f"is infinite on both sides{at}, so the observation says nothing. Give a finite end, or "
        "mark the observation as missing with NaN."
    )
