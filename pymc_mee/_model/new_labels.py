"""One order along each dim for new data, whatever order their labels came in."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.basic import Constant

from pymc_mee._graphs.traversal import sources
from pymc_mee._model.description import Description
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import align, are_row_numbers, count_shared, counts_rows, places_of
from pymc_mee._utils.user_data import as_array, as_vector, check_aligned, in_memory, labels_of


class NewLabels:
    """Pairs new data with `coords`, with the model's coords and with each other.

    A dim takes the order of `coords`, or the model's if something still follows that, or else the
    order of the first labelled data. Data without dims share their first axis, as the dim None.
    """

    def __init__(
        self, description: Description, replaced: Sequence[str], coords: Mapping[str, Any]
    ) -> None:
        self._description, self._replaced = description, replaced
        self.coords = {dim: _read_coords(dim, given) for dim, given in coords.items()}
        self._orders: dict[str | None, tuple[pd.Index, str]] = {}  # each with its owner
        self._moved: dict[str | None, str] = {}  # by dim, data that were reordered along it
        self._bare: dict[str | None, str] = {}  # and data that were paired by position
        for dim, values in description.axes.coords.items():
            if values is not None and estimated_along(description, dim):
                self._orders[dim] = _index(values, dim), "the model's coords"
        for dim, values in self.coords.items():
            if self._keeps_old_order(dim, index := _index(values, dim)):
                raise ModelError(
                    f"`coords` reorders '{dim}', but other data of the model keep its old order. "
                    "Leave it out, or hold those data in pm.Data and give them too."
                )
            self._orders[dim] = index, "`coords`"

    def pair(self, name: str, given: Any) -> Any:
        """Return the new values of one `pm.Data` in order, and note the coords that they carry."""
        ndim, what = self._description.data[name].ndim, f"The entries of the new '{name}'"
        dims = list(self._description.axes.dims.get(name) or (None,) * ndim)
        given = as_vector(given) if ndim == 1 else in_memory(given)
        labels: list[pd.Index | None] = [None] * ndim
        if 0 < len(own := labels_of(given)) <= ndim:
            known = [self._orders[x][0] if x and x in self._orders else None for x in dims]
            for place, index in zip(places_of(given, known, dims), own, strict=True):
                labels[place] = index
        reference = [
            self._reference(name, dim, index, what) if dim or not axis else None
            for axis, (dim, index) in enumerate(zip(dims, labels, strict=True))
        ]
        for dim in self._moved.keys() & self._bare.keys():
            raise ModelError(
                f"The new '{self._moved[dim]}' is not in the order of {self._orders[dim][1]}, and "
                f"the new '{self._bare[dim]}' has no labels to say which order it follows. Label "
                "it too, or reorder the first with `.loc` or `.sel`."
            )
        return align(given, reference, what, "the other labels along its dims", dims).values

    def _reference(
        self, name: str, dim: str | None, labels: pd.Index | None, what: str
    ) -> pd.Index | None:
        """Return the order to put one axis in, or None to leave it as it is."""
        if labels is None:
            self._bare[dim] = name
            return None
        if dim not in self._orders:
            self._orders[dim] = labels, f"the new '{name}'"
            if dim and self._keeps_old_order(dim, labels):
                self._orders[dim] = self._old(dim), "the model's coords"
        order, owner = self._orders[dim]
        if dim and not are_row_numbers(order) and not estimated_along(self._description, dim):
            self.coords.setdefault(dim, tuple(order))
        if labels.equals(order):
            return order
        if _may_pair(labels, order) and len(labels) == len(order) == count_shared(labels, order):
            self._moved[dim] = name
            return order
        if _may_pair(labels, order):
            check_aligned([labels], [order], what, owner)
        self._bare[dim] = name
        return None

    def _old(self, dim: str) -> pd.Index:
        return _index(self._description.axes.coords.get(dim) or (), dim)

    def _keeps_old_order(self, dim: str, labels: pd.Index) -> bool:
        """Whether `labels` reorder the model's coords, while data that may lie along them stay."""
        model, old = self._description, self._old(dim)
        permuted = len(labels) == len(old) == count_shared(labels, old) and not labels.equals(old)
        if not (permuted and _may_pair(labels, old)) or estimated_along(model, dim):
            return False
        used = sources(
            [*(x.rv for x in model.observations.values()), *model.deterministics.values()]
        )
        kept = (name for name in model.constant_data if name not in self._replaced)
        return any(
            model.data[x] in used and dim in model.axes.dims.get(x, ()) for x in kept
        ) or any(isinstance(x, Constant) and len(old) in np.shape(x.data) for x in used)


def estimated_along(description: Description, dim: str) -> str | None:
    """Return the name of a free variable that has this dim."""
    return next((x for x in description.free if dim in description.axes.dims.get(x, ())), None)


def _may_pair(labels: pd.Index, order: pd.Index) -> bool:
    """Coords that only count the positions say nothing about labels of another name."""
    return not counts_rows(order) or order.name in (None, labels.name)


def _index(values: Sequence[Any], dim: str) -> pd.Index:
    return pd.Index(values, name=dim, tupleize_cols=False)


def _read_coords(dim: str, given: Any) -> tuple[Any, ...]:
    given = given.to_index() if isinstance(given, xr.DataArray) else in_memory(given)
    if isinstance(given, str) or not np.iterable(given):
        raise ModelError(f"The coords of '{dim}' must be a list of labels, not {given!r}.")
    # Arrow's arrays would yield scalars of its own.
    return tuple(as_array(given, "The coords") if hasattr(given, "null_count") else given)
