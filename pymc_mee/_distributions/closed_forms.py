"""The PyMC distributions whose tilts have a closed form, as laws."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_mee._distributions.max_ent_noise import MaxEntNoiseRV
from pymc_mee._distributions.points import PointsRV, check_points
from pymc_mee._numerics import laws
from pymc_mee._numerics.laws import Affine, Law, LogGamma, Pretilted, Sum
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.indexing import compact
from pymc_mee._utils.typing import Array, Label

type Evaluate = Callable[[Sequence[Any]], list[Array]]

_MAX_INTEGERS = 10_000_000  # in the table of a DiscreteUniform
_SKEW = 1e-6  # of a correlation against its mirror image, as float32 or an inverse leaves it

# What a parameter must be, in words and as a test.
type Rule = tuple[str, Callable[[Array], Array]]
_FINITE: Rule = ("finite", np.isfinite)
_NUMBER: Rule = ("a number", lambda x: ~np.isnan(x))
_POSITIVE: Rule = ("positive and finite", lambda x: (x > 0) & (x < np.inf))
_RATE: Rule = ("finite and not negative", lambda x: (x >= 0) & (x < np.inf))
_COUNT: Rule = ("a whole number, not negative", lambda x: (x >= 0) & (x % 1 == 0))
_PROBABILITY: Rule = ("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
_NORMAL = {"mu": _FINITE, "sigma": _POSITIVE}
_BOUNDS = {"lower": _FINITE, "upper": _FINITE}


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


# Each family, with its parameters in the order of its Op, and its law.
_ELEMENTWISE: tuple[tuple[type, dict[str, Rule], Callable[..., Law | None]], ...] = (
    (pm.Uniform, _BOUNDS, laws.Uniform),
    (
        MaxEntNoiseRV,
        {"lam": _FINITE} | _BOUNDS,
        lambda eta, *ends: Pretilted(laws.Uniform(*ends), eta),
    ),
    (pm.Normal, _NORMAL, laws.Normal),
    (pm.TruncatedNormal, _NORMAL | {"lower": _NUMBER, "upper": _NUMBER}, laws.TruncatedNormal),
    (pm.HalfNormal, _NORMAL, _half_normal),
    (pm.Exponential, {"scale": _POSITIVE}, lambda scale: laws.Gamma(1, 1 / scale)),
    (pm.Gamma, {"alpha": _POSITIVE, "scale": _POSITIVE}, lambda a, scale: laws.Gamma(a, 1 / scale)),
    (pm.Laplace, {"mu": _FINITE, "b": _POSITIVE}, laws.Laplace),
    (pm.Bernoulli, {"p": _PROBABILITY}, lambda p: laws.Binomial(1, p)),
    (pm.Binomial, {"n": _COUNT, "p": _PROBABILITY}, laws.Binomial),
    (pm.Poisson, {"mu": _RATE}, laws.Poisson),
    (pm.DiscreteUniform, _BOUNDS, _discrete_uniform),
    (pm.DiracDelta, {"c": _FINITE}, laws.Exact),
    (pm.Logistic, {"mu": _FINITE, "s": _POSITIVE}, _logistic),
    (pm.Gumbel, {"mu": _FINITE, "beta": _POSITIVE}, lambda m, b: Affine(_log_gamma(1, m), m, -b)),
    (pm.Moyal, _NORMAL, lambda mu, s: Affine(_log_gamma(0.5, mu), mu - s * math.log(2), -s)),
    (pm.SkewNormal, _NORMAL | {"alpha": _FINITE}, _skew_normal),
    (
        pm.ExGaussian,
        _NORMAL | {"nu": _POSITIVE},
        lambda mu, sigma, nu: Sum(laws.Normal(mu, sigma), laws.Gamma(1, 1 / nu)),
    ),
    (
        pm.AsymmetricLaplace,
        {"b": _POSITIVE, "kappa": _POSITIVE, "mu": _FINITE},
        _asymmetric_laplace,
    ),
)
_TILTABLE = (
    *(family for family, _, _ in _ELEMENTWISE),
    *(PointsRV, pm.Categorical, pm.MvNormal, pm.Multinomial),
)


def flatten(values: Array, shape: Shape, subject: str, core: int = 0) -> Array:
    """Broadcast all but the last `core` axes to `shape` and flatten them, copying no scalar."""
    values = np.asarray(values, dtype=float)
    tail = values.shape[values.ndim - core :]
    try:
        return np.broadcast_to(values, shape + tail).reshape(math.prod(shape), *tail)
    except ValueError:
        raise ModelError(
            f"{subject} has shape {values.shape[: values.ndim - core]} where {shape} is needed. "
            "Give it one value, or one for each entry."
        ) from None


def as_mv_normal(rv: Variable) -> Variable:
    """Return a CAR as the MvNormal of precision τ(D − αW), and any other variable as it is."""
    if not isinstance(rv.owner.op, pm.CAR):
        return rv
    mu, neighbours, alpha, tau, _ = rv.owner.op.dist_params(rv.owner)
    neighbours = neighbours.toarray() if hasattr(neighbours, "toarray") else neighbours
    degrees = neighbours.sum(axis=-1, keepdims=True) * pt.eye(neighbours.shape[-1])
    unit = pt.linalg.inv(degrees - alpha[..., None, None] * neighbours)
    return pm.MvNormal.dist(mu, unit / tau[..., None, None], size=rv.owner.op.size_param(rv.owner))


def closed_form(
    rv: Variable, shape: Shape, evaluate: Evaluate, subject: str, label: Label
) -> Law | None:
    """Return the law of `rv`, broadcast to `shape` and flat, or None if it has no closed form.

    Errors begin with `subject`, as in "The prior of 'a'", and name entries by `label`.
    """
    rv = as_mv_normal(rv)
    op = rv.owner.op
    if not isinstance(op, _TILTABLE):
        return None
    values = evaluate(rv.owner.op.dist_params(rv.owner))
    for family, rules, build in _ELEMENTWISE:
        if isinstance(op, family):
            flat = dict(zip(rules, (flatten(x, shape, subject) for x in values), strict=True))
            with np.errstate(all="ignore"):
                _check(flat, rules, subject, label, may_meet=family is pm.DiscreteUniform)
            return build(*flat.values())
    if isinstance(op, pm.MvNormal):
        return _mv_normal(*values, shape=shape, subject=subject)
    p = values[-1]
    points = values[0] if isinstance(op, PointsRV) else np.arange(p.shape[-1])
    check_points(points, p, subject)
    if not isinstance(op, pm.Multinomial):
        return laws.FiniteSupport(*(flatten(x, shape, subject, core=1) for x in (points, p)))
    _check_length(p, shape, subject)
    n = flatten(values[0], shape[:-1], subject)
    _check({"n": n}, {"n": _COUNT}, subject, lambda block: label(block * shape[-1]))
    return laws.Multinomial(n, flatten(p, shape[:-1], subject, core=1))


def _check(
    flat: dict[str, Array],
    rules: dict[str, Rule],
    subject: str,
    label: Label,
    may_meet: bool = False,
) -> None:
    def place(failed: Array) -> str:
        return f" at {label(int(failed.argmax()))}" if len(failed) > 1 else ""

    for name, (wanted, holds) in rules.items():
        if (failed := ~holds(compact(flat[name]))).any():
            found = flat[name][failed.argmax()]
            raise ModelError(f"{subject} has {name} = {found:g}{place(failed)}. Make it {wanted}.")
    if "lower" in flat:
        lower, upper = flat["lower"], flat["upper"]
        if (
            failed := (np.greater if may_meet else np.greater_equal)(*map(compact, (lower, upper)))
        ).any():
            at = failed.argmax()
            raise ModelError(
                f"{subject} has reversed or empty bounds ({lower[at]:g}, {upper[at]:g})"
                f"{place(failed)}. Give lower < upper."
            )


def _check_length(values: Array, shape: Shape, subject: str) -> None:
    if values.shape[-1:] != shape[-1:]:
        raise ModelError(
            f"{subject} has {values.shape[-1]} components, but the last axis of the shape {shape} "
            "is where they belong. Give both the same length."
        )


def _mv_normal(mu: Array, cov: Array, *, shape: Shape, subject: str) -> Law:
    _check_length(cov, shape, subject)
    try:
        if np.isfinite(mu).all() and np.isfinite(cov).all():
            spreads = np.sqrt(np.abs(np.diagonal(cov, axis1=-2, axis2=-1)))
            if (np.abs(cov - cov.mT) <= _SKEW * spreads[..., None] * spreads[..., None, :]).all():
                means = flatten(mu, shape, subject).reshape(-1, shape[-1])
                return laws.MvNormal(means, flatten(cov, shape[:-1], subject, core=2))
    except np.linalg.LinAlgError:
        pass
    raise ModelError(
        f"{subject} needs a finite mean and a symmetric, positive definite covariance."
    )
