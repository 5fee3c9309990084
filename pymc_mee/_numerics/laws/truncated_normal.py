"""The normal law between two ends, accurate in far tails and on narrow intervals.

In units of σ and measured from its mode, the tilted density is exp(−slope·d − d²/2) on an interval
that holds d = 0. The slope is zero unless the mode sits on an end.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri, roots_legendre

from pymc_mee._numerics.laws.base import CubeMap, Tilted
from pymc_mee._numerics.laws.family import FamilyLaw, quietly
from pymc_mee._numerics.laws.line_map import LineMap
from pymc_mee._numerics.laws.uniform import Uniform
from pymc_mee._utils.typing import Array

_NODES, _WEIGHTS = roots_legendre(28)
_DEPTH = 42.0  # the density is dropped where its log has fallen by this much
_ROOT_TAU = np.sqrt(2 * np.pi)


def _mirrored(slope: Array, low: Array, high: Array) -> tuple[Array, Array, Array, Array, Array]:
    """Mirror to slope ≥ 0. Return the sign, the new arguments, and where Φ keeps its digits."""
    flip = slope < 0
    low, high = np.where(flip, -high, low), np.where(flip, -low, high)
    slope = np.abs(slope)
    high = np.minimum(high, 2 * _DEPTH / (slope + np.hypot(slope, np.sqrt(2 * _DEPTH))))
    low = np.maximum(low, -np.sqrt(2 * _DEPTH))
    return np.where(flip, -1.0, 1.0), slope, low, high, (slope < 3) & (high - low > 0.5)


def _moments(slope: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Return the log integral, the mean and the variance of d."""
    sign, slope, low, high, regular = _mirrored(slope, low, high)
    a, b = slope + low, slope + high
    mass = ndtr(-a) - ndtr(-b)
    at_a, at_b = (np.exp(-0.5 * end * end) / (_ROOT_TAU * mass) for end in (a, b))
    log_integral = np.log(_ROOT_TAU * mass) + 0.5 * slope * slope
    mean = at_a - at_b - slope
    variance = 1 + a * at_a - b * at_b - (at_a - at_b) ** 2

    # Elsewhere those differences cancel, while a Gauss rule is exact to rounding.
    rest = ~regular
    if rest.any():
        slope, low, half = slope[rest], low[rest], 0.5 * (high - low)[rest]
        sums = np.zeros((3, len(slope)))
        for node, weight in zip(1 + _NODES, _WEIGHTS, strict=True):
            d = low + half * node
            sums += np.outer([1, node, node * node], weight * np.exp(-d * (slope + 0.5 * d)))
        first, second = sums[1:] / sums[0]
        log_integral[rest] = np.log(half * sums[0])
        mean[rest], variance[rest] = low + half * first, half * half * (second - first * first)
    return log_integral, sign * mean, variance


class TruncatedNormal(FamilyLaw):
    """A normal law cut to (`lower`, `upper`). Either end may be infinite."""

    @quietly
    def __init__(self, mu: ArrayLike, sigma: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> None:
        mu, sigma, lower, upper = np.broadcast_arrays(*self._keep(mu, sigma, lower, upper))
        self._mode, self._sigma = np.clip(mu, lower, upper), sigma
        self._slope, self._low, self._high = (
            difference / sigma
            for difference in (self._mode - mu, lower - self._mode, upper - self._mode)
        )
        self._log_integral, self._mean, variance = _moments(self._slope, self._low, self._high)
        self._describe(self._mode + sigma * self._mean, sigma * np.sqrt(variance), lower, upper)

    def _from_mode(self, eta: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        """Return how far the tilt moves the mode, and the density as seen from there."""
        slope = self._slope + eta * self._sigma
        move = np.clip(-slope, self._low, self._high)
        return move, (slope + move, self._low - move, self._high - move)

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        move, density = self._from_mode(eta)
        log_integral, mean, variance = _moments(*density)
        offset = move - self._mean
        at_mode = -move * (self._slope + 0.5 * move) - eta * self._sigma * offset
        return Tilted(
            at_mode + (log_integral - self._log_integral),
            self._sigma * (offset + mean),
            self._sigma**2 * variance,
        )

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        move, density = self._from_mode(eta)
        sign, slope, low, high, regular = map(np.ravel, _mirrored(*density))
        above, beyond = ndtr(-slope - low), ndtr(-slope - high)
        d = -ndtri(beyond + rng.random(len(slope)) * (above - beyond)) - slope
        # Elsewhere d²/2 is small, so rejection from a tilted uniform law accepts most proposals.
        pending = np.flatnonzero(~regular)
        while len(pending):
            d[pending] = Uniform(low[pending], high[pending]).draw(slope[pending], rng)
            pending = pending[0.5 * d[pending] ** 2 > rng.standard_exponential(len(pending))]
        values = self._mode + self._sigma * move + self._sigma * (sign * d).reshape(eta.shape)
        return np.clip(values, self.lower, self.upper)

    def _entry_map(self) -> CubeMap:
        def log_density(x: Array) -> Array:
            d = (x - self._mode) / self._sigma
            return -d * (self._slope + 0.5 * d) - self._log_integral - np.log(self._sigma)

        return LineMap(log_density, self.lower[0], self.upper[0], self._typical_values())
