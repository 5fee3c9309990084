"""Tilts of a bounded density that has no closed form, by a fixed quadrature rule."""

from collections.abc import Sequence

import numpy as np
from scipy.special import roots_legendre

from pymc_mee._numerics.laws.base import CubeMap, Law, Tilted
from pymc_mee._numerics.laws.discrete import FiniteSupport
from pymc_mee._utils.indexing import compact
from pymc_mee._utils.typing import Array

_ORDER = 6  # of the Gauss rule in each cell
_ROWS = 512  # tilts at a time, which bounds the memory of their weights


def _rule() -> tuple[Array, Array]:
    """Return a Gauss rule on (0, 1) whose cells shrink towards the ends, where tilts push mass."""
    graded = np.r_[0.0, 2.0 ** np.arange(-24, -5)]
    edges = np.r_[graded, np.arange(1, 32) / 32, 1 - graded[::-1]]
    nodes, weights = roots_legendre(_ORDER)
    half = 0.5 * np.diff(edges)[:, None]
    return (edges[:-1, None] + half * (1 + nodes)).ravel(), (half * weights).ravel()


class Tabulated(Law):
    """`size` independent entries that follow the cube map of one bounded, continuous variable."""

    def __init__(self, cube_map: CubeMap, size: int) -> None:
        self._cube_map = cube_map
        nodes, weights = _rule()
        values, log_density = cube_map(np.r_[0.0, nodes, 1.0][:, None])
        self._points = FiniteSupport(values[1:-1, 0], weights * np.exp(log_density[1:-1]))
        self._nodes, self._edges = values[1:-1, 0], np.r_[0.0, np.cumsum(weights)]
        self.center, self.scale, self.lower, self.upper = (
            np.broadcast_to(x, size)
            for x in (self._points.center, self._points.scale, values[0], values[-1])
        )

    def _chunks(self, eta: Array) -> Sequence[Array]:
        return np.array_split(np.reshape(eta, (-1, 1)), 1 + eta.size // _ROWS)

    def tilt(self, eta: Array) -> Tilted:
        moments = np.concatenate([self._points.tilt(chunk) for chunk in self._chunks(eta)], axis=1)
        return Tilted(*moments.reshape(3, *eta.shape))

    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        # Each node stands for a stretch of the unit interval as long as its weight.
        columns = compact(eta.reshape(-1, self.size))
        columns = np.broadcast_to(columns, (len(columns), self.size))
        shape = (eta.size // self.size, self.size)
        picked = np.empty(shape)
        step = max(1, _ROWS // len(columns))
        for start in range(0, self.size, step):
            part = slice(start, start + step)
            points = self._points.take(np.zeros(len(self.center[part]), dtype=int))
            tilts = np.broadcast_to(columns[:, part], picked[:, part].shape)
            picked[:, part] = points.draw(tilts, rng)
        node = np.minimum(np.searchsorted(self._nodes, picked.ravel()), len(self._nodes) - 1)
        unit = self._edges[node] + rng.random(len(node)) * np.diff(self._edges)[node]
        values = self._cube_map(np.minimum(unit, 1.0)[:, None])[0].reshape(shape)
        return np.where(np.isnan(picked), np.nan, values).reshape(eta.shape)

    def _take(self, index: Array) -> Law:
        return Tabulated(self._cube_map, len(index))
