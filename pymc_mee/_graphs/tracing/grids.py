"""Run each step of a program only on the points that differ in the parameters that it reads.

On a grid of n³ points, exp(−a t) is then computed n times, and cos(b t + c) n² times.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from pymc_mee._graphs.tracing.kernels import Pick
from pymc_mee._utils.typing import Array

type Step = tuple[Any, tuple[int, ...], int, bool]  # kernel, sources, target, and whether it moves
type Axes = tuple[int, ...]


def on_distinct_points(
    steps: Sequence[Step], reads: Sequence[Axes], held: Array, result: int, spare: int
) -> list[Step]:
    """Return steps with the same `result`. They also use the registers from `spare` on."""
    every = tuple(range(len(held)))

    @cache
    def distinct(axes: Axes) -> tuple[Array, Array]:
        """Return one point of each kind, and each point's kind."""
        if axes == every:
            return np.arange(held.shape[1]), np.arange(held.shape[1])
        if len(axes) > 1:
            keys = distinct(axes[1:])[1] * held.shape[1] + distinct(axes[:1])[1]
        else:
            keys = held[axes[0]] if axes else np.zeros(held.shape[1])
        values, kinds = np.unique(keys, return_inverse=True)
        examples = np.empty(len(values), int)  # `return_index` would take a slow, stable sort
        examples[kinds] = np.arange(len(kinds))
        return examples, kinds

    def aligned(source: int, axes: Axes, target: int) -> int:
        if holds.get(source, axes) == axes:
            return source
        pick = Pick(distinct(holds[source])[1][distinct(axes)[0]])
        arranged.append((pick, (source,), target, True))
        return target

    arranged: list[Step] = []
    holds = {0: every}  # the parameters by which each register's points differ
    for (kernel, sources, target, moves), axes in zip(steps, reads, strict=True):
        own = tuple(aligned(source, axes, spare + at) for at, source in enumerate(sources))
        arranged.append((kernel, own, target, moves))
        holds[target] = axes
    aligned(result, every, result)
    return arranged
