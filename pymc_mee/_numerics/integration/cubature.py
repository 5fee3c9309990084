"""Adaptive cubature: cells of the unit cube, split where two rules disagree.

On each cell, the difference of a Lobatto and a Gauss rule estimates the error of ∫ f p₀ exp(−λ·φ),
for f = 1, θ, θ² and φ. The cells that hold most of it are split, along the axes that it
comes from. Probes check the log density between the nodes.
"""

from functools import cached_property

import numpy as np

from pymc_mee._numerics.integration.blame import blame_by_axis
from pymc_mee._numerics.integration.cells import Cells, is_partition, split_cells, worst_cells
from pymc_mee._numerics.integration.climb import climb
from pymc_mee._numerics.integration.integrator import ErrorTerms, Focus, Integrator, Resources
from pymc_mee._numerics.integration.nodes import Nodes, NodeStore
from pymc_mee._numerics.integration.rejection import Rejection, Sampler
from pymc_mee._numerics.integration.rules import Rule, rule_for
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.monitor import OverBudgetError
from pymc_mee._utils.threads import on_threads
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import largest

_ROUGH_ERROR = 0.03  # in sds, while λ is still moving
_COARSE = 0.3  # an error, in sds, at which the first nodes do not show the shape of φ
_OVERSHOT = 8.0  # new cells that raise log 𝒫 by this much show that λ must go back first
_SPIKE = np.log(0.1)  # of 𝒫: a cell whose rules differ by more is split in any case
_NARROWEST = 2.0**-48
_MOST_KEPT_PROBES = 256
_IRRELEVANT = 60.0  # a log density this far below the normaliser
_COVERAGE = 2.5  # root sums of squares of the cells' errors, added to their signed sum
_ERROR_IN_SDS = 4  # the error, in sds, that goes with an error of 1 in widths of the prior
_UNDERCUT = 0.9  # the share of a goal to aim at, so that a small move of λ does not undo it
_MISSED_SHARE = 0.25  # of the goal, that unseen mass in one cell may cost
_ROUGH_AXIS = 0.6  # an axis with this share of the most blame in its cell is split too
_BLAMED_NUMBERS = 2**20  # on the nodes of cells that are examined together
# In log density, for a probe against its cell
_ABOVE_NODES = 0.7  # twice the highest node is a surprise, whatever the interpolant says
_ROUGHNESSES = 10  # the interpolant is good to this many of its last coefficients
_RESOLVED = 3  # if that is more than this, it says nothing
_LEAST_SURPRISE, _ROUNDING = 1e-7, 1e-13  # absolute, and relative to λ·φ
_HOLLOW = 0.5  # an interpolant this far above its nodes shows a ridge between them
_SAMPLING_BIAS = 1e-4  # the mass that draws may misplace
_FIRST_CUTS = {1: 4, 2: 2}  # of each axis, by dimension; in more, one cell has nodes enough
_PART_WAY = 0.01  # of the error, or of its square if less: the goal while λ will move again
_NEARLY = 3.0  # times the goal, within which that is not worth another round
_DEEPEST = 1e4  # below a cell's highest log density, where its interpolant's data are cut off
_PROBE_VALUES, _FEWEST_PROBES = 5e5, 128  # of φ, that one search for missed mass may cost
_MOST_ON_A_LINE, _MOST_PROBES = 2**12, 2**14
_BESIDE_A_CELL = 32  # probes, within a few of its widths
_ODD_PROBES, _HOLLOW_CELLS = 16, 64  # the worst of each, from which to climb
_LEVEL, _FIRST_STEP, _MOST_STEPS = 0.1, 0.05, 20  # of a climb in a cell, which need only show mass


class Cubature(Integrator):
    """Lobatto nodes on a partition of the cube, with probes kept of what lies between them."""

    name, default_tolerance, trust = "cubature", 1e-6, 3.0
    boldness, unaligned = 4.0, 0.1
    _stores: list[NodeStore] | None = None  # behind the nodes, once this solve has its own

    @cached_property
    def _rule(self) -> Rule:
        return rule_for(tuple(self.integrand.continuous))

    def lay_out(self, layout: dict[str, Array] | None) -> None:
        if layout is None:
            cube_map = self.integrand.cube_map
            dimension = len(self._rule.axes)
            pieces = _FIRST_CUTS.get(dimension, 1)
            counts = np.where(cube_map.levels, cube_map.levels, pieces)
            lower = np.indices(tuple(counts)).reshape(len(counts), -1).T / counts
            layout = {"lower": lower, "width": np.broadcast_to(1 / counts, lower.shape)}
        self._lower, self._width = layout["lower"], layout["width"]
        stores = [NodeStore(len(self._lower) * len(grid.points)) for grid in self._rule.grids]
        self.nodes, self._check = self._add_cells(self._lower, self._width, stores)
        self._kept_probes, self._stores = self.nodes[np.zeros(0, int)], None
        self._measured: tuple[Array, Cells] | None = None

    def vetted(self, layout: dict[str, Array]) -> dict[str, Array] | None:
        lower, width = (layout.get(key, np.zeros(0)) for key in ("lower", "width"))
        nodes = len(lower) * len(self._rule.fit.points) if lower.ndim else 0
        sound = nodes <= self.capacity and is_partition(
            lower, width, self.integrand.cube_map.levels
        )
        return layout if sound else None

    def layout(self) -> dict[str, Array]:
        return {"lower": self._lower, "width": self._width, "bounds": self.integrand.bounds}

    def moved_to(self, resources: Resources) -> "Cubature":
        self._stores = None  # so that neither overwrites the nodes that they now share
        return super().moved_to(resources)

    def released(self) -> "Cubature":
        twin = super().released()
        twin._measured = None
        return twin

    def allowed_error(self, tolerance: float) -> float:
        return _ERROR_IN_SDS * tolerance

    def errors(self, focus: Focus) -> ErrorTerms:
        return self._errors(self._cells(focus))

    def follow(self, focus: Focus) -> None:
        self._refine(focus, _ROUGH_ERROR)

    def resolve_curve(self, focus: Focus, error: float) -> None:
        if error > _COARSE:
            self.follow(focus)

    def sharpen(self, focus: Focus, error: float, goal: float) -> None:
        part_way = min(_ROUGH_ERROR, _PART_WAY * min(error**2, error))
        self._refine(focus, part_way if part_way > _NEARLY * goal else _UNDERCUT * goal)

    def notice(self, points: Nodes) -> None:
        self._kept_probes = Nodes.join([self._kept_probes, points])[-_MOST_KEPT_PROBES:]

    def _add_cells(self, lower: Array, width: Array, stores: list[NodeStore]) -> list[Nodes]:
        """Add the nodes of some cells to a store for each rule, and return views of them."""
        log_volume, added = np.log(width).sum(axis=1, keepdims=True), []
        for grid, store in zip(self._rule.grids, stores, strict=True):
            cube, first = lower[:, None] + width[:, None] * grid.points, store.count
            for piece in self.evaluated(cube.reshape(-1, lower.shape[1])):
                store.add(piece)
            added.append(store.nodes[first:])
            added[-1].log_weight[:] += (log_volume + grid.log_weights).ravel()
        return added

    def _measure(self, lower: Array, width: Array, page: list[Nodes], focus: Focus) -> Cells:
        eta, count = focus.on(self.basis).eta, len(lower)
        spread = on_threads if len(page[0].thread_runs) > 1 else map
        sums = spread(lambda nodes: self.sums(nodes, eta, count), page)
        shifts, integrals, log_weights = zip(*sums, strict=True)
        shift = np.maximum(*shifts)
        columns = 1 + 2 * len(self.scale) + len(eta)
        fitted, checked = (
            np.pad(sums * np.exp(own - shift)[:, None], [(0, 0), (0, columns - sums.shape[1])])
            for own, sums in zip(shifts, integrals, strict=True)
        )
        log_volume = np.log(width).sum(axis=1, keepdims=True)
        log_density = log_weights[0] - log_volume - self._rule.fit.log_weights
        return Cells(lower, width, shift, fitted, checked, log_density)

    def _cells(self, focus: Focus) -> Cells:
        if self._measured is None or self._measured[0] is not focus.eta:
            page = [self.nodes, self._check]
            self._measured = focus.eta, self._measure(self._lower, self._width, page, focus)
        return self._measured[1]

    def _errors(self, cells: Cells) -> ErrorTerms:
        _, totals, differences = cells.totals()
        return ErrorTerms.between(differences, totals, len(self.scale), _COVERAGE)

    def _refine(self, focus: Focus, goal: float) -> bool:
        """Split the worst cells until the error meets `goal`; say whether any was split."""
        rule, cells = self._rule, self._cells(focus)
        was_split = False
        per_cell = len(rule.fit.points) + len(rule.check.points)
        while rule.axes.size:
            focus = focus.on(self.basis)
            errors = self._errors(cells)
            scores = np.linalg.norm(errors.whitened(focus), axis=1)
            missed = self._missed_by_cell(cells, focus) > _MISSED_SHARE * goal
            error = errors.total(focus)
            overshot = was_split and cells.totals()[0] > focus.log_mgf + _OVERSHOT
            if overshot or (error <= goal and not missed.any()):
                break
            worst = worst_cells(scores, goal / error)
            # Scores are shares of the total, so the highest spike would hide the others.
            gap = cells.shift + np.log(np.abs(cells.checked[:, 0] - cells.fitted[:, 0]))
            spiked = np.flatnonzero(gap > focus.log_mgf + _SPIKE)
            worst = np.append(worst, np.setdiff1d(spiked, worst))
            chosen = np.concatenate([np.flatnonzero(missed), worst[~missed[worst]]])
            axes = self._axes_to_split(cells, chosen, focus)
            axes[missed[chosen]] = self.integrand.continuous
            axes &= cells.width[chosen] > _NARROWEST
            if not axes.any():
                raise OverBudgetError(
                    f"the density of {self.integrand.names} is sharper than floating point resolves"
                )
            room = self.capacity // per_cell - len(cells.lower)
            fitting = np.cumsum(2 ** axes.sum(axis=1) - 1) <= room
            if not fitting.any() and was_split:
                break  # let λ profit from the new cells before giving up
            if not fitting.any():
                self.require_room(np.inf)
            cells, was_split = self._split(cells, chosen[fitting], axes[fitting], focus), True
        return was_split

    def _own_stores(self) -> list[NodeStore]:
        """Copy the nodes, which another solve holds, to stores that can be changed in place."""
        stores = [NodeStore(0, self.capacity) for _ in self._rule.grids]
        stores[1].add(self._check)
        self._check = stores[1].nodes  # frees the old ones first
        stores[0].add(self.nodes)
        return stores

    def _split(self, cells: Cells, chosen: Array, axes: Array, focus: Focus) -> Cells:
        """Replace the chosen cells by their parts, in place, and return all the cells."""
        stores, self._stores = self._stores or self._own_stores(), None  # unless this fails midway
        old = cells.take(chosen)
        lower, width = split_cells(old.lower, old.width, axes * old.cuts(self._rule.fit))
        newer = self._measure(lower, width, self._add_cells(lower, width, stores), focus)
        order = np.arange(len(cells.lower) + len(lower) - len(chosen))
        order[chosen] = len(order) + np.arange(len(chosen))
        for grid, store in zip(self._rule.grids, stores, strict=True):
            store.replace_runs(chosen, len(grid.points))
        cells = cells.plus(newer).take(order)
        self.nodes, self._check = (store.nodes for store in stores)
        self._lower, self._width, self._measured = cells.lower, cells.width, None
        self._stores = stores
        return cells

    def _axes_to_split(self, cells: Cells, chosen: Array, focus: Focus) -> Array:
        """Flag the axes along which the density, or φ times it, is least resolved."""
        rule, axes = self._rule, np.tile(self.integrand.continuous, (len(chosen), 1))
        if len(rule.axes) == 1:
            return axes
        size, scale = len(rule.fit.points), self.integrand.cube_map.scale
        width = size * (self.nodes.features[0].size + self.nodes.law.size)
        for some in chunks(len(chosen), width, _BLAMED_NUMBERS):
            nodes = self.nodes[(chosen[some, None] * size + np.arange(size)).ravel()]
            places = np.arcsinh((nodes.values - self._centre) / scale).sum(axis=1)
            blame = blame_by_axis(rule, cells.take(chosen[some]), nodes, places, focus)
            axes[some, rule.axes] = ~(blame < _ROUGH_AXIS * blame.max(axis=1, keepdims=True))
        return axes

    def _surprise(self, cells: Cells, points: Nodes, homes: Array, focus: Focus) -> Array:
        """Return the log of how far the density at points is from what their cells imply."""
        rule, actual = self._rule, points.log_density(focus.eta)
        highest = cells.log_density.max(axis=1)
        expected = np.where(actual > highest[homes] + _ABOVE_NODES, highest[homes], actual)
        smooth = np.maximum(cells.log_density, highest[:, None] - _DEEPEST)
        noise = _LEAST_SURPRISE + _ROUNDING * np.sqrt(points.squared_size) * np.linalg.norm(
            focus.eta
        )
        margin = _ROUGHNESSES * rule.roughness(smooth).sum(axis=1)[homes] + noise
        near = np.flatnonzero((margin < _RESOLVED) & (highest[homes] > focus.log_mgf - _IRRELEVANT))
        near = near[:: 1 + len(near) * smooth.shape[1] // 2**21]
        if near.size:
            home = homes[near]
            positions = (points.cube[near] - cells.lower[home]) / cells.width[home]
            between = rule.interpolate(smooth[home], positions)
            odd = np.abs(actual[near] - between) > margin[near]
            expected[near] = np.where(odd, between, actual[near])
        gap = np.log(-np.expm1(-np.abs(actual - expected)))
        return np.nan_to_num(np.maximum(actual, expected) + gap, nan=-np.inf, neginf=-np.inf)

    def _missed_by_cell(self, cells: Cells, focus: Focus) -> Array:
        """Return the error that the kept probes suggest in each cell, in sds."""
        missed, probes = np.zeros(len(cells.lower)), self._kept_probes
        if len(probes):
            held, homes = np.unique(cells.holding(probes.cube), return_inverse=True)
            surprise = self._surprise(cells.take(held), probes, homes, focus)
            # What lies unseen between the nodes fills no more than the gap between them.
            gap = np.log(cells.width[held]).sum(axis=1) - np.log(len(self._rule.fit.points))
            mass = np.exp(np.minimum(surprise + gap[homes] - cells.totals()[0], 50))
            np.maximum.at(missed, held[homes], mass * focus.influence(probes))
        return missed

    def finds_missed_mass(self, focus: Focus, goal: float) -> bool:
        rule, cells = self._rule, self._cells(focus)
        if not rule.axes.size:
            return False
        most = _MOST_ON_A_LINE if len(rule.axes) == 1 else _MOST_PROBES
        count = self.affordable(_PROBE_VALUES, _FEWEST_PROBES, most)
        rng = np.random.default_rng(len(cells.lower))
        volume = cells.width.prod(axis=1)
        homes = np.searchsorted(np.cumsum(volume) / volume.sum(), (np.arange(count) + 0.5) / count)
        inside = rng.random((count, cells.lower.shape[1]))
        # What made some cells small may reach over into a large neighbour, between its nodes.
        some = rng.integers(
            len(volume), size=min(_BESIDE_A_CELL * len(volume), count // 2, 2**24 // len(volume))
        )
        reach = (
            cells.width[some]
            * self.integrand.continuous
            * 2.0 ** rng.integers(3, size=(len(some), 1))
        )
        beside = (
            cells.lower[some] + cells.width[some] / 2 + reach * rng.standard_normal(reach.shape)
        )
        beside = np.clip(beside, 0, 1 - 1e-16)
        probes = self.evaluate(
            np.vstack([cells.lower[homes] + cells.width[homes] * inside, beside])
        )
        homes = np.concatenate([homes, cells.holding(beside)])
        focus = focus.on(self.basis)
        surprise = self._surprise(cells, probes, homes, focus)
        odd = largest(surprise, _ODD_PROBES, above=-np.inf)

        # A ridge can pass between nodes that all have a negligible density.
        highest = cells.log_density.max(axis=1)
        peak = rule.peak(np.maximum(cells.log_density, -1e200))
        hollow = np.flatnonzero((peak > highest + _HOLLOW) & (peak > focus.log_mgf - _IRRELEVANT))
        hollow = hollow[largest(np.minimum(peak, focus.log_mgf)[hollow], _HOLLOW_CELLS)]
        best = rule.fit.points[cells.log_density[hollow].argmax(axis=1)]
        starts = np.concatenate(
            [probes.cube[odd], cells.lower[hollow] + cells.width[hollow] * best]
        )
        if len(starts):
            homes = np.concatenate([homes[odd], hollow])
            lower, width = cells.lower[homes], cells.width[homes]
            tops, _ = climb(
                lambda cube: self.evaluate(cube).log_density(focus.on(self.basis).eta),
                starts,
                flat=_LEVEL,
                step=_FIRST_STEP * width * self.integrand.continuous,
                lower=lower,
                upper=lower + width,
                most_steps=_MOST_STEPS,
            )
            self.notice(Nodes.join([probes[odd], self.evaluate(tops)]))
        missed = self._missed_by_cell(cells, focus.on(self.basis)).max() > _MISSED_SHARE * goal
        return bool(missed) and self._refine(focus, goal)

    def sampler(self, multipliers: Array, eta: Array) -> Sampler:
        rule, lower, width = self._rule, self._lower, self._width
        log_mass = self.nodes.log_density(eta).reshape(len(lower), -1) - rule.fit.log_weights
        # Each box between neighbouring nodes is proposed by its highest corner.
        mass = rule.ceilings(np.exp(log_mass - log_mass.max()))
        gaps = np.diff(rule.abscissae)
        density = mass / width.prod(axis=1).reshape(-1, *[1] * len(rule.axes))
        for axis in range(1, mass.ndim):
            mass = mass * gaps.reshape(-1, *[1] * (mass.ndim - axis - 1))
        cumulative = np.cumsum(mass)

        def propose(count: int, rng: np.random.Generator) -> tuple[Array, Array]:
            boxes = np.searchsorted(cumulative, rng.random(count) * cumulative[-1], side="right")
            cell, *within = np.unravel_index(boxes, mass.shape)
            inside = np.full((count, lower.shape[1]), 0.5)
            for axis, index in zip(rule.axes, within, strict=True):
                inside[:, axis] = rule.abscissae[index] + gaps[index] * rng.random(count)
            nodes = self.evaluate(lower[cell] + width[cell] * inside)
            draws, log_density = self._drawn(nodes, multipliers, eta)
            return draws, log_density - np.log(density.ravel()[boxes])

        return Rejection(propose, _SAMPLING_BIAS, self.integrand)
