"""The nodes of a factor whose affine parameters each touch few rows, and sparse roots on them.

Given the node, those parameters are independent. So by the law of total covariance, Cov(φ) is a
part between the nodes, of low rank, plus a small block for each parameter on its own rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_mee._numerics.integration.basis import Basis
from pymc_mee._numerics.integration.nodes import Nodes, typical_multiples
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array, Matrix

_CACHED_NUMBERS = 2**18
_CHUNKS_OF_NODES = 4  # such chunks at once, where each reads all of the shapes
_NEGLIGIBLE = 1e-9  # a variance, in units of the noise, that a root may leave out
_FEW = 512  # nodes or rows, whose Gram matrix is cheaper than a search for their range
_PROBES = 47  # at a time, which `Basis.cover` takes in one pass
_SPARE_PROBES = 8  # that add nothing, by which the range is known to be found
_ROUNDING = 1e-14  # of an eigenvalue, relative to the largest


@dataclass(frozen=True)
class PackedNodes(Nodes):
    """Nodes whose coordinates are single rows, with layers in place of the columns of A(u).

    If there are `shapes`, then c and the layers are ``features @ shapes.T``, which is far smaller.
    """

    packing: Packing
    shapes: Array | None  # (rows, few), orthonormal

    def like(self, *arrays: Any) -> "PackedNodes":
        cube, unit, values, log_weight, features = arrays
        return PackedNodes(
            cube, unit, values, log_weight, features, self.law, self.packing, self.shapes
        )

    def with_coordinates(self, coordinates: Array) -> "PackedNodes":
        return PackedNodes(*self.arrays[:-1], coordinates, self.law, self.packing, None)

    @property
    def rank(self) -> int:
        return self.packing.owners.shape[1]

    @property
    def _multiples(self) -> Array:
        return typical_multiples(self.law, self.packing)

    def _on_rows(self, features: Array, rows: Array | slice = slice(None)) -> Array:
        if self.shapes is None:
            return features[..., rows]
        flat = features.reshape(-1, features.shape[-1]) @ self.shapes[rows].T
        return flat.reshape(*features.shape[:-1], -1)

    def project(self, eta: Array) -> Array:
        level, layers = self.features[:, 0], self.features[:, 1:].reshape(len(self), -1)
        projected, weighted = np.empty((len(self), 1 + self.law.size)), self.packing.weighted(eta)
        if self.shapes is None:
            projected[:, 0] = level @ eta
            for run in chunks(len(self), layers.shape[1], _CACHED_NUMBERS):
                projected[run, 1:] = (weighted @ layers[run].T).T
        else:
            each = range(0, weighted.shape[1], self.rank)
            images = np.hstack([weighted[:, at : at + self.rank] @ self.shapes for at in each])
            projected[:, 0] = level @ (eta @ self.shapes)
            np.matmul(layers, images.T, out=projected[:, 1:])
        return projected

    def curve_at(
        self, affine: Array, index: Array | slice = slice(None), rows: Array | slice = slice(None)
    ) -> Array:
        features, owners = self.features[index], self.packing.owners[:, rows]
        curves = np.empty((len(features), owners.shape[1]))
        for run in chunks(len(features), owners.size, _CACHED_NUMBERS * _CHUNKS_OF_NODES):
            terms = self._on_rows(features[run], rows)
            curves[run] = terms[:, 0]
            for layer, owner in enumerate(owners, 1):
                curves[run] += terms[:, layer] * affine[run].take(owner, axis=1)
        return curves

    def weighted_sums(self, weight: Array, affine: Array, groups: int) -> Array:
        sums = np.zeros((groups, self.rank))
        for total, run in zip(sums, chunks(len(self), 1, len(self) // groups), strict=True):
            features, amounts = self.features[run], affine[run]
            total += self._on_rows(weight[run] @ features[:, 0])
            for layer, owner in enumerate(self.packing.owners, 1):
                if self.shapes is not None:
                    mixed = amounts.T @ (weight[run, None] * features[:, layer])
                    total += np.einsum("rk,rk->r", mixed.take(owner, axis=0), self.shapes)
                    continue
                for some in chunks(len(features), self.rank, _CACHED_NUMBERS):
                    own = features[some, layer] * amounts[some].take(owner, axis=1)
                    total += weight[run][some] @ own
        return sums

    def in_full(self) -> Array:
        terms = self._on_rows(self.features)
        return np.hstack([terms[:, :1], self.packing.unpacked(terms[:, 1:])])

    def column_blocks(self, index: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Yield columns of A of equal length, their rows, and values (columns, nodes, rows)."""
        for layer, columns, rows in self.packing.blocks:
            features = self.features[index, 1 + layer]
            for some in chunks(len(columns), len(index) * rows.shape[1], _CACHED_NUMBERS):
                values = self._on_rows(features, rows[some].ravel())
                yield (
                    columns[some],
                    rows[some],
                    values.reshape(-1, *rows[some].shape).swapaxes(0, 1),
                )


class LoadedRoot(NamedTuple):
    """A root of Cov(s), and root⁻¹ Cov(s, θ)."""

    root: Matrix
    loading: Matrix


def between_nodes(curves: Array, parameters: Array) -> LoadedRoot:
    """Factor the covariance of rows that are centred, and weighted by the root of their mass."""
    if min(curves.shape) > _FEW:
        mixtures = _range(curves).T
        curves, parameters = mixtures @ curves, mixtures @ parameters
    [root], [loading], [kept] = _principal(curves[None], parameters[None])
    return LoadedRoot(root[:, kept], loading[kept])


def _range(matrix: Array) -> Array:
    """Return orthonormal columns that span a matrix of low rank: a randomized range finder."""
    rng, (height, width) = np.random.default_rng(0), matrix.shape
    basis, added = Basis(np.ones(height), np.sqrt(_NEGLIGIBLE), np.zeros((height, 0))), _PROBES
    while added > _PROBES - _SPARE_PROBES:
        probes = rng.standard_normal((_PROBES, width)) @ matrix.T
        wider = basis.cover(probes, np.ones(_PROBES))[0]
        basis, added = wider, wider.rank - basis.rank
    return basis.columns


def within_nodes(nodes: PackedNodes, index: Array, spread: Array) -> LoadedRoot:
    """Factor Σ A diag(spread²) Aᵀ over the nodes `index`; `spread` is ``(nodes, parameters)``."""
    roots, loadings = [], []
    for columns, rows, values in nodes.column_blocks(index):
        weight = spread.T[columns, :, None]
        root, loading, kept = _principal(values * weight, weight)
        block = np.nonzero(kept)[0]
        roots.append(_rows_at(root.swapaxes(1, 2)[kept], rows[block], nodes.rank))
        loadings.append(_rows_at(loading[kept], columns[block, None], nodes.law.size))
    return LoadedRoot(sparse.vstack(roots).T, sparse.vstack(loadings))


def _rows_at(values: Array, columns: Array, width: int) -> Matrix:
    starts = np.arange(len(values) + 1) * values.shape[1]
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), shape=(len(values), width))


def _principal(samples: Array, companions: Array) -> tuple[Array, Array, Array]:
    """For each X = U S Vᵀ of a stack, return V S, Uᵀ companions, and the axes worth keeping."""
    transposed, few_samples = samples.swapaxes(1, 2), samples.shape[1] < samples.shape[2]
    variances, axes = np.linalg.eigh(samples @ transposed if few_samples else transposed @ samples)
    kept = variances > _NEGLIGIBLE + _ROUNDING * variances[:, -1:]
    some = kept.any(axis=0)
    sd, axes, kept = np.sqrt(np.where(kept, variances, 1))[:, some], axes[..., some], kept[:, some]
    if few_samples:
        return transposed @ axes, axes.swapaxes(1, 2) @ companions, kept
    return axes * sd[:, None], axes.swapaxes(1, 2) @ (transposed @ companions) / sd[..., None], kept
