"""Which observations are held out together, and the fit without them."""

from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from pymc_mee._fitting.record import Estimation
from pymc_mee._fitting.solve_model import solve_model
from pymc_mee._model.layout import Layout
from pymc_mee._model.row_labels import read_row_labels
from pymc_mee._numerics.solver import solve
from pymc_mee._numerics.solver.omission import Omission
from pymc_mee._results.source import Source
from pymc_mee._results.uncertainty.stderr import Uncertainty
from pymc_mee._utils.errors import ConvergenceError, ModelError
from pymc_mee._utils.indexing import group_by
from pymc_mee._utils.typing import Array

DEFAULT_FOLDS = 10


def measured_rows(estimation: Estimation) -> Array:
    """Return which rows can be held out: those that are present and are no restrictions."""
    description = estimation.description
    parts = description.rows.split(estimation.solution.problem.noisy)
    parts |= {k: ~np.isnan(description.observations[k].values) for k in description.instruments}
    return description.uninstrumented.rows.join(parts) > 0


def assign_folds(
    folds: Any, layout: Layout, measured: Array, strata: Array, rng: np.random.Generator
) -> list[Array]:
    """Return the rows of each fold, from their number or from a label for each observation.

    Random folds share out each of the `strata` evenly.
    """
    rows = np.flatnonzero(measured)
    if not np.isscalar(folds):
        labels = read_row_labels(folds, layout, "folds")[rows]
        if (labels < 0).any():
            unlabelled = layout.label(rows[labels.argmin()])
            raise ModelError(f"`folds` has no label for {unlabelled}. Label every observation.")
        if (labels == labels[0]).all() and len(rows) > 1:
            raise ModelError("`folds` has only one label, which leaves no data to fit. Use more.")
        return [rows[places] for _, places in group_by(labels)]
    if isinstance(folds, bool) or not isinstance(folds, Integral) or int(folds) < 2:
        raise ModelError(
            f"`folds` must be an integer of at least 2, or a label for each observation, not "
            f"{folds!r}."
        )
    if int(folds) >= len(rows):
        return list(rows[:, None])
    rows = rng.permutation(rows)
    rows = rows[np.argsort(strata[rows], kind="stable")]
    return [np.sort(rows[first :: int(folds)]) for first in range(int(folds))]


class Refitter:
    """Fits a model without some rows, at the full data's scales or with those set afresh.

    Rows are those of `description`, which has one for each observation behind any moments.
    """

    def __init__(self, source: Source, refit_scales: bool) -> None:
        if not measured_rows(source.estimation).any():
            raise ModelError(
                "There is nothing to hold out: every balance is exact or an inequality, and such "
                "restrictions are kept in each fold. Give the measurements a positive noise."
            )
        self._source, self.estimation = source, source.estimation
        self.refit_scales = refit_scales and bool(source.estimation.scales)
        self.description = source.estimation.description.uninstrumented
        self.is_slow = self.refit_scales or bool(source.estimation.description.instruments)

    @cached_property
    def omission(self) -> Omission:
        full = self.estimation
        return Omission(full.solution, full.tol, full.seed, full.time_limit)

    def without(self, rows: Array) -> Source:
        """Return the same answer from the fit without `rows`."""
        full, uncertainty = self.estimation, self._source.uncertainty
        try:
            if self.is_slow:
                refit = self._from_scratch(rows)
                return Source(refit, uncertainty and Uncertainty.of(refit))
            refit = replace(full, solution=self.omission.without(rows))
            if uncertainty is None:
                return Source(refit)
            blocks = self.omission.block_of_row
            estimate = uncertainty.estimate.refitted(refit.solution, np.isin(blocks, blocks[rows]))
            return Source(refit, Uncertainty.of(refit, estimate))
        except (ConvergenceError, ModelError) as error:
            others = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            error.args = (f"Without {self.description.rows.label(rows[0])}{others}: {error}",)
            raise

    def _from_scratch(self, rows: Array) -> Estimation:
        full, description = self.estimation, self.description.without(rows)
        description = description.with_instruments(
            {
                name: own.for_values(name, description.observations[name].values)
                for name, own in full.description.instruments.items()
            }
        )
        if not self.refit_scales:
            problem = description.problem(full.scales, full.weight.noise)
            solution = solve(problem, tol=full.tol, seed=full.seed, time_limit=full.time_limit)
            return replace(full, description=description, solution=solution)
        return solve_model(
            description,
            weight=full.weight.rule or full.weight,
            tol=full.tol,
            seed=full.seed,
            time_limit=full.time_limit,
            start=None,
            progressbar=False,
            executor=None,
        )
