"""The two kinds of result that can be compared, each able to predict a fold without seeing it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from arviz_stats.base import array_stats
from pytensor.graph.basic import Variable
from scipy.stats import ks_2samp

from pymc_mee._bayes.held_out import HeldOutModel
from pymc_mee._bayes.refit import PosteriorRefit
from pymc_mee._distributions.balance_ops import AutoBalanceRV
from pymc_mee._graphs.tracing import Trace
from pymc_mee._graphs.traversal import replaced
from pymc_mee._model.observation import Observation
from pymc_mee._model.read import resolve_model
from pymc_mee._model.snapshot import Snapshot, take_snapshot
from pymc_mee._model.support import check_transform
from pymc_mee._results.prediction.folds import Refitter, measured_rows
from pymc_mee._results.source import Source
from pymc_mee._utils.axes import SAMPLE_DIMS, Axes, Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.typing import Array

_CHECK_DRAWS = 1000
_KS_ERRORS, _KS_FLOOR = 2.8, 0.1  # how far two samples of one posterior may lie apart
_SINGLE = 1e-6  # relative: a few roundings to single precision


class Prediction(NamedTuple):
    """The predictive mean of held-out rows, draws of them, and their logp at each draw."""

    mean: Array
    draws: Array
    logps: Array | None


def _as_numbers(observation: Observation) -> Array:
    """Return one number for each unit: for counts of classes, the sum of the classes' positions."""
    values = observation.values
    return (
        values if values.shape == observation.unit_shape else values @ np.arange(values.shape[-1])
    )


def _logps(
    trace: Callable[[list[Variable]], Trace],
    observed: Iterable[tuple[Variable, Array, Shape]],
    parents: Iterable[Variable],
    drawn: Array,
    units: Array,
) -> Array:
    """Return the logp of some units at each draw, or NaN where one has none by itself."""
    parts, inputs = [], {rv: rv.type() for rv in parents}  # so that PyMC takes them as given
    for rv, values, shape in observed:
        try:
            logp = pm.logp(
                replaced([rv], inputs)[0], np.nan_to_num(values).astype(rv.dtype), warn_rvs=False
            )
        except ModelError:
            logp = None
        is_whole = logp is not None and logp.ndim == len(shape)
        parts.append(pt.full(shape, logp if is_whole else np.nan).ravel())
    function = trace(replaced(parts, {x: rv for rv, x in inputs.items()}))
    with np.errstate(all="ignore"):
        found = np.vstack([function(drawn[x])[:, units] for x in chunks(len(drawn), function.size)])
    # A draw that makes no distribution, as with cutpoints out of order, gives no probability.
    return np.where(np.isnan(found) & ~np.isnan(found).all(axis=0), -np.inf, found)


class FitEntrant:
    """A maximum entropy fit. Scales that Bayes would infer in each fold are set afresh too."""

    def __init__(self, source: Source) -> None:
        estimation = source.estimation
        self.estimation, description = estimation, estimation.description.uninstrumented
        self.rows, self.has_likelihoods = description.units, bool(description.likelihoods)
        self.observed = self.rows.join(
            {k: _as_numbers(x) for k, x in description.observations.items()}
        )
        self.measured = measured_rows(estimation)[description.first_rows]
        self._refitter = Refitter(source, refit_scales=bool(description.scales))
        self.is_slow = self._refitter.is_slow
        self.held_fixed = [] if self._refitter.refit_scales else description.automatic

    def predict(
        self, units: Array, count: int, rng: np.random.Generator, with_logp: bool
    ) -> Prediction:
        whole = self._refitter.description
        source, rows = self._refitter.without(whole.rows_of(units)), whole.first_rows[units]
        curve = source.trace(
            whole, [pt.broadcast_to(x.curve, x.shape) for x in whole.observations.values()]
        )
        drawn = source.draw(count, rng)
        draws = np.vstack([curve(drawn[chunk])[:, rows] for chunk in chunks(count, curve.size)])
        draws += source.noise(lambda scales: whole.noise(scales, additive=True).take(rows))(
            drawn, rng
        )
        mean = (source.observed_curve + whole.noise(source.estimation.scales, True).center)[rows]
        for name, likelihood in whole.likelihoods.items():
            span = self.rows.slices[name]
            own = (units >= span.start) & (units < span.stop)
            draws[:, own] = np.nan
            if own.any() and not likelihood.n_classes:
                draw, size = source.outcomes(whole, name), span.stop - span.start
                parts = (draw(drawn[x], rng).reshape(-1, size) for x in chunks(count, size))
                draws[:, own] = np.vstack([part[:, units[own] - span.start] for part in parts])
            mean[own] = draws[:, own].mean(axis=0)
        logps = None
        if with_logp:
            observed = [(x.rv, x.values, x.unit_shape) for x in whole.observations.values()]
            parents = [x.rv for x in whole.latents.values()] + [x.rv for x in whole.scales.values()]
            logps = _logps(partial(source.trace, whole), observed, parents, drawn, units)
        return Prediction(mean, draws, logps)


class PosteriorEntrant:
    """Draws from a Bayesian posterior, with the model that they belong to."""

    is_slow = True

    def __init__(
        self, tree: xr.DataTree, source: Snapshot, axes: Axes, fits: Sequence[FitEntrant]
    ) -> None:
        posterior = tree.children["posterior"]
        automatic = [
            k for k, rv in source.observed.items() if isinstance(rv.owner.op, AutoBalanceRV)
        ]
        widths = {name: _half_width(name, posterior, fits) for name in automatic}
        self._model = HeldOutModel(source, axes, widths)
        self.rows, self.observed = self._model.rows, self._model.observed
        self.measured, self.held_fixed = ~np.isnan(self.observed), automatic
        self.has_likelihoods = any(
            not rv.dtype.startswith("float") for rv in source.observed.values()
        )
        self._check_observations(tree)
        self._draws = self._flat_draws(posterior)
        self._refit = PosteriorRefit(self._model, self._draws.reshape(-1, self._model.free.size))

    @classmethod
    def of_model(
        cls, tree: xr.DataTree, model: Any, fits: Sequence[FitEntrant]
    ) -> "PosteriorEntrant":
        model = resolve_model(model)
        if model.potentials:
            raise ModelError(
                f"The Potential '{model.potentials[0].name}' cannot be split into folds. Write it "
                "as a prior or as an observed variable."
            )
        for rv in model.free_RVs:
            check_transform(rv, model.rvs_to_transforms[rv])
        axes = Axes.of(model)
        return cls(tree, take_snapshot(model), axes, fits)

    def _check_observations(self, tree: xr.DataTree) -> None:
        recorded: Any = tree.children.get("observed_data", {})
        for name, values in self.rows.split(self.observed).items():
            if name in recorded and not same_observations(recorded[name].values, values):
                raise ModelError(f"The draws were fitted to other observations of '{name}'.")

    def _flat_draws(self, posterior: xr.DataTree) -> Array:
        """Return the free variables as ``(chain, draw, entry)``."""
        parts = []
        for name, shape in self._model.free.shapes.items():
            if name not in posterior.data_vars or not set(SAMPLE_DIMS) <= set(posterior[name].dims):
                raise ModelError(f"The posterior has no chains of the free variable '{name}'.")
            draws = posterior[name].transpose(*SAMPLE_DIMS, ...).to_numpy()
            if draws.shape[2:] != shape:
                raise ModelError(
                    f"The draws of '{name}' have shape {draws.shape[2:]}, not {shape}."
                )
            parts.append(draws.reshape(*draws.shape[:2], -1))
        return np.concatenate(parts, axis=2, dtype=float)

    def check_posterior(self, rng: np.random.Generator) -> None:
        """Refuse draws that differ clearly from the posterior of the model on all its data."""
        fresh = self._refit.without(np.zeros(0, int), _CHECK_DRAWS, rng)
        given = self._draws.reshape(-1, fresh.shape[1])
        distance = ks_2samp(given, fresh, method="asymp").statistic
        with np.errstate(all="ignore"):
            sizes = [
                array_stats.ess(x, chain_axis=0, draw_axis=1) for x in (self._draws, fresh[None])
            ]
            allowed = _KS_ERRORS * np.sqrt(1 / sizes[0] + 1 / sizes[1])
        if (apart := distance > np.maximum(allowed, _KS_FLOOR)).any():
            label = self._model.free.label(int(apart.argmax()))
            raise ModelError(f"The draws of {label} do not follow the model's posterior.")

    def predict(
        self, rows: Array, count: int, rng: np.random.Generator, with_logp: bool
    ) -> Prediction:
        model, drawn = self._model, self._refit.without(rows, count, rng)
        draws, logps = model.predict(drawn, rows, rng), None
        draws[:, model.is_unordered[rows]] = np.nan
        if with_logp:
            values = self.rows.split(self.observed)
            observed = [(model.likelihoods[name], x, x.shape) for name, x in values.items()]
            logps = _logps(model.trace, observed, model.model.free_RVs, drawn, rows)
        return Prediction(draws.mean(axis=0), draws, logps)


def same_observations(first: Array, second: Array) -> bool:
    """Whether two arrays are equal up to single precision, and missing in the same places."""
    return first.shape == second.shape and np.allclose(first, second, _SINGLE, 0, equal_nan=True)


def _half_width(name: str, posterior: xr.DataTree, fits: Sequence[FitEntrant]) -> float:
    """Return the automatic half-width that the draws were sampled with."""
    fitted = (fit.estimation.scales.get(name) for fit in fits)
    for width in (posterior.attrs.get(f"{name}_half_width"), *fitted):
        if width is not None:
            return float(width)
    raise ModelError(f"The posterior does not record the half-width of '{name}'.")
