"""The shapes of an Op's results: as it declares them, or from a run on draws of the prior."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.exceptions import ShapeError

from pymc_mee._graphs.tracing.interpreter import Failure, Scope, lower
from pymc_mee._graphs.tracing.symbolic import Symbolic, Value

TRIAL_RANGES = (0.25, 0.75), (1, 2), (-1, 1), (10, 100)  # for inputs that cannot be drawn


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


def rehearse(tensors: Sequence[Any], scope: Scope) -> list[Value]:
    """Compute tensors with their random variables drawn, a few times if they fail."""
    for seed in range(len(TRIAL_RANGES)):
        values = _Rehearsal(scope, seed).compute(tensors)
        if not any(type(value) is Failure for value in values):
            break
    return values


class _Rehearsal(Scope):
    """A scope in which random variables are drawn, or take trial values if they cannot be."""

    def __init__(self, scope: Scope, seed: int) -> None:
        super().__init__({x: scope[x] for x in scope.given if type(scope[x]) is not Symbolic})
        self._rng, self._range = np.random.default_rng(seed), TRIAL_RANGES[seed]

    def draw(self, node: Any, values: list[Value]) -> Sequence[Value]:
        if failure := next((value for value in values if type(value) is Failure), None):
            return [failure] * len(node.outputs)
        values = [self._rng if isinstance(x, np.random.Generator) else x for x in values]
        try:
            drawn = lower(node.op, node, values, self)
            if not any(type(value) is Failure for value in drawn):
                return drawn
        except (NotImplementedError, ValueError):
            pass
        shapes, (low, high) = infer_shapes(node, self), self._range
        if shapes is None or any(type(shape) is Failure for shape in shapes):
            return super().draw(node, values)
        return [
            self._rng.uniform(low, high, tuple(shape)) if hasattr(y.type, "shape") else self._rng
            for y, shape in zip(node.outputs, shapes, strict=True)
        ]
