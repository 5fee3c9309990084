"""Linear tilts that stay within a PyMC family, and so need no Potential."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from scipy.special import expit, logit, softmax

from pymc_mee._distributions.points import Points, PointsRV
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._utils.typing import Array

type Arguments = dict[str, Any]


def _normal(eta: Array, mu: Array, sigma: Array, *ends: Array) -> Arguments:
    limits = zip(("lower", "upper"), ends, strict=False)
    finite = {name: end for name, end in limits if np.isfinite(end).any()}
    return {"mu": mu - eta * sigma**2, "sigma": sigma, **finite}


def _two_rates(eta: Array, mu: Array, left: Array, right: Array) -> Arguments:
    left, right = left - eta, right + eta
    return {"mu": mu, "b": np.sqrt(left * right), "kappa": np.sqrt(right / left)}


def _shares(p: Array, energy: Array) -> Array:
    return softmax(np.log(p) - energy, axis=-1)


# A family, that of its tilts, and their arguments from η and the parameters of its Op.
_CONJUGATES: tuple[tuple[type, Any, Callable[..., Arguments]], ...] = (
    (pm.Normal, pm.Normal, _normal),
    (pm.TruncatedNormal, pm.TruncatedNormal, _normal),
    (pm.HalfNormal, pm.TruncatedNormal, lambda eta, mu, sigma: _normal(eta, mu, sigma, mu)),
    (
        pm.MvNormal,
        pm.MvNormal,
        lambda eta, m, c: {"mu": m - (c @ eta[..., None])[..., 0], "cov": c},
    ),
    (pm.Exponential, pm.Exponential, lambda eta, scale: {"lam": 1 / scale + eta}),
    (pm.Gamma, pm.Gamma, lambda eta, alpha, scale: {"alpha": alpha, "beta": 1 / scale + eta}),
    (pm.Laplace, pm.AsymmetricLaplace, lambda eta, mu, b: _two_rates(eta, mu, 1 / b, 1 / b)),
    (
        pm.AsymmetricLaplace,
        pm.AsymmetricLaplace,
        lambda eta, b, kappa, mu: _two_rates(eta, mu, b / kappa, b * kappa),
    ),
    (pm.Poisson, pm.Poisson, lambda eta, mu: {"mu": mu * np.exp(-eta)}),
    (pm.Bernoulli, pm.Bernoulli, lambda eta, p: {"p": expit(logit(p) - eta)}),
    (pm.Binomial, pm.Binomial, lambda eta, n, p: {"n": n, "p": expit(logit(p) - eta)}),
    (pm.Multinomial, pm.Multinomial, lambda eta, n, p: {"n": n, "p": _shares(p, eta)}),
    (
        pm.Categorical,
        pm.Categorical,
        lambda eta, p: {"p": _shares(p, eta[..., None] * np.arange(p.shape[-1]))},
    ),
    (PointsRV, Points, lambda eta, x, p: {"points": x, "p": _shares(p, eta[..., None] * x)}),
)


@np.errstate(divide="ignore")
def conjugate(rv: Variable, eta: Array) -> Variable | None:
    """Return the law of `rv`, whose parameters are constants, times exp(−η·s), if PyMC has it."""
    node: Any = rv.owner
    for family, tilted, arguments in _CONJUGATES:
        if isinstance(rv.owner.op, family):
            parameters = evaluate(node.op.dist_params(node))
            return tilted.dist(**arguments(eta, *parameters), shape=eta.shape)
    return None
