"""A start for a linear model of very many outcomes, from a sample of its rows.

The sample's solution is corrected by the gradient of all rows under the sample's own Hessian
(Erdogdu and Montanari, 2015), so that the whole Hessian is often formed only once.
"""

from collections.abc import Callable

import numpy as np

from pymc_mee._numerics.dual.dual import Balances, Dual, DualPoint, Move
from pymc_mee._numerics.dual.newton import Status, minimize
from pymc_mee._numerics.dual.step import reconciling_step
from pymc_mee._numerics.dual.terms import LinearTerm
from pymc_mee._numerics.laws.expansion import Expansion
from pymc_mee._numerics.laws.outcomes import Outcome
from pymc_mee._utils.matrices import times_columns
from pymc_mee._utils.typing import Array

_THINNING = 20  # rows for each one in the sample
_FEWEST_ROWS = 50_000  # below which the sample's own solve costs what it saves
_ROWS_A_COLUMN = 100  # in the sample, for its Hessian to be good to a fifth
_MOST_STEPS = 30
_CLOSING = 0.25  # the share of the last decrement that a correction may leave
_CLOSE = 0.3  # a decrement whose correction leaves one Newton step to go
_WORSE = 2.0  # the loss of all rows, over the sample's, that shows it to be unlike them
_LARGEST_SAMPLE = 0.25  # of the rows; with more, its solve costs about what it saves


def head_start(
    outcome: Outcome, baseline: Array, weights: Array, term: LinearTerm, tick: Callable[[], None]
) -> DualPoint | None:
    """Return a point near the solution, or None where a sample does not help."""
    design = term.design
    enough = max(_FEWEST_ROWS, _THINNING * _ROWS_A_COLUMN * term.law.size)
    if len(weights) < enough or not isinstance(design, np.ndarray) or term.law.groups:
        return None
    if (found := _corrected_tilt(outcome, baseline, weights, term, tick)) is None:
        return None
    eta, allowed = found
    shift = times_columns(design, term.tilt(eta).mean)
    there = Expansion(outcome, baseline + shift)
    if not weights @ there.loss.value < allowed:
        return None
    dual = Dual(Balances(np.zeros(len(weights)), baseline, there, weights), [term])
    point = dual.at(Move(weights * there.loss.slope, [eta]))
    point.shift = shift
    point = dual.moved(point.position, reconciling_step(point), 1.0)
    return point if point.value < np.inf else None


def _corrected_tilt(
    outcome: Outcome, baseline: Array, weights: Array, term: LinearTerm, tick: Callable[[], None]
) -> tuple[Array, float] | None:
    """Return η, and the most loss of all rows at which to trust it."""
    design = term.design
    rows, counts = _sample(design, outcome.width)
    if len(rows) > _LARGEST_SAMPLE * len(weights):
        return None
    few = Balances(
        np.zeros(len(rows)), baseline[rows], Expansion(outcome.take(rows)), weights[rows] * counts
    )
    dual = Dual(few, [LinearTerm(design[rows], term.law)])
    status, point, *_ = minimize(dual.at(dual.origin()), _MOST_STEPS, tick)
    if status is not Status.CONVERGED:
        return None
    assert isinstance(few.noise, Expansion)
    allowed = _WORSE * float(few.weights @ few.noise.loss.value)
    hessian, [root], [eta] = point.curvature(point.slack), point.roots, point.position.etas

    last = np.inf
    while last > _CLOSE:
        tick()
        loss = outcome.loss(baseline + times_columns(design, term.tilt(eta).mean))
        pull = root * ((weights * loss.slope) @ design - eta)
        change = -hessian.solve(np.zeros((len(rows), 1)), pull[:, None])[1][:, 0]
        if not weights @ loss.value < allowed or not (decrement := pull @ change) < _CLOSING * last:
            break
        eta = eta + np.divide(change, root, out=np.zeros_like(eta), where=root > 0)
        last = decrement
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
