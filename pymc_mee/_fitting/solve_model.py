"""From a description to its solution, by way of any scales that the data must set."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from pymc_mee._fitting.chosen_weight import solve_at_chosen_weight
from pymc_mee._fitting.empirical_bayes import maximize_evidence
from pymc_mee._fitting.half_width import choose_half_widths
from pymc_mee._fitting.record import Estimation, Solver, Start
from pymc_mee._model.description import Description
from pymc_mee._numerics.solver import Solution, solve
from pymc_mee._numerics.solver.weight import Weight
from pymc_mee._utils.errors import MEEError, TimeLimitError
from pymc_mee._utils.monitor import Monitor

_TYPICAL_SOLVES = 100  # in a search for scales or half-widths, for the progress bar
_UNCHANGED = 1e-6  # the relative change in λ below which a start already solves the problem


def solve_model(
    description: Description,
    *,
    weight: Weight | str,
    tol: float | None,
    seed: int,
    time_limit: float,
    start: Start | None,
    progressbar: bool,
    executor: Executor | None,
) -> Estimation:
    """Fix the scales and, if `weight` names a rule, the entropy's weight. Then solve for λ."""
    solver = partial(
        solve, tol=tol, seed=seed, time_limit=time_limit, progressbar=progressbar, executor=executor
    )
    record = partial(Estimation, description, tol=tol, seed=seed, time_limit=time_limit)
    if isinstance(weight, str):
        if start and start.chosen and start.chosen.rule == weight:
            solution = resume(description, start, start.chosen.noise, solver)
            if solution and start.scales is not None:
                return record(start.scales, solution, start.chosen)
        with _under_one_bar(solver, progressbar) as monitored:
            return record(*solve_at_chosen_weight(description, weight, monitored))
    if start and (description.scales or description.automatic):
        if start.scales and (solution := resume(description, start, weight.noise, solver)):
            return record(start.scales, solution, weight)
        start = None
    with _under_one_bar(solver, progressbar) as monitored:
        scales, anchor = (
            maximize_evidence(description, monitored) if description.scales else ({}, None)
        )
        if description.automatic:
            scales = choose_half_widths(description, scales, weight.noise, monitored)
    problem = description.problem(scales, weight.noise)
    solution = solver(problem, start=start.state if start else None)
    return record(scales, solution, weight, anchor=anchor)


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


@contextmanager
def _under_one_bar(solver: Solver, progressbar: bool) -> Iterator[Solver]:
    """Count the solves of a search on one progress bar."""
    with Monitor(progressbar, _TYPICAL_SOLVES) as monitor:

        def monitored(*arguments: Any, **options: Any) -> Solution:
            monitor.finish_block()
            return solver(*arguments, progressbar=False, **options)

        yield monitored
