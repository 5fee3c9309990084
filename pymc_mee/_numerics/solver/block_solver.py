"""Solve one independent block: set it up, run it, and explain it if it fails."""

from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_mee._numerics.dual.dual import Balances, Move
from pymc_mee._numerics.dual.feasibility import Conflict, find_conflict, proven_conflict
from pymc_mee._numerics.dual.newton import Descent
from pymc_mee._numerics.dual.terms import LinearTerm
from pymc_mee._numerics.integration.integrand import Integrand
from pymc_mee._numerics.integration.integrator import Integrator, Resources
from pymc_mee._numerics.integration.methods import method_for, new_integrator
from pymc_mee._numerics.integration.tails import Tails
from pymc_mee._numerics.problem import Problem
from pymc_mee._numerics.solver.adaptation import Adaptation, BlockedError
from pymc_mee._numerics.solver.block_result import BlockResult, block_result, convergence_error
from pymc_mee._numerics.solver.blocks import Block
from pymc_mee._numerics.solver.ensemble import Ensemble
from pymc_mee._numerics.solver.state import Saved
from pymc_mee._utils.matrices import best_storage
from pymc_mee._utils.monitor import (
    MOST_BLOCK_VALUES,
    MOST_VALUES,
    TIME_LIMIT,
    Monitor,
    OutOfTimeError,
    OverBudgetError,
)
from pymc_mee._utils.threads import THREADED_ORDER, serial_blas
from pymc_mee._utils.typing import Array

_ROUGHEST = 5e-3  # the default tolerance gives way to this where the budget cannot reach it


@dataclass(frozen=True)
class BlockSolver:
    """What every block of one solve shares. With `fixed`, λ is given and the data are ignored."""

    problem: Problem
    tolerance: float | None
    seed: int
    saved: Saved | None = None
    previous: Ensemble | None = None  # of the same curve, so that its nodes can be reused
    fixed: Array | None = None
    diagnose: bool = True
    time_limit: float = TIME_LIMIT

    def __call__(
        self, block: Block, monitor: Monitor | None = None, executor: Executor | None = None
    ) -> BlockResult | Conflict:
        large = min(len(block.rows), len(block.columns)) > THREADED_ORDER
        with np.errstate(all="ignore"), nullcontext() if large else serial_blas():
            return self._solve(block, monitor or Monitor(time_limit=self.time_limit), executor)

    def _solve(
        self, block: Block, monitor: Monitor, executor: Executor | None
    ) -> BlockResult | Conflict:
        share = min(MOST_VALUES, MOST_BLOCK_VALUES / max(len(block.factors), 1))
        resources = Resources(monitor.tick, executor, share)
        adaptation = None
        try:
            integrators = [self._integrator(index, resources) for index in block.factors]
            adaptation = self._set_up(block, integrators, monitor)
            adaptation.start_from(self._guess(block, integrators))
            return self._run_or_settle(block, adaptation)
        except OverBudgetError as limit:
            parameters = self._parameters(block)
            raise convergence_error(self.problem, adaptation, parameters, limit) from None

    def _run_or_settle(self, block: Block, adaptation: Adaptation) -> BlockResult | Conflict:
        """Run, and let the default tolerance give way if the budget cannot reach it."""
        try:
            return self._run(block, adaptation)
        except OutOfTimeError:
            raise
        except OverBudgetError:
            reached = adaptation.reached
            if (
                self.tolerance
                or not reached
                or not adaptation.tolerance < reached.tolerance < _ROUGHEST
            ):
                raise
        adaptation.tolerance = 2 * reached.tolerance
        adaptation.start_from(adaptation.point.position)
        result = self._run(block, adaptation)
        return result if isinstance(result, Conflict) else result._replace(shortfall=reached.worst)

    def _integrator(self, index: int, resources: Resources) -> Integrator:
        curve = self.problem.curve
        integrand = Integrand(curve, curve.factors[index], self.problem.row_label)
        noise_scale = self.problem.noise.scale[integrand.rows]
        if self.previous is not None and self.fixed is None:
            old = self.previous.factors[index].integrator
            # Its basis was made for a noise level, and serves down to a hundredth of it.
            precise = old.basis.floor < 1e-11 or np.all(noise_scale > old.basis.unit / 100)
            if precise and type(old) is method_for(integrand, self.tolerance):
                return old.restored(resources)
        layouts = self.saved.layouts if self.saved else ()
        return new_integrator(
            integrand,
            self.tolerance,
            noise_scale,
            resources,
            seed=int(np.random.default_rng([self.seed, index]).integers(2**39)),
            layout=layouts[index] if len(layouts) == len(curve.factors) else None,
            multipliers=None if self.fixed is None else self.fixed[integrand.rows],
        )

    def _set_up(self, block: Block, integrators: list[Integrator], monitor: Monitor) -> Adaptation:
        problem, linear = self.problem, self.problem.curve.linear
        rows = _selector(block.rows, len(problem.observed))
        balances = Balances(
            problem.observed[rows],
            problem.curve.baseline[rows],
            problem.noise.take(block.rows),
            problem.weights[rows],
        )
        term = None
        if len(block.columns):
            design = linear.design if isinstance(rows, slice) else linear.design[rows]
            if len(block.columns) < linear.law.size:
                design = design[:, block.columns]
            term = LinearTerm(best_storage(design), linear.law.take(block.columns))
        default = max((integrator.default_tolerance for integrator in integrators), default=1e-6)
        return Adaptation(
            balances, block.rows, term, integrators, self.tolerance or default, monitor
        )

    def _guess(self, block: Block, integrators: list[Integrator]) -> Move | None:
        if self.saved is None or self.fixed is not None or not len(block.rows):
            return None
        tilt = self.saved.linear_tilt
        etas = [np.zeros(0)] * bool(len(block.columns))
        if etas and len(tilt) == self.problem.curve.linear.law.size:
            etas = [tilt[block.columns]]
        if self.previous is not None:
            for index, integrator in zip(block.factors, integrators, strict=True):
                old = self.previous.factors[index]
                same_basis = integrator.basis.unit is old.integrator.basis.unit
                etas.append(old.moments.eta if same_basis else np.zeros(0))
        return Move(np.array(self.saved.multipliers[block.rows], dtype=float), etas)

    def _run(self, block: Block, adaptation: Adaptation) -> BlockResult | Conflict:
        collect = partial(
            block_result,
            adaptation,
            parameters=self._parameters(block),
            n_factors=len(self.problem.curve.factors),
        )
        if self.fixed is not None or not len(block.rows):
            multipliers = np.zeros(0) if self.fixed is None else self.fixed[block.rows]
            return collect(adaptation.integrate(multipliers))
        for attempt in range(3):
            if attempt:
                adaptation.start_from(None)
            try:
                return collect(adaptation.solve())
            except BlockedError as blocked:
                if conflict := self._conflict(adaptation, blocked.descent, blocked.proven):
                    return conflict
                if not (blocked.proven and adaptation.integrators) and (attempt or not self.saved):
                    break  # a second try would only repeat the first
        raise OverBudgetError(
            "Newton's method stalled, though the data are not provably infeasible"
        )

    def _conflict(self, adaptation: Adaptation, descent: Descent, proven: bool) -> Conflict | None:
        if proven and not self.diagnose:
            return proven_conflict(descent)
        reach = adaptation.reach if adaptation.integrators else None
        conflict = find_conflict(descent, proven, adaptation.dual(), reach, adaptation.monitor.tick)
        for index, integrator in enumerate(adaptation.integrators):
            if conflict is not None and integrator.integrand.cube_map.open_ends.any():
                direction = adaptation.on_factor(index, conflict.certificate)
                least = integrator.nodes.project(direction @ integrator.basis.design)[:, 0].min()
                Tails(integrator.integrand).require_no_lower(direction, least)
        return conflict

    def _parameters(self, block: Block) -> Array:
        curve = self.problem.curve
        factors = [curve.factors[index] for index in block.factors]
        own = [part for factor in factors for part in (factor.nonlinear, factor.affine)]
        return np.concatenate([curve.linear.parameters[block.columns], *own]).astype(int)

    def roughly(self) -> "BlockSolver":
        """Return a solver that only finds out whether blocks are feasible."""
        return replace(self, tolerance=0.02)


def _selector(index: Array, size: int) -> Array | slice:
    return slice(None) if len(index) == size else index
