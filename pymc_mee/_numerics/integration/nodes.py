"""Weighted nodes on a factor's nonlinear parameters, with its affine ones in closed form.

For φ = c(u) + A(u) β, the normaliser is Σ w exp(−λ·c) M(Aᵀλ) over the nodes u, where M is that of
β's law. Moments follow from those given u, by the law of total covariance (Rao-Blackwellisation).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas

from pymc_mee._numerics.dual.factorizations import gram_rows, row_chunks
from pymc_mee._numerics.dual.terms import extreme_point
from pymc_mee._numerics.laws.base import Law, Tilted
from pymc_mee._utils.matrices import sum_of_rows, thread_runs, times_columns
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array

_FAR = 1e6  # sds, which stand in for an unbounded affine parameter's range
# The room of a store, over its nodes. Only a large array's room is free until it is written to.
_SMALL_ROOM, _LARGE_ROOM, _LARGE_VALUES = 2, 64, 2**19


class Conditional(NamedTuple):
    """What a tilt does at each node."""

    exponent: Array  # log E[exp(−λ·φ) | node]
    affine_tilt: Array
    affine: Tilted


@dataclass(frozen=True)
class Nodes:
    """Points, with φ on them in the coordinates of a basis."""

    cube: Array  # (N, dimension), as the integrator placed them
    unit: Array  # (N, dimension), as the cube map received them
    values: Array  # (N, len(nonlinear))
    log_weight: Array  # (N,), the prior's density times any weight of a rule
    features: Array  # (N, 1 + len(affine), rank): c(u), then the columns of A(u)
    law: Law

    def __len__(self) -> int:
        return len(self.cube)

    def __getitem__(self, index: Array | slice) -> "Nodes":
        return self.like(*(array[index] for array in self.arrays))

    def like(self, *arrays: Any) -> "Nodes":
        """Return nodes of the same kind with other `arrays`."""
        cube, unit, values, log_weight, features = arrays
        return type(self)(cube, unit, values, log_weight, features, self.law)

    @staticmethod
    def join(pieces: Sequence["Nodes"]) -> "Nodes":
        return Nodes.collect(pieces, sum(map(len, pieces)))

    @staticmethod
    def collect(pieces: Iterable["Nodes"], count: int) -> "Nodes":
        """Concatenate `count` nodes as they come, with zeros for coordinates added later."""
        store = NodeStore(count)
        for piece in pieces:
            if len(piece) == count:
                return piece
            store.add(piece)
        return store.nodes

    def with_coordinates(self, coordinates: Array) -> "Nodes":
        """Return the same points with another φ, given in the coordinates of the basis."""
        return self.like(*self.arrays[:-1], coordinates)

    @property
    def arrays(self) -> tuple[Array, Array, Array, Array, Array]:
        return self.cube, self.unit, self.values, self.log_weight, self.features

    @property
    def rank(self) -> int:
        return self.features.shape[2]

    @property
    def thread_runs(self) -> list[slice]:
        """Runs of the nodes that are each worth a thread."""
        return thread_runs(self.features.reshape(len(self), -1))

    @property
    def columns(self) -> Array:
        """The columns of A."""
        return self.features[:, 1:]

    @cached_property
    def squared_size(self) -> Array:
        """The squared length of φ's typical departure from the baseline, at each node."""
        lengths = np.einsum("nmq,nmq->nm", self.features, self.features)
        return lengths @ self._multiples**2

    @property
    def _multiples(self) -> Array:
        return typical_multiples(self.law, None)

    def weighted(self, log_weight: Array | float) -> "Nodes":
        return replace(self, log_weight=self.log_weight + log_weight)

    def project(self, eta: Array) -> Array:
        """Return η·c and η·A at each node."""
        flat = self.features.reshape(-1, self.rank)
        return times_columns(flat, eta[: self.rank]).reshape(self.features.shape[:2])

    def given(self, eta: Array) -> Conditional:
        projected = self.project(eta)
        tilt = np.ascontiguousarray(projected[:, 1:])
        if not self.law.size:
            return Conditional(-projected[:, 0], tilt, Tilted(tilt, tilt, tilt))
        affine = self.law.tilt(tilt)
        return Conditional(affine.log_mgf @ np.ones(self.law.size) - projected[:, 0], tilt, affine)

    def log_density(self, eta: Array) -> Array:
        return self.log_weight + self.given(eta).exponent

    def curve_at(self, affine: Array, index: Array | slice = slice(None)) -> Array:
        """Return c + A β at the nodes `index`, for one centred β each."""
        features = self.features[index]
        if not self.law.size:
            return features[:, 0]
        return features[:, 0] + np.einsum("nm,nmq->nq", affine, features[:, 1:])

    def weighted_sums(self, weight: Array, affine: Array, groups: int) -> Array:
        """Sum weight · (c + A β) over equal runs of consecutive nodes."""
        if self.law.size:
            weight = np.column_stack([weight, weight[:, None] * affine])
        return _sums_by_run(weight, self.features, groups)

    def covariance(self, index: Array, detail: "NodeDetail", mean: Array) -> Array:
        """Return the share of Cov(s) that lies on the nodes `index`."""
        covariance = np.zeros((self.rank,) * 2)
        for chosen in self._runs(index):
            flat = self.deviations(chosen, detail, mean).reshape(-1, self.rank)
            covariance += flat.T @ flat
        return covariance

    def deviations(self, chosen: Array, detail: "NodeDetail", mean: Array) -> Array:
        """Return rows for each node, whose Gram matrix is its share of Cov(s)."""
        probability, _, conditional = detail
        rows, weight = self.features[chosen], np.sqrt(probability[chosen])
        if self.law.size:
            rows[:, 0] += np.einsum("nm,nmq->nq", conditional.affine.mean[chosen], rows[:, 1:])
        rows[:, 0] -= mean
        if self.law.groups:
            columns = rows[:, 1:].transpose(0, 2, 1)
            columns[...] = self.law.times_root(conditional.affine_tilt[chosen], columns)
            rows *= weight[:, None, None]
        else:
            sd = np.sqrt(conditional.affine.variance[chosen])
            rows *= np.column_stack([weight, weight[:, None] * sd])[:, :, None]
        return rows

    def _runs(self, index: Array) -> list[Array]:
        """Cut nodes into pieces whose Gram matrices are formed at full speed."""
        least = gram_rows(self.rank) // self.features.shape[1] + 1
        return [index[run] for run in row_chunks(len(index), self.features[0].size, least)]

    def in_full(self) -> Array:
        """Return c and every column of A."""
        return self.features

    def lowest_values(self, direction: Array, negligible: float = 0.0) -> tuple[Array, Array]:
        """Return the least direction·φ at each node, and the β that gives it."""
        return lowest_over_affine(self.law, self.project(direction), negligible)


class ProportionalNodes(Nodes):
    """Nodes of φ = β A(u), for one amplitude β. Their features are A alone, at half the cost."""

    @property
    def columns(self) -> Array:
        return self.features

    @cached_property
    def squared_size(self) -> Array:
        shapes = self.features[:, 0]
        return np.einsum("nq,nq->n", shapes, shapes) * (self.law.center**2 + self.law.scale**2)

    def project(self, eta: Array) -> Array:
        along = times_columns(self.features[:, 0], eta[: self.rank])
        return np.column_stack([self.law.center * along, along])

    def curve_at(self, affine: Array, index: Array | slice = slice(None)) -> Array:
        return self.features[index, 0] * (affine + self.law.center)

    def weighted_sums(self, weight: Array, affine: Array, groups: int) -> Array:
        return _sums_by_run(weight * (affine[:, 0] + self.law.center), self.features, groups)

    def covariance(self, index: Array, detail: "NodeDetail", mean: Array) -> Array:
        # With r² = E β², the rows r A − (E β / r) mean miss only a positive multiple of mean meanᵀ.
        probability, variance = detail.probability, detail.conditional.affine.variance[:, 0]
        amplitude = detail.conditional.affine.mean[:, 0] + self.law.center
        size, weight = np.sqrt(amplitude**2 + variance + 1e-300), np.sqrt(probability)
        covariance = np.outer(mean, mean) * (probability[index] @ (variance / size**2)[index])
        for chosen in self._runs(index):
            rows = self.features[chosen, 0]
            rows *= (weight[chosen] * size[chosen])[:, None]
            share = weight[chosen] * amplitude[chosen] / size[chosen]
            rows = blas.dger(-1.0, mean, share, a=rows.T, overwrite_a=True).T
            covariance += rows.T @ rows
        return covariance

    def in_full(self) -> Array:
        return np.hstack([self.law.center * self.features, self.features])


class NodeStore:
    """Nodes in arrays with room for at least `least`, which grow up to `most` in few copies."""

    def __init__(self, least: int, most: int = 0) -> None:
        self.count, self._least, self._most = 0, least, most
        self._all: Nodes | None = None

    @property
    def nodes(self) -> Nodes:
        """A view of the nodes held."""
        assert self._all is not None
        return self._all[: self.count]

    def add(self, piece: Nodes) -> None:
        """Append nodes. Those of a lower rank get zeros for the coordinates that they lack."""
        held, end = self._all, self.count + len(piece)
        widest = piece if held is None or piece.features.shape[2] > held.features.shape[2] else held
        if widest is piece or end > len(widest):
            large, room = end * piece.features[:1].size > _LARGE_VALUES, self._most
            # Sizes are most / 64ᵏ, so that no copy moves more than a 64th of the most.
            while large and room > _LARGE_ROOM * end:
                room //= _LARGE_ROOM
            room = max(room if large else min(room, _SMALL_ROOM * end), end, self._least)
            points = (np.empty((room, *array.shape[1:])) for array in piece.arrays[:-1])
            self._all = widest.like(*points, np.zeros((room, *widest.features.shape[1:])))
            if held is not None:
                self.put(slice(self.count), held[: self.count])
        self.put(slice(self.count, end), piece)
        self.count = end

    def put(self, index: Array | slice, piece: Nodes) -> None:
        assert self._all is not None
        for array, part in zip(self._all.arrays, piece.arrays, strict=True):
            array[(index, ..., slice(part.shape[2])) if part.ndim == 3 else index] = part

    def replace_runs(self, runs: Array, length: int) -> None:
        """Move the last runs of `length` nodes into the place of some earlier ones."""
        last = self.nodes[self.count - len(runs) * length :]
        for number, run in enumerate(runs.tolist()):
            self.put(slice(run * length, (run + 1) * length), last[number * length :][:length])
        self.count -= len(last)


def _sums_by_run(weight: Array, vectors: Array, groups: int) -> Array:
    weight, vectors = weight.ravel(), vectors.reshape(-1, vectors.shape[-1])
    if groups > 1:
        return (weight.reshape(groups, 1, -1) @ vectors.reshape(groups, -1, vectors.shape[1]))[:, 0]
    return sum_of_rows(vectors, weight[None])


def typical_multiples(law: Law, packing: Packing | None) -> Array:
    """Return about how many times c, and each column or layer of A, enters φ."""
    scale = law.scale if packing is None else packing.spread(law.scale).max(axis=1, initial=0)
    return np.concatenate([[1.0], scale])


def lowest_over_affine(law: Law, projected: Array, negligible: float = 0.0) -> tuple[Array, Array]:
    """Return the least d·c + d·A β at each point, and the centred β that gives it."""
    affine = extreme_point(law, projected[:, 1:], law.scale, negligible)
    affine = np.where(np.isinf(affine), np.sign(affine) * _FAR * law.scale, affine)
    return projected[:, 0] + np.einsum("nm,nm->n", affine, projected[:, 1:]), affine


class NodeDetail(NamedTuple):
    """The distribution over the nodes."""

    probability: Array
    log_probability: Array
    conditional: Conditional
