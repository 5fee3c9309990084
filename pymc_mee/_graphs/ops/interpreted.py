"""A graph that NumPy runs as it stands, where compiling would take longer than every call."""

from collections.abc import Sequence

from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.null_type import NullType
from pytensor.graph.traversal import ancestors

from pymc_mee._graphs.ops.curve_graph import aliases, partial_derivatives
from pymc_mee._graphs.ops.host import HostOp
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._utils.typing import Array


class Interpreted(HostOp):
    """The output of one graph. The inputs are its own, then a tensor of the output's shape."""

    def compute(self, *values: Array) -> Array:
        [graph] = self.graphs
        return evaluate(graph.outputs, dict(zip(graph.inputs, values, strict=False)))[0]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True] for _ in node.inputs[:-1]] + [[False]]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        inputs = aliases(inputs[:-1])
        [output] = self.graphs[0].bind(inputs)
        return [*partial_derivatives(output, inputs, cotangents[0]), disconnected_type()]


def interpreted(output: Variable, inputs: Sequence[Variable], like: Variable) -> Variable:
    """Return `output`, which is shaped as `like`, computed from `inputs` in one node."""
    if isinstance(output.type, NullType):
        return output
    used = [x for x in ancestors([output], blockers=inputs) if x in inputs]
    return Interpreted(FrozenFunctionGraph.from_io(used, [output]))(*used, like)
