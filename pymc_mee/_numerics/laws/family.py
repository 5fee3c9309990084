"""The base of laws whose entries are independent and share a formula."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from pymc_mee._numerics.laws.base import CubeMap, Law
from pymc_mee._numerics.laws.cube_maps import ProductMap
from pymc_mee._utils.indexing import compact, select
from pymc_mee._utils.typing import Array

# A decorator: absurd tilts give inf or NaN, which the solver reads as a step too far.
quietly = np.errstate(all="ignore")


class FamilyLaw(Law):
    """Independent entries, each with its own values of the constructor's arguments."""

    parameters: tuple[Array, ...]

    def _keep(self, *parameters: ArrayLike) -> list[Array]:
        """Store the parameters, broadcast together, and return them with repeats cut out."""
        arrays = [np.atleast_1d(np.asarray(values, dtype=float)) for values in parameters]
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        self.parameters = tuple(np.broadcast_to(array, shape) for array in arrays)
        return [compact(array) for array in self.parameters]

    def _describe(
        self, center: ArrayLike, scale: ArrayLike, lower: ArrayLike, upper: ArrayLike
    ) -> None:
        size = len(self.parameters[0])
        self.center, self.scale, self.lower, self.upper = (
            np.broadcast_to(values, size) for values in (center, scale, lower, upper)
        )

    def _take(self, index: Array) -> Law:
        return type(self)(*(select(values, index) for values in self.parameters))

    def cube_map(self) -> CubeMap:
        entries = zip(*self.parameters, strict=True)
        maps = [_entry_map(type(self), *(values.tobytes() for values in own)) for own in entries]
        return ProductMap(list(zip(np.arange(self.size)[:, None], maps, strict=True)))

    def _entry_map(self) -> CubeMap:
        """Return the cube map of a law that has one entry."""
        return super().cube_map()

    def _typical_values(self) -> Array:
        """Return fixed draws of a law that has one entry."""
        return self.draw(np.zeros((256, 1)), np.random.default_rng(0))[:, 0]


@lru_cache
def _entry_map(family: type[FamilyLaw], *parameters: bytes) -> CubeMap:
    """Return an entry's cube map. Equal entries share one, so their factors can be batched."""
    return family(*map(np.frombuffer, parameters))._entry_map()
