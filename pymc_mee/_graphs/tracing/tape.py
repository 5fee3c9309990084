"""A computation on single numbers, recorded a vector at a time.

Each number that depends on the parameters is an *element* with an integer id; the parameters come
first. A tensor is an array of ids, so moving data about leaves nothing on the tape. An
instruction's operand is a flat array: integers are ids, floats are constants.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.operators import Operator
from pymc_mee._utils.typing import Array, Matrix

MAX_ELEMENTS = 200_000_000  # 1.6 GB of ids
MAX_INSTRUCTIONS = 1_000_000  # each is a NumPy call on every pass
CONSTANT = -1  # in place of an id
_SIGNS: dict[Any, tuple[float, ...]] = {
    np.add: (1.0, 1.0),
    np.subtract: (1.0, -1.0),
    np.negative: (-1.0,),
}

type Links = list[tuple[Array, Array]]  # rows beside the ids that they read, to be broadcast
type Edges = tuple[Array, Array, Array]  # an instruction's rows, the ids they read, the weights


def holds_ids(operand: Array) -> bool:
    """Tell ids from constants."""
    return operand.dtype.kind == "i"


def pick(operand: Array, rows: Array) -> Array:
    """Return the sorted, distinct `rows` of an operand, in which one entry stands for all."""
    return operand if len(operand) in (1, len(rows)) else operand[rows]


@dataclass(slots=True)
class Map:
    """A function applied entry by entry. An operand of length one is broadcast."""

    function: Callable[..., Array]
    operands: list[Array]

    @property
    def is_linear(self) -> bool:
        if self.function is np.multiply:
            return not all(map(holds_ids, self.operands))
        if self.function is np.divide:
            return not holds_ids(self.operands[1])
        return self.function in _SIGNS

    @property
    def curved_operands(self) -> list[Array]:
        """The ids that the result is not affine in, even with all others held fixed."""
        if self.function is np.multiply or self.is_linear:
            return []
        curved = {np.divide: slice(1, 2), np.where: slice(0, 1)}.get(self.function, slice(None))
        return [operand for operand in self.operands[curved] if holds_ids(operand)]

    def terms(self) -> list[tuple[Array, Array]]:
        """Write a linear map as pairs of ids and weights, without its constant."""
        first, last = self.operands[0], self.operands[-1]
        if self.function is np.multiply:
            return [(first, last) if holds_ids(first) else (last, first)]
        if self.function is np.divide:
            return [(first, 1 / last)]
        pairs = zip(self.operands, _SIGNS[self.function], strict=True)
        return [(ids, np.array([sign])) for ids, sign in pairs if holds_ids(ids)]

    def links(self, rows: Array) -> Links:
        return [(rows, pick(operand, rows)) for operand in self.operands if holds_ids(operand)]

    def edges(self, rows: Array, wanted: Array) -> Edges:
        parts = [
            np.broadcast_arrays(rows, pick(ids, rows), pick(weights, rows))
            for ids, weights in self.terms()
        ]
        rows, ids, weights = map(np.concatenate, zip(*parts, strict=True))
        keep = wanted[ids] != 0
        return rows[keep], ids[keep], weights[keep]


@dataclass(slots=True)
class Dot:
    """A constant matrix, dense or CSR, times a vector of elements."""

    matrix: Matrix
    ids: Array
    is_linear = True

    def take_rows(self, rows: Array) -> Matrix:
        return self.matrix if len(rows) == self.matrix.shape[0] else self.matrix[rows]

    def links(self, rows: Array) -> Links:
        results, columns = self.take_rows(rows).nonzero()
        return [(rows[results], self.ids[columns])]

    def edges(self, rows: Array, wanted: Array) -> Edges:
        """List the nonzero entries of `rows` in the columns whose id is `wanted`."""
        columns = np.flatnonzero(wanted[self.ids])
        entries = sparse.coo_array(self.take_rows(rows)[:, columns])
        return rows[entries.row], self.ids[columns[entries.col]], entries.data


@dataclass(slots=True)
class Call:
    """A function from ``(len(ids), N)`` to ``(size, N)`` that may mix all its inputs.

    It is a black box, unless it is an `Operator` on a tape that is otherwise linear.
    """

    function: Callable[[Array], Array]
    ids: Array
    is_linear = False

    @property
    def curved_operands(self) -> list[Array]:
        return [self.ids]

    def links(self, rows: Array) -> Links:
        return [(rows, self.ids[:1]), (rows[:1], self.ids)]


type Instruction = Map | Dot | Call


def is_operator(instruction: Instruction) -> bool:
    """Whether an instruction is a linear map without a matrix."""
    return type(instruction) is Call and isinstance(instruction.function, Operator)


def used_columns(matrix: Matrix) -> Array:
    """Return the columns that hold a nonzero, without reading all of a full matrix."""
    if sparse.issparse(matrix):
        return distinct(matrix.indices, matrix.shape[1])
    used = matrix[:16].any(axis=0)
    unsure = np.flatnonzero(~used)
    used[unsure] = matrix[:, unsure].any(axis=0)
    return np.flatnonzero(used)


def distinct(index: Array, size: int) -> Array:
    """Return the sorted distinct values of `index`, all below `size`."""
    if len(index) < size // 16:
        return np.unique(index)
    seen = np.zeros(size, bool)
    seen[index] = True
    return seen.nonzero()[0]


def check_size(elements: int, instructions: int = 0) -> None:
    """Refuse a computation that would exhaust memory."""
    if elements > MAX_ELEMENTS or instructions > MAX_INSTRUCTIONS:
        raise ModelError(
            f"The model is too large to trace: the limits are {MAX_ELEMENTS:,} intermediate values "
            f"that depend on the parameters and {MAX_INSTRUCTIONS:,} operations, counting every "
            "step of a scan. Use matrix products in place of broadcast sums, or fewer steps. A "
            "large image must enter the mean linearly, with independent priors in closed form."
        )


@dataclass(slots=True)
class Check:
    """A condition on the parameters, which the graph asserts."""

    holds: Any  # a symbolic boolean
    message: str
    source: int  # tells apart the nodes that assert


class Tape:
    """Instructions in order. Block 0 holds the parameters, and block k the results of the k-th.

    `checks` stand beside the instructions, so that they neither bend nor couple the results. In a
    log density, a failed check of a distribution's parameters gives −inf instead, as in PyMC.
    """

    def __init__(self, n_parameters: int, *, is_log_density: bool = False) -> None:
        self.n_parameters, self.is_log_density = n_parameters, is_log_density
        self.takes_operators = False  # in place of large matrices
        self.checks: list[Check] = []
        self.instructions: list[Any] = [None]
        self.starts = [0, n_parameters]
        self._start_array = np.array(self.starts)

    @property
    def size(self) -> int:
        return self.starts[-1]

    def copy(self) -> "Tape":
        other = Tape(self.n_parameters)
        other.instructions, other.starts = list(self.instructions), list(self.starts)
        return other

    def record(self, instruction: Instruction, size: int) -> Array:
        """Append an instruction and return the ids of its results."""
        start = self.starts[-1]
        check_size(start + size, len(self.instructions))
        self.instructions.append(instruction)
        self.starts.append(start + size)
        return np.arange(start, start + size)

    def blocks(self, marked: Array, *, backward: bool = False) -> Iterator[tuple[Any, int, Array]]:
        """Yield each instruction that has marked results, with its first id and those rows."""
        order = range(1, len(self.instructions))
        for block in reversed(order) if backward else order:
            start = self.starts[block]
            rows = marked[start : self.starts[block + 1]].nonzero()[0]
            if len(rows):
                yield self.instructions[block], start, rows

    def mark_ancestors(self, marked: Array) -> Links:
        """Mark all that the marked elements read, and return the links by id."""
        links = []
        for instruction, start, rows in self.blocks(marked, backward=True):
            for results, ids in instruction.links(rows):
                marked[ids] = True
                links.append((start + results, ids))
        return links

    def block_of(self, element: int) -> int:
        return bisect_right(self.starts, element) - 1

    def locate(self, ids: Array) -> list[tuple[int, Any, Array]]:
        """Sort ids by block into triples: the block, places in `ids`, and rows of the block."""
        if not len(ids):
            return []
        low, high = (ids.item(),) * 2 if len(ids) == 1 else (int(ids.min()), int(ids.max()))
        block = self.block_of(low)
        if high < self.starts[block + 1]:
            return [(block, slice(None), ids - self.starts[block])]
        if len(self._start_array) != len(self.starts):
            self._start_array = np.array(self.starts)
        owners = np.searchsorted(self._start_array, ids, side="right") - 1
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        blocks = [int(owners[places[0]]) for places in groups]
        return [(b, at, ids[at] - self.starts[b]) for b, at in zip(blocks, groups, strict=True)]
