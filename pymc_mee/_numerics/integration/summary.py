"""The moments of a factor's parameters, and how they respond to the data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from pymc_mee._numerics.dual.factorizations import covariance_root
from pymc_mee._numerics.dual.terms import TermMoments
from pymc_mee._numerics.integration.nodes import Conditional
from pymc_mee._numerics.integration.packed import between_nodes
from pymc_mee._numerics.integration.term import NodeTerm, PackedTerm
from pymc_mee._numerics.laws.base import Law
from pymc_mee._utils.matrices import chunks, dense
from pymc_mee._utils.typing import Array, Matrix

_CACHED_NUMBERS = 2**16
_NEGLIGIBLE = 1e-22  # the share of a second moment for which a node may be skipped


class FactorSummary(NamedTuple):
    """Moments of a factor's nonlinear parameters, then of its affine ones."""

    mean: Array
    root: Matrix  # of their covariance
    loading: Matrix  # (the root of Cov(s))⁻¹ Cov(s, θ)

    @property
    def variance(self) -> Array:
        return (self.root**2).sum(axis=1)

    @property
    def covariance(self) -> Array:
        return dense(self.root @ self.root.T)


def summarize(term: NodeTerm, moments: TermMoments, root: Matrix) -> FactorSummary:
    """Return the moments of the parameters behind a `NodeTerm`."""
    probability, _, conditional = moments.detail
    origin = term.nodes.values[probability.argmax()]
    # Under a heavy tail, nodes of next to no mass still hold a part of the moments of θ.
    distance = np.abs(term.nodes.values - origin)
    remoteness = np.nan_to_num((distance / (probability @ distance)) ** 2).sum(axis=1)
    index = np.flatnonzero(probability * (1 + term.nodes.squared_size + remoteness) > _NEGLIGIBLE)
    weight, nodes = probability[index], term.nodes
    affine, split, law = conditional.affine.mean[index], nodes.values.shape[1], nodes.law
    values = np.hstack([nodes.values[index] - origin, affine])
    mean = weight @ values
    centre = mean + np.concatenate([origin, law.center])
    if isinstance(term, PackedTerm):
        own = np.append(np.zeros(split), weight @ conditional.affine.variance[index])
        spread = _sparse_root((values - mean) * np.sqrt(weight[:, None]), own)
        return FactorSummary(centre, spread, term.loaded_root(moments).loading)
    weighted = (values - mean) * weight[:, None]
    covariance = weighted.T @ (values - mean)
    cross = np.zeros((len(root), len(mean)))
    within = _within(law, conditional, index, weight)
    covariance[split:, split:] += within.sum(axis=0) if law.groups else np.diag(within.sum(axis=0))
    for run in chunks(len(index), nodes.features[0].size, _CACHED_NUMBERS):
        curves = nodes.curve_at(affine[run], index[run]) - moments.mean[: nodes.rank]
        cross[: nodes.rank] += curves.T @ weighted[run]
        product = "nmq,nmk->qk" if law.groups else "nmq,nm->qm"
        cross[: nodes.rank, split:] += np.einsum(product, nodes.columns[index[run]], within[run])
    loading = linalg.lapack.dtrtrs(root, cross, lower=True)[0]
    spread = covariance_root(covariance) * (np.diag(covariance) > 0)[:, None]
    return FactorSummary(centre, spread, loading)


def _within(law: Law, conditional: Conditional, index: Array, weight: Array) -> Array:
    """Return each node's weight times the covariance of β there, or its diagonal if that is all."""
    if not law.groups:
        return weight[:, None] * conditional.affine.variance[index]
    identity = np.broadcast_to(np.eye(law.size), (len(index), law.size, law.size))
    roots = law.times_root(conditional.affine_tilt[index], identity)
    return weight[:, None, None] * (roots @ roots.transpose(0, 2, 1))


def _sparse_root(rows: Array, diagonal: Array) -> Matrix:
    """Return a root of rowsᵀ rows + diag(diagonal), given few rows or few columns."""
    sd = np.sqrt((rows**2).sum(axis=0) + diagonal) + 1e-300
    shared = sd[:, None] * between_nodes(rows / sd, rows[:, :0]).root
    return sparse.hstack([shared, sparse.diags_array(np.sqrt(diagonal))], format="csr")


def loadings(linear: Sequence[Matrix], summaries: Sequence[FactorSummary]) -> list[Matrix]:
    """Return root⁻¹ Cov(s, θ) for the linear term, given its root if any, then for the factors."""
    own = [sparse.diags_array(root) if root.ndim == 1 else root.T for root in linear]
    return own + [summary.loading for summary in summaries]


def parameter_covariance(
    linear: Sequence[Matrix], summaries: Sequence[FactorSummary], inner: Array
) -> Array:
    """Return Cov(θ, φ) x, given z = Fᵀx from `Curvature.solve`."""
    pieces, first = [np.zeros((0, inner.shape[1]))], 0
    for loading in loadings(linear, summaries):
        pieces.append(loading.T @ inner[first : (first := first + loading.shape[0])])
    return np.vstack(pieces)
