"""Solve one independent block: set it up, run it, and explain it if it fails."""

from concurrent.futures import Executor
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_mee._numerics.dual.dual import EPS, Balances, Move
from pymc_mee._numerics.dual.feasibility import Conflict, find_conflict, proven_conflict
from pymc_mee._numerics.dual.newton import Descent
from pymc_mee._numerics.dual.remnant import LawRemnant, remnant_direction
from pymc_mee._numerics.dual.terms import LinearTerm
from pymc_mee._numerics.integration.batch import MANY_FACTORS
from pymc_mee._numerics.integration.cubature import Cubature
from pymc_mee._numerics.integration.integrand import Integrand
from pymc_mee._numerics.integration.integrator import Integrator, Resources
from pymc_mee._numerics.integration.methods import method_for, new_integrator, resumed_within
from pymc_mee._numerics.integration.particles import Particles
from pymc_mee._numerics.problem import Problem
from pymc_mee._numerics.solver.adaptation import Adaptation, BlockedError, OutgrownError
from pymc_mee._numerics.solver.block_result import BlockResult, block_result, convergence_error
from pymc_mee._numerics.solver.blocks import Block, first_copies
from pymc_mee._numerics.solver.ensemble import Ensemble
from pymc_mee._numerics.solver.head_start import Rows, head_start
from pymc_mee._numerics.solver.state import Saved
from pymc_mee._utils.errors import ConvergenceError
from pymc_mee._utils.matrices import best_storage
from pymc_mee._utils.monitor import (
    MOST_BLOCK_VALUES,
    MOST_VALUES,
    TIME_LIMIT,
    Monitor,
    OutOfTimeError,
    OverBudgetError,
)
from pymc_mee._utils.threads import blas_for
from pymc_mee._utils.typing import Array

_ROUGHEST = Particles.default_tolerance  # the default gives way to this if it is out of reach
_FEASIBILITY_ONLY = 0.02  # the tolerance for blocks of a problem that is already infeasible
_EXACT_BASIS = 1e-11  # a basis that drops less than this serves any noise
_NARROWER_NOISE = 100  # any other serves noise this many times narrower than it was made for
_CANCELLED = 1e-13  # the rounding of a sum of many entries, relative to its size
_UNPROVABLE = 1e12  # a range of φ, in noise units, whose rounding can pass for a conflict
# Shares of an observation that may be lost to rounding: in a result, and in calling it a boundary
_DROWNED, _BLURRED = 1e-2, 1e-3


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
        with np.errstate(all="ignore"), blas_for(min(len(block.rows), len(block.columns))):
            return self._solve(block, monitor or Monitor(time_limit=self.time_limit), executor)

    def _solve(
        self, block: Block, monitor: Monitor, executor: Executor | None
    ) -> BlockResult | Conflict:
        share = min(MOST_VALUES, MOST_BLOCK_VALUES / max(len(block.factors), 1))
        resources = Resources(monitor.tick, executor, share)
        adaptation = None
        try:
            integrators = self._integrators(block, resources)
            adaptation = self._set_up(block, integrators, monitor, self._guess(block, integrators))
            while True:  # `Tails` refuses to widen a cube more than a few times
                try:
                    return self._named(block, self._run_or_settle(block, adaptation))
                except OutgrownError as outgrown:
                    integrators = [
                        old if wider is None else self._fresh(index, wider, resources)
                        for index, old, wider in zip(
                            block.factors, integrators, outgrown.wider, strict=True
                        )
                    ]
                adaptation = self._set_up(block, integrators, monitor, None)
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

    def _integrators(self, block: Block, resources: Resources) -> list[Integrator]:
        """Return each factor's integrator. Copies share one, unless its nodes are random.

        Groups that differ only in their observations start from the same nodes.
        """
        problem, curve = self.problem, self.problem.curve
        integrators: list[Integrator] = []
        factors = [curve.factors[index] for index in block.factors]
        copies = alike = first_copies(factors)
        if len(factors) > MANY_FACTORS and self.saved is None and self.fixed is None:
            alike = first_copies(factors, np.column_stack([curve.baseline, problem.noise.scale]))
        for index, original, first in zip(block.factors, copies, alike, strict=True):
            if first == len(integrators) or not isinstance(integrators[first], Cubature):
                integrator = self._integrator(index, resources)
            elif original < len(integrators):
                integrator = integrators[original]
            else:
                integrator = integrators[first].moved_to(resources)
                integrator.integrand = Integrand(curve, curve.factors[index], problem.row_label)
            integrators.append(integrator)
        return integrators

    def _named(self, block: Block, result: BlockResult | Conflict) -> BlockResult | Conflict:
        """Give the result's own copies of a shared integrator the parameters of their factors."""
        if isinstance(result, BlockResult):
            for index, (integrator, *_) in zip(block.factors, result.factors, strict=True):
                integrator.integrand = copy(integrator.integrand)
                integrator.integrand.factor = self.problem.curve.factors[index]
        return result

    def _integrator(self, index: int, resources: Resources) -> Integrator:
        curve = self.problem.curve
        integrand = Integrand(curve, curve.factors[index], self.problem.row_label)
        noise_scale = self.problem.noise.scale[integrand.rows]
        if self.previous is not None and self.fixed is None:
            old = self.previous.factors[index].integrator
            served = noise_scale > old.basis.unit / _NARROWER_NOISE
            precise = old.basis.floor < _EXACT_BASIS or served.all()
            if precise and type(old) is method_for(integrand, self.tolerance):
                return old.restored(resources)
        layouts = self.saved.layouts if self.saved else ()
        layout = layouts[index] if len(layouts) == len(curve.factors) else None
        return self._fresh(index, resumed_within(integrand, layout), resources, layout)

    def _fresh(
        self,
        index: int,
        integrand: Integrand,
        resources: Resources,
        layout: dict[str, Array] | None = None,
    ) -> Integrator:
        return new_integrator(
            integrand,
            self.tolerance,
            self.problem.noise.scale[integrand.rows],
            resources,
            seed=int(np.random.default_rng([self.seed, index]).integers(2**39)),
            layout=layout,
            multipliers=None if self.fixed is None else self.fixed[integrand.rows],
        )

    def _set_up(
        self, block: Block, integrators: list[Integrator], monitor: Monitor, guess: Move | None
    ) -> Adaptation:
        problem, linear = self.problem, self.problem.curve.linear
        rows = _selector(block.rows, len(problem.observed))
        observed, baseline, weights = (
            problem.observed[rows],
            problem.curve.baseline[rows],
            problem.weights[rows],
        )
        noise, term, point = problem.noise.take(block.rows), None, None
        if len(block.columns):
            design = linear.design if isinstance(rows, slice) else linear.design[rows]
            if len(block.columns) < linear.law.size:
                design = design[:, block.columns]
            term = LinearTerm(best_storage(design), linear.law.take(block.columns))
            if guess is None and not integrators:
                point = head_start(Rows(observed, baseline, noise, weights), term, monitor.tick)
        balances = point.dual.balances if point else Balances(observed, baseline, noise, weights)
        default = max([Cubature.default_tolerance, *(x.default_tolerance for x in integrators)])
        adaptation = Adaptation(
            balances, block.rows, term, integrators, self.tolerance or default, monitor
        )
        if point:
            adaptation.point = point
        else:
            adaptation.start_from(guess)
        return adaptation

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
        noise, observed = adaptation.balances.noise.scale, adaptation.balances.observed
        if EPS * np.abs(adaptation.balances.baseline).max() > _DROWNED * noise.min():
            self._require_digits(block.rows, (noise > 0) * (noise + np.abs(observed)), _DROWNED)
        is_warm = adaptation.point.noise.eta.any()
        for attempt in range(3):
            if attempt:
                adaptation.start_from(None)
            try:
                return collect(adaptation.solve())
            except BlockedError as blocked:
                if on_remnant := self._on_remnant(block, blocked.descent, adaptation.monitor):
                    return on_remnant
                if conflict := self._conflict(adaptation, blocked.descent, blocked.proven):
                    return conflict
                if not (blocked.proven and adaptation.integrators) and (attempt or not is_warm):
                    break  # a second try would only repeat the first
        raise OverBudgetError(
            "Newton's method stalled, though the data are not provably infeasible"
        )

    def _on_remnant(self, block: Block, descent: Descent, monitor: Monitor) -> BlockResult | None:
        """Solve with the linear term confined to the remnant that blocked a descent, if any."""
        move = remnant_direction(descent) if len(block.columns) else None
        if move is None or any(eta.any() for eta in move.etas[1:]):
            return None
        curve, linear = self.problem.curve, self.problem.curve.linear
        slope = np.bincount(block.columns, move.etas[0], linear.law.size)
        if (remnant := LawRemnant.of(linear.law, slope)) is None:
            return None
        law = remnant.confined()
        baseline = curve.baseline + linear.design @ (law.center - linear.law.center)
        # A row that is pinned whole is met but for the rounding of that difference.
        wanted = self.problem.observed - self.problem.noise.center
        is_met = np.abs(wanted - baseline) <= _CANCELLED * np.abs(curve.baseline)
        baseline = np.where(is_met, wanted, baseline)
        curve = replace(curve, baseline=baseline, linear=replace(linear, law=law))
        confined = replace(self, problem=replace(self.problem, curve=curve), diagnose=False)
        if isinstance(result := confined(block, monitor), Conflict):
            return None
        # A finite λ that is steep enough gives the same P*, and needs no other care.
        length = remnant.length(np.bincount(block.columns, result.linear_tilt, law.size))
        return result._replace(
            multipliers=result.multipliers + length * move.multipliers,
            linear_tilt=result.linear_tilt + length * move.etas[0],
        )

    def _conflict(self, adaptation: Adaptation, descent: Descent, proven: bool) -> Conflict | None:
        if any(each.checked_size > _UNPROVABLE for each in adaptation.integrators):
            return None
        if proven and not self.diagnose:
            conflict: Conflict | None = proven_conflict(descent)
        else:
            reach = adaptation.reach if adaptation.integrators else None
            tick = adaptation.monitor.tick
            conflict = find_conflict(descent, proven, adaptation.dual(), reach, tick)
        if conflict is not None:
            adaptation.require_room_for_reach(conflict.certificate)
            if conflict.on_boundary:
                involved = adaptation.rows[conflict.weights == conflict.weights.max()]
                self._require_digits(involved, np.abs(self.problem.observed[involved]), _BLURRED)
        return conflict

    def _require_digits(self, rows: Array, sizes: Array, most_lost: float) -> None:
        """Refuse rows whose sizes drown in the rounding of the curve's value at the prior mean."""
        baseline = self.problem.curve.baseline[rows]
        drowned = np.flatnonzero((sizes > 0) & (EPS * np.abs(baseline) > most_lost * sizes))
        if drowned.size:
            row = int(rows[drowned[0]])
            raise ConvergenceError(
                f"The priors put the mean of {self.problem.row_label(row)} near "
                f"{baseline[drowned[0]]:.3g}, and floating point cannot balance that against "
                f"{self.problem.observed[row]:.3g}. Narrow the bounds, or drop the extreme points."
            )

    def _parameters(self, block: Block) -> Array:
        curve = self.problem.curve
        factors = [curve.factors[index] for index in block.factors]
        own = [part for factor in factors for part in (factor.nonlinear, factor.affine)]
        return np.concatenate([curve.linear.parameters[block.columns], *own]).astype(int)

    def roughly(self) -> "BlockSolver":
        """Return a solver that only finds out whether blocks are feasible."""
        return replace(self, tolerance=_FEASIBILITY_ONLY)


def _selector(index: Array, size: int) -> Array | slice:
    return slice(None) if len(index) == size else index
