"""Markov chains for densities that no mixture follows closely enough to sample by importance.

The preconditioned Crank-Nicolson step m + √(1 − β²)(z − m) + β·noise keeps a Gaussian of mean m.
Bridge sampling then weighs the chains' points together with independent ones.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from pymc_mee._numerics.integration.mixture import GaussianMixture
from pymc_mee._numerics.integration.proposal import Proposal
from pymc_mee._utils.typing import Array

_ACCEPTANCE = 0.3  # that the stride is tuned to, near the optimum of a random walk
_RUN = 4  # moves of one kind in a row, which share the density of their start
_TUNING_STEPS = 30  # after which the moves stay fixed, as they must to keep the target
_LEAST_TURNS, _EARNED_TURNS = 0.15, 0.55  # shares of the runs: for each kind, and by distance gone
_JITTER = 0.4  # the sd of the log stride, since no one stride suits every part of the target
_MEASURABLE = 0.01, 0.99  # correlations outside these show no rate of decay
_BRACKET, _BISECTIONS = 60, 24  # on the log normaliser, which they find to 1e-5


class Chains:
    """Metropolis chains in lockstep, with three kinds of move.

    A step is Crank-Nicolson within one component of the fitted mixture, so only the gap between
    that and the target limits its length. A jump is a new draw from the whole proposal, and a
    redraw takes one coordinate anew from the prior; both can change mode.
    """

    def __init__(
        self,
        log_target: Callable[[Array], Array],
        starts: Array,
        rng: np.random.Generator,
        *,
        proposal: Proposal,
        prior: GaussianMixture,
        stride: float,
    ) -> None:
        self._log_target, self._rng = log_target, rng
        self._proposal, self._prior = proposal, prior
        self.points, self.stride = starts.copy(), stride
        self._log_density = log_target(starts)
        self.moves = np.zeros(len(starts), int)  # in every coordinate at once
        self._runs, self._reach = np.zeros(3), np.zeros(3)

    def forget(self, correlation: float, most_steps: int) -> int:
        """Run until no direction keeps more than `correlation` with the start.

        Returns about how many steps halve the correlation.
        """
        count, dimension = self.points.shape
        chance = np.sqrt(2 * dimension / count)  # the largest correlation of unrelated points
        start, steps, left = _whitened(self.points), 0, 1.0
        while left > correlation and steps < most_steps:
            more = max(3 * _RUN, steps // 3)
            steps += more
            lagged = start.T @ _whitened(self.advance(more, tune=steps < _TUNING_STEPS)) / count
            left = np.linalg.eigvalsh(lagged + lagged.T)[-1] / 2 - chance / 2
        return int(steps * np.log(0.5) / np.log(np.clip(left, *_MEASURABLE)))

    def advance(self, steps: int, tune: bool = False) -> Array:
        """Make about `steps` moves, mostly of the kinds that go furthest, and return the points."""
        for _ in range(-(-steps // _RUN)):
            merit = (self._reach + 1e-9) ** 2
            kind = int(np.argmin(self._runs / (_LEAST_TURNS + _EARNED_TURNS * merit / merit.sum())))
            before = self.points.copy()
            (self._step, self._jump, self._redraw)[kind](tune)
            self._runs[kind] += 1
            if tune:
                moved = (self.points - before) / (before.std(axis=0) + 1e-300)
                self._reach[kind] = np.mean(moved**2)
        return self.points.copy()

    def _accept(self, proposed: Array, log_correction: Array) -> Array:
        log_density = self._log_target(proposed)
        gain = log_density - self._log_density + log_correction
        accepted = gain > -self._rng.standard_exponential(len(gain))
        self.points[accepted], self._log_density[accepted] = (
            proposed[accepted],
            log_density[accepted],
        )
        return accepted

    def _step(self, tune: bool) -> None:
        rng, (warp, mixture, *_), count = self._rng, self._proposal, len(self.points)
        warped, log_jacobian = warp.forward(self.points)
        shares, log_mixture = mixture.shares(warped)
        log_mixture += log_jacobian
        for _ in range(_RUN):
            picks = (np.cumsum(shares[:, :-1], axis=1) < rng.random((count, 1))).sum(axis=1)
            stride = np.minimum(self.stride * np.exp(_JITTER * rng.standard_normal((count, 1))), 1)
            centres = mixture.means[picks // 2]
            fresh = mixture.place(picks, rng.standard_normal(self.points.shape)) - centres
            moved = centres + np.sqrt(1 - stride**2) * (warped - centres) + stride * fresh
            proposed = warp.backward(moved)
            new_shares, new_log_mixture = mixture.shares(moved)
            new_log_mixture += warp.forward(proposed)[1]
            accepted = self._accept(proposed, log_mixture - new_log_mixture)
            shares[accepted], log_mixture[accepted] = (
                new_shares[accepted],
                new_log_mixture[accepted],
            )
            warped[accepted] = moved[accepted]
            self.moves += accepted
            if tune:
                self.stride = min(self.stride * np.exp(2 * (accepted.mean() - _ACCEPTANCE)), 1.0)

    def _jump(self, tune: bool) -> None:
        log_mixture = self._proposal.log_density(self.points)
        for _ in range(_RUN):
            proposed = self._proposal.draw(len(self.points), self._rng)
            new_log_mixture = self._proposal.log_density(proposed)
            accepted = self._accept(proposed, log_mixture - new_log_mixture)
            log_mixture[accepted] = new_log_mixture[accepted]
            self.moves += accepted

    def _redraw(self, tune: bool) -> None:
        count, dimension = self.points.shape
        for _ in range(_RUN):
            axes, new = self._rng.integers(dimension, size=count), self._rng.standard_normal(count)
            mean, sd = self._prior.means[0, axes], self._prior.roots[0, axes, axes]
            proposed = self.points.copy()
            old = (proposed[np.arange(count), axes] - mean) / sd
            proposed[np.arange(count), axes] = mean + sd * new
            self._accept(proposed, (new**2 - old**2) / 2)


def bridge_weights(log_ratio: Array, from_mixture: int, log_total: float) -> Array:
    """Return log weights against the mixture, for rows of points from it and from the chains.

    `log_ratio` is the log of target over mixture at each point, and `log_total` a guess of the
    target's log normaliser, which each row solves for by itself (Meng and Wong's bridge).
    """
    counts = np.log([log_ratio.shape[1] - from_mixture, from_mixture])
    lower, upper = (np.full((len(log_ratio), 1), log_total + x) for x in (-_BRACKET, _BRACKET))
    for _ in range(_BISECTIONS):
        middle = (lower + upper) / 2
        expected = special.expit(log_ratio - middle + counts[0] - counts[1]).sum(axis=1)
        high = expected[:, None] > log_ratio.shape[1] - from_mixture
        lower, upper = np.where(high, middle, lower), np.where(high, upper, middle)
    return -np.logaddexp(counts[0] + log_ratio - middle, counts[1])


def _whitened(points: Array) -> Array:
    centred = points - points.mean(axis=0)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(points))
    return (
        centred @ (axes / np.sqrt(np.maximum(variances, 1e-14 * variances[-1] + 1e-300))) @ axes.T
    )
