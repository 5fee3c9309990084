"""The fitted densities as variables of a PyMC model."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.type import DenseTensorType

from pymc_mee._distributions.families import family_of
from pymc_mee._distributions.max_ent import FittedMaxEnt, MaxEnt, MaxEntRV
from pymc_mee._distributions.max_ent_noise import MaxEntNoise, MaxEntNoiseRV
from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.ops.curve_graph import CurveGraph
from pymc_mee._graphs.ops.density import FittedDensity
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._model.families import split_likelihood
from pymc_mee._model.latents import Latent
from pymc_mee._model.read import PRIOR_TILT
from pymc_mee._results.export.tilt import PriorTilt
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array


def tilted_model(estimation: Estimation) -> pm.Model:
    """Return a new model whose logp is log P* + log Q*."""
    description = estimation.description
    description.require_additive(
        "Fit.model", "Build on the fit with `as_prior`, or draw with `sample`."
    )
    named = {**description.free, **description.deterministics}
    with pm.Model(model=None) as model:
        builder = _ModelBuilder(
            estimation, model, [*named, *description.observations, *description.data]
        )
        builder.add_dims(description.dim_lengths)
        builder.add_data()
        builder.add_parameters()
        builder.add_deterministics(named)
        for name in description.observations:
            builder.add_prediction(name)
    return model


def add_prior(estimation: Estimation) -> dict[str, Variable]:
    """Add P* to the enclosing model, and return the free variables that it covers."""
    model = pm.Model.get_context(error_if_none=False)
    if model is None:
        raise ModelError("There is no model to add to. Call `as_prior` inside `with pm.Model():`.")
    description = estimation.description
    free = {name: x for name, x in description.free.items() if name not in description.scales}
    dims = [dim for name in free for dim in description.axes.dims.get(name, ()) if dim]
    builder = _ModelBuilder(estimation, model, [*free])
    builder.refuse_clashes(free, dims)
    builder.add_dims(dims)
    builder.add_parameters(conjugates=True)
    builder.add_deterministics(free)
    builder.mark_parts(free)
    return {name: builder.added[name] for name in free}


def _is_on_box(rv: Variable) -> bool:
    return family_of(rv).is_box or isinstance(rv.owner.op, MaxEntRV)


@np.errstate(divide="ignore")
def _conjugate(rv: Variable, eta: Array) -> Variable | None:
    """Return the law of `rv`, whose parameters are constants, times exp(−η·s), if PyMC has it."""
    if (conjugate := family_of(rv).conjugate) is None:
        return None
    tilted, arguments = conjugate
    parameters = evaluate(rv.owner.op.dist_params(rv.owner))
    return tilted.dist(**arguments(eta, *parameters), shape=eta.shape)


class _ModelBuilder:
    """Adds the parts of a fit to `model`, which must be the enclosing one."""

    def __init__(self, estimation: Estimation, model: pm.Model, reserved: Collection[str]) -> None:
        self.description, self.solution = estimation.description, estimation.solution
        self.scales, self.model, self.reserved = estimation.scales, model, reserved
        self.tilt = PriorTilt(estimation)
        self.added: dict[str, Variable] = {}  # the user's names
        self.copies: dict[Variable, Variable] = {}  # the description's tensors -> the model's

    def refuse_clashes(self, names: Collection[str], dims: Collection[str]) -> None:
        taken = [name for name in names if self._is_taken(name)]
        taken += [dim for dim in dims if self.model.named_vars.tree_contains(dim)]
        if taken:
            raise ModelError(
                f"The model already uses the name '{taken[0]}', which the fit needs. Rename it, or "
                'call `as_prior` in a named submodel: `with pm.Model("earlier"):`.'
            )
        for dim in self.model.coords.keys() & dims:
            [length] = self.description.evaluate([self.model.dim_lengths[dim]], self.scales)
            same_coords = self.model.coords[dim] == self.description.axes.coords[dim]
            if not same_coords or length != self._length(dim):
                raise ModelError(
                    f"The model's dim '{dim}' has other coords than the fit's. Give it the same "
                    "coords, or another name."
                )

    def add_dims(self, dims: Collection[str]) -> None:
        for dim in dims:
            if dim not in self.model.coords:
                coords = self.description.axes.coords[dim]
                self.model.add_coord(dim, coords, length=self._length(dim))

    def add_data(self) -> None:
        for name in self.description.constant_data:
            data = self.description.data[name]
            if isinstance(data.type, DenseTensorType):
                [values] = self.description.evaluate([data], self.scales)
                self.copies[data] = pt.constant(values.astype(data.dtype), name=name)
                self.model.register_data_var(self.copies[data], dims=self._dims(name))

    def add_parameters(self, conjugates: bool = False) -> None:
        """Add the latents: those on boxes as one `MaxEnt`, the rest with a Potential.

        With `conjugates`, a latent whose tilt is a PyMC distribution is added as that.
        """
        latents = self.description.latents
        on_boxes = [name for name, x in latents.items() if _is_on_box(x.rv)]
        if boxed := self.tilt.separable(on_boxes):
            self._add_max_ent(boxed)
        slopes, curved = map(
            self.description.parameters.split, (self.tilt.slope, self.tilt.in_factor)
        )
        kept = {}
        for name in (name for name in latents if name not in boxed):
            rv = self.tilt.fresh(latents[name].rv)
            tilted = _conjugate(rv, slopes[name]) if conjugates and not curved[name].any() else None
            if tilted is None:
                kept[name] = rv
            self._add_latent(name, rv if tilted is None else tilted)
        if kept:
            pm.Potential(self._unused(PRIOR_TILT), self.tilt.log_ratio(kept))

    def add_deterministics(self, tensors: Mapping[str, Variable]) -> None:
        """Add whichever of `tensors` are not yet there, each built on those before it."""
        pending = {name: x for name, x in tensors.items() if name not in self.added}
        depth = {name: sum(1 for _ in ancestors([x])) for name, x in pending.items()}
        for name in sorted(pending, key=depth.__getitem__):
            self._name(name, pending[name], self.tilt.freeze(pending[name], self.copies))

    def mark_parts(self, names: Collection[str]) -> None:
        """Tag the variables that became Deterministics, so that a refit reports them by name."""
        for name in names:
            self.added[name].tag.is_parameter = True

    def add_prediction(self, name: str) -> None:
        """Add an observed variable's noise, and under its own name the mean plus that noise."""
        observation, span = self.description.observations[name], self.description.rows.slices[name]
        shape, dims = observation.values.shape, self._dims(name)
        law = self.solution.problem.noise.take(np.arange(span.start, span.stop))
        eta, center, lower, upper, interval = (
            np.array(array).reshape(shape)
            for array in (
                self.solution.noise_tilt[span],
                law.center,
                law.lower,
                law.upper,
                law.is_interval,
            )
        )
        own = self._unused(f"{name}_noise")
        if not law.scale.any():
            noise = pt.constant(center)
        elif interval.all():
            noise = MaxEntNoise(own, eta, lower, upper, shape=shape, dims=dims)
        elif (law.is_interval | (law.scale == 0)).all():
            part = MaxEntNoise(own, eta[interval], lower[interval], upper[interval])
            noise = pt.constant(center)[np.nonzero(interval)].set(part)
        else:
            _, reference = split_likelihood(observation.rv, np.isnan(observation.values))
            reference = self.tilt.fresh(reference)
            size = shape[: len(shape) - reference.owner.op.ndim_supp]
            noise = self.model.register_rv(change_dist_size(reference, size), own, dims=dims)
            log_ratio = -(eta * (noise - center)).sum() - law.tilt(eta.ravel()).log_mgf.sum()
            pm.Potential(self._unused(f"{name}_noise_tilt"), log_ratio)
        pm.Deterministic(name, self.tilt.freeze(observation.curve, self.copies) + noise, dims=dims)

    def _add_max_ent(self, names: list[str]) -> None:
        latents = {name: self.description.latents[name] for name in names}
        entries = np.flatnonzero(self.tilt.entries(names))
        boxes = [self._box(x) for x in latents.values()]
        earlier, lower, upper = map(np.concatenate, zip(*boxes, strict=True))
        stops = np.cumsum([len(box[0]) for box in boxes]).tolist()

        def split(theta: Variable) -> dict[str, Variable]:
            spans = zip(latents.items(), [0, *stops], stops, strict=False)
            return {name: theta[start:stop].reshape(x.shape) for (name, x), start, stop in spans}

        is_whole = len(names) == 1 and self._is_free(names[0]) and latents[names[0]].rv.ndim == 1
        name = names[0] if is_whole else self._unused("max_ent")
        keywords = {"shape": lower.shape, "dims": self._dims(name) if is_whole else None}
        if self.tilt.in_factor[entries].any():
            theta = pt.tensor(dtype="float64", shape=lower.shape)
            parts = split(theta)
            log_ratio = self.tilt.log_ratio(parts)
            for (key, x), (_, low, high) in zip(latents.items(), boxes, strict=True):
                if not isinstance(x.rv.owner.op, pm.Uniform):
                    prior = pm.logp(self.tilt.fresh(x.rv), parts[key], warn_rvs=False)
                    log_ratio += prior.sum() + np.log(high - low).sum()
            energy = CurveGraph.of(-log_ratio[None], theta)
            one, low, high = (pt.constant(x, dtype="float64") for x in (np.ones(1), lower, upper))
            density = FittedDensity(energy, one, low, high, self.solution.ensemble, entries)
            joint = FittedMaxEnt(name, density, **keywords)
        else:
            slope = earlier + self.tilt.slope[entries]
            joint = MaxEnt(name, lambda x: x, slope, lower, upper, **keywords)

        if is_whole:
            self.added[name] = self.copies[latents[name].rv] = joint
            return
        for name, value in split(joint).items():
            if self._is_free(name):
                self._name(name, latents[name].rv, value)
            else:
                self.copies[latents[name].rv] = value

    def _add_latent(self, name: str, rv: Variable) -> None:
        latent = self.description.latents[name]
        self.copies[latent.rv] = rv
        if self._is_free(name):
            self.added[name] = self.model.register_rv(rv, name, dims=self._dims(name))
        else:
            self.model.register_rv(rv, self._unused(f"{latent.owner}_raw"))

    def _box(self, latent: Latent) -> list[Array]:
        """Return the flat tilt that a prior already has, and its two ends."""
        op = latent.rv.owner.op
        *eta, lower, upper = op.dist_params(latent.rv.owner)[:3]
        parts = [eta[0] if isinstance(op, MaxEntNoiseRV) else 0.0, lower, upper]
        values = self.description.evaluate(parts, self.scales)
        return [np.broadcast_to(x, latent.shape).astype(float).ravel() for x in values]

    def _name(self, name: str, tensor: Variable, copy: Variable) -> None:
        self.added[name] = self.copies[tensor] = pm.Deterministic(name, copy, dims=self._dims(name))

    def _is_free(self, latent: str) -> bool:
        return self.description.free.get(latent) is self.description.latents[latent].rv

    def _dims(self, name: str) -> Any:
        return self.description.axes.dims.get(name)

    def _length(self, dim: str) -> int:
        return int(self.description.evaluate([self.description.dim_lengths[dim]], self.scales)[0])

    def _is_taken(self, name: str) -> bool:
        full = self.model.name_for(name)
        return bool(self.model.named_vars.tree_contains(full)) or full in self.model.coords

    def _unused(self, name: str) -> str:
        """Return a name for a variable of our own, numbered if the user has the plain one."""
        candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        return next(x for x in candidates if x not in self.reserved and not self._is_taken(x))
