"""The feasible region of a linear model: a linear programme finds it, or proves it empty."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import linprog

from pymc_mee._utils.errors import ConvergenceError
from pymc_mee._utils.typing import Array

_NO_VOLUME = 1e-9  # a depth, in half-widths, that is only rounding
_FIRST_WALLS = 20  # for each parameter, in the first programme
_NEWTON_STEPS = 100
_CENTRED = 0.01  # a squared Newton decrement: a tenth of the ellipsoid's radius from its centre


@dataclass(frozen=True)
class Polytope:
    """The points with ``normals @ point + offsets > 0``, and roughly where their prior lies.

    Each wall is scaled so that the prior, or the opposite wall, is a few units away.
    """

    normals: Array
    offsets: Array
    typical: Array
    spread: Array

    def slack(self, point: Array) -> Array:
        return self.normals @ point + self.offsets

    def deepest(self) -> tuple[Array | None, Array]:
        """Return a point well inside or None, and each wall's weight in limiting its depth."""
        origin, root = self._newton_step(self.typical, np.ones(len(self.offsets)))
        walls, slack = self.normals @ root, self.slack(origin)
        size = len(origin)
        # Few walls bind, so only those that an answer has crossed are added to the programme.
        used = np.argsort(slack)[: _FIRST_WALLS * size]
        while True:
            matrix = np.column_stack([-walls[used], np.ones(len(used))])
            bounds = [(None, None)] * size + [(None, 1)]
            result = linprog(-np.eye(1, size + 1, size)[0], matrix, slack[used], bounds=bounds)
            if not result.success:
                raise ConvergenceError(
                    f"The search for the feasible region failed: {result.message} Rescale the "
                    "predictors, or drop those that repeat others."
                )
            move, depth = result.x[:-1], result.x[-1]
            if depth <= _NO_VOLUME:
                return None, np.bincount(used, -result.ineqlin.marginals, len(slack))
            reached = slack + walls @ move
            crossed = np.setdiff1d(np.flatnonzero(reached < depth / 2), used)
            if not len(crossed):
                return origin + root @ move, np.zeros(len(slack))
            used = np.r_[used, crossed[np.argsort(reached[crossed])[: _FIRST_WALLS * size]]]

    def ellipsoid(self, point: Array) -> tuple[Array, Array]:
        """Return the analytic centre, from a point inside, and the axes of its ellipsoid."""
        for _ in range(_NEWTON_STEPS):
            slack = self.slack(point)
            target, root = self._newton_step(point, 1 / slack, pull=2.0)
            change = self.normals @ (target - point) / slack
            if change @ change < _CENTRED:
                break
            point = point + (target - point) / (1 + max(0.0, -change.min()))
        return point, root

    def _newton_step(self, point: Array, weights: Array, pull: float = 1.0) -> tuple[Array, Array]:
        """Fit the weighted slacks to `pull`, near the prior; add a root of that fit's covariance.

        The prior counts for less the farther away it is, since its tails may be heavy.
        """
        reach = np.hypot(self.spread, self.typical - point)
        rows = np.vstack([self.normals * weights[:, None] * reach, np.eye(len(point))])
        wanted = np.r_[pull - weights * self.slack(point), (self.typical - point) / reach]
        triangle = np.linalg.qr(np.column_stack([rows, wanted]), mode="r")[: len(point)]
        root = reach[:, None] * solve_triangular(triangle[:, :-1], np.eye(len(point)))
        return point + root @ triangle[:, -1], root
