"""Some rows of a table: an array, or numbers beside categories that are held as codes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from scipy import sparse

from pymc_mee._utils.matrices import dot
from pymc_mee._utils.typing import Array, Matrix

_LONG_ROW = 2**13  # entries, over which a broadcast runs at full speed
_MOST_JOINED = 256  # levels of categories that share one code; a cross-table of two stays in cache


@dataclass(frozen=True)
class Levels:
    """Columns of dummies. A row of the table sums one row of `dummies` for each of its codes."""

    codes: Sequence[Array]
    starts: Array  # where the rows of each code begin in `dummies`, and where the last end
    dummies: Matrix  # CSR; each column holds zeros and one other value

    @staticmethod
    def of(categories: Sequence[tuple[Array, Matrix]]) -> "Levels":
        """Join small categories, each given by its codes and dummies, to make fewer passes."""
        groups: list[list[tuple[Array, Matrix]]] = [[]]
        for category in sorted(categories, key=lambda x: x[1].shape[0]):
            size = math.prod(dummies.shape[0] for _, dummies in [*groups[-1], category])
            if groups[-1] and size > _MOST_JOINED:
                groups.append([])
            groups[-1].append(category)
        codes, blocks = [], []
        for (joint, block), *others in groups:
            for own, dummies in others:
                first, second = np.indices((block.shape[0], dummies.shape[0])).reshape(2, -1)
                joint, block = joint * dummies.shape[0] + own, block[first] + dummies[second]
            codes.append(joint)
            blocks.append(block)
        starts = np.cumsum([0, *(block.shape[0] for block in blocks)])
        return Levels(codes, starts, sparse.vstack(blocks, format="csr"))

    def __getitem__(self, rows: Any) -> "Levels":
        return replace(self, codes=[codes[rows] for codes in self.codes])

    @property
    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.starts)]

    def totals(self, weights: Array) -> Array:
        """Return the weight that falls on each row of `dummies`."""
        pairs = zip(self.codes, np.diff(self.starts), strict=True)
        return np.concatenate([np.bincount(codes, weights, size) for codes, size in pairs])

    def full(self, totals: Array) -> Array:
        """Return the columns whose level every row of any weight has, given their `totals`."""
        used = totals > 0
        counts = np.repeat(np.add.reduceat(used, self.starts[:-1], dtype=int), np.diff(self.starts))
        shares = used / np.maximum(counts, 1) @ self.dummies.sign()
        return np.flatnonzero(shares > 1 - 0.5 / len(used))

    def gram(self, weights: Array) -> tuple[Array, Array]:
        """Return Xᵀ diag(weights) X and the `totals`, from cross-tables."""
        cross, spans = np.zeros((self.starts[-1],) * 2), self.spans
        for first, second in combinations(range(len(spans)), 2):
            block = cross[spans[first], spans[second]]
            cells = self.codes[first] * block.shape[1] + self.codes[second]
            block[...] = np.bincount(cells, weights, block.size).reshape(block.shape)
        pairs = len(spans) - 1  # that each level takes part in
        totals = (cross.sum(axis=0) + cross.sum(axis=1)) / pairs if pairs else self.totals(weights)
        np.fill_diagonal(cross, totals / 2)
        transposed = self.dummies.T
        half = transposed @ (transposed @ cross).T
        return half + half.T, totals


@dataclass(frozen=True)
class Coded:
    """The matrix [numbers, dummies], with the products that an array has."""

    numbers: Array
    levels: Levels

    __array_ufunc__ = None  # so that NumPy leaves ``weights @ rows`` to this class

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> "Coded":
        return Coded(self.numbers[rows], self.levels[rows])

    def __matmul__(self, eta: Array) -> Array:
        split = self.numbers.shape[1]
        by_level = self.levels.dummies @ eta[split:]
        product = self.numbers @ eta[:split] if split else np.zeros((len(self), *eta.shape[1:]))
        for codes, span in zip(self.levels.codes, self.levels.spans, strict=True):
            product += by_level[span].take(codes, axis=0)
        return product

    def __rmatmul__(self, weights: Array) -> Array:
        if weights.ndim > 1:
            return np.array([own @ self for own in weights]).reshape(len(weights), -1)
        return np.append(weights @ self.numbers, self.levels.totals(weights) @ self.levels.dummies)


type Chunk = Array | Coded


def as_dense(rows: Chunk) -> Array:
    """Return a few rows as an array."""
    if not isinstance(rows, Coded):
        return rows
    levels = rows.levels
    parts = zip(levels.codes, levels.starts, strict=False)
    return np.hstack([rows.numbers, sum(levels.dummies[x + at].toarray() for x, at in parts)])


def _centred(rows: Array, mean: Array) -> Array:
    """Return rows − mean. NumPy is slow on short rows, so they are laid end to end."""
    count = _LONG_ROW // max(len(mean), 1)
    if count < 2 or not rows.flags.c_contiguous or not rows.size:
        return rows - mean
    centred, whole = np.empty(rows.shape), len(rows) // count * count
    long_rows = (x[:whole].reshape(-1, count * len(mean)) for x in (rows, centred))
    np.subtract(next(long_rows), np.tile(mean, count), out=next(long_rows))
    np.subtract(rows[whole:], mean, out=centred[whole:])
    return centred


def deviations(rows: Array, mean: Array, weights: Array) -> Array:
    """Return the rows √weight · (row − mean)."""
    scaled = _centred(rows, mean)
    scaled *= np.sqrt(weights)[:, None]
    return scaled


def scatter(rows: Chunk, mean: Array, weights: Array) -> Array:
    """Return Σ weight · (row − mean)(row − mean)ᵀ."""
    if not isinstance(rows, Coded):
        scaled = deviations(rows, mean, weights)
        return dot(scaled.T, scaled)
    split, levels = rows.numbers.shape[1], rows.levels
    centred = Coded(rows.numbers - mean[:split], levels)
    gram, shift = np.empty((len(mean), len(mean))), np.append(np.zeros(split), mean[split:])
    if split:
        gram[:split] = (centred.numbers.T * weights) @ centred
        gram[split:, :split] = gram[:split, split:].T
    gram[split:, split:], totals = levels.gram(weights)
    sums = np.append(weights @ centred.numbers, totals @ levels.dummies)
    half = np.outer(shift, sums - weights.sum() / 2 * shift)
    gram -= half + half.T
    # Of a constant dummy only rounding is left, which would pass for correlations of any size.
    constant = split + levels.full(totals)
    gram[constant] = gram[:, constant] = 0
    return gram


def even_moments(rows: Chunk, mean: Array, of_squares: Array, of_fourths: Array) -> Array:
    """Return ``of_squares @ (rows − mean)²`` above ``of_fourths @ (rows − mean)⁴``."""
    if not isinstance(rows, Coded):
        powers = _centred(rows, mean)
        np.square(powers, out=powers)
        second = [dot(weights, powers) for weights in of_squares]
        if len(of_fourths):
            np.square(powers, out=powers)
        return np.array([*second, *(dot(weights, powers) for weights in of_fourths)])
    split, levels = rows.numbers.shape[1], rows.levels
    height, own = levels.dummies.max(axis=0).toarray().ravel(), mean[split:]
    found = []
    for power, weights in [*((2, x) for x in of_squares), *((4, x) for x in of_fourths)]:
        inside = levels.totals(weights) @ levels.dummies / np.where(height > 0, height, 1)
        outside = np.maximum(weights.sum() - inside, 0)
        found.append(inside * (height - own) ** power + outside * own**power)
    return np.hstack([even_moments(rows.numbers, mean[:split], of_squares, of_fourths), found])
