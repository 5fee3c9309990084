"""Maximum entropy on given draws: reweight a simulation or a posterior to meet new data."""

from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from pymc_mee._distributions.noise import read_noise
from pymc_mee._numerics.laws import Law
from pymc_mee._reweighting.predictions import Columns, Predictions, read_predictions, require_finite
from pymc_mee._reweighting.solve import solve_on_draws
from pymc_mee._reweighting.term import DrawTerm
from pymc_mee._utils.arguments import RandomSeed, check_count, check_share, random_generator
from pymc_mee._utils.axes import SAMPLE_DIMS
from pymc_mee._utils.errors import ModelError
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
    divergence : float
        That KL divergence, plus the noise's.
    residual : float
        The largest error of a balance, in sds of its noise or, if it is exact, of its column.
    """

    def __init__(self, draws: Predictions, observed: Array, noise: Law, tol: float) -> None:
        self._columns, self._sample_shape = draws.columns, draws.sample_shape
        self._term = term = DrawTerm(draws.table)
        require_finite(draws, term.baseline)
        used, label = np.flatnonzero(~np.isnan(observed)), draws.columns.label
        if len(used) == len(observed):
            point, self.weights = solve_on_draws(term, observed, noise, label, tol)
            self._moments = point.terms[0]
        else:
            point, self.weights = solve_on_draws(
                DrawTerm(draws.table.with_columns(used)),
                observed[used],
                noise.take(used),
                lambda index: label(used[index]),
                tol,
            )
            self._moments = term.tilt(np.bincount(used, point.noise.eta, len(observed)))
        self.multipliers: Array = self._moments.eta
        self.fitted: Array = term.baseline + self._moments.mean
        self.ess = effective_size(self.weights)
        own = max(self._moments.divergence, 0.0)
        self.effective_fraction = float(np.exp(-own))
        self.divergence = own + max(point.noise.divergence, 0.0)
        self.residual = float(point.imbalance.max())

    @cached_property
    def column_ess(self) -> Array:
        """How many draws carry each column's weighted variance, and so its balance.

        It is near a third of `ess` for a normal column, and near 1 where one outlier decides the
        fit, however even the weights look. A constant column gives `ess`.
        """
        second, fourth = self._term.sum_over_deviations(
            self._moments, lambda rows: np.stack([(rows**2).sum(axis=0), (rows**4).sum(axis=0)])
        )
        varies = fourth > 0
        return np.where(varies, second**2 / np.where(varies, fourth, 1), self.ess)

    def weights_of(self, predictions: Any, weights: Any = None) -> Array:
        """Return the weights of new draws under the same λ.

        Parameters
        ----------
        predictions : array_like, DataFrame or DataArray
            The same columns, on other draws from the same prior.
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
        order = own.order_of(draws.columns.labels, "The new predictions")
        multipliers = self.multipliers if order is None else self.multipliers[np.argsort(order)]
        return term.weights(multipliers)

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
            The draws that the predictions were made from.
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
        shape = _sample_sizes(idata[group])
        expected = shape if len(self._sample_shape) == 2 else (shape[0] * shape[1],)
        if expected != self._sample_shape:
            raise ModelError(
                f"The {group} group has {shape[0]} chains of {shape[1]} draws, but the weights "
                f"have shape {self._sample_shape}. Pass the tree that the predictions came from."
            )
        rng = random_generator(random_seed)
        length = shape[1] if draws is None else check_count("draws", draws)
        picks = rng.permutation(resampled(self.weights, shape[0] * length, rng))
        places = np.unravel_index(picks.reshape(shape[0], length), shape)
        indexers = {
            dim: xr.Variable(SAMPLE_DIMS, at) for dim, at in zip(SAMPLE_DIMS, places, strict=True)
        }
        coords = {"chain": np.arange(shape[0]), "draw": np.arange(length)}
        tree = idata.copy()
        for name, child in idata.children.items():
            same_side = ("prior" in name) == ("prior" in group) and not name.startswith("warmup")
            if same_side and _sample_sizes(child) == shape:
                unlabelled = child.to_dataset().drop_vars(SAMPLE_DIMS, errors="ignore")
                tree[name] = xr.DataTree(unlabelled.isel(indexers).assign_coords(coords))
        return tree

    def __repr__(self) -> str:
        weakest = int(self.column_ess.argmin())
        return (
            f"Reweighting of {len(self.weights):,} draws on {self._columns.count} column(s)\n"
            f"  effective draws     {self.ess:,.1f}\n"
            f"  effective fraction  {self.effective_fraction:.3g}\n"
            f"  largest weight      {self.weights.max():.3g}\n"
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
        One row for each draw and one column for each observation. A DataArray may have the dims
        ``chain`` and ``draw``. A Dask array is read chunk by chunk and may exceed memory.
    observed : array_like, Series or dict
        One value for each column. Names pair with the columns' names. NaN adds no balance.
    noise : float, array_like, tuple, distribution, list or dict
        The error ``observed - mean``: 0 for an exact balance, a half-width, ``(lower, upper)``
        with at most one infinite end, or an unnamed ``.dist()``. A list or dict with one entry
        for each column may mix these.
    weights : array_like, optional
        Prior weights of the draws, on any scale. By default they are equal.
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
        If the input is not finite or its shapes disagree.

    Examples
    --------
    >>> import pymc_mee as mee
    >>> mee.reweight([1, 2, 3, 4, 5, 6], 4.5, noise=0).weights.round(3)
    array([0.054, 0.079, 0.114, 0.165, 0.24 , 0.347])
    """
    tol = check_share("tol", tol)
    draws = read_predictions(predictions, weights)
    columns = draws.columns
    targets = _read_observed(observed, columns)
    if isinstance(noise, tuple):
        noise = tuple(columns.arrange(end, "The noise bounds") for end in noise)
    law = read_noise(columns.arrange(noise, "The noise entries"), targets.shape, columns.label)
    return Reweighting(draws, targets, law, tol)


def _read_observed(observed: Any, columns: Columns) -> Array:
    targets = as_floats(columns.arrange(observed, "The observations"), "The observations").ravel()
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


def _sample_sizes(node: Any) -> tuple[int, int]:
    return node.sizes.get("chain", 0), node.sizes.get("draw", 0)
