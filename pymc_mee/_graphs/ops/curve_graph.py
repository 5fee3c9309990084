"""A function of θ as a frozen graph, apart from the tensors that it closes over."""

from collections.abc import Sequence
from dataclasses import dataclass

import pytensor.tensor as pt
from pytensor.gradient import grad, grad_not_implemented
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.sparse import CSM, SparseTensorType, csm_properties
from pytensor.tensor import TensorType, TensorVariable

from pymc_mee._utils.errors import ModelError


@dataclass(frozen=True)
class CurveGraph:
    """A graph of ``(theta, *data)``, with the outer tensors that stand for `data`.

    Ops keep `graph` and take `data` as inputs, so that model transformations reach the data.
    """

    graph: FrozenFunctionGraph
    data: tuple[TensorVariable, ...]

    @classmethod
    def of(cls, output: TensorVariable, theta: TensorVariable) -> "CurveGraph":
        """Cut the graph of `output` at the last dense tensors that do not depend on `theta`."""
        varying = {theta}
        for node in toposort([output]):
            if not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)

        data: list[TensorVariable] = []
        rebuilt: dict[Variable, Variable] = {}
        pending, seen = [output], {theta}
        while pending:
            variable = pending.pop()
            if variable in seen or isinstance(variable, Constant):
                continue
            seen.add(variable)
            if variable in varying:
                pending.extend(variable.owner.inputs)
            elif isinstance(variable.type, SparseTensorType):
                parts = csm_properties(variable)
                data.extend(parts)
                rebuilt[variable] = CSM(variable.format)(*parts)
            elif isinstance(variable.type, TensorType):
                data.append(variable)
            elif variable.owner is not None:
                pending.extend(variable.owner.inputs)
            else:
                raise ModelError(
                    f"`phi` uses {variable}, which is not a tensor. It must be a deterministic "
                    "function: create any random variable outside it."
                )

        if rebuilt:
            whole = FrozenFunctionGraph.from_io([theta, *rebuilt, *data], [output])
            [output] = whole.bind([theta, *rebuilt.values(), *data])
        return cls(FrozenFunctionGraph.from_io([theta, *data], [output]), tuple(data))

    def __call__(self, theta: TensorVariable) -> TensorVariable:
        inputs = zip(self.graph.inputs, (theta, *self.data), strict=True)
        return self.graph.bind([inner.type.filter_variable(outer) for inner, outer in inputs])[0]

    @property
    def length(self) -> int | None:
        """The number of values of a vector curve, if its type tells."""
        return self.graph.outputs[0].type.shape[0]

    def new_theta(self) -> TensorVariable:
        return self.graph.inputs[0].type("theta")

    def pullback(self, theta: TensorVariable, cotangent: TensorVariable) -> list[Variable]:
        """Return the partial derivatives of ``cotangent · self(theta)`` in θ and in each datum."""
        inputs = aliases([theta, *self.data])
        output = CurveGraph(self.graph, tuple(inputs[1:]))(inputs[0])
        return partial_derivatives(output, inputs, cotangent)


def aliases(tensors: Sequence[TensorVariable]) -> list[TensorVariable]:
    """Return aliases of which none equals or depends on another, to differentiate by."""
    return [pt.tensor_copy(tensor) for tensor in tensors]


def partial_derivatives(
    output: TensorVariable, inputs: Sequence[TensorVariable], cotangent: TensorVariable
) -> list[Variable]:
    """Pull a cotangent back to `inputs`. A missing derivative raises only once it is needed."""
    try:
        return grad(
            None,
            list(inputs),
            known_grads={output: pt.specify_shape(cotangent, output.type.shape)},
            disconnected_inputs="ignore",
            null_gradients="return",
        )
    except (NotImplementedError, TypeError) as error:
        if len(inputs) == 1:
            return [grad_not_implemented(output.owner.op, 0, inputs[0], str(error))]
        return [partial_derivatives(output, [input_], cotangent)[0] for input_ in inputs]
