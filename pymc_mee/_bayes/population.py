"""A population of points that finds the feasible region and takes its shape.

It only prepares PyMC's sampler, with starts, directions to jump in and a thinning interval.
Smooth likelihoods come in by tempering, as in sequential Monte Carlo, and the bounded noise by
subset simulation on the distance from the region. The moves are those of differential evolution.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax
from scipy.stats import rankdata

from pymc_mee._bayes.region import Region, no_posterior
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import effective_size

_KEPT = 0.3  # the share of the population that survives each level
_PATIENCE = 8  # levels over which the search must make progress
_PROGRESS = 0.999  # of the distance over those levels, short of which the region is given up
_MAX_STAGES = 200  # of tempering
_MAX_SWEEPS = 600  # over which the memory is measured
_FORGOTTEN = 0.4  # the correlation with its start at which a point counts as new


class Population:
    """Points that move together by differential evolution."""

    memory: float  # the moves after which a point has forgotten its start

    def __init__(self, region: Region, count: int, rng: np.random.Generator) -> None:
        self.region, self._rng = region, rng
        self.points = region.space.prior_draws(count, rng)
        self.jump = 2.38 / np.sqrt(2 * region.space.size)
        self._sweeps = 4 + min(2 * region.space.size, 60)  # after each resampling

    @np.errstate(all="ignore")
    def _sweep(self, logp: Array, target: Callable[[Array], Array]) -> None:
        """Offer each point a Metropolis move under `target`, and update `logp` in place."""
        rng, space, count = self._rng, self.region.space, len(self.points)
        proposal = self.points + space.jumps(self.points, count, self.jump, rng)
        proposal = space.encode(space.decode(proposal)) if len(space.discrete) else proposal
        proposed = target(proposal)
        accepted = proposed - logp > -rng.standard_exponential(count)
        self.points[accepted], logp[accepted] = proposal[accepted], proposed[accepted]
        self.jump = min(1.5, max(1e-4, self.jump * np.exp(accepted.mean() - 0.28)))

    def _resample(self, chosen: Array) -> Array:
        index = np.resize(chosen, len(self.points))
        self.points = self.points[index]
        return index

    @np.errstate(all="ignore")
    def anneal(self) -> None:
        """Bring in the smooth likelihoods by stages, each of which keeps half the weight."""
        power, count = 0.0, len(self.points)
        for _ in range(_MAX_STAGES):
            prior, likelihood = self.region.smooth_parts(self.points)
            usable = np.flatnonzero(np.isfinite(likelihood))
            if power == 1 or not len(usable) or not np.ptp(likelihood[usable]):
                return
            for rise in (1 - power) * 0.7 ** np.arange(200):
                weights = softmax(rise * likelihood[usable])
                if effective_size(weights) > len(usable) / 2:
                    break
            power = 1.0 if rise == 1 - power else power + rise
            chosen = self._resample(self._rng.choice(usable, count, p=weights))
            mix = np.array([1.0, power])
            logp = (prior + power * likelihood)[chosen]
            for _ in range(self._sweeps):
                self._sweep(logp, lambda x, mix=mix: mix @ self.region.smooth_parts(x))  # type: ignore[misc]

    def enter(self) -> bool:
        """Close in on the region, level by level. Return whether it was reached."""
        levels: list[float] = []
        while True:
            logp, distance = self.region.relaxed(self.points)
            order = np.argsort(distance)[: np.isfinite(distance).sum()]
            kept = order[: max(int(_KEPT * len(distance)), np.sum(distance == 0))]
            if not len(kept):
                return False
            levels.append(distance[kept[-1]])
            logp = logp[self._resample(kept)]
            stalled = len(levels) > _PATIENCE and levels[-1] > _PROGRESS * levels[-1 - _PATIENCE]
            if not levels[-1] or stalled:
                return not distance[kept[0]]

            def target(points: Array) -> Array:
                logp, distance = self.region.relaxed(points)
                return np.where(distance <= levels[-1], logp, -np.inf)

            for _ in range(self._sweeps):
                self._sweep(logp, target)

    def settle(self) -> bool:
        """Spread over the posterior, and measure `memory`. Return whether there is a posterior."""
        target = self.region.log_posterior
        logp = target(self.points)
        if not np.isfinite(logp).any():
            return False
        logp = logp[self._resample(np.flatnonzero(np.isfinite(logp)))]
        for _ in range(3):
            start, moves, correlation = self._ranks(), 0, 1.0
            while moves < _MAX_SWEEPS and correlation > _FORGOTTEN:
                for _ in range(more := 2 + moves // 8):
                    self._sweep(logp, target)
                moves += more
                correlation = (start * self._ranks()).mean(0).max(initial=0)
        self.memory = moves * np.log(_FORGOTTEN) / np.log(np.clip(correlation, _FORGOTTEN, 0.9999))
        return True

    def _ranks(self) -> Array:
        """Return the standardised ranks of each coordinate, or zeros where all points agree."""
        ranks = rankdata(self.points, axis=0) - 0.5 * (len(self.points) + 1)
        return ranks / np.maximum(ranks.std(0), 1e-9)


def populate(region: Region, rng: np.random.Generator) -> Population:
    """Return a population spread over the posterior."""
    count = max(400, 6 * region.space.size)
    # A second, larger search protects against a narrow region that the first one lost.
    for size in (count, 5 * count):
        population = Population(region, size, rng)
        population.anneal()
        if population.enter() and population.settle():
            return population
    missed = region.misses(population.points[region.relaxed(population.points)[1].argmin()])
    raise no_posterior("of the parameters was found that fits", "The nearest misses", missed)
