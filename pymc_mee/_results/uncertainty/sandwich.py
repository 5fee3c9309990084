"""The sampling error of linear functions of the estimate, and whether it can be trusted."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.traversal import sources
from pymc_mee._results.estimate.nearest import PointEstimate
from pymc_mee._results.response import noise_root
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.typing import Array, Matrix

TOO_FEW = "too few observations"
UNIDENTIFIED = "not identified"
PRIOR_DOMINATED = "prior-dominated"
HELD = "held by an inequality"

_CHUNK_NUMBERS = 2**22
_ABSORBED = 0.99  # the leverage from which a row's residual says nothing about its noise
_MOST_BIAS = 0.6  # in standard errors; a 95% interval then still covers 90%
_UNIDENTIFIED_BIAS = 30
_MOST_DOF = 1e9
_ROUNDING = 1e-6  # of the ensemble's spread


class Spread(NamedTuple):
    """Roots of two covariances of k functions, with k rows each, and a verdict on each."""

    measured: Array  # from the residuals
    nominal: Array  # if the noise had the variance of Q*
    dof: Array  # about how many residuals the measured one rests on
    notes: Array  # why the measured one is not to be trusted, or ""


class Sandwich:
    """Each observation's effect on the estimate, times its leave-one-out pull λ·d / (1 − h).

    Latents whose scale was fitted are random effects: what they leak into the estimate is sampling
    error. What any other prior leaks is bias, which no residual can measure.
    """

    def __init__(self, estimation: Estimation, nearest: PointEstimate) -> None:
        self._estimation, self._nearest, self._solution = estimation, nearest, estimation.solution
        problem, description = self._solution.problem, estimation.description
        used, noise = problem.weights > 0, problem.noise
        self._noisy = problem.noisy
        self._exact = used & (noise.lower == noise.upper)
        self._binding = ~self._noisy & ~self._exact & (self._solution.multipliers != 0)
        scales = {scale.rv for scale in description.scales.values()}
        spreads = {name: description.spreads.get(x.rv) for name, x in description.latents.items()}
        self._random = description.parameters.join(
            {k: x is not None and not scales.isdisjoint(sources([x])) for k, x in spreads.items()}
        ).astype(bool)

    @cached_property
    def _design(self) -> Matrix:
        """∂φ/∂θ at the estimate, with zeros on the rows that are missing."""
        estimation, problem = self._estimation, self._solution.problem
        linear = problem.curve.linear
        if np.array_equal(linear.parameters, np.arange(problem.curve.n_parameters)):
            design = linear.design
        else:
            function = estimation.description.trace_curve(estimation.scales)
            design = function.jacobian(np.nan_to_num(self._nearest.theta))
        if not np.isfinite(design.sum()):
            design = design.copy()
            np.nan_to_num(design.data if sparse.issparse(design) else design, False, 0, 0, 0)
        return design

    @cached_property
    def spare(self) -> int:
        """How many more balances there are than parameters that they must determine."""
        influential = (self._solution.problem.weights > 0) @ (self._design != 0)
        spare = np.sum(self._noisy | self._exact) - np.sum((influential != 0) & ~self._random)
        return int(min(spare, self._noisy.sum()))

    @cached_property
    def _roots(self) -> tuple[Matrix, Matrix, Array, Array]:
        """Roots of the measured and nominal noise covariance; the measured and absorbed rows."""
        solution = self._solution
        leverage, nominal = solution.leverage, noise_root(solution)
        own = self._noisy.copy()
        own[solution.problem.noise.grouped] = False
        absorbed = own & (leverage > _ABSORBED)
        own &= ~absorbed
        pull = np.where(own, solution.left_out_pull, 0)
        # Correlated and absorbed rows have no residual of their own, and keep their stated noise.
        stated = sparse.diags_array(np.sqrt(solution.problem.weights) * ~own) @ nominal
        return sparse.diags_array(pull) + stated, nominal, own, absorbed

    def chunks(self, count: int) -> Iterator[slice]:
        """Part `count` functions into batches whose responses fit in memory."""
        return chunks(count, len(self._solution.fitted) + len(self._random), _CHUNK_NUMBERS)

    def draw_effects(self, slopes: Matrix, count: int, rng: np.random.Generator) -> Array:
        """Draw the errors in ``slopes @ estimate`` that other random effects would have caused."""
        errors = np.zeros((count, slopes.shape[0]))
        if self._random.any():
            effects = rng.normal(size=(count, self._random.sum()))
            effects *= self._solution.ensemble.sd[self._random]
            for chunk in self.chunks(slopes.shape[0]):
                leak = slopes[chunk] - self._nearest.jacobian(slopes[chunk]) @ self._design
                errors[:, chunk] = effects @ leak[:, self._random].T
        return errors

    @np.errstate(all="ignore")
    def spread(self, slopes: Matrix) -> Spread:
        """Return the spread of ``slopes @ estimate``."""
        ensemble = self._solution.ensemble
        response = self._nearest.jacobian(slopes)
        pulls, noise, own, absorbed = self._roots
        measured, nominal = response @ pulls, response @ noise
        leak = slopes - response @ self._design
        pull = nominal @ (noise.T @ self._solution.multipliers)
        if self._random.any():
            effects = (leak * ensemble.sd)[:, self._random]
            measured, nominal = np.hstack([measured, effects]), np.hstack([nominal, effects])
            pull -= leak @ (
                self._random * (self._solution.multipliers @ self._design) * ensemble.sd**2
            )
            leak *= ~self._random

        variance, error = np.einsum("kt,kt->k", nominal, nominal), np.linalg.norm(measured, axis=1)
        largest = np.maximum(np.sqrt(variance), error)
        floor = _ROUNDING * np.sqrt(ensemble.covariance_of(slopes))
        # The residuals show the prior's pull, except along what the data hardly resolve.
        unseen = np.sqrt(np.abs(ensemble.covariance_of(leak)))
        if (doubtful := unseen > _MOST_BIAS * largest + floor).any():
            left = leak[doubtful] - self._nearest.jacobian(leak[doubtful]) @ self._design
            unseen[doubtful] = np.sqrt(np.abs(ensemble.covariance_of(left * ~self._random)))
        binding = np.flatnonzero(self._binding)
        held = np.abs(response[:, binding]) @ (abs(self._design[binding]) @ ensemble.sd)
        notes = np.select(
            [
                ~(unseen <= _UNIDENTIFIED_BIAS * largest + floor),
                (unseen > _MOST_BIAS * largest + floor) | (abs(pull) > _MOST_BIAS * error + floor),
                np.sum(nominal[:, np.flatnonzero(absorbed)] ** 2, axis=1) > variance / 2 + floor**2,
                (error < floor) & (held > 1e3 * floor),
            ],
            [UNIDENTIFIED, PRIOR_DOMINATED, TOO_FEW, HELD],
            "",
        )
        # Satterthwaite's count, doubled because leave-one-out pulls already err on the wide side.
        shares = nominal[:, np.flatnonzero(own)] ** 2 / variance[:, None]
        dof = np.fmin(2 / np.einsum("kt,kt->k", shares, shares), _MOST_DOF)
        return Spread(measured, nominal, dof, notes)
