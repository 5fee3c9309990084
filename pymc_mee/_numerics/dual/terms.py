"""The independent summands of φ, as the dual sees them."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.factorizations import covariance_root
from pymc_mee._numerics.laws.base import Law
from pymc_mee._utils.operators import Operator
from pymc_mee._utils.typing import Array, Matrix

_LARGEST_DENSE_ROOT = 1000
_FAR = 1e200  # stands in for an infinite end, so that a zero slope times it is zero
_SDS_A_WIDTH = 5  # of an unbounded law: about a Normal's central 99%, as for a cube map


class TermMoments(NamedTuple):
    """A term's vector s under the tilt exp(−η·s)."""

    eta: Array
    log_mgf: float
    mean: Array
    detail: Any  # whatever the term needs to finish the job

    @property
    def divergence(self) -> float:
        return float(-self.eta @ self.mean - self.log_mgf)


class Term(ABC):
    """A random vector s that adds ``design @ s`` to φ, and so is tilted by η = designᵀλ."""

    design: Matrix

    @abstractmethod
    def tilt(self, eta: Array) -> TermMoments:
        """Return the moments of s."""

    @abstractmethod
    def root(self, moments: TermMoments) -> Matrix:
        """Return a root of Cov(s): its diagonal, a dense lower triangle or a sparse matrix."""

    @abstractmethod
    def lowest(self, direction: Array, negligible: float = 0.0, count: int = 1) -> Array:
        """Return up to `count` values of s, as rows, the first of which minimises direction·s.

        A slope that changes direction·s by less than `negligible` over one sd counts as flat.
        """

    @abstractmethod
    def extent(self, rows: Array) -> Array:
        """Return the typical spread of some rows of φ before any tilt, and about their range.

        The result is ``(3, len(rows))``: the spreads, the lowest values and the highest.
        """

    def drift(self, moments: TermMoments, anchor: TermMoments) -> float:
        """Return how far the tilt has moved; beyond 1, nodes chosen at `anchor` are not trusted."""
        return 0.0

    def wary(self, moments: TermMoments) -> TermMoments:
        """Return moments whose `root` also counts values of s that a long step would give mass."""
        return moments


class LinearTerm(Term):
    """Parameters in closed form, measured from their prior means."""

    def __init__(self, design: Matrix, law: Law) -> None:
        self.design, self.law = design, law

    def tilt(self, eta: Array) -> TermMoments:
        tilted = self.law.tilt(eta)
        return TermMoments(eta, float(tilted.log_mgf.sum()), tilted.mean, tilted.variance)

    def root(self, moments: TermMoments) -> Matrix:
        if not self.law.groups:
            return np.sqrt(moments.detail)
        root = sparse_root(self.law, moments.eta)
        if self.law.size > _LARGEST_DENSE_ROOT:
            return root
        return covariance_root((root @ root.T).toarray())

    def lowest(self, direction: Array, negligible: float = 0.0, count: int = 1) -> Array:
        return extreme_point(self.law, direction, self.law.scale, negligible)[None]

    def extent(self, rows: Array) -> Array:
        design, law = self.design[rows], self.law
        lower, upper = np.clip([law.lower - law.center, law.upper - law.center], -_FAR, _FAR)
        spread = np.sqrt(design**2 @ law.scale**2)
        if isinstance(design, Operator):  # whose signs are not known
            return np.array(np.broadcast_arrays(spread, -_FAR, _FAR))
        rising = (design + abs(design)) / 2
        falling = design - rising
        return np.array(
            [spread, rising @ lower + falling @ upper, rising @ upper + falling @ lower]
        )


def tolerance_unit(law: Law) -> Array:
    """Return the width of each bounded entry, and five sds of the others."""
    width = law.upper - law.lower
    return np.maximum(np.where(np.isfinite(width), width, _SDS_A_WIDTH * law.scale), 1e-300)


def sparse_root(law: Law, eta: Array) -> Matrix:
    """Return a sparse square root of the law's tilted covariance."""
    return sparse.csr_array(law.times_root(eta, sparse.eye_array(law.size, format="csr")))


def extreme_point(law: Law, slope: Array, unit: Array, negligible: float) -> Array:
    """Return the centred point of the law's support that minimises slope·s, along the last axis."""
    point = np.where(slope > 0, law.lower - law.center, law.upper - law.center)
    point[np.isinf(point) & (np.abs(slope) * unit <= negligible)] = 0
    for group in law.totals:
        cheapest = slope[..., group].argmin(axis=-1)[..., None] == np.arange(len(group))
        point[..., group] = cheapest * law.center[group].sum() - law.center[group]
    return point


def times_root(matrix: Matrix, root: Matrix) -> Matrix:
    """Return ``matrix @ root`` for any form of `Term.root`."""
    return matrix * root if root.ndim == 1 else matrix @ root
