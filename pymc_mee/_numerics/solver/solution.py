"""The solution of a problem: P*, Q* and the curvature of the dual there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.curvature import Curvature
from pymc_mee._numerics.laws.base import Tilted
from pymc_mee._numerics.laws.expansion import expanded_at, expansions
from pymc_mee._numerics.problem import Problem
from pymc_mee._numerics.solver.ensemble import Ensemble
from pymc_mee._utils.typing import Array, Matrix

LEAST_SPARE = 1e-12  # of 1 − h: keeps the residual of a row that is fully absorbed finite


def left_out_shift(tilt: Array, variance: Array, leverage: Array | float) -> Array:
    """Return η·Var(ξ)·h / (1 − h): to first order, how a row's E[φ] moves if it is left out."""
    return tilt * variance * leverage / np.maximum(1 - leverage, LEAST_SPARE)


class BlockCurvature(NamedTuple):
    """One block's Hessian, and what links it to the parameters."""

    rows: Array
    parameters: Array
    hessian: Curvature
    loadings: Sequence[Matrix]  # by term: root⁻¹ Cov(s, θ)


@dataclass(frozen=True)
class DualCurvature:
    """∇²D on the balances that bind; dropped rows and slack inequalities give zeros.

    ∂λ/∂y is minus its inverse.
    """

    blocks: Sequence[BlockCurvature]
    n_rows: int

    def solve(self, rhs: Array) -> Array:
        """Return (∇²D)⁻¹ rhs, for a vector or for columns."""
        columns = np.reshape(rhs, (self.n_rows, -1))
        solution = np.zeros(columns.shape)
        for block in self.blocks:
            solution[block.rows] = block.hessian.solve(columns[block.rows].astype(float))[0]
        return solution.reshape(np.shape(rhs))

    def times(self, vectors: Array) -> Array:
        """Return ∇²D vectors."""
        columns = np.reshape(vectors, (self.n_rows, -1))
        product = np.zeros(columns.shape)
        for block in self.blocks:
            product[block.rows] = block.hessian.times(columns[block.rows])
        return product.reshape(np.shape(vectors))

    def leverage(self) -> Array:
        """Return h = 1 − d·diag((∇²D)⁻¹)."""
        leverage = np.zeros(self.n_rows)
        for block in self.blocks:
            leverage[block.rows] = block.hessian.leverage()
        return leverage

    def log_det(self) -> float:
        return sum(block.hessian.log_det() for block in self.blocks)


@dataclass(frozen=True)
class Solution:
    """The densities of least divergence that meet a problem's balances.

    The likelihoods of `problem` are expanded about `fitted`.
    """

    problem: Problem
    ensemble: Ensemble
    curvature: DualCurvature
    residual: float  # the largest error of a balance, in noise sds or, if exact, in `Dual.unit`
    iterations: int

    def __post_init__(self) -> None:
        if expansions(self.problem.noise):
            noise = expanded_at(self.problem.noise, self.fitted)
            object.__setattr__(self, "problem", replace(self.problem, noise=noise))

    @property
    def multipliers(self) -> Array:
        return self.ensemble.multipliers

    @property
    def fitted(self) -> Array:
        return self.ensemble.fitted

    @property
    def mean(self) -> Array:
        return self.ensemble.mean

    @property
    def sd(self) -> Array:
        return self.ensemble.sd

    @property
    def mean_error(self) -> Array:
        return self.ensemble.mean_error

    def _per_weight(self, values: Array) -> Array:
        weights = self.problem.weights
        return values / np.where(weights > 0, weights, 1)

    @cached_property
    def noise_tilt(self) -> Array:
        """Q* is the noise law under this tilt."""
        return self._per_weight(self.multipliers)

    @cached_property
    def _noise(self) -> Tilted:
        return self.problem.noise.tilt(self.noise_tilt)

    @cached_property
    def noise_mean(self) -> Array:
        """E[ξ]; for an inequality, observed − E[φ]."""
        problem, noise = self.problem, self.problem.noise
        one_sided = (noise.scale == 0) & (noise.lower < noise.upper) & (problem.weights > 0)
        return np.where(one_sided, problem.observed - self.fitted, noise.center + self._noise.mean)

    @cached_property
    def noise_variance(self) -> Array:
        """The diagonal that the noise adds to ∇²D: its variance over the row's weight."""
        return self._per_weight(self._noise.variance)

    @cached_property
    def leverage(self) -> Array:
        """h, the share of a change in each observation that its own E[φ] follows."""
        return self.curvature.leverage()

    @cached_property
    def noise_divergence(self) -> Array:
        """KL(Q* ‖ q₀) by row; for a likelihood, half the deviance."""
        divergence = -self.noise_tilt * self._noise.mean - self._noise.log_mgf
        for rows, law in expansions(self.problem.noise):
            divergence[rows] = np.where(self.problem.weights[rows] > 0, law.loss.value, 0)
        return divergence

    @cached_property
    def divergence(self) -> float:
        return self.ensemble.divergence + max(float(self.noise_divergence.sum()), 0.0)

    @property
    def objective(self) -> float:
        """The divergence that was minimised, in which each row has its weight."""
        return self.ensemble.divergence + float(self.problem.weights @ self.noise_divergence)

    @cached_property
    def entropy(self) -> float:
        """The entropy of the uniform laws, less the divergence."""
        noise = self.problem.noise.log_volume @ (self.problem.weights > 0)
        return float(self.ensemble.log_volume + noise - self.divergence)

    def state(self) -> dict[str, Array]:
        return self.ensemble.state()
