"""Quasi-Newton steps for a large table of draws, whose exact Hessian costs many gradients.

This is L-BFGS by the two-loop recursion (Nocedal and Wright, Numerical Optimization). Its first
matrix is a diagonal plus the leading factors of a sample of rows, from a randomised range finder.
A factor is kept if it stands above the Marchenko-Pastur edge, (1 + √(columns / rows))². Where
none does, the first matrix is diagonal. As the weights grow uneven, the heaviest rows come to make
most of the rest, so on a wide table in memory they serve as the factors from then on.
"""

from functools import partial

import numpy as np

from pymc_mee._numerics.dual.curvature import Curvature
from pymc_mee._numerics.dual.dual import DualPoint
from pymc_mee._numerics.dual.step import Step
from pymc_mee._reweighting.term import DrawTerm
from pymc_mee._utils.matrices import dot
from pymc_mee._utils.threads import on_threads, serial_blas
from pymc_mee._utils.typing import Array

_SKETCH_ROWS = 2000
_SKETCH_RANK = 40
_HEAVY_ROWS = 128  # more cost as much to factor as they save in passes
_WIDE = 256  # columns, below which the heaviest rows save too few passes to be worth finding
_PART_ENTRIES = 2**18  # of the sample, whose products are then worth a thread
_MOST_PARTS = 8  # each returns a product as large as the probes
_STALE = 0.03  # the squared distance, in the Hessian's own norm, after which it is taken again
_WINDOW = 4  # the steps over which the rate of convergence is judged
_OVERSHOT = 0.3  # a step cut to less than this share shows that the sketch misleads
_STEPS_ON_LEVELS = 80  # a pass over codes costs next to nothing beside a Hessian of many levels
_ABOVE_EDGE = 1.3  # the margin by which a factor must clear the edge
_LEAST_SD, _LEAST_OWN = 1e-5, 1e-8  # of a row's unit, and of its variance: they bound a first step
_ROUNDING = 1e-14  # of a correlation: all that remains once the factors explain everything
_NEW_CURVATURE = 0.05  # a smaller share of a step's, off the last one's line, may be only H's drift


class SecantSteps:
    """L-BFGS on top of a sketch of the Hessian or, where that proves slow, the Hessian itself."""

    def __init__(self, term: DrawTerm, tolerance: float) -> None:
        self._term, self._tolerance = term, tolerance
        self._pairs: list[tuple[Array, Array]] = []
        self._errors: list[float] = []
        self._base: Curvature | None = None
        self._variance: Array | None = None  # kept from the sketch that found no factors
        self._last: DualPoint | None = None
        self._travelled, self._overshoots = 0.0, 0
        self._proposed = np.zeros(0)

    def __call__(self, point: DualPoint) -> Step:
        if self._last is not None:
            move = point.noise.eta - self._last.noise.eta
            turn = point.gradient - self._last.gradient
            self._overshoots += int(
                move @ self._proposed < _OVERSHOT * self._proposed @ self._proposed
            )
            if move @ turn > 0:
                self._pairs.append(self._conjugate(move, turn))
                self._travelled += move @ turn
        self._errors.append(float(np.linalg.norm(point.imbalance)))
        is_patient = self._term.table.levels and len(self._errors) < _STEPS_ON_LEVELS
        if not is_patient and (self._overshoots > 1 or self._is_slow()):
            self._base, self._pairs, self._errors = point.curvature(np.zeros(0, int)), [], []
            self._travelled, self._overshoots = -np.inf, 0
        elif self._base is None or self._travelled > _STALE:
            self._pairs, self._travelled = [], 0.0
            self._base = self._renewed(point)
        change = -self._inverse_times(self._base, point.gradient)
        self._last, self._proposed = point, change
        return Step(point.dual.lift(change), -float(change @ point.gradient), self._base)

    @serial_blas()
    def _renewed(self, point: DualPoint) -> Curvature:
        """Return a first matrix for the present weights."""
        table, unit = self._term.table, point.dual.unit
        noise = point.noise.detail.variance / point.dual.balances.weights + (_LEAST_SD * unit) ** 2
        if self._variance is not None:
            rows, other_weight = self._term.heaviest(point.terms[0], _HEAVY_ROWS)
            factors, own = rows.T, max(other_weight, _LEAST_OWN) * self._variance
        elif table.levels:  # a sample would miss the rare ones
            factors, own = np.zeros((len(unit), 0)), self._term.variance(point.terms[0])
        else:
            factors, own = self._sketched(point, noise)
        if not factors.size:
            factors = np.zeros((len(unit), 1))
            if table.levels or table.streamed or len(unit) < _WIDE:
                self._travelled = -np.inf  # never renew: the steps teach more than another sketch
            else:
                self._variance = own
        diagonal = noise + own
        return Curvature.of(factors, np.ones(factors.shape[1]), diagonal, diagonal < 0, unit)

    def _conjugate(self, move: Array, turn: Array) -> tuple[Array, Array]:
        """Return the pair as if the last line search had been exact, as conjugate gradients' is."""
        if not self._pairs:
            return move, turn
        last_move, last_turn = self._pairs[-1]
        share = (move @ last_turn + turn @ last_move) / (2 * last_move @ last_turn)
        own_move, own_turn = move - share * last_move, turn - share * last_turn
        is_new = own_move @ own_turn > _NEW_CURVATURE * move @ turn
        return (own_move, own_turn) if is_new else (move, turn)

    def _is_slow(self) -> bool:
        """Whether the steps that remain at the present rate cost more than the exact Hessian."""
        if len(self._errors) <= _WINDOW + 1:
            return False
        now, before = min(self._errors), min(self._errors[:-_WINDOW])
        affordable = 12 + min(self._term.table.shape) / 25
        return now * (now / before) ** (affordable / _WINDOW) > self._tolerance

    @serial_blas()  # whose threads would else spin on through the next pass
    def _inverse_times(self, base: Curvature, vector: Array) -> Array:
        shares = []
        for move, turn in reversed(self._pairs):
            shares.append(move @ vector / (move @ turn))
            vector = vector - shares[-1] * turn
        vector = base.solve(vector[:, None])[0][:, 0]
        for (move, turn), share in zip(self._pairs, reversed(shares), strict=True):
            vector = vector + (share - turn @ vector / (move @ turn)) * move
        return vector

    def _sketched(self, point: DualPoint, noise: Array) -> tuple[Array, Array]:
        """Return the common factors of some draws, and the variance that they leave each column."""
        n_columns = len(noise)
        rows = self._term.thinned(point.terms[0], _SKETCH_ROWS)
        variance = np.einsum("nr,nr->r", rows, rows)
        sd = np.sqrt(variance + noise)
        parts = np.array_split(rows, min(1 + rows.size // _PART_ENTRIES, _MOST_PARTS))
        # The rows themselves are random probes that already lean towards the factors. They
        # count as divided by `sd`, which is cheaper to do to the thin matrices beside them.
        probe = (rows[:: -(-len(rows) // min(_SKETCH_RANK, n_columns))] / sd**2).T
        iterated = sum(on_threads(lambda part: part.T @ (part @ probe), parts))
        basis = np.linalg.qr(iterated / sd[:, None])[0]
        projected = np.vstack(on_threads(partial(dot, right=basis / sd[:, None]), parts))
        strength, axes = np.linalg.eigh(projected.T @ projected)
        factors = basis @ axes * np.sqrt(np.maximum(strength, 0))
        # Keep the factors that stand clear of what sampling noise makes of the remainder.
        remainder = np.sum(variance / sd**2) - np.cumsum(strength[::-1])[::-1] + strength
        remainder /= n_columns - np.arange(len(strength))[::-1]
        edge = _ABOVE_EDGE * (1 + np.sqrt(n_columns / len(rows))) ** 2
        clear = np.flatnonzero(strength > edge * np.maximum(remainder, _ROUNDING))
        factors = sd[:, None] * factors[:, clear[0] if clear.size else len(strength) :]
        return factors, np.maximum(variance - np.sum(factors**2, axis=1), _LEAST_OWN * variance)
