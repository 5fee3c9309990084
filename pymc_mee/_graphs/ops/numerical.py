"""From the values that an op receives to the solver's curves and ensembles, each built once.

A value, its gradient and its draws are separate nodes that need the same integral, and a sampler
asks for it again on every step. Nothing here depends on the order of the calls.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from pytensor.graph.fg import FrozenFunctionGraph

from pymc_mee._graphs.ops.arguments import check_bounds, check_noise, check_observed, require_length
from pymc_mee._graphs.tracing import split_curve, trace
from pymc_mee._numerics.laws import interval_noise, uniform_prior
from pymc_mee._numerics.problem import Curve, Problem
from pymc_mee._numerics.solver import Ensemble, Solution, integrate, solve
from pymc_mee._utils.errors import ConvergenceError
from pymc_mee._utils.typing import Array

SEED = 0  # for the choice of nodes, which must be a function of the inputs
_CACHED_NUMBERS = 2**24
_CACHED_RESULTS = 256
_FEW_NODES = 20_000  # for each factor, below which a finer integral costs milliseconds
_FINER = 1e-8  # the tolerance of that integral


@dataclass(frozen=True)
class FrozenArrays:
    """Arrays that compare by content."""

    arrays: tuple[Array, ...] = field(compare=False)
    digest: bytes

    @classmethod
    def of(cls, *arrays: Array) -> "FrozenArrays":
        digest = hashlib.sha256(repr([(array.shape, array.dtype.str) for array in arrays]).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array))
        # Backends reuse their buffers.
        return cls(tuple(array.copy() for array in arrays), digest.digest())


type Function = tuple[FrozenFunctionGraph, FrozenArrays]  # a curve's graph, and its data


def _remembered(size: Callable[[Any], int]) -> Callable:
    """Keep a function's latest results, given about how many numbers each of them holds."""

    def share(result: Any) -> int:
        return int(np.clip(size(result), _CACHED_NUMBERS // _CACHED_RESULTS, _CACHED_NUMBERS // 2))

    return cached(LRUCache(_CACHED_NUMBERS, getsizeof=share), lock=Lock())


def _ensemble_size(ensemble: Ensemble) -> int:
    """Return about how many numbers an ensemble holds."""
    n_rows = len(ensemble.fitted)
    return n_rows * len(ensemble.mean) + (n_rows + ensemble.n_nodes) * 2 * min(10 + n_rows, 64)


@cached(LRUCache(4), lock=Lock())
def _stacked_curve(functions: tuple[Function, ...], box: FrozenArrays) -> tuple[Curve, list[slice]]:
    """Return one curve whose rows are φ and then any other curves, and the rows of each."""
    lower, upper = box.arrays
    theta = functions[0][0].inputs[0].type("theta")
    outputs = []
    givens: dict[Any, Array] = {}
    for graph, data in functions:
        inputs = [variable.type() for variable in graph.inputs[1:]]
        outputs += graph.bind([theta, *inputs])
        givens.update(zip(inputs, data.arrays, strict=True))
    traced = trace(outputs, [theta], givens, shapes=[lower.shape])
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in traced.shapes])

    def row_label(row: int) -> str:
        return f"phi[{row}]" if row < ends[0] else "a derivative of phi"

    curve = split_curve(traced, uniform_prior(lower, upper), "theta[{}]".format, row_label)
    return curve, list(map(slice, [0, *ends], ends))


@_remembered(lambda result: _ensemble_size(result[0]))
def stacked_ensemble(
    functions: tuple[Function, ...], box: FrozenArrays, multipliers: FrozenArrays
) -> tuple[Ensemble, list[slice]]:
    """Integrate P* with other curves as extra rows, whose multipliers are 0.

    The split into terms then suits those curves too: data that are exactly 0 can hide a
    parameter from φ but not from its derivative.
    """
    curve, rows = _stacked_curve(functions, box)
    [lam] = multipliers.arrays
    require_length("lam", len(lam), rows[0].stop)
    ensemble = integrate(curve, np.pad(lam, (0, rows[-1].stop - len(lam))), seed=SEED)
    return _sharpened(ensemble, np.ptp(box.arrays, axis=0)), rows


def _sharpened(ensemble: Ensemble, widths: Array) -> Ensemble:
    """Add digits where they are cheap, since derivatives lose some against the means."""
    curve = ensemble.curve
    smooth = ensemble.method == "cubature" and ensemble.n_nodes < _FEW_NODES * len(curve.factors)
    if smooth and np.any(ensemble.mean_error > _FINER * widths):
        with suppress(ConvergenceError):
            return integrate(curve, ensemble.multipliers, tol=_FINER, start=ensemble, seed=SEED)
    return ensemble


@_remembered(lambda solution: _ensemble_size(solution.ensemble))
def solution_of(phi: Function, box: FrozenArrays, balances: FrozenArrays) -> Solution:
    """Solve the balances, given as the two ends of the noise and the observations."""
    low, high, observed = balances.arrays
    check_bounds(*box.arrays)
    curve, [rows] = _stacked_curve((phi,), box)
    require_length("observed", len(observed), rows.stop)
    for end in (low, high):
        require_length("noise", len(end) if len(end) != 1 else None, rows.stop)
    check_observed(observed)
    check_noise(low, high, observed)
    missing = np.isnan(observed)
    noise = interval_noise(np.where(missing, 0.0, low), np.where(missing, 0.0, high))
    return solve(Problem(curve, observed, noise, 1.0 - missing, "observed[{}]".format), seed=SEED)
