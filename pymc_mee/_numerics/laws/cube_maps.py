"""The cube map of a box, and cube maps made of other cube maps."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from pymc_mee._numerics.laws.base import CubeMap
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array


class CubeMapError(ModelError):
    """Why a law has no cube map, and the remedy, as a clause for a caller that knows its name."""


class BoxMap(CubeMap):
    """The uniform law on a box."""

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        ends = np.array(np.broadcast_arrays(*np.atleast_1d(lower, upper)), dtype=float)
        self.lower, self.upper = ends
        self.size = len(self.lower)
        self.levels = np.zeros(self.size, dtype=int)
        self.open_ends = np.zeros((self.size, 2), dtype=bool)
        self.entries = np.arange(self.size)
        self.scale = self.upper - self.lower
        self.log_volume = float(np.log(self.scale).sum())

    def __call__(self, unit: Array) -> tuple[Array, Array]:
        # Rounding must not step past a face, where φ may be undefined.
        return np.minimum(self.lower + unit * self.scale, self.upper), np.zeros(len(unit))

    def from_uniform(self, uniform: Array) -> Array:
        return uniform


class ProductMap(CubeMap):
    """Independent cube maps, each for its own entries. The axes come in the order of the parts."""

    def __init__(self, parts: Sequence[tuple[Array, CubeMap]]) -> None:
        self.size = sum(cube_map.size for _, cube_map in parts)
        dimension = sum(cube_map.dimension for _, cube_map in parts)
        self.levels = np.empty(dimension, dtype=int)
        self.open_ends = np.empty((dimension, 2), dtype=bool)
        self.entries = np.empty(dimension, dtype=int)
        self.scale = np.empty(self.size)
        self.log_volume = float(sum(cube_map.log_volume for _, cube_map in parts))
        self._parts = []
        start = 0
        for entries, cube_map in parts:
            index, axes = (
                np.asarray(entries, dtype=np.intp),
                slice(start, start + cube_map.dimension),
            )
            self.levels[axes], self.open_ends[axes] = cube_map.levels, cube_map.open_ends
            self.entries[axes], self.scale[index] = index[cube_map.entries], cube_map.scale
            self._parts.append((index, axes, cube_map))
            start = axes.stop

    def __call__(self, unit: Array) -> tuple[Array, Array]:
        values, log_density = np.empty((len(unit), self.size)), np.zeros(len(unit))
        for index, axes, cube_map in self._parts:
            values[:, index], term = cube_map(unit[:, axes])
            log_density += term
        return values, log_density

    def from_uniform(self, uniform: Array) -> Array:
        unit = np.empty(uniform.shape)
        for _, axes, cube_map in self._parts:
            unit[:, axes] = cube_map.from_uniform(uniform[:, axes])
        return unit


def join_maps(parts: Sequence[tuple[Array, CubeMap]]) -> CubeMap:
    """Return the `ProductMap` of `parts`, or a single `BoxMap` where all of them are boxes."""
    boxes = [(index, cube_map) for index, cube_map in parts if isinstance(cube_map, BoxMap)]
    if len(boxes) < len(parts):
        return ProductMap(parts)
    ends = np.empty((2, sum(box.size for _, box in boxes)))
    for index, box in boxes:
        ends[:, index] = box.lower, box.upper
    return BoxMap(*ends)


class ComposedMap(CubeMap):
    """The cube map of ``function(s)``, where s follows `base`.

    `function` maps ``(N, base.size)`` to the values ``(N, len(scale))`` and a term that it adds to
    the log density. `entries` names a value for each entry of s.
    """

    def __init__(
        self,
        base: CubeMap,
        function: Callable[[Array], tuple[Array, Array | float]],
        scale: Array,
        entries: Array,
        log_volume: float = 0.0,
    ) -> None:
        self.base, self.function = base, function
        self.size, self.scale, self.log_volume = len(scale), scale, log_volume
        self.levels, self.open_ends = base.levels, base.open_ends
        self.entries = entries[base.entries]

    @np.errstate(all="ignore")
    def __call__(self, unit: Array) -> tuple[Array, Array]:
        source, log_density = self.base(unit)
        values, term = self.function(source)
        return values, log_density + term

    def from_uniform(self, uniform: Array) -> Array:
        return self.base.from_uniform(uniform)


def affine_map(base: CubeMap, shift: Array, slope: Array) -> CubeMap:
    """Return the cube map of ``shift + slope * s``."""
    if isinstance(base, BoxMap):
        return BoxMap(*np.sort([shift + slope * base.lower, shift + slope * base.upper], axis=0))
    return ComposedMap(
        base,
        lambda values: (shift + slope * values, 0.0),
        np.abs(slope) * base.scale,
        np.arange(base.size),
        base.log_volume,
    )


class MixtureMap(CubeMap):
    """A mixture of cube maps of one size: a discrete axis picks the component.

    The components share the other axes, so they must agree in their `levels`.
    """

    def __init__(self, weights: Array, components: Sequence[CubeMap], scale: Array) -> None:
        self._weights = weights[weights > 0] / weights.sum()
        self._components = [c for c, weight in zip(components, weights, strict=True) if weight > 0]
        first = self._components[0]
        self.size, self.scale, self.log_volume = first.size, scale, 0.0
        self.levels = np.r_[len(self._weights), first.levels]
        open_ends = np.any([cube_map.open_ends for cube_map in self._components], axis=0)
        self.open_ends = np.vstack([[False, False], open_ends])
        self.entries = np.r_[0, first.entries]

    def __call__(self, unit: Array) -> tuple[Array, Array]:
        count = len(self._weights)
        picked = np.clip(unit[:, 0] * count, 0, count - 1).astype(int)
        values, log_density = np.empty((len(unit), self.size)), np.empty(len(unit))
        for number, cube_map in enumerate(self._components):
            rows = picked == number
            wanted = unit[rows, 1:]
            reached = np.clip(wanted, *np.where(cube_map.open_ends, [-np.inf, np.inf], [0, 1]).T)
            values[rows], own = cube_map(reached)
            log_density[rows] = np.where((wanted == reached).all(1), own, -np.inf)
        return values, log_density + np.log(count * self._weights)[picked]

    def from_uniform(self, uniform: Array) -> Array:
        unit = np.empty(uniform.shape)
        unit[:, 0] = spread_steps(uniform[:, 0], self._weights)
        picked = np.minimum(unit[:, 0] * len(self._weights), len(self._weights) - 1).astype(int)
        for number, cube_map in enumerate(self._components):
            unit[picked == number, 1:] = cube_map.from_uniform(uniform[picked == number, 1:])
        return unit


def spread_steps(uniform: Array, masses: Array) -> Array:
    """Map uniform points to a unit axis that is cut into equal steps with the given masses."""
    cumulative = np.r_[0.0, np.cumsum(masses)]
    return np.interp(uniform, cumulative / cumulative[-1], np.linspace(0, 1, len(cumulative)))
