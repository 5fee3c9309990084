"""A curve as a function of standard coordinates, and the linear Gaussian model that touches it.

Each prior is written as a map from coordinates w that are roughly standard Normal. Bounded and
linear parameters keep their own axis, standardised; the others take their normal score.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse, special

from pymc_mee._fitting.axes import CurveAxes, FactorAxes, Straight
from pymc_mee._numerics.dual.curvature import Curvature
from pymc_mee._numerics.integration.batch import Batch
from pymc_mee._numerics.integration.integrand import even_points
from pymc_mee._numerics.laws import Law, Normal, Prior
from pymc_mee._numerics.problem import Curve, Linear
from pymc_mee._utils.typing import Array, Label, Matrix

_LARGEST_SCORE = 7.0  # past it, a normal score's probability rounds to 1
_SMALL_RIDGE = 2**19  # operations, below which one QR is quicker than choosing a method
_CANDIDATES = (64, 256, 1024, 4096)  # across the prior of one, two, three and more axes
_SAME_SHIFT = 1e-9  # in sds, which allows for rounding and for nothing else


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


def ridge_fit(design: Matrix, scale: Array, sd: Array, target: Array) -> Array:
    """Return the w that minimises |(target − design @ (scale · w)) / sd|² + |w|²."""
    size = len(scale)
    if sparse.issparse(design) or (len(sd) + size) * size**2 > _SMALL_RIDGE:
        return ridge(design, scale, sd).solve(target[:, None])[1][:, 0]
    stacked = np.concatenate([design * scale / sd[:, None], np.eye(size)])
    return linalg.lapack.dgels(stacked, np.concatenate([target / sd, np.zeros(size)]))[1][:size]


def _is_nearly_normal(law: Law) -> Array:
    """Return whether each entry is independent, and as good as Normal in its bulk."""
    scale = np.where(law.scale > 0, law.scale, 1.0)
    # A tilt by half an sd takes a Normal's mean down by just that.
    found = (law.scale > 0) & (np.abs(law.tilt(0.5 / scale).mean / scale + 0.5) < _SAME_SHIFT)
    found[law.grouped] = False
    return found


class _ScoreAxes(FactorAxes):
    """A factor's coordinates as standardised parameters, or else as their normal scores."""

    def __init__(self, batch: Batch, prior: Prior, effects: Array) -> None:
        size, owners = batch.cube_map.dimension, batch.nonlinear[0, batch.cube_map.entries]
        self._own = own = np.zeros(size, bool)  # the axes that are their parameter
        self._center, self._sd = np.zeros(size), np.ones(size)
        lower, upper = np.full((2, size), [[-_LARGEST_SCORE], [_LARGEST_SCORE]])
        alone = ~np.isin(owners, np.concatenate([owners[:0], *prior.groups]))
        if len(axes := np.flatnonzero(prior.closed_form[owners] & alone)):
            law = prior.law_of(owners[axes])
            simple = law.is_interval | _is_nearly_normal(law) | effects[owners[axes]]
            axes, straight = axes[simple], Straight(law)
            own[axes] = True
            self._center[axes], self._sd[axes] = law.center[simple], law.scale[simple]
            lower[axes], upper[axes] = straight.lower[simple], straight.upper[simple]
        super().__init__(batch, Straight(batch.law), lower, upper)
        self.zero, self.strides = -self._center / self._sd, np.zeros((len(batch), size))

    def from_uniform(self, uniform: Array) -> Array:
        lower, upper = self.lower[:, : self.dimension], self.upper[:, : self.dimension]
        uniform = uniform[:, None]
        is_box = self._own & np.isfinite(upper - lower)
        scores = np.clip(special.ndtri(uniform), lower, upper)
        return np.where(is_box, lower + uniform * (upper - lower), scores)

    def candidates(self, here: Array, moving: Array, most: int) -> Array:
        if not (size := int(moving.any(axis=0).sum())):
            return here[None]
        uniform = np.full((min(_CANDIDATES[min(size, 4) - 1], most), self.dimension), 0.5)
        uniform[:, moving.any(axis=0)] = even_points(size, len(uniform))
        return np.where(moving, self.from_uniform(uniform), here)

    def values(self, batch: Batch, points: Array) -> tuple[Array, Array]:
        cube_map, own, flat = batch.cube_map, self._own, points.reshape(-1, self.dimension)
        if own.all():
            values = np.empty((len(flat), cube_map.size))
        else:
            values = np.array(cube_map(cube_map.from_uniform(special.ndtr(flat)))[0], float)
        values[:, cube_map.entries[own]] = (self._center + self._sd * flat)[:, own]
        return values.reshape(*points.shape[:2], -1), np.zeros(points.shape[:2], bool)

    def sizes(self, batch: Batch, here: Array) -> Array:
        exact = here - self.zero
        return exact if self._own.all() else np.where(self._own, exact, super().sizes(batch, here))


class Coordinates(CurveAxes):
    """A curve's coordinates, roughly standard Normal under the prior.

    `effects` marks the random effects in θ, which keep their own axis so that it can be stretched.
    """

    def __init__(self, curve: Curve, prior: Prior, effects: Array) -> None:
        linear = Straight(curve.linear.law)
        super().__init__(curve, linear, lambda batch, _: _ScoreAxes(batch, prior, effects), effects)

    def tangent(self, curve: Curve, point: Array) -> Tangent:
        """Return the tangent at `point`. A coordinate on its bound is held there."""
        [value], [design] = self.linearized(curve, point[None])
        free = (point > self.lower) & (point < self.upper)
        sizes = point.copy()
        sizes[self.head] += self.linear.center
        for batch, axes, span in self.each(curve):
            curved, straight = np.hsplit(span, [axes.dimension])
            sizes[curved] = axes.sizes(batch, point[curved])
            sizes[straight] += axes.affine.center
        center = sizes - free * point
        return Tangent(value - design @ (free * point), design, 1.0 * free, self.parameters, center)


def linear_tangent(curve: Curve) -> Tangent:
    """Return the linear curve under Normal priors with the moments of its own."""
    linear, law = curve.linear, curve.linear.law
    if not law.groups:
        return Tangent(curve.baseline, linear.design, law.scale, linear.parameters, law.center)
    straight = Straight(law)
    design = straight.standardized(linear.design)
    return Tangent(curve.baseline, design, np.ones(law.size), linear.parameters, straight.center)
