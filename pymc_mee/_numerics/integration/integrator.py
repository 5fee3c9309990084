"""What cubature and particles share: nodes for one factor, and the measure of their error."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import linalg, optimize

from pymc_mee._numerics.dual.factorizations import gram_rows, row_chunks
from pymc_mee._numerics.dual.terms import tolerance_unit
from pymc_mee._numerics.integration.basis import Basis
from pymc_mee._numerics.integration.climb import climb
from pymc_mee._numerics.integration.integrand import (
    CLIMBS,
    Integrand,
    Patch,
    even_points,
    prior_points,
)
from pymc_mee._numerics.integration.nodes import Nodes, ProportionalNodes
from pymc_mee._numerics.integration.packed import PackedNodes
from pymc_mee._numerics.integration.rejection import Sampler
from pymc_mee._utils.monitor import MOST_NODES, MOST_VALUES, OverBudgetError
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import largest, normalized, resampled

SKETCH = 32  # random directions, which give a length to within an eighth
_RECHECK = 4  # φ is searched for a pole again once it is this many times its checked size
_NOTICED = 1e-3  # of the tolerance: less rounding of φ, in units, is not worth measuring
_ROUNDING_SAMPLES = 64
_AVERAGED = 0.1  # the share of one node's rounding that a few thousand leave in their integrals
_MOST_ROUNDING = 0.02  # in sds; a result that is rougher still is refused
_LEVEL_RELATIVE, _LEVEL_IN_UNITS = 1e-13, 1e-11  # a search for the least φ ends below either
_THOROUGH = 5e7, 2**10, 2**18  # the values of φ that may back a conflict; fewest points; most
_BATCHES, _CORNERS = 16, 16  # of those points, whose best two each start a climb, as corners do
_DIFFERENCE = 1e-7  # of the cube, near the root of the machine's precision
_POLISHING = {"maxfun": 60, "ftol": 1e-14, "gtol": 0}  # to rounding, as the slope has no unit


def random_signs(rng: np.random.Generator, count: int) -> Array:
    """Return a matrix whose product with a row of `count` numbers has about its length."""
    return np.copysign(SKETCH**-0.5, rng.random((count, SKETCH)) - 0.5)


def within_domain(log_density: Array) -> Array:
    """Give no mass to points past an affine parameter's greatest tilt, where it has no law."""
    return np.where(log_density < np.inf, log_density, -np.inf)


class Focus(NamedTuple):
    """A tilt, and how much an error in E[s] matters under it."""

    multipliers: Array  # on the factor's rows
    eta: Array
    log_mgf: float
    mean: Array
    whitener: Array  # |whitener @ error| is the error's effect on P*, in sds
    typical: float  # the mean of the squared influence under P*

    def on(self, basis: Basis) -> "Focus":
        """Return the same focus in a basis that has grown since."""
        added = basis.rank - len(self.eta)
        if not added:
            return self
        return self._replace(
            eta=basis.tilt(self.multipliers, self.eta),
            mean=np.pad(self.mean, (0, added)),
            whitener=linalg.block_diag(self.whitener, np.eye(added)),
        )

    def influence(self, nodes: Nodes) -> Array:
        """Return how much a unit of mass at each node would move P*, in sds; at least 1."""
        affine = nodes.given(self.eta).affine.mean if nodes.law.size else nodes.features[:, 1:, 0]
        whitener = self.whitener
        if len(whitener) > 2 * SKETCH:
            whitener = random_signs(np.random.default_rng(0), len(whitener)).T @ whitener
        squares, centre = np.ones(len(nodes)), whitener @ self.mean
        for run in row_chunks(len(nodes), nodes.rank, gram_rows(len(whitener))):
            whitened = nodes.curve_at(affine[run], run) @ whitener[:, : nodes.rank].T
            whitened -= centre
            squares[run] += np.einsum("nq,nq->n", whitened, whitened)
        return np.sqrt(np.fmin(squares, np.inf))  # NaN past an affine parameter's greatest tilt


@dataclass(frozen=True)
class ErrorTerms:
    """Separate contributions, as rows, to the error of a factor's moments."""

    mass: Array  # relative error of the normaliser
    features: Array  # error of E[s]
    parameters: Array  # error of E[θ], then of E[θ²], in units of the tolerance
    coverage: float  # how many root sums of squares bound their total

    def bound(self, contributions: Array) -> Array:
        spread = np.sqrt(np.einsum("ij,ij->j", contributions, contributions))
        return np.abs(contributions.sum(axis=0)) + self.coverage * spread

    def whitened(self, focus: Focus) -> Array:
        # Where the data pin many directions, what matters is the error in a few of them.
        whitener = focus.whitener[:, : self.features.shape[1]] / max(1, np.sqrt(focus.typical) / 2)
        return np.column_stack([self.mass, self.parameters, self.features @ whitener.T])

    def total(self, focus: Focus) -> float:
        """Return the size of the whole error, in sds of P*."""
        return float(np.linalg.norm(self.bound(self.whitened(focus))))

    @staticmethod
    def between(
        differences: Array, totals: Array, n_parameters: int, coverage: float
    ) -> "ErrorTerms":
        """Turn differences of `Integrator.sums` into errors of the normalised moments."""
        relative = differences / totals[0]
        centred = relative[:, 1:] - relative[:, :1] * (totals[1:] / totals[0])
        cut = 2 * n_parameters
        return ErrorTerms(relative[:, 0], centred[:, cut:], centred[:, :cut], coverage)


@dataclass(frozen=True)
class Resources:
    """The surroundings of one solve. An integrator drops them when that solve ends."""

    tick: Callable[[], None] = lambda: None
    executor: Executor | None = None
    most_values: float = MOST_VALUES


class _Reading(NamedTuple):
    """A patch as nodes, in a `basis` that extends `start` to hold it."""

    patch: Patch
    start: Basis
    nodes: Nodes
    basis: Basis


class Integrator(ABC):
    """Chooses the nodes of one factor. Refinement may overwrite them, but never a copy's."""

    name: ClassVar[str]
    default_tolerance: ClassVar[float]
    trust: ClassVar[float]  # the KL divergence by which P* may move on one set of nodes
    boldness: ClassVar[float] = 1.0  # its growth over a round after which they still serve
    unaligned: ClassVar[float] = 0.0  # the share of the total error that any mean may also bear
    nodes: Nodes
    seed = 0
    tolerance: float | None = None  # as the user gave it

    def __init__(
        self, integrand: Integrand, basis: Basis, extent: Array, resources: Resources
    ) -> None:
        self.integrand, self.basis = integrand, basis
        self.extent, self.resources = extent, resources
        cube_map, law = integrand.cube_map, integrand.factor.law
        self.scale = np.concatenate([cube_map.scale, tolerance_unit(law)])
        self._centre = np.median(cube_map(integrand.to_unit(integrand.pilot()))[0], axis=0)
        self._n_features = len(integrand.importance) - integrand.factor.proportional
        self.checked_size = 0.0  # the largest |φ| that is known not to be a pole

    def has_moment(self, order: int) -> Array:
        """Flag the nonlinear, then the affine parameters, whose priors have this moment."""
        affine = np.ones(self.integrand.factor.law.size, bool)
        return np.append(self.integrand.moments >= order, affine)

    def moved_to(self, resources: Resources) -> Self:
        """Return a copy that can be refined without changing this one."""
        twin = copy.copy(self)
        twin.resources = resources
        return twin

    def evaluate(self, cube: Array) -> Nodes:
        """Return φ on points, growing the basis to hold it and refusing any pole in sight."""
        return Nodes.collect(self.evaluated(cube), len(cube))

    def evaluated(self, cube: Array) -> Iterator[Nodes]:
        """Yield the same in pieces."""
        for read in self.integrand.lean().patches(cube, self.resources.executor, self._read):
            self.resources.tick()
            # A thread may have read ahead in a basis that an earlier patch has since extended.
            _, _, nodes, basis = read if read.start is self.basis else self._read(read.patch)
            self._require_bounded(nodes)
            self.basis = basis
            self.require_room(len(cube))
            yield nodes

    def _read(self, patch: Patch) -> _Reading:
        start, integrand, curves = self.basis, self.integrand, patch.curves[:, -self._n_features :]
        count, width, n_rows = curves.shape
        importance = np.tile(integrand.importance[-width:], count)
        if integrand.factor.proportional:
            importance += np.abs(integrand.factor.law.center)
        basis, features = start.cover(curves.reshape(count * width, n_rows), importance)
        features = np.ascontiguousarray(features).reshape(count, width, basis.stored_rank)
        fields = *patch[:4], features, integrand.factor.law
        if integrand.packing is None:
            nodes = (ProportionalNodes if integrand.factor.proportional else Nodes)(*fields)
        else:
            shapes = None if basis.storage is None else basis.storage.columns
            nodes = PackedNodes(*fields, integrand.packing, shapes)
        return _Reading(patch, start, nodes, basis)

    def _require_bounded(self, nodes: Nodes) -> None:
        if nodes.squared_size.max() <= (_RECHECK * self.checked_size) ** 2:
            return
        if self.integrand.factor.branch is None and nodes.cube.shape[1] == 1:
            # There is no pole to find, and on a line the points show the top well enough.
            self.checked_size = float(np.sqrt(nodes.squared_size.max()))
        else:
            starts = nodes.cube[largest(np.nan_to_num(nodes.squared_size, nan=np.inf), CLIMBS)]
            self.checked_size = self.integrand.require_bounded(starts, self.basis.unit)

    @property
    def capacity(self) -> int:
        """The most nodes that fit the budget."""
        width = self._n_features * self.basis.stored_rank + 3 * len(self.scale) + 4
        return int(min(MOST_NODES, self.resources.most_values / width))

    def require_room(self, count: float) -> None:
        if not count <= self.capacity:
            raise OverBudgetError(
                f"{self.name} over {self.integrand.names} needs more than {self.capacity:,} nodes, "
                "which is all that the memory limit allows"
            )

    def sums(self, nodes: Nodes, eta: Array, groups: int) -> tuple[Array, Array, Array]:
        """Integrate 1, θ, θ² and s over equal runs of nodes.

        Returns each run's log scale, its integrals on that scale, and each node's log weight.
        """
        conditional = nodes.given(eta)
        log_weight = np.maximum(nodes.log_weight + conditional.exponent, -1e300).reshape(groups, -1)
        log_weight = np.fmin(log_weight, 1e300)
        shift = log_weight.max(axis=1)
        weight = np.exp(np.maximum(log_weight - shift[:, None], -600.0))
        first = np.hstack([nodes.values - self._centre, conditional.affine.mean]) / self.scale
        split = nodes.values.shape[1]
        second = first**2
        if self.integrand.moments.min() < 2:  # control a tame function of θ where θ has no moment
            tame = np.arcsinh(first[:, :split])
            first[:, :split] = np.where(self.integrand.moments < 1, tame, first[:, :split])
            second[:, :split] = np.where(self.integrand.moments < 2, tame**2, second[:, :split])
        second[:, split:] += conditional.affine.variance / self.scale[split:] ** 2
        moments = [
            (weight[:, None] @ power.reshape(groups, weight.shape[1], -1))[:, 0]
            for power in (first, second)
        ]
        features = nodes.weighted_sums(weight.ravel(), conditional.affine.mean, groups)
        return shift, np.column_stack([weight.sum(axis=1), *moments, features]), log_weight

    def rounding(self, focus: Focus) -> float:
        """Return the error, in sds, that the rounding of φ leaves however many nodes are added."""
        if not self._is_rounded:
            return 0.0
        focus, rng = focus.on(self.basis), np.random.default_rng(0)
        probability = normalized(self.nodes.log_density(focus.eta))[1]
        nodes = self.nodes[resampled(probability, _ROUNDING_SAMPLES, rng)]
        errors = self.integrand.rounding(nodes.values)[:, -self._n_features :]
        features = self.basis.coordinates(errors.reshape(-1, errors.shape[2]))
        errors = nodes.with_coordinates(features.reshape(*errors.shape[:2], -1)).curve_at(
            nodes.given(focus.eta).affine.mean
        )
        effects = np.hypot(
            errors @ focus.eta * focus.influence(nodes),
            np.linalg.norm(errors @ focus.whitener.T, axis=1),
        )
        return min(_AVERAGED * float(np.sqrt(np.mean(effects**2))), _MOST_ROUNDING)

    @cached_property
    def _is_rounded(self) -> bool:
        """Whether φ loses enough digits anywhere for a default tolerance to notice."""
        integrand = self.integrand
        values = integrand.cube_map(prior_points(integrand.cube_map, 16))[0]
        errors = integrand.sizes(integrand.rounding(values), self.basis.unit)
        return bool(errors.max() > _NOTICED * self.default_tolerance)

    def deepest(self, direction: Array, known: Nodes, thorough: bool) -> Nodes:
        """Search the cube for the least direction·φ, and return the local minima found."""

        def depth(nodes: Nodes) -> Array:
            lowest = nodes.lowest_values(direction @ self.basis.design)[0]
            return np.where(nodes.log_weight > -np.inf, -lowest, -np.inf)

        def objective(cube: Array) -> Array:
            return depth(self.evaluate(cube))

        dimension = self.integrand.cube_map.dimension
        cube, depths = known.cube, depth(known)
        starts = [cube[largest(depths, CLIMBS)]]
        if thorough:
            rng = np.random.default_rng(0)
            count = self.affordable(*_THOROUGH)
            for chunk in np.array_split(even_points(dimension, count), _BATCHES):
                starts.append(chunk[largest(objective(chunk), 2)])
            starts.append(
                rng.integers(0, 2, (min(2**dimension, _CORNERS), dimension)).astype(float)
            )
        size = np.abs(depths.max())
        flat = float(
            max(_LEVEL_RELATIVE * size, _LEVEL_IN_UNITS * np.abs(direction) @ self.basis.unit)
        )
        tops, heights = climb(objective, np.concatenate(starts), flat=flat)
        if thorough:
            polished = [_polish(objective, tops[best]) for best in largest(heights, 2)]
            tops = np.concatenate([tops, polished])
        return self.evaluate(tops)

    def affordable(self, values: float, least: int, most: int) -> int:
        """Return the power of two of points that yields about `values` values of φ, in budget."""
        count = min(values / self.integrand.cost, self.capacity / 2)
        return int(np.clip(2 ** int(np.log2(max(count, 1))), least, most))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"resources": Resources()}

    def released(self) -> Self:
        """Return a copy without φ on the nodes, which `restored` computes again."""
        twin = self.moved_to(Resources())
        for name, held in vars(self).items():
            if isinstance(held, Nodes):
                setattr(twin, name, held[np.zeros(0, int)])
        return twin

    def restored(self, resources: Resources) -> Self:
        twin = self.moved_to(resources)
        if not len(twin.nodes):
            twin.lay_out(twin.layout())
        return twin

    @abstractmethod
    def lay_out(self, layout: dict[str, Array] | None) -> None:
        """Place the nodes that a `layout` describes, or the first ones."""

    @abstractmethod
    def vetted(self, layout: dict[str, Array]) -> dict[str, Array] | None:
        """Return as much of a layout from elsewhere as is sure to integrate this factor rightly."""

    @abstractmethod
    def layout(self) -> dict[str, Array]:
        """Return the few numbers that determine the nodes."""

    @abstractmethod
    def errors(self, focus: Focus) -> ErrorTerms:
        """Estimate the error of the nodes at a tilt."""

    @abstractmethod
    def allowed_error(self, tolerance: float) -> float:
        """Return the `ErrorTerms.total` that goes with a tolerance on the mean."""

    @abstractmethod
    def follow(self, focus: Focus) -> None:
        """Adapt the nodes roughly to a tilt that is still moving."""

    def resolve_curve(self, focus: Focus, error: float) -> None:
        """Before λ moves, add nodes if these are too sparse to show the shape of φ."""
        return

    @abstractmethod
    def sharpen(self, focus: Focus, error: float, goal: float) -> None:
        """Bring `ErrorTerms.total` from `error` towards `goal`."""

    @abstractmethod
    def finds_missed_mass(self, focus: Focus, goal: float) -> bool:
        """Look away from the nodes for mass that matters, and add nodes there if there is any."""

    @abstractmethod
    def notice(self, points: Nodes) -> None:
        """Remember points at which a later tilt may put mass."""

    @abstractmethod
    def sampler(self, multipliers: Array, eta: Array) -> Sampler:
        """Return a source of independent, new nonlinear parameters with their affine tilts."""

    def _drawn(self, nodes: Nodes, multipliers: Array, eta: Array) -> tuple[Array, Array]:
        """Return nodes in the form of draws, and their tilted log weights."""
        conditional = nodes.given(self.basis.tilt(multipliers, eta))
        draws = np.hstack([nodes.values, conditional.affine_tilt])
        return draws, within_domain(nodes.log_weight + conditional.exponent)


def _polish(objective: Callable[[Array], Array], start: Array) -> Array:
    """Finish a climb by quasi-Newton steps, which follow a ridge to its end."""
    offsets = _DIFFERENCE * np.concatenate([np.eye(len(start)), -np.eye(len(start))])

    def descent(point: Array) -> tuple[float, Array]:
        around = np.clip(point + offsets, 0, 1)
        heights = np.nan_to_num(objective(np.vstack([point, around])), neginf=-1e300)
        spans = np.diag(np.subtract(*np.split(around, 2)))
        return -heights[0], -np.subtract(*np.split(heights[1:], 2)) / spans

    bounds = [(0, 1)] * len(start)
    found = optimize.minimize(
        descent, start, jac=True, method="L-BFGS-B", bounds=bounds, options=_POLISHING
    )
    return found.x if np.isfinite(found.x).all() else start
