"""Q*, the residuals and the multipliers, observation by observation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_mee._plots.outputs import Outputs
from pymc_mee._plots.panels import (
    BLACK,
    GREY,
    MAX_STROKES,
    Canvas,
    Mark,
    Panel,
    largest,
    points,
    stems,
)
from pymc_mee._plots.selection import COLOURS, Coords, Names, estimation_of, read_of
from pymc_mee._plots.whole import draw_images
from pymc_mee._results.fit import Fit
from pymc_mee._results.prediction.folds import measured_rows
from pymc_mee._utils.arguments import ENSEMBLE, ESTIMATE, random_generator
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_DRAWS = 4000
_NOISE_LABEL = "noise: observed − model"
_TILTED, _MEAN, _RESIDUAL = "Q*, 50% and 90%", "mean of Q*", "estimate's residual"


def plot_noise(
    fit: Fit,
    *,
    of: str | Sequence[str] = "ensemble",
    x: Any = None,
    var_names: Names = None,
    coords: Coords = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the estimate's residuals, and Q* for each observation, over the stated noise law.

    Residuals that trace a pattern or leave the law mark a wrong curve. A mean of Q* close to its
    bound marks an observation that even the ensemble can barely meet. Restrictions and missing
    observations have neither. A panel draws intervals for at most 300 observations. A likelihood
    has no noise law, and shows only its deviance residuals, by class for a choice. A variable with
    instruments shows only its residuals.

    Parameters
    ----------
    fit : Fit
        The maximum entropy fit.
    of : {"ensemble", "estimate"} or a list of them, default "ensemble"
        With "estimate" alone, Q* is left out.
    x : str, array_like or dict, optional
        What to plot against: a dim, a `pm.Data` name or a value for each observation, or a dict of
        these by observed variable. By default, the only `pm.Data` in the mean, or else the coords.
    var_names : str or list of str, optional
        The observed variables. Each gets a panel, and so does each of its outputs if it has
        several dims, up to ``arviz.rcParams["plot.max_subplots"]``.
    coords : dict, optional
        The observations to show.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``legend``, ``reference``, ``trunk``, ``twig``, ``mean``, ``residual``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> mee.plot_noise(fit)  # doctest: +SKIP
    """
    estimation = estimation_of(fit)
    solution, rng = estimation.solution, random_generator(estimation.seed)
    description, law = estimation.description, solution.problem.noise
    outputs, with_ensemble = Outputs(fit, var_names, coords, x), ENSEMBLE in read_of(of)
    noisy = outputs.of_rows(measured_rows(estimation), lambda _, first: first) > 0
    outputs.rows = {name: rows for name, rows in outputs.rows.items() if noisy[rows.values].any()}
    if not outputs.rows:
        raise ModelError("There is no noise to plot: these balances are exact or inequalities.")
    canvas = Canvas(plot_collection, backend, labeller, visuals, pc_kwargs)
    if outputs.are_images:
        return draw_images(canvas, outputs.rows, outputs.residuals, _RESIDUAL)
    bounded = np.isfinite(law.upper - law.lower)[
        solution.problem.noisy & description.is_additive & ~description.is_moment
    ].all()
    reference = "bounds" if bounded else "reference, 99%"

    def panel(name: str, entry: xr.DataArray) -> Panel:
        axis, rows = outputs.place(name, entry, noisy)
        if not len(rows):
            return Panel([], axis.label, _NOISE_LABEL)
        residuals = points("residual", _RESIDUAL, axis.values, outputs.residuals[rows])
        remark = outputs.remark(name, rows)
        if name in description.likelihoods or name in description.instruments:
            label = "deviance residual" if name in description.likelihoods else _NOISE_LABEL
            return Panel([residuals], axis.label, label, axis.ticks, remark=remark)
        rows = rows - outputs.entries.slices[name].start + description.rows.slices[name].start
        some = _thinned(len(rows))
        own, width = law.take(rows[some]), float(np.clip(150 / len(some), 1, 7))
        tilt = np.broadcast_to(solution.noise_tilt[rows[some]], (_DRAWS, len(some)))

        def intervals(visual: str, series: str, ends: Any, **style: float) -> Mark:
            return Mark(visual, series, "line", stems(axis.values[some], *ends), style)

        ends: Any = own.lower, own.upper
        if not bounded:
            ends = np.quantile(own.draw(0 * tilt, rng), [0.005, 0.995], axis=0)
        marks = [intervals("reference", reference, ends, width=1.4 * width, alpha=0.3)]
        if with_ensemble:
            twig, trunk = np.quantile(own.draw(tilt, rng), [[0.05, 0.95], [0.25, 0.75]], axis=0)
            marks += [
                intervals("twig", _TILTED, twig, width=width / 4, alpha=0.5),
                intervals("trunk", _TILTED, trunk, width=0.7 * width, alpha=0.5),
                points("mean", _MEAN, axis.values, solution.noise_mean[rows]),
            ]
        return Panel([*marks, residuals], axis.label, _NOISE_LABEL, axis.ticks, remark=remark)

    colours = {
        reference: GREY,
        _TILTED: COLOURS[ENSEMBLE],
        _MEAN: BLACK,
        _RESIDUAL: COLOURS[ESTIMATE],
    }
    return canvas.draw(outputs.facets(), colours, panel, wide=True)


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

    A negative λ pulls the curve up, and a positive one pushes it down. A choice shows λ for the
    log probability of each class, which is its expected count less the observed one.

    Parameters
    ----------
    fit : Fit
        The maximum entropy fit.
    x : str, array_like or dict, optional
        What to plot against: a dim, a `pm.Data` name or a value for each observation, or a dict of
        these by observed variable. By default, the only `pm.Data` in the mean, or else the coords.
    var_names : str or list of str, optional
        The observed variables. Each gets a panel, and so does each of its outputs if it has
        several dims, up to ``arviz.rcParams["plot.max_subplots"]``.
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
    description, outputs = estimation_of(fit).description, Outputs(fit, var_names, coords, x)
    present = outputs.of_rows(description.uninstrumented.weights, lambda _, first: first) > 0
    weight = estimation_of(fit).weight.noise
    multipliers = outputs.of_rows(
        description.by_observation(estimation_of(fit).solution.multipliers),
        lambda k, _: weight * (fit.fitted[k].values - description.observations[k].comparable),
    )
    canvas = Canvas(plot_collection, backend, labeller, visuals, pc_kwargs)
    if outputs.are_images:
        return draw_images(canvas, outputs.rows, multipliers, "λ")

    def panel(name: str, entry: xr.DataArray) -> Panel:
        axis, rows = outputs.place(name, entry, present)
        places, values = axis.values, multipliers[rows]
        some = largest(values)
        marks = [
            Mark("ref_line", "λ", "hline", (0.0,), {"color": GREY, "width": 0.8}),
            Mark("stem", "λ", "line", stems(places[some], 0, values[some]), {"width": 1}),
            points("point", "λ", places, values),
        ]
        return Panel(marks, axis.label, "multiplier λ", axis.ticks)

    return canvas.draw(outputs.facets(), {"λ": "C0"}, panel, wide=True)


def _thinned(count: int) -> Array:
    return np.linspace(0, count - 1, min(count, MAX_STROKES)).round().astype(int)
