"""Solves with I + AᵀA for a sparse A, by the method that its pattern suits.

Groups that share a few columns give an arrowhead, whose inverse has a sparse root. Otherwise
the envelope after a reverse Cuthill-McKee ordering foretells the fill-in of a sparse LU. Where
that is large, conjugate gradients with a Jacobi preconditioner take its place.
"""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from pymc_mee._numerics.dual.arrowhead import Arrowhead
from pymc_mee._numerics.dual.iterative import conjugate_gradients
from pymc_mee._utils.matrices import runs
from pymc_mee._utils.operators import Operator, is_imaging
from pymc_mee._utils.typing import Array, Matrix

_SMALL = 200  # an order below which dense factors are quickest, whatever the pattern
_ITERATIVE, _LARGEST_DENSE = 1000, 16_000
_MOST_ITERATIONS, _MOST_COLUMNS = 1000, 8
_COLUMNS_AT_ONCE = 256
_FULL = 0.1  # the share of filled entries from which sparse factors save nothing
_CONVERGED = 1e-13  # the relative residual at which iteration is as good as factors
_SAMPLED = 200_000  # entries of the first rows, which show whether a pattern is an arrowhead
_ORDERING_WORK = 1000  # steps of an ordering for each entry, which take as long as the factors
_THICK = 4  # entries in a mean row and column, from which a Gram matrix outgrows its root


def iterated_if_costly(design: Matrix) -> Matrix:
    """Return a design as an operator if its Gram matrix would cost more than many products."""
    if not is_imaging(design) or min(design.shape) <= _ITERATIVE:
        return design
    if design.nnz < _THICK * max(design.shape):
        return design
    first = sparse.csc_array(design[: max(design.shape[0] * _SAMPLED // design.nnz, _SMALL)])
    counts = np.diff(first.indptr)
    own = counts[counts <= first.shape[0] / 2].sum()  # but for regressors, which most rows hold
    tallness = np.clip(design.shape[0] / design.shape[1], 1, 2)  # which favours the columns' Gram
    if own < _THICK * tallness * len(np.unique(first.indices)) or Arrowhead.of(
        first[:, counts > 0]
    ):
        return design
    return Operator.of(design)


class SparseGram:
    """Sparse factors where they stay sparse; else conjugate gradients, then dense factors."""

    def __init__(self, root: Matrix) -> None:
        self._root, self._size = sparse.csc_array(root), root.shape[1]
        self._arrowhead = Arrowhead.of(self._root) if self._size >= _SMALL else None
        self._iterates = self._arrowhead is None and self._size > _ITERATIVE and self._fills_in

    @cached_property
    def _matrix(self) -> Matrix:
        return sparse.csr_array(self._root.T @ self._root + sparse.eye_array(self._size))

    @cached_property
    def _fills_in(self) -> bool:
        """Whether the factors would be mostly full, judged by the narrowest band."""
        matrix = self._matrix
        place = np.argsort(reverse_cuthill_mckee(matrix, symmetric_mode=True))
        widths = place - np.minimum.reduceat(place[matrix.indices], matrix.indptr[:-1])
        return bool(widths.sum() > _FULL * self._size**2)

    @cached_property
    def _factors(self) -> tuple[Callable[[Array], Array], Array]:
        """The solve, and the pivots."""
        if self._size < _SMALL or (self._size <= _LARGEST_DENSE and self._fills_in):
            lu = linalg.lu_factor(self._matrix.toarray(), overwrite_a=True, check_finite=False)
            return partial(linalg.lu_solve, lu, check_finite=False), np.diag(lu[0])
        # Minimum degree fills in far less, but its time grows with the square of a full column.
        matrix = sparse.csc_array(self._matrix)
        is_quick = int(np.diff(matrix.indptr).max()) ** 2 <= _ORDERING_WORK * matrix.nnz
        order = "MMD_AT_PLUS_A" if is_quick else "COLAMD"
        factors = splu(matrix, order, diag_pivot_thresh=0, options={"SymmetricMode": is_quick})
        return factors.solve, factors.U.diagonal()

    def solve(self, rhs: Array) -> Array:
        if self._arrowhead is not None:
            return self._arrowhead.solve(rhs)
        if self._iterates and rhs.shape[1] <= _MOST_COLUMNS:
            unit = np.sqrt(self._matrix.diagonal())
            runs = [
                conjugate_gradients(
                    lambda x: self._matrix @ (x / unit) / unit,
                    column,
                    _CONVERGED * np.linalg.norm(column),
                    _MOST_ITERATIONS,
                )
                for column in rhs.T / unit
            ]
            self._iterates = all(run.converged for run in runs)
            if self._iterates:
                return np.column_stack([run.solution / unit for run in runs])
        return self._factors[0](rhs)

    def inverse_form(self, rows: Matrix) -> Array:
        """Return the diagonal of rows · (I + AᵀA)⁻¹ · rowsᵀ."""
        if self._arrowhead is not None:
            return self._arrowhead.inverse_form(rows)
        rows, form = sparse.csc_array(rows), np.zeros(rows.shape[0])
        for some in runs(self._size, _COLUMNS_AT_ONCE):
            solved = self.solve(np.eye(self._size, some.stop - some.start, -some.start))
            form += (rows[:, some] * (rows @ solved)).sum(axis=1)
        return form

    def log_det(self) -> float:
        if self._arrowhead is not None:
            return self._arrowhead.log_det
        return float(np.log(np.abs(self._factors[1])).sum())
