"""The curve nearest to E[φ] within one independent block, as a problem of least squares."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from pymc_mee._fitting.axes import CurveAxes, FactorAxes, Straight
from pymc_mee._fitting.least_squares import LeastSquares
from pymc_mee._numerics.integration.batch import Batch, OnRows
from pymc_mee._numerics.integration.integrand import even_points
from pymc_mee._numerics.laws.classes import Choices, Stages
from pymc_mee._numerics.laws.expansion import Expansion, expansions
from pymc_mee._numerics.laws.links import Loss
from pymc_mee._numerics.laws.outcomes import Amounts, Counts, Linked, Trials
from pymc_mee._numerics.problem import Curve, Factor, Linear
from pymc_mee._numerics.solver import Ensemble, Solution
from pymc_mee._numerics.solver.blocks import Block
from pymc_mee._utils.matrices import best_storage
from pymc_mee._utils.typing import Array

_TIE_BREAK = 1e-9  # of the signal: a pull to the ensemble's centre, just above rounding
_STIFFNESS = (1e2, 1e4)  # of restrictions, raised in turn from 1
_VALLEY = 0.05  # in spreads: a step this long that gains so little runs along a valley
_EASING = (1e3, 30.0)  # of the noise, lowered in turn to 1
_TOLERANCE = 1e-13  # the relative gain at which the last descent stops
_AT_BOUND = 1e-6  # in units of the ensemble's spread
_LEAST_SPREAD = 1e-4  # on the cube
_MOST_CANDIDATES = 512
_SAMPLE = 16  # candidates on which the curve's variation is measured


class _EnsembleAxes(FactorAxes):
    """The cubes of a batch, each measured from the centre of P* in units of its spread."""

    def __init__(self, batch: Batch, ensemble: Ensemble, indices: Array) -> None:
        self._cube_map = batch.cube_map
        self._ends = np.array([ensemble.unit_bounds(at) for at in indices]).transpose(2, 0, 1)
        ranks = (np.arange(_MOST_CANDIDATES // 2) + 0.5) / (_MOST_CANDIDATES // 2)
        moments, seeds = [], []
        for nodes in map(ensemble.nodes, indices):
            unit, probability = nodes.unit, nodes.probability
            moments.append((mean := probability @ unit, probability @ (unit - mean) ** 2))
            seeds.append(unit[probability.cumsum().searchsorted(ranks)])
        means, variances = np.swapaxes(moments, 0, 1)
        self._spread = np.maximum(np.sqrt(variances), _LEAST_SPREAD)
        self._center, self._seeds = self._on_levels(means), np.stack(seeds, axis=1)
        affine = Straight(batch.law, ensemble.mean[batch.affine])
        super().__init__(batch, affine, *(self._ends - self._center) / self._spread)
        self.zero = -self.sizes(batch, np.zeros(means.shape))
        self.strides = np.where(self.is_continuous, 0, 1 / (batch.cube_map.levels * self._spread))

    def _on_levels(self, unit: Array) -> Array:
        """Move each discrete coordinate to the middle of its step."""
        levels = self._cube_map.levels
        if not levels.any():
            return unit
        return np.where(
            levels, (np.minimum(np.floor(unit * levels), levels - 1) + 0.5) / levels, unit
        )

    def to_cube(self, points: Array) -> Array:
        return np.minimum(
            np.maximum(self._center + self._spread * points, self._ends[0]), self._ends[1]
        )

    def from_cube(self, unit: Array) -> Array:
        return (np.clip(self._on_levels(unit), *self._ends) - self._center) / self._spread

    def values(self, batch: Batch, points: Array) -> tuple[Array, Array]:
        values, log_density = self._cube_map(self.to_cube(points).reshape(-1, self.dimension))
        shape = points.shape[:2]
        return values.reshape(*shape, -1), log_density.reshape(shape) == -np.inf

    def from_uniform(self, uniform: Array) -> Array:
        return self.from_cube(self._cube_map.from_uniform(uniform)[:, None])

    def candidates(self, here: Array, moving: Array, most: int) -> Array:
        """Half are spread as P*, and half as the prior."""
        half = min(most, _MOST_CANDIDATES) // 2
        seeds = self._seeds[np.arange(half) * len(self._seeds) // half]
        # Each member's distinct seeds come first, and its repeats fill up to the others' number.
        repeats = np.insert((seeds[1:] == seeds[:-1]).all(axis=2), 0, False, axis=0)
        order = np.argsort(repeats, axis=0, kind="stable")[: half - repeats.sum(axis=0).min()]
        wide = self.from_uniform(even_points(self.dimension, half))
        return np.concatenate([self.from_cube(seeds[order, np.arange(len(here))]), wide])


class Projection:
    """Least squares between a block's curve and its E[φ], in noise units.

    A restriction has no noise, so it outweighs every noisy row. A slack inequality counts only
    where the curve breaks it. Under a likelihood, twice the KL divergence replaces the square.
    """

    def __init__(self, solution: Solution, block: Block) -> None:
        problem, rows = solution.problem, block.rows
        self.curve = curve = _within(problem.curve, block)
        linear = Straight(curve.linear.law, solution.mean[curve.linear.parameters])
        self.axes = CurveAxes(
            curve,
            linear,
            lambda batch, at: _EnsembleAxes(batch, solution.ensemble, block.factors[at]),
        )

        noise, self.target = problem.noise.take(rows), solution.fitted[rows]
        self.hard = hard = noise.scale == 0
        self.slack = hard & (noise.lower < noise.upper) & (solution.multipliers[rows] == 0)
        self.floor = np.where(self.slack, problem.observed[rows] - noise.upper, self.target)
        self.ceiling = np.where(self.slack, problem.observed[rows] - noise.lower, self.target)

        variation, weights = self._variation(), problem.weights[rows]
        self.weights = weights / weights.mean()
        self.sd = np.where(hard, np.inf, noise.scale / np.sqrt(self.weights))
        self.divergences = [(at, _divergence(law)) for at, law in expansions(noise)]
        signal = np.linalg.norm(variation / self.sd) or 1.0
        self.sd[hard] = np.where(variation > 0, variation, np.inf)[hard] / signal
        self.pull = np.sqrt(_TIE_BREAK * np.clip(signal, 1, 1e7)) * min(signal, 1)

    def _variation(self) -> Array:
        """Return how much each row typically varies."""
        variation = abs(self.axes.linear.standardized(self.curve.linear.design)).sum(axis=1)
        for batch, axes, _ in self.axes.each(self.curve):
            center = np.zeros((len(batch), axes.dimension))
            terms = axes.terms(batch, axes.candidates(center, center == 0, _SAMPLE))
            finite = np.isfinite(terms).all(axis=(2, 3))
            counts = finite.sum(axis=0)
            middle = (finite.cumsum(axis=0) > counts // 2).argmax(axis=0)
            terms[:, :, 0] -= terms[middle, np.arange(len(batch)), 0]
            sizes = np.abs(terms).sum(axis=2).sum(axis=0, where=finite[..., None])
            batch.add(variation, sizes / np.maximum(counts, 1)[:, None])
        return variation

    def _problem(self, stiffness: float, easing: float = 1.0) -> LeastSquares:
        # Narrowing the noise by `pull` leaves the penalty on w only the weight to break ties.
        sd = easing * self.pull * self.sd / np.where(self.hard, stiffness, 1)

        def loss(values: Array) -> tuple[Array, Array, Array]:
            residuals = np.clip(values, self.floor, self.ceiling) - values
            weights = ~(self.slack & (residuals == 0)) / sd**2
            costs = weights * residuals**2
            for rows, divergence in self.divergences:
                share = self.weights[rows] / (easing * self.pull) ** 2
                for at, curve in enumerate(values[:, rows]):
                    value, slope, curvature = divergence(curve)
                    costs[at, rows], weights[at, rows] = 2 * share * value, share * curvature
                    residuals[at, rows] = -slope / curvature
            return costs, residuals, weights

        return LeastSquares(
            self.curve, self.axes, self.target, np.where(self.slack, np.inf, sd), loss
        )

    def search(self, places: Sequence[Array] = ()) -> Array:
        """Return the coordinates of the nearest curve, from `places` if each factor has one."""
        problem, point = self._problem(1), np.zeros(len(self.axes.lower))
        if len(places) == len(self.curve.factors):
            for axes, members, own in self._cubes():
                point[own] = axes.from_cube(np.array([places[at] for at in members]))
            point = problem.resume(point)
        else:
            # A curve further from E[φ] than the noise is wrong, or only a local minimum.
            point = problem.explore(point, point == 0, len(self.sd) / self.pull**2)
        if problem.reach(point) > _VALLEY:
            # Steps along a curved valley are short unless its walls are low.
            eased = point[None]
            for easing in _EASING:
                eased = self._problem(1, easing).descend(eased)[0]
            points, costs = problem.descend(np.vstack([eased, point]))
            point = points[costs.argmin()]
        for stiffness in _STIFFNESS if self.hard.any() and not self.hard.all() else ():
            point = problem.descend(point[None])[0][0]
            problem = self._problem(stiffness)
            point = problem.resume(point)
        return problem.descend(point[None], _TOLERANCE)[0][0]

    def _cubes(self) -> Iterator[tuple[_EnsembleAxes, list[int], Array]]:
        """Yield each batch's axes, its members, and the places of their nonlinear coordinates."""
        every = zip(self.axes.factors, self.axes.members, self.axes.spans, strict=True)
        for axes, members, span in every:
            yield cast(_EnsembleAxes, axes), members, span[:, : axes.dimension]

    def places(self, point: Array) -> list[Array]:
        """Return where each factor lies on its cube."""
        places: dict[int, Array] = {}
        for axes, members, own in self._cubes():
            places.update(zip(members, axes.to_cube(point[own]), strict=True))
        return [places[at] for at in range(len(places))]

    def at_bound(self, point: Array) -> Array:
        """Return the entries of θ that are at a bound, as far as the curve can tell."""
        room = np.minimum(point - self.axes.lower, self.axes.upper - point)
        held = self.axes.is_continuous & (room < _AT_BOUND)
        if held.any():
            [design] = self.axes.linearized(self.curve, point[None])[1]
            held &= np.sqrt((design * design).T @ (~self.slack / self.sd**2)) * room < 1
        return self.axes.parameters[held]


def _divergence(law: Expansion) -> Callable[[Array], Loss]:
    """Return the KL divergence from the outcomes' law at E[φ] to that at a curve.

    In an exponential family it is the loss of the expected outcome, less its least value. For
    the others, the excess of the observed loss over its tangent stands in.
    """
    outcome, point = law.outcome, law.point
    if isinstance(outcome, Counts | Trials | Amounts | Choices | Stages | Linked):
        outcome = outcome.observing(outcome.mean(point))
    least = Expansion(outcome, point).loss

    def divergence(curve: Array) -> Loss:
        value, slope, curvature = Expansion(outcome, curve).loss
        excess = value - least.value - least.slope * (curve - point)
        return Loss(excess, slope - least.slope, curvature)

    return divergence


def _within(curve: Curve, block: Block) -> Curve:
    """Return a block's terms on its rows alone. Parameters keep their place in θ."""

    def on_rows(factor: Factor) -> Factor:
        places = np.searchsorted(block.rows, factor.rows)
        kept = block.rows[np.minimum(places, len(block.rows) - 1)] == factor.rows
        if kept.all():
            return replace(factor, rows=places)
        packing, packed = factor.packing, factor.packed
        return replace(
            factor,
            rows=places[kept],
            evaluate=OnRows(factor.evaluate, kept),
            packing=packing and replace(packing, owners=packing.owners[:, kept]),
            packed=packed and OnRows(packed, kept),
        )

    whole, columns = curve.linear, block.columns
    design = (
        whole.design[block.rows][:, columns] if len(columns) else np.empty((len(block.rows), 0))
    )
    linear = Linear(whole.parameters[columns], whole.law.take(columns), best_storage(design))
    factors = tuple(on_rows(curve.factors[index]) for index in block.factors)
    return Curve(curve.baseline[block.rows], linear, factors, curve.parameter_label)
