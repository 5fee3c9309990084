"""`sample_bayes`: choosing and preparing a PyMC sampler for the model's noise."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.exceptions import SamplingError
from pymc.initial_point import make_initial_point_fns_per_chain
from pymc.sampling.mcmc import _quiet_logging

from pymc_mee._bayes.explore import explore, has_few_points
from pymc_mee._bayes.likelihoods import (
    automatic,
    require_densities,
    with_half_widths,
    without_undefined_imputations,
)
from pymc_mee._bayes.population import Population
from pymc_mee._bayes.reflection import Reflector
from pymc_mee._bayes.region import Region, moving_bounds
from pymc_mee._bayes.step import SeededDEMetropolisZ
from pymc_mee._fit import fit
from pymc_mee._model.read import resolve_model
from pymc_mee._utils.arguments import RandomSeed, check_count, random_generator
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.monitor import logger
from pymc_mee._utils.typing import Array

type Point = dict[str, Array]

_THINNING = (10, 2000)  # the fewest and the most moves for each draw
_TUNE = 100  # enough, since the chains start within the posterior
# The keywords of `pymc.sample` that choose, start or tune NUTS.
_OF_NUTS = {"nuts", "nuts_sampler", "nuts_sampler_kwargs", "init", "n_init", "jitter_max_retries"}
_OF_NUTS |= {"target_accept", "max_treedepth", "early_max_treedepth", "step_scale", "Emax"}


def sample_bayes(
    draws: int = 1000,
    *,
    chains: int = 4,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    **kwargs: Any,
) -> xr.DataTree:
    """Sample the Bayesian posterior of the model that `pymc_mee.sample` takes.

    Under a smooth likelihood this is `pymc.sample`. Bounded noise makes the likelihood zero
    almost everywhere, so the region where it is positive is found first. The chains start there
    and move by `pymc.DEMetropolisZ`, thinned so that the draws are nearly independent. In a linear
    model with more than 6 parameters they move by `pymc.HamiltonianMC`, reflected at the walls.
    Models of up to 50 parameters with `Points` among them take the first way under any noise.

    Parameters
    ----------
    draws : int, default 1000
        The number of draws in each chain.
    chains : int, default 4
        The number of chains.
    model : pymc.Model, optional
        By default, the enclosing model.
    random_seed : int, sequence of int, Generator or RandomState, optional
        The same seed gives the same draws.
    progressbar : bool, default True
        Whether to show progress.
    **kwargs
        Passed to `pymc.sample`. Where NUTS is not the sampler, its settings such as
        ``target_accept`` and ``nuts_sampler`` are not used, nor is ``initvals``: the chains start
        from draws of the posterior. With a ``step`` of your own, they start at ``initvals`` if the
        posterior has a density there.

    Returns
    -------
    xarray.DataTree
        The result of `pymc.sample`, with a ``posterior_predictive`` group. For ``noise="auto"`` the
        half-width that `fit` chooses is used, and kept as ``<name>_half_width`` in the attributes
        of ``posterior``.

    Raises
    ------
    ModelError
        If some noise is exact, one-sided or discrete.
    InfeasibleError
        If no single value of the parameters fits all the data.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_mee as mee
    >>> with pm.Model():
    ...     slope = pm.Uniform("slope", 0, 5)
    ...     y = mee.Balance("y", slope * np.arange(3), noise=0.2, observed=[0.1, 1.9, 4.1])
    ...     bayes = mee.sample_bayes(random_seed=1, progressbar=False)  # doctest: +SKIP
    """
    model = resolve_model(model)
    draws, chains = check_count("draws", draws), check_count("chains", chains)
    rng = random_generator(random_seed)
    require_densities(model.observed_RVs)
    half_widths = {}
    if names := automatic(model):
        scales = fit(model, random_seed=random_seed, progressbar=bool(progressbar)).scales
        half_widths = {name: float(scales[name]) for name in names}
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    model = with_half_widths(without_undefined_imputations(model), half_widths)
    result = _sample(model, rng, draws=draws, chains=chains, progressbar=progressbar, **kwargs)
    if isinstance(result, xr.DataTree):
        result["posterior"].attrs.update({f"{k}_half_width": w for k, w in half_widths.items()})
    return result


def _sample(
    model: pm.Model, rng: np.random.Generator, *, chains: int, var_names: Any = None, **kwargs: Any
) -> xr.DataTree:
    """Sample the posterior, and predict every observation."""
    if kwargs.get("step"):
        if moving_bounds(model):
            kwargs["initvals"] = _starts_inside(model, rng, chains, kwargs.get("initvals"))
    elif moving_bounds(model) or has_few_points(model):
        found = explore(model, rng, True, kwargs.get("compile_kwargs"))
        model = found.region.model
        kwargs = _sampler_arguments(found, rng, chains, kwargs)
    # Prediction would draw any free variable that is not recorded from its prior.
    recorded = var_names and list(dict.fromkeys([*var_names, *(rv.name for rv in model.free_RVs)]))
    try:
        result = pm.sample(
            model=model, chains=chains, random_seed=rng, var_names=recorded, **kwargs
        )
    except SamplingError as error:
        raise ModelError(
            "The posterior has no density where the sampler starts. Look for NaN in the data and "
            f"for parameters out of their range. PyMC reports: {error}"
        ) from error
    if not isinstance(result, xr.DataTree):
        return result
    if model.observed_RVs:
        shared: dict[str, Any] = {
            key: kwargs[key] for key in ("backend", "compile_kwargs") if key in kwargs
        }
        shared |= {"random_seed": rng, "progressbar": False}
        with _quiet_logging(kwargs.get("quiet", False)):
            pm.sample_posterior_predictive(result, model, extend_inferencedata=True, **shared)
    if var_names:
        result["posterior"] = result["posterior"].to_dataset()[list(var_names)]
    return result


def _starts(found: Population | Reflector, rng: np.random.Generator, chains: int) -> list[Point]:
    return [found.region.space.as_point(point) for point in rng.choice(found.points, chains)]


def _starts_inside(
    model: pm.Model, rng: np.random.Generator, chains: int, initvals: Any
) -> list[Point]:
    """Return the user's starts if the posterior has a density at all of them, else other ones."""
    if initvals:
        functions = make_initial_point_fns_per_chain(model=model, overrides=initvals, chains=chains)
        starts = [function(int(rng.integers(2**30))) for function in functions]
        region = Region(model)
        flat = [np.hstack([np.ravel(x[name]) for name in region.space.example]) for x in starts]
        if np.all(region.log_posterior(region.space.encode(np.array(flat))) > -np.inf):
            return starts
        logger.warning("`initvals` is not used: the posterior has no density there.")
    return _starts(explore(model, rng, False), rng, chains)


def _sampler_arguments(
    found: Population | Reflector, rng: np.random.Generator, chains: int, given: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments with which `pymc.sample` explores the feasible region."""
    if unused := ", ".join(f"`{key}`" for key in given if key in _OF_NUTS):
        logger.warning(f"This posterior is not sampled by NUTS, so these are not used: {unused}.")
    given = {key: value for key, value in given.items() if key not in _OF_NUTS}
    region, starts = found.region, _starts(found, rng, chains)
    if isinstance(found, Reflector):
        step = found.step
    else:
        step = SeededDEMetropolisZ(
            region.model.value_vars,
            space=region.space,
            history=found.points,
            thinning=int(np.clip(found.memory, *_THINNING)),
            lamb=found.jump,
            model=region.model,
            initial_point=starts[0],
            compile_kwargs=given.get("compile_kwargs"),
        )
    return {"tune": _TUNE} | given | {"initvals": starts, "step": step}
