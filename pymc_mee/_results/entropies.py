"""Entropies on a scale from 0 to 1, whatever the units."""

import numpy as np
import xarray as xr

from pymc_mee._fitting.record import Estimation
from pymc_mee._numerics.laws import Law
from pymc_mee._numerics.solver import Ensemble, Solution
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

MEASURES = ["divergence", "exp_neg_kl", "golan_s"]


def normalized_entropy(estimation: Estimation, by: str) -> xr.Dataset:
    """Return the measures along the dim ``measure``, for the two parts or for each entry."""
    if by not in ("part", "entry"):
        raise ModelError(f'`by` must be "part" or "entry", not {by!r}.')
    description, solution = estimation.description, estimation.solution
    signal, noise = _of_parameters(solution.ensemble), _of_noise(solution)
    if by == "entry":
        arrays = description.parameters.split(_measures(*signal))
        arrays |= description.rows.split(_measures(*noise))
        dataset = description.axes.dataset(arrays, ["measure"])
    else:
        parts = {"parameters": signal, "noise": noise[:, ~np.isnan(noise[0])]}
        totals = {k: x.sum(axis=1) if x.size else np.full(2, np.nan) for k, x in parts.items()}
        dataset = xr.Dataset({name: ("measure", _measures(*x)) for name, x in totals.items()})
    return dataset.assign_coords(measure=MEASURES)


@np.errstate(all="ignore")
def _measures(divergence: Array, log_count: Array) -> Array:
    divergence = np.maximum(divergence, 0)
    return np.array([divergence, np.exp(-divergence), 1 - divergence / log_count])


def _log_count(law: Law) -> Array:
    """Return the log of the number of points where a law is discrete and uniform, else NaN."""
    return np.where((law.log_volume > 0) & ~law.is_interval, law.log_volume, np.nan)


def _shared(divergence: Array, law: Law) -> Array:
    """Divide the divergence of entries that depend on each other equally among them."""
    for group in law.groups:
        divergence[group] = divergence[group].mean()
    return divergence


def _of_parameters(ensemble: Ensemble) -> Array:
    """Return the divergence and the log count of each entry of θ."""
    linear, found = ensemble.curve.linear, np.empty((2, ensemble.curve.n_parameters))
    tilted = linear.law.tilt(ensemble.linear_tilt)
    divergence = _shared(-ensemble.linear_tilt * tilted.mean - tilted.log_mgf, linear.law)
    found[:, linear.parameters] = divergence, _log_count(linear.law)
    for factor, part in zip(ensemble.curve.factors, ensemble.factors, strict=True):
        cube_map = factor.cube_map
        uniform = cube_map.levels.all() and np.isclose(
            cube_map.log_volume, np.log(cube_map.levels).sum()
        )
        log_count = cube_map.log_volume + _log_count(factor.law).sum() if uniform else np.nan
        totals = np.array([[part.moments.divergence], [log_count]])
        found[:, part.parameters] = totals / len(part.parameters)
    return found


def _of_noise(solution: Solution) -> Array:
    """Return the same for each row; NaN for one that is missing or has no noise."""
    noise = solution.problem.noise
    found = [_shared(solution.noise_divergence.copy(), noise), _log_count(noise)]
    return np.where(solution.problem.noisy, found, np.nan)
