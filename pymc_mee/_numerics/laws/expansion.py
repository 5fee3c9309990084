"""A likelihood's term of the dual.

The estimate minimises KL(P) + Σ ℓ(E[φ]), so in the dual the convex conjugate ℓ* takes the place of
the noise's log normaliser, and λ = ℓ′. To second order about a point m, ℓ* is the log normaliser of
Normal noise: of variance 1 / ℓ″, around the working response z = m − ℓ′ / ℓ″. Newton's method needs
no more than that, and moves m as it goes. So do the errors, with m at the solution.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pymc_mee._numerics.laws.base import Law
from pymc_mee._numerics.laws.composite import Product
from pymc_mee._numerics.laws.continuous import Normal
from pymc_mee._numerics.laws.family import quietly
from pymc_mee._numerics.laws.links import Loss
from pymc_mee._numerics.laws.outcomes import Outcome
from pymc_mee._utils.indexing import as_slice
from pymc_mee._utils.typing import Array

# Floors under ℓ″, in the outcome's units. They shorten steps, and do not move the solution.
_LONGEST_RESIDUAL = 1e6  # which leaves m ten digits
_FLATTEST = 1e-20
_SUFFICIENT = 0.9  # the share of a step's gain that may be lost; a quadratic loses half
_SLIGHT, _ROUNDED = 1e-4, 1e-8  # errors, in sds, at which losses and slopes keep too few digits
_MOST_HALVINGS = 60


class Expansion(Normal):
    """ℓ* about `point`, as noise on the balance E[φ] + ξ = 0. `tilt` is the present λ, if any.

    Its `scale` is from the expected information: the unit in which curves are near in KL. All is
    computed on first use, since a large fit spends half of its time here.
    """

    def __init__(self, outcome: Outcome, point: Array | None = None, tilt: Any = 0.0) -> None:
        self.outcome, self._tilt = outcome, tilt
        if point is not None:
            self.point = point

    @property
    def size(self) -> int:
        return len(self.outcome.y) * self.outcome.width

    @cached_property
    @quietly
    def point(self) -> Array:
        return self.outcome.start()

    @cached_property
    @quietly
    def loss(self) -> Loss:
        value, slope, curvature = self.outcome.loss(self.point)
        unit = self.outcome.unit(self.point)
        floor = np.maximum(np.abs(slope), np.abs(self._tilt))
        floor /= _LONGEST_RESIDUAL * unit
        np.maximum(floor, _FLATTEST / unit**2, out=floor)
        return Loss(value, slope, np.maximum(curvature, floor, out=curvature))

    @cached_property
    @quietly
    def _moments(self) -> tuple[Array, Array]:
        center, variance = self.loss.slope / self.loss.curvature, 1 / self.loss.curvature
        center -= self.point
        if not np.isfinite(center.sum()):  # as on missing rows
            center, variance = np.where(np.isfinite(center), [center, variance], [[0.0], [1.0]])
        return center, variance

    center = cached_property(lambda self: self._moments[0])
    _variance = cached_property(lambda self: self._moments[1])
    lower = cached_property(lambda self: np.broadcast_to(-np.inf, self.size))
    upper = cached_property(lambda self: np.broadcast_to(np.inf, self.size))
    sd = cached_property(lambda self: np.sqrt(self._variance))
    scale = cached_property(lambda self: self._expected_sd())

    @quietly
    def _expected_sd(self) -> Array:
        if (information := self.outcome.information(self.point)) is None:
            return self.sd
        return np.where((information > 0) & (self.loss.value < np.inf), information**-0.5, self.sd)

    def _take(self, index: Array) -> Law:
        point = self.point[index] if "point" in vars(self) else None
        return Expansion(self.outcome.take(index), point)


def expansions(noise: Law) -> list[tuple[Array | slice, Expansion]]:
    """Return the likelihoods among the noise, each with its rows."""
    if isinstance(noise, Product):
        return [(as_slice(rows), law) for rows, law in noise.parts if isinstance(law, Expansion)]
    return [(slice(None), noise)] if isinstance(noise, Expansion) else []


def with_expansions(noise: Law, new: Sequence[Expansion]) -> Law:
    """Return the noise with `new` in place of its `expansions`."""
    if not isinstance(noise, Product):
        return new[0] if new else noise
    fresh = iter(new)
    return Product([(at, next(fresh) if isinstance(x, Expansion) else x) for at, x in noise.parts])


def expanded_at(noise: Law, curve: Array) -> Law:
    """Return the noise with its likelihoods expanded about a curve."""
    parts = expansions(noise)
    new = [Expansion(law.outcome, curve[rows]) for rows, law in parts]
    return with_expansions(noise, new) if parts else noise


@quietly
def advance(
    noise: Law, curve: Array, weights: Array, tilt: Array | None = None
) -> tuple[Law, float]:
    """Move the expansions towards the `curve` that is best under them, as far as surely helps.

    The rest of the objective is convex, so a share t of the step Δ lowers the whole by at least
    t Δᵀℓ″Δ less the excess of ℓ over its tangent (the proximal Newton method of Lee, Sun and
    Saunders, 2014). Also returns the largest error of the old expansions at `curve`, in their sds.
    """
    parts = expansions(noise)
    steps = [curve[rows] - law.point for rows, law in parts]
    pairs = list(zip(parts, steps, strict=True))
    changes = [law.loss.curvature * step for (_, law), step in pairs]
    gain = sum(
        (weights[rows] * step) @ x for ((rows, _), step), x in zip(pairs, changes, strict=True)
    )
    for share in 0.5 ** np.arange(_MOST_HALVINGS):
        new, excess, turn, error = [], 0.0, 0.0, 0.0
        for ((rows, law), step), change in zip(pairs, changes, strict=True):
            there = Expansion(
                law.outcome, law.point + share * step, 0 if tilt is None else tilt[rows]
            )
            rise = weights[rows] @ (there.loss.value - law.loss.value)
            excess += rise - share * np.einsum("i,i,i", weights[rows], law.loss.slope, step)
            missed = there.loss.slope - law.loss.slope
            turn += np.einsum("i,i,i", weights[rows], missed, step)
            missed -= share * change
            missed *= there.sd
            error = max(error, missed.max(), -missed.min())
            new.append(there)
        if error < _SLIGHT and np.isfinite(excess):  # rounding hides it, but not the slopes' turn
            excess = share * turn / 2 if error > share * _ROUNDED else 0.0
        if excess <= _SUFFICIENT * share * gain:
            return with_expansions(noise, new), error if share == 1 else np.inf
    return noise, np.inf
