"""The dims, coords and labels of a model's variables."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc import Model

from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import Aligned, align, are_row_numbers, count_shared, counts_rows
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import Labels, in_memory, labels_of

type Shape = tuple[int, ...]

SAMPLE_DIMS = ("chain", "draw")
_REPEAT = "_bis"  # marks a variable's second use of a dim, which xarray cannot hold


@dataclass(frozen=True)
class Axes:
    """A model's dims by variable, and its coords by dim as PyMC holds them."""

    dims: Mapping[str, Sequence[str | None]]
    coords: Mapping[str, Sequence[Any] | None]
    indexes: Mapping[str, Labels] = field(default_factory=dict)  # that observations came with
    _indexes: dict[str, pd.Index] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, model: Model) -> "Axes":
        """Copy a model's dims and coords, and the labels that its observations came with."""
        indexes = {
            rv.name: getattr(model.rvs_to_values[rv].tag, "labels", ()) for rv in model.observed_RVs
        }
        return cls(dict(model.named_vars_to_dims), dict(model.coords), indexes)

    def dims_of(self, name: str, shape: Shape) -> tuple[str, ...]:
        """Return a variable's dims, with ArviZ's names for those that the model leaves out."""
        given = tuple(self.dims.get(name, ()))
        given += (None,) * (len(shape) - len(given))
        for dim, length in zip(given, shape, strict=False):
            values = self.coords.get(dim) if dim else None
            if values is not None and len(values) != length:
                raise ModelError(
                    f"'{name}' has {length} entries along '{dim}', which has {len(values)} coords. "
                    "Give it dims and coords that match its shape."
                )
        dims = [given[axis] or f"{name}_dim_{axis}" for axis in range(len(shape))]
        return tuple(dim + _REPEAT * dims[:axis].count(dim) for axis, dim in enumerate(dims))

    def align(self, data: Any, name: str, shape: Shape, what: str) -> Aligned:
        """Put data about a variable's entries in its order, by its coords or its own labels."""
        data = in_memory(data)
        if not (labels := labels_of(data)):
            return Aligned(data)
        given = [index for index in labels if index is not None]
        own = dict(enumerate(self.indexes.get(name, ())))
        dims, reference = list(self.dims_of(name, shape)), []
        for axis, (dim, length) in enumerate(zip(dims, shape, strict=True)):
            index = own.get(axis)
            known = [] if index is None or len(index) != length else [index]
            coords = self._coords_of(dim, length)
            # Coords that only count the positions say nothing about other labels.
            if not counts_rows(coords) or any(x.name == dim for x in given):
                known.append(coords)
            if coords.dtype.kind not in "biuf":  # results show some coords as text
                known.append(self._index(dim, length).rename(dim))
            best = max(known, key=partial(_likeness, given), default=None)
            if dim not in self.dims.get(name, ()) and best is not None and best.name is not None:
                dims[axis] = best.name
            reference.append(best)
        return align(data, reference, what, f"the labels of '{name}'", dims)

    def label(self, name: str, shape: Shape, flat_index: int) -> str:
        """Name one entry, as in ``y[7]`` or ``y[Paris, 2020]``."""
        if not shape:
            return name
        position = np.unravel_index(flat_index, shape)
        parts, own = [], dict(enumerate(self.indexes.get(name, ())))
        for axis, dim in enumerate(self.dims_of(name, shape)):
            index, at = own.get(axis), position[axis]
            if index is None or len(index) != shape[axis] or self.coords.get(dim) is not None:
                parts.append(self._index(dim, shape[axis])[[at]].astype(str)[0])
            else:
                parts.append(_storable_index(index[[at]]).astype(str)[0])
        return f"{name}[{', '.join(map(str, parts))}]"

    def dataset(self, arrays: Mapping[str, Array], leading: Sequence[str] = ()) -> xr.Dataset:
        """Label arrays whose first axes are `leading`, such as chain and draw."""
        variables = {}
        lengths: dict[str, int] = {}
        for name, values in arrays.items():
            dims = (*leading, *self.dims_of(name, values.shape[len(leading) :]))
            if taken := [dim for dim in leading if dim in (name, *dims[len(leading) :])]:
                raise ModelError(
                    f"This result has a dim '{taken[0]}' of its own, and the model uses that name "
                    "too. Rename it in the model."
                )
            variables[name] = (dims, values)
            lengths.update(zip(dims, values.shape, strict=True))
        return xr.Dataset(
            variables, {dim: (dim, self._index(dim, n)) for dim, n in lengths.items()}
        )

    def _coords_of(self, dim: str, length: int) -> pd.Index:
        """Return a dim's coords as they were given, or else its positions."""
        values = self.coords.get(dim)
        index = pd.Index(range(length) if values is None else values, name=dim, tupleize_cols=False)
        return pd.to_datetime(index) if index.inferred_type == "date" else index

    def _index(self, dim: str, length: int) -> pd.Index:
        while dim not in self.coords and dim.endswith(_REPEAT):
            dim = dim.removesuffix(_REPEAT)
        values = self.coords.get(dim)
        if values is None:
            return pd.Index(np.arange(length))
        if dim not in self._indexes:
            self._indexes[dim] = _storable_index(values)
        return self._indexes[dim]


def _likeness(given: Sequence[pd.Index], index: pd.Index) -> tuple[int, bool, bool]:
    """Rank an index by the labels that it shares with one of those given, and then by its name."""
    shared = max((count_shared(x, index) for x in given), default=0)
    named = index.name is not None and any(x.name == index.name for x in given)
    return shared, named, not are_row_numbers(index)


def _storable_index(values: Sequence[Any]) -> pd.Index:
    """Return numbers and times as they are and all else as text, which netCDF can hold."""
    index = pd.Index(list(values), tupleize_cols=False)
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "biufmM":
        return index
    if all(type(value) is datetime.date for value in index):
        return pd.to_datetime(index)
    text = [", ".join(map(str, v)) if isinstance(v, tuple) else str(v) for v in index]
    return pd.Index(text, dtype=object)
