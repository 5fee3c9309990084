"""The point estimate: the θ whose curve lies nearest to E[φ]."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pymc_mee._numerics.solver import Solution
from pymc_mee._numerics.solver.blocks import independent_blocks
from pymc_mee._results.estimate.coordinates import FactorCoordinates
from pymc_mee._results.estimate.projection import Projection
from pymc_mee._results.response import fitted_response, mean_response
from pymc_mee._utils.threads import serial_blas
from pymc_mee._utils.typing import Array, Matrix


@dataclass(frozen=True)
class PointEstimate:
    """The estimate of θ. Where φ is linear it is the mean; other blocks have a projection."""

    solution: Solution
    theta: Array
    projections: list[tuple[Projection, Array]]  # each with its best point

    @property
    def at_bound(self) -> Array:
        """Whether the search stopped at each parameter's bound."""
        flags = np.zeros(len(self.theta), bool)
        for projection, point in self.projections:
            moved = projection.value_slopes(point)[:, projection.at_bound(point)]
            flags[projection.parameters] = moved.any(axis=1)
        return flags

    @property
    def stepwise(self) -> Array:
        """Whether each parameter was chosen from discrete levels."""
        flags = np.zeros(len(self.theta), bool)
        for projection, _ in self.projections:
            for coordinates in projection.factors:
                axes = coordinates.factor.cube_map.entries[~coordinates.continuous]
                flags[coordinates.factor.nonlinear[axes]] = True
        return flags

    @cached_property
    @np.errstate(all="ignore")
    def _responses(self) -> list[Array]:
        return [projection.response(point) for projection, point in self.projections]

    def jacobian(self, slopes: Matrix) -> Array:
        """Return the derivatives of ``slopes @ theta`` in the observations."""
        slopes, is_mean = sparse.csc_array(slopes), np.ones(len(self.theta))
        if not self.projections:
            return mean_response(self.solution, slopes)
        in_fitted = np.zeros((slopes.shape[0], len(self.solution.fitted)))
        for (projection, _), response in zip(self.projections, self._responses, strict=True):
            in_fitted[:, projection.rows] = slopes[:, projection.parameters] @ response
            is_mean[projection.parameters] = 0
        through_means = mean_response(self.solution, slopes @ sparse.diags_array(is_mean))
        return through_means + fitted_response(self.solution, in_fitted)


@np.errstate(all="ignore")
@serial_blas()
def nearest_curve(solution: Solution, n_starts: int = 4) -> PointEstimate:
    """Search each nonlinear block from `n_starts` of the ensemble's best curves."""
    theta, projections = solution.mean.copy(), []
    for block in independent_blocks(solution.problem):
        factors = [FactorCoordinates(solution.ensemble, i, block.rows) for i in block.factors]
        if not all(factor.is_straight() for factor in factors):
            projection = Projection(solution, block, factors)
            point = projection.search(n_starts)
            theta[projection.parameters] = projection.values(point)
            projections.append((projection, point))
    return PointEstimate(solution, theta, projections)
