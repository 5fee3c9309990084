"""A curve as a function of coordinates w of unit size, whose only constraints are bounds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.terms import sparse_root
from pymc_mee._numerics.integration.batch import Batch, batch_members
from pymc_mee._numerics.laws import Law
from pymc_mee._numerics.problem import Curve
from pymc_mee._utils.matrices import best_storage, is_worth_sparse
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array, Matrix

_STEP = 1e-4  # of a central difference, as a share of the distance over which the curve may bend
_NEAR_FACE = 100  # that distance is at most this many times the one to a bound
_SMALLEST_SIZE = 1e-8  # that a parameter counts as having, in units of w
_EPS = np.finfo(float).eps
_OFF_CENTRE = 0.1  # in units of w: slopes often vanish at the very centre, as a product's does


class Straight:
    """Parameters that enter linearly, as origin + root @ w within the hull of their law.

    An `origin` may have a row for each member of a batch.
    """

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
        if self.root is None:
            return self.shift + points * self.law.scale
        return self.shift + (points.reshape(-1, self.law.size) @ self.root.T).reshape(points.shape)

    def values(self, point: Array) -> Array:
        return np.clip(self.law.center + self.moves(point), self.law.lower, self.law.upper)

    def standardized(self, design: Matrix) -> Matrix:
        """Turn slopes in the parameters, along the last axis, into slopes in w."""
        if self.root is None:
            return design * self.law.scale
        return design @ (self.root if design.ndim == 2 else self.root.toarray())


class FactorAxes(ABC):
    """The coordinates of a batch's members: one for each axis of the cube, then the affine ones.

    Points are ``(N, members, coordinates)``. The batch itself is passed to each call, since one set
    of axes serves it at any scales.
    """

    zero: Array  # the coordinates at which the nonlinear parameters vanish
    strides: Array  # from one level of a discrete axis to the next, or 0 if that is not fixed

    def __init__(self, batch: Batch, affine: Straight, lower: Array, upper: Array) -> None:
        self.affine, self.dimension = affine, batch.cube_map.dimension
        self.is_continuous = batch.cube_map.levels == 0
        self.parameters = np.hstack([batch.nonlinear[:, batch.cube_map.entries], batch.affine])
        self.lower, self.upper = np.empty((2, *self.parameters.shape))
        self.lower[:, : self.dimension], self.lower[:, self.dimension :] = lower, affine.lower
        self.upper[:, : self.dimension], self.upper[:, self.dimension :] = upper, affine.upper

    @abstractmethod
    def values(self, batch: Batch, points: Array) -> tuple[Array, Array]:
        """Return the nonlinear parameters at `points`, and whether the prior rules each out."""

    @abstractmethod
    def from_uniform(self, uniform: Array) -> Array:
        """Map uniform points ``(N, dimension)`` to points that are spread as the prior."""

    @abstractmethod
    def candidates(self, here: Array, moving: Array, most: int) -> Array:
        """Return places from which to search, which need differ from `here` only where `moving`."""

    def packing(self, batch: Batch) -> Packing | None:
        """Return the layers that `terms` has in place of a slope for each affine coordinate."""
        return batch.packing if self.affine.root is None else None

    def combined(self, batch: Batch, slopes: Array, amounts: Array) -> Array:
        """Return the sum of the slopes in `terms`, each times its amount."""
        if (packing := self.packing(batch)) is not None:
            return (packing.spread(amounts) * slopes).sum(axis=-2)
        if slopes.shape[-2] == 1:  # NumPy is slow to multiply many tiny matrices
            return amounts * slopes[..., 0, :]
        return (amounts[..., None, :] @ slopes)[..., 0, :]

    def terms(self, batch: Batch, points: Array) -> Array:
        """Return each member where its affine coordinates are 0, then its slopes in them."""
        (values, excluded), packing = self.values(batch, points), self.packing(batch)
        terms = batch.evaluate(values, packed=packing is not None)
        if batch.law.size:
            level = terms[:, :, 0] + self.combined(batch, terms[:, :, 1:], self.affine.shift)
            if packing is None:
                slopes = self.affine.standardized(terms[:, :, 1:].mT).mT
            else:
                slopes = terms[:, :, 1:] * packing.spread(batch.law.scale)
            terms = np.concatenate([level[:, :, None], slopes], axis=2)
        return np.where(excluded[..., None, None], np.nan, terms) if excluded.any() else terms

    def linearized(self, batch: Batch, points: Array, ends: Array) -> tuple[Array, Array]:
        """Return φ ``(N, members, rows)`` and its slopes ``(N, members, size, rows)``.

        The differences reach to `ends`, which holds a point above and one below for each.
        """
        size, (above, below) = self.dimension, ends[..., : self.dimension]
        stencil = np.repeat(points[None, ..., :size], 1 + 2 * size, axis=0)
        for axis in range(size):
            stencil[[1 + axis, 1 + size + axis], ..., axis] = ends[..., axis]
        terms = self.terms(batch, stencil.reshape(-1, len(batch), size))
        terms = terms.reshape(1 + 2 * size, len(points), *terms.shape[1:])
        curves = terms[..., 0, :] + self.combined(batch, terms[..., 1:, :], points[..., size:])
        changes = (curves[1 : 1 + size] - curves[1 + size :]).transpose(1, 2, 0, 3)
        slopes = np.concatenate([changes / (above - below)[..., None], terms[0, :, :, 1:]], axis=2)
        return curves[0], np.where(np.isfinite(slopes) & batch.is_row[:, None], slopes, 0)

    def columns(self, batch: Batch) -> Array:
        """Return the coordinate ``(size, rows)`` to which each slope of `linearized` belongs."""
        packing, width = self.packing(batch), batch.rows.shape[1]
        own = np.indices((self.dimension if packing else self.lower.shape[1], width))[0]
        return np.vstack([own, self.dimension + np.maximum(packing.owners, 0)]) if packing else own

    def sizes(self, batch: Batch, here: Array) -> Array:
        """Return the nonlinear parameters, in units of their change for a unit step of w."""
        points = np.clip(
            here + _STEP * np.array([0, 1, -1])[:, None, None],
            self.lower[:, : self.dimension],
            self.upper[:, : self.dimension],
        )
        values = self.values(batch, points)[0][..., batch.cube_map.entries]
        sizes = values[0] * (points[1] - points[2]) / (values[1] - values[2])
        return np.where(np.isfinite(sizes), sizes, 0)


class CurveAxes:
    """All of a curve's coordinates: those of the linear term, then each factor's.

    `axes_of` is given each batch, with the places of its members among the curve's factors. The
    members agree in any `marks` on the entries of θ.
    """

    def __init__(
        self,
        curve: Curve,
        linear: Straight,
        axes_of: Callable[[Batch, list[int]], FactorAxes],
        marks: Array | None = None,
    ) -> None:
        self.linear, self.members = linear, batch_members(curve.factors, marks)
        self._curve, self._batches = curve, self._batches_of(curve)
        self.factors = list(map(axes_of, self._batches, self.members))
        sizes = [factor.cube_map.dimension + factor.law.size for factor in curve.factors]
        starts = np.cumsum([linear.law.size, *sizes])
        self.head = slice(0, linear.law.size)
        self.spans = [starts[at, None] + np.arange(sizes[at[0]]) for at in self.members]
        self.lower, self.upper, self._zero = np.zeros((3, starts[-1]))
        self.parameters = np.resize(curve.linear.parameters, starts[-1]).astype(int)
        self.lower[self.head], self.upper[self.head] = linear.lower, linear.upper
        self.is_straight, self.is_continuous = np.ones((2, starts[-1]), bool)
        for axes, span in zip(self.factors, self.spans, strict=True):
            self.lower[span], self.upper[span] = axes.lower, axes.upper
            self.parameters[span], own = axes.parameters, span[:, : axes.dimension]
            self.is_straight[own], self.is_continuous[own] = False, axes.is_continuous
            self._zero[own] = axes.zero
        self.off_centre = np.clip(_OFF_CENTRE, self.lower, self.upper)

    def _batches_of(self, curve: Curve) -> list[Batch]:
        return [Batch([curve.factors[at] for at in members]) for members in self.members]

    def each(self, curve: Curve) -> Iterator[tuple[Batch, FactorAxes, Array]]:
        """Yield each batch of a curve, its axes, and their places among the coordinates."""
        batches = self._batches if curve is self._curve else self._batches_of(curve)
        return zip(batches, self.factors, self.spans, strict=True)

    def write(self, curve: Curve, point: Array, theta: Array) -> None:
        """Set the curve's entries of θ to their values at `point`."""
        theta[curve.linear.parameters] = self.linear.values(point[self.head])
        for batch, axes, span in self.each(curve):
            here, affine = np.hsplit(point[span], [axes.dimension])
            theta[batch.nonlinear] = axes.values(batch, here[None])[0][0]
            theta[batch.affine] = axes.affine.values(affine)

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
        each = list(self.each(curve))
        for batch, axes, span in each:
            own, slopes = axes.linearized(batch, points[:, span], ends[:, :, span])
            batch.add(values, own)
            blocks.append(slopes)
        shape = len(curve.baseline), points.shape[1]
        filled = linear.size + sum(slopes[0].size for slopes in blocks)
        is_packed = any(batch.packing for batch, *_ in each)
        if not (is_packed or sparse.issparse(linear) or is_worth_sparse(shape, filled)):
            columns = np.zeros((len(points), shape[1], shape[0]))
            columns[:, self.head] = linear.T
            for (batch, _, span), slopes in zip(each, blocks, strict=True):
                member, row = np.nonzero(batch.is_row)
                own = slopes.swapaxes(1, 2)[:, :, member, row]
                columns[:, span[member].T, batch.rows[member, row]] = own
            return values, list(columns.transpose(0, 2, 1))
        fixed, designs = sparse.coo_array(linear), []
        places = [(fixed.row, fixed.col)]
        for batch, axes, span in each:
            pair = np.broadcast_arrays(batch.rows[:, None], span[:, axes.columns(batch)])
            places.append((pair[0].ravel(), pair[1].ravel()))
        index = tuple(map(np.concatenate, zip(*places, strict=True)))
        for at in range(len(points)):
            data = np.concatenate([fixed.data, *(slopes[at].ravel() for slopes in blocks)])
            designs.append(best_storage(sparse.coo_array((data, index), shape=shape)))
        return values, designs
