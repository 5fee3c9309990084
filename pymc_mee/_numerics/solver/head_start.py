"""A start for a linear model of very many rows, from a sample of them.

The sample's solution is corrected by the gradient of all rows under the sample's own Hessian
(Erdogdu and Montanari, 2015), so that the whole Hessian is often formed only once or twice. That
needs rows whose λ can be read from the curve: a likelihood's, or those with interval noise. Rows
near the ends of their intervals, which cost Newton's method most of its steps, join the sample.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.dual import Balances, Dual, DualPoint, Move
from pymc_mee._numerics.dual.newton import Status, minimize
from pymc_mee._numerics.dual.step import reconciling_step
from pymc_mee._numerics.dual.terms import LinearTerm
from pymc_mee._numerics.laws.base import Law
from pymc_mee._numerics.laws.expansion import Expansion
from pymc_mee._numerics.laws.uniform import Uniform
from pymc_mee._utils.matrices import sum_of_rows, times_columns
from pymc_mee._utils.typing import Array

_THINNING = 20  # rows for each one in the sample
_FEWEST_ROWS = 50_000  # below which the sample's own solve costs what it saves
_ROWS_A_COLUMN = 100  # in the sample, for its Hessian to be good to a fifth
_MOST_STEPS = 30
_CLOSING = 0.4  # the share of the last decrement that a correction may leave
_CLOSE = 0.3  # a decrement, of a correction or on the sample, that leaves one Newton step to go
_WORSE = 2.0  # the loss of all rows, over the sample's, that shows it to be unlike them
_LARGEST_SAMPLE = 0.25  # of the rows; with more, its solve costs about what it saves
_FARTHEST = 0.97  # of a half-width: beyond it, λ turns too fast with the curve to be read from it


class Rows(NamedTuple):
    """The arguments of `Balances`."""

    observed: Array
    baseline: Array
    noise: Law
    weights: Array

    def balanced(self, shift: Array) -> "_Balanced":
        """Balance each row by itself, at this E[φ]."""
        noise, weights = self.noise, self.weights
        if isinstance(noise, Expansion):
            there = Expansion(noise.outcome, self.baseline + shift)
            loss = float(weights @ there.loss.value)
            return _Balanced(there, weights * there.loss.slope, loss, np.zeros(0, int))
        assert isinstance(noise, Uniform)
        shares = noise.shares(self.observed - self.baseline - shift)
        loss = np.einsum("i,i,i", weights, shares, shares)
        at_ends = np.flatnonzero(np.abs(shares) > _FARTHEST)
        shares[at_ends] = np.copysign(_FARTHEST, shares[at_ends])
        return _Balanced(noise, noise.rough_tilt(shares) * weights, loss, at_ends)


class _Balanced(NamedTuple):
    noise: Law
    multipliers: Array
    loss: float  # of a likelihood, or the sum of squares of the intervals' shares
    at_ends: Array  # the rows whose λ is that at `_FARTHEST`


def head_start(rows: Rows, term: LinearTerm, tick: Callable[[], None]) -> DualPoint | None:
    """Return a point near the solution, or None where a sample does not help."""
    design, noise = term.design, rows.noise
    enough = max(_FEWEST_ROWS, _THINNING * _ROWS_A_COLUMN * term.law.size)
    if noise.size < enough or not isinstance(design, np.ndarray) or term.law.groups:
        return None
    if not isinstance(noise, Expansion | Uniform):
        return None
    sample = _Sample(term, noise.outcome.width if isinstance(noise, Expansion) else 1)
    if (start := _corrected(rows, sample, tick)) is None:
        return None
    point = start.dual.moved(start.position, reconciling_step(start), 1.0)
    return point if point.value < 0 else None


class _Sample:
    """Whole observations of `width` rows, drawn at random, and any that must stand for themselves.

    From the first, those are the ones with an entry in a column which the rest would hardly see.
    """

    def __init__(self, term: LinearTerm, width: int) -> None:
        self.whole, design = term, term.design
        is_drawn = np.random.default_rng(0).integers(_THINNING, size=len(design) // width) == 0
        self._is_drawn = is_drawn.repeat(width)
        seen = np.count_nonzero(design[np.flatnonzero(self._is_drawn)], axis=0)
        is_rare = design[:, seen < _ROWS_A_COLUMN].reshape(len(is_drawn), -1).any(axis=1)
        self.is_single = is_rare.repeat(width)
        self.join(np.zeros(0, int))

    def join(self, rows: Array) -> None:
        self.is_single[rows] = True
        self.index = np.flatnonzero(self._is_drawn | self.is_single)
        self.counts = np.where(self.is_single[self.index], 1.0, _THINNING)
        self.is_small = len(self.index) <= _LARGEST_SAMPLE * len(self.is_single)
        if self.is_small:
            self._term = LinearTerm(self.whole.design[self.index], self.whole.law)

    def of(self, rows: Rows) -> Rows:
        (observed, baseline, noise, weights), at = rows, self.index
        return Rows(observed[at], baseline[at], noise.take(at), weights[at] * self.counts)

    def dual(self, rows: Rows) -> Dual:
        return Dual(Balances(*self.of(rows)), [self._term])


def _corrected(rows: Rows, sample: _Sample, tick: Callable[[], None]) -> DualPoint | None:
    """Return a point of all rows at the corrected η, whose λ is read from the curve."""
    if not sample.is_small:
        return None
    dual, design = sample.dual(rows), sample.whole.design
    scatter = _THINNING * sample.whole.law.size  # the decrement by which a sample errs anyway
    status, point, *_ = minimize(dual.at(dual.origin()), _MOST_STEPS, tick, scatter)
    allowed = _WORSE * sample.of(rows).balanced(point.shift).loss
    last = moved = np.inf  # the χ² by which the last two corrections moved the curve
    while status is Status.CONVERGED:
        tick()
        shift, etas = times_columns(design, point.terms[0].mean), point.position.etas
        noise, multipliers, loss, at_ends = rows.balanced(shift)
        if not loss < allowed:
            return None
        rows, joined = rows._replace(noise=noise), at_ends[sample.is_single[at_ends]]
        multipliers[joined] = point.noise.eta[np.searchsorted(sample.index, joined)]
        if not _CLOSE < moved <= _CLOSING * last:
            point = Dual(Balances(*rows), [sample.whole]).at(Move(multipliers, etas))
            point.shift = shift
            return point
        if len(joined) < len(at_ends):
            sample.join(at_ends)
        if not sample.is_small:
            return None
        dual = sample.dual(rows)
        start = dual.at(Move(multipliers[sample.index] * sample.counts, etas))
        step = reconciling_step(start, [sum_of_rows(design, multipliers)])
        if (point := dual.moved(start.position, step, 1.0)).value == np.inf:
            return None
        if at_ends.size:
            status, point, *_ = minimize(point, _MOST_STEPS, tick, _CLOSE)
        precision = dual.balances.weights / point.noise.detail.variance
        last, moved = moved, (point.shift - start.shift) ** 2 @ precision
    return None
