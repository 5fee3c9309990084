"""Weighted nodes on a factor's nonlinear parameters, with its affine ones in closed form.

For φ = c(u) + A(u) β, the normaliser is Σ w exp(−λ·c) M(Aᵀλ) over the nodes u, where M is that of
β's law. Moments follow from those given u, by the law of total covariance (Rao-Blackwellisation).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.factorizations import covariance_root, gram_rows, row_chunks
from pymc_mee._numerics.dual.terms import Term, TermMoments, extreme_point
from pymc_mee._numerics.integration.packed import Linked, between_nodes, within_nodes
from pymc_mee._numerics.laws.base import Law, Tilted
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array, Matrix
from pymc_mee._utils.weights import largest, normalized

_NEGLIGIBLE = 1e-8  # the share of a covariance that may be left out
_FAR = 1e6  # sds, which stand in for an unbounded affine parameter's range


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
    packing: Packing | None = None  # whose layers stand in for the columns of A(u)

    def __len__(self) -> int:
        return len(self.cube)

    def __getitem__(self, index: Array | slice) -> "Nodes":
        cube, unit, values = self.cube[index], self.unit[index], self.values[index]
        log_weight, features = self.log_weight[index], self.features[index]
        return Nodes(cube, unit, values, log_weight, features, self.law, self.packing)

    @staticmethod
    def join(pieces: Sequence["Nodes"]) -> "Nodes":
        return Nodes.collect(pieces, sum(map(len, pieces)))

    @staticmethod
    def collect(pieces: Iterable["Nodes"], count: int) -> "Nodes":
        """Concatenate `count` nodes as they come, with zeros for coordinates added later."""
        features: Array = np.zeros((count, 0, 0))
        light, first = [], 0
        for piece in pieces:
            if len(piece) == count:
                return piece
            if piece.rank > features.shape[2]:
                wider = np.zeros((count, *piece.features.shape[1:]))
                wider[:first, : features.shape[1], : features.shape[2]] = features[:first]
                features = wider
            features[first : (first := first + len(piece)), :, : piece.rank] = piece.features
            light.append((piece.cube, piece.unit, piece.values, piece.log_weight))
        cube, unit, values, log_weight = map(np.concatenate, zip(*light, strict=True))
        return Nodes(cube, unit, values, log_weight, features, piece.law, piece.packing)

    @property
    def rank(self) -> int:
        return self.features.shape[2]

    @cached_property
    def squared_size(self) -> Array:
        """The squared length of φ's typical departure from the baseline, at each node."""
        lengths = np.einsum("nmq,nmq->nm", self.features, self.features)
        return lengths @ typical_multiples(self.law, self.packing) ** 2

    def weighted(self, log_weight: Array | float) -> "Nodes":
        total = self.log_weight + log_weight
        return Nodes(
            self.cube, self.unit, self.values, total, self.features, self.law, self.packing
        )

    def project(self, eta: Array) -> Array:
        """Return η·c and η·A at each node."""
        if self.packing is not None:
            columns = self.packing.products(self.features[:, 1:], eta)
            return np.column_stack([self.features[:, 0] @ eta, columns])
        flat = self.features.reshape(-1, self.rank)
        return (flat @ eta[: self.rank]).reshape(self.features.shape[:2])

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
        if self.packing is not None:
            spread = self.packing.spread(affine)
            return features[:, 0] + np.einsum("nkq,nkq->nq", spread, features[:, 1:])
        return features[:, 0] + np.einsum("nm,nmq->nq", affine, features[:, 1:])

    def lowest_values(self, direction: Array, negligible: float = 0.0) -> tuple[Array, Array]:
        """Return the least direction·φ at each node, and the β that gives it."""
        return lowest_over_affine(self.law, self.project(direction), negligible)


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


class NodeTerm(Term):
    """A factor of P* as a term of the dual."""

    def __init__(self, design: Matrix, nodes: Nodes, extent: Array, trust: float) -> None:
        self.design, self.nodes, self._extent, self._trust = design, nodes, extent, trust

    def _padded(self, vectors: Array) -> Array:
        missing = self.design.shape[1] - vectors.shape[-1]
        return (
            np.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, missing)]) if missing else vectors
        )

    def tilt(self, eta: Array) -> TermMoments:
        nodes = self.nodes
        conditional = nodes.given(eta)
        log_mgf, probability, log_probability = normalized(nodes.log_weight + conditional.exponent)
        mean = self._padded(weighted_sums(nodes, probability, conditional.affine.mean, 1)[0])
        return TermMoments(
            eta, log_mgf, mean, NodeDetail(probability, log_probability, conditional)
        )

    def root(self, moments: TermMoments) -> Matrix:
        nodes, (probability, _, conditional) = self.nodes, moments.detail
        if nodes.packing is not None:
            return self.linked(moments, nodes.packing).root
        index = np.flatnonzero(probability * (1 + nodes.squared_size) > _NEGLIGIBLE / len(nodes))
        covariance = np.zeros((self.design.shape[1],) * 2)
        filled = covariance[: nodes.rank, : nodes.rank]
        for piece in row_chunks(
            len(index), nodes.features[0].size, gram_rows(nodes.rank) // nodes.features.shape[1] + 1
        ):
            chosen = index[piece]
            rows, weight = nodes.features[chosen], np.sqrt(probability[chosen])
            if nodes.law.size:
                rows[:, 0] += np.einsum("nm,nmq->nq", conditional.affine.mean[chosen], rows[:, 1:])
            rows[:, 0] -= moments.mean[: nodes.rank]
            if nodes.law.groups:
                columns = rows[:, 1:].transpose(0, 2, 1)
                columns[...] = nodes.law.times_root(conditional.affine_tilt[chosen], columns)
                rows *= weight[:, None, None]
            else:
                sd = np.sqrt(conditional.affine.variance[chosen])
                rows *= np.column_stack([weight, weight[:, None] * sd])[:, :, None]
            flat = rows.reshape(-1, nodes.rank)
            filled += flat.T @ flat
        return covariance_root(covariance)

    def linked(self, moments: TermMoments, packing: Packing) -> Linked:
        """Return a sparse root for packed nodes, with its loadings on the parameters."""
        nodes, (probability, _, conditional) = self.nodes, moments.detail
        index = np.flatnonzero(probability * (1 + nodes.squared_size) > _NEGLIGIBLE / len(nodes))
        weight, affine = np.sqrt(probability[index, None]), conditional.affine.mean[index]
        values = np.hstack([nodes.values[index] - nodes.values[probability.argmax()], affine])
        between = between_nodes(
            weight * (nodes.curve_at(affine, index) - moments.mean),
            weight * (values - probability[index] @ values),
        )
        spread = weight * np.sqrt(conditional.affine.variance[index])
        within = within_nodes(packing, nodes.features[index, 1:], spread)
        nonlinear = sparse.csr_array((within.loading.shape[0], nodes.values.shape[1]))
        return Linked(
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


def weighted_sums(nodes: Nodes, weight: Array, affine_mean: Array, groups: int) -> Array:
    """Sum weight · E[φ | node] over equal runs of consecutive nodes."""
    if nodes.packing is not None:
        curves = nodes.curve_at(affine_mean).reshape(groups, -1, nodes.rank)
        return (weight.reshape(groups, 1, -1) @ curves)[:, 0]
    if nodes.law.size:
        weight = np.column_stack([weight, weight[:, None] * affine_mean])
    return (weight.reshape(groups, 1, -1) @ nodes.features.reshape(groups, -1, nodes.rank))[:, 0]
