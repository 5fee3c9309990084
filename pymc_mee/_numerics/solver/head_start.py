"""A start for a linear model of very many rows, from a sample of them.

The sample's solution is corrected by the gradient of all rows under the sample's own Hessian
(Erdogdu and Montanari, 2015), so that the whole Hessian is often formed only once or twice. That
needs rows whose λ can be read from the curve: a likelihood's, or those with interval noise.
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
_CLOSING = 0.25  # the share of the last decrement that a correction may leave
_CLOSE = 0.3  # a decrement whose correction leaves one Newton step to go
_WORSE = 2.0  # the loss of all rows, over the sample's, that shows it to be unlike them
_LARGEST_SAMPLE = 0.25  # of the rows; with more, its solve costs about what it saves
_FARTHEST = 0.99  # of a half-width: a row beyond it pulls no harder, as it may even lie outside


class Rows(NamedTuple):
    """The arguments of `Balances`."""

    observed: Array
    baseline: Array
    noise: Law
    weights: Array

    def balanced(self, shift: Array) -> tuple[Law, Array, float]:
        """Return the noise and the λ that balance each row at this E[φ], and a loss of the rows."""
        noise, weights = self.noise, self.weights
        if isinstance(noise, Expansion):
            there = Expansion(noise.outcome, self.baseline + shift)
            return there, weights * there.loss.slope, float(weights @ there.loss.value)
        assert isinstance(noise, Uniform)
        shares = noise.shares(self.observed - self.baseline - shift)
        loss = np.einsum("i,i,i", weights, shares, shares)
        return noise, noise.rough_tilt(shares.clip(-_FARTHEST, _FARTHEST, shares)) * weights, loss


def head_start(rows: Rows, term: LinearTerm, tick: Callable[[], None]) -> DualPoint | None:
    """Return a point near the solution, or None where a sample does not help."""
    enough = max(_FEWEST_ROWS, _THINNING * _ROWS_A_COLUMN * term.law.size)
    if len(rows.weights) < enough or not isinstance(term.design, np.ndarray) or term.law.groups:
        return None
    if not isinstance(rows.noise, Expansion | Uniform):
        return None
    if (found := _corrected_tilt(rows, term, tick)) is None:
        return None
    eta, allowed = found
    shift = times_columns(term.design, term.tilt(eta).mean)
    noise, multipliers, loss = rows.balanced(shift)
    if not loss < allowed:
        return None
    dual = Dual(Balances(*rows._replace(noise=noise)), [term])
    point = dual.at(start := Move(multipliers, [eta]))
    point.shift = shift
    step = reconciling_step(point)
    del point, shift  # so that the next point reuses their memory
    point = dual.moved(start, step, 1.0)
    return point if point.value < 0 else None


def _corrected_tilt(
    rows: Rows, term: LinearTerm, tick: Callable[[], None]
) -> tuple[Array, float] | None:
    """Return η, and the most loss of all rows at which to trust it."""
    design, (observed, baseline, noise, weights) = term.design, rows
    outcome = noise.outcome if isinstance(noise, Expansion) else None
    index, counts = _sample(design, outcome.width if outcome else 1)
    if len(index) > _LARGEST_SAMPLE * len(weights):
        return None
    noise = Expansion(outcome.take(index)) if outcome else noise.take(index)
    few = Rows(observed[index], baseline[index], noise, weights[index] * counts)
    dual = Dual(Balances(*few), [LinearTerm(design[index], term.law)])
    status, point, *_ = minimize(dual.at(dual.origin()), _MOST_STEPS, tick)
    if status is not Status.CONVERGED:
        return None
    allowed = _WORSE * few.balanced(point.shift)[2]
    hessian, [root], [eta] = point.curvature(point.slack), point.roots, point.position.etas

    last, before = np.inf, eta
    while last > _CLOSE:
        tick()
        _, multipliers, loss = rows.balanced(times_columns(design, term.tilt(eta).mean))
        pull = root * (sum_of_rows(design, multipliers) - eta)
        change = -hessian.solve(np.zeros((len(index), 1)), pull[:, None])[1][:, 0]
        if not loss < allowed or not (decrement := pull @ change) < last:
            return before, allowed
        if not decrement < _CLOSING * last:
            break
        last, before = decrement, eta
        eta = eta + np.divide(change, root, out=np.zeros_like(eta), where=root > 0)
    return eta, allowed


def _sample(design: Array, width: int) -> tuple[Array, Array]:
    """Return rows of whole observations, and how many each stands for.

    Every row is taken that has an entry in a column which the sample would hardly see.
    """
    is_drawn = np.random.default_rng(0).integers(_THINNING, size=len(design) // width) == 0
    seen = np.count_nonzero(design[np.flatnonzero(is_drawn.repeat(width))], axis=0)
    is_rare = design[:, seen < _ROWS_A_COLUMN].reshape(len(is_drawn), -1).any(axis=1)
    rows = np.flatnonzero((is_drawn | is_rare).repeat(width))
    return rows, np.where(is_rare[rows // width], 1.0, _THINNING)
