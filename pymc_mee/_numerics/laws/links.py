"""Standard laws on the line, whose distribution functions are inverse links and censored tails.

Each has a log-concave density f, so that −log of the probability of any interval is convex in a
shift of that interval (Pratt, 1981).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pymc_mee._utils.typing import Array

_UNDERFLOW = 1e-290  # a probability below which its logarithm is taken from the tail's asymptote


class Loss(NamedTuple):
    """ℓ(m) and its first two derivatives."""

    value: Array
    slope: Array
    curvature: Array


class Link(ABC):
    """The law of a standard error ε."""

    @abstractmethod
    def density(self, z: Array) -> Loss:
        """Return −log f and its derivatives."""

    @abstractmethod
    def log_cdf(self, z: Array) -> Array:
        """Return log P(ε ≤ z)."""

    def log_sf(self, z: Array) -> Array:
        """Return log P(ε > z)."""
        return self.log_cdf(-z)

    @abstractmethod
    def quantile(self, probability: Array) -> Array:
        """Return the inverse of the distribution function."""

    def interval(self, lower: Any, upper: Any) -> Loss:
        """Return −log P(lower < ε ≤ upper), with its derivatives in a shift of both ends."""
        below = self.log_cdf(lower)
        is_high = below > -np.log(2)
        whole = np.where(is_high, self.log_sf(lower), self.log_cdf(upper))
        log_mass = whole + np.log(-np.expm1(np.where(is_high, self.log_sf(upper), below) - whole))
        slope, bend = np.zeros((2, *log_mass.shape))
        for sign, end in ((1, lower), (-1, upper)):
            density = self.density(end)
            ratio = np.exp(-density.value - log_mass)
            counts = np.isfinite(end) & (ratio > 0)
            slope += np.where(counts, sign * ratio, 0)
            bend += np.where(counts, sign * ratio * density.slope, 0)
        return Loss(-log_mass, slope, slope**2 - bend)

    def tail(self, z: Array, is_below: Any) -> Loss:
        """Return −log P(ε ≤ z) where `is_below`, and elsewhere −log P(ε > z)."""
        log_mass, density = np.where(is_below, self.log_cdf(z), self.log_sf(z)), self.density(z)
        slope = np.where(is_below, -1, 1) * np.exp(-density.value - log_mass)
        return Loss(-log_mass, slope, np.where(slope == 0, 0, slope * (slope - density.slope)))


@dataclass(frozen=True)
class Probit(Link):
    """The normal law."""

    def density(self, z: Array) -> Loss:
        return Loss((z * z + np.log(2 * np.pi)) / 2, z, np.ones_like(z))

    def log_cdf(self, z: Array) -> Array:
        return special.log_ndtr(z)

    def quantile(self, probability: Array) -> Array:
        return special.ndtri(probability)


@dataclass(frozen=True)
class LogitBeta(Link):
    """The log odds of a beta variable."""

    a: Any
    b: Any

    def density(self, z: Array) -> Loss:
        a, b, p, q = self.a, self.b, special.expit(z), special.expit(-z)
        value = special.betaln(a, b) - a * special.log_expit(z) - b * special.log_expit(-z)
        return Loss(value, b * p - a * q, (a + b) * p * q)

    def log_cdf(self, z: Array) -> Array:
        return _log_of(special.betainc(self.a, self.b, special.expit(z)), self, z)

    def log_sf(self, z: Array) -> Array:
        return LogitBeta(self.b, self.a).log_cdf(-z)

    def quantile(self, probability: Array) -> Array:
        return special.logit(special.betaincinv(self.a, self.b, probability))


@dataclass(frozen=True)
class Logit(Link):
    """The logistic law."""

    def density(self, z: Array) -> Loss:
        return LogitBeta(1.0, 1.0).density(z)

    def log_cdf(self, z: Array) -> Array:
        return special.log_expit(z)

    def quantile(self, probability: Array) -> Array:
        return np.log(probability / (1 - probability))


@dataclass(frozen=True)
class LogOfGamma(Link):
    """The logarithm of a unit-rate gamma variable. A shape of 1 gives the cloglog link."""

    shape: Any = 1.0

    def density(self, z: Array) -> Loss:
        x = np.exp(z)
        return Loss(x - self.shape * z + special.gammaln(self.shape), x - self.shape, x)

    def log_cdf(self, z: Array) -> Array:
        return _log_of(special.gammainc(self.shape, np.exp(z)), self, z)

    def log_sf(self, z: Array) -> Array:
        return _log_of(special.gammaincc(self.shape, np.exp(z)), self, z)

    def quantile(self, probability: Array) -> Array:
        return np.log(special.gammaincinv(self.shape, probability))


@dataclass(frozen=True)
class LogLog(Link):
    """The mirror image of the cloglog link, as in the chance exp(−hazard) of surviving."""

    def density(self, z: Array) -> Loss:
        value, slope, curvature = LogOfGamma().density(-z)
        return Loss(value, -slope, curvature)

    def log_cdf(self, z: Array) -> Array:
        return -np.exp(-z)

    def log_sf(self, z: Array) -> Array:
        return LogOfGamma().log_cdf(-z)

    def quantile(self, probability: Array) -> Array:
        return -np.log(-np.log(probability))


def _log_of(tail: Array, law: Link, z: Array) -> Array:
    """Return the logarithm of a tail's probability. Far out it is f / |(log f)′|."""
    if np.all(tail > _UNDERFLOW):
        return np.log(tail)
    value, slope, _ = law.density(z)
    asymptote = np.where(np.isinf(z), -np.inf, -value - np.log(np.abs(slope)))
    return np.where(tail > _UNDERFLOW, np.log(tail), asymptote)
