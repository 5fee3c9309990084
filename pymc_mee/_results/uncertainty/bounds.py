"""The box that the priors give θ, and whether the data press a parameter against it."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_mee._numerics.integration.integrand import prior_points
from pymc_mee._numerics.laws import CubeMap
from pymc_mee._numerics.solver import Ensemble
from pymc_mee._results.uncertainty.linearization import Linearization
from pymc_mee._utils.operators import Operator, written_out
from pymc_mee._utils.typing import Array, Matrix

_HUGGING = 1.3  # sds from the mean to a bound: 1 for an exponential law and 1.73 for a uniform one
_SHIFTED = 0.25  # that distance, as a share of the prior's
_MOST_WRITTEN = 16  # exact rows of an operator, each of which takes a product to read
_CANCELLED = 1e-6  # what rounding leaves of the spread of a sum that is fixed


class Bounds(NamedTuple):
    """The least, a typical and the greatest value of each entry of θ."""

    lower: Array
    center: Array
    upper: Array

    @staticmethod
    def of(ensemble: Ensemble) -> "Bounds":
        curve = ensemble.curve
        ranges = np.empty((3, curve.n_parameters))
        laws = [(curve.linear.parameters, curve.linear.law)]
        known = {}  # many factors may have one prior
        for index, factor in enumerate(curve.factors):
            laws.append((factor.affine, factor.law))
            ends = ensemble.unit_bounds(index)
            if (key := (id(factor.cube_map), ends.tobytes())) not in known:
                known[key] = _range_of(factor.cube_map, *ends.T)
            ranges[:, factor.nonlinear] = known[key]
        for parameters, law in laws:
            ranges[:, parameters] = law.lower, law.center, law.upper
        return Bounds(*ranges)

    @np.errstate(all="ignore")
    def hugged_by(self, ensemble: Ensemble) -> Array:
        """Return whether the tilt has piled each parameter up at an end of its support."""
        room = np.array([ensemble.mean - self.lower, self.upper - ensemble.mean])
        before = np.array([self.center - self.lower, self.upper - self.center])
        return np.any(room < np.minimum(_HUGGING * ensemble.sd, _SHIFTED * before), axis=0)


def fixed_totals(linear: Linearization) -> Matrix:
    """Return the positive weights of each sum of θ that an exact balance or a simplex fixes."""
    problem, root = linear.solution.problem, linear.root
    exact = linear.used & ~problem.noisy
    for factor in problem.curve.factors:
        exact[factor.rows] = False
    rows = np.flatnonzero(exact)[: _MOST_WRITTEN if isinstance(linear.design, Operator) else None]
    balances = sparse.csr_array(written_out(linear.design[rows]))
    labels = connected_components(root != 0, directed=False)[1]
    groups = sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
    closed = abs(groups @ root).sum(axis=1) < _CANCELLED * (groups @ abs(root)).sum(axis=1)
    balances.eliminate_zeros()
    return sparse.vstack([balances[(balances < 0).sum(axis=1) == 0], groups[closed]], "csr")


@np.errstate(all="ignore")
def room_in_totals(slopes: Matrix, totals: Matrix, above: Array) -> Array:
    """Return how far linear functions can fall and rise if all their terms share one total.

    θ lies `above` its lower bounds, and at most that whole excess can gather in one entry.
    """
    pairs = sparse.coo_array((slopes != 0).astype(int) @ (totals != 0).T)
    within = pairs.data == (slopes != 0).sum(axis=1)[pairs.row]
    excess = (totals @ above) * totals.power(-1.0).max(axis=1).toarray()
    least = np.full(slopes.shape[0], np.inf)
    np.fmin.at(least, pairs.row[within], excess[pairs.col[within]])
    fall, rise = (np.maximum(x.max(axis=1).toarray(), 0) for x in (-slopes, slopes))
    room = np.array([-fall, rise]) * least - slopes @ above
    return np.where(np.isfinite(least), room, [[-np.inf], [np.inf]])


@np.errstate(all="ignore")
def _range_of(cube_map: CubeMap, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Search the corners at which a monotone map, or a broken stick, has its extremes."""
    inside = prior_points(cube_map, 32)
    single = np.eye(1 + cube_map.dimension, cube_map.dimension, -1)
    ends = np.where(cube_map.levels == 0, np.round(inside), inside)  # in each part of a mixture
    values = cube_map(
        np.vstack([inside, low + (high - low) * np.vstack([ends, single, 1 - single])])
    )[0]
    return np.nanmin(values, 0), values[: len(inside)].mean(0), np.nanmax(values, 0)
