"""Exact balances that leave only a remnant of a discrete support, as a total of 0 does in a table.

λ runs to infinity along the direction that shows the remnant, and the divergence stays finite. So
the answer is that of the law confined to the remnant, as in iterative proportional fitting.
"""

from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.dual import Move
from pymc_mee._numerics.dual.newton import Descent
from pymc_mee._numerics.laws import Law, Pretilted, Tilted
from pymc_mee._utils.typing import Array, Matrix

_STRAY = 1e-6  # an entry of a direction below this share of the greatest is the descent's own error
# A Newton step also strays along redundant balances, as a table's margins are, by up to this share.
_ADRIFT = 0.1
# A variance, as a share of the prior's, that shows an atom at the end of the support. Under a
# density it falls only as the square of the tilt, which is tried up to this many inverse sds.
_VANISHED, _STEEPEST = 1e-60, 1e12


def remnant_direction(descent: Descent) -> Move | None:
    """Return the direction that blocked a descent, if exact data lie at the far end of it."""
    dual, direction = descent.point.dual, descent.direction.multipliers
    size = np.abs(direction) * dual.unit * dual.balances.noiseless
    moves = (dual.lift(direction * (size > x * size.max())) for x in (_ADRIFT, _STRAY, 0))
    return next((move for move in moves if abs(dual.margin(move, descent.point)) <= 1), None)


class LawRemnant(NamedTuple):
    """The remnant of a law's support that tilts along `slope` lead to."""

    law: Law
    slope: Array
    pinned: Array  # whether each entry is at an end there

    @staticmethod
    def of(law: Law, slope: Array) -> "LawRemnant | None":
        """Return the remnant, if the law has mass on it."""
        rise = np.where(law.scale > 0, slope, 0)
        for group in law.totals:  # in which only differences tilt
            rise[group] -= rise[group].min(where=law.scale[group] > 0, initial=np.inf)
        size = np.where(law.scale > 0, np.abs(rise) * law.scale, 0)
        pinned = size > _STRAY * size.max(initial=0)
        remnant = LawRemnant(law, slope, pinned)
        return remnant if pinned.any() and remnant.length(np.zeros(law.size)) < np.inf else None

    def length(self, eta: Array) -> float:
        """Return how far along `slope` a tilt must go to leave no mass off the remnant."""
        scale, slope = self.law.scale[self.pinned], np.abs(self.slope)
        steepness, length = np.max(slope * self.law.scale), 0.0
        while length * steepness < _STEEPEST:
            variance = self.law.tilt(eta + length * self.slope).variance[self.pinned]
            if np.all((variance >= 0) & (variance <= _VANISHED * scale**2)):
                return length
            length = 2 * length or 1 / max(steepness, slope.max())
        return np.inf

    def confined(self) -> Law:
        offset = self.length(np.zeros(self.law.size)) * self.slope
        for group in self.law.totals:
            offset[group] -= offset[group].min()
        return _Confined(self.law, offset * self.pinned, self.pinned)


class _Confined(Pretilted):
    """A law that a tilt has left no choice in its `pinned` entries."""

    def __init__(self, law: Law, eta: Array, pinned: Array) -> None:
        super().__init__(law, eta)
        self._pinned, self.scale = pinned, self.scale * ~pinned
        self.lower, self.upper = np.where(pinned, self.center, [law.lower, law.upper])

    @property
    def groups(self) -> list[Array]:
        return self.law.groups

    @property
    def totals(self) -> list[Array]:
        return [group[~self._pinned[group]] for group in self.law.totals]

    def tilt(self, eta: Array) -> Tilted:
        log_mgf, mean, variance = super().tilt(eta * ~self._pinned)
        return Tilted(log_mgf, mean * ~self._pinned, variance * ~self._pinned)

    def times_root(self, eta: Array, matrix: Matrix) -> Matrix:
        return self.law.times_root(self.eta + eta * ~self._pinned, matrix * ~self._pinned)

    def _take(self, index: Array) -> Law:
        return _Confined(self.law.take(index), self.eta[index], self._pinned[index])
