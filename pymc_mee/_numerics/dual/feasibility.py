"""Decide whether a stopped descent means infeasible data, and tell the user what would help.

A conflict needs a proof: a separating direction, from the descent or from the prices of a linear
programme. The remedy is the least widening, first of the exact and one-sided ("hard") balances and
then of the intervals of noise ("soft").
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.dual import Dual, DualPoint
from pymc_mee._numerics.dual.newton import Descent
from pymc_mee._numerics.dual.widening import MOST_WORK, Reach, Slack, Widening
from pymc_mee._utils.errors import InfeasibleError
from pymc_mee._utils.typing import Array, Label
from pymc_mee._utils.weights import largest

_HEADROOM = 1.05  # the least widening only reaches the boundary
_RESERVED = 1.02  # the part of that headroom which widening the noise may not count on
_CLEARLY = 1e-8  # a factor on the noise this near 1 is the programme's own inexactness
_NO_SLACK = 1e-9  # and so is this half-width, in a balance's unit
_INTERIOR = 1 - 1e-5  # noise that could shrink by this factor is not at its boundary
_FAR_OUTSIDE = -1e4  # a margin that the programme cannot have missed on the same points
_INVOLVED = 1e-3  # the least weight of a row in a conflict, as a share of the greatest
_WORTH_NAMING = 0.01  # likewise, for the message
_OFF_BOUNDARY = 1e-3  # the half-width, in units, that takes data off a boundary
_MOST_CONFLICTS = 12  # told apart in one block; the rest are widened together
_DEARER = 1.25  # how much more the rows in conflict may be widened, to spare the other rows
_NAMED, _LISTED = 8, 1000  # observations in the message, and in the attribute
_SMALL_SLACK = 1e-3  # below it the unit shrinks too, to stay clear of the programme's tolerance


class Conflict(NamedTuple):
    """Data that one block cannot meet."""

    certificate: Array
    weights: Array  # each row's share in the conflict
    noise_factor: float | None = None
    half_width: float | None = None  # one for all hard balances
    half_widths: Array | None = None  # or one for each, which is 0 outside the conflict
    on_boundary: bool = False
    noise_factors: Array | None = None  # one for each interval, which is 0 where none is needed


def proven_conflict(descent: Descent) -> Conflict:
    """Return the conflict that the descent ran into, with no remedy worked out."""
    certificate = descent.direction.multipliers
    return Conflict(certificate, np.abs(certificate) * descent.point.dual.unit)


class _Remedies:
    """The widenings for one block, and the `proof` of a conflict if one turns up."""

    def __init__(self, dual: Dual, widening: Widening, last: DualPoint) -> None:
        noise, self._unit, self._widening = dual.balances.noise, dual.unit, widening
        self._lower, self._upper = lower, upper = (
            np.array([noise.lower, noise.upper]) - noise.center
        )
        self.soft = np.isfinite(upper - lower) & (upper > lower)
        self.hard = ~self.soft & (np.isfinite(lower) | np.isfinite(upper))
        ends = np.where(self.soft, [lower, upper], 0)
        self._middle, self._half = ends.mean(axis=0), (ends[1] - ends[0]) / 2
        # E[φ] at the last iterate is within reach, so the slack that it needs is always enough.
        self._left = last.gradient + last.noise.mean
        self.proof: Array | None = None

    def fit_closely(self) -> None:
        """Find a point that needs less slack than the last iterate, which has run far off."""
        lower, upper = np.where(self.soft, self._middle, [self._lower, self._upper])
        rate = np.where(self.soft, self._half, self._unit)
        left = self._widening.least_misfit(lower, upper, rate)
        self._left = self._left if left is None else left

    def _least(self, rows: Array, rate: Array, decisive: float) -> Slack | None:
        """Return the least slack for the flagged rows alone."""
        ends = np.where(rows, self._lower, -np.inf), np.where(rows, self._upper, np.inf)
        return self._widening.least(*ends, rows * rate, decisive)

    def half_widths(self) -> tuple[float | None, Array | None]:
        """Return one half-width that serves every hard balance, and one for each."""
        hard, unit = self.hard, self._unit
        if not hard.any():
            return None, None
        slack = self._least(hard, unit, _NO_SLACK)
        if slack is None:
            breach = np.maximum(self._lower - self._left, self._left - self._upper)
            each = np.where(hard, np.maximum(breach, 0), 0)
            common = each.max()
        else:
            common = slack.enough * unit[hard].max()
            each = hard * slack.enough * unit
        if not np.any(each > _NO_SLACK * unit):
            return None, None
        if slack is not None:
            self.proof = slack.certificate if slack.needed > 0 else None
            each = self._confined(slack)
            # The programme wants a slack near 1, so it is measured in the conflict's own unit.
            size = (np.abs(slack.certificate) @ unit) / np.abs(slack.certificate).sum()
            size *= min(1.0, slack.enough / _SMALL_SLACK)
            if absolute := self._least(hard, np.full(len(unit), size), 0.0):
                common = min(common, absolute.enough * size)
        return float(_rounded_up(min(common, each.max()))), _rounded_up(each)

    def _confined(self, first: Slack) -> Array:
        """Return half-widths that leave alone the balances which are in no conflict.

        Conflicts are set aside, worst first, until the rest can be met. Each keeps the size that it
        had then, and one factor on all those sizes makes them hold together.
        """
        unit, rate, slack = self._unit, np.zeros(len(self._unit)), first
        for _ in range(_MOST_CONFLICTS):
            rate += _involved(np.abs(slack.certificate) * unit) * slack.enough * unit
            rest = self.hard & (rate == 0)
            following = self._least(rest, unit, _NO_SLACK) if rest.any() else None
            slack = following or slack
            if following is None or following.enough <= _NO_SLACK:
                break
        if slack.enough > _NO_SLACK:
            rate += rest * slack.enough * unit
        joint = self._least(self.hard, rate, 0.0)
        return self.hard * first.enough * unit if joint is None else joint.enough * rate

    def noise_factor(self, half_widths: Array | float) -> float:
        """Return the least factor on the noise, once the hard balances have these half-widths."""
        soft, slack = self.soft, self._least_factor(self.soft, half_widths, 1 + _CLEARLY)
        if slack is None:
            return float((np.abs(self._left - self._middle)[soft] / self._half[soft]).max())
        if self.proof is None and slack.needed > 1 and slack.enough > 1 + _CLEARLY:
            self.proof = slack.certificate
        return slack.enough

    def noise_factors(self, factor: float, weights: Array, half_widths: Array | float) -> Array:
        """Return a factor for each interval: for a few in conflict alone, if that will do.

        Conflicts are set aside in turn, as in `_confined`.
        """
        soft, factors, size = self.soft, np.zeros(len(weights)), factor
        room = 1 / _RESERVED
        for _ in range(_NAMED):
            factors += size * (soft & (factors == 0) & _involved(weights))
            if np.count_nonzero(factors) > _NAMED:
                break
            rest = soft & (factors == 0)
            slack = self._least_factor(rest, half_widths, room, ~rest) if rest.any() else None
            if slack is not None and slack.enough > room:
                weights, size = np.abs(slack.certificate) * self._unit, _HEADROOM * slack.enough
                continue
            joint = self._least_factor(factors / _HEADROOM, half_widths, 0.0)
            if joint is not None and joint.enough < _DEARER:
                return _rounded_up(joint.enough * factors / _HEADROOM)
            break
        return soft * factor

    def _least_factor(
        self,
        shares: Array,
        half_widths: Array | float,
        decisive: float,
        ignored: Array | bool = False,
    ) -> Slack | None:
        """Return the least multiple of `shares` to widen by. Intervals with none keep some room."""
        relief = self.hard * half_widths / _RESERVED
        kept = np.where(ignored, np.inf, (shares == 0) * self._half / _RESERVED)
        lower = np.where(self.soft, self._middle - kept, self._lower - relief)
        upper = np.where(self.soft, self._middle + kept, self._upper + relief)
        return self._widening.least(lower, upper, shares * self._half, decisive)


def find_conflict(
    descent: Descent,
    proven: bool,
    dual: Dual,
    reach: Reach | None = None,
    tick: Callable[[], None] = lambda: None,
    work: float = MOST_WORK,
) -> Conflict | None:
    """Return the conflict behind a descent that could not go on, or None if none is proven.

    Once the `work` is spent, the remedies still hold but are no longer the least.
    """
    direction = descent.direction if proven else descent.point.position
    widening = Widening(dual, direction.multipliers, reach, tick, work)
    remedies = _Remedies(dual, widening, descent.point)
    if proven and dual.has_operator:
        remedies.fit_closely()
    soft, hard = remedies.soft, remedies.hard
    half_width, half_widths = remedies.half_widths()
    factor, interior = None, False
    if soft.any():
        enough = remedies.noise_factor(half_width or 0.0)
        if half_widths is not None and np.any(half_widths[hard] != half_width):
            enough = max(enough, remedies.noise_factor(half_widths))
        interior = enough < _INTERIOR and not hard.any()
        factor = float(_rounded_up(enough)) if enough > 1 + _CLEARLY else None

    if remedies.proof is not None:
        certificate, margin = remedies.proof, -np.inf
    elif interior or not proven:
        return None
    else:
        certificate = direction.multipliers
        furthest = dual if reach is None else reach(certificate, True)
        margin = furthest.margin(furthest.lift(*direction), descent.point)
    weights = np.abs(certificate) * dual.unit
    if (factor or half_width) and margin < -1:
        conflict = Conflict(certificate, weights, factor, half_width, half_widths)
        if factor is None:
            return conflict
        relief = 0.0 if half_widths is None else half_widths
        return conflict._replace(noise_factors=remedies.noise_factors(factor, weights, relief))
    if margin > 1 or (reach is not None and margin < _FAR_OUTSIDE):
        return None  # the data were reached on points that the descent had not seen
    involved = _involved(weights)
    factor = _HEADROOM if np.any(involved & soft) else None
    conflict = Conflict(certificate, weights, factor, on_boundary=margin >= -1)
    if not np.any(involved & hard):
        return conflict
    each = _rounded_up(_OFF_BOUNDARY * dual.unit * (involved & hard))
    return conflict._replace(half_width=float(each[each > 0].min()), half_widths=each)


def infeasible_error(
    conflicts: Sequence[tuple[Array, Conflict]], n_rows: int, label: Label, on_draws: bool = False
) -> InfeasibleError:
    """Describe the conflicts of independent blocks, each given with its rows."""
    certificate, weights, half_widths, factors = np.zeros((4, n_rows))
    for rows, conflict in conflicts:
        certificate[rows] = conflict.certificate / conflict.weights.max()
        weights[rows] = conflict.weights / conflict.weights.max()
        half_widths[rows] = 0 if conflict.half_widths is None else conflict.half_widths
        own = conflict.noise_factors
        factors[rows] = (conflict.noise_factor or 0) if own is None else own
    observations = [label(int(row)) for row in largest(weights, _LISTED, above=_WORTH_NAMING)]
    names = _listing(observations[:_NAMED], int(np.sum(weights > _WORTH_NAMING)))
    factor = max((c.noise_factor for _, c in conflicts if c.noise_factor), default=None)
    half_width = max((c.half_width for _, c in conflicts if c.half_width), default=None)
    on_boundary = all(conflict.on_boundary for _, conflict in conflicts)

    source = "the draws" if on_draws else "the model"
    if on_boundary:
        cause = (
            f"The data lie exactly on the boundary of what {source} can reach, at {names}. Only a "
            "distribution with all its mass on that boundary matches them, so λ is infinite."
        )
    else:
        subject = "No weighting of the draws" if on_draws else "No density within the bounds"
        cause = (
            f"{subject} matches the data on average. The observations in "
            f"conflict, weightiest first, are {names}."
        )
    remedies = [f"widen the noise by a factor of {factor:g}"] if factor else []
    if np.ptp(factors) and np.count_nonzero(factors) <= _NAMED:
        remedies = [f"widen the noise by a factor of {_by_row(factors, factors, label)}"]
    if half_width:
        rest = " (see this error's `half_widths`)" * int(np.count_nonzero(half_widths) > _NAMED)
        remedies.append(f"allow a half-width of {_by_row(half_widths, weights, label)}{rest}")
    broaden = "add draws that cover them" if on_draws else "widen the parameters' bounds"
    remedy = " and ".join(remedies) or "widen the noise"
    return InfeasibleError(
        f"{cause} Check those values, {broaden}, or {remedy}.",
        certificate=certificate / np.abs(certificate).max(),
        observations=observations,
        noise_factor=factor,
        half_width=half_width,
        half_widths=half_widths if half_width else None,
        on_boundary=on_boundary,
    )


def _by_row(values: Array, weights: Array, label: Label) -> str:
    """List the values that are not 0 with their rows, weightiest first."""
    rows = np.flatnonzero(values)
    first = rows[np.argsort(-weights[rows], kind="stable")[:_NAMED]]
    return _listing([f"{values[row]:g} for {label(int(row))}" for row in first], len(rows))


def _listing(first: Sequence[str], count: int) -> str:
    return ", ".join(first) + f" and {count - len(first)} more" * int(count > len(first))


def _involved(weights: Array) -> Array:
    return weights > _INVOLVED * weights.max()


def _rounded_up(least: Array | float) -> Array:
    """Add headroom, and keep three digits."""
    return np.char.mod("%.3g", _HEADROOM * np.asarray(least)).astype(float)
