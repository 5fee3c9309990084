"""Pictures of a reweighting, and of the choice of the entropy's weight."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import rcParams
from arviz_plots import PlotCollection

from pymc_mee._numerics.solver.weight import Weight
from pymc_mee._plots.panels import BLACK, DASHED, GREY, Canvas, Mark, Panel, Ticks, points
from pymc_mee._plots.paths import log_ticks
from pymc_mee._results.fit import Fit
from pymc_mee._reweighting.reweight import Reweighting
from pymc_mee._utils.arguments import AUTO
from pymc_mee._utils.errors import ModelError

_MOST_BALANCES = 40  # that have room for a label
_ROW_HEIGHT, _MARGIN, _WIDTH = 0.22, 1.4, 7.0  # in inches
_BINS = 40
_LEAST_RATIO = 1e-6  # smaller multiples of the prior weight share the first bin
_THIN = {"width": 1}


def plot_balance(
    result: Reweighting,
    *,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot each balance's standardised difference from its target, before and after reweighting.

    Of more than 40 balances, it shows those that are furthest off at either time.

    Parameters
    ----------
    result : Reweighting
        From `reweight`.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``legend``, ``point``, ``ref_line``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> mee.plot_balance(mee.reweight(survey, targets))  # doctest: +SKIP
    """
    table = _reweighting(result).summary().dropna(subset="target")
    gaps = table[["std_diff_before", "std_diff_after"]].to_numpy()
    shown = np.sort(np.argsort(-np.abs(gaps).max(axis=1))[:_MOST_BALANCES])
    y = -np.arange(len(shown), dtype=float)
    marks = [
        Mark("ref_line", "target", "vline", (0.0,), _THIN),
        points("point", "before", gaps[shown, 0], y),
        points("point", "after", gaps[shown, 1], y),
    ]
    ticks = Ticks(y, list(map(str, table.index[shown])))
    remark = f"the furthest {len(shown)} of {len(table):,}" * (len(shown) < len(table))
    size: dict[str, Any] = {"figsize": (_WIDTH, _MARGIN + _ROW_HEIGHT * max(len(shown), 5))}
    if (backend or rcParams["plot.backend"]) != "matplotlib":
        size = {"figsize": [round(100 * side) for side in size["figsize"]], "figsize_units": "dots"}
    options = pc_kwargs | {"figure_kwargs": size | pc_kwargs.get("figure_kwargs", {})}
    return Canvas(plot_collection, backend, labeller, visuals, options).draw(
        xr.Dataset({"balance": 0}),
        {"before": "C1", "after": "C0", "target": GREY},
        lambda *_: Panel(marks, "standardised difference", "", None, ticks, remark),
    )


def plot_weights(
    result: Reweighting,
    *,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot a histogram of the weights, as multiples of the prior weights.

    Parameters
    ----------
    result : Reweighting
        From `reweight`.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``legend``, ``band``, ``ref_line``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> mee.plot_weights(mee.reweight(survey, targets))  # doctest: +SKIP
    """
    kept = _reweighting(result)._weights > 0
    logs = np.log10(np.maximum(result._weights[kept] / result._prior[kept], _LEAST_RATIO))
    counts, edges = np.histogram(logs, _BINS, (logs.min() - 0.01, logs.max() + 0.01))
    steps = np.repeat(edges, 2)[1:-1], np.zeros(2 * _BINS), np.repeat(counts, 2).astype(float)
    marks = [
        Mark("band", "weights", "fill_between_y", steps),
        Mark("ref_line", "unchanged", "vline", (0.0,), _THIN),
    ]
    remark = f"{result.ess:,.0f} effective draws of {len(kept):,}"
    remark += f", {result.excluded:,} excluded" * bool(result.excluded)
    return Canvas(plot_collection, backend, labeller, visuals, pc_kwargs).draw(
        xr.Dataset({"weights": 0}),
        {"weights": "C0", "unchanged": GREY},
        lambda *_: Panel(
            marks, "weight over prior weight", "draws", log_ticks(edges), None, remark
        ),
    )


def plot_weight_path(
    result: Fit | Reweighting,
    *,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the search for the entropy's weight: the score at each α that it tried, and its choice.

    α = (1 − γ) / γ is BME's θ. The dashed line is the level that the rule asks of the score.

    Parameters
    ----------
    result : Fit or Reweighting
        Made with ``entropy_weight="auto"`` or ``"cv"``.
    plot_collection, backend, labeller, **pc_kwargs
        As in arviz-plots.
    visuals : dict, optional
        Keywords for each of these, or False to hide it: ``title``, ``xlabel``, ``ylabel``,
        ``legend``, ``line``, ``point``, ``ref_line``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> mee.plot_weight_path(mee.fit(entropy_weight="auto"))  # doctest: +SKIP
    """
    weight: Weight = (
        result._estimation.weight if isinstance(result, Fit) else _reweighting(result)._weight
    )
    if not weight.path:
        raise ModelError('This weight was given, not sought. Pass `entropy_weight="auto"` or "cv".')
    noise, scores = np.transpose(weight.path)
    x, y = -np.log10(noise), np.log10(np.where(scores > 0, scores, np.nan))
    marks = [
        Mark("ref_line", "level", "hline", (np.log10(weight.level or np.nan),), _THIN | DASHED),
        Mark("ref_line", "chosen", "vline", (-np.log10(weight.noise),), _THIN),
        Mark("line", "fits", "line", (x, y)),
        points("point", "fits", x, y),
    ]
    score = "χ²" if weight.rule == AUTO else "χ² of rows left out"
    ticks, remark = (log_ticks(x), log_ticks(y)), f"α = {1 / weight.noise:.3g}"
    return Canvas(plot_collection, backend, labeller, visuals, pc_kwargs).draw(
        xr.Dataset({weight.rule: 0}),
        {"fits": "C0", "level": GREY, "chosen": BLACK},
        lambda *_: Panel(marks, "weight of the entropy, α", score, *ticks, remark),
    )


def _reweighting(result: Any) -> Reweighting:
    if not isinstance(result, Reweighting):
        raise ModelError(f"This plot takes a result of `reweight`, not a {type(result).__name__}.")
    return result
