"""Read predictions on given draws, and the values that go with their rows and columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mee._reweighting.table import DrawTable
from pymc_mee._utils.axes import SAMPLE_DIMS
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import as_floats, check_aligned, labels_of

MOST_COLUMNS = 20_000


@dataclass(frozen=True)
class Columns:
    """The predicted quantities."""

    count: int
    labels: pd.Index | None
    dims: Mapping[Any, int]  # of a DataArray, whose entries are flattened in this order

    def label(self, index: int) -> str:
        return f"column {index if self.labels is None else repr(self.labels[[index]].tolist()[0])}"

    def arrange(self, values: Any, what: str) -> Any:
        """Put labelled values in the columns' order. Others pair by position."""
        if isinstance(values, xr.DataArray) and values.ndim:
            if set(values.dims) == set(self.dims):
                values = values.transpose(*self.dims)
            values = values.to_series() if values.indexes else values.to_numpy().ravel()
        if isinstance(values, Mapping):
            keys = pd.Index(range(self.count)) if self.labels is None else self.labels
            if set(values) != set(keys):
                odd = sorted(map(repr, set(values) ^ set(keys)))[0]
                raise ModelError(f"{what} need one entry for each column, but differ at {odd}.")
            return [values[key] for key in keys]
        if isinstance(values, pd.Series):
            if (order := self.order_of(values.index, what)) is not None:
                values = values.iloc[order]
            return values.tolist() if values.dtype == object else values
        return values

    def order_of(self, labels: pd.Index | None, what: str) -> Array | None:
        """Return where each column is among `labels`, if they are the same names reordered."""
        own = self.labels
        if own is None or labels is None or labels.equals(own):
            return None
        named = not (pd.api.types.is_integer_dtype(own) or pd.api.types.is_integer_dtype(labels))
        if named and len(own) == len(labels) and own.is_unique and labels.is_unique:
            order = labels.get_indexer(own)
            if np.all(order >= 0):
                return order
            if np.any(order >= 0):
                missing = self.label(int(order.argmin()))
                raise ModelError(f"{what} have no entry for {missing}. Use the columns' names.")
        check_aligned([labels], [own], what, "the columns of the predictions")
        return None


@dataclass(frozen=True)
class Predictions:
    """Predictions as a table with one row a draw."""

    table: DrawTable
    columns: Columns
    sample_shape: tuple[int, ...]  # (chains, draws) where the predictions had them


def read_predictions(predictions: Any, weights: Any) -> Predictions:
    """Read an array, a pandas object, a DataArray or a Dask array, and its prior weights."""
    if isinstance(predictions, xr.Dataset | xr.DataTree):
        raise ModelError('The predictions must be one variable, such as `idata.posterior["mu"]`.')
    sample_dims: list[Any] = []
    if isinstance(predictions, xr.DataArray):
        sample_dims = [dim for dim in SAMPLE_DIMS if dim in predictions.dims] or [
            "sample" if "sample" in predictions.dims else next(iter(predictions.dims), None)
        ]
        predictions = predictions.transpose(*sample_dims, ..., missing_dims="ignore")
    n_axes, labels = max(len(sample_dims), 1), list(labels_of(predictions))
    rows = predictions.data if sample_dims else predictions
    if hasattr(rows, "dask") and hasattr(rows, "rechunk"):
        as_floats(np.zeros(0, rows.dtype), "The predictions")
    else:
        rows = as_floats(rows, "The predictions")
    if np.isnan(rows.size):
        raise ModelError("The Dask array's chunk sizes are unknown. Call `compute_chunk_sizes()`.")
    if not rows.size or not rows.ndim or (rows.ndim > 2 and not sample_dims):
        raise ModelError(
            f"The predictions have shape {rows.shape}. Give one row for each draw and one column "
            "for each observation, or a DataArray with the dims chain and draw."
        )
    sample_shape, column_shape = rows.shape[:n_axes], rows.shape[n_axes:]
    rows = rows.reshape(int(np.prod(sample_shape)), -1)
    if rows.shape[1] > MOST_COLUMNS:
        raise ModelError(
            f"The predictions have {rows.shape[1]:,} columns; the limit is {MOST_COLUMNS:,}. If "
            "the draws are the columns, transpose them."
        )
    dims = dict(zip(predictions.dims[n_axes:], column_shape, strict=True)) if sample_dims else {}
    columns = Columns(rows.shape[1], _flat_labels(labels[n_axes:], column_shape), dims)
    if isinstance(weights, xr.DataArray) and set(weights.dims) == set(sample_dims):
        weights = weights.transpose(*sample_dims)
    check_aligned(labels_of(weights), labels[:n_axes], "The weights", "the predictions' rows")
    return Predictions(DrawTable(rows, _log_prior(weights, sample_shape)), columns, sample_shape)


def require_finite(draws: Predictions, column_means: Array) -> None:
    """Refuse a column whose mean shows that it holds a NaN or an infinity."""
    broken = np.flatnonzero(~np.isfinite(column_means))
    if broken.size:
        column = int(broken[0])
        bad = np.flatnonzero(draws.table.by_row(lambda rows, _: ~np.isfinite(rows[:, column])))
        first = f", first in row {bad[0]}" if bad.size else ""
        raise ModelError(
            f"In the predictions, {draws.columns.label(column)} is NaN or infinite in {len(bad):,} "
            f"of {draws.table.shape[0]:,} draws{first}. Drop those draws, or the column."
        )


def _flat_labels(labels: list[pd.Index | None], shape: tuple[int, ...]) -> pd.Index | None:
    if all(index is None for index in labels):
        return None
    axes = [
        pd.RangeIndex(n) if index is None else index for index, n in zip(labels, shape, strict=True)
    ]
    return axes[0] if len(axes) == 1 else pd.MultiIndex.from_product(axes)


def _log_prior(weights: Any, sample_shape: tuple[int, ...]) -> Array:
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
