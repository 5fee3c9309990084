"""The scales' priors as a density of the logarithms of their spreads.

That is p(u) / |d log spread / du| for each coordinate u, which is the same whether a model puts
its prior on an sd, a variance, a precision or any other function of them.
"""

import numpy as np

from pymc_mee._fitting.rescaling import Rescaling
from pymc_mee._utils.typing import Array

_CONSTANT = 1e-7  # the relative change in a slope that is only the rounding of its differences
_SHIFTS = np.array([-8.0, -4, 0, 4, 8])  # in units: far enough to show a density that diverges
_LEGIBLE = 1e-10  # the least slope, per unit, that its difference gives to a few digits
_MOST_RETREATS = 10  # halvings of the shifts


class SpreadPrior:
    """The log density, up to a constant, at each row of points of a `ScaleSpace`.

    The coordinate itself stands in where there is no one spread, as for a correlation, and where
    the density has no mode because it diverges on a floor, as for s in √(s² + 1).
    """

    def __init__(self, rescaling: Rescaling) -> None:
        self._rescaling = rescaling
        self._bent = [entry for entry in range(len(rescaling.start)) if self._is_bent(entry)]

    def __call__(self, points: Array) -> Array:
        density = self._rescaling.space.log_prior(points)
        for entry in self._bent:
            slopes = self._slopes(entry, points)
            density -= np.log(np.where(slopes > 0, slopes, np.inf))
        return density

    def _slopes(self, entry: int, points: Array) -> Array:
        return np.array([self._rescaling.log_spread_slope(entry, x) for x in points[:, entry]])

    def _points(self, entry: int, steps: Array) -> Array:
        rescaling = self._rescaling
        return np.array([rescaling.space.moved(rescaling.start, entry, step) for step in steps])

    def _is_bent(self, entry: int) -> bool:
        rescaling, space = self._rescaling, self._rescaling.space
        if not rescaling.may_bend(entry):
            return False
        # About the prior's centre as well as the data's, since the mode lies between them.
        ends = sorted([rescaling.start[entry], space.center[entry]])
        steps = np.array(ends)[(_SHIFTS > 0).astype(int)] - rescaling.start[entry]
        steps += _SHIFTS * rescaling.unit[entry]
        slopes = self._slopes(entry, self._points(entry, steps[::2]))
        if np.ptp(slopes) <= _CONSTANT * slopes.max():
            return False
        # Where a spread is infinite, or level to rounding, no slope can be read: come nearer.
        for _ in range(_MOST_RETREATS):
            points = self._points(entry, steps)
            slopes = self._slopes(entry, points)
            if not (lost := slopes[[0, -1]] * rescaling.unit[entry] < _LEGIBLE).any():
                break
            steps[lost[(_SHIFTS > 0).astype(int)]] /= 2
        density = space.log_prior(points) - np.log(slopes)
        outer, inner = [0, -1], [1, -2]
        is_floor = (slopes[outer] <= slopes[inner] / np.e) & (slopes[outer] < slopes.max() / np.e)
        return not np.any(is_floor & ~(density[outer] < density[inner] + 1))
