"""Laws made of other laws."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import logsumexp

from pymc_mee._numerics.laws.base import CubeMap, Law, Tilted
from pymc_mee._numerics.laws.cube_maps import ProductMap, affine_map
from pymc_mee._numerics.laws.family import quietly
from pymc_mee._utils.indexing import Partition, as_slice, select
from pymc_mee._utils.typing import Array, Matrix


class Product(Law):
    """Independent laws, each on its own entries. Together the indices cover the vector once."""

    def __init__(self, parts: Sequence[tuple[Array, Law]]) -> None:
        self.parts = [(np.asarray(index, dtype=np.intp), law) for index, law in parts if law.size]
        self._size = sum(law.size for _, law in self.parts)
        self._placed = [(as_slice(index), law) for index, law in self.parts]
        whole = len(self.parts) == 1 and isinstance(self._placed[0][0], slice)
        self._only = self.parts[0][1] if whole else None
        self.center, self.scale, self.lower, self.upper = (
            self._gather(name) for name in ("center", "scale", "lower", "upper")
        )

    def _gather(self, name: str, dtype: type = float) -> Array:
        if self._only is not None:
            return getattr(self._only, name)
        values: Array = np.empty(self._size, dtype)
        for place, law in self._placed:
            values[place] = getattr(law, name)
        return values

    @property
    def log_volume(self) -> Array:
        return self._gather("log_volume")

    @property
    def is_interval(self) -> Array:
        return self._gather("is_interval", bool)

    @property
    def is_normal(self) -> Array:
        return self._gather("is_normal", bool)

    @property
    def groups(self) -> list[Array]:
        return [index[group] for index, law in self.parts for group in law.groups]

    @property
    def totals(self) -> list[Array]:
        return [index[group] for index, law in self.parts for group in law.totals]

    def tilt(self, eta: Array) -> Tilted:
        if self._only is not None:
            return self._only.tilt(eta)
        result = Tilted(*np.empty((3, *eta.shape)))
        for place, law in self._placed:
            for whole, part in zip(result, law.tilt(eta[..., place]), strict=True):
                whole[..., place] = part
        return result

    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        if self._only is not None:
            return self._only.draw(eta, rng)
        values = np.empty(eta.shape)
        for place, law in self._placed:
            values[..., place] = law.draw(eta[..., place], rng)
        return values

    @cached_property
    def _partition(self) -> Partition:
        return Partition([index for index, _ in self.parts])

    def _take(self, index: Array) -> Law:
        if self._only is not None:
            return self._only.take(index)
        split = self._partition.split(index)
        return join_laws([(places, self.parts[part][1].take(own)) for part, places, own in split])

    def times_root(self, eta: Array, matrix: Matrix) -> Matrix:
        if self._only is not None:
            return self._only.times_root(eta, matrix)
        if not self.groups:
            return super().times_root(eta, matrix)
        order = np.argsort(np.concatenate([index for index, _ in self.parts]))
        if sparse.issparse(matrix):
            columns = sparse.csc_array(matrix)
            blocks = [law.times_root(eta[place], columns[:, place]) for place, law in self._placed]
            return sparse.hstack(blocks, format="csr")[:, order]
        blocks = [law.times_root(eta[..., at], matrix[..., at]) for at, law in self._placed]
        return np.concatenate(blocks, axis=-1)[..., order]

    def cube_map(self) -> CubeMap:
        return ProductMap([(index, law.cube_map()) for index, law in self.parts])


def join_laws(parts: Sequence[tuple[Array, Law]]) -> Law:
    """Return the `Product` of `parts`, or the one law that makes it up."""
    product = Product(parts)
    return product if product._only is None else product._only


class Affine(Law):
    """The law of ``shift + slope * s``, entry by entry, where s follows `law`."""

    @quietly
    def __init__(self, law: Law, shift: ArrayLike, slope: ArrayLike) -> None:
        self.law = law
        self.shift = np.broadcast_to(np.asarray(shift, dtype=float), law.size)
        self.slope = np.broadcast_to(np.asarray(slope, dtype=float), law.size)
        self.center = self.shift + self.slope * law.center
        self.scale = np.abs(self.slope) * law.scale
        ends = self.shift + np.where(self.slope == 0, 0.0, self.slope * [law.lower, law.upper])
        self.lower, self.upper = ends.min(0), ends.max(0)

    @property
    def log_volume(self) -> Array:
        return self.law.log_volume + np.log(np.where(self.is_interval, np.abs(self.slope), 1.0))

    @property
    def is_interval(self) -> Array:
        return self.law.is_interval & (self.slope != 0)

    @property
    def is_normal(self) -> Array:
        return self.law.is_normal & (self.slope != 0)

    @property
    def groups(self) -> list[Array]:
        return self.law.groups

    @property
    def totals(self) -> list[Array]:
        return [group for group in self.law.totals if not np.ptp(self.slope[group])]

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        log_mgf, mean, variance = self.law.tilt(eta * self.slope)
        return Tilted(log_mgf, mean * self.slope, variance * self.slope**2)

    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        return self.shift + self.slope * self.law.draw(eta * self.slope, rng)

    def _take(self, index: Array) -> Law:
        return Affine(self.law.take(index), select(self.shift, index), select(self.slope, index))

    def times_root(self, eta: Array, matrix: Matrix) -> Matrix:
        return self.law.times_root(eta * self.slope, matrix * self.slope)

    def cube_map(self) -> CubeMap:
        return affine_map(self.law.cube_map(), self.shift, self.slope)


class Sum(Law):
    """The law of the sum of two independent vectors, each with independent entries."""

    def __init__(self, first: Law, second: Law) -> None:
        self.first, self.second = first, second
        self.center = first.center + second.center
        self.scale = np.hypot(first.scale, second.scale)
        self.lower, self.upper = first.lower + second.lower, first.upper + second.upper

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        return Tilted(*map(np.add, self.first.tilt(eta), self.second.tilt(eta)))

    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        return self.first.draw(eta, rng) + self.second.draw(eta, rng)

    def _take(self, index: Array) -> Law:
        return Sum(self.first.take(index), self.second.take(index))


class Mixture(Law):
    """Each entry follows one of `laws`, with the probabilities `weights`, ``(len(laws), size)``.

    A tilt keeps it a mixture: it tilts each component, and multiplies its weight by its mgf.
    """

    def __init__(self, weights: Array, laws: Sequence[Law]) -> None:
        self.weights, self.laws = weights, laws
        centers, scales, lowers, uppers = (
            np.array([getattr(law, name) for law in laws])
            for name in ("center", "scale", "lower", "upper")
        )
        self.center = (weights * centers).sum(axis=0)
        self._offsets = centers - self.center
        self.scale = np.sqrt((weights * (scales**2 + self._offsets**2)).sum(axis=0))
        self.lower = lowers.min(axis=0, where=weights > 0, initial=np.inf)
        self.upper = uppers.max(axis=0, where=weights > 0, initial=-np.inf)

    def _tilted(self, eta: Array) -> tuple[Array, Array, Array, Array]:
        """Return the log mgf, then the components' shares, means and variances on a last axis."""
        parts = np.stack([law.tilt(eta) for law in self.laws], axis=-1)
        weights, offsets = self.weights.T, self._offsets.T
        log_mgfs, means, variances = np.where(weights > 0, parts, 0.0)
        exponents = np.where(weights > 0, log_mgfs - eta[..., None] * offsets, -np.inf)
        log_mgf = logsumexp(exponents, axis=-1, b=weights)
        small = np.log1p((weights * np.expm1(exponents)).sum(axis=-1))  # keeps its digits near 0
        shares = weights * np.exp(exponents - log_mgf[..., None])
        return np.where(np.abs(log_mgf) < 0.5, small, log_mgf), shares, means + offsets, variances

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        log_mgf, shares, means, variances = self._tilted(eta)
        mean = (shares * means).sum(axis=-1)
        spreads = variances + (means - mean[..., None]) ** 2
        return Tilted(log_mgf, mean, (shares * spreads).sum(axis=-1))

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        passed = self._tilted(eta)[1].cumsum(axis=-1)[..., :-1] < rng.random((*eta.shape, 1))
        draws = np.stack([law.draw(eta, rng) for law in self.laws], axis=-1)
        return np.take_along_axis(draws, passed.sum(axis=-1, keepdims=True), axis=-1)[..., 0]

    def _take(self, index: Array) -> Law:
        return Mixture(self.weights[:, index], [law.take(index) for law in self.laws])


class Pretilted(Law):
    """A law of independent entries that is already tilted by `eta`."""

    def __init__(self, law: Law, eta: Array) -> None:
        self.law, self.eta, self._own = law, eta, law.tilt(eta)
        self.center, self.scale = law.center + self._own.mean, np.sqrt(self._own.variance)
        self.lower, self.upper = law.lower, law.upper

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        (log_mgf, mean, variance), own = self.law.tilt(self.eta + eta), self._own
        return Tilted(log_mgf - own.log_mgf + eta * own.mean, mean - own.mean, variance)

    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        return self.law.draw(self.eta + eta, rng)

    def _take(self, index: Array) -> Law:
        return Pretilted(self.law.take(index), self.eta[index])
