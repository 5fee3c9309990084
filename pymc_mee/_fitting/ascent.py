"""Newton's method for the peak of a smooth function of a few variables, by finite differences.

Each step is |H|⁻¹g, with H's eigenvalues made positive and the length capped along each of its
axes, then halved or doubled. With many variables, BFGS updates stand in for the cross derivatives.
"""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from pymc_mee._utils.errors import ConvergenceError
from pymc_mee._utils.monitor import logger
from pymc_mee._utils.typing import Array

type Objective = Callable[[Array], Array]  # of points as rows; −∞ where it is undefined

_DIFFERENCE = 5e-3  # in units: biases the peak by 1e-5, and keeps rounding out of the curvature
_SETTLED = 2e-3  # a Newton step this short leaves an error of about its square
_NO_GAIN = 1e-9  # a rise that marks a plateau
_LONGEST = 2.0  # a first trial step, in units; it is doubled while that helps
_LONG = 0.3  # a step from which the function may be far from its quadratic model
_MOST_HALVINGS, _MOST_DOUBLINGS = 20, 8
_MOST_ROUNDS = 300
_MOST_PAIRED = 8  # entries, past which the cross derivatives are left to BFGS updates
_SHRINKINGS = 8.0 ** np.arange(4)  # of the difference, until the function is finite on all sides


def differences(
    function: Objective, point: Array, unit: Array, lower: Array, upper: Array, paired: bool = True
) -> tuple[Array, Array]:
    """Return the gradient and minus the Hessian, in units, from points within the bounds."""
    size = len(point)
    pairs = np.array(list(combinations(range(size), 2)) if paired else [], int).reshape(-1, 2).T
    for shrink in _SHRINKINGS:
        step = np.minimum(_DIFFERENCE / shrink, (upper - lower) / unit / 2)
        middle = np.clip(point, lower + step * unit, upper - step * unit)
        shifts = np.diag(step * unit)
        both = shifts[pairs[0]] + shifts[pairs[1]]
        stencil = np.vstack([0 * point, shifts, -shifts, both, -both])
        if np.isfinite(values := function(middle + stencil)).all():
            break
    else:
        return np.zeros(size), np.zeros((size, size))
    above, below, corners = np.split(values[1:] - values[0], [size, 2 * size])
    curvature = np.diag(-(above + below) / step**2)
    # Central, since cutpoints lie along a ridge whose bend a one-sided error would swamp.
    cross = ((above + below)[pairs].sum(axis=0) - corners.reshape(2, -1).sum(axis=0)) / 2
    cross /= step[pairs].prod(axis=0)
    curvature[pairs[0], pairs[1]] = curvature[pairs[1], pairs[0]] = cross
    return (above - below) / (2 * step) - curvature @ ((point - middle) / unit), curvature


def ascend(
    function: Objective, point: Array, unit: Array, lower: Array, upper: Array, bold: bool = True
) -> tuple[Array, float]:
    """Return the peak above `point` within the bounds, and the value there.

    Unless it is `bold`, no trial lies more than one unit from the best point so far.
    """
    [value] = function(point[None])
    paired = len(point) <= _MOST_PAIRED
    previous: tuple[Array, Array, Array] | None = None
    for count in range(_MOST_ROUNDS):
        if not np.isfinite(value):
            return point, value
        gradient, curvature = differences(function, point, unit, lower, upper, paired)
        if previous is not None and not paired:
            curvature = _updated(*previous, gradient, curvature)
        free = ~((point <= lower) & (gradient <= 0) | (point >= upper) & (gradient >= 0))
        step = np.zeros(len(point))
        step[free] = _newton_step(gradient[free], curvature[np.ix_(free, free)])
        low, high = (lower, upper) if bold else np.clip([point - unit, point + unit], lower, upper)
        found, there = _line_search(function, point, value, step, unit, low, high)
        logger.debug("Scales, step %d: log evidence times prior %.9g", count, there)
        moved, gain, point, value = (found - point) / unit, there - value, found, there
        if gain < _NO_GAIN or np.abs(step).max() < _SETTLED * (1 if paired else _SETTLED**0.5):
            return point, value
        previous = moved, gradient, curvature
    raise ConvergenceError(
        f"The search for the scales did not settle in {_MOST_ROUNDS} steps. Give them more "
        "informative priors, share them between entries, or give them as numbers."
    )


def _updated(moved: Array, before: Array, curvature: Array, after: Array, diagonal: Array) -> Array:
    """Return the BFGS update of `curvature`, or the new `diagonal` after a long or convex step."""
    fall, expected = before - after, curvature @ moved
    if np.abs(moved).max() > _LONG or min(fall @ moved, expected @ moved) <= 0:
        return np.abs(diagonal)
    added = np.outer(fall, fall) / (fall @ moved)
    return curvature + added - np.outer(expected, expected) / (expected @ moved)


def _newton_step(gradient: Array, curvature: Array) -> Array:
    """Return a step uphill, of at most `_LONGEST` along each principal axis."""
    # Balanced first, since a prior may be 1e30 times as sharp along one entry as along another.
    norm = np.sqrt(np.maximum(np.abs(np.diag(curvature)), np.abs(gradient) / _LONGEST) + _NO_GAIN)
    bends, axes = np.linalg.eigh(curvature / norm / norm[:, None])
    axes = axes / norm[:, None]
    slopes = gradient @ axes
    reach = np.abs(slopes) * np.abs(axes).max(axis=0, initial=0) / _LONGEST
    return axes @ (slopes / np.maximum(np.maximum(np.abs(bends), reach), _NO_GAIN))


def _line_search(
    function: Objective,
    point: Array,
    value: float,
    step: Array,
    unit: Array,
    lower: Array,
    upper: Array,
) -> tuple[Array, float]:
    """Halve a step until it rises, or double it while that rises further."""

    def at(share: float) -> tuple[Array, float]:
        trial = np.clip(point + share * step * unit, lower, upper)
        return trial, function(trial[None])[0]

    length = np.abs(step).max()
    for share in 0.5 ** np.arange(_MOST_HALVINGS if length > _SETTLED else 1):
        if (best := at(share))[1] > value:
            break
    else:
        return point, value
    for more in 2.0 ** np.arange(1, _MOST_DOUBLINGS) if share == 1 and length > _LONG else ():
        if not (further := at(more))[1] > best[1]:
            break
        best = further
    return best
