"""Many factors, each on a few rows, as one term of the dual.

The dual spends a pass over all rows on each of its terms. Stacked, the factors share one pass.
"""

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.dual import DualPoint
from pymc_mee._numerics.dual.factorizations import covariance_root
from pymc_mee._numerics.dual.terms import Term, TermMoments
from pymc_mee._numerics.integration.nodes import Conditional, NodeDetail, Nodes
from pymc_mee._numerics.integration.term import NodeTerm, PackedTerm
from pymc_mee._numerics.laws.base import Tilted
from pymc_mee._utils.matrices import block_diagonal, chunks
from pymc_mee._utils.typing import Array, Matrix
from pymc_mee._utils.weights import normalized_rows

_SMALL = 2**13  # values of φ on a factor's nodes; more keep NumPy busy alone
_CACHED_NUMBERS = 2**17  # such values in one batch
# Factors, of which one may outrun its nodes. Else the rounds would grow with their number.
_ONE_STRAY_IN = 256


class _Runs(Nodes):
    """The nodes of several factors in runs of one length, each under its own row of η."""

    def project(self, eta: Array) -> Array:
        runs = self.features.reshape(len(eta), -1, self.rank)
        return (runs @ eta[:, :, None]).reshape(self.features.shape[:2])


class _Alike:
    """Small terms of a stack with one affine law and one shape, which are tilted together."""

    def __init__(self, members: list[int], terms: Sequence[NodeTerm]) -> None:
        self.members, each = members, [terms[at].nodes for at in members]
        cube, unit, values, log_weight, features = map(
            np.concatenate, zip(*(nodes.arrays for nodes in each), strict=True)
        )
        # A basis may have grown since its nodes were read.
        missing = terms[members[0]].design.shape[1] - features.shape[2]
        features = np.pad(features, [(0, 0), (0, 0), (0, missing)])
        self._nodes = _Runs(cube, unit, values, log_weight, features, each[0].law)

    @staticmethod
    def among(terms: Sequence[NodeTerm]) -> list["_Alike"]:
        kinds: dict[Hashable, list[int]] = {}
        for at, term in enumerate(terms):
            nodes = term.nodes
            if type(nodes) is Nodes and nodes.features.size <= _SMALL:
                kind = id(nodes.law), nodes.features.shape, term.design.shape[1]
                kinds.setdefault((*kind, nodes.cube.shape, nodes.values.shape), []).append(at)
        return [
            _Alike(members[run], terms)
            for members in kinds.values()
            if len(members) > 1
            for run in chunks(len(members), terms[members[0]].nodes.features.size, _CACHED_NUMBERS)
        ]

    def tilts(self, etas: Array) -> list[TermMoments]:
        nodes, count = self._nodes, len(etas)
        exponent, tilt, affine = nodes.given(etas)
        log_mgfs, *masses = normalized_rows((nodes.log_weight + exponent).reshape(count, -1))
        means = nodes.weighted_sums(masses[0].ravel(), affine.mean, count)
        exponents, tilts, *affines = (
            x.reshape(*masses[0].shape, *x.shape[1:]) for x in (exponent, tilt, *affine)
        )
        conditionals = map(Conditional, exponents, tilts, map(Tilted, *affines))
        details = map(NodeDetail, masses[0], masses[1], conditionals)
        return list(map(TermMoments, etas, log_mgfs.tolist(), means, details))

    def roots(self, moments: Sequence[TermMoments]) -> list[Array]:
        nodes, count = self._nodes, len(moments)
        means = np.repeat([own.mean for own in moments], len(nodes) // count, axis=0)
        rows = nodes.deviations(
            np.arange(len(nodes)), _concatenated([x.detail for x in moments]), means
        )
        rows = rows.reshape(count, -1, nodes.rank)
        return list(map(covariance_root, rows.mT @ rows))


def _concatenated(each: Sequence[Any]) -> Any:
    """Concatenate arrays, or named tuples of them field by field."""
    if isinstance(each[0], np.ndarray):
        return np.concatenate(each)
    return type(each[0])(*map(_concatenated, zip(*each, strict=True)))


@dataclass
class Factors:
    """The factors at one λ."""

    terms: Sequence[NodeTerm]
    moments: Sequence[TermMoments]
    batches: Sequence[_Alike]

    @cached_property
    def roots(self) -> list[Matrix]:
        known: dict[int, Matrix] = {}
        for batch in self.batches:
            found = batch.roots([self.moments[at] for at in batch.members])
            known.update(zip(batch.members, found, strict=True))
        each = enumerate(zip(self.terms, self.moments, strict=True))
        return [known[at] if at in known else term.root(own) for at, (term, own) in each]


class Stack(Term):
    """Terms whose designs are on their own rows, which lie at `places` among the balances."""

    def __init__(self, terms: Sequence[NodeTerm], places: Sequence[Array], n_rows: int) -> None:
        self._terms, rows = terms, np.concatenate(places)
        entries = np.ones(len(rows)), (rows, np.arange(len(rows)))
        self._placing = sparse.csr_array(entries, shape=(n_rows, len(rows)))
        self.design = self._placing @ block_diagonal([term.design for term in terms])
        self._runs, self._batches = coordinate_runs(terms), _Alike.among(terms)

    def tilt(self, eta: Array) -> TermMoments:
        etas, known = [eta[run] for run in self._runs], dict[int, TermMoments]()
        for batch in self._batches:
            found = batch.tilts(np.array([etas[at] for at in batch.members]))
            known.update(zip(batch.members, found, strict=True))
        each = [known.get(at) or term.tilt(etas[at]) for at, term in enumerate(self._terms)]
        return self._joined(eta, each)

    def _joined(self, eta: Array, each: Sequence[TermMoments]) -> TermMoments:
        mean, detail = np.concatenate([x.mean for x in each]), self._factors(each)
        return TermMoments(eta, sum(x.log_mgf for x in each), mean, detail)

    def _factors(self, each: Sequence[TermMoments]) -> Factors:
        return Factors(self._terms, each, self._batches)

    def holding(
        self, moments: TermMoments, masses: Mapping[int, Array | None]
    ) -> tuple["Stack", TermMoments]:
        """Return the stack in which some packed terms hold these masses, at the same tilt."""
        twin, terms, each = copy(self), list(self._terms), list(moments.detail.moments)
        for at, own in masses.items():
            terms[at] = cast(PackedTerm, terms[at]).holding(own)
            each[at] = terms[at].at(each[at].eta, each[at].detail.conditional)
        twin._terms = terms
        return twin, twin._joined(moments.eta, each)

    def on_rows(self, index: int, columns: Array) -> Array:
        """Return what columns of one term's coordinates add to the balances."""
        return self.design[:, self._runs[index]] @ columns

    def root(self, moments: TermMoments) -> Matrix:
        return block_diagonal(moments.detail.roots)

    def wary(self, moments: TermMoments) -> TermMoments:
        each = list(map(NodeTerm.wary, self._terms, moments.detail.moments))
        return moments._replace(detail=self._factors(each))

    def lowest(self, direction: Array, negligible: float = 0.0, count: int = 1) -> Array:
        pairs = zip(self._terms, self._runs, strict=True)
        each = [term.lowest(direction[run], negligible, count) for term, run in pairs]
        return np.hstack([found[np.arange(count) % len(found)] for found in each])

    def extent(self, rows: Array) -> Array:
        each = np.hstack([term.extent(np.arange(term.design.shape[0])) for term in self._terms])
        placing = self._placing[rows]
        return np.array([np.sqrt(placing @ each[0] ** 2), placing @ each[1], placing @ each[2]])

    def drift(self, moments: TermMoments, anchor: TermMoments) -> float:
        triples = zip(self._terms, moments.detail.moments, anchor.detail.moments, strict=True)
        drifts = sorted(term.drift(now, then) for term, now, then in triples)
        return drifts[-1 - len(drifts) // _ONE_STRAY_IN]


def coordinate_runs(terms: Sequence[Term]) -> list[slice]:
    """Return where each term's coordinates lie once all are joined."""
    ends = np.cumsum([0, *(term.design.shape[1] for term in terms)]).tolist()
    return list(map(slice, ends, ends[1:]))


def factor_moments(point: DualPoint) -> tuple[Sequence[NodeTerm], Sequence[TermMoments]]:
    """Return the factors of a point and their moments, whether they are stacked or not."""
    if point.terms and isinstance(stacked := point.terms[-1].detail, Factors):
        return stacked.terms, stacked.moments
    terms = [term for term in point.dual.terms if isinstance(term, NodeTerm)]
    return terms, point.terms[len(point.terms) - len(terms) :]


def split_roots(point: DualPoint) -> tuple[list[Matrix], list[Matrix]]:
    """Return the root of the linear term, if there is one, and those of the factors."""
    if point.terms and isinstance(stacked := point.terms[-1].detail, Factors):
        return point.roots[:-1], stacked.roots
    first = len(point.terms) - len(factor_moments(point)[0])
    return point.roots[:first], point.roots[first:]
