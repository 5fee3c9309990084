"""A curve as a function of standard coordinates, and the linear Gaussian model that touches it.

Each prior is written as a map from coordinates w that are roughly standard Normal. Bounded and
linear parameters keep their own axis, standardised; the others take their normal score.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from scipy import sparse, special

from pymc_mee._numerics.dual.curvature import Curvature
from pymc_mee._numerics.dual.terms import sparse_root
from pymc_mee._numerics.laws import Law, Normal, Prior
from pymc_mee._numerics.problem import Curve, Factor, Linear
from pymc_mee._utils.matrices import best_storage
from pymc_mee._utils.typing import Array, Label, Matrix

_LARGEST_SCORE = 7.0  # past it, a normal score's probability rounds to 1
_STEP = 1e-4  # of a central difference, as a share of the parameter's size or of its prior's sd
_SMALLEST_SIZE = 1e-8  # that a parameter counts as having, in its prior's sds
_EPS = np.finfo(float).eps


@dataclass(frozen=True)
class Tangent:
    """φ ≈ baseline + design @ (scale · w), for a standard Normal w."""

    baseline: Array
    design: Matrix
    scale: Array  # 0 for a column that is held fixed
    parameters: Array  # the entry of θ behind each column
    center: Array  # θ at w = 0, in the units of `design`

    def stretched(self, ratio: Array) -> "Tangent":
        """Return the tangent of θ ↦ φ(ratio · θ)."""
        own = ratio[self.parameters]
        shift = (own - 1) * self.center
        baseline = self.baseline + self.design @ shift if shift.any() else self.baseline
        return replace(self, baseline=baseline, scale=own * self.scale, center=own * self.center)

    def as_curve(self, label: Label) -> Curve:
        free = np.flatnonzero(self.scale)
        law = Normal(np.zeros(len(free)), self.scale[free])
        linear = Linear(np.arange(len(free)), law, self.design[:, free])
        return Curve(self.baseline, linear, (), lambda at: label(self.parameters[free[at]]))


def ridge(design: Matrix, scale: Array, sd: Array) -> Curvature:
    """Return the covariance of design @ (scale · w) plus noise. An infinite sd drops a row."""
    return Curvature.of(design, scale, sd**2, np.zeros(len(sd), bool), sd)


def is_normal(law: Law) -> Array:
    """Return whether each entry is Normal, and independent of the others."""
    scale = np.where(law.scale > 0, law.scale, 1.0)
    # A tilt by half an sd takes a Normal's mean down by just that.
    found = (law.scale > 0) & (np.abs(law.tilt(0.5 / scale).mean / scale + 0.5) < 1e-9)
    found[law.grouped] = False
    return found


class Straight:
    """Parameters that enter linearly, as centre + root @ w within the hull of their law."""

    def __init__(self, law: Law) -> None:
        boxed = law.scale > 0
        boxed[law.grouped] = False
        unit = np.where(law.scale > 0, law.scale, 1.0)
        self.root = sparse_root(law, np.zeros(law.size)) if law.groups else None
        self.sd, self.center = law.scale, law.center / unit
        self.lower = np.where(boxed, (law.lower - law.center) / unit, -np.inf)
        self.upper = np.where(boxed, (law.upper - law.center) / unit, np.inf)

    def standardized(self, design: Matrix) -> Matrix:
        """Turn slopes in the parameters, along the last axis, into slopes in w."""
        if self.root is None:
            return design * self.sd
        return design @ (self.root if design.ndim == 2 else self.root.toarray())


class FactorAxes:
    """A factor's coordinates: one for each axis of its cube, then its affine parameters."""

    def __init__(self, factor: Factor, prior: Prior, effects: Array) -> None:
        cube_map = factor.cube_map
        self.affine, self.dimension = Straight(factor.law), cube_map.dimension
        self.is_continuous = cube_map.levels == 0
        owners = factor.nonlinear[cube_map.entries]
        self.parameters = np.append(owners, factor.affine)

        self._own = own = np.zeros(self.dimension, bool)  # the axes that are their parameter
        self._center, self._sd = np.zeros(self.dimension), np.ones(self.dimension)
        lower, upper = np.full((2, self.dimension), [[-_LARGEST_SCORE], [_LARGEST_SCORE]])
        alone = ~np.isin(owners, np.concatenate([owners[:0], *prior.groups]))
        if len(axes := np.flatnonzero(prior.closed_form[owners] & alone)):
            law = prior.law_of(owners[axes])
            simple = law.is_interval | is_normal(law) | effects[owners[axes]]
            axes, straight = axes[simple], Straight(law)
            own[axes], self._center[axes], self._sd[axes] = (
                True,
                law.center[simple],
                law.scale[simple],
            )
            lower[axes], upper[axes] = straight.lower[simple], straight.upper[simple]
        self.lower, self.upper = (
            np.append(lower, self.affine.lower),
            np.append(upper, self.affine.upper),
        )
        self.zero = -self._center / self._sd  # the coordinates at which the parameters vanish

    def from_uniform(self, uniform: Array, axes: Array | int) -> Array:
        """Map uniform points to coordinates that are spread as the prior."""
        lower, upper = self.lower[: self.dimension][axes], self.upper[: self.dimension][axes]
        is_box = self._own[axes] & np.isfinite(lower)
        return np.where(is_box, lower + uniform * (upper - lower), special.ndtri(uniform))

    def values(self, factor: Factor, points: Array) -> Array:
        """Return the nonlinear parameters at the coordinates `points`."""
        cube_map, own = factor.cube_map, self._own
        if own.all():
            values = np.empty((len(points), cube_map.size))
        else:
            values = np.array(cube_map(cube_map.from_uniform(special.ndtr(points)))[0], float)
        values[:, cube_map.entries[own]] = (self._center + self._sd * points)[:, own]
        return values

    def terms(self, factor: Factor, points: Array) -> Array:
        """Return the factor where its affine coordinates are 0, then its slopes in them."""
        terms = factor.evaluate(self.values(factor, points))
        if factor.law.size:
            slopes = self.affine.standardized(terms[:, 1:].transpose(0, 2, 1))
            terms = np.concatenate([terms[:, :1], slopes.transpose(0, 2, 1)], axis=1)
        return terms

    def linearized(self, factor: Factor, points: Array) -> tuple[Array, Array]:
        """Return the factor ``(N, rows)`` and its slopes ``(N, size, rows)`` at whole points."""
        count, size = len(points), self.dimension
        here, weights = points[:, :size], np.insert(points[:, size:], 0, 1, axis=1)
        # In a wide box the fit may lie very near zero, and far from zero a short step rounds away.
        sizes = np.abs(here - self.zero)
        shares = np.where(np.isfinite(self.lower[:size]) & self._own & (sizes > 0), sizes, 1)
        steps = np.maximum(
            _STEP * np.clip(shares, _SMALLEST_SIZE, 1), np.sqrt(_EPS * sizes) * (sizes > 1)
        )
        shifts = steps[:, :, None] * np.eye(size)
        above = np.minimum(here[:, None] + shifts, self.upper[:size])
        below = np.maximum(here[:, None] - shifts, self.lower[:size])
        stencil = np.concatenate([here[:, None], above, below], axis=1)
        terms = self.terms(factor, stencil.reshape(-1, size))
        terms = terms.reshape(count, 1 + 2 * size, *terms.shape[1:])
        curves = np.einsum("na,nsar->nsr", weights, terms)
        gaps = np.where(self.is_continuous, (above - below).sum(axis=2), np.inf)
        slopes = (curves[:, 1 : 1 + size] - curves[:, 1 + size :]) / gaps[:, :, None]
        slopes = np.concatenate([slopes, terms[:, 0, 1:]], axis=1)
        return curves[:, 0], np.where(np.isfinite(slopes), slopes, 0)

    def positions(self, factor: Factor, point: Array) -> Array:
        """Return θ at a whole point, in units of its change for a unit step of w."""
        here, entries = point[: self.dimension], factor.cube_map.entries
        positions = here - self.zero
        if not self._own.all():
            values = self.values(factor, here + _STEP * np.array([[0], [1], [-1]]))[:, entries]
            scores = 2 * _STEP * values[0] / (values[1] - values[2])
            positions = np.where(self._own, positions, np.where(np.isfinite(scores), scores, 0))
        return np.append(positions, point[self.dimension :] + self.affine.center)


class Coordinates:
    """All of a curve's coordinates: those of the linear term, then each factor's.

    `effects` marks the random effects in θ, which keep their own axis so that it can be stretched.
    """

    def __init__(self, curve: Curve, prior: Prior, effects: Array) -> None:
        self.linear = Straight(curve.linear.law)
        self.factors = [FactorAxes(factor, prior, effects) for factor in curve.factors]
        parts: list[Straight | FactorAxes] = [self.linear, *self.factors]
        self.lower = np.concatenate([part.lower for part in parts])
        self.upper = np.concatenate([part.upper for part in parts])
        ends = accumulate(len(part.lower) for part in parts)
        self.head, *self.spans = (slice(*pair) for pair in pairwise([0, *ends]))
        self.parameters = np.concatenate(
            [curve.linear.parameters, *(x.parameters for x in self.factors)]
        )

    def each(self, curve: Curve) -> Iterator[tuple[Factor, FactorAxes, slice]]:
        return zip(curve.factors, self.factors, self.spans, strict=True)

    def linearized(self, curve: Curve, points: Array) -> tuple[Array, list[Matrix]]:
        """Return φ and its slopes in w at each of the `points`."""
        linear = self.linear.standardized(curve.linear.design)
        values = curve.baseline + (linear @ points[:, self.head].T).T
        blocks = []
        for factor, axes, span in self.each(curve):
            own, slopes = axes.linearized(factor, points[:, span])
            values[:, factor.rows] += own
            blocks.append(slopes)
        shape = len(curve.baseline), points.shape[1]
        if (
            len(blocks) == 1
            and not sparse.issparse(linear)
            and len(curve.factors[0].rows) == shape[0]
        ):
            return values, [np.hstack([linear, slopes.T]) for slopes in blocks[0]]
        fixed = sparse.coo_array(linear)
        rows, columns = [fixed.row], [fixed.col]
        for factor, _, span in self.each(curve):
            rows.append(np.tile(factor.rows, span.stop - span.start))
            columns.append(np.arange(span.start, span.stop).repeat(len(factor.rows)))
        index, designs = (np.concatenate(rows), np.concatenate(columns)), []
        for at in range(len(points)):
            data = np.concatenate([fixed.data, *(slopes[at].ravel() for slopes in blocks)])
            designs.append(best_storage(sparse.coo_array((data, index), shape=shape)))
        return values, designs

    def tangent(self, curve: Curve, point: Array) -> Tangent:
        """Return the tangent at `point`. A coordinate on its bound is held there."""
        [value], [design] = self.linearized(curve, point[None])
        free = (point > self.lower) & (point < self.upper)
        positions = [point[self.head] + self.linear.center]
        positions += [
            axes.positions(factor, point[span]) for factor, axes, span in self.each(curve)
        ]
        center = np.concatenate(positions) - free * point
        return Tangent(value - design @ (free * point), design, 1.0 * free, self.parameters, center)


def linear_tangent(curve: Curve) -> Tangent:
    """Return the linear curve under Normal priors with the moments of its own."""
    linear, law = curve.linear, curve.linear.law
    if not law.groups:
        return Tangent(curve.baseline, linear.design, law.scale, linear.parameters, law.center)
    straight = Straight(law)
    design = straight.standardized(linear.design)
    return Tangent(curve.baseline, design, np.ones(law.size), linear.parameters, straight.center)
