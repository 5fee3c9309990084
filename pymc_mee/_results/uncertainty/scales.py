"""The error of the scales, beside that of θ.

The data measure a random effect, not its standardised form. So where a scale is moved, the latents
that it stretches are moved back, and the curve stays as it was. A scale of a likelihood, such as a
cutpoint, also pulls θ along. Otherwise the two errors are independent.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from pymc_mee._fitting.record import Estimation
from pymc_mee._fitting.scale_errors import scale_errors
from pymc_mee._graphs.traversal import sources
from pymc_mee._model.description import Scales
from pymc_mee._numerics.laws import Law
from pymc_mee._numerics.laws.expansion import (
    expansions,
)
from pymc_mee._results.uncertainty.bounds import Bounds
from pymc_mee._results.uncertainty.linearization import Linearization
from pymc_mee._results.uncertainty.prior_root import symmetric_root
from pymc_mee._utils.typing import Array

_STEP = 1e-4  # of differences, in sds
_KNOTS, _REACH = 9, 5.0  # at which a spread is tabulated, within this many sds of its scale


class ScaleUncertainty:
    """A Normal law for the scales' coordinates. A *point* holds one value of them."""

    def __init__(self, estimation: Estimation, linear: Linearization) -> None:
        errors, self._scales = scale_errors(estimation), estimation.scales
        self._rescaling = errors.rescaling
        self.space, self.point = errors.rescaling.space, errors.point
        self.covariance, self.prior_share = errors.covariance, errors.prior_share
        self.sd = np.sqrt(np.diag(self.covariance))
        self.at_bound = (self.point <= self.space.lower) | (self.point >= self.space.upper)
        # A scale that reshapes the curve, as a correlation does, cannot be moved without θ.
        self.reshapes = errors.rescaling.in_curve & (not errors.rescaling.only_stretches)
        self.pull = self._pull(estimation, linear)  # dθ / d point, if any
        self._bounds = Bounds.of(estimation.solution.ensemble)

    @np.errstate(all="ignore")
    def _pull(self, estimation: Estimation, linear: Linearization) -> Array | None:
        """Follow the change that each scale makes in the likelihoods' slopes, at a fixed curve."""
        description, problem = estimation.description, estimation.solution.problem
        used = sources(x.tensor for own in description.likelihoods.values() for x in own.parameters)
        flags = self.space.layout.join({k: x.rv in used for k, x in description.scales.items()})
        if not (entries := np.flatnonzero(flags * ~self._rescaling.in_curve)).size:
            return None
        changes = np.zeros((len(problem.observed), len(self.point)))
        for entry in entries.tolist():
            ends = [
                self.space.moved(self.point, entry, x * self.sd[entry]) for x in (-_STEP, _STEP)
            ]
            for sign, end in zip((1, -1), ends, strict=True):
                noise = description.noise({**self._scales, **self.space.scales(end)})
                for rows, law in expansions(noise):
                    slope = law.outcome.loss(estimation.solution.fitted[rows]).slope
                    changes[rows, entry] += sign * slope / (ends[1] - ends[0])[entry]
        variance = estimation.solution.noise_variance * problem.weights
        changes = np.where(problem.noisy[:, None], changes * variance[:, None], 0)
        return linear.error(changes, 0 * changes, np.zeros((linear.root.shape[1], len(self.point))))

    def draw(self, count: int, rng: np.random.Generator, widening: float = 1.0) -> Array:
        """Return points as rows, folded into the bounds."""
        steps = rng.standard_normal((count, len(self.point))) @ symmetric_root(self.covariance).T
        points = self.point + widening * np.clip(steps, -_REACH * self.sd, _REACH * self.sd)
        lower, upper = self.space.lower, self.space.upper
        return np.clip(2 * np.clip(points, lower, upper) - points, lower, upper)

    def joined(self, theta: Array, points: Array) -> Array:
        """Return rows of θ, moved back against the stretch at `points`, then the scales' values."""
        if self.pull is not None:
            pulled = theta + (points - self.point) @ self.pull.T
            theta = np.clip(pulled, self._bounds.lower, self._bounds.upper)
        return np.hstack([theta / self._stretch(points), self.space.values(points)])

    def slopes(self, function: Callable[[Array], Array], theta: Array) -> Array:
        """Differentiate a function of `joined` rows in the coordinates, with a column for each."""
        steps = np.diag(_STEP * self.sd)
        ends = np.clip([self.point + steps, self.point - steps], self.space.lower, self.space.upper)
        above, below = (function(self.joined(np.tile(theta, (len(x), 1)), x)) for x in ends)
        return (above - below).T / np.diag(ends[0] - ends[1])

    def noise_ratio(self, noise_at: Callable[[Scales], Law]) -> Callable[[Array], Array]:
        """Return the function from `joined` rows to each noise sd, over that at the estimate."""

        def sd(point: Array) -> Array:
            return noise_at({**self._scales, **self.space.scales(point)}).scale

        ratio = self._tabulated(sd, self._rescaling.in_noise & ~self.reshapes)
        return lambda joined: ratio(self.space.point(joined[:, -len(self.point) :]))

    @cached_property
    def _stretch(self) -> Callable[[Array], Array]:
        return self._tabulated(self._rescaling.ratio, self._rescaling.in_curve & ~self.reshapes)

    @np.errstate(all="ignore")
    def _tabulated(
        self, spreads: Callable[[Array], Array], entries: Array
    ) -> Callable[[Array], Array]:
        """Return `spreads` over their value at the estimate, as a product over `entries`."""
        from scipy.interpolate import CubicSpline  # slow to import, and most fits never need it

        splines = {}
        for entry in np.flatnonzero(entries).tolist():
            steps = np.linspace(-_REACH, _REACH, _KNOTS) * self.sd[entry]
            points = np.unique([self.space.moved(self.point, entry, x) for x in steps], axis=0)
            logs = np.log(np.array(list(map(spreads, points))) / spreads(self.point))
            splines[entry] = CubicSpline(points[:, entry], np.nan_to_num(logs, posinf=0, neginf=0))

        def ratio(points: Array) -> Array:
            logs = (spline(points[:, entry]) for entry, spline in splines.items())
            return np.exp(sum(logs, np.zeros((len(points), 1))))

        return ratio
