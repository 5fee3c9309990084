"""A model together with its solution."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pymc_mee._model.description import Description, Scales
from pymc_mee._numerics.problem import Problem
from pymc_mee._numerics.solver import Solution, solve
from pymc_mee._numerics.solver.weight import Weight
from pymc_mee._utils.typing import Array

type Solver = Callable[..., Solution]  # `solve`, with the user's options bound


@dataclass(frozen=True)
class Estimation:
    """All that a fit knows.

    Flat vectors of the solution follow ``description.parameters`` and ``description.rows``, and
    ``solution.problem`` is ``description.problem(scales, weight.noise)``.
    """

    description: Description
    scales: Scales  # the values fixed from the data, by name
    solution: Solution
    weight: Weight
    tol: float | None
    seed: int  # of the solver and of any moments found by sampling
    time_limit: float
    anchor: Array | None = None  # where the search for scales linearised the curve

    def resolve(self, problem: Problem, **options: Any) -> Solution:
        """Solve a variant of the problem under the same settings. `options` go to `solve`."""
        options = {"tol": self.tol, "seed": self.seed, "time_limit": self.time_limit, **options}
        return solve(problem, **options)


@dataclass(frozen=True)
class Start:
    """What an earlier fit of the same model hands on."""

    scales: Scales | None  # None if they were chosen from other observations or other priors
    multipliers: Array
    state: dict[str, Array] | None
    seed: int
    chosen: Weight | None  # its weight of the entropy, if a rule chose that
