"""Q* and the multipliers, observation by observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_mee._plots.panels import BLACK, GREY, Canvas, Mark, Panel, points, stems
from pymc_mee._plots.selection import (
    Coords,
    Names,
    abscissa,
    estimation_of,
    facet_by_variable,
    rows_with_x,
)
from pymc_mee._results.fit import Fit
from pymc_mee._utils.arguments import random_generator
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_MAX_STROKES = 300  # in a panel; beyond it, every observation still has its point
_DRAWS = 4000


def plot_noise(
    fit: Fit,
    *,
    x: Any = None,
    var_names: Names = None,
    coords: Coords = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot Q* for each observation, as its mean and central intervals, over its reference law.

    A mean close to its bound marks an observation that the model can barely meet. Restrictions and
    missing observations have no Q*. A panel draws intervals for at most 300 observations.

    Parameters
    ----------
    fit : Fit
        The maximum entropy fit.
    x : str, array_like or dict, optional
        What to plot against: a dim, a `pm.Data` name or a value for each observation, or a dict of
        these by observed variable. By default, the only `pm.Data` in the mean, or else the coords.
    var_names : str or list of str, optional
        The observed variables. Each gets a panel, up to ``arviz.rcParams["plot.max_subplots"]``.
    coords : dict, optional
        The observations to show.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``legend``, ``reference``, ``trunk``, ``twig``, ``mean``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> mee.plot_noise(fit)  # doctest: +SKIP
    """
    estimation = estimation_of(fit)
    solution, rng = estimation.solution, random_generator(estimation.seed)
    law = solution.problem.noise
    noisy = solution.problem.noisy
    rows, labels = rows_with_x(estimation, var_names, coords, x)
    rows = {name: index for name, index in rows.items() if noisy[index.values].any()}
    if not rows:
        raise ModelError("There is no noise to plot: these balances are exact or inequalities.")
    bounded = np.isfinite(law.upper - law.lower)
    reference = "bounds" if bounded[noisy].all() else "reference, 99%"
    colours = {reference: GREY, "Q*, 50% and 90%": "C0", "mean": BLACK}
    _, tilted, mean = colours

    def panel(name: str, _: xr.DataArray) -> Panel:
        [axis], index = abscissa([rows[name]], labels[name]), rows[name].values.ravel()
        places, index = axis.values[noisy[index]], index[noisy[index]]
        some = _thinned(len(index))
        own, tilt = law.take(index[some]), solution.noise_tilt[index[some]]
        tilt = np.broadcast_to(tilt, (_DRAWS, len(tilt)))
        twig, trunk = np.quantile(own.draw(tilt, rng), [[0.05, 0.95], [0.25, 0.75]], axis=0)
        ends = [own.lower, own.upper]
        if reference != "bounds":
            ends = list(np.quantile(own.draw(0 * tilt, rng), [0.005, 0.995], axis=0))
        width = float(np.clip(150 / len(tilt.T), 1, 7))
        marks = [
            Mark(
                "reference",
                reference,
                "line",
                stems(places[some], *ends),
                {"width": 1.4 * width, "alpha": 0.3},
            ),
            Mark("twig", tilted, "line", stems(places[some], *twig), {"width": width / 4}),
            Mark("trunk", tilted, "line", stems(places[some], *trunk), {"width": 0.7 * width}),
            points("mean", mean, places, solution.noise_mean[index]),
        ]
        return Panel(marks, axis.label, "noise: observed − model", axis.ticks)

    return Canvas(plot_collection, backend, labeller, visuals, pc_kwargs).draw(
        facet_by_variable(rows), colours, panel, wide=True
    )


def plot_multipliers(
    fit: Fit,
    *,
    x: Any = None,
    var_names: Names = None,
    coords: Coords = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot λ for each balance. The largest in size are the observations that shape P* most.

    A negative λ pulls the curve up, and a positive one pushes it down.

    Parameters
    ----------
    fit : Fit
        The maximum entropy fit.
    x : str, array_like or dict, optional
        What to plot against: a dim, a `pm.Data` name or a value for each observation, or a dict of
        these by observed variable. By default, the only `pm.Data` in the mean, or else the coords.
    var_names : str or list of str, optional
        The observed variables. Each gets a panel, up to ``arviz.rcParams["plot.max_subplots"]``.
    coords : dict, optional
        The observations to show.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``stem``, ``point``, ``ref_line``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> mee.plot_multipliers(fit)  # doctest: +SKIP
    """
    estimation = estimation_of(fit)
    rows, labels = rows_with_x(estimation, var_names, coords, x)
    present = estimation.solution.problem.weights > 0

    def panel(name: str, _: xr.DataArray) -> Panel:
        [axis], index = abscissa([rows[name]], labels[name]), rows[name].values.ravel()
        places = axis.values[present[index]]
        values = estimation.solution.multipliers[index[present[index]]]
        largest = np.argsort(-np.abs(values))[:_MAX_STROKES]
        marks = [
            Mark("ref_line", "λ", "hline", (0.0,), {"color": GREY, "width": 0.8}),
            Mark("stem", "λ", "line", stems(places[largest], 0, values[largest]), {"width": 1}),
            points("point", "λ", places, values),
        ]
        return Panel(marks, axis.label, "multiplier λ", axis.ticks)

    return Canvas(plot_collection, backend, labeller, visuals, pc_kwargs).draw(
        facet_by_variable(rows), {"λ": "C0"}, panel, wide=True
    )


def _thinned(count: int) -> Array:
    return np.linspace(0, count - 1, min(count, _MAX_STROKES)).round().astype(int)
