"""Refuse the gradient of an integral in a datum that moves a jump of its curve."""

import numpy as np
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.null_type import NullType
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pymc_mee._graphs.ops.curve_graph import CurveGraph
from pymc_mee._graphs.ops.host import HostOp
from pymc_mee._graphs.steps import jumps_between, steps_in
from pymc_mee._graphs.tracing import trace
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_CHORDS = 128  # across the box, each bisected towards a step


def unless_jumping(
    gradients: list[Variable], curve: CurveGraph, lower: TensorVariable, upper: TensorVariable
) -> list[Variable]:
    """Make the gradient in each datum of `curve` refuse if that datum moves a jump."""
    graph = curve.graph
    steps = {step: set(ancestors([step])) for step in steps_in(graph)}
    checked = []
    for datum, gradient in zip(graph.inputs[1:], gradients, strict=True):
        moved = [step for step, sources in steps.items() if datum in sources]
        if moved and not isinstance(gradient.type, NullType):
            watched = FrozenFunctionGraph.from_io(graph.inputs, [*graph.outputs, *moved])
            gradient = RequireContinuous(watched)(lower, upper, *curve.data, gradient)
        checked.append(gradient)
    return checked


class RequireContinuous(HostOp):
    """Pass a tensor on unless a graph's first output jumps where its other outputs step."""

    def compute(self, *values: Array) -> Array:
        [graph], (lower, upper, *data, result) = self.graphs, values
        givens = dict(zip(graph.inputs[1:], data, strict=True))
        function = trace(graph.outputs, graph.inputs[:1], givens, shapes=[lower.shape])
        size = int(np.prod(function.shapes[0]))
        near, far = np.random.default_rng(0).uniform(lower, upper, (2, _CHORDS, len(lower)))
        near[0], far[0] = lower, upper
        if jumps_between(function, size, near, far):
            raise ModelError(
                "`phi`, or a derivative of it, jumps at a place that depends on a tensor inside "
                "it, so the gradient in that tensor cannot be computed. Smooth the step, as with "
                "pt.sigmoid, or use a method that needs no gradient."
            )
        return result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] for _ in node.inputs[:-1]] + [[True]]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        return [*(disconnected_type() for _ in inputs[:-1]), self(*inputs[:-1], cotangents[0])]
