"""The same model on other values of its `pm.Data`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_mee._graphs.traversal import sources
from pymc_mee._model.description import Description, Scales
from pymc_mee._model.formula_data import ROWS, Encoding, as_table, encodings_of
from pymc_mee._model.new_labels import NewLabels, estimated_along
from pymc_mee._model.support import Givens
from pymc_mee._utils.axes import Axes
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import as_floats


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
    if data and (encodings := encodings_of(description.data)):
        table = as_table(data)
        data = _encoded(description, encodings, table)
        coords = {ROWS: table.index} | dict(coords or {})
    _check_names(description, data)
    labels = NewLabels(description, list(data), coords or {})
    dim: Any
    for dim, given in labels.coords.items():
        own = description.axes.coords.get(dim)
        if own is not None and not pd.Index(list(own)).equals(pd.Index(list(given))):
            _check_resizable(description, dim)
    data = {name: labels.pair(name, given) for name, given in data.items()}
    lengths = {dim: len(values) for dim, values in labels.coords.items()}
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
    new_coords |= labels.coords
    changed = replace(
        description, axes=Axes(description.axes.dims, new_coords), overrides=overrides
    )

    found = changed.trace([x.curve for x in changed.observations.values()], scales).shapes
    observations = {}
    for (name, observation), shape in zip(changed.observations.items(), found, strict=True):
        old, static = observation.unit_shape + observation.part_shape, observation.curve.type.shape
        padding = (1,) * (len(old) - len(shape))
        dims = (*changed.axes.dims.get(name, ()), *(None,) * len(old))[: len(old)]
        axes = zip(padding + shape, padding + static, old, dims, strict=True)
        shape = tuple(
            lengths.get(dim or "", was) if fixed == 1 else n for n, fixed, was, dim in axes
        )
        observations[name] = observation.missing(shape)
    return replace(changed, observations=observations)


def _encoded(
    description: Description, encodings: Mapping[str, Encoding], table: pd.DataFrame
) -> dict[str, Array]:
    """Return those data of a formula that the description uses, for the rows of a table."""
    observed = (x.rv for x in description.observations.values())
    used = sources([*observed, *description.deterministics.values()])
    return {name: x(table) for name, x in encodings.items() if description.data[name] in used}


def _check_names(description: Description, data: Mapping[str, Any]) -> None:
    if unknown := [name for name in data if name not in description.data]:
        known = ", ".join(f"'{key}'" for key in description.data) or "none"
        raise ModelError(
            f"'{unknown[0]}' is not a pm.Data variable of the model, which has: {known}. Hold the "
            "inputs in pm.Data."
        )


def _check_all_given(description: Description, dim: str, data: Mapping[str, Any]) -> None:
    used = sources(x.curve for x in description.observations.values())
    for name, tensor in description.data.items():
        if name not in data and tensor in used and dim in description.axes.dims.get(name, ()):
            raise ModelError(
                f"'{dim}' has a new length, but '{name}' keeps its old one. Give new values for "
                f"'{name}' too."
            )


def _read_values(description: Description, name: str, given: Any) -> Any:
    tensor = description.data[name]
    if sparse.issparse(given):
        return tensor.type.filter(given.copy()) if hasattr(tensor, "format") else given.toarray()
    values = as_floats(given, f"The new '{name}'").copy(order="K")
    if values.ndim != tensor.ndim:
        raise ModelError(
            f"The new '{name}' has {values.ndim} dimensions, but the model's has {tensor.ndim}. "
            "Give it the same number."
        )
    if not values.size:
        raise ModelError(f"The new '{name}' is empty. Give it at least one value.")
    may_be_infinite = name in encodings_of(description.data) and not tensor.tag.encoding.columns
    if name in description.constant_data and not (may_be_infinite or np.isfinite(values).all()):
        kind = "missing" if np.isnan(values).any() else "infinite"
        raise ModelError(f"The new '{name}' has {kind} values. Replace them or drop their rows.")
    if not tensor.dtype.startswith("float") and np.any(values % 1):
        raise ModelError(
            f"The model holds '{name}' as integers, but the new values have fractions. Create its "
            "pm.Data from floats."
        )
    return values


def _check_resizable(description: Description, dim: str) -> None:
    if name := estimated_along(description, dim):
        raise ModelError(
            f"The free variable '{name}' was estimated along '{dim}', so that dim cannot change "
            "its length or labels. Index into it with data of another dim."
        )
