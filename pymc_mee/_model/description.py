"""A model as it stood when it was read, and the problem that it poses."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_mee._distributions.likelihoods import Likelihood
from pymc_mee._distributions.noise import family_name
from pymc_mee._graphs.tracing import Trace, evaluate, split_curve, trace
from pymc_mee._graphs.traversal import sources
from pymc_mee._model.families import read_prior
from pymc_mee._model.instruments import Instruments
from pymc_mee._model.latents import Latent, dependence_error, owners
from pymc_mee._model.layout import Layout
from pymc_mee._model.observation import Observation
from pymc_mee._model.outcomes import outcome_law
from pymc_mee._model.scales import Scale
from pymc_mee._model.snapshot import Snapshot
from pymc_mee._model.support import Givens
from pymc_mee._numerics.laws import Exact, Law, Prior, Product, interval_noise, join_priors
from pymc_mee._numerics.laws.expansion import Expansion, expansions, with_expansions
from pymc_mee._numerics.laws.outcomes import DarkCounts, LinklessCounts
from pymc_mee._numerics.problem import Curve, Problem
from pymc_mee._utils.axes import Axes, Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.operators import Operator, require_factors
from pymc_mee._utils.typing import Array

# The value of each scale variable, and of each automatic half-width under its Balance's name.
type Scales = Mapping[str, Array]


@dataclass(frozen=True)
class Description:
    """A frozen model.

    Its tensors are a private copy of the model's graph. They depend on the data, on the random
    variables of `scales`, and on those of `latents`, which are independent and make up θ. A free
    variable with a prior of its own is its own latent, under the same name.
    """

    axes: Axes
    latents: Mapping[str, Latent]
    scales: Mapping[str, Scale]
    spreads: Mapping[Variable, Variable]  # a latent's variable -> a tensor that sets its spread
    free: Mapping[str, Variable]  # the user's free variables, scales included
    observations: Mapping[str, Observation]
    deterministics: Mapping[str, Variable]
    data: Mapping[str, Variable]  # the `pm.Data` variables
    constant_data: Sequence[str]  # those of them that hold no observations
    dim_lengths: Mapping[str, Variable]
    source: Snapshot  # the model as it was written, with its priors on the scales
    overrides: Givens = field(default_factory=dict)  # values that replace the data as read
    # The last nonlinear curve, which is slow to trace. A linear one is quick, and may be large.
    _last_trace: dict[Any, Trace] = field(default_factory=dict, init=False, repr=False)
    _last_curve: dict[Any, Curve] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def parameters(self) -> Layout:
        """The layout of θ."""
        return Layout({name: latent.shape for name, latent in self.latents.items()}, self.axes)

    @cached_property
    def rows(self) -> Layout:
        """The layout of the observations, missing ones included."""
        dims = {
            name: (*self.axes.dims_of(name, x.unit_shape), f"{name}_part")
            for name, x in self.observations.items()
            if x.part_shape
        }
        dims |= {name: (f"{name}_moment",) for name in self.instruments}
        axes = replace(self.axes, dims={**self.axes.dims, **dims}) if dims else self.axes
        return Layout({name: x.shape for name, x in self.observations.items()}, axes)

    @cached_property
    def units(self) -> Layout:
        """The same, but with one entry for all the rows of a choice among classes."""
        return Layout({name: x.unit_shape for name, x in self.observations.items()}, self.axes)

    @cached_property
    def unit_of_row(self) -> Array:
        """The position in `units` of each row. A moment has that of its variable's first."""
        parts = []
        for x, span in zip(self.observations.values(), self.units.slices.values(), strict=True):
            own = np.arange(span.start, span.stop).repeat(math.prod(x.part_shape))
            parts.append(np.full(x.shape, span.start) if x.instruments else own)
        return np.concatenate(parts)

    @cached_property
    def observed(self) -> Array:
        """The observations as one flat vector."""
        return self.rows.join({name: x.by_row for name, x in self.observations.items()})

    @cached_property
    def likelihoods(self) -> dict[str, Likelihood]:
        """Those of the observed variables that are no mean plus noise."""
        return {name: x.likelihood for name, x in self.observations.items() if x.likelihood}

    @cached_property
    def instruments(self) -> dict[str, Instruments]:
        """Those of the observed variables that balance only moments."""
        return {name: x.instruments for name, x in self.observations.items() if x.instruments}

    @cached_property
    def is_moment(self) -> Array:
        """Whether each row is a moment."""
        return self.rows.join({k: k in self.instruments for k in self.observations}) > 0

    def with_instruments(self, changed: Mapping[str, Instruments | None]) -> "Description":
        """Return the description with other instruments, or None, for some observed variables."""
        new = {name: replace(self.observations[name], instruments=x) for name, x in changed.items()}
        return replace(self, observations={**self.observations, **new}) if new else self

    @cached_property
    def uninstrumented(self) -> "Description":
        """The description in which every observation has its own row again."""
        return self.with_instruments(dict.fromkeys(self.instruments))

    def by_observation(self, multipliers: Array) -> Array:
        """Return λ on the rows of `uninstrumented`."""
        parts = self.rows.split(multipliers)
        for name, own in self.instruments.items():
            parts[name] = own.spread(parts[name], self.observations[name].values.shape)
        return self.uninstrumented.rows.join(parts)

    def instrumented_residuals(
        self, name: str, theta: Array, scales: Scales
    ) -> tuple[Array, Array]:
        """Return the centred residuals from φ(θ) that make up the moments, and their stated sds."""
        present, law = self.instruments[name].present, self.uninstrumented.noise_of(name, scales)
        [curve] = self.trace([self.variables[name]], scales)(theta[None])
        residuals = self.observations[name].values.ravel() - law.center - curve
        return residuals[present], law.scale[present]

    @cached_property
    def is_additive(self) -> Array:
        """Whether each row is a mean plus noise."""
        return self.rows.join({k: k not in self.likelihoods for k in self.observations}) > 0

    @cached_property
    def targets(self) -> Array:
        """What E[φ] + E[ξ] must meet: `observed`, or 0 where a likelihood holds the observation."""
        return self.observed * self.is_additive if self.likelihoods else self.observed

    @cached_property
    def weights(self) -> Array:
        """The weight of each row, which is 0 where it is missing."""
        own = {k: x.weights for k, x in self.observations.items() if x.weights is not None}
        weights = self.rows.join(dict.fromkeys(self.observations, 1.0) | own) if own else 1.0
        return np.where(np.isnan(self.observed), 0.0, weights)

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """The free variables, the Deterministics, and the mean of each observed variable."""
        means = {
            name: (x.likelihood.mean if x.likelihood else x.curve) + pt.zeros(x.comparable.shape)
            for name, x in self.observations.items()
        }
        return {**self.free, **self.deterministics, **means}

    @np.errstate(all="ignore")
    def means(self, curve: Array, scales: Scales) -> dict[str, Array]:
        """Return the mean of each observed variable, given φ on every row."""
        means = self.rows.split(np.array(curve))
        for name in self.likelihoods:
            law = self.noise_of(name, scales)
            assert isinstance(law, Expansion)
            mean = law.outcome.mean(means[name].ravel())
            means[name] = mean.reshape(self.observations[name].comparable.shape)
        return means

    @cached_property
    def first_rows(self) -> Array:
        """The first row of each unit."""
        return np.searchsorted(self.unit_of_row, np.arange(self.units.size))

    def rows_of(self, units: Array) -> Array:
        """Return the rows of some units, in their order."""
        if self.units.size == self.rows.size:
            return units
        spans = np.searchsorted(self.unit_of_row, [units, units + 1]).T
        return np.concatenate([np.arange(*span) for span in spans])

    def without(self, rows: Array) -> "Description":
        """Return the description with the observations of these rows missing."""
        lost = np.isin(np.arange(self.units.size), self.unit_of_row[rows])
        observations = {}
        for name, own in self.units.split(lost).items():
            values = self.observations[name].values.copy()
            values[own] = np.nan
            observations[name] = replace(self.observations[name], values=values)
        return replace(self, observations=observations)

    def require_observations(self, subject: str, remedy: str) -> None:
        """Refuse what has no meaning where rows are moments."""
        for name in self.instruments:
            raise ModelError(
                f"{subject} needs a balance for each observation, and '{name}' balances only the "
                f"moments of its instruments. {remedy}"
            )

    def require_additive(self, subject: str, remedy: str) -> None:
        """Refuse what has a meaning only where each row is an observed mean plus noise."""
        self.require_observations(subject, remedy)
        for name in self.likelihoods:
            raise ModelError(
                f"{subject} needs observations that are a mean plus noise, and '{name}' is "
                f"{family_name(self.observations[name].rv)}. {remedy}"
            )

    @property
    def automatic(self) -> list[str]:
        """The observed variables with ``noise="auto"``."""
        return [name for name, x in self.observations.items() if not (x.noise or x.likelihood)]

    @cached_property
    def random_effects(self) -> Array:
        """Whether a scale sets the spread of each entry of θ."""
        scales = {scale.rv for scale in self.scales.values()}
        stretched = {z for z, x in self.spreads.items() if not scales.isdisjoint(sources([x]))}
        return self.parameters.join({k: x.rv in stretched for k, x in self.latents.items()}) > 0

    def givens(self, scales: Scales) -> Givens:
        """Return the values that, with θ, determine every tensor."""
        return self.overrides | {scale.rv: scales[name] for name, scale in self.scales.items()}

    def evaluate(self, tensors: Sequence[Variable], scales: Scales) -> list[Array]:
        """Compute tensors that use at most the shapes of the latents."""
        return evaluate(tensors, self._stand_ins | self.givens(scales))

    def trace(self, tensors: Sequence[Variable], scales: Scales) -> Trace:
        """Return tensors as a function of θ."""
        latents = self.latents.values()
        rvs, shapes = [x.rv for x in latents], [x.shape for x in latents]
        return trace(tensors, rvs, self.givens(scales), shapes=shapes, operators=True)

    def trace_with_scales(self, tensors: Sequence[Variable]) -> Trace:
        """Return tensors as a function of θ followed by the flat scales."""
        parts: list[Latent | Scale] = [*self.latents.values(), *self.scales.values()]
        rvs, shapes = [x.rv for x in parts], [x.shape for x in parts]
        return trace(tensors, rvs, self.overrides, shapes=shapes, operators=True)

    def trace_curve(self, scales: Scales) -> Trace:
        """Return φ, with one entry for each row."""
        key = self._curve_key(scales)
        if (traced := self._last_trace.get(key)) is None:
            traced = self._traced_curve(scales)
            self._last_trace.clear()
            if not traced.is_affine:
                self._last_trace[key] = traced
        return traced

    def _curve_key(self, scales: Scales) -> tuple[bytes, ...]:
        return tuple(np.asarray(scales[name], float).tobytes() for name in self._curve_scales)

    @cached_property
    def _curve_scales(self) -> list[str]:
        """The scales that φ or a prior depends on. Others change only the noise."""
        means = [x.balanced for x in self.observations.values()]
        used = sources([*means, *(x.rv for x in self.latents.values())]) if self.scales else ()
        return [name for name, x in self.scales.items() if x.rv in used]

    def _traced_curve(self, scales: Scales) -> Trace:
        means = [x.balanced for x in self.observations.values()]
        shapes = list(self.rows.shapes.values())
        traced = self.trace(means, scales)
        if traced.shapes == shapes:
            return traced
        for name, found, wanted in zip(self.observations, traced.shapes, shapes, strict=True):
            _check_shapes(name, found, wanted)
        fitted = zip(means, traced.shapes, shapes, strict=True)
        return self.trace(
            [pt.broadcast_to(pt.specify_shape(x, own), shape) for x, own, shape in fitted], scales
        )

    def prior(self, scales: Scales) -> Prior:
        """Return the prior of θ."""
        return join_priors(
            [
                read_prior(x.rv, self._fixed_only(scales, partial(dependence_error, x.owner)))
                for x in self.latents.values()
            ]
        )

    def noise(self, scales: Scales, additive: bool = False) -> Law:
        """Return the law of the noise on every row. A likelihood has none that is `additive`."""
        laws = [
            Exact(np.zeros(math.prod(x.shape)))
            if additive and x.likelihood
            else self.noise_of(name, scales)
            for name, x in self.observations.items()
        ]
        if len(laws) == 1:
            return laws[0]
        spans = self.rows.slices.values()
        return Product([(np.arange(s.start, s.stop), x) for s, x in zip(spans, laws, strict=True)])

    def noise_of(self, name: str, scales: Scales) -> Law:
        """Return the reference law of one observed variable's noise."""
        observation = self.observations[name]
        shape = observation.values.shape
        if likelihood := observation.likelihood:
            fixed_only = self._fixed_only(scales, partial(_dispersion_error, name))
            label = partial(self.axes.label, name)
            return outcome_law(name, likelihood, observation.values, fixed_only, label)
        if observation.noise is None:
            half_width = np.full(observation.values.size, scales[name])
            return interval_noise(-half_width, half_width)
        fixed_only = self._fixed_only(scales, partial(_noise_error, name))
        law = observation.noise(fixed_only, shape, partial(self.axes.label, name, shape))
        return observation.instruments.of_noise(name, law) if observation.instruments else law

    def curve(self, scales: Scales) -> Curve:
        """Return φ in terms. It is NaN on a missing row whose predictors are missing too."""
        labels, required = (self.parameters.label, self.rows.label), ~np.isnan(self.observed)
        key = self._curve_key(scales)
        if (curve := self._last_curve.get(key)) is None:
            prior = self.prior(scales)
            curve = split_curve(self.trace_curve(scales), prior, *labels, required)
            self._last_curve.clear()
            if curve.factors:
                self._last_curve[key] = curve
        return curve

    def problem(
        self, scales: Scales, noise_weight: float = 1.0, curve: Curve | None = None
    ) -> Problem:
        """Return the problem at these scales. Pass their `curve` to save tracing it again."""
        curve = self.curve(scales) if curve is None else curve
        weights = noise_weight * self.weights
        noise = _with_dark_counts(self.noise(scales), curve)
        design = curve.linear.design
        if isinstance(design, Operator) and design.stored is None and noise.groups:
            require_factors(design, "Correlated noise")
        return Problem(curve, self.targets, noise, weights, self.rows.label)

    def _fixed_only(
        self, scales: Scales, refusal: Callable[[str], ModelError]
    ) -> Callable[[Sequence[Any]], list[Array]]:
        """Return an evaluator that refuses tensors which depend on θ."""

        def checked(tensors: Sequence[Any]) -> list[Array]:
            symbolic = [x for x in tensors if isinstance(x, Variable)]
            if not sources(symbolic, self._stand_ins).isdisjoint(self._stand_ins):
                raise refusal(owners(symbolic, self.latents.values()))
            return self.evaluate(tensors, scales)

        return checked

    @cached_property
    def _stand_ins(self) -> Givens:
        return {x.rv: np.ones(x.shape) for x in self.latents.values()}


def _with_dark_counts(noise: Law, curve: Curve) -> Law:
    """Let a Poisson mean with no link vanish, if the curve cannot be negative."""
    laws = [law for _, law in expansions(noise)]
    if not any(type(x.outcome) is LinklessCounts for x in laws) or not curve.is_never_negative:
        return noise
    dark = [
        Expansion(DarkCounts(x.outcome.y)) if type(x.outcome) is LinklessCounts else x for x in laws
    ]
    return with_expansions(noise, dark)


def _noise_error(name: str, parameters: str) -> ModelError:
    return ModelError(
        f"The noise of '{name}' depends on the parameter {parameters}, but must be known before "
        "the parameters are. Write relative errors from the data: noise=0.05 * abs(observed). If "
        "the variable only sets a spread and you gave `scales`, add it to them."
    )


def _dispersion_error(name: str, parameters: str) -> ModelError:
    return ModelError(
        f"The dispersion, cutpoints or limits of '{name}' depend on the parameter {parameters}, "
        "which also moves its mean. Give them variables of their own, as in pm.Gamma(name, alpha, "
        "alpha / mean) or pm.NegativeBinomial(name, mu=mean, alpha=alpha). If you gave `scales`, "
        "add those variables to them."
    )


def _check_shapes(name: str, mean: Shape, observed: Shape) -> None:
    pairs = zip(mean[::-1], observed[::-1], strict=False)
    if len(mean) > len(observed) or any(own not in (1, wanted) for own, wanted in pairs):
        raise ModelError(
            f"The mean of '{name}' has shape {mean}, but its observations have shape {observed}. "
            "Give both the same shape; after pm.set_data, update the observations too."
        )
