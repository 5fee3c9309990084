"""A table of draws that is only ever read chunk by chunk, from memory or through Dask."""

from collections.abc import Callable
from copy import copy
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from pymc_mee._utils.matrices import runs
from pymc_mee._utils.threads import on_threads
from pymc_mee._utils.typing import Array

_CHUNK_ENTRIES = 2**17  # stays in cache between two products
_COLUMN_RUN = 512  # the fewest rows in a chunk of a table that is stored by column
_BLOCK_ENTRIES = 2**20  # the least that is worth a thread
_MOST_BLOCKS = 8
_FAN_IN = 8
_FIRST_ROWS = 64


class DrawTable:
    """Draws as rows, with the logs of their prior probabilities, or one log for all.

    Rows are read less an `origin`, which spares sums the rounding of any column that is nearly
    constant.
    """

    def __init__(self, rows: Any, log_prior: Array) -> None:
        self.rows, self.log_prior = rows, np.broadcast_to(log_prior, len(rows))
        self.shape: tuple[int, int] = rows.shape
        self.streamed = not isinstance(rows, np.ndarray)
        self._equal = log_prior.size == 1
        first = _floats(rows[np.flatnonzero(self.log_prior > -np.inf)[:_FIRST_ROWS]])
        with np.errstate(all="ignore"):
            self.origin = np.where(np.ptp(first, axis=0) < 0.01 * np.abs(first[0]), first[0], 0)

    def fold[Part](
        self,
        function: Callable[[Array, Array], Part],
        combine: Callable[[Part, Part], Part],
        least_rows: int = 1,
    ) -> Part:
        """Apply ``function(rows, log_prior)`` to each chunk, and combine the results in order.

        A function that asks for tall chunks is a matrix product, which BLAS threads by itself.
        """
        fold_block = partial(_fold_block, function, combine, least_rows, self.origin)
        if self.streamed:
            return self._fold_streamed(fold_block, combine)
        count = min(self.rows.size // _BLOCK_ENTRIES, _MOST_BLOCKS, len(self.rows))
        if count < 2 or least_rows > 1:
            return fold_block(self.rows, self.log_prior)
        blocks = np.array_split(self.rows, count), np.array_split(self.log_prior, count)
        pairs = list(zip(*blocks, strict=True))
        return reduce(combine, on_threads(lambda pair: fold_block(*pair), pairs))

    def by_row(self, function: Callable[[Array, Array], Array]) -> Array:
        """Concatenate the results of a function of each chunk."""
        return np.concatenate(self.fold(lambda *chunk: [function(*chunk)], list.__iadd__))

    def with_columns(self, index: Array) -> "DrawTable":
        return DrawTable(self.rows[:, index], self.log_prior[:1] if self._equal else self.log_prior)

    def take(self, index: Array) -> Array:
        """Return a copy of some rows."""
        return _floats(self.rows[index]) - self.origin

    @cached_property
    def _delayed_blocks(self) -> list[tuple[Any, Array]]:
        """Dask's blocks of whole rows, each with its prior."""
        rows = self.rows
        if rows.numblocks[1] > 1:
            largest = max(rows.chunks[0]) * max(rows.chunks[1])
            rows = rows.rechunk((max(largest // rows.shape[1], 1), -1))
        priors = np.split(self.log_prior, np.cumsum(rows.chunks[0])[:-1])
        return [
            (block, prior[:1] if self._equal else prior)
            for block, prior in zip(rows.to_delayed().ravel(), priors, strict=True)
            if len(prior)
        ]

    def _fold_streamed[Part](
        self, fold_block: Callable[[Array, Array], Part], combine: Callable[[Part, Part], Part]
    ) -> Part:
        import dask

        parts = [dask.delayed(fold_block)(*block) for block in self._delayed_blocks]
        merge = dask.delayed(partial(_merge, combine))
        while len(parts) > 1:
            parts = [merge(*parts[at : at + _FAN_IN]) for at in range(0, len(parts), _FAN_IN)]
        return parts[0].compute()


def _floats(rows: Any) -> Array:
    """Return rows in memory, with NaN where they are masked."""
    rows = rows if isinstance(rows, np.ndarray) else rows.compute()
    return np.ma.filled(rows.astype(float, copy=False), np.nan)


@np.errstate(all="ignore")
def _merge[Part](combine: Callable[[Part, Part], Part], first: Part, *others: Part) -> Part:
    # Dask may run a task again, so a `combine` that works in place must not touch its inputs.
    return reduce(combine, others, copy(first))


@np.errstate(all="ignore")
def _fold_block[Part](
    function: Callable[[Array, Array], Part],
    combine: Callable[[Part, Part], Part],
    least_rows: int,
    origin: Array,
    block: Array,
    log_prior: Array,
) -> Part:
    log_prior = np.broadcast_to(log_prior, len(block))
    by_column = block.strides[0] < block.strides[1]
    step = max(_CHUNK_ENTRIES // block.shape[1], least_rows, by_column * _COLUMN_RUN)
    read = (lambda rows: _floats(rows) - origin) if origin.any() else _floats
    parts = (function(read(block[rows]), log_prior[rows]) for rows in runs(len(block), step))
    return reduce(combine, parts)
