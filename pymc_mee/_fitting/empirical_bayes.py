"""Fixing the scales at the mode of evidence times prior, as a density of their log spreads.

This is empirical Bayes, or type-II MAP: ŝ = argmax p(y | s) p(s) |ds / d log spread|. A nonlinear
curve is linearised again after each climb, until the scales settle.
"""

import logging
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_mee._fitting.ascent import ascend
from pymc_mee._fitting.evidence import Evidence
from pymc_mee._fitting.half_width import unknown_noise_error
from pymc_mee._fitting.record import Solver
from pymc_mee._model.description import Description, Scales
from pymc_mee._model.families import read_likelihood
from pymc_mee._model.scales import Scale
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.operators import Operator
from pymc_mee._utils.threads import serial_blas
from pymc_mee._utils.typing import Array

_logger = logging.getLogger("pymc_mee")
_SEARCH_NOISE = 0.03  # of the data's variation: the sd at which the data choose between curves
_SETTLED = 1e-3  # a change in every log spread at which linearising again adds nothing
_PLAIN_ROUNDS, _MOST_ROUNDS = 8, 24  # of linearising; after the first, steps are halved in turn
# Steps in all log spreads, ever longer, to bring the data within reach of bounded laws
_WIDENINGS = (0, *(0.1 * 1.6 ** np.arange(12)))
_RETREAT = (0, 0.01, 0.1, 0.5, 1)  # shares of the way back from a bound where a prior vanishes
_NOISELESS = 1e-13  # an sd below this share of the largest observation is rounding
_NOTHING = 1e-60  # and one below this is, where all observations are zero
_CUT = 10.0  # the factor by which the noise is cut, to see whether the data need it
_ITERATIVE_CUT = 2.0
_SIGNIFICANT = 1.92  # a loss of log evidence, at the 5% level
_VAGUE = 1.01  # a prior is vague if its log density falls at most this fast with the log spread


@np.errstate(all="ignore")
@serial_blas()
def maximize_evidence(description: Description, solver: Solver) -> tuple[Scales, Array | None]:
    """Return the values of the scale variables, and where a nonlinear curve was linearised."""
    search = _ScaleSearch(with_normal_for_automatic(description), solver)
    point = search.run()
    search.check_noise_is_needed(point)
    best = search.space.scales(point)
    anchor = None if search.evidence.is_linear else search.evidence.anchor
    return {name: best[name] for name in description.scales}, anchor


def with_normal_for_automatic(description: Description) -> Description:
    """Let Normal noise of unknown scale stand in for half-widths that are yet to be chosen."""
    if not description.automatic:
        return description
    scales, observations = dict(description.scales), dict(description.observations)
    for name in description.automatic:
        sigma = pt.scalar()
        scales[name] = Scale(sigma, (), np.array(0.0), np.array(np.inf), np.array(1.0), None)
        _, noise = read_likelihood(pm.Normal.dist(0.0, sigma))
        observations[name] = replace(observations[name], noise=noise)
    return replace(description, scales=scales, observations=observations)


class _ScaleSearch:
    """Climbs the evidence under Normal laws first, since that is cheap and defined everywhere."""

    def __init__(self, description: Description, solver: Solver) -> None:
        self.description, self.evidence = description, Evidence(description, solver)
        self.rescaling, self.space = self.evidence.rescaling, self.evidence.rescaling.space
        # Iterations grow as the noise shrinks, so no trial may then go far below the answer.
        self.has_operator = isinstance(self.rescaling.reference.linear.design, Operator)
        self.cut = _ITERATIVE_CUT if self.has_operator else _CUT
        rounding = _NOISELESS * np.nanmax(np.abs(description.targets))
        self.rounding = np.full(description.rows.size, max(rounding, _NOTHING))

    def run(self) -> Array:
        evidence, point = self.evidence, self.rescaling.start
        if evidence.use_saddlepoint and evidence.is_linear:
            point = point if (inside := self._within_reach(point)) is None else inside
        point = self._highest_peak(point) if evidence.is_linear else self._alternate(point)
        if evidence.is_gaussian or evidence.use_saddlepoint:
            return point
        evidence.use_saddlepoint = True
        if (start := self._within_reach(point)) is not None:
            return self._climb(start)[0]
        evidence.use_saddlepoint = False  # the fit itself says whether the data are out of reach
        return point

    def check_noise_is_needed(self, point: Array) -> None:
        """Refuse where neither the data nor the prior object to far less noise."""
        rescaling, evidence, rows = self.rescaling, self.evidence, self.rescaling.noisy_rows
        if not rows.any():
            return
        noise = rescaling.noise_sd(point)
        quiet = rescaling.with_noise(point, noise / self.cut)
        cut = np.log(noise / rescaling.noise_sd(quiet))
        for entry in np.flatnonzero(quiet != point).tolist():
            own = rescaling.rows[entry]
            trial = np.where(np.arange(len(point)) == entry, quiet, point)
            before, after = evidence.log_prior(np.array([point, trial]))
            # Any prior with a positive density at zero loses as much as the log spread.
            if (
                not cut[own].min() > np.log(self.cut) / 2
                or before - after > _VAGUE * cut[own].max()
            ):
                quiet[entry] = point[entry]
            elif evidence(trial) >= evidence(point):
                self._refuse(np.isin(np.arange(len(rows)), own), "they fit best with none")

        held = quiet != point
        if held.any() and rows.sum() <= self.description.parameters.size:
            lower, upper = (
                np.where(rescaling.in_noise, quiet, x) for x in (self.space.lower, self.space.upper)
            )
            if evidence(self._climb(quiet, lower, upper)[0]) > evidence(point) - _SIGNIFICANT:
                doubtful = np.concatenate([rescaling.rows[x] for x in np.flatnonzero(held)])
                self._refuse(
                    np.isin(np.arange(len(rows)), doubtful),
                    "the parameters explain them as well without it",
                )

    def _climb(
        self, point: Array, lower: Array | None = None, upper: Array | None = None
    ) -> tuple[Array, float]:
        """Return the peak above `point`, along the entries that the bounds leave free."""
        lower = self.space.lower if lower is None else lower
        upper = self.space.upper if upper is None else upper
        free = lower < upper

        def objective(parts: Array) -> Array:
            points = np.tile(point, (len(parts), 1))
            points[:, free] = parts
            return self.evidence.with_prior(points)

        if not free.any():
            return point, self.evidence.with_prior(point[None])[0]
        found, unit = point.copy(), self.rescaling.unit
        box = unit[free], lower[free], upper[free]
        found[free], value = ascend(objective, point[free], *box, bold=not self.has_operator)
        if self.rescaling.noisy_rows.any():
            shown = self.rescaling.noise_sd(found) >= self.rounding
            self._refuse(self.rescaling.noisy_rows & ~shown, "they show none")
        return found, value

    def _possible(self, point: Array) -> Array:
        """Draw a point towards the priors' centre until evidence times prior is not zero."""
        for share in _RETREAT:
            trial = point + share * (self.space.center - point)
            if np.isfinite(self.evidence.with_prior(trial[None])[0]):
                return trial
        raise ModelError(
            f"No values of {', '.join(map(repr, self.description.scales))} were found at which the "
            "curve and the noise are finite. Give them priors near the size of the data, or narrow "
            "the bounds of the parameters."
        )

    def _highest_peak(self, start: Array) -> Array:
        """Climb from ample spreads, and again from the priors' centre if that is higher."""
        point, value = self._climb(self._possible(start))
        others = np.where(self.rescaling.in_noise, point, self.space.center)
        for other in (self.space.center, others):
            if self.evidence.with_prior(other[None])[0] > value:
                point, value = self._climb(other)
        return point

    def _alternate(self, point: Array) -> Array:
        """Linearise at the least-squares fit and climb, in turn, until the scales stay."""
        rescaling, space = self.rescaling, self.space
        if rescaling.noisy_rows.any():
            point = rescaling.with_noise(point, _SEARCH_NOISE * rescaling.noise_sd(point))
        for count in range(_MOST_ROUNDS):
            self.evidence.linearize(point)
            # A tangent follows a stretch to any distance, and other changes only nearby.
            reach = np.where(rescaling.in_noise | rescaling.only_stretches, np.inf, rescaling.unit)
            lower, upper = (
                np.maximum(space.lower, point - reach),
                np.minimum(space.upper, point + reach),
            )
            found = self._climb(np.clip(self._possible(point), lower, upper), lower, upper)[0]
            step = (found - point) / 2 ** max(count - _PLAIN_ROUNDS, 0)
            point = found if count <= _PLAIN_ROUNDS else point + step
            _logger.debug("Scales, round %d: %s", count, space.values(point))
            if np.abs(step / rescaling.unit).max() < _SETTLED:
                break
        return point

    def _within_reach(self, point: Array) -> Array | None:
        """Widen the spreads until the laws themselves can meet the data, if they ever can."""
        rescaling, space = self.rescaling, self.space
        for step in _WIDENINGS:
            for side in (1, -1):
                trial = np.clip(point + side * step * rescaling.unit, space.lower, space.upper)
                if np.isfinite(self.evidence(trial)):
                    return trial
        return None

    def _refuse(self, rows: Array, reason: str) -> None:
        if rows.any():
            raise unknown_noise_error(self.rescaling.observed_name(rows), reason)
