"""Moments of the user's free variables, which may be functions of θ."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.tracing import Trace
from pymc_mee._graphs.traversal import sources
from pymc_mee._utils.typing import Array

_DRAWS = 100_000  # for a nonlinear function of θ that no set of nodes covers
_MAX_NUMBERS = 20_000_000
_STANDARD_ERRORS = 3


class EnsembleMoments(NamedTuple):
    """The mean and sd under P* of each free variable."""

    mean: xr.Dataset
    sd: xr.Dataset


def free_moments(estimation: Estimation, names: Sequence[str] | None = None) -> EnsembleMoments:
    """Return the moments of the free variables, or of `names`. A scale has no spread."""
    unasked = np.zeros_like(estimation.solution.ensemble.mean)  # which spares a solve
    found = _moments(estimation, names, unasked)[:2]
    return EnsembleMoments(*map(estimation.description.axes.dataset, found))


def mean_errors(estimation: Estimation) -> xr.Dataset:
    """Return the numerical error of each free variable's mean."""
    found = _moments(estimation, None, estimation.solution.ensemble.mean_error)
    return estimation.description.axes.dataset(found[2])


def _moments(
    estimation: Estimation, names: Sequence[str] | None, error: Array
) -> list[dict[str, Array]]:
    """Return the means, the sds and the errors of the means, given the `error` of θ's."""
    description, ensemble = estimation.description, estimation.solution.ensemble
    stacked = np.stack([ensemble.mean, ensemble.sd, error])
    of_latents = description.parameters.split(stacked)
    found = {}
    for name in description.free if names is None else names:
        tensor = description.variables[name]
        if name in description.scales:
            found[name] = np.multiply.outer([1.0, 0.0, 0.0], estimation.scales[name])
        elif name in description.latents and description.latents[name].rv is tensor:
            found[name] = of_latents[name]
        else:
            function = description.trace([tensor], estimation.scales)
            used = sources([tensor])
            flags = {key: latent.rv in used for key, latent in description.latents.items()}
            entries = np.flatnonzero(description.parameters.join(flags))
            moments = _of_function(function, entries, estimation, error)
            found[name] = np.reshape(moments, (3, *function.shapes[0]))
    return [{name: np.array(x[k]) for name, x in found.items()} for k in range(3)]


def fitted_means(estimation: Estimation) -> dict[str, Array]:
    """Return the mean of each observed variable at E[φ]."""
    description = estimation.description
    means = description.means(estimation.solution.fitted, estimation.scales)
    if names := list(description.instruments):  # whose rows hold only moments of E[φ]
        means |= {str(k): x.to_numpy() for k, x in free_moments(estimation, names).mean.items()}
    return means


def _of_function(
    function: Trace, entries: Array, estimation: Estimation, error: Array
) -> list[Array]:
    """Return the three moments of a function of ``θ[entries]``."""
    ensemble = estimation.solution.ensemble
    if function.is_affine:
        slopes = function.jacobian(ensemble.mean)
        sd = np.sqrt(ensemble.covariance_of(slopes))
        return [function(ensemble.mean[None])[0], sd, abs(slopes) @ error]

    for position, factor in enumerate(ensemble.curve.factors):
        if np.isin(entries, factor.nonlinear).all():
            nodes = ensemble.nodes(position)
            if len(nodes.values) * function.size > _MAX_NUMBERS:
                break
            theta = np.tile(ensemble.mean, (len(nodes.values), 1))
            theta[:, factor.nonlinear] = nodes.values
            mean, sd = _weighted(function(theta), nodes.probability)
            spread = np.maximum(ensemble.sd[entries], np.finfo(float).tiny)
            return [mean, sd, sd * np.sum(error[entries] / spread)]

    count = min(_DRAWS, max(1000, _MAX_NUMBERS // (function.size + len(ensemble.mean))))
    theta = ensemble.draw(count, np.random.default_rng(estimation.seed))
    mean, sd = _weighted(function(theta), np.full(count, 1 / count))
    return [mean, sd, _STANDARD_ERRORS * sd / np.sqrt(count)]


@np.errstate(all="ignore")
def _weighted(values: Array, probability: Array) -> tuple[Array, Array]:
    used = probability > 0
    values, probability = values[used], probability[used]
    mean = probability @ values
    return mean, np.sqrt(probability @ (values - mean) ** 2)
