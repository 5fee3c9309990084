"""The cells of a cubature, with their integrals at one tilt."""

from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.integration.rules import Grid
from pymc_mee._utils.typing import Array

_LEAST_LEFT = 0.25  # the share of the error left unsplit in one pass, before all is measured again
_AIM = 0.8  # of the goal, for the cells that are left; the new ones err a little too
_PILED = 0.15  # of a cell's mass, on the nodes of one face: at least six times an even share
_GRADED = 0.25  # of the width; edges stay dyadic, so the parts fill the cell without rounding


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

    def cuts(self, grid: Grid) -> Array:
        """Return the share of each axis at which to split: the middle, or nearer a steep face.

        P* often piles up against the cube's faces, and a graded mesh reaches that in fewer cells.
        """
        log_mass = self.log_density + grid.log_weights
        mass = np.exp(log_mass - log_mass.max(axis=1, keepdims=True))
        cuts, enough = np.full(self.lower.shape, 0.5), _PILED * mass.sum(axis=1, keepdims=True)
        for face, cut in enumerate([_GRADED, 1 - _GRADED]):
            # One that spans its axis is halved, since the shape of φ mostly needs both parts.
            is_beside = (self.lower + face * self.width == face) & (self.width < 1)
            cuts[is_beside & (mass @ (grid.points == face) > enough)] = cut
        return cuts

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
    """Return the cells to split so that the rest hold a share `reduction` of the error."""
    if reduction >= 1:  # NaN, where the check rule dwarfs the other, must split a cell
        return np.zeros(0, int)
    order = np.argsort(-np.nan_to_num(scores, nan=np.inf))
    shares = scores[order] / scores.sum()
    left, squared = 1 - np.cumsum(shares), 1 - np.cumsum(shares**2) / (shares @ shares)
    # Most of the error is a root sum of squares, which falls sooner than the sum.
    is_needed = (left > _LEAST_LEFT) & (squared > (_AIM * reduction) ** 2)
    return order[: 1 + np.count_nonzero(is_needed)]


def split_cells(lower: Array, width: Array, cuts: Array) -> tuple[Array, Array]:
    """Cut each cell in two along every axis, at a share `cuts` of its width unless that is 0."""
    for axis in range(lower.shape[1]):
        is_cut, width = cuts[:, axis] > 0, width.copy()
        above, rest = lower[is_cut], width[is_cut]
        width[is_cut, axis] *= cuts[is_cut, axis]
        above[:, axis] += width[is_cut, axis]
        rest[:, axis] -= width[is_cut, axis]
        lower = np.concatenate([lower, above])
        width, cuts = np.concatenate([width, rest]), np.concatenate([cuts, cuts[is_cut]])
    return lower, width
