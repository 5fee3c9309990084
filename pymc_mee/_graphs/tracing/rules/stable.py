"""Forms of logarithms and ratios of exponentials that neither overflow nor cancel.

So log(1 − exp(−exp(z) t)) stays z + log t far out in a tail of z, where the plain form underflows.
Each function returns None where the expression is not of its form.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor import scalar as ps
from scipy import special

from pymc_mee._graphs.tracing.interpreter import Scope
from pymc_mee._graphs.tracing.rules.scaled import (
    MAX_DEPTH,
    ONE,
    has_exponential,
    is_one,
    lifted_argument,
    origin,
    real,
    scaled,
)
from pymc_mee._graphs.tracing.scalars import log1mexp
from pymc_mee._graphs.tracing.symbolic import (
    Value,
    apply,
    broadcast,
)


def _log_of_positive(variable: Any, scope: Scope) -> Value:
    """Return the logarithm of an expression of exponentials that is surely positive."""
    if not has_exponential(variable, scope):
        return None
    factor, exponent = scaled(variable, scope)
    return exponent if factor is ONE else None


def _log1mexp(inputs: list[Any], scope: Scope) -> Value:
    x, rest = lifted_argument(inputs[0], scope, 0)
    return apply(np.add, apply(log1mexp, x), rest)


def _log_of_complement(variable: Any, scope: Scope) -> Value:
    op, inputs = origin(variable, scope)
    if isinstance(op, ps.Exp):
        return _log1mexp(inputs, scope)
    if isinstance(op, ps.Sigmoid):
        return apply(special.log_expit, apply(np.negative, real(inputs[0], scope)))
    log = _log_of_positive(variable, scope)
    return None if log is None else apply(log1mexp, log)


def _log(inputs: list[Any], scope: Scope) -> Value:
    op, terms = origin(inputs[0], scope)
    if isinstance(op, ps.Sub) and is_one(terms[0], scope):
        return _log_of_complement(terms[1], scope)
    if isinstance(op, ps.Add) and len(terms) == 2:
        for one, other in (terms, terms[::-1]):
            if is_one(one, scope):
                log = _log1p([other], scope)
                return apply(np.log1p, real(other, scope)) if log is None else log
    if not has_exponential(inputs[0], scope):
        return None
    factor, exponent = scaled(inputs[0], scope)
    return apply(np.add, apply(np.log, factor), exponent)


def _log_to_base(base: float, inputs: list[Any], scope: Scope) -> Value:
    log = _log(inputs, scope)
    return None if log is None else apply(np.divide, log, np.log(base))


def _log1p(inputs: list[Any], scope: Scope) -> Value:
    op, terms = origin(inputs[0], scope)
    if isinstance(op, ps.Neg):
        return _log_of_complement(terms[0], scope)
    log = _log_of_positive(inputs[0], scope)
    return None if log is None else apply(np.logaddexp, np.array(0.0), log)


def _difference(inputs: list[Any], scope: Scope) -> Value:
    for one, other in (inputs, inputs[::-1]):
        op, arguments = origin(other, scope)
        if isinstance(op, ps.Exp | ps.Sigmoid) and is_one(one, scope):
            x = real(arguments[0], scope)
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
        if isinstance(op, ps.Exp):
            if (below := _log_of_positive(inputs[1], scope)) is None:
                return None
            ratio = apply(np.exp, apply(np.subtract, scope[arguments[0]], below))
            others = [scope[other] for other in factors[:place] + factors[place + 1 :]]
            return reduce(partial(apply, np.multiply), others, ratio)
    return None


_FORMS: dict[type, Callable[[list[Any], Scope], Value]] = {
    ps.Log: _log,
    ps.Log2: partial(_log_to_base, 2.0),
    ps.Log10: partial(_log_to_base, 10.0),
    ps.Log1p: _log1p,
    ps.Log1mexp: _log1mexp,
    ps.Sub: _difference,
    ps.TrueDiv: _ratio,
}


def stable_form(op: Any, node: Any, scope: Scope) -> Value:
    """Return the value of an elementwise node by a safer route, if there is one."""
    form = _FORMS.get(type(op))
    if form is None or "float" not in node.outputs[0].type.dtype:
        return None
    if (value := form(node.inputs, scope)) is None:
        return None
    shape = np.broadcast_shapes(*(scope[x].shape for x in node.inputs))
    return value if value.shape == shape else broadcast(value, shape)
