"""All that we know of each family of PyMC's distributions, in one table."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from scipy.special import expit, logit, softmax

from pymc_mee._distributions import likelihoods
from pymc_mee._distributions.likelihoods import Likelihood
from pymc_mee._distributions.max_ent_noise import MaxEntNoiseRV
from pymc_mee._distributions.parameters import (
    COUNT,
    FINITE,
    NUMBER,
    POSITIVE,
    PROBABILITY,
    RATE,
    Requirement,
)
from pymc_mee._distributions.points import Points, PointsRV
from pymc_mee._numerics import laws
from pymc_mee._numerics.laws import Affine, Law, LogGamma, Pretilted, Sum
from pymc_mee._utils.indexing import compact
from pymc_mee._utils.typing import Array

type Arguments = dict[str, Any]

_MAX_INTEGERS = 10_000_000  # in the table of a DiscreteUniform


class Family(NamedTuple):
    """A row of the table. Parameters are given, and counted, in the order of the family's Op."""

    rules: Mapping[str, Requirement] = {}  # what the parameters of `law` must be
    law: Callable[..., Law | None] | None = None  # if entries are independent, with closed tilts
    moving: tuple[int, ...] = ()  # the parameters that move with the mean, in a mean plus noise
    location: int | None = None  # the location and the scale, which may depend on other variables
    scale: int | None = None
    likelihood: Callable[..., Likelihood] | None = None  # where it is no mean plus noise
    conjugate: tuple[Any, Callable[..., Arguments]] | None = None  # its tilts' family; from η
    is_unbounded: bool = False
    is_heavy: bool = False  # too heavy in the tails to be tilted
    is_box: bool = False


_NORMAL = {"mu": FINITE, "sigma": POSITIVE}
_BOUNDS = {"lower": FINITE, "upper": FINITE}


def _log_gamma(alpha: float, like: Array) -> Law:
    return LogGamma(np.broadcast_to(alpha, len(like)))


def _half_normal(start: Array, sigma: Array) -> Law:
    return laws.TruncatedNormal(start, sigma, start, np.inf)


def _logistic(mu: Array, s: Array) -> Law:
    return Sum(Affine(_log_gamma(1, mu), mu, s), Affine(_log_gamma(1, mu), 0, -s))


def _skew_normal(mu: Array, sigma: Array, alpha: Array) -> Law:
    spread = sigma / np.hypot(1, alpha)
    return Sum(laws.Normal(mu, spread), Affine(_half_normal(0 * mu, spread), 0, alpha))


def _asymmetric_laplace(b: Array, kappa: Array, mu: Array) -> Law:
    return Sum(laws.Gamma(1, b * kappa), Affine(laws.Gamma(1, b / kappa), mu, -1))


def _discrete_uniform(lower: Array, upper: Array) -> Law | None:
    first, last = np.broadcast_arrays(compact(lower), compact(upper))
    count = int(np.max(last - first)) + 1
    if count * len(first) > _MAX_INTEGERS:
        return None
    points = first[:, None] + np.arange(count)
    return laws.FiniteSupport(np.broadcast_to(points, (len(lower), count)), points <= last[:, None])


def _shifted(eta: Array, mu: Array, sigma: Array, *ends: Array) -> Arguments:
    limits = zip(("lower", "upper"), ends, strict=False)
    finite = {name: end for name, end in limits if np.isfinite(end).any()}
    return {"mu": mu - eta * sigma**2, "sigma": sigma, **finite}


def _two_rates(eta: Array, mu: Array, left: Array, right: Array) -> Arguments:
    left, right = left - eta, right + eta
    return {"mu": mu, "b": np.sqrt(left * right), "kappa": np.sqrt(right / left)}


def _shares(p: Array, energy: Array) -> Array:
    return softmax(np.log(p) - energy, axis=-1)


_LOCATED = partial(Family, moving=(0,), location=0, scale=1)
_FAMILIES: dict[type, Family] = {
    pm.Uniform: Family(_BOUNDS, laws.Uniform, moving=(0, 1), is_box=True),
    MaxEntNoiseRV: Family(
        {"lam": FINITE} | _BOUNDS,
        lambda eta, *ends: Pretilted(laws.Uniform(*ends), eta),
        is_box=True,
    ),
    pm.Triangular: Family(moving=(0, 1, 2)),
    pm.Flat: Family(is_unbounded=True),
    pm.Normal: _LOCATED(
        _NORMAL,
        laws.Normal,
        likelihood=likelihoods.normal,
        conjugate=(pm.Normal, _shifted),
        is_unbounded=True,
    ),
    pm.TruncatedNormal: Family(
        _NORMAL | {"lower": NUMBER, "upper": NUMBER},
        laws.TruncatedNormal,
        moving=(0, 2, 3),
        conjugate=(pm.TruncatedNormal, _shifted),
    ),
    pm.HalfNormal: Family(
        _NORMAL,
        _half_normal,
        location=0,
        scale=1,
        conjugate=(pm.TruncatedNormal, lambda eta, mu, sigma: _shifted(eta, mu, sigma, mu)),
    ),
    pm.LogNormal: Family(likelihood=likelihoods.log_normal),
    pm.SkewNormal: _LOCATED(_NORMAL | {"alpha": FINITE}, _skew_normal),
    pm.ExGaussian: Family(
        _NORMAL | {"nu": POSITIVE},
        lambda mu, sigma, nu: Sum(laws.Normal(mu, sigma), laws.Gamma(1, 1 / nu)),
        moving=(0,),
        location=0,
    ),
    pm.MvNormal: Family(
        moving=(0,),
        conjugate=(
            pm.MvNormal,
            lambda eta, m, c: {"mu": m - (c @ eta[..., None])[..., 0], "cov": c},
        ),
        is_unbounded=True,
    ),
    pm.Exponential: Family(
        {"scale": POSITIVE},
        lambda scale: laws.Gamma(1, 1 / scale),
        scale=0,
        likelihood=partial(likelihoods.gamma, 1.0),
        conjugate=(pm.Exponential, lambda eta, scale: {"lam": 1 / scale + eta}),
    ),
    pm.Gamma: Family(
        {"alpha": POSITIVE, "scale": POSITIVE},
        lambda alpha, scale: laws.Gamma(alpha, 1 / scale),
        scale=1,
        likelihood=likelihoods.gamma,
        conjugate=(pm.Gamma, lambda eta, alpha, scale: {"alpha": alpha, "beta": 1 / scale + eta}),
    ),
    pm.Laplace: _LOCATED(
        {"mu": FINITE, "b": POSITIVE},
        laws.Laplace,
        conjugate=(pm.AsymmetricLaplace, lambda eta, mu, b: _two_rates(eta, mu, 1 / b, 1 / b)),
        is_unbounded=True,
    ),
    pm.AsymmetricLaplace: Family(
        {"b": POSITIVE, "kappa": POSITIVE, "mu": FINITE},
        _asymmetric_laplace,
        moving=(2,),
        location=2,
        conjugate=(pm.AsymmetricLaplace, lambda eta, b, k, mu: _two_rates(eta, mu, b / k, b * k)),
    ),
    pm.Logistic: _LOCATED({"mu": FINITE, "s": POSITIVE}, _logistic, is_unbounded=True),
    pm.Gumbel: _LOCATED(
        {"mu": FINITE, "beta": POSITIVE}, lambda m, b: Affine(_log_gamma(1, m), m, -b)
    ),
    pm.Moyal: _LOCATED(_NORMAL, lambda m, s: Affine(_log_gamma(0.5, m), m - s * math.log(2), -s)),
    pm.Cauchy: Family(location=0, scale=1, is_unbounded=True, is_heavy=True),
    pm.StudentT: Family(location=1, scale=2, is_unbounded=True, is_heavy=True),
    pm.HalfCauchy: Family(scale=0),
    pm.HalfStudentT: Family(scale=1),
    pm.MvStudentT: Family(is_heavy=True),
    pm.SkewStudentT: Family(is_heavy=True),
    pm.DiracDelta: Family({"c": FINITE}, laws.Exact, moving=(0,)),
    pm.DiscreteUniform: Family(_BOUNDS, _discrete_uniform),
    pm.Bernoulli: Family(
        {"p": PROBABILITY},
        lambda p: laws.Binomial(1, p),
        likelihood=partial(likelihoods.binomial, 1),
        conjugate=(pm.Bernoulli, lambda eta, p: {"p": expit(logit(p) - eta)}),
    ),
    pm.Binomial: Family(
        {"n": COUNT, "p": PROBABILITY},
        laws.Binomial,
        likelihood=likelihoods.binomial,
        conjugate=(pm.Binomial, lambda eta, n, p: {"n": n, "p": expit(logit(p) - eta)}),
    ),
    pm.Poisson: Family(
        {"mu": RATE},
        laws.Poisson,
        likelihood=likelihoods.poisson,
        conjugate=(pm.Poisson, lambda eta, mu: {"mu": mu * np.exp(-eta)}),
    ),
    pm.NegativeBinomial: Family(likelihood=likelihoods.negative_binomial),
    pm.Multinomial: Family(
        conjugate=(pm.Multinomial, lambda eta, n, p: {"n": n, "p": _shares(p, eta)})
    ),
    pm.Categorical: Family(
        conjugate=(
            pm.Categorical,
            lambda eta, p: {"p": _shares(p, eta[..., None] * np.arange(p.shape[-1]))},
        )
    ),
    PointsRV: Family(
        conjugate=(Points, lambda eta, x, p: {"points": x, "p": _shares(p, eta[..., None] * x)})
    ),
}


def family_of(rv: Variable) -> Family:
    """Return the row of a random variable's family, which is empty for one that is not listed."""
    op = rv.owner.op
    return next((row for family, row in _FAMILIES.items() if isinstance(op, family)), Family())
