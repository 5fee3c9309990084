"""A factor on its nodes, as a term of the dual."""

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.factorizations import covariance_root
from pymc_mee._numerics.dual.terms import Term, TermMoments
from pymc_mee._numerics.integration.nodes import NodeDetail, Nodes
from pymc_mee._numerics.integration.packed import LoadedRoot, between_nodes, within_nodes
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array, Matrix
from pymc_mee._utils.weights import largest, normalized

_NEGLIGIBLE = 1e-8  # the share of a covariance that may be left out
_BARRIER = 50.0  # from 30 to 100, groups that share a nonlinear parameter take the fewest steps
_COSTLY = 1e9  # products in a covariance, from which it is kept for a tilt that is next to its own
_UNCHANGED = 1e-2  # in log density on any node; the covariance changes by much less


class NodeTerm(Term):
    """A factor of P* as a term of the dual."""

    def __init__(self, design: Matrix, nodes: Nodes, extent: Array, trust: float) -> None:
        self.design, self.nodes, self._extent, self._trust = design, nodes, extent, trust
        self._last: tuple[NodeDetail, Array] | None = None  # a costly root, and its tilt

    def _padded(self, vectors: Array) -> Array:
        missing = self.design.shape[1] - vectors.shape[-1]
        return (
            np.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, missing)]) if missing else vectors
        )

    def tilt(self, eta: Array) -> TermMoments:
        nodes = self.nodes
        conditional = nodes.given(eta)
        log_mgf, probability, log_probability = normalized(nodes.log_weight + conditional.exponent)
        mean = self._padded(nodes.weighted_sums(probability, conditional.affine.mean, 1)[0])
        return TermMoments(
            eta, log_mgf, mean, NodeDetail(probability, log_probability, conditional)
        )

    def root(self, moments: TermMoments) -> Matrix:
        nodes, detail = self.nodes, moments.detail
        if nodes.packing is not None:
            return self.loaded_root(moments, nodes.packing).root
        index = self._weighty(detail)
        if self._last is not None and self._is_near(detail, self._last[0], index):
            return self._last[1]
        covariance = np.zeros((self.design.shape[1],) * 2)
        mean = moments.mean[: nodes.rank]
        covariance[: nodes.rank, : nodes.rank] = nodes.covariance(index, detail, mean)
        root = covariance_root(covariance)
        if nodes.features.size * nodes.rank > _COSTLY:
            self._last = detail, root
        return root

    def wary(self, moments: TermMoments) -> TermMoments:
        # A node that lies Δ below the top gets the weight 1/Δ², as under a logarithmic barrier.
        probability, log_probability, conditional = moments.detail
        barrier = _BARRIER / len(probability) / (1 + log_probability.max() - log_probability) ** 2
        probability = probability + barrier
        return moments._replace(detail=NodeDetail(probability, np.log(probability), conditional))

    def _weighty(self, detail: NodeDetail) -> Array:
        """Return the nodes that matter to the covariance."""
        size = detail.probability * (1 + self.nodes.squared_size)
        return np.flatnonzero(size > _NEGLIGIBLE / len(size))

    def _is_near(self, now: NodeDetail, then: NodeDetail, index: Array) -> bool:
        """Say whether the density has changed so little, everywhere, that a covariance serves."""
        tilts = now.conditional.affine_tilt[index] - then.conditional.affine_tilt[index]
        change = np.abs(now.log_probability[index] - then.log_probability[index])
        change += np.abs(tilts * np.sqrt(now.conditional.affine.variance[index])).sum(axis=1)
        return bool(change.max() < _UNCHANGED)

    def loaded_root(self, moments: TermMoments, packing: Packing) -> LoadedRoot:
        """Return a sparse root for packed nodes, with its loadings on the parameters."""
        nodes, (probability, _, conditional) = self.nodes, moments.detail
        index = self._weighty(moments.detail)
        weight, affine = np.sqrt(probability[index, None]), conditional.affine.mean[index]
        values = np.hstack([nodes.values[index] - nodes.values[probability.argmax()], affine])
        between = between_nodes(
            weight * (nodes.curve_at(affine, index) - moments.mean),
            weight * (values - probability[index] @ values),
        )
        spread = weight * np.sqrt(conditional.affine.variance[index])
        within = within_nodes(packing, nodes.features[index, 1:], spread)
        nonlinear = sparse.csr_array((within.loading.shape[0], nodes.values.shape[1]))
        return LoadedRoot(
            sparse.hstack([sparse.csc_array(between.root), within.root], format="csc"),
            sparse.vstack(
                [sparse.csr_array(between.loading), sparse.hstack([nonlinear, within.loading])],
                format="csr",
            ),
        )

    def lowest(self, direction: Array, negligible: float = 0.0, count: int = 1) -> Array:
        values, affine = self.nodes.lowest_values(direction, negligible)
        values[self.nodes.log_weight == -np.inf] = np.inf
        best = largest(-values, count)
        return self._padded(self.nodes.curve_at(affine[best], best))

    def extent(self, rows: Array) -> Array:
        return self._extent[:, rows]

    def drift(self, moments: TermMoments, anchor: TermMoments) -> float:
        now, then = moments.detail, anchor.detail
        return float(now.probability @ (now.log_probability - then.log_probability)) / self._trust
