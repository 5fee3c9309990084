"""Many small factors with the same priors, evaluated together as arrays.

Alone, each would spend its time in Python and not in NumPy.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from pymc_mee._numerics.laws.base import CubeMap, Law
from pymc_mee._numerics.problem import Factor
from pymc_mee._utils.typing import Array

MANY_FACTORS = 16  # beyond which they are worth a batch, or a stack if they are scattered
_MOST_ROWS = 128  # of a member; a longer one keeps NumPy busy alone
_ROWS_A_BATCH = 2048  # of all members, so that φ on some dozens of points stays in the cache
_MOST_PADDING = 2  # times the rows of the shortest member, up to which all are padded


@dataclass(frozen=True)
class OnRows:
    """A factor's `evaluate` on some of its rows, in a form that a batch can still join."""

    whole: Callable[[Array], Array]
    kept: Array

    def __call__(self, values: Array) -> Array:
        return self.whole(values)[:, :, self.kept]


class Batch:
    """One factor, or several with the same priors. Each one's last row repeats to fill `rows`."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        self.factors, first = factors, factors[0]
        self.cube_map, self.law, self.packing = first.cube_map, first.law, first.packing
        self.is_row, self._places = padding([len(factor.rows) for factor in factors])
        self.rows = np.concatenate([factor.rows for factor in factors])[self._places]

    def __len__(self) -> int:
        return len(self.factors)

    @cached_property
    def nonlinear(self) -> Array:
        return np.array([factor.nonlinear for factor in self.factors])

    @cached_property
    def affine(self) -> Array:
        return np.array([factor.affine for factor in self.factors])

    @cached_property
    def joint(self) -> Any:
        """The members' `evaluate` as one, on all their parameters and `rows`, if it can be had."""
        each = [
            x.evaluate
            if isinstance(x.evaluate, OnRows)
            else OnRows(x.evaluate, np.ones(len(x.rows), bool))
            for x in self.factors
        ]
        places = np.flatnonzero(np.concatenate([own.kept for own in each]))[self._places.ravel()]
        join = getattr(each[0].whole, "joined", None)
        return join and join([own.whole for own in each], places)

    def evaluate(self, values: Array, packed: bool = False) -> Array:
        """Map ``(N, members, len(nonlinear))`` to ``(N, members, 1 + len(affine), rows)``."""
        if len(self) == 1:
            [factor] = self.factors
            evaluate = factor.packed if packed and factor.packed else factor.evaluate
            return evaluate(values[:, 0])[:, None]
        if self.joint is None:
            each = [factor.evaluate(values[:, at]) for at, factor in enumerate(self.factors)]
            return np.concatenate(each, axis=2)[..., self._places].swapaxes(1, 2)
        terms = self.joint(values.reshape(len(values), -1))
        return terms.reshape(*terms.shape[:2], *self.rows.shape).swapaxes(1, 2)

    def add(self, totals: Array, parts: Array) -> None:
        """Add ``(..., members, rows)`` to its places along the last axis of `totals`."""
        if len(self) == 1:
            totals[..., self.rows[0]] += parts[..., 0, :]
        else:
            np.add.at(totals.T, self.rows[self.is_row], parts[..., self.is_row].T)


def padding(lengths: Sequence[int]) -> tuple[Array, Array]:
    """Lay runs of these lengths in rows. Return which entries are their own, and their places."""
    counts, steps = np.array(lengths)[:, None], np.arange(max(lengths))
    return steps < counts, counts.cumsum(axis=0) - counts + np.minimum(steps, counts - 1)


def batched(priors: Sequence[Hashable], lengths: Sequence[int]) -> list[list[int]]:
    """Sort factors into batches by their priors and numbers of rows. Priors of None stay alone."""
    if len(priors) <= MANY_FACTORS:
        return [[at] for at in range(len(priors))]
    batches: list[list[int]] = []
    last: dict[Hashable, list[int]] = {}
    for at in np.argsort(lengths, kind="stable").tolist():
        key, length = priors[at], lengths[at]
        batch = last.get(key) if key is not None and 0 < length <= _MOST_ROWS else None
        if (
            not batch
            or (len(batch) + 1) * length > _ROWS_A_BATCH
            or length > _MOST_PADDING * lengths[batch[0]]
        ):
            batches.append(batch := [])
            last[key] = batch
        batch.append(at)
    return batches


def batch_members(factors: Sequence[Factor], marks: Array | None = None) -> list[list[int]]:
    """Return the places of each batch's members, which also agree in any `marks` on θ."""

    def priors(factor: Factor) -> Hashable:
        if factor.packing or factor.proportional:
            return None
        own = b"" if marks is None else marks[factor.nonlinear].tobytes()
        return id(factor.cube_map), id(factor.law), own

    return batched(list(map(priors, factors)), [len(factor.rows) for factor in factors])


def interner() -> Callable[[Any], Any]:
    """Return a function that gives, for a law or a cube map, the first equal one that it saw."""
    firsts: dict[Hashable, Any] = {}
    seen: dict[Hashable, tuple[Any, Hashable]] = {}  # which keeps alive whatever is known by its id

    def content(value: Any) -> Hashable:
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype.char, value.tobytes()
        if isinstance(value, list | tuple):
            return tuple(map(content, value))
        if isinstance(value, partial):
            return content([value.func, value.args, *value.keywords.items()])
        if value is None or isinstance(value, float | int | slice):
            return value
        if id(value) not in seen:
            found = value
            if isinstance(value, Law | CubeMap):
                found = firsts.setdefault((type(value), *map(content, vars(value).values())), value)
            seen[id(value)] = value, id(found)
        return seen[id(value)][1]

    return lambda value: seen[content(value)][0]
