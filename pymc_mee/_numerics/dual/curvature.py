"""Solves with the dual's Hessian, H = F Fᵀ + diag(d), in the smaller of its two dimensions.

F Fᵀ is Cov(φ) and d is the noise's variance. With more rows than columns, the Woodbury identity
turns H⁻¹ into a ridge regression on F. Exact balances, whose d is 0, remain as a Schur complement.
Where F is an operator, conjugate gradients need only its products.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special
from scipy.optimize import brentq

from pymc_mee._numerics.dual.factorizations import LEAST_SPREAD, Ridge, SemidefiniteGram
from pymc_mee._numerics.dual.iterative import Iteration, conjugate_gradients
from pymc_mee._numerics.dual.sparse_gram import SparseGram
from pymc_mee._utils.errors import ConvergenceError
from pymc_mee._utils.operators import Operator
from pymc_mee._utils.typing import Array, Matrix

_SPARSE_FLOOR = 1e-10  # the variance lent to an exact balance, as a share of its row's
_FILLED = 10  # a Gram matrix that takes this many times the products of the other is avoided

# Residuals of an iterative solve, relative to its right-hand side
STEP, DRAW, _PRECISE = 0.1, 0.01, 1e-6
_QUADRATURE = _PRECISE**0.75  # looser, as a log determinant errs by about the residual's square
_EXACT_UNIT = 1e-4  # the variance, as a share of its row's, that is the unit of an exact balance
_MOST_ITERATIONS, _BEFORE_FACTORS = 5000, 1000
_ROWS_PER_ITERATION = 8  # of a thin matrix, whose factors cost about that many iterations
_MANY = 16  # right-hand sides or exact balances, for which factors are quicker if they can be had
_TINY, _EDGE = 1e-300, 1e-12  # keep a logarithm finite, and a mean leverage off 0 and 1
_SURE = 50  # log odds past which a leverage is nearer than `_EDGE` to 0 or 1
_PROBED_ROWS, _FEWEST_PROBES, _MOST_PROBES = 2**17, 2, 16  # a trace errs as 1 / √(rows × probes)


@dataclass
class Curvature(ABC):
    """H for F = matrix · diag(scale). A row with infinite d is left out, and solves to 0."""

    matrix: Matrix
    scale: Array
    diagonal: Array
    hard: Array  # rows whose d is zero or next to it
    unit: Array  # each row's natural size

    @staticmethod
    def of(matrix: Matrix, scale: Array, diagonal: Array, hard: Array, unit: Array) -> "Curvature":
        if isinstance(matrix, Operator):
            return OperatorCurvature(matrix, scale, diagonal, hard, unit)
        kind = SparseCurvature if sparse.issparse(matrix) else DenseCurvature
        return kind(matrix, scale, diagonal, hard, unit)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def within(self, tolerance: float) -> "Curvature":
        """Return the same H, whose solves may leave this relative residual if that saves work."""
        return self

    @abstractmethod
    def solve(
        self, rhs: Array, shift: Array | None = None, rounding: Array | None = None
    ) -> tuple[Array, Array]:
        """Return x = H⁻¹(rhs + F shift) and z = Fᵀx − shift, for columns of right-hand sides.

        Where H is singular, x is the shortest solution. Given the `rounding` of each row of `rhs`,
        a part of it that no x can meet gives an enormous x along the direction that proves so.
        """

    @abstractmethod
    def leverage(self) -> Array:
        """Return 1 − d·diag(H⁻¹), and 0 on rows that are left out."""

    @abstractmethod
    def log_det(self) -> float:
        """Return the log of the product of H's nonzero eigenvalues."""

    @property
    def row_variance(self) -> Array:
        """The diagonal of F Fᵀ."""
        if not isinstance(self.matrix, np.ndarray):
            return self.matrix**2 @ self.scale**2
        return np.einsum("ij,ij,j->i", self.matrix, self.matrix, self.scale**2)

    def times(self, columns: Array) -> Array:
        used = np.isfinite(self.diagonal)[:, None]
        inner = self.scale[:, None] ** 2 * (self.matrix.T @ (used * columns))
        return used * (self.matrix @ inner) + np.where(used, self.diagonal[:, None], 0) * columns


class DenseCurvature(Curvature):
    """Noisy rows are eliminated by a ridge regression when they outnumber F's columns."""

    @cached_property
    def _precision(self) -> Array:
        """1/d on the eliminated rows and 0 on the rest; empty if none is eliminated."""
        noisy = ~self.hard & np.isfinite(self.diagonal)
        if not 0 < len(self.scale) < np.count_nonzero(noisy):
            return np.zeros(0)
        return 1 / (
            np.where(self.hard, np.inf, self.diagonal) if self.hard.any() else self.diagonal
        )

    @cached_property
    def _ridge(self) -> Ridge | None:
        return Ridge.of(self.matrix, self.scale, self._precision) if self._precision.size else None

    @cached_property
    def _kept(self) -> Array:
        return np.flatnonzero(np.isfinite(self.diagonal) & (self._ridge is None or self.hard))

    @cached_property
    def _schur(self) -> SemidefiniteGram:
        root = self.matrix[self._kept]
        root *= self.scale
        if self._ridge is not None:
            root = self._ridge.whiten(root.T).T
        return SemidefiniteGram(root, self.diagonal[self._kept], self.unit[self._kept])

    def solve(
        self, rhs: Array, shift: Array | None = None, rounding: Array | None = None
    ) -> tuple[Array, Array]:
        solution, inner = self._solve_once(rhs, shift, rounding)
        if self._ridge is not None and self._ridge.is_stiff:
            # x carries the rounding of a huge right-hand side, which Fᵀ would magnify. z does not.
            gap = inner - self.scale[:, None] * (self.matrix.T @ solution)
            solution += self._solve_once(0 * rhs, gap if shift is None else gap + shift, None)[0]
        return solution, inner

    def _solve_once(
        self, rhs: Array, shift: Array | None, rounding: Array | None
    ) -> tuple[Array, Array]:
        ridge, kept = self._ridge, self._kept
        inner = np.zeros((len(self.scale), rhs.shape[1])) if shift is None else -shift
        if ridge is not None:
            inner = ridge.whiten(inner) + (ridge.project(rhs) if rhs.any() else 0)
        if kept.size:
            on_kept, pulled = self._schur.solve(
                rhs[kept] - self._schur.root @ inner, None if rounding is None else rounding[kept]
            )
            inner = inner + pulled
        solution, inner = (np.zeros(rhs.shape), inner) if ridge is None else ridge.back(rhs, inner)
        if kept.size:
            solution[kept] = on_kept
        return solution, inner

    def leverage(self) -> Array:
        leverage = np.zeros(len(self.diagonal))
        if self._ridge is not None:
            for rows, basis in self._ridge.basis_chunks():
                leverage[rows] = np.einsum("ij,ij->i", basis, basis)
                if self._kept.size:
                    pulled = self._schur.solve(self._schur.root @ basis.T)[1]
                    leverage[rows] -= np.einsum("ij,ji->i", basis, pulled)
        if self._kept.size:
            leverage[self._kept] = 1 - self.diagonal[self._kept] * self._schur.inverse_diagonal()
        return leverage

    def log_det(self) -> float:
        total = self._schur.log_det() if self._kept.size else 0.0
        if self._ridge is not None:
            total += self._ridge.log_det() - np.log(self._precision[self._precision > 0]).sum()
        return float(total)


class SparseCurvature(Curvature):
    """Normal equations of A = D^(−1/2) F. Exact balances are lent a trace of noise."""

    @cached_property
    def _row_weight(self) -> Array:
        spread = self.row_variance + (LEAST_SPREAD * self.unit) ** 2
        floor = np.where(self.hard, _SPARSE_FLOOR * spread, 0)
        return 1 / np.sqrt(np.maximum(self.diagonal, floor))

    @cached_property
    def _weighted(self) -> Matrix:
        # A copy's entries are scaled directly, since SciPy broadcasts by way of other formats.
        weighted = sparse.csr_array(self.matrix, dtype=float, copy=True)
        weighted.sum_duplicates()
        weighted.data *= np.repeat(self._row_weight, np.diff(weighted.indptr))
        weighted.data *= self.scale[weighted.indices]
        return weighted

    @cached_property
    def _by_columns(self) -> bool:
        """Whether to factor I + AᵀA: it is the smaller, or a shared column would fill the other."""
        weighted = self._weighted
        in_rows, in_columns = np.diff(weighted.indptr), np.bincount(weighted.indices)
        products = [np.square(counts, dtype=float).sum() for counts in (in_rows, in_columns)]
        return bool(weighted.shape[0] > weighted.shape[1] or products[1] > _FILLED * products[0])

    @cached_property
    def _gram(self) -> SparseGram:
        """I + AᵀA or I + AAᵀ."""
        return SparseGram(self._weighted if self._by_columns else self._weighted.T)

    def solve(
        self, rhs: Array, shift: Array | None = None, rounding: Array | None = None
    ) -> tuple[Array, Array]:
        weighted, inverse = self._weighted, self._gram.solve
        solution, offset = self._row_weight[:, None] * rhs, 0.0 if shift is None else shift
        if self._by_columns:
            inner = np.zeros((weighted.shape[1], rhs.shape[1]))
            for _ in range(2):  # x cancels on stiff rows; a second round restores its digits
                change = inverse(weighted.T @ solution - offset - inner)
                inner += change
                solution -= weighted @ change
        else:
            solution = inverse(solution if shift is None else solution + weighted @ shift)
            inner = weighted.T @ solution - offset
        return self._row_weight[:, None] * solution, inner

    def leverage(self) -> Array:
        if self._by_columns:
            leverage = self._gram.inverse_form(self._weighted)
        else:
            leverage = 1 - self._gram.inverse_form(sparse.eye_array(len(self.diagonal)))
        return np.where(self.diagonal == 0, 1.0, leverage)

    def log_det(self) -> float:
        return float(
            self._gram.log_det() - 2 * np.log(self._row_weight[self._row_weight > 0]).sum()
        )


@dataclass
class OperatorCurvature(Curvature):
    """Conjugate gradients on I + AAᵀ, for A = D^(−1/2) F, whose spectrum clusters at 1.

    Leverages and the determinant are estimated from random probes, which are always the same.
    """

    tolerance: float = _PRECISE
    precise: "OperatorCurvature | None" = None  # the original, which keeps any factors

    def within(self, tolerance: float) -> Curvature:
        return replace(self, tolerance=tolerance, precise=self.precise or self)

    @cached_property
    def _row_weight(self) -> Array:
        variance = self.diagonal.copy()
        if (rows := np.flatnonzero(self.hard)).size:
            spread = self.matrix[rows] ** 2 @ self.scale**2 + (LEAST_SPREAD * self.unit[rows]) ** 2
            variance[rows] = np.maximum(variance[rows], _EXACT_UNIT * spread)
        return 1 / np.sqrt(variance)

    @cached_property
    def _thin(self) -> Matrix:
        """The sparse matrix, unless it has taken entries in very small units for rounding."""
        if (thin := self.matrix.thin) is None:
            return None
        exact = self.matrix @ (x := self.scale * np.random.default_rng(0).random(len(self.scale)))
        return thin if abs(thin @ x - exact).max() <= _EDGE * abs(exact).max() else None

    @cached_property
    def _factored(self) -> Curvature:
        if self.precise is not None:
            return self.precise._factored
        matrix = self.matrix.written if self._thin is None else self._thin
        return Curvature.of(matrix, self.scale, self.diagonal, self.hard, self.unit)

    def _iterate(self, rhs: Array, allowed: float) -> Iteration:
        weight, variance, matrix = self._row_weight, self.scale**2, self.matrix
        hard = np.flatnonzero(self.hard)
        lacking = 1 - np.fmax(self.diagonal[hard] * weight[hard] ** 2, _SPARSE_FLOOR / _EXACT_UNIT)

        def times(vector: Array) -> Array:
            product = weight * matrix.forward(variance * matrix.adjoint(weight * vector))
            product += vector
            product[hard] -= lacking * vector[hard]
            return product

        most = _BEFORE_FACTORS if matrix.is_factorable else _MOST_ITERATIONS
        if matrix.is_thin_at_hand:
            most = min(most, max(_BEFORE_FACTORS, min(matrix.shape) // _ROWS_PER_ITERATION))
        run = conjugate_gradients(times, rhs, allowed, most)
        if not (run.converged or matrix.is_factorable) and self._thin is None:
            raise ConvergenceError(
                f"Conjugate gradients did not converge in {most:,} iterations: the noise is too "
                "small against the priors' spread for a model of this size. Check the noise, or "
                "use narrower priors, a smaller `entropy_weight` or a coarser grid."
            )
        return run

    def solve(
        self, rhs: Array, shift: Array | None = None, rounding: Array | None = None
    ) -> tuple[Array, Array]:
        is_many = max(rhs.shape[1], self.hard.sum()) > _MANY
        if self.matrix.is_band or (is_many and self.matrix.is_factorable):
            return self._factored.solve(rhs, shift, rounding)
        weight, scale = self._row_weight[:, None], self.scale[:, None]
        solution = weight * rhs
        sizes = np.linalg.norm(solution, axis=0)
        if shift is not None:  # A magnifies it, and the solve takes that back
            solution += weight * (self.matrix @ (scale * shift))
            sizes = np.hypot(sizes, np.linalg.norm(shift, axis=0))
        for column, size in zip(solution.T, sizes, strict=True):
            if not (run := self._iterate(column, self.tolerance * size)).converged:
                return self._factored.solve(rhs, shift, rounding)
            column[:] = run.solution
        solution *= weight
        return solution, scale * (self.matrix.T @ solution) - (0.0 if shift is None else shift)

    def _probes(self, size: int, rng: np.random.Generator) -> Array:
        count = np.clip(_PROBED_ROWS // len(self.diagonal), _FEWEST_PROBES, _MOST_PROBES)
        return rng.choice([-1.0, 1.0], (count, size)).T

    def leverage(self) -> Array:
        """Fit simulated data: a row's fitted value has variance h, and its residual 1 − h."""
        rng, used = np.random.default_rng(0), np.isfinite(self.diagonal) & (self.diagonal > 0)
        if not used.any():
            return 1.0 * (self.diagonal == 0)
        noise, shift = (self._probes(size, rng) for size in self.matrix.shape)
        sd = np.sqrt(np.where(used, self.diagonal, 0))[:, None]
        solution, inner = self.within(DRAW).solve(sd * noise, shift)
        fitted = (self.matrix @ (self.scale[:, None] * inner))[used]
        noise, sd, residuals = noise[used], sd[used], (sd * solution)[used]
        # The log variance of each row given the others. It differs among rows as far as that
        # exceeds the probes' own scatter.
        spread = np.subtract(*(np.log(np.sum(x**2, axis=1) + _TINY) for x in (fitted, residuals)))
        spread *= 1 - min(2 * special.polygamma(1, noise.shape[1] / 2) / (spread.var() + _TINY), 1)
        odds = spread - np.log(self.diagonal[used])
        # A ratio of a few squares is biased, and Hutchinson's estimate of the mean is not.
        mean = np.clip(np.mean(fitted * noise / sd), _EDGE, 1 - _EDGE)
        bias = brentq(
            lambda x: special.expit(odds - x).mean() - mean, odds.min() - _SURE, odds.max() + _SURE
        )
        leverage = 1.0 * (self.diagonal == 0)
        leverage[used] = special.expit(odds - bias)
        return leverage

    def log_det(self) -> float:
        """Estimate it by Lanczos quadrature (Ubaru, Chen and Saad), smoothly in the scales."""
        if self.matrix.is_band:
            return self._factored.log_det()
        used, means = np.isfinite(self.diagonal), []
        for probe in self._probes(len(used), np.random.default_rng(0)).T[:_FEWEST_PROBES] * used:
            if not (run := self._iterate(probe, _QUADRATURE * np.linalg.norm(probe))).converged:
                return self._factored.log_det()
            means.append(run.mean_log())
        return float(used.sum() * np.mean(means) - 2 * np.log(self._row_weight[used]).sum())
