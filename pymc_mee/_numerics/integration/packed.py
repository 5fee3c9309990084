"""Sparse roots of the covariances of a factor whose affine parameters each touch few rows.

Given the node, those parameters are independent. So by the law of total covariance, Cov(φ) is a
part between the nodes, of low rank, plus a small block for each parameter on its own rows.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_mee._utils.indexing import equal_runs
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array, Matrix

_NEGLIGIBLE = 1e-9  # a variance, in units of the noise, that a root may leave out
_ROUNDING = 1e-14  # of an eigenvalue, relative to the largest


class LoadedRoot(NamedTuple):
    """A root of Cov(s), and root⁻¹ Cov(s, θ)."""

    root: Matrix
    loading: Matrix


def between_nodes(curves: Array, parameters: Array) -> LoadedRoot:
    """Factor the covariance of rows that are centred, and weighted by the root of their mass."""
    [root], [loading], [kept] = _principal(curves[None], parameters[None])
    return LoadedRoot(root[:, kept], loading[kept])


def within_nodes(packing: Packing, layers: Array, spread: Array) -> LoadedRoot:
    """Factor Σ A diag(spread²) Aᵀ over the nodes; `spread` is ``(nodes, parameters)``."""
    roots, loadings = [], []
    for layer, owners in enumerate(packing.owners):
        owned = np.flatnonzero(owners >= 0)
        for rows in (owned[places] for places in equal_runs(owners[owned])):
            owner = owners[rows[:, 0]]
            weight = spread.T[owner, :, None]
            root, loading, kept = _principal(layers[:, layer, rows].swapaxes(0, 1) * weight, weight)
            block = np.nonzero(kept)[0]
            roots.append(_rows_at(root.swapaxes(1, 2)[kept], rows[block], len(owners)))
            loadings.append(_rows_at(loading[kept], owner[block, None], packing.size))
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
