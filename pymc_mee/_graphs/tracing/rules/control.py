"""Rules for Ops that hold or choose between graphs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.type_other import SliceType, as_symbolic_slice
from pytensor.xtensor.basic import XOp

from pymc_mee._graphs.op_classes import op_classes
from pymc_mee._graphs.tracing.interpreter import (
    Failure,
    Scope,
    UntraceableError,
    rule,
)
from pymc_mee._graphs.tracing.scalars import cast
from pymc_mee._graphs.tracing.symbolic import Symbolic, Value, apply, find_tape
from pymc_mee._graphs.tracing.tape import Check, Tape


@rule(OpFromGraph, despite_failure=True)
def _inline(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    return Scope(zip(op.inner_inputs, values, strict=True)).compute(op.inner_outputs)


@rule(CheckAndRaise)
def _check(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Enforce the conditions on data, as PyMC would, and record those on parameters."""
    value, *conditions = values
    has_no_density = getattr(op, "can_be_replaced_by_ninf", False)
    if not all(type(condition) is Symbolic or condition.all() for condition in conditions):
        if has_no_density:
            return [np.full(value.shape, -np.inf)]
        raise ValueError(op.msg)
    for condition in (x for x in conditions if type(x) is Symbolic):
        if has_no_density and condition.tape.is_log_density:
            value = apply(np.where, condition, value, np.array(-np.inf))
        else:
            condition.tape.checks.append(Check(condition, op.msg, id(node)))
    return [value]


def waive(checks: Iterable[Check], skipped: Value) -> None:
    """Let checks pass where the part of the graph that makes them is `skipped`."""
    for check in checks:
        check.holds = apply(np.maximum, check.holds, skipped)


def _waive_unchosen(node: Any, condition: Value, tape: Tape) -> None:
    """Waive the checks that belong to one branch of an `ifelse`, where the other is taken."""
    count = len(node.outputs)
    test, yes, no = (
        {id(x.owner) for x in ancestors(part)}
        for part in (node.inputs[:1], node.inputs[1 : 1 + count], node.inputs[1 + count :])
    )
    latest = {check.source: check for check in tape.checks}
    for own, skipped in (yes - no, apply(np.subtract, 1.0, condition)), (no - yes, condition):
        waive((latest[source] for source in (own - test) & latest.keys()), skipped)


@rule(*op_classes("conditional.op", "IfElse"), despite_failure=True)
def _if_else(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    condition, yes, no = values[0], values[1 : 1 + op.n_outs], values[1 + op.n_outs :]
    if type(condition) is Failure:
        return [condition] * op.n_outs
    if (tape := find_tape(values)) is not None and tape.checks:
        _waive_unchosen(node, cast(condition, node.inputs[0].type.dtype, "bool"), tape)
    if type(condition) is not Symbolic:
        return yes if condition else no
    pairs = list(zip(yes, no, strict=True))
    if any(Failure in (type(a), type(b)) or a.shape != b.shape for a, b in pairs):
        raise UntraceableError
    return [apply(np.where, condition, *pair) for pair in pairs]


def _constant_slice(value: slice) -> Any:
    ends = value.start, value.stop, value.step
    return as_symbolic_slice(slice(*(None if end is None else int(end) for end in ends)))


@rule(XOp)
def _labelled(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Rewrite an Op on named dimensions as Ops on plain tensors."""
    inputs = [
        _constant_slice(value)
        if isinstance(variable.type, SliceType)
        else (variable.clone() if isinstance(variable, Constant) else variable.type())
        for variable, value in zip(node.inputs, values, strict=True)
    ]
    outputs = [output.values for output in op.make_node(*inputs).outputs]
    lowered = rewrite_graph(outputs, include=("lower_xtensor",))
    return Scope(zip(inputs, values, strict=True)).compute(lowered)
