"""Sparse columns packed into a few dense layers, in which those that share no row lie together.

This is the column compression of Curtis, Powell and Reid. A matrix with a column for each group,
on that group's rows alone, becomes one layer.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pymc_mee._utils.indexing import equal_runs
from pymc_mee._utils.typing import Array, Matrix


@dataclass(frozen=True)
class Packing:
    """Which column each entry of the layers belongs to."""

    owners: Array  # (layers, rows); −1 where the entry is always zero
    size: int  # the number of columns

    @staticmethod
    def of(pattern: Matrix, most_layers: int) -> "Packing | None":
        """Put each column in the first layer that has room, unless that takes too many."""
        pattern = sparse.csc_array(pattern)
        used = np.bincount(pattern.indices).max(initial=1)
        if used > most_layers:
            return None
        owners = np.full((used, pattern.shape[0]), -1)
        for column, rows in enumerate(np.split(pattern.indices, pattern.indptr[1:-1])):
            free = np.append((owners[:, rows] < 0).all(axis=1), True).argmax()
            if free == most_layers:
                return None
            if free == len(owners):
                owners = np.pad(owners, [(0, 1), (0, 0)], constant_values=-1)
            owners[free, rows] = column
        return Packing(owners, pattern.shape[1])

    @cached_property
    def _membership(self) -> Matrix:
        """A one for each column and each of its places in the flattened layers."""
        places = np.flatnonzero(self.owners >= 0)
        entries = np.ones(len(places)), (self.owners.ravel()[places], places)
        return sparse.csr_array(entries, shape=(self.size, self.owners.size))

    @property
    def seeds(self) -> Array:
        """For each layer, ones on its columns: the matrix times these gives the layers."""
        seeds = np.zeros((len(self.owners), self.size + 1))
        np.put_along_axis(seeds, self.owners, 1, axis=1)
        return seeds[:, :-1]

    def spread(self, by_column: Array) -> Array:
        """Repeat ``(..., columns)`` over each column's entries, as ``(..., layers, rows)``."""
        return by_column.take(self.owners, axis=-1)

    def weighted(self, vector: Array) -> Matrix:
        """Return the matrix that takes flattened layers to each column's product with a vector."""
        ones = self._membership
        entries = vector[ones.indices % len(vector)], ones.indices, ones.indptr
        return sparse.csr_array(entries, shape=ones.shape)

    @cached_property
    def blocks(self) -> list[tuple[int, Array, Array]]:
        """A layer, its columns of one length, and the rows of each, until all are listed."""
        blocks = []
        for layer, owners in enumerate(self.owners):
            owned = np.flatnonzero(owners >= 0)
            for rows in (owned[places] for places in equal_runs(owners[owned])):
                blocks.append((layer, owners[rows[:, 0]], rows))
        return blocks

    def unpacked(self, layers: Array) -> Array:
        """Return the stack ``(N, columns, rows)``."""
        layer, row = np.nonzero(self.owners >= 0)
        columns = np.zeros((len(layers), self.size, layers.shape[-1]))
        columns[:, self.owners[layer, row], row] = layers[:, layer, row]
        return columns
