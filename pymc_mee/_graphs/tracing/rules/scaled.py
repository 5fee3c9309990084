"""Expressions as factor · exp(exponent), which is how log-sum-exp avoids overflow and underflow."""

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from pytensor import scalar as ps
from pytensor.compile.ops import TypeCastingOp
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from scipy import special

from pymc_mee._graphs.op_classes import op_classes
from pymc_mee._graphs.tracing.interpreter import Scope, lower
from pymc_mee._graphs.tracing.scalars import bounded_expm1, softplus
from pymc_mee._graphs.tracing.symbolic import (
    Symbolic,
    Value,
    apply,
    axes_last,
    broadcast,
    constants_of,
    find_tape,
    fold,
    total,
)

MAX_DEPTH = 10  # operations that are looked through
_TINY = -300.0  # the log of an argument below which f(u) = u to rounding, yet far from underflow
ONE = np.array(1.0)
_SOFTMAX = op_classes("tensor.special", "Softmax")
_EXPONENTIALS = (ps.Exp, ps.Expm1, ps.Sigmoid, ps.Softplus, ps.Erfc, *_SOFTMAX)
_MOVES = (TypeCastingOp, DimShuffle, Reshape, SpecifyShape, Subtensor, AdvancedSubtensor)
_POWERS = {ps.Sqrt: 0.5, ps.Sqr: 2.0, ps.Reciprocal: -1.0, ps.Identity: 1.0}
_LINEAR_AT_ZERO = {ps.Log1p: np.log1p, ps.Tanh: np.tanh, ps.ArcTan: np.arctan}
_ARITHMETIC = (ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, Sum)
_IN_FIRST = (*_MOVES, *_POWERS, *_LINEAR_AT_ZERO, ps.Pow)


class Scaled(NamedTuple):
    """factor · exp(exponent). The factor of a value that is surely positive is `ONE` itself."""

    factor: Value
    exponent: Value


def origin(variable: Any, scope: Scope) -> tuple[Any, list[Any]]:
    """Return the Op, or its scalar Op, that computed a variable here, and its inputs."""
    node = variable.owner
    if node is None or variable in scope.given:
        return None, []
    return node.op.scalar_op if isinstance(node.op, Elemwise) else node.op, node.inputs


def real(variable: Any, scope: Scope) -> Value:
    value = scope[variable]
    return value if type(value) is Symbolic else np.asarray(value, float)


def is_one(variable: Any, scope: Scope) -> bool:
    value = scope[variable]
    return type(value) is not Symbolic and value.size == 1 and value.item() == 1


def has_exponential(variable: Any, scope: Scope, depth: int = 0) -> bool:
    op, inputs = origin(variable, scope)
    if depth == MAX_DEPTH or not isinstance(op, _ARITHMETIC + _IN_FIRST):
        return isinstance(op, _EXPONENTIALS)
    if isinstance(op, _MOVES) and find_tape([scope[x] for x in inputs[1:]]):
        return False
    inputs = inputs if isinstance(op, _ARITHMETIC) else inputs[:1]
    return any(has_exponential(x, scope, depth + 1) for x in inputs)


def _plain(value: Value) -> Scaled:
    if type(value) is Symbolic:
        return Scaled(value, np.array(0.0))
    return Scaled(np.sign(value) if (value < 0).any() else ONE, np.log(np.abs(value)))


def scaled(variable: Any, scope: Scope, depth: int = 0) -> Scaled:
    """Return a variable's value, with the exponentials in it kept apart."""
    if not has_exponential(variable, scope, depth):
        return _plain(real(variable, scope))
    op, inputs = origin(variable, scope)
    if isinstance(op, _EXPONENTIALS):
        return _exponential(op, inputs[0], scope, depth + 1)
    if isinstance(op, ps.Sub) and (excess := _excess(inputs, scope, depth + 1)):
        return excess
    if isinstance(op, ps.Add | ps.Sub):
        return _sum(variable, scope, depth + 1)
    if isinstance(op, ps.Mul | ps.TrueDiv):
        first, *others = (scaled(x, scope, depth + 1) for x in inputs)
        others = others if isinstance(op, ps.Mul) else [_power(others[0], -ONE)]
        return reduce(_product, others, first)
    inner = scaled(inputs[0], scope, depth + 1)
    if isinstance(op, ps.Neg):
        return _negative(inner)
    if isinstance(op, ps.Pow):
        return _power(inner, real(inputs[1], scope))
    if type(op) in _POWERS:
        return _power(inner, np.array(_POWERS[type(op)]))
    if type(op) in _LINEAR_AT_ZERO:
        if isinstance(op, ps.Log1p) and inner.factor is ONE:
            return _softplus(inner.exponent)
        argument, rest = _lifted(inner)
        return Scaled(apply(_LINEAR_AT_ZERO[type(op)], argument), rest)
    shape, settings = scope[inputs[0]].shape, [scope[x] for x in inputs[1:]]
    factor, exponent = (broadcast(part, shape) for part in inner)
    if isinstance(op, Sum):
        if not exponent.size:
            return _plain(real(variable, scope))
        factor, exponent = axes_last(factor, op.axis), axes_last(exponent, op.axis)
        top = fold(np.logaddexp, exponent)
        if inner.factor is ONE:
            return Scaled(ONE, top)
        return Scaled(total(_over(Scaled(factor, exponent), top[..., None])), top)
    [factor], [exponent] = (
        lower(op, variable.owner, [part, *settings], scope) for part in (factor, exponent)
    )
    return Scaled(ONE if inner.factor is ONE else factor, exponent)


def _exponential(op: Any, argument: Any, scope: Scope, depth: int) -> Scaled:
    x = real(argument, scope)
    if isinstance(op, ps.Exp):
        return Scaled(ONE, x)
    if isinstance(op, ps.Expm1):
        return _expm1(*lifted_argument(argument, scope, depth))
    if isinstance(op, ps.Sigmoid):
        return Scaled(ONE, apply(special.log_expit, x))
    if isinstance(op, ps.Softplus):
        return _softplus(x)
    if isinstance(op, ps.Erfc):
        tail = apply(special.log_ndtr, apply(np.multiply, x, -np.sqrt(2)))
        return Scaled(ONE, apply(np.add, tail, np.log(2)))
    lengths = list(x.shape)
    for axis in range(x.ndim) if op.axis is None else np.atleast_1d(op.axis):
        lengths[axis] = 1
    log_total = fold(np.logaddexp, axes_last(x, op.axis)).reshape(lengths)
    return Scaled(ONE, apply(np.subtract, x, log_total))


def _at_least_tiny(exponent: Value) -> tuple[Value, Value]:
    """Split an exponent into a part that cannot underflow, and the rest."""
    rest = apply(np.minimum, apply(np.subtract, exponent, _TINY), 0.0)
    return apply(np.maximum, exponent, _TINY), rest


def _lifted(value: Scaled) -> tuple[Value, Value]:
    """Return u and r such that f(value) = f(u) exp(r) for any f that is linear at 0."""
    raised, rest = _at_least_tiny(value.exponent)
    return apply(np.multiply, value.factor, apply(np.exp, raised)), rest


def lifted_argument(variable: Any, scope: Scope, depth: int) -> tuple[Value, Value]:
    """Return the argument of a function that is linear at 0, lifted if it may underflow."""
    if depth < MAX_DEPTH and has_exponential(variable, scope, depth):
        return _lifted(scaled(variable, scope, depth))
    return real(variable, scope), np.array(0.0)


def _expm1(x: Value, rest: Value) -> Scaled:
    return Scaled(apply(bounded_expm1, x), apply(np.add, apply(np.maximum, x, 0.0), rest))


def _softplus(x: Value) -> Scaled:
    raised, rest = _at_least_tiny(x)
    return Scaled(ONE, apply(np.add, apply(np.log, apply(softplus, raised)), rest))


def _negative(value: Scaled) -> Scaled:
    return Scaled(apply(np.negative, value.factor), value.exponent)


def _is_zero(exponent: Value) -> Any:
    return constants_of(exponent) == -np.inf


def _product(left: Scaled, right: Scaled) -> Scaled:
    exponent = apply(np.add, left.exponent, right.exponent)
    if (zero := _is_zero(left.exponent) | _is_zero(right.exponent)).any():
        exponent = apply(np.where, zero, np.array(-np.inf), exponent)  # as a mask does
    if left.factor is ONE or right.factor is ONE:
        return Scaled(right.factor if left.factor is ONE else left.factor, exponent)
    return Scaled(apply(np.multiply, left.factor, right.factor), exponent)


def _power(base: Scaled, power: Value) -> Scaled:
    factor, exponent = base
    if (zero := _is_zero(exponent)).any() and (type(power) is Symbolic or (power <= 0).any()):
        factor, exponent = (apply(np.where, zero, np.array(0.0), part) for part in base)
    factor = ONE if factor is ONE else apply(np.power, factor, power)
    return Scaled(factor, apply(np.multiply, exponent, power))


def _over(value: Scaled, top: Value) -> Value:
    """Return value / exp(top)."""
    top = apply(np.where, _is_zero(top), np.array(0.0), top)
    return apply(np.multiply, value.factor, apply(np.exp, apply(np.subtract, value.exponent, top)))


def _sum(variable: Any, scope: Scope, depth: int) -> Scaled:
    op, inputs = origin(variable, scope)
    has_exponentials = [has_exponential(x, scope, depth) for x in inputs]
    pairs = zip(inputs, has_exponentials, strict=True)
    if any(type(scope[x]) is Symbolic and not has for x, has in pairs):
        return _plain(real(variable, scope))  # a parameter keeps the sum from underflowing
    terms = [scaled(x, scope, depth) for x in inputs]
    terms = terms if isinstance(op, ps.Add) else [terms[0], _negative(terms[1])]
    is_positive = all(term.factor is ONE for term in terms)
    if not is_positive and not all(has_exponentials):
        return _plain(real(variable, scope))
    top = reduce(partial(apply, np.logaddexp), [term.exponent for term in terms])
    if is_positive:
        return Scaled(ONE, top)
    return Scaled(reduce(partial(apply, np.add), [_over(term, top) for term in terms]), top)


def _excess(inputs: list[Any], scope: Scope, depth: int) -> Scaled | None:
    """Return a difference between 1 and an exponential or a sigmoid."""
    for one, other in (inputs, inputs[::-1]):
        op, arguments = origin(other, scope)
        if isinstance(op, ps.Exp) and is_one(one, scope):
            excess = _expm1(*lifted_argument(arguments[0], scope, depth))
            return _negative(excess) if one is inputs[0] else excess
        if isinstance(op, ps.Sigmoid) and is_one(one, scope):
            x = apply(np.negative, real(arguments[0], scope))
            shortfall = Scaled(ONE, apply(special.log_expit, x))
            return shortfall if one is inputs[0] else _negative(shortfall)
    return None
