"""Reading a random variable as a prior, or as a mean plus noise."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable, equal_computations

from pymc_mee._distributions.balance import Noise, balance_parts
from pymc_mee._distributions.balance_ops import BalanceRV
from pymc_mee._distributions.closed_forms import Evaluate, as_mv_normal, closed_form
from pymc_mee._distributions.families import family_of
from pymc_mee._distributions.missing import fill_noise
from pymc_mee._distributions.noise import bounds_law, distribution_law, family_name
from pymc_mee._graphs.traversal import random_sources, signed_terms
from pymc_mee._model.prior_maps import read_maps
from pymc_mee._numerics.laws import Affine, Law, Pretilted, Prior, Sum, law_prior, mapped_prior
from pymc_mee._numerics.laws.cube_maps import CubeMapError
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array, Label

# Takes an evaluator, the shape of the observations and their labels.
type NoiseBuilder = Callable[[Evaluate, Shape, Label], Law]

_NONE_MISSING = np.array(False)


def read_prior(rv: Variable, evaluate: Evaluate) -> Prior:
    """Return the flat prior of a variable whose parameters `evaluate` can compute."""
    subject = f"The prior of '{rv.name}'" if rv.name else f"A {family_name(rv)} prior"
    if isinstance(rv.owner.op, (pm.Flat, pm.HalfFlat)):
        raise ModelError(
            f"{subject} is {family_name(rv)}, which is improper and has no entropy to maximise. "
            "Give it physical bounds with pm.Uniform."
        )
    shape = tuple(map(int, evaluate([rv.shape])[0]))

    def label(index: int) -> str:
        return f"{rv.name or 'entry'}[{', '.join(map(str, np.unravel_index(index, shape)))}]"

    law = closed_form(rv, shape, evaluate, subject, label)
    if law is None:
        groups, cube_map = _explained(subject, read_maps, rv, shape, evaluate)
        return mapped_prior(math.prod(shape), groups, partial(_explained, subject, cube_map))
    if isinstance(
        law, Affine | Pretilted | Sum
    ):  # built from parts, so it has no density of its own
        _, cube_map = _explained(subject, read_maps, rv, shape, evaluate)
    else:
        cube_map = law_prior(law).cube_map
    return law_prior(law, partial(_explained, subject, cube_map))


def _explained[T](subject: str, function: Callable[..., T], *arguments: object) -> T:
    """Call `function`, and say whose prior its refusals are about."""
    try:
        return function(*arguments)
    except CubeMapError as error:
        raise ModelError(f"{subject} cannot be integrated: {error}") from None


def split_likelihood(rv: Variable, missing: Array) -> tuple[Variable, Noise]:
    """Return an observed variable's mean and its noise, as `balance_parts` does."""
    if isinstance(rv.owner.op, BalanceRV):
        return balance_parts(rv)
    mu, noise = _split_location(as_mv_normal(rv))
    return mu, fill_noise(noise, missing)


def read_likelihood(
    rv: Variable, missing: Array = _NONE_MISSING
) -> tuple[Variable, NoiseBuilder | None]:
    """Return an observed variable's mean, and its noise, which is None for ``noise="auto"``."""
    subject = f"The noise of '{rv.name}'"
    mu, noise = split_likelihood(rv, missing)
    if isinstance(noise, str):
        return mu, None

    def build(evaluate: Evaluate, shape: Shape, label: Label) -> Law:
        if isinstance(noise, tuple):
            lower, upper = evaluate(noise)
            return bounds_law(lower, upper, shape, subject, label)
        return distribution_law(noise, shape, evaluate, subject, label)

    return mu, build


def _split_location(rv: Variable) -> tuple[Variable, Variable]:
    """Return the mean of a location family, and the same distribution with that mean taken off."""
    op, family = rv.owner.op, family_of(rv)
    if not (moving := family.moving):
        raise _refusal(rv, "has tails too heavy to tilt") if family.is_heavy else _unknown(rv)
    parameters = list(op.dist_params(rv.owner))
    if len(moving) == 1:
        mu, rests = parameters[moving[0]], [pt.zeros(parameters[moving[0]].ndim * (1,))]
    else:
        # An infinite limit moves with any mean.
        moving = tuple(at for at in moving if not _is_infinite(parameters[at]))
        mu, rests = _common_part([parameters[at] for at in moving])
        if not random_sources([mu]) and random_sources([parameters[at] for at in moving]):
            raise _refusal(rv, "has limits that do not move with its mean")
    for at, rest in zip(moving, rests, strict=True):
        parameters[at] = rest
    if isinstance(op, pm.MvNormal):
        return mu, pm.MvNormal.dist(0.0, parameters[1])
    if isinstance(op, pt.random.op.RandomVariable):
        return mu, op.make_node(rv.owner.inputs[0], None, *parameters).default_output()
    return mu, op.rv_op(*parameters)


def _unknown(rv: Variable) -> ModelError:
    return ModelError(
        f"The likelihood of '{rv.name}' is {family_name(rv)}, which is neither a mean plus noise "
        "nor one of Bernoulli, Binomial, Categorical, Multinomial, OrderedLogistic, OrderedProbit, "
        "Poisson, NegativeBinomial, Exponential, Gamma and LogNormal. Use one of those, or sample "
        "this model with sample_bayes. Standard errors allow for a wrong variance, so a Poisson "
        "serves for the mean of any count, and a Gamma for that of any positive amount."
    )


def _refusal(rv: Variable, cause: str) -> ModelError:
    return ModelError(
        f"The likelihood of '{rv.name}' is {family_name(rv)}, which {cause}. Write "
        f'Balance("{rv.name}", mu, noise=..., observed=...) instead, with the expected value as '
        "`mu`, and as `noise` a half-width or a `.dist()` such as pm.Normal.dist(0, sigma)."
    )


def _is_infinite(x: Variable) -> bool:
    return any(np.isinf(getattr(term, "data", 0.0)).all() for _, term in signed_terms(x))


def _common_part(sums: list[Variable]) -> tuple[Variable, list[Variable]]:
    """Return the terms that all `sums` share, added up, and what is left of each."""
    rests, common = [signed_terms(x) for x in sums], []
    for sign, term in list(rests[0]):
        places = [
            next(
                (
                    i
                    for i, (s, x) in enumerate(rest)
                    if s == sign and equal_computations([x], [term])
                ),
                -1,
            )
            for rest in rests
        ]
        if min(places) >= 0:
            common.append((sign, term))
            rests = [rest[:at] + rest[at + 1 :] for rest, at in zip(rests, places, strict=True)]

    def total(terms: list[tuple[float, Variable]]) -> Variable:
        return sum((sign * term for sign, term in terms), pt.zeros(()))

    return total(common), list(map(total, rests))
