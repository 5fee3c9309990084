"""Gaussian mixtures, as proposals for importance sampling.

They are fitted to weighted points by expectation maximisation from k-means++ seeds. Each covariance
is shrunk towards the pooled one, the more so the fewer points it rests on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.factorizations import covariance_root, row_chunks
from pymc_mee._utils.typing import Array

_WIDE_SHARE = 0.12  # of each component is spread wider, to bound the weights in its tails
_EM_STEPS = 7
_WIDENING = 1.8  # over √d, which moves the wide part about one shell of typical radii outwards
_EMPTY, _FAINT = 1e-6, 1e-4  # a component's share of the mass, and a point's of the mean weight
_BORROWED = 1.5  # points for each dimension that the pooled covariance counts as
_THINNEST = 1e-8  # of the overall covariance, so that no component collapses on a point


class GaussianMixture(NamedTuple):
    """Weights (K,), means (K, d) and lower triangular roots of covariances (K, d, d)."""

    weights: Array
    means: Array
    roots: Array

    @staticmethod
    def blend(parts: Sequence[tuple[float, "GaussianMixture"]]) -> "GaussianMixture":
        scaled = [m._replace(weights=share * m.weights / m.weights.sum()) for share, m in parts]
        weights, means, roots = map(np.concatenate, zip(*scaled, strict=True))
        return GaussianMixture(weights / weights.sum(), means, roots)

    def is_proper(self, dimension: int) -> bool:
        """Say whether the arrays are what the class promises, but for the sum of the weights."""
        count = self.weights.size
        shapes = [(count,), (count, dimension), (count, dimension, dimension)]
        return bool(
            [field.shape for field in self] == shapes
            and all(np.isfinite(field).all() for field in self)
            and np.all(self.weights > 0)
            and np.all(np.einsum("kii->ki", self.roots) > 0)
            and not np.triu(self.roots, 1).any()
        )

    @property
    def _widening(self) -> float:
        return 1 + _WIDENING / np.sqrt(self.means.shape[1])

    def _terms(self, points: Array) -> tuple[Array, Array]:
        """Return each component's log weight and constant, and its squared distances (K, N)."""
        count, dimension = self.means.shape
        inverse = np.linalg.inv(self.roots)
        offsets = np.einsum("kij,kj->ki", inverse, self.means).reshape(-1, 1)
        distances = np.empty((count, len(points)))
        for rows in row_chunks(len(points), count * dimension, 256):
            whitened = inverse.reshape(-1, dimension) @ points[rows].T
            whitened -= offsets
            whitened = whitened.reshape(count, dimension, -1)
            distances[:, rows] = np.einsum("kdn,kdn->kn", whitened, whitened)
        log_det = np.log(np.einsum("kii->ki", self.roots)).sum(axis=1)
        constant = np.log(self.weights) - log_det - dimension / 2 * np.log(2 * np.pi)
        return constant[:, None], distances

    @property
    def split_weights(self) -> Array:
        """The weights of each component's narrow and wide part, in turn."""
        return np.outer(self.weights, [1 - _WIDE_SHARE, _WIDE_SHARE]).ravel()

    def shares(self, points: Array) -> tuple[Array, Array]:
        """Return each part's share of the density at points, and the log density."""
        constant, distances = self._terms(points)
        shrink, dimension = self._widening**-2, self.means.shape[1]
        parts = np.empty((2 * len(constant), len(points)))
        parts[::2] = constant + np.log1p(-_WIDE_SHARE) - 0.5 * distances
        wide = np.log(_WIDE_SHARE) + dimension / 2 * np.log(shrink)
        parts[1::2] = constant + wide - 0.5 * shrink * distances
        shares, log_density = _softmax(parts)
        return shares.T, log_density

    def log_density(self, points: Array) -> Array:
        chunks = np.array_split(points, 1 + len(points) // 2**11)
        return np.concatenate([self.shares(chunk)[1] for chunk in chunks])

    def place(self, picks: Array, normal: Array) -> Array:
        """Map standard normal points to draws from the parts `picks`."""
        points = normal * np.where(picks % 2, self._widening, 1.0)[:, None]
        for component, (mean, root) in enumerate(zip(self.means, self.roots, strict=True)):
            members = np.flatnonzero(picks // 2 == component)
            points[members] = mean + points[members] @ root.T
        return points

    def transform(self, choice: Array, normal: Array) -> Array:
        """Map uniform numbers, which pick the parts, and standard normal points to draws."""
        picks = np.searchsorted(np.cumsum(self.split_weights)[:-1], choice, side="right")
        return self.place(picks, normal)


def fit_mixture(
    points: Array, weights: Array, count: int, rng: np.random.Generator
) -> GaussianMixture:
    """Fit `count` components to points whose weights sum to 1, by expectation maximisation."""
    overall = _maximize(points, weights[None], None)
    if count == 1:
        return overall
    whitened = np.linalg.solve(overall.roots[0], (points - overall.means).T)
    distances, nearest, labels = np.ones(len(points)), np.full(len(points), np.inf), 0 * weights
    for label in range(count):  # seeds far from each other, as in k-means++
        chance = weights * distances + 1e-300
        seed = whitened[:, [rng.choice(len(points), p=chance / chance.sum())]]
        to_seed = np.sum((whitened - seed) ** 2, axis=0)
        labels = np.where(to_seed < nearest, label, labels)
        distances = nearest = np.minimum(nearest, to_seed)
    mixture = _maximize(points, weights * (labels == np.arange(count)[:, None]), overall)
    for _ in range(_EM_STEPS):
        constant, squared = mixture._terms(points)
        mixture = _maximize(points, weights * _softmax(constant - 0.5 * squared)[0], overall)
    return mixture


def _softmax(logs: Array) -> tuple[Array, Array]:
    """Return each row's share of the columns, in place of `logs`, and the log of their totals."""
    logs -= (top := logs.max(axis=0))
    shares = np.exp(np.maximum(logs, -300, out=logs), out=logs)  # subnormal numbers are slow
    shares /= (total := shares.sum(axis=0))
    return shares, top + np.log(total)


def _maximize(points: Array, shares: Array, overall: GaussianMixture | None) -> GaussianMixture:
    """Return the components that best fit points given their shares (K, N) of each."""
    shares = shares[shares.sum(axis=1) > _EMPTY]
    weights = shares.sum(axis=1)
    shares /= weights[:, None]
    means, dimension = shares @ points, points.shape[1]
    covariances = np.empty((len(means), dimension, dimension))
    for component, (mean, share) in enumerate(zip(means, shares, strict=True)):
        members = np.flatnonzero(share > _FAINT / len(points))
        centred = points.take(members, axis=0)
        centred -= mean
        centred *= np.sqrt(share[members, None])
        covariances[component] = centred.T @ centred
    if overall is not None:
        # A component with few points borrows the shape of the others.
        pooled = np.einsum("k,kij->ij", weights, covariances)
        borrowed = 1 / (1 + 1 / (_BORROWED * dimension * np.sum(shares**2, axis=1)[:, None, None]))
        floor = _THINNEST * overall.roots[0] @ overall.roots[0].T
        covariances = (1 - borrowed) * covariances + borrowed * pooled + floor
    roots = [covariance_root(covariance + 1e-24 * np.eye(dimension)) for covariance in covariances]
    return GaussianMixture(weights, means, np.array(roots))
