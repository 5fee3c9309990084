"""The PyMC distributions whose tilts have a closed form, as laws."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_mee._distributions.families import family_of
from pymc_mee._distributions.parameters import COUNT, check_parameters, flatten
from pymc_mee._distributions.points import PointsRV, check_points
from pymc_mee._numerics import laws
from pymc_mee._numerics.laws import Law
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array, Label

type Evaluate = Callable[[Sequence[Any]], list[Array]]

_SKEW = 1e-6  # of a correlation against its mirror image, as float32 or an inverse leaves it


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
    op, family = rv.owner.op, family_of(rv)
    if not (family.law or isinstance(op, (PointsRV, pm.Categorical, pm.MvNormal, pm.Multinomial))):
        return None
    values = evaluate(rv.owner.op.dist_params(rv.owner))
    if family.law:
        flat = dict(zip(family.rules, (flatten(x, shape, subject) for x in values), strict=True))
        with np.errstate(all="ignore"):
            check_parameters(flat, family.rules, subject, label, isinstance(op, pm.DiscreteUniform))
        return family.law(*flat.values())
    if isinstance(op, pm.MvNormal):
        return _mv_normal(*values, shape=shape, subject=subject)
    p = values[-1]
    points = values[0] if isinstance(op, PointsRV) else np.arange(p.shape[-1])
    check_points(points, p, subject)
    if not isinstance(op, pm.Multinomial):
        return laws.FiniteSupport(*(flatten(x, shape, subject, core=1) for x in (points, p)))
    _check_length(p, shape, subject)
    n = flatten(values[0], shape[:-1], subject)
    check_parameters({"n": n}, {"n": COUNT}, subject, lambda block: label(block * shape[-1]))
    return laws.Multinomial(n, flatten(p, shape[:-1], subject, core=1))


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
