"""The errors of the scales, by Laplace's approximation to evidence times prior.

Their covariance is (−∇² log(evidence · prior))⁻¹ at the mode, and no wider than the priors allow.
"""

from dataclasses import dataclass, replace

import numpy as np

from pymc_mee._fitting.ascent import differences
from pymc_mee._fitting.chosen_weight import rung_of
from pymc_mee._fitting.evidence import Evidence
from pymc_mee._fitting.record import Estimation
from pymc_mee._fitting.rescaling import Rescaling
from pymc_mee._model.description import Description
from pymc_mee._utils.threads import serial_blas
from pymc_mee._utils.typing import Array

_WIDEST = 3.0  # the sd of a log spread where nothing bends the density: a factor of 20 either way
_SMALLEST = 1e-3  # of an ample spread: where a scale that was saved as 0 is taken to lie
_WIDE = 0.3  # the sd of a log spread below which the prior is as good as quadratic
_REACH, _SHARES = 1.96, np.linspace(0.25, 1, 16)  # a 95% interval in sds, and the shares tried
_NORMAL_BEND = 1.01 * _REACH**2  # over that interval, with room for the error of the differences
_MOST_PAIRED = 40  # entries, past which their correlations would cost more than the fit


@dataclass(frozen=True)
class ScaleErrors:
    """A Normal law for the flat scales, in the order of ``description.scales``.

    It lives in the coordinates of ``rescaling.space``. Automatic half-widths are held fixed.
    """

    rescaling: Rescaling
    point: Array
    covariance: Array
    prior_share: Array  # of each entry's precision


@np.errstate(all="ignore")
@serial_blas()
def scale_errors(estimation: Estimation) -> ScaleErrors:
    """Return the law of the scales' errors. It is finite, even on a bound."""
    evidence = Evidence(_with_half_widths(estimation), estimation.resolve)
    rescaling, space, unit = evidence.rescaling, evidence.rescaling.space, evidence.rescaling.unit
    values = space.layout.join(estimation.scales)
    point = np.where(
        space.is_log & (values == 0), rescaling.start + np.log(_SMALLEST), space.point(values)
    )
    if estimation.weight.rule:  # each scale is then the root of a mean squared residual
        spare = rung_of(estimation.solution, estimation.weight.noise).spare
        dof = np.array([spare[rows].sum() for rows in rescaling.rows])
        return ScaleErrors(rescaling, point, np.diag(unit**2 / (2 * dof)), np.zeros(len(point)))
    if not evidence.is_linear:
        evidence.linearize(point, estimation.anchor)
    evidence.use_saddlepoint = not evidence.is_gaussian
    evidence.use_saddlepoint &= bool(np.isfinite(evidence(point)))

    box = point, unit, space.lower, space.upper
    slope, precision = differences(evidence.with_prior, *box, len(point) <= _MOST_PAIRED)
    from_prior = np.maximum(np.diag(differences(evidence.log_prior, *box, False)[1]), 0)
    # Against a bound the density falls as an exponential's, whose sd is one over its slope.
    on_bound = (point <= space.lower) | (point >= space.upper)
    precision += np.diag(on_bound * slope**2)
    # A flat prior is no wider than its range.
    least = np.maximum(12 * (unit / (space.upper - space.lower)) ** 2, _WIDEST**-2)
    bends, axes = np.linalg.eigh(precision / np.sqrt(np.outer(least, least)))
    root = axes / np.sqrt(np.maximum(bends, 1) * least[:, None])
    total = (axes**2 @ np.maximum(bends, 1)) * least
    from_data = np.diag(precision) - from_prior
    # A curved ridge can cancel the prior's bend, yet leaves no more room than the prior does.
    root *= (unit / np.sqrt(np.maximum(np.sum(root**2, axis=1) * from_prior, 1)))[:, None]
    root *= _within_prior(evidence, point, np.linalg.norm(root, axis=1))[:, None]
    return ScaleErrors(rescaling, point, root @ root.T, np.clip(1 - from_data / total, 0, 1))


def _within_prior(evidence: Evidence, point: Array, sd: Array) -> Array:
    """Return the share of each sd over whose 95% interval the prior bends as little as a Normal.

    A prior may bend far more at the interval's ends than at `point`, as a half-normal does.
    """
    space, found = evidence.rescaling.space, np.ones(len(point))
    for entry in np.flatnonzero(sd > _WIDE * evidence.rescaling.unit):
        steps = np.outer(_REACH * sd[entry] * _SHARES, np.arange(len(point)) == entry)
        ends = np.clip([point - steps, point + steps], space.lower, space.upper)
        if np.array_equal(ends, [point - steps, point + steps]):
            bend = 2 * evidence.log_prior(point[None]) - sum(map(evidence.log_prior, ends))
            found[entry] = _SHARES[bend <= _NORMAL_BEND].max(initial=_SHARES[0])
    return found


def _with_half_widths(estimation: Estimation) -> Description:
    """Return the description with its automatic half-widths written in."""
    description = estimation.description
    observations = dict(description.observations)
    for name in description.automatic:
        law = description.noise_of(name, estimation.scales)
        observations[name] = replace(observations[name], noise=lambda *_, law=law: law)
    return replace(description, observations=observations) if description.automatic else description
