"""A solve's state as a few flat arrays, to be stored and resumed from.

Arrays that come back may have been edited, rounded or made for another model. They are only read
here. `warm_start` and `Integrator.vetted` then keep what cannot change the result.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pymc_mee._utils.typing import Array

# Stored by position, so new keys go at the end.
_KEYS = (
    *("lower", "width", "seed_and_size"),
    *("fitted_weights", "fitted_means", "fitted_roots"),
    *("defensive_weights", "defensive_means", "defensive_roots"),
    *("stride", "cube", "log_weight", "knots", "levels"),
    *("bounds", "seal"),
)


class Saved(NamedTuple):
    """λ, the linear term's tilt, and the layout of each factor's nodes."""

    multipliers: Array
    linear_tilt: Array
    layouts: Sequence[dict[str, Array]]

    def to_arrays(self) -> dict[str, Array]:
        """Flatten. Each row of ``layout_index`` is a factor, a key and a shape padded with −1."""
        index, values = [], [np.zeros(0)]
        for factor, layout in enumerate(self.layouts):
            for key, array in layout.items():
                index.append([factor, _KEYS.index(key), *array.shape, *[-1] * (3 - array.ndim)])
                values.append(array.ravel())
        return {
            "multipliers": self.multipliers,
            "linear_tilt": self.linear_tilt,
            "layout_index": np.array(index, dtype=np.int64).reshape(-1, 5),
            "layout_values": np.concatenate(values),
        }

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> "Saved":
        """Read what can be read. An array that is missing or not finite comes back empty."""
        multipliers, tilt, index, values = (
            np.asarray(arrays.get(name, ()), dtype=float)
            for name in ("multipliers", "linear_tilt", "layout_index", "layout_values")
        )
        return Saved(_finite_vector(multipliers), _finite_vector(tilt), _layouts(index, values))


def _finite_vector(array: Array) -> Array:
    return array if array.ndim == 1 and np.isfinite(array).all() else np.zeros(0)


def _layouts(index: Array, values: Array) -> list[dict[str, Array]]:
    """Return each factor's layout, or none at all if the index does not match the values."""
    if index.shape[1:] != (5,) or not np.all((index == np.round(index)) & (index >= -1)):
        return []
    sizes = np.abs(index[:, 2:]).prod(axis=1)
    if (sizes.sum(),) != values.shape or np.any(index[:, 1] >= len(_KEYS)):
        return []
    layouts: dict[int, dict[str, Array]] = {}
    pieces = np.split(values, np.cumsum(sizes, dtype=int))
    for (factor, key, *padded), piece in zip(index.astype(int), pieces, strict=False):
        shape = [length for length in padded if length >= 0]
        layouts.setdefault(factor, {})[_KEYS[key]] = piece.reshape(shape).copy()
    return list(layouts.values())
