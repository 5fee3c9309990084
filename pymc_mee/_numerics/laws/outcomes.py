"""Likelihoods that are no mean plus noise: the law of an outcome y, given a predictor m.

m is chosen so that the loss ℓ(m) = log p(y | best m) − log p(y | m), half the deviance, is convex.
It is the argument of the link, where the model has one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from pymc_mee._numerics.laws.links import Link, Logit, LogitBeta, LogOfGamma, Loss, Probit
from pymc_mee._utils.indexing import select
from pymc_mee._utils.matrices import runs
from pymc_mee._utils.typing import Array

_RUN = 2**13  # rows
_TRACE = 1e-9  # stands for a count of 0 where there is no link, and so keeps the mean in range
_ASIDE = 1e-4  # a distance at which that barrier changes the slope of ℓ by only 1e-5
_STARTS = np.sinh(np.linspace(-6, 6, 241))  # arguments among which a link is inverted
_LARGEST_RATE = 1e15  # from which counts are drawn: they stay whole numbers in floating point


@dataclass(frozen=True)
class Outcome(ABC):
    """Observations `y`, NaN where there is none, and arrays that broadcast with them.

    Methods give inf or NaN where m is out of range, and leave NumPy's warnings to the caller.
    """

    y: Array
    is_discrete: ClassVar[bool] = True

    @abstractmethod
    def loss(self, m: Array) -> Loss:
        """Return ℓ."""

    @abstractmethod
    def log_peak(self) -> Array:
        """Return log p(y | m) + ℓ(m), which is the same for every m."""

    @abstractmethod
    def start(self) -> Array:
        """Return a finite m that suits each observation by itself."""

    @abstractmethod
    def mean(self, m: Array) -> Array:
        """Return the expected outcome."""

    @abstractmethod
    def draw(self, m: Array, rng: np.random.Generator) -> Array:
        """Draw an outcome for each m."""

    @abstractmethod
    def is_possible(self) -> Array:
        """Return whether each y lies in the support."""

    def information(self, m: Array) -> Any:
        """Return the expected curvature of ℓ, or None where the observed one is as good a guide."""
        return None

    def unit(self, m: Array) -> Any:
        """Return a change in m over which the curvature of ℓ may change by its own size."""
        return 1.0

    def at_least(self, limit: Array, m: Array) -> tuple[Link, Array, Any]:
        """Return a law, z and dz/dm, such that P(Y ≥ limit) is its tail beyond z that m raises."""
        raise NotImplementedError

    @property
    def shows_dispersion(self) -> bool:
        """Whether the size of the deviance says how well the model fits, as a class's does not."""
        return True

    @property
    def width(self) -> int:
        """The number of entries of m that belong to one observation."""
        return 1

    def observing(self, y: Array) -> Self:
        """Return the same law with other observations."""
        return replace(self, y=y)

    def take(self, index: Array) -> Self:
        """Return the law of some entries of a flat outcome."""
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        for name, part in parts.items():
            if isinstance(part, np.ndarray | Outcome):
                parts[name] = part.take(index) if isinstance(part, Outcome) else select(part, index)
        return type(self)(**parts)


def is_count(y: Array) -> Array:
    return (y >= 0) & (y == np.floor(y))


def count_loss(count: Array, mean: Array) -> Loss:
    """Return half a Poisson's deviance, as a function of its mean."""
    count = np.maximum(count, _TRACE)
    ratio = np.where(mean > 0, count / mean, np.inf)
    return Loss(mean - count + count * np.log(ratio), 1 - ratio, ratio / mean)


def _counts(rate: Array, rng: np.random.Generator) -> Array:
    known = np.clip(np.nan_to_num(rate), 0, _LARGEST_RATE)
    return np.where(np.isnan(rate), np.nan, rng.poisson(known))


@dataclass(frozen=True)
class Counts(Outcome):
    """Poisson, with the mean exp(m)."""

    @cached_property
    def _log_y(self) -> Array:
        return np.log(np.where(self.y > 0, self.y, 1))

    def loss(self, m: Array) -> Loss:
        mean = np.exp(m)
        slope = mean - self.y
        return Loss(slope + self.y * (self._log_y - m), slope, mean)

    def log_peak(self) -> Array:
        return self.y * (self._log_y - 1) - special.gammaln(self.y + 1)

    def start(self) -> Array:
        return np.log(self.y + 0.5)

    def mean(self, m: Array) -> Array:
        return np.exp(m)

    def draw(self, m: Array, rng: np.random.Generator) -> Array:
        return _counts(self.mean(m), rng)

    def is_possible(self) -> Array:
        return is_count(self.y)

    def at_least(self, limit: Array, m: Array) -> tuple[Link, Array, Any]:
        return LogOfGamma(limit), m, 1.0


@dataclass(frozen=True)
class LinklessCounts(Counts):
    """Poisson, with the mean m."""

    def loss(self, m: Array) -> Loss:
        return count_loss(self.y, m)

    def start(self) -> Array:
        return self.y + 0.5

    def mean(self, m: Array) -> Array:
        return m

    def information(self, m: Array) -> Any:
        return 1 / m

    def unit(self, m: Array) -> Any:
        return np.abs(m)


@dataclass(frozen=True)
class DarkCounts(LinklessCounts):
    """The same where the priors keep m from falling below 0, though it may vanish in rounding.

    The barrier of a count of 0 then stands aside, or it would fight the priors over dark regions.
    """

    @cached_property
    def _shift(self) -> Array:
        return _ASIDE * (self.y == 0)

    def loss(self, m: Array) -> Loss:
        value, slope, curvature = super().loss(m + self._shift)
        return Loss(value - self._shift, slope, curvature)

    def information(self, m: Array) -> Any:
        return super().information(m + self._shift)

    def unit(self, m: Array) -> Any:
        return super().unit(m + self._shift)


@dataclass(frozen=True)
class DispersedCounts(Counts):
    """Negative binomial, with the mean μ = exp(m) and the variance μ + μ² / `alpha`."""

    alpha: Array

    def loss(self, m: Array) -> Loss:
        y, alpha, mean = self.y, self.alpha, np.exp(m)
        value = y * (self._log_y - m) + (y + alpha) * np.log1p((mean - y) / (y + alpha))
        share = alpha / (alpha + mean)
        return Loss(value, (mean - y) * share, mean * share * (y + alpha) / (alpha + mean))

    def log_peak(self) -> Array:
        y, alpha = self.y, self.alpha
        ways = -special.betaln(alpha, y + 1) - np.log(y + alpha)
        return ways + y * (self._log_y - np.log(y + alpha)) - alpha * np.log1p(y / alpha)

    def draw(self, m: Array, rng: np.random.Generator) -> Array:
        rate = np.exp(m) / self.alpha
        return _counts(rate * rng.standard_gamma(np.nan_to_num(self.alpha), rate.shape), rng)

    def at_least(self, limit: Array, m: Array) -> tuple[Link, Array, Any]:
        return LogitBeta(limit, self.alpha), m - np.log(self.alpha), 1.0


@dataclass(frozen=True)
class Trials(Outcome):
    """Binomial, with the probability F(m) for the distribution function of `link`, or else m."""

    n: Array
    link: Link | None

    @cached_property
    def _saturated(self) -> Any:
        if not np.any((self.y > 0) & (self.y < self.n)):
            return 0.0
        share = self.y / np.maximum(self.n, 1)
        return special.xlogy(self.y, share) + special.xlog1py(self.n - self.y, -share)

    def loss(self, m: Array) -> Loss:
        y, n = self.y, self.n
        if self.link is None:
            hits, misses = count_loss(y, n * m), count_loss(n - y, n * (1 - m))
            slope, curvature = hits.slope - misses.slope, hits.curvature + misses.curvature
            return Loss(hits.value + misses.value, n * slope, n * n * curvature)
        if isinstance(self.link, Logit):
            return self._logit_loss(m)
        value, slope, curvature = (
            np.where(y > 0, y * hit, 0) + np.where(y < n, (n - y) * miss, 0)
            for hit, miss in zip(self.link.tail(m, True), self.link.tail(m, False), strict=True)
        )
        return Loss(value + self._saturated, slope, curvature)

    def _logit_loss(self, m: Array) -> Loss:
        """Work with the less likely side, so that nothing cancels, in runs that stay in cache."""
        value, slope, curvature = np.empty((3, len(m)))
        for rows in runs(len(m), _RUN):
            own, n = m[rows], self.n[rows]
            odds = np.exp(-(size := np.abs(own)))
            count = n * ~np.signbit(own) - self.y[rows]  # on that side; negative for successes
            rare = odds / (total := 1 + odds)
            np.add(n * np.log(total), size * np.abs(count), out=value[rows])
            rare *= n
            np.subtract(count, np.copysign(rare, own), out=slope[rows])
            np.divide(rare, total, out=curvature[rows])
        value += self._saturated
        return Loss(value, slope, curvature)

    def log_peak(self) -> Array:
        ways = -np.log1p(self.n) - special.betaln(self.y + 1, self.n - self.y + 1)
        return ways + self._saturated

    def start(self) -> Array:
        share = (self.y + 0.5) / (self.n + 1)
        return share if self.link is None else self.link.quantile(share)

    def _probability(self, m: Array) -> Array:
        return m if self.link is None else np.exp(self.link.log_cdf(m))

    def mean(self, m: Array) -> Array:
        return self.n * self._probability(m)

    def draw(self, m: Array, rng: np.random.Generator) -> Array:
        n, p = np.nan_to_num(self.n).astype(int), np.clip(self._probability(m), 0, 1)
        return np.where(np.isnan(p + self.n), np.nan, rng.binomial(n, np.nan_to_num(p)))

    def is_possible(self) -> Array:
        return is_count(self.y) & (self.y <= self.n)

    def information(self, m: Array) -> Any:
        return np.maximum(self.n, _TRACE) / (m * (1 - m)) if self.link is None else None

    def unit(self, m: Array) -> Any:
        return np.abs(m * (1 - m)) if self.link is None else 1.0

    def at_least(self, limit: Array, m: Array) -> tuple[Link, Array, Any]:
        return LogitBeta(limit, self.n - limit + 1), m, 1.0

    @property
    def shows_dispersion(self) -> bool:
        return bool(np.any(self.n > 1))


@dataclass(frozen=True)
class Amounts(Outcome):
    """Gamma of shape `alpha`, with the mean exp(m)."""

    alpha: Array
    is_discrete: ClassVar[bool] = False

    def loss(self, m: Array) -> Loss:
        log_ratio = np.log(self.y) - m
        excess = np.expm1(log_ratio)
        value = self.alpha * (excess - log_ratio)
        return Loss(value, -self.alpha * excess, self.alpha * np.exp(log_ratio))

    def log_peak(self) -> Array:
        return self.alpha * (np.log(self.alpha) - 1) - special.gammaln(self.alpha) - np.log(self.y)

    def start(self) -> Array:
        # Not log y, which has a long tail where the shape is small.
        known = self.y[self.y > 0]
        return np.log(self.y + (np.median(known) if known.size else 0) / (1 + self.alpha))

    def mean(self, m: Array) -> Array:
        return np.exp(m)

    def draw(self, m: Array, rng: np.random.Generator) -> Array:
        scale = np.maximum(self.mean(m), 0) / self.alpha
        return scale * rng.standard_gamma(np.nan_to_num(self.alpha), scale.shape)

    def is_possible(self) -> Array:
        return self.y > 0

    def information(self, m: Array) -> Any:
        return self.alpha / self.unit(m) ** 2

    def at_least(self, limit: Array, m: Array) -> tuple[Link, Array, Any]:
        return LogOfGamma(self.alpha), np.log(limit * self.alpha) - m, -1.0


@dataclass(frozen=True)
class AmountsByRate(Amounts):
    """Gamma of shape `alpha`, with the mean 1 / m."""

    def loss(self, m: Array) -> Loss:
        value, slope, curvature = count_loss(self.alpha, (rate := self.alpha * self.y) * m)
        return Loss(value, slope * rate, curvature * rate**2)

    def start(self) -> Array:
        return np.exp(-super().start())

    def mean(self, m: Array) -> Array:
        return 1 / m

    def unit(self, m: Array) -> Any:
        return np.abs(m)


@dataclass(frozen=True)
class Readings(Outcome):
    """Normal about m or, with `is_log`, lognormal."""

    sigma: Array
    is_log: bool
    is_discrete: ClassVar[bool] = False

    def _on_line(self, y: Array) -> Array:
        return np.log(y) if self.is_log else y

    def loss(self, m: Array) -> Loss:
        z = (m - self.start()) / self.sigma
        return Loss(z * z / 2, z / self.sigma, np.ones_like(z) / self.sigma**2)

    def log_peak(self) -> Array:
        return -np.log(np.sqrt(2 * np.pi) * self.sigma) - self.is_log * self.start()

    def start(self) -> Array:
        return self._on_line(self.y)

    def mean(self, m: Array) -> Array:
        return np.exp(m + self.sigma**2 / 2) if self.is_log else m

    def draw(self, m: Array, rng: np.random.Generator) -> Array:
        values = m + self.sigma * rng.standard_normal(m.shape)
        return np.exp(values) if self.is_log else values

    def is_possible(self) -> Array:
        return np.isfinite(self.start())

    def unit(self, m: Array) -> Any:
        return self.sigma

    def at_least(self, limit: Array, m: Array) -> tuple[Link, Array, Any]:
        return Probit(), (m - self._on_line(limit)) / self.sigma, 1 / self.sigma


@dataclass(frozen=True)
class Linked(Outcome):
    """An outcome whose own predictor is a monotone function of m, which `link` gives with slopes.

    ℓ need not be convex in m, so its curvature is the expected one, as in Fisher's scoring.
    """

    whole: Outcome
    link: Callable[[Array], tuple[Array, Array]]

    def loss(self, m: Array) -> Loss:
        inner, rate = self.link(m)
        value, slope, curvature = self.whole.loss(inner)
        information = self.whole.information(inner)
        curvature = curvature if information is None else information
        return Loss(value, slope * rate, curvature * rate**2)

    def log_peak(self) -> Array:
        return self.whole.log_peak()

    def start(self) -> Array:
        values = self.link(_STARTS)[0]
        order = np.argsort(values)
        return np.interp(self.whole.start(), values[order], _STARTS[order], 0, 0)

    def mean(self, m: Array) -> Array:
        return self.whole.mean(self.link(m)[0])

    def draw(self, m: Array, rng: np.random.Generator) -> Array:
        return self.whole.draw(self.link(m)[0], rng)

    def is_possible(self) -> Array:
        return self.whole.is_possible()

    def unit(self, m: Array) -> Any:
        return np.maximum(np.abs(m), 1)

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.whole.is_discrete

    @property
    def shows_dispersion(self) -> bool:
        return self.whole.shows_dispersion

    def observing(self, y: Array) -> Self:
        return replace(self, y=y, whole=self.whole.observing(y))


@dataclass(frozen=True)
class Censored(Outcome):
    """An outcome that is recorded as the limit which it passes. Its `mean` is that of `whole`."""

    whole: Outcome
    lower: Array
    upper: Array

    @cached_property
    def _is_cut(self) -> Array:
        return (self.y <= self.lower) | (self.y >= self.upper)

    def loss(self, m: Array) -> Loss:
        rows = np.flatnonzero(self._is_cut)
        whole, is_high = self.whole.take(rows), self.y[rows] >= self.upper[rows]
        law, z, rate = whole.at_least(whole.y + (whole.is_discrete & ~is_high), m[rows])
        tail, loss = law.tail(z, is_high == (rate > 0)), self.whole.loss(m)
        for order, (every, cut) in enumerate(zip(loss, tail, strict=True)):
            every[rows] = cut * rate**order
        return loss

    def log_peak(self) -> Array:
        return np.where(self._is_cut, 0, self.whole.log_peak())

    def start(self) -> Array:
        return self.whole.start()

    def mean(self, m: Array) -> Array:
        return self.whole.mean(m)

    def draw(self, m: Array, rng: np.random.Generator) -> Array:
        return np.clip(self.whole.draw(m, rng), self.lower, self.upper)

    def is_possible(self) -> Array:
        return self.whole.is_possible() & (self.lower <= self.y) & (self.y <= self.upper)

    def unit(self, m: Array) -> Any:
        return self.whole.unit(m)

    def observing(self, y: Array) -> Self:
        return replace(self, y=y, whole=self.whole.observing(y))
