"""`fit` and `sample`: from a PyMC model to its `Fit`, or straight to draws."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_mee._fitting.solve_model import resume, solve_model
from pymc_mee._model.conditions import require_conditions
from pymc_mee._model.description import Description
from pymc_mee._model.read import read_model, resolve_model
from pymc_mee._numerics.solver import solve
from pymc_mee._numerics.solver.weight import Weight, read_weight
from pymc_mee._results.export.saved import SavedFit, read_saved
from pymc_mee._results.fit import Fit
from pymc_mee._utils.arguments import (
    RandomSeed,
    check_count,
    check_executor,
    check_of,
    check_positive,
    check_share,
    random_generator,
)
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.monitor import TIME_LIMIT

_EQUAL_WEIGHTS = 0.5  # of the two entropies, as in the paper


def fit(
    model: pm.Model | None = None,
    *,
    tol: float | None = None,
    start: Fit | xr.DataTree | None = None,
    scales: str | Sequence[str] | None = None,
    entropy_weight: float | str | None = None,
    time_limit: float = TIME_LIMIT,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> Fit:
    """Find the densities nearest to a model's priors and noise laws that match its data on average.

    The model is not changed, and later changes to it do not reach the result. A free variable that
    only sets the spread of the noise or of other variables is fixed by empirical Bayes.

    Parameters
    ----------
    model : pymc.Model, optional
        The model, or a Bambi model. Defaults to the enclosing one.
    tol : float, optional
        The accuracy wanted of the means, as a share of each prior's width. The default depends on
        the method of integration.
    start : Fit or xarray.DataTree, optional
        An earlier fit of this model, or its draws. With the same data and `entropy_weight` it is
        rebuilt at once; otherwise it is only the starting point.
    scales : str or sequence of str, optional
        The names of the free variables to fix by empirical Bayes, in place of those that are found
        to set only a spread. With ``[]``, all variables are tilted.
    entropy_weight : float or {"auto", "cv"}, optional
        Golan's γ: minimise (1 − γ)·KL(P) + γ·Σ KL(Q). A larger value follows the data more closely.
        For an inverse problem, "auto" fits about as closely as the noise warrants, and "cv"
        cross-validates. The default is 0.5, or the rule that `start` followed.
    time_limit : float, default 600
        The seconds that one solve of one independent block may take, here and in later refits.
        Past it there is an error, never another result. ``float("inf")`` lifts it.
    random_seed : int, sequence of int, Generator or RandomState, optional
        The same seed gives the same result.
    progressbar : bool, default True
        Whether long work shows its progress.
    executor : concurrent.futures.Executor, optional
        Spreads the evaluations of the model.

    Returns
    -------
    Fit

    Raises
    ------
    ModelError
        If the model, its data or an argument cannot be used.
    InfeasibleError
        If no density matches the data.
    ConvergenceError
        If `tol` is not reached within the budget.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_mee as mee
    >>> with pm.Model():
    ...     slope = pm.Uniform("slope", 0, 4)
    ...     _ = mee.Balance("y", slope * np.arange(3), noise=0.5, observed=[0.1, 1.2, 1.9])
    ...     result = mee.fit()
    >>> round(float(result.mean["slope"]), 1)
    1.0
    """
    if tol is not None:
        tol = check_share("tol", tol)
    weight = read_weight(_EQUAL_WEIGHTS if entropy_weight is None else entropy_weight)
    time_limit = check_positive("time_limit", time_limit)
    check_executor(executor)
    seed = int(random_generator(random_seed).integers(2**31))
    model, names = resolve_model(model), _scale_names(scales)
    description = read_model(model, names)
    saved = (
        None
        if start is None
        else read_saved(start._estimation if isinstance(start, Fit) else start)
    )
    if saved and saved.chosen and entropy_weight is None:
        weight = read_weight(saved.chosen.rule)
    if saved and saved.version == 1 and names is None and isinstance(weight, Weight):
        description = _as_released(model, description, saved, weight, tol, time_limit)
    resumed = saved.start(description) if saved else None
    estimation = solve_model(
        description,
        weight=weight,
        time_limit=time_limit,
        tol=tol,
        seed=resumed.seed if resumed and random_seed is None else seed,
        start=resumed,
        progressbar=progressbar,
        executor=executor,
    )
    require_conditions(description, estimation.scales, estimation.solution.ensemble.draw)
    return Fit(estimation)


def _scale_names(scales: Any) -> list[str] | None:
    if scales is None:
        return None
    is_list = isinstance(scales, Iterable) and not isinstance(scales, str | Mapping | Variable)
    names: list[Any] = list(scales) if is_list else [scales]
    if not all(isinstance(name, str) for name in names):
        raise ModelError(
            f"`scales` must list the names of free variables, as in ['sigma'], not {scales!r}. To "
            "fix a scale's value, write the number into the model."
        )
    return names


def _as_released(
    model: pm.Model,
    description: Description,
    saved: SavedFit,
    weight: Weight,
    tol: float | None,
    time_limit: float,
) -> Description:
    """Class the variables as a fit of format version 1 did, if that brings the very fit back."""
    try:
        released = read_model(model, saved.scale_names)
        start = saved.start(released)
    except ModelError:
        return description
    solver = partial(solve, tol=tol, seed=saved.seed, time_limit=time_limit)
    is_same = start and resume(released, start, weight.noise, solver)
    return released if is_same else description


def sample(
    draws: int = 1000,
    *,
    chains: int = 4,
    of: str = "ensemble",
    model: pm.Model | None = None,
    tol: float | None = None,
    start: Fit | xr.DataTree | None = None,
    scales: str | Sequence[str] | None = None,
    entropy_weight: float | str | None = None,
    time_limit: float = TIME_LIMIT,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> xr.DataTree:
    """Fit a model and draw from the result, as ``fit(...).sample(...)`` does.

    Parameters
    ----------
    draws : int, default 1000
        The number of draws in each chain.
    chains : int, default 4
        The number of chains. All draws are independent.
    of : {"ensemble", "estimate"}, default "ensemble"
        As for `Fit.sample`.
    model, tol, start, scales, entropy_weight, time_limit, progressbar, executor
        As for `fit`.
    random_seed : int, sequence of int, Generator or RandomState, optional
        Seeds both the fit and the draws.

    Returns
    -------
    xarray.DataTree
        As from `Fit.sample`.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_mee as mee
    >>> with pm.Model():
    ...     slope = pm.Uniform("slope", 0, 4)
    ...     _ = mee.Balance("y", slope * np.arange(3), noise=0.5, observed=[0.1, 1.2, 1.9])
    ...     draws = mee.sample(500, random_seed=1)
    >>> draws["posterior"]["slope"].shape
    (4, 500)
    """
    draws, chains = check_count("draws", draws), check_count("chains", chains)
    check_of(of)
    result = fit(
        model,
        tol=tol,
        start=start,
        scales=scales,
        entropy_weight=entropy_weight,
        time_limit=time_limit,
        random_seed=random_seed,
        progressbar=progressbar,
        executor=executor,
    )
    return result.sample(draws, chains=chains, of=of, random_seed=random_seed)
