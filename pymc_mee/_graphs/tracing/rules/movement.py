"""Rules for Ops that copy, index or measure tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.xtensor.basic import TensorFromXTensor
from scipy import sparse

from pymc_mee._graphs.tracing.interpreter import (
    Failure,
    Scope,
    UntraceableError,
    lower,
    lower_despite_failure,
    require_constant,
)
from pymc_mee._graphs.tracing.rules.opaque import infer_shapes, lower_opaque, perform
from pymc_mee._graphs.tracing.scalars import Stepwise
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


@lower.register(
    TypeCastingOp
    | DeepCopyOp
    | basic.ScalarFromTensor
    | basic.TensorFromScalar
    | extra_ops.CpuContiguous
    | SpecifyShape
)
def _identity(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return values[:1]


@lower.register(Shape | Shape_i)
def _shape(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return [np.array(values[0].shape, np.int64)[getattr(op, "i", slice(None)), ...]]


def declared_shape(tensor: Any, scope: Scope) -> Value:
    """Find the shape of a tensor that has no value, such as a random one."""
    if None not in tensor.type.shape:
        return np.array(tensor.type.shape, np.int64)
    if tensor.owner and isinstance(tensor.owner.op, TensorFromXTensor):
        plain = rewrite_graph(tensor, include=("lower_xtensor",), clone=True)
        if not isinstance(plain.owner and plain.owner.op, TensorFromXTensor):
            return scope.compute([plain.shape])[0]
        return Failure(scope[tensor].error)
    shapes = tensor.owner and infer_shapes(tensor.owner, scope)
    return shapes[tensor.index] if shapes else Failure(scope[tensor].error)


@lower_despite_failure.register(Shape)
def _shape_without_value(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return [declared_shape(node.inputs[0], scope)]


def shuffle(op: Any, value: Value) -> Value:
    """Apply a DimShuffle."""
    lengths = [1 if axis == "x" else value.shape[axis] for axis in op.new_order]
    return move(lambda x: x.transpose([*op.shuffle, *op.drop]).reshape(lengths), value)


@lower.register(DimShuffle)
def _dimshuffle(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return [shuffle(op, values[0])]


@lower.register(Reshape | JoinDims | SplitDims | basic.Split | basic.ExtractDiag | extra_ops.Repeat)
def _rearrange(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    tensor, *settings = values
    require_constant(*settings)
    return [
        move(lambda x, index=index: perform(node, [x, *settings])[index], tensor)
        for index in range(len(node.outputs))
    ]


@lower.register(basic.Alloc)
def _alloc(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    require_constant(*values[1:])
    return [broadcast(values[0], tuple(map(int, values[1:])))]


@lower.register(basic.AllocEmpty)
def _alloc_empty(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    require_constant(*values)
    return [np.zeros(tuple(map(int, values)))]


@lower.register(basic.MakeVector)
def _make_vector(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return [stack(values)]


@lower.register(basic.Join)
def _join(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return [concatenate(values, op.axis)]


@lower.register(extra_ops.FillDiagonal)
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


@lower.register(subtensor.Subtensor | subtensor.AdvancedSubtensor)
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


@lower.register(subtensor.IncSubtensor | subtensor.AdvancedIncSubtensor)
def _inc_subtensor(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    tensor, update = values[:2]
    index = _index(op, node, values, 2)
    if find_tape(values) is None or find_tape(index) is not None:
        return lower_opaque(op, node, values, scope)
    if op.set_instead_of_inc:
        return [move(partial(_assign, index), tensor, update)]
    if getattr(op, "ignore_duplicates", True):
        return [move(partial(_assign, index), tensor, apply(np.add, tensor[index], update))]
    targets = np.arange(tensor.size).reshape(tensor.shape)[index]
    count = targets.size
    entries = (np.ones(count), (targets.ravel(), np.arange(count)))
    scatter = sparse.csr_array(entries, shape=(tensor.size, count))
    added = matvec(scatter, broadcast(update, targets.shape).reshape(-1))
    return [apply(np.add, tensor, added.reshape(tensor.shape))]
