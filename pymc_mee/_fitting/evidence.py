"""The evidence p(y | scales) of a model that is linear, or is replaced by its tangent.

Under Normal laws it is exact: with H = X S Xᵀ + D the covariance of the residuals r = y − E₀[y],
−2 log p = rᵀH⁻¹r + log det H. Under other laws the saddlepoint approximation takes its place,
with twice the least divergence for the first term and the dual's Hessian for H. Under a likelihood
that is Laplace's approximation. A nonlinear curve is linearised at its penalised least-squares fit,
as by Lindstrom and Bates (1990).
"""

from functools import cached_property

import numpy as np

from pymc_mee._fitting.least_squares import LeastSquares
from pymc_mee._fitting.record import Solver
from pymc_mee._fitting.rescaling import Rescaling
from pymc_mee._fitting.spread_prior import SpreadPrior
from pymc_mee._fitting.sufficient import SufficientRows, is_worth_reducing
from pymc_mee._fitting.tangent import Coordinates, Tangent, linear_tangent, ridge
from pymc_mee._model.description import Description
from pymc_mee._numerics.laws import Law
from pymc_mee._numerics.laws.expansion import (
    advance,
    expansions,
)
from pymc_mee._numerics.problem import Curve, Problem
from pymc_mee._numerics.solver import Solution
from pymc_mee._utils.errors import InfeasibleError, ModelError
from pymc_mee._utils.typing import Array

_LENT = 1e-5  # the sd lent to an exact balance, as a share of its curve's spread under the priors
_MOST_REWEIGHTINGS, _REWEIGHTED = 50, 1e-3  # and the error of the working responses, in sds


class Evidence:
    """The log evidence at points of a `ScaleSpace`, up to a constant."""

    def __init__(self, description: Description, solver: Solver) -> None:
        self.description, self.solver = description, solver
        self.rescaling = Rescaling(description)
        self.log_prior = SpreadPrior(self.rescaling)
        self.is_linear = not self.rescaling.reference.factors
        self.anchor = np.zeros(0)  # the least-squares fit, in `Coordinates`
        self.use_saddlepoint = bool(description.likelihoods or description.instruments)
        self._anchor_ratio = np.ones(description.parameters.size)
        self._tangent = linear_tangent(self.rescaling.reference) if self.is_linear else None
        self._solution: Solution | None = None
        self._known: dict[tuple[bool, bytes], float] = {}

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether the saddlepoint would add nothing to the Normal laws of the same variances."""
        if self.description.likelihoods or self.description.instruments:
            return False
        rescaling = self.rescaling
        normal_noise = rescaling.noise(rescaling.start).is_normal
        if not self.is_linear:
            return bool(normal_noise[rescaling.noisy_rows].all())
        return bool(normal_noise.all() and rescaling.reference.linear.law.is_normal.all())

    def __call__(self, point: Array) -> float:
        """Return the log evidence, or −∞ where the scales are invalid or the data out of reach."""
        key = self.use_saddlepoint, point.tobytes()
        if key not in self._known:
            try:
                value = self._compute(point)
            except (InfeasibleError, ModelError, np.linalg.LinAlgError):
                value = -np.inf
            self._known[key] = value if np.isfinite(value) else -np.inf
        return self._known[key]

    def with_prior(self, points: Array) -> Array:
        """Return the log of evidence times prior, for each row of `points`."""
        prior = self.log_prior(points)
        pairs = zip(points, prior, strict=True)
        return np.array(
            [self(point) + own if np.isfinite(own) else -np.inf for point, own in pairs]
        )

    def linearize(self, point: Array, anchor: Array | None = None) -> None:
        """Move the tangent to the least-squares fit at these scales, or to a known `anchor`."""
        rescaling, curve = self.rescaling, self.rescaling.curve(point)
        coordinates = self._coordinates_at(curve, point)
        if anchor is None:
            anchor = self._best_fit(curve, coordinates, point)
        self.anchor, self._solution = anchor, None
        if rescaling.only_stretches:
            self._anchor_ratio = rescaling.ratio(point)
        self._tangent = coordinates.tangent(curve, anchor)
        self._known.clear()

    def _best_fit(self, curve: Curve, coordinates: Coordinates, point: Array) -> Array:
        """Return the penalised least-squares fit, reweighted until it suits any likelihoods."""
        description, anchor = self.description, None
        noise = description.noise(self.rescaling.space.scales(point))
        if len(self.anchor):
            anchor = np.clip(self._same_effects(point), coordinates.lower, coordinates.upper)
        for _ in range(_MOST_REWEIGHTINGS):
            fit = LeastSquares(curve, coordinates, *self._data(noise))
            start = fit.search(description.random_effects) if anchor is None else anchor
            anchor = fit.descend(start[None])[0][0]
            if not description.likelihoods:
                break
            [values], _ = coordinates.linearized(curve, anchor[None])
            noise, error = advance(noise, values, description.weights)
            if error < _REWEIGHTED:
                break
        assert anchor is not None
        return anchor

    @cached_property
    def _coordinates(self) -> Coordinates:
        return self._coordinates_of(self.rescaling.reference, self.rescaling.start)

    def _coordinates_at(self, curve: Curve, point: Array) -> Coordinates:
        return self._coordinates_of(curve, point) if self.rescaling.in_priors else self._coordinates

    def _coordinates_of(self, curve: Curve, point: Array) -> Coordinates:
        prior = self.description.prior(self.rescaling.space.scales(point))
        return Coordinates(curve, prior, self.description.random_effects)

    def _anchor_values(self, point: Array) -> Array:
        """Return θ at the least-squares fit."""
        curve = self.rescaling.curve(point)
        coordinates, theta = self._coordinates_at(curve, point), np.empty(curve.n_parameters)
        anchor = np.clip(self._same_effects(point), coordinates.lower, coordinates.upper)
        coordinates.write(curve, anchor, theta)
        return theta

    def _ratio(self, point: Array) -> Array:
        return self.rescaling.ratio(point) / self._anchor_ratio

    def _same_effects(self, point: Array) -> Array:
        """Return the coordinates that give the anchor's curve under other scales."""
        if not self.rescaling.only_stretches or self._tangent is None:
            return self.anchor
        center, ratio = self._tangent.center, self._ratio(point)[self._tangent.parameters]
        return np.where(ratio == 1, self.anchor, (self.anchor + center) / ratio - center)

    def _tangent_at(self, point: Array) -> Tangent:
        if self.rescaling.only_stretches and self._tangent is not None:
            return self._tangent.stretched(self._ratio(point))
        curve = self.rescaling.curve(point)
        if self.is_linear:
            return linear_tangent(curve)
        coordinates = self._coordinates_at(curve, point)
        return coordinates.tangent(
            curve, np.clip(self.anchor, coordinates.lower, coordinates.upper)
        )

    @cached_property
    def _lent(self) -> Array:
        curve = self.rescaling.reference
        if self.is_linear:
            tangent = linear_tangent(curve)
        else:
            tangent = self._coordinates.tangent(curve, self._coordinates.off_centre)
        spread = np.sqrt(tangent.design**2 @ tangent.scale**2)
        return np.where(spread > 0, _LENT * spread, np.inf)

    def _data(self, noise: Law) -> tuple[Array, Array]:
        """Return what the curve should match, and how closely. Inequalities are left out."""
        observed, sd = self.description.targets, np.array(noise.scale)
        for rows, law in expansions(noise):
            sd[rows] = law.sd
        if not sd.all():
            sd = np.where(sd > 0, sd, np.where(noise.lower < noise.upper, np.inf, self._lent))
        return observed - noise.center, np.where(
            np.isnan(observed), np.inf, sd / np.sqrt(self.description.weights)
        )

    @cached_property
    def _sufficient(self) -> SufficientRows | None:
        """The few rows that stand for a tall linear model with one σ for all its Normal noise."""
        description, rescaling = self.description, self.rescaling
        if description.likelihoods or description.instruments:
            return None
        curve, weights = rescaling.reference, description.weights
        if not (self.is_linear and is_worth_reducing(curve, weights) and rescaling.only_stretches):
            return None
        noise, count = rescaling.noise(rescaling.start), np.sum(~np.isnan(description.observed))
        if not noise.is_normal.all() or any(0 < len(rows) < count for rows in rescaling.rows):
            return None
        return SufficientRows(curve, description.targets, noise, weights)

    def _compute(self, point: Array) -> float:
        rescaling, few = self.rescaling, self._sufficient
        if few and (reduced := few.at(rescaling.noise(point), rescaling.ratio(point))):
            problem, rest = reduced
            if self.use_saddlepoint:
                return rest + self._solve_from_last(problem)[1]
            tangent = linear_tangent(problem.curve)
            return rest + _gaussian(tangent, problem.observed, problem.noise.scale)
        if self.use_saddlepoint:
            return self._saddlepoint(point)
        return _gaussian(self._tangent_at(point), *self._data(rescaling.noise(point)))

    def _solve_from_last(self, problem: Problem) -> tuple[Solution, float]:
        """Return the solution, and the saddlepoint's log evidence under additive noise."""
        self._solution = solution = self.solver(problem, start=self._solution, diagnose=False)
        return solution, -solution.objective - solution.curvature.log_det() / 2

    def _saddlepoint(self, point: Array) -> float:
        curve: Curve
        if self.is_linear:
            curve = self.rescaling.curve(point)
        else:
            curve = self._tangent_at(point).as_curve(self.description.parameters.label)
        problem = self.description.problem(self.rescaling.space.scales(point), curve=curve)
        solution, value = self._solve_from_last(problem)
        for rows, law in expansions(solution.problem.noise):
            # The likelihood's own constant replaces that of its Normal expansion.
            weights, variance = problem.weights[rows], solution.noise_variance[rows]
            value += np.sum(
                weights * law.outcome.log_peak() + np.log(variance) / 2, where=weights > 0
            )
        for name, own in self.description.instruments.items():
            # Few moments say little about the noise. The residuals that they leave out say more.
            theta = solution.mean if self.is_linear else self._anchor_values(point)
            scales = self.rescaling.space.scales(point)
            residuals, sd = self.description.instrumented_residuals(name, theta, scales)
            if sd.all():
                left = (residuals - own.basis @ (residuals @ own.basis)) / sd
                value -= left @ left / 2 + (len(sd) - own.size) * np.log(sd).mean()
        return value


def _gaussian(tangent: Tangent, target: Array, sd: Array) -> float:
    """Return the log evidence under Normal laws."""
    used, covariance = np.isfinite(sd), ridge(tangent.design, tangent.scale, sd)
    pulls, effects = covariance.solve(np.where(used, target - tangent.baseline, 0)[:, None])
    distance = np.sum(effects**2) + np.sum((pulls[used, 0] * sd[used]) ** 2)
    return -(distance + covariance.log_det()) / 2
