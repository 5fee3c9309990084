"""Rules for Ops that hold or choose between graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Constant
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.type_other import SliceType, as_symbolic_slice
from pytensor.xtensor.basic import XOp

from pymc_mee._graphs.tracing.interpreter import (
    Failure,
    Scope,
    UntraceableError,
    lower,
    lower_despite_failure,
)
from pymc_mee._graphs.tracing.symbolic import Symbolic, Value, apply


@lower_despite_failure.register(OpFromGraph)
@lower.register(OpFromGraph)
def _inline(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return Scope(zip(op.inner_inputs, values, strict=True)).compute(op.inner_outputs)


@lower.register(CheckAndRaise)
def _check(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Enforce the conditions on data, as PyMC would. Those on parameters pass."""
    if all(type(condition) is Symbolic or condition.all() for condition in values[1:]):
        return values[:1]
    if getattr(op, "can_be_replaced_by_ninf", False):
        return [np.full(values[0].shape, -np.inf)]
    raise ValueError(op.msg)


@lower_despite_failure.register(IfElse)
@lower.register(IfElse)
def _if_else(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    condition, yes, no = values[0], values[1 : 1 + op.n_outs], values[1 + op.n_outs :]
    if type(condition) is Failure:
        return [condition] * op.n_outs
    if type(condition) is not Symbolic:
        return yes if condition else no
    pairs = list(zip(yes, no, strict=True))
    if any(Failure in (type(a), type(b)) or a.shape != b.shape for a, b in pairs):
        raise UntraceableError
    return [apply(np.where, condition, *pair) for pair in pairs]


@lower.register(XOp)
def _labelled(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Rewrite an Op on named dimensions as Ops on plain tensors."""
    inputs = [
        as_symbolic_slice(value)
        if isinstance(variable.type, SliceType)
        else (variable.clone() if isinstance(variable, Constant) else variable.type())
        for variable, value in zip(node.inputs, values, strict=True)
    ]
    outputs = [output.values for output in op.make_node(*inputs).outputs]
    lowered = rewrite_graph(outputs, include=("lower_xtensor",))
    return Scope(zip(inputs, values, strict=True)).compute(lowered)
