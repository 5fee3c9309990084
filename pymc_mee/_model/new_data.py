"""The same model on other values of its `pm.Data`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pymc_mee._graphs.traversal import sources
from pymc_mee._model.description import Description, Scales
from pymc_mee._model.support import Givens
from pymc_mee._utils.axes import Axes
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.user_data import as_floats, check_aligned, in_order, labels_of


def with_data(
    description: Description,
    scales: Scales,
    data: Mapping[str, Any],
    coords: Mapping[str, Sequence[Any]] | None = None,
) -> Description:
    """Return the description on new data, with the same θ and with every observation missing.

    Dims are resized as by `pm.set_data`, except that one given no new coords is numbered. Each
    observed variable takes the shape of its mean, and keeps its own where the mean is broadcast.
    """
    overrides: Givens = dict(description.overrides)
    coords = _read_coords(description, data, coords or {})
    lengths = {dim: len(values) for dim, values in coords.items()}
    for name, given in data.items():
        values = _read_values(description, name, given)
        overrides[description.data[name]] = values
        for dim, length in zip(description.axes.dims.get(name, ()), values.shape, strict=False):
            if dim is not None and lengths.setdefault(dim, length) != length:
                raise ModelError(
                    f"The new '{name}' has {length} entries along '{dim}', but other new data or "
                    f"coords have {lengths[dim]}. Give them the same length."
                )

    new_coords = dict(description.axes.coords)
    for dim, length in lengths.items():
        if dim not in description.dim_lengths:
            raise ModelError(f"The model has no dim '{dim}'. Leave it out of `coords`.")
        if length != description.evaluate([description.dim_lengths[dim]], scales)[0]:
            _check_resizable(description, dim)
            new_coords[dim] = None
            overrides[description.dim_lengths[dim]] = np.array(length)
            _check_all_given(description, dim, data)
    new_coords |= coords
    changed = replace(
        description, axes=Axes(description.axes.dims, new_coords), overrides=overrides
    )

    found = changed.trace([x.curve for x in changed.observations.values()], scales).shapes
    observations = {}
    for (name, observation), shape in zip(changed.observations.items(), found, strict=True):
        old, static = observation.values.shape, observation.curve.type.shape
        padding = (1,) * (len(old) - len(shape))
        dims = changed.axes.dims.get(name) or (None,) * len(old)
        axes = zip(padding + shape, padding + static, old, dims, strict=True)
        shape = tuple(
            lengths.get(dim or "", was) if fixed == 1 else n for n, fixed, was, dim in axes
        )
        observations[name] = replace(observation, values=np.full(shape, np.nan))
    return replace(changed, observations=observations)


def _read_coords(
    description: Description, data: Mapping[str, Any], coords: Mapping[str, Any]
) -> dict[str, tuple[Any, ...]]:
    """Return the coords given and those that the data carry, having checked that they line up."""
    axes = description.axes
    estimated = {dim for name in description.free for dim in axes.dims.get(name, ()) if dim}
    found = {}
    dim: Any
    for dim, values in coords.items():
        if isinstance(values, str) or not np.iterable(values):
            raise ModelError(f"The coords of '{dim}' must be a list of labels, not {values!r}.")
        found[dim] = tuple(values.to_index() if isinstance(values, xr.DataArray) else values)
    for dim in estimated & set(found):
        if (own := axes.coords.get(dim)) is not None and tuple(own) != found[dim]:
            _check_resizable(description, dim)

    seen: dict[Any, tuple[Any, str]]  # by dim, the first labels met and their owner
    seen = {dim: (axes.coords.get(dim), "the model's coords") for dim in estimated}
    seen |= {dim: (values, "`coords`") for dim, values in found.items()}
    for name, given in data.items():
        dims = axes.dims.get(name) or ()
        ordered = in_order(given, dims)
        for axis, labels in enumerate(labels_of(ordered)):
            dim = dims[axis] if axis < len(dims) else None
            if labels is None or (dim is None and axis):
                continue
            reference, owner = seen.setdefault(dim, (labels, f"the new '{name}'"))
            if reference is not None:
                index = pd.Index(reference, tupleize_cols=False)
                # Coords that only count the positions say nothing about the data's labels.
                if isinstance(reference, pd.Index) or not index.equals(pd.RangeIndex(len(index))):
                    check_aligned([labels], [index], f"The entries of the new '{name}'", owner)
            # Unnamed integers are the row numbers of some table, and mean nothing here.
            row_numbers = labels.name is None and pd.api.types.is_integer_dtype(labels)
            if dim is not None and dim not in estimated and not row_numbers:
                found.setdefault(dim, tuple(labels))
    return found


def _check_all_given(description: Description, dim: str, data: Mapping[str, Any]) -> None:
    used = sources(x.curve for x in description.observations.values())
    for name, tensor in description.data.items():
        if name not in data and tensor in used and dim in description.axes.dims.get(name, ()):
            raise ModelError(
                f"'{dim}' has a new length, but '{name}' keeps its old one. Give new values for "
                f"'{name}' too."
            )


def _read_values(description: Description, name: str, given: Any) -> Any:
    if name not in description.data:
        known = ", ".join(f"'{key}'" for key in description.data) or "none"
        raise ModelError(
            f"'{name}' is not a pm.Data variable of the model, which has: {known}. Hold the inputs "
            "in pm.Data, or for a Bambi model pass `fit.sample()` to its own `predict`."
        )
    tensor = description.data[name]
    if sparse.issparse(given):
        return tensor.type.filter(given) if hasattr(tensor, "format") else given.toarray()
    values = as_floats(in_order(given, description.axes.dims.get(name)), f"The new '{name}'")
    if values.ndim != tensor.ndim:
        raise ModelError(
            f"The new '{name}' has {values.ndim} dimensions, but the model's has {tensor.ndim}. "
            "Give it the same number."
        )
    if not values.size:
        raise ModelError(f"The new '{name}' is empty. Give it at least one value.")
    if name in description.constant_data and not np.isfinite(values).all():
        kind = "missing" if np.isnan(values).any() else "infinite"
        raise ModelError(f"The new '{name}' has {kind} values. Replace them or drop their rows.")
    if not tensor.dtype.startswith("float") and np.any(values % 1):
        raise ModelError(
            f"The model holds '{name}' as integers, but the new values have fractions. Create its "
            "pm.Data from floats."
        )
    return values


def _check_resizable(description: Description, dim: str) -> None:
    for name in description.free:
        if dim in description.axes.dims.get(name, ()):
            raise ModelError(
                f"The free variable '{name}' was estimated along '{dim}', so that dim cannot "
                "change its length or labels. Index into it with data of another dim."
            )
