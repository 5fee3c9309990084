"""Rules for elementwise Ops, reductions and searches."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.tensor.elemwise import CAReduce, Elemwise

from pymc_mee._graphs.op_classes import op_classes
from pymc_mee._graphs.tracing.interpreter import (
    Failure,
    Scope,
    UntraceableError,
    lower_despite_failure,
    rule,
)
from pymc_mee._graphs.tracing.rules.opaque import call_batched, lower_opaque
from pymc_mee._graphs.tracing.rules.scaled import origin
from pymc_mee._graphs.tracing.rules.shapes import shape_of
from pymc_mee._graphs.tracing.rules.stable import stable_form
from pymc_mee._graphs.tracing.scalars import (
    Stepwise,
    apply_scalar_op,
    cast,
    scalar_function,
    wide_dtype,
)
from pymc_mee._graphs.tracing.symbolic import (
    Symbolic,
    Value,
    accumulate,
    apply,
    axes_last,
    broadcast,
    find_tape,
    fold,
    matmul,
    move,
    total,
)

_SORT = op_classes("tensor.sort", "SortOp")


@rule(Elemwise, ps.ScalarOp)
def _elementwise(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    scalar_op = getattr(op, "scalar_op", op)
    if "complex" in node.outputs[0].type.dtype and find_tape(values) is not None:
        raise UntraceableError
    if isinstance(scalar_op, ps.Composite):
        shape = np.broadcast_shapes(*(value.shape for value in values))
        inner = Scope(zip(scalar_op.fgraph.inputs, values, strict=True))
        return [broadcast(value, shape) for value in inner.compute(scalar_op.fgraph.outputs)]
    if isinstance(scalar_op, ps.ScalarInnerGraphOp) or len(node.outputs) > 1:
        return lower_opaque(op, node, values, scope)
    stable = stable_form(scalar_op, node, scope)
    return [apply_scalar_op(scalar_op, node, values) if stable is None else stable]


@lower_despite_failure.register(Elemwise)
def _fill(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Let `zeros_like` and its kin use the shape of a tensor that has no value."""
    if isinstance(op.scalar_op, ps.Second) and type(values[1]) is not Failure:
        shape = shape_of(node.inputs[0], scope)
        if isinstance(shape, np.ndarray):
            return [broadcast(values[1], np.broadcast_shapes(tuple(shape), values[1].shape))]
    return lower_despite_failure.dispatch(object)(op, node, values, scope)


def _sum_as_product(node: Any, scope: Scope) -> Value:
    """Read ``(X * beta).sum(axis)`` as a matrix product, or return None."""
    op, factors = origin(node.inputs[0], scope)
    if not isinstance(op, ps.Mul) or len(factors) != 2:
        return None
    shape = scope[node.inputs[0]].shape
    for matrix, vector in (factors, factors[::-1]):
        if type(scope[matrix]) is not Symbolic and scope[matrix].shape == shape:
            rows, column = (axes_last(scope[x], node.op.axis) for x in (matrix, vector))
            if column.size == column.shape[-1] == rows.shape[-1]:
                product = matmul(rows.reshape((-1, column.size)), column.reshape((-1, 1)))
                return product.reshape(rows.shape[:-1])
    return None


@rule(CAReduce)
def _reduce(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    source, dtype = node.inputs[0].type.dtype, node.outputs[0].type.dtype
    value, symbolic = values[0], type(values[0]) is Symbolic
    if not value.ndim:  # PyTensor lets a scalar have the axis −1
        return [cast(value, source, dtype)]
    if isinstance(op.scalar_op, ps.Add):
        product = _sum_as_product(node, scope) if symbolic and "float" in source else None
        if product is None:
            product = total(axes_last(value, op.axis)) if symbolic else value.sum(axis=op.axis)
        wide = source if "float" in source else "int64"
        return [cast(product if type(product) is Symbolic else np.asarray(product), wide, dtype)]
    value = cast(value, source, dtype)
    function: Any = scalar_function(op.scalar_op, dtype, symbolic=symbolic)
    if symbolic or not isinstance(function, np.ufunc):
        return [fold(function, axes_last(value, op.axis))]
    return [np.asarray(function.reduce(value, axis=op.axis), wide_dtype(dtype))]


@rule(*op_classes("tensor.extra_ops", "CumOp"))
def _cumulate(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    function = np.add if op.mode == "add" else np.multiply
    result = accumulate(function, axes_last(values[0], op.axis))
    return [move(lambda x: np.moveaxis(x, -1, op.axis or 0), result)]


def _along_rows(function: Any, rows: Any) -> list[Any]:
    return [function(rows, axis=-1)]


@rule(*op_classes("tensor.math", "Argmax"))
def _argmax(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    if type(values[0]) is not Symbolic:
        return lower_opaque(op, node, values, scope)
    rows = axes_last(values[0], op.axis)
    return call_batched(partial(_along_rows, np.argmax), [rows], [rows.shape[:-1]])


@rule(*_SORT, *op_classes("tensor.sort", "ArgSortOp"))
def _sort(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    if type(values[0]) is not Symbolic:
        return lower_opaque(op, node, values, scope)
    axis = int(values[1]) if len(values) > 1 else op.axis
    function = partial(np.sort if isinstance(op, _SORT) else np.argsort, kind=op.kind)
    rows = axes_last(values[0], axis)
    [result] = call_batched(partial(_along_rows, function), [rows], [rows.shape])
    return [move(lambda x: np.moveaxis(x, -1, axis), result)]


@rule(*op_classes("tensor.extra_ops", "SearchsortedOp"))
def _searchsorted(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    grid, points, *sorter = values
    if find_tape(values) is None or find_tape(sorter) is not None:
        return lower_opaque(op, node, values, scope)
    if type(grid) is Symbolic:
        below = Stepwise(np.less if op.side == "left" else np.less_equal)
        return [total(apply(below, grid, points[..., None]))]
    search: Any = partial(np.searchsorted, grid[sorter[0]] if sorter else grid, side=op.side)
    return [apply(Stepwise(search), points)]
