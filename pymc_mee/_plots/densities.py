"""P* beside the prior and the posterior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from arviz_stats.base import array_stats

from pymc_mee._model.layout import Layout
from pymc_mee._numerics.solver import integrate
from pymc_mee._plots.panels import GREY, Canvas, Mark, Panel, check_panels, stems
from pymc_mee._plots.selection import Coords, Names, choose, estimation_of, facet_by_entry
from pymc_mee._results.fit import Fit
from pymc_mee._utils.arguments import random_generator, select_names
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_COLOURS = {"prior": GREY, "MEE": "C0", "posterior": "C1"}
_DRAWS, _MAX_NUMBERS = (2000, 40_000), 2 * 10**7
_ROUGH = 0.02  # the tolerance of the prior's nodes, which only guide its draws
_MAX_LEVELS = 100  # of a variable that is drawn as discrete
_TALLEST = 3  # times the other densities, before the posterior is scaled down


def plot_densities(
    fit: Fit,
    posterior: xr.DataTree | None = None,
    *,
    var_names: Names = None,
    coords: Coords = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the marginals of P* beside the prior's, and beside a posterior's if one is given.

    Parameters
    ----------
    fit : Fit
        The maximum entropy fit.
    posterior : xarray.DataTree, optional
        Draws from `sample_bayes` or `pymc.sample`. A density much taller than the others is
        divided by the factor that the y label states.
    var_names : str or list of str, optional
        Free variables or Deterministics. By default, the free variables that are no scales.
    coords : dict, optional
        The entries to show. Each gets a panel, up to ``arviz.rcParams["plot.max_subplots"]``.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``legend``, ``dist``.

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
    function = description.trace([tensors[name] for name in names], estimation.scales)
    layout = Layout(dict(zip(names, function.shapes, strict=True)), description.axes)
    facets = facet_by_entry(choose(layout.dataset(np.arange(layout.size)), None, coords))
    check_panels(facets)
    others = _posterior_draws(posterior, layout)

    rng = random_generator(estimation.seed)
    evaluated = sum(len(factor.rows) for factor in ensemble.curve.factors)
    cost = layout.size + len(ensemble.mean) + evaluated // 4
    count = int(np.clip(_MAX_NUMBERS // cost, *_DRAWS))
    prior = integrate(ensemble.curve, 0 * ensemble.multipliers, tol=_ROUGH, seed=estimation.seed)
    draws = {"prior": function(prior.draw(count, rng)), "MEE": function(ensemble.draw(count, rng))}

    def panel(name: str, entry: xr.DataArray) -> Panel:
        samples = {series: values[:, int(entry)] for series, values in draws.items()}
        if name in others:
            samples["posterior"] = others[name][:, int(entry) - layout.slices[name].start]
        return _marginals(samples)

    return Canvas(plot_collection, backend, labeller, visuals, pc_kwargs).draw(
        facets, _COLOURS, panel
    )


def _posterior_draws(tree: Any, layout: Layout) -> dict[str, Array]:
    """Return the draws of each variable that the posterior has, as ``(draw, entry)``."""
    if tree is None:
        return {}
    if not isinstance(tree, xr.DataTree) or "posterior" not in tree.children:
        raise ModelError("`posterior` must be a DataTree with a posterior, as from sample_bayes.")
    found = {}
    for name, shape in layout.shapes.items():
        if name in tree["posterior"].data_vars:
            values = tree["posterior"][name].transpose("chain", "draw", ...).to_numpy()
            if values.shape[2:] != shape:
                raise ModelError(
                    f"The posterior's '{name}' has shape {values.shape[2:]}, and the fit's has "
                    f"{shape}. Sample the same model."
                )
            found[name] = values.reshape(-1, int(np.prod(shape))).astype(float)
    if not found:
        raise ModelError("The posterior has none of these variables. Sample the same model.")
    return found


def _marginals(samples: Mapping[str, Array]) -> Panel:
    samples = {name: x[np.isfinite(x)] for name, x in samples.items() if np.isfinite(x).any()}
    levels = np.unique(samples["MEE"])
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
    if "posterior" in curves:
        grid, density = curves["posterior"]
        ratio = density.max() / max(curves[series][1].max() for series in ("prior", "MEE"))
        if ratio > _TALLEST:
            factor = float(f"{ratio / 1.5:.1g}")
            curves["posterior"], ylabel = (
                (grid, density / factor),
                f"density (posterior ÷ {factor:g})",
            )
    return Panel([Mark("dist", series, "line", x) for series, x in curves.items()], "value", ylabel)


def _density(values: Array) -> tuple[Array, Array]:
    """Return a density that falls to zero at both ends, without the far tails."""
    low, high = np.quantile(values, [0.05, 0.95])
    if low == high:
        return np.full(2, low), np.array([0.0, 1.0])
    kept = values[np.abs(values - (low + high) / 2) <= 2 * (high - low)]
    grid, density, _ = array_stats.kde(kept)
    return np.pad(grid, 1, "edge"), np.pad(density * len(kept) / len(values), 1)
