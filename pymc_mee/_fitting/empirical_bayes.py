"""Fixing noise scales and hierarchical scales where they maximise the evidence."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.optimize import Bounds, minimize

from pymc_mee._fitting.half_width import prior_misfit, unknown_noise_error
from pymc_mee._fitting.record import Solver
from pymc_mee._fitting.rescaling import curve_by_scales
from pymc_mee._model.description import Description, Scales
from pymc_mee._model.families import read_likelihood
from pymc_mee._model.layout import Layout
from pymc_mee._model.scales import Scale
from pymc_mee._numerics.problem import Curve
from pymc_mee._numerics.solver import Solution
from pymc_mee._utils.errors import MEEError, ModelError
from pymc_mee._utils.typing import Array

MAX_SCALES = 200
_STRIDE = np.log(4)  # of the walk along one coordinate
_MAX_STRIDES = 25
_DROP = 3.0  # in log evidence, after which a walk along a hierarchical scale turns back
_FLAT = 1e-7  # a change in log evidence that counts as none
_SETTLED = 1e-4  # and one too small to search on for
_LEVEL = 1e-3  # a fall over one stride that shows no peak
_DIFFERENCE = 1e-3  # the step of central differences
_ROUGH_DIFFERENCE = 0.1  # and that step where particles make the evidence noisy
_QUIET = 100.0  # the weight that cuts the noise's scale tenfold
_SIGNIFICANT = 1.92  # a loss of log evidence, at the 5% level


def _log_evidence(solution: Solution) -> float:
    """Return the saddlepoint approximation of log p(y), up to a constant."""
    return -solution.objective - solution.curvature.log_det() / 2


def maximize_evidence(description: Description, solver: Solver) -> Scales:
    """Return the empirical Bayes values of the scale variables."""
    evidence = _Evidence(_with_normal_for_automatic(description), solver)
    evidence.maximize(np.arange(len(evidence.point)))
    evidence.check_noise_is_positive()
    evidence.move_to_bounds()
    best = evidence.scales_at(evidence.point)
    evidence.check_noise_is_needed()
    return {name: best[name] for name in description.scales}


def _with_normal_for_automatic(description: Description) -> Description:
    """Let Normal noise of unknown scale stand in for half-widths that are yet to be chosen."""
    scales, observations = dict(description.scales), dict(description.observations)
    for name in description.automatic:
        sigma = pt.scalar()
        scales[name] = Scale(sigma, (), np.array(0.0), np.array(np.inf), np.array(1.0))
        _, noise = read_likelihood(pm.Normal.dist(0.0, sigma))
        observations[name] = replace(observations[name], noise=noise)
    return replace(description, scales=scales, observations=observations)


class _Evidence:
    """The log evidence and its best point so far, in the log distance from each scale's bound."""

    def __init__(self, description: Description, solver: Solver) -> None:
        self.description, self.solver = description, solver
        unknown = description.scales
        self.layout = Layout({name: x.shape for name, x in unknown.items()}, description.axes)
        if self.layout.size > MAX_SCALES:
            raise ModelError(
                f"{', '.join(map(repr, unknown))} hold {self.layout.size} unknown scales, past the "
                f"limit of {MAX_SCALES}. Share scales between entries, or give them as numbers."
            )
        self.lower = self.layout.join({name: x.lower for name, x in unknown.items()})
        self.upper = self.layout.join({name: x.upper for name, x in unknown.items()})
        self.bounded = np.isfinite(self.lower) | np.isfinite(self.upper)
        self.bound = np.where(np.isfinite(self.lower), self.lower, self.upper)
        self.sign = np.where(np.isfinite(self.lower), 1.0, -1.0)
        self.ceiling = np.log(self.upper - self.lower)

        self.point = self.layout.join({name: x.initial for name, x in unknown.items()})
        self.point[self.bounded] = np.log(np.abs(self.point - self.bound)[self.bounded])
        if not self._noise_scale(self.point).any():
            self.point[~self.bounded] += 1  # a Normal prior put directly on a scale starts it at 0
        reference = self.scales_at(self.point)
        nearby = self.scales_at(self.point - np.linspace(0.1, 0.3, len(self.point)))
        self.noisy_rows, self.in_noise = self._find_noise_scales(reference, nearby)
        self.curve_at = curve_by_scales(description, reference, nearby)
        curve = self.curve_at(reference)
        self.start = self.point = self._with_ample_noise(curve)
        # On nodes, a solve with far too little noise is slow.
        self.strides = np.where(self.in_noise & bool(curve.factors), _STRIDE / 2, _STRIDE)
        self.row_weights = np.ones(description.rows.size)
        self.value = -np.inf
        self.solution: Solution | None = None

    def scales_at(self, point: Array) -> Scales:
        values = point.copy()
        distance = np.exp(point[self.bounded])
        values[self.bounded] = self.bound[self.bounded] + self.sign[self.bounded] * distance
        return self.layout.split(np.clip(values, self.lower, self.upper))

    def __call__(self, point: Array) -> float:
        """Return the log evidence, or −∞ where there is no solution, and keep the best point."""
        try:
            solution = self._solve(point, diagnose=False)
        except MEEError:
            return -np.inf
        value = _log_evidence(solution)
        if value > self.value:
            self.point, self.value, self.solution = point.copy(), value, solution
        return value if np.isfinite(value) else -np.inf

    def maximize(self, entries: Array) -> None:
        """Walk along each entry to cross plateaus and units, then climb; repeat while it helps."""
        self(self.point)
        for entry in sorted(entries, key=lambda entry: not self.in_noise[entry]):
            self._walk(entry)
        if self.solution is None:
            self._solve(self.point, diagnose=True)
        for _ in range(_MAX_STRIDES if len(entries) else 0):
            before = self.value
            is_peak = self._climb(entries)
            climbed = self.value
            for entry in entries if len(entries) > 1 else ():
                self._walk(entry)
            if self.value - (climbed if is_peak else before) < _SETTLED:
                break

    def move_to_bounds(self) -> None:
        """Put a scale exactly on its bound where the evidence only levels off towards it."""
        for entry in np.flatnonzero(self.bounded).tolist():
            if self(self._moved(self.point, entry, -self.strides[entry])) < self.value - _LEVEL:
                continue
            trial = self._moved(self.point, entry, -np.inf)
            if self(trial) > self.value - _FLAT:
                self.point = trial

    def check_noise_is_positive(self) -> None:
        """Refuse a noise scale that the evidence drives to zero."""
        if not self.noisy_rows.any():
            return
        point, value = self.point, self.value
        noise = self._noise_scale(point)
        observed = np.abs(np.nan_to_num(self.description.observed))
        self._refuse(self.noisy_rows & (noise < 1e-12 * observed.max()), "they show none")
        for entry in np.flatnonzero(self.in_noise).tolist():
            trial = self._moved(point, entry, -self.strides[entry])
            shrunk = self._noise_scale(trial) < 0.8 * noise
            if (shrunk & self.noisy_rows).any() and self(trial) > value - _LEVEL:
                self._refuse(shrunk & self.noisy_rows, "they fit best with none")

    def check_noise_is_needed(self) -> None:
        """Refuse where the parameters, with other spreads, explain the data as well alone."""
        spare = self.noisy_rows.sum() - self.description.parameters.size
        if spare > 0 or not (self.lower[self.in_noise] <= 0).any():
            return
        best, self.value = self.value, -np.inf
        self.row_weights = np.where(self.noisy_rows, _QUIET, 1.0)
        self.point = np.where(np.isfinite(self.point), self.point, self.start)
        self.maximize(np.flatnonzero(~self.in_noise))
        if self.value > best - _SIGNIFICANT:
            self._refuse(self.noisy_rows, "the parameters explain them as well without it")

    def _with_ample_noise(self, curve: Curve) -> Array:
        """Raise the noise to the prior's misfit: too little of it makes a solve slow."""
        point, rows = self.point, self.noisy_rows
        if not rows.any():
            return point
        misfit = prior_misfit(self.description, curve)[rows]
        for entry in np.flatnonzero(self.in_noise).tolist():
            for _ in range(_MAX_STRIDES):
                trials = [point, *(self._moved(point, entry, x) for x in (_STRIDE, -_STRIDE))]
                now, *others = (self._noise_scale(trial)[rows] for trial in trials)
                best = int(np.argmax([np.sum(other - now) for other in others]))
                grown = others[best] > now
                if (others[best] < now).any() or np.sum((misfit / now)[grown] ** 2) <= grown.sum():
                    break
                point = trials[1 + best]
        return point

    def _noise_scale(self, point: Array) -> Array:
        """Return the sd of each row's noise, or zeros where `point` gives no valid law."""
        try:
            return self.description.noise(self.scales_at(point)).scale
        except ModelError:
            return np.zeros(self.description.rows.size)

    def _solve(self, point: Array, *, diagnose: bool) -> Solution:
        scales = self.scales_at(point)
        problem = self.description.problem(scales, curve=self.curve_at(scales))
        problem = replace(problem, weights=problem.weights * self.row_weights)
        return self.solver(problem, start=self.solution, diagnose=diagnose)

    def _moved(self, point: Array, entries: int | Array, step: float | Array) -> Array:
        moved = point.copy()
        moved[entries] += step
        return np.minimum(moved, self.ceiling)

    def _walk(self, entry: int) -> None:
        origin, at_origin = self.point, self.value
        drop = _SETTLED if self.in_noise[entry] else _DROP
        for sign in (1, -1):
            if at_origin < self.value - drop:
                return
            point, previous = origin, at_origin
            for _ in range(int(_MAX_STRIDES * _STRIDE / self.strides[entry])):
                point = self._moved(point, entry, sign * self.strides[entry])
                value = self(point)
                levelled = sign < 0 and np.isfinite(value) and abs(value - previous) < _SETTLED
                if value < self.value - drop or levelled or point[entry] == self.ceiling[entry]:
                    break
                previous = value

    def _climb(self, entries: Array) -> bool:
        """Climb within one stride of the best point. Return whether a peak lay that near."""
        origin, level, reach = self.point, self.value, self.strides[entries]
        is_rough = self.solution is not None and "particles" in self.solution.ensemble.method
        difference = _ROUGH_DIFFERENCE if is_rough else _DIFFERENCE

        def loss(step: Array) -> tuple[float, Array]:
            point = self._moved(origin, entries, step)
            value = self(point)
            if np.isinf(value):
                return _DROP, np.zeros(len(entries))
            slopes = [self._slope(point, value, entry, difference) for entry in entries]
            return level - value, -np.array(slopes)

        limits = Bounds(-reach, np.minimum(reach, (self.ceiling - origin)[entries]))
        options = {"ftol": difference**3, "gtol": 10 * difference**2, "maxls": 8}
        found = minimize(loss, np.zeros(len(entries)), jac=True, bounds=limits, options=options)
        return bool(np.all(np.abs(found.x) < reach))

    def _slope(self, point: Array, value: float, entry: int, difference: float) -> float:
        ends = []
        for step in (-difference, difference):
            moved = self._moved(point, entry, step)
            there = self(moved)
            ends.append((moved[entry], there) if np.isfinite(there) else (point[entry], value))
        run, rise = np.subtract(ends[1], ends[0])
        return rise / run if run else 0.0

    def _find_noise_scales(self, reference: Scales, nearby: Scales) -> tuple[Array, Array]:
        """Return the observed rows whose noise is unknown, and the entries that it depends on."""
        noise = self.description.noise(reference)
        rows, in_noise = np.zeros(noise.size, bool), {}
        for name in self.layout.shapes:
            changed = self.description.noise({**reference, name: nearby[name]})
            if (moved := (changed.lower != noise.lower) | (changed.upper != noise.upper)).any():
                raise ModelError(
                    f"The noise bounds of '{self._observed_name(moved)}' depend on the free "
                    f"variable '{name}'. Give them as numbers, or use noise=\"auto\"."
                )
            affected = changed.scale != noise.scale
            if (shifted := (changed.center != noise.center) & ~affected).any():
                raise ModelError(
                    f"'{name}' shifts the noise of '{self._observed_name(shifted)}'. Add it to the "
                    "mean instead, and give the noise a fixed location."
                )
            rows, in_noise[name] = rows | affected, affected.any()
        return rows & ~np.isnan(self.description.observed), self.layout.join(in_noise) > 0

    def _refuse(self, rows: Array, reason: str) -> None:
        if rows.any():
            raise unknown_noise_error(self._observed_name(rows), reason)

    def _observed_name(self, rows: Array) -> str:
        return next(name for name, part in self.description.rows.split(rows).items() if part.any())
