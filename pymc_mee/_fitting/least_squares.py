"""Penalised least squares: the one curve that minimises |(y − φ(w)) / sd|² + |w|².

It gives the estimate, and the curve at which scales are set. Descents are by Levenberg and
Marquardt's method within the bounds, with the geodesic correction of Transtrum and Sethna (2012).
"""

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from pymc_mee._fitting.axes import CurveAxes
from pymc_mee._fitting.starts import APART, BETTER, FEW_FACTORS, Screen
from pymc_mee._fitting.tangent import ridge_fit
from pymc_mee._numerics.problem import Curve
from pymc_mee._utils.monitor import logger
from pymc_mee._utils.typing import Array, Matrix

_ROUGH, _FINE = 1e-3, 1e-8  # the relative gain at which a descent stops: in the search, and after
_MOST_STEPS = 200
_FIRST_DAMPING, _HOPELESS_DAMPING = 1e-3, 1e8
_MOST_PINNINGS = 3  # solves for one step, each of which holds what the last took past a bound
_THOROUGH = 4  # times the usual number of starts
# Marquardt's rule: the damping follows the share of its foreseen gain that a step has made.
_GOOD_GAIN, _POOR_GAIN, _EASING, _STIFFENING = 0.75, 0.25, 0.1, 3
_AFTER_FAILURE = 4  # the factor on the damping, raised to the number of failures in a row
_UNBINDING = 100  # divides a damping that is all that holds the step back

# From φ on each row to its cost, and the residual and weight of the square that touches that cost.
type RowCosts = Callable[[Array], tuple[Array, Array, Array]]


@dataclass
class _Place:
    """A point of a descent, with the linear model that touches it."""

    point: Array
    values: Array
    design: Matrix
    cost: float
    residual: Array
    weight: Array

    def gain(self, trial: Array) -> float:
        """Return by how much the linear model has the cost fall at `trial`."""
        step = trial - self.point
        change = self.design @ step
        return (self.weight * change) @ (2 * self.residual - change) - step @ (trial + self.point)


@dataclass
class LeastSquares:
    """The problem. A row with an infinite `sd` is left out.

    A `loss` takes the place of the squares, which should then resemble it near its minimum.
    """

    curve: Curve
    axes: CurveAxes
    target: Array
    sd: Array
    loss: RowCosts | None = None

    def search(self, held: Array) -> Array:
        """Return the best minimum found. Candidates leave the entries `held` of θ as they are."""
        moving = ~held[self.axes.parameters]
        return self.explore(self.axes.off_centre * moving, moving)

    @np.errstate(all="ignore")
    def explore(self, point: Array, moving: Array, enough: float = np.inf) -> Array:
        """Search the whole space, and again from more starts if the cost is above `enough`."""
        screen, found = Screen(self.curve, self.axes, self.target, self.sd, moving), []
        for effort in (1, _THOROUGH):
            found.append(self._improved(screen.first(point, effort), moving))
            if found[0].cost <= enough:
                break
        return min(found, key=lambda place: place.cost).point

    def resume(self, point: Array) -> Array:
        """Search on from a good place for the nonlinear coordinates."""
        start = self._step(self._places(point[None])[0], 0, self.axes.is_straight)
        return self._improved(start[None], np.ones(len(point), bool)).point

    @np.errstate(all="ignore")
    def descend(self, starts: Array, tolerance: float = _FINE) -> tuple[Array, Array]:
        """Return the local minimum below each start, and its cost."""
        places = self._descend(starts, tolerance)
        return np.array([x.point for x in places]), np.array([x.cost for x in places])

    def reach(self, point: Array) -> float:
        """Return how far an undamped step from `point` would go."""
        step = self._step(self._places(point[None])[0], 0, self.axes.is_continuous) - point
        return np.abs(step).max()

    def _improved(self, starts: Array, moving: Array) -> _Place:
        """Descend from `starts`, then move single factors to other basins while that helps."""
        found = self._descend(starts, _ROUGH)
        if self.loss and not any(place.cost < np.inf for place in found):
            # An infinite loss has no slope, as where a probability rounds to 1. The squares do.
            found = self._descend(replace(self, loss=None).descend(starts, _ROUGH)[0], _ROUGH)
        best = min(found, key=lambda place: place.cost)
        movers = len(self.curve.factors) + int(np.sum(~self.axes.is_continuous))
        for count in range(1, 3 + min(movers, 2 * FEW_FACTORS)):
            logger.debug("Least squares, round %d: %d reach %.6g", count, len(found), best.cost)
            working = best.values + best.residual, best.weight**-0.5
            if not np.isfinite(best.cost):
                working = self.target, self.sd
            screen = Screen(self.curve, self.axes, *working, moving)
            others = np.array([place.point for place in found])
            if not len(starts := screen.later(best.point, others, count)):
                break
            found, before = self._descend(starts, _ROUGH), best.cost
            best = min([best, *found], key=lambda place: place.cost)
            if not best.cost < BETTER * before:
                break
        return best

    def _places(self, points: Array) -> list[_Place]:
        values, designs = self.axes.linearized(self.curve, points)
        if self.loss is None:
            residuals = np.where(np.isfinite(self.sd), self.target - values, 0)
            weights = np.broadcast_to(self.sd**-2, values.shape)
            rows = weights * residuals**2
        else:
            rows, residuals, weights = self.loss(values)
        costs = rows.sum(axis=1) + np.sum(points**2, axis=1)
        costs[np.isnan(costs)] = np.inf
        return list(map(_Place, points, values, designs, costs, residuals, weights))

    def _descend(self, starts: Array, tolerance: float) -> list[_Place]:
        """Run a descent from each start. All step together, so that φ is evaluated in batches."""
        best = self._places(starts)
        running = {i: self._descent(x, tolerance) for i, x in enumerate(best) if x.cost < np.inf}
        trials = {i: next(descent, None) for i, descent in running.items()}
        for _ in range(_MOST_STEPS):
            # A descent that has met a better one has nothing to add.
            leader = min(best, key=lambda place: place.cost)
            going = {
                i: trial
                for i, trial in trials.items()
                if trial is not None
                and (best[i] is leader or np.abs(best[i].point - leader.point).max() > APART**2)
            }
            if not going:
                break
            trials = {}
            for i, place in zip(going, self._places(np.array([*going.values()])), strict=True):
                best[i] = place if place.cost < best[i].cost else best[i]
                with suppress(StopIteration):
                    trials[i] = running[i].send(place)
        return best

    def _descent(self, here: _Place, tolerance: float) -> Generator[Array, _Place]:
        """Yield points to try, and be sent what is there, until no step gains `tolerance`."""
        free, failures = self.axes.is_continuous, 0
        damping = min(_FIRST_DAMPING, np.sqrt(tolerance))
        while damping < _HOPELESS_DAMPING:
            trial = self._step(here, damping, free)
            if abs(gain := here.gain(trial)) <= tolerance * here.cost:
                if failures or here.gain(self._step(here, 0, free)) <= tolerance * here.cost:
                    return
                damping /= _UNBINDING
                continue
            there = yield trial
            if there.cost < np.inf and here.cost - there.cost < gain / 2:
                # Aim off by as much as the curve bent along the step.
                bend = there.values - here.values - here.design @ (trial - here.point)
                aimed = replace(here, residual=here.residual - np.where(here.weight > 0, bend, 0))
                second = yield self._step(aimed, damping, free)
                there = min(there, second, key=lambda place: place.cost)
            if (share := (here.cost - there.cost) / abs(gain)) > 0:
                here, failures = there, 0
                damping *= (
                    _EASING if share > _GOOD_GAIN else 1 if share > _POOR_GAIN else _STIFFENING
                )
            else:
                # Where the curve has no slope, the penalty may have drawn the step over a jump.
                free = free & (abs(here.design).sum(axis=0) > 0)
                failures += 1
                damping *= _AFTER_FAILURE**failures

    def _step(self, here: _Place, damping: float, free: Array) -> Array:
        """Return the damped minimum of the linear model, over the `free` coordinates."""
        lower, upper, point, design = self.axes.lower, self.axes.upper, here.point, here.design
        downhill = design.T @ (here.weight * here.residual) - point
        free = free & ~((point <= lower) & (downhill <= 0) | (point >= upper) & (downhill >= 0))
        precision = 1 + damping * (1 + (design * design).T @ here.weight)
        if not np.isfinite(precision).all():
            return point
        trial, sd = point, here.weight**-0.5
        for _ in range(_MOST_PINNINGS):
            scale, step = (
                free / np.sqrt(precision),
                np.where(free, -point / precision, trial - point),
            )
            step += scale * ridge_fit(design, scale, sd, here.residual - design @ step)
            wanted = point + np.where(np.isfinite(step), step, 0)
            trial = np.clip(wanted, lower, upper)
            if not (pinned := free & (trial != wanted)).any():
                break
            free = free & ~pinned
        return trial
