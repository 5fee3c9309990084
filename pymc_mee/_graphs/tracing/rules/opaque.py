"""Ops without a rule of their own, called as black boxes."""

import copyreg
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pickle import PicklingError
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from pymc_mee._graphs.op_classes import op_classes
from pymc_mee._graphs.tracing.interpreter import (
    Failure,
    Scope,
    UntraceableError,
    require_constant,
    rule,
)
from pymc_mee._graphs.tracing.rules.operators import as_linear
from pymc_mee._graphs.tracing.rules.trials import TRIAL_RANGES, infer_shapes, rehearse
from pymc_mee._graphs.tracing.scalars import wide_dtype, widen
from pymc_mee._graphs.tracing.symbolic import Symbolic, Value, constants_of, find_tape
from pymc_mee._graphs.tracing.tape import CONSTANT, Call
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.monitor import count_call
from pymc_mee._utils.typing import Array

type Shapes = Sequence[tuple[int, ...]]
_POINT_ERRORS = (ArithmeticError, ValueError, IndexError)
_SHAPED_BY_VALUES = op_classes("tensor.basic", "Nonzero") + op_classes("tensor.extra_ops", "Unique")
_RAISING = ContextVar("raising", default=False)


def _reduce_wrapped(op: Any) -> Any:
    """Let cloudpickle carry a lambda or a local function under `wrap_py`, which has no name."""
    try:
        return op.__reduce__()
    except PicklingError:
        return object.__new__, (type(op),), vars(op)


for _wrapper in op_classes("compile.ops", "FromFunctionOp"):
    copyreg.pickle(_wrapper, _reduce_wrapped)


class OpError(Exception):
    """An Op raised at some point. Its own exception is the cause."""


@contextmanager
def raising() -> Iterator[None]:
    """Let a point at which an Op raises give an `OpError`, and not NaN."""
    token = _RAISING.set(True)
    try:
        yield
    finally:
        _RAISING.reset(token)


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
    name: str

    def __call__(self, *tensors: Array) -> list[Array]:
        results = [np.full((len(tensors[0]), *shape), np.nan) for shape in self.shapes]
        for point in range(len(tensors[0])):
            count_call()
            try:
                values = self.function(*(tensor[point, ...] for tensor in tensors))
            except _POINT_ERRORS as error:
                if _RAISING.get():
                    raise OpError(f"{self.name} raised {error!r}") from error
                continue
            for result, value in zip(results, values, strict=True):
                if np.shape(value) != result.shape[1:]:
                    raise ModelError(
                        f"A shape in the model changes with the parameters, from "
                        f"{result.shape[1:]} to {np.shape(value)}. Use a mask of fixed shape."
                    )
                result[point] = value
        return results


def probe_shapes(
    outputs: Sequence[Any], scope: Scope, function: Callable[..., Sequence[Array]], inputs: Shapes
) -> Shapes:
    """Find the shapes of `outputs` at a draw of the prior, or else by trying their `function`."""
    trials = rehearse(outputs, scope)
    if not any(type(trial) is Failure for trial in trials):
        return [trial.shape for trial in trials]
    rng = np.random.default_rng(0)
    for low, high in TRIAL_RANGES:
        try:
            return [np.shape(x) for x in function(*(rng.uniform(low, high, s) for s in inputs))]
        except _POINT_ERRORS as error:
            cause = error
    raise ModelError(
        f"{outputs[0].owner_op} raised {cause!r} at every trial value. If those are out of its "
        "range, give the Op a static output shape or an `infer_shape` method."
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


def _real(own: Any) -> Any:
    return own.clone(dtype="float64") if isinstance(own, pt.TensorType) else own


@rule(Op)
def lower_opaque(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Compute a node now if its inputs are constant, else record it as a call."""
    if find_tape(values) is None:
        return perform(node, values)
    real = all(type(y.type) is pt.TensorType and "complex" not in y.dtype for y in node.outputs)
    if not real or isinstance(op, _SHAPED_BY_VALUES):
        raise UntraceableError
    detached = Apply(op, [x.type() for x in node.inputs], [y.type() for y in node.outputs])
    constants = {i: value for i, value in enumerate(values) if type(value) is not Symbolic}
    function = _Performer(detached, constants)
    symbolic = [value for value in values if type(value) is Symbolic]
    shapes: Shapes = [output.type.shape for output in node.outputs]
    if any(None in shape for shape in shapes):
        declared = infer_shapes(detached, Scope(zip(detached.inputs, values, strict=True)))
        if declared is not None:
            require_constant(*declared)
            shapes = [tuple(shape.tolist()) for shape in declared]
        else:
            shapes = probe_shapes(node.outputs, scope, function, [x.shape for x in symbolic])
    if len(shapes) == len(symbolic) == 1:
        # A linear map of counts is that of their means too.
        types = [x.type if i in constants else _real(x.type) for i, x in enumerate(node.inputs)]
        copy = Apply(op, [own() for own in types], [_real(node.outputs[0].type)()])
        if (image := as_linear(copy, values, _Performer(copy, constants), *shapes)) is not None:
            return [image]
    return call_batched(PointByPoint(function, shapes, str(op)), symbolic, shapes)
