"""Damped Newton descent on the dual: the one solver behind every estimate."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.dual import Dual, DualPoint, Move
from pymc_mee._numerics.dual.line_search import line_search
from pymc_mee._numerics.dual.step import Step, newton_step, reconciling_step

_BALANCED = 1e-10  # in each row's natural unit; looser where many rows average it out
_BALANCED_IF_STALLED = 1e-7
_MOST_REPAIRS = 60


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
) -> Descent:
    """Descend from `start`, calling `tick` before each step."""
    point, previous, stalls = start, np.inf, 0
    balanced = _BALANCED * np.clip(len(start.noise.eta) / 1000, 1, 100)
    for iteration in range(1, most_steps + 1):
        tick()
        step = newton_step(point)
        status, direction = None, step.move
        if not 1e-24 < step.decrement < np.inf:
            status = _verdict_at_stall(point, step)
        else:
            trial = line_search(point, step.move, step.decrement, start)
            point = trial.point
            # Near a boundary the balances close too, but each step leaves 1/e of the slope.
            brisk = trial.length == 1 and step.decrement < 0.2 * previous
            settling = brisk and abs(trial.slope) < 0.15 and step.decrement < 1e-4
            stalls = stalls + 1 if 0.7 * previous < step.decrement < 1e-4 else 0
            previous = step.decrement
            if settling and point.imbalance.max() < balanced:
                status = Status.CONVERGED
            elif (not brisk or trial.slope < -0.3) and (
                blocking := _separating(point, step.move, point.position)
            ):
                status, direction = Status.BLOCKED, blocking
            elif trial.drift > 0.5:
                status = Status.MOVED
            elif trial.length == 0 or stalls:
                status = _verdict_at_stall(point, step)
                if status is Status.STUCK and trial.length > 0 and stalls < 30:
                    status = None
        if status is not None:
            return Descent(status, point, direction, iteration)
    return Descent(Status.STUCK, point, direction, most_steps)


def warm_start(dual: Dual, guess: Move) -> DualPoint:
    """Return a good point near a solution of some other problem."""
    multipliers = guess.multipliers.copy()
    rows, sign = dual.balances.inequalities, dual.balances.sign
    multipliers[rows[sign * multipliers[rows] < 0]] = 0
    point = dual.at(Move(multipliers, guess.etas))
    if point.value < np.inf:
        point = dual.moved(point.position, reconciling_step(point), 1.0)
    else:
        point = dual.at(dual.lift(multipliers))
    return point if point.value <= 0 else retreat(dual.at(dual.origin()), point)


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
        step = newton_step(point)
        if not 0 < step.decrement < np.inf:
            break
        before, point = point.value, line_search(point, step.move, step.decrement, None).point
        if point.value < level + 0.1 or not before - point.value > 0.02:
            break
    return point


def _separating(point: DualPoint, *directions: Move) -> Move | None:
    return next(
        (direction for direction in directions if point.dual.margin(direction, point) <= 1), None
    )


def _verdict_at_stall(point: DualPoint, step: Step) -> Status:
    """Accept a point that cannot be improved if only rounding keeps it from balance."""
    allowed = _BALANCED_IF_STALLED + 30 * point.rounding / point.dual.unit
    if 0 < step.decrement < 1e-14:  # rounding in the exponent, magnified by a wide spread of φ
        allowed += 1e-3
    balanced = step.decrement < 1e-4 and np.all(point.imbalance <= allowed)
    return Status.CONVERGED if balanced else Status.STUCK
