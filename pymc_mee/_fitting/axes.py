"""A curve as a function of coordinates w of unit size, whose only constraints are bounds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.terms import sparse_root
from pymc_mee._numerics.laws import Law
from pymc_mee._numerics.problem import Curve, Factor
from pymc_mee._utils.matrices import best_storage, is_worth_sparse
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array, Matrix

_STEP = 1e-4  # of a central difference, as a share of the distance over which the curve may bend
_NEAR_FACE = 100  # that distance is at most this many times the one to a bound
_SMALLEST_SIZE = 1e-8  # that a parameter counts as having, in units of w
_EPS = np.finfo(float).eps
_OFF_CENTRE = 0.1  # in units of w: slopes often vanish at the very centre, as a product's does


class Straight:
    """Parameters that enter linearly, as origin + root @ w within the hull of their law."""

    def __init__(self, law: Law, origin: Array | None = None) -> None:
        self.law, self.origin = law, law.center if origin is None else origin
        boxed = law.scale > 0
        boxed[law.grouped] = False
        unit = np.where(law.scale > 0, law.scale, 1.0)
        self.root = sparse_root(law, np.zeros(law.size)) if law.groups else None
        self.shift, self.center = self.origin - law.center, self.origin / unit
        self.lower = np.where(boxed, np.minimum((law.lower - self.origin) / unit, 0), -np.inf)
        self.upper = np.where(boxed, np.maximum((law.upper - self.origin) / unit, 0), np.inf)

    def moves(self, points: Array) -> Array:
        """Return the parameters less their law's centre, for w along the last axis."""
        return self.shift + (points * self.law.scale if self.root is None else points @ self.root.T)

    def values(self, point: Array) -> Array:
        return np.clip(self.law.center + self.moves(point), self.law.lower, self.law.upper)

    def standardized(self, design: Matrix) -> Matrix:
        """Turn slopes in the parameters, along the last axis, into slopes in w."""
        if self.root is None:
            return design * self.law.scale
        return design @ (self.root if design.ndim == 2 else self.root.toarray())


class FactorAxes(ABC):
    """A factor's coordinates: one for each axis of its cube, then its affine parameters.

    The factor itself is passed to each call, since one set of axes serves it at any scales.
    """

    zero: Array  # the coordinates at which the nonlinear parameters vanish
    strides: Array  # from one level of a discrete axis to the next, or 0 if that is not fixed

    def __init__(self, factor: Factor, affine: Straight, lower: Array, upper: Array) -> None:
        self.affine, self.dimension = affine, factor.cube_map.dimension
        self.is_continuous = factor.cube_map.levels == 0
        self.parameters = np.append(factor.nonlinear[factor.cube_map.entries], factor.affine)
        self.lower, self.upper = np.append(lower, affine.lower), np.append(upper, affine.upper)

    @abstractmethod
    def values(self, factor: Factor, points: Array) -> tuple[Array, Array]:
        """Return the nonlinear parameters at `points`, and whether the prior rules each out."""

    @abstractmethod
    def from_uniform(self, uniform: Array) -> Array:
        """Map uniform points ``(N, dimension)`` to coordinates that are spread as the prior."""

    @abstractmethod
    def candidates(self, here: Array, moving: Array, most: int) -> Array:
        """Return places from which to search, which need differ from `here` only where `moving`."""

    def packing(self, factor: Factor) -> Packing | None:
        """Return the layers that `terms` has in place of a slope for each affine coordinate."""
        return factor.packing if self.affine.root is None else None

    def combined(self, factor: Factor, slopes: Array, amounts: Array) -> Array:
        """Return the sum of the slopes in `terms`, each times its amount."""
        if (packing := self.packing(factor)) is None:
            return (amounts[..., None, :] @ slopes)[..., 0, :]
        return (packing.spread(amounts) * slopes).sum(axis=-2)

    def terms(self, factor: Factor, points: Array) -> Array:
        """Return the factor where its affine coordinates are 0, then its slopes in them."""
        (values, excluded), packing = self.values(factor, points), self.packing(factor)
        terms = factor.packed(values) if packing and factor.packed else factor.evaluate(values)
        if factor.law.size:
            level = terms[:, 0] + self.combined(factor, terms[:, 1:], self.affine.shift)
            if packing is None:
                slopes = self.affine.standardized(terms[:, 1:].mT).mT
            else:
                slopes = terms[:, 1:] * packing.spread(factor.law.scale)
            terms = np.concatenate([level[:, None], slopes], axis=1)
        return np.where(excluded[:, None, None], np.nan, terms) if excluded.any() else terms

    def linearized(self, factor: Factor, points: Array, ends: Array) -> tuple[Array, Array]:
        """Return the factor ``(N, rows)`` and its slopes ``(N, size, rows)`` at whole points.

        The differences reach to `ends`, which holds a point above and one below for each.
        """
        count, size = len(points), self.dimension
        stencil, axis = np.repeat(points[:, None, :size], 1 + 2 * size, axis=1), np.arange(size)
        above, below = ends[:, :, :size]
        stencil[:, 1 + axis, axis], stencil[:, 1 + size + axis, axis] = above, below
        terms = self.terms(factor, stencil.reshape(-1, size))
        terms = terms.reshape(count, 1 + 2 * size, *terms.shape[1:])
        curves = terms[:, :, 0] + self.combined(factor, terms[:, :, 1:], points[:, None, size:])
        slopes = (curves[:, 1 : 1 + size] - curves[:, 1 + size :]) / (above - below)[:, :, None]
        slopes = np.concatenate([slopes, terms[:, 0, 1:]], axis=1)
        return curves[:, 0], np.where(np.isfinite(slopes), slopes, 0)

    def columns(self, factor: Factor) -> Array:
        """Return the coordinate to which each of the slopes of `linearized` belongs."""
        if (packing := self.packing(factor)) is None:
            return np.arange(len(self.lower)).repeat(len(factor.rows))
        own = np.arange(self.dimension).repeat(len(factor.rows))
        return np.append(own, self.dimension + np.maximum(packing.owners, 0))

    def sizes(self, factor: Factor, here: Array) -> Array:
        """Return the nonlinear parameters, in units of their change for a unit step of w."""
        points = np.clip(
            here + _STEP * np.array([[0], [1], [-1]]),
            self.lower[: self.dimension],
            self.upper[: self.dimension],
        )
        values = self.values(factor, points)[0][:, factor.cube_map.entries]
        sizes = values[0] * (points[1] - points[2]) / (values[1] - values[2])
        return np.where(np.isfinite(sizes), sizes, 0)


class CurveAxes:
    """All of a curve's coordinates: those of the linear term, then each factor's."""

    def __init__(self, curve: Curve, linear: Straight, factors: Sequence[FactorAxes]) -> None:
        self.linear, self.factors = linear, factors
        parts: list[Straight | FactorAxes] = [linear, *factors]
        self.lower = np.concatenate([part.lower for part in parts])
        self.upper = np.concatenate([part.upper for part in parts])
        self.off_centre = np.clip(_OFF_CENTRE, self.lower, self.upper)
        ends = accumulate(len(part.lower) for part in parts)
        self.head, *self.spans = (slice(*pair) for pair in pairwise([0, *ends]))
        self.parameters = np.concatenate(
            [curve.linear.parameters, *(x.parameters for x in factors)]
        )
        self.is_straight, self.is_continuous = np.ones((2, len(self.lower)), bool)
        self._zero = np.zeros(len(self.lower))
        for axes, span in zip(factors, self.spans, strict=True):
            own = slice(span.start, span.start + axes.dimension)
            self.is_straight[own], self.is_continuous[own] = False, axes.is_continuous
            self._zero[own] = axes.zero

    def each(self, curve: Curve) -> Iterator[tuple[Factor, FactorAxes, slice]]:
        return zip(curve.factors, self.factors, self.spans, strict=True)

    def _ends(self, points: Array) -> Array:
        """Return how far up and down the differences at `points` reach along each axis."""
        # In a wide box the fit may lie very near zero or a face, as with a rate in the wrong units.
        sizes = np.abs(points - self._zero)
        room = np.minimum(sizes, _NEAR_FACE * np.minimum(points - self.lower, self.upper - points))
        steps = _STEP * np.clip(np.where(room > 0, room, 1), _SMALLEST_SIZE, 1)
        # Far from zero a short step rounds away.
        steps = np.maximum(steps, np.sqrt(_EPS * sizes) * (sizes > 1)) * self.is_continuous
        return np.clip([points + steps, points - steps], self.lower, self.upper)

    def linearized(self, curve: Curve, points: Array) -> tuple[Array, list[Matrix]]:
        """Return φ and its slopes in w at each of the `points`."""
        values = (
            curve.baseline + (curve.linear.design @ self.linear.moves(points[:, self.head]).T).T
        )
        linear, ends, blocks = self.linear.standardized(curve.linear.design), self._ends(points), []
        for factor, axes, span in self.each(curve):
            own, slopes = axes.linearized(factor, points[:, span], ends[:, :, span])
            values[:, factor.rows] += own
            blocks.append(slopes)
        shape = len(curve.baseline), points.shape[1]
        filled = linear.size + sum(slopes[0].size for slopes in blocks)
        is_packed = any(factor.packing for factor in curve.factors)
        if not (is_packed or sparse.issparse(linear) or is_worth_sparse(shape, filled)):
            columns = np.zeros((len(points), shape[1], shape[0]))
            columns[:, self.head] = linear.T
            for (factor, _, span), slopes in zip(self.each(curve), blocks, strict=True):
                columns[:, span, factor.rows] = slopes
            return values, list(columns.transpose(0, 2, 1))
        fixed, designs = sparse.coo_array(linear), []
        places = [(fixed.row, fixed.col)]
        for (factor, axes, span), slopes in zip(self.each(curve), blocks, strict=True):
            places.append(
                (np.tile(factor.rows, slopes.shape[1]), span.start + axes.columns(factor))
            )
        index = tuple(map(np.concatenate, zip(*places, strict=True)))
        for at in range(len(points)):
            data = np.concatenate([fixed.data, *(slopes[at].ravel() for slopes in blocks)])
            designs.append(best_storage(sparse.coo_array((data, index), shape=shape)))
        return values, designs
