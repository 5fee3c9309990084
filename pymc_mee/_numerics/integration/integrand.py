"""A factor's share of φ as a function on the unit cube, checked to be finite and bounded."""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property, reduce
from itertools import batched
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pymc_mee._numerics.integration.climb import climb
from pymc_mee._numerics.integration.nodes import typical_multiples
from pymc_mee._numerics.laws.base import CubeMap
from pymc_mee._numerics.laws.cube_maps import FadedMap
from pymc_mee._numerics.problem import Curve, Factor
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.monitor import Monitor
from pymc_mee._utils.parallel import map_on
from pymc_mee._utils.threads import ahead_on_threads
from pymc_mee._utils.typing import Array, Label
from pymc_mee._utils.weights import largest

_CHUNK_VALUES = 2**20
# The points that outweigh a task's few milliseconds: of a curve that is called once for each, and
# at most of any other. Tasks are dealt by these counts, since the clock would change the rounding.
_CALLS_A_TASK, _POINTS_A_TASK = 32, 2048
_ALWAYS_SHARED, _MOST_TASKS = 256, 64  # points that make two tasks anyway; tasks of one batch
_INSET = 2.0**-46  # nodes stop this short of a face, where φ may be 0/0 or take a step
_NUDGE = 1e-8  # takes a point off a 0/0
_NO_MASS = -20.0  # a log density, 7 sds out in a Normal, below which φ may underflow or overflow
# Logs of |θ|ᵏ p₀ at an open end, against the bulk
_HAS_MOMENT = -8.0  # below it the cube holds all but some 1e-4 of that moment
_HEAVY = -45.0  # above it, for k = 1, the tail holds a share of the mean that may matter
# Across a pole, φ jumps far more between close points than between those further off.
_CLOSE, _AFAR, _BLOW_UP = 1e-10, 1e-6, 100.0
_LEAST_JUMP = 1e-3  # of φ's size; less is cancellation at a removable singularity
_BESIDE, _POINTED = 1e-9, 0.2  # at a pole, log |φ| falls by more than this within this distance
# Over these distances from a face, the steps of a logarithm's cube grow less than a pole's.
_GAPS, _POWER = (1e-4, 1e-8, 1e-12), 3.0
# The cube ends at the last of these distances from a pole at which φ can still be balanced: where
# it is within this multiple of its size at the first.
_APPROACH, _BALANCED = np.geomspace(0.5, 3e-7, 32), 1e10
_DWARFED = 20.0  # a top this far below the highest, in log |φ|, may be rounding
_FLAT = 1e-6  # a median variation below this share of the upper quartile counts as none
_BEND = 2e-3  # of each axis: enough to miss a 0/0, too little to cost a rule its order
_PILOT, _SMALL_PILOT, _COSTLY = 256, 64, 4096  # points; the latter where each yields so many values
_CROSSINGS, _HALVINGS = 12, 44  # changes of sign that are examined, each located to 1e-13
CLIMBS = 6  # from the best points, in case the very best lies on a lesser peak
_LEVEL, _FIRST_STEP, _MOST_STEPS = 1e-2, 0.02, 60  # of a climb on log |φ|, enough to near a pole


class Patch(NamedTuple):
    """φ on some points."""

    cube: Array
    unit: Array
    values: Array
    log_prior: Array
    curves: Array  # (N, 1 + len(affine), len(rows))


class Integrand:
    """Evaluates a factor on the cube, in chunks.

    Each axis is bent a little and differently, so that regular grids miss the points where an
    expression is 0/0, such as a box's centre or its diagonal.

    The cube is laid over `bounds`, in the coordinates of the cube map, which are called `unit`.
    These are 0 and 1 unless a tilt has needed more of an unbounded prior's tails.
    """

    def __init__(self, curve: Curve, factor: Factor, row_label: Label) -> None:
        self.factor, self.cube_map = factor, factor.cube_map
        self.parameter_label, self._row_label = curve.parameter_label, row_label
        # A missing observation may lack its predictors too.
        known = np.isfinite(curve.baseline[factor.rows])
        self._known = slice(None) if known.all() else known
        self.rows = factor.rows[known]
        self.baseline = curve.baseline[self.rows]
        self._evaluate, self.packing = factor.packed or factor.evaluate, factor.packing
        if self.packing is not None:
            self.packing = replace(self.packing, owners=self.packing.owners[:, known])
        self.importance = np.maximum(typical_multiples(factor.law, self.packing), 1e-300)
        self.continuous = self.cube_map.levels == 0
        # The open ends that stand for a face on which φ is infinite, and those with a pole
        self.singular = self.poles = np.zeros_like(self.cube_map.open_ends)
        if isinstance(self.cube_map, FadedMap):
            self.singular, self.poles = self.cube_map.fading, self.cube_map.steep
        self._odd = 0.3 + (np.arange(1, self.cube_map.dimension + 1) * (5**0.5 - 1) / 2) % 1
        self.bounds, self.widenings = np.tile([0.0, 1.0], (self.cube_map.dimension, 1)), 0

    def within(self, bounds: Array) -> "Integrand":
        """Return the same factor with the cube laid over other bounds."""
        twin = copy.copy(self)
        twin.bounds = bounds
        return twin

    def widened(self, growth: Array) -> "Integrand":
        """Return the same with each face's distance from the centre multiplied by `growth`."""
        twin = self.within(self.bounds + [-0.5, 0.5] * (growth - 1) * np.diff(self.bounds))
        twin.widenings += 1
        return twin

    def lean(self) -> "Integrand":
        """Return the same, which may leave c out of its curves if the factor is proportional."""
        if not (self.factor.proportional and hasattr(self._evaluate, "shapes")):
            return self
        twin = copy.copy(self)
        twin._evaluate, twin._calls_by_point = self._evaluate.shapes, self._calls_by_point
        return twin

    def to_unit(self, cube: Array) -> Array:
        lower, upper = self.bounds.T
        return lower + cube * (upper - lower)

    @property
    def cost(self) -> int:
        """The number of values that one point yields."""
        return len(self.importance) * max(len(self.rows), 1)

    @property
    def names(self) -> str:
        names = [self.parameter_label(int(index)) for index in self.factor.nonlinear[:6]]
        return ", ".join(names) + (", ..." if len(self.factor.nonlinear) > 6 else "")

    def patches(
        self,
        cube: Array,
        executor: Executor | None = None,
        then: Callable[[Patch], Any] = lambda patch: patch,
    ) -> Iterator[Any]:
        """Yield φ on runs of the points, or what `then` makes of each, perhaps on a thread."""
        # Even with many rows, enough points go together for the basis to be read efficiently.
        length = max(_CHUNK_VALUES // self.cost, min(16, 16 * _CHUNK_VALUES // self.cost), 1)
        chunks = np.array_split(cube, -(-len(cube) // length))
        tasks = 0 if executor is None else self._tasks_for(len(cube))
        if not tasks:
            # A user's own function may not bear two calls at once.
            spread = map if len(chunks) == 1 or self._calls_by_point else ahead_on_threads
            return spread(lambda chunk: then(self._patch(chunk)), chunks)
        # The pieces are joined into the same patches again. None is a single point, as BLAS rounds
        # a product with a vector in another way.
        each = max(min(-(-tasks // len(chunks)), len(chunks[-1]) // 2), 1)
        pieces = (piece for chunk in chunks for piece in np.array_split(chunk, each))
        done = batched(map_on(self._patch, pieces, executor), each)
        return (then(Patch(*map(np.concatenate, zip(*parts, strict=True)))) for parts in done)

    def _tasks_for(self, count: int) -> int:
        """Return how many tasks some points are worth, or 0 if they are quicker done here."""
        most = _CALLS_A_TASK if self._calls_by_point else _POINTS_A_TASK
        tasks = min(count // min(max(_CHUNK_VALUES // self.cost, 1), most), _MOST_TASKS)
        return max(tasks, 2) if tasks > 1 or count >= _ALWAYS_SHARED else 0

    @cached_property
    def _calls_by_point(self) -> bool:
        with Monitor() as probe:
            self.on_cube(prior_points(self.cube_map, 1))
        return probe.calls > 0

    def on_cube(self, unit: Array) -> tuple[Array, Array, Array]:
        """Return parameters, log prior density and φ at points of the cube map, unchecked."""
        values, log_prior = self.cube_map(unit)
        return values, log_prior, self._evaluate(values)[:, :, self._known]

    def rounding(self, values: Array) -> Array:
        """Return a draw of the error that floating point puts in φ, at some parameters."""
        if self.factor.rounding is None:
            return np.zeros((len(values), len(self.importance), len(self.rows)))
        return self.factor.rounding(values)[:, :, self._known]

    def _bent(self, cube: Array) -> tuple[Array, Array]:
        """Return the cube map's points, and the log of the map's Jacobian."""
        bend = _BEND * self._odd * self.continuous
        inside = np.clip(cube, _INSET * self._odd, 1 - _INSET * self._odd)
        stretch = np.log(reduce(np.multiply, (1 + bend - 2 * bend * inside).T))
        bent = inside + bend * inside * (1 - inside)
        return self.to_unit(bent), stretch + np.log(np.diff(self.bounds)).sum()

    def log_prior(self, cube: Array) -> Array:
        """Return the prior's log density on the cube."""
        unit, stretch = self._bent(cube)
        return self.cube_map(unit)[1] + stretch

    def _patch(self, cube: Array) -> Patch:
        unit, stretch = self._bent(cube)
        values, log_prior, curves = self.on_cube(unit)
        if not np.isfinite(curves.sum()):
            curves = curves.copy()
            if self.cube_map.open_ends.any():  # `Tails` checks that no tilt needs these points
                lost = ~np.isfinite(curves).all(axis=(1, 2)) & (log_prior < _NO_MASS)
                log_prior = np.where(lost, -np.inf, log_prior)
            curves[log_prior == -np.inf] = 0
            broken = np.flatnonzero(~np.isfinite(curves).all(axis=(1, 2)))
            if broken.size:
                self._require(~np.isinf(curves[broken]), values[broken], "infinite")
                unit[broken] += _NUDGE * self._odd * np.where(unit[broken] < 0.5, 1, -1)
                values[broken], _, curves[broken] = self.on_cube(unit[broken])
                self._require(np.isfinite(curves[broken]), values[broken], "not a number")
        return Patch(cube, unit, values, log_prior + stretch, curves)

    def pilot(self, count: int | None = None) -> Array:
        """Return a few points of the cube, spread as the prior."""
        unit = prior_points(
            self.cube_map, count or (_PILOT if self.cost < _COSTLY else _SMALL_PILOT)
        )
        lower, upper = self.bounds.T
        return (unit - lower) / (upper - lower)

    @cached_property
    def _moment_densities(self) -> Array:
        """The log of |θ|ᵏ p₀ at each open end, against the bulk: (k, axis, end, parameter)."""
        cube_map, base = self.cube_map, prior_points(self.cube_map, 1)[0]
        logs = np.full((2, cube_map.dimension, 2, cube_map.size), -np.inf)
        for axis, end in np.argwhere(cube_map.open_ends & ~self.singular):
            at_end = np.where(np.arange(len(base)) == axis, end, base)
            values, log_prior = cube_map(np.vstack([base, at_end]))
            log_distance = np.log1p(np.abs(values[1] - values[0]) / cube_map.scale)
            logs[:, axis, end] = log_prior[1] - log_prior[0] + np.outer([1, 2], log_distance)
        return logs

    @cached_property
    def moments(self) -> Array:
        """How many of its first two moments each parameter's prior has within the cube map."""
        return (self._moment_densities < _HAS_MOMENT).all(axis=(1, 2)).sum(axis=0)

    @property
    def heavy_ends(self) -> Array:
        """Flag the open ends whose far tails hold a part of some parameter's mean."""
        return (self._moment_densities[0][..., self.moments > 0] > _HEAVY).any(axis=-1)

    def extent(self) -> Array:
        """Return `Term.extent` over most of the prior, whatever φ does in a corner."""
        curves = np.concatenate(
            [patch.curves for patch in self.patches(self.pilot()[:_SMALL_PILOT])]
        )
        scale = self.factor.law.scale
        scale = scale[:, None] if self.packing is None else self.packing.spread(scale)
        swing = np.einsum("nmr,mr->nr", np.abs(curves[:, 1:]), scale)
        level = curves[:, 0]
        sizes = np.abs(level - np.median(level, axis=0)) + swing
        middle, typical, peak = np.quantile(sizes, [0.5, 0.75, 1], axis=0, method="nearest")
        # A row that is constant except in one spot is measured by that spot.
        spread = np.where(middle > _FLAT * typical, typical, peak)
        return np.array([spread, (level - swing).min(axis=0), (level + swing).max(axis=0)])

    def require_no_crossing(self, unit: Array) -> None:
        """Refuse a pole where a denominator changes sign, however small beside the rest of φ."""
        if (branch := self.factor.branch) is None or not self.continuous.all():
            return

        def side(cube: Array) -> Array:
            return branch(self.cube_map(self._bent(cube)[0])[0])

        points = np.vstack([self.pilot(), np.round(self.pilot()[:32])])
        sides = side(points)
        pairs = np.flatnonzero(sides[1:] != sides[:-1])
        if not pairs.size:
            return
        pairs = pairs[:: 1 + len(pairs) // _CROSSINGS]
        near, span = points[pairs], points[pairs + 1] - points[pairs]
        for halvings in range(1, _HALVINGS + 1):
            ahead = near + span / 2**halvings
            near = np.where((side(ahead) == sides[pairs])[:, None], ahead, near)

        def jump(distance: float) -> Array:
            after, before = (self._patch(near + s * distance * span).curves for s in (1, -1))
            return self.sizes(after - before, unit)

        size = self.sizes(self._patch(near + _AFAR * span).curves, unit)
        poles = np.flatnonzero(jump(_CLOSE) > _BLOW_UP * jump(_AFAR) + _LEAST_JUMP * (1 + size))
        if poles.size:
            self._refuse_pole(near[poles[0]] + _CLOSE * span[poles[0]], unit)

    def _refuse_pole(self, point: Array, unit: Array) -> NoReturn:
        patch = self._patch(point[None])
        row = np.abs(patch.curves[0] * self.importance[:, None] / unit).max(axis=0).argmax()
        self.refuse(int(row), patch.values[0], "unbounded")

    def require_bounded(self, starts: Array, unit: Array) -> float:
        """Climb |φ| / unit from the best of `starts`, refuse a pole, and return the top height."""

        def log_size(cube: Array) -> Array:
            sizes = [self.sizes(patch.curves, unit) for patch in self.patches(cube)]
            return np.log(np.concatenate(sizes) + 1e-300)

        starts = starts[largest(log_size(starts), CLIMBS)]
        step = _FIRST_STEP * self.continuous
        tops, heights = climb(log_size, starts, flat=_LEVEL, step=step, most_steps=_MOST_STEPS)
        # A bounded φ is level around its top, at least on one side.
        offsets = _BESIDE * self._odd * self.continuous * np.array([[1], [-1]])
        around = 1 - np.abs(1 - np.abs(tops[:, None] + offsets))
        beside = log_size(around.reshape(-1, tops.shape[1])).reshape(-1, 2).max(axis=1)
        poles = np.flatnonzero((heights > beside + _POINTED) & (heights > heights.max() - _DWARFED))
        if poles.size:
            self._refuse_pole(tops[poles[0]], unit)
        return float(np.exp(heights.max()))

    def sizes(self, curves: Array, unit: Array) -> Array:
        """Return the length of φ at each point, in the given units."""
        scaled = curves / unit
        return np.sqrt(np.einsum("nmr,nmr->nm", scaled, scaled) @ self.importance**2)

    def _require(self, good: Array, values: Array, fault: str) -> None:
        if not good.all():
            point, _, row = np.argwhere(~good)[0]
            self.refuse(int(row), values[point], fault)

    def describe(self, values: Array) -> str:
        """Write a point as "a = 1, b = 2"."""
        return ", ".join(
            f"{self.parameter_label(int(index))} = {value:.6g}"
            for index, value in zip(self.factor.nonlinear, values, strict=True)
        )

    def refuse(self, row: int, values: Array, fault: str) -> NoReturn:
        where = self.describe(values)
        remedy = (
            "Give the parameters physical bounds (pm.Uniform or pm.Truncated)"
            if (self.cube_map.open_ends & ~self.singular).any()
            else "Narrow the bounds"
        )
        raise ModelError(
            f"The mean of {self._row_label(int(self.rows[row]))} is {fault} at {where}. It must be "
            f"finite and bounded wherever the priors allow. {remedy} to leave that point out, or "
            "rewrite the model so that no denominator crosses zero and no logarithm, root or "
            "exponential leaves its range."
        )


@np.errstate(all="ignore")
def opened_where_infinite(cube_map: CubeMap, curve: Callable[[Array], Array]) -> CubeMap:
    """Open each face on which φ is infinite, so that `Tails` checks the tilt there."""
    axes, ends = np.nonzero(~cube_map.open_ends & (cube_map.levels == 0)[:, None])
    if not axes.size:
        return cube_map
    unit = np.tile(prior_points(cube_map, 1), (len(axes), 1))
    unit[np.arange(len(axes)), axes] = ends
    values, log_prior = cube_map(unit)
    singular = np.zeros_like(cube_map.open_ends)
    singular[axes, ends] = np.isinf(curve(values)).any(axis=(1, 2)) & (log_prior > -np.inf)
    if not singular.any():
        return cube_map
    gaps, distances = np.zeros(singular.shape), np.append(_GAPS, _APPROACH)
    for axis, end in np.argwhere(singular):
        unit = np.tile(prior_points(cube_map, 1), (len(distances), 1))
        unit[:, axis] = np.abs(end - distances)
        close, approach = np.split(curve(cube_map(unit)[0]), [len(_GAPS)])
        outer, inner = np.abs(np.diff(close, axis=0)).max(axis=(1, 2))
        if not inner < _POWER * outer:
            sizes = np.abs(approach).max(axis=(1, 2))
            gaps[axis, end] = _APPROACH[sizes <= _BALANCED * sizes[:2].max()].min(initial=0.5)
    return FadedMap(cube_map, singular, gaps)


def prior_points(cube_map: CubeMap, count: int) -> Array:
    """Return fixed points of a cube map, spread evenly as its prior."""
    return cube_map.from_uniform(even_points(cube_map.dimension, count))


def even_points(dimension: int, count: int) -> Array:
    """Return fixed, evenly spread points of the unit cube, from a Kronecker sequence."""
    ratio = 2.0
    for _ in range(60):  # the generalised golden ratio, which solves x^(d+1) = x + 1
        ratio = (1 + ratio) ** (1 / (dimension + 1))
    steps = ratio ** -np.arange(1.0, dimension + 1)
    if dimension > 4:  # there the sequence fills pairs of axes too slowly
        return np.random.default_rng(0).random((count, dimension))
    points = 0.5 + np.arange(1, count + 1)[:, None] * steps
    return points - np.floor(points)
