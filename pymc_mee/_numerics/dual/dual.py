"""The convex dual D(λ) = log 𝒫(λ) + Σ log 𝒬(λ) + λ·y, whose minimum meets the balances.

𝒫 = E₀ exp(−λ·φ) and 𝒬 = E₀ exp(−λ ξ) are the normalisers of P* and Q*. The gradient of D is
y − E[φ] − E[ξ], and its Hessian is Cov(φ) + Cov(ξ), all under the tilt. By Farkas's lemma the data
are infeasible if some direction d has d·y < min d·(φ + ξ); D then falls without end along d.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.curvature import Curvature
from pymc_mee._numerics.dual.factorizations import CONSISTENT, row_chunks
from pymc_mee._numerics.dual.terms import Term, TermMoments, extreme_point, sparse_root, times_root
from pymc_mee._numerics.laws.base import Law
from pymc_mee._numerics.laws.expansion import expansions
from pymc_mee._utils.indexing import compact, once_each
from pymc_mee._utils.matrices import best_storage, dense, times_columns
from pymc_mee._utils.operators import Operator, written_out
from pymc_mee._utils.typing import Array, Matrix

EPS = float(np.finfo(float).eps)
_ROUNDING = 4 * EPS  # of a sum of a few terms, relative to their size
_CONSTANT = 1e-12  # a variation below this share of a row's magnitude is mere rounding
_DISTINCT = 64 * EPS  # of its magnitude, for a target to differ from an end of φ
_PINNED = 10.0  # an exact balance's unit is at most this many times its distance from an end of φ
_SATURATED = 1e-14  # the least tilted sd of noise, as a share of its own, keeps weights finite
_DAMPED = 1e-4  # the sd, in units, by which an inequality on a constant row is damped
_MINOR = 1e-3  # of a direction's largest entry: the most that may count as none
_REDUNDANT = 1e3  # tolerances: along a direction with a narrower range, nothing varies
_TALL = 4  # rows for each column, from which a sparse design is worth keeping so under a full root


class Move(NamedTuple):
    """A vector in the space of λ, with its image η = designᵀλ for each term.

    The images are carried along and not recomputed, as the product cancels in stiff problems.
    """

    multipliers: Array
    etas: list[Array]

    def minus(self, other: "Move") -> "Move":
        etas = [mine - theirs for mine, theirs in zip(self.etas, other.etas, strict=True)]
        return Move(self.multipliers - other.multipliers, etas)


class Balances:
    """The data side of the dual: the observations, their noise and their weights."""

    def __init__(self, observed: Array, baseline: Array, noise: Law, weights: Array) -> None:
        self.observed, self.baseline, self.weights = observed, baseline, weights
        self.set_noise(noise)
        self.has_likelihoods = bool(expansions(noise))
        self.noiseless = noise.scale == 0
        self.coupled = noise.grouped
        # An inequality confines its multiplier to the half-line of this sign.
        rows = np.flatnonzero(self.noiseless)
        sign = np.isinf(noise.upper[rows]).astype(float) - np.isinf(noise.lower[rows])
        self.inequalities, self.sign = rows[sign != 0], sign[sign != 0]

    @cached_property
    def magnitude(self) -> Array:
        return np.abs(self.observed) + np.abs(self.baseline)

    def set_noise(self, noise: Law) -> None:
        """Take the noise, again whenever its likelihoods are expanded about another curve."""
        self.noise, self.target = noise, self.observed - self.baseline
        self.target -= noise.center
        self.least_variance = (_SATURATED * compact(noise.scale)) ** 2

    def tilt(self, multipliers: Array) -> TermMoments:
        tilted = self.noise.tilt(multipliers / self.weights)
        return TermMoments(multipliers, float(tilted.log_mgf @ self.weights), tilted.mean, tilted)


@dataclass
class DualPoint:
    """The dual at one λ."""

    dual: "Dual"
    terms: list[TermMoments]
    noise: TermMoments

    @property
    def position(self) -> Move:
        return Move(self.noise.eta, [moments.eta for moments in self.terms])

    @property
    def parts(self) -> list[TermMoments]:
        return [self.noise, *self.terms]

    @property
    def value(self) -> float:
        linear = self.noise.eta @ self.dual.balances.target
        total = sum(part.log_mgf for part in self.parts) + linear
        return float(total) if np.isfinite(total) else np.inf

    @cached_property
    def shift(self) -> Array:
        """E[φ] less its baseline."""
        pairs = zip(self.dual.terms, self.terms, strict=True)
        parts = [times_columns(term.design, moments.mean) for term, moments in pairs]
        return reduce(np.add, parts) if parts else np.zeros(len(self.noise.eta))

    @cached_property
    def gradient(self) -> Array:
        """What is left of each balance: y − E[φ] − E[ξ]."""
        gradient = self.dual.balances.target - self.noise.mean
        gradient -= self.shift
        return gradient

    def with_noise(self, noise: Law) -> "DualPoint":
        """Give the balances this noise from now on, and return the dual at the same λ."""
        balances = self.dual.balances
        balances.set_noise(noise)
        point = DualPoint(
            Dual(balances, self.dual.terms), self.terms, balances.tilt(self.noise.eta)
        )
        point.shift = self.shift
        return point

    @cached_property
    def slack(self) -> Array:
        """The inequalities that hold with λ = 0."""
        rows, sign = self.dual.balances.inequalities, self.dual.balances.sign
        return rows[(self.noise.eta[rows] == 0) & (sign * self.gradient[rows] >= 0)]

    @cached_property
    def imbalance(self) -> Array:
        """The error of each balance, in its natural unit."""
        imbalance = np.abs(self.gradient) / self.dual.unit
        imbalance[self.slack] = 0
        return imbalance

    @cached_property
    def rounding(self) -> Array:
        """The error that floating point alone puts in `gradient`."""
        size = self.dual.balances.magnitude + self.dual.unit
        for term, moments in zip(self.dual.terms, self.terms, strict=True):
            size = size + _absolute_product(term.design, np.abs(moments.mean))
        return _ROUNDING * size

    @cached_property
    def roots(self) -> list[Matrix]:
        return once_each(lambda term, at: term.root(at), self.dual.terms, self.terms)

    def curvature(self, left_out: Array, damping: float = 0.0) -> Curvature:
        """Return the Hessian without some rows, and with a relative `damping` on inequalities."""
        balances, unit = self.dual.balances, self.dual.unit
        diagonal = self.noise.detail.variance / balances.weights
        np.maximum(diagonal, balances.least_variance, out=diagonal)
        hard = balances.noiseless.copy()
        designs, roots = [term.design for term in self.dual.terms], list(self.roots)
        if balances.coupled.size:
            hard[balances.coupled], diagonal[balances.coupled] = True, 0
            root = sparse_root(balances.noise, self.noise.eta / balances.weights)
            designs.append(root[:, balances.coupled])
            roots.append(balances.weights[balances.coupled] ** -0.5)
        matrix, scale = _side_by_side(designs, roots, len(unit))
        if damping:
            rows = balances.inequalities
            diagonal[rows] = damping * (matrix[rows] ** 2 @ scale**2 + (_DAMPED * unit[rows]) ** 2)
        diagonal[left_out] = np.inf
        return Curvature.of(matrix, scale, diagonal, hard, unit)


class Dual:
    """The balances and the terms of φ that must meet them. A term may recur, for its copies."""

    def __init__(self, balances: Balances, terms: Sequence[Term]) -> None:
        self.balances, self.terms = balances, terms

    @cached_property
    def has_operator(self) -> bool:
        return any(isinstance(term.design, Operator) for term in self.terms)

    @cached_property
    def unit(self) -> Array:
        """Each row's natural size: its noise, or else the spread of φ, or else its value.

        The spread is that under the tilt which meets the balance, as far as it can be foreseen.
        There E|φ − y| is at most twice the distance from y to either end of φ's range, however far
        the other end lies and however much that adds to the spread under the prior.
        """
        unit, rows = self.balances.noise.scale, np.flatnonzero(self.balances.noiseless)
        if rows.size:
            unit = np.array(unit, dtype=float)
            magnitude = self.balances.magnitude[rows]
            extents = np.array([np.zeros((3, len(rows))), *(t.extent(rows) for t in self.terms)])
            spread = np.linalg.norm(extents[:, 0], axis=0)
            gaps = np.abs(extents[:, 1:].sum(axis=0) - self.balances.target[rows])
            apart = (gaps > _DISTINCT * magnitude) & (spread > _CONSTANT * magnitude)
            room = gaps.min(axis=0, where=apart, initial=np.inf)
            unit[rows] = np.minimum(natural_size(spread, magnitude), _PINNED * room)
        return unit

    def at(self, position: Move) -> DualPoint:
        terms = once_each(lambda term, eta: term.tilt(eta), self.terms, position.etas)
        return DualPoint(self, terms, self.balances.tilt(position.multipliers))

    def origin(self) -> Move:
        etas = [np.zeros(term.design.shape[1]) for term in self.terms]
        return Move(np.zeros(len(self.balances.target)), etas)

    def lift(self, multipliers: Array, known: Sequence[Array] | None = None) -> Move:
        """Return λ with its images, of which the leading entries may be `known`."""
        etas = [term.design.T @ multipliers for term in self.terms]
        for eta, leading in zip(etas, known or (), strict=False):
            eta[: len(leading)] = leading
        return Move(multipliers, etas)

    def is_lifted(self, move: Move) -> bool:
        """Say whether each η is the image of λ, but for the rounding of that product."""
        size = np.abs(move.multipliers)
        return all(
            np.all(
                np.abs(eta - term.design.T @ move.multipliers)
                <= CONSISTENT * _absolute_product(term.design, size, transposed=True)
            )
            for term, eta in zip(self.terms, move.etas, strict=True)
        )

    def moved(self, start: Move, step: Move, length: float) -> DualPoint:
        multipliers = start.multipliers + length * step.multipliers
        rows = self.balances.inequalities
        # Rounding may carry a multiplier that lands on 0 a little past it.
        landed = np.abs(multipliers[rows]) <= _ROUNDING * np.abs(start.multipliers[rows])
        multipliers[rows[landed]] = 0
        etas = [eta + length * change for eta, change in zip(start.etas, step.etas, strict=True)]
        return self.at(Move(multipliers, etas))

    def margin(self, direction: Move, near: DualPoint, least_range: float = 0.0) -> float:
        """Return how far inside the reachable set the data lie along a direction.

        The unit is the numerical uncertainty: below −1 the direction proves the data infeasible,
        and up to 1 it puts them on the boundary, unless d·(φ + ξ) has under the `least_range`.
        """
        multipliers, balances = direction.multipliers, self.balances
        size = np.abs(multipliers)
        tolerance = float(size @ (CONSISTENT * self.unit + _ROUNDING * balances.magnitude))
        if not 0 < tolerance < np.inf:
            return np.inf
        # The rounding of many rows can outweigh each, yet the chief ones are not flat.
        flat = min(tolerance, _MINOR * (size * self.unit).max())

        def least(sign: float, noisy_rows_only: bool = False) -> float:
            noise = extreme_point(balances.noise, sign * multipliers, self.unit, flat)
            if noisy_rows_only:
                noise[balances.noiseless] = 0
            total = sign * multipliers @ noise
            for term, eta in zip(self.terms, direction.etas, strict=True):
                if total > -np.inf:
                    total += term.lowest(sign * eta, tolerance)[0] @ (sign * eta)
            return float(total)

        height = multipliers @ balances.target
        if _ROUNDING * size @ np.abs(near.gradient) < tolerance:
            # The same, rebuilt from a point that nearly balances, where nothing cancels.
            height = multipliers @ (near.gradient + near.noise.mean)
            for eta, moments in zip(direction.etas, near.terms, strict=True):
                height += eta[: len(moments.mean)] @ moments.mean
        margin = (height - least(1)) / tolerance
        # Along a redundant combination of balances nothing varies, so nothing is on a boundary.
        least_range = max(least_range, _REDUNDANT * tolerance)
        if abs(margin) <= 1 and -least(-1, True) - least(1, True) < least_range:
            return np.inf
        return float(margin) if np.isfinite(margin) else np.inf


def natural_size(spread: Array, magnitude: Array) -> Array:
    """Return the spread of each row, or its magnitude where the spread is mere rounding."""
    return np.where(spread > _CONSTANT * magnitude, spread, np.where(magnitude > 0, magnitude, 1.0))


def _side_by_side(designs: list[Matrix], roots: list[Matrix], n_rows: int) -> tuple[Matrix, Array]:
    """Return F = [design @ root, ...] as a matrix and a scale for its columns."""
    if len(designs) == 1 and roots[0].ndim == 1:
        return designs[0], roots[0]
    designs = list(map(written_out, designs))
    blocks = once_each(_rooted, roots, designs)
    if len(blocks) > 1 and any(map(sparse.issparse, blocks)):
        matrix = best_storage(sparse.hstack([sparse.coo_array(block) for block in blocks]))
    elif len(blocks) == 1:
        matrix = best_storage(blocks[0])
    else:
        matrix = np.hstack([np.zeros((n_rows, 0)), *map(dense, blocks)])
    return matrix, np.ones(matrix.shape[1])


def _rooted(root: Matrix, design: Matrix) -> Matrix:
    is_tall = design.shape[0] > _TALL * design.shape[1]
    stays_sparse = root.ndim == 2 and sparse.issparse(design) and is_tall
    return times_root(design, sparse.csr_array(root) if stays_sparse else root)


def _absolute_product(matrix: Matrix, vector: Array, transposed: bool = False) -> Array:
    if not isinstance(matrix, np.ndarray):
        return abs(matrix.T if transposed else matrix) @ vector
    pieces = list(row_chunks(*matrix.shape))
    if transposed:
        return reduce(np.add, (vector[rows] @ np.abs(matrix[rows]) for rows in pieces))
    return np.concatenate([np.abs(matrix[rows]) @ vector for rows in pieces])
