"""The coordinates in which scales are sought, and their priors there."""

from collections.abc import Collection

import numpy as np

from pymc_mee._model.description import Description, Scales
from pymc_mee._model.layout import Layout
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

MAX_SCALES = 200
_LARGEST_LOG = 150.0  # of a scale or its inverse: the square of a product of two is still a float


class ScaleSpace:
    """The flat scales as a point: log |value| for an entry of one sign, and otherwise the value.

    The variables `positive` are kept above zero, whatever their priors allow.
    """

    def __init__(self, description: Description, positive: Collection[str] = ()) -> None:
        self._scales = scales = description.scales
        self.layout = layout = Layout({k: x.shape for k, x in scales.items()}, description.axes)
        if layout.size > MAX_SCALES:
            raise ModelError(
                f"{', '.join(map(repr, scales))} hold {layout.size} unknown scales, past the "
                f"limit of {MAX_SCALES}. Share scales between entries, or give them as numbers."
            )
        least = {k: np.maximum(x.lower, 0) if k in positive else x.lower for k, x in scales.items()}
        self.least = layout.join(least)
        self.most = layout.join({name: x.upper for name, x in scales.items()})
        self.is_log = (self.least >= 0) | (self.most <= 0)
        self._sign = np.where(self.most <= 0, -1.0, 1.0)
        self.lower, self.upper = np.sort(self.point(np.array([self.least, self.most])), axis=0)

        initial = layout.join({name: x.initial for name, x in scales.items()})
        # Zero is often the centre of a prior, and as often where a spread vanishes or is flat.
        is_inside = (initial != 0) & (initial > self.least)
        self.center = self.point(np.where(is_inside, initial, np.minimum(1, self.most / 2)))

    @np.errstate(divide="ignore")
    def point(self, values: Array) -> Array:
        """Return the coordinates of flat values, along the last axis."""
        logs = np.clip(np.log(np.abs(values)), -_LARGEST_LOG, _LARGEST_LOG)
        return np.where(self.is_log, logs, values)

    def values(self, point: Array) -> Array:
        """Return the flat values at any coordinates, held within their bounds."""
        magnitudes = np.exp(np.clip(point, -_LARGEST_LOG, _LARGEST_LOG))
        return np.clip(np.where(self.is_log, self._sign * magnitudes, point), self.least, self.most)

    def slopes(self, point: Array) -> Array:
        """Return the derivative of each value in its coordinate."""
        return np.where(self.is_log, self.values(point), 1.0)

    def scales(self, point: Array) -> Scales:
        return self.layout.split(self.values(point))

    def moved(self, point: Array, entry: int, step: float) -> Array:
        """Return the point after a step along one entry, as far as its bounds allow."""
        moved = point.copy()
        moved[entry] = np.clip(point[entry] + step, self.lower[entry], self.upper[entry])
        return moved

    def log_prior(self, points: Array) -> Array:
        """Return the priors' log density in these coordinates, for each row of `points`."""
        values, spans = self.values(points), self.layout.slices
        densities = (x.log_prior(values[:, spans[name]]) for name, x in self._scales.items())
        return sum(densities) + points @ self.is_log
