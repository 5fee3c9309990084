"""``noise="auto"``: the half-width that equals the largest leave-one-out residual.

That is a fixed point of w ↦ max |y − E[φ]|, each row predicted by the fit at half-width w without
it. The largest one is bracketed from above, and narrowed by the method of false position.
"""

from dataclasses import replace

import numpy as np

from pymc_mee._fitting.record import Solver
from pymc_mee._model.description import Description, Scales
from pymc_mee._numerics.laws import Normal
from pymc_mee._numerics.problem import Curve, Linear, Problem
from pymc_mee._numerics.solver import Solution, integrate, solve
from pymc_mee._numerics.solver.solution import left_out_shift
from pymc_mee._utils.errors import ConvergenceError, InfeasibleError, ModelError, TimeLimitError
from pymc_mee._utils.monitor import logger
from pymc_mee._utils.operators import require_factors
from pymc_mee._utils.typing import Array

_TOLERANCE = 2e-3  # relative, on the half-width
_REFITS = 5  # rows left out exactly, of those that a linear approximation ranks highest
_CYCLES = 5  # over several Balances
_MARGIN = 1.1  # on a width that the prior's mean curve already meets
_ROUGH = 0.02  # the tolerance on that curve
_NOISELESS = 1e-8  # a width below this share of the prior's misfit is no noise at all
_SHARP = 1e-4  # the noise, as a share of that misfit, at which leverage shows what φ can absorb
_ABSORBED = 0.99  # the leverage from which a row says nothing about its noise
_OVERSHOOT = 1.05  # of a plain iteration, so that it lands just past the fixed point
_LONGEST_FALL = 8  # of the width in one trial: solves are slow far from their start
_INSET = 0.1  # of the bracket, which every trial must cut by at least this share
_RETREATS = 3  # to a wider trial, where a solve ran out of budget and so showed nothing
_FEWEST_SPARE, _SPARE_SHARE = 1.5, 0.2  # residual degrees of freedom that can show the noise
_STILL = 5 * _TOLERANCE  # a change of every width in one cycle that the brackets' errors explain
_TIGHT = _TOLERANCE / 4  # a width this near its residual is a fixed point, however wide the bracket


def choose_half_widths(
    description: Description, scales: Scales, weight: float, solver: Solver
) -> Scales:
    """Add the half-width of each automatic Balance to the values of the scale variables."""
    search = _WidthSearch(description, scales, weight, solver)
    for _ in range(_CYCLES if len(description.automatic) > 1 else 1):
        changes = [search.settle(name) for name in description.automatic]
        if max(changes) < _STILL:
            break
    return search.scales


def _prior_misfit(description: Description, curve: Curve) -> Array:
    """Return how far each observation lies from the prior's mean curve; 0 where it is missing."""
    prior = integrate(curve, np.zeros(len(curve.baseline)), tol=_ROUGH, seed=0)
    return np.nan_to_num(np.abs(description.observed - prior.fitted))


def unknown_noise_error(name: str, reason: str) -> ModelError:
    """Return the refusal to guess the noise of an observed variable."""
    return ModelError(
        f"The data cannot tell the noise of '{name}' from its signal: {reason}. Give the noise's "
        "width or scale as a number, from what you know of the measurements (0 if they are exact)."
    )


class _WidthSearch:
    """Bracketing for one half-width at a time. All solves share a curve, and so its nodes."""

    def __init__(
        self, description: Description, scales: Scales, weight: float, solver: Solver
    ) -> None:
        self.description, self.weight, self.solver = description, weight, solver
        self.scales = dict(scales)
        self.curve = description.curve(scales)
        require_factors(self.curve.linear.design, '`noise="auto"` at a given `entropy_weight`')
        misfits = description.rows.split(_prior_misfit(description, self.curve))
        for name in description.automatic:
            if not misfits[name].any():
                raise unknown_noise_error(name, "they show none")
            self.scales[name] = np.array(_MARGIN * misfits[name].max())
        self.solution = solver(description.problem(self.scales, weight, self.curve))
        self.informative = self._informative_rows()

    def settle(self, name: str) -> float:
        """Move one half-width to its largest fixed point, and return the relative change."""
        initial = float(self.scales[name])
        wide, residual = initial, self._largest_residual(name, initial)
        while np.isfinite(residual) and residual > wide:
            wide = _MARGIN * residual
            residual = self._largest_residual(name, wide)
        if np.isinf(residual):
            raise unknown_noise_error(name, "no fit exists with one of its rows left out")

        # Plain iteration can cycle, so it only proposes points inside a shrinking bracket.
        narrow, excess = 0.0, np.inf
        slack = wide - residual
        while wide - narrow > _TOLERANCE * wide and slack > _TIGHT * wide:
            if wide < _NOISELESS * initial:
                raise unknown_noise_error(name, "they show none")
            if narrow == 0:
                trial = np.clip(wide - _OVERSHOOT * slack, wide / _LONGEST_FALL, wide / _MARGIN)
            elif np.isinf(excess):
                trial = (narrow + wide) / 2
            else:
                share = np.clip(excess / (excess + slack), _INSET, 1 - _INSET)
                trial = narrow + share * (wide - narrow)
            trial, residual = self._tried(name, trial, wide)
            logger.debug("Half-width of '%s': %.6g leaves %.6g", name, trial, residual)
            gap = trial - residual
            if gap >= 0:
                wide, slack = trial, gap
            else:
                narrow, excess = trial, -gap
        self.scales[name] = np.array(wide)
        return abs(wide / initial - 1)

    def _tried(self, name: str, trial: float, wide: float) -> tuple[float, float]:
        """Return a width from `trial` up to `wide` at which the solves end, and its residual."""
        for _ in range(_RETREATS):
            try:
                return trial, self._largest_residual(name, trial)
            except TimeLimitError:
                raise
            except ConvergenceError:
                trial = (trial + wide) / 2
        return trial, self._largest_residual(name, trial)

    def _largest_residual(self, name: str, half_width: float) -> float:
        """Return the largest leave-one-out residual, or infinity if the width is too narrow."""
        scales = self.scales | {name: np.array(half_width)}
        problem = self.description.problem(scales, self.weight, self.curve)
        try:
            self.solution = self.solver(problem, start=self.solution, diagnose=False)
            rows = self.informative[name]
            ranking = np.argsort(-np.abs(_approximate_residuals(self.solution)[rows]))
            return max(abs(self._left_out(problem, row)) for row in rows[ranking[:_REFITS]])
        except InfeasibleError:
            return np.inf

    def _left_out(self, problem: Problem, row: int) -> float:
        weights = problem.weights.copy()
        weights[row] = 0
        refit = self.solver(replace(problem, weights=weights), start=self.solution, diagnose=False)
        return problem.observed[row] - refit.fitted[row]

    def _informative_rows(self) -> dict[str, Array]:
        """Return the rows that the others predict. The residuals of the rest measure the prior."""
        problem, ensemble = self.solution.problem, self.solution.ensemble
        if self.curve.factors:
            [point] = ensemble.draw(1, np.random.default_rng(0))
            design = self.description.trace_curve(self.scales).jacobian(point)
            entries, spread = np.arange(len(point)), ensemble.sd
        else:
            linear = self.curve.linear
            design, entries, spread = linear.design, linear.parameters, linear.law.scale
        sharp = {k: v * _SHARP for k, v in self.scales.items() if k in self.description.automatic}
        noise_scale = self.description.noise(self.scales | sharp).scale
        leverage = _leverage(design, entries, spread, noise_scale, problem)

        informative = {}
        for name in self.description.automatic:
            span = self.description.rows.slices[name]
            rows = span.start + np.flatnonzero(problem.weights[span])
            spare = np.sum(1 - leverage[rows])
            if spare < max(_FEWEST_SPARE, _SPARE_SHARE * len(rows)):
                raise unknown_noise_error(
                    name,
                    f"the parameters can absorb {len(rows) - spare:.0f} of its {len(rows)} "
                    "observations",
                )
            informative[name] = rows[leverage[rows] < _ABSORBED]
        return informative


def _approximate_residuals(solution: Solution) -> Array:
    shift = left_out_shift(solution.multipliers, solution.noise_variance, solution.leverage)
    return solution.noise_mean - shift


def _leverage(
    design: Array, entries: Array, spread: Array, noise_scale: Array, problem: Problem
) -> Array:
    """Return the leverages of the linear Gaussian model with these slopes and spreads."""
    zeros, used = np.zeros(len(noise_scale)), noise_scale > 0
    prior = Normal(np.zeros(len(spread)), np.maximum(spread, np.finfo(float).tiny ** 0.25))
    curve = Curve(zeros, Linear(entries, prior, design), (), problem.curve.parameter_label)
    noise = Normal(zeros, np.where(used, noise_scale, 1.0))
    gaussian = Problem(curve, zeros, noise, used * problem.weights, problem.row_label)
    return solve(gaussian).leverage
