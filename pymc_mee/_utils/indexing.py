"""Indexing of flat vectors that avoids copies: broadcast views stay views, runs become slices."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pymc_mee._utils.typing import Array


def compact(array: Array) -> Array:
    """Cut each axis along which `array` is a broadcast view to length 1."""
    return array[tuple(slice(None) if stride else slice(0, 1) for stride in array.strides)]


def select(array: Array, index: Array) -> Array:
    """Return ``array[index]``, as a broadcast view if `array` is one."""
    if len(array) and not array.strides[0]:
        return np.broadcast_to(array[0], (len(index), *array.shape[1:]))
    return array[index]


def once_each[Item, Result](
    function: Callable[..., Result], items: Iterable[Item], *arguments: Iterable[Any]
) -> list[Result]:
    """Like `map`, but an object that recurs among the items gets its first result again."""
    results: dict[int, Result] = {}
    rows = list(zip(items, *arguments, strict=True))
    for row in rows:
        if id(row[0]) not in results:
            results[id(row[0])] = function(*row)
    return [results[id(row[0])] for row in rows]


def as_slice(index: Array) -> Array | slice:
    """Return a slice where `index` is a run of consecutive entries."""
    if len(index) and index[-1] - index[0] == len(index) - 1 and (index[1:] > index[:-1]).all():
        return slice(int(index[0]), int(index[-1]) + 1)
    return index


def is_everything(index: Array, size: int) -> bool:
    """Whether `index` is ``arange(size)``."""
    return len(index) == size and (not size or isinstance(as_slice(index), slice))


def group_by(keys: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct integer in `keys` with the places where it stands."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def members_by_label(labels: Array, count: int) -> list[Array]:
    """List the places of each label from 0 to `count`, in ascending order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.searchsorted(labels[order], np.arange(count + 1)))[1:-1]


class Partition:
    """Disjoint sets of entries that cover a flat vector."""

    def __init__(self, indices: Sequence[Array]) -> None:
        size = sum(map(len, indices))
        self._part = np.empty(size, dtype=np.intp)
        self._position = np.empty(size, dtype=np.intp)
        for part, index in enumerate(indices):
            self._part[index] = part
            self._position[index] = np.arange(len(index))

    def split(self, index: Array) -> Iterator[tuple[int, Array, Array]]:
        """Yield each set that `index` touches: its number, the places in `index`, and its own."""
        for part, places in group_by(self._part[index]):
            yield part, places, self._position[index[places]]


def equal_runs(labels: Array) -> list[Array]:
    """Return the places of each label as rows, in one array for each number of places."""
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    starts = np.cumsum(sizes) - sizes
    return [
        order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes[sizes > 0])
    ]
