"""Ops that run NumPy code, from whichever backend compiles the graph around them."""

import importlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FrozenFunctionGraph, FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.link.numba.dispatch.basic import get_numba_type, numba_funcify, numba_njit
from pytensor.tensor import TensorVariable, as_tensor_variable, tensor

from pymc_mee._utils.errors import MEEError
from pymc_mee._utils.typing import Array


class HostOp(Op):
    """A pure function of arrays, whose result has the shape of its last input."""

    __props__ = ("graphs",)

    def __init__(self, *graphs: FrozenFunctionGraph) -> None:
        self.graphs = graphs

    def compute(self, *values: Array) -> Array | float:
        raise NotImplementedError

    def run(self, *values: Any) -> Array:
        """Return the result in memory of its own, as a backend may overwrite it."""
        arrays = [np.asarray(value) for value in values]
        result = self.compute(*arrays) if arrays[-1].size else np.empty(0)
        return np.array(result, dtype=float, order="C").reshape(arrays[-1].shape)

    def make_node(self, *inputs: TensorVariable) -> Apply:
        tensors = [as_tensor_variable(value) for value in inputs]
        return Apply(self, tensors, [tensor(dtype="float64", shape=tensors[-1].type.shape)])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        outputs[0][0] = self.run(*inputs)

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        """Keep a refusal for the call: raised by a rewrite, it would only be logged."""
        if not all(isinstance(variable, Constant) for variable in node.inputs):
            return False
        try:
            self.run(*(constant.data for constant in node.inputs))
        except MEEError:
            return False
        return True

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [shapes[-1]]

    def __str__(self) -> str:
        return type(self).__name__


@numba_funcify.register(HostOp)
def _to_numba(op: HostOp, node: Apply, **kwargs: Any) -> Callable:
    result_type = get_numba_type(node.outputs[0].type, layout="C")

    def run(values: tuple) -> Array:
        return op.run(*values)

    @numba_njit
    def on_host(*values: Array) -> Array:
        with numba.objmode(result=result_type):
            result = run(values)
        return result

    return on_host


@graph_rewriter
def _load_jax_dispatch(fgraph: FunctionGraph) -> None:
    """JAX is optional, so it is taught these ops only once a graph is compiled for it."""
    importlib.import_module("pymc_mee._graphs.ops.host_jax")


optdb.register("pymc_mee_jax_dispatch", _load_jax_dispatch, "jax", position=0)
