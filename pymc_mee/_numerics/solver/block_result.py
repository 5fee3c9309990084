"""What is kept of a block once it is solved, or once it has failed."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.curvature import DRAW, Curvature
from pymc_mee._numerics.dual.dual import EPS, DualPoint
from pymc_mee._numerics.integration.integrator import Resources
from pymc_mee._numerics.integration.stack import factor_moments, split_roots
from pymc_mee._numerics.integration.summary import loadings, parameter_covariance
from pymc_mee._numerics.integration.tails import Tails
from pymc_mee._numerics.problem import Problem
from pymc_mee._numerics.solver.adaptation import Adaptation
from pymc_mee._numerics.solver.assessment import Assessment
from pymc_mee._numerics.solver.condensation import condensation_advice
from pymc_mee._numerics.solver.ensemble import TiltedFactor
from pymc_mee._numerics.solver.solution import BlockCurvature
from pymc_mee._utils.errors import ConvergenceError, LastState, TimeLimitError
from pymc_mee._utils.monitor import OutOfTimeError, OverBudgetError
from pymc_mee._utils.operators import Operator
from pymc_mee._utils.typing import Array

_KEPT_VALUES = 4e7  # floats on nodes that a result may hold; beyond that they are recomputed
_MORE_TIME = "Raise `time_limit`, or try a larger `tol` or narrower bounds."
_LAST_DIGITS = 1e-11  # noise, over its observation, below which rounding can stall a fit
_VAST = 1e9  # a range of φ, in noise units, to blame for a failure
_USEFUL = 0.03  # the roughest tolerance that is worth suggesting
_SAFETY = 2.0  # on an error that is estimated to first order, and not bounded
_ROUNDING = 16 * EPS  # of a mean, relative to its size


class BlockResult(NamedTuple):
    """A solved block."""

    multipliers: Array
    linear_tilt: Array
    factors: list[TiltedFactor]
    parameters: Array
    mean_error: Callable[[], Array]
    curvature: BlockCurvature | None
    residual: float
    iterations: int
    shortfall: float = 0.0  # the tolerance reached, if it is rougher than the default


def block_result(
    adaptation: Adaptation, assessment: Assessment, parameters: Array, n_factors: int
) -> BlockResult:
    """Collect the result, given the number of factors that share the memory."""
    adaptation.require_room_for_mass(assessment)
    point, factors = adaptation.point, []
    lost = [np.zeros(0 if adaptation.linear is None else adaptation.linear.law.size)]
    curved = factor_moments(point)[1]
    for integrator, moments, summary in zip(
        adaptation.integrators, curved, assessment.summaries, strict=True
    ):
        nodes, integrand = integrator.nodes, integrator.integrand
        lost.append(np.zeros(len(integrator.scale)))
        if integrand.heavy_ends.any():
            beyond = Tails(integrand).lost_mean(nodes, moments.detail.probability)
            lost[-1][: len(beyond)] = _SAFETY * beyond
        small = 2 * nodes.features.size + 20 * len(nodes) < _KEPT_VALUES / n_factors
        finished = integrator.moved_to(Resources()) if small else integrator.released()
        probability, _, conditional = moments.detail
        points = nodes.unit, nodes.log_weight, nodes.values, probability, conditional.affine_tilt
        factors.append(TiltedFactor(finished, moments._replace(detail=None), summary, points))

    curvature, residual = None, 0.0
    if adaptation.iterations:
        links = loadings(split_roots(point)[0], assessment.summaries)
        curvature = BlockCurvature(adaptation.rows, parameters, point.curvature(point.slack), links)
        residual = float(point.imbalance.max())
    mean, sd = adaptation.moments()
    rounding = _ROUNDING * (np.abs(mean) + np.minimum(sd, assessment.scale))
    known = assessment.mean_error + np.concatenate(lost) + rounding
    mean_error = partial(_mean_error, known, point, assessment, curvature and curvature.hessian)
    if factors:  # now, so that the nodes can be freed; in closed form it waits until it is needed
        mean_error = partial(np.copy, mean_error())
    linear_tilt = point.terms[0].eta if adaptation.linear is not None else np.zeros(0)
    return BlockResult(
        point.noise.eta,
        linear_tilt,
        factors,
        parameters,
        mean_error,
        curvature,
        residual,
        adaptation.iterations,
    )


def _mean_error(
    known: Array, point: DualPoint, assessment: Assessment, hessian: Curvature | None
) -> Array:
    """Add the shift in the means from what is left of the balances, and from their rounding."""
    if hessian is None:
        return known
    if isinstance(hessian.matrix, Operator) and not hessian.hard.any():
        # A bound that needs no solve: a mean moves by at most its sd times |D^(−1/2) cause|.
        causes = (np.abs(point.gradient) + point.rounding) / np.sqrt(hessian.diagonal)
        return known + hessian.scale * np.linalg.norm(causes)
    signs = np.random.default_rng(0).integers(0, 2, (len(point.gradient), 3), dtype=np.int8) * 2 - 1
    causes = np.column_stack([point.gradient, signs * point.rounding[:, None]])
    inner = hessian.within(DRAW).solve(causes)[1]
    shifts = parameter_covariance(split_roots(point)[0], assessment.summaries, inner)
    return known + _SAFETY * np.abs(shifts[:, 0]) + np.linalg.norm(shifts[:, 1:], axis=1)


def convergence_error(
    problem: Problem, adaptation: Adaptation | None, parameters: Array, cause: OverBudgetError
) -> ConvergenceError:
    """Describe a block that ran out of budget, with its last state and what to try."""
    multipliers, fitted = np.full((2, len(problem.observed)), np.nan)
    mean, sd, mean_error = np.full((3, problem.curve.n_parameters), np.nan)
    residual = np.nan
    if adaptation is not None:
        point, rows = adaptation.point, adaptation.rows
        multipliers[rows], residual = point.noise.eta, float(point.imbalance.max(initial=0))
        left = point.gradient + point.noise.mean + adaptation.balances.noise.center
        fitted[rows] = problem.observed[rows] - left
        mean[parameters], sd[parameters] = adaptation.moments()
        if adaptation.reached is not None:
            mean_error[parameters] = adaptation.reached.mean_error
    timed_out = isinstance(cause, OutOfTimeError)
    advice = _MORE_TIME if timed_out else _advice(adaptation)
    if condensed := _condensed(adaptation, timed_out):
        advice = f"{advice} {condensed}" if timed_out else condensed
    return (TimeLimitError if timed_out else ConvergenceError)(
        f"The fit did not converge: {cause}. {advice} The last state is in this error's `state`.",
        state=LastState(multipliers, fitted, mean, sd, mean_error, residual),
    )


def _condensed(adaptation: Adaptation | None, timed_out: bool) -> str | None:
    if adaptation is None:
        return None
    integrands = [each.integrand for each in adaptation.integrators]
    # Where the clock stops a fit is chance, so that point is no evidence.
    moments = [None] * len(integrands) if timed_out else factor_moments(adaptation.point)[1]
    return next(filter(None, map(condensation_advice, integrands, moments)), None)


def _advice(adaptation: Adaptation | None) -> str:
    if adaptation is not None:
        if (reached := adaptation.reached) and adaptation.tolerance < reached.tolerance < _USEFUL:
            return (
                f"Try `tol={2 * reached.tolerance:.0e}`, which is within reach, or narrower bounds."
            )
        noise, size = adaptation.balances.noise.scale, np.abs(adaptation.balances.observed)
        if np.any((noise > 0) & (noise < _LAST_DIGITS * size)):
            return (
                f"The noise is under {_LAST_DIGITS:.0e} of the observations, where floating point "
                "runs out of digits. Subtract their offset from both them and the model."
            )
        for integrator in adaptation.integrators:
            if integrator.checked_size > _VAST:
                where = integrator.nodes.values[integrator.nodes.squared_size.argmax()]
                return (
                    f"The model's mean reaches {integrator.checked_size:.0e} times the noise near "
                    f"{integrator.integrand.describe(where)}, and floating point cannot balance "
                    "that against the data. Narrow the bounds to leave that region out."
                )
    return "Try narrower bounds, wider noise or fewer nonlinear parameters."
