"""Outcomes that are one of several classes, with an order or without."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from pymc_mee._numerics.laws.links import Link, Loss
from pymc_mee._numerics.laws.outcomes import Outcome, Trials, count_loss, is_count
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array


@dataclass(frozen=True)
class Ranks(Outcome):
    """The number of `cutpoints`, on their last axis, that lie below m plus an error of `link`."""

    cutpoints: Array
    link: Link

    @cached_property
    def _ends(self) -> tuple[Array, Array]:
        edges = _edges(self.cutpoints)
        rows, rank = np.arange(len(self.y)), np.nan_to_num(self.y).astype(int)
        return edges[rows, rank] + 0 * self.y, edges[rows, rank + 1] + 0 * self.y

    def loss(self, m: Array) -> Loss:
        value, slope, curvature = self.link.interval(*(end - m for end in self._ends))
        return Loss(value, -slope, curvature)

    def log_peak(self) -> Array:
        return np.zeros(len(self.y))

    def start(self) -> Array:
        return np.clip(self._ends, self.cutpoints[:, 0] - 1, self.cutpoints[:, -1] + 1).mean(axis=0)

    def mean(self, m: Array) -> Array:
        return np.exp(self.link.log_sf(self.cutpoints - m[..., None])).sum(axis=-1)

    def draw(self, m: Array, rng: np.random.Generator) -> Array:
        latent = m + self.link.quantile(rng.random(m.shape))
        return np.where(np.isnan(m), np.nan, (self.cutpoints < latent[..., None]).sum(axis=-1))

    def is_possible(self) -> Array:
        return is_count(self.y) & (self.y <= self.cutpoints.shape[-1])

    @property
    def shows_dispersion(self) -> bool:
        return False


@dataclass(frozen=True)
class _Tallies(Outcome):
    """Multinomial counts `y`, with the classes on the last axis, out of `n`. m is flat."""

    n: Array

    @abstractmethod
    def _shares(self, m: Array) -> Array:
        """Return the probability of each class."""

    @cached_property
    def _saturated(self) -> Array:
        return special.xlogy(self.y, self.y / np.maximum(self.n, 1)[:, None]).sum(axis=-1)

    def log_peak(self) -> Array:
        ways = special.gammaln(self.n + 1) - special.gammaln(self.y + 1).sum(axis=-1)
        return np.repeat((ways + self._saturated) / self.width, self.width)

    def mean(self, m: Array) -> Array:
        return self.n[..., None] * self._shares(m)

    def draw(self, m: Array, rng: np.random.Generator) -> Array:
        p, n = self._shares(m), np.nan_to_num(self.n).astype(int)
        known = np.nan_to_num(p / np.maximum(p.sum(axis=-1, keepdims=True), 1))
        return np.where(np.isnan(p), np.nan, rng.multinomial(n, known))

    def is_possible(self) -> Array:
        return is_count(self.y).all(axis=-1) & (self.y.sum(axis=-1) == self.n)

    @property
    def shows_dispersion(self) -> bool:
        return bool(np.any(self.n > 1))

    def take(self, index: Array) -> Self:
        first = index[:: self.width]
        if not np.array_equal(index, (first[:, None] + np.arange(self.width)).ravel()):
            raise ModelError(
                "In a nonlinear model of choices, all classes must depend on shared parameters. "
                "Give the classes that are fixed a parameter, or merge them."
            )
        return super().take(first // self.width)


@dataclass(frozen=True)
class Choices(_Tallies):
    """Tallies for which m holds the log odds of every pair of classes j < k.

    In those the Hessian is diagonal:
    diag(p) − p pᵀ = Σ pⱼ pₖ (eⱼ − eₖ)(eⱼ − eₖ)ᵀ. The pairs of one observation share its loss.
    """

    @property
    def width(self) -> int:
        return self.y.shape[-1] * (self.y.shape[-1] - 1) // 2

    def _log_shares(self, m: Array) -> Array:
        against_first = m.reshape(*m.shape[:-1], -1, self.width)[..., : self.y.shape[-1] - 1]
        logits = np.concatenate([np.zeros_like(against_first[..., :1]), -against_first], axis=-1)
        return special.log_softmax(logits, axis=-1)

    def loss(self, m: Array) -> Loss:
        y, (j, k) = self.y, np.triu_indices(self.y.shape[-1], 1)
        p = np.exp(log_p := self._log_shares(m))
        value = (self._saturated - np.sum(y * log_p, axis=-1)) / self.width
        slope = p[:, j] * y[:, k] - p[:, k] * y[:, j]
        curvature = self.n[:, None] * p[:, j] * p[:, k]
        return Loss(np.repeat(value, self.width), slope.ravel(), curvature.ravel())

    def start(self) -> Array:
        logits, (j, k) = np.log(self.y + 0.5), np.triu_indices(self.y.shape[-1], 1)
        return (logits[:, j] - logits[:, k]).ravel()

    def _shares(self, m: Array) -> Array:
        return np.exp(self._log_shares(m))


@dataclass(frozen=True)
class Stages(_Tallies):
    """Tallies of classes met in turn, at each of which one stops with the probability F(m)."""

    link: Link

    @property
    def width(self) -> int:
        return self.y.shape[-1] - 1

    @cached_property
    def _trials(self) -> Trials:
        reached = self.y[:, ::-1].cumsum(axis=-1)[:, :0:-1]
        return Trials(self.y[:, :-1].ravel(), reached.ravel(), self.link)

    def _shares(self, m: Array) -> Array:
        m = m.reshape(-1, self.width)
        passed = np.pad(self.link.log_sf(m).cumsum(axis=-1), [(0, 0), (1, 0)])
        return np.exp(passed + np.pad(self.link.log_cdf(m), [(0, 0), (0, 1)]))

    def loss(self, m: Array) -> Loss:
        return self._trials.loss(m)

    def start(self) -> Array:
        return self._trials.start()


@dataclass(frozen=True)
class LinklessChoices(_Tallies):
    """Tallies whose probabilities are m. As those sum to 1, the loss is that of Poisson counts."""

    @property
    def width(self) -> int:
        return self.y.shape[-1]

    @cached_property
    def _trials(self) -> Array:
        return np.repeat(self.n, self.width)

    def _shares(self, m: Array) -> Array:
        shares = np.maximum(m, 0).reshape(-1, self.width)
        return shares / shares.sum(axis=-1, keepdims=True)

    def loss(self, m: Array) -> Loss:
        n = np.maximum(self._trials, 1)
        value, slope, curvature = count_loss(self.y.ravel(), n * m)
        return Loss(value, slope * n, curvature * n * n)

    def start(self) -> Array:
        return (self.y.ravel() + 0.5) / (self._trials + self.width / 2)

    def information(self, m: Array) -> Array:
        return self._trials / m

    def unit(self, m: Array) -> Array:
        return np.abs(m)


@dataclass(frozen=True)
class RankTallies(_Tallies):
    """Tallies of `Ranks`."""

    cutpoints: Array
    link: Link

    def _by_class(self, m: Array) -> Loss:
        edges = _edges(self.cutpoints) - m[:, None]
        return self.link.interval(edges[:, :-1], edges[:, 1:])

    def _shares(self, m: Array) -> Array:
        return np.nan_to_num(np.exp(-self._by_class(m).value)) + 0 * m[:, None]

    def loss(self, m: Array) -> Loss:
        value, slope, curvature = (
            np.where(self.y == 0, 0, self.y * x).sum(axis=-1) for x in self._by_class(m)
        )
        return Loss(value + self._saturated, -slope, curvature)

    def start(self) -> Array:
        edges = np.clip(
            _edges(self.cutpoints), self.cutpoints[:, :1] - 1, self.cutpoints[:, -1:] + 1
        )
        return np.sum(self.y * (edges[:, :-1] + edges[:, 1:]), axis=-1) / np.maximum(2 * self.n, 1)


def _edges(cutpoints: Array) -> Array:
    return np.pad(cutpoints, [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
