"""The cube map of a box, and cube maps made of other cube maps."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from pymc_mee._numerics.laws.base import CubeMap
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_FADE = 12.0  # normal sds, past which lies less than the 1e-30 that a cube may leave out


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


class PointMap(CubeMap):
    """A point mass, on a continuous axis so that it can be mixed with a density."""

    def __init__(self, value: float) -> None:
        self.value, self.size, self.scale, self.log_volume = value, 1, np.ones(1), 0.0
        self.levels, self.entries = np.zeros((2, 1), dtype=int)
        self.open_ends = np.zeros((1, 2), dtype=bool)

    def __call__(self, unit: Array) -> tuple[Array, Array]:
        return np.full((len(unit), 1), self.value), np.zeros(len(unit))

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
        uses: dict[int, list[tuple[Array, Array, CubeMap]]] = {}
        start = 0
        for entries, cube_map in parts:
            index, axes = np.asarray(entries, dtype=np.intp), start + np.arange(cube_map.dimension)
            self.levels[axes], self.open_ends[axes] = cube_map.levels, cube_map.open_ends
            self.entries[axes], self.scale[index] = index[cube_map.entries], cube_map.scale
            uses.setdefault(id(cube_map), []).append((index, axes, cube_map))
            start += cube_map.dimension
        # A map that recurs, as for random effects, takes all its entries in one call.
        self._parts = [
            (np.array(index), np.array(axes), maps[0])
            for index, axes, maps in (zip(*each, strict=True) for each in uses.values())
        ]

    def __call__(self, unit: Array) -> tuple[Array, Array]:
        values, log_density = np.empty((len(unit), self.size)), np.zeros(len(unit))
        for index, axes, cube_map in self._parts:
            own, term = cube_map(unit[:, axes].reshape(len(unit) * len(axes), cube_map.dimension))
            values[:, index] = own.reshape(len(unit), *index.shape)
            log_density += term.reshape(len(unit), len(axes)).sum(axis=1)
        return values, log_density

    def from_uniform(self, uniform: Array) -> Array:
        unit = np.empty(uniform.shape)
        for _, axes, cube_map in self._parts:
            for own in axes:
                unit[:, own] = cube_map.from_uniform(uniform[:, own])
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
        partial(_shifted, shift, slope),  # whose content, unlike a closure's, can be compared
        np.abs(slope) * base.scale,
        np.arange(base.size),
        base.log_volume,
    )


def _shifted(shift: Array, slope: Array, values: Array) -> tuple[Array, float]:
    return shift + slope * values, 0.0


class FadedMap(CubeMap):
    """The same law, with the closed ends `fading` opened: its density there dies as a Normal's.

    Such an end of the cube is empty, as it must be beside an unbounded component of a mixture, and
    the way to it is stretched, which tames a singularity of φ. The cube stops short of an end by
    its share of the axis in `gaps`, as at a pole, and the tilt must empty what that leaves out.
    """

    def __init__(self, base: CubeMap, fading: Array, gaps: Array | float = 0.0) -> None:
        self.base, self.fading, self.open_ends = base, fading, base.open_ends | fading
        self.steep = fading & (gaps > 0)
        self.size, self.scale, self.log_volume = base.size, base.scale, base.log_volume
        self.levels, self.entries = base.levels, base.entries
        self._axes = np.flatnonzero(fading.any(axis=1))
        signs = (fading[self._axes] * [-1, 1]).T
        depths = signs * np.where(self.steep, -ndtri(gaps / 2), _FADE)[self._axes].T
        self._start, self._span = depths[0], depths[1] - depths[0]
        self._low, self._share = (1 + signs[0]) / 2, (signs[1] - signs[0]) / 2
        self._reach = np.where(signs, [[-np.inf], [np.inf]], [[0], [1]])

    def __call__(self, unit: Array) -> tuple[Array, Array]:
        source, inside = unit.copy(), np.clip(unit[:, self._axes], *self._reach)
        z = self._start + self._span * inside
        source[:, self._axes] = (ndtr(z) - self._low) / self._share + (unit[:, self._axes] - inside)
        values, log_density = self.base(source)
        stretch = np.log(self._span / self._share / np.sqrt(2 * np.pi)) - z**2 / 2
        return values, log_density + stretch.sum(axis=1)

    def from_uniform(self, uniform: Array) -> Array:
        unit = self.base.from_uniform(uniform).copy()
        z = ndtri(self._low + self._share * unit[:, self._axes])
        unit[:, self._axes] = np.clip((z - self._start) / self._span, 0, 1)
        return unit


class MixtureMap(CubeMap):
    """A mixture of cube maps of one continuous axis. A discrete axis picks the component."""

    def __init__(self, weights: Array, components: Sequence[CubeMap], scale: Array) -> None:
        self.weights = weights[weights > 0] / weights.sum()
        self.components = [c for c, weight in zip(components, weights, strict=True) if weight > 0]
        first = self.components[0]
        self.size, self.scale, self.log_volume = first.size, scale, 0.0
        self.levels = np.r_[len(self.weights), first.levels]
        open_ends = np.any([cube_map.open_ends for cube_map in self.components], axis=0)
        self.open_ends = np.vstack([[False, False], open_ends])
        self.entries = np.r_[0, first.entries]
        fading = [open_ends[0] & ~cube_map.open_ends[0] for cube_map in self.components]
        pairs = zip(self.components, fading, strict=True)
        self._maps = [
            FadedMap(cube_map, ends[None]) if ends.any() else cube_map for cube_map, ends in pairs
        ]

    def __call__(self, unit: Array) -> tuple[Array, Array]:
        count = len(self.weights)
        picked = np.clip(unit[:, 0] * count, 0, count - 1).astype(int)
        values, log_density = np.empty((len(unit), self.size)), np.empty(len(unit))
        for number, cube_map in enumerate(self._maps):
            rows = picked == number
            wanted, open_ends = unit[rows, 1:], self.components[number].open_ends
            reached = np.clip(wanted, *np.where(open_ends, [-np.inf, np.inf], [0, 1]).T)
            values[rows], own = cube_map(reached)
            log_density[rows] = np.where((wanted == reached).all(1), own, -np.inf)
        return values, log_density + np.log(count * self.weights)[picked]

    def from_uniform(self, uniform: Array) -> Array:
        unit = np.empty(uniform.shape)
        unit[:, 0] = spread_steps(uniform[:, 0], self.weights)
        picked = np.minimum(unit[:, 0] * len(self.weights), len(self.weights) - 1).astype(int)
        for number, cube_map in enumerate(self._maps):
            unit[picked == number, 1:] = cube_map.from_uniform(uniform[picked == number, 1:])
        return unit


def spread_steps(uniform: Array, masses: Array) -> Array:
    """Map uniform points to a unit axis that is cut into equal steps with the given masses."""
    cumulative = np.r_[0.0, np.cumsum(masses)]
    return np.interp(uniform, cumulative / cumulative[-1], np.linspace(0, 1, len(cumulative)))
