"""Ops without a rule of their own, called as black boxes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.extra_ops import Unique

from pymc_mee._graphs.tracing.interpreter import Scope, UntraceableError, lower, require_constant
from pymc_mee._graphs.tracing.scalars import wide_dtype, widen
from pymc_mee._graphs.tracing.symbolic import Symbolic, Value, constants_of, find_tape
from pymc_mee._graphs.tracing.tape import CONSTANT, Call
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

type Shapes = Sequence[tuple[int, ...]]
_POINT_ERRORS = (ArithmeticError, ValueError, IndexError)


@dataclass
class _Unpacked:
    """Feed a function of tensors, batched along their first axis, from a tape's flat columns."""

    function: Callable[..., Sequence[Array]]
    arguments: list[tuple[Array, Array]]  # each tensor's constants, and where its elements go

    def __call__(self, columns: Array) -> Array:
        count, start, tensors = columns.shape[1], 0, []
        for constants, places in self.arguments:
            tensor = np.tile(constants.ravel(), (count, 1))
            tensor[:, places] = columns[start : start + len(places)].T
            tensors.append(tensor.reshape(count, *constants.shape))
            start += len(places)
        results = [np.reshape(result, (count, -1)).T for result in self.function(*tensors)]
        return np.concatenate(results, dtype=float)


def call_batched(
    function: Callable[..., Sequence[Array]], values: Sequence[Symbolic], shapes: Shapes
) -> list[Value]:
    """Record a function that takes and returns tensors with a leading batch axis."""
    places = [np.flatnonzero(value.ids != CONSTANT) for value in values]
    read = np.concatenate([v.ids.ravel()[at] for v, at in zip(values, places, strict=True)])
    unpacked = _Unpacked(function, list(zip(map(constants_of, values), places, strict=True)))
    tape, ends = values[0].tape, np.cumsum([math.prod(shape) for shape in shapes])
    parts = np.split(tape.record(Call(unpacked, read), int(ends[-1])), ends[:-1])
    return [
        Symbolic(tape, ids.reshape(shape)) if len(ids) else np.zeros(shape)
        for ids, shape in zip(parts, shapes, strict=True)
    ]


@dataclass
class PointByPoint:
    """Batch a function by a loop. A point at which it has no value gives NaN."""

    function: Callable[..., Sequence[Array]]
    shapes: Shapes

    def __call__(self, *tensors: Array) -> list[Array]:
        results = [np.full((len(tensors[0]), *shape), np.nan) for shape in self.shapes]
        for point in range(len(tensors[0])):
            try:
                values = self.function(*(tensor[point, ...] for tensor in tensors))
            except _POINT_ERRORS:
                continue
            for result, value in zip(results, values, strict=True):
                if np.shape(value) != result.shape[1:]:
                    raise ModelError(
                        f"A shape in the model changes with the parameters, from "
                        f"{result.shape[1:]} to {np.shape(value)}. Use a mask of fixed shape."
                    )
                result[point] = value
        return results


def probe_shapes(function: Callable[..., Sequence[Array]], inputs: Shapes) -> Shapes:
    """Find the shapes of a function's results by trying it."""
    rng = np.random.default_rng(0)
    for low, high in [(0.25, 0.75), (1, 2), (-1, 1), (10, 100)]:
        try:
            return [np.shape(x) for x in function(*(rng.uniform(low, high, s) for s in inputs))]
        except _POINT_ERRORS as error:
            cause = error
    raise ModelError(
        f"The shape of a result is unknown, and trial values failed ({cause}). Give the Op that "
        "computes it a static output shape or an `infer_shape` method."
    ) from cause


def perform(node: Any, values: Sequence[Any]) -> list[Any]:
    """Run a node's own Python implementation."""
    inputs = [
        value.copy() if any(index in at for at in node.op.destroy_map.values()) else value
        for index, value in enumerate(values)
    ]
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, inputs, storage)
    return [widen(cell[0]) for cell in storage]


@dataclass
class _Performer:
    """A node, cut off from its graph, as a function of its symbolic inputs."""

    node: Any
    constants: dict[int, Any]

    def __call__(self, *tensors: Array) -> list[Any]:
        remaining = iter(tensors)
        values = [
            self.constants[index]
            if index in self.constants
            else np.asarray(next(remaining), wide_dtype(variable.type.dtype))
            for index, variable in enumerate(self.node.inputs)
        ]
        return perform(self.node, values)


def _lengths(tensor: Any) -> tuple[Any, ...]:
    return tuple(
        tensor.shape[axis] if length is None else pt.constant(length, dtype="int64")
        for axis, length in enumerate(tensor.type.shape)
    )


def infer_shapes(node: Any, scope: Scope) -> list[Value] | None:
    """Return the outputs' shapes as the Op declares them, or None if it does not."""
    shapes = [_lengths(x) if isinstance(x.type, pt.TensorType) else None for x in node.inputs]
    try:
        declared = node.op.infer_shape(node, shapes)
    except (AttributeError, NotImplementedError, ShapeError, TypeError):
        return None
    return scope.compute([pt.as_tensor(list(shape or ()), dtype="int64") for shape in declared])


@lower.register(Op)
def lower_opaque(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Compute a node now if its inputs are constant, else record it as a call."""
    if find_tape(values) is None:
        return perform(node, values)
    real = all(type(y.type) is pt.TensorType and "complex" not in y.dtype for y in node.outputs)
    if not real or isinstance(op, pt.basic.Nonzero | Unique):
        raise UntraceableError
    detached = Apply(op, [x.type() for x in node.inputs], [y.type() for y in node.outputs])
    constants = {i: value for i, value in enumerate(values) if type(value) is not Symbolic}
    function = _Performer(detached, constants)
    symbolic = [value for value in values if type(value) is Symbolic]
    shapes: Shapes = [output.type.shape for output in node.outputs]
    if any(None in shape for shape in shapes):
        declared = infer_shapes(detached, Scope(zip(detached.inputs, values, strict=True)))
        if declared is None:
            shapes = probe_shapes(function, [value.shape for value in symbolic])
        else:
            require_constant(*declared)
            shapes = [tuple(shape.tolist()) for shape in declared]
    return call_batched(PointByPoint(function, shapes), symbolic, shapes)
