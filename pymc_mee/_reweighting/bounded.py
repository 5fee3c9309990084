"""Weights within bounds: w = prior × clip(exp(−η·x − ν), low, high), with ν making their sum 1.

These are the weights of least divergence within the bounds (Deville and Särndal's truncated
raking). The dual stays convex, and only the rows that are not clipped bend it.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from pymc_mee._numerics.dual.terms import TermMoments
from pymc_mee._reweighting.term import DrawTerm
from pymc_mee._utils.typing import Array

_CLIPPED = 1e-12  # the share of its weight that a clipped row lends the Hessian, to keep it regular
_MOST_SHIFTS = 100  # of ν; bisection alone would close any bracket in fewer
_SUMMED = 1e-14  # the rounding of a sum of weights


class WeightBounds(NamedTuple):
    """Limits on each weight, as multiples of its prior weight."""

    low: float
    high: float


class Clipped(NamedTuple):
    """Weights within bounds."""

    weights: Array
    free: Array  # whether each lies strictly within them
    log_mgf: float  # the most that weights·exponent − KL can be


@np.errstate(all="ignore")
def clipped(exponent: Array, log_prior: Array, bounds: WeightBounds) -> Clipped:
    """Find ν. Each step is exact if it clips no other row, and is kept within a bracket."""
    prior, (low, high) = np.exp(log_prior), np.log(bounds)
    least, most = exponent[prior > 0].min(), exponent[prior > 0].max()
    exponent, shift = np.where(prior > 0, exponent, least), logsumexp(log_prior + exponent)
    for _ in range(_MOST_SHIFTS):
        log_ratio = np.clip(unclipped := exponent - shift, low, high)
        weights, free = prior * np.exp(log_ratio), log_ratio == unclipped
        excess = weights.sum() - 1
        least, most = (shift, most) if excess > 0 else (least, shift)
        following = shift - np.log1p(-excess / (weights @ free))
        if not abs(excess) > _SUMMED or following == shift:
            break
        shift = following if least < following < most else (least + most) / 2
    return Clipped(weights, free, float(shift + weights @ (unclipped - log_ratio)))


class BoundedTerm(DrawTerm):
    """The rows of a table, with bounds on their weights that hold 1 between them."""

    def __init__(self, term: DrawTerm, bounds: WeightBounds) -> None:
        vars(self).update(vars(term))
        self.bounds = bounds

    def _clipped(self, eta: Array) -> Clipped:
        return clipped(-self.table.times(eta), self.table.log_prior, self.bounds)

    def tilt(self, eta: Array) -> TermMoments:
        found = self._clipped(eta)
        return TermMoments(eta, found.log_mgf, self.table.weighted_sums(found.weights), found)

    def weights(self, eta: Array) -> Array:
        return self._clipped(eta).weights

    def bending(self, moments: TermMoments) -> Array:
        return moments.detail.weights * np.where(moments.detail.free, 1, _CLIPPED)

    @np.errstate(divide="ignore")
    def root(self, moments: TermMoments) -> Array:
        total = (bending := self.bending(moments)).sum()
        term = DrawTerm(self.table.with_prior(np.log(bending / total)))
        term.least_variance = self.least_variance
        return np.sqrt(total) * term.root(term.untilted)

    def lowest(self, direction: Array, negligible: float = 0.0, count: int = 1) -> Array:
        """Give every row its least weight, and what remains to the lowest rows in turn."""
        (low, high), prior = self.bounds, np.exp(self.table.log_prior)
        order, weights = np.argsort(self.table.times(direction)), low * prior
        room = np.where(prior[order] > 0, high - low, 0) * prior[order]
        weights[order] += np.diff(np.minimum(np.cumsum(room), 1 - low), prepend=0)
        return self.table.weighted_sums(weights)[None]
