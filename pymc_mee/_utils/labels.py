"""Pairing labelled data with the labels of what they describe."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import Labels, as_array, in_memory, labels_of

_BY_POSITION = "or pass `.to_numpy()` to pair them by position"


class Aligned(NamedTuple):
    """Data in the order of some labels."""

    values: Any  # a plain array if the data had labels, and otherwise the data as they were
    by_label: bool = False  # whether any axis was paired by its labels
    moved: bool = False  # whether that changed the order of any


def align(
    data: Any, reference: Labels, what: str, against: str, dims: Sequence[Hashable] = ()
) -> Aligned:
    """Put the axes and entries of labelled data in the order of `reference`, ready to broadcast.

    `dims` names the axes of `reference`. `what` and `against` name both in messages.
    """
    data = in_memory(data)
    if not (labels := labels_of(data)) or len(labels) > len(reference):
        return Aligned(data)
    values, by_label, moved = as_array(data, what), False, False
    places = places_of(data, reference, dims)
    for axis, (own, place) in enumerate(zip(labels, places, strict=True)):
        by_label |= own is not None and own.equals(reference[place]) and not counts_rows(own)
        if (order := order_of(own, reference[place], what, against)) is not None:
            values, by_label, moved = values.take(order, axis), True, True
    first = min(places)
    absent = tuple(at - first for at in range(first, len(reference)) if at not in places)
    return Aligned(np.expand_dims(values.transpose(np.argsort(places)), absent), by_label, moved)


def places_of(data: Any, reference: Labels, dims: Sequence[Hashable]) -> list[int]:
    """Return the axis of `reference` that each axis of labelled data lies along.

    Its name decides, or else its labels do. The others pair from the last, as in broadcasting.
    """
    labels = labels_of(data)
    names = data.dims if isinstance(data, xr.DataArray) else [_name(own) for own in labels]
    places = {axis: dims.index(x) for axis, x in enumerate(names) if x is not None and x in dims}
    for axis, own in enumerate(labels):
        if axis not in places and len(reference) > 1 and own is not None and _are_names(own):
            met = [at for at, other in enumerate(reference) if count_shared(own, other)]
            if len(met) == 1:
                places[axis] = met[0]
    if len(set(places.values())) < len(places):
        places = {}
    free = [at for at in range(len(reference)) if at not in places.values()]
    places |= zip(
        [x for x in range(len(labels)) if x not in places][::-1], free[::-1], strict=False
    )
    return [places[axis] for axis in range(len(labels))]


def order_of(
    labels: pd.Index | None, reference: pd.Index | None, what: str, against: str
) -> Array | None:
    """Return where each label of `reference` is among `labels`, or None to pair by position.

    The index 0, 1, 2, ... may be labels or only pandas' default, so it never reorders anything
    unless both sides give it the same name.
    """
    if labels is None or reference is None:
        return None
    if labels.nlevels > 1 and None not in labels.names and {*labels.names} == {*reference.names}:
        labels = labels.reorder_levels(reference.names)
    labels, reference = _as_text(labels, reference), _as_text(reference, labels)
    if labels.equals(reference):
        return None
    same_name = labels.name is not None and labels.name == reference.name
    numbered = (counts_rows(labels) or counts_rows(reference)) and not same_name
    shared = count_shared(labels, reference)
    if numbered and shared == len(labels) == len(reference) and reference.is_unique:
        first = int(np.argmax(labels != reference))
        raise ModelError(
            f"{what} are not in the order of {against}: position {first} is numbered "
            f"{labels[first]}, not {reference[first]}, and such numbers need not be labels. "
            f"Reorder them with `.loc` or `.sel`, {_BY_POSITION}."
        )
    if numbered or (not shared and not (_are_names(labels) and _are_names(reference))):
        return None
    if not labels.is_unique:
        raise ModelError(
            f"{what} are not in the order of {against}, and repeat the label "
            f"{_shown(labels[labels.duplicated()])}. Give each its own label, {_BY_POSITION}."
        )
    order = _flat(labels, reference).get_indexer(_flat(reference, labels))
    if shared < len(reference):
        absent = reference[order < 0]
        raise ModelError(
            f"{what} have no entry for {_shown(absent)}, which is among {against}. Give them "
            f"those labels, {_BY_POSITION}."
        )
    return order


def count_shared(labels: pd.Index | None, reference: pd.Index | None) -> int:
    """Count the entries of `reference` that are among `labels`."""
    if labels is None or reference is None:
        return 0
    found = _flat(labels, reference).unique().get_indexer(_flat(reference, labels))
    return int(np.count_nonzero(found >= 0))


def counts_rows(index: pd.Index) -> bool:
    """Whether an index is 0, 1, 2, ..."""
    return index.dtype.kind in "iu" and index.equals(pd.RangeIndex(len(index)))


def are_row_numbers(index: pd.Index) -> bool:
    """Whether an index is of unnamed integers, as filtering or sorting a table leaves."""
    return index.name is None and index.dtype.kind in "iu"


def _are_names(index: pd.Index) -> bool:
    return not (are_row_numbers(index) or counts_rows(index))


def _name(index: pd.Index | None) -> Hashable:
    return None if index is None else index.name


def _as_text(index: pd.Index, other: pd.Index) -> pd.Index:
    """Spell integers as text where the other does, as the header of a CSV file or of polars."""
    spelled = index.dtype.kind in "iu" and other.inferred_type == "string" and len(index)
    return (
        index.astype(str)
        if spelled and not counts_rows(index) and str(index[0]) in other
        else index
    )


def _flat(index: pd.Index, other: pd.Index) -> pd.Index:
    """Return a MultiIndex as tuples, unless the other has as many levels."""
    return index if index.nlevels == other.nlevels else index.to_flat_index()


def _shown(index: pd.Index) -> str:
    return repr(index[:1].tolist()[0])
