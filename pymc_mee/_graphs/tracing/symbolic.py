"""Array arithmetic that computes on constants at once and records the rest on a tape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from scipy import sparse

from pymc_mee._graphs.tracing.tape import CONSTANT, Call, Dot, Map, Tape, check_size
from pymc_mee._utils.operators import FACTORABLE, Operator, is_imaging
from pymc_mee._utils.typing import Array, Matrix

# Above this many nonzeros, a matrix is applied column by column and not repeated along a diagonal.
MAX_KRONECKER = 4_000_000
_MOST_UNROLLED = 2**17  # entries of a map that is written out, though an operator would do
_FEW_SUMS = 16  # of each column, up to which a product is a regression's and not an image's
_HIGHEST_POWER = 16  # that is multiplied out, which loses about a bit for each doubling


@dataclass(slots=True)
class Symbolic:
    """A tensor of which at least one entry depends on the parameters."""

    tape: Tape
    ids: Array
    constants: Array | None = None  # the values where `ids` is CONSTANT, and 0 elsewhere

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    @property
    def ndim(self) -> int:
        return self.ids.ndim

    @property
    def size(self) -> int:
        return self.ids.size

    def __getitem__(self, index: Any) -> Any:
        return move(lambda x: x[index], self)

    def reshape(self, shape: Any) -> Any:
        return move(lambda x: x.reshape(shape), self)

    def transpose(self, axes: Any = None) -> Any:
        return move(lambda x: x.transpose(axes), self)


type Value = Any  # a Symbolic or a constant


def find_tape(values: Sequence[Value]) -> Tape | None:
    """Return the tape of the first symbolic value."""
    for value in values:
        if type(value) is Symbolic:
            return value.tape
    return None


def ids_of(value: Value) -> Array:
    """Return the ids of any value's entries."""
    return value.ids if type(value) is Symbolic else np.broadcast_to(CONSTANT, np.shape(value))


def constants_of(value: Value) -> Array:
    """Return any value's constant entries, and 0 for the others."""
    if type(value) is not Symbolic:
        return np.asarray(value, float)
    return np.broadcast_to(0.0, value.shape) if value.constants is None else value.constants


def _is_pure(value: Value) -> bool:
    return type(value) is Symbolic and value.constants is None


def _mixed(tape: Tape, ids: Array, constants: Array) -> Value:
    fixed = ids == CONSTANT
    return constants if fixed.all() else Symbolic(tape, ids, constants if fixed.any() else None)


def move(function: Callable[..., Any], *values: Value) -> Value:
    """Apply a function that only copies entries."""
    tape = find_tape(values)
    if tape is None:
        return np.asarray(function(*values))
    ids = np.asarray(function(*map(ids_of, values)))
    if ids.size and all(map(_is_pure, values)):
        return Symbolic(tape, ids)
    return _mixed(tape, ids, np.asarray(function(*map(constants_of, values))))


def broadcast(value: Value, shape: Any) -> Value:
    """Broadcast without copying."""
    if type(value) is Symbolic:
        check_size(math.prod(shape))
    return move(lambda x: np.broadcast_to(x, shape), value)


def concatenate(values: Sequence[Value], axis: int = 0) -> Value:
    """Join along an existing axis."""
    return values[0] if len(values) == 1 else move(lambda *x: np.concatenate(x, axis), *values)


def stack(values: Sequence[Value]) -> Value:
    """Join along a new first axis."""
    return move(lambda *x: np.array(x), *values)


def axes_last(value: Value, axes: Any) -> Value:
    """Merge `axes`, or all axes for None, into one last axis."""
    merged = range(value.ndim) if axes is None else normalize_axis_tuple(axes, value.ndim)
    kept = [axis for axis in range(value.ndim) if axis not in merged]
    lengths = [value.shape[axis] for axis in kept], [value.shape[axis] for axis in merged]
    return value.transpose([*kept, *merged]).reshape((*lengths[0], math.prod(lengths[1])))


def _flat(array: Array, shape: tuple[int, ...]) -> Array:
    if array.size == 1 or array.shape == shape:
        return array.reshape(-1)
    return np.broadcast_to(array, shape).reshape(-1)


def apply(function: Callable[..., Array], *values: Value) -> Value:
    """Apply an elementwise function, with broadcasting."""
    tape = find_tape(values)
    if tape is None:
        return np.asarray(function(*values))
    if function is np.where and type(values[0]) is not Symbolic:
        return move(lambda yes, no: np.where(values[0], yes, no), *values[1:])
    arrays = [v.ids if type(v) is Symbolic else np.asarray(v, float) for v in values]
    shape = arrays[0].shape
    if any(array.shape != shape for array in arrays):
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
    size = math.prod(shape)
    check_size(size)
    if not size:
        return np.zeros(shape)
    if any(type(v) is Symbolic and v.constants is not None for v in values):
        return _apply_by_kind(function, [broadcast(v, shape) for v in values], tape)
    if len(values) == 2 and (simpler := _simplify(function, values, shape)) is not None:
        return simpler
    ids = tape.record(Map(function, [_flat(array, shape) for array in arrays]), size).reshape(shape)
    return _without_constant_results(function, values, Symbolic(tape, ids))


def _apply_by_kind(function: Callable[..., Array], values: list[Value], tape: Tape) -> Value:
    """Split the entries so that each operand is wholly constant or wholly symbolic."""
    kinds = sum((ids_of(value) != CONSTANT) << bit for bit, value in enumerate(values))
    ids, constants = np.empty(values[0].shape, int), np.empty(values[0].shape)
    for kind in np.flatnonzero(np.bincount(np.ravel(kinds))):
        where = kinds == kind
        part = apply(function, *(value[where] for value in values))
        ids[where], constants[where] = ids_of(part), constants_of(part)
    return _mixed(tape, ids, constants)


def _equals(value: Value, number: float) -> bool:
    if type(value) is Symbolic:
        return False
    array = np.asarray(value)
    return array.item(0) == number and (array.size == 1 or bool((array == number).all()))


def _simplify(function: Any, values: Sequence[Value], shape: tuple[int, ...]) -> Value:
    """Return a cheaper or more nearly linear form of a binary operation, if it has one."""
    left, right = values
    if function is np.add or function is np.multiply:
        neutral = float(function is np.multiply)
        if _equals(left, neutral):
            return broadcast(right, shape)
        if _equals(right, neutral):
            return broadcast(left, shape)
    if function is np.power and type(right) is not Symbolic:
        power = np.asarray(right, float).item(0)
        if 0 < abs(power) <= _HIGHEST_POWER and power.is_integer() and _equals(right, power):
            base = left if power > 0 else apply(np.reciprocal, left)
            return broadcast(_by_squaring(base, int(abs(power))), shape)
    return None


def _by_squaring(base: Value, power: int) -> Value:
    """Return a whole power as products, each of which is some thirty times quicker than `pow`."""
    if power == 1:
        return base
    even = apply(np.square, _by_squaring(base, power // 2))
    return apply(np.multiply, even, base) if power % 2 else even


def _without_constant_results(function: Any, values: Sequence[Value], result: Symbolic) -> Value:
    """Cut the dependence where a constant zero decides the result, as in a mask."""
    if function is np.multiply:
        decisive, outcome = values[type(values[0]) is Symbolic], 0.0
    elif function is np.power:
        decisive, outcome = values[1], 1.0
    else:
        return result
    if type(decisive) is Symbolic or np.count_nonzero(decisive) == np.size(decisive):
        return result
    return apply(np.where, decisive != 0, result, np.array(outcome))


def is_worth_operator(value: Value, entries: int) -> bool:
    """Whether a linear map of a value, with this many nonzeros, is better kept as its products."""
    return type(value) is Symbolic and value.tape.takes_operators and entries > _MOST_UNROLLED


def _empty_rows(matrix: Matrix) -> Array:
    if sparse.issparse(matrix):
        return np.flatnonzero(np.diff(matrix.indptr) == 0)
    unsure = np.flatnonzero(matrix[:, 0] == 0)
    if len(unsure) > len(matrix) // 8:
        return np.flatnonzero(~matrix.any(axis=1))
    return unsure[~matrix[unsure].any(axis=1)]


def matvec(matrix: Matrix, vector: Value) -> Value:
    """Multiply a vector by a constant float matrix, dense, CSR without stored zeros or implicit."""
    if type(vector) is not Symbolic or not matrix.shape[0]:
        return matrix @ constants_of(vector)
    if vector.constants is not None:
        free = np.flatnonzero(vector.ids != CONSTANT)
        own = matrix.T[free].T if isinstance(matrix, Operator) else matrix[:, free]
        return apply(np.add, matvec(own, vector[free]), matrix @ vector.constants)
    if isinstance(matrix, Operator):
        return Symbolic(vector.tape, vector.tape.record(Call(matrix, vector.ids), matrix.shape[0]))
    ids = vector.tape.record(Dot(matrix, vector.ids), matrix.shape[0])
    empty = _empty_rows(matrix)
    if not len(empty):
        return Symbolic(vector.tape, ids)
    ids[empty] = CONSTANT
    return _mixed(vector.tape, ids, np.zeros(len(ids)))


def _to_csr(matrix: Matrix) -> Matrix:
    """Return a float CSR array with no stored zeros, sharing data where it can."""
    matrix = sparse.csr_array(matrix, dtype=float)
    if not (matrix.data.all() and matrix.has_canonical_format):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return matrix


class ByColumns(Operator):
    """A matrix applied to each column of another, which alone leaves them independent."""

    @staticmethod
    def repeating(matrix: Matrix, width: int) -> "ByColumns":
        return ByColumns(
            (matrix.shape[0] * width, matrix.shape[1] * width),
            lambda x: (matrix @ x.reshape(-1, width)).ravel(),
            lambda y: (matrix.T @ y.reshape(-1, width)).ravel(),
        )


def matmul(left: Value, right: Value) -> Value:
    """Multiply two matrices, of which a constant one may be sparse."""
    if left.shape[1] != right.shape[0]:
        raise ValueError(f"shapes {left.shape} and {right.shape} cannot be multiplied")
    if type(left) is Symbolic and type(right) is Symbolic:
        return total(apply(np.multiply, left[:, None, :], right.transpose()[None]))
    if type(left) is Symbolic:
        return matmul(right.transpose(), left.transpose()).transpose()
    left = _to_csr(left) if sparse.issparse(left) else np.asarray(left, float)
    if type(right) is not Symbolic:
        return left @ right
    width = right.shape[1]
    if width == 1:
        is_vast = left.size > MAX_KRONECKER and min(left.shape) > FACTORABLE  # so never copy it
        if is_vast and is_imaging(left) and right.tape.takes_operators:
            left = Operator.of(left)
        return matvec(left, right[:, 0])[:, None]
    if left.shape[0] > _FEW_SUMS and is_worth_operator(right, left.size * width):
        return matvec(ByColumns.repeating(left, width), right.reshape(-1)).reshape((-1, width))
    if left.size * width > MAX_KRONECKER and left.size > width:
        return stack([matvec(left, right[:, column]) for column in range(width)]).transpose()
    check_size(left.size * width)
    repeated = _to_csr(sparse.kron(sparse.eye_array(width), _to_csr(left), format="csr"))
    return matvec(repeated, right.transpose().reshape(-1)).reshape((width, -1)).transpose()


def total(value: Value) -> Value:
    """Sum over the last axis."""
    if type(value) is not Symbolic:
        return np.asarray(value.sum(axis=-1))
    size, length = value.size, value.shape[-1]
    check_size(size)
    ones = sparse.csr_array((np.ones(size), np.arange(size), np.arange(0, size + 1, length)))
    return matvec(ones, value.reshape(-1)).reshape(value.shape[:-1])


def fold(function: Callable[..., Array], value: Value) -> Value:
    """Reduce a last axis that is not empty by an associative function, in pairs."""
    while (length := value.shape[-1]) > 1:
        half = length // 2
        pairs = apply(function, value[..., :half], value[..., half : 2 * half])
        value = concatenate([pairs, value[..., -1:]], -1) if length % 2 else pairs
    return value[..., 0]


def accumulate(function: np.ufunc, value: Value) -> Value:
    """Accumulate along the last axis, with linear work in a logarithmic number of steps."""
    if type(value) is not Symbolic:
        return function.accumulate(value, axis=-1)
    length = value.shape[-1]
    if length == 1:
        return value
    odd = accumulate(function, apply(function, value[..., :-1:2], value[..., 1::2]))
    even = apply(function, odd[..., : (length - 1) // 2], value[..., 2::2])
    order = np.argsort(np.r_[0:length:2, 1:length:2])
    return concatenate([value[..., :1], even, odd], -1)[..., order]
