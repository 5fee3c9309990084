"""Starts for least squares: candidates for each factor, with the linear parameters profiled out.

This is variable projection: at each candidate, a ridge regression gives the best linear parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pymc_mee._fitting.axes import CurveAxes, FactorAxes
from pymc_mee._fitting.tangent import ridge_fit
from pymc_mee._numerics.integration.batch import Batch
from pymc_mee._numerics.problem import Curve
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array, Matrix

BETTER = 0.99  # the share of the cost that makes another minimum worth having
APART = 0.3  # in units of w: starts that are nearer share a basin
FEW_FACTORS = 8  # up to here factors move one by one, and beyond it all at once
_CANDIDATE_VALUES, _FEWEST_CANDIDATES = 2**23, 16  # floats for a few factors; points for each
_MOST_STARTS, _FEWEST_STARTS = 12, 3  # for all factors together, and for each of many
_SHORTLIST = 16  # candidates for each start: the rest are too poor, however far apart
_MOST_PROFILED = 64  # columns of other terms that adapt to each candidate
_GRID = 48  # values along one axis
_LEVELS = np.arange(-16, 17)  # of a discrete axis, around the present one
_LADDER = 4.0 ** -np.arange(1, 14)  # offsets in w: the fit may lie anywhere within a wide box

# From a batch's axes, the index of its nonlinear coordinates and a budget, to places for them.
type _Proposal = Callable[[FactorAxes, Array, int], list[Array]]


@dataclass
class Screen:
    """Ranks candidates by |(target − φ(w)) / sd|² + |w|². They vary the `moving` coordinates."""

    curve: Curve
    axes: CurveAxes
    target: Array
    sd: Array
    moving: Array

    def first(self, point: Array, effort: int) -> Array:
        """Return the best starts from all over the space, with other terms as at `point`."""

        def propose(axes: FactorAxes, own: Array, most: int) -> list[Array]:
            return [axes.candidates(point[own], self.moving[own], most)]

        starts = self._starts(point, propose, np.inf, effort)
        return starts if len(starts) else point[None]

    def later(self, point: Array, found: Array, count: int) -> Array:
        """Return starts that promise more than `point`, the best of the minima `found` so far."""

        def propose(axes: FactorAxes, own: Array, most: int) -> list[Array]:
            places = [_along_axes(axes, point[own], self.moving[own], count, most)]
            if len(self.curve.factors) > 1:
                places += [axes.candidates(point[own], self.moving[own], most), found[:, own]]
            return places

        return self._starts(point, propose, BETTER, 1)

    def _starts(self, point: Array, propose: _Proposal, share: float, effort: int) -> Array:
        """Return points that differ in one factor or in all, for `share` of its cost or less."""
        curve, head = self.curve, self.axes.head
        each, count = list(self.axes.each(curve)), len(curve.factors)
        gap = (
            self.target - curve.baseline - curve.linear.design @ self.axes.linear.moves(point[head])
        )
        parts = []
        for batch, axes, span in each:
            here, affine = np.hsplit(point[span], [axes.dimension])
            [terms] = axes.terms(batch, here[None])
            part = terms[:, 0] + axes.combined(batch, terms[:, 1:], affine)
            parts.append(np.where(np.isfinite(part), part, 0))
            batch.add(gap, -parts[-1])

        is_few, options = count <= FEW_FACTORS, []
        has_others = is_few and each[0][2].size < len(point)
        design = self.axes.linearized(curve, point[None])[1][0] if has_others else None
        for (batch, axes, span), part in zip(each, parts, strict=True):
            values = min(count, FEW_FACTORS) * (1 + batch.law.size) * max(batch.rows.shape[1], 1)
            own = span[:, : axes.dimension]
            proposed = propose(axes, own, max(_CANDIDATE_VALUES // values, _FEWEST_CANDIDATES))
            points, costs = self._profile(
                batch,
                axes,
                np.concatenate([point[None, own], *proposed]),
                gap[batch.rows] + part,
                self._others(design, batch, span),
            )
            wanted = min(
                2 + 2 * self.moving[own].sum(axis=1).max(),
                max(_MOST_STARTS // count, _FEWEST_STARTS),
            )
            costs = np.where(costs < share * costs[0], costs, np.inf)
            options.append(_best_apart(points, costs, axes.dimension, effort * wanted))

        starts = []
        for rank in range(max(map(len, options))):
            together = point.copy()
            for (_, _, span), best in zip(each, options, strict=True):
                if rank < len(best):
                    members, places = best[rank]
                    together[span[members]] = places
                    if is_few and count > 1:
                        starts.append(point.copy())
                        starts[-1][span] = places
            starts.append(together)
        return np.reshape([*{x.tobytes(): x for x in starts}.values()], (-1, len(point)))

    def _others(self, design: Matrix | None, batch: Batch, span: Array) -> Array | None:
        """Return the weighted slopes of the other terms that lie within a lone factor's rows."""
        if design is None or sparse.issparse(design) or batch.packing:
            return None
        weighted, [rows] = design / self.sd[:, None], batch.rows
        within = ~np.delete(weighted, rows, axis=0).any(axis=0) & weighted.any(axis=0)
        within[span] = False
        return weighted[np.ix_(rows, within)] if 0 < within.sum() <= _MOST_PROFILED else None

    def _profile(
        self,
        batch: Batch,
        axes: FactorAxes,
        candidates: Array,
        target: Array,
        others: Array | None,
    ) -> tuple[Array, Array]:
        """Complete each candidate with its best affine coordinates, and return its cost."""
        weight, size = (batch.is_row / self.sd[batch.rows])[:, None], batch.law.size
        if others is not None:
            # Whitening by (I + others othersᵀ)^(−1/2) lets them adapt, at their own cost.
            basis, singular, _ = np.linalg.svd(others, full_matrices=False)
            absorbed = 1 - 1 / np.hypot(1, singular)
        points, costs = [], []
        for chunk in chunks(len(candidates), (1 + size) * weight.size):
            terms = np.array(axes.terms(batch, candidates[chunk]))
            terms[:, :, 0] = target - terms[:, :, 0]
            terms = np.where(weight > 0, terms * weight, 0)
            if others is not None:
                terms -= (terms @ basis * absorbed) @ basis.T
            gap, slopes = terms[:, :, 0], terms[:, :, 1:]
            best = _ridge_fits(slopes, gap, axes.packing(batch))
            best = np.clip(best, axes.affine.lower, axes.affine.upper)
            gap -= axes.combined(batch, slopes, best)
            points.append(np.concatenate([candidates[chunk], best], axis=2))
            costs.append(np.sum(gap**2, axis=2) + np.sum(points[-1] ** 2, axis=2))
        return np.concatenate(points), np.fmin(np.concatenate(costs), np.inf)


def _ridge_fits(slopes: Array, gaps: Array, packing: Packing | None) -> Array:
    """Return for each candidate the w that minimises |gap − w @ slopes|² + |w|²."""
    if packing is not None:
        return _packed_ridge_fits(slopes[:, 0], gaps[:, 0], packing)[:, None]
    if slopes.shape[2] == 1:  # NumPy is slow to solve many tiny systems
        line = slopes[:, :, 0]
        return (np.sum(line * gaps, axis=2) / (1 + np.sum(line**2, axis=2)))[..., None]
    gram = slopes @ slopes.mT
    gram[~np.isfinite(gram)] = 0
    diagonal = np.einsum("...ii->...i", gram)
    diagonal += 1 + 1e-10 * diagonal  # never singular
    return np.linalg.solve(gram, slopes @ gaps[..., None])[..., 0]


def _packed_ridge_fits(slopes: Array, gaps: Array, packing: Packing) -> Array:
    if len(packing.owners) == 1:  # no two columns share a row
        totals = packing.weighted(np.ones(gaps.shape[1])).T
        return np.nan_to_num(slopes[:, 0] * gaps @ totals / (1 + slopes[:, 0] ** 2 @ totals))
    layer, row = np.nonzero(packing.owners >= 0)
    best, shape = np.zeros((len(gaps), packing.size)), (gaps.shape[1], packing.size)
    for at in np.flatnonzero(np.isfinite((slopes**2).sum(axis=(1, 2)) + gaps.sum(axis=1))):
        design = sparse.csr_array(
            (slopes[at, layer, row], (row, packing.owners[layer, row])), shape
        )
        best[at] = ridge_fit(design, np.ones(shape[1]), np.ones(shape[0]), gaps[at])
    return best


def _along_axes(axes: FactorAxes, here: Array, moving: Array, count: int, most: int) -> Array:
    """Return candidates that differ from `here` along one axis, both near and far."""
    candidates = [np.empty((0, *here.shape))]
    uniform = (np.arange(_GRID) + count * np.pi % 1) / _GRID  # shifted anew in each round
    grid = axes.from_uniform(np.repeat(uniform[:, None], axes.dimension, axis=1))
    zeros, ladder = np.broadcast_to(axes.zero, here.shape), _LADDER[:, None]
    for axis in np.flatnonzero(moving.any(axis=0)).tolist():
        lower, upper, zero, own = (x[:, axis] for x in (axes.lower, axes.upper, zeros, here))
        if axes.strides[0, axis]:
            near = [own + axes.strides[:, axis] * _LEVELS[:, None]]
        else:
            near = [own + ladder[:5], own - ladder[:5], lower + ladder]
            near += [upper - ladder, zero + ladder, zero - ladder]
        values = np.concatenate([grid[..., axis], *near])
        inside = (values >= lower) & (values <= upper) & np.isfinite(values) & moving[:, axis]
        values = np.sort(np.where(inside, values, np.inf), axis=0)
        values = values[
            np.isfinite(values).any(axis=1)
            & np.append(True, (values[1:] != values[:-1]).any(axis=1))
        ]
        is_moved = (np.arange(axes.dimension) == axis) & np.isfinite(values)[..., None]
        candidates.append(np.where(is_moved, values[..., None], here))
    joined = np.concatenate(candidates)
    return joined[:: 1 + len(joined) // most]


def _best_apart(
    points: Array, costs: Array, dimension: int, wanted: int
) -> list[tuple[Array, Array]]:
    """Rank each member's best few points of finite cost whose nonlinear coordinates lie apart.

    Returns for each rank which members have such a point, and those points.
    """
    order, members = np.argsort(costs, axis=0)[: _SHORTLIST * wanted], np.arange(costs.shape[1])
    points, is_left = points[order, members], costs[order, members] < np.inf
    chosen: list[tuple[Array, Array]] = []
    while (have := is_left.any(axis=0)).any() and len(chosen) < wanted:
        best = points[is_left.argmax(axis=0), members]
        chosen.append((have, best[have]))
        is_left &= np.abs(points - best)[..., :dimension].max(axis=2) > APART
    return chosen
