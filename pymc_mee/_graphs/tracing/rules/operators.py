"""Large linear maps of an image, recorded as their products and not entry by entry."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np
from pytensor.gradient import grad
from pytensor.graph.null_type import NullType
from scipy import fft

from pymc_mee._graphs.tracing.interpreter import Failure, Scope
from pymc_mee._graphs.tracing.symbolic import Symbolic, Value, apply, matvec
from pymc_mee._graphs.traversal import sources
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.operators import MANY_UNKNOWNS, MOST_WRITTEN, Operator
from pymc_mee._utils.typing import Array

_FEWEST_INPUTS = 16  # of an Op that is tried for linearity; nodes can serve fewer
_ADJOINT = 1e-9  # the relative error allowed in y·Ax = x·Aᵀy
_FAR, _BENT = 2.0**40, 1e-6  # a size of input past any saturation, and what rounding may bend there


def _through(
    value: Symbolic,
    shape: tuple[int, ...],
    forward: Callable[[Array], Array],
    adjoint: Callable[[Array], Array],
) -> Value:
    """Record a linear map of a tensor to one of this shape."""
    own, size = value.shape, math.prod(shape)
    operator = Operator(
        (size, value.size),
        lambda x: forward(x.reshape(own)).ravel(),
        lambda y: adjoint(y.reshape(shape)).ravel(),
    )
    matrix = operator if value.tape.takes_operators else operator.written
    return matvec(matrix, value.reshape(-1)).reshape(shape)


def convolved(signal: Symbolic, kernel: Array, ndim: int) -> Value:
    """Return the valid part of a convolution over the last `ndim` axes, by FFTs."""
    axes, lengths = tuple(range(-ndim, 0)), signal.shape[-ndim:]
    periods = [fft.next_fast_len(length, real=True) for length in lengths]
    shape = [n - k + 1 for n, k in zip(lengths, kernel.shape[-ndim:], strict=True)]
    # As a correlation, whose valid part comes first, so that each way only pads and cuts the end.
    backward = fft.rfftn(np.flip(kernel, axes).astype(float), periods, axes)

    def filtered(spectrum: Array, kept: Sequence[int]) -> Callable[[Array], Array]:
        def product(x: Array) -> Array:
            transform = fft.rfftn(x, periods, axes)
            transform *= spectrum
            return fft.irfftn(transform, periods, axes, overwrite_x=True)[(..., *map(slice, kept))]

        return product

    maps = filtered(backward.conj(), shape), filtered(backward, lengths)
    return _through(signal, (*signal.shape[:-ndim], *shape), *maps)


def transformed(value: Symbolic, lengths: tuple[int, ...], is_inverse: bool) -> Value | None:
    """Return a batch of real FFTs, unscaled and with the two parts on a last axis, or inverses."""
    axes, count = tuple(range(1, 1 + len(lengths))), value.shape[0]
    shapes = [(count, *lengths), (count, *lengths[:-1], lengths[-1] // 2 + 1, 2)]
    if value.shape != shapes[is_inverse]:
        return None
    # The inverse counts twice each frequency that stands for its negative too.
    times = 1.0 + (2 * np.indices(shapes[1][-2:])[0] % lengths[-1] > 0)

    def there(x: Array) -> Array:
        return fft.rfftn(x, axes=axes).view(float).reshape(shapes[1])

    def back(parts: Array) -> Array:
        spectrum = np.ascontiguousarray(parts, float).view(complex)[..., 0]
        return fft.irfftn(spectrum, lengths, axes, norm="forward")

    if is_inverse:
        return _through(value, shapes[0], back, lambda y: there(y) * times)
    return _through(value, shapes[1], there, lambda y: back(y / times))


def as_linear(
    node: Any, values: list[Value], function: Callable[[Array], list[Array]], shape: tuple[int, ...]
) -> Value | None:
    """Record a node of one output as an affine map, if its gradient shows it to be one.

    `function` is the node as a function of its one symbolic input.
    """
    [place] = (at for at, value in enumerate(values) if type(value) is Symbolic)
    value, [output] = values[place], node.outputs
    if value.size < _FEWEST_INPUTS:
        return None
    if value.size * math.prod(shape) > MOST_WRITTEN and not value.tape.takes_operators:
        return None
    given, weights = node.inputs[place], output.type()
    try:
        pulled = grad(None, given, known_grads={output: weights}, null_gradients="return")
    except Exception:  # a gradient that fails, however it does, was not asked for
        return None
    if isinstance(pulled.type, NullType) or given in sources([pulled]):
        return None
    origin = np.zeros(value.shape)
    known = dict(zip(node.inputs, values, strict=True)) | {given: origin, output: np.zeros(shape)}

    def forward(x: Array) -> Array:
        return np.array(function(x)[0])  # a copy, in case the Op keeps one buffer

    def adjoint(y: Array) -> Any:
        return copy(Scope(known | {weights: y}).compute([pulled])[0])

    rng = np.random.default_rng(0)
    x, y = rng.standard_normal(value.shape), rng.standard_normal(shape)
    try:
        offset, image, far, back = forward(origin), forward(x), forward(_FAR * x), adjoint(y)
    except (ArithmeticError, IndexError, ValueError):
        return None
    if type(back) is Failure or np.shape(back) != x.shape or not back.any():
        return None
    if not np.linalg.norm((far - offset) / _FAR + offset - image) <= _BENT * np.linalg.norm(image):
        return None  # its gradient leaves out a saturation
    error = abs(np.vdot(y, image - offset) - np.vdot(back, x))
    if not error <= _ADJOINT * np.linalg.norm(image):
        if value.size <= MANY_UNKNOWNS:
            return None
        raise ModelError(
            f"The gradient of {node.op} is that of a linear map, but is not the adjoint of its "
            f"`perform`: y·Ax and x·Aᵀy differ by {error / np.linalg.norm(image):.1g} of their "
            "size. Give it the exact transpose, in float64, or use a scipy.sparse matrix."
        )
    if not offset.any():
        return _through(value, shape, forward, adjoint)
    return apply(np.add, _through(value, shape, lambda x: forward(x) - offset, adjoint), offset)
