"""Predictive bands over the data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_mee._plots.panels import BLACK, Canvas, Mark, Panel, points, stems
from pymc_mee._plots.selection import (
    Abscissa,
    Coords,
    Names,
    abscissa,
    estimation_of,
    facet_by_variable,
    narrow,
    rows_with_x,
    with_x,
)
from pymc_mee._results.fit import Fit
from pymc_mee._utils.arguments import check_share
from pymc_mee._utils.axes import SAMPLE_DIMS
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_OBSERVED = "observed"
_GROUPS = {"predictions": "predictions_constant_data", "posterior_predictive": "constant_data"}
_DRAWS, _MAX_NUMBERS = (100, 4000), 2 * 10**7


def plot_predictions(
    fit: Fit,
    predictions: xr.DataTree | Mapping[str, xr.DataTree] | None = None,
    *,
    x: Any = None,
    var_names: Names = None,
    coords: Coords = None,
    ci_prob: float = 0.9,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the predictive mean and central band over the observations.

    Parameters
    ----------
    fit : Fit
        The maximum entropy fit.
    predictions : xarray.DataTree or dict of them, optional
        Results of `Fit.predict`, `sample_bayes` or `pymc.sample_posterior_predictive`. Unless one
        is from a maximum entropy fit, the fit's predictions on its own rows are added.
    x : str, array_like or dict, optional
        What to plot against: a dim, a `pm.Data` name or a value for each observation, or a dict of
        these by observed variable. By default, the only `pm.Data` in the mean, or else the coords.
    var_names : str or list of str, optional
        The observed variables. Each gets a panel, up to ``arviz.rcParams["plot.max_subplots"]``.
    coords : dict, optional
        The observations to show.
    ci_prob : float, default 0.9
        The probability within each band.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``legend``, ``band``, ``mean``, ``observed``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> mee.plot_predictions(fit, fit.predict({'x': grid}))  # doctest: +SKIP
    """
    estimation, ci_prob = estimation_of(fit), check_share("ci_prob", ci_prob)
    rows, labels = rows_with_x(estimation, var_names, coords, x)
    trees = _read_predictions(predictions)
    if not any(map(_is_entropy, trees.values())):
        count = int(np.clip(_MAX_NUMBERS // estimation.description.rows.size, *_DRAWS))
        own = fit.predict(draws=count, chains=1, var_names=list(rows), random_seed=estimation.seed)
        trees = {"MEE": own} | trees
    trees = {f"{name}, {100 * ci_prob:.3g}%": tree for name, tree in trees.items()}
    colours = {series: f"C{at}" for at, series in enumerate(trees)} | {_OBSERVED: BLACK}

    def panel(name: str, _: xr.DataArray) -> Panel:
        given = x.get(name) if isinstance(x, Mapping) else x
        place = labels[name] if given is None else given
        found = {
            series: _summarize(tree, name, ci_prob, place, coords) for series, tree in trees.items()
        }
        summaries = {series: summary for series, summary in found.items() if summary}
        axis, *axes = abscissa([rows[name], *(x[0] for x in summaries.values())], labels[name])
        marks = []
        for at, (series, summary) in enumerate(summaries.items()):
            shift = (at - (len(summaries) - 1) / 2) * 0.5 / len(summaries)
            marks += _band(series, axes[at], shift, *(part.values.ravel() for part in summary))
        observed = estimation.description.observed[rows[name].values.ravel()]
        marks.append(points("observed", _OBSERVED, axis.values, observed))
        return Panel(marks, axis.label, name, axis.ticks)

    return Canvas(plot_collection, backend, labeller, visuals, pc_kwargs).draw(
        facet_by_variable(rows), colours, panel, wide=True
    )


def _is_entropy(tree: xr.DataTree) -> bool:
    return any(x.attrs.get("inference_library") == "pymc_mee" for x in tree.children.values())


def _read_predictions(given: Any) -> dict[str, xr.DataTree]:
    if isinstance(given, xr.DataTree):
        given = {"MEE" if _is_entropy(given) else "Bayes": given}
    trees = dict(given) if isinstance(given, Mapping) else {} if given is None else {"": given}
    for tree in trees.values():
        if not isinstance(tree, xr.DataTree) or _GROUPS.keys().isdisjoint(tree.children):
            raise ModelError(
                "`predictions` takes DataTrees with `predictions` or `posterior_predictive`, as "
                "from Fit.predict, sample_bayes or pm.sample_posterior_predictive."
            )
    return trees


def _summarize(
    tree: xr.DataTree, name: str, ci_prob: float, x: Any, coords: Coords
) -> list[xr.DataArray]:
    """Return the mean and the ends of the band, or nothing if the tree lacks the variable."""
    for group, inputs in _GROUPS.items():
        if group in tree.children and name in tree[group].data_vars:
            draws = tree[group].to_dataset()[name]
            data = tree[inputs].to_dataset() if inputs in tree.children else xr.Dataset()
            ends = draws.quantile([(1 - ci_prob) / 2, (1 + ci_prob) / 2], SAMPLE_DIMS, skipna=False)
            return [
                narrow(with_x(part, x, data)[0], coords)
                for part in (draws.mean(SAMPLE_DIMS), *ends)
            ]
    return []


def _band(
    series: str, axis: Abscissa, shift: float, mean: Array, lower: Array, upper: Array
) -> list[Mark]:
    """Return a curve in its band, or separate intervals where x does not order the rows."""
    if axis.ordered and 1 < len(np.unique(axis.values)) == len(mean):
        order = np.argsort(axis.values)
        x = axis.values[order]
        return [
            Mark(
                "band", series, "fill_between_y", (x, lower[order], upper[order]), {"alpha": 0.25}
            ),
            Mark("mean", series, "line", (x, mean[order])),
        ]
    x = axis.values if axis.ordered else axis.values + shift
    return [
        Mark("band", series, "line", stems(x, lower, upper), {"alpha": 0.5}),
        points("mean", series, x, mean),
    ]
