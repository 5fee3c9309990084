"""The one door for users' data: their values, their gaps and their labels."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array, Label

type Labels = Sequence[pd.Index | None]  # one for each axis

_NUMERIC = "biuf"
_PANDAS = (pd.Series, pd.DataFrame, pd.Index, pd.api.extensions.ExtensionArray)
_PLAIN = (np.ndarray, list, tuple, Number, Variable, xr.DataArray, Mapping, *_PANDAS)


def in_memory(data: Any) -> Any:
    """Compute lazy data, and wrap in narwhals any frame or series that is not of pandas."""
    if isinstance(data, _PLAIN):
        return data
    if hasattr(data, "__dask_graph__"):
        return data.compute()  # `np.asarray` would drop a mask
    if hasattr(data, "to_struct_array"):  # an Arrow table or record batch
        return nw.from_arrow(data, backend="pyarrow")
    data = nw.from_native(data, allow_series=True, pass_through=True)
    return data.collect() if isinstance(data, nw.LazyFrame) else data


def is_frame(data: Any) -> bool:
    """Whether data that are `in_memory` are a data frame."""
    return isinstance(data, pd.DataFrame | nw.DataFrame)


def as_columns(data: Any, argument: str) -> dict[Any, Any]:
    """Return a mapping, a Dataset or any data frame as a dict. Columns keep their row labels."""
    data = {} if data is None else in_memory(data)
    if isinstance(data, nw.DataFrame):
        return data.to_dict()
    if not isinstance(data, Mapping | pd.DataFrame):
        raise ModelError(
            f'`{argument}` must map names to values, as in {{"x": [1, 2]}}, or be a data frame, '
            f"but is of type {type(data).__name__}."
        )
    columns = {key.name if isinstance(key, Variable) else key: x for key, x in data.items()}
    if len(columns) < len(data.keys()):
        raise ModelError(f"`{argument}` has two columns of one name. Keep one of them.")
    return columns


def as_vector(data: Any) -> Any:
    """Return a column or a row of a frame as a series, and other data `in_memory`."""
    data = in_memory(data)
    if isinstance(data, tuple) and hasattr(data, "_fields"):  # as `itertuples` yields
        return pd.Series(as_array(data, "The row"), data._fields)
    if is_frame(data) and data.shape[1] == 1:
        [data] = as_columns(data, "data").values()
    elif is_frame(data) and data.shape[0] == 1:
        data = pd.Series(as_array(data, "The row")[0], labels_of(data)[1])
    return data


def as_array(data: Any, what: str) -> Array:
    """Return data of any type as a plain array, in which `pd.isna` finds what is missing.

    `what` names them, as in "The noise of 'y'". The result may share memory with `data`.
    """
    data = in_memory(data)
    if isinstance(data, nw.DataFrame):
        columns = [as_array(column, what) for column in data.iter_columns()]
        numeric = all(column.dtype.kind in _NUMERIC for column in columns)
        return np.array(columns, float if numeric else object).T
    if isinstance(data, nw.Series):
        values = data.to_numpy()
        # Arrow fills the nulls of a dictionary array with one of its values.
        if data.null_count() and values.ndim == 1:
            return _without_mask(np.ma.array(values, mask=data.is_null().to_numpy()))
        return values
    if isinstance(data, pd.DataFrame):
        numeric = all(dtype.kind in _NUMERIC for dtype in data.dtypes)
        return data.to_numpy(float, na_value=np.nan) if numeric else data.to_numpy(object)
    if isinstance(data, (xr.DataArray, *_PANDAS)):
        data = data.to_numpy()
    if isinstance(data, np.ma.MaskedArray):
        return _without_mask(data)
    if isinstance(data, Variable):
        return np.fromiter([data], object).reshape(())
    return _stacked(data, what) if _is_sequence(data) else np.asarray(data)


def _without_mask(data: np.ma.MaskedArray) -> Array:
    if not np.ma.is_masked(data):
        return np.asarray(data)
    values = data.data if data.dtype.kind in _NUMERIC else data.data.astype(object)
    return np.where(data.mask, np.nan, values)


def _is_sequence(data: Any) -> bool:
    return isinstance(data, Sequence) and not isinstance(data, str | bytes)


def _stacked(items: Sequence[Any], what: str) -> Array:
    """Convert each item by itself, since NumPy would drop its mask and its labels."""
    kinds = set(map(type, items))
    if all(issubclass(kind, Number | np.bool_) for kind in kinds):
        return np.asarray(items)
    if all(issubclass(kind, Number | str | Variable | None) for kind in kinds):
        return np.fromiter(items, object, len(items))
    items = list(map(in_memory, items))
    labels = list(filter(None, map(labels_of, items)))
    for own in labels[1:]:
        check_aligned(own, labels[0], f"{what} list items that", "the first")
    arrays = [as_array(item, what) for item in items]
    if len({array.shape for array in arrays}) > 1:
        raise ModelError(f"{what} must be a regular array, but the items differ in shape.")
    numeric = all(array.dtype.kind in _NUMERIC for array in arrays)
    return np.array(arrays) if numeric else np.stack([array.astype(object) for array in arrays])


def as_floats(data: Any, what: str) -> Array:
    """Return `as_array` as float64, with NaN where missing."""
    try:
        array = as_array(data, what)
        if array.dtype == object:
            array = np.where(pd.isna(array), np.nan, array)
            if text := [value for value in array.flat if isinstance(value, str | bytes)]:
                raise TypeError(f"found the text {text[0]!r}")
        elif array.dtype.kind not in _NUMERIC:
            raise TypeError(f"found values of type {array.dtype.type.__name__}")
        return array.astype(float, copy=False)
    except ModelError:
        raise
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"{what} must be real numbers in a regular array ({str(error).rstrip('. ')}). Convert "
            "them, with NaN for a missing value."
        ) from error


def as_numbers(data: Any, what: str) -> Any:
    """Return a tensor where `data` is one or holds any, and otherwise `as_floats`."""
    if isinstance(data, Variable):
        return data
    # A tensor times a masked array is a masked array of tensors.
    if isinstance(data, pd.Series | np.ndarray) and data.dtype == object:
        data = as_array(data, what).tolist()
    if not _holds_tensors(data):
        return as_floats(data, what)
    return data if isinstance(data, Variable) else pt.stack([as_tensor(x, what) for x in data])


def as_tensor(data: Any, what: str) -> TensorVariable:
    """Return `as_numbers` as a tensor, which later changes to an array do not reach."""
    data = as_numbers(data, what)
    return data if isinstance(data, Variable) else pt.constant(data.copy())


def _holds_tensors(data: Any) -> bool:
    if isinstance(data, np.ndarray) and data.dtype == object:
        data = data.tolist()
    nested = isinstance(data, list | tuple)
    return any(map(_holds_tensors, data)) if nested else isinstance(data, Variable)


def refuse_fractions(values: Array, name: str) -> None:
    """Refuse counts that PyMC would round down in silence."""
    if (fractions := values[np.modf(values)[0] > 0]).size:
        raise ModelError(
            f"'{name}' takes whole numbers, and PyMC would round its {fractions[0]} down. Give "
            "the counts themselves, with any exposure as an offset, or use a Gamma for amounts."
        )


def refuse_infinite(observed: Array, label: Label) -> None:
    """Refuse the first observation that is infinite."""
    if (infinite := np.isinf(observed)).any():
        raise ModelError(
            f"The observation {label(int(infinite.argmax()))} is infinite. Use NaN for a missing "
            "value, and a one-sided noise interval for a detection limit."
        )


def in_order(data: Any, dims: Sequence[Any] | None) -> Any:
    """Transpose a DataArray so that those of `dims` that it names are in their places.

    If it names no others, those that it lacks get length 1.
    """
    if not (isinstance(data, xr.DataArray) and dims and data.dims):
        return data
    others = [dim for dim in data.dims if dim not in dims]
    if not others:
        return data.expand_dims([dim for dim in dims if dim not in data.dims]).transpose(*dims)
    if data.ndim == len(dims):
        return data.transpose(*(dim if dim in data.dims else others.pop(0) for dim in dims))
    return data


def labels_of(data: Any) -> Labels:
    """Return the labels along each axis of data that are `in_memory`, or none if they have none.

    A list has the labels that its items agree on.
    """
    if isinstance(data, xr.DataArray):
        return [data.indexes.get(dim) for dim in data.dims]
    if isinstance(data, nw.DataFrame):
        return [None, pd.Index(data.columns)]
    if _is_sequence(data) and data and (first := labels_of(data[0])):
        others = [dict(enumerate(labels_of(item))) for item in data[1:]]
        return [None] + [
            index if index is not None and all(index.equals(x.get(axis)) for x in others) else None
            for axis, index in enumerate(first)
        ]
    return data.axes if isinstance(data, pd.Series | pd.DataFrame) else []


def check_aligned(labels: Labels, reference: Labels, what: str, against: str) -> None:
    """Refuse labels that pair entries otherwise than their positions do. Axes pair from the last.

    Labels that have nothing in common are unrelated, and position decides. So it does for integers
    that merely overlap, which is what filtering a table leaves.
    """
    for own, other in zip(labels[::-1], reference[::-1], strict=False):
        if own is None or other is None or len(own) != len(other):
            continue
        if own.equals(other):
            continue
        codes, _ = pd.factorize(np.concatenate([own.to_numpy(object), other.to_numpy(object)]))
        mine, theirs = codes.reshape(2, -1)
        common = np.isin(mine, theirs)
        if pd.api.types.is_integer_dtype(own) and not np.array_equal(*np.sort([mine, theirs])):
            continue
        if (moved := common & (mine != theirs)).any():
            first = moved.argmax()
            raise ModelError(
                f"{what} are not in the order of {against}: position {first} is labelled "
                f"{own[first]}, not {other[first]}. Reorder them by label, with `.loc` or "
                "`.sel`, or pass `.to_numpy()` to pair them by position."
            )
