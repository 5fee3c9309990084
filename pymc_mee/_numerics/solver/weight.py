"""The weight of the entropy, and its choice from the data.

The objective is KL(P) + w·Σ KL(Q). Under Normal noise that is α·KL(P) + χ²/2 with α = 1/w, and
Golan's γ is w / (1 + w). A search climbs a ladder of w, from where the data hardly count, and takes
the least w whose score comes down to a level:

- "auto" is Morozov's discrepancy principle: fit as well as the truth would. The truth's χ² is about
  r, and more exactly χ²_min + d, where the best fit has d degrees of freedom. The first serves
  where so much can be fitted that χ² falls far below r. Near χ²_min + d the curve is so flat that
  the noise decides where it crosses. So, as in the χ² kink (Bergeron and Tremblay), w is also at
  least a fixed multiple of one on the flank above, which the signal decides.
- "cv" scores the residuals of leaving out one row at a time, to first order, and allows half a
  standard error above the least score.

Every step is a ratio of weights, so the choice does not depend on any unit. For a likelihood,
the deviance takes the place of χ².
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from pymc_mee._numerics.dual.terms import sparse_root
from pymc_mee._numerics.laws import Law
from pymc_mee._numerics.laws.expansion import expansions
from pymc_mee._numerics.solver.solution import LEAST_SPARE, DualCurvature, left_out_shift
from pymc_mee._utils.arguments import AUTO, CROSS_VALIDATION, check_share
from pymc_mee._utils.errors import ConvergenceError, ModelError, TimeLimitError
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.typing import Array

FEWEST_SPARE = 5  # residual degrees of freedom that can show the size of the noise
_MOST_RUNGS = 60
_FAR = 30.0  # a χ² of this many times r is left by two decades at a time
_PLAUSIBLE = 3.0  # sds of χ² from r; a plateau above that may hide a further fall
_FLANK, _ONWARD = 3.0, 4.0  # a χ² of so many d above χ²_min, and the best w over the w there
_LEVEL = 0.1  # a fall in χ² over a decade, in its sds, that counts as none
_PATIENCE, _PLATEAU = 2.0, 16.0  # decades without gain: of fitting noise, and of fitting nothing
# Among this many rows, a score that has risen by this many rows' worth will not fall again, and
# each further rung of an image costs three times the last.
_MANY_ROWS, _DECISIVE = 2000, 50
_MORE_FITTED = 0.1  # degrees of freedom a decade, below which nothing more is being fitted
_TRACE = 1e-5  # of a degree of freedom; it shows a prior that is 1e5 times narrower than the rest
_SPENT = 0.01  # of one row's mean part of χ²: a fall that is not worth a greater weight
_ALLOWANCE = 0.5  # the least score itself now and then lies far out, at ten times the error
_UNPREDICTED = 10.0  # a least score this many times the noise and the best fit, and not halved
_CLOSE = 0.02  # of the way from the least score up to the level
_INSET = 0.1  # of a bracket, which every trial cuts by at least this share


class Weight(NamedTuple):
    """A weight of the entropy, and the search that led to it, if any."""

    gamma: float
    noise: float  # w; kept apart, since γ rounds to 1 in some units
    rule: str | None = None
    path: tuple[tuple[float, float], ...] = ()  # each w that was tried, rising, with its score
    level: float = np.nan

    @staticmethod
    def given(gamma: float) -> "Weight":
        return Weight(gamma, gamma / (1 - gamma))

    @property
    def remark(self) -> str:
        return f'Weight chosen by "{self.rule}": γ = {self.gamma:.6g}, α = {1 / self.noise:.4g}'


def read_weight(entropy_weight: Any) -> Weight | str:
    """Return the user's weight, or the name of the rule that is to choose it."""
    if not isinstance(entropy_weight, str):
        return Weight.given(check_share("entropy_weight", entropy_weight))
    if entropy_weight not in (AUTO, CROSS_VALIDATION):
        raise ModelError(
            f'`entropy_weight` must be "{AUTO}", "{CROSS_VALIDATION}" or a number strictly between '
            f"0 and 1, not {entropy_weight!r}."
        )
    return entropy_weight


@dataclass
class Rung:
    """The solution at one w, as the search sees it."""

    weight: float
    noise: Law
    copies: Array  # how many measurements each row counts as: 0 if it is none
    multipliers: Array
    curvature: Callable[[], DualCurvature]
    solution: Any  # the caller's own
    sd: Array | None = None  # of each row's error, if that is not the sd of its law
    most_divergence: float = np.inf  # that KL(P) can have at any weight

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.copies))

    @cached_property
    def noisy(self) -> Array:
        return self.copies > 0

    @cached_property
    def _tilt(self) -> Array:
        return self.multipliers / self.weight / np.where(self.noisy, self.copies, 1)

    @cached_property
    def _coupled(self) -> Array:
        return self.noise.grouped[self.noisy[self.noise.grouped]]

    def _squares(self, leverage: Array | float) -> Array:
        """Return each row's squared residual in sds, with a share of its own pull undone."""
        tilt, coupled = self._tilt, self._coupled
        log_mgf, mean, variance = self.noise.tilt(tilt)
        shift = left_out_shift(tilt, variance, leverage)
        sd = self.noise.scale if self.sd is None else self.sd
        squares = ((mean - shift) / np.where(self.noisy, sd, np.inf)) ** 2
        # Twice the divergence is the χ² of correlated Normal noise, with no whitening.
        spare = np.maximum(1 - leverage, LEAST_SPARE)
        squares[coupled] = (2 * (-tilt * mean - log_mgf) / spare**2)[coupled]
        for rows, law in expansions(self.noise):  # the deviance, to second order in the shift
            value, slope, curvature = law.loss
            squares[rows] = 2 * value + shift[rows] * (2 * slope + curvature * shift[rows])
        return np.where(self.noisy, squares, 0) * self.copies

    @cached_property
    def squares(self) -> Array:
        """Each row's part of χ². Only the sum over correlated rows has a meaning."""
        return self._squares(0.0)

    @cached_property
    def spare(self) -> Array:
        """Each row's part of the residual degrees of freedom, likewise."""
        curvature = self.curvature()
        spare = np.where(self.noisy, 1 - curvature.leverage(), 0)
        if self._coupled.size:
            root = sparse_root(self.noise, self._tilt)
            root, total = root[:, self.noise.grouped].tocsc(), 0.0
            for chunk in chunks(root.shape[1], len(spare)):
                columns = root[:, chunk].toarray()
                total += np.sum(columns * curvature.solve(columns))
            spare[self._coupled] = total / self.weight / len(self._coupled)
        return spare

    @property
    def chi2(self) -> float:
        return float(self.squares.sum())

    @cached_property
    def left_out(self) -> float:
        """The χ² of each row against the fit without it; generalised where rows are correlated."""
        return float(self._squares(1 - self.spare).sum())

    @property
    def generalized(self) -> float:
        """The same with the leverages averaged (Craven and Wahba), which is steadier."""
        return self.chi2 / max(self.spare.sum() / self.count, LEAST_SPARE) ** 2


type SolveAt = Callable[[float, Rung | None], Rung]  # a weight, and a rung to start from


def first_rung(solve_at: SolveAt, variance: Array, sd: Array) -> Rung:
    """Solve where the data have at most about one degree of freedom.

    `variance` is that of φ under the prior and `sd` that of the noise, on the measured rows.
    """
    if not len(sd):
        raise ModelError(
            "The entropy's weight cannot be chosen, and changes nothing: every balance is exact or "
            "an inequality. Give the measurements their noise, or leave `entropy_weight` out."
        )
    signal = float(np.sum(variance / sd**2))
    rung = solve_at(1 / signal if 0 < signal < np.inf else 1.0, None)
    # Correlated noise is quieter in some directions than its sds say.
    for _ in range(_MOST_RUNGS if rung.noise.groups else 0):
        if rung.count - rung.spare.sum() <= 1:
            break
        rung = solve_at(rung.weight / 10, rung)
    return rung


def choose_weight(rule: str, solve_at: SolveAt, first: Rung) -> tuple[Weight, Rung]:
    """Return the weight that a rule chooses, and the solution there."""
    score = attrgetter("chi2" if rule == AUTO else "left_out")
    if rule == AUTO:
        rungs = _climb_to_least_chi2(solve_at, first)
        chosen, level = _by_discrepancy(solve_at, rungs)
    else:
        rungs = _climb_past_least(solve_at, first, score, 0.5)
        count, least = first.count, min(map(score, rungs))
        if least > max(
            _UNPREDICTED * min(x.chi2 for x in rungs), _UNPREDICTED * count, score(first) / 2
        ):
            raise ModelError(
                "Cross-validation cannot choose the entropy's weight here: no observation predicts "
                f'another, so it would ignore them all. Use entropy_weight="{AUTO}".'
            )
        level = least * (1 + _ALLOWANCE * np.sqrt(2 / count))
        chosen = _crossing(solve_at, rungs, score, level)
    path, weight = sorted((float(x.weight), score(x)) for x in rungs), float(chosen.weight)
    return Weight(weight / (1 + weight), weight, rule, tuple(path), float(level)), chosen


def _by_discrepancy(solve_at: SolveAt, rungs: list[Rung]) -> tuple[Rung, float]:
    """Return the choice of "auto" on a ladder that ends at the best fit, and its level."""
    first, best, chi2 = rungs[0], rungs[-1], attrgetter("chi2")
    if _is_overfitted(best):
        return _crossing(solve_at, rungs, chi2, best.count), best.count
    least = min(map(chi2, rungs))
    excess = max(best.count - best.spare.sum(), 1) * _understated(least, best.count)
    flank = _crossing(solve_at, rungs, chi2, least + _FLANK * excess)
    if flank is not first:
        onward = best
        if (weight := _ONWARD * flank.weight) < best.weight:
            rungs.append(onward := solve_at(weight, flank))
        if onward.chi2 <= least + excess:
            return onward, onward.chi2
    return _crossing(solve_at, rungs, chi2, least + excess), least + excess


def _crossing(
    solve_at: SolveAt, rungs: list[Rung], score: Callable[[Rung], float], level: float
) -> Rung:
    """Return the fit of least weight whose score is down to a level, and add the trials."""
    rungs.sort(key=attrgetter("weight"))
    least = min(map(score, rungs))

    def height(value: float) -> float:
        return np.log(max(value - least, 0) + _INSET * (level - least))

    at = next(at for at, rung in enumerate(rungs) if score(rung) <= level)
    low, high = rungs[max(at - 1, 0)], rungs[at]
    while high.weight > (1 + _CLOSE) * low.weight and level - score(high) > _CLOSE * (
        level - least
    ):
        above, below = height(score(low)), height(score(high))
        share = (above - height(level - _CLOSE / 2 * (level - least))) / (above - below)
        share = np.clip(share, _INSET, 1 - _INSET)
        weight = low.weight * (high.weight / low.weight) ** share
        rungs.append(trial := solve_at(weight, low if share < 0.5 else high))
        low, high = (trial, high) if score(trial) > level else (low, trial)
    return high


def best_fit(solve_at: SolveAt, first: Rung) -> Rung:
    """Return a fit whose residuals are all noise, of whatever size."""
    return _climb_past_least(solve_at, first, attrgetter("generalized"), 1.0)[-1]


def _understated(least: float, count: int) -> float:
    """Return the factor, if any, by which even the best fit shows more variance than is stated."""
    return max(least / count, 1)


def _is_overfitted(rung: Rung) -> bool:
    return bool(rung.chi2 < rung.count - _PLAUSIBLE * np.sqrt(2 * rung.count))


def _climb_to_least_chi2(solve_at: SolveAt, first: Rung) -> list[Rung]:
    rungs, count, flat = [first], first.count, 0.0
    while not _is_overfitted(rungs[-1]) and flat < _PLATEAU:
        last = rungs[-1]
        decades = 2 if last.chi2 > _FAR * count or flat else 1
        if not _step(solve_at, rungs, decades):
            break
        chi2 = rungs[-1].chi2
        is_flat = last.chi2 - chi2 < _LEVEL * np.sqrt(2 * count) * _understated(chi2, count)
        if is_flat and chi2 < count + _PLAUSIBLE * np.sqrt(2 * count):
            break
        if is_flat and _is_complete(rungs):
            break
        flat = flat + decades if is_flat else 0.0
    return rungs


def _climb_past_least(
    solve_at: SolveAt, first: Rung, score: Callable[[Rung], float], decades: float
) -> list[Rung]:
    rungs, stale, stride = [first], 0.0, decades
    while stale < 1 and _step(solve_at, rungs, stride):
        *before, last = rungs
        excess = (score(last) - (least := min(map(score, before)))) * first.count
        fitting = before[-1].spare.sum() - last.spare.sum() > _MORE_FITTED * stride
        stale += stride / (_PATIENCE if fitting or excess > least else _PLATEAU)
        stale *= excess >= -_LEVEL * least
        stride = decades if fitting else 1.0
        if last.spare.sum() < _MORE_FITTED or _is_complete(rungs):
            break
        if first.count > _MANY_ROWS and excess > _DECISIVE * least:
            break
    return rungs


def _is_complete(rungs: list[Rung]) -> bool:
    """Whether the last step shows no trace of a direction that a greater weight would fit."""
    return bool(abs(rungs[-2].spare.sum() - rungs[-1].spare.sum()) < _TRACE)


def _step(solve_at: SolveAt, rungs: list[Rung], decades: float) -> bool:
    """Add a rung, unless the problem or floating point has no better fit to give."""
    last = rungs[-1]
    # The objective is least at `last`, so no fit has a χ² lower by more than 2·KL(P) / w.
    if 2 * last.most_divergence / last.weight < _SPENT * last.chi2 / last.count:
        return False
    try:
        rungs.append(solve_at(last.weight * 10.0**decades, last))
    except ConvergenceError as error:
        if isinstance(error, TimeLimitError) or len(rungs) == 1:
            raise
        return False
    return len(rungs) < _MOST_RUNGS
