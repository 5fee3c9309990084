"""Refits on more and more of the observations."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import xarray as xr

from pymc_mee._fitting.record import Estimation
from pymc_mee._numerics.solver import Solution
from pymc_mee._results.moments import free_moments
from pymc_mee._results.response import mean_response
from pymc_mee._results.sensitivity.norms import BalanceJacobian, spectral_norm
from pymc_mee._results.uncertainty.stderr import Uncertainty
from pymc_mee._results.variables import FreeVariables
from pymc_mee._utils.arguments import check_count
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.parallel import map_with_progress
from pymc_mee._utils.typing import Array

_SIZES = 8
_FEWEST = 5


def growing_fits(
    estimation: Estimation,
    sizes: Iterable[int] | None,
    rng: np.random.Generator | None,
    progressbar: bool,
) -> xr.Dataset:
    """Refit on nested subsets of the noisy rows: the first ones, or random ones given `rng`."""
    estimation.description.require_additive("asymptotics", "Fit each size as its own model.")
    problem = estimation.solution.problem
    rows = np.flatnonzero(problem.noisy)
    if not rows.size:  # then the exact balances are the data
        rows = np.flatnonzero(problem.weights > 0)
    if problem.noise.groups:
        raise ModelError(
            f"The noise of {problem.row_label(int(problem.noise.groups[0][0]))} is correlated with "
            "that of other rows, which cannot be left out alone. Fit each size as its own model."
        )
    rows = rows if rng is None else rng.permutation(rows)
    counts = _read_sizes(sizes, len(rows))
    variables = FreeVariables.of(estimation)
    slopes = FreeVariables.affine(estimation).slopes(estimation.solution.mean)
    solutions: list[Solution] = []

    def measure(count: int) -> dict[str, Array | float]:
        weights, solution = problem.weights.copy(), estimation.solution
        weights[rows[count:]] = 0
        if count < len(rows):
            start = solutions[-1] if solutions else None
            subset = replace(problem, weights=weights)
            solution = estimation.resolve(subset, start=start)
        refit, jacobian = replace(estimation, solution=solution), BalanceJacobian(solution)
        uncertainty, moments = Uncertainty.of(refit), free_moments(refit)
        change = _divergence(solution, solutions.pop()) if solutions else np.nan
        solutions.append(solution)
        return {
            "multipliers_norm": jacobian.inverse_norm,
            "z_norm": jacobian.z_inverse_norm,
            "mean_norm": spectral_norm(mean_response(solution, slopes)),
            "condition": jacobian.condition,
            "divergence": solution.ensemble.divergence,
            "change": change,
            "estimate": variables.at(uncertainty.estimate.theta),
            "stderr": uncertainty.errors(variables).stderr,
            "ensemble_mean": variables.layout.join(moments.mean),
            "ensemble_sd": variables.layout.join(moments.sd),
        }

    found = map_with_progress(measure, counts, progressbar, None)
    columns = {key: np.array([row[key] for row in found]) for key in found[0]}
    return xr.Dataset(
        {key: (("r", "parameter")[: x.ndim], x) for key, x in columns.items()},
        {"r": counts, "parameter": variables.layout.labels()},
    )


def _read_sizes(sizes: Iterable[int] | None, total: int) -> list[int]:
    if sizes is None:
        smallest = min(_FEWEST, -(-total // 2))
        return np.unique(np.geomspace(smallest, total, _SIZES).round().astype(int)).tolist()
    given = sizes if isinstance(sizes, Iterable) else ()
    counts = sorted({check_count("sizes", size) for size in given})
    if not counts or counts[-1] > total:
        raise ModelError(
            f"`sizes` must list numbers of observations from 1 to {total:,}, not {sizes!r}."
        )
    return counts


def _divergence(new: Solution, old: Solution) -> float:
    """Return KL(new P* ‖ old P*)."""
    used = old.multipliers != 0
    shift = old.multipliers[used] @ (new.fitted - old.fitted)[used]
    return max(new.ensemble.divergence - old.ensemble.divergence + float(shift), 0.0)
