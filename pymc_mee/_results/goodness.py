"""Whether one curve fits the data, or only a mixture of curves does."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from pymc_mee._fitting.record import Estimation
from pymc_mee._numerics.dual.terms import sparse_root
from pymc_mee._numerics.laws.expansion import (
    Expansion,
    expanded_at,
    expansions,
)
from pymc_mee._numerics.problem import Problem
from pymc_mee._results.deviance import likelihood_p_value
from pymc_mee._results.moments import fitted_means
from pymc_mee._results.response import fitted_response
from pymc_mee._results.uncertainty.linearization import Linearization
from pymc_mee._results.uncertainty.moments import MomentErrors, moment_clusters
from pymc_mee._utils.typing import Array

_ALARM = 1e-3  # the p-value below which a result says that its curve does not fit
_MATERIAL = 1.25  # and the least excess of χ² for that, since many rows detect any trifle
_MIXTURE_FITS = 0.5  # the most of the estimate's χ² that a mixture may keep and take the blame
_HELD_BACK = 0.5  # the share of that excess which the priors must cause to take the blame
_SINGULAR = 1e-8  # in sds: correlated noise has none along such a direction, but for rounding
_FAINT_TILT = 0.01  # in inverse sds, for the kurtosis by differences
_LEAST_GAINED = 0.5  # degrees of freedom that the mixture must use beyond the curve's, for a test


class Goodness(NamedTuple):
    """The residuals of one observed variable, as mean squares in noise sds or mean deviances."""

    chi2_estimate: float
    chi2_fitted: float
    p_value: float


class Misfit(NamedTuple):
    """What it means that an observed variable is not fitted: in brief, and in full."""

    note: str
    explanation: str


def goodness_table(
    estimation: Estimation, linear: Linearization, clusters: Array | None
) -> pd.DataFrame:
    """Return `Goodness` by observed variable."""
    found = goodness(estimation, linear, clusters)
    return pd.DataFrame(found.values(), pd.Index(found, name="observed"))


def goodness(
    estimation: Estimation, linear: Linearization, clusters: Array | None = None
) -> dict[str, Goodness]:
    """Refer each variable's χ² to its residual degrees of freedom."""
    solution = estimation.solution
    problem, found = solution.problem, {}
    of_estimate, of_mixture = (standardized(problem, x) for x in (linear.values, solution.fitted))
    for name, span in estimation.description.rows.slices.items():
        if name in estimation.description.instruments:
            found[name] = _of_moments(
                estimation, linear, name, moment_clusters(estimation, clusters)[name]
            )
            continue
        rows = span.start + np.flatnonzero(problem.noisy[span])
        if not rows.size:
            found[name] = Goodness(np.nan, np.nan, np.nan)
            continue
        single, mixed = (float(x[rows] @ x[rows]) for x in (of_estimate, of_mixture))
        if name in estimation.description.likelihoods:
            law = expanded_at(problem.noise.take(rows), linear.values[rows])
            assert isinstance(law, Expansion)
            count, rng = len(rows) // law.outcome.width, np.random.default_rng(estimation.seed)
            p_value = likelihood_p_value(law, linear.leverage[rows], rng)
            found[name] = Goodness(single / count, mixed / count, p_value)
            continue
        dof = max(float(np.sum(linear.spare[rows])), 1)
        excess = _heaviness(problem, rows)
        p_value = special.chdtrc(dof / excess, single / excess)
        # A scale from the data stretches to any misfit, which then shows only against the mixture.
        if estimation.scales and linear.curved[rows].any() and not problem.noise.groups:
            left = float(np.sum(1 - solution.leverage[rows]))
            if left >= 1 and dof - left >= _LEAST_GAINED and single > mixed > 0:
                ratio = (single - mixed) / max(dof - left, 1) / (mixed / left)
                p_value = min(p_value, special.fdtrc(max(dof - left, 1), left, ratio))
        found[name] = Goodness(single / len(rows), mixed / len(rows), float(p_value))
    return found


@np.errstate(all="ignore")
def _of_moments(
    estimation: Estimation, linear: Linearization, name: str, clusters: Array | None
) -> Goodness:
    description, theta = estimation.description, np.nan_to_num(linear.estimate.theta)
    single, sd = description.instrumented_residuals(name, theta, estimation.scales)
    mixed = single
    if linear.estimate.searched:
        [curve] = description.trace([description.variables[name]], estimation.scales)(theta[None])
        gap = curve - fitted_means(estimation)[name].ravel()
        mixed = single + gap[description.instruments[name].present]
    squares = (float(np.mean((x / np.where(sd > 0, sd, np.nan)) ** 2)) for x in (single, mixed))
    return Goodness(
        next(squares), next(squares), MomentErrors.of(estimation, linear, name).p_value(clusters)
    )


def misfits(
    estimation: Estimation, linear: Linearization, clusters: Array | None = None
) -> dict[str, Misfit]:
    """Describe each observed variable that the estimate's curve clearly misses."""
    found = {}
    for name, (single, mixed, p_value) in goodness(estimation, linear, clusters).items():
        if name in estimation.description.instruments:
            if p_value < _ALARM:
                found[name] = Misfit(
                    "the instruments disagree: one is not exogenous, or the curve is wrong",
                    f"The instruments of '{name}' disagree (p = {p_value:.1g}). One of them is "
                    "correlated with the errors, or the curve is wrong. If the errors are "
                    "correlated within groups, pass `cluster` to `goodness_of_fit`.",
                )
            continue
        if not (p_value < _ALARM and single > _MATERIAL * min(mixed, 1)):
            continue
        lead = f"No single curve fits '{name}': χ²/r is {single:.3g} at the estimate"
        if mixed < _MIXTURE_FITS * single:
            found[name] = Misfit(
                "no single curve fits: the curve is wrong, or its parameters vary as P* shows",
                f"{lead}, but {mixed:.3g} for the ensemble's mean. Either the curve is wrong, or "
                "its parameters truly vary, and then the ensemble describes how.",
            )
        elif _cost_of_priors(estimation, name) > _HELD_BACK * abs(single - 1):
            found[name] = Misfit(
                "held back by the priors",
                f"The priors hold the estimate back from '{name}': χ²/r is {single:.3g}, though "
                "other curves come closer. That is usual where the truth lies on their bounds or "
                "far in their tails. A larger `entropy_weight` follows the data more closely.",
            )
        elif name in estimation.description.likelihoods:
            found[name] = Misfit(
                "the likelihood does not fit: the curve is wrong, or the outcomes vary more",
                f"The likelihood of '{name}' does not fit: the mean deviance is {single:.3g}. The "
                "curve is wrong, or the outcomes vary more than their family allows.",
            )
        else:
            found[name] = Misfit(
                "no single curve fits: the curve is wrong, or the noise or the priors too narrow",
                f"{lead}. The curve is wrong, or the noise or the priors are too narrow.",
            )
    return found


def _cost_of_priors(estimation: Estimation, name: str) -> float:
    """Return how far a variable's χ²/r falls for each e-fold of the data's weight."""
    solution, span = estimation.solution, estimation.description.rows.slices[name]
    problem = solution.problem
    rows = span.start + np.flatnonzero(problem.noisy[span])
    pulls = np.zeros(len(problem.observed))
    pulls[rows] = (solution.noise_mean - problem.noise.center)[rows]
    # More weight acts as observations that lie further out along their residuals.
    slopes = np.divide(pulls, problem.noise.scale**2, out=0 * pulls, where=pulls != 0)
    return 2 * float(fitted_response(solution, slopes[None])[0] @ pulls) / len(rows)


def standardized(problem: Problem, curve: Array) -> Array:
    """Return the residuals from a curve in noise sds, with correlated ones whitened.

    Those of a likelihood are its deviance residuals.
    """
    noise, noisy = problem.noise, problem.noisy
    residuals = np.where(noisy, problem.observed - noise.center - curve, 0)
    result = residuals / np.where(noisy, noise.scale, 1)
    for rows, law in expansions(noise):
        with np.errstate(all="ignore"):
            value, slope, _ = law.outcome.loss(curve[rows])
            result[rows] = np.where(noisy[rows], np.copysign(np.sqrt(2 * np.abs(value)), -slope), 0)
    root = sparse_root(noise, np.zeros(noise.size)) if noise.groups else None
    for group in noise.groups:
        assert root is not None
        present = group[noisy[group]]
        own = root[present][:, group].toarray() / noise.scale[present, None]
        axes, sizes, _ = np.linalg.svd(own, full_matrices=False)
        axes, sizes = axes[:, sizes > _SINGULAR], sizes[sizes > _SINGULAR]
        result[present] = axes @ (result[present] @ axes / sizes)
    return result


def _heaviness(problem: Problem, rows: Array) -> float:
    """Return the variance of a squared error over a Normal one's, or 1 if that is less."""
    noise = problem.noise
    tilt = _FAINT_TILT / np.where(noise.scale > 0, noise.scale, np.inf)
    variances = (noise.tilt(tilt).variance + noise.tilt(-tilt).variance)[rows]
    kurtosis = np.mean(variances / noise.scale[rows] ** 2 - 2) / _FAINT_TILT**2
    return float(np.fmax(1 + kurtosis / 2, 1))


@np.errstate(all="ignore")
def is_skewed(problem: Problem) -> Array:
    """Return whether each row's noise has a skewness that differences of tilts can tell."""
    noise = problem.noise
    tilt = _FAINT_TILT / np.where(noise.scale > 0, noise.scale, np.inf)
    change = np.abs(noise.tilt(tilt).variance - noise.tilt(-tilt).variance)
    return change > (_FAINT_TILT * noise.scale) ** 2
