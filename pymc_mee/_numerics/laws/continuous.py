"""Continuous laws with independent entries and elementary tilts."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma, gammaln, polygamma, xlogy

from pymc_mee._numerics.laws.base import CubeMap, Tilted
from pymc_mee._numerics.laws.cube_maps import ProductMap, affine_map
from pymc_mee._numerics.laws.family import FamilyLaw, quietly
from pymc_mee._numerics.laws.line_map import LineMap
from pymc_mee._utils.typing import Array

_SYMMETRIC = np.array([-1.5, 0.0, 1.5])  # typical values that put the mode mid-axis


def _on_domain(inside: Array, log_mgf: Array, mean: Array, variance: Array) -> Tilted:
    if inside.all():
        return Tilted(log_mgf, mean, variance)
    moments = (np.where(inside, values, np.nan) for values in (mean, variance))
    return Tilted(np.where(inside, log_mgf, np.inf), *moments)


@cache
def _standard_normal() -> CubeMap:
    return LineMap(lambda z: -0.5 * (z * z + np.log(2 * np.pi)), -np.inf, np.inf, _SYMMETRIC)


class Normal(FamilyLaw):
    """The normal law."""

    def __init__(self, mu: ArrayLike, sigma: ArrayLike) -> None:
        mu, sigma = self._keep(mu, sigma)
        self._variance = sigma * sigma
        self._describe(mu, sigma, -np.inf, np.inf)

    @property
    def is_normal(self) -> Array:
        return self.scale > 0

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        mean, variance = eta * -self._variance, self._variance
        if variance.shape != mean.shape:
            variance = np.full(mean.shape, variance)
        return Tilted(-0.5 * eta * mean, mean, variance)

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        return self.center - eta * self._variance + self.scale * rng.standard_normal(eta.shape)

    def cube_map(self) -> CubeMap:
        parts = [(index, _standard_normal()) for index in np.arange(self.size)[:, None]]
        return affine_map(ProductMap(parts), self.center, self.scale)


class Gamma(FamilyLaw):
    """The gamma law, exponential where `alpha` is 1. Tilts must exceed −`rate`."""

    def __init__(self, alpha: ArrayLike, rate: ArrayLike) -> None:
        self._alpha, self._rate = alpha, rate = self._keep(alpha, rate)
        self._describe(alpha / rate, np.sqrt(alpha) / rate, 0.0, np.inf)

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        relative, rate = eta / self._rate, self._rate + eta
        log_mgf = self._alpha * (relative - np.log1p(relative))
        return _on_domain(rate > 0, log_mgf, -self.center * eta / rate, self._alpha / rate**2)

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        rate = self._rate + eta
        return rng.standard_gamma(self._alpha, eta.shape) / np.where(rate > 0, rate, np.nan)

    def _entry_map(self) -> CubeMap:
        (alpha,), (rate,) = self.parameters
        constant = np.log(rate) - gammaln(alpha)
        return LineMap(
            lambda x: xlogy(alpha - 1, rate * x) - rate * x + constant,
            0.0,
            np.inf,
            self._typical_values(),
        )


class Laplace(FamilyLaw):
    """The Laplace law of scale `b`. Tilts must lie within ±1 / `b`."""

    def __init__(self, mu: ArrayLike, b: ArrayLike) -> None:
        mu, self._b = self._keep(mu, b)
        self._describe(mu, np.sqrt(2) * self._b, -np.inf, np.inf)

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        u = eta * self._b
        rest = (1 - u) * (1 + u)
        variance = 2 * (1 + u * u) * (self._b / rest) ** 2
        return _on_domain(rest > 0, -np.log1p(-u * u), -2 * self._b * u / rest, variance)

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        u = eta * self._b
        u = np.where(np.abs(u) < 1, u, np.nan)
        up, down = rng.standard_exponential((2, *eta.shape))
        return self.center + self._b * (up / (1 + u) - down / (1 - u))

    def _entry_map(self) -> CubeMap:
        standard = LineMap(lambda z: -np.abs(z) - np.log(2), -np.inf, np.inf, _SYMMETRIC)
        return affine_map(standard, *self.parameters)


class LogGamma(FamilyLaw):
    """The logarithm of a unit-rate gamma variable. Tilts must lie below `alpha`.

    The Gumbel, Moyal and logistic laws are affine images and sums of it.
    """

    def __init__(self, alpha: ArrayLike) -> None:
        (self._alpha,) = self._keep(alpha)
        self._describe(digamma(self._alpha), np.sqrt(polygamma(1, self._alpha)), -np.inf, np.inf)

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        inside = eta < self._alpha
        shape = np.where(inside, self._alpha - eta, 1.0)
        log_mgf = gammaln(shape) - gammaln(self._alpha) + eta * self.center
        return _on_domain(inside, log_mgf, digamma(shape) - self.center, polygamma(1, shape))

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        # Through shape + 1, so that a shape near zero does not underflow.
        shape = np.where(eta < self._alpha, self._alpha - eta, np.nan)
        return np.log(rng.standard_gamma(shape + 1)) - rng.standard_exponential(eta.shape) / shape
