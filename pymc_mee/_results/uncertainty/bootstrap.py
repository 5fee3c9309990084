"""Refits on resampled observations."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mee._fitting.record import Estimation
from pymc_mee._model.layout import Layout
from pymc_mee._numerics.problem import Problem
from pymc_mee._numerics.solver import Solution, solve
from pymc_mee._results.estimate.nearest import PointEstimate, nearest_curve
from pymc_mee._results.uncertainty.sandwich import Sandwich
from pymc_mee._results.uncertainty.stderr import DISCRETE, StandardErrors
from pymc_mee._results.variables import FreeVariables
from pymc_mee._utils.arguments import check_share
from pymc_mee._utils.errors import ConvergenceError, InfeasibleError, ModelError
from pymc_mee._utils.parallel import map_with_progress
from pymc_mee._utils.typing import Array

DIM = "resample"
SOLVED, INFEASIBLE, UNCONVERGED = "solved", "infeasible", "not converged"
_STARTS = 2


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """The estimate on resampled data, from `Fit.bootstrap`.

    Attributes
    ----------
    estimate : xarray.Dataset
        Each free variable's estimate along the dim ``resample``; NaN where there is no fit.
    status : xarray.DataArray
        ``"solved"``, ``"infeasible"`` or ``"not converged"``, for each resample.
    stderr : xarray.Dataset
        The standard deviation of the solved estimates. It is NaN, with the reason in the
        attributes, where the prior and not the data sets the estimate.
    method : str
        What was resampled.
    """

    estimate: xr.Dataset
    status: xr.DataArray
    stderr: xr.Dataset
    method: str
    _layout: Layout

    @property
    def n_infeasible(self) -> int:
        """The number of resamples that no density matches."""
        return int((self.status == INFEASIBLE).sum())

    def interval(self, prob: float = 0.95) -> xr.Dataset:
        """Return the percentile interval, along the dim ``bound``; NaN where `stderr` is.

        Parameters
        ----------
        prob : float, default 0.95
            The share of the solved resamples that it holds.

        Returns
        -------
        xarray.Dataset

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_mee as mee
        >>> with pm.Model():
        ...     y = 1 + 0.2 * np.sin(np.arange(25))
        ...     _ = mee.Balance("y", pm.Uniform("level", -5, 5), noise=0.5, observed=y)
        ...     result = mee.fit()
        >>> result.bootstrap(50, random_seed=1).interval(0.8)["level"].round(1).values
        array([1., 1.])
        """
        ends = self._layout.dataset(self._ends(check_share("prob", prob)), ["bound"])
        return ends.assign_coords(bound=["lower", "upper"])

    def _ends(self, prob: float) -> Array:
        """Return the lower and the upper end for each entry, as two rows."""
        solved = (self.status == SOLVED).to_numpy()
        ends = np.full((2, self._layout.size), np.nan)
        if solved.any():
            for name, part in self._layout.split(ends).items():
                values = self.estimate[name].to_numpy()[solved]
                part[...] = np.quantile(values, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        return np.where(np.isnan(self._layout.join(self.stderr)), np.nan, ends)

    def __repr__(self) -> str:
        counts = self.status.to_series().value_counts()
        outcome = ", ".join(f"{counts.get(x, 0)} {x}" for x in (SOLVED, INFEASIBLE, UNCONVERGED))
        lower, upper = self._ends(0.95)
        columns = {"stderr": self._layout.join(self.stderr), "2.5%": lower, "97.5%": upper}
        table = pd.DataFrame(columns, index=self._layout.labels())
        notes = [f"{key}: {reason}" for key, reason in self.stderr.attrs.items()]
        return "\n".join([f"Bootstrap of {self.method}: {outcome}", repr(table), *notes])


@dataclass(frozen=True)
class _Resampler:
    """Solves resamples, each from the same start and with a seed of its own."""

    solution: Solution
    strata: Sequence[Array]  # the independent noisy rows of each observed variable
    coupled: Array  # the rows whose noise is correlated
    method: str
    tol: float | None

    def __call__(self, seed: int) -> tuple[str, Array]:
        rng = np.random.default_rng(seed)
        problem = self._of_rows(rng) if self.method == "rows" else self._of_residuals(rng)
        nothing = np.full(len(self.solution.mean), np.nan)
        try:
            solution = solve(problem, tol=self.tol, start=self.solution, seed=rng, diagnose=False)
        except InfeasibleError:
            return INFEASIBLE, nothing
        except ConvergenceError:
            return UNCONVERGED, nothing
        return SOLVED, nearest_curve(solution, _STARTS).theta

    def _of_rows(self, rng: np.random.Generator) -> Problem:
        weights = self.solution.problem.weights.copy()
        for rows in self.strata:
            weights[rows] *= np.bincount(rng.choice(len(rows), len(rows)), minlength=len(rows))
        return replace(self.solution.problem, weights=weights)

    def _of_residuals(self, rng: np.random.Generator) -> Problem:
        problem, fitted = self.solution.problem, self.solution.fitted
        observed, noise = problem.observed.copy(), problem.noise
        for rows in self.strata:
            standard = (self.solution.noise_mean - noise.center)[rows] / noise.scale[rows]
            drawn = rng.choice(standard - standard.mean(), len(rows))
            observed[rows] = (fitted + noise.center)[rows] + noise.scale[rows] * drawn
        if self.coupled.size:
            observed[self.coupled] = (fitted + noise.draw(np.zeros(noise.size), rng))[self.coupled]
        return replace(problem, observed=observed)


def bootstrap(
    estimation: Estimation,
    nearest: PointEstimate,
    variables: FreeVariables,
    errors: StandardErrors,
    resamples: int,
    method: str,
    rng: np.random.Generator,
    progressbar: bool,
    executor: Executor | None,
) -> Bootstrap:
    """Refit on `resamples` resamples of the noisy rows."""
    resampler, seeds = _resampler(estimation, method), rng.integers(2**62, size=resamples).tolist()
    outcomes = map_with_progress(resampler, seeds, progressbar, executor)
    status, theta = map(np.array, zip(*outcomes, strict=True))
    layout, solved = variables.layout, status == SOLVED
    values, stderr = np.full((resamples, layout.size), np.nan), np.full(layout.size, np.nan)
    if solved.any():
        values[solved] = variables.function(theta[solved])
    # Resampled rows keep the same groups, and so miss the error of having drawn these ones.
    slopes = variables.slopes(nearest.theta)
    values += Sandwich(estimation, nearest).draw_effects(slopes, resamples, rng)
    if solved.sum() > 1:
        stderr = values[solved].std(axis=0, ddof=1)
    # Resampling needs no derivative, so it also serves a discrete parameter.
    stderr[(errors.notes != "") & (errors.notes != DISCRETE)] = np.nan
    return Bootstrap(
        layout.dataset(values, [DIM]),
        xr.DataArray(status, {DIM: np.arange(resamples)}, name="status"),
        errors.dataset(layout, stderr),
        method,
        layout,
    )


def _resampler(estimation: Estimation, method: str) -> _Resampler:
    if method not in ("rows", "residuals"):
        raise ModelError(f'`method` must be "rows" or "residuals", not {method!r}.')
    problem = estimation.solution.problem
    noisy = problem.noisy
    if not noisy.any():
        raise ModelError(
            "There is nothing to resample: every balance is exact or an inequality, and those "
            "are held fixed. Give the observations their noise."
        )
    coupled = problem.noise.grouped
    if coupled.size and method == "rows":
        raise ModelError(
            f"The noise of {problem.row_label(int(coupled[0]))} is correlated with that of other "
            'rows, so rows cannot be resampled alone. Use method="residuals".'
        )
    noisy[coupled] = False
    spans = estimation.description.rows.slices.values()
    strata = [span.start + np.flatnonzero(noisy[span]) for span in spans if noisy[span].any()]
    return _Resampler(estimation.solution, strata, coupled, method, estimation.tol)
