"""Discrete laws with independent entries."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaln, expit, gammaln, xlog1py, xlogy

from pymc_mee._numerics.laws.base import CubeMap, Tilted
from pymc_mee._numerics.laws.discrete_maps import EQUAL_LOG_MASS, CountMap, DiscreteMap
from pymc_mee._numerics.laws.family import FamilyLaw, quietly
from pymc_mee._utils.typing import Array

_COUNTABLE = 1e18  # the Poisson generator's limit, where the spread is 1e-9 of the mean
_DROWNED = 1e-7  # of the mean: a smaller point keeps under nine digits as an offset from it


class Binomial(FamilyLaw):
    """The binomial law, Bernoulli's where `n` is 1."""

    @quietly
    def __init__(self, n: ArrayLike, p: ArrayLike) -> None:
        self._n, self._p = n, p = self._keep(n, p)
        self._log_p, self._log_q = np.log(p), np.log1p(-p)
        self._describe(n * p, np.sqrt(n * p * (1 - p)), n * (p == 1), n * (p > 0))

    @property
    def log_volume(self) -> Array:
        return np.broadcast_to(np.log(2) * ((self._n == 1) & (self._p == 0.5)), self.size)

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        p, q = self._p, 1 - self._p
        odds = self._log_p - self._log_q - eta
        success, failure = expit(odds), expit(-odds)
        log_mgf = np.logaddexp(self._log_p - eta * q, self._log_q + eta * p)
        mean = success * q - failure * p
        return Tilted(self._n * log_mgf, self._n * mean, self._n * success * failure)

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        success = expit(self._log_p - self._log_q - eta)
        counts = rng.binomial(self._n.astype(np.int64), np.nan_to_num(success))
        return np.where(np.isnan(success), np.nan, counts)

    def _entry_map(self) -> CubeMap:
        (n,), (p,) = self.parameters

        def log_mass(k: Array) -> Array:
            ways = -np.log1p(n) - betaln(k + 1, n - k + 1)
            return np.where((k < 0) | (k > n), -np.inf, ways + xlogy(k, p) + xlog1py(n - k, -p))

        return CountMap(log_mass, self.lower[0], self.upper[0], self._typical_values())


class Poisson(FamilyLaw):
    """The Poisson law."""

    def __init__(self, mu: ArrayLike) -> None:
        (self._mu,) = self._keep(mu)
        self._describe(self._mu, np.sqrt(self._mu), 0.0, np.where(self._mu > 0, np.inf, 0.0))

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        eta = np.where(self._mu > 0, eta, 0.0)
        change = np.expm1(-eta)
        return Tilted(self._mu * (change + eta), self._mu * change, self._mu * np.exp(-eta))

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        rate = self.tilt(eta).variance
        countable = rate < _COUNTABLE
        return np.where(countable, rng.poisson(np.where(countable, rate, 0.0)), rate)

    def _entry_map(self) -> CubeMap:
        (mu,) = self._mu
        return CountMap(
            lambda k: np.where(k < 0, -np.inf, xlogy(k, mu) - mu - gammaln(k + 1)),
            0.0,
            self.upper[0],
            self._typical_values(),
        )


class FiniteSupport(FamilyLaw):
    """A law on real points ``(size, count)``, in any order, with weights that may be zero.

    Its `center` is the mean, unless that dwarfs most of the mass.
    """

    @quietly
    def __init__(self, points: ArrayLike, weights: ArrayLike = 1.0) -> None:
        self._keep(np.atleast_2d(np.asarray(points)), weights)
        rows = 1 if not any(values.strides[0] for values in self.parameters) else None
        # Points run along the first axis, so that sums over them add whole rows.
        points, weights = (np.ascontiguousarray(values[:rows].T) for values in self.parameters)
        weights = weights / weights.sum(0)
        used = weights > 0
        lower = points.min(0, where=used, initial=np.inf)
        upper = points.max(0, where=used, initial=-np.inf)
        center = lower + (weights * (points - lower)).sum(0)
        scale = np.sqrt((weights * np.where(used, points - center, 0.0) ** 2).sum(0))
        # Measured from a mean that a few huge points set, the others would lose their digits.
        drowned = (points != 0) & (np.abs(points) < _DROWNED * np.abs(center))
        center = np.where((weights * drowned).sum(0) > 0.5, np.clip(0, lower, upper), center)
        self._points, self._log_weights = points, np.log(weights)
        self._offsets = np.where(used, points - center, 0.0)
        self._describe(center, scale, lower, upper)

    @property
    def log_volume(self) -> Array:
        log_count = np.log((self._log_weights > -np.inf).sum(0))
        is_uniform = self._log_weights.max(0) + log_count < EQUAL_LOG_MASS
        return np.broadcast_to(np.where(is_uniform, log_count, 0.0), self.size)

    def _tilted_weights(self, eta: Array) -> tuple[Array, Array]:
        """Return weights ``(..., count, size)`` whose largest is 1, and the log of their scale."""
        exponent = self._log_weights - eta[..., None, :] * self._offsets
        top = exponent.max(-2, keepdims=True)
        exponent -= top
        return np.exp(exponent, out=exponent), top[..., 0, :]

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        weights, top = self._tilted_weights(eta)
        total = weights.sum(-2)
        mean = (weights * self._offsets).sum(-2) / total
        weights *= (self._offsets - mean[..., None, :]) ** 2
        return Tilted(top + np.log(total), mean, weights.sum(-2) / total)

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        distinct = eta[tuple(slice(None if step else 1) for step in eta.strides[:-1])]
        cumulative = self._tilted_weights(distinct)[0].cumsum(-2)
        level = rng.random(eta.shape) * cumulative[..., -1, :]
        picked = np.zeros(eta.shape, dtype=np.intp)
        for step in np.moveaxis(cumulative, -2, 0)[:-1]:
            picked += level >= step
        values = self._points[picked, np.arange(self._points.shape[1])]
        return np.where(np.isnan(level), np.nan, values)

    def _entry_map(self) -> CubeMap:
        order = np.argsort(self._points[:, 0])
        return DiscreteMap(self._points[order], self._log_weights[order, 0])
