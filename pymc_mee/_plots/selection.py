"""What a plot shows of a fit: which entries, and where its observations lie along the x axis."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.traversal import sources
from pymc_mee._plots.panels import Ticks
from pymc_mee._results.export.datatree import constant_data
from pymc_mee._results.fit import Fit
from pymc_mee._utils.arguments import select_names
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

type Names = str | Sequence[str] | None
type Coords = Mapping[str, Any] | None

_MAX_TICKS = 20


def estimation_of(fit: Any) -> Estimation:
    """Return the record behind a Fit, and refuse anything else."""
    if not isinstance(fit, Fit):
        raise ModelError(
            f"This plot takes a Fit, not this {type(fit).__name__}. Get one from pymc_mee.fit, "
            "which rebuilds it at once from saved draws given as `start`."
        )
    return fit._estimation


def choose(dataset: xr.Dataset, var_names: Names, coords: Coords) -> xr.Dataset:
    """Return some variables at some coords. A dim that is given one label is kept."""
    names = select_names(var_names, list(map(str, dataset.data_vars)))
    if unknown := [dim for dim in coords or {} if dim not in dataset.dims]:
        raise ModelError(f"`coords` has the unknown dim {unknown[0]!r}.")
    chosen = dataset[names]
    for dim, labels in (coords or {}).items():
        if dim in chosen.dims:
            try:
                chosen = chosen.sel({dim: [labels] if np.isscalar(labels) else labels})
            except KeyError:
                raise ModelError(f"'{dim}' lacks some of the labels {labels!r}.") from None
    return chosen


def facet_by_entry(dataset: xr.Dataset) -> xr.Dataset:
    """Replace labels that repeat by numbers, since a panel is found by its label."""
    repeated = (dim for dim, index in dataset.indexes.items() if not index.is_unique)
    return dataset.assign_coords({dim: np.arange(dataset.sizes[dim]) for dim in repeated})


def facet_by_variable(names: Iterable[str]) -> xr.Dataset:
    """Return the facets that give each variable one panel."""
    return xr.Dataset(dict.fromkeys(names, 0))


class Abscissa(NamedTuple):
    """The place of each entry of a variable, flattened, on the x axis."""

    values: Array
    label: str
    ordered: bool  # whether the values measure something, or only count the entries
    ticks: Ticks | None = None


def rows_with_x(
    estimation: Estimation, var_names: Names, coords: Coords, x: Any
) -> tuple[dict[str, xr.DataArray], dict[str, str | None]]:
    """Return the flat rows of the chosen observed variables, and the coord to plot each against."""
    description = estimation.description
    rows = description.rows.dataset(np.arange(description.rows.size))
    data = constant_data(description, estimation.scales)
    found, names = {}, {}
    for name in choose(rows, var_names, coords).data_vars:
        name, given = str(name), x.get(name) if isinstance(x, Mapping) else x
        if given is None:
            given = _only_predictor(estimation, name, data)
        located, names[name] = with_x(rows[name], given, data)
        found[name] = narrow(located, coords)
    return found, names


def narrow(variable: xr.DataArray, coords: Coords) -> xr.DataArray:
    """Select by those of `coords` that the variable has."""
    own = {dim: labels for dim, labels in (coords or {}).items() if dim in variable.dims}
    return choose(variable.to_dataset(), None, own)[variable.name]


def _only_predictor(estimation: Estimation, name: str, data: xr.Dataset) -> str | None:
    description = estimation.description
    observation = description.observations[name]
    used = sources([observation.curve])
    inputs = [str(k) for k, x in data.items() if description.data[str(k)] in used and x.ndim]
    fits = len(inputs) == 1 and data[inputs[0]].shape == observation.values.shape
    return inputs[0] if fits else None


def with_x(variable: xr.DataArray, x: Any, data: xr.Dataset) -> tuple[xr.DataArray, str | None]:
    """Attach `x`, which is an array or the name of a dim or of data, and return its name."""
    if x is None or (isinstance(x, str) and x in variable.dims):
        return variable, x
    if isinstance(x, str) and x not in data.data_vars:
        known = ", ".join(map(repr, (*variable.dims, *data.data_vars)))
        raise ModelError(f"`x` is {x!r}, but for '{variable.name}' it can be an array or: {known}.")
    x = data[x] if isinstance(x, str) else x
    label = str(getattr(x, "name", None) or "x")
    if isinstance(x, xr.DataArray) and set(x.dims) <= set(variable.dims):
        x = x.variable.set_dims(variable.dims).values
    try:
        values = np.broadcast_to(np.asarray(x), variable.shape)
    except ValueError:
        raise ModelError(
            f"`x` has shape {np.shape(x)}, but '{variable.name}' has shape {variable.shape}. Give "
            "one value for each, or the name of a pm.Data variable."
        ) from None
    label += " " * (label in (*variable.dims, variable.name))
    return variable.assign_coords({label: (variable.dims, values)}), label


def abscissa(variables: Sequence[xr.DataArray], x: str | None) -> list[Abscissa]:
    """Place variables on one axis: by their coord `x`, or else by their labels."""
    labels = [_labels(variable, x) for variable in variables]
    long = [str(dim) for dim, length in variables[0].sizes.items() if length > 1]
    title = x or ", ".join(dim for dim in long if "_dim_" not in dim) or "observation"
    if all(index.dtype.kind in "iufM" for index in labels):
        ordered = x is not None or not labels[0].equals(pd.RangeIndex(len(labels[0])))
        return [Abscissa(index.to_numpy(), title, ordered) for index in labels]
    levels = labels[0].append(labels[1:]).unique()
    shown = np.arange(0, len(levels), -(-len(levels) // _MAX_TICKS))
    text = [", ".join(map(str, v)) if isinstance(v, tuple) else str(v) for v in levels[shown]]
    return [
        Abscissa(levels.get_indexer(index), title, False, Ticks(shown, text)) for index in labels
    ]


def _labels(variable: xr.DataArray, x: str | None) -> pd.Index:
    if x is not None:
        return pd.Index(variable[x].variable.set_dims(dict(variable.sizes)).values.ravel())
    indexes = [variable.get_index(dim) for dim in variable.dims]
    indexes = [index for index in indexes if len(index) > 1] or indexes[-1:]
    if len(indexes) > 1:
        return pd.MultiIndex.from_product(indexes).to_flat_index()
    return indexes[0] if indexes else pd.Index([""])
