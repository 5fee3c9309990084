"""Draws from the estimate's error: Gaussian, folded into the priors' bounds and the inequalities.

A draw outside is reflected in a weighted sum of the bounds that it breaks (the surrogate form of
Motzkin and Schoenberg's relaxation). The mirror stands in the metric of the covariance, so exact
totals still hold and well-measured combinations hardly move, as they would under clipping.

An image breaks thousands of bounds at once, and each reflection takes two solves. Its errors are
cut evenly on both sides, which keeps their mean, and the data then restore what they measure.
"""

from functools import cached_property

import numpy as np
from scipy import sparse

from pymc_mee._results.uncertainty.bounds import Bounds
from pymc_mee._results.uncertainty.sandwich import Sandwich
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.operators import Operator, written_out
from pymc_mee._utils.typing import Array, Matrix

_MOST_REFLECTIONS = 100
_RESTORATIONS = 2  # of an image; more change the sd of a sum over a region by under 2%
_ROUNDING = 1e-10  # a step past a bound, in sds, that is simply clipped
_PILOT = 64  # draws that show whether the curve bends within the error
_STRAYING = 2.0  # how much further than its tangent a draw's curve may move
_CORRECTIONS, _MOST_HALVINGS = 6, 30


class ErrorDraws:
    """Draws of θ around the estimate."""

    def __init__(self, sandwich: Sandwich, bounds: Bounds) -> None:
        self._sandwich, self._linear = sandwich, sandwich.linear
        self.center = np.nan_to_num(self._linear.estimate.theta)
        self._bounds = bounds

    @cached_property
    def _inequalities(self) -> Array:
        problem = self._linear.solution.problem
        return np.flatnonzero((problem.weights > 0) & ~self._linear.used)

    @cached_property
    def _limited(self) -> Matrix:
        """The slopes of all that has limits: θ itself, then the inequalities' tangents."""
        slopes = sparse.csr_array(written_out(self._linear.design[self._inequalities]))
        return sparse.vstack([sparse.eye_array(len(self.center)), slopes], "csr")

    @cached_property
    def _room(self) -> tuple[Array, Array]:
        """How far each of those can fall and rise, as columns."""
        problem, rows, bounds = self._linear.solution.problem, self._inequalities, self._bounds
        residuals = (problem.observed - self._linear.values)[rows]
        fall = np.append(bounds.lower - self.center, residuals - problem.noise.upper[rows])
        rise = np.append(bounds.upper - self.center, residuals - problem.noise.lower[rows])
        return np.minimum(fall, 0)[:, None], np.maximum(rise, 0)[:, None]

    def __call__(self, count: int, rng: np.random.Generator) -> Array:
        """Return draws, as rows, whose curves lie as near the estimate's as their errors say."""
        theta = self.folded(count, rng)
        if self._linear.estimate.searched and self._strays(theta[:_PILOT]).any():
            for chunk in self._sandwich.chunks(count):
                theta[chunk] = self._along_the_valley(theta[chunk])
        return theta

    def folded(self, count: int, rng: np.random.Generator, widening: float = 1.0) -> Array:
        """Return draws, as rows, within the bounds."""
        root = self._sandwich.compressed
        width = self._sandwich.n_causes if root is None else len(self.center)
        theta = np.empty((count, len(self.center)))
        is_image = isinstance(self._linear.design, Operator) and not self._inequalities.size
        confine = self._cut if is_image else self._fold
        for chunk in chunks(count, width):
            causes = widening * rng.standard_normal((chunk.stop - chunk.start, width)).T
            theta[chunk] = confine(self._times(causes)).T + self.center
        return np.clip(theta, self._bounds.lower, self._bounds.upper, out=theta)

    def _cut(self, errors: Array) -> Array:
        """Keep each error within the distance to the nearer bound."""
        room = np.minimum(-self._room[0], self._room[1])
        cut = np.clip(errors, -room, room)
        for _ in range(0 if np.array_equal(cut, errors) else _RESTORATIONS):
            cut += self._linear.step(self._linear.design @ (errors - cut))
            np.clip(cut, -room, room, out=cut)
        return cut

    def _times(self, causes: Array) -> Array:
        root = self._sandwich.compressed
        return self._sandwich.errors(causes) if root is None else root.whole.T @ causes

    def _transposed_times(self, columns: Array) -> Array:
        if (root := self._sandwich.compressed) is not None:
            return root.whole @ columns
        return np.vstack(self._sandwich.spread(columns.T)[:2])

    @cached_property
    def _variance(self) -> Array:
        """The variances of the limited quantities. Rough ones will do, as they only weigh them."""
        if (root := self._sandwich.compressed) is not None:
            return np.sum((self._limited @ root.whole.T) ** 2, axis=1, keepdims=True)
        causes = np.random.default_rng(0).standard_normal((self._sandwich.n_causes, 16))
        return np.mean((self._limited @ self._times(causes)) ** 2, axis=1, keepdims=True)

    @np.errstate(all="ignore")
    def _fold(self, errors: Array) -> Array:
        """Reflect each column until it is within the bounds, or else draw it in."""
        outside, slack = np.arange(errors.shape[1]), _ROUNDING * np.sqrt(self._variance)
        for _ in range(_MOST_REFLECTIONS):
            excess = np.clip(own := self._limited @ errors[:, outside], *self._room) - own
            excess[(np.abs(excess) <= slack) | (slack == 0)] = 0
            broken = excess.any(axis=0)
            outside, excess = outside[broken], excess[:, broken]
            if not outside.size:
                return errors
            weights = np.where(excess != 0, excess / self._variance, 0)
            normal = self._transposed_times(self._limited.T @ weights)
            distance = np.sum(weights * excess, axis=0) / np.sum(normal**2, axis=0)
            errors[:, outside] += self._times(normal * np.nan_to_num(2 * distance, posinf=0))
        shares = np.clip(own := self._limited @ errors[:, outside], *self._room) / own
        errors[:, outside] *= np.min(shares, axis=0, where=shares > 0, initial=1)
        return errors

    @cached_property
    def _whitener(self) -> sparse.dia_array:
        """Takes the curve to noise units on the measured rows of nonlinear blocks."""
        problem = self._linear.solution.problem
        rows = self._linear.curved & problem.noisy
        return sparse.diags_array(rows / np.where(rows, problem.noise.scale, 1))

    def _changes(self, theta: Array) -> tuple[Array, Array]:
        """Return the change in the curve for each draw, and in its tangent, as columns."""
        linear = self._linear
        assert linear.estimate.curve is not None
        change = np.where(linear.curved, linear.estimate.curve(theta) - linear.values, 0).T
        return change, linear.design @ (theta - self.center).T

    @np.errstate(all="ignore")
    def _size(self, change: Array) -> Array:
        return np.nan_to_num(np.linalg.norm(self._whitener @ change, axis=0), nan=np.inf)

    def _strays(self, theta: Array, tangent: Array | None = None) -> Array:
        """Return which draws have a curve much further from the estimate's than intended."""
        change, own = self._changes(theta)
        intended = self._size(own if tangent is None else tangent)
        return self._size(change) > _STRAYING * np.maximum(intended, 1)

    def _along_the_valley(self, theta: Array) -> Array:
        """Bring draws back to a curved valley by chord steps, or failing that to the estimate."""
        astray = np.flatnonzero(self._strays(theta))
        for _ in range(_MOST_HALVINGS):
            if not astray.size:
                break
            best = theta[astray]
            change, tangent = self._changes(best)
            miss = tangent - change
            for _ in range(_CORRECTIONS):
                step = self._linear.step(np.nan_to_num(miss, posinf=0, neginf=0))
                trial = np.clip(best + step.T, self._bounds.lower, self._bounds.upper)
                new_miss = tangent - self._changes(trial)[0]
                better = self._size(new_miss) < self._size(miss)
                best[better], miss[:, better] = trial[better], new_miss[:, better]
            failed = self._strays(best, tangent)
            theta[astray] = np.where(failed[:, None], (theta[astray] + self.center) / 2, best)
            astray = astray[failed]
        return theta
