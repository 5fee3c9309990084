"""The values of a distribution's parameters: laid out flat, and checked."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from pymc_mee._utils.axes import Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.indexing import compact
from pymc_mee._utils.typing import Array, Label

# What a parameter must be, in words and as a test.
type Requirement = tuple[str, Callable[[Array], Array]]
FINITE: Requirement = ("finite", np.isfinite)
NUMBER: Requirement = ("a number", lambda x: ~np.isnan(x))
POSITIVE: Requirement = ("positive and finite", lambda x: (x > 0) & (x < np.inf))
RATE: Requirement = ("finite and not negative", lambda x: (x >= 0) & (x < np.inf))
COUNT: Requirement = ("a whole number, not negative", lambda x: (x >= 0) & (x % 1 == 0))
PROBABILITY: Requirement = ("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
INCREASING: Requirement = ("increase along its last axis", lambda x: (np.diff(x) > 0).all(axis=-1))


def flatten(values: Array, shape: Shape, subject: str, core: int = 0) -> Array:
    """Broadcast all but the last `core` axes to `shape` and flatten them, copying no scalar."""
    values = np.asarray(values, dtype=float)
    tail = values.shape[values.ndim - core :]
    try:
        return np.broadcast_to(values, shape + tail).reshape(math.prod(shape), *tail)
    except ValueError:
        raise ModelError(
            f"{subject} has shape {values.shape[: values.ndim - core]} where {shape} is needed. "
            "Give it one value, or one for each entry."
        ) from None


def check_parameters(
    flat: dict[str, Array],
    rules: Mapping[str, Requirement],
    subject: str,
    label: Label,
    may_meet: bool = False,
) -> None:
    """Refuse flat parameters that break their rules, or bounds that are out of order."""

    def place(failed: Array) -> str:
        return f" at {label(int(failed.argmax()))}" if len(failed) > 1 else ""

    for name, (wanted, holds) in rules.items():
        if (failed := ~holds(compact(flat[name]))).any():
            found = flat[name][failed.argmax()]
            shown = f"{found:g}" if np.ndim(found) == 0 else found
            raise ModelError(f"{subject} has {name} = {shown}{place(failed)}. Make it {wanted}.")
    if "lower" in flat:
        lower, upper = flat["lower"], flat["upper"]
        if (
            failed := (np.greater if may_meet else np.greater_equal)(*map(compact, (lower, upper)))
        ).any():
            at = failed.argmax()
            raise ModelError(
                f"{subject} has reversed or empty bounds ({lower[at]:g}, {upper[at]:g})"
                f"{place(failed)}. Give lower < upper."
            )
