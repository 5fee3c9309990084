"""Matrices that may be dense or sparse, and the runs of rows in which large ones are visited."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from pymc_mee._utils.operators import Operator, written_out
from pymc_mee._utils.threads import THREADED_ORDER, on_threads
from pymc_mee._utils.typing import Array, Matrix

_CHUNK_NUMBERS = 2**21
_THREAD_NUMBERS, _MOST_THREADS = 2**20, 8
_SMALL_MATRIX = 200_000  # entries, below which sparse storage costs more than it saves
_MAX_DENSITY = 0.1  # above which BLAS on the whole matrix beats sparse products


def dense(matrix: Matrix) -> Array:
    """Return any matrix as an array."""
    matrix = written_out(matrix)
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def is_worth_sparse(shape: Sequence[int], nonzeros: float) -> bool:
    """Whether a matrix is large and mostly zero."""
    entries = shape[0] * shape[1]
    return entries > _SMALL_MATRIX and nonzeros <= _MAX_DENSITY * entries


def best_storage(matrix: Matrix) -> Matrix:
    """Return a matrix as CSR if it is large and mostly zero, else as an array. Operators stay."""
    if isinstance(matrix, Operator):
        return matrix
    if sparse.issparse(matrix):
        nonzeros = matrix.nnz
    else:
        sample = matrix[:: max(1, matrix.size // _SMALL_MATRIX) | 1]
        nonzeros = np.count_nonzero(sample) * len(matrix) / max(1, len(sample))
    return sparse.csr_array(matrix) if is_worth_sparse(matrix.shape, nonzeros) else dense(matrix)


def embed(matrix: Matrix, rows: Array, height: int) -> Matrix:
    """Return a taller matrix that has `matrix` in the sorted `rows`, and zeros elsewhere."""
    if len(rows) == height:
        return matrix
    if isinstance(matrix, Operator):
        back = matrix.T
        return Operator(
            (height, matrix.shape[1]),
            lambda x: np.bincount(rows, matrix @ x, height),
            lambda y: back @ y[rows],
        )
    if sparse.issparse(matrix):
        counts = np.zeros(height + 1, matrix.indptr.dtype)
        counts[rows + 1] = np.diff(matrix.indptr)
        shape = height, matrix.shape[1]
        return sparse.csr_array((matrix.data, matrix.indices, counts.cumsum()), shape=shape)
    taller = np.zeros((height, matrix.shape[1]))
    taller[rows] = matrix
    return taller


def thread_runs(matrix: Array) -> list[slice]:
    """Cut a narrow matrix's rows into a few runs, each large enough to be worth a thread."""
    narrow = matrix.shape[1] <= THREADED_ORDER
    pieces = int(np.clip(narrow * matrix.size // _THREAD_NUMBERS, 1, _MOST_THREADS))
    return list(runs(len(matrix), -(-len(matrix) // pieces))) if len(matrix) else [slice(0, 0)]


def dot(left: Matrix, right: Matrix) -> Array:
    """Return ``left @ right`` and let other threads run meanwhile.

    `@` holds the interpreter's lock for any result of up to 500 entries, however long it takes.
    `np.dot` does not, but would copy a strided operand.
    """
    is_plain = isinstance(left, np.ndarray) and isinstance(right, np.ndarray)
    return (
        np.dot(left, right) if is_plain and left.flags.forc and right.flags.forc else left @ right
    )


def times_columns(matrix: Matrix, columns: Array) -> Array:
    """Return ``matrix @ columns``, on threads if the matrix is large."""
    if not isinstance(matrix, np.ndarray) or matrix.size < 2 * _THREAD_NUMBERS:
        return matrix @ columns
    product = np.empty((len(matrix), *columns.shape[1:]))
    on_threads(
        lambda rows: np.matmul(matrix[rows], columns, out=product[rows]), thread_runs(matrix)
    )
    return product


def sum_of_rows(matrix: Array, weights: Array) -> Array:
    """Return ``weights @ matrix``, on threads if the matrix is large."""
    parts = on_threads(lambda rows: dot(weights[..., rows], matrix[rows]), thread_runs(matrix))
    return np.sum(parts, axis=0)


def runs(count: int, length: int) -> Iterator[slice]:
    """Cut `count` rows into runs of `length`, the last of which may be shorter."""
    return (slice(first, min(first + length, count)) for first in range(0, count, length))


def chunks(count: int, width: int, numbers: int = _CHUNK_NUMBERS) -> Iterator[slice]:
    """Cut `count` rows of `width` into runs of at most `numbers`, or else of one row."""
    return runs(count, max(1, numbers // max(width, 1)))


def block_diagonal(blocks: Sequence[Matrix]) -> Matrix:
    """Return blocks along a diagonal as CSR, at little cost for each small dense one."""
    data, columns, counts, width = [], [], [np.zeros(1, int)], 0
    for block in blocks:
        if sparse.issparse(block):
            block = sparse.csr_array(block)
            entries, places, lengths = block.data, block.indices, np.diff(block.indptr)
        else:
            rows, places = block.nonzero()
            entries, lengths = block[rows, places], np.bincount(rows, minlength=len(block))
        data.append(entries)
        columns.append(places + width)
        counts.append(lengths)
        width += block.shape[1]
    starts = np.concatenate(counts).cumsum()
    arrays = np.concatenate(data), np.concatenate(columns), starts
    return sparse.csr_array(arrays, shape=(len(starts) - 1, width))
