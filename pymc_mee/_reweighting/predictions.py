"""Read predictions on given draws, and the values that go with their rows and columns."""

import math
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mee._reweighting.columns import Columns
from pymc_mee._reweighting.draws import Draws
from pymc_mee._reweighting.table import DrawTable
from pymc_mee._utils.axes import SAMPLE_DIMS, Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.indexing import is_everything
from pymc_mee._utils.labels import align, order_of
from pymc_mee._utils.typing import Array, Label
from pymc_mee._utils.user_data import (
    Labels,
    as_array,
    as_floats,
    as_vector,
    in_memory,
    is_frame,
    labels_of,
)

MOST_COLUMNS = 20_000
_AGAINST = "the predictions' rows"


@dataclass(frozen=True)
class Rows:
    """The draws of some predictions, with the axes that they lay along."""

    draws: Draws
    shape: Shape
    labels: Labels
    dims: tuple[Any, ...]  # of a DataArray

    def paired(self, entries: Any, what: str) -> Any:
        """Put labelled entries, one for each draw, in the order of the draws."""
        entries = as_vector(entries) if len(self.labels) == 1 else in_memory(entries)
        own = Draws.of(entries)
        if not (own.in_chains and self.draws.in_chains and own.count == entries.size):
            return align(entries, self.labels, what, _AGAINST, self.dims).values
        flat = as_array(entries.transpose(*own.dims, ...) if own.dims else entries, what)
        return flat.ravel()[self.draws.places_in(own, what)]

    def order_in(self, others: "Rows", what: str) -> Array | slice:
        """Return where each draw is among the rows of another table."""
        if self.draws.in_chains and others.draws.in_chains:
            return self.draws.places_in(others.draws, what)
        if len(self.labels) == len(others.labels) == 1:
            order = order_of(others.labels[0], self.labels[0], what, _AGAINST)
            if order is not None:
                return order
        if others.draws.count != self.draws.count:
            raise ModelError(
                f"{what} have {others.draws.count:,} rows. Give one for each of the "
                f"{self.draws.count:,} draws."
            )
        return slice(None)


class Predictions:
    """An array, a data frame, a DataArray or a Dask array, with one row a draw.

    A column is converted only when it is asked for, so the others may hold anything.
    """

    def __init__(self, given: Any, weights: Any, what: str = "The predictions") -> None:
        if isinstance(given, xr.Dataset | xr.DataTree):
            raise ModelError(f'{what} must be one variable, such as `idata.posterior["mu"]`.')
        dims: tuple[Any, ...] = ()
        n_axes, self._what = 1, what
        if isinstance(given, xr.DataArray) and given.ndim:
            first = "sample" if "sample" in given.dims else given.dims[0]
            sample_dims = Draws.of(given).dims or (first,)
            _check_plain_weights(given, weights)
            given = given.transpose(*sample_dims, ...)
            dims, n_axes = given.dims, len(sample_dims)
        elif not _is_streamed(given):
            given = in_memory(given)
        data = given.data if dims else given
        if not (_is_streamed(data) or is_frame(data)):
            data = as_array(data, what)
        shape = data.shape
        if np.isnan(shape).any():
            raise ModelError("The Dask array's chunks are unknown. Call `compute_chunk_sizes()`.")
        if 0 in shape or not shape or (len(shape) > 2 and not dims):
            raise ModelError(
                f"{what} have shape {shape}. Give one row for each draw and one column for each "
                "observation, or a DataArray with the dims chain and draw."
            )
        count = math.prod(shape[:n_axes])
        self._data = data if is_frame(data) else data.reshape(count, -1)
        require_few_columns(self._data.shape[1])
        labels = [x if x is None else x.copy(deep=True) for x in labels_of(given)] or [None]
        self.columns = Columns(shape[n_axes:] or (1,), labels[n_axes:] or [None], dims[n_axes:])
        self.rows = Rows(Draws.of(given, count), shape[:n_axes], labels[:n_axes], dims[:n_axes])
        self.log_prior = _log_prior(self.rows.paired(weights, "The weights"), self.rows.shape)
        name = getattr(given, "name", None) if len(shape) == n_axes else None
        self.names = [name] if name and not _is_streamed(given) else self.columns.labels

    def column(self, at: int) -> Any:
        """Return one column in memory, as it was given."""
        if isinstance(self._data, pd.DataFrame):
            return self._data.iloc[:, at]
        return in_memory(self._data[:, int(at)])

    def numbers(self, index: Array, optional: Array | None = None) -> Any:
        """Return some columns as floats, or lazily. Those flagged `optional` may come as NaN."""
        data = self._data
        if not len(index):
            return np.empty((data.shape[0], 0))
        if not is_everything(index, data.shape[1]):
            data = (data.iloc if isinstance(data, pd.DataFrame) else data)[:, index.tolist()]
        if _is_streamed(data):
            as_floats(np.zeros(0, data.dtype), self._what)
            return data
        with suppress(ModelError):
            return as_floats(data, self._what)
        numbers = np.full(data.shape, np.nan)
        for place, at in enumerate(index):
            what = f"{self._what} of {self.columns.label(at)}"
            with (
                suppress(ModelError) if optional is not None and optional[place] else nullcontext()
            ):
                numbers[:, place] = as_floats(self.column(at), what)
        return numbers


def require_few_columns(count: int) -> None:
    """Refuse more balances than the solver is made for."""
    if count > MOST_COLUMNS:
        raise ModelError(
            f"There are {count:,} columns or levels; the limit is {MOST_COLUMNS:,}. If the draws "
            "are the columns, transpose them."
        )


def require_finite(table: DrawTable, column_means: Array, label: Label) -> None:
    """Refuse a column whose mean shows that it holds a NaN or an infinity."""
    broken = np.flatnonzero(~np.isfinite(column_means))
    if broken.size:
        alone = table.with_columns(broken[:1])
        bad = np.flatnonzero(~np.isfinite(alone.times(np.ones(1))))
        first = f", first in row {bad[0]}" if bad.size else ""
        raise ModelError(
            f"In the predictions, {label(int(broken[0]))} is NaN or infinite in {len(bad):,} of "
            f"{table.shape[0]:,} draws{first}. Drop those draws, or the column."
        )


def _is_streamed(rows: Any) -> bool:
    return hasattr(rows, "dask") and hasattr(rows, "rechunk")


def _check_plain_weights(predictions: xr.DataArray, weights: Any) -> None:
    """Refuse a bare square of weights beside predictions that list their draws before chains."""
    order = [dim for dim in predictions.dims if dim in SAMPLE_DIMS]
    if order == ["draw", "chain"] and not isinstance(weights, xr.DataArray):
        chains = predictions.sizes["chain"]
        if chains > 1 and np.shape(weights) == (chains, chains):
            raise ModelError(
                "The weights could be by chain and draw, or by draw and chain as the predictions "
                "are. Give a DataArray with those dims."
            )


def _log_prior(weights: Any, sample_shape: Shape) -> Array:
    count = int(np.prod(sample_shape))
    if weights is None:
        return -np.log([count])
    weights = as_floats(weights, "The weights")
    if weights.shape not in (sample_shape, (count,), (count, 1)):
        raise ModelError(
            f"The weights have shape {weights.shape}. Give one for each of the {count:,} draws."
        )
    weights = weights.ravel()
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise ModelError(
            "The weights must be finite, non-negative and not all zero. If they are logs, pass "
            "`np.exp(weights - weights.max())`."
        )
    weights = weights / weights.max()
    with np.errstate(divide="ignore"):
        return np.log(weights / weights.sum())
