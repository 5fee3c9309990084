"""Rules for matrix products, convolutions, linear solves and batches of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot
from scipy import sparse

from pymc_mee._graphs.op_classes import op_classes
from pymc_mee._graphs.tracing.interpreter import Failure, Scope, require_constant, rule
from pymc_mee._graphs.tracing.rules.opaque import PointByPoint, call_batched, lower_opaque, perform
from pymc_mee._graphs.tracing.rules.operators import convolved, transformed
from pymc_mee._graphs.tracing.scalars import in_range
from pymc_mee._graphs.tracing.symbolic import (
    Symbolic,
    Value,
    apply,
    broadcast,
    concatenate,
    find_tape,
    is_worth_operator,
    matmul,
    move,
    stack,
    total,
)
from pymc_mee._graphs.tracing.tape import check_size
from pymc_mee._utils.operators import is_narrow
from pymc_mee._utils.typing import Array

_DET, _EXPM, _CHOLESKY, _CHOLESKY_SOLVE = (
    op_classes("tensor.linalg", name) for name in ("Det", "Expm", "Cholesky", "CholeskySolve")
)
_CONVOLVE = op_classes("tensor.signal.conv", "Convolve1d", "Convolve2d")
_LEAST_IMAGE = 2**15  # entries, from which series side by side are taken for an image's rows


def _dot(left: Value, right: Value) -> Value:
    """Multiply matrices or vectors."""
    rows = left[None] if left.ndim == 1 else left
    product = matmul(rows, right[:, None] if right.ndim == 1 else right)
    return product.reshape(left.shape[:-1] + right.shape[1:])


@rule(Dot)
def _dense_dot(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return [in_range(_dot(*values), node.outputs[0].type.dtype)]


@rule(*op_classes("sparse.math", "Dot", "StructuredDot"))
def _sparse_dot(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    if find_tape(values) is None or not any(map(sparse.issparse, values)):
        return lower_opaque(op, node, values, scope)
    return [_dot(*values)]


def _padded(signal: Value, kernel: Value, ndim: int, is_full: Array) -> Value:
    """Add the zeros that make a full convolution over the last axes a valid one."""
    for axis in range(-ndim, 0) if is_full else ():
        lengths = list(signal.shape)
        lengths[axis] = kernel.shape[axis] - 1
        signal = concatenate([np.zeros(lengths), signal, np.zeros(lengths)], axis)
    return signal


def _as_operator(values: list[Value], ndim: int, batch: tuple[int, ...] = ()) -> Value | None:
    """Return a large convolution with a known kernel, for a whole batch at once."""
    kernel, signal = sorted(values[:2], key=lambda value: type(value) is Symbolic)
    if Symbolic in (type(kernel), type(values[2])) or values[2].size > 1:
        return None
    if not is_worth_operator(signal, signal.size * math.prod(kernel.shape[-ndim:])):
        return None
    is_series = signal.size == signal.shape[-1] or (ndim == 1 and signal.size < _LEAST_IMAGE)
    if is_series and is_narrow(signal.size, math.prod(kernel.shape[-ndim:])):
        return None  # series under a short filter
    is_inside = np.less_equal(kernel.shape[-ndim:], signal.shape[-ndim:]).all()
    if not (is_inside or values[2].item()) or not np.isfinite(kernel).all():
        return None
    signal = broadcast(signal, batch + signal.shape[-ndim:])
    return convolved(_padded(signal, kernel, ndim, values[2].item()), kernel, ndim)


@rule(*_CONVOLVE)
def _convolve(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    if find_tape(values) is None:
        return lower_opaque(op, node, values, scope)
    require_constant(values[2])
    if (result := _as_operator(values, op.ndim)) is not None:
        return [result]
    kernel, signal = sorted(values[:2], key=lambda value: value.size)
    signal = _padded(signal, kernel, op.ndim, values[2])
    check_size(signal.size * kernel.size)
    windows = move(lambda x: sliding_window_view(x, kernel.shape), signal)
    result = _dot(windows.reshape((-1, kernel.size)), kernel.reshape(-1)[::-1])
    return [result.reshape(windows.shape[: kernel.ndim])]


@rule(*op_classes("tensor.fft", "RFFTOp", "IRFFTOp"))
def _fourier(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Multiply by the matrix of the transform, which shows that it is linear."""
    signals, lengths = values
    if type(signals) is not Symbolic:
        return lower_opaque(op, node, values, scope)
    require_constant(lengths)
    count, size = signals.shape[0], signals[0].size
    if is_worth_operator(signals, count * size * size):
        is_inverse = node.outputs[0].ndim < signals.ndim
        if (result := transformed(signals, tuple(lengths.tolist()), is_inverse)) is not None:
            return [result]
    check_size(2 * size * size)
    [basis] = perform(node, [np.eye(size).reshape(size, *signals.shape[1:]), lengths])
    product = matmul(signals.reshape((count, size)), basis.reshape(size, -1))
    return [product.reshape((count, *basis.shape[1:]))]


@rule(*op_classes("tensor.linalg", "BlockDiagonal"))
def _block_diagonal(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    bands = [
        [b if i == j else np.zeros((a.shape[0], b.shape[1])) for j, b in enumerate(values)]
        for i, a in enumerate(values)
    ]
    return [concatenate([concatenate(band, 1) for band in bands])]


@dataclass
class _Stacked:
    """A function of a stack of matrices, where one bad matrix gives NaN for itself alone."""

    function: Any
    shape: tuple[int, ...]

    def __call__(self, matrices: Array) -> list[Array]:
        try:
            return [self.function(matrices)]
        except ValueError:
            name = self.function.__name__
            return PointByPoint(lambda x: [self.function(x)], [self.shape], name)(matrices)


def _matrix_function(function: Any, matrix: Value, shape: tuple[int, ...]) -> Value:
    if type(matrix) is not Symbolic:
        return function(matrix)
    return call_batched(_Stacked(function, shape), [matrix], [shape])[0]


def _inverse(matrix: Value) -> Value:
    return _matrix_function(np.linalg.inv, matrix, matrix.shape)


def _triangle(matrix: Value, *, lower: bool) -> Array:
    mask = np.tri(matrix.shape[0], dtype=bool)
    return mask if lower else mask.T


@rule(*op_classes("tensor.linalg", "MatrixInverse"), *_DET, *_EXPM, *_CHOLESKY)
def _of_matrix(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    [matrix] = values
    if type(matrix) is not Symbolic:
        return lower_opaque(op, node, values, scope)
    if isinstance(op, _DET):
        return [_matrix_function(np.linalg.det, matrix, ())]
    if isinstance(op, _CHOLESKY):
        axes = (0, 1) if op.lower else (1, 0)
        factor = _matrix_function(np.linalg.cholesky, matrix.transpose(axes), matrix.shape)
        return [factor.transpose(axes)]
    function = scipy.linalg.expm if isinstance(op, _EXPM) else np.linalg.inv
    return [_matrix_function(function, matrix, matrix.shape)]


@rule(*op_classes("tensor.linalg", "Solve", "SolveTriangular"), *_CHOLESKY_SOLVE)
def _solve(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Multiply by the inverse, which shows that the solution is linear in the right-hand side."""
    if find_tape(values) is None:
        return lower_opaque(op, node, values, scope)
    matrix, right = values
    size, stored = matrix.shape[0], _triangle(matrix, lower=op.lower)
    structure = getattr(op, "assume_a", "triangular")
    if structure == "triangular":
        matrix = apply(np.where, stored, matrix, np.array(0.0))
        if getattr(op, "unit_diagonal", False):
            matrix = apply(np.where, np.eye(size, dtype=bool), np.array(1.0), matrix)
    elif structure[:3] in ("sym", "her", "pos"):
        matrix = apply(np.where, stored, matrix, matrix.transpose())
    elif structure in ("diagonal", "tridiagonal"):
        distance = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
        matrix = apply(np.where, distance <= (structure != "diagonal"), matrix, np.array(0.0))
    inverse = _inverse(matrix)
    if isinstance(op, _CHOLESKY_SOLVE):
        inverse = inverse if op.lower else inverse.transpose()
        return [_dot(inverse.transpose(), _dot(inverse, right))]
    return [_dot(inverse, right)]


@rule(Blockwise)
def _blockwise(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    depth = op.batch_ndim(node)
    batch = np.broadcast_shapes(*(value.shape[:depth] for value in values))
    if isinstance(op.core_op, Dot) and (batch or find_tape(values) is None):
        return [in_range(_batched_matmul(*values), node.outputs[0].type.dtype)]
    if 0 in batch:
        return lower_opaque(op, node, values, scope)
    if isinstance(op.core_op, _CONVOLVE) and (
        (whole := _as_operator(values, op.core_op.ndim, batch)) is not None
    ):
        return [whole]
    types = [x.type.clone(shape=x.type.shape[depth:]) for x in node.inputs]
    core = op.core_op.make_node(*(core_type() for core_type in types))
    values = [broadcast(value, batch + value.shape[depth:]) for value in values]
    results = [
        Scope(zip(core.inputs, [v[(*at, ...)] for v in values], strict=True)).results(core)
        for at in np.ndindex(batch)
    ]
    for result in results:
        if type(result[0]) is Failure:
            return result
    return [stack(parts).reshape(batch + parts[0].shape) for parts in zip(*results, strict=True)]


def _batched_matmul(left: Value, right: Value) -> Value:
    if find_tape([left, right]) is None:
        return np.matmul(left, right)
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"shapes {left.shape} and {right.shape} cannot be multiplied")
    columns = move(lambda x: np.swapaxes(x, -1, -2), right)
    return total(apply(np.multiply, left[..., None, :], columns[..., None, :, :]))
