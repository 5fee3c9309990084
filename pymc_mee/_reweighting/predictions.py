"""Read predictions on given draws, and the values that go with their rows and columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pymc_mee._reweighting.columns import Columns
from pymc_mee._reweighting.draws import Draws
from pymc_mee._reweighting.table import DrawTable
from pymc_mee._utils.axes import SAMPLE_DIMS, Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import align
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import Labels, as_floats, as_vector, in_memory, labels_of

MOST_COLUMNS = 20_000


@dataclass(frozen=True)
class Predictions:
    """Predictions as a table with one row a draw."""

    table: DrawTable
    columns: Columns
    draws: Draws


def read_predictions(predictions: Any, weights: Any) -> Predictions:
    """Read an array, a data frame, a DataArray or a Dask array, and its prior weights."""
    if isinstance(predictions, xr.Dataset | xr.DataTree):
        raise ModelError('The predictions must be one variable, such as `idata.posterior["mu"]`.')
    dims: tuple[Any, ...] = ()
    n_axes = 1
    if isinstance(predictions, xr.DataArray) and predictions.ndim:
        first = "sample" if "sample" in predictions.dims else predictions.dims[0]
        sample_dims = Draws.of(predictions).dims or (first,)
        _check_plain_weights(predictions, weights)
        predictions = predictions.transpose(*sample_dims, ...)
        dims, n_axes = predictions.dims, len(sample_dims)
    elif not _is_streamed(predictions):
        predictions = in_memory(predictions)
    rows = predictions.data if dims else predictions
    if _is_streamed(rows):
        as_floats(np.zeros(0, rows.dtype), "The predictions")
    else:
        rows = as_floats(rows, "The predictions")
    if np.isnan(rows.size):
        raise ModelError("The Dask array's chunk sizes are unknown. Call `compute_chunk_sizes()`.")
    if not rows.size or not rows.ndim or (rows.ndim > 2 and not dims):
        raise ModelError(
            f"The predictions have shape {rows.shape}. Give one row for each draw and one column "
            "for each observation, or a DataArray with the dims chain and draw."
        )
    sample_shape, column_shape = rows.shape[:n_axes], rows.shape[n_axes:] or (1,)
    rows = rows.reshape(int(np.prod(sample_shape)), -1)
    if rows.shape[1] > MOST_COLUMNS:
        raise ModelError(
            f"The predictions have {rows.shape[1]:,} columns; the limit is {MOST_COLUMNS:,}. If "
            "the draws are the columns, transpose them."
        )
    labels = list(labels_of(predictions)) or [None]
    axes = [None if index is None else index.copy(deep=True) for index in labels[n_axes:]]
    columns = Columns(column_shape, axes or [None], dims[n_axes:])
    draws = Draws.of(predictions, len(rows))
    weights = _paired(weights, draws, labels[:n_axes], dims[:n_axes])
    return Predictions(DrawTable(rows, _log_prior(weights, sample_shape)), columns, draws)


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


def _paired(weights: Any, draws: Draws, labels: Labels, dims: tuple[Any, ...]) -> Any:
    """Put labelled weights in the order of the draws."""
    weights = as_vector(weights) if len(labels) == 1 else in_memory(weights)
    own = Draws.of(weights)
    if not (own.in_chains and draws.in_chains and own.count == weights.size):
        return align(weights, labels, "The weights", "the predictions' rows", dims).values
    flat = as_floats(weights.transpose(*own.dims, ...) if own.dims else weights, "The weights")
    return flat.ravel()[draws.places_in(own, "`weights`")]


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
