"""A table of draws that is only ever read chunk by chunk, from memory or through Dask."""

import math
import operator
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from pymc_mee._reweighting.chunk import Chunk, Coded, Levels, as_dense
from pymc_mee._utils.indexing import compact
from pymc_mee._utils.matrices import dot, runs
from pymc_mee._utils.threads import THREADED_ORDER, on_threads
from pymc_mee._utils.typing import Array

_CHUNK_ENTRIES = 2**19  # stays in cache between two products, and outweighs the calls around them
_COLUMN_RUN = 512  # the fewest rows in a chunk of a table that is stored by column
_CODED_RUN = 2**16  # and of one with categories, each of whose chunks costs a few sparse products
_BLOCK_ENTRIES = 2**20  # the least that is worth a thread
_MOST_BLOCKS = 8
_FAN_IN = 8
_FIRST_ROWS = 64
_NEARLY_CONSTANT = 0.01  # a range, as a share of the values, at which sums would lose two digits


class DrawTable:
    """Draws as rows, with the logs of their prior probabilities, or one log for all.

    The columns are the `numbers`, and then the dummies of any `levels`. Rows are read less an
    `origin`, which spares sums the rounding of any column that is nearly constant.
    """

    def __init__(self, numbers: Any, log_prior: Array, levels: Levels | None = None) -> None:
        self.numbers, self.levels = numbers, levels
        self.log_prior = np.broadcast_to(log_prior, len(numbers))
        dummies = 0 if levels is None else levels.dummies.shape[1]
        self.shape: tuple[int, int] = len(numbers), numbers.shape[1] + dummies
        self.streamed = not isinstance(numbers, np.ndarray)
        first = _floats(numbers[np.flatnonzero(self.log_prior > -np.inf)[:_FIRST_ROWS]])
        with np.errstate(all="ignore"):
            is_far = np.ptp(first, axis=0) < _NEARLY_CONSTANT * np.abs(first[0])
        self.origin = np.append(np.where(is_far, first[0], 0), np.zeros(dummies))

    def fold[Part](
        self,
        function: Callable[[Chunk, Array], Part],
        combine: Callable[[Part, Part], Part],
        least_rows: int = 1,
        beside: Array | None = None,
    ) -> Part:
        """Apply ``function(rows, beside)`` to each chunk, and combine the results in order.

        `beside` has an entry for each row, by default its `log_prior`. A function that asks for
        tall chunks is a matrix product, which BLAS threads by itself if the table is wide.
        """
        origin = self.origin[: self.numbers.shape[1]]
        fold_block = partial(_fold_block, function, combine, least_rows, origin)
        entries = self.log_prior if beside is None else beside

        def companions(rows: slice) -> tuple[Levels | None, Array]:
            return self.levels and self.levels[rows], entries[rows if entries.strides[0] else [0]]

        if self.streamed:
            import dask

            # Bound into the function, so that Dask does not take the dataclass apart.
            parts = [
                dask.delayed(partial(fold_block, *companions(rows)))(block)
                for block, rows in self._delayed_blocks
            ]
            merge = dask.delayed(partial(_merge, combine))
            while len(parts) > 1:
                parts = [merge(*parts[at : at + _FAN_IN]) for at in range(0, len(parts), _FAN_IN)]
            return parts[0].compute()
        count = min(self.numbers.size // _BLOCK_ENTRIES, _MOST_BLOCKS, self.shape[0])
        if count < 2 or (least_rows > 1 and self.shape[1] > THREADED_ORDER):
            return fold_block(self.levels, entries, self.numbers)
        blocks = list(runs(self.shape[0], -(-self.shape[0] // count)))
        return reduce(
            combine, on_threads(lambda x: fold_block(*companions(x), self.numbers[x]), blocks)
        )

    def by_row(self, function: Callable[[Any, Array], Array]) -> Array:
        """Concatenate the results of a function of each chunk."""
        return np.concatenate(self.fold(lambda *chunk: [function(*chunk)], list.__iadd__))

    def times(self, vectors: Array) -> Array:
        """Return ``(rows − origin) @ vectors``."""
        return self.by_row(lambda rows, _: dot(rows, vectors))

    def weighted_sums(self, weights: Array) -> Array:
        """Return ``weights.T @ (rows − origin)``."""
        return self.fold(lambda rows, own: dot(own.T, rows), operator.iadd, beside=weights)

    def with_columns(self, index: Array) -> "DrawTable":
        """Return some columns, given in rising order."""
        if len(index) == self.shape[1]:
            return self
        split, levels = self.numbers.shape[1], self.levels
        own, others = index[index < split], index[index >= split] - split
        levels = (
            replace(levels, dummies=levels.dummies[:, others]) if levels and others.size else None
        )
        numbers = self.numbers[:, own] if own.size else np.empty((self.shape[0], 0))
        return DrawTable(numbers, self.log_prior, levels)

    def with_prior(self, log_prior: Array) -> "DrawTable":
        """Return the same rows, from the same origin, under another prior."""
        table = copy(self)
        table.log_prior = log_prior
        return table

    def cells(self) -> "tuple[DrawTable, Array] | None":
        """Merge rows that have the same levels and no numbers, if that leaves far fewer.

        Returns the table of cells, and each row's cell. A row of no weight may have any.
        """
        if self.levels is None or self.numbers.shape[1]:
            return None
        sizes, (cell, *others) = np.diff(self.levels.starts).tolist(), self.levels.codes
        if math.prod(sizes) > self.shape[0]:
            return None
        for codes, size in zip(others, sizes[1:], strict=True):
            cell = cell * size + codes
        mass = np.bincount(cell, self.prior)
        occupied = np.flatnonzero(mass)
        levels = replace(self.levels, codes=np.unravel_index(occupied, sizes))
        table = DrawTable(np.empty((len(occupied), 0)), np.log(mass[occupied]), levels)
        return table, np.maximum(np.cumsum(mass > 0) - 1, 0)[cell]

    @property
    def prior(self) -> Array:
        return np.broadcast_to(np.exp(compact(self.log_prior)), self.shape[0])

    def take(self, index: Array) -> Array:
        """Return a copy of some rows."""
        numbers = _floats(self.numbers[index])
        rows = as_dense(Coded(numbers, self.levels[index]) if self.levels else numbers)
        return rows - self.origin if self.origin.any() else rows

    @cached_property
    def _delayed_blocks(self) -> list[tuple[Any, slice]]:
        """Dask's blocks of whole rows, each with its place."""
        rows = self.numbers
        if rows.numblocks[1] > 1:
            largest = max(rows.chunks[0]) * max(rows.chunks[1])
            rows = rows.rechunk((max(largest // rows.shape[1], 1), -1))
        ends = pairwise(np.cumsum([0, *rows.chunks[0]]))
        return [
            (block, slice(first, last))
            for block, (first, last) in zip(rows.to_delayed().ravel(), ends, strict=True)
            if last > first
        ]


def _floats(rows: Any) -> Array:
    """Return rows in memory, with NaN where they are masked."""
    rows = rows if isinstance(rows, np.ndarray) else rows.compute()
    rows = rows.astype(float, copy=False)
    return rows.filled(np.nan) if isinstance(rows, np.ma.MaskedArray) else rows


@np.errstate(all="ignore")
def _merge[Part](combine: Callable[[Part, Part], Part], first: Part, *others: Part) -> Part:
    # Dask may run a task again, so a `combine` that works in place must not touch its inputs.
    return reduce(combine, others, copy(first))


@np.errstate(all="ignore")
def _fold_block[Part](
    function: Callable[[Chunk, Array], Part],
    combine: Callable[[Part, Part], Part],
    least_rows: int,
    origin: Array,
    levels: Levels | None,
    beside: Array,
    block: Array,
) -> Part:
    beside = np.broadcast_to(beside, (len(block), *beside.shape[1:]))
    by_column = block.strides[0] < block.strides[1]
    step = max(_CHUNK_ENTRIES // max(block.shape[1], 1), least_rows, by_column * _COLUMN_RUN)
    if levels:  # a cross-table has a cell for each pair of levels, whatever the rows
        step = max(_CODED_RUN, int(levels.starts[-1]) ** 2)
    is_moved = origin.any()

    def read(rows: slice) -> Chunk:
        numbers = _floats(block[rows]) - origin if is_moved else _floats(block[rows])
        return Coded(numbers, levels[rows]) if levels else numbers

    return reduce(combine, (function(read(x), beside[x]) for x in runs(len(block), step)))
