"""How good a block's nodes are at one λ, and how much better they must become.

An error e in E[φ] moves λ by H⁻¹e, and so every mean by −Cov(θ, φ) H⁻¹e. That first-order effect is
added to the direct error of the mean, and the factors' shares are added in quadrature.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.curvature import Curvature
from pymc_mee._numerics.dual.dual import EPS, DualPoint
from pymc_mee._numerics.dual.terms import LinearTerm, tolerance_unit
from pymc_mee._numerics.integration.integrator import Focus, Integrator
from pymc_mee._numerics.integration.summary import FactorSummary, parameter_covariance, summarize
from pymc_mee._utils.matrices import dense
from pymc_mee._utils.typing import Array

_BESIDE_PARTICLES = 100  # times its default tolerance, the roughest that cubature then becomes
_CONSTANT = 1e-6  # the least spread of a term, as a share of its size, to measure errors against
_ROUNDING = 30 * EPS  # of an integral, relative to the terms of its exponent


class Assessment(NamedTuple):
    """Lists are by factor."""

    focuses: list[Focus]
    summaries: list[FactorSummary]
    mean_error: Array  # of the linear parameters, then of each factor's
    scale: Array  # their units of tolerance
    errors: list[float]  # each integrator's total error
    goals: list[float]  # and what it must come down to
    worst: float  # the largest mean error, in units of the tolerance's scale
    tolerance: float  # about the least that these nodes meet


def factor_summaries(point: DualPoint, n_factors: int) -> list[FactorSummary]:
    """Return the moments of the factors, which are the last terms of the dual."""
    first = len(point.terms) - n_factors
    roots = point.roots[first:] if n_factors else []
    return list(map(summarize, point.dual.terms[first:], point.terms[first:], roots))


def assess(
    point: DualPoint,
    integrators: Sequence[Integrator],
    multipliers: Sequence[Array],
    tolerance: float,
    responsive: bool,
) -> Assessment:
    """Estimate each integrator's error, and its effect on every mean.

    `multipliers` is λ on each factor's rows. If `responsive`, λ moves to absorb an error.
    """
    summaries = factor_summaries(point, len(integrators))
    scales = [tolerance_unit(term.law) for term in point.dual.terms if isinstance(term, LinearTerm)]
    first, offset = len(scales), sum(map(len, scales))
    scale = np.concatenate([np.zeros(0), *scales, *(each.scale for each in integrators)])
    # A parameter with no mean has no error in it, and is controlled through a tame function.
    meanless = ~np.concatenate([np.ones(offset, bool), *(i.has_moment(1) for i in integrators)])
    curvature = point.curvature(point.slack) if integrators and responsive else None
    focuses, totals, shares = [], [], np.zeros((len(integrators), len(scale)))
    for index, integrator in enumerate(integrators):
        whitener, response = _sensitivity(point, first + index, curvature, summaries, len(scale))
        typical = 1 + float(np.sum((whitener @ point.roots[first + index]) ** 2))
        focus = Focus(multipliers[index], *point.terms[first + index][:3], whitener, typical)
        errors = integrator.errors(focus)
        total = errors.total(focus.on(integrator.basis))
        own = slice(offset, offset := offset + len(integrator.scale))
        effects = -errors.features[:, : response.shape[1]] @ response.T / scale
        effects[:, meanless] = 0
        effects[:, own] += errors.parameters[:, : len(integrator.scale)]
        shares[index] = errors.bound(effects)
        # Two rules can err alike in one direction, and the basis drops a little of φ.
        dropped = integrator.basis.floor * (integrator.basis.rank < len(focus.multipliers))
        sd = np.fmin(np.sqrt(np.diag(summaries[index].covariance)) / integrator.scale, 1)
        shares[index, own] += sd * (integrator.unaligned * total + dropped)
        focuses.append(focus)
        totals.append(total)

    combined = np.sqrt(np.sum(shares**2, axis=0))
    worst = float(combined.max(initial=0))
    mixed = len({integrator.name for integrator in integrators}) > 1
    goals, met = [], worst
    for integrator, focus, total, share in zip(integrators, focuses, totals, shares, strict=True):
        # Beside particles, cubature need not be as rough as they are.
        cap = _BESIDE_PARTICLES * integrator.default_tolerance if mixed else 1.0
        goal = integrator.allowed_error(min(tolerance, cap))
        excess = share[combined > tolerance].max(initial=0) / tolerance * np.sqrt(len(shares))
        if excess > 1:
            goal = min(goal, total / excess)
        goals.append(goal + (goal > 0) * _rounding(integrator, focus))
        met = max(met, total / (integrator.allowed_error(1.0) or np.inf))
    return Assessment(focuses, summaries, combined * scale, scale, totals, goals, worst, met)


def _sensitivity(
    point: DualPoint,
    term: int,
    curvature: Curvature | None,
    summaries: Sequence[FactorSummary],
    n_parameters: int,
) -> tuple[Array, Array]:
    """Return the whitener of an error in a term's E[s], and the shift that it gives every mean."""
    size = len(point.terms[term].mean)
    # The error matters against the spread of s, unless s is constant, and by how far it moves λ.
    constant = _CONSTANT * (1 + np.linalg.norm(point.terms[term].mean))
    whitener = np.eye(size) / (np.linalg.norm(point.roots[term]) + constant)
    if curvature is None:
        return whitener, np.zeros((n_parameters, size))
    solution, inner = curvature.solve(dense(point.dual.terms[term].design))
    noise = np.sqrt(np.where(np.isfinite(curvature.diagonal), curvature.diagonal, 0))
    whitener = np.linalg.qr(np.vstack([inner, noise[:, None] * solution, whitener]), "r")
    return whitener, parameter_covariance(point.roots, summaries, inner)


def _rounding(integrator: Integrator, focus: Focus) -> float:
    """Return the error that rounding in the exponent puts in any rule."""
    varying = np.abs(focus.eta) @ np.abs(focus.mean)
    return float(
        _ROUNDING * (varying + np.abs(focus.multipliers * integrator.integrand.baseline).sum())
    )
