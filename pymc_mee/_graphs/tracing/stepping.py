"""Integrate an ordinary differential equation at many parameter values at once.

Each point has its own time and step, so its result does not depend on the others. It takes steps of
Dormand and Prince's method of order 8 until it proves stiff, and then extrapolated steps of the
linearly implicit Euler method (Hairer and Wanner, Solving Ordinary Differential Equations).
Arrays are ``(states, points)``.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.integrate import DOP853

from pymc_mee._utils.typing import Array

type Slope = Callable[[Array, Array], Array]  # of the state and the time

_TOLERANCE = 1e-8  # of a step, relative to the state; PyMC's own solver allows 1.5e-8
_FLOOR = 1e-6  # a state below this share of its peak is held to an absolute error
_TINY_STATE = 1e-9  # and so is one below this share of the largest state
_ORDER = 8
_SAFETY, _LEAST_GROWTH, _MOST_GROWTH = 0.8, 0.2, 6.0  # of the next step
_UNSTABLE = 3.0  # the step times the fastest rate, from which stability holds the steps back
_STIFF_STEPS = 20  # so many such steps show stiffness,
_STEPS_LEFT = 100  # if more than this many would remain
_MOST_STEPS = 20_000  # beyond those that end on the given times
_SHORTEST = 1e-14  # a step, relative to the time, at which the solution has blown up
_NUDGE = 1e-7  # relative, for the Jacobian's differences
_STAGE_WEIGHTS = [np.append(1, row[:stage]) for stage, row in enumerate(DOP853.A)][1:]
_FINAL_WEIGHTS = np.array([DOP853.B, DOP853.E5[:-1], DOP853.E3[:-1]])  # the step, and two errors


@dataclass
class _Front:
    """The points that are under way."""

    index: Array
    parameters: Array
    state: Array
    slope: Array
    peak: Array  # the largest size of each state so far
    time: Array
    step: Array
    due: Array  # the next of the given times
    unstable: Array  # the count of steps that stability held back

    def take(self, chosen: Array) -> "_Front":
        return _Front(*(field.compress(chosen, axis=-1) for field in vars(self).values()))


def integrate(
    slope: Callable[[Array, Array, Array], Array], start: Array, parameters: Array, times: Array
) -> Array:
    """Return the states ``(times, states, points)`` at increasing times, from those at time 0.

    `slope` takes the states, the times and the parameters. A solution that fails becomes NaN.
    """
    count = start.shape[1]
    path = np.full((len(times), *start.shape), np.nan)
    time, zeros = np.zeros(count), np.zeros((2, count), int)
    first, step = slope(start, time, parameters), np.full(count, times[-1] / 100)
    front = _Front(np.arange(count), parameters, start, first, np.abs(start), time, step, *zeros)
    for _ in range(_MOST_STEPS + len(times)):
        stiff = front.unstable >= _STIFF_STEPS
        gap = times[front.due] - front.time
        # The way to the next time is cut evenly, which leaves no sliver.
        pieces = np.maximum(np.ceil(gap / front.step), 1)
        step = gap / pieces
        if stiff.any():
            state, rate, error = np.empty((3, *front.state.shape))
            for chosen, method in (stiff, _implicit), (~stiff, _explicit):
                if chosen.any():
                    part = _attempt(method, slope, front.take(chosen), step[chosen], times[-1])
                    state[:, chosen], rate[:, chosen], error[0, chosen] = part[:3]
                    front.unstable[chosen] += part[3]
            error = error[0]
        else:
            state, rate, error, unstable = _attempt(_explicit, slope, front, step, times[-1])
            front.unstable += unstable
        good = error <= 1
        growth = np.fmin(np.fmax(_SAFETY * error ** (-1 / _ORDER), _LEAST_GROWTH), _MOST_GROWTH)
        arrived = good & (pieces == 1)
        front.step = np.maximum(step * growth, front.step * (arrived & (growth > 1)))
        front.state = np.where(good, state, front.state)
        front.slope = np.where(good, rate, front.slope)
        front.peak = np.maximum(front.peak, np.abs(front.state))
        front.time = np.where(arrived, times[front.due], front.time + good * step)
        path[front.due[arrived], :, front.index[arrived]] = state[:, arrived].T
        front.due += arrived
        going = (front.due < len(times)) & (front.step > _SHORTEST * front.time)
        going &= np.isfinite(front.slope.sum(axis=0))
        if not going.any():
            break
        front = front if going.all() else front.take(going)
    return path


def _attempt(
    method: Callable[[Slope, _Front, Array], tuple[Array, Array, Array, Array]],
    slope: Callable[[Array, Array, Array], Array],
    front: _Front,
    step: Array,
    end: float,
) -> tuple[Array, Array, Array, Array]:
    """Return the new states and slopes, the error against that allowed, and signs of stiffness."""
    state, rate, errors, fastest = method(lambda y, t: slope(y, t, front.parameters), front, step)
    size = np.maximum(np.abs(front.state), np.abs(state))
    size += _FLOOR * front.peak + _TINY_STATE * size.max(axis=0) + 1e-300
    high, low = np.square(errors / (_TOLERANCE * size)).max(axis=1)
    error = high / np.sqrt(high + 0.01 * low + 1e-300)  # Dormand and Prince's blend of two orders
    held_back = (step * fastest > _UNSTABLE) & (end - front.time > _STEPS_LEFT * step)
    return state, rate, error, held_back & (error <= 1)


def _explicit(slope: Slope, front: _Front, step: Array) -> tuple[Array, Array, Array, Array]:
    """Return new states, their slopes, errors of a high and a low order, and the fastest rate."""
    shape, count = front.state.shape, DOP853.n_stages
    stages = np.empty((1 + count, *shape))  # the state, then each slope times the step
    flat, times = stages.reshape(1 + count, -1), front.time + DOP853.C[:, None] * step
    stages[0], stages[1] = front.state, front.slope * step
    for stage, weights in enumerate(_STAGE_WEIGHTS, 2):
        trial = np.dot(weights, flat[:stage]).reshape(shape)
        last = slope(trial, times[stage - 1])
        np.multiply(last, step, out=stages[stage])
    changes = (_FINAL_WEIGHTS @ flat[1:]).reshape(3, *shape)
    state = front.state + changes[0]
    rate = slope(state, times[-1])
    fastest = np.abs(rate - last).max(axis=0) / np.abs(state - trial).max(axis=0)
    return state, rate, changes[1:], fastest


def _implicit(slope: Slope, front: _Front, step: Array) -> tuple[Array, Array, Array, Array]:
    """Return the same as `_explicit`, by the Aitken-Neville scheme over 1, 2, ... substeps."""
    start, identity = front.state, np.eye(len(front.state))
    nudges = _NUDGE * (np.abs(start) + _FLOOR * front.peak.max(axis=0)) + 1e-150
    columns = [
        (slope(start + axis[:, None] * nudge, front.time) - front.slope) / nudge
        for axis, nudge in zip(identity, nudges, strict=True)
    ]
    jacobian = np.nan_to_num(np.array(columns).T, posinf=0, neginf=0)
    row: list[Array] = []
    for count in range(1, _ORDER + 1):
        short, change = step / count, np.zeros(start.shape)
        inverse = np.linalg.inv(identity - short[:, None, None] * jacobian).transpose(1, 2, 0)
        inverse = np.ascontiguousarray(inverse * short)
        for done in range(count):
            # The slope at the substep's end keeps a fast state on the track that time forces.
            rate = slope(start + change, front.time + (done + 1) * short)
            change = change + np.einsum("ijn,jn->in", inverse, rate)
        above, row = row, [change]
        for lag, earlier in enumerate(above, 1):
            row.append(row[-1] + (row[-1] - earlier) / (count / (count - lag) - 1))
    state, errors = start + row[-1], np.array([row[-1] - above[-1], 0 * start])
    return state, slope(state, front.time + step), errors, 0 * step
