"""Rules for shapes, also of tensors that have no value because they are random."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.tensor.shape import Shape, Shape_i

from pymc_mee._graphs.tracing.interpreter import (
    Failure,
    Scope,
    UndrawnError,
    lower_despite_failure,
    rule,
)
from pymc_mee._graphs.tracing.rules.trials import infer_shapes, rehearse
from pymc_mee._graphs.tracing.symbolic import Value
from pymc_mee._graphs.traversal import has_named_dims, plain


@rule(Shape, Shape_i)
def _shape(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return [np.array(values[0].shape, np.int64)[getattr(op, "i", slice(None)), ...]]


@lower_despite_failure.register(Shape)
def _shape_without_value(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return [shape_of(node.inputs[0], scope)]


def shape_of(tensor: Any, scope: Scope) -> Value:
    """Find the shape of a tensor that has no value: as its Op declares it, or else by trial."""
    shape = _declared_shape(tensor, scope)
    if type(shape) is not Failure or not isinstance(shape.error, UndrawnError):
        return shape
    [trial] = rehearse([tensor], scope)
    return trial if type(trial) is Failure else np.array(trial.shape, np.int64)


def _declared_shape(tensor: Any, scope: Scope) -> Value:
    if None not in tensor.type.shape:
        return np.array(tensor.type.shape, np.int64)
    if tensor.owner and any(map(has_named_dims, [tensor, *tensor.owner.inputs])):
        [lowered] = plain([tensor])
        if not (lowered.owner and any(map(has_named_dims, lowered.owner.inputs))):
            return scope.compute([lowered.shape])[0]
        return Failure(scope[tensor].error)
    # A sparse tensor's shape is declared as that of its dense form, and the reverse.
    is_dense = tensor.owner and not any(hasattr(x.type, "format") for x in tensor.owner.inputs)
    shapes = is_dense and infer_shapes(tensor.owner, scope)
    return shapes[tensor.index] if shapes else Failure(scope[tensor].error)
