"""The cells of a cubature, with their integrals at one tilt."""

from typing import NamedTuple

import numpy as np

from pymc_mee._utils.typing import Array

_LEAST_LEFT = 0.25  # the share of the error left unhalved in one pass, before all is measured again
_AIM = 0.8  # of the goal, for the cells that are left; the halves err a little too


class Cells(NamedTuple):
    """Cells at one tilt, in the order of their nodes."""

    lower: Array
    width: Array
    shift: Array  # the log scale of `fitted` and `checked`
    fitted: Array
    checked: Array
    log_density: Array  # on the fit nodes

    def take(self, index: Array) -> "Cells":
        return Cells(*(field[index] for field in self))

    def plus(self, newer: "Cells") -> "Cells":
        padding = [(0, 0), (0, newer.fitted.shape[1] - self.fitted.shape[1])]
        older = self._replace(
            fitted=np.pad(self.fitted, padding), checked=np.pad(self.checked, padding)
        )
        return Cells(*map(np.concatenate, zip(older, newer, strict=True)))

    def totals(self) -> tuple[float, Array, Array]:
        """Return the log normaliser, the normalised integrals and each cell's discrepancy."""
        top = self.shift.max()
        weight = np.exp(self.shift - top)
        totals = weight @ (self.fitted + self.checked) / 2
        differences = (weight / totals[0])[:, None] * (self.fitted - self.checked)
        return float(top + np.log(totals[0])), totals / totals[0], differences

    def holding(self, points: Array) -> Array:
        """Return the cell of each point."""
        inside = np.ones((len(points), len(self.lower)), bool)
        for lower, width, place in zip(
            self.lower.T, self.width.T, points.T[:, :, None], strict=True
        ):
            inside &= (lower <= place) & (place <= lower + width)
        return inside.argmax(axis=1)


def is_partition(lower: Array, width: Array, levels: Array) -> bool:
    """Say whether cells fill the cube exactly once, with one step of each discrete axis apiece.

    Then and only then, Σ cells Π axes (f(upper) − f(lower)) is the same as for the whole cube, for
    any function f. One with random integer values, added modulo 2⁶⁴, tests that without rounding.
    """
    if not (lower.shape == width.shape and lower.shape[1:] == levels.shape and np.all(width > 0)):
        return False
    rng, volumes = np.random.default_rng(0), np.ones(len(lower) + 1, np.uint64)
    for start, length, steps in zip(lower.T, width.T, levels, strict=True):
        edges = np.array([np.append(start, 0), np.append(start + length, 1)])
        if steps:
            edges = np.round(edges * steps, 9)
            if np.any(np.diff(edges[:, :-1], axis=0) != 1):
                return False
        distinct, index = np.unique(edges, return_inverse=True)
        heights = rng.integers(2**64, size=len(distinct), dtype=np.uint64)[index.reshape(2, -1)]
        volumes *= heights[1] - heights[0]
    return bool(volumes[:-1].sum() == volumes[-1])


def worst_cells(scores: Array, reduction: float) -> Array:
    """Return the cells to halve so that the rest hold a share `reduction` of the error."""
    if reduction >= 1:  # NaN, where the check rule dwarfs the other, must halve a cell
        return np.zeros(0, int)
    order = np.argsort(-np.nan_to_num(scores, nan=np.inf))
    shares = scores[order] / scores.sum()
    left, squared = 1 - np.cumsum(shares), 1 - np.cumsum(shares**2) / (shares @ shares)
    # Most of the error is a root sum of squares, which falls sooner than the sum.
    is_needed = (left > _LEAST_LEFT) & (squared > (_AIM * reduction) ** 2)
    return order[: 1 + np.count_nonzero(is_needed)]


def halved(lower: Array, width: Array, axes: Array) -> tuple[Array, Array]:
    """Cut each cell in two along every axis flagged for it."""
    for axis in range(lower.shape[1]):
        cut = axes[:, axis]
        width = width.copy()
        width[cut, axis] /= 2
        upper_halves = lower[cut]
        upper_halves[:, axis] += width[cut, axis]
        lower = np.concatenate([lower, upper_halves])
        width, axes = np.concatenate([width, width[cut]]), np.concatenate([axes, axes[cut]])
    return lower, width
