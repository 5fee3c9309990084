"""`Fit`: a solved model, and everything that users ask of it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import cached_property
from typing import Any

import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.tensor import TensorVariable

from pymc_mee._fitting.record import Estimation
from pymc_mee._results.entropies import normalized_entropy
from pymc_mee._results.export.datatree import sample_tree
from pymc_mee._results.export.saved import scales_dataset
from pymc_mee._results.export.text import MAX_ROWS, Report, overview, report
from pymc_mee._results.goodness import goodness_table
from pymc_mee._results.moments import EnsembleMoments, fitted_means, free_moments, mean_errors
from pymc_mee._results.prediction.loo import CrossValidation, cross_validate
from pymc_mee._results.prediction.predict import predict
from pymc_mee._results.sensitivity.derivatives import Sensitivity, sensitivity
from pymc_mee._results.source import Source
from pymc_mee._results.uncertainty.bootstrap import Bootstrap, bootstrap
from pymc_mee._results.uncertainty.restriction import (
    EntropyRatioTest,
    Restriction,
    entropy_ratio_test,
)
from pymc_mee._results.uncertainty.stderr import StandardErrors, Uncertainty, with_notes
from pymc_mee._results.uncertainty.summary import named_variables, summary_table
from pymc_mee._results.variables import FreeVariables
from pymc_mee._utils.arguments import (
    ESTIMATE,
    RandomSeed,
    check_count,
    check_executor,
    check_of,
    check_share,
    random_generator,
)
from pymc_mee._utils.operators import Operator


class Fit:
    """The maximum entropy densities of a model: P* for its parameters and Q* for its noise.

    `fit` returns one. It holds the model and its data as they were then, and survives cloudpickle.
    P* is not a posterior: it is the most spread-out ensemble that matches the data on average, and
    it need not shrink as data accumulate.

    Examples
    --------
    >>> import pymc as pm, pymc_mee as mee
    >>> with pm.Model():
    ...     _ = mee.Balance("y", mee.Points("face", [1, 2, 3, 4, 5, 6]), noise=0, observed=4.5)
    ...     result = mee.fit()
    >>> print(f"{result.mean['face']:.2f} {result.multipliers['y']:.3f}")
    4.50 -0.371
    """

    def __init__(self, estimation: Estimation) -> None:
        self._estimation = estimation

    def __repr__(self) -> str:
        return self._report.text()

    def _repr_html_(self) -> str:
        return self._report.html()

    def __reduce__(self) -> tuple[type["Fit"], tuple[Estimation]]:
        return type(self), (self._estimation,)

    @property
    def mean(self) -> xr.Dataset:
        """The mean of each free variable under P*.

        For a nonlinear model, the curve at these means is not the fitted curve.
        """
        return self._moments.mean.copy(deep=True)

    @property
    def sd(self) -> xr.Dataset:
        """The spread of each free variable under P*. It is not an error bar on `mean`."""
        return self._moments.sd.copy(deep=True)

    @property
    def mean_error(self) -> xr.Dataset:
        """A bound on the numerical error of `mean`."""
        return self._mean_errors.copy(deep=True)

    @property
    def estimate(self) -> xr.Dataset:
        """The value of each free variable whose curve lies nearest to `fitted`, in noise units.

        For a linear model this is `mean`. For any other it is the point estimate to report. It
        lies within the priors' bounds, and of equally near curves it is the nearest to `mean`.
        """
        return self._variables.layout.dataset(self._variables.at(self._uncertainty.estimate.theta))

    @property
    def stderr(self) -> xr.Dataset:
        """The standard error of `estimate`: from the noise, and from what the data leave open.

        The attributes hold the notes of `summary`. It is NaN only for a discrete parameter that
        enters nonlinearly.
        """
        return with_notes(self._variables.layout, self._errors.stderr, self._errors.notes)

    @property
    def multipliers(self) -> xr.Dataset:
        """λ for each observed variable, with P* ∝ prior · exp(−λ·φ); 0 where data are missing."""
        description = self._estimation.description
        multipliers = description.by_observation(self._estimation.solution.multipliers)
        return description.uninstrumented.rows.dataset(multipliers)

    @property
    def fitted(self) -> xr.Dataset:
        """E[φ] for each observed variable: the mean curve, without noise.

        Under a link it is the mean outcome at E[φ]: an expected count, or a probability.
        """
        return self._estimation.description.axes.dataset(fitted_means(self._estimation))

    @property
    def scales(self) -> xr.Dataset:
        """The values that were set from the data and not tilted.

        These are free noise scales and hierarchical scales, under their own names, and each
        half-width of ``noise="auto"``, under the name of its observed variable.
        """
        return scales_dataset(self._estimation)

    @property
    def entropy_weight(self) -> float:
        """Golan's γ, as it was given or chosen. The entropy's classical weight is (1 − γ) / γ."""
        return self._estimation.weight.gamma

    @property
    def entropy(self) -> float:
        """The total entropy H[P*] + Σ H[Q*]; a law that is not uniform counts as −KL."""
        return float(self._estimation.solution.entropy)

    @property
    def divergence(self) -> float:
        """The total KL divergence of P* and Q* from the priors and noise laws, unweighted."""
        return float(self._estimation.solution.divergence)

    @property
    def residual(self) -> float:
        """The largest error left in a balance, in units of its noise."""
        return float(self._estimation.solution.residual)

    @property
    def model(self) -> pm.Model:
        """A new PyMC model whose logp is log P* + log Q*, with λ and the data frozen."""
        # Imported late, so that a plain fit does not load the PyTensor ops.
        from pymc_mee._results.export.tilted_model import tilted_model

        return tilted_model(self._estimation)

    def as_prior(self) -> dict[str, TensorVariable]:
        """Add P* to the enclosing model, to carry this fit into a new analysis.

        Returns
        -------
        dict
            The free variables, by name.

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_mee as mee
        >>> with pm.Model():
        ...     y = 1 + 0.2 * np.sin(np.arange(25))
        ...     _ = mee.Balance("y", pm.Uniform("level", -5, 5), noise=0.5, observed=y)
        ...     result = mee.fit()
        >>> with pm.Model():
        ...     level = result.as_prior()["level"]
        ...     _ = mee.Balance("later", level, noise=0.5, observed=[1.1, 0.9])
        ...     updated = mee.fit()
        >>> round(float(updated.mean["level"]), 1)
        1.0
        """
        from pymc_mee._results.export.tilted_model import add_prior

        return add_prior(self._estimation)

    def sample(
        self,
        draws: int = 1000,
        *,
        chains: int = 4,
        of: str = "ensemble",
        random_seed: RandomSeed = None,
    ) -> xr.DataTree:
        """Draw independent points from the ensemble, or from the estimate's error.

        Parameters
        ----------
        draws : int, default 1000
            The number of draws in each chain.
        chains : int, default 4
            The number of chains. They only give the result the layout that ArviZ expects.
        of : {"ensemble", "estimate"}, default "ensemble"
            P* with noise from Q*; or the estimate's error, within the priors' bounds, with noise
            from the stated law. The second is the one to set beside a posterior.
        random_seed : int, sequence of int, Generator or RandomState, optional
            The same seed gives the same draws.

        Returns
        -------
        xarray.DataTree
            The groups ``posterior`` (free variables and Deterministics), ``posterior_predictive``
            (φ plus noise), ``observed_data``, ``constant_data`` and ``mee`` (λ, scales and
            diagnostics). The first two have the attribute ``draws_of``. It holds at most 2**30
            numbers.
        """
        draws, chains = check_count("draws", draws), check_count("chains", chains)
        return sample_tree(self._source(of), draws, chains, random_generator(random_seed))

    def predict(
        self,
        data: Mapping[str, Any] | None = None,
        *,
        coords: Mapping[str, Any] | None = None,
        of: str = "ensemble",
        noise: Any = True,
        draws: int = 1000,
        chains: int = 4,
        var_names: str | Sequence[str] | None = None,
        random_seed: RandomSeed = None,
    ) -> xr.DataTree:
        """Predict at new values of the model's `pm.Data`.

        Parameters
        ----------
        data : mapping, DataFrame or Dataset, optional
            New values by name, of any length. The observations need none. For a Bambi model, a
            table of new rows.
        coords : mapping, optional
            Labels for the dims. A resized dim that is given none is numbered.
        of : {"ensemble", "estimate"}, default "ensemble"
            Run the model at draws from P*, or from the estimate's error. The second gives the sharp
            forecast, with calibrated bands.
        noise : bool, noise or mapping, default True
            New rows have no Q*, so True adds noise from the model's reference law, and False adds
            none. Any `noise` that `Balance` takes replaces that law; a mapping gives one of these
            for each observed variable.
        draws, chains, random_seed
            As for `sample`.
        var_names : str or list of str, optional
            The observed variables and Deterministics to predict. By default, all but the
            Deterministics that need observations.

        Returns
        -------
        xarray.DataTree
            The groups ``predictions``, ``predictions_constant_data`` and ``posterior``, which holds
            the draws of the free variables behind them.

        Examples
        --------
        >>> import pymc as pm, pymc_mee as mee
        >>> with pm.Model():
        ...     line = pm.Uniform("slope", 0, 4) * pm.Data("x", [0.0, 1.0, 2.0])
        ...     _ = mee.Balance("y", line, noise=0.5, observed=[0.1, 1.2, 1.9])
        ...     result = mee.fit()
        >>> result.predict({"x": [3.0, 4.0]})["predictions"]["y"].shape
        (4, 1000, 2)
        """
        size = check_count("chains", chains), check_count("draws", draws)
        rng = random_generator(random_seed)
        return predict(self._source(of), data, coords, noise, var_names, size, rng)

    def loo(
        self,
        folds: Any = None,
        *,
        of: str = "ensemble",
        refit_scales: bool = False,
        random_seed: RandomSeed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> CrossValidation:
        """Predict each observation from an exact fit without it.

        In-sample predictions match the data by construction, and `arviz.loo` assumes a posterior,
        so this is the measure of a fit. Exact balances and inequalities are never held out.

        Parameters
        ----------
        folds : int, array_like or mapping, optional
            The number of random folds, where one for each observation is leave-one-out. Or a label
            for each observation, to hold out groups; a mapping gives labels for each observed
            variable. The default is leave-one-out up to 300 observations in a block (1,000
            for a linear model of at most 100 parameters; 30 with `refit_scales`), and 10 beyond.
        of : {"ensemble", "estimate"}, default "ensemble"
            Predict by the ensemble's mean curve, or by the estimate's curve.
        refit_scales : bool, default False
            Whether to set `scales` afresh in each fold. Otherwise they keep the values that all the
            data gave them, which is much faster and a little optimistic.
        random_seed : int, sequence of int, Generator or RandomState, optional
            Seeds the folds. The default is the fit's seed.
        progressbar : bool, default True
            Whether long work shows its progress.
        executor : concurrent.futures.Executor, optional
            Spreads the folds.

        Returns
        -------
        CrossValidation

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_mee as mee
        >>> with pm.Model():
        ...     _ = pm.Normal("y", pm.Normal("level", 0, 1), 1, observed=[1.0, 3.0])
        ...     result = mee.fit()
        >>> result.loo().residuals["y"].values.round(3)
        array([-0.5,  2.5])
        """
        check_executor(executor)
        rng = random_generator(self._estimation.seed if random_seed is None else random_seed)
        return cross_validate(self._source(of), folds, refit_scales, rng, progressbar, executor)

    def summary(
        self,
        var_names: str | Sequence[str] | None = None,
        *,
        data: Mapping[str, Any] | None = None,
        coords: Mapping[str, Sequence[Any]] | None = None,
        ci_prob: float = 0.95,
        cluster: Any = None,
    ) -> pd.DataFrame:
        """Return one row for each entry of each free variable, or of any that you name.

        Parameters
        ----------
        var_names : str or list of str, optional
            Free variables, Deterministics or observed variables, the last without their noise. Each
            is computed at `estimate`, with its error by the delta method.
        data, coords : dict, optional
            New inputs, as for `predict`. With them, `var_names` defaults to the observed variables.
        ci_prob : float, default 0.95
            The probability of the interval.
        cluster : array_like or mapping, optional
            A label for each observation, as for the `folds` of `loo`. The errors then allow
            for any correlation within a group.

        Returns
        -------
        pandas.DataFrame
            ``estimate`` and ``stderr`` make the error bar, and ``lower`` and ``upper`` Student's
            interval within the bounds. ``prior_share`` is the part of the error's variance that the
            data leave to the prior. ``ensemble_mean`` and ``ensemble_sd`` describe P*, and are no
            error bar. ``at_bound`` flags a parameter that the data press against its prior's bound,
            and ``note`` says what else to know before you trust the row.

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_mee as mee
        >>> with pm.Model():
        ...     y = 1 + 0.2 * np.sin(np.arange(25))
        ...     _ = mee.Balance("y", pm.Uniform("level", -5, 5), noise=0.5, observed=y)
        ...     result = mee.fit()
        >>> row = result.summary().loc["level"]
        >>> print(f"{row.estimate:.2f} ± {row.stderr:.2f}, spread {row.ensemble_sd:.1f}")
        1.00 ± 0.03, spread 2.8
        """
        ci_prob, variables = check_share("ci_prob", ci_prob), self._select(var_names, data, coords)
        errors = self._uncertainty.clustered(cluster).errors(variables, ci_prob)
        if variables is self._variables:
            moments = self._moments
        else:
            moments = free_moments(variables.estimation, list(variables.layout.shapes))
        return summary_table(variables, self._uncertainty.estimate.theta, errors, moments)

    def cov(
        self, var_names: str | Sequence[str] | None = None, *, cluster: Any = None
    ) -> pd.DataFrame:
        """Return the covariance of the estimate's error.

        Parameters
        ----------
        var_names, cluster
            As for `summary`.

        Returns
        -------
        pandas.DataFrame
            Labelled as the rows of `summary`. Its diagonal is ``stderr`` squared.

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_mee as mee
        >>> x = np.arange(25.0)
        >>> with pm.Model():
        ...     line = pm.Uniform("level", -5, 5) + pm.Uniform("slope", -5, 5) * x
        ...     _ = mee.Balance("y", line, noise=0.5, observed=1 + 0.2 * np.sin(x))
        ...     result = mee.fit()
        >>> bool(result.cov().loc["level", "slope"] < 0)
        True
        """
        variables = self._select(var_names)
        covariance = self._uncertainty.clustered(cluster).covariance(variables)
        labels = variables.layout.labels()
        return pd.DataFrame(covariance, labels, labels)

    def goodness_of_fit(self, *, cluster: Any = None) -> pd.DataFrame:
        """Say whether one curve fits the data, or only the ensemble's mixture of curves.

        Parameters
        ----------
        cluster : array_like, optional
            Each observation's group, as in `summary`. Only the test of instruments uses it.

        Returns
        -------
        pandas.DataFrame
            By observed variable: the mean squared residual, in sds of the noise, from the
            estimate's curve (``chi2_estimate``) and from `fitted` (``chi2_fitted``), and the
            ``p_value`` of the first. Under a likelihood these are mean deviances. With
            instruments the test is Hansen's, of the over-identifying restrictions.
            Exact balances and inequalities do not count.

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_mee as mee
        >>> t = np.linspace(0, 5, 30)
        >>> with pm.Model():
        ...     one_rate = pm.math.exp(-pm.Uniform("rate", 0, 5) * t)
        ...     _ = pm.Normal("y", one_rate, 0.01, observed=(np.exp(-0.3 * t) + np.exp(-3 * t)) / 2)
        ...     row = mee.fit().goodness_of_fit().loc["y"]
        >>> bool(row.chi2_estimate > 50), bool(row.chi2_fitted < 1)
        (True, True)
        """
        clusters = self._uncertainty.clustered(cluster).sandwich.clusters
        return goodness_table(self._estimation, self._uncertainty.linear, clusters)

    def bootstrap(
        self,
        resamples: int = 200,
        *,
        method: str = "rows",
        cluster: Any = None,
        var_names: str | Sequence[str] | None = None,
        random_seed: RandomSeed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
    ) -> Bootstrap:
        """Find `estimate` again on resampled data, each time from this fit.

        Each observed variable is resampled apart. Exact balances, inequalities and `scales` are
        held fixed.

        Parameters
        ----------
        resamples : int, default 200
            The number of refits.
        method : {"rows", "residuals"}, default "rows"
            Draw observations with replacement, or add drawn residuals, in noise units, to `fitted`.
        cluster : array_like or mapping, optional
            A label for each observation, as for the `folds` of `loo`. Whole groups are then
            drawn or, by "residuals", each group's residuals take one random sign.
        var_names : str or list of str, optional
            As for `summary`.
        random_seed : int, sequence of int, Generator or RandomState, optional
            The same seed gives the same result, with or without `executor`.
        progressbar : bool, default True
            Whether long work shows its progress.
        executor : concurrent.futures.Executor, optional
            Spreads the refits.

        Returns
        -------
        Bootstrap
            A resample that is infeasible stays in it, as NaN with its ``status``.

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_mee as mee
        >>> with pm.Model():
        ...     y = 1 + 0.2 * np.sin(np.arange(25))
        ...     _ = mee.Balance("y", pm.Uniform("level", -5, 5), noise=0.5, observed=y)
        ...     result = mee.fit()
        >>> draws = result.bootstrap(50, random_seed=1)
        >>> draws.estimate["level"].shape, draws.n_infeasible
        ((50,), 0)
        """
        resamples, rng = check_count("resamples", resamples), random_generator(random_seed)
        check_executor(executor)
        fitted = self._uncertainty.clustered(cluster), self._select(var_names)
        return bootstrap(*fitted, resamples, method, rng, progressbar, executor)

    def sensitivity(self, inputs: str | Sequence[str] | None = None) -> Sensitivity:
        """Differentiate λ, z = exp(−λ) and `mean` in the data, with `scales` held fixed.

        Parameters
        ----------
        inputs : str or list of str, optional
            Names of observed variables, which is the default, and of `pm.Data` variables. These
            may enter the mean, the noise, the observations and the priors. With counts, classes,
            amounts or censored readings, name data that enter only their predictors or the priors.

        Returns
        -------
        Sensitivity
            The derivatives, their norms, and the conditioning of the balances.

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_mee as mee
        >>> with pm.Model():
        ...     y = 1 + 0.2 * np.sin(np.arange(25))
        ...     _ = mee.Balance("y", pm.Uniform("level", -5, 5), noise=0.5, observed=y)
        ...     result = mee.fit()
        >>> round(float(result.sensitivity().mean["y"]["level"].sum()), 2)
        1.0
        """
        return sensitivity(self._estimation, inputs)

    def normalized_entropy(self, by: str = "part") -> xr.Dataset:
        """Return how much of the reference laws' entropy is left: 1 where the data say nothing.

        Parameters
        ----------
        by : {"part", "entry"}, default "part"
            Give the totals ``parameters`` and ``noise``, or a value for each entry of each free
            and observed variable. Entries that depend on each other share their total equally.

        Returns
        -------
        xarray.Dataset
            Along the dim ``measure``: the ``divergence`` KL, ``exp_neg_kl``, and Golan's
            ``golan_s``, the entropy over its maximum, which is NaN unless the laws are discrete
            and uniform. None depends on units.

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_mee as mee
        >>> with pm.Model():
        ...     y = 1 + 0.2 * np.sin(np.arange(25))
        ...     _ = mee.Balance("y", pm.Uniform("level", -5, 5), noise=0.5, observed=y)
        ...     result = mee.fit()
        >>> round(float(result.normalized_entropy()["parameters"].sel(measure="exp_neg_kl")), 2)
        0.94
        """
        return normalized_entropy(self._estimation, by)

    def entropy_ratio_test(self, restriction: Restriction) -> EntropyRatioTest:
        """Test restrictions on the parameters.

        Parameters
        ----------
        restriction : dict or callable
            Values by variable, such as ``{"slope": 0}``, with NaN for entries that stay free. Or
            a function of the variables that returns what should be zero, such as
            ``lambda v: v["beta"][1] - v["beta"][2]``.

        Returns
        -------
        EntropyRatioTest
            The statistic is scaled by the residuals, so the noise bounds need not be tight.
            In a nonlinear model, or for a nonlinear restriction, it is Wald's.

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_mee as mee
        >>> with pm.Model():
        ...     y = 1 + 0.2 * np.sin(np.arange(25))
        ...     _ = mee.Balance("y", pm.Uniform("level", -5, 5), noise=0.5, observed=y)
        ...     result = mee.fit()
        >>> result.entropy_ratio_test({"level": 1.1}).pvalue < 0.05
        True
        """
        return entropy_ratio_test(self._uncertainty, restriction)

    def _source(self, of: str) -> Source:
        return Source(self._estimation, self._uncertainty if check_of(of) == ESTIMATE else None)

    def _select(self, var_names: Any, data: Any = None, coords: Any = None) -> FreeVariables:
        if var_names is None and data is None and coords is None:
            return self._variables
        return named_variables(self._estimation, var_names, data, coords)

    @cached_property
    def _errors(self) -> StandardErrors:
        return self._uncertainty.errors(self._variables)

    @cached_property
    def _moments(self) -> EnsembleMoments:
        return free_moments(self._estimation)

    @cached_property
    def _mean_errors(self) -> xr.Dataset:
        return mean_errors(self._estimation)

    @cached_property
    def _report(self) -> Report:
        uncertainty, variables = self._uncertainty, self._variables
        if isinstance(uncertainty.linear.design, Operator):
            return overview(variables)
        errors = uncertainty.errors(variables, count=MAX_ROWS)
        table = summary_table(variables, uncertainty.estimate.theta, errors, self._moments)
        return report(uncertainty, table, variables.layout.size)

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        return Uncertainty.of(self._estimation)

    @cached_property
    def _variables(self) -> FreeVariables:
        return FreeVariables.of(self._estimation)
