"""The cube map of any continuous law on the real line, from its log density.

The unit interval maps affinely to τ, then by two sinh stretches to y, then by a link to x. The
stretches leave the bulk nearly linear and pull even Cauchy tails close. The link is a logarithm of
the distance to each end at which the density is not smooth, and otherwise the identity.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit

from pymc_mee._numerics.laws.base import CubeMap
from pymc_mee._numerics.laws.cube_maps import spread_steps
from pymc_mee._numerics.laws.discrete_maps import LOG_NEGLIGIBLE
from pymc_mee._utils.typing import Array

_SOFTNESS = 4.0  # the second stretch starts to act at this τ
_SCAN = np.arange(0.0, 20.5, 1 / 16)  # past its end the stretches overflow
_CELLS = 1024  # of the table that spreads uniform points as the law
WHOLE_POWER = 1e-4  # how near a whole number a measured power must be for its end to be smooth
_ON_FACE = 2.0**-50
_STEEP = 50.0  # a density that vanishes faster than this power never reaches its end
_SHORT = 6  # widths of the bulk; a support within them is mapped linearly
_REACHED = 1e-12  # the share of the median's distance to a logged end that is left
_FILLED = 3  # a support of fewer bulks than this is itself the unit of tolerance
_COARSE = 14.0  # in the log distance from `inner`, within which floats blur a point's gap


class Stretch(NamedTuple):
    """y as a function of the unit interval, which goes on linearly past its ends."""

    location: float
    width: float
    start: float = 0.0  # τ at 0
    length: float = 1.0  # the rise of τ from 0 to 1

    def __call__(self, unit: Array) -> tuple[Array, Array]:
        """Return y and the log of its slope."""
        inside = np.clip(unit, 0.0, 1.0)
        y, slope = self.at(self.start + self.length * inside)
        slope *= self.length
        return y + slope * (unit - inside), np.log(slope)

    def at(self, tau: Array) -> tuple[Array, Array]:
        """Return y and its slope in τ."""
        inner = np.sinh(tau / _SOFTNESS)
        outer = np.sinh(t := _SOFTNESS * inner)
        # The product of their cosh, at a fraction of its cost
        slope = np.sqrt(1 + inner * inner) * (np.abs(outer) + np.exp(-np.abs(t)))
        return self.location + self.width * outer, self.width * slope

    def tau(self, y: Array) -> Array:
        """Return the τ that maps to `y`."""
        return _SOFTNESS * np.arcsinh(np.arcsinh((y - self.location) / self.width) / _SOFTNESS)

    def between(self, start: float, stop: float) -> "Stretch":
        """Return the same map with the unit interval laid from `start` to `stop` in τ."""
        return self._replace(start=start, length=stop - start)

    def reach(self, log_density: Callable[[Array], Array], side: float) -> float:
        """Return the τ, on the side −1 or 1, past which a density in y holds nothing."""
        y, slope = self.at(side * _SCAN)
        matters = np.flatnonzero(log_density(y) + np.log(slope) > LOG_NEGLIGIBLE)
        return side * _SCAN[min(int(matters.max(initial=0)) + 1, len(_SCAN) - 1)]

    @classmethod
    def around(cls, typical: Array) -> "Stretch":
        """Return a map that is nearly linear over the bulk of the values `typical`."""
        low, middle, high = np.quantile(typical, [0.16, 0.5, 0.84])
        return cls(middle, (high - low) or np.ptp(typical) or 1.0)


class LineMap(CubeMap):
    """A density on (`lower`, `upper`), whose bulk holds the values `typical`.

    `mass` is its integral by a coarse rule, which shows whether the cube map has found all of it.
    `inner` holds the values nearest to the ends that it gives, and `powers` the power of the
    distance that the density follows there.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, log_density: Callable[[Array], Array], lower: float, upper: float, typical: Array
    ) -> None:
        self._log_density = log_density
        self._ends = ends = np.array([lower, upper], dtype=float)
        self._study_ends(np.ptp(typical) or 1.0)
        stretch = Stretch.around(self._link(np.clip(typical, *self.inner)))
        if not self._logged.any() and upper - lower < _SHORT * stretch.width:
            stretch = Stretch(0.5 * (lower + upper), 1e8 * (upper - lower))  # linear
        limits = stretch.tau(self._link(ends))
        # A logged end is followed until it is all but reached, however little mass lies there.
        gaps = np.maximum(_REACHED * np.abs(np.median(typical) - ends), np.abs(self.inner - ends))
        near = stretch.tau(self._link(ends + [1, -1] * gaps))
        for end, side in enumerate((-1.0, 1.0)):
            if not np.isfinite(limits[end]):
                limits[end] = stretch.reach(lambda y: self._unlink(y)[1], side)
                if self._logged[end] and side * near[end] > side * limits[end]:
                    limits[end] = near[end]
        self._stretch = stretch.between(*limits)

        self.size, self.log_volume = 1, 0.0
        self.levels, self.entries = np.zeros(1, dtype=int), np.zeros(1, dtype=int)
        self.open_ends = (np.isinf(ends) | (self._logged & (self.powers > _STEEP)))[None]
        self._masses = np.exp(self((np.arange(_CELLS)[:, None] + 0.5) / _CELLS)[1]) / _CELLS
        self.mass = float(self._masses.sum())
        bulk = np.ptp(self.bulk())
        self.scale = np.array([upper - lower if upper - lower < _FILLED * bulk else bulk])

    def _study_ends(self, spread: float) -> None:
        """Find the power of the distance that the density follows at each finite end."""
        finite = np.isfinite(self._ends)
        steps = [1, -1] * np.maximum(256 * np.spacing(np.abs(self._ends)), 1e-100 * spread)
        self.inner = np.where(finite, self._ends + steps, self._ends)
        self.powers = np.zeros(2)
        for end in np.flatnonzero(finite):
            points = self._ends[end] + steps[end] * np.array([1.0, 1024.0])
            rise = np.diff(self._log_density(points))
            (power,) = rise / np.diff(np.log(np.abs(points - self._ends[end])))
            self.powers[end] = power if np.isfinite(power) else 2 * _STEEP
        whole = np.abs(self.powers - np.round(self.powers)) < WHOLE_POWER
        self._logged = ~whole | (self.powers < -0.5) | (self.powers > _STEEP)

    def _link(self, x: Array) -> Array:
        if not self._logged.any():
            return x
        lower, upper = self._ends
        above = np.log(x - lower) if self._logged[0] else 0.0
        return np.subtract(above, np.log(upper - x) if self._logged[1] else 0.0)

    def _unlink(self, y: Array) -> tuple[Array, Array]:
        """Return x and the log density of y."""
        lower, upper = self._ends
        log_slope: Array | float
        if self._logged.all():
            log_gaps = [np.log(upper - lower) + log_expit(sign * y) for sign in (1, -1)]
            x = np.where(y < 0, lower + np.exp(log_gaps[0]), upper - np.exp(log_gaps[1]))
            log_slope = log_gaps[0] + log_gaps[1] - np.log(upper - lower)
        elif self._logged[0]:
            x, log_slope, log_gaps = lower + np.exp(y), y, [y, y]
        elif self._logged[1]:
            x, log_slope, log_gaps = upper - np.exp(-y), -y, [-y, -y]
        else:
            x, log_slope, log_gaps = y, 0.0, []
        x = np.clip(x, *self.inner)
        log_density = self._log_density(x) + log_slope
        for end in np.flatnonzero(self._logged):
            # Floats cannot come arbitrarily near an end, so the power law makes up the difference.
            log_gap = np.log(np.abs(x - self._ends[end]))
            rounded = log_gap < np.log(np.abs(self.inner[end] - self._ends[end])) + _COARSE
            log_density += np.where(rounded, self.powers[end] * (log_gaps[end] - log_gap), 0.0)
        return x, np.where(np.isnan(log_density), -np.inf, log_density)

    @np.errstate(all="ignore")
    def __call__(self, unit: Array) -> tuple[Array, Array]:
        y, log_slope = self._stretch(unit[:, 0])
        x, log_density = self._unlink(y)
        # A face is the end itself, where φ may be singular. The stretch rounds anything nearer.
        for end in np.flatnonzero(np.isfinite(self._ends) & ~self._logged):
            x[np.abs(unit[:, 0] - end) < _ON_FACE] = self._ends[end]
        return x[:, None], log_density + log_slope

    def from_uniform(self, uniform: Array) -> Array:
        return spread_steps(uniform, self._masses)
