"""Solve a problem block by block, or integrate P* at a given λ."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from pymc_mee._numerics.dual.feasibility import Conflict, infeasible_error
from pymc_mee._numerics.integration.cubature import Cubature
from pymc_mee._numerics.laws import Exact
from pymc_mee._numerics.problem import Curve, Problem
from pymc_mee._numerics.solver.block_result import BlockResult
from pymc_mee._numerics.solver.block_solver import BlockSolver
from pymc_mee._numerics.solver.blocks import Block, independent_blocks
from pymc_mee._numerics.solver.ensemble import Ensemble, TiltedFactor
from pymc_mee._numerics.solver.solution import DualCurvature, Solution
from pymc_mee._numerics.solver.state import Saved
from pymc_mee._utils.errors import ConvergenceError, TimeLimitError
from pymc_mee._utils.monitor import TIME_LIMIT, Monitor
from pymc_mee._utils.parallel import map_on
from pymc_mee._utils.typing import Array

type WarmStart = Solution | Ensemble | Mapping[str, Array] | None


def solve(
    problem: Problem,
    *,
    tol: float | None = None,
    start: WarmStart = None,
    seed: Any = None,
    progressbar: bool = False,
    executor: Executor | None = None,
    diagnose: bool = True,
    time_limit: float = TIME_LIMIT,
) -> Solution:
    """Find the λ that meets a problem's balances.

    `start` solves a problem with the same rows. Its nodes are reused if its curve is the same
    object, which makes refits with other weights, data or noise cheap. Without `diagnose`, an
    `InfeasibleError` comes sooner and suggests no widening.
    """
    solver = BlockSolver(
        problem,
        tol,
        _integer_seed(seed),
        *_resumed(start, problem.curve),
        None,
        diagnose,
        time_limit,
    )
    blocks, results, conflicts = independent_blocks(problem), [], []
    with Monitor(progressbar, len(blocks), time_limit) as monitor:
        for block, result in zip(
            blocks, _outcomes(solver, blocks, monitor, executor), strict=False
        ):
            if isinstance(result, Conflict):
                conflicts.append((block.rows, result))
            elif result is not None:
                results.append(result)
    if conflicts:
        raise infeasible_error(conflicts, len(problem.observed), problem.row_label)
    curvatures = [result.curvature for result in results if result.curvature is not None]
    return Solution(
        problem,
        _assemble(problem.curve, blocks, results),
        DualCurvature(curvatures, len(problem.observed)),
        max((result.residual for result in results), default=0.0),
        max((result.iterations for result in results), default=0),
    )


def integrate(
    curve: Curve,
    multipliers: Array,
    *,
    tol: float | None = None,
    start: WarmStart = None,
    seed: Any = None,
) -> Ensemble:
    """Return P* at a given λ."""
    weights = np.isfinite(curve.baseline).astype(float)
    no_data = Problem(
        curve, curve.baseline, Exact(np.zeros(len(weights))), weights, "phi[{}]".format
    )
    multipliers = np.asarray(multipliers, dtype=float)
    solver = BlockSolver(no_data, tol, _integer_seed(seed), *_resumed(start, curve), multipliers)
    # With λ given, even terms that share rows are independent.
    rows, nothing = np.flatnonzero(weights), np.zeros(0, int)
    blocks = [Block(rows, np.arange(curve.linear.law.size), nothing)]
    for index, factor in enumerate(curve.factors):
        blocks.append(Block(factor.rows[weights[factor.rows] > 0], nothing, np.array([index])))
    results = [result for result in map(solver, blocks) if isinstance(result, BlockResult)]
    return _assemble(curve, blocks, results)


def _integer_seed(seed: Any) -> int:
    return int(np.random.default_rng(seed).integers(2**62))


def _resumed(start: WarmStart, curve: Curve) -> tuple[Saved | None, Ensemble | None]:
    ensemble = start.ensemble if isinstance(start, Solution) else start
    saved: Saved | None
    if isinstance(ensemble, Ensemble):
        layouts = [factor.integrator.layout() for factor in ensemble.factors]
        saved = Saved(ensemble.multipliers, ensemble.linear_tilt, layouts)
        previous = ensemble if ensemble.curve is curve else None
    else:
        saved, previous = None if ensemble is None else Saved.from_arrays(ensemble), None
    same_rows = saved is not None and saved.multipliers.shape == curve.baseline.shape
    return (saved, previous) if same_rows else (None, None)


def _outcomes(
    solver: BlockSolver, blocks: Sequence[Block], monitor: Monitor, executor: Executor | None
) -> Iterator[BlockResult | Conflict | None]:
    """Solve each block. After a conflict the others matter only if they hold a worse one."""
    doomed = False
    if executor is not None and sum(len(block.factors) > 0 for block in blocks) > 1:
        try:
            for outcome in map_on(solver, blocks, executor):
                monitor.finish_block()
                doomed |= isinstance(outcome, Conflict)
                yield outcome
        except ConvergenceError as error:
            if not doomed or isinstance(error, TimeLimitError):
                raise
        return
    for block in blocks:
        try:
            outcome = (solver.roughly() if doomed else solver)(block, monitor, executor)
        except ConvergenceError as error:
            if not doomed or isinstance(error, TimeLimitError):
                raise
            yield None
        else:
            doomed |= isinstance(outcome, Conflict)
            yield outcome
        if doomed and not solver.diagnose:
            return
        monitor.finish_block()


def _assemble(curve: Curve, blocks: Sequence[Block], results: Sequence[BlockResult]) -> Ensemble:
    multipliers, tilt = np.zeros(len(curve.baseline)), np.zeros(curve.linear.law.size)
    errors = [(result.parameters, result.mean_error) for result in results]
    factors: dict[int, TiltedFactor] = {}
    for block, result in zip(blocks, results, strict=True):
        multipliers[block.rows], tilt[block.columns] = result.multipliers, result.linear_tilt
        factors.update(zip(block.factors, result.factors, strict=True))
    if (
        shortfall := max((result.shortfall for result in results), default=0)
    ) > Cubature.default_tolerance:
        warnings.warn(
            f"The model is too rough for the default tolerance within the memory limit. The means "
            f"are good to {shortfall:.0e} of the priors' widths; see `mean_error`. Pass a larger "
            "`tol` to stop sooner.",
            skip_file_prefixes=(str(Path(__file__).parents[2]),),
        )
    return Ensemble(curve, multipliers, tilt, [factors[i] for i in sorted(factors)], errors)
