"""Noise given by bounds alone: an interval, a point or a half-line."""

import numpy as np
from numpy.typing import ArrayLike

from pymc_mee._numerics.laws.base import CubeMap, Law, Tilted
from pymc_mee._numerics.laws.composite import Product
from pymc_mee._numerics.laws.discrete_maps import DiscreteMap
from pymc_mee._numerics.laws.family import FamilyLaw
from pymc_mee._numerics.laws.uniform import Uniform
from pymc_mee._utils.indexing import compact
from pymc_mee._utils.typing import Array


class Exact(FamilyLaw):
    """All mass at `center`: the noise of an exact balance."""

    def __init__(self, center: ArrayLike) -> None:
        (center,) = self._keep(center)
        self._describe(center, 0.0, center, center)

    def tilt(self, eta: Array) -> Tilted:
        return Tilted(*np.zeros((3, *np.shape(eta))))

    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        return np.broadcast_to(self.center, np.shape(eta))

    def _entry_map(self) -> CubeMap:
        return DiscreteMap(self.center[:, None], np.zeros(1))


class OneSided(FamilyLaw):
    """The slack of an inequality: one end is infinite, and there is no entropy.

    Tilts that push towards the finite end, zero included, cost nothing; the others are barred.
    Draws are the finite end.
    """

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        lower, upper = self._keep(lower, upper)
        self._describe(np.where(np.isfinite(lower), lower, upper), 0.0, lower, upper)

    def tilt(self, eta: Array) -> Tilted:
        allowed = np.where(np.isfinite(self.lower), eta >= 0, eta <= 0)
        return Tilted(np.where(allowed, 0.0, np.inf), *np.zeros((2, *allowed.shape)))

    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        return np.broadcast_to(self.center, np.shape(eta))


def interval_noise(lower: ArrayLike, upper: ArrayLike) -> Law:
    """Return noise that is uniform, exact or one-sided, as each entry's bounds say."""
    lower, upper = np.broadcast_arrays(*np.atleast_1d(lower, upper))
    exact = compact(lower) == compact(upper)
    one_sided = np.isinf(compact(lower)) | np.isinf(compact(upper))
    kinds = (
        (~exact & ~one_sided, Uniform),
        (exact, lambda lower, _: Exact(lower)),
        (one_sided, OneSided),
    )
    parts = []
    for mask, family in kinds:
        if mask.all():
            return family(lower, upper)
        if len(index := np.flatnonzero(mask)):
            parts.append((index, family(lower[index], upper[index])))
    return Product(parts)
