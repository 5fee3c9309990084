"""The point estimate: the θ whose curve lies nearest to E[φ]."""

from dataclasses import dataclass

import numpy as np

from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.tracing import Trace
from pymc_mee._graphs.tracing.coupling import UNCOUPLED
from pymc_mee._numerics.solver import Solution
from pymc_mee._numerics.solver.blocks import Block, independent_blocks
from pymc_mee._results.estimate.projection import Projection
from pymc_mee._utils.threads import serial_blas
from pymc_mee._utils.typing import Array


@dataclass(frozen=True)
class PointEstimate:
    """The estimate of θ. It is the mean in a linear block, and is searched for in any other."""

    theta: Array
    curve: Trace | None  # φ, unless it is all in closed form
    searched: list[Block]
    places: dict[int, Array]  # where each factor of those blocks lies on its cube
    at_bound: Array  # whether the search stopped at each parameter's bound

    def refitted(self, solution: Solution, rows: Array | None = None) -> "PointEstimate":
        """Return the estimate for changed data, searching only the blocks of the flagged `rows`.

        The search starts from this one, so components that are alike keep their labels.
        """
        return _search(solution, self.curve, self, rows)


def point_estimate(estimation: Estimation) -> PointEstimate:
    """Search each nonlinear block from the ensemble's best curves."""
    solution, curve = estimation.solution, None
    if solution.problem.curve.factors:
        curve = estimation.description.trace_curve(estimation.scales).unrolled
    return _search(solution, curve, None, None)


@np.errstate(all="ignore")
@serial_blas()
def _search(
    solution: Solution, curve: Trace | None, previous: PointEstimate | None, rows: Array | None
) -> PointEstimate:
    theta = solution.mean.copy()
    estimate = PointEstimate(theta, curve, [], {}, np.zeros(len(theta), bool))
    if curve is None:
        return estimate
    # A factor may be linear, and only on nodes because its prior has no closed form.
    bends = (curve.coupling.labels[: len(theta)] != UNCOUPLED) | np.isnan(theta)
    for block in independent_blocks(solution.problem):
        own = [solution.problem.curve.factors[index].nonlinear for index in block.factors]
        if not any(bends[parameters].any() for parameters in own):
            continue
        if not len(block.rows) or (rows is not None and not rows[block.rows].any()):
            continue
        projection = Projection(solution, block)
        known = [previous.places.get(index) for index in block.factors] if previous else [None]
        point = projection.search([x for x in known if x is not None])
        projection.axes.write(projection.curve, point, theta)
        estimate.at_bound[projection.at_bound(point)] = True
        estimate.places.update(zip(block.factors, projection.places(point), strict=True))
        estimate.searched.append(block)
    return estimate
