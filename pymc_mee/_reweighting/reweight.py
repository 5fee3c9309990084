"""Maximum entropy on given draws: reweight a simulation or a posterior to meet new data."""

import operator
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from pymc_mee._numerics.solver.weight import Weight, read_weight
from pymc_mee._reweighting.average import Solved, weighted_means
from pymc_mee._reweighting.bounded import BoundedTerm, WeightBounds, clipped
from pymc_mee._reweighting.calibration import Calibration, Calibrator, on_remnants
from pymc_mee._reweighting.chunk import Chunk, even_moments
from pymc_mee._reweighting.draws import Draws, with_draws
from pymc_mee._reweighting.predictions import Predictions, require_finite
from pymc_mee._reweighting.table import DrawTable
from pymc_mee._reweighting.targets import Targets, read_targets
from pymc_mee._reweighting.term import DrawTerm
from pymc_mee._utils.arguments import RandomSeed, check_count, check_share, random_generator
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.threads import blas_for, serial_blas
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import effective_size, resampled

_MOST_COPIED = 2**20  # entries of a table, past which a result reads the user's own


class Reweighting:
    """The result of `reweight`.

    Attributes
    ----------
    weights : ndarray
        One for each draw, summing to 1. Chains follow one another.
    multipliers : ndarray
        λ, by balance, in the order of `summary`. A weight that is neither excluded nor at a bound
        is proportional to its prior weight times ``exp(-row @ λ)``.
    fitted : ndarray
        The weighted mean of each balance's column.
    excluded : int
        How many draws a target leaves no weight at all, as a share of 0 does.
    entropy_weight : float
        γ, as it was given or chosen. BME's θ is (1 − γ) / γ.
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

    def __init__(
        self,
        source: Predictions,
        targets: Targets,
        weight: Weight | str,
        bounds: WeightBounds | None,
        tol: float,
    ) -> None:
        self._rows, self._targets, self._bounds = source.rows, targets, bounds
        table, used, columns = targets.table(source), targets.used, targets.columns
        merged, cell = table.cells() or (table, None)
        term = DrawTerm(merged.with_columns(used))
        require_finite(term.table, term.baseline, lambda at: columns.label(used[at]))
        observed, noise = targets.values[used], targets.noise.take(used)
        calibrate = Calibrator(observed, noise, used, columns.count, columns.label, tol, bounds)
        with blas_for(len(used)):
            found, self._weight = calibrate(term, weight)
        self._describe(found, table, merged, cell, term.untilted.mean)

    @serial_blas()
    def _describe(
        self,
        found: Calibration,
        table: DrawTable,
        merged: DrawTable,
        cell: Array | None,
        before: Array,
    ) -> None:
        """Set the results, from weights on the `merged` rows and the used columns' old means."""
        point, moments = found.point, found.point.terms[0]
        used, columns = self._targets.used, self._targets.columns
        # The methods do not read the arrays that users may edit.
        self._prior, self._weights, self._remnants = table.prior, found.weights, found.remnants
        own, squares = found.term.table, found.weights**2
        if cell is not None:
            self._weights = (found.weights / merged.prior)[cell] * self._prior
            squares = np.bincount(cell, self._weights**2)
            own, _ = on_remnants(table.with_columns(used), found.remnants)
        if own.numbers.size <= _MOST_COPIED and not own.streamed:
            own = DrawTable(own.numbers.copy("K"), own.log_prior, own.levels)
        own_bounds = found.term.bounds if isinstance(found.term, BoundedTerm) else None
        self._solved = Solved(own, point.dual.balances, moments.eta, own_bounds, moments.mean)

        self.weights: Array = self._weights.copy()
        self.multipliers: Array = np.bincount(used, moments.eta, columns.count)
        self.ess = effective_size(self._weights)
        self.entropy_weight = self._weight.gamma
        self.excluded = int(np.isinf(own.log_prior).sum() - np.isinf(table.log_prior).sum())
        factors = np.array([merged.prior, found.weights, squares]).T
        means = np.array([before, moments.mean])
        if found.term.table is not merged:
            means = merged.weighted_sums(factors[:, :2])
        self._means = table.origin + means
        self.fitted: Array = self._means[1].copy()
        self._sd, self.column_ess = _spreads(merged, factors, means, self.ess)
        divergence = max(moments.divergence, 0.0) - np.log(found.mass)
        self.effective_fraction = float(np.exp(-divergence))
        self.divergence = float(divergence + max(point.noise.divergence, 0.0) / self._weight.noise)
        self.residual = float(point.imbalance.max())

    @np.errstate(all="ignore")
    def summary(self) -> pd.DataFrame:
        """Return the balance table.

        Returns
        -------
        pandas.DataFrame
            By balance: the ``target``; the means ``before`` and ``after``; and ``std_diff_before``
            and ``std_diff_after``, their distances from the target in sds of the column under the
            prior weights. If any noise has a scale, ``chi2_before`` and ``chi2_after`` are the
            squared distances in its sds. A level is labelled as in ``region[north]``.

        Examples
        --------
        >>> import pymc_mee as mee
        >>> mee.reweight([1, 2, 3, 4, 5, 6], 4.5).summary().loc[0, "std_diff_before"].round(2)
        np.float64(-0.59)
        """
        targets, noise = self._targets, self._targets.noise
        gaps = dict(zip(("before", "after"), self._means - targets.values, strict=True))
        table = {"target": targets.values, **dict(zip(gaps, self._means, strict=True))}
        sd = np.where(self._sd > 0, self._sd, np.inf)
        table |= {f"std_diff_{when}": gap / sd for when, gap in gaps.items()}
        if noise.scale[targets.used].any():
            scale = np.where(noise.scale > 0, noise.scale, np.nan)
            table |= {f"chi2_{when}": ((x + noise.center) / scale) ** 2 for when, x in gaps.items()}
        return pd.DataFrame(table, targets.columns.labels, copy=True)

    def average(self, values: Any, *, cluster: Any = None) -> pd.DataFrame:
        """Return weighted means, with errors that count the calibration.

        The errors are those of drawing the rows again, and the targets from their noise. What the
        balanced columns predict of a value does not vary with the rows, so the errors can be well
        below those of fixed weights.

        Parameters
        ----------
        values : array_like, Series, DataFrame, DataArray or Dask array
            One row for each draw. Labels pair with those of the reweighted rows.
        cluster : array_like, optional
            A label for each draw, the same for those that are not independent: a household, or a
            block of successive frames.

        Returns
        -------
        pandas.DataFrame
            ``estimate`` and ``stderr`` for each column of `values`.

        Examples
        --------
        >>> import pymc_mee as mee
        >>> mee.reweight([1, 2, 3, 4, 5, 6], 4.5).average([0, 0, 0, 0, 0, 1]).round(2)
           estimate  stderr
        0      0.35    0.21
        """
        return weighted_means(self._solved, self._weights, self._rows, values, cluster)

    def weights_of(self, predictions: Any, weights: Any = None) -> Array:
        """Return the weights of new draws under the same λ, exclusions and bounds.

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
        used, label = self._targets.used, self._targets.columns.label
        table = self._targets.table(Predictions(predictions, weights), is_new=True)
        table = table.with_columns(used)
        exponent = -table.times(self._solved.multipliers)
        if not np.isfinite(exponent).all():
            sums = table.weighted_sums(np.ones(len(exponent)))
            require_finite(table, sums, lambda at: label(used[at]))
        kept, mass = on_remnants(table, self._remnants)
        low, high = self._bounds or (0, np.inf)
        if not mass or high * mass < 1:
            raise ModelError("The targets exclude too many of the new draws. Give more draws.")
        if self._bounds is None:
            return softmax(kept.log_prior + exponent)
        return clipped(exponent, kept.log_prior, WeightBounds(low * mass, high * mass)).weights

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
        places = self._rows.draws.places_in(source, f"The {group} group")
        rng, chains = random_generator(random_seed), source.length("chain")
        length = source.count // chains if draws is None else check_count("draws", draws)
        picks = rng.permutation(resampled(self._weights, chains * length, rng))
        return with_draws(idata, group, places, picks.reshape(chains, length))

    def __repr__(self) -> str:
        columns, used = self._targets.columns, self._targets.used
        weakest = int(used[self.column_ess[used].argmin()])
        lines = [
            f"Reweighting of {len(self._weights):,} draws on {len(used)} column(s)",
            f"effective draws     {self.ess:,.1f}",
            f"effective fraction  {self.effective_fraction:.3g}",
            f"largest weight      {self._weights.max():.3g}",
            *([f"excluded draws      {self.excluded:,}"] if self.excluded else []),
            *([self._weight.remark] if self._weight.rule else []),
            f"fewest draws that carry a balance: {self.column_ess[weakest]:,.1f}, for "
            f"{columns.label(weakest)}",
        ]
        return "\n  ".join(lines)


def reweight(
    predictions: Any,
    observed: Any,
    *,
    noise: Any = None,
    sigma: Any = None,
    weights: Any = None,
    bounds: tuple[float | None, float | None] | None = None,
    entropy_weight: float | str = 0.5,
    tol: float = 1e-8,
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
        A dict may name only some columns. It gives a categorical column, or a tuple of columns to
        cross, its shares or population totals by level.
    noise : float, array_like, tuple, distribution, list or dict, optional
        The error ``observed - mean``: 0 for an exact balance (the default), a half-width,
        ``(lower, upper)`` with at most one infinite end, or an unnamed ``.dist()``. A list, Series
        or dict with one entry for each column may mix these. A list and the vectors in a
        ``.dist()`` have no names, so they are refused beside observations whose names are not in
        the columns' order.
    sigma : float, array_like, Series or dict, optional
        In place of `noise`, the sd of a Normal error, which pairs by name. 0 is an exact balance.
    weights : array_like, optional
        Prior weights of the draws, on any scale. By default they are equal. Labels pair with
        those of the rows.
    bounds : tuple of float, optional
        ``(low, high)``: limits on each weight, as multiples of its prior weight when both sum to
        1. None leaves an end open.
    entropy_weight : float or {"auto", "cv"}, default 0.5
        As for `fit`. BME's θ is (1 − γ) / γ.
    tol : float, default 1e-8
        The `Reweighting.residual` at which to stop on a large table, where each digit costs a
        pass or two. A small table is always solved to rounding.

    Returns
    -------
    Reweighting

    Raises
    ------
    InfeasibleError
        If no weights meet the observations, or none within the bounds do.
    ModelError
        If the input is not finite, or its shapes or labels disagree.

    Examples
    --------
    >>> import pymc_mee as mee
    >>> mee.reweight([1, 2, 3, 4, 5, 6], 4.5, noise=0).weights.round(3)
    array([0.054, 0.079, 0.114, 0.165, 0.24 , 0.347])
    """
    tol, weight, limits = check_share("tol", tol), read_weight(entropy_weight), _read_bounds(bounds)
    source = Predictions(predictions, weights)
    targets = read_targets(source.columns, observed, noise, sigma)
    return Reweighting(source, targets, weight, limits, tol)


def _read_bounds(bounds: Any) -> WeightBounds | None:
    if bounds is None:
        return None
    if isinstance(bounds, tuple | list | np.ndarray) and len(bounds) == 2:
        low, high = (end if x is None else x for x, end in zip(bounds, (0, np.inf), strict=True))
        if isinstance(low, Real) and isinstance(high, Real) and 0 <= float(low) < float(high):
            return WeightBounds(float(low), float(high))
    raise ModelError(
        f"`bounds` must be (low, high) with 0 <= low < high, as in (0.3, 3), not {bounds!r}."
    )


@np.errstate(all="ignore")
def _spreads(table: DrawTable, factors: Array, means: Array, ess: float) -> tuple[Array, Array]:
    """Return each column's sd before and its `column_ess` after.

    `factors` has columns of prior weights, weights and squared weights.
    """

    def part(rows: Chunk, own: Array) -> Array:
        return even_moments(rows, means[1], own.T[:2], own.T[2:])

    before, second, fourth = table.fold(part, operator.iadd, beside=factors)
    sd = np.sqrt(np.maximum(before - (means[0] - means[1]) ** 2, 0))
    return sd, np.where(fourth == 0, ess, second**2 / fourth)
