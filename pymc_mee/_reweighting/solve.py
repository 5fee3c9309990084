"""Solve the dual on a table of given draws.

The weights are w ∝ w₀ exp(−λ·x): exponential tilting, known as raking in surveys and as entropy
balancing in causal inference. A large table first gets cheap steps that assume a solution exists.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy import linalg

from pymc_mee._numerics.dual.dual import EPS, Dual, DualPoint
from pymc_mee._numerics.dual.feasibility import find_conflict, infeasible_error
from pymc_mee._numerics.dual.line_search import line_search
from pymc_mee._numerics.dual.newton import Descent, Status, minimize, retreat
from pymc_mee._numerics.dual.step import newton_step
from pymc_mee._numerics.dual.widening import MOST_WORK
from pymc_mee._reweighting.bounded import BoundedTerm
from pymc_mee._reweighting.secant import SecantSteps
from pymc_mee._reweighting.term import DrawTerm
from pymc_mee._utils.errors import ConvergenceError, LastState
from pymc_mee._utils.monitor import logger
from pymc_mee._utils.typing import Array, Label

_LEAST_WORK = 5e7  # multiplications in an exact Hessian, below which passes need no saving
_MOST_STEPS = 600
_MOST_QUICK_STEPS = 120
_MOST_QUICK_EXACT_STEPS = 25  # Newton's method needs more only near a boundary or an outlier
_USUAL_LENGTHS = 1e-6, 16  # of a step towards a solution that exists
_IMPLAUSIBLE = -100  # a value of D, or minus the divergence, that suggests there is none
_REMEDY_WORK = MOST_WORK / 20  # a proven conflict need not wait long for the least remedy
_SIGNIFICANT = 1e4  # residuals: a share of its prior weight that a draw clearly keeps
_LEAST_SHARE = 1e-6  # and the least such share, however small the residual
_RIGID = 0.01  # noise with less than this share of its variance may be at its end
_CONSTANT = 1e-12  # a variance below this share of the greatest is a redundant direction's
_COLLAPSED = 1e-8  # a variance, as a share of the prior's, that may mean a boundary
_SETTLED = 1e-12  # a decrement that leaves the weights within a millionth of an sd of the solution
_MOST_BLURRED = 0.1  # the share of its noise's sd that a balance may lose to the rounding of λ


def descents(
    dual: Dual, term: DrawTerm, tolerance: float, guess: Array | None = None
) -> Iterator[tuple[Descent, Array]]:
    """Yield each attempt on the dual's minimum, with the weights there if it converged."""
    balances, table, is_bounded = dual.balances, term.table, isinstance(term, BoundedTerm)
    term.least_variance = balances.noise.scale**2 / balances.weights
    term.least_variance[balances.coupled] = 0
    starts = [origin := dual.at(dual.origin())]
    if guess is not None:
        point = dual.at(dual.lift(guess))
        starts.insert(0, point if point.value <= 0 else retreat(origin, point))
    is_large = table.streamed or math.prod(table.shape) * min(table.shape) > _LEAST_WORK
    if is_large and not is_bounded:
        point, balanced = _descend_quickly(starts[0], term, tolerance)
        if balanced and _clearly_inside(point, weights := term.weights(point.terms[0].eta), term):
            yield Descent(Status.CONVERGED, point, point.position, 0), weights
        if point is not starts[0]:
            starts = [point, origin]
    for start in starts:
        descent, weights = minimize(start, _MOST_STEPS), np.zeros(0)
        logger.debug(
            "%d Newton steps on the draws: %s", descent.iterations, descent.status.name.lower()
        )
        if descent.status is Status.STUCK and _is_at_last_digit(descent.point, term):
            descent = descent._replace(status=Status.CONVERGED)
        if descent.status is Status.CONVERGED:
            weights = term.weights(descent.point.terms[0].eta)
            if not (is_bounded or _clearly_inside(descent.point, weights, term)):
                descent = _checked_for_boundary(descent, origin)
        yield descent, weights


def raise_conflict(descent: Descent, used: Array, count: int, label: Label) -> None:
    """Raise the conflict behind a descent on the `used` of `count` columns, if one is proven."""
    proven = descent.status is Status.BLOCKED
    work = _REMEDY_WORK if proven else MOST_WORK
    if conflict := find_conflict(descent, proven, descent.point.dual, work=work):
        raise infeasible_error([(used, conflict)], count, label, on_draws=True)


def unconverged_error(
    descent: Descent, term: DrawTerm, used: Array, count: int, label: Label
) -> ConvergenceError:
    """Describe a descent that neither converged nor proved a conflict."""
    point, nothing = descent.point, np.zeros(0)
    multipliers, fitted = np.full((2, count), np.nan)
    multipliers[used], fitted[used] = point.noise.eta, term.baseline + point.terms[0].mean
    return ConvergenceError(
        f"The weights did not converge; {label(int(used[point.imbalance.argmax()]))} is furthest "
        "from its target. Try wider noise, or a transform of columns that span many orders of "
        "magnitude.",
        state=LastState(multipliers, fitted, nothing, nothing, nothing, point.imbalance.max()),
    )


def _descend_quickly(origin: DualPoint, term: DrawTerm, tolerance: float) -> tuple[DualPoint, bool]:
    """Descend without the passes that look for infeasibility, and say if the balances are met."""
    point, balances = origin, origin.dual.balances
    exact = term.eager or balances.inequalities.size or balances.coupled.size
    stepper = newton_step if exact else SecantSteps(term, tolerance)
    decrement = np.inf
    for count in range(_MOST_QUICK_STEPS):
        # Nearly collinear columns meet their balances while the weights still have far to go.
        is_met = np.all(point.imbalance <= tolerance + point.rounding / point.dual.unit)
        if is_met and decrement <= tolerance:
            return point, True
        decrement = (step := stepper(point)).decrement
        if is_met and decrement <= tolerance:
            return point, True
        if not 0 < step.decrement < np.inf:
            break
        trial = line_search(point, step.move, step.decrement, None)
        # Infeasible data, or data on the boundary, send D down without end or ever more slowly.
        usual = _USUAL_LENGTHS[0] < trial.length < _USUAL_LENGTHS[1]
        if not usual or (exact and count > _MOST_QUICK_EXACT_STEPS):
            break
        point = trial.point
        logger.debug("Quick step %d on the draws: decrement %.1e", count + 1, step.decrement)
        if _noise_narrower(point, _COLLAPSED):
            return origin, False
        if (
            point.value < _IMPLAUSIBLE
            and count % 4 == 3
            and point.dual.margin(point.position, point) <= 1
        ):
            break
    return point, False


def _is_at_last_digit(point: DualPoint, term: DrawTerm) -> bool:
    """Whether the balances miss by no more than the last digit of λ moves them.

    That can be a thousandth of very narrow noise, on nearly collinear columns.
    """
    sd, scale = np.sqrt(term.variance(point.terms[0])), point.dual.balances.noise.scale
    blur = np.minimum(EPS * sd * (sd @ np.abs(point.noise.eta)), _MOST_BLURRED * scale)
    is_met = np.all(point.imbalance * point.dual.unit <= blur + point.rounding)
    return bool(is_met and 0 <= newton_step(point).decrement < _SETTLED)


def _noise_narrower(point: DualPoint, share: float) -> bool:
    """Whether the tilt has left some noise less than a share of its variance."""
    return bool(np.any(point.noise.detail.variance < share * point.dual.balances.noise.scale**2))


def _clearly_inside(point: DualPoint, weights: Array, term: DrawTerm) -> bool:
    """Whether the balances cannot have closed by running towards a boundary.

    That leaves some draws, or a tail of the noise, with no more weight than the residual.
    """
    balances = point.dual.balances
    least = max(_SIGNIFICANT * point.imbalance.max(), _LEAST_SHARE)
    if _noise_narrower(point, min(least, _RIGID)):
        return False
    if not point.noise.eta[balances.noiseless].any():
        return True
    return bool(np.all(weights >= least * np.exp(term.table.log_prior)))


def _checked_for_boundary(descent: Descent, origin: DualPoint) -> Descent:
    """Block a converged descent if λ separates the data within the directions that collapsed."""
    point, dual = descent.point, origin.dual
    rigid = point.noise.detail.variance <= _RIGID * dual.balances.noise.scale**2
    rows = np.flatnonzero(point.noise.eta * rigid)
    if not rows.size:
        return descent

    def hessian(at: DualPoint) -> Array:
        root = at.roots[0][rows] / dual.unit[rows, None]
        return root @ root.T + np.diag(at.noise.detail.variance[rows] / dual.unit[rows] ** 2)

    variances, axes = linalg.eigh(hessian(origin))
    varies = variances > _CONSTANT * variances.max(initial=0)
    axes, sd = axes[:, varies], np.sqrt(variances[varies])
    shares, within = linalg.eigh((axes / sd).T @ hessian(point) @ (axes / sd))
    collapsed = within[:, shares < _COLLAPSED]
    whitened = sd * ((point.noise.eta * dual.unit)[rows] @ axes)
    direction = np.zeros(len(dual.unit))
    direction[rows] = (axes / sd) @ (collapsed @ (whitened @ collapsed)) / dual.unit[rows]
    # Where few draws remain, more collapses than the boundary, which is mostly one column's.
    size = np.abs(direction) * dual.unit
    for candidate in map(dual.lift, (direction, direction * (size == size.max()))):
        if dual.margin(candidate, point) <= 1:
            return descent._replace(status=Status.BLOCKED, direction=candidate)
    return descent
