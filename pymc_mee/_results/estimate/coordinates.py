"""The terms of a curve in coordinates whose only constraints are bounds."""

from functools import cached_property

import numpy as np

from pymc_mee._numerics.dual.terms import sparse_root
from pymc_mee._numerics.integration.integrand import prior_points
from pymc_mee._numerics.laws import Law
from pymc_mee._numerics.solver import Ensemble
from pymc_mee._utils.matrices import dense
from pymc_mee._utils.typing import Array

_STEP = 1e-5  # of differences, in units of the ensemble's spread
# Next to a face a curve may change over the distance to it, as with a rate in the wrong units.
_NEAR_FACE, _LEAST_ROOM = 100, 1e-9
_CANDIDATE_VALUES = 2**21
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 16, 512


class AffineCoordinates:
    """Parameters that enter φ linearly, as β = mean + root @ v, within the hull of their law."""

    def __init__(self, law: Law, mean: Array) -> None:
        self.law, self.mean = law, mean
        self.root = np.diag(law.scale)
        boxed = law.scale > 0
        if law.groups:
            self.root = dense(sparse_root(law, np.zeros(law.size)))
            boxed[law.grouped] = False
        unit = np.where(boxed, law.scale, 1)
        self.lower = np.where(boxed, np.minimum((law.lower - mean) / unit, 0), -np.inf)
        self.upper = np.where(boxed, np.maximum((law.upper - mean) / unit, 0), np.inf)

    def centered(self, point: Array) -> Array:
        return self.mean - self.law.center + point @ self.root.T

    def values(self, point: Array) -> Array:
        return np.clip(self.mean + self.root @ point, self.law.lower, self.law.upper)


class FactorCoordinates:
    """A factor on some of its rows. A point is the cube map's coordinates, then the affine ones."""

    def __init__(self, ensemble: Ensemble, index: int, rows: Array) -> None:
        self.factor = factor = ensemble.curve.factors[index]
        self._ensemble, self._index = ensemble, index
        self._kept = np.flatnonzero(np.isin(factor.rows, rows))
        self.places = np.searchsorted(rows, factor.rows[self._kept])
        self.parameters = np.concatenate([factor.nonlinear, factor.affine])
        self.affine = AffineCoordinates(factor.law, ensemble.mean[factor.affine])
        self.dimension = factor.cube_map.dimension
        self.continuous = factor.cube_map.levels == 0
        self.size = self.dimension + factor.law.size
        self._ends = ensemble.unit_bounds(index).T
        self.lower = np.append(self._ends[0], self.affine.lower)
        self.upper = np.append(self._ends[1], self.affine.upper)
        self.movable = np.append(self.continuous, np.ones(factor.law.size, bool))

    @cached_property
    def _nodes(self) -> tuple[Array, Array]:
        nodes = self._ensemble.nodes(self._index)
        return nodes.unit, nodes.probability

    @cached_property
    def center(self) -> Array:
        unit, probability = self._nodes
        return np.append(probability @ unit, np.zeros(self.factor.law.size))

    @cached_property
    def spread(self) -> Array:
        unit, probability = self._nodes
        sd = np.sqrt(probability @ (unit - self.center[: self.dimension]) ** 2)
        return np.append(np.maximum(sd, 1e-4), np.ones(self.factor.law.size))

    def _at_values(self, values: Array) -> Array:
        """Return the curve at the affine mean, then its slopes in the affine coordinates."""
        terms = self.factor.evaluate(values)[:, :, self._kept]
        if self.factor.law.size:
            terms[:, 0] += (self.affine.mean - self.factor.law.center) @ terms[:, 1:]
            terms[:, 1:] = self.affine.root.T @ terms[:, 1:]
        return terms

    def _at(self, unit: Array) -> Array:
        values, log_density = self.factor.cube_map(unit)
        terms = self._at_values(values)
        terms[log_density == -np.inf] = np.nan
        return terms

    @cached_property
    def candidates(self) -> tuple[Array, Array]:
        """Points of the cube map, half spread as P* and half as the prior, and the terms there."""
        cost = (1 + self.factor.law.size) * max(len(self.places), 1)
        count = int(np.clip(_CANDIDATE_VALUES // cost, _FEWEST_CANDIDATES, _MOST_CANDIDATES))
        half = 2 ** int(np.log2(count) - 1)
        unit, probability = self._nodes
        chosen = np.searchsorted(np.cumsum(probability), (np.arange(half) + 0.5) / half)
        wide = prior_points(self.factor.cube_map, half)
        unit = np.vstack([unit[np.unique(chosen)], wide])
        levels = np.maximum(self.factor.cube_map.levels, 1)
        steps = (np.minimum(np.floor(unit * levels), levels - 1) + 0.5) / levels
        unit = np.unique(np.where(self.continuous, np.clip(unit, *self._ends), steps), axis=0)
        return self.finite(unit)

    def neighbours(self, point: Array) -> tuple[Array, Array]:
        """Return the points that differ in one discrete parameter, and the terms there."""
        units = [point[None, : self.dimension]]
        for axis in np.flatnonzero(~self.continuous):
            levels = self.factor.cube_map.levels[axis]
            near = point[axis] + np.arange(-min(levels, 16), min(levels, 16) + 1) / levels
            near = near[(near > 0) & (near < 1), None]
            units.append(np.where(np.arange(self.dimension) == axis, near, units[0]))
        return self.finite(np.vstack(units))

    def finite(self, unit: Array) -> tuple[Array, Array]:
        """Return those of the points where the terms are numbers, and the terms."""
        terms = self._at(unit)
        good = np.isfinite(terms).all(axis=(1, 2))
        return unit[good], terms[good]

    def curve(self, point: Array) -> Array:
        return np.append(1, point[self.dimension :]) @ self._at(point[None, : self.dimension])[0]

    def values(self, point: Array) -> Array:
        nonlinear = self.factor.cube_map(point[None, : self.dimension])[0][0]
        return np.append(nonlinear, self.affine.values(point[self.dimension :]))

    def _stencil(self, point: Array) -> tuple[Array, Array]:
        """Return the point with its neighbours above and below on each axis, and their gaps."""
        unit = point[: self.dimension]
        near_face = _NEAR_FACE * np.maximum(np.minimum(unit, 1 - unit), _LEAST_ROOM)
        steps = np.diag(_STEP * np.minimum(self.spread[: self.dimension], near_face))[
            self.continuous
        ]
        above, below = np.clip([unit + steps, unit - steps], *self._ends)
        return np.vstack([unit, above, below]), (above - below).sum(axis=1)

    def slopes(self, point: Array) -> Array:
        """Return the derivatives of the curve, with a row for each coordinate."""
        stencil, gaps = self._stencil(point)
        terms = self._at(stencil)
        above, below = np.split(np.append(1, point[self.dimension :]) @ terms[1:], 2)
        slopes = np.zeros((self.size, len(self.places)))
        slopes[self.movable] = np.vstack([(above - below) / gaps[:, None], terms[0, 1:]])
        return np.nan_to_num(slopes, posinf=0, neginf=0)
