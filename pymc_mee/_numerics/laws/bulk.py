"""Finding where a density on the real line lives, from its values alone.

The log density is read on a geometric grid, whose weighted quantiles give typical values. Where it
drops to −inf beside mass that matters, repeated subdivision finds the edge to the last float.
"""

from collections.abc import Callable

import numpy as np

from pymc_mee._numerics.laws.cube_maps import CubeMapError
from pymc_mee._numerics.laws.discrete_maps import LOG_NEGLIGIBLE
from pymc_mee._utils.typing import Array

_DISTANCES = np.logspace(-60, 60, 961)
_ZOOMS = 6  # the most times that the grid is recentred; each is far finer than the last
_LEVELS = np.linspace(0.02, 0.98, 49)  # the quantiles that serve as typical values
_CUTS, _PIECES = 12, 64  # 72 bits in all, more than a float has


@np.errstate(all="ignore")
def find_bulk(
    log_density: Callable[[Array], Array], lower: float, upper: float, start: float
) -> tuple[float, float, Array]:
    """Return the ends of the support, within those given, and typical values.

    A grid that is geometric about its centre sees every scale. It is recentred on the median.
    """
    center = float(np.clip(start if np.isfinite(start) else 0.0, lower, upper))
    for _ in range(_ZOOMS):
        anchors = np.array([center, lower, upper])[:, None]
        grid = np.unique([anchors - _DISTANCES, anchors + _DISTANCES])
        grid = grid[(grid > lower) & (grid < upper)]
        log_mass = log_density(grid) + np.log(np.gradient(grid)) if len(grid) > 1 else np.empty(0)
        possible = np.flatnonzero(np.isfinite(log_mass))
        if not len(possible):
            raise CubeMapError("its density is nowhere positive. Check its parameters and bounds.")
        log_mass -= log_mass[possible].max()
        cumulative = np.cumsum(np.exp(log_mass[possible]))
        levels = cumulative[-1] * _LEVELS
        typical = grid[possible[np.searchsorted(cumulative, levels)]]
        low, median, high = np.quantile(typical, [0.25, 0.5, 0.75], method="nearest")
        moved, center = abs(median - center), median
        if moved < (high - low) / 2:
            break

    ends = [lower, upper]
    for end, (last, outward) in enumerate(zip(possible[[0, -1]], (-1, 1), strict=True)):
        beyond = last + outward
        if 0 <= beyond < len(grid) and log_mass[last] > LOG_NEGLIGIBLE:
            ends[end] = _find_edge(log_density, grid[last], grid[beyond])
    return ends[0], ends[1], typical


def _find_edge(log_density: Callable[[Array], Array], inside: float, outside: float) -> float:
    """Return where the density stops, between a point of the support and one past it."""
    for _ in range(_CUTS):
        points = np.linspace(inside, outside, _PIECES + 1)
        first_out = max(1, int(np.isfinite(log_density(points)).argmin()))
        inside, outside = points[first_out - 1], points[first_out]
    return 0.0 if inside * outside <= 0 else inside
