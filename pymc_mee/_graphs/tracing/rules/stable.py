"""Forms of logarithms and ratios of exponentials that neither overflow nor cancel.

Each function returns None where the expression is not of its form.
"""

from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.special import Softmax
from scipy import special

from pymc_mee._graphs.tracing.interpreter import Scope
from pymc_mee._graphs.tracing.rules.movement import shuffle
from pymc_mee._graphs.tracing.scalars import log1mexp
from pymc_mee._graphs.tracing.symbolic import Symbolic, Value, apply, axes_last, fold, move

MAX_DEPTH = 6


def origin(variable: Any, scope: Scope) -> tuple[Any, list[Any]]:
    """Return the Op, or its scalar Op, that computed a variable here, and its inputs."""
    node = variable.owner
    if node is None or variable in scope.given:
        return None, []
    return node.op.scalar_op if isinstance(node.op, Elemwise) else node.op, node.inputs


def _real(variable: Any, scope: Scope) -> Value:
    value = scope[variable]
    return value if type(value) is Symbolic else np.asarray(value, float)


def _is_one(variable: Any, scope: Scope) -> bool:
    value = scope[variable]
    return type(value) is not Symbolic and value.size == 1 and value.item() == 1


def _log_of(variable: Any, scope: Scope, depth: int = 0) -> Value:
    """Return the logarithm of an exponential, or of sums and ratios of them and constants."""
    op, inputs = origin(variable, scope)
    if isinstance(op, ps.Exp):
        return _real(inputs[0], scope)
    if isinstance(op, ps.math.Sigmoid):
        return apply(special.log_expit, _real(inputs[0], scope))
    if isinstance(op, ps.math.Erfc):
        tail = apply(special.log_ndtr, apply(np.multiply, scope[inputs[0]], -np.sqrt(2)))
        return apply(np.add, tail, np.log(2))
    if isinstance(op, Softmax):
        logits = scope[inputs[0]]
        lengths = list(logits.shape)
        for axis in range(logits.ndim) if op.axis is None else np.atleast_1d(op.axis):
            lengths[axis] = 1
        log_total = fold(np.logaddexp, axes_last(logits, op.axis))
        return apply(np.subtract, logits, move(lambda x: x.reshape(lengths), log_total))
    if depth == MAX_DEPTH or not isinstance(op, ps.Add | ps.TrueDiv | Sum | DimShuffle):
        return None
    logs = [_log_of(term, scope, depth + 1) for term in inputs]
    if all(log is None for log in logs):
        return None
    for place, term in enumerate(inputs):
        if logs[place] is None:
            if type(scope[term]) is Symbolic or (scope[term] < 0).any():
                return None
            logs[place] = np.log(scope[term], dtype=float)
    if isinstance(op, ps.TrueDiv):
        return apply(np.subtract, *logs)
    if isinstance(op, DimShuffle):
        return shuffle(op, logs[0])
    if isinstance(op, Sum):
        return fold(np.logaddexp, axes_last(logs[0], op.axis)) if logs[0].size else None
    return reduce(partial(apply, np.logaddexp), logs)


def _log_of_complement(variable: Any, scope: Scope) -> Value:
    op, inputs = origin(variable, scope)
    if isinstance(op, ps.math.Sigmoid):
        return apply(special.log_expit, apply(np.negative, _real(inputs[0], scope)))
    log = _log_of(variable, scope)
    return None if log is None else apply(log1mexp, log)


def _log(inputs: list[Any], scope: Scope) -> Value:
    if (log := _log_of(inputs[0], scope)) is not None:
        return log
    op, terms = origin(inputs[0], scope)
    if isinstance(op, ps.Sub) and _is_one(terms[0], scope):
        return _log_of_complement(terms[1], scope)
    if isinstance(op, ps.Add) and len(terms) == 2:
        for one, other in (terms, terms[::-1]):
            if _is_one(one, scope):
                return apply(np.log1p, _real(other, scope))
    return None


def _log1p(inputs: list[Any], scope: Scope) -> Value:
    op, terms = origin(inputs[0], scope)
    if isinstance(op, ps.Neg):
        return _log_of_complement(terms[0], scope)
    log = _log_of(inputs[0], scope)
    return None if log is None else apply(np.logaddexp, np.array(0.0), log)


def _difference(inputs: list[Any], scope: Scope) -> Value:
    for one, other in (inputs, inputs[::-1]):
        op, arguments = origin(other, scope)
        if isinstance(op, ps.Exp | ps.math.Sigmoid) and _is_one(one, scope):
            x = _real(arguments[0], scope)
            if isinstance(op, ps.Exp):
                excess = apply(np.expm1, x)
            else:
                excess = apply(np.negative, apply(special.expit, apply(np.negative, x)))
            return apply(np.negative, excess) if one is inputs[0] else excess
    return None


def _factors(variable: Any, scope: Scope, depth: int = 0) -> list[Any]:
    op, inputs = origin(variable, scope)
    if depth == MAX_DEPTH or not isinstance(op, ps.Mul):
        return [variable]
    return [factor for term in inputs for factor in _factors(term, scope, depth + 1)]


def _ratio(inputs: list[Any], scope: Scope) -> Value:
    factors = _factors(inputs[0], scope)
    for place, factor in enumerate(factors):
        op, arguments = origin(factor, scope)
        if isinstance(op, ps.Exp) and (below := _log_of(inputs[1], scope)) is not None:
            ratio = apply(np.exp, apply(np.subtract, scope[arguments[0]], below))
            others = [scope[other] for other in factors[:place] + factors[place + 1 :]]
            return reduce(partial(apply, np.multiply), others, ratio)
    return None


_FORMS = {ps.Log: _log, ps.Log1p: _log1p, ps.Sub: _difference, ps.TrueDiv: _ratio}


def stable_form(op: Any, node: Any, scope: Scope) -> Value:
    """Return the value of an elementwise node by a safer route, if there is one."""
    form = _FORMS.get(type(op))
    if form is None or "float" not in node.outputs[0].type.dtype:
        return None
    return form(node.inputs, scope)
