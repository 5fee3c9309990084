"""The search for the curve nearest to E[φ], within one independent block."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from scipy import optimize

from pymc_mee._numerics.solver import Solution
from pymc_mee._numerics.solver.blocks import Block
from pymc_mee._results.estimate.coordinates import AffineCoordinates, FactorCoordinates
from pymc_mee._utils.matrices import dense
from pymc_mee._utils.typing import Array

_TIE_BREAK = 1e-9  # of the signal: a pull to the ensemble's centre, just above rounding
_STIFFNESS = (1.0, 1e2, 1e4)  # of restrictions, raised in turn
_STARTS, _MOST_STARTS = 4, 16
_SWEEPS = 4
_JOINT_VALUES = 2**22
_BETTER = 1 - 1e-6
_AT_BOUND = 1e-6  # in units of the ensemble's spread


class Projection:
    """Least squares between a block's curve and its E[φ], in noise units.

    A restriction has no noise, so it outweighs every noisy row. A slack inequality counts only
    where the curve breaks it.
    """

    def __init__(
        self, solution: Solution, block: Block, factors: Sequence[FactorCoordinates]
    ) -> None:
        problem, linear = solution.problem, solution.problem.curve.linear
        self.rows, self.factors = block.rows, factors
        own = linear.parameters[block.columns]
        self.linear = AffineCoordinates(linear.law.take(block.columns), solution.mean[own])
        self.parameters = np.concatenate([own, *(factor.parameters for factor in factors)])
        design = dense(linear.design[block.rows][:, block.columns])
        self.design = design @ self.linear.root
        fixed = problem.curve.baseline[block.rows] + design @ self.linear.centered(0.0 * own)

        ends = accumulate([len(own), *(factor.size for factor in factors)])
        self.spans = [slice(*pair) for pair in pairwise(ends)]
        self.head = slice(len(own))
        self.lower = np.concatenate([self.linear.lower, *(f.lower for f in factors)])
        self.upper = np.concatenate([self.linear.upper, *(f.upper for f in factors)])
        self.center = np.concatenate([np.zeros(len(own)), *(f.center for f in factors)])
        self.spread = np.concatenate([np.ones(len(own)), *(f.spread for f in factors)])
        self.movable = np.concatenate([np.ones(len(own), bool), *(f.movable for f in factors)])

        noise, fitted = problem.noise.take(block.rows), solution.fitted[block.rows]
        self.hard = noise.scale == 0
        slack = self.hard & (noise.lower < noise.upper) & (solution.multipliers[block.rows] == 0)
        observed = problem.observed[block.rows]
        self.target = fitted - fixed
        self.floor = np.where(slack, observed - noise.upper, fitted) - fixed
        self.ceiling = np.where(slack, observed - noise.lower, fitted) - fixed
        self.slack = slack

        variation = self._variation()
        weights = problem.weights[block.rows]
        relative = np.sqrt(weights / weights.mean())
        self.weight = np.where(self.hard, 0, relative / np.where(self.hard, 1, noise.scale))
        signal = np.linalg.norm(self.weight * variation) or 1.0
        self.weight[self.hard] = signal / np.where(variation > 0, variation, np.inf)[self.hard]
        self.pull = np.sqrt(_TIE_BREAK * np.clip(signal, 1, 1e7)) * min(signal, 1) / self.spread
        self.stages = _STIFFNESS if self.hard.any() and not self.hard.all() else _STIFFNESS[:1]

    def _variation(self) -> Array:
        """Return how much each row typically varies."""
        variation = np.abs(self.design).sum(axis=1)
        for factor in self.factors:
            terms = factor.candidates[1]
            sizes = np.abs(terms[:, 0] - terms[len(terms) // 2, 0]) + np.abs(terms[:, 1:]).sum(1)
            variation[factor.places] += sizes.mean(axis=0)
        return variation

    def curve(self, point: Array) -> Array:
        curve = self.design @ point[self.head]
        for factor, span in zip(self.factors, self.spans, strict=True):
            curve[factor.places] += factor.curve(point[span])
        return curve

    def values(self, point: Array) -> Array:
        parts = (f.values(point[span]) for f, span in zip(self.factors, self.spans, strict=True))
        return np.concatenate([self.linear.values(point[self.head]), *parts])

    def _gap(self, point: Array) -> Array:
        curve = self.curve(point)
        return curve - np.clip(curve, self.floor, self.ceiling)

    def _weights(self, stiffness: float, point: Array | None = None) -> Array:
        """Return the weight of each row; at a `point`, none for an inequality that it meets."""
        weight = self.weight * np.where(self.hard, stiffness, 1)
        if point is not None and self.slack.any():
            weight[self.slack & (self._gap(point) == 0)] = 0
        return weight

    def _residuals(self, point: Array, stiffness: float) -> Array:
        pulls = self.pull * (point - self.center)
        return np.append(self._weights(stiffness) * self._gap(point), pulls[self.movable])

    def _slopes(self, point: Array, stiffness: float) -> Array:
        slopes = np.zeros((len(self.rows), len(point)))
        slopes[:, self.head] = self.design
        for factor, span in zip(self.factors, self.spans, strict=True):
            slopes[factor.places, span] = factor.slopes(point[span]).T
        slopes *= self._weights(stiffness, point)[:, None]
        return np.vstack([slopes, np.diag(self.pull)[self.movable]])[:, self.movable]

    def _descend(self, start: Array, tolerance: float) -> tuple[float, Array]:
        """Return the local minimum below `start`, after its squared distance."""
        point, free = start.copy(), self.movable

        def moved(position: Array) -> Array:
            # SciPy sizes its first step by the start's distance from zero.
            point[free] = np.clip(start[free] + (position - 1) * unit, lower, upper)
            return point

        unit, lower, upper = self.spread[free], self.lower[free], self.upper[free]
        position = np.ones(len(unit))
        for stiffness in self.stages if free.any() else ():
            position = optimize.least_squares(
                lambda position, stiffness: self._residuals(moved(position), stiffness),
                position,
                lambda position, stiffness: self._slopes(moved(position), stiffness) * unit,
                bounds=(1 + (lower - start[free]) / unit, 1 + (upper - start[free]) / unit),
                ftol=tolerance,
                xtol=tolerance**0.75,
                gtol=None,
                max_nfev=300,
                args=(stiffness,),
            ).x
        return float(np.sum(self._residuals(moved(position), self.stages[-1]) ** 2)), point

    def _best_pairings(self, pools: Sequence[tuple[Array, Array]], count: int) -> list[Array]:
        """Pair the factors' pools of candidates at random; return the best few that lie apart."""
        width = 1 + len(self.linear.mean) + sum(f.factor.law.size for f in self.factors)
        total = max(len(unit) for unit, _ in pools) * min(len(self.factors), 2)
        total = max(min(total, _JOINT_VALUES // (width * len(self.rows))), 1)
        rng, points = np.random.default_rng(0), np.zeros((total, len(self.center)))
        terms, affine = np.zeros((total, width, len(self.rows))), np.ones(len(self.center), bool)
        first = 1 + len(self.linear.mean)
        terms[:, 1:first] = self.design.T
        for factor, span, (unit, own) in zip(self.factors, self.spans, pools, strict=True):
            chosen = np.resize(rng.permutation(len(unit)), total)
            points[:, span][:, : factor.dimension] = unit[chosen]
            affine[span][: factor.dimension] = False
            terms[:, 0, factor.places] += own[chosen, 0]
            terms[:, first : (first := first + own.shape[1] - 1), factor.places] = own[chosen, 1:]
        weight = self.weight * ~self.slack
        distance, points[:, affine] = _profile(
            terms, self.target, weight, self.lower[affine], self.upper[affine]
        )
        starts: list[Array] = []
        for point in points[np.argsort(distance)][:64]:
            gaps = (np.abs((point - other) / self.spread)[~affine].max() for other in starts)
            if len(starts) < count and min(gaps, default=np.inf) > 0.5:
                starts.append(point)
        return starts

    def _swept(self, point: Array) -> Array:
        """Give each factor in turn its best candidate, with the other terms as they are."""
        point, gap = point.copy(), self.target - self.curve(point)
        weight = self._weights(self.stages[-1], point)
        for factor, span in zip(self.factors, self.spans, strict=True):
            own, affine = factor.places, factor.affine
            pools = zip(factor.candidates, factor.neighbours(point[span]), strict=True)
            unit, terms = map(np.concatenate, pools)
            target = gap[own] + factor.curve(point[span])
            distance, best = _profile(terms, target, weight[own], affine.lower, affine.upper)
            if distance.min() < 0.99 * np.sum((weight * gap)[own] ** 2):
                point[span] = np.append(unit[distance.argmin()], best[distance.argmin()])
                gap[own] = target - factor.curve(point[span])
        return point

    def search(self, places: Sequence[Array] = ()) -> Array:
        """Return the coordinates of the nearest curve, from `places` if each factor has one."""
        if len(places) == len(self.factors):
            pools = [f.finite(place[None]) for f, place in zip(self.factors, places, strict=True)]
            distance, point = self._best_of(self._best_pairings(pools, 1))
        else:
            starts = self._best_pairings([f.candidates for f in self.factors], _MOST_STARTS)
            distance, point = self._best_of(starts[:_STARTS])
            # A curve further from E[φ] than the noise is wrong, or only a local minimum.
            if distance > len(self.rows) and len(starts) > _STARTS:
                other = self._best_of(starts[_STARTS:])
                distance, point = other if other[0] < _BETTER * distance else (distance, point)
        return self._descend(point, 1e-13)[1]

    def _best_of(self, starts: Sequence[Array]) -> tuple[float, Array]:
        """Descend from each start, then move one factor at a time while that helps."""
        found = [self._descend(start, 1e-6) for start in starts]
        distance, point = min(found, key=lambda pair: pair[0])
        for _ in range(_SWEEPS + np.count_nonzero(~self.movable)):
            if np.array_equal(start := self._swept(point), point):
                break
            if (other := self._descend(start, 1e-6))[0] > _BETTER * distance:
                break
            distance, point = other
        return distance, point

    def places(self, point: Array) -> list[Array]:
        """Return where each factor lies on its cube."""
        return [point[s][: f.dimension] for f, s in zip(self.factors, self.spans, strict=True)]

    def at_bound(self, point: Array) -> Array:
        """Return whether each parameter is at a bound, as far as the curve can tell."""
        room = np.minimum(point - self.lower, self.upper - point)
        held = self.movable & (room < _AT_BOUND * self.spread)
        if held.any():
            effects = np.linalg.norm(self._slopes(point, 1.0), axis=0)
            held[self.movable] &= effects * room[self.movable] < 1
        flags = [held[self.head]]
        for factor, span in zip(self.factors, self.spans, strict=True):
            nonlinear = np.zeros(len(factor.factor.nonlinear), bool)
            nonlinear[factor.factor.cube_map.entries[held[span][: factor.dimension]]] = True
            flags += [nonlinear, held[span][factor.dimension :]]
        return np.concatenate(flags)


def _profile(
    terms: Array, target: Array, weight: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """Fit the affine coordinates of each candidate; return its squared distance, and them."""
    gap, slopes = (target - terms[:, 0]) * weight, terms[:, 1:] * weight
    gram = slopes @ slopes.transpose(0, 2, 1)
    diagonal = np.einsum("nii->ni", gram)
    diagonal += 1e-10 * diagonal + 1e-200
    best = np.clip(np.linalg.solve(gram, slopes @ gap[:, :, None])[:, :, 0], lower, upper)
    gap -= (best[:, None] @ slopes)[:, 0]
    return np.nan_to_num(np.einsum("nr,nr->n", gap, gap), nan=np.inf), np.nan_to_num(best)
