"""From a table and its targets to weights: on a remnant, within bounds, at an entropy weight."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from pymc_mee._numerics.dual.curvature import Curvature
from pymc_mee._numerics.dual.dual import Balances, Dual, DualPoint
from pymc_mee._numerics.dual.newton import Descent, Status
from pymc_mee._numerics.dual.remnant import remnant_direction
from pymc_mee._numerics.laws import Law
from pymc_mee._numerics.solver.solution import BlockCurvature, DualCurvature
from pymc_mee._numerics.solver.weight import Rung, Weight, choose_weight, first_rung
from pymc_mee._reweighting.bounded import BoundedTerm, WeightBounds
from pymc_mee._reweighting.solve import descents, raise_conflict, unconverged_error
from pymc_mee._reweighting.table import DrawTable
from pymc_mee._reweighting.term import DrawTerm
from pymc_mee._utils.errors import ConvergenceError, InfeasibleError
from pymc_mee._utils.typing import Array, Label

_ON_REMNANT = 1e-5  # the distance, in the balances' units, within which a row lies on a remnant
_WITHIN = 1e-9  # relative: weights that pass a bound by no more than this are within it
_BISECTIONS = 7  # between bounds that cannot be met and bounds that can
_HEADROOM = 1.01  # on those, so that they still can after rounding to three digits


class Remnant(NamedTuple):
    """The rows with ``row @ direction`` at `level`, which alone can have any weight."""

    direction: Array
    level: float
    thickness: float

    def holds(self, table: DrawTable) -> Array:
        level = self.level - table.origin @ self.direction
        return np.abs(table.times(self.direction) - level) <= self.thickness


def on_remnants(table: DrawTable, remnants: Sequence[Remnant]) -> tuple[DrawTable, float]:
    """Return the table with no prior off the remnants, and the prior mass on them, perhaps 0."""
    if not remnants:
        return table, 1.0
    log_prior = np.where(
        np.all([x.holds(table) for x in remnants], axis=0), table.log_prior, -np.inf
    )
    if log_prior.max() == -np.inf:
        return table, 0.0
    log_mass = logsumexp(log_prior)
    return DrawTable(table.numbers, log_prior - log_mass, table.levels), float(np.exp(log_mass))


@dataclass(frozen=True)
class Calibration:
    """Weights that meet the balances. Their `term` has only the prior `mass` on the `remnants`."""

    term: DrawTerm
    point: DualPoint
    weights: Array
    remnants: tuple[Remnant, ...] = ()
    mass: float = 1.0

    def curvature(self) -> Curvature:
        return self.point.curvature(self.point.slack)


@dataclass(frozen=True)
class Calibrator:
    """The balances on the `used` columns, of `count` that the user's errors list."""

    observed: Array
    noise: Law
    used: Array
    count: int
    label: Label  # of all columns
    tolerance: float
    bounds: WeightBounds | None

    @np.errstate(all="ignore")
    def __call__(self, term: DrawTerm, weight: Weight | str) -> tuple[Calibration, Weight]:
        if isinstance(weight, Weight):
            return self._from_scratch(term, weight.noise), weight
        noisy, rows = self.noise.scale > 0, np.arange(len(self.used))
        log_prior = term.table.log_prior
        most = -log_prior.min(where=log_prior > -np.inf, initial=0)  # with all weight on one draw

        def solve_at(weight: float, near: Rung | None) -> Rung:
            found = self._near(near.solution, weight) if near else self._from_scratch(term, weight)

            def curvature() -> DualCurvature:
                block = BlockCurvature(rows, rows[:0], found.curvature(), [])
                return DualCurvature([block], len(rows))

            eta = found.point.noise.eta
            return Rung(weight, self.noise, 1.0 * noisy, eta, curvature, found, None, most)

        first = first_rung(solve_at, term.variance(term.untilted)[noisy], self.noise.scale[noisy])
        chosen, rung = choose_weight(weight, solve_at, first)
        return rung.solution, chosen

    def _dual(self, term: DrawTerm, weight: float) -> Dual:
        weights = np.full(len(self.observed), weight)
        return Dual(Balances(self.observed, term.baseline, self.noise, weights), [term])

    def _from_scratch(self, term: DrawTerm, weight: float) -> Calibration:
        # A share of 0 needs no descent to show its remnant.
        split = term.table.numbers.shape[1]
        empty = (self.observed - self.noise.lower == 0) & (self.noise.scale == 0)
        empty[:split] = False
        found = None
        if empty.any():
            found = self._on_remnant(term, weight, Remnant(empty.astype(float), 0.0, _ON_REMNANT))
        found = found or self._unbounded(term, weight, diagnose=True)
        assert found is not None
        if self.bounds is None:
            return found
        return self._within(found, weight, self.bounds) or self._refuse_bounds(found, weight)

    def _unbounded(self, term: DrawTerm, weight: float, diagnose: bool) -> Calibration | None:
        """Solve, on a remnant if need be. Where that fails, `diagnose` raises the reason."""
        for descent, weights in descents(self._dual(term, weight), term, self.tolerance):
            if descent.status is Status.CONVERGED:
                return Calibration(term, descent.point, weights)
            if (remnant := self._remnant(descent)) and (
                found := self._on_remnant(term, weight, remnant)
            ):
                return found
            if diagnose:
                raise_conflict(descent, self.used, self.count, self.label)
        if diagnose:
            raise unconverged_error(descent, term, self.used, self.count, self.label)
        return None

    def _remnant(self, descent: Descent) -> Remnant | None:
        if (move := remnant_direction(descent)) is None:
            return None
        direction, unit = move.multipliers, descent.point.dual.unit
        level = direction @ (self.observed - self.noise.center)
        return Remnant(direction, float(level), float(_ON_REMNANT * np.abs(direction) @ unit))

    def _on_remnant(self, term: DrawTerm, weight: float, remnant: Remnant) -> Calibration | None:
        table, mass = on_remnants(term.table, [remnant])
        if np.array_equal(np.isinf(table.log_prior), np.isinf(term.table.log_prior)):
            return None
        found = self._unbounded(DrawTerm(table), weight, diagnose=False)
        return found and replace(found, remnants=(remnant, *found.remnants), mass=mass * found.mass)

    def _near(self, near: Calibration, weight: float) -> Calibration:
        """Solve on the same term, from a solution at another weight."""
        term, start = near.term, near.point.noise.eta
        for descent, weights in descents(self._dual(term, weight), term, self.tolerance, start):
            if descent.status is Status.CONVERGED:
                return replace(near, point=descent.point, weights=weights)
            if descent.status is Status.BLOCKED and isinstance(term, BoundedTerm):
                raise InfeasibleError("No weights within the bounds match the data.")
        raise unconverged_error(descent, term, self.used, self.count, self.label)

    def _within(self, free: Calibration, weight: float, bounds: WeightBounds) -> Calibration | None:
        """Return the weights within bounds, if there are any, given those without."""
        own = WeightBounds(bounds.low * free.mass, bounds.high * free.mass)
        term, (least, most) = BoundedTerm(free.term, own), _ratios(free)
        if least >= bounds.low * (1 - _WITHIN) and most <= bounds.high * (1 + _WITHIN):
            dual = self._dual(term, weight)
            point = dual.at(free.point.position)
            return replace(free, term=term, point=point, weights=point.terms[0].detail.weights)
        if (free.remnants and bounds.low > 0) or not own.low < 1 < own.high:
            return None
        with suppress(InfeasibleError):
            return self._near(replace(free, term=term), weight)
        return None

    def _refuse_bounds(self, free: Calibration, weight: float) -> Calibration:
        """Name bounds that can be met, on the way to the range of the free weights."""
        assert self.bounds is not None
        (low, high), (least, most) = self.bounds, _ratios(free)
        least, most, start = min(least, low), max(most, high), 0 if free.remnants else low

        def widened(share: float) -> WeightBounds:
            lower = start + share * (least - start)
            upper = high ** (1 - share) * most**share
            return WeightBounds(
                lower if lower == low else float(f"{lower / _HEADROOM:.3g}"),
                high if most == high else float(f"{upper * _HEADROOM:.3g}"),
            )

        short, enough = 0.0, 1.0
        for _ in range(_BISECTIONS):
            share = (short + enough) / 2
            can = None
            with suppress(ConvergenceError):
                can = self._within(free, weight, widened(share))
            short, enough = (short, share) if can else (share, enough)
        found = widened(enough)
        reason = ", as a target excludes some draws" * bool(free.remnants and low)
        raise InfeasibleError(
            f"No weights from {low:g} to {high:g} times their prior weights match the data"
            f"{reason}. Use bounds=({found.low:g}, {found.high:g}), or add noise to the targets.",
            bounds=tuple(found),
        )


def _ratios(found: Calibration) -> tuple[float, float]:
    """Return the least and the greatest multiple of its prior weight that a draw has."""
    log_prior = found.term.table.log_prior
    ratios = (found.weights * np.exp(-log_prior))[log_prior > -np.inf] / found.mass
    return 0.0 if found.remnants else float(ratios.min()), float(ratios.max())
