"""P* as graphs: in closed form where φ is affine, and otherwise through the solver's integrals."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_mee._graphs.ops.affinity import is_affine
from pymc_mee._graphs.ops.arguments import (
    read_bounds,
    read_multipliers,
    read_phi,
    require,
    require_length,
)
from pymc_mee._graphs.ops.curve_graph import CurveGraph
from pymc_mee._graphs.ops.draws import DrawOp, FittedDrawOp
from pymc_mee._graphs.ops.integrals import Mean, ParameterMean, Tilt, log_mean_weight
from pymc_mee._graphs.ops.interval import TiltedInterval
from pymc_mee._numerics.solver import Ensemble
from pymc_mee._utils.typing import Array

type Rebuild = Callable[..., "Density"]  # from `Tilt.parameters` to a density


class Density(Tilt, ABC):
    """P*. The leading axes of λ and of the bounds are batch axes."""

    @property
    def family(self) -> Rebuild:
        """Rebuild this density from other parameters, without holding on to its own."""
        return partial(_rebuild, type(self), self.phi.graph)

    @abstractmethod
    def log_normalizer(self) -> TensorVariable:
        """Return log ∫ exp(−λ·φ) dθ."""

    @abstractmethod
    def fitted(self) -> TensorVariable:
        """Return E[φ]."""

    @abstractmethod
    def mean(self) -> TensorVariable:
        """Return E[θ]."""

    @abstractmethod
    def draw(self, uniform: TensorVariable) -> TensorVariable:
        """Turn uniform numbers ``(..., n)`` into as many independent draws."""

    def logp(self, theta: TensorVariable) -> TensorVariable:
        inside = ((theta >= self.lower) & (theta <= self.upper)).all(axis=-1)
        return pt.where(inside, -self._energy(theta) - self.log_normalizer(), -np.inf)

    def _phi_at(self, theta: TensorVariable) -> TensorVariable:
        return _over_batches(self.phi, theta)

    def _energy(self, theta: TensorVariable) -> TensorVariable:
        return (self.lam * self._phi_at(theta)).sum(axis=-1)

    def _log_volume(self) -> TensorVariable:
        return pt.log(self.upper - self.lower).sum(axis=-1)


class AffineDensity(Density):
    """Independent parameters, each tilted by its entry of η = (∂φ/∂θ)ᵀλ."""

    @cached_property
    def marginals(self) -> TiltedInterval:
        # The slope is the same everywhere, so any θ will do.
        theta = pt.zeros(self.lower.shape[-1:], dtype="float64")
        matching = pt.eq(self.lam.shape[-1], self.phi(theta).shape[0])
        lam = require(self.lam, matching, "`lam` needs one entry for each value of `phi`")
        eta = _over_batches(lambda cotangent: self.phi.pullback(theta, cotangent)[0], lam)
        return TiltedInterval(eta, self.lower, self.upper)

    def log_normalizer(self) -> TensorVariable:
        return self.marginals.log_mass().sum(axis=-1) - self._energy(self.marginals.anchor)

    def fitted(self) -> TensorVariable:
        return self._phi_at(self.mean())

    def mean(self) -> TensorVariable:
        return self.marginals.mean()

    def draw(self, uniform: TensorVariable) -> TensorVariable:
        return self.marginals.icdf(uniform)

    def logp(self, theta: TensorVariable) -> TensorVariable:
        return self.marginals.logp(theta).sum(axis=-1)


class IntegratedDensity(Density):
    """Any φ. The solver chooses between closed forms, cubature and particles on each call."""

    def _each(self, integral: Callable[[Tilt], TensorVariable]) -> TensorVariable:
        batches = (self.lam, self.lower, self.upper)
        return _over_batches(lambda *cores: integral(Tilt(self.phi, *cores)), *batches)

    def log_normalizer(self) -> TensorVariable:
        return self._each(log_mean_weight) + self._log_volume()

    def fitted(self) -> TensorVariable:
        return self._each(lambda tilt: Mean.under(tilt, [self.phi], tilt.lam))

    def mean(self) -> TensorVariable:
        return self._each(lambda tilt: ParameterMean.under(tilt, [], tilt.lower))

    def draw(self, uniform: TensorVariable) -> TensorVariable:
        return DrawOp.under(self, [], uniform)


@dataclass(frozen=True)
class FittedDensity(IntegratedDensity):
    """The part of a solved P* on some of its parameters, which needs no further integral.

    Its φ is already scaled so that exp(−λ·φ) has a mean of 1 over the box.
    """

    ensemble: Ensemble
    entries: Array  # its parameters' indices in the ensemble

    @property
    def family(self) -> Rebuild:
        return partial(_rebuild, type(self), self.phi.graph, known=(self.ensemble, self.entries))

    def log_normalizer(self) -> TensorVariable:
        return self._log_volume()

    def mean(self) -> TensorVariable:
        return pt.constant(self.ensemble.mean[self.entries])

    def draw(self, uniform: TensorVariable) -> TensorVariable:
        return FittedDrawOp(self.ensemble, self.entries)(uniform)


def read_box(
    phi: Callable, lower: Any, upper: Any, n_parameters: Any = 1
) -> tuple[CurveGraph, TensorVariable, TensorVariable]:
    """Return φ and its box from a user's arguments. Scalar bounds stand for `n_parameters`."""
    lower, upper = read_bounds(lower, upper)
    if lower.ndim == upper.ndim == 0:
        lower = pt.broadcast_to(lower, (n_parameters,))
    if lower.type.shape != upper.type.shape:
        lower, upper = pt.broadcast_arrays(lower, upper)
    return read_phi(phi, lower.type.shape[-1]), lower, upper


def read_density(phi: Callable, lam: Any, lower: Any, upper: Any, n_parameters: Any = 1) -> Density:
    """Return P* from a user's arguments."""
    lam = pt.atleast_1d(read_multipliers(lam))
    curve, lower, upper = read_box(phi, lower, upper, n_parameters)
    require_length("lam", lam.type.shape[-1], curve.length)
    return density_of(curve, lam, lower, upper)


def density_of(phi: CurveGraph, *vectors: TensorVariable) -> Density:
    """Return P* for φ, λ and the bounds, in closed form if it can be."""
    return (AffineDensity if is_affine(phi.graph) else IntegratedDensity)(phi, *vectors)


def _rebuild(
    kind: type[Density], graph: FrozenFunctionGraph, *parameters: TensorVariable, known: tuple = ()
) -> Density:
    return kind(CurveGraph(graph, parameters[3:]), *parameters[:3], *known)


def _over_batches(function: Callable, *vectors: TensorVariable) -> TensorVariable:
    """Apply a function of vectors along the last axis of each argument."""
    cores = [x if x.ndim == 1 else x.type.clone(shape=x.type.shape[-1:])() for x in vectors]
    batched = {core: x for core, x in zip(cores, vectors, strict=True) if core is not x}
    return vectorize_graph(function(*cores), batched) if batched else function(*cores)
