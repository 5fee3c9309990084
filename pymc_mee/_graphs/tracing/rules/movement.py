"""Rules for Ops that copy or index tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape, SpecifyShape
from scipy import sparse

from pymc_mee._graphs.op_classes import op_classes
from pymc_mee._graphs.tracing.interpreter import (
    Failure,
    Scope,
    UntraceableError,
    lower_despite_failure,
    require_constant,
    rule,
)
from pymc_mee._graphs.tracing.rules.opaque import lower_opaque, perform
from pymc_mee._graphs.tracing.scalars import Stepwise, cast, in_range
from pymc_mee._graphs.tracing.symbolic import (
    Symbolic,
    Value,
    apply,
    broadcast,
    concatenate,
    find_tape,
    matvec,
    move,
    stack,
)
from pymc_mee._utils.typing import Array


@rule(TypeCastingOp, DeepCopyOp, basic.ScalarFromTensor, basic.TensorFromScalar, SpecifyShape)
@rule(*op_classes("tensor.extra_ops", "CpuContiguous"))
def _identity(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return values[:1]


@rule(DimShuffle)
def _dimshuffle(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    lengths = [1 if axis == "x" else values[0].shape[axis] for axis in op.new_order]
    return [move(lambda x: x.transpose([*op.shuffle, *op.drop]).reshape(lengths), values[0])]


@rule(Reshape, *op_classes("tensor.reshape", "JoinDims", "SplitDims"))
@rule(*op_classes("tensor.basic", "Split", "ExtractDiag"))
@rule(*op_classes("tensor.extra_ops", "Repeat"))
def _rearrange(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    tensor, *settings = values
    require_constant(*settings)
    return [
        move(lambda x, index=index: perform(node, [x, *settings])[index], tensor)
        for index in range(len(node.outputs))
    ]


@rule(basic.Alloc)
def _alloc(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    require_constant(*values[1:])
    return [broadcast(values[0], tuple(map(int, values[1:])))]


@rule(basic.AllocEmpty)
def _alloc_empty(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    require_constant(*values)
    return [np.zeros(tuple(map(int, values)))]


@rule(basic.MakeVector)
def _make_vector(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return [stack(values)]


@rule(basic.Join)
def _join(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return [concatenate(values, op.axis)]


@rule(*op_classes("tensor.extra_ops", "FillDiagonal"))
def _fill_diagonal(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    diagonal = np.zeros(values[0].shape, bool)
    np.fill_diagonal(diagonal, True)
    return [apply(np.where, diagonal, values[1], values[0])]


def _index(op: Any, node: Any, values: list[Value], first: int) -> tuple[Any, ...]:
    """Assemble a NumPy index from the inputs from `first` on, if it selects a fixed shape."""
    for variable, value in zip(node.inputs[first:], values[first:], strict=True):
        if type(value) is Symbolic and variable.type.dtype == "bool":
            raise UntraceableError
    index = tuple(subtensor.unflatten_index_variables(values[first:], op.idx_list))
    for part in index:
        if isinstance(part, slice):
            require_constant(part.start, part.stop, part.step)
    return index


def _look_up(table: Array, position: Array) -> Array:
    known = (position >= 0) & (position < len(table))
    return np.where(known, table[np.where(known, position, 0).astype(int)], np.nan)


def _wrap(length: int, index: Array) -> Array:
    return np.where((index >= -length) & (index < length), np.trunc(index) % length, np.nan)


def _index_by_parameters(tensor: Value, index: tuple[Any, ...]) -> Value:
    """Index so that each result depends only on its own index and on the entries it may pick."""
    spans = [part.ndim if getattr(part, "dtype", None) == "bool" else 1 for part in index]
    axes = np.cumsum([0, *spans])
    at_zero = [np.zeros(p.shape, int) if type(p) is Symbolic else p for p in index]
    first = np.arange(tensor.size).reshape(tensor.shape)[tuple(at_zero)]
    offset, choices = np.array(0.0), np.array([0])
    for place, part in enumerate(index):
        if type(part) is not Symbolic:
            continue
        axis, lengths = axes[place], list(tensor.shape)
        length, stride = lengths[axis], int(np.prod(lengths[axis + 1 :]))
        # Indexing a tensor that counts along this axis shows which index each result uses.
        lengths[axis] = part.size
        counter = np.arange(part.size)
        counts = np.broadcast_to(counter.reshape(-1, *[1] * (tensor.ndim - axis - 1)), lengths)
        used = counts[(*at_zero[:place], counter.reshape(part.shape), *at_zero[place + 1 :])]
        steps = apply(partial(_wrap, length), part.reshape(-1))[used]
        offset = apply(np.add, offset, apply(np.multiply, steps, np.array(stride)))
        choices = np.add.outer(choices, stride * np.arange(length)).ravel()
    flat = tensor.reshape(-1)
    if type(tensor) is not Symbolic:
        return apply(partial(_look_up, flat), apply(np.add, offset, first))
    result = np.array(np.nan)
    for choice in choices:
        chosen = apply(Stepwise(np.equal), offset, np.array(choice))
        result = apply(np.where, chosen, flat[first + choice], result)
    return result


@rule(subtensor.Subtensor, subtensor.AdvancedSubtensor)
def _subtensor(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    index = _index(op, node, values, 1)
    if find_tape(index) is None:
        return [move(lambda x: x[index], values[0])]
    return [_index_by_parameters(values[0], index)]


@lower_despite_failure.register(subtensor.Subtensor)
def _last_row(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Take the last step of a scan, less its initial rows, without knowing its length."""
    failures = [value for value in values if type(value) is Failure]
    if len(failures) == 1 and failures[0].last_row is not None and find_tape(values) is None:
        first, *rest = _index(op, node, values, 1)
        if not isinstance(first, slice):
            if first == -1:
                return [failures[0].last_row[(*rest, ...)]]
        elif not rest and first.stop is first.step is None:
            return failures
    return [Failure(failures[0].error)]


def _assign(index: Any, tensor: Array, update: Array) -> Array:
    result = np.array(tensor, np.result_type(tensor, update))
    result[index] = update
    return result


@rule(subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
def _inc_subtensor(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    tensor, update = values[:2]
    index = _index(op, node, values, 2)
    dtype, source = (x.type.dtype for x in node.inputs[:2])
    if find_tape(values) is None or find_tape(index) is not None:
        return [in_range(lower_opaque(op, node, values, scope)[0], dtype)]
    if op.set_instead_of_inc:
        return [move(partial(_assign, index), tensor, cast(update, source, dtype))]
    if getattr(op, "ignore_duplicates", True):
        added = cast(apply(np.add, tensor[index], update), "float64", dtype)
        return [move(partial(_assign, index), tensor, added)]
    if "float" in source and "float" not in dtype:  # each repeated index rounds in its turn
        return lower_opaque(op, node, values, scope)
    targets = np.arange(tensor.size).reshape(tensor.shape)[index]
    count = targets.size
    entries = (np.ones(count), (targets.ravel(), np.arange(count)))
    scatter = sparse.csr_array(entries, shape=(tensor.size, count))
    added = matvec(scatter, broadcast(update, targets.shape).reshape(-1))
    return [in_range(apply(np.add, tensor, added.reshape(tensor.shape)), dtype)]
