"""The least widening of the noise that makes the data feasible, by linear programming.

It is a Chebyshev fit over the convex hull of φ. Rows and points of φ enter the programme only as
they are needed (row and column generation). Its solution is a mixture of real points that meets the
widened balances, which proves that the widening works. An operator is too large for that, and gets
a fit in a high norm, which proves a widening a little above the least.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from pymc_mee._numerics.dual.dual import Dual
from pymc_mee._numerics.dual.terms import LinearTerm, Term, tolerance_unit
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import largest

type Reach = Callable[[Array, bool], Dual]  # a direction and thoroughness -> the furthest points

_MOST_ROUNDS = 150
_NEW_ROWS, _NEW_POINTS = 60, 8
_CLOSE = 0.01  # the relative gap between the bounds at which to stop
_TINY = 1e-9  # a breach of a balance, in its unit, that is the programme's own inexactness
_TOLERANCES = (1e-10, 1e-7)  # of the simplex method: the tightest that it takes, then its default
MOST_WORK = 3e10  # entries of the programme times simplex steps: a minute or two
_SET_UP = 50  # the steps that building a programme is worth
_POWERS = (2, 8, 32)  # of norms that lead to the largest misfit, which is too rough to start on
_NORM_STEPS = 60  # in each, which bring a blur within 1% of the programme's answer


class Slack(NamedTuple):
    """Bounds on the least slack, and the direction that proves the lower one."""

    enough: float
    needed: float
    certificate: Array


class Widening:
    """Finds the least s with lower − s·rate ≤ target − E[φ] ≤ upper + s·rate."""

    def __init__(
        self, dual: Dual, hint: Array, reach: Reach | None, tick: Callable[[], None], work: float
    ) -> None:
        self._work_left = work
        self._dual, self._reach, self._tick = dual, reach, tick
        self._hint = np.abs(hint) * dual.unit
        self._linear = [term for term in dual.terms if isinstance(term, LinearTerm)]
        self._points = [np.zeros((len(hint), 0)) for _ in self._curved(dual)]
        self._add_points(dual, hint)

    @staticmethod
    def _curved(dual: Dual) -> list[Term]:
        return [term for term in dual.terms if not isinstance(term, LinearTerm)]

    def least(self, lower: Array, upper: Array, rate: Array, decisive: float) -> Slack | None:
        """Return the slack, with its bounds on one side of `decisive` if possible.

        Returns None if no slack is enough, or if the work runs out before one is found.
        """
        if self._dual.has_operator:
            return None  # the programme would be far too large
        unit, target = self._dual.unit, self._dual.balances.target
        bounded = np.flatnonzero(np.isfinite(lower) | np.isfinite(upper))
        rows = bounded[largest(self._hint[bounded], 3 * _NEW_ROWS)]
        best = None
        for _ in range(_MOST_ROUNDS):
            self._tick()
            solved = self._solve(rows, lower, upper, rate)
            if solved is None:
                return best
            slack, fitted, certificate = solved
            left = target - fitted
            excess = (np.maximum(lower - left, left - upper) - slack * rate) / unit
            excess[rows] = 0
            broken = largest(excess, _NEW_ROWS, above=_TINY)
            rows = np.concatenate([rows, broken])
            gain = self._add_points(self._dual, certificate)
            if broken.size:
                continue
            if slack <= decisive:
                return Slack(slack, 0.0, certificate)
            close = min(_CLOSE * slack, max(0.5 * (slack - decisive), _TINY * slack))
            for thorough in (False, True) if self._reach else ():
                if self._reach and gain <= close:
                    gain += self._add_points(self._reach(certificate, thorough), certificate)
            best = Slack(slack, slack - gain if gain <= close else 0.0, certificate)
            if gain <= close:
                break
        return best

    def least_misfit(self, lower: Array, upper: Array, rate: Array) -> Array | None:
        """Return target − E[φ] where it needs little slack, if φ is linear on a plain box."""
        term, target = self._linear[0], self._dual.balances.target
        if len(self._dual.terms) > 1 or term.law.totals:
            return None
        law, scale = term.law, tolerance_unit(term.law)

        def norm(point: Array, power: int) -> tuple[float, Array]:
            self._tick()
            left = target - term.design @ (scale * point)
            excess = (left - np.clip(left, lower, upper)) / rate
            size = np.linalg.norm(excess, power) + _TINY
            slopes = (excess / size) ** (power - 1) / rate
            return float(size), -scale * (slopes @ term.design)

        point = np.zeros(law.size)
        box = optimize.Bounds((law.lower - law.center) / scale, (law.upper - law.center) / scale)
        options = {"maxiter": _NORM_STEPS, "gtol": 0}
        for power in _POWERS:
            point = optimize.minimize(
                norm, point, (power,), "L-BFGS-B", True, bounds=box, options=options
            ).x
        return target - term.design @ (scale * point)

    def _add_points(self, dual: Dual, direction: Array) -> float:
        """Add each term's lowest points along a direction, and return how much lower they lie."""
        gain = 0.0
        for index, term in enumerate(self._curved(dual)):
            found = term.design @ term.lowest(direction @ term.design, count=_NEW_POINTS).T
            known = (direction @ self._points[index]).min(initial=np.inf)
            gain += max(known - direction @ found[:, 0], 0.0)
            self._points[index] = np.hstack(
                [self._points[index], found[:, direction @ found < known]]
            )
        return gain

    def _solve(
        self, rows: Array, lower: Array, upper: Array, rate: Array
    ) -> tuple[float, Array, Array] | None:
        """Solve on some rows. Return the slack, E[φ] on all rows, and the prices of the rows."""
        unit, target = self._dual.unit[rows], self._dual.balances.target[rows]
        matrices = [term.design for term in self._linear] + self._points
        scales = [tolerance_unit(term.law) for term in self._linear]
        bounds = [
            np.column_stack([term.law.lower, term.law.upper]) / scale[:, None]
            - (term.law.center / scale)[:, None]
            for term, scale in zip(self._linear, scales, strict=True)
        ]
        sums = [
            (group, scales[0][group], 0.0) for term in self._linear for group in term.law.totals
        ]
        for points in self._points:
            # Far points get small weights, which the solver's tolerance must not swallow.
            scales.append(1 / np.sqrt(1 + np.abs(points[rows] / unit[:, None]).max(axis=0)))
            first = sum(map(len, bounds))
            sums.append((first + np.arange(points.shape[1]), scales[-1], 1.0))
            bounds.append(np.tile([0, np.inf], (points.shape[1], 1)))
        blocks = [sparse.csr_array(m[rows] * s) for m, s in zip(matrices, scales, strict=True)]
        sides = [
            sparse.hstack([*(sign * block for block in blocks), -rate[rows, None]]) / unit[:, None]
            for sign in (-1, 1)
        ]
        limits = np.concatenate([upper[rows] - target, target - lower[rows]]) / np.tile(unit, 2)
        finite = np.isfinite(limits)
        n_variables = sides[0].shape[1]
        equalities = sparse.lil_array((len(sums), n_variables))
        for row, (columns, weights, _) in enumerate(sums):
            equalities[row, columns] = weights
        inequalities = sparse.vstack(sides, format="csr")[finite]
        for tolerance in _TOLERANCES:
            steps = int(min(self._work_left / (1 + inequalities.nnz), 2**30)) - _SET_UP
            if steps <= 0:
                return None
            result = optimize.linprog(
                np.eye(1, n_variables, n_variables - 1)[0],
                A_ub=inequalities,
                b_ub=limits[finite],
                A_eq=equalities,
                b_eq=[total for *_, total in sums],
                bounds=np.vstack([*bounds, [0, np.inf]]),
                options={"primal_feasibility_tolerance": tolerance, "maxiter": steps},
            )
            self._work_left -= (_SET_UP + result.nit) * inequalities.nnz
            if result.success:
                break
        else:
            return None
        prices = np.zeros(len(limits))
        prices[finite] = result.ineqlin.marginals
        certificate, fitted = np.zeros((2, len(lower)))
        certificate[rows] = np.subtract(*np.split(prices, 2)) / unit
        shares = np.split(result.x, np.cumsum([len(scale) for scale in scales]))
        for matrix, scale, share in zip(matrices, scales, shares, strict=False):
            fitted += matrix @ (scale * share)
        return float(result.x[-1]), fitted, certificate
