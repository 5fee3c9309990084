"""The columns of a table of predictions, and the values that go with them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mee._utils.axes import Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import Aligned, align, counts_rows
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import Labels, as_array, as_vector, in_memory, labels_of

_AGAINST = "the columns of the predictions"


@dataclass(frozen=True)
class Columns:
    """The predicted quantities, flattened from the axes that they lay along."""

    shape: Shape
    axes: Labels
    dims: tuple[Any, ...] = ()  # of a DataArray

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def labels(self) -> pd.Index | None:
        if all(index is None for index in self.axes):
            return None
        pairs = zip(self.axes, self.shape, strict=True)
        axes = [pd.RangeIndex(n) if index is None else index for index, n in pairs]
        return axes[0] if len(axes) == 1 else pd.MultiIndex.from_product(axes)

    @cached_property
    def keys(self) -> list[Any]:
        """What a dict calls each column."""
        return list(range(self.count) if self.labels is None else self.labels)

    def label(self, index: int) -> str:
        return f"column {index if self.labels is None else repr(self.labels[[index]].tolist()[0])}"

    def named_after(self, values: Any) -> "Columns":
        """Lend columns that have no names the labels of one value for each."""
        labels = labels_of(as_vector(values))
        if len(labels) != 1 or labels[0] is None or len(labels[0]) != self.count:
            return self
        own, names = self.labels, labels[0].dtype.kind not in "iu"
        nameless = own is None or (counts_rows(own) and names)
        return Columns((self.count,), labels) if nameless else self

    def arrange(self, given: Any, what: str) -> Aligned:
        """Put labelled values in the columns' order, as a vector. Others pair by position."""
        given = in_memory(given)
        if isinstance(given, Mapping):
            return self._from_mapping(given, what)
        if len(self.shape) == 1:
            given = as_vector(given)
            if isinstance(given, xr.DataArray) and given.ndim > 1 and given.indexes:
                given = given.to_series()
        if not (labels := labels_of(given)):
            whole = isinstance(given, np.ndarray) and given.shape == self.shape
            return Aligned(given.ravel() if whole else given)
        if (size := as_array(given, what).size) == 1 and self.count == 1:
            return Aligned(as_array(given, what).ravel())
        if size > self.count or (len(labels) > len(self.shape) and self.labels is not None):
            raise ModelError(
                f"{what} have shape {np.shape(given)}, for {self.count} columns of predictions. "
                "Give a Series with one for each column, and the draws as rows."
            )
        flat = len(labels) == 1 and len(self.shape) > 1
        reference, dims = ([self.labels], ()) if flat else (self.axes, self.dims)
        aligned = align(given, reference, what, _AGAINST, dims)
        values = as_array(aligned.values, what)
        return aligned._replace(values=values.ravel() if values.shape == self.shape else values)

    def order_in(self, others: "Columns", what: str) -> Array:
        """Return where each column is among as many others."""
        places = np.arange(others.count).reshape(others.shape)
        given: Any = places.ravel()
        if len(others.shape) > 1 and len(self.shape) > 1:
            pairs = zip(others.dims, others.axes, strict=True)
            coords = {dim: (dim, x.to_flat_index()) for dim, x in pairs if x is not None}
            given = xr.DataArray(places, coords, others.dims)
        elif others.labels is not None:
            given = pd.Series(given, others.labels)
        return self.arrange(given, what).values.ravel()

    def _from_mapping(self, given: Mapping[Any, Any], what: str) -> Aligned:
        keys = self.keys
        if odd := sorted(map(repr, set(given) ^ set(keys))):
            raise ModelError(f"{what} need one entry for each column, but differ at {odd[0]}.")
        return Aligned([given[key] for key in keys], True, list(given) != keys)
