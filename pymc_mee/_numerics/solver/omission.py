"""P* without some of its balances. Only the blocks that held them are solved again."""

from dataclasses import replace

import numpy as np

from pymc_mee._numerics.dual.feasibility import Conflict, infeasible_error
from pymc_mee._numerics.solver.block_solver import BlockSolver
from pymc_mee._numerics.solver.blocks import independent_blocks
from pymc_mee._numerics.solver.solution import DualCurvature, Solution
from pymc_mee._numerics.solver.state import Saved
from pymc_mee._utils.typing import Array


class Omission:
    """Solves a problem again and again with rows left out, each time from its solution."""

    def __init__(self, solution: Solution, tol: float | None, seed: int, time_limit: float) -> None:
        problem, self._solution = solution.problem, solution
        saved = Saved.from_arrays(solution.state())
        self._solver = BlockSolver(
            problem, tol, seed, saved, solution.ensemble, diagnose=False, time_limit=time_limit
        )
        self._blocks = independent_blocks(problem)
        self.block_of_row = np.full(len(problem.observed), -1)
        for position, block in enumerate(self._blocks):
            self.block_of_row[block.rows] = position

    def without(self, rows: Array) -> Solution:
        """Return the solution for all balances but `rows`."""
        problem, full = self._solution.problem, self._solution.ensemble
        changed = set(self.block_of_row[rows].tolist())
        curvatures = [
            x
            for x in self._solution.curvature.blocks
            if self.block_of_row[x.rows[0]] not in changed
        ]
        multipliers, tilt = full.multipliers.copy(), full.linear_tilt.copy()
        factors, errors = list(full.factors), list(full.block_errors)
        multipliers[rows] = 0
        for position in sorted(changed):
            block = self._blocks[position]
            block = block._replace(rows=block.rows[~np.isin(block.rows, rows)])
            result = self._solver(block)
            if isinstance(result, Conflict):
                raise infeasible_error([(block.rows, result)], len(multipliers), problem.row_label)
            multipliers[block.rows], tilt[block.columns] = result.multipliers, result.linear_tilt
            errors.append((result.parameters, result.mean_error))
            for index, factor in zip(block.factors, result.factors, strict=True):
                factors[index] = factor
            curvatures += [result.curvature] if result.curvature else []
        weights = problem.weights.copy()
        weights[rows] = 0
        return replace(
            self._solution,
            problem=replace(problem, weights=weights),
            ensemble=replace(
                full,
                multipliers=multipliers,
                linear_tilt=tilt,
                factors=factors,
                block_errors=errors,
            ),
            curvature=DualCurvature(curvatures, len(weights)),
        )
