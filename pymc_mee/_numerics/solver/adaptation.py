"""Alternate between solving for λ on the nodes and choosing nodes for λ, until both hold.

This is a trust-region method on a sample average approximation. Each round runs Newton's method on
fixed nodes until it converges or the tilt has moved as far, in KL divergence, as they are trusted.
Then the nodes follow the tilt, or are sharpened until their error meets the tolerance.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.dual import Balances, Dual, DualPoint, Move
from pymc_mee._numerics.dual.newton import Descent, Status, minimize, repair, retreat, warm_start
from pymc_mee._numerics.dual.terms import LinearTerm, Term
from pymc_mee._numerics.integration.batch import MANY_FACTORS
from pymc_mee._numerics.integration.cubature import Cubature
from pymc_mee._numerics.integration.integrand import Integrand
from pymc_mee._numerics.integration.integrator import Focus, Integrator
from pymc_mee._numerics.integration.nodes import Nodes
from pymc_mee._numerics.integration.stack import Stack, factor_moments
from pymc_mee._numerics.integration.summary import FactorSummary
from pymc_mee._numerics.integration.tails import Tails, widened_for_pile
from pymc_mee._numerics.integration.term import NodeTerm, node_term
from pymc_mee._numerics.solver.assessment import Assessment, assess, factor_summaries
from pymc_mee._numerics.solver.masses import can_settle, settle
from pymc_mee._numerics.solver.shedding import shed_spikes
from pymc_mee._numerics.solver.thinning import Thinning, descend_on_samples, is_worth_thinning
from pymc_mee._utils.indexing import once_each
from pymc_mee._utils.matrices import embed
from pymc_mee._utils.monitor import Monitor, OverBudgetError, logger
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import normalized

_MOST_ROUNDS = 200
_MOST_STEPS = 300
_STEPS_A_ROUND = 25
_MOST_STUCK = 50  # rounds whose steps run out; along a steep wall of φ progress is slow
_ROUGH = 0.5  # an error, in sds, too large for nodes to be worth sharpening
_MOST_SETTLED = 8  # packed factors; each adds dozens of columns over all rows to a step of `settle`
_CLOSE = 0.03  # an error of the means after which one more refinement tends to be the last
_SCATTERED = 4  # a factor with less than one row in so many is stored as sparse
_MOST_FOUND = 4096  # points kept from the searches of each factor
_OVERSHOT = 0.3  # a rise in log 𝒫 on new nodes, beyond which λ is drawn back
_SPIKED = 3.0  # and one that leaves the old nodes too little mass for Newton's method to see


class BlockedError(Exception):
    """Newton's method can go no further; the data may be infeasible."""

    def __init__(self, descent: Descent, proven: bool) -> None:
        self.descent, self.proven = descent, proven


class OutgrownError(Exception):
    """The solution lies partly outside the cubes of some factors, which come with wider ones."""

    def __init__(self, wider: Sequence[Integrand | None]) -> None:
        self.wider = wider


@dataclass
class Adaptation:
    """One independent block of a problem, while it is being solved."""

    balances: Balances
    rows: Array  # the block's observations, among all
    linear: LinearTerm | None
    integrators: Sequence[Integrator]  # by factor; copies of one factor may share theirs
    tolerance: float
    monitor: Monitor
    iterations: int = 0

    def __post_init__(self) -> None:
        self._places = []  # for each factor: which of its rows are balances, and which ones
        for integrator in self.integrators:
            rows = integrator.integrand.rows
            places = np.searchsorted(self.rows, rows)
            used = places < len(self.rows)
            used[used] = self.rows[places[used]] == rows[used]
            self._places.append((used, places[used]))
        filled = sum(len(places) for _, places in self._places) / max(len(self.rows), 1)
        packed = [at for at, each in enumerate(self.integrators) if each.integrand.packing]
        self._stacked = bool(packed) or len(self.integrators) > max(
            MANY_FACTORS, _SCATTERED * filled
        )
        self._settling = [at for at in packed if can_settle(self.integrators[at])]
        if len(packed) > _MOST_SETTLED or self.balances.inequalities.size:
            self._settling = []
        # Among many factors, the one that moves most would hold all others back.
        many = len(self.integrators) > MANY_FACTORS
        self._trust = [each.trust * each.boldness**many for each in self.integrators]
        self.reached: Assessment | None = None  # the last one at which the balances held
        self.found = [integrator.nodes[:0] for integrator in self.integrators]
        self.point: DualPoint
        self._summarized: tuple[DualPoint | None, list[FactorSummary]] = None, []

    def dual(self, nodes: Sequence[Nodes] | None = None) -> Dual:
        """Return the dual on the integrators' nodes, or on others."""
        terms: list[Term] = [] if self.linear is None else [self.linear]
        chosen = [each.nodes for each in self.integrators] if nodes is None else nodes
        factors = once_each(self._term, self.integrators, range(len(chosen)), chosen)
        if self._stacked:
            stack = Stack(factors, [places for _, places in self._places], len(self.rows))
            return Dual(self.balances, [*terms, stack])
        return Dual(self.balances, [*terms, *factors])

    def _term(self, integrator: Integrator, index: int, nodes: Nodes) -> NodeTerm:
        used, places = self._places[index]
        design, extent = integrator.basis.design, integrator.extent
        if not used.all():
            design, extent = design[used], extent[:, used]
        if not self._stacked:
            if len(places) < len(self.rows) / _SCATTERED:
                design = sparse.csr_array(design)
            design = embed(design, places, len(self.rows))
            extent = embed(extent.T, places, len(self.rows)).T
        return node_term(design, nodes, extent, self._trust[index])

    def _lifted(self, dual: Dual, move: Move) -> Move:
        """Carry a move over to a dual whose bases may have grown."""
        if not self._stacked:
            return dual.lift(move.multipliers, move.etas)
        n_linear = len(dual.terms) - 1  # the stack comes last
        known, factors = move.etas[:n_linear], move.etas[n_linear:]
        # The factors keep their tilts unless a basis has grown, which shifts the later coordinates.
        if sum(map(len, factors)) == dual.terms[-1].design.shape[1]:
            known.append(np.concatenate(factors))
        return dual.lift(move.multipliers, known)

    def on_factor(self, index: int, multipliers: Array) -> Array:
        used, places = self._places[index]
        spread = np.zeros(len(used))
        spread[used] = multipliers[places]
        return spread

    def start_from(self, guess: Move | None) -> None:
        dual = self.dual()
        self.point = (
            dual.at(dual.origin()) if guess is None else warm_start(dual, self._lifted(dual, guess))
        )

    def solve(self) -> Assessment:
        """Move `point` to the solution."""
        safe, stuck = self.point.dual.origin(), 0
        if self.integrators and not self.point.noise.eta.any():
            self._resolve_curve()
        self._approach()
        most_steps, rehearsed = _STEPS_A_ROUND if self.integrators else _MOST_STEPS, None
        for round_ in range(_MOST_ROUNDS):
            descent = rehearsed or minimize(self.point, most_steps, self.monitor.tick)
            self.point, status = descent.point, descent.status
            self.iterations += descent.iterations
            self._report(
                f"Round {round_ + 1}", f"{descent.iterations} steps, {status.name.lower()}"
            )
            stuck += status is Status.STUCK
            self._require_room(self._widened_for_pile)
            if status is Status.BLOCKED and self._confirms(descent.direction, descent.point):
                raise BlockedError(descent, proven=True)
            if stuck > (_MOST_STUCK if self.integrators else 0):
                raise BlockedError(descent, proven=False)
            converged = status is Status.CONVERGED and not rehearsed
            assessment, before = self._assess(responsive=True), self._consistent()
            self.reached = assessment if converged else self.reached
            if converged and not self.improve(assessment):
                return assessment
            if not converged:
                self._follow(assessment)
            is_far = status is Status.MOVED or self._has_rough_cells(assessment)
            rehearsed = self._rehearse(before, assessment, safe) if is_far else None
            if rehearsed is None:
                self.point, safe = self._resume(before, safe, converged)
        raise OverBudgetError(f"λ and the nodes did not settle in {_MOST_ROUNDS} rounds")

    def _has_rough_cells(self, assessment: Assessment) -> bool:
        """Say whether cubature errs widely. Particles may do so until λ has converged on them."""
        pairs = zip(self.integrators, assessment.errors, strict=True)
        return any(error > _ROUGH for each, error in pairs if isinstance(each, Cubature))

    def _rehearse(self, before: DualPoint, assessment: Assessment, safe: Move) -> Descent | None:
        """Take the next round's steps on a sample of the nodes, if they are many."""
        if self._stacked or not any(map(is_worth_thinning, self.integrators, assessment.focuses)):
            return None
        dual = self.dual()
        return descend_on_samples(
            dual.at(self._lifted(dual, before.position)),
            before,
            once_each(Thinning, self.integrators, assessment.focuses),
            lambda last, samples: self._resume(last, safe, False, samples)[0],
            lambda start: minimize(start, _STEPS_A_ROUND, self.monitor.tick),
        )

    def _approach(self) -> None:
        """Alternate `settle` and better nodes, which spares the last digits of λ on rough ones."""
        is_guess = bool(self.point.noise.eta.any())
        settled, worst = self._settled(self.point, is_guess), np.inf
        while settled is not None:
            self.point = settled
            if worst < _CLOSE:
                return
            self._report("Approach", "masses settled")
            self._require_room(self._widened_for_pile)
            assessment, before = self._assess(responsive=True), self._consistent()
            if not self._sharpen(assessment):
                return
            self.point, _ = self._resume(before, settled.dual.origin(), converged=False)
            settled, worst = self.point if self._settling else None, assessment.worst

    def _settled(self, point: DualPoint, is_guess: bool = False) -> DualPoint | None:
        """Return a point next to the minimum, if groups share a factor and `settle` serves them."""
        if not self._settling or point.value == np.inf:
            return None
        found, steps = settle(point, self._settling, self.monitor.tick, is_guess)
        self.iterations += steps
        if found is None:
            self._settling = []
        return found

    def _follow(self, assessment: Assessment) -> None:
        """Let the nodes follow the tilt, and trust those further that did not have to."""

        def trust_after(integrator: Integrator, focus: Focus, trust: float) -> float:
            before = integrator.nodes
            integrator.follow(focus)
            growth = integrator.boldness ** (1 if integrator.nodes is before else -1)
            return max(trust * growth, integrator.trust)

        self._trust = once_each(trust_after, self.integrators, assessment.focuses, self._trust)

    def _report(self, stage: str, outcome: str) -> None:
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug(
                "%s on %d balances and %d nodes: %s; dual %.10g, residual %.1e, last error "
                "of the means %.1e",
                stage,
                len(self.rows),
                sum(len(integrator.nodes) for integrator in self.integrators),
                outcome,
                self.point.value,
                self.point.imbalance.max(initial=0),
                np.nan if self.reached is None else self.reached.worst,
            )

    def _resolve_curve(self) -> None:
        """Before λ moves, refine nodes that are too sparse to show the shape of φ."""
        assessment = self._assess(responsive=True)
        jobs = zip(self.integrators, assessment.focuses, assessment.errors, strict=True)
        for integrator, focus, error in _distinct(jobs):
            integrator.resolve_curve(focus, error)
        self.start_from(None)

    def integrate(self, multipliers: Array) -> Assessment:
        """Choose nodes for a fixed λ."""
        rough = True
        for round_ in range(_MOST_ROUNDS):
            dual = self.dual()
            self.point = dual.at(dual.lift(multipliers))
            self._require_room(self._widened_for_pile)
            assessment = self._assess(responsive=False)
            self.reached = assessment
            self._report(f"Round {round_ + 1}", "λ is given")
            rough = rough and max(assessment.errors, default=0) > _ROUGH
            if rough:
                self._follow(assessment)
            elif not self.improve(assessment):
                return assessment
        raise OverBudgetError(f"the nodes did not settle in {_MOST_ROUNDS} rounds")

    def improve(self, assessment: Assessment) -> bool:
        """Add nodes where they fall short or miss mass, and say whether any was added."""
        if self._sharpen(assessment):
            return True
        jobs = _distinct(zip(self.integrators, assessment.focuses, assessment.goals, strict=True))
        return sum(each.finds_missed_mass(focus, goal) for each, focus, goal in jobs) > 0

    def _sharpen(self, assessment: Assessment) -> bool:
        """Add nodes where they fall short, and say whether any did."""
        fields = assessment.focuses, assessment.errors, assessment.goals
        jobs = zip(self.integrators, *fields, strict=True)
        if short := _distinct(job for job in jobs if not job[2] <= job[3]):
            digits = np.log(max(assessment.worst, self.tolerance)) / np.log(self.tolerance)
            count = sum(len(integrator.nodes) for integrator in self.integrators)
            self.monitor.report(0.9 * digits, f"{count:,} nodes, error {assessment.worst:.0e}")
        for integrator, focus, error, goal in short:
            integrator.sharpen(focus, error, goal)
        return bool(short)

    def _assess(self, responsive: bool) -> Assessment:
        multipliers = [
            self.on_factor(i, self.point.noise.eta) for i in range(len(self.integrators))
        ]
        found = assess(self.point, self.integrators, multipliers, self.tolerance, responsive)
        self._summarized = self.point, found.summaries
        return found

    def moments(self) -> tuple[Array, Array]:
        """Return the means and sds of the block's parameters."""
        # Once a point is assessed, refinement may overwrite its nodes.
        assessed, summaries = self._summarized
        summaries = summaries if assessed is self.point else factor_summaries(self.point)
        pairs = [(summary.mean, summary.variance) for summary in summaries]
        if self.linear is not None:
            moments = self.point.terms[0]
            pairs.insert(0, (self.linear.law.center + moments.mean, moments.detail))
        mean, variance = np.hstack([np.zeros((2, 0)), *map(np.array, pairs)])
        return mean, np.sqrt(variance)

    def reach(self, direction: Array, thorough: bool) -> Dual:
        """Return the dual on the nodes and the points that lie furthest against a direction."""
        reached = []
        for index, integrator in enumerate(self.integrators):
            towards = self.on_factor(index, direction)
            known = Nodes.join([self.found[index], integrator.nodes])
            deepest = integrator.deepest(towards, known, thorough)
            self.found[index] = Nodes.join([self.found[index], deepest])[-_MOST_FOUND:]
            integrator.notice(deepest)
            reached.append(Nodes.join([deepest, known]))
        return self.dual(reached)

    def require_room_for_mass(self, assessment: Assessment) -> None:
        """Raise `OutgrownError` if P* has mass at an open end of some factor's cube."""

        def widened(index: int, integrator: Integrator) -> Integrand | None:
            focus, nodes = assessment.focuses[index], integrator.nodes
            probability = normalized(nodes.log_density(focus.on(integrator.basis).eta))[1]
            tails = Tails(integrator.integrand, nodes.cube[probability.argmax()])
            return tails.widened_for_mass(focus.multipliers, focus.log_mgf, nodes, probability)

        self._require_room(widened)

    def require_room_for_reach(self, direction: Array) -> None:
        """Raise `OutgrownError` if φ goes further against a direction beyond some factor's cube."""

        def widened(index: int, integrator: Integrator) -> Integrand | None:
            towards, basis = self.on_factor(index, direction), integrator.basis
            nodes = Nodes.join([self.found[index], integrator.nodes])
            lowest = nodes.lowest_values(towards @ basis.design)[0]
            lowest[nodes.log_weight == -np.inf] = np.inf
            tails = Tails(integrator.integrand, nodes.cube[lowest.argmin()])
            return tails.widened_for_reach(towards, lowest.min(), basis.unit)

        self._require_room(widened)

    def _widened_for_pile(self, index: int, integrator: Integrator) -> Integrand | None:
        detail = factor_moments(self.point)[1][index].detail
        return widened_for_pile(integrator.integrand, integrator.nodes, detail.probability)

    def _require_room(self, widened: Callable[[int, Integrator], Integrand | None]) -> None:
        wider = [
            widened(index, each) if each.integrand.cube_map.open_ends.any() else None
            for index, each in enumerate(self.integrators)
        ]
        if any(wider):
            raise OutgrownError(wider)

    def _confirms(self, direction: Move, near: DualPoint) -> bool:
        """Say whether a direction that separates the data from the nodes does so from all of φ."""
        if not self.integrators:
            return True
        for thorough in (False, True):
            dual = self.reach(direction.multipliers, thorough)
            if dual.margin(self._lifted(dual, direction), near) > 1:
                return False
        return True

    def _consistent(self) -> DualPoint:
        """Return `point`, mended if its η are not the images of its λ. Call it before nodes change.

        Inexact steps beside a vast φ part them, and would balance the data at a wrong P*.
        """
        dual, position = self.point.dual, self.point.position
        if not self.integrators or dual.is_lifted(position):
            return self.point
        mended = warm_start(dual, position)
        mended.roots  # noqa: B018  (kept, as an assessed point's are)
        return mended

    def _resume(
        self, before: DualPoint, safe: Move, converged: bool, nodes: Sequence[Nodes] | None = None
    ) -> tuple[DualPoint, Move]:
        """Carry λ over to new nodes, drawing it back if they show that it overshot."""
        dual = self.dual(nodes)
        point = dual.at(self._lifted(dual, before.position))
        pairs = zip(point.terms, before.terms, strict=True)
        is_safe = sum(now.log_mgf - then.log_mgf for now, then in pairs) < _OVERSHOT
        if not (is_safe and converged) and (settled := self._settled(point)):
            return settled, safe
        if is_safe:
            return point, point.position
        refuge = min(
            dual.at(self._lifted(dual, safe)), dual.at(dual.origin()), key=lambda p: p.value
        )
        candidates = [retreat(refuge, point), point]
        if before.value + _SPIKED < point.value < np.inf and not self._stacked:
            point = shed_spikes(before, point, self.monitor.tick)
            candidates.append(point)
        if point.value < np.inf:
            candidates.append(repair(point, before.value))
        return min(candidates, key=lambda p: p.value), refuge.position


def _distinct[Job: tuple](jobs: Iterable[Job]) -> list[Job]:
    """Return one job for each integrator, which is a job's first entry."""
    return list({id(job[0]): job for job in jobs}.values())
