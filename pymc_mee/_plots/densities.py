"""P* or the estimate's error, beside the prior and the posterior."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from arviz_stats.base import array_stats

from pymc_mee._model.layout import Layout
from pymc_mee._numerics.solver import integrate
from pymc_mee._plots.panels import GREY, Canvas, Mark, Panel, check_panels, exceeds_panels, stems
from pymc_mee._plots.selection import (
    SERIES,
    Coords,
    Names,
    Trees,
    answer_of,
    choose,
    colours_of,
    estimation_of,
    facet_by_entry,
    read_of,
    read_trees,
    unused,
)
from pymc_mee._plots.whole import curve_panel, image_panel, one_panel_each
from pymc_mee._results.fit import Fit
from pymc_mee._results.moments import free_moments
from pymc_mee._utils.arguments import ENSEMBLE, random_generator, select_names
from pymc_mee._utils.axes import SAMPLE_DIMS
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import align
from pymc_mee._utils.typing import Array

_PRIOR = "prior"
_DRAWS, _MAX_NUMBERS = (2000, 40_000), 2 * 10**7
_ROUGH = 0.02  # the tolerance of the prior's nodes, which only guide its draws
_ROUNDING = 1e-12  # relative
_MAX_LEVELS = 100  # of a variable that is drawn as discrete
_FEWEST_WHOLE = 10  # entries that can make a curve
_BAND = 0.95  # the probability of a curve's band, as in `summary`
_TALLEST = 3  # times the prior and the ensemble, before the other densities are scaled down


def plot_densities(
    fit: Fit,
    posterior: Trees = None,
    *,
    of: str | Sequence[str] = "ensemble",
    var_names: Names = None,
    coords: Coords = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the marginals of P* or of the estimate, beside the prior's and any posterior's.

    Parameters
    ----------
    fit : Fit
        The maximum entropy fit.
    posterior : xarray.DataTree, or a list or dict of them, optional
        Draws from `sample_bayes`, `pymc.sample` or `sample`. Each is labelled by its key, or else
        by what it holds draws of.
    of : {"ensemble", "estimate"} or a list of them, default "ensemble"
        Show P*, or the estimate's error. Densities that would dwarf P* are divided by the factor
        that the y label states.
    var_names : str or list of str, optional
        Free variables or Deterministics. By default, the free variables that are no scales.
    coords : dict, optional
        The entries to show. Each gets a panel, up to ``arviz.rcParams["plot.max_subplots"]``.
        Beyond it, each variable gets one: a curve in its band, or an image for a matrix.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``legend``, ``dist``, ``band``, ``mean``, ``image``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> mee.plot_densities(fit, bayes, var_names=['a', 'b'])  # doctest: +SKIP
    """
    estimation = estimation_of(fit)
    description, ensemble = estimation.description, estimation.solution.ensemble
    tensors = {**description.free, **description.deterministics}
    tilted = [name for name in description.free if name not in description.scales]
    wanted = tilted if var_names is None else var_names
    if all(name.startswith("~") for name in np.atleast_1d(wanted)):
        tensors = {name: tensors[name] for name in tilted}
    names = select_names(wanted, list(tensors))
    outputs = [tensors[name] for name in names]
    function = description.trace(outputs, estimation.scales)
    layout = Layout(dict(zip(names, function.shapes, strict=True)), description.axes)
    entries = choose(layout.dataset(np.arange(layout.size)), None, coords)
    facets, canvas = (
        facet_by_entry(entries),
        Canvas(plot_collection, backend, labeller, visuals, pc_kwargs),
    )
    is_whole = any(x.size > _FEWEST_WHOLE for x in entries.values()) and exceeds_panels(facets)
    is_whole &= all(x.squeeze().ndim <= 2 for x in entries.values())
    check_panels(one_panel_each(names) if is_whole else facets)
    shown = {SERIES[answer]: answer for answer in read_of(of)}
    answers, others = dict(shown), {}
    for key, tree in read_trees(posterior, "posterior", ["posterior"]).items():
        series = unused(key, [_PRIOR, *answers])
        answers[series], others[series] = answer_of(tree), _posterior_draws(tree, layout)
    if is_whole:
        whole = partial(_whole, fit, layout, entries, shown, others)
        return canvas.draw(one_panel_each(names), colours_of(answers), whole)

    rng = random_generator(estimation.seed)
    evaluated = sum(len(factor.rows) for factor in ensemble.curve.factors)
    cost = layout.size + len(ensemble.mean) + evaluated // 4
    count = int(np.clip(_MAX_NUMBERS // cost, *_DRAWS))
    prior = integrate(ensemble.curve, 0 * ensemble.multipliers, tol=_ROUGH, seed=estimation.seed)
    draws = {_PRIOR: function(prior.draw(count, rng))}
    for series, answer in shown.items():
        source = fit._source(answer)
        draws[series] = source.trace(description, outputs)(source.draw(count, rng))
    wide = [series for series, answer in answers.items() if answer == ENSEMBLE]

    def panel(name: str, entry: xr.DataArray) -> Panel:
        samples = {series: values[:, int(entry)] for series, values in draws.items()}
        at = int(entry) - layout.slices[name].start
        samples |= {series: own[name][:, at] for series, own in others.items() if name in own}
        return _marginals(samples, wide)

    return canvas.draw(facets, {_PRIOR: GREY} | colours_of(answers), panel)


def _whole(
    fit: Fit,
    layout: Layout,
    entries: xr.Dataset,
    shown: Mapping[str, str],
    others: Mapping[str, Mapping[str, Array]],
    name: str,
    _: Any,
) -> Panel:
    """Return all entries of a variable in one panel, from moments, which need no draws."""
    own = entries[name] - layout.slices[name].start
    bands: dict[str, Sequence[Array]] = {}
    variables, uncertainty = fit._select(name), fit._uncertainty
    for series, answer in reversed(list(shown.items())):
        if answer == ENSEMBLE:
            moments = free_moments(fit._estimation, [name])
            center, sd = (x[name].values.ravel() for x in moments[:2])
        else:
            center = variables.at(uncertainty.estimate.theta)
        if own.squeeze().ndim == 2:
            return image_panel(own, center, series)
        if answer == ENSEMBLE:
            bands[series] = center, center - sd, center + sd
        else:
            errors = uncertainty.errors(variables, _BAND)
            bands[series] = center, errors.lower, errors.upper
    for series, draws in others.items():
        if name in draws:
            ends = np.quantile(draws[name], [(1 - _BAND) / 2, (1 + _BAND) / 2], axis=0)
            bands[series] = draws[name].mean(axis=0), *ends
    kinds = (f"{x} ± sd" if shown.get(x) == ENSEMBLE else f"{_BAND:.0%} interval" for x in bands)
    return replace(curve_panel(own, bands), remark=", ".join(dict.fromkeys(kinds)))


def _posterior_draws(tree: xr.DataTree, layout: Layout) -> dict[str, Array]:
    """Return the draws of each variable that the posterior has, as ``(draw, entry)``."""
    entries = layout.dataset(np.zeros(layout.size))
    found = {}
    for name, shape in layout.shapes.items():
        if name in tree["posterior"].data_vars:
            draws = tree["posterior"].to_dataset()[name]
            reference = [None, None, *map(entries[name].get_index, entries[name].dims)]
            what, dims = f"The posterior's draws of '{name}'", (*SAMPLE_DIMS, *entries[name].dims)
            values = np.asarray(align(draws, reference, what, "the fit's labels", dims).values)
            if values.shape[2:] != shape:
                raise ModelError(
                    f"The posterior's '{name}' has shape {values.shape[2:]}, and the fit's has "
                    f"{shape}. Sample the same model."
                )
            found[name] = values.reshape(-1, int(np.prod(shape))).astype(float)
    if not found:
        raise ModelError("The posterior has none of these variables. Sample the same model.")
    return found


def _marginals(samples: Mapping[str, Array], ensembles: Sequence[str]) -> Panel:
    samples = {name: x[np.isfinite(x)] for name, x in samples.items() if np.isfinite(x).any()}
    # Draws of a value that exact data fix differ by rounding.
    samples = {k: x[:1] if np.allclose(x, x[0], _ROUNDING, 0) else x for k, x in samples.items()}
    levels = np.unique(np.concatenate([np.empty(0), *samples.values()]))
    if len(levels) <= _MAX_LEVELS:
        gap = np.diff(levels).min() if len(levels) > 1 else 0.0
        marks = []
        for at, (series, values) in enumerate(samples.items()):
            points, counts = np.unique(values, return_counts=True)
            points = points + 0.18 * gap * (at - (len(samples) - 1) / 2)
            strokes = stems(points, 0, counts / len(values))
            marks.append(Mark("dist", series, "line", strokes, {"width": 3}))
        return Panel(marks, "value", "probability")

    curves, ylabel = {series: _density(values) for series, values in samples.items()}, "density"
    wide = [series for series in curves if series in (_PRIOR, *ensembles)]
    sharp = [series for series in curves if series not in wide]
    if sharp and any(series in curves for series in ensembles):
        ratio = np.divide(*(max(curves[x][1].max() for x in group) for group in (sharp, wide)))
        if ratio > _TALLEST:
            factor = float(f"{ratio / 1.5:.1g}")
            curves |= {series: (curves[series][0], curves[series][1] / factor) for series in sharp}
            ylabel = f"density ({sharp[0] if len(sharp) == 1 else 'narrow ones'} ÷ {factor:g})"
    elif sharp and _PRIOR in curves:  # the prior's whole range would squeeze the others to spikes
        span = np.concatenate([curves[series][0] for series in sharp])
        grid = np.linspace(span.min(), span.max(), len(span))
        if np.ptp(grid):
            curves[_PRIOR] = grid, np.interp(grid, *curves[_PRIOR], left=0, right=0)
    return Panel([Mark("dist", series, "line", x) for series, x in curves.items()], "value", ylabel)


def _density(values: Array) -> tuple[Array, Array]:
    """Return a density that falls to zero at both ends, without the far tails."""
    low, high = np.quantile(values, [0.05, 0.95])
    if low == high:
        return np.full(2, low), np.array([0.0, 1.0])
    kept = values[np.abs(values - (low + high) / 2) <= 2 * (high - low)]
    grid, density, _ = array_stats.kde(kept)
    return np.pad(grid, 1, "edge"), np.pad(density * len(kept) / len(values), 1)
