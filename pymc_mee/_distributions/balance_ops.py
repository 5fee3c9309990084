"""The random variables behind `Balance`, one for each kind of noise, and their densities."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point, support_point
from pymc.distributions.shape_utils import (
    _change_dist_size,
    change_dist_size,
    implicit_size_from_params,
    rv_size_is_none,
)
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import normalize_rng_param
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.utils import normalize_size_param

from pymc_mee._distributions.missing import differentiable
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._utils.errors import ModelError

_WHOLE = 1e-9  # the rounding that subtracting the mean may leave on a count


class InstrumentedMean(OpFromGraph):
    """A mean, unchanged, that carries its instruments through every copy of the model."""

    @classmethod
    def of(cls, mu: TensorVariable, instruments: TensorVariable) -> TensorVariable:
        inputs = [mu.type(), instruments.type()]
        return cls(inputs, [inputs[0].copy()], inline=True, on_unused_input="ignore")(
            mu, instruments
        )


def split_instruments(mu: Any) -> tuple[Any, Any]:
    """Return a Balance's mean by itself, and its instruments or None."""
    inner = mu
    while isinstance(inner.owner_op, DimShuffle):
        [inner] = inner.owner.inputs
    if isinstance(inner.owner_op, InstrumentedMean):
        return inner.owner.inputs[0], inner.owner.inputs[1]
    return mu, None


def _refuse_instruments(mu: Any) -> None:
    if split_instruments(mu)[1] is not None:
        raise ModelError(
            "A Balance with instruments states only moments, and so has no logp. Use pymc_mee.fit, "
            "or for a posterior model the endogenous variables too."
        )


class BalanceRV(SymbolicRandomVariable):
    """`mu` plus noise."""

    name = "balance"
    _print_name = ("Balance", "\\operatorname{Balance}")


class IntervalBalanceRV(BalanceRV):
    """Noise between `lower` and `upper`. Where it has no density, draws take the finite end."""

    extended_signature = "[rng],[size],(),(),()->[rng],()"

    @classmethod
    def rv_op(cls, *parameters: Any, size: Any = None, rng: Any = None) -> TensorVariable:
        parameters = tuple(map(pt.as_tensor, parameters))
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(*parameters, ndims_params=cls.ndims_params)
        mu, lower, upper = inputs = [x.type() for x in parameters]
        next_rng, u = pt.random.uniform(size=size, rng=rng, return_next_rng=True)
        draws = mu + _finite_end(lower, upper) + u * _finite_width(lower, upper)
        return cls(inputs=[rng, size, *inputs], outputs=[next_rng, draws])(rng, size, *parameters)


class AutoBalanceRV(IntervalBalanceRV):
    """Noise whose width is yet to be chosen. Its bounds are zero, so draws are `mu` alone."""


class LawBalanceRV(BalanceRV):
    """Noise that follows an unnamed distribution, which sets the size."""

    @classmethod
    def rv_op(cls, mu: Any, noise: TensorVariable, *, size: Any = None) -> TensorVariable:
        mu, size, core = pt.as_tensor(mu), normalize_size_param(size), noise.owner.op.ndim_supp
        if rv_size_is_none(size):
            shape = tuple(pt.broadcast_shape(mu, noise))
            size = shape[: len(shape) - core]
        noise = change_dist_size(noise, size)
        inputs = [mu.type(), noise.type()]
        draws = pt.add(*inputs).astype("floatX")
        return cls(inputs=inputs, outputs=[draws], ndim_supp=core)(mu, noise)


def _finite_end(lower: Any, upper: Any) -> TensorVariable:
    return pt.switch(pt.isinf(lower), upper, lower)


def _finite_width(lower: Any, upper: Any) -> TensorVariable:
    return pt.switch(pt.isinf(upper - lower), 0.0, upper - lower)


@_change_dist_size.register(LawBalanceRV)
def _resize(op: Any, rv: Any, new_size: Any, expand: bool = False) -> TensorVariable:
    batch = tuple(rv.shape)[: rv.ndim - op.ndim_supp] if expand else ()
    return LawBalanceRV.rv_op(*rv.owner.inputs, size=(*new_size, *batch))


@_support_point.register(IntervalBalanceRV)
def _interval_support_point(op: Any, rv: Any, *inputs: Any) -> TensorVariable:
    _, size, mu, lower, upper = inputs
    return pt.full(size, mu + _finite_end(lower, upper) + 0.5 * _finite_width(lower, upper))


@_support_point.register(LawBalanceRV)
def _law_support_point(op: Any, rv: Any, mu: Any, noise: Any) -> TensorVariable:
    return mu + support_point(noise)


def missing_density(rv_op: Any, lower: Any, upper: Any) -> str | None:
    """Return, in words, the kind of noise that leaves an interval balance without a density."""
    if isinstance(rv_op, AutoBalanceRV):
        return 'noise="auto"'
    [width] = evaluate([upper - lower])
    if np.isinf(width).any():
        return "one-sided noise (an inequality)"
    return "exact noise (zero width)" if (width == 0).any() else None


@_logprob.register(IntervalBalanceRV)
def _interval_logp(op: Any, values: Any, *inputs: Any, **kwargs: Any) -> TensorVariable:
    [value], (_, _, mu, lower, upper) = values, inputs
    _refuse_instruments(mu)
    if kind := missing_density(op, lower, upper):
        name = f" '{value.name}'" if value.name else ""
        raise ModelError(
            f"The Balance{name} has {kind}, and so has no logp. Use pymc_mee.fit, or give it a "
            "positive, finite width."
        )
    inside = (value >= mu + lower) & (value <= mu + upper)
    return pt.switch(pt.isnan(value), 0.0, pt.switch(inside, -pt.log(upper - lower), -np.inf))


@_logprob.register(LawBalanceRV)
def _law_logp(op: Any, values: Any, mu: Any, noise: Any, **kwargs: Any) -> TensorVariable:
    _refuse_instruments(mu)
    [value], mu = values, differentiable(mu)
    missing = pt.isnan(value)
    # A stand-in for each missing residual keeps the gradient finite.
    residual = pt.switch(missing, support_point(noise), pt.switch(missing, 0.0, value) - mu)
    if isinstance(noise.owner.op, pm.MvNormal):
        # The marginal: missing entries become independent, with a density of 1 at their mean.
        mean, cov = noise.owner.op.dist_params(noise.owner)
        apart = missing[..., None] | missing[..., None, :]
        cov = pt.switch(apart, pt.eye(cov.shape[-1]) / (2 * np.pi), cov)
        return pm.logp(pm.MvNormal.dist(mean, cov), residual)
    if noise.dtype.startswith("float"):
        logp = pm.logp(noise, residual)
    else:
        count = pt.round(residual)
        whole = (abs(residual - count) < _WHOLE).all(axis=tuple(range(-op.ndim_supp, 0)))
        logp = pt.switch(whole, pm.logp(noise, count.astype(noise.dtype)), -np.inf)
    return pt.switch(missing.any(axis=tuple(range(-op.ndim_supp, 0))), 0.0, logp)
