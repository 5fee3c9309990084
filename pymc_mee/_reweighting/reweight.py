"""Maximum entropy on given draws: reweight a simulation or a posterior to meet new data."""

import operator
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pymc_mee._distributions.noise import read_noise
from pymc_mee._graphs.noise_bounds import align_noise
from pymc_mee._numerics.laws import Law
from pymc_mee._reweighting.columns import Columns
from pymc_mee._reweighting.draws import Draws, with_draws
from pymc_mee._reweighting.predictions import Predictions, read_predictions, require_finite
from pymc_mee._reweighting.solve import solve_on_draws
from pymc_mee._reweighting.table import DrawTable
from pymc_mee._reweighting.term import DrawTerm
from pymc_mee._utils.arguments import RandomSeed, check_count, check_share, random_generator
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import Aligned
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import as_floats
from pymc_mee._utils.weights import effective_size, resampled


class Reweighting:
    """The result of `reweight`.

    Attributes
    ----------
    weights : ndarray
        One for each draw, summing to 1. Chains follow one another.
    multipliers : ndarray
        λ, by column. A weight is proportional to its prior weight times ``exp(-row @ λ)``.
    fitted : ndarray
        The weighted mean of each column.
    ess : float
        The effective number of draws, ``1 / sum(weights**2)``.
    effective_fraction : float
        ``exp(-KL)`` of the weights from the prior weights: the share of the ensemble that remains.
    column_ess : ndarray
        How many draws carry each column's weighted variance, and so its balance. It is near a
        third of `ess` for a normal column, and near 1 where one outlier decides the fit, however
        even the weights look. A constant column gives `ess`.
    divergence : float
        That KL divergence, plus the noise's.
    residual : float
        The largest error of a balance, in sds of its noise or, if it is exact, of its column.
    """

    def __init__(self, draws: Predictions, observed: Array, noise: Law, tol: float) -> None:
        self._columns, self._draws = draws.columns, draws.draws
        term = DrawTerm(draws.table)
        require_finite(draws, term.baseline)
        used, label = np.flatnonzero(~np.isnan(observed)), draws.columns.label
        if len(used) == len(observed):
            point, weights = solve_on_draws(term, observed, noise, label, tol)
            moments = point.terms[0]
        else:
            point, weights = solve_on_draws(
                DrawTerm(draws.table.with_columns(used)),
                observed[used],
                noise.take(used),
                lambda index: label(used[index]),
                tol,
            )
            moments = term.tilt(np.bincount(used, point.noise.eta, len(observed)))
        # The table is not kept, and the methods do not read the arrays that users may edit.
        self._weights, self._multipliers = weights, moments.eta
        self.weights: Array = weights.copy()
        self.multipliers: Array = moments.eta.copy()
        self.fitted: Array = term.baseline + moments.mean
        self.ess = effective_size(self.weights)
        self.column_ess = _column_ess(draws.table, weights, self.fitted, self.ess)
        own = max(moments.divergence, 0.0)
        self.effective_fraction = float(np.exp(-own))
        self.divergence = own + max(point.noise.divergence, 0.0)
        self.residual = float(point.imbalance.max())

    def weights_of(self, predictions: Any, weights: Any = None) -> Array:
        """Return the weights of new draws under the same λ.

        Parameters
        ----------
        predictions : array_like, DataFrame or DataArray
            The same columns, in any order if they have names, on other draws from the same prior.
        weights : array_like, optional
            Their prior weights.

        Returns
        -------
        ndarray
            Weights that sum to 1 over the new draws.
        """
        draws, own = read_predictions(predictions, weights), self._columns
        if draws.columns.count != own.count:
            raise ModelError(
                f"The new predictions have {draws.columns.count} columns, not {own.count}. Give "
                "the columns that were reweighted, with one row for each draw."
            )
        term = DrawTerm(draws.table)
        require_finite(draws, term.baseline)
        order = own.order_in(draws.columns, "The new predictions")
        return term.weights(self._multipliers[np.argsort(order)])

    def resample(
        self,
        idata: xr.DataTree,
        draws: int | None = None,
        *,
        group: str = "posterior",
        random_seed: RandomSeed = None,
    ) -> xr.DataTree:
        """Return a copy of a DataTree with its draws resampled by the weights, for ArviZ.

        The copy repeats draws, so ArviZ's own ESS and r_hat do not apply to it; see `ess`.

        Parameters
        ----------
        idata : DataTree
            The draws that the predictions were made from. Each is found by its labels ``chain``
            and ``draw``, so the predictions may have been stacked, shuffled or thinned.
        draws : int, optional
            The draws in each chain of the copy. By default, as many as before.
        group : str, default "posterior"
            The group that holds the draws. Groups that follow it, such as
            ``posterior_predictive`` and ``log_likelihood``, are resampled alike.
        random_seed : int or Generator, optional

        Returns
        -------
        DataTree
        """
        if not isinstance(idata, xr.DataTree) or group not in idata.children:
            raise ModelError(f"`idata` must be a DataTree with a {group!r} group.")
        source = Draws.of(idata[group].to_dataset())
        if not source.in_chains:
            raise ModelError(f"The {group} group holds no chains of draws. Name one that does.")
        places = self._draws.places_in(source, f"The {group} group")
        rng, chains = random_generator(random_seed), source.length("chain")
        length = source.count // chains if draws is None else check_count("draws", draws)
        picks = rng.permutation(resampled(self._weights, chains * length, rng))
        return with_draws(idata, group, places, picks.reshape(chains, length))

    def __repr__(self) -> str:
        weakest = int(self.column_ess.argmin())
        return (
            f"Reweighting of {len(self._weights):,} draws on {self._columns.count} column(s)\n"
            f"  effective draws     {self.ess:,.1f}\n"
            f"  effective fraction  {self.effective_fraction:.3g}\n"
            f"  largest weight      {self._weights.max():.3g}\n"
            f"  fewest draws that carry a balance: {self.column_ess[weakest]:,.1f}, for "
            f"{self._columns.label(weakest)}"
        )


def reweight(
    predictions: Any, observed: Any, *, noise: Any, weights: Any = None, tol: float = 1e-8
) -> Reweighting:
    """Reweight draws as little as possible so that their mean predictions match observations.

    Parameters
    ----------
    predictions : array_like, DataFrame, DataArray or Dask array
        One row for each draw and one column for each observation. A frame may be of pandas, polars
        or Arrow. A DataArray may have the dims ``chain`` and ``draw``, stacked or not. A Dask
        array is read chunk by chunk and may exceed memory.
    observed : array_like, Series or dict
        One value for each column. Names pair with the columns' names. NaN adds no balance.
    noise : float, array_like, tuple, distribution, list or dict
        The error ``observed - mean``: 0 for an exact balance, a half-width, ``(lower, upper)``
        with at most one infinite end, or an unnamed ``.dist()``. A list, Series or dict with one
        entry for each column may mix these. A list and the vectors in a ``.dist()`` have no names,
        so they are refused beside observations whose names are not in the columns' order.
    weights : array_like, optional
        Prior weights of the draws, on any scale. By default they are equal. Labels pair with
        those of the rows.
    tol : float, default 1e-8
        The `Reweighting.residual` at which to stop on a large table, where each digit costs a
        pass or two. A small table is always solved to rounding.

    Returns
    -------
    Reweighting

    Raises
    ------
    InfeasibleError
        If no weights meet the observations.
    ModelError
        If the input is not finite, or its shapes or labels disagree.

    Examples
    --------
    >>> import pymc_mee as mee
    >>> mee.reweight([1, 2, 3, 4, 5, 6], 4.5, noise=0).weights.round(3)
    array([0.054, 0.079, 0.114, 0.165, 0.24 , 0.347])
    """
    tol = check_share("tol", tol)
    draws = read_predictions(predictions, weights)
    columns = draws.columns.named_after(observed)
    arranged = columns.arrange(observed, "The observations")
    targets = _read_observed(arranged, columns)
    arrange = partial(columns.arrange, what="The noise entries")
    noise = align_noise(noise, arrange, "The noise", beside=(observed, arranged))
    return Reweighting(draws, targets, read_noise(noise, targets.shape, columns.label), tol)


def _read_observed(observed: Aligned, columns: Columns) -> Array:
    targets = as_floats(observed.values, "The observations")
    if targets.squeeze().ndim > 1 and len(columns.shape) > 1 and targets.shape != columns.shape:
        raise ModelError(
            f"The observations have shape {targets.shape}, but each draw's predictions have shape "
            f"{columns.shape}. Give them that shape, or the same dims."
        )
    targets = targets.ravel()
    if len(targets) != columns.count:
        raise ModelError(
            f"There are {len(targets)} observations for {columns.count} columns of predictions. "
            "Give one for each column, with the draws as rows."
        )
    if np.isinf(targets).any():
        raise ModelError(
            f"The observation of {columns.label(int(np.isinf(targets).argmax()))} is infinite. For "
            "a limit, give its value and noise with one infinite end."
        )
    if np.isnan(targets).all():
        raise ModelError("Every observation is NaN. Give at least one value to match.")
    return targets


@np.errstate(all="ignore")
def _column_ess(table: DrawTable, weights: Array, fitted: Array, ess: float) -> Array:
    weighted = DrawTable(table.rows, np.log(weights))
    mean = fitted - weighted.origin

    def even_moments(rows: Array, log_weights: Array) -> Array:
        shares, powers = np.exp(log_weights), rows - mean
        second = shares @ np.square(powers, out=powers)
        return np.stack([second, shares**2 @ np.square(powers, out=powers)])

    second, fourth = weighted.fold(even_moments, operator.iadd)
    return np.where(fourth > 0, second**2 / fourth, ess)
