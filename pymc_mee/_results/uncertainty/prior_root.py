"""How far the truth may lie from the estimate before the data are counted."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.terms import sparse_root
from pymc_mee._numerics.integration.integrand import prior_points
from pymc_mee._numerics.laws import CubeMap, Law
from pymc_mee._numerics.laws.cube_maps import BoxMap
from pymc_mee._numerics.solver import Solution
from pymc_mee._results.estimate.nearest import PointEstimate
from pymc_mee._utils.typing import Array, Matrix

# Near a bound P* is as narrow as its distance from it (Dikin's ellipsoid), though the truth need
# not be as near. A narrowing by less than about this factor is undone: with 12 unknowns and 8 rows,
# that raises the coverage from 86% to 94%. A far greater one shows that the box is merely generous.
_MILD = 4.0
_POINTS = 1024  # on which a prior's covariance is measured
_TAIL = 8.0  # in half-ranges of the central 68%; heavy tails beyond it do not count
_KEPT = 0.1  # the least share of the points that cutting those tails must leave
_ROUNDING = 1e-13  # of an eigenvalue of a correlation matrix
_SURPRISE = 2.0  # a prior is widened until the estimate lies within this many of its sds
_OFFSETS = np.outer([-1, 1], np.geomspace(1e-6, 2, 96)).ravel()  # along a plateau, in prior sds


def prior_root(solution: Solution, estimate: PointEstimate, design: Matrix) -> Matrix:
    """Return a sparse root of P*'s covariance, or of the prior's in a factor that was searched.

    There P* may be narrower than the estimate's error, or lie along other curves.
    """
    ensemble, theta = solution.ensemble, estimate.theta
    linear = ensemble.curve.linear
    parts = [(linear.parameters, _of_tilted(linear.law, ensemble.linear_tilt))]
    is_flat = solution.problem.noisy @ (design != 0) == 0 if estimate.places else np.zeros(0, bool)
    for index, (factor, tilted) in enumerate(
        zip(ensemble.curve.factors, ensemble.factors, strict=True)
    ):
        if index not in estimate.places:
            parts.append((tilted.parameters, symmetric_root(tilted.summary.covariance)))
            continue
        root = _of_cube_map(factor.cube_map, theta[factor.nonlinear])
        for entry in np.flatnonzero(is_flat[factor.nonlinear] & root.any(axis=1)).tolist():
            root[entry] *= _plateau(solution, theta, index, entry, np.linalg.norm(root[entry]))
        parts += [
            (factor.nonlinear, root),
            (factor.affine, _of_law(factor.law, theta[factor.affine])),
        ]
    return parts[0][1] if len(parts) == 1 else _joined(parts, len(theta))


def _joined(parts: Sequence[tuple[Array, Matrix]], size: int) -> Matrix:
    """Return the matrix with each root on its parameters. A flat root is a diagonal."""
    entries = []
    for parameters, root in parts:
        if root.ndim == 1:
            entries.append((root, parameters, parameters))
        elif sparse.issparse(root):
            rows, columns, values = sparse.find(root)
            entries.append((values, parameters[rows], parameters[columns]))
        else:
            rows, columns = np.indices(root.shape).reshape(2, -1)
            entries.append((root.ravel(), parameters[rows], parameters[columns]))
    values, *places = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((values, tuple(places)), shape=(size, size))


def symmetric_root(covariance: Array) -> Array:
    """Return a root of a covariance that may be singular, whatever the units of its entries."""
    sd = np.sqrt(np.maximum(np.diag(covariance), 0))
    unit = np.where(sd > 0, sd, 1)
    variances, axes = np.linalg.eigh(np.nan_to_num(covariance / unit / unit[:, None]))
    return sd[:, None] * (axes * np.sqrt(variances * (variances > _ROUNDING))) @ axes.T


def _of_tilted(law: Law, eta: Array) -> Matrix:
    sd = np.sqrt(law.tilt(eta).variance)
    boxed = np.isfinite(law.upper - law.lower) & (sd > 0)
    boxed[law.grouped] = False
    narrowing = np.where(boxed, law.scale, 1) / np.where(boxed, sd, 1)
    widening = 1 + np.maximum(narrowing - 1, 0) / np.hypot(1, narrowing / _MILD) ** 2
    return sparse.csr_array(sparse_root(law, eta) * widening[:, None])


def _widening(distance: Array, sd: Array) -> Array:
    return np.maximum(1, np.abs(distance) / np.where(sd > 0, _SURPRISE * sd, np.inf))


def _of_law(law: Law, values: Array) -> Matrix:
    widening = _widening(values - law.center, law.scale)
    for group in law.groups:
        widening[group] = widening[group].max()
    if law.groups:
        return sparse_root(law, np.zeros(law.size)) * widening[:, None]
    return law.scale * widening


def _of_cube_map(cube_map: CubeMap, values: Array) -> Array:
    """Return the root for parameters on nodes. Those that are discrete are held fixed."""
    if isinstance(cube_map, BoxMap):
        return np.diag(cube_map.scale / np.sqrt(12))
    points = cube_map(prior_points(cube_map, _POINTS))[0]
    low, middle, high = np.quantile(points, [0.16, 0.5, 0.84], axis=0)
    typical = (np.abs(points - middle) <= _TAIL * (high - low) / 2) | (high == low)
    points = points[typical.all(axis=1)] if typical.all(axis=1).mean() > _KEPT else points
    root = symmetric_root(np.atleast_2d(np.cov(points.T)))
    widening = _widening(values - middle, points.std(axis=0))
    root *= widening[:, None] if cube_map.dimension == cube_map.size else widening.max()
    root[(points == np.round(points)).all(axis=0) | is_discrete(cube_map)] = 0
    return root


def is_discrete(cube_map: CubeMap) -> Array:
    """Return whether each parameter moves only in steps."""
    flags = np.zeros(cube_map.size, bool)
    flags[cube_map.entries[cube_map.levels > 0]] = True
    flags[cube_map.entries[cube_map.levels == 0]] = False  # a mixture picks a continuous part
    return flags


@np.errstate(all="ignore")
def _plateau(solution: Solution, theta: Array, index: int, entry: int, sd: float) -> float:
    """Return the share of `sd` that the data leave to a parameter with no slope, as at a step."""
    problem = solution.problem
    factor = problem.curve.factors[index]
    values = np.tile(theta[factor.nonlinear], (1 + len(_OFFSETS), 1))
    values[1:, entry] += sd * _OFFSETS
    curves = np.append(1, theta[factor.affine] - factor.law.center) @ factor.evaluate(values)
    noisy = problem.noisy[factor.rows]
    change = (curves[1:] - curves[0])[:, noisy] / problem.noise.scale[factor.rows[noisy]]
    weights = np.abs(_OFFSETS) * np.exp(-np.nan_to_num(np.sum(change**2, axis=1), nan=np.inf) / 2)
    return float(np.fmin(np.sqrt(weights @ _OFFSETS**2 / weights.sum()), 1))
