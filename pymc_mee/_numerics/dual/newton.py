"""Damped Newton descent on the dual: the one solver behind every estimate.

Each step is δ = −H⁻¹g, shortened or lengthened by a line search. Its size is the squared Newton
decrement gᵀH⁻¹g, twice the fall in D that it foresees (Boyd and Vandenberghe, Convex Optimization).
Inside the reachable set the decrement falls quadratically. Towards a boundary the balances close
too, but each step leaves 1/e of it, which tells the two apart.

A likelihood's term is known by its expansion about a curve, which follows E[φ] between steps.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from operator import is_
from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.dual import Dual, DualPoint, Move
from pymc_mee._numerics.dual.line_search import FAR_ENOUGH, line_search
from pymc_mee._numerics.dual.step import Step, newton_step, reconciling_step
from pymc_mee._numerics.laws.expansion import advance, expanded_at, expansions
from pymc_mee._utils.indexing import once_each

_BALANCED = 1e-10  # in each row's natural unit
_FEW_ROWS, _MOST_SLACKENING = 1000, 100  # more rows average out a looser balance, up to a point
_BALANCED_IF_ITERATIVE = 1e-5  # each further digit costs as much as the first did
_ROUGHEST = 0.25  # the residual of an early iterative step, whose quadratic model is no truer
_AIM = 0.5  # the share of the allowed imbalance that a last iterative step tries to leave
_BALANCED_IF_STALLED = 1e-7
_BALANCED_AT_FLOOR = 1e-3  # where a wide spread of φ magnifies the rounding in the exponent
_ROUNDINGS = 30  # the multiple of its foreseen rounding that a stalled balance may keep

# Decrements
_FAR = 5.0  # P* is some sds away, and nodes without mass may yet gain it
_NEAR = 1e-4  # P* is within a hundredth of an sd of the solution
_FLOOR = 1e-14  # the rounding of D itself
_SPENT = 1e-24  # a step would change nothing, unless the balances say otherwise

# Shares of the last decrement, or of the first slope, that a step leaves; a boundary leaves 1/e
_BRISK, _STALLED = 0.2, 0.7
_LEVEL, _STILL_FALLING = 0.15, 0.3

_CUT_SHORT = 0.5  # the length of a step that has met a wall
_HELD = 1e-2  # the share of its slope, and of the imbalance, left by a step whose model held
_WITHIN_NOISE = 3.0  # sds of imbalance, at which a curve is worth expanding about
_STRAIGHT = 100  # an expansion's sd, over its expected one, at which only the floor bends it
_EXPANDED = 1e-8  # an error of the likelihoods' expansions, in sds, at which they may stay

# A step towards a boundary changes some log density by 1 or more. One that changes none by as much
# has only strayed along redundant balances.
_IDLE = 0.1

_MOST_STALLS = 30
_SHEDDING = 0.8  # a row that keeps less of its sd over a step is still losing an outlier
_MOST_REPAIRS = 60
_REPAIRED, _WORTH_REPAIRING = 0.1, 0.02  # D's excess over its old level, and its fall in a step


class Status(Enum):
    """Why a descent ended."""

    CONVERGED = auto()
    MOVED = auto()  # as far as the nodes can be trusted
    BLOCKED = auto()  # a direction separates the data from all that the terms can reach
    STUCK = auto()


class Descent(NamedTuple):
    """Where a descent ended. The `direction` is the separating one, or the last step."""

    status: Status
    point: DualPoint
    direction: Move
    iterations: int


def minimize(
    start: DualPoint,
    most_steps: int,
    tick: Callable[[], None] = lambda: None,
    close: float = 0.0,
) -> Descent:
    """Descend from `start`, calling `tick` before each step.

    After a step with a decrement below `close` it counts as converged, though not yet balanced.
    """
    balances, point, steps = start.dual.balances, start, 0
    is_final = not balances.has_likelihoods
    if not is_final and start.dual.has_operator and not start.noise.eta.any():
        point = _with_straight_losses(start)
    while True:
        descent = _descend(point, start, most_steps - steps, tick, is_final, close)
        point, steps = descent.point, steps + descent.iterations
        if is_final or descent.status is not Status.CONVERGED:
            return descent._replace(iterations=steps)
        curve, tilt = balances.baseline + point.shift, point.noise.eta / balances.weights
        noise, error = advance(balances.noise, curve, balances.weights, tilt)
        point, is_final = point.with_noise(noise), error < max(_EXPANDED, _balanced(point))
        if is_final and point.imbalance.max() < _balanced(point):
            return Descent(Status.CONVERGED, point, descent.direction, steps)
        if steps >= most_steps:
            return Descent(Status.STUCK, point, descent.direction, steps)


def _with_straight_losses(origin: DualPoint) -> DualPoint:
    """Start at λ = ℓ′ where ℓ is straight, as for a count of 0, since the solution has that λ.

    The fall of D along those rows would else drive every step into the ends of the tilts' domain.
    """
    dual, multipliers = origin.dual, np.zeros(len(origin.noise.eta))
    for rows, law in expansions(dual.balances.noise):
        multipliers[rows] = np.where(law.sd > _STRAIGHT * law.scale, law.loss.slope, 0)
    point = dual.at(dual.lift(multipliers * dual.balances.weights))
    return point if point.value < origin.value else origin


def _balanced(point: DualPoint) -> float:
    if point.dual.has_operator and not point.dual.balances.noiseless.any():
        return _BALANCED_IF_ITERATIVE
    return float(_BALANCED * np.clip(len(point.noise.eta) / _FEW_ROWS, 1, _MOST_SLACKENING))


def _forcing(point: DualPoint, balanced: float) -> float:
    """Return the residual for an iterative step (Dembo, Eisenstat and Steihaug).

    It falls with the imbalance, as each restart loses ground, but asks for no needless digit.
    """
    imbalance = max(point.imbalance.max(), balanced)
    return float(max(min(_ROUGHEST, imbalance), _AIM * balanced / imbalance))


def _descend(
    point: DualPoint,
    start: DualPoint,
    most_steps: int,
    tick: Callable[[], None],
    is_final: bool,
    close: float,
) -> Descent:
    """Descend under fixed noise: to the end if it `is_final`, and otherwise most of the way."""
    previous, stalls, balanced = np.inf, 0, _balanced(point)
    # Iteration pays for each digit, so it renews the expansions after any step that gains.
    share, sds = (1.0, _WITHIN_NOISE) if point.dual.has_operator else (_HELD, 1.0)
    enough = 0.0 if is_final else share * min(point.imbalance.max(), sds)
    if (
        not is_final
        and point.imbalance.max() < balanced
        and not point.dual.balances.noiseless.any()
    ):
        return Descent(Status.CONVERGED, point, point.position, 1)  # the step that led here
    spread = np.zeros(1)  # at the last stall
    wary = False
    for iteration in range(1, most_steps + 1):
        tick()
        step = newton_step(_wary(point) if wary else point, _forcing(point, balanced))
        status, direction = None, step.move
        spent = step.decrement <= _SPENT and point.imbalance.max() <= balanced
        if spent or not 0 < step.decrement < np.inf:
            status = _verdict_at_stall(point, step)
        else:
            trial = line_search(point, step.move, step.decrement, start)
            point, near = trial.point, step.decrement < _NEAR
            brisk = trial.length == 1 and step.decrement < _BRISK * previous
            settling = brisk and near and abs(trial.slope) < _LEVEL
            stalls = stalls + 1 if near and step.decrement > _STALLED * previous else 0
            previous = step.decrement
            wary = step.decrement > _FAR and (wary or trial.length < _CUT_SHORT)
            held = enough and abs(trial.slope) < share and point.imbalance.max() < enough
            if held or step.decrement < close or (settling and point.imbalance.max() < balanced):
                status = Status.CONVERGED
            elif (not brisk or trial.slope < -_STILL_FALLING) and (
                blocking := _separating(point, step.move, point.position)
            ):
                status, direction = Status.BLOCKED, blocking
            elif trial.drift > FAR_ENOUGH:
                status = Status.MOVED
            elif trial.length == 0:
                status = _verdict_at_stall(point, step)
            elif stalls:
                # While the tilt sheds an outlier's weight, that holds the steps back, and neither
                # D nor the balances move. Only the spread shows progress.
                before, spread = spread, np.sqrt(step.curvature.row_variance)
                shedding = np.any(spread < _SHEDDING * before)
                settled = not shedding and stalls > 1
                stalls = 1 if shedding else stalls
                status = _verdict_at_stall(point, step, settled)
                if status is Status.STUCK and stalls < _MOST_STALLS:
                    status = None
        if status is not None:
            return Descent(status, point, direction, iteration)
    return Descent(Status.STUCK, point, direction, most_steps)


def _wary(point: DualPoint) -> DualPoint:
    """Return the point with a curvature that foresees the walls which cut steps short."""
    terms = once_each(lambda term, at: term.wary(at), point.dual.terms, point.terms)
    return point if all(map(is_, terms, point.terms)) else replace(point, terms=terms)


def warm_start(dual: Dual, guess: Move) -> DualPoint:
    """Return a good point near a guess, whose η need not be the images of its λ."""
    multipliers = guess.multipliers.copy()
    rows, sign = dual.balances.inequalities, dual.balances.sign
    multipliers[rows[sign * multipliers[rows] < 0]] = 0
    point = dual.at(Move(multipliers, guess.etas))
    if dual.balances.has_likelihoods and point.value < np.inf:
        point = _best_expanded(point)
        dual = point.dual
    if point.value < np.inf:
        point = dual.moved(point.position, reconciling_step(point), 1.0)
    if not (point.value < np.inf and dual.is_lifted(point.position)):
        point = dual.at(dual.lift(multipliers))
    return point if point.value <= 0 else retreat(dual.at(dual.origin()), point)


def _best_expanded(point: DualPoint) -> DualPoint:
    """Expand the likelihoods about the point's own curve, if it then balances better."""
    balances, before = point.dual.balances, point.imbalance.max()
    noise, curve = balances.noise, balances.baseline + point.shift
    moved = expanded_at(noise, curve)
    if all(np.isfinite(law.loss.value).all() for _, law in expansions(moved)):
        point = point.with_noise(moved)
    return point if point.imbalance.max() <= before else point.with_noise(noise)


def retreat(safe: DualPoint, overshot: DualPoint) -> DualPoint:
    """Return about the lowest point on the way from `safe` to `overshot`."""
    move = overshot.position.minus(safe.position)
    decrement = -float(safe.gradient @ move.multipliers)
    if not 0 < decrement < np.inf:
        return safe
    return line_search(safe, move, decrement, safe).point


def repair(point: DualPoint, level: float) -> DualPoint:
    """Bring D back down towards `level` after new nodes have shown spikes of density.

    Each step takes λ off one spike, which hardly moves the rest of P*.
    """
    for _ in range(_MOST_REPAIRS):
        step = newton_step(_wary(point))
        if not 0 < step.decrement < np.inf:
            break
        before, point = point.value, line_search(point, step.move, step.decrement, None).point
        if point.value < level + _REPAIRED or not before - point.value > _WORTH_REPAIRING:
            break
    return point


def _separating(point: DualPoint, *directions: Move) -> Move | None:
    return next((x for x in directions if point.dual.margin(x, point, _IDLE) <= 1), None)


def _verdict_at_stall(point: DualPoint, step: Step, settled: bool = True) -> Status:
    """Accept a point that cannot be improved if only rounding keeps it from balance.

    Rounding excuses nothing until the spread of φ under the tilt has `settled`.
    """
    allowed = _BALANCED_IF_STALLED
    if settled and point.imbalance.max() > allowed:
        allowed += _ROUNDINGS * point.rounding / point.dual.unit
        allowed += _BALANCED_AT_FLOOR * (0 < step.decrement < _FLOOR)
    balanced = step.decrement < _NEAR and np.all(point.imbalance <= allowed)
    return Status.CONVERGED if balanced else Status.STUCK
