"""The error of the scales, beside that of θ and independent of it.

The data measure a random effect, not its standardised form. So where a scale is moved, the latents
that it stretches are moved back, and the curve stays as it was.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.interpolate import CubicSpline

from pymc_mee._fitting.record import Estimation
from pymc_mee._fitting.scale_errors import scale_errors
from pymc_mee._model.description import Scales
from pymc_mee._numerics.laws import Law
from pymc_mee._results.uncertainty.prior_root import symmetric_root
from pymc_mee._utils.typing import Array

_STEP = 1e-4  # of differences, in sds
_KNOTS, _REACH = 9, 5.0  # at which a spread is tabulated, within this many sds of its scale


class ScaleUncertainty:
    """A Normal law for the scales' coordinates. A *point* holds one value of them."""

    def __init__(self, estimation: Estimation) -> None:
        errors, self._scales = scale_errors(estimation), estimation.scales
        self._rescaling = errors.rescaling
        self.space, self.point = errors.rescaling.space, errors.point
        self.covariance, self.prior_share = errors.covariance, errors.prior_share
        self.sd = np.sqrt(np.diag(self.covariance))
        self.at_bound = (self.point <= self.space.lower) | (self.point >= self.space.upper)
        # A scale that reshapes the curve, as a correlation does, cannot be moved without θ.
        self.reshapes = errors.rescaling.in_curve & (not errors.rescaling.only_stretches)

    def draw(self, count: int, rng: np.random.Generator, widening: float = 1.0) -> Array:
        """Return points as rows, folded into the bounds."""
        steps = rng.standard_normal((count, len(self.point))) @ symmetric_root(self.covariance).T
        points = self.point + widening * np.clip(steps, -_REACH * self.sd, _REACH * self.sd)
        lower, upper = self.space.lower, self.space.upper
        return np.clip(2 * np.clip(points, lower, upper) - points, lower, upper)

    def joined(self, theta: Array, points: Array) -> Array:
        """Return rows of θ, moved back against the stretch at `points`, then the scales' values."""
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
