"""Minimise the dual along a line, far enough to land at the foot of an exponential wall."""

from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.dual import DualPoint, Move

_FLAT_ENOUGH = 0.33  # of the first slope; a full Newton step down an exponential leaves 1/e
_MOST_TRIALS = 80
_LONGEST = 64.0


class Trial(NamedTuple):
    """D at a length along the line. Change and slope are in units of the first slope's size."""

    length: float
    change: float
    slope: float
    point: DualPoint
    drift: float = 0.0


def line_search(start: DualPoint, move: Move, decrement: float, anchor: DualPoint | None) -> Trial:
    """Return a point that lowers D and that nodes chosen at `anchor` still serve."""
    rounding = 1e-14 * sum(1 + abs(part.log_mgf) + abs(part.divergence) for part in start.parts)
    low = Trial(0.0, 0.0, -1.0, start)
    highs: list[Trial] = []
    length = 1.0
    for _ in range(_MOST_TRIALS):
        trial = _try(start, move, decrement, length)
        descends = trial.slope <= 0 or trial.change <= rounding / decrement - 1e-4 * length
        if descends and anchor is not None:
            trial = trial._replace(drift=_drift(trial.point, anchor))
        if not descends or trial.drift > 1:
            highs.append(trial)
        elif abs(trial.slope) <= _FLAT_ENOUGH or trial.drift > 0.5 or decrement < rounding:
            return trial
        elif trial.slope > 0:
            if trial.change < low.change - 0.1 * (length - low.length) and trial.slope < 3:
                return trial
            highs.append(trial)
        elif not highs and (decrement < 0.1 or length >= _LONGEST):
            return trial
        else:
            low = trial
        if highs and highs[-1].length - low.length <= 1e-15 * low.length:
            break
        if highs and highs[-1].slope == np.inf and low.length >= 0.5 * highs[-1].length >= 0.5:
            break
        length = _interpolate(low, highs) if highs else 2 * length
    return low


def _try(start: DualPoint, move: Move, decrement: float, length: float) -> Trial:
    """Measure D against its tangent, part by part, so that no large terms cancel."""
    point = start.dual.moved(start.position, move, length)
    excess = turn = 0.0
    changes = [move.multipliers, *move.etas]
    for before, after, change in zip(start.parts, point.parts, changes, strict=True):
        pull = before.mean @ change
        excess += after.log_mgf - before.log_mgf + length * pull
        turn += pull - after.mean @ change
    if not np.isfinite(excess + turn):
        return Trial(length, np.inf, np.inf, point)
    return Trial(length, excess / decrement - length, turn / decrement - 1, point)


def _drift(point: DualPoint, anchor: DualPoint) -> float:
    parts = zip(point.dual.terms, point.terms, anchor.terms, strict=True)
    return max((term.drift(now, then) for term, now, then in parts), default=0.0)


def _interpolate(low: Trial, highs: list[Trial]) -> float:
    """Guess the minimum between `low` and the last of `highs`."""
    high = highs[-1]
    width = high.length - low.length
    if high.drift > 1 or high.slope == np.inf:
        if low.length > 0:
            return float(np.sqrt(low.length * high.length))
        return width * 0.5 ** len(highs)
    outer = highs[-2] if len(highs) > 1 else high
    if np.inf > outer.slope > 1.5 * high.slope > 10:
        # On a wall the slope grows exponentially: follow it down to where it is level.
        rate = np.log((1 + outer.slope) / (1 + high.slope)) / (outer.length - high.length)
        guess = high.length - np.log((1 + high.slope) / -low.slope) / rate
        if low.length < guess < high.length:
            return float(guess)
    crossing = (high.slope * width - (high.change - low.change)) / (high.slope - low.slope)
    if low.length == 0 and crossing < 1e-8 * width:
        return 1e-8 * width
    return low.length + (crossing if 0 < crossing < width else width / 2)
