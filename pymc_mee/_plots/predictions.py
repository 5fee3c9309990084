"""Predictive bands and the estimate's curve, over the data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_mee._plots.outputs import Abscissa, Outputs, abscissa, of_output
from pymc_mee._plots.panels import BLACK, DASHED, Canvas, Mark, Panel, largest, points, stems
from pymc_mee._plots.selection import (
    BAYES,
    COLOURS,
    SERIES,
    Coords,
    Names,
    Trees,
    answer_of,
    colours_of,
    estimation_of,
    read_of,
    read_trees,
    unused,
)
from pymc_mee._plots.whole import draw_images
from pymc_mee._results.fit import Fit
from pymc_mee._utils.arguments import ENSEMBLE, ESTIMATE, check_share
from pymc_mee._utils.axes import SAMPLE_DIMS
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_OBSERVED, _CURVE = "observed", "estimate's curve"
_GROUPS = {"predictions": "predictions_constant_data", "posterior_predictive": "constant_data"}
_DRAWS, _MAX_NUMBERS = (100, 4000), 2 * 10**7


def plot_predictions(
    fit: Fit,
    predictions: Trees = None,
    *,
    of: str | Sequence[str] = "ensemble",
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
    """Plot predictive means and central bands, and the estimate's curve, over the observations.

    The ensemble's mean can meet data that no single curve does. The estimate's curve then misses
    them, and the title says so.

    Parameters
    ----------
    fit : Fit
        The maximum entropy fit.
    predictions : xarray.DataTree, or a list or dict of them, optional
        Results of `Fit.predict`, `sample_bayes` or `pymc.sample_posterior_predictive`. Each is
        labelled by its key, or else by what it holds draws of.
    of : {"ensemble", "estimate"} or a list of them, default "ensemble"
        The bands to add on the fitted rows, unless `predictions` has them. By default, none is
        added to predictions from a maximum entropy fit.
    x : str, array_like or dict, optional
        What to plot against: a dim, a `pm.Data` name or a value for each observation, or a dict of
        these by observed variable. By default, the only `pm.Data` in the mean, or else the coords.
    var_names : str or list of str, optional
        The observed variables. Each gets a panel, and so does each of its outputs if it has
        several dims, up to ``arviz.rcParams["plot.max_subplots"]``.
    coords : dict, optional
        The observations to show.
    ci_prob : float, default 0.9
        The probability within each band.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``legend``, ``band``, ``mean``, ``curve``, ``residual``, ``observed``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> mee.plot_predictions(fit, fit.predict({'x': grid}))  # doctest: +SKIP
    """
    estimation, ci_prob = estimation_of(fit), check_share("ci_prob", ci_prob)
    outputs, wanted = Outputs(fit, var_names, coords, x), read_of(of)
    trees = read_trees(predictions, "predictions", list(_GROUPS))
    curve, observed = outputs.entries.join(fit._source(ESTIMATE).means), outputs.observed
    canvas = Canvas(plot_collection, backend, labeller, visuals, pc_kwargs)
    if outputs.are_images and not trees:
        return draw_images(canvas, outputs.rows, curve, _CURVE)
    given = set(map(answer_of, trees.values()))
    if wanted == [ENSEMBLE] and given - {BAYES}:
        wanted = []
    count = int(np.clip(_MAX_NUMBERS // outputs.entries.size, *_DRAWS))
    for answer in wanted:
        if answer not in given:
            trees[unused(SERIES[answer], trees)] = fit.predict(
                of=answer,
                draws=count,
                chains=1,
                var_names=list(outputs.rows),
                random_seed=estimation.seed,
            )
    layered = sorted(trees.items(), key=lambda item: list(COLOURS).index(answer_of(item[1])))
    trees = {f"{name}, {100 * ci_prob:.3g}%": tree for name, tree in layered}
    bands = {name: _summarize(trees, name, ci_prob, outputs) for name in outputs.rows}
    for series in trees:
        if not any(series in found for found in bands.values()):
            raise ModelError(
                f"The predictions of '{series}' have none of the variables "
                f"{', '.join(map(repr, bands))}. Predict with the same model."
            )

    def panel(name: str, entry: xr.DataArray) -> Panel:
        rows = of_output(outputs.rows[name], entry)
        own = {series: [of_output(x, entry) for x in band] for series, band in bands[name].items()}
        axis, *axes = abscissa([rows, *(band[0] for band in own.values())])
        marks, index = [], rows.values.ravel()
        for at, (series, band) in enumerate(own.items()):
            shift = (at - (len(own) - 1) / 2) * 0.5 / len(own)
            marks += _band(series, axes[at], shift, *(part.values.ravel() for part in band))
        marks += _curve_and_data(axis, curve[index], observed[index])
        return Panel(marks, axis.label, name, axis.ticks, remark=outputs.remark(name, index))

    colours = colours_of({series: answer_of(tree) for series, tree in trees.items()})
    colours |= {_CURVE: COLOURS[ESTIMATE], _OBSERVED: BLACK}
    facets = outputs.facets(band[0] for found in bands.values() for band in found.values())
    return canvas.draw(facets, colours, panel, wide=True)


def _summarize(
    trees: Mapping[str, xr.DataTree], name: str, ci_prob: float, outputs: Outputs
) -> dict[str, list[xr.DataArray]]:
    """Return the mean and the ends of the band, for each tree that has the variable."""
    found, dims = {}, outputs.rows[name].dims
    for series, tree in trees.items():
        groups = [x for x in _GROUPS if x in tree.children and name in tree[x].data_vars]
        if not groups:
            continue
        draws, inputs = tree[groups[0]].to_dataset()[name], _GROUPS[groups[0]]
        if name in outputs.classed and dims[-1] not in draws.dims:  # a class becomes its indicators
            classes = outputs.classes(name)
            draws = (draws == classes).where(draws.notnull()).rename(name)
        if set(draws.dims) != {*SAMPLE_DIMS, *dims}:
            raise ModelError(
                f"The predictions of '{name}' have the dims {draws.dims}, and need "
                f"{(*SAMPLE_DIMS, *dims)}. Predict with the same model."
            )
        draws = draws.transpose(*SAMPLE_DIMS, *dims)
        data = tree[inputs].to_dataset() if inputs in tree.children else xr.Dataset()
        ends = draws.quantile([(1 - ci_prob) / 2, (1 + ci_prob) / 2], SAMPLE_DIMS, skipna=False)
        found[series] = [outputs.locate(part, data) for part in (draws.mean(SAMPLE_DIMS), *ends)]
    return found


def _along_curve(axis: Abscissa, values: Array) -> Array | None:
    """Return a row for each x in rising order, or None if x does not decide the values."""
    _, order, place = np.unique(axis.values, return_index=True, return_inverse=True)
    decided = np.allclose(values, values[order][place], atol=0, equal_nan=True)
    return order if axis.ordered and decided and len(order) > 1 else None


def _band(
    series: str, axis: Abscissa, shift: float, mean: Array, lower: Array, upper: Array
) -> list[Mark]:
    """Return a curve in its band, or separate intervals where x does not order the rows."""
    if (order := _along_curve(axis, mean)) is not None:
        x, ends = axis.values[order], (lower[order], upper[order])
        return [
            Mark("band", series, "fill_between_y", (x, *ends), {"alpha": 0.25}),
            Mark("mean", series, "line", (x, mean[order])),
        ]
    x = axis.values if axis.ordered else axis.values + shift
    return [
        Mark("band", series, "line", stems(x, lower, upper), {"alpha": 0.5}),
        points("mean", series, x, mean),
    ]


def _curve_and_data(axis: Abscissa, curve: Array, observed: Array) -> list[Mark]:
    """Return the estimate's curve, the observations, and strokes that join them."""
    x, some = axis.values, largest(observed - curve)
    line = points("curve", _CURVE, x, curve)
    if (order := _along_curve(axis, curve)) is not None:
        line = Mark("curve", _CURVE, "line", (x[order], curve[order]), DASHED)
    joins = stems(x[some], curve[some], observed[some])
    return [
        Mark("residual", _CURVE, "line", joins, {"width": 1}),
        line,
        points("observed", _OBSERVED, x, observed),
    ]
