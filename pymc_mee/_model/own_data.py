"""Copies of the data in a graph, since PyTensor's constants are views of the user's arrays."""

from copy import copy
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.scan.op import Scan
from pytensor.tensor.basic import tensor_copy
from pytensor.tensor.variable import TensorConstant
from scipy import sparse

from pymc_mee._graphs.traversal import rebuild
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.threads import on_threads

_FEW = 1000  # entries that are quicker to copy again than to look up
# Fits of the same data share a copy. Graphs are cyclic, so even a dropped fit's lingers.
_copies: WeakValueDictionary[Any, np.ndarray] = WeakValueDictionary()


class DataCopier:
    """Replaces constants, those inside loops too, and copies each array once however it is used."""

    def __init__(self) -> None:
        self._arrays: dict[Any, np.ndarray] = {}
        self._nodes: dict[Apply, Apply] = {}

    def variable(self, variable: Variable) -> Variable:
        """Return the variable with no data of the user's in itself or in its own operation."""
        if isinstance(variable, Constant):
            if _is_literal(variable.data) or (data := self.values(variable.data)) is variable.data:
                return variable
            twin = copy(variable)  # several times quicker than a new constant
            twin.data = data
            return twin
        node = variable.owner
        if node is None or not _hides_data(node.op):
            return variable
        if node not in self._nodes:
            outputs = [output.clone() for output in node.outputs]
            self._nodes[node] = Apply(self._operation(node.op), node.inputs, outputs)
        return self._nodes[node].outputs[variable.index]

    def values(self, data: Any) -> Any:
        """Return a copy of a dense or sparse array, and anything else as it is."""
        if sparse.issparse(data):
            return data.copy()
        if not isinstance(data, np.ndarray):
            return data
        if data.size < _FEW:
            return data.copy()
        # Each use of an array in a model makes a constant of its own, perhaps transposed.
        order = np.argsort(data.strides, kind="stable")[::-1] if data.ndim > 1 else None
        view = data.transpose(order)
        key = (data.ctypes.data, view.shape, view.strides, data.dtype)
        if key not in self._arrays:
            distinct = tuple(slice(None if stride else 1) for stride in view.strides)
            own = _copy_of(view[(*distinct, ...)], key)
            whole = own.shape == view.shape
            self._arrays[key] = own if whole else np.broadcast_to(own, view.shape)
        return self._arrays[key].transpose(None if order is None else np.argsort(order))

    def _operation(self, op: Any) -> Any:
        def replace(_: Variable, new: Variable) -> Variable:
            # Inner graphs are interned by value, so a bare copy would become the original again.
            return tensor_copy(self.variable(new)) if _is_array(new) else self.variable(new)

        graph = op.fgraph.unfreeze()
        copies = rebuild(graph.outputs, replace)
        outputs = [copies[output] for output in graph.outputs]
        return op.clone_with_inner_graph(FrozenFunctionGraph.from_io(graph.inputs, outputs))


def _copy_of(array: np.ndarray, key: Any) -> np.ndarray:
    """Return the copy made last under this key if it still has the array's bits, else a new one."""
    pieces = list(chunks(len(array), array.size // len(array)))
    if array.dtype.kind in "biuf" and array.itemsize <= 8 and (old := _copies.get(key)) is not None:
        now, then = (np.asarray(x).view(f"u{array.itemsize}") for x in (array, old))
        if all(on_threads(lambda rows: np.array_equal(now[rows], then[rows]), pieces)):
            return old
    new = np.empty(array.shape, array.dtype)
    on_threads(lambda rows: np.copyto(new[rows], array[rows]), pieces)
    _copies[key] = new
    return new


def _is_literal(data: Any) -> bool:
    """Whether a constant is a count or a short number, which PyTensor made from Python's own."""
    return isinstance(data, np.ndarray) and not data.ndim and data.dtype != np.float64


def _is_array(variable: Variable) -> bool:
    return isinstance(variable, TensorConstant) and variable.data.size > 1


def _hides_data(op: Any) -> bool:
    """Whether an operation is a user's loop or subgraph that closed over an array."""
    if not isinstance(op, Scan) and type(op) is not OpFromGraph:
        return False
    graph = op.fgraph
    return any(map(_is_array, graph.variables)) or any(_hides_data(x.op) for x in graph.apply_nodes)
