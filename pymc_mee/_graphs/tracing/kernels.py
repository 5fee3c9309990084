"""The steps of a program, with their forward derivatives.

Values are ``(elements, points)`` and tangents ``(directions, elements, points)``; the last two
axes may have length one and broadcast. A tangent of None is zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import sparse, special

from pymc_mee._graphs.tracing.scalars import (
    Stepwise,
    bounded_expm1,
    cosine,
    log1mexp,
    sine,
    softplus,
)
from pymc_mee._utils.typing import Array, Matrix


@dataclass(slots=True)
class Take:
    """Select rows by a slice or an index array."""

    rows: Any

    def __call__(self, x: Array) -> Array:
        return x[..., self.rows, :] if type(self.rows) is slice else x.take(self.rows, axis=-2)


@dataclass(slots=True)
class Pick:
    """Select points, unless one stands for all."""

    points: Array

    def __call__(self, x: Array) -> Array:
        return x if x.shape[-1] == 1 else x.take(self.points, axis=-1)


@dataclass(slots=True)
class Merge:
    """Write each argument to its own rows."""

    places: list[Any]
    size: int

    def __call__(self, *parts: Any) -> Array:
        shapes = [part.shape[::-1] for part in parts if part is not None]
        shape = max(shapes)  # the most points
        blank = np.empty if len(shapes) == len(parts) else np.zeros
        merged = blank((*shape[2:], self.size, shape[0]))
        for rows, part in zip(self.places, parts, strict=True):
            if part is not None:
                merged[..., rows, :] = part
        return merged


@dataclass(slots=True)
class Multiply:
    """Multiply by a constant matrix."""

    matrix: Matrix

    def __call__(self, x: Array) -> Array:
        if x.ndim == 2:
            return self.matrix @ x
        product = self.matrix @ x.swapaxes(0, 1).reshape(x.shape[1], -1)
        return product.reshape(-1, len(x), x.shape[2]).swapaxes(0, 1)


@dataclass(slots=True)
class BlackBox:
    """Call a function that may mix all rows."""

    function: Callable[[Array], Array]

    def __call__(self, x: Array) -> Array:
        return self.function(x)


def links(kernel: Any, place: int, n_inputs: int, n_results: int) -> Matrix:
    """Return which results of a step read which rows of its argument at `place`."""
    if isinstance(kernel, Multiply):
        return sparse.csr_array(kernel.matrix != 0)
    if isinstance(kernel, BlackBox):
        return sparse.csr_array(np.ones((n_results, n_inputs), bool))
    results, inputs = np.arange(n_results), np.arange(n_inputs)
    if isinstance(kernel, Take):
        inputs = inputs[kernel.rows]
    elif isinstance(kernel, Merge):
        results = results[kernel.places[place]]
    results, inputs = np.broadcast_arrays(results, inputs)
    entries = np.ones(len(results), bool), (results, inputs)
    return sparse.csr_array(entries, shape=(n_results, n_inputs))


# Each takes the result and then the arguments.
_PARTIALS: dict[Any, Sequence[Callable[..., Any]]] = {
    np.exp: [lambda y, x: y],
    np.expm1: [lambda y, x: np.exp(x)],
    np.log: [lambda y, x: 1 / x],
    np.log1p: [lambda y, x: 1 / (1 + x)],
    np.log2: [lambda y, x: 1 / (x * np.log(2))],
    np.log10: [lambda y, x: 1 / (x * np.log(10))],
    np.square: [lambda y, x: 2 * x],
    np.sqrt: [lambda y, x: 0.5 / y],
    np.reciprocal: [lambda y, x: -y * y],
    np.abs: [lambda y, x: np.sign(x)],
    np.sin: [lambda y, x: np.cos(x)],
    np.cos: [lambda y, x: -np.sin(x)],
    sine: [lambda y, x: cosine(x)],
    cosine: [lambda y, x: -sine(x)],
    np.tan: [lambda y, x: 1 + y * y],
    np.tanh: [lambda y, x: np.cosh(x) ** -2],
    np.arctan: [lambda y, x: 1 / (1 + x * x)],
    np.power: [lambda y, x, p: p * x ** (p - 1), lambda y, x, p: special.xlogy(y, x)],
    np.maximum: [lambda y, a, b: a >= b, lambda y, a, b: a < b],
    np.minimum: [lambda y, a, b: a <= b, lambda y, a, b: a > b],
    np.mod: [lambda y, a, b: 1.0, lambda y, a, b: -(a // b)],
    np.logaddexp: [lambda y, a, b: np.exp(a - y), lambda y, a, b: np.exp(b - y)],
    special.expit: [lambda y, x: y * special.expit(-x)],
    special.log_expit: [lambda y, x: special.expit(-x)],
    special.erf: [lambda y, x: 2 / np.sqrt(np.pi) * np.exp(-x * x)],
    special.erfc: [lambda y, x: -2 / np.sqrt(np.pi) * np.exp(-x * x)],
    special.gammaln: [lambda y, x: special.psi(x)],
    bounded_expm1: [lambda y, x: np.exp(-np.abs(x))],
    softplus: [lambda y, x: special.expit(x)],
    log1mexp: [lambda y, x: -1 / np.expm1(-x)],
}
_STEPS = (np.floor, np.ceil, np.trunc, np.around, np.sign, np.floor_divide)


def _slope(
    function: Callable[[Array], Array], x: Array, result: Array, direction: Any, step: Array
) -> Array:
    """Differentiate along `direction` by Richardson's extrapolation of central differences.

    `function` is called once, on a stack of arguments.
    """
    steps = np.multiply.outer(4.0 ** -np.arange(7), np.atleast_2d(step))
    ahead, behind = np.split(function(x + np.concatenate([steps, -steps]) * direction), 2)
    coarse = (ahead - behind) / (2 * steps)
    refined = coarse[1:] + np.diff(coarse, axis=0) / 15
    gaps = np.nan_to_num(np.abs(np.diff(refined, axis=0)), nan=np.inf)
    # Rounding grows as the step shrinks, and may make two small steps agree by chance.
    rounding = np.finfo(float).eps * np.abs(result) / step
    best = np.argmin(gaps + np.multiply.outer(4.0 ** np.arange(2, 7), rounding), axis=0)
    return np.take_along_axis(refined[1:], best[None], axis=0)[0]


def _first_step(x: Array) -> Array:
    return 0.02 * np.where(np.abs(x) > 1e-8, np.abs(x), 1.0)


def _partial(function: Any, place: int, result: Array, arguments: list[Array]) -> Any:
    if function in _PARTIALS:
        return _PARTIALS[function][place](result, *arguments)

    def varied(x: Array) -> Array:
        return function(*arguments[:place], x, *arguments[place + 1 :])

    return _slope(varied, arguments[place], result, 1.0, _first_step(arguments[place]))


def _push_black_box(kernel: BlackBox, x: Array, result: Array, tangent: Array) -> Array:
    """Differentiate at one point, in each direction that moves an argument."""

    def on_stack(stack: Array) -> Array:
        return np.array(np.split(kernel(np.hstack(list(stack))), len(stack), axis=1))

    directions = tangent[:, :, 0].T
    step = (_first_step(x) / np.abs(directions)).min(axis=0)
    moving = np.isfinite(step)
    slopes = np.zeros((len(tangent), len(result), 1))
    if moving.any():
        slopes[moving, :, 0] = _slope(on_stack, x, result, directions[:, moving], step[moving]).T
    return slopes


def is_stepwise(kernel: Any) -> bool:
    """Whether a step's result is constant between jumps."""
    return isinstance(kernel, Stepwise) or kernel in _STEPS


def _sum(terms: list[Any]) -> Any:
    return reduce(np.add, terms) if terms else None


def push(kernel: Any, result: Array, arguments: list[Array], tangents: list[Any]) -> Any:
    """Return the tangent of a step's result, given at least one among its arguments."""
    moving = [(place, tangent) for place, tangent in enumerate(tangents) if tangent is not None]
    if kernel is np.multiply:
        return _sum([tangent * arguments[1 - place] for place, tangent in moving])
    if kernel is np.add:
        return _sum([tangent for _, tangent in moving])
    if kernel is np.subtract:
        return _sum([-tangent if place else tangent for place, tangent in moving])
    if kernel is np.negative:
        return -tangents[0]
    if kernel is np.divide:
        return _sum([-result * t if place else t for place, t in moving]) / arguments[1]
    if kernel is np.where:
        branches = [0.0 if tangent is None else tangent for tangent in tangents[1:]]
        return np.where(arguments[0], *branches) if moving[-1][0] else None
    if isinstance(kernel, Merge | Pick):
        return kernel(*tangents)
    if isinstance(kernel, Take | Multiply | BlackBox):
        [x], [tangent] = arguments, tangents
        if tangent.shape[1] != len(x):
            tangent = np.broadcast_to(tangent, (len(tangent), len(x), tangent.shape[2]))
        if type(kernel) is BlackBox:
            return _push_black_box(kernel, x, result, tangent)
        return kernel(tangent)
    if is_stepwise(kernel):
        return None
    slope = partial(_partial, kernel, result=result, arguments=arguments)
    return _sum([np.where(t == 0, 0.0, t * slope(place)) for place, t in moving])
