"""``entropy_weight="auto"`` and ``"cv"`` for a model, with any unknown noise found first.

Empirical Bayes would take the prior's spread at face value, which is what the weight is there to
correct. So the noise is read from the residuals of the best fit.
"""

from dataclasses import replace

import numpy as np

from pymc_mee._fitting.empirical_bayes import with_normal_for_automatic
from pymc_mee._fitting.half_width import unknown_noise_error
from pymc_mee._fitting.record import Solver
from pymc_mee._fitting.rescaling import Rescaling
from pymc_mee._model.description import Description, Scales
from pymc_mee._numerics.integration.integrand import prior_points
from pymc_mee._numerics.laws.expansion import Expansion
from pymc_mee._numerics.problem import Curve, Problem
from pymc_mee._numerics.solver import Solution
from pymc_mee._numerics.solver.weight import (
    FEWEST_SPARE,
    Rung,
    SolveAt,
    Weight,
    best_fit,
    choose_weight,
    first_rung,
)
from pymc_mee._utils.arguments import AUTO, CROSS_VALIDATION
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.operators import Operator
from pymc_mee._utils.typing import Array

_POINTS = 256  # on which the prior's spread of a nonlinear term is measured
_MOST_ROUNDS = 6  # of fitting again, where several noise scales shift against each other
_SETTLED = 0.05  # such a shift, in the log of an sd, that is not worth another round
_MARGIN = 1.1  # of an automatic half-width over the best fit's largest residual
_FEW_COUNTS, _MOST_SPARSE = 2, 0.2  # more counts than that below it take the deviance away from r
_NOISELESS = 1e-12  # an sd below this share of the largest observation is rounding


def solve_at_chosen_weight(
    description: Description, rule: str, solver: Solver
) -> tuple[Scales, Solution, Weight]:
    """Return the noise's scales, the solution, and the weight that a rule chooses for it."""
    is_unknown = description.scales or description.automatic
    _require_meaning(description, rule)
    scales, sd = _noise_from_best_fit(description, solver) if is_unknown else ({}, None)
    weight, rung = choose_weight(rule, *_ladder(description.problem(scales), solver, sd))
    return scales, rung.solution, weight


def _require_meaning(description: Description, rule: str) -> None:
    """Refuse a likelihood whose deviance cannot stand for χ² in this rule."""
    description.require_observations("Choosing the entropy's weight", "Give it as a number.")
    for name in description.likelihoods:
        observation = description.observations[name]
        if description.scales or description.automatic or observation.part_shape:
            raise ModelError(
                f"The entropy's weight cannot be chosen for the likelihood of '{name}' if it has "
                "more than two classes, or beside a free scale. Give `entropy_weight` as a number."
            )
        law = description.noise_of(name, {})
        assert isinstance(law, Expansion)
        outcome, values = law.outcome, observation.values[~np.isnan(observation.by_row)]
        is_sparse = outcome.is_discrete and np.mean(values < _FEW_COUNTS) > _MOST_SPARSE
        if rule == AUTO and (
            is_sparse or not outcome.shows_dispersion or observation.weights is not None
        ):
            raise ModelError(
                f'`entropy_weight="{AUTO}"` needs a deviance that is about 1 for each observation, '
                f"as that of large counts is and that of '{name}' is not. Use "
                f'"{CROSS_VALIDATION}".'
            )


def rung_of(solution: Solution, weight: float, sd: Array | None = None) -> Rung:
    """Return a solution as the search sees it."""
    problem, multipliers = solution.problem, solution.multipliers
    copies = problem.noisy * problem.weights / weight
    return Rung(
        weight, problem.noise, copies, multipliers, lambda: solution.curvature, solution, sd
    )


def _ladder(problem: Problem, solver: Solver, sd: Array | None = None) -> tuple[SolveAt, Rung]:
    def solve_at(weight: float, near: Rung | None) -> Rung:
        weighted = replace(problem, weights=problem.weights * weight)
        return rung_of(solver(weighted, start=near and near.solution), weight, sd)

    variance, noisy = _prior_variance(problem.curve), problem.noisy
    is_bounded = np.isfinite(problem.noise.upper - problem.noise.lower)[noisy]
    if isinstance(problem.curve.linear.design, Operator) and is_bounded.any():
        # Below a signal of 1 for each row, the bounds alone hold the fit, and iteration stalls.
        variance /= is_bounded.sum()
    return solve_at, first_rung(solve_at, variance[noisy], problem.noise.scale[noisy])


@np.errstate(all="ignore")
def _prior_variance(curve: Curve) -> Array:
    """Return about the variance of each row of φ before any tilt."""
    variance = curve.linear.design**2 @ curve.linear.law.scale**2
    for factor in curve.factors:
        values = factor.evaluate(factor.cube_map(prior_points(factor.cube_map, _POINTS))[0])
        values = np.nan_to_num(values, posinf=0, neginf=0)
        slopes = np.mean(values[:, 1:] ** 2, axis=0)
        variance[factor.rows] += values[:, 0].var(axis=0) + factor.law.scale**2 @ slopes
    return variance


def _noise_from_best_fit(description: Description, solver: Solver) -> tuple[Scales, Array]:
    """Return the values of the noise's scales and half-widths, and the sd of each row's error."""
    rescaling = Rescaling(normal := with_normal_for_automatic(description))
    _require_noise_scales(rescaling)
    point = rescaling.start
    for _ in range(_MOST_ROUNDS):
        problem = normal.problem(rescaling.space.scales(point), curve=rescaling.reference)
        best, factors = best_fit(*_ladder(problem, solver)), np.ones(len(problem.observed))
        rounding = _NOISELESS * np.nanmax(np.abs(problem.observed))
        for rows in rescaling.rows:
            name = rescaling.observed_name(np.isin(np.arange(len(factors)), rows))
            if (spare := best.spare[rows].sum()) < FEWEST_SPARE:
                raise unknown_noise_error(name, "the best fit leaves too few residuals")
            factors[rows] = np.sqrt(max(best.squares[rows].sum(), 0) / spare)
            if np.all((factors * problem.noise.scale)[rows] <= rounding):
                raise unknown_noise_error(name, "they show none")
        point = rescaling.with_noise(point, factors * problem.noise.scale)
        if np.ptp(np.log(factors[problem.noisy])) < _SETTLED:
            break
    scales = dict(rescaling.space.scales(point))
    residuals = description.rows.split(np.abs(problem.observed - best.solution.fitted))
    for name in description.automatic:  # a uniform law of that sd, if it can hold the residuals
        scales[name] = np.maximum(np.sqrt(3) * scales[name], _MARGIN * np.nanmax(residuals[name]))
    return scales, rescaling.noise_sd(point)


def _require_noise_scales(rescaling: Rescaling) -> None:
    """Refuse scales that residuals alone cannot set."""
    owners = np.bincount(np.concatenate(rescaling.rows), minlength=len(rescaling.noisy_rows))
    is_shared = np.array([np.any(owners[rows] > 1) for rows in rescaling.rows])
    others = rescaling.in_curve | ~rescaling.in_noise | is_shared | rescaling.in_priors
    if others.any():
        name = next(k for k, x in rescaling.space.layout.split(others).items() if x.any())
        raise ModelError(
            f"The entropy's weight cannot be chosen beside the free scale '{name}': the weight "
            "itself sets the spread of the priors, and the residuals give only one sd for each "
            "observation. Write a number in its place, or leave `entropy_weight` out."
        )
