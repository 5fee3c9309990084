"""Penalised least squares: the one curve that minimises |(y − φ(w)) / sd|² + |w|².

Descents are by Levenberg and Marquardt's method, held within the bounds. Their starts come from
candidates for one factor at a time, with the parameters that enter linearly profiled out.
"""

import logging
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pymc_mee._fitting.tangent import Coordinates, FactorAxes, ridge
from pymc_mee._numerics.integration.integrand import even_points
from pymc_mee._numerics.problem import Curve, Factor
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.typing import Array, Matrix

_logger = logging.getLogger("pymc_mee")
_MOST_STEPS = 100  # of a descent; a later round goes on from there
_ROUGH, _FINE = 1e-3, 1e-8  # the relative gain at which a descent stops: in the search, and after
_FIRST_DAMPING, _HOPELESS_DAMPING = 1e-3, 1e6
_BETTER = 0.98  # the share of the cost that makes another minimum worth having
_MOST_CANDIDATES, _FEWEST_CANDIDATES = 4096, 16  # for each factor
_CANDIDATE_VALUES = 2**23  # floats that all factors' candidates may take together
_MOST_STARTS = 12
_SHORTLIST = 16  # candidates for each start: the rest are too poor, however far apart
_APART = 0.3  # in sds of the prior: starts that are nearer share a basin
_FEW_FACTORS = 8  # up to here factors move one by one, and beyond it all at once
_MOST_PROFILED = 64  # columns of other terms that adapt to each candidate
_GRID = 48  # values along one axis
_LADDER = 4.0 ** -np.arange(1, 14)  # offsets, in sds: the fit may lie anywhere within a wide box


@dataclass
class LeastSquares:
    """The problem at fixed scales. A row with an infinite `sd` is left out."""

    curve: Curve
    coordinates: Coordinates
    target: Array
    sd: Array

    def search(self, held: Array) -> Array:
        """Return the best minimum found. Candidates leave the entries `held` of θ as they are."""
        coordinates, n_factors = self.coordinates, len(self.curve.factors)
        point = np.where(
            held[coordinates.parameters], 0, np.clip(0.1, coordinates.lower, coordinates.upper)
        )
        cost, found = np.inf, point[None]
        for count in range(3 + min(n_factors, _FEW_FACTORS)):
            starts = self._starts(point, found, held, count)
            if not len(starts):
                break
            found, costs = self.descend(starts, _ROUGH)
            _logger.debug(
                "Least squares, round %d: %d starts reach %.6g", count, len(starts), costs.min()
            )
            is_better = costs.min() < _BETTER * cost
            if costs.min() < cost:
                point, cost = found[costs.argmin()], costs.min()
            if not is_better:
                break
        return point

    def descend(self, starts: Array, tolerance: float = _FINE) -> tuple[Array, Array]:
        """Return the local minimum below each start, and its cost. All step together."""
        points = starts.copy()
        values, designs = self.coordinates.linearized(self.curve, points)
        gaps = self._gaps(values)
        costs, damping = self._costs(gaps, points), np.full(len(points), _FIRST_DAMPING)
        running = np.flatnonzero(np.isfinite(costs))
        for _ in range(_MOST_STEPS):
            if not len(running):
                break
            trials = np.array(
                [self._step(points[i], gaps[i], designs[i], damping[i]) for i in running]
            )
            values, slopes = self.coordinates.linearized(self.curve, trials)
            new_gaps, going = self._gaps(values), []
            for at, (i, cost) in enumerate(
                zip(running, self._costs(new_gaps, trials), strict=True)
            ):
                is_level = abs(costs[i] - cost) <= tolerance * cost < np.inf
                is_settled = is_level and (damping[i] <= _FIRST_DAMPING or cost >= costs[i])
                if cost < costs[i]:
                    points[i], gaps[i], designs[i], costs[i] = (
                        trials[at],
                        new_gaps[at],
                        slopes[at],
                        cost,
                    )
                    damping[i] /= 10
                else:
                    damping[i] = max(10 * damping[i], _FIRST_DAMPING / 100)
                if not is_settled and damping[i] < _HOPELESS_DAMPING:
                    going.append(i)
            # A descent that has met a better one has nothing to add.
            best = costs.argmin()
            near = np.abs(points - points[best]).max(axis=1) < _APART**2
            running = np.array([i for i in going if i == best or not near[i]], int)
        return points, costs

    def _gaps(self, values: Array) -> Array:
        return np.where(np.isfinite(self.sd), self.target - values, 0)

    def _costs(self, gaps: Array, points: Array) -> Array:
        costs = np.sum((gaps / self.sd) ** 2, axis=-1) + np.sum(points**2, axis=-1)
        return np.where(np.isnan(costs), np.inf, costs)

    def _step(self, point: Array, gap: Array, design: Matrix, damping: float) -> Array:
        lower, upper, weight = self.coordinates.lower, self.coordinates.upper, self.sd**-2
        downhill = design.T @ (weight * gap) - point
        free = ~((point <= lower) & (downhill <= 0) | (point >= upper) & (downhill >= 0))
        precision = 1 + damping * (1 + (design * design).T @ weight)
        if not np.isfinite(precision).all():
            return point
        scale, pull = free / np.sqrt(precision), free * -point / precision
        rest = (gap - design @ pull)[:, None]
        step = pull + scale * ridge(design, scale, self.sd).solve(rest)[1][:, 0]
        return np.clip(point + np.nan_to_num(step), lower, upper)

    def _starts(self, point: Array, found: Array, held: Array, count: int) -> Array:
        """Return points that differ from `point` in one factor, or in all, and promise more."""
        each = list(self.coordinates.each(self.curve))
        _, [design] = self.coordinates.linearized(self.curve, point[None])
        head, linear = self.coordinates.head, self.curve.linear
        straight = self.coordinates.linear.standardized(linear.design) @ point[head]
        parts = [axes.linearized(factor, point[None, span])[0][0] for factor, axes, span in each]
        parts = [np.where(np.isfinite(part), part, 0) for part in parts]
        gap = self._gaps(self.curve.baseline + straight)
        for (factor, _, _), part in zip(each, parts, strict=True):
            gap[factor.rows] -= part

        is_few, options = len(each) <= _FEW_FACTORS, []
        for (factor, axes, span), part in zip(each, parts, strict=True):
            room = _CANDIDATE_VALUES // (
                len(each) * (1 + factor.law.size) * max(len(factor.rows), 1)
            )
            moving = ~held[axes.parameters[: axes.dimension]]
            here = point[span][: axes.dimension]
            candidates = (
                [here[None], _along_axes(axes, here, moving, count, room)]
                if count
                else [here[None]]
            )
            if count == 0 or len(each) > 1:
                candidates += [
                    _across_prior(axes, here, moving, room),
                    found[:, span][:, : axes.dimension],
                ]
            others = self._profiled(design, factor, span) if is_few else None
            points, costs = self._profile(
                factor, axes, np.vstack(candidates), gap[factor.rows] + part, others
            )
            wanted = min(2 + 2 * moving.sum(), _MOST_STARTS // min(len(each), 4))
            promising = costs < (_BETTER * costs[0] if count else np.inf)
            options.append(_best_apart(points[promising], costs[promising], axes.dimension, wanted))

        starts = []
        for rank in range(max(map(len, options))):
            together = point.copy()
            for (_, _, span), own in zip(each, options, strict=True):
                if rank < len(own):
                    together[span] = own[rank]
                    if is_few and len(each) > 1:
                        starts.append(np.r_[point[: span.start], own[rank], point[span.stop :]])
            starts.append(together)
        return np.unique(np.reshape(starts, (-1, len(point))), axis=0)

    def _profiled(self, design: Matrix, factor: Factor, span: slice) -> Array | None:
        """Return the weighted slopes of the other terms that lie within a factor's rows."""
        if sparse.issparse(design):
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
            gram = np.nan_to_num(slopes @ slopes.transpose(0, 2, 1), posinf=0, neginf=0)
            np.einsum("nii->ni", gram)[:] += 1 + 1e-10 * np.einsum(
                "nii->ni", gram
            )  # never singular
            best = np.nan_to_num(np.linalg.solve(gram, slopes @ gap[:, :, None])[:, :, 0])
            best = np.clip(best, axes.affine.lower, axes.affine.upper)
            gap -= (best[:, None] @ slopes)[:, 0]
            points.append(np.hstack([candidates[chunk], best]))
            costs.append(np.sum(gap**2, axis=1) + np.sum(points[-1] ** 2, axis=1))
        return np.vstack(points), np.nan_to_num(np.concatenate(costs), nan=np.inf, posinf=np.inf)


def _across_prior(axes: FactorAxes, here: Array, moving: Array, room: int) -> Array:
    """Return candidates that are spread as the prior along the `moving` axes."""
    size = int(moving.sum())
    count = (
        max(min(16 * 4 ** min(size, 4), _MOST_CANDIDATES, room), _FEWEST_CANDIDATES) if size else 0
    )
    candidates = np.tile(here, (count, 1))
    if size:
        candidates[:, moving] = axes.from_uniform(even_points(size, count), moving)
    return candidates


def _along_axes(axes: FactorAxes, here: Array, moving: Array, count: int, room: int) -> Array:
    """Return candidates that differ from `here` along one axis, both near and far."""
    candidates = [np.empty((0, len(here)))]
    grid = (np.arange(_GRID) + even_points(1, count)[-1]) / _GRID
    for axis in np.flatnonzero(moving).tolist():
        lower, upper = axes.lower[axis], axes.upper[axis]
        near = [
            here[axis] + _LADDER[:5],
            here[axis] - _LADDER[:5],
            lower + _LADDER,
            upper - _LADDER,
        ]
        values = np.concatenate(
            [
                axes.from_uniform(grid, axis),
                *near,
                axes.zero[axis] + _LADDER,
                axes.zero[axis] - _LADDER,
            ]
        )
        values = np.unique(values[(values >= lower) & (values <= upper) & np.isfinite(values)])
        candidates.append(np.where(np.arange(len(here)) == axis, values[:, None], here))
    joined = np.vstack(candidates)
    return joined[:: 1 + len(joined) // max(room, _FEWEST_CANDIDATES)]


def _best_apart(points: Array, costs: Array, dimension: int, wanted: int) -> list[Array]:
    """Return the best few points whose nonlinear coordinates lie apart."""
    points = points[np.argsort(costs)[: _SHORTLIST * wanted]]
    chosen: list[Array] = []
    while len(points) and len(chosen) < wanted:
        chosen.append(points[0])
        points = points[np.abs(points - points[0])[:, :dimension].max(axis=1) > _APART]
    return chosen
