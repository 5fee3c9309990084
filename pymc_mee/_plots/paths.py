"""How a fit moves as its noise widens or its data grow."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_mee._fitting.record import Estimation
from pymc_mee._numerics.laws import Affine
from pymc_mee._plots.panels import DASHED, GREY, Canvas, Mark, Panel, Ticks, check_panels, points
from pymc_mee._plots.selection import (
    COLOURS,
    Coords,
    Names,
    choose,
    estimation_of,
    facet_by_entry,
    read_of,
)
from pymc_mee._results.fit import Fit
from pymc_mee._utils.arguments import ENSEMBLE, ESTIMATE
from pymc_mee._utils.errors import ConvergenceError, InfeasibleError, ModelError, TimeLimitError
from pymc_mee._utils.monitor import Monitor
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import as_floats

_FACTORS = 2.0 ** np.arange(-1, 5.5, 0.5)
_MAX_FACTORS = 1000
_MAX_TICKS = 7
_PATHS = {ENSEMBLE: "ensemble's mean", ESTIMATE: "estimate"}
_NORMS = {
    "multipliers_norm": "‖∂λ/∂y‖",
    "z_norm": "‖∂z/∂y‖",
    "mean_norm": "‖∂E[θ]/∂y‖",
    "change": "KL from the previous P*",
}


def plot_noise_path(
    fit: Fit,
    factors: Any = None,
    *,
    of: str | Sequence[str] = "ensemble",
    var_names: Names = None,
    coords: Coords = None,
    progressbar: bool = True,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot `Fit.estimate` and `Fit.mean` as every noise law is widened about its mean.

    Where the path is flat, the result does not hang on the noise that you stated. It starts at the
    first factor for which the data are feasible. Restrictions and hierarchical scales are kept.
    So is a chosen weight of the entropy, which is marked: under Normal noise, a factor f is the
    same as f² times α.

    Parameters
    ----------
    fit : Fit
        The maximum entropy fit.
    factors : array_like, optional
        At most 1,000 positive factors on the noise. By default, 13 from 0.5 to 32.
    of : {"ensemble", "estimate"} or a list of them, default "ensemble"
        Set the ensemble's mean beside the estimate, or the 95% interval of `Fit.summary` around it.
    var_names : str or list of str, optional
        The free variables. By default, all that are no scales.
    coords : dict, optional
        The entries to show. Each gets a panel, up to ``arviz.rcParams["plot.max_subplots"]``.
    progressbar : bool, default True
        Whether long work shows its progress.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``legend``, ``band``, ``line``, ``point``, ``ref_line``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> mee.plot_noise_path(fit, [1, 2, 4, 8])  # doctest: +SKIP
    """
    estimation, wanted = estimation_of(fit), read_of(of)
    estimation.description.require_additive("plot_noise_path", "Vary `entropy_weight` instead.")
    factors = np.unique(_FACTORS if factors is None else as_floats(factors, "`factors`"))
    if not (0 < len(factors) <= _MAX_FACTORS and np.all(np.isfinite(factors) & (factors > 0))):
        raise ModelError(f"`factors` must hold from 1 to {_MAX_FACTORS:,} positive numbers.")
    if not estimation.solution.problem.noise.scale.any():
        raise ModelError("There is no noise to widen: every balance is exact or an inequality.")

    def chosen(values: xr.Dataset) -> xr.Dataset:
        tilted = values.drop_vars(list(estimation.description.scales))
        return facet_by_entry(choose(tilted, var_names, coords))

    facets = chosen(fit.mean)
    check_panels(facets)
    fits = _widened(estimation, factors, progressbar)
    x, steps = np.log10(list(fits)), list(fits.values())
    paths = {ENSEMBLE: [chosen(step.mean) for step in steps]} if ENSEMBLE in wanted else {}
    paths[ESTIMATE] = [chosen(step.estimate) for step in steps]
    ends = [
        [chosen(step._variables.layout.dataset(getattr(step._errors, end))) for step in steps]
        for end in (("lower", "upper") if ESTIMATE in wanted else ())
    ]

    weight = estimation.weight
    fitted = f"chosen, α = {1 / weight.noise:.3g}" if weight.rule else "stated noise"

    def panel(name: str, entry: xr.DataArray) -> Panel:
        def along(path: Sequence[xr.Dataset]) -> Array:
            return np.array([float(step[name].sel(entry.coords)) for step in path])

        marks = [Mark("ref_line", fitted, "vline", (0.0,), {"width": 1})]
        if ends:
            band = (x, *map(along, ends))
            marks.append(Mark("band", _PATHS[ESTIMATE], "fill_between_y", band, {"alpha": 0.25}))
        for answer, path in paths.items():
            series, y, style = _PATHS[answer], along(path), DASHED if answer == ENSEMBLE else {}
            marks += [Mark("line", series, "line", (x, y), style), points("point", series, x, y)]
        return Panel(marks, "factor on the noise", "value", log_ticks(x))

    colours = {_PATHS[answer]: COLOURS[answer] for answer in paths} | {fitted: GREY}
    return Canvas(plot_collection, backend, labeller, visuals, pc_kwargs).draw(
        facets, colours, panel
    )


def plot_asymptotics(
    result: xr.Dataset,
    *,
    var_names: Names = None,
    coords: Coords = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot what settles as observations are added, and what does not.

    Parameters
    ----------
    result : xarray.Dataset
        From `asymptotics`.
    var_names : str or list of str, optional
        Its variables. By default, the three norms and the change in P*.
    coords : dict, optional
        Selects along ``r`` and ``parameter``. Each entry gets a panel, up to
        ``arviz.rcParams["plot.max_subplots"]``.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``line``, ``point``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> mee.plot_asymptotics(mee.asymptotics(fit))  # doctest: +SKIP
    """
    if not isinstance(result, xr.Dataset) or "r" not in result.coords:
        raise ModelError(
            f"This plot takes the Dataset from pymc_mee.asymptotics, not this "
            f"{type(result).__name__}."
        )
    default = [name for name in _NORMS if name in result]
    chosen = choose(result, default if var_names is None else var_names, coords)
    x = np.log10(chosen["r"].values)

    def panel(name: str, entry: xr.DataArray) -> Panel:
        y, yticks = chosen[name].sel(entry.coords).values, None
        if name not in ("estimate", "ensemble_mean") and (y > 0).any():
            y = np.log10(np.where((y > 0) & np.isfinite(y), y, np.nan))
            yticks = log_ticks(y)
        marks = [Mark("line", "MEE", "line", (x, y)), points("point", "MEE", x, y)]
        return Panel(marks, "observations, r", _NORMS.get(name, "value"), log_ticks(x), yticks)

    canvas = Canvas(plot_collection, backend, labeller, visuals, pc_kwargs)
    return canvas.draw(chosen.isel(r=0, drop=True).fillna(0), {"MEE": "C0"}, panel)


def _widened(estimation: Estimation, factors: Array, progressbar: bool) -> dict[float, Fit]:
    """Return the fit at each of the rising factors that has one."""
    problem, fits = estimation.solution.problem, {}
    narrower = factors < 1
    with Monitor(progressbar, len(factors)) as monitor:
        for outwards in (factors[~narrower], factors[narrower][::-1]):
            solution = estimation.solution
            for factor in outwards:
                stretch = np.where(problem.noise.scale > 0, factor, 1.0)
                noise = Affine(problem.noise, (1 - stretch) * problem.noise.center, stretch)
                try:
                    solution = estimation.resolve(
                        replace(problem, noise=noise), start=solution, diagnose=False
                    )
                except (InfeasibleError, ConvergenceError) as error:
                    # Only narrowing the noise can bring the data to the edge of what is feasible.
                    if factor >= 1 or isinstance(error, TimeLimitError):
                        raise
                    break
                fits[float(factor)] = Fit(replace(estimation, solution=solution))
                monitor.finish_block()
    if not fits:
        raise ModelError("The data cannot be met at any of these `factors`. Give larger ones.")
    return dict(sorted(fits.items()))


def log_ticks(logs: Array) -> Ticks | None:
    """Return round ticks for an axis that holds log10 of its values, as every backend can draw."""
    logs = logs[np.isfinite(logs)]
    if not len(logs):
        return None
    low, high = logs.min() - 1e-9, logs.max() + 1e-9
    decades = 10 ** np.arange(np.floor(low), high)
    for steps in ([1], [1, 2, 5], [1, 1.5, 2, 3, 5, 7], np.arange(1, 10), np.arange(10, 100) / 10):
        values = np.outer(decades, steps).ravel()
        values = values[(low <= np.log10(values)) & (np.log10(values) <= high)]
        if len(values) > 2:
            break
    else:
        values = np.unique(10 ** np.array([logs.min(), logs.max()]))
    values = values[:: -(-len(values) // _MAX_TICKS)]
    return Ticks(np.log10(values), [f"{value:.4g}" for value in values])
