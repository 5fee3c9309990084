"""Cube maps of discrete laws: one axis, cut into equal steps."""

from collections.abc import Callable

import numpy as np

from pymc_mee._numerics.laws.base import CubeMap
from pymc_mee._numerics.laws.cube_maps import CubeMapError, spread_steps
from pymc_mee._utils.typing import Array

MAX_LEVELS = 1_000_000  # each is a node, times those of the other axes
LOG_NEGLIGIBLE = np.log(1e-31)  # the prior mass that a cube may leave out, about 11.6 sds
EQUAL_LOG_MASS = 1e-12  # a difference that is rounding, so that the law counts as uniform
_WHOLE_SUPPORT = 2048  # a bounded support up to this long keeps even its negligible ends


class DiscreteMap(CubeMap):
    """A law on the rows of `values`, ``(levels, size)``, with the given log probabilities."""

    def __init__(self, values: Array, log_mass: Array) -> None:
        possible = log_mass > -np.inf
        self._values, self._log_mass = values[possible], log_mass[possible]
        count, self.size = self._values.shape
        self.levels, self.entries = np.array([count]), np.zeros(1, dtype=int)
        self.open_ends = np.zeros((1, 2), dtype=bool)
        width = np.ptp(self._values, axis=0)
        self.scale = np.where(width > 0, width, 1.0)
        self.log_volume = float(np.log(count)) if np.ptp(self._log_mass) < EQUAL_LOG_MASS else 0.0

    def __call__(self, unit: Array) -> tuple[Array, Array]:
        (count,) = self.levels
        step = np.clip(unit[:, 0] * count, 0, count - 1).astype(int)
        return self._values[step], self._log_mass[step] + np.log(count)

    def from_uniform(self, uniform: Array) -> Array:
        return spread_steps(uniform, np.exp(self._log_mass))


class CountMap(DiscreteMap):
    """A law on the integers from `lower` to `upper`, whose bulk holds the values `typical`."""

    @np.errstate(all="ignore")
    def __init__(
        self, log_mass: Callable[[Array], Array], lower: float, upper: float, typical: Array
    ) -> None:
        self._log_mass_at = log_mass
        counts = self._range(lower, upper, typical)
        masses = log_mass(counts)
        is_whole = not (log_mass(counts[[0, -1]] + [-1, 1]) > -np.inf).any()
        floor = -np.inf if is_whole else LOG_NEGLIGIBLE
        if not (masses > floor).any():
            raise CubeMapError("it gives no value a positive probability. Check its parameters.")
        first, last = np.flatnonzero(masses > floor)[[0, -1]]
        super().__init__(counts[first : last + 1, None], masses[first : last + 1])
        self.mass = float(np.exp(self._log_mass).sum())
        outside = counts[[first, last]] + [-1, 1]
        self.open_ends[0] = (outside >= lower) & (outside <= upper) & (log_mass(outside) > -np.inf)
        if self.open_ends.any():
            self.scale = np.maximum(np.ptp(self.bulk(), axis=0), 1.0)

    def _range(self, lower: float, upper: float, typical: Array) -> Array:
        reach = np.ptp(typical) + _WHOLE_SUPPORT
        while reach < MAX_LEVELS:
            ends = np.clip([typical.min() - reach, typical.max() + reach], lower, upper)
            if ((ends == [lower, upper]) | ~(self._log_mass_at(ends) > LOG_NEGLIGIBLE)).all():
                return np.arange(ends[0], ends[1] + 1.0)
            reach *= 2
        raise CubeMapError(
            f"it spreads over more than {MAX_LEVELS:,} integers. Bound it with pm.Truncated, or "
            "use a continuous prior."
        )

    @np.errstate(all="ignore")
    def __call__(self, unit: Array) -> tuple[Array, Array]:
        values, log_density = super().__call__(unit)
        (count,) = self.levels
        beyond = (unit[:, 0] < 0) | (unit[:, 0] > 1)
        if beyond.any():
            excess = unit[beyond, 0] - np.clip(unit[beyond, 0], 0, 1)
            values[beyond, 0] += np.sign(excess) * np.ceil(np.abs(excess) * count)
            log_density[beyond] = self._log_mass_at(values[beyond, 0]) + np.log(count)
        return values, log_density
