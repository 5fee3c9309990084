"""Refits on resampled observations."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mee._fitting.record import Estimation
from pymc_mee._model.description import Description
from pymc_mee._model.layout import Layout
from pymc_mee._numerics.laws.expansion import (
    Expansion,
    expansions,
    with_expansions,
)
from pymc_mee._numerics.problem import Problem
from pymc_mee._numerics.solver import Solution
from pymc_mee._results.estimate.nearest import PointEstimate, point_estimate
from pymc_mee._results.uncertainty.moments import moment_clusters
from pymc_mee._results.uncertainty.stderr import MOSTLY, Uncertainty, with_notes
from pymc_mee._results.variables import FreeVariables
from pymc_mee._utils.arguments import check_share
from pymc_mee._utils.errors import ConvergenceError, InfeasibleError, ModelError, TimeLimitError
from pymc_mee._utils.parallel import map_with_progress
from pymc_mee._utils.typing import Array

DIM = "resample"
SOLVED, INFEASIBLE, UNCONVERGED = "solved", "infeasible", "not converged"
_HELD_FIXED = "a scale, held fixed"
_MISSES_THE_PRIOR = "resampling misses what the data leave to the prior, which Fit.stderr counts"


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """The estimate on resampled data, from `Fit.bootstrap`.

    Attributes
    ----------
    estimate : xarray.Dataset
        Each variable's estimate along the dim ``resample``; NaN where there is no fit.
    status : xarray.DataArray
        ``"solved"``, ``"infeasible"`` or ``"not converged"``, for each resample.
    stderr : xarray.Dataset
        The standard deviation of the solved estimates. The attributes name the variables that
        the prior mostly sets, whose error resampling understates. It is NaN for a scale.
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

    estimation: Estimation
    estimate: PointEstimate
    strata: Sequence[Array]  # the independent noisy rows of each observed variable
    clusters: Array | None
    method: str

    @property
    def solution(self) -> Solution:
        return self.estimation.solution

    def __call__(self, seed: int) -> tuple[str, Array]:
        rng = np.random.default_rng(seed)
        description = self.estimation.description
        if self.method == "rows":
            description, problem = self._of_rows(rng)
        else:
            problem = self._of_residuals(rng)
        nothing = np.full(len(self.solution.mean), np.nan)
        try:
            refit = self.estimation.resolve(problem, start=self.solution, seed=rng, diagnose=False)
        except TimeLimitError:
            raise
        except InfeasibleError:
            return INFEASIBLE, nothing
        except ConvergenceError:
            return UNCONVERGED, nothing
        if description.instruments:  # whose moments are another curve
            return SOLVED, point_estimate(
                replace(self.estimation, description=description, solution=refit)
            ).theta
        return SOLVED, self.estimate.refitted(refit).theta

    def _of_rows(self, rng: np.random.Generator) -> tuple[Description, Problem]:
        problem, description = self.solution.problem, self.estimation.description
        weights, drawn = problem.weights.copy(), np.zeros(0)
        if self.clusters is not None:
            drawn = _counts(self.clusters.max() + 1, rng)
            rows = np.flatnonzero(problem.noisy & ~description.is_moment)
            weights[rows] *= drawn[self.clusters[rows]]
        repeated = {}
        for name, groups in moment_clusters(self.estimation, self.clusters).items():
            own = description.instruments[name]
            repeated[name] = own.repeated(
                _counts(len(own.present), rng) if groups is None else drawn[groups]
            )
        if repeated:
            description = description.with_instruments(repeated)
            problem = description.problem(self.estimation.scales)
        for rows in self.strata if self.clusters is None else ():
            unit = self.estimation.description.unit_of_row[rows]
            units, unit = np.unique(unit, return_inverse=True)
            weights[rows] *= _counts(len(units), rng)[unit]
        return description, replace(problem, weights=weights)

    def _of_residuals(self, rng: np.random.Generator) -> Problem:
        problem, fitted = self.solution.problem, self.solution.fitted
        observed, noise = problem.observed.copy(), problem.noise
        if self.clusters is not None:  # the wild cluster bootstrap: one sign for each group
            signs = rng.choice([-1.0, 1.0], self.clusters.max() + 1)[self.clusters]
        parts, is_additive = expansions(noise), self.estimation.description.is_additive
        for rows in (rows for rows in self.strata if is_additive[rows[0]]):
            standard = (self.solution.noise_mean - noise.center)[rows] / noise.scale[rows]
            if self.clusters is None:
                drawn = rng.choice(standard - standard.mean(), len(rows))
            else:
                drawn = standard * signs[rows]
            observed[rows] = (fitted + noise.center)[rows] + noise.scale[rows] * drawn
        if (coupled := noise.grouped).size:
            observed[coupled] = (fitted + noise.draw(np.zeros(noise.size), rng))[coupled]
        with np.errstate(all="ignore"):  # an outcome is drawn from its fitted law
            outcomes = [x.outcome.observing(x.outcome.draw(x.point, rng)) for _, x in parts]
        noise = with_expansions(noise, list(map(Expansion, outcomes))) if parts else noise
        return replace(problem, observed=observed, noise=noise)


def _counts(size: int, rng: np.random.Generator) -> Array:
    """Return how often each of `size` things is drawn, in as many draws with replacement."""
    return np.bincount(rng.choice(size, size), minlength=size)


def bootstrap(
    uncertainty: Uncertainty,
    variables: FreeVariables,
    resamples: int,
    method: str,
    rng: np.random.Generator,
    progressbar: bool,
    executor: Executor | None,
) -> Bootstrap:
    """Refit on `resamples` resamples of the noisy rows."""
    resampler, seeds = _resampler(uncertainty, method), rng.integers(2**62, size=resamples).tolist()
    outcomes = map_with_progress(resampler, seeds, progressbar, executor)
    status, theta = map(np.array, zip(*outcomes, strict=True))
    layout, solved, sandwich = variables.layout, status == SOLVED, uncertainty.sandwich
    if sandwich.effects:
        # Resampled rows keep the same groups, and so miss the error of having drawn these ones.
        theta += sandwich.errors_from_effects(resamples, rng).T
    if (pulls := uncertainty.from_scales).size:  # and they keep the same cutpoints
        theta += rng.standard_normal((resamples, pulls.shape[1])) @ pulls.T
    if sandwich.effects or pulls.size:
        theta = np.clip(theta, uncertainty.bounds.lower, uncertainty.bounds.upper)
    values, stderr = np.full((resamples, layout.size), np.nan), np.full(layout.size, np.nan)
    if solved.any():
        values[solved] = variables.function(theta[solved])
    if solved.sum() > 1:
        stderr = values[solved].std(axis=0, ddof=1)
    is_scale = layout.join(
        {x: x in uncertainty.estimation.description.scales for x in layout.shapes}
    )
    stderr[is_scale > 0] = np.nan
    errors = uncertainty.errors(variables)
    from_prior = errors.prior_share > MOSTLY
    if sandwich.effects:  # their part of the prior's share was added above
        from_prior &= stderr**2 < (1 - MOSTLY) * errors.stderr**2
    notes = np.select([is_scale > 0, from_prior], [_HELD_FIXED, _MISSES_THE_PRIOR], "")
    return Bootstrap(
        layout.dataset(values, [DIM]),
        xr.DataArray(status, {DIM: np.arange(resamples)}, name="status"),
        with_notes(layout, stderr, notes),
        method,
        layout,
    )


def _resampler(uncertainty: Uncertainty, method: str) -> _Resampler:
    if method not in ("rows", "residuals"):
        raise ModelError(f'`method` must be "rows" or "residuals", not {method!r}.')
    estimation = uncertainty.estimation
    problem = estimation.solution.problem
    noisy = problem.noisy
    if method == "residuals":
        estimation.description.require_observations("Resampling residuals", 'Use method="rows".')
    noisy &= ~(is_moment := estimation.description.is_moment)
    if not noisy.any() and not is_moment.any():
        raise ModelError(
            "There is nothing to resample: every balance is exact or an inequality, and those "
            "are held fixed. Give the observations their noise, or use `stderr`."
        )
    coupled = problem.noise.grouped[~is_moment[problem.noise.grouped]]
    if coupled.size and method == "rows":
        raise ModelError(
            f"The noise of {problem.row_label(int(coupled[0]))} is correlated with that of other "
            'rows, so rows cannot be resampled alone. Use method="residuals".'
        )
    noisy[coupled] = False
    spans = estimation.description.rows.slices.values()
    strata = [span.start + np.flatnonzero(noisy[span]) for span in spans if noisy[span].any()]
    clusters = uncertainty.sandwich.clusters
    if clusters is not None and method == "residuals":
        estimation.description.require_additive(
            "Resampling residuals by group", 'Use method="rows".'
        )
    return _Resampler(estimation, uncertainty.estimate, strata, clusters, method)
