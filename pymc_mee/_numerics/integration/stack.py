"""Many factors, each on a few rows, as one term of the dual.

The dual spends a pass over all rows on each of its terms. Stacked, the factors share one pass.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.dual import DualPoint
from pymc_mee._numerics.dual.terms import Term, TermMoments
from pymc_mee._numerics.integration.term import NodeTerm, PackedTerm
from pymc_mee._utils.matrices import block_diagonal
from pymc_mee._utils.typing import Array, Matrix


@dataclass
class Factors:
    """The factors at one λ."""

    terms: Sequence[NodeTerm]
    moments: Sequence[TermMoments]

    @cached_property
    def roots(self) -> list[Matrix]:
        return [term.root(at) for term, at in zip(self.terms, self.moments, strict=True)]


class Stack(Term):
    """Terms whose designs are on their own rows, which lie at `places` among the balances."""

    def __init__(self, terms: Sequence[NodeTerm], places: Sequence[Array], n_rows: int) -> None:
        self._terms, rows = terms, np.concatenate(places)
        entries = np.ones(len(rows)), (rows, np.arange(len(rows)))
        self._placing = sparse.csr_array(entries, shape=(n_rows, len(rows)))
        self.design = self._placing @ block_diagonal([term.design for term in terms])
        self._runs = coordinate_runs(terms)

    def tilt(self, eta: Array) -> TermMoments:
        pairs = zip(self._terms, self._runs, strict=True)
        return self._joined(eta, [term.tilt(eta[run]) for term, run in pairs])

    def _joined(self, eta: Array, each: Sequence[TermMoments]) -> TermMoments:
        mean = np.concatenate([moments.mean for moments in each])
        return TermMoments(eta, sum(at.log_mgf for at in each), mean, Factors(self._terms, each))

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
        return moments._replace(detail=Factors(self._terms, each))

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
        return max(term.drift(now, then) for term, now, then in triples)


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
