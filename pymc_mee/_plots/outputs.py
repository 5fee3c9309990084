"""Where each observation is drawn: in which panel, and at which place along its x axis."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import rcParams
from pytensor.graph.basic import Variable
from scipy.special import kl_div

from pymc_mee._graphs.traversal import sources
from pymc_mee._model.layout import Layout
from pymc_mee._plots.panels import Ticks
from pymc_mee._plots.selection import Coords, Names, choose, estimation_of, narrow
from pymc_mee._results.export.datatree import constant_data
from pymc_mee._results.fit import Fit
from pymc_mee._results.goodness import Misfit, misfits, standardized
from pymc_mee._utils.arguments import ESTIMATE, check_observed_names
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import align, counts_rows
from pymc_mee._utils.operators import Operator
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import as_array, as_columns, as_vector

_MAX_TICKS = 20
_PLAIN_MISFIT = 2.0  # the χ²/r from which an output shares the blame for its variable's misfit
_X = "__x__"  # the coord that holds each entry's place
_WHAT = "The entries of `x`"


class Abscissa(NamedTuple):
    """The place of each entry of a variable, flattened, on the x axis."""

    values: Array
    label: str
    ordered: bool  # whether the values measure something, or only count the entries
    ticks: Ticks | None = None


class Outputs:
    """The chosen observations. An output is one run of them along x, and gets one panel."""

    def __init__(self, fit: Fit, var_names: Names, coords: Coords, x: Any) -> None:
        estimation = estimation_of(fit)
        self._fit, self._description, self._coords = (
            fit,
            estimation.description.uninstrumented,
            coords,
        )
        observations = self._description.observations
        # An entry is a row of the problem, but a choice has one for each class.
        self.entries = Layout(
            {k: x.comparable.shape for k, x in observations.items()}, self._description.axes
        )
        self.observed = self.entries.join({k: x.comparable for k, x in observations.items()})
        self.classed = [k for k, x in self._description.likelihoods.items() if x.n_classes]
        self._whole = self.entries.dataset(np.arange(self.entries.size))
        self._x = _by_variable(x, list(observations))
        self._across: dict[str, list[Hashable]] = {}  # the dims that tell outputs apart
        self.rows: dict[str, xr.DataArray] = {}  # the flat entry of each observation
        data = constant_data(self._description, estimation.scales)
        for name in map(str, choose(self._whole, var_names, coords).data_vars):
            if self._x.get(name) is None:
                self._x[name] = self._only_predictor(name, data)
            located = self._with_x(self._whole[name], data)
            along = _runs_along(self._by_unit(located))
            self._across[name] = [dim for dim, n in located.sizes.items() if n > 1 and dim != along]
            self.rows[name] = narrow(located, coords)

    @property
    def are_images(self) -> bool:
        """Whether an operator's results are chosen, as matrices, with nothing to plot against."""
        design = self._fit._estimation.solution.problem.curve.linear.design
        return isinstance(design, Operator) and all(
            x.squeeze().ndim == 2 and _X not in x.coords for x in self.rows.values()
        )

    def of_rows(self, values: Array, of_classes: Callable[[str, Array], Array]) -> Array:
        """Return values by entry. A choice gets them from its name and its units' first rows."""
        parts = self._description.rows.split(values)
        first = self._description.units.split(values[self._description.first_rows])
        return self.entries.join(
            parts | {k: of_classes(k, first[k][..., None]) for k in self.classed}
        )

    @cached_property
    def residuals(self) -> Array:
        """The estimate's residuals; for a likelihood, those of the deviance."""
        description, estimate = self._description, self._fit._source(ESTIMATE)
        curve = estimate.observed_curve
        residuals = description.observed - curve
        if description.likelihoods:
            problem = self._fit._estimation.solution.problem
            own = self._fit._estimation.description.rows.split(
                standardized(problem, estimate.curve)
            )
            parts = description.rows.split(residuals) | {k: own[k] for k in description.likelihoods}
            residuals = description.rows.join(parts)

        def of_classes(name: str, _: Array) -> Array:
            counts, means = description.observations[name].comparable, estimate.means[name]
            return np.copysign(np.sqrt(2 * np.abs(kl_div(counts, means))), counts - means)

        return self.of_rows(residuals, of_classes)

    def classes(self, name: str) -> xr.DataArray:
        """Return the number of each class of a choice, along its last dim."""
        labels = self._whole[self._whole[name].dims[-1]]
        return labels.copy(data=np.arange(labels.size))

    def locate(self, variable: xr.DataArray, data: xr.Dataset) -> xr.DataArray:
        """Place and narrow predictions of an observed variable, given the data behind them."""
        return narrow(self._with_x(variable, data), self._coords)

    def facets(self, predictions: Iterable[xr.DataArray] = ()) -> xr.Dataset:
        """Return an entry for each output. Past the limit on panels, a variable's share one."""
        levels: dict[Hashable, pd.Index] = {}
        for variable in (*self.rows.values(), *predictions):
            for dim in self._across[str(variable.name)]:
                index = variable.get_index(dim)
                levels[dim] = levels.get(dim, index).append(index).unique()
        shapes = {name: {dim: len(levels[dim]) for dim in self._across[name]} for name in self.rows}
        counts = {name: math.prod(shape.values()) for name, shape in shapes.items()}
        for name in sorted(counts, key=counts.__getitem__, reverse=True):
            if sum(counts.values()) > (rcParams["plot.max_subplots"] or math.inf):
                shapes[name], counts[name] = {}, 1
        return xr.Dataset(
            {
                name: xr.DataArray(np.zeros(list(shape.values())), [(x, levels[x]) for x in shape])
                for name, shape in shapes.items()
            }
        )

    def place(self, name: str, entry: xr.DataArray, kept: Array) -> tuple[Abscissa, Array]:
        """Return the axis of one output and its flat rows, of those that `kept` flags."""
        rows = of_output(self.rows[name], entry)
        [axis], index = abscissa([rows]), rows.values.ravel()
        return axis._replace(values=axis.values[kept[index]]), index[kept[index]]

    def remark(self, name: str, rows: Array) -> str:
        """Return the words that say so if the estimate's curve misses some rows of a variable."""
        if name not in self._misfits or self._fit._estimation.description.instruments:
            return ""
        own, whole = (
            x[~np.isnan(x)]
            for x in (self._squares[rows], self._squares[self._whole[name].values.ravel()])
        )
        if not own.size or (chi2 := own.mean()) < min(whole.mean(), _PLAIN_MISFIT):
            return ""
        verdict = self._misfits[name].note.partition(":")[0]
        return f"{verdict}, χ²/r = {chi2:,.{0 if chi2 >= 100 else 1}f}"

    @cached_property
    def _misfits(self) -> dict[str, Misfit]:
        return misfits(self._fit._estimation, self._fit._uncertainty.linear)

    @cached_property
    def _squares(self) -> Array:
        """The squared residuals of the estimate in noise sds, and NaN on rows without noise."""
        problem = self._fit._estimation.solution.problem
        residuals = standardized(problem, self._fit._source(ESTIMATE).curve)
        return self.of_rows(
            np.where(problem.noisy, residuals**2, np.nan),
            lambda name, _: self.entries.split(self.residuals**2)[name].sum(axis=-1, keepdims=True),
        )

    def _by_unit(self, variable: xr.DataArray) -> xr.DataArray:
        """Drop the dim of a choice's classes, along which no output runs."""
        if variable.name not in self.classed:
            return variable
        return variable.isel({variable.dims[-1]: 0}, drop=True)

    def _only_predictor(self, name: str, data: xr.Dataset) -> str | None:
        """Return the only `pm.Data` in the mean, if it orders the observations."""
        description, rows = self._description, self._by_unit(self._whole[name])
        used = sources([description.observations[name].curve])
        inputs = [str(k) for k, x in data.items() if description.data[str(k)] in used and x.ndim]
        if len(inputs) != 1 or not rows.ndim:
            return None
        values = data[inputs[0]]
        runs = values.squeeze().shape == (rows.sizes[_runs_along(rows)],)
        usable = values.shape == rows.shape or (runs and _spread(values, rows) is not None)
        return inputs[0] if usable else None

    def _with_x(self, variable: xr.DataArray, data: xr.Dataset) -> xr.DataArray:
        """Attach the place of each entry, if `x` gives one, with its label as an attribute."""
        name, whole, variable = str(variable.name), variable, self._by_unit(variable)
        x = self._x[name]
        if x is None:
            return whole
        values: Array | xr.DataArray
        if not isinstance(x, str):
            label, values = getattr(x, "name", None) or "x", self._aligned(x, variable)
        elif x in variable.dims or x in data.data_vars:
            label, values = x, (variable if x in variable.dims else data)[x]
        else:
            known = ", ".join(map(repr, (*variable.dims, *data.data_vars)))
            raise ModelError(f"`x` is {x!r}, but for '{name}' it can be an array or: {known}.")
        if (places := _spread(values, variable)) is None:
            raise ModelError(
                f"`x` has shape {values.shape}, but '{name}' has shape {variable.shape}. Give one "
                "value for each, or the name of a pm.Data variable."
            )
        return whole.assign_coords({_X: places}).assign_attrs(x=str(label))

    def _aligned(self, x: Any, variable: xr.DataArray) -> Array:
        """Pair an array with the fitted rows, or with new ones, by any labels that it has."""
        name, indexes = str(variable.name), [variable.get_index(dim) for dim in variable.dims]
        if all(map(pd.Index.equals, indexes, map(self._whole[name].get_index, variable.dims))):
            aligned = self._description.axes.align(x, name, variable.shape, _WHAT)
        else:
            aligned = align(x, indexes, _WHAT, f"the predictions of '{name}'", variable.dims)
        return as_array(aligned.values, _WHAT)


def _by_variable(x: Any, names: Sequence[str]) -> dict[str, Any]:
    given = as_columns(x, "x") if isinstance(x, Mapping) else dict.fromkeys(names, x)
    check_observed_names("x", given, names)
    return {k: v.name if isinstance(v, Variable) else as_vector(v) for k, v in given.items()}


def _spread(x: Array | xr.DataArray, variable: xr.DataArray) -> xr.Variable | None:
    """Lay x on a variable's dims: by name, by broadcasting, or on the one dim of its length."""
    if isinstance(x, xr.DataArray) and set(x.dims) <= set(variable.dims):
        fits = all(variable.sizes[dim] == n for dim, n in x.sizes.items())
        return xr.Variable(x.dims, x.values) if fits else None
    values = np.asarray(x)
    if values.ndim > variable.ndim:
        values = values.squeeze()
    pairs = list(zip(variable.dims[::-1], values.shape[::-1], strict=False))[::-1]
    if len(pairs) == values.ndim and all(n in (1, variable.sizes[dim]) for dim, n in pairs):
        return xr.Variable([dim for dim, n in pairs if n != 1], values.squeeze())
    dims = [dim for dim, n in variable.sizes.items() if values.shape == (n,)]
    return xr.Variable(dims, values) if len(dims) == 1 else None


def _runs_along(variable: xr.DataArray) -> Hashable:
    """Return the dim that x varies along. Of several, prefer dates, then numbers, then length."""

    def rank(dim: Hashable) -> tuple[bool, bool, bool, bool, int]:
        x = variable.coords[_X].variable if _X in variable.coords else xr.Variable((), 0)
        varies = dim in x.dims and bool((x != x.isel({dim: 0})).any())
        kind, length = variable.get_index(dim).dtype.kind, variable.sizes[dim]
        return varies, length > 1, kind in "mM", kind in "iuf", length

    return max(variable.dims, key=rank, default=None)


def of_output(variable: xr.DataArray, entry: xr.DataArray) -> xr.DataArray:
    """Return the part of a variable that an entry of the facets shows, which may be empty."""
    for dim, label in entry.coords.items():
        found = np.flatnonzero(variable.get_index(dim) == label.values[()])
        variable = variable.isel({dim: found[0] if len(found) == 1 else found})
    return variable


def abscissa(variables: Sequence[xr.DataArray]) -> list[Abscissa]:
    """Place variables on one axis: by their x, or else by their labels."""
    labels, x = list(map(_labels, variables)), variables[0].attrs.get("x")
    long = [str(dim) for dim, length in variables[0].sizes.items() if length > 1]
    title = x or ", ".join(dim for dim in long if "_dim_" not in dim) or "observation"
    filled = [index for index in labels if len(index)] or labels
    labels = [index if len(index) else filled[0][:0] for index in labels]
    if all(index.dtype.kind == "m" for index in labels):
        labels, title = [index / pd.Timedelta(hours=1) for index in labels], f"{title}, hours"
    if all(index.dtype.kind in "iufM" for index in labels):
        ordered = x is not None or not counts_rows(filled[0])
        if ordered or len(filled[0]) > _MAX_TICKS:  # a few numbered entries get a tick each
            return [Abscissa(index.to_numpy(), title, ordered) for index in labels]
    levels = filled[0].append(filled[1:]).unique()
    shown = np.arange(0, len(levels), max(-(-len(levels) // _MAX_TICKS), 1))
    text = [", ".join(map(str, v)) if isinstance(v, tuple) else str(v) for v in levels[shown]]
    ticks = Ticks(shown, text) if text else None
    return [Abscissa(levels.get_indexer(index), title, False, ticks) for index in labels]


def _labels(variable: xr.DataArray) -> pd.Index:
    if not variable.size:
        return pd.RangeIndex(0)
    if _X in variable.coords:
        values = variable[_X].variable.set_dims(dict(variable.sizes)).values.ravel()
        index = pd.Index(values).infer_objects()
        dated = index.inferred_type in ("date", "datetime", "datetime64")
        return pd.to_datetime(index).tz_localize(None) if dated else index
    indexes = [variable.get_index(dim) for dim in variable.dims]
    indexes = [index for index in indexes if len(index) > 1] or indexes[-1:]
    if len(indexes) > 1:
        return pd.MultiIndex.from_product(indexes).to_flat_index()
    return indexes[0] if indexes else pd.Index([""])
