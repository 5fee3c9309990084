"""What settles as observations accumulate, and what does not."""

from collections.abc import Iterable

import pymc as pm
import xarray as xr

from pymc_mee._fit import fit
from pymc_mee._results.fit import Fit
from pymc_mee._results.sensitivity.asymptotics import growing_fits
from pymc_mee._utils.arguments import RandomSeed, random_generator
from pymc_mee._utils.operators import require_factors


def asymptotics(
    model: Fit | pm.Model | None = None,
    sizes: Iterable[int] | None = None,
    *,
    shuffle: bool = True,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Refit on growing subsets of the observations.

    Exact balances and inequalities are in every subset, and scales keep the full data's values.

    Parameters
    ----------
    model : Fit or pymc.Model, optional
        A fit, or a model to fit first. Defaults to the enclosing model.
    sizes : list of int, optional
        The numbers of noisy observations. The default is up to eight, from 5 to all of them.
    shuffle : bool, default True
        Whether observations are added in random order, or else in the model's.
    random_seed : int, sequence of int, Generator or RandomState, optional
        The same seed gives the same result.
    progressbar : bool, default True
        Whether long work shows its progress.

    Returns
    -------
    xarray.Dataset
        Along ``r``: ``multipliers_norm``, ``z_norm`` and ``mean_norm``, the norms of the
        derivatives in the observations, and ``condition``, as from `Fit.sensitivity`; the KL
        ``divergence`` of P* from the prior, and its ``change``, the KL divergence from the P*
        before it. Along ``r`` and ``parameter``: ``estimate``, ``stderr``, ``ensemble_mean`` and
        ``ensemble_sd``.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_mee as mee
    >>> y = 1 + np.random.default_rng(0).uniform(-0.3, 0.3, 1000)
    >>> with pm.Model():
    ...     _ = mee.Balance("y", pm.Uniform("level", -5, 5), noise=1, observed=y)
    ...     growth = mee.asymptotics(sizes=[10, 1000], random_seed=1)
    >>> growth["mean_norm"].round(2).values
    array([0.32, 0.03])
    >>> growth["ensemble_sd"].round(1).values.ravel()
    array([2.8, 2.8])
    """
    rng = random_generator(random_seed)
    if not isinstance(model, Fit):
        model = fit(model, random_seed=rng, progressbar=progressbar)
    require_factors(model._estimation.solution.problem.curve.linear.design, "asymptotics")
    return growing_fits(model._estimation, sizes, rng if shuffle else None, progressbar)
