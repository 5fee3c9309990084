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
from pymc_mee._utils.errors import MEEError, TimeLimitError
from pymc_mee._utils.monitor import Monitor
from pymc_mee._utils.typing import Array

_TYPICAL_SOLVES = 100  # in a search for scales or half-widths, for the progress bar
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
        if start.scales and (solution := resume(description, start, weight, solver)):
            return record(start.scales, solution)
        start = None
    scales, anchor = _choose_scales(description, weight, solver, progressbar)
    problem = description.problem(scales, weight)
    return record(scales, solver(problem, start=start.state if start else None), anchor=anchor)


def resume(
    description: Description, start: Start, weight: float, solver: Solver
) -> Solution | None:
    """Return the solution at the start's scales, if nothing that they depend on has changed."""
    if start.scales is None:
        return None
    try:
        problem = description.problem(start.scales, weight)
        solution = solver(problem, start=start.state, diagnose=False)
    except TimeLimitError:
        raise
    except MEEError:  # a start that solved this problem would have done so again at once
        return None
    change = np.abs(solution.multipliers - start.multipliers).max()
    return solution if change <= _UNCHANGED * np.abs(start.multipliers).max() else None


def _choose_scales(
    description: Description, weight: float, solver: Solver, progressbar: bool
) -> tuple[Scales, Array | None]:
    """Fix the scale variables, and then the half-widths, under one progress bar."""
    with Monitor(progressbar, _TYPICAL_SOLVES) as monitor:

        def monitored(*arguments: Any, **options: Any) -> Solution:
            monitor.finish_block()
            return solver(*arguments, progressbar=False, **options)

        scales, anchor = (
            maximize_evidence(description, monitored) if description.scales else ({}, None)
        )
        if description.automatic:
            scales = choose_half_widths(description, scales, weight, monitored)
    return scales, anchor
