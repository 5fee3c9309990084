"""Rewriting dependent priors as functions of independent latent variables."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.timeseries import RandomWalkRV
from pytensor.compile.ops import view_op
from pytensor.graph.basic import Variable
from pytensor.scalar import Neg
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable

from pymc_mee._distributions.closed_forms import as_mv_normal
from pymc_mee._distributions.families import family_of
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._graphs.traversal import is_elementwise, rebuild, sources
from pymc_mee._model.snapshot import Snapshot
from pymc_mee._model.support import Givens
from pymc_mee._model.uniform_bounds import center_and_radius
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.errors import ModelError


@dataclass(frozen=True)
class Latent:
    """An independent random variable behind the free variable `owner`, often that one itself."""

    owner: str
    rv: Variable
    shape: Shape


def _underlying(variable: Variable) -> Variable:
    """Look through added and transposed axes, as `pymc.dims` puts on a draw."""
    while variable.owner and isinstance(variable.owner.op, DimShuffle):
        [variable] = variable.owner.inputs
    return variable


def owners(tensors: Sequence[Variable], latents: Iterable[Latent]) -> str:
    """List the free variables that `tensors` depend on, for a message."""
    names = {latent.rv: f"'{latent.owner}'" for latent in latents}
    found = sources(tensors, names)
    return ", ".join(dict.fromkeys(name for rv, name in names.items() if rv in found))


def dependence_error(name: str, parents: str) -> ModelError:
    """Return the refusal of a prior that cannot be separated from its parents."""
    return ModelError(
        f"The prior of '{name}' depends on {parents} other than by a location or a scale. Give it "
        f"fixed parameters, or write '{name}' as a pm.Deterministic of independent variables."
    )


def has_scale_about_zero(rv: Variable, givens: Givens) -> bool:
    """Whether a multiple of `rv` is of the same family, with only its scale changed."""
    family = family_of(rv)
    if family.scale is None or family.location is None:
        return family.scale is not None
    return not evaluate([rv.owner.op.dist_params(rv.owner)[family.location]], givens)[0].any()


class Separation:
    """A snapshot in which every free variable is a function of independent latents.

    Observed variables that feed other variables are replaced by their values.
    """

    def __init__(self, snapshot: Snapshot, scale_names: Collection[str] | None = None) -> None:
        self._scale_names = scale_names  # None if they are yet to be found
        self.latents: dict[Variable, Latent] = {}
        self.spreads: dict[Variable, Variable] = {}  # a spread -> the latent that it multiplies
        self.stand_ins: Givens = {}  # a value for each latent, good for finding shapes
        self._owners = {_underlying(rv): name for name, rv in snapshot.free.items()}
        self._values = {rv: snapshot.values[name] for name, rv in snapshot.observed.items()}
        self._likelihoods: dict[Variable, Variable] = {}
        copies = rebuild(snapshot.tensors, self._replace)
        self.snapshot = snapshot.map(copies.__getitem__)
        self.snapshot.observed.update(
            {name: self._likelihoods[rv] for name, rv in snapshot.observed.items()}
        )

    def _replace(self, old: Variable, new: Variable) -> Variable:
        if old in self._values:
            self._likelihoods[old] = new
            return pt.as_tensor(self._values[old]).astype(old.dtype)
        if old in self._owners:
            return self._separate(self._owners[old], new)
        return new

    def _separate(self, name: str, rv: Variable) -> Variable:
        """Return a tensor with the law of `rv`, built on latents that it records."""
        rv = as_mv_normal(rv) if self._varies(*rv.owner.inputs) else rv
        node, shape = rv.owner, self._shape(rv)
        if isinstance(node.op, RandomWalkRV) and node.op.ndim_supp == 1:
            start, steps = (self._separate(name, part) for part in node.inputs[:2])
            return pt.moveaxis(pt.concatenate([start, steps]).cumsum(axis=0), 0, -1)
        if isinstance(node.op, ZeroSumNormalRV):
            value = self._scaled(name, pm.Normal.dist(shape=shape), shape, node.inputs[2])
            for axis in range(node.op.ndim_supp):
                value = value - value.mean(axis=-1 - axis, keepdims=True)
            return value
        if not self._varies(*node.inputs):
            if hasattr(node.op, "as_independent"):  # a `MaxEnt`, whose module is slow to import
                rv = node.op.as_independent(rv, shape)
            return self._record(name, rv, shape)

        parameters = list(node.op.dist_params(node)) if _has_parameters(rv) else []
        family = family_of(rv)
        location, scale = family.location, family.scale
        if location is not None or scale is not None:
            standard = parameters.copy()
            spread = one = pt.constant(1.0, dtype=rv.dtype)
            if scale is not None:
                spread, standard[scale] = parameters[scale], one
            if location is not None:
                standard[location] = pt.constant(0.0, dtype=rv.dtype)
            unit = _with_parameters(rv, standard, shape)
            value = self._scaled(name, unit, shape, spread)
            return value if location is None else parameters[location] + value
        if isinstance(node.op, pm.LogNormal):
            return pt.exp(self._separate(name, pm.Normal.dist(*parameters, shape=shape)))
        if isinstance(node.op, pm.MvNormal):
            mean, covariance = parameters
            unit = self._record(name, pm.Normal.dist(shape=shape), shape)
            root = self._spread(pt.linalg.cholesky(covariance), unit)
            return mean + (root @ unit[..., None])[..., 0]
        if isinstance(node.op, pm.TruncatedNormal):
            mu, sigma, lower, upper = parameters
            if not self._varies(mu, lower, upper):
                sigma = view_op(sigma)
                rv = _with_parameters(rv, [mu, sigma, lower, upper], shape)
                self.spreads[sigma] = rv
                return self._record(name, rv, shape)
        if isinstance(node.op, pm.Uniform):
            lower, upper = parameters
            center, radius, own_terms = center_and_radius(lower, upper, self.stand_ins)
            if self._may_hold_scale(own_terms) or _are_opposite(lower, upper):
                unit = pm.Uniform.dist(-1.0, 1.0, shape=shape)
                return center + self._scaled(name, unit, shape, radius)
        if isinstance(node.op, pm.Uniform | pm.Beta | pm.Triangular):
            unit = self._record(name, pm.Uniform.dist(0.0, 1.0, shape=shape), shape)
            return pm.icdf(rv, unit, warn_rvs=False)
        raise dependence_error(name, owners(node.inputs, self.latents.values()))

    def _scaled(self, name: str, unit: Variable, shape: Shape, scale: Variable) -> Variable:
        if self._varies(*unit.owner.inputs):
            raise dependence_error(name, owners(unit.owner.inputs, self.latents.values()))
        return self._spread(scale, unit) * self._record(name, unit, shape)

    def _spread(self, scale: Variable, latent: Variable) -> Variable:
        marked = view_op(scale)  # tells this use of the scale from its others
        self.spreads[marked] = latent
        return marked

    def _record(self, name: str, rv: Variable, shape: Shape) -> Variable:
        rv.name = name
        self.latents[rv] = Latent(name, rv, shape)
        self.stand_ins[rv] = np.ones(shape, rv.dtype)
        return rv

    def _may_hold_scale(self, tensors: list[Variable]) -> bool:
        names = {self.latents[rv].owner for rv in sources(tensors, self.latents) & {*self.latents}}
        return bool(names if self._scale_names is None else names.intersection(self._scale_names))

    def _varies(self, *tensors: Variable) -> bool:
        return not sources(tensors, self.latents).isdisjoint(self.latents)

    def _shape(self, rv: Variable) -> Shape:
        if None not in rv.type.shape:
            return rv.type.shape
        return tuple(map(int, evaluate([rv.shape], self.stand_ins)[0]))


def _are_opposite(lower: Variable, upper: Variable) -> bool:
    """Whether bounds are written (−s, s). Saved fits have those scaled even if s is no scale."""
    node = _underlying(lower).owner
    return bool(node) and is_elementwise(node, Neg) and node.inputs[0] is _underlying(upper)


def _has_parameters(rv: Variable) -> bool:
    op = rv.owner.op
    return isinstance(op, RandomVariable) or bool(getattr(op, "extended_signature", None))


def _with_parameters(rv: Variable, parameters: list[Variable], shape: Shape) -> Variable:
    """Return a new variable of the same family."""
    op = rv.owner.op
    if isinstance(op, RandomVariable):
        rng = pt.random.shared_rng(seed=0)
        return op.make_node(rng, pt.constant(shape, dtype="int64"), *parameters).default_output()
    return op.rv_op(*parameters, size=shape)
