"""A matrix that is known by its products, as a blur or a projection of an image is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array, Matrix

MANY_UNKNOWNS = 2000  # up to here a matrix and its factors take a moment, and are exact
FACTORABLE = 6000  # the order of a Gram matrix whose dense factors take seconds
MOST_WRITTEN = 2**25  # entries of an operator that is written out: 256 MiB
_BAND_WORK = 2**29  # columns times the squared width, of a band that is factored in a second
_THIN_ORDER, _THIN_ENTRIES = 2**15, 2**20  # of a sparse matrix whose factors take up to minutes
_ROUNDING = 1e-14  # what an FFT leaves in place of 0, relative to the largest entry
_SAMPLED_ROWS = 200  # that show a band
_WIDE = 4  # columns for each row, as in a few projections of an image
_PROBES = 8  # give a sum of squares to within a half


@dataclass(frozen=True)
class Operator:
    """A linear map and its adjoint, each of a vector. It may wrap a `stored` CSR or CSC array.

    It has as much of an array's interface as the solver uses. SciPy's `LinearOperator` will not do,
    since its powers are those of a matrix.
    """

    shape: tuple[int, int]
    forward: Callable[[Array], Array]
    adjoint: Callable[[Array], Array]
    stored: Matrix = None
    ndim = 2
    __array_ufunc__ = None  # so that ``array @ operator`` comes here

    @staticmethod
    def of(matrix: Matrix) -> "Operator":
        """Wrap a CSR array, with short indices since a product's time goes into reading it."""
        if max(matrix.nnz, *matrix.shape) < 2**31:
            indices = sparse.safely_cast_index_arrays(matrix)
            matrix = sparse.csr_array((matrix.data, *indices), matrix.shape)
        # Both products then run along the longer vector in order, and the shorter stays in cache.
        laid = matrix.tocsc() if matrix.shape[1] > _WIDE * matrix.shape[0] else matrix
        return Operator(matrix.shape, laid.dot, laid.T.dot, laid)

    @property
    def T(self) -> "Operator":
        return Operator(self.shape[::-1], self.adjoint, self.forward)

    def __matmul__(self, columns: Array) -> Array:
        if columns.ndim == 1:
            return self.forward(columns)
        product = np.empty((columns.shape[1], self.shape[0]))
        for row, column in zip(product, columns.T, strict=True):
            row[:] = self.forward(np.ascontiguousarray(column))
        return product.T

    __call__ = __matmul__

    def __rmatmul__(self, rows: Array) -> Array:
        return (self.T @ rows.T).T

    def __getitem__(self, rows: Array) -> "Operator":
        """Select rows by their indices."""
        return Operator(
            (len(rows), self.shape[1]),
            lambda x: self.forward(x)[rows],
            lambda y: self.adjoint(np.bincount(rows, y, self.shape[0])),
            None if self.stored is None else self.stored[rows],
        )

    def __mul__(self, scale: Array) -> "Operator":
        """Scale the columns."""
        stored = None if self.stored is None else self.stored @ sparse.diags_array(scale)
        maps = lambda x: self.forward(scale * x), lambda y: scale * self.adjoint(y)
        return Operator(self.shape, *maps, stored)

    def __pow__(self, exponent: int) -> Any:
        """Square the entries. Products with variances are then estimated from random draws."""
        assert exponent == 2
        if self.stored is not None:
            return self.stored**2

        def variance(of_entries: Array) -> Array:
            rng, sd = np.random.default_rng(0), np.sqrt(of_entries / _PROBES)
            draws = (sd * rng.standard_normal(len(sd)) for _ in range(_PROBES))
            return sum((self.forward(x) ** 2 for x in draws), np.zeros(self.shape[0]))

        return Operator(self.shape, variance, lambda y: self.T**2 @ y)

    def __abs__(self) -> "Operator":
        """Return what sizes the rounding of a product, which an FFT spreads over all entries."""

        def size(vector: Array) -> Array:
            signs = np.random.default_rng(0).choice([-1.0, 1.0], len(vector))
            largest = max(np.abs(self.forward(x)).max() for x in (vector, signs * vector))
            return np.full(self.shape[0], largest)

        return Operator(self.shape, size, lambda y: abs(self.T) @ y)

    @property
    def is_factorable(self) -> bool:
        """Whether the matrix can be had, and its Gram matrix factored, in seconds."""
        is_known = self.stored is not None or math.prod(self.shape) <= MOST_WRITTEN
        return self.is_band or (is_known and min(self.shape) <= FACTORABLE)

    @cached_property
    def is_band(self) -> bool:
        """Whether each row is a short run of entries, and perhaps a level, as in a filter."""
        if self.stored is None:
            return False
        some = self.stored[:: 1 + self.shape[0] // _SAMPLED_ROWS].tocsr().sorted_indices()
        height, breaks = some.shape[0], np.count_nonzero(np.diff(some.indices) != 1)
        return bool(breaks < 2 * height) and is_narrow(self.shape[1], some.nnz / height)

    @cached_property
    def written(self) -> Matrix:
        """The matrix itself, from a product for each row or for each column."""
        if self.stored is not None:
            return self.stored.tocsr()
        if math.prod(self.shape) > MOST_WRITTEN:
            raise _matrix_needed_error("This use of the fit", self.shape)
        if self.shape[0] < self.shape[1]:
            return np.eye(self.shape[0]) @ self
        return np.ascontiguousarray(self @ np.eye(self.shape[1]))

    @property
    def is_thin_at_hand(self) -> bool:
        """Whether there is a `thin` matrix that takes no further products to write out."""
        return (self.stored is not None or "thin" in vars(self)) and self.thin is not None

    @cached_property
    def thin(self) -> Matrix:
        """The matrix as a sparse array, or None if its factors would be out of reach."""
        if self.stored is not None:
            is_thin = min(self.shape) <= _THIN_ORDER and self.stored.nnz <= _THIN_ENTRIES
            return self.stored.tocsr() if is_thin else None
        (height, width), rows, entries = self.shape, [], 0
        if height > _THIN_ORDER:
            return None
        for index in range(height):
            row = self.adjoint(np.eye(1, height, index)[0])
            at = np.flatnonzero(abs(row) > _ROUNDING * abs(row).max())
            rows.append(sparse.csr_array((row[at], at, [0, len(at)]), (1, width)))
            if (entries := entries + len(at)) > _THIN_ENTRIES:
                return None
        return sparse.vstack(rows, "csr")


def written_out(matrix: Matrix) -> Matrix:
    """Return an array or a sparse array, or refuse an operator that is too large."""
    return matrix.written if isinstance(matrix, Operator) else matrix


def is_imaging(matrix: Matrix) -> bool:
    """Whether a matrix is sparse, has many unknowns, and has too few rows to be a regression."""
    rows, columns = matrix.shape
    return sparse.issparse(matrix) and columns > MANY_UNKNOWNS and rows <= 4 * columns


def is_narrow(columns: int, width: float) -> bool:
    """Whether a band is better factored, which is exact and takes any noise in its stride."""
    return bool(columns * width**2 <= _BAND_WORK)


def is_iterative(design: Matrix) -> bool:
    """Whether each solve takes an iteration of its own, as factors are out of reach."""
    return isinstance(design, Operator) and not design.is_factorable


def require_factors(design: Matrix, subject: str) -> None:
    """Refuse what would take an iterative solve for each row or for each unknown."""
    if is_iterative(design):
        raise _matrix_needed_error(subject, design.shape)


def _matrix_needed_error(subject: str, shape: tuple[int, int]) -> ModelError:
    return ModelError(
        f"{subject} needs the matrix of the model's linear map, which at {shape[0]:,} by "
        f"{shape[1]:,} is too large to write out or to factor. Use a coarser grid. At this size "
        "there are `estimate`, `stderr`, `summary` and `sample`."
    )
