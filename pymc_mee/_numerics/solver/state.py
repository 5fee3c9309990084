"""A solve's state as a few flat arrays, to be stored and resumed from."""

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
        layouts: dict[int, dict[str, Array]] = {}
        first = 0
        for factor, key, *padded in np.asarray(arrays["layout_index"], dtype=int):
            shape = [length for length in padded if length >= 0]
            values = arrays["layout_values"][first : (first := first + int(np.prod(shape)))]
            layouts.setdefault(factor, {})[_KEYS[key]] = np.array(values).reshape(shape)
        return Saved(arrays["multipliers"], arrays["linear_tilt"], list(layouts.values()))
