"""Local maximisation from many starts at once, without gradients.

It is a pattern search: each step tries the neighbours along every axis, the vertex of the parabolas
through them, and that move with momentum. The best is kept, so the height never falls.
"""

from collections.abc import Callable

import numpy as np

from pymc_mee._utils.typing import Array

_LENGTHS = np.array([0.3, 1.0, 1.0, 1.0])  # multiples of the move along the axes
_MOMENTA = np.array([0.0, 0.0, 1.0, 4.0])  # multiples of the recent path, which follows ridges
_MOST_SHRINK, _MOST_GROWTH = 8, 2  # of the step in one round, as one short move may be chance
_LEAST_STEP = 1e-15  # which no longer moves a point of the cube


def climb(
    objective: Callable[[Array], Array],
    starts: Array,
    *,
    flat: float,
    step: Array | float = 0.05,
    lower: Array | float = 0.0,
    upper: Array | float = 1.0,
    most_steps: int = 40,
) -> tuple[Array, Array]:
    """Return where each start ends, and its height there.

    A start stops once no neighbour differs from it by more than `flat`. The bounds and the first
    step may differ by start and by axis.
    """
    points = starts.copy()
    dimension = points.shape[1]
    steps, lower, upper = (np.broadcast_to(a, points.shape).copy() for a in (step, lower, upper))
    heights = objective(points)
    path = np.zeros(points.shape)
    active = np.arange(len(points))
    axes = np.concatenate([np.eye(dimension), -np.eye(dimension)])

    def measure(candidates: Array) -> tuple[Array, Array]:
        inside = np.clip(candidates, lower[active, None], upper[active, None])
        found = objective(inside.reshape(-1, dimension)).reshape(inside.shape[:2])
        return inside, np.where(np.isnan(found), -np.inf, found)

    for _ in range(most_steps):
        here, reach, height = points[active], steps[active], heights[active, None]
        near, near_heights = measure(here[:, None] + reach[:, None] * axes)
        gains = np.nan_to_num(near_heights - height, posinf=1e300, neginf=-1e300)
        ahead, behind = gains[:, :dimension], gains[:, dimension:]
        # The vertex of the parabola along each axis, or a long step uphill where there is none.
        bend = np.maximum(-2 * (ahead + behind), np.abs(ahead - behind) / 2 + 1e-300)
        move = reach * (ahead - behind) / bend
        on_wall = (here == lower[active]) | (here == upper[active])
        move[on_wall & (np.maximum(ahead, behind) <= 0)] = 0
        far, far_heights = measure(
            here[:, None]
            + _LENGTHS[:, None] * move[:, None]
            + _MOMENTA[:, None] * path[active, None]
        )
        tried = np.concatenate([here[:, None], near, far], axis=1)
        found = np.concatenate([height, near_heights, far_heights], axis=1)
        best = np.arange(len(active)), np.nan_to_num(found, nan=-np.inf).argmax(axis=1)
        points[active], heights[active] = tried[best], found[best]
        moved = tried[best] - here
        path[active] = 0.5 * path[active] + moved
        steps[active] = np.clip(np.abs(moved), reach / _MOST_SHRINK, _MOST_GROWTH * reach)
        active = active[(np.abs(gains).max(axis=1) > flat) & (reach.max(axis=1) > _LEAST_STEP)]
        if not active.size:
            break
    return points, heights
