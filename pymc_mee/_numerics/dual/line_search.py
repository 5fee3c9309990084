"""Minimise the dual along a line, far enough to land at the foot of an exponential wall.

A length is bracketed, then accepted under the strong Wolfe conditions: D has fallen by a share of
what its first slope promised, and the slope has shrunk to a share of the first. The nodes add a
trust region: the tilt may drift only so far from where they were chosen.
"""

from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.dual import DualPoint, Move

_FLAT_ENOUGH = 0.33  # of the first slope; a full Newton step down an exponential leaves 1/e
_MOST_TRIALS = 80
_LONGEST = 64.0
_SHORTEST = 1e-8  # share of a bracket to try, where its far end is too steep to interpolate from
_SUFFICIENT = 1e-4  # Armijo's share of the promised fall
_AMPLE, _GENTLE = 0.1, 3.0  # past the minimum, the share of that fall and the slope to accept
_QUADRATIC = 0.1  # a decrement below which the full step needs no lengthening
_WALL, _STEEPENING = 10.0, 1.5  # a slope, and its growth between trials, that mark a wall
_ROUNDING = 1e-14  # of D, relative to its parts
_UNMEASURED = 1e-10  # a decrement that the rounding of a large exponent can hide in D
_CLOSED = 1e-15  # the relative width of a bracket that holds no other float
FAR_ENOUGH = 0.5  # the share of the trusted drift after which new nodes are due


class Trial(NamedTuple):
    """D at a length along the line. Change and slope are in units of the first slope's size."""

    length: float
    change: float
    slope: float
    point: DualPoint
    drift: float = 0.0


def line_search(start: DualPoint, move: Move, decrement: float, anchor: DualPoint | None) -> Trial:
    """Return a point that lowers D and that nodes chosen at `anchor` still serve."""
    rounding = _ROUNDING * sum(1 + abs(part.log_mgf) + abs(part.divergence) for part in start.parts)
    low = Trial(0.0, 0.0, -1.0, start)
    highs: list[Trial] = []
    length = 1.0
    # D is convex, so up to a slope of s it rises by less than s decrements.
    harmless = _GENTLE if decrement < _UNMEASURED else 0.0
    for _ in range(_MOST_TRIALS):
        trial = _try(start, move, decrement, length)
        falls = trial.change <= rounding / decrement - _SUFFICIENT * length
        descends = falls or trial.slope <= harmless
        if descends and anchor is not None:
            trial = trial._replace(drift=_drift(trial.point, anchor))
        if not descends or trial.drift > 1:
            highs.append(trial)
        elif abs(trial.slope) <= _FLAT_ENOUGH or trial.drift > FAR_ENOUGH or decrement < rounding:
            return trial
        elif trial.slope > 0:
            if trial.change < low.change - _AMPLE * (length - low.length) and trial.slope < _GENTLE:
                return trial
            highs.append(trial)
        elif not highs and (decrement < _QUADRATIC or length >= _LONGEST):
            return trial
        else:
            low = trial
        if highs and highs[-1].length - low.length <= _CLOSED * low.length:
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
    if np.inf > outer.slope > _STEEPENING * high.slope > _WALL:
        # On a wall the slope grows exponentially: follow it down to where it is level.
        rate = np.log((1 + outer.slope) / (1 + high.slope)) / (outer.length - high.length)
        guess = high.length - np.log((1 + high.slope) / -low.slope) / rate
        if low.length < guess < high.length:
            return float(guess)
    crossing = (high.slope * width - (high.change - low.change)) / (high.slope - low.slope)
    if low.length == 0 and crossing < _SHORTEST * width:
        return _SHORTEST * width
    return low.length + (crossing if 0 < crossing < width else width / 2)
