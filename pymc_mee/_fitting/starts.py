"""Starts for least squares: candidates for each factor, with the linear parameters profiled out.

This is variable projection: at each candidate, a ridge regression gives the best linear parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pymc_mee._fitting.axes import CurveAxes, FactorAxes
from pymc_mee._fitting.tangent import ridge_fit
from pymc_mee._numerics.problem import Curve, Factor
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

# From a factor's axes, the index of its nonlinear coordinates and a budget, to places for them.
type _Proposal = Callable[[FactorAxes, slice, int], list[Array]]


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

        def propose(axes: FactorAxes, own: slice, most: int) -> list[Array]:
            return [axes.candidates(point[own], self.moving[own], most)]

        starts = self._starts(point, propose, np.inf, effort)
        return starts if len(starts) else point[None]

    def later(self, point: Array, found: Array, count: int) -> Array:
        """Return starts that promise more than `point`, the best of the minima `found` so far."""

        def propose(axes: FactorAxes, own: slice, most: int) -> list[Array]:
            places = [_along_axes(axes, point[own], self.moving[own], count, most)]
            if len(self.curve.factors) > 1:
                places += [axes.candidates(point[own], self.moving[own], most), found[:, own]]
            return places

        return self._starts(point, propose, BETTER, 1)

    def _starts(self, point: Array, propose: _Proposal, share: float, effort: int) -> Array:
        """Return points that differ in one factor or in all, for `share` of its cost or less."""
        curve, head = self.curve, self.axes.head
        each = list(self.axes.each(curve))
        gap = (
            self.target - curve.baseline - curve.linear.design @ self.axes.linear.moves(point[head])
        )
        parts = []
        for factor, axes, span in each:
            here, affine = point[span][: axes.dimension], point[span][axes.dimension :]
            [terms] = axes.terms(factor, here[None])
            part = terms[0] + axes.combined(factor, terms[1:], affine)
            parts.append(np.where(np.isfinite(part), part, 0))
            gap[factor.rows] -= parts[-1]

        is_few, options = len(each) <= FEW_FACTORS, []
        has_others = is_few and each[0][2] != slice(0, len(point))
        design = self.axes.linearized(curve, point[None])[1][0] if has_others else None
        for (factor, axes, span), part in zip(each, parts, strict=True):
            values = min(len(each), FEW_FACTORS) * (1 + factor.law.size) * max(len(factor.rows), 1)
            own = slice(span.start, span.start + axes.dimension)
            proposed = propose(axes, own, max(_CANDIDATE_VALUES // values, _FEWEST_CANDIDATES))
            points, costs = self._profile(
                factor,
                axes,
                np.vstack([point[own], *proposed]),
                gap[factor.rows] + part,
                self._others(design, factor, span),
            )
            wanted = min(
                2 + 2 * self.moving[own].sum(), max(_MOST_STARTS // len(each), _FEWEST_STARTS)
            )
            good = costs < share * costs[0]
            options.append(_best_apart(points[good], costs[good], axes.dimension, effort * wanted))

        starts = []
        for rank in range(max(map(len, options))):
            together = point.copy()
            for (_, _, span), best in zip(each, options, strict=True):
                if rank < len(best):
                    together[span] = best[rank]
                    if is_few and len(each) > 1:
                        starts.append(np.r_[point[: span.start], best[rank], point[span.stop :]])
            starts.append(together)
        return np.reshape([*{x.tobytes(): x for x in starts}.values()], (-1, len(point)))

    def _others(self, design: Matrix | None, factor: Factor, span: slice) -> Array | None:
        """Return the weighted slopes of the other terms that lie within a factor's rows."""
        if design is None or sparse.issparse(design) or factor.packing:
            return None
        weighted = design / self.sd[:, None]
        within = ~np.delete(weighted, factor.rows, axis=0).any(axis=0) & weighted.any(axis=0)
        within[span] = False
        return weighted[np.ix_(factor.rows, within)] if 0 < within.sum() <= _MOST_PROFILED else None

    def _profile(
        self,
        factor: Factor,
        axes: FactorAxes,
        candidates: Array,
        target: Array,
        others: Array | None,
    ) -> tuple[Array, Array]:
        """Complete each candidate with its best affine coordinates, and return its cost."""
        weight, size = 1 / self.sd[factor.rows], factor.law.size
        if others is not None:
            # Whitening by (I + others othersᵀ)^(−1/2) lets them adapt, at their own cost.
            basis, singular, _ = np.linalg.svd(others, full_matrices=False)
            absorbed = 1 - 1 / np.hypot(1, singular)
        points, costs = [], []
        for chunk in chunks(len(candidates), (1 + size) * len(weight)):
            terms = np.array(axes.terms(factor, candidates[chunk]))
            terms[:, 0] = target - terms[:, 0]
            terms = np.where(weight > 0, terms * weight, 0)
            if others is not None:
                terms -= (terms @ basis * absorbed) @ basis.T
            gap, slopes = terms[:, 0], terms[:, 1:]
            best = _ridge_fits(slopes, gap, axes.packing(factor))
            best = np.clip(best, axes.affine.lower, axes.affine.upper)
            gap -= axes.combined(factor, slopes, best)
            points.append(np.hstack([candidates[chunk], best]))
            costs.append(np.sum(gap**2, axis=1) + np.sum(points[-1] ** 2, axis=1))
        return np.vstack(points), np.fmin(np.concatenate(costs), np.inf)


def _ridge_fits(slopes: Array, gaps: Array, packing: Packing | None) -> Array:
    """Return for each candidate the w that minimises |gap − w @ slopes|² + |w|²."""
    if packing is None:
        gram = slopes @ slopes.mT
        gram[~np.isfinite(gram)] = 0
        diagonal = np.einsum("nii->ni", gram)
        diagonal += 1 + 1e-10 * diagonal  # never singular
        return np.linalg.solve(gram, slopes @ gaps[:, :, None])[:, :, 0]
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
    candidates = [np.empty((0, len(here)))]
    uniform = (np.arange(_GRID) + count * np.pi % 1) / _GRID  # shifted anew in each round
    grid = axes.from_uniform(np.repeat(uniform[:, None], len(here), axis=1))
    for axis in np.flatnonzero(moving).tolist():
        lower, upper, zero = axes.lower[axis], axes.upper[axis], axes.zero[axis]
        if axes.strides[axis]:
            near = [here[axis] + axes.strides[axis] * _LEVELS]
        else:
            near = [here[axis] + _LADDER[:5], here[axis] - _LADDER[:5], lower + _LADDER]
            near += [upper - _LADDER, zero + _LADDER, zero - _LADDER]
        values = np.concatenate([grid[:, axis], *near])
        values = np.unique(values[(values >= lower) & (values <= upper) & np.isfinite(values)])
        candidates.append(np.where(np.arange(len(here)) == axis, values[:, None], here))
    joined = np.vstack(candidates)
    return joined[:: 1 + len(joined) // most]


def _best_apart(points: Array, costs: Array, dimension: int, wanted: int) -> list[Array]:
    """Return the best few points whose nonlinear coordinates lie apart."""
    points = points[np.argsort(costs)[: _SHORTLIST * wanted]]
    chosen: list[Array] = []
    while len(points) and len(chosen) < wanted:
        chosen.append(points[0])
        points = points[np.abs(points - points[0])[:, :dimension].max(axis=1) > APART]
    return chosen
