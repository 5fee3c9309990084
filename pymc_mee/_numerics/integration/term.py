"""A factor on its nodes, as a term of the dual."""

from copy import copy
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.factorizations import covariance_root
from pymc_mee._numerics.dual.terms import Term, TermMoments
from pymc_mee._numerics.integration.nodes import Conditional, NodeDetail, Nodes
from pymc_mee._numerics.integration.packed import (
    LoadedRoot,
    PackedNodes,
    between_nodes,
    within_nodes,
)
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.threads import on_threads
from pymc_mee._utils.typing import Array, Matrix
from pymc_mee._utils.weights import largest, normalized

_NEGLIGIBLE = 1e-8  # the share of a covariance that may be left out
_BARRIER = 50.0  # from 30 to 100, groups that share a nonlinear parameter take the fewest steps
_COSTLY = 1e9  # products in a covariance, from which it is kept for a tilt that is next to its own
_CACHED_NUMBERS = 2**17
_SAMPLED_ROWS = 512  # which show how the curves of packed nodes differ
_MOST_CURVES = 128  # random mixtures of those rows; with half as many, `settle` can go astray
_UNCHANGED = 1e-2  # in log density on any node; the covariance changes by much less
_FEW = 0.25  # of the nodes; each that has changed costs twice what it does in a new covariance
_LIGHT = 0.01  # their mass, which bounds the error of keeping the old mean as the centre
_REMAINING = 0.01  # of each variance, without the changed nodes; with less it has lost digits


class _Kept(NamedTuple):
    """A costly covariance, with the nodes that it was summed over."""

    moments: TermMoments
    weighty: Array
    covariance: Array
    root: Array


class NodeTerm(Term):
    """A factor of P* as a term of the dual."""

    def __init__(self, design: Matrix, nodes: Nodes, extent: Array, trust: float) -> None:
        self.design, self.nodes, self._extent, self._trust = design, nodes, extent, trust
        self._kept: _Kept | None = None

    def _padded(self, vectors: Array) -> Array:
        missing = self.design.shape[1] - vectors.shape[-1]
        return (
            np.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, missing)]) if missing else vectors
        )

    def tilt(self, eta: Array) -> TermMoments:
        return self.at(eta, self.nodes.given(eta))

    def at(self, eta: Array, conditional: Conditional) -> TermMoments:
        """Return the moments, given what the tilt does at each node."""
        nodes = self.nodes
        log_mgf, probability, log_probability = normalized(nodes.log_weight + conditional.exponent)
        mean = self._padded(nodes.weighted_sums(probability, conditional.affine.mean, 1)[0])
        return TermMoments(
            eta, log_mgf, mean, NodeDetail(probability, log_probability, conditional)
        )

    def root(self, moments: TermMoments) -> Matrix:
        index = self._weighty(moments.detail)
        if self._kept is not None and (root := self._mended_root(moments, index)) is not None:
            return root
        covariance = self._covariance(index, moments.detail, moments.mean)
        root = covariance_root(covariance)
        if self.nodes.features.size * self.nodes.rank > _COSTLY:
            self._kept = _Kept(moments, index, covariance, root)
        return root

    def _covariance(self, index: Array, detail: NodeDetail, centre: Array) -> Array:
        """Return the share of the nodes `index` in the second moment about `centre`."""
        nodes, covariance = self.nodes, np.zeros((self.design.shape[1],) * 2)
        parts = np.array_split(index, len(nodes.thread_runs))
        covariance[: nodes.rank, : nodes.rank] = sum(
            on_threads(lambda part: nodes.covariance(part, detail, centre[: nodes.rank]), parts)
        )
        return covariance

    def _mended_root(self, moments: TermMoments, index: Array) -> Array | None:
        """Return the kept root, with the shares of a few nodes replaced, unless more have changed.

        The last steps mostly move spikes of little mass, which leave the mean where it was.
        """
        assert self._kept is not None
        (_, _, mean, then), weighty, covariance, root = self._kept
        now, matters = moments.detail, np.zeros(len(self.nodes), bool)
        matters[index] = matters[weighty] = True
        tilts = now.conditional.affine_tilt - then.conditional.affine_tilt
        change = np.abs(now.log_probability - then.log_probability)
        change += np.abs(tilts * np.sqrt(now.conditional.affine.variance)).sum(axis=1)
        changed = np.flatnonzero(matters & ~(change < _UNCHANGED))
        if not changed.size:
            return root
        mass = now.probability[changed].sum() + then.probability[changed].sum()
        if len(changed) > _FEW * len(index) or not mass < _LIGHT:
            return None
        rest = covariance - self._covariance(changed, then, mean)
        if not np.all(np.diag(rest) >= _REMAINING * np.diag(covariance)):
            return None
        return covariance_root(rest + self._covariance(changed, now, mean))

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


class PackedTerm(NodeTerm):
    """A factor on packed nodes, whose roots are sparse.

    If it holds `masses`, the nodes keep them under any tilt, and only the affine parameters move.
    """

    nodes: PackedNodes
    masses: Array | None = None
    _loaded: tuple[Array, LoadedRoot] | None = None

    def holding(self, masses: Array | None) -> "PackedTerm":
        twin = copy(self)
        twin.masses, twin._loaded = masses, None
        return twin

    def at(self, eta: Array, conditional: Conditional) -> TermMoments:
        if (masses := self.masses) is None:
            return super().at(eta, conditional)
        [mean] = self.nodes.weighted_sums(masses, conditional.affine.mean, 1)
        detail = NodeDetail(masses, np.log(masses), conditional)
        return TermMoments(eta, float(masses @ conditional.exponent), mean, detail)

    def root(self, moments: TermMoments) -> Matrix:
        return (self.loaded_root(moments) if self.masses is None else self._within(moments)).root

    def _within(self, moments: TermMoments) -> LoadedRoot:
        index, (probability, _, conditional) = self._weighty(moments.detail), moments.detail
        spread = np.sqrt(probability[index, None] * conditional.affine.variance[index])
        return within_nodes(self.nodes, index, spread)

    def loaded_root(self, moments: TermMoments) -> LoadedRoot:
        """Return the root with its loadings on the parameters. The last is kept for its summary."""
        if self._loaded is None or self._loaded[0] is not moments.detail.probability:
            self._loaded = None  # which frees it first
            self._loaded = moments.detail.probability, self._loaded_root(moments)
        return self._loaded[1]

    def _loaded_root(self, moments: TermMoments) -> LoadedRoot:
        nodes, (probability, _, conditional) = self.nodes, moments.detail
        index = self._weighty(moments.detail)
        weight, affine = np.sqrt(probability[index, None]), conditional.affine.mean[index]
        values = np.hstack([nodes.values[index] - nodes.values[probability.argmax()], affine])
        curves = nodes.curve_at(affine, index)
        curves -= moments.mean
        curves *= weight
        between = between_nodes(curves, weight * (values - probability[index] @ values))
        del curves
        within = self._within(moments)
        nonlinear = sparse.csr_array((within.loading.shape[0], nodes.values.shape[1]))
        return LoadedRoot(
            sparse.hstack([sparse.csc_array(between.root), within.root], format="csc"),
            sparse.vstack(
                [sparse.csr_array(between.loading), sparse.hstack([nonlinear, within.loading])],
                format="csr",
            ),
        )

    def principal_curves(self, moments: TermMoments) -> tuple[Array, Array]:
        """Return two thin matrices whose product is about each node's curve less their mean."""
        nodes, (probability, _, conditional) = self.nodes, moments.detail
        affine, rng = conditional.affine.mean, np.random.default_rng(0)
        rows = rng.permutation(nodes.rank)[:_SAMPLED_ROWS]
        sample = nodes.curve_at(affine, rows=rows) - moments.mean[rows]
        # Each curve is first brought to one length, so that a vast one does not hide the rest.
        sizes = np.linalg.norm(sample, axis=1, keepdims=True) + 1e-300
        mixed = rng.standard_normal((_MOST_CURVES, len(rows))) @ (sample / sizes).T
        axes = between_nodes(mixed / np.sqrt(_MOST_CURVES), mixed[:, :0]).root
        axes /= np.linalg.norm(axes, axis=0)
        reader, curves = (axes / sizes).T, np.empty((axes.shape[1], nodes.rank))
        for run in chunks(nodes.rank, len(nodes), _CACHED_NUMBERS):
            curves[:, run] = reader @ (nodes.curve_at(affine, rows=run) - moments.mean[run])
        axes *= sizes
        return axes - probability @ axes, curves


def node_term(design: Matrix, nodes: Nodes, extent: Array, trust: float) -> NodeTerm:
    """Return the term that suits the nodes."""
    return (PackedTerm if isinstance(nodes, PackedNodes) else NodeTerm)(
        design, nodes, extent, trust
    )
