"""Decide whether a stopped descent means infeasible data, and tell the user what would help."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.dual.dual import Dual
from pymc_mee._numerics.dual.newton import Descent
from pymc_mee._numerics.dual.widening import Reach, Widening
from pymc_mee._utils.errors import InfeasibleError
from pymc_mee._utils.typing import Array, Label
from pymc_mee._utils.weights import largest

_HEADROOM = 1.05  # the least widening only reaches the boundary
_CLEARLY = 1e-8
_NAMED = 8


class Conflict(NamedTuple):
    """Data that one block cannot meet."""

    certificate: Array
    weights: Array  # each row's share in the conflict
    noise_factor: float | None = None
    half_width: float | None = None
    on_boundary: bool = False


def proven_conflict(descent: Descent) -> Conflict:
    """Return the conflict that the descent ran into, with no remedy worked out."""
    certificate = descent.direction.multipliers
    return Conflict(certificate, np.abs(certificate) * descent.point.dual.unit)


def find_conflict(
    descent: Descent,
    proven: bool,
    dual: Dual,
    reach: Reach | None = None,
    tick: Callable[[], None] = lambda: None,
) -> Conflict | None:
    """Return the conflict behind a descent that could not go on, or None if none is proven."""
    noise, unit = dual.balances.noise, dual.unit
    lower, upper = noise.lower - noise.center, noise.upper - noise.center
    soft = np.isfinite(upper - lower) & (upper > lower)
    hard = ~soft & (np.isfinite(lower) | np.isfinite(upper))
    direction = descent.direction if proven else descent.point.position
    certificate = direction.multipliers
    widening = Widening(dual, certificate, reach, tick)
    # E[φ] at the last iterate is within reach, so the slack that it needs is always enough.
    left = descent.point.gradient + descent.point.noise.mean
    factor = half_width = None
    certain = interior = False

    if hard.any():
        ends = np.where(hard, lower, -np.inf), np.where(hard, upper, np.inf)
        slack = widening.least(*ends, hard * unit, _CLEARLY / 10)
        if slack is None or slack.enough > _CLEARLY / 10:
            half_width = np.maximum(ends[0] - left, left - ends[1]).max()
            if slack is not None:
                half_width = slack.enough * unit[hard].max()
                if slack.needed > 0:
                    certificate, certain = slack.certificate, True
                # One half-width serves rows of any unit; measure it in that of the conflict.
                size = (np.abs(slack.certificate) @ unit) / np.abs(slack.certificate).sum()
                size *= min(1.0, 1e3 * slack.enough)
                if absolute := widening.least(*ends, hard * size, 0.0):
                    half_width = min(half_width, absolute.enough * size)
            if np.any(half_width > _CLEARLY / 10 * unit[hard]):
                half_width = _rounded_up(half_width)
                lower, upper = lower - hard * half_width / 1.02, upper + hard * half_width / 1.02
            else:
                half_width, certain, certificate = None, False, direction.multipliers
    if soft.any():
        middle, half = (
            np.where(soft, (lower + upper) / 2, 0),
            np.where(soft, (upper - lower) / 2, 0),
        )
        ends = np.where(soft, middle, lower), np.where(soft, middle, upper)
        slack = widening.least(*ends, half, 1 + _CLEARLY)
        enough = (np.abs(left - middle)[soft] / half[soft]).max() if slack is None else slack.enough
        interior = enough < 1 - 1e3 * _CLEARLY and not hard.any()
        if enough > 1 + _CLEARLY:
            factor = _rounded_up(enough)
            if slack is not None and slack.needed > 1 and not certain:
                certificate, certain = slack.certificate, True
    if not certain and (interior or not proven):
        return None

    weights = np.abs(certificate) * unit
    furthest = dual if reach is None or certain else reach(certificate, True)
    margin = -np.inf if certain else furthest.margin(furthest.lift(*direction), descent.point)
    if (factor or half_width) and margin < -1:
        return Conflict(certificate, weights, factor, half_width)
    if margin > 1 or (reach is not None and margin < -1e4):
        return None  # the data were reached on points that the descent had not seen
    involved = weights > 1e-3 * weights.max()
    return Conflict(
        certificate,
        weights,
        _HEADROOM if np.any(involved & soft) else None,
        _rounded_up(1e-3 * unit[involved & hard].min()) if np.any(involved & hard) else None,
        on_boundary=margin >= -1,
    )


def infeasible_error(
    conflicts: Sequence[tuple[Array, Conflict]], n_rows: int, label: Label, on_draws: bool = False
) -> InfeasibleError:
    """Describe the conflicts of independent blocks, each given with its rows."""
    certificate, weights = np.zeros((2, n_rows))
    for rows, conflict in conflicts:
        certificate[rows] = conflict.certificate / conflict.weights.max()
        weights[rows] = conflict.weights / conflict.weights.max()
    involved = largest(weights, 1000, above=0.01)
    observations = [label(int(row)) for row in involved]
    names = ", ".join(observations[:_NAMED])
    if len(observations) > _NAMED:
        names += f" and {np.count_nonzero(weights > 0.01) - _NAMED} more"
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
    if half_width:
        remedies.append(f"give the exact or one-sided balances a half-width of {half_width:g}")
    broaden = "add draws that cover them" if on_draws else "widen the parameters' bounds"
    remedy = " and ".join(remedies) or "widen the noise"
    return InfeasibleError(
        f"{cause} Check those values, {broaden}, or {remedy}.",
        certificate=certificate / np.abs(certificate).max(),
        observations=observations,
        noise_factor=factor,
        half_width=half_width,
        on_boundary=on_boundary,
    )


def _rounded_up(least: float) -> float:
    """Add headroom, and keep three digits."""
    return float(f"{_HEADROOM * least:.3g}")
