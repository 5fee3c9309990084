"""From a description to its solution, by way of any scales that the data must set."""

from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from pymc_mee._fitting.empirical_bayes import maximize_evidence
from pymc_mee._fitting.half_width import choose_half_widths
from pymc_mee._fitting.record import Estimation, Solver, Start, noise_weight
from pymc_mee._model.description import Description, Scales
from pymc_mee._numerics.solver import Solution, solve
from pymc_mee._utils.errors import ConvergenceError, InfeasibleError
from pymc_mee._utils.monitor import Monitor

_TYPICAL_SOLVES = 100  # in a search for scales
_UNCHANGED = 1e-6  # the relative change in λ below which a start already solves the problem


def solve_model(
    description: Description,
    *,
    entropy_weight: float,
    tol: float | None,
    seed: int,
    time_limit: float,
    start: Start | None,
    progressbar: bool,
    executor: Executor | None,
) -> Estimation:
    """Fix the scales and solve for λ."""
    solver = partial(
        solve, tol=tol, seed=seed, time_limit=time_limit, progressbar=progressbar, executor=executor
    )
    weight = noise_weight(entropy_weight)
    record = partial(
        Estimation,
        description,
        entropy_weight=entropy_weight,
        tol=tol,
        seed=seed,
        time_limit=time_limit,
    )
    if start and (description.scales or description.automatic):
        if solution := _resume(description, start, weight, solver):
            return record(start.scales, solution)
        start = None
    scales = _choose_scales(description, weight, solver, progressbar)
    problem = description.problem(scales, weight)
    return record(scales, solver(problem, start=start.state if start else None))


def _resume(
    description: Description, start: Start, weight: float, solver: Solver
) -> Solution | None:
    """Return the solution at the start's scales, if nothing that they depend on has changed."""
    wanted = {name: scale.shape for name, scale in description.scales.items()}
    wanted |= dict.fromkeys(description.automatic, ())
    if wanted != {name: value.shape for name, value in start.scales.items()}:
        return None
    try:
        problem = description.problem(start.scales, weight)
        solution = solver(problem, start=start.state, diagnose=False)
    except (InfeasibleError, ConvergenceError):
        return None
    change = np.abs(solution.multipliers - start.multipliers).max()
    return solution if change <= _UNCHANGED * np.abs(start.multipliers).max() else None


def _choose_scales(
    description: Description, weight: float, solver: Solver, progressbar: bool
) -> Scales:
    """Fix the scale variables, and then the half-widths, under one progress bar."""
    with Monitor(progressbar, _TYPICAL_SOLVES) as monitor:

        def monitored(*arguments: Any, **options: Any) -> Solution:
            monitor.finish_block()
            return solver(*arguments, progressbar=False, **options)

        scales = maximize_evidence(description, monitored) if description.scales else {}
        if description.automatic:
            scales = choose_half_widths(description, scales, weight, monitored)
    return scales
