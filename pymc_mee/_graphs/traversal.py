"""Copying and searching a model's graph, without compiling it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.basic import Apply, Variable, clone_get_equiv
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort, walk
from pytensor.scalar import Add, Identity, Neg, Second, Sub
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Shape, Shape_i


def rebuild(
    outputs: Iterable[Variable], replace: Callable[[Variable, Variable], Variable]
) -> dict[Variable, Variable]:
    """Map each variable under `outputs` to ``replace(variable, copy)``, parents first.

    The copy is the variable's operation on the replacements of its inputs. It is the variable
    itself where none of them changed.
    """
    new: dict[Variable, Variable] = {}

    def look_up(variable: Variable) -> Variable:
        if variable not in new:
            new[variable] = replace(variable, variable)
        return new[variable]

    outputs = list(outputs)
    for node in toposort(outputs):
        inputs = [look_up(variable) for variable in node.inputs]
        changed = any(a is not b for a, b in zip(inputs, node.inputs, strict=True))
        copy = node.clone_with_new_inputs(inputs) if changed else node
        for old, fresh in zip(node.outputs, copy.outputs, strict=True):
            new[old] = replace(old, fresh)
    for variable in outputs:
        look_up(variable)
    return new


def replaced(tensors: Sequence[Variable], by: Mapping[Variable, Variable]) -> list[Variable]:
    """Return the tensors with some of the variables under them swapped for others."""
    copies = rebuild(tensors, lambda old, new: by.get(old, new))
    return [copies[x] for x in tensors]


def core_op(node: Apply) -> Op:
    """Return a node's operation, without the Blockwise that batches it."""
    return node.op.core_op if isinstance(node.op, Blockwise) else node.op


def moved_by_first_input(graph: FrozenFunctionGraph) -> Iterator[tuple[Apply, list[int]]]:
    """Yield each node that uses the value of the first input, with the operands that carry it."""
    varying = {graph.inputs[0]}
    for node in graph.toposort():
        moved = [index for index, variable in enumerate(node.inputs) if variable in varying]
        if moved and not isinstance(node.op, Shape | Shape_i):
            varying.update(node.outputs)
            yield node, moved


def is_elementwise(node: Apply, kind: Any) -> bool:
    """Whether `node` applies a scalar operation of the class `kind`."""
    return isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, kind)


def signed_terms(x: Variable, sign: float = 1.0) -> list[tuple[float, Variable]]:
    """Return the signed terms of a sum."""
    op = x.owner.op if x.owner else None
    if isinstance(op, DimShuffle) and op.is_left_expand_dims:
        return signed_terms(x.owner.inputs[0], sign)
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, Neg):
        return signed_terms(x.owner.inputs[0], -sign)
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, Add | Sub | Identity):
        first, *others = x.owner.inputs
        later = -sign if isinstance(op.scalar_op, Sub) else sign
        return signed_terms(first, sign) + [
            term for other in others for term in signed_terms(other, later)
        ]
    return [(sign, x)]


def has_named_dims(value: object) -> bool:
    """Whether `value` is a tensor of `pymc.dims`."""
    return isinstance(value, Variable) and hasattr(value.type, "dims")


def plain(tensors: Sequence[Any]) -> list[Variable]:
    """Return tensors, those of `pymc.dims` too, as plain tensors of the same inputs."""
    tensors = [pt.as_tensor(tensor, allow_xtensor_conversion=True) for tensor in tensors]
    copies = clone_get_equiv([], tensors, copy_inputs=False, copy_orphans=False)
    return rewrite_graph([copies[tensor] for tensor in tensors], include=("lower_xtensor",))


def is_distribution(value: Any) -> bool:
    """Whether `value` is an unnamed distribution, as `.dist()` returns."""
    return isinstance(value, Variable) and _is_random(value) and value.name is None


def sources(outputs: Iterable[Variable], stop: Collection[Variable] = ()) -> set[Variable]:
    """Return the variables whose values, not just shapes, `outputs` use, back as far as `stop`."""
    return set(walk(outputs, lambda x: [] if x in stop else _parents(x)))


def random_sources(tensors: Iterable[Any]) -> list[Variable]:
    """Return the nearest random variables among the `sources` of tensors or arrays."""
    outputs = [x for x in tensors if isinstance(x, Variable)]
    return list(filter(_is_random, walk(outputs, lambda x: [] if _is_random(x) else _parents(x))))


def _is_random(variable: Variable) -> bool:
    return isinstance(variable.owner_op, MeasurableOp | RNGConsumerOp)


def _parents(variable: Variable) -> list[Variable]:
    node = variable.owner
    if node is None or isinstance(node.op, Shape | Shape_i):
        return []
    # Second(a, b) is b in the shape of a.
    return node.inputs[1:] if is_elementwise(node, Second) else node.inputs
