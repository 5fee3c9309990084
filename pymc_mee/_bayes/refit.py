"""The posterior without some observations, sampled afresh.

Reweighting the full posterior would be wrong: under bounded noise it lacks the points that only the
withheld observations rule out.
"""

from functools import cached_property

import numpy as np
import pymc as pm
from pymc.step_methods.hmc.quadpotential import QuadPotentialDiag, QuadPotentialFull

from pymc_mee._bayes.explore import as_polytope, explore
from pymc_mee._bayes.held_out import HeldOutModel
from pymc_mee._bayes.population import Population
from pymc_mee._bayes.reflection import Reflector
from pymc_mee._bayes.region import Region, moving_bounds
from pymc_mee._bayes.space import Space
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_FEW_PARAMETERS, _FEW_ROWS = 8, 300  # up to which a population is quick
_JUMPING = 25  # parameters, up to which a population beats compiling a sampler
_DENSE = 500  # parameters, up to which NUTS has a full mass matrix
_CHAINS, _TUNE = 4, 50
_SETTLED = 1.15  # the growth in spread below which a population has filled its posterior
_MAX_SETTLES = 10
_CROWD = 400  # the least population


class PosteriorRefit:
    """Samples a model's posterior for any fold, starting from `draws` of the full one."""

    def __init__(self, held_out: HeldOutModel, draws: Array) -> None:
        self.held_out, self._draws = held_out, draws

    def without(self, rows: Array, count: int, rng: np.random.Generator) -> Array:
        """Return `count` flat values of the free variables."""
        self.held_out.withhold(rows)
        model, names = self.held_out.model, self.held_out.free.shapes
        size, bounded = self.held_out.free.size, bool(moving_bounds(model))
        small = size <= _FEW_PARAMETERS and self.held_out.rows.size <= _FEW_ROWS
        # A search from the prior also finds the modes that only the withheld rows rule out.
        few_draws = len(np.unique(self._draws, axis=0)) < 4 * size
        if bounded and (small or few_draws or (size > _JUMPING and self._is_linear)):
            found = explore(model, rng, may_copy=True)
            points = found.run(count) if isinstance(found, Reflector) else _spread_out(found, count)
            return found.region.values(points, names)
        region = Region(model, self._space)
        if bounded or small or len(region.space.discrete):
            population = Population(region, 2, rng)
            population.points = rng.permutation(self._starts)
            return region.values(_spread_out(population, count), names)
        return region.values(self._run_nuts(count, rng), names)

    @cached_property
    def _is_linear(self) -> bool:
        return as_polytope(self.held_out.model) is not None

    @cached_property
    def _space(self) -> Space:
        return Space(self.held_out.model)

    @cached_property
    def _starts(self) -> Array:
        """The full posterior's draws in the sampler's coordinates."""
        space = self._space
        points = self.held_out.trace(space.transformed)(self._draws)
        points = points[np.isfinite(points).all(axis=1)]
        if not len(points):
            raise ModelError("The draws lie outside the support of the model's priors.")
        return space.encode(points)

    @cached_property
    def _nuts(self) -> pm.NUTS:
        points, model = self._starts, self.held_out.model
        count, size = points.shape
        variance = np.where(points.var(axis=0) > 0, points.var(axis=0), 1.0)
        if size <= _DENSE:
            share = (size / (size + count)) ** 2
            covariance = np.atleast_2d(np.cov(points.T, bias=True))
            potential = QuadPotentialFull((1 - share) * covariance + share * np.diag(variance))
        else:
            potential = QuadPotentialDiag(variance)
        start = self._space.as_point(points[0])
        return pm.NUTS(model.value_vars, model=model, potential=potential, initial_point=start)

    def _run_nuts(self, count: int, rng: np.random.Generator) -> Array:
        each, starts = -(-count // _CHAINS), rng.choice(self._starts, _CHAINS)
        chains = [self._space.run_chain(self._nuts, start, _TUNE, each, rng) for start in starts]
        return np.vstack(chains)[:count]


def _spread_out(population: Population, count: int) -> Array:
    """Move copies of a population's points until they fill the posterior, and return `count`."""
    size = population.region.space.size
    population.points = np.resize(population.points, (max(count, _CROWD, 6 * size), size))
    for _ in range(_MAX_SETTLES):
        before = _spread(population.points)
        if not population.settle():
            raise ModelError("The model gives the draws no probability.")
        if np.all(_spread(population.points) <= _SETTLED * before):
            break
    return population.points[:count]


def _spread(points: Array) -> Array:
    return np.abs(points - np.median(points, axis=0)).mean(axis=0)
