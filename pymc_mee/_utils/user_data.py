"""Users' data as float arrays, and the check that their labels line up."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array, Label

type Labels = Sequence[pd.Index | None]  # one for each axis


def as_floats(data: Any, what: str) -> Array:
    """Return `data` as float64, with NaN where missing. `what` names it, as in "The noise of 'y'".

    The result may share memory with `data`.
    """
    try:
        if isinstance(data, pd.Series | pd.DataFrame | pd.Index | pd.api.extensions.ExtensionArray):
            dtypes = data.dtypes if isinstance(data, pd.DataFrame) else [data.dtype]
            numeric = all(dtype.kind in "biuf" for dtype in dtypes)
            data = data.to_numpy(float, na_value=np.nan) if numeric else data.to_numpy(object)
        array = np.asarray(data)
        if isinstance(data, np.ma.MaskedArray) and array.dtype.kind in "biufO":
            array = np.where(np.ma.getmaskarray(data), np.nan, array)
        if array.dtype == object:
            array = np.where(pd.isna(array), np.nan, array)
            if text := [value for value in array.flat if isinstance(value, str | bytes)]:
                raise TypeError(f"found the text {text[0]!r}")
        elif array.dtype.kind not in "biuf":
            raise TypeError(f"found values of type {array.dtype.type.__name__}")
        return array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"{what} must be real numbers in a regular array ({str(error).rstrip('. ')}). Convert "
            "them, with NaN for a missing value."
        ) from error


def as_numbers(data: Any, what: str) -> Any:
    """Return a tensor where `data` is one or holds any, and otherwise `as_floats`."""
    if isinstance(data, pd.Series | np.ndarray) and data.dtype == object:
        data = data.tolist()
    if isinstance(data, Variable):
        return data
    return pt.as_tensor(data) if _holds_tensors(data) else as_floats(data, what)


def as_tensor(data: Any, what: str) -> TensorVariable:
    """Return `as_numbers` as a tensor, which later changes to an array do not reach."""
    data = as_numbers(data, what)
    return data if isinstance(data, Variable) else pt.constant(data.copy())


def _holds_tensors(data: Any) -> bool:
    nested = isinstance(data, list | tuple)
    return any(map(_holds_tensors, data)) if nested else isinstance(data, Variable)


def refuse_infinite(observed: Array, label: Label) -> None:
    """Refuse the first observation that is infinite."""
    if (infinite := np.isinf(observed)).any():
        raise ModelError(
            f"The observation {label(int(infinite.argmax()))} is infinite. Use NaN for a missing "
            "value, and a one-sided noise interval for a detection limit."
        )


def in_order(data: Any, dims: Sequence[Any] | None) -> Any:
    """Transpose a DataArray to `dims`, if it names no others. Those it lacks get length 1."""
    if isinstance(data, xr.DataArray) and dims and data.dims and set(data.dims) <= set(dims):
        return data.expand_dims([dim for dim in dims if dim not in data.dims]).transpose(*dims)
    return data


def labels_of(data: Any) -> Labels:
    """Return the labels along each axis of a pandas or xarray object, and none for other data."""
    if isinstance(data, xr.DataArray):
        return [data.indexes.get(dim) for dim in data.dims]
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
                f"{own[first]}, not {other[first]}. Reorder them by label, or pass "
                "`.to_numpy()` to pair them by position."
            )
