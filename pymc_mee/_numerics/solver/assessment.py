"""How good a block's nodes are at one λ, and how much better they must become.

An error e in E[φ] moves λ by H⁻¹e, and so every mean by −Cov(θ, φ) H⁻¹e. That first-order effect is
added to the direct error of the mean, and the factors' shares are added in quadrature.

This takes a solve for each coordinate of each factor. Where those are many, a few solves with
random right-hand sides estimate the same lengths (Johnson and Lindenstrauss).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.curvature import Curvature
from pymc_mee._numerics.dual.dual import EPS, DualPoint
from pymc_mee._numerics.dual.terms import LinearTerm, tolerance_unit
from pymc_mee._numerics.integration.integrator import (
    SKETCH,
    ErrorTerms,
    Focus,
    Integrator,
    random_signs,
)
from pymc_mee._numerics.integration.stack import Stack, coordinate_runs, factor_moments, split_roots
from pymc_mee._numerics.integration.summary import FactorSummary, parameter_covariance, summarize
from pymc_mee._utils.indexing import once_each
from pymc_mee._utils.matrices import chunks, dense
from pymc_mee._utils.typing import Array, Matrix

_BESIDE_PARTICLES = 100  # times its default tolerance, the roughest that cubature then becomes
_CONSTANT = 1e-6  # the least spread of a term, as a share of its size, to measure errors against
_ROUNDING = 30 * EPS  # of an integral, relative to the terms of its exponent
_MOST_SOLVES = 256  # coordinates, beyond which the sketch is used
_SOLVED_NUMBERS = 2**20  # in one solve, which holds several arrays of that size
_BLAMELESS = 0.01  # a factor with less than this share of the largest error is not refined for it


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


def factor_summaries(point: DualPoint) -> list[FactorSummary]:
    """Return the moments of the factors."""
    terms, moments = factor_moments(point)
    return once_each(summarize, terms, moments, split_roots(point)[1] if terms else [])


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
    scales = [tolerance_unit(term.law) for term in point.dual.terms if isinstance(term, LinearTerm)]
    scale = np.concatenate([np.zeros(0), *scales, *(each.scale for each in integrators)])
    if not integrators:
        return Assessment([], [], np.zeros(len(scale)), scale, [], [], 0.0, 0.0)
    summaries, (terms, moments) = factor_summaries(point), factor_moments(point)
    sketched = isinstance(point.dual.terms[-1], Stack)
    sketched |= sum(term.design.shape[1] for term in terms) > _MOST_SOLVES
    curvature = point.curvature(point.slack) if responsive else None
    effects = (_Sketched if sketched else _Solved)(point, curvature, integrators, summaries, scale)
    focuses, totals, copies = [], [], Counter(map(id, integrators))
    for index, (integrator, root) in enumerate(zip(integrators, effects.roots, strict=True)):
        # An error matters against the spread of s, unless s is constant, and by how far it moves λ.
        spread = np.sqrt((root**2).sum()) + _CONSTANT * (1 + np.linalg.norm(moments[index].mean))
        whitener = effects.whitener(index, spread)
        typical = 1 + float(np.sum((whitener @ root) ** 2))
        focus = Focus(multipliers[index], *moments[index][:3], whitener, typical)
        errors = integrator.errors(focus)
        total = errors.total(focus.on(integrator.basis))
        # Two rules can err alike in one direction, and the basis drops a little of φ.
        dropped = integrator.basis.floor * (integrator.basis.stored_rank < len(focus.multipliers))
        sd = np.fmin(np.sqrt(summaries[index].variance) / integrator.scale, 1)
        if (count := copies[id(integrator)]) > 1:  # which err alike, and not in quadrature
            errors = replace(errors, features=errors.features * np.sqrt(count))
        effects.add(index, errors, sd * (integrator.unaligned * total + dropped))
        focuses.append(focus)
        totals.append(total)

    combined, limits = effects.combine(np.array(totals), tolerance)
    worst = float(combined.max(initial=0))
    mixed = len({integrator.name for integrator in integrators}) > 1
    goals, met = [], worst
    for integrator, focus, total, limit in zip(integrators, focuses, totals, limits, strict=True):
        # Beside particles, cubature need not be as rough as they are.
        cap = _BESIDE_PARTICLES * integrator.default_tolerance if mixed else 1.0
        goal = min(integrator.allowed_error(min(tolerance, cap)), limit)
        goals.append(goal + (goal > 0) * _rounding(integrator, focus))
        met = max(met, total / (integrator.allowed_error(1.0) or np.inf))
    return Assessment(focuses, summaries, combined * scale, scale, totals, goals, worst, met)


class _Solved:
    """The effects of the factors' errors on all means, in units of their scale."""

    def __init__(
        self,
        point: DualPoint,
        curvature: Curvature | None,
        integrators: Sequence[Integrator],
        summaries: Sequence[FactorSummary],
        scale: Array,
    ) -> None:
        self._curvature, self._summaries, self._scale = curvature, summaries, scale
        self._linear_roots, self.roots = split_roots(point)
        self._designs = [term.design for term in point.dual.terms[len(self._linear_roots) :]]
        sizes = [len(each.scale) for each in integrators]
        ends = np.cumsum([len(scale) - sum(sizes), *sizes]).tolist()
        self._own = list(map(slice, ends, ends[1:]))
        # A parameter with no mean has no error in it, and is controlled through a tame function.
        self._has_mean = np.concatenate([np.ones(ends[0]), *(i.has_moment(1) for i in integrators)])
        if curvature is not None:
            finite = np.where(np.isfinite(curvature.diagonal), curvature.diagonal, 0)
            self._noise = np.sqrt(finite)[:, None]
        self._prepare(point)

    def _prepare(self, point: DualPoint) -> None:
        self._responses: dict[int, Array] = {}
        self._shares = np.zeros((len(self._own), len(self._scale)))

    def _shifts(self, inner: Array) -> Array:
        """Return the change of each mean, given the z of a solve with an error in E[φ]."""
        covariance = parameter_covariance(self._linear_roots, self._summaries, inner)
        return covariance * (-self._has_mean / self._scale)[:, None]

    def whitener(self, index: int, spread: float) -> Array:
        """Return the `Focus.whitener` of a factor."""
        whitener = np.eye(self.roots[index].shape[0]) / spread
        if self._curvature is None:
            return whitener
        solution, inner = self._curvature.solve(dense(self._designs[index]))
        self._responses[index] = self._shifts(inner)
        return np.linalg.qr(np.vstack([inner, self._noise * solution, whitener]), "r")

    def add(self, index: int, errors: ErrorTerms, margin: Array) -> None:
        """Take in a factor's errors, with a `margin` on those of its own means."""
        response = self._responses.pop(index, np.zeros((len(self._scale), 0)))
        effects = errors.features[:, : response.shape[1]] @ response.T
        effects[:, self._own[index]] += errors.parameters[:, : len(margin)]
        self._shares[index] = errors.bound(effects)
        self._shares[index, self._own[index]] += margin

    def combine(self, totals: Array, tolerance: float) -> tuple[Array, Array]:
        """Return each mean's error, and each factor's total at which all would be tolerable."""
        combined = np.sqrt(np.sum(self._shares**2, axis=0))
        shares = self._shares[:, combined > tolerance].max(axis=1, initial=0)
        excess = shares / tolerance * np.sqrt(len(totals))
        return combined, np.where(excess > 1, totals / excess, np.inf)


class _Sketched(_Solved):
    """The same from two solves in all, whatever the number of factors and their ranks."""

    def _prepare(self, point: DualPoint) -> None:
        self._rng, self._runs = np.random.default_rng(0), coordinate_runs(factor_moments(point)[0])
        self._pulls = np.zeros((self._runs[-1].stop, SKETCH))
        if self._curvature is not None:  # H⁻¹ times a vector of covariance H has covariance H⁻¹
            noise, shift = (random_signs(self._rng, size) for size in self._curvature.matrix.shape)
            solution = self._curvature.solve(self._noise * noise, shift)[0]
            self._pulls = np.vstack([design.T @ solution for design in self._designs])
        # Drawn apart from `add`'s, or one factor's new cells would change the norms of all later
        # ones, and among thousands a few would fall short by chance in every round.
        self._directions = random_signs(self._rng, len(self._pulls))
        self._causes = np.zeros((len(self._pulls), 2 * SKETCH))
        self._effects = np.zeros((len(self._scale), 2 * SKETCH))
        self._margins = np.zeros(len(self._scale))

    def whitener(self, index: int, spread: float) -> Array:
        run = self._runs[index]
        return (self._pulls[run] + self._directions[run] / spread).T

    def add(self, index: int, errors: ErrorTerms, margin: Array) -> None:
        # The first half of the columns measures the signed sums, and the second the scatter.
        signs, causes = (
            random_signs(self._rng, len(errors.mass) + 1),
            self._causes[self._runs[index]],
        )
        mixing = np.hstack([np.tile(signs[0], (len(errors.mass), 1)), errors.coverage * signs[1:]])
        causes[:] = errors.features[:, : len(causes)].T @ mixing
        self._effects[self._own[index]] = errors.parameters[:, : len(margin)].T @ mixing
        self._margins[self._own[index]] = margin

    def combine(self, totals: Array, tolerance: float) -> tuple[Array, Array]:
        effects = self._effects
        if self._curvature is not None:
            ends = np.cumsum([design.shape[1] for design in self._designs])[:-1]
            for some in chunks(2 * SKETCH, len(self._noise), _SOLVED_NUMBERS):
                pairs = zip(self._designs, np.split(self._causes[:, some], ends), strict=True)
                rhs: Matrix = sum(design @ causes for design, causes in pairs)
                effects[:, some] += self._shifts(self._curvature.solve(rhs)[1])
        lengths = np.linalg.norm(effects.reshape(len(effects), 2, SKETCH), axis=2)
        combined = lengths.sum(axis=1) + self._margins
        # The shares are not known apart. A mean's own factor is blamed, and those that err most.
        excess, own = combined.max() / tolerance, [combined[at].max() for at in self._own]
        blamed = (np.array(own) > tolerance) & (totals > _BLAMELESS * totals.max())
        limits = np.where(blamed, totals * tolerance / own, np.inf)
        return combined, np.minimum(limits, totals.max() / excess if excess > 1 else np.inf)


def _rounding(integrator: Integrator, focus: Focus) -> float:
    """Return the error that rounding, in the exponent and in φ, puts in any rule."""
    varying = np.abs(focus.eta) @ np.abs(focus.mean)
    size = varying + np.abs(focus.multipliers * integrator.integrand.baseline).sum()
    return float(_ROUNDING * size) + integrator.rounding(focus)
