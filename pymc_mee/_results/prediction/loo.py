"""Cross-validation of a fit, by solving again without each fold."""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pymc_mee._fitting.record import Estimation
from pymc_mee._model.layout import Layout
from pymc_mee._results.export.saved import scales_dataset
from pymc_mee._results.prediction.folds import (
    DEFAULT_FOLDS,
    Refitter,
    assign_folds,
    measured_rows,
)
from pymc_mee._results.source import Source
from pymc_mee._utils.parallel import map_with_progress
from pymc_mee._utils.typing import Array

# The most observations in one independent block that are left out one by one by default.
_SMALL_LINEAR, _OTHER, _WITH_SCALES = 1000, 300, 30
_SMALL = 100  # parameters


@dataclass(frozen=True, repr=False)
class CrossValidation:
    """Held-out predictions, as `Fit.loo` returns them. Each Dataset is by observed variable.

    Attributes
    ----------
    residuals : xarray.Dataset
        Each observation minus `predicted`. NaN for missing observations and for restrictions.
        Under censoring, a prediction beyond a limit counts as that limit, as a reading does.
    predicted : xarray.Dataset
        E[φ], or the estimate's curve, at each observation, from the fit without its fold. Under a
        link it is the mean outcome there; for a Categorical, the probability of each class.
    folds : xarray.Dataset
        The number of each observation's fold, or −1 where it was never held out.
    n_folds : int
        The number of folds.
    held_fixed : xarray.Dataset
        The scales and automatic half-widths that every fold took from the full data.
    """

    residuals: xr.Dataset
    predicted: xr.Dataset
    folds: xr.Dataset
    n_folds: int
    held_fixed: xr.Dataset

    @property
    def rmse(self) -> xr.Dataset:
        """The root mean square of the residuals of each variable that was held out."""
        held_out = [name for name, x in self.residuals.items() if x.notnull().any()]
        return (self.residuals[held_out] ** 2).mean() ** 0.5

    def __repr__(self) -> str:
        counts = {name: int((x >= 0).sum()) for name, x in self.folds.items()}
        kind = "Leave-one-out" if sum(counts.values()) == self.n_folds else f"{self.n_folds}-fold"
        lines = [f"{kind} cross-validation"]
        for name, rmse in self.rmse.items():
            lines.append(f"{name}: rmse {float(rmse):.4g} over {counts[name]:,} observations")
        if self.held_fixed:
            lines.append(
                f"Held fixed at the full data's values: {', '.join(map(str, self.held_fixed))}. "
                "Pass refit_scales=True to set them in each fold."
            )
        return "\n".join(lines)


def cross_validate(
    source: Source,
    folds: Any,
    refit_scales: bool,
    rng: np.random.Generator,
    progressbar: bool,
    executor: Executor | None,
) -> CrossValidation:
    """Predict each measured row from the fit without its fold."""
    estimation, refitter = source.estimation, Refitter(source, refit_scales)
    description = refitter.description
    layout, first = description.units, description.first_rows
    measured, blocks = measured_rows(estimation)[first], np.zeros(len(first), int)
    if not estimation.description.instruments:
        blocks = refitter.omission.block_of_row[first]
    if folds is None:
        folds = layout.size + 1 if _is_affordable(refitter, blocks[measured]) else DEFAULT_FOLDS
    held_out = assign_folds(folds, layout, measured, blocks, rng)

    # The mean of a choice among classes has an entry for each class.
    shapes = {name: x.comparable.shape for name, x in description.observations.items()}
    means, numbers = Layout(shapes, description.axes), np.full(layout.size, -1)
    flat = np.full(means.size, np.nan)
    results = map_with_progress(partial(_predict, refitter), held_out, progressbar, executor)
    for number, (units, (places, values)) in enumerate(zip(held_out, results, strict=True)):
        flat[places], numbers[units] = values, number
    predicted = means.split(flat)
    residuals = {
        k: x.comparable - _as_recorded(estimation, k, predicted[k])
        for k, x in description.observations.items()
    }
    return CrossValidation(
        residuals=description.axes.dataset(residuals),
        predicted=description.axes.dataset(predicted),
        folds=layout.dataset(numbers),
        n_folds=len(held_out),
        held_fixed=xr.Dataset() if refitter.refit_scales else scales_dataset(estimation),
    )


def _as_recorded(estimation: Estimation, name: str, means: Array) -> Array:
    """Return the means of an observed variable within any limits that censor it."""
    likelihood = estimation.description.observations[name].likelihood
    parameters = likelihood.parameters if likelihood else ()
    if not (limits := [x.tensor for x in parameters if x.name in ("lower", "upper")]):
        return means
    lower, upper = estimation.description.evaluate(limits, estimation.scales)
    return np.clip(means, lower, upper)


def _is_affordable(refitter: Refitter, blocks: Array) -> bool:
    """Whether to solve once for each of the rows that lie in `blocks`."""
    if refitter.is_slow:
        return len(blocks) <= _WITH_SCALES
    curve = refitter.estimation.solution.problem.curve
    small = not curve.factors and curve.n_parameters <= _SMALL
    return bool(np.bincount(blocks).max() <= (_SMALL_LINEAR if small else _OTHER))


def _predict(refitter: Refitter, units: Array) -> tuple[Array, Array]:
    """Return the places of some units among all the flat means, and their held-out values."""
    description = refitter.description
    rows = description.rows_of(units)
    source = refitter.without(rows)
    if not description.likelihoods:
        return rows, source.observed_curve[rows]
    means = source.means
    held = description.units.split(np.isin(np.arange(description.units.size), units))
    flags = [np.repeat(held[name], x.size // held[name].size) for name, x in means.items()]
    places = np.flatnonzero(np.concatenate(flags))
    return places, np.concatenate([x.ravel() for x in means.values()])[places]
