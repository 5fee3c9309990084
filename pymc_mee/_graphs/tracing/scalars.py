"""Vectorised float64 forms of PyTensor's scalar operations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from pkgutil import resolve_name
from typing import Any

import numpy as np
from numpy.lib.introspect import opt_func_info
from pytensor import scalar as ps
from scipy import special

from pymc_mee._graphs.op_classes import op_classes
from pymc_mee._graphs.tracing.symbolic import Symbolic, Value, apply, broadcast, find_tape
from pymc_mee._utils.monitor import count_call
from pymc_mee._utils.typing import Array


def widen(value: Any) -> Any:
    """Return numeric data as float64, int64, complex128 or bool, and anything else as it is."""
    if not isinstance(value, np.ndarray | np.generic | float | int):
        return value
    array = np.asarray(value)
    return array.astype(wide_dtype(array.dtype), copy=False)


def wide_dtype(dtype: Any) -> Any:
    """Return the type in which values of `dtype` are computed."""
    return {"f": float, "i": np.int64, "u": np.int64, "c": complex}.get(np.dtype(dtype).kind, dtype)


def softplus(x: Array) -> Array:
    """Return log(1 + exp(x))."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def log1mexp(x: Array) -> Array:
    """Return log(1 − exp(x))."""
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def bounded_expm1(x: Array) -> Array:
    """Return (exp(x) − 1) / exp(max(x, 0))."""
    return np.copysign(np.expm1(-np.abs(x)), x)


def sine(x: Array) -> Array:
    """Return sin x from the tangent of half the angle."""
    tangent = np.tan(x / 2)
    return tangent / (0.5 + 0.5 * tangent**2)


def cosine(x: Array) -> Array:
    """Return cos x likewise, to the rounding of a number near 1."""
    return 2 / (1 + np.tan(x / 2) ** 2) - 1


# Where NumPy has a vector form of tan, that is ten times as quick as its sin and cos of a float64.
_TANGENT = opt_func_info("^tan$").get("tan", {}).get("dd", {}).get("current", "baseline")
QUICKER_FORMS: dict[Any, Any] = {} if "baseline" in _TANGENT else {np.sin: sine, np.cos: cosine}


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return whole + np.trunc(2 * (x - whole))


def _clip(x: Array, lower: Array, upper: Array) -> Array:
    return np.where(x < lower, lower, np.minimum(x, upper))


def _polygamma(order: Array, x: Array) -> Array:
    return special.polygamma(np.asarray(order).astype(int), x)


def _multiply_without_zeros(x: Array, y: Array) -> Array:
    return np.where(x == 0, y, np.where(y == 0, x, x * y))


def _one_by_one(op: Any, dtype: Any, *arguments: Array) -> Array:
    count_call()  # as a black box, which is kept off threads
    return np.vectorize(op.impl, otypes=[dtype])(*arguments)


@dataclass(frozen=True)
class Stepwise:
    """An operation with integer or boolean results, on the floats that a tape holds."""

    function: Callable[..., Array]
    dtype: Any = float  # of the arguments

    def __call__(self, *arguments: Array) -> Array:
        typed = (argument.astype(self.dtype, copy=False) for argument in arguments)
        return self.function(*typed).astype(float)


_ARRAY_FORMS: tuple[tuple[str, str, Callable[..., Array]], ...] = (
    ("tensor.math", "MulWithoutZeros", _multiply_without_zeros),
    ("scalar", "Clip", _clip),
    ("scalar", "RoundHalfAwayFromZero", _round_half_away),
    ("scalar.math", "Softplus", softplus),
    ("scalar.math", "Log1mexp", log1mexp),
    ("scalar.math", "PolyGamma", _polygamma),
    ("scalar.math", "TriGamma", partial(_polygamma, np.array(1))),
)
_FUNCTIONS = {op: form for module, name, form in _ARRAY_FORMS for op in op_classes(module, name)}
_BITWISE = (ps.AND, ps.OR, ps.XOR, ps.Invert)
_OVERFLOWING = (ps.Add, ps.Sub, ps.Mul, ps.Pow, ps.Sqr, ps.Neg, ps.Abs, ps.IntDiv, ps.Invert)
_VARIADIC = (ps.Add, ps.Mul, ps.Maximum, ps.Minimum, ps.AND, ps.OR, ps.XOR)


def scalar_function(op: Any, dtype: str, *, symbolic: bool) -> Callable[..., Array]:
    """Return the array function of a scalar Op whose result has type `dtype`."""
    if type(op) not in _FUNCTIONS:
        if getattr(op, "nfunc_spec", None) is None:
            return partial(_one_by_one, op, float if symbolic else wide_dtype(dtype))
        name = op.nfunc_spec[0]
        _FUNCTIONS[type(op)] = resolve_name(name) if "." in name else getattr(np, name)
    function = _FUNCTIONS[type(op)]
    if symbolic and isinstance(op, _BITWISE):
        return Stepwise(function, wide_dtype(dtype))
    if symbolic and isinstance(op, ps.LogicalComparison | ps.FixedLogicalComparison):
        return Stepwise(function)
    return function


def _wrap_around(dtype: str, x: Array) -> Array:
    return x.astype(np.int64).astype(dtype).astype(np.int64)


def in_range(value: Value, dtype: str) -> Value:
    """Let a whole result overflow as it does in a bool or a short integer."""
    if dtype == "bool":
        test = Stepwise(np.not_equal) if type(value) is Symbolic else np.not_equal
        return apply(test, value, np.array(0.0))
    if "int" not in dtype or dtype.endswith("64"):
        return value
    wrap = partial(_wrap_around, dtype)
    return apply(Stepwise(wrap) if type(value) is Symbolic else wrap, value)


def cast(value: Value, source: str, target: str) -> Value:
    """Convert between kinds of number as PyTensor does, but keep every float at float64."""
    if type(value) is Symbolic and "int" in target and "float" in source:
        value = apply(np.trunc, value)
    if not np.can_cast(source, target):
        value = in_range(value, target)
    return value if type(value) is Symbolic else value.astype(wide_dtype(target), copy=False)


def apply_scalar_op(op: Any, node: Any, values: list[Value]) -> Value:
    """Apply a scalar Op with one output to arrays."""
    dtype = node.outputs[0].type.dtype
    if isinstance(op, ps.Cast | ps.Identity):
        return cast(values[0], node.inputs[0].type.dtype, dtype)
    if isinstance(op, ps.Second):
        return broadcast(values[1], np.broadcast_shapes(values[0].shape, values[1].shape))
    symbolic = find_tape(values) is not None
    if not symbolic and dtype != "bool" and not isinstance(op, ps.Switch):
        # NumPy would take the exponential of a bool in float16, and refuse 2 ** -1 in integers.
        least = wide_dtype(dtype)
        values = [v.astype(np.promote_types(v.dtype, least), copy=False) for v in values]
    function = partial(apply, scalar_function(op, dtype, symbolic=symbolic))
    result = reduce(function, values) if isinstance(op, _VARIADIC) else function(*values)
    if isinstance(op, _OVERFLOWING) and not (dtype == "bool" and isinstance(op, ps.Invert)):
        result = in_range(result, dtype)
    return result if type(result) is Symbolic else result.astype(wide_dtype(dtype), copy=False)
