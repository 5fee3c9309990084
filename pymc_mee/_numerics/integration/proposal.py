"""The density that particles are proposed from, on normal scores.

It is a defensive mixture, (1 − s) q_fitted + s q_fallback. The fitted part is a Gaussian mixture
behind a warp of each axis, whose intricacy is chosen by the likelihood of held-out points.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from pymc_mee._numerics.integration.mixture import GaussianMixture, fit_mixture
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import effective_size

_WORTHWHILE = 0.03  # the gain in held-out log density for which a proposal may be more intricate
_WARP_WORTHWHILE = 5 * _WORTHWHILE  # as a warp roughens the integrand, which Sobol points feel
_TRAINING = 0.7  # the share of the mass that is not held out
_COUNTS, _POINTS_A_MEAN = (4, 12, 36), 8  # of components, and the points that each coordinate needs
_BEYOND, _MOST_BEYOND = 8, 0.1  # the points, and at most the mass, past a warp's last knot
_POINTS_A_KNOT, _KNOTS = 5, (5, 48)  # on each axis; more knots would follow the sample's noise
_INFLATION = 0.3  # over d, of the fitted sds: too wide costs less than too narrow


class Warp(NamedTuple):
    """A piecewise linear map of each axis that takes its `knots` to common `levels`."""

    knots: Array  # (d, K), increasing along each row
    levels: Array  # (K,)

    @staticmethod
    def identity(dimension: int) -> "Warp":
        levels = np.array([-1.0, 1.0])
        return Warp(np.tile(levels, (dimension, 1)), levels)

    @staticmethod
    def normalizing(points: Array, weights: Array) -> "Warp":
        """Return the warp that makes each weighted marginal about standard normal."""
        size = effective_size(weights)
        reach = -special.ndtri(min(_BEYOND / size, _MOST_BEYOND))
        count = int(np.clip(size / _POINTS_A_KNOT / points.shape[1], *_KNOTS))
        levels = np.linspace(-reach, reach, count)
        knots = np.quantile(
            points, special.ndtr(levels), axis=0, weights=weights, method="inverted_cdf"
        ).T
        slope = (knots[:, -1:] - knots[:, :1] + 1e-9) / (2 * reach)
        knots = knots + 1e-4 * slope * levels  # parts knots that coincide
        ends = knots[:, :1] - slope, knots[:, -1:] + slope
        return Warp(np.hstack([ends[0], knots, ends[1]]), np.r_[-reach - 1, levels, reach + 1])

    def is_proper(self, dimension: int) -> bool:
        """Say whether the arrays describe an increasing map of each axis."""
        if self.levels.ndim != 1 or self.knots.shape != (dimension, len(self.levels)):
            return False
        rises = np.diff(np.vstack(self))
        return bool(rises.size and np.all((rises > 0) & (rises < np.inf)))

    def forward(self, points: Array) -> tuple[Array, Array]:
        """Return the warped points, and the log of the map's Jacobian."""
        return _piecewise(points, self.knots, np.broadcast_to(self.levels, self.knots.shape))

    def backward(self, warped: Array) -> Array:
        return _piecewise(warped, np.broadcast_to(self.levels, self.knots.shape), self.knots)[0]


class Proposal(NamedTuple):
    """A mixture fitted to P* behind a warp, with a share of plain components to fall back on."""

    warp: Warp
    fitted: GaussianMixture
    fallback: GaussianMixture
    share: float  # of the fallback

    def log_density(self, points: Array) -> Array:
        warped, log_jacobian = self.warp.forward(points)
        return np.logaddexp(
            np.log1p(-self.share) + self.fitted.log_density(warped) + log_jacobian,
            np.log(self.share) + self.fallback.log_density(points),
        )

    def transform(self, uniform: Array) -> Array:
        """Map uniform points (N, 1 + d) to draws; the first column picks the component."""
        choice, plain = uniform[:, 0], uniform[:, 0] < self.share
        normal = special.ndtri(np.clip(uniform[:, 1:], 1e-16, 1 - 1e-16))
        points = np.empty(normal.shape)
        points[plain] = self.fallback.transform(choice[plain] / self.share, normal[plain])
        choice = (choice[~plain] - self.share) / (1 - self.share)
        points[~plain] = self.warp.backward(self.fitted.transform(choice, normal[~plain]))
        return points

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return self.transform(rng.random((count, 1 + len(self.warp.knots))))


def fit_proposal(
    points: Array, weights: Array, rng: np.random.Generator, simple: bool
) -> tuple[Warp, GaussianMixture]:
    """Fit a warp and as many components as improve the likelihood of held-out points.

    The warp follows what each axis does alone, such as several modes, which would otherwise need
    a component for each combination. A `simple` proposal is one Gaussian, with no search.
    """
    dimension = points.shape[1]
    held_out = np.cumsum(weights) > _TRAINING  # not at random, as neighbours may share a chain
    training = points[~held_out], weights[~held_out] / weights[~held_out].sum()

    def score(warp: Warp, count: int) -> float:
        mixture = fit_mixture(warp.forward(training[0])[0], training[1], count, rng)
        warped, log_jacobian = warp.forward(points[held_out])
        log_density = mixture.log_density(warped) + log_jacobian
        return float(np.average(log_density, weights=weights[held_out]))

    def best_count(warp: Warp) -> tuple[float, int]:
        chosen, best = 1, score(warp, 1)
        for count in _COUNTS:
            affordable = _POINTS_A_MEAN * dimension * count < effective_size(weights)
            if not affordable or not (scored := score(warp, count)) > best + _WORTHWHILE:
                break
            chosen, best = count, scored
        return best, chosen

    warp, count = Warp.identity(dimension), 1
    if not simple and held_out.sum() > dimension < (~held_out).sum():
        plain, count = best_count(warp)
        warped, warped_count = best_count(Warp.normalizing(*training))
        if warped > plain + _WARP_WORTHWHILE:
            warp, count = Warp.normalizing(points, weights), warped_count
    fitted = fit_mixture(warp.forward(points)[0], weights, count, rng)
    return warp, fitted._replace(roots=fitted.roots * (1 + _INFLATION / dimension))


def _piecewise(points: Array, sources: Array, targets: Array) -> tuple[Array, Array]:
    """Interpolate each column, continuing the end pieces, and sum the logs of the slopes."""
    slopes = np.diff(targets) / np.diff(sources)
    offsets = targets[:, :-1] - slopes * sources[:, :-1]
    if slopes.shape[1] == 1:
        return points * slopes[:, 0] + offsets[:, 0], np.full(len(points), np.log(slopes).sum())
    mapped, log_jacobian = np.empty(points.shape[::-1]), np.zeros(len(points))
    for axis, column in enumerate(np.ascontiguousarray(points.T)):
        piece = np.searchsorted(sources[axis, 1:-1], column)
        mapped[axis] = column * slopes[axis, piece] + offsets[axis, piece]
        log_jacobian += np.log(slopes[axis])[piece]
    return mapped.T, log_jacobian
