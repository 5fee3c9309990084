"""Dense factorisations that use normal equations while those are accurate, and no longer.

Cholesky's method on AᵀA squares the condition number. Where too few digits would remain, a ridge
regression uses Householder QR, and a Gram matrix the pseudoinverse from a truncated SVD.
"""

from collections.abc import Iterator

import numpy as np
from scipy import linalg

from pymc_mee._utils.matrices import dot, runs, thread_runs, times_columns
from pymc_mee._utils.threads import on_threads
from pymc_mee._utils.typing import Array

_CHUNK_ENTRIES = 2**16  # a piece of the design that stays in cache
_LEAST_RCOND = 1e-4  # of a Cholesky factor: normal equations then keep eight digits
_WEAK, _NULL = 1e-6, 1e-12  # singular values of a matrix with unit rows
CONSISTENT = 1e-9  # redundant balances may disagree by this much of their natural size
# A constant row holds only rounding, which must not be scaled up to look like a signal.
LEAST_SPREAD = 1e-3  # of its natural size
_STIFF = 1e5  # a spread of φ, in noise sds, at which designᵀλ keeps too few digits
_UNMET_ROUNDING = 1e-28  # the squared share of a right-hand side that a projection may leave
_FIRST_JITTER, _MORE_JITTER = 1e-15, 30  # on a correlation's diagonal, until it can be factored


def row_chunks(n_rows: int, n_columns: int, least_rows: int = 1) -> Iterator[slice]:
    """Cut rows into pieces that fit the cache."""
    return runs(n_rows, max(_CHUNK_ENTRIES // max(n_columns, 1), least_rows))


def gram_rows(n_columns: int) -> int:
    """Return the fewest rows in a chunk for which its Gram matrix is formed at full speed."""
    return min(4 * n_columns + 1, 2048)


def covariance_root(covariance: Array) -> Array:
    """Return a lower triangular root, accurate however the entries' scales differ."""
    sd = np.sqrt(np.maximum(np.diag(covariance), 1e-280))
    correlation = covariance / sd / sd[:, None]
    jitter = _FIRST_JITTER
    while True:
        np.fill_diagonal(correlation, 1 + jitter)
        root, failed = linalg.lapack.dpotrf(correlation, lower=True)
        if not failed or jitter > 1:
            return sd[:, None] * root
        jitter *= _MORE_JITTER


def _accurate_cholesky(gram: Array, norm: Array) -> Array | None:
    """Return the upper Cholesky factor, unless `gram` in units of `norm` is ill conditioned."""
    upper, failed = linalg.lapack.dpotrf(gram / norm / norm[:, None])
    if failed:
        return None
    rcond = linalg.lapack.dtrcon(upper)[0] * min(1.0, np.abs(np.diag(upper)).max())
    # The estimate is in the 1-norm, which overstates the 2-norm's by up to the size.
    return upper * norm if rcond * np.sqrt(len(norm)) > _LEAST_RCOND else None


def _triangular_solve(upper: Array, rhs: Array, transposed: bool = False) -> Array:
    return linalg.lapack.dtrtrs(upper, rhs, trans=transposed)[0]


class Ridge:
    """The QR factors of [W F; I], for F = matrix · diag(scale) and W² = diag(precision).

    Q is left implicit, as W F R⁻¹.
    """

    def __init__(self, matrix: Array, scale: Array, precision: Array, upper: Array) -> None:
        self._matrix, self._scale, self._precision, self._upper = matrix, scale, precision, upper

    @staticmethod
    def of(matrix: Array, scale: Array, precision: Array) -> "Ridge":
        def part(run: slice) -> Array:
            gram, block, weight = np.zeros((len(scale),) * 2), matrix[run], np.sqrt(precision[run])
            for rows in row_chunks(len(block), len(scale), gram_rows(len(scale))):
                weighted = block[rows] * weight[rows, None]
                gram += dot(weighted.T, weighted)
            return gram

        gram = sum(on_threads(part, thread_runs(matrix))) * scale * scale[:, None]
        gram += np.eye(len(scale))
        upper = _accurate_cholesky(gram, np.sqrt(np.diag(gram)))
        if upper is None:
            return _OrthogonalRidge(matrix, scale, precision)
        return Ridge(matrix, scale, precision, upper)

    @property
    def is_stiff(self) -> bool:
        """Whether F varies so much more than the noise that λ and η could drift apart."""
        return bool(np.abs(self._upper).max() > _STIFF)

    def whiten(self, columns: Array) -> Array:
        """Return R⁻ᵀ columns."""
        return _triangular_solve(self._upper, columns, transposed=True)

    def project(self, rhs: Array) -> Array:
        """Return Qᵀ W rhs."""

        def part(run: slice) -> Array:
            return dot((self._precision[run, None] * rhs[run]).T, self._matrix[run])

        pulled = np.sum(on_threads(part, thread_runs(self._matrix)), axis=0).T
        return self.whiten(self._scale[:, None] * pulled)

    def back(self, rhs: Array, inner: Array) -> tuple[Array, Array]:
        """Return W²(rhs − F z) and z = R⁻¹ inner."""
        coefficients = _triangular_solve(self._upper, inner)
        residual = times_columns(self._matrix, -self._scale[:, None] * coefficients)
        residual += rhs
        residual *= self._precision[:, None]
        return residual, coefficients

    def basis_chunks(self) -> Iterator[tuple[slice, Array]]:
        """Yield the rows of Q that belong to F."""
        for rows in row_chunks(len(self._matrix), len(self._scale), gram_rows(len(self._scale))):
            weighted = self._matrix[rows] * self._scale * np.sqrt(self._precision[rows, None])
            yield rows, self.whiten(weighted.T).T

    def log_det(self) -> float:
        return float(2 * np.log(np.abs(np.diag(self._upper))).sum())


class _OrthogonalRidge(Ridge):
    """Q is held explicitly, which ill-conditioned designs need."""

    def __init__(self, matrix: Array, scale: Array, precision: Array) -> None:
        n_rows, n_columns = matrix.shape
        self._weight = np.sqrt(precision)[:, None]
        stacked = np.empty((n_rows + n_columns, n_columns), order="F")
        np.multiply(matrix, self._weight, out=stacked[:n_rows])
        stacked[:n_rows] *= scale
        stacked[n_rows:] = np.eye(n_columns)
        basis, upper = linalg.qr(stacked, mode="economic", overwrite_a=True, check_finite=False)
        super().__init__(matrix, scale, precision, upper)
        self._basis = basis

    def project(self, rhs: Array) -> Array:
        padding = np.zeros((len(self._scale), rhs.shape[1]))
        return self._basis.T @ np.concatenate([self._weight * rhs, padding])

    def back(self, rhs: Array, inner: Array) -> tuple[Array, Array]:
        residual = self._weight * rhs - (self._basis @ inner)[: len(rhs)]
        return self._weight * residual, _triangular_solve(self._upper, inner)

    def basis_chunks(self) -> Iterator[tuple[slice, Array]]:
        top = self._basis[: len(self._weight)]
        return ((rows, top[rows]) for rows in row_chunks(*top.shape))


class SemidefiniteGram:
    """S = root rootᵀ + diag(diagonal), which redundant exact balances make singular."""

    def __init__(self, root: Array, diagonal: Array, unit: Array) -> None:
        self.root, self._unit = root, unit
        floor = np.where(diagonal > 0, diagonal, (LEAST_SPREAD * unit) ** 2)
        self._norm = np.sqrt(np.einsum("ij,ij->i", root, root) + floor)
        noisy = np.flatnonzero(diagonal)
        self._upper = None
        if len(root) <= root.shape[1] + len(noisy):
            gram = root @ root.T
            gram[noisy, noisy] += diagonal[noisy]
            self._upper = _accurate_cholesky(gram, self._norm)
        if self._upper is None:
            noise_root = np.zeros((len(root), len(noisy) + 1))
            noise_root[noisy, np.arange(len(noisy))] = np.sqrt(diagonal[noisy])
            scaled = np.hstack([root, noise_root]) / self._norm[:, None]
            self._left, self._singular, right = linalg.svd(
                scaled, full_matrices=False, check_finite=False
            )
            rank = np.count_nonzero(self._singular > _NULL)
            self._left, self._singular = self._left[:, :rank], self._singular[:rank]
            self._right = right[:rank, : root.shape[1]]

    def solve(self, rhs: Array, rounding: Array | None = None) -> tuple[Array, Array]:
        """Return x = S⁺ rhs and rootᵀ x. See `Curvature.solve` for `rounding`."""
        if self._upper is not None:
            solution = linalg.lapack.dpotrs(self._upper, rhs)[0]
            return solution, self.root.T @ solution
        norm, singular = self._norm[:, None], self._singular[:, None]
        parts = self._left.T @ (rhs / norm)
        unmet = rhs / norm - self._left @ parts
        if rounding is not None:
            noise = np.sqrt(self._left.T**2 @ (rounding[:, None] / norm) ** 2)
            parts = np.where((singular < _WEAK) & (np.abs(parts) <= noise), 0, parts)
        solution = self._left @ (parts / singular**2)
        if rounding is not None:
            allowed = (CONSISTENT * self._unit + rounding)[:, None] / norm
            if np.sum(unmet**2) > np.sum(np.abs(unmet) * allowed) + _UNMET_ROUNDING * np.sum(
                parts**2
            ):
                solution += (unmet - self._left @ (self._left.T @ unmet)) / _NULL**2
        return solution / norm, self._right.T @ (parts / singular)

    def inverse_diagonal(self) -> Array:
        if self._upper is not None:
            return np.sum(linalg.lapack.dtrtri(self._upper)[0] ** 2, axis=1)
        return np.sum((self._left / self._singular) ** 2, axis=1) / self._norm**2

    def log_det(self) -> float:
        if self._upper is not None:
            return float(2 * np.log(np.diag(self._upper)).sum())
        volume = np.diag(np.linalg.qr(self._norm[:, None] * self._left, mode="r"))
        return float(2 * np.log(np.abs(volume) * self._singular).sum())
