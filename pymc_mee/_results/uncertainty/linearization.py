"""The estimate as a linear function of the noise and of the truth's distance from it.

Near the estimate the model is y = X δ + ξ, with X = ∂φ/∂θ, Cov(δ) = S and Var(ξ) = D, the variance
of Q*. Its gain is K = S Xᵀ (X S Xᵀ + D)⁻¹, as in a Kalman filter. In a linear block, with S the
covariance of P*, that is J = ∂estimate/∂y.

In a nonlinear block S is the prior's covariance, and the estimate is a least-squares fit to E[φ],
which can also follow the data in directions that no single curve has. That adds a term:

    J = K + K₀ H (I − X K),

where H = ∂E[φ]/∂y, and K₀ is the gain under the stated noise. It vanishes where K₀ = K.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_mee._fitting.record import Estimation
from pymc_mee._numerics.dual.curvature import DRAW, STEP, Curvature
from pymc_mee._results.estimate.nearest import PointEstimate
from pymc_mee._results.response import fitted_response, noise_root
from pymc_mee._results.uncertainty.prior_root import prior_root
from pymc_mee._utils.matrices import best_storage, chunks, dense
from pymc_mee._utils.operators import written_out
from pymc_mee._utils.typing import Array, Matrix

_LEAST_NOISE = 1e-14  # of the stated sd; keeps the weight of a saturated row finite
_MET = 1e-3  # of an exact balance's spread under P*: far more than the search for a curve leaves
_SAME_NOISE = 1e-9  # relative: variances that differ only by rounding, and can share their factors


class Response(NamedTuple):
    """How k functions of the estimate move, with a column for each."""

    noise: Array  # (r, k), with each observation: Jᵀ
    gap: Array | None  # (r, k), with E[φ] − φ(estimate): K₀ᵀ
    prior: Array  # (n, k), with the truth in its own sds: the root of S times (I − J X)ᵀ


class Linearization:
    """The linear Gaussian model around an estimate. It leaves inequalities out."""

    def __init__(self, estimation: Estimation, estimate: PointEstimate) -> None:
        self.solution = solution = estimation.solution
        problem, noise = solution.problem, solution.problem.noise
        self.estimate = estimate
        self._weight = estimation.weight
        self.exact = (problem.weights > 0) & (noise.lower == noise.upper)
        self.used = problem.noisy | self.exact
        self.binding = ~self.used & (solution.multipliers != 0)
        self.curved = np.zeros(len(self.used), bool)  # the rows of nonlinear blocks
        for block in estimate.searched:
            self.curved[block.rows] = True

    @cached_property
    def design(self) -> Matrix:
        """X, with zeros where the curve has no slope to give."""
        linear, curve = self.solution.problem.curve.linear, self.estimate.curve
        if curve is None:
            return linear.design
        design = curve.jacobian(np.nan_to_num(self.estimate.theta))
        if not np.isfinite(design.sum()):
            design = design.copy()
            np.nan_to_num(design.data if sparse.issparse(design) else design, False, 0, 0, 0)
        return design

    @cached_property
    def values(self) -> Array:
        """φ at the estimate."""
        if self.estimate.curve is None or not self.estimate.searched:
            return self.solution.fitted
        return self.estimate.curve(np.nan_to_num(self.estimate.theta)[None])[0]

    @cached_property
    def gap(self) -> Array:
        """E[φ] − φ(estimate) on the measured rows."""
        counts = self.curved & self.solution.problem.noisy
        return np.where(counts, self.solution.fitted - self.values, 0)

    @cached_property
    def in_unmet_balances(self) -> Array:
        """Whether each entry of θ bends an exact balance that only a mixture of curves meets."""
        solution, problem = self.solution, self.solution.problem
        flags = np.zeros(len(self.estimate.theta), bool)
        if (unmet := self.exact & self.curved).any():
            miss = np.abs(problem.observed - problem.noise.center - self.values)
            unmet &= miss > _MET * (abs(self.design) @ np.nan_to_num(solution.sd, posinf=0))
            for factor in problem.curve.factors:
                flags[factor.nonlinear] = flags[factor.affine] = unmet[factor.rows].any()
        return flags

    @cached_property
    def root(self) -> Matrix:
        """A sparse square root of S."""
        return prior_root(self.solution, self.estimate, self.design)

    @cached_property
    def prior_factor(self) -> float:
        """The truth's spread over the root of S: 1, unless the data chose the entropy's weight.

        Its square is then 1 / α. As the rules smooth more than the evidence does, it is raised to
        the spread that the fitted directions show (MacKay): intervals otherwise cover 40 to 75%.
        """
        if not self._weight.rule:
            return 1.0
        fitted = max(self.used.sum() - self.spare.sum(), 1)
        return np.sqrt(max(self._weight.noise, 2 * self.solution.ensemble.divergence / fitted))

    @cached_property
    def noise_root(self) -> Matrix:
        """A sparse square root of D."""
        return noise_root(self.solution)

    def _curvature(self, variance: Array) -> Curvature:
        """Return X S Xᵀ + D, for these variances of the independent rows."""
        noise, root = self.solution.problem.noise, self.root
        matrix, scale = self.design, root.diagonal()
        if root.count_nonzero() > np.count_nonzero(scale):
            matrix, scale = matrix @ root, np.ones(len(scale))
        diagonal, hard = np.maximum(variance, (_LEAST_NOISE * noise.scale) ** 2), noise.scale == 0
        if (coupled := noise.grouped).size:
            diagonal[coupled], hard[coupled] = 0, True
            matrix = sparse.coo_array(written_out(matrix))
            matrix = sparse.hstack([matrix, self.noise_root[:, coupled]])
            scale = np.append(scale, np.ones(len(coupled)))
        diagonal[~self.used] = np.inf
        unit, exact = np.array(noise.scale), np.flatnonzero(noise.scale == 0)
        matrix = best_storage(matrix)
        spread = np.sqrt(matrix[exact] ** 2 @ scale**2)
        unit[exact] = np.where(spread > 0, spread, 1)
        return Curvature.of(matrix, scale, diagonal, hard, unit)

    @cached_property
    def _tilted(self) -> Curvature:
        return self._curvature(self.solution.noise_variance)

    @cached_property
    def _stated(self) -> Curvature:
        """The same under the stated noise, where a curve is fitted to E[φ]."""
        problem, tilted = self.solution.problem, self.solution.noise_variance
        rows = np.flatnonzero(self.curved & problem.noisy)
        variance = tilted.copy()
        variance[rows] = problem.noise.scale[rows] ** 2 / problem.weights[rows]
        return (
            self._tilted
            if np.allclose(variance, tilted, _SAME_NOISE, 0)
            else self._curvature(variance)
        )

    @cached_property
    def leverage(self) -> Array:
        """The diagonal of X K."""
        return self._tilted.leverage()

    @cached_property
    def stated_leverage(self) -> Array:
        """The diagonal of X K₀."""
        return self.leverage if self._stated is self._tilted else self._stated.leverage()

    @cached_property
    def spare(self) -> Array:
        """Each row's share of the residual degrees of freedom."""
        problem = self.solution.problem
        spare = np.where(problem.noisy, 1 - self.stated_leverage, 0)
        if (coupled := np.intersect1d(problem.noise.grouped, np.flatnonzero(self.used))).size:
            # Only the sum over correlated rows has a meaning: the trace of D (X S Xᵀ + D)⁻¹.
            root, total = self.noise_root[:, problem.noise.grouped].tocsc(), 0.0
            for chunk in chunks(root.shape[1], len(spare)):
                columns = root[:, chunk].toarray()
                total += np.sum(columns * self._stated.solve(columns)[0])
            spare[coupled] = total / len(coupled)
        return spare

    def _pull_back(self, curvature: Curvature, slopes: Array) -> tuple[Array, Array]:
        """Return Kᵀ slopes, and the root of S times what that misses of them."""
        size = self.root.shape[1]
        shift = np.zeros((len(curvature.scale), slopes.shape[1]))
        shift[:size] = self.root.T @ slopes
        response, inner = curvature.solve(np.zeros((len(self.used), slopes.shape[1])), shift)
        return response, -self.prior_factor * inner[:size]

    @np.errstate(all="ignore")
    def response(self, slopes: Matrix) -> Response:
        """Return how ``slopes @ estimate`` moves."""
        slopes = dense(slopes).T
        if self._stated is self._tilted:
            noise, prior = self._pull_back(self._tilted, slopes)
            return Response(noise, noise if self.curved.any() else None, prior)
        gap = self._pull_back(self._stated, slopes)[0] * self.curved[:, None]
        mixed = fitted_response(self.solution, gap.T).T
        noise, prior = self._pull_back(self._tilted, slopes - self.design.T @ mixed)
        return Response(noise + mixed, gap, prior)

    def _push(
        self, curvature: Curvature, data: Array, prior: Array | None = None, within: float = DRAW
    ) -> Array:
        """Return K data + (I − K X) root prior."""
        size = self.root.shape[1]
        shift = np.zeros((len(curvature.scale), data.shape[1]))
        if prior is not None:
            shift[:size] = -self.prior_factor * prior
        return self.root @ curvature.within(within).solve(data, shift)[1][:size]

    @cached_property
    def prior_pull(self) -> Array:
        """How far the prior holds a linear model's estimate from the data: (I − K X) S η."""
        ensemble = self.solution.ensemble
        if ensemble.factors:
            return np.zeros(len(self.estimate.theta))
        tilt = self.root.T @ ensemble.linear_tilt[:, None] / self.prior_factor
        return self._push(self._tilted, np.zeros((len(self.used), 1)), tilt)[:, 0]

    def step(self, change: Array) -> Array:
        """Return K₀ change: the Gauss-Newton step that moves the curve by each column."""
        return self._push(self._stated, change, within=STEP)

    @np.errstate(all="ignore")
    def error(self, noise: Array, gap: Array, prior: Array) -> Array:
        """Return the estimate's error for columns of its causes: the adjoint of `response`."""
        if self._stated is self._tilted:
            return self._push(self._tilted, noise + gap, prior)
        error = self._push(self._tilted, noise, prior)
        left = (noise - self.design @ error) * self.used[:, None]
        followed = left - self.noise_root @ (
            self.noise_root.T @ self.solution.curvature.solve(left)
        )
        return error + self.step((followed + gap) * self.curved[:, None])
