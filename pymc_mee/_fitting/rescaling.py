"""How the scales change the noise and the curve, found by trying them.

A scale usually just stretches some of θ, by a power of its value. Then the curve at other scales
needs no new trace. `unit` holds the change in each coordinate that multiplies its spread by e.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from pymc_mee._fitting.scale_space import ScaleSpace
from pymc_mee._graphs.traversal import sources
from pymc_mee._model.description import Description
from pymc_mee._model.stretches import NEAR_ZERO, Bulk, agrees, column_ratios, finite_part
from pymc_mee._numerics.laws import Law
from pymc_mee._numerics.problem import Curve, Factor
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array, Matrix

_POWER_LAW = 1e-7  # the largest error in a log spread at which it still counts as linear
_MOST_SECANTS = 12  # steps towards a wanted spread; a power law needs one
_NEAR = 0.1  # a log spread this close to the wanted one will do
_STEP = 1e-3  # in the log spread, of the difference that gives its slope
_FAR = 8.0  # in the log spread: where a power law is put to the test
_ROUNDING = 1e-12  # a relative change in an sd that is none, as when only a correlation moves
_PROBE = 0.25  # in units: a step that shows what an entry changes
_LEAST_FAR = 0.7  # entries go unequal shares of that way, so that a ratio of two cannot hide
_UNITS_IN_RANGE = 4  # at least, so that a step of one unit stays inside a bounded prior
_RETREAT = 4  # divides a step that has left the spread undefined


class Rescaling:
    """The noise and the curve at any point of `space`. `start` makes all spreads ample."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.space = space = ScaleSpace(description)
        in_priors = sources(x.rv for x in description.latents.values())
        in_curve = sources(x.curve for x in description.observations.values())
        scales = description.scales
        self.in_priors = any(x.rv in in_priors for x in scales.values())
        self.in_curve = space.layout.join({k: x.rv in in_curve for k, x in scales.items()}) > 0
        if positive := [name for name in scales if self._vanishes_at_zero(name)]:
            self.space = space = ScaleSpace(description, positive)

        largest_unit = (space.upper - space.lower) / _UNITS_IN_RANGE
        self.unit = np.where(space.is_log, 1.0, np.minimum(largest_unit, 1))
        self._origin = origin = space.center
        self._steps = np.where(
            origin - space.lower > space.upper - origin, -_PROBE, _PROBE
        ) * np.minimum(self.unit, space.upper - space.lower)
        self.rows = self._find_noise_rows()
        self.in_noise = np.array([len(rows) > 0 for rows in self.rows])
        self.noisy_rows = np.zeros(description.rows.size, bool)
        self.noisy_rows[np.concatenate(self.rows)] = True
        self._powers = self._find_powers()
        self.start = self._ample_point()
        self._slopes: dict[tuple[int, float], float] = {}
        for entry in np.flatnonzero(~space.is_log).tolist():
            if slope := self.log_spread_slope(entry, self.start[entry]):
                self.unit[entry] = min(1 / slope, largest_unit[entry])
                self._slopes.clear()

    def may_bend(self, entry: int) -> bool:
        """Whether an entry has spreads whose logarithms may not be linear in its coordinate."""
        return self.in_noise[entry] or (entry in self._columns and self._powers is None)

    def noise(self, point: Array) -> Law:
        """Return the noise that is added to the curve. A likelihood has none."""
        return self.description.noise(self.space.scales(point), additive=True)

    def noise_sd(self, point: Array) -> Array:
        """Return the sd of each row's noise, or NaN where `point` gives no valid law."""
        try:
            return self.noise(point).scale
        except ModelError:
            return np.full(self.description.rows.size, np.nan)

    @cached_property
    def reference(self) -> Curve:
        """The curve at `start`."""
        return self.description.curve(self.space.scales(self.start))

    @cached_property
    def only_stretches(self) -> bool:
        """Whether the curve at any scales is `reference` with θ stretched by `ratio`."""
        if self.in_priors or not self.in_curve.any():
            return not self.in_priors
        other = np.clip(self.start + self._steps, self.space.lower, self.space.upper)
        if (ratio := self._ratio(other)) is None or self._start_ratio is None:
            return False
        traces = (self.description.trace_curve(self.space.scales(x)) for x in (self.start, other))
        theta = self._typical
        unchanged, guess = next(traces)(np.array([theta, theta * ratio / self._start_ratio]))
        return agrees(guess, next(traces)(theta[None])[0], unchanged)

    def ratio(self, point: Array) -> Array:
        """Return the stretch of each entry of θ since `start`, given `only_stretches`."""
        if not self.in_curve.any():
            return np.ones(self.description.parameters.size)
        if (ratio := self._ratio(point)) is None:
            raise ModelError("The scales have left the range in which the curve is finite.")
        return ratio / self._start_ratio

    def curve(self, point: Array) -> Curve:
        if not self.only_stretches:
            return self.description.curve(self.space.scales(point))
        return stretch(self.reference, self.ratio(point)) if self.in_curve.any() else self.reference

    def with_noise(self, point: Array, wanted: Array) -> Array:
        """Move the noise's scales towards the sds `wanted`, as far as they go."""
        for entry in np.flatnonzero(self.in_noise).tolist():
            point = self._aimed(point, entry, partial(self._noise_excess, entry, wanted))
        return point

    def observed_name(self, rows: Array) -> str:
        """Return the first observed variable that has any of the `rows`."""
        return next(name for name, part in self.description.rows.split(rows).items() if part.any())

    @cached_property
    def _typical(self) -> Array:
        description, rng = self.description, np.random.default_rng(0)
        givens = description.givens(self.space.scales(self.space.center))
        latents = description.latents.items()
        return description.parameters.join({k: Bulk(x, givens).typical(rng) for k, x in latents})

    def _design(self, point: Array) -> Matrix:
        """Return ∂φ/∂θ where the random effects are next to zero."""
        traced = self.description.trace_curve(self.space.scales(point))
        self._is_affine = traced.is_affine
        if traced.is_affine:
            return finite_part(traced.jacobian(np.zeros(traced.n_parameters)))
        shrink = np.where(self.description.random_effects, NEAR_ZERO, 1)
        return finite_part(traced.jacobian(shrink * self._typical))

    @cached_property
    def _origin_design(self) -> Matrix:
        return self._design(self._origin)

    @cached_property
    def _start_ratio(self) -> Array | None:
        return self._ratio(self.start)

    def _ratio(self, point: Array) -> Array | None:
        """Return the stretch since the origin, or None if the columns change in other ways."""
        if self._powers is not None:
            return np.exp((point - self._origin) @ self._powers)
        return self._traced_ratio(point)

    def _traced_ratio(self, point: Array) -> Array | None:
        ratio = column_ratios(self._origin_design, self._design(point))
        return ratio if ratio is not None and np.all(ratio > 0) else None

    def _vanishes_at_zero(self, name: str) -> bool:
        """Whether a variable that may be negative is a spread itself, as in Normal(0, Normal())."""
        scale, space = self.description.scales[name], self.space
        if not np.all((scale.lower < 0) & (scale.upper > 0)):
            return False
        span, usual = space.layout.slices[name], space.center.copy()
        usual[~space.is_log] = np.abs(usual[~space.is_log])
        zero = usual.copy()
        zero[span] = 0
        if np.any((self.noise_sd(usual) > 0) & ~(self.noise_sd(zero) > 0)):
            return True
        if scale.rv not in sources(self.description.spreads.values()):
            return False
        before, after = (abs(self._design(x)).sum(axis=0) for x in (usual, zero))
        return bool(np.any((before > 0) & (after == 0)))

    def _find_noise_rows(self) -> list[Array]:
        """Return the observed rows whose noise each entry sets."""
        noise, found = self.noise(self._origin), []
        for entry, step in enumerate(self._steps):
            changed = self.noise(self.space.moved(self._origin, entry, step))
            name = next(k for k, span in self.space.layout.slices.items() if entry < span.stop)
            if (moved := (changed.lower != noise.lower) | (changed.upper != noise.upper)).any():
                raise ModelError(
                    f"The noise bounds of '{self.observed_name(moved)}' depend on the free "
                    f"variable '{name}'. Give them as numbers, or use noise=\"auto\"."
                )
            affected = np.abs(changed.scale - noise.scale) > _ROUNDING * noise.scale
            if (shifted := (changed.center != noise.center) & ~affected).any():
                raise ModelError(
                    f"'{name}' shifts the noise of '{self.observed_name(shifted)}'. Add it to the "
                    "mean instead, and give the noise a fixed location."
                )
            found.append(np.flatnonzero(affected & ~np.isnan(self.description.observed)))
        return found

    def _find_powers(self) -> Array | None:
        """Return the slopes of the log stretches in the coordinates, if they are constant."""
        self._columns: dict[int, Array] = {}  # of θ, for each entry that only stretches them
        powers = np.zeros((len(self._steps), self.description.parameters.size))
        for entry in np.flatnonzero(self.in_curve).tolist():
            step = self._steps[entry]
            ratio = self._traced_ratio(self.space.moved(self._origin, entry, step))
            if ratio is not None:
                self._columns[entry] = np.flatnonzero(np.abs(ratio - 1) > _POWER_LAW * abs(step))
                powers[entry, self._columns[entry]] = np.log(ratio[self._columns[entry]]) / step
        if len(self._columns) < self.in_curve.sum():
            return None
        # A floor under a spread shows only where it is small, and softplus where it is large.
        for side in (-1, 1) if self._columns else ():
            shares = np.linspace(_LEAST_FAR, 1, len(powers))
            far = self._origin + side * _FAR * shares * self.unit
            far = np.clip(far, self.space.lower, self.space.upper)
            ratio = self._traced_ratio(far)
            if (
                ratio is None
                or np.abs(np.log(ratio) - (far - self._origin) @ powers).max() > _POWER_LAW
            ):
                return None
        return powers

    def _ample_point(self) -> Array:
        """Let each scale alone explain the data's variation, so as to start in their units."""
        description, point = self.description, self._origin
        observed = description.rows.split(description.observed)
        for name in description.likelihoods:  # in the units of the curve
            law = description.noise_of(name, self.space.scales(point))
            observed[name] = law.center[~np.isnan(observed[name].ravel())]
        variation = description.rows.join({k: _variation(x) for k, x in observed.items()})
        for entry in self._columns:
            ample = self._aimed(point, entry, partial(self._effect_excess, entry, variation))
            # The slopes of a curve may be far from those of the fit, and ample may overflow it.
            if self._is_affine or self._effect_excess(entry, variation, point) > 0:
                point = ample
        return self.with_noise(point, variation)

    def _noise_excess(self, entry: int, wanted: Array, point: Array) -> float:
        rows = self.rows[entry]
        return float(np.mean(np.log(self.noise_sd(point)[rows] / wanted[rows])))

    def _effect_excess(self, entry: int, wanted: Array, point: Array) -> float:
        columns, ratio = self._columns[entry], self._ratio(point)
        if ratio is None or not len(columns):
            return np.nan
        variance = self._origin_design[:, columns] ** 2 @ (ratio * self._typical)[columns] ** 2
        return float(np.log(np.mean((variance / wanted**2)[variance > 0])) / 2)

    def _aimed(self, point: Array, entry: int, excess: Callable[[Array], float]) -> Array:
        """Move one entry to where `excess`, a log spread, is about zero, by the secant method."""
        gap = excess(point)
        step = self._steps[entry]
        for _ in range(_MOST_SECANTS):
            if not abs(gap) > _NEAR:
                break
            trial = self.space.moved(point, entry, step)
            if trial[entry] == point[entry]:
                trial = self.space.moved(point, entry, -step)
            there = excess(trial)
            if not np.isfinite(there):
                step /= _RETREAT
                continue
            slope = (there - gap) / (trial[entry] - point[entry])
            if abs(there) < abs(gap):
                point, gap = trial, there
            if not abs(slope) * max(self.unit[entry], abs(point[entry])) > _NEAR:
                break  # the spread has levelled off
            step = -gap / slope
        return point

    def log_spread_slope(self, entry: int, coordinate: float) -> float:
        """Return how fast the logs of an entry's spreads change, with the others at `start`."""
        if (entry, coordinate) not in self._slopes:
            point, step = self.start.copy(), _STEP * self.unit[entry]
            point[entry] = coordinate
            ends = [self.space.moved(point, entry, x) for x in (-step, step)]
            spreads: list[list[Array]] = [[np.zeros(0)], [np.zeros(0)]]
            for end, own in zip(ends, spreads, strict=True):
                if self.in_noise[entry]:
                    own.append(self.noise_sd(end)[self.rows[entry]])
                elif entry in self._columns:
                    ratio = self._ratio(end)
                    own.append(np.nan * end[:1] if ratio is None else ratio[self._columns[entry]])
            change = np.log(np.concatenate(spreads[1]) / np.concatenate(spreads[0]))
            size = np.sqrt(np.mean(change**2)) if len(change) else 0.0
            self._slopes[entry, coordinate] = np.nan_to_num(size / (ends[1] - ends[0])[entry])
        return self._slopes[entry, coordinate]


def _variation(values: Array) -> float:
    """Return the sd of some observations; failing that, their size."""
    values = values[~np.isnan(values)]
    return float(values.std() or np.abs(values).max() or 1.0) if len(values) else 1.0


def stretch(curve: Curve, ratio: Array) -> Curve:
    """Return the curve θ ↦ φ(ratio · θ) under the same priors."""
    linear = curve.linear
    own = ratio[linear.parameters]
    if sparse.issparse(linear.design):
        design = (linear.design @ sparse.diags_array(own)).tocsr()
    else:
        design = linear.design * own
    return replace(
        curve,
        baseline=curve.baseline + linear.design @ ((own - 1) * linear.law.center),
        linear=replace(linear, design=design),
        factors=tuple(_stretched_factor(factor, ratio) for factor in curve.factors),
    )


def _stretched_factor(factor: Factor, ratio: Array) -> Factor:
    stretched = partial(_stretched, factor, ratio)
    return replace(
        factor,
        evaluate=partial(stretched, factor.evaluate, None),
        packed=factor.packed and partial(stretched, factor.packed, factor.packing),
        rounding=factor.rounding and partial(stretched, factor.rounding, factor.packing),
    )


def _stretched(
    factor: Factor,
    ratio: Array,
    evaluate: Callable[[Array], Array],
    packing: Packing | None,
    values: Array,
) -> Array:
    terms, own = np.array(evaluate(values * ratio[factor.nonlinear])), ratio[factor.affine]
    both = np.array([own, (own - 1) * factor.law.center])
    own, shift = both[..., None] if packing is None else packing.spread(both)
    with np.errstate(all="ignore"):
        terms[:, 0] += (shift * terms[:, 1:]).sum(axis=1)
        terms[:, 1:] *= own
    return terms
