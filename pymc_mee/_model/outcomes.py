"""Reading an observed variable that is no mean plus noise, and checking its data."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pytensor.graph.basic import Variable, equal_computations
from pytensor.tensor.basic import Alloc

from pymc_mee._distributions import likelihoods
from pymc_mee._distributions.closed_forms import Evaluate
from pymc_mee._distributions.families import family_of
from pymc_mee._distributions.likelihoods import Likelihood
from pymc_mee._distributions.noise import family_name
from pymc_mee._distributions.parameters import check_parameters, flatten
from pymc_mee._graphs.traversal import is_elementwise, random_sources, replaced, sources
from pymc_mee._numerics.laws import Law
from pymc_mee._numerics.laws.expansion import Expansion
from pymc_mee._numerics.laws.outcomes import Censored
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_FLOOR = 1e-7  # of the least positive observation: added to a mean, it changes no answer
MAX_PAIRS = 2**24  # of classes, over all observations: each is a row of the design


def read_outcome(
    rv: Variable, values: Array, evaluate: Evaluate, is_weighted: bool
) -> Likelihood | None:
    """Return the likelihood of `rv`, or None if it is to be read as a mean plus noise."""
    node, family = rv.owner, family_of(rv)
    if isinstance(node.op, CensoredRV):
        whole, lower, upper = node.inputs
        if (reader := family_of(whole).likelihood) is None:
            raise ModelError(
                f"'{rv.name}' is a censored {family_name(whole)}. Censor a Normal, LogNormal, "
                "Exponential, Gamma, Poisson, NegativeBinomial or Binomial, or use sample_bayes."
            )
        inner = reader(*whole.owner.op.dist_params(whole.owner), for_tails=True)
        return likelihoods.censored(_floored(inner, values), lower, upper)
    if isinstance(node.op, pm.Categorical | pm.Multinomial):
        *n, p = node.op.dist_params(node)
        return _read_classes(rv.name, n[0] if n else None, p, values, evaluate)
    if family.likelihood is None or (family.moving and not is_weighted):
        return None
    found = _floored(family.likelihood(*node.op.dist_params(node)), values)
    return likelihoods.linked(found) if found.takes_log else found


def _floored(likelihood: Likelihood, values: Array) -> Likelihood:
    """Keep the logarithm of a mean finite where its prior reaches zero."""
    if not likelihood.takes_log:
        return likelihood
    floor = _FLOOR * np.min(values, where=values > 0, initial=np.nanmax(values, initial=0) or 1.0)
    return replace(likelihood, curve=pt.log(likelihood.mean + floor))


def _read_classes(
    name: str, n: Variable | None, p: Variable, values: Array, evaluate: Evaluate
) -> Likelihood:
    count = int(evaluate([p.shape[-1]])[0])
    known = values[~np.isnan(values)] if n is None else np.nonzero(values > 0)[-1]
    if count < 2 or (n is not None and values.shape[-1:] != (count,)):
        raise ModelError(
            f"'{name}' has probabilities for {count} classes. Give it two or more, and counts with "
            "one column for each."
        )
    if n is None and not np.isin(known, np.arange(count)).all():
        raise ModelError(f"'{name}' has {count} classes. Number its observations 0 to {count - 1}.")
    found = likelihoods.classes(n, p, count)
    if (
        math.prod(found.unit_shape(values.shape) + found.part_shape) > MAX_PAIRS
        and found.part_shape
    ):
        raise ModelError(
            f"The observations of '{name}' hold more than {MAX_PAIRS:,} pairs of its {count} "
            "classes. Merge rare classes, or add up equal rows in a pm.Multinomial."
        )
    empty = np.setdiff1d(np.arange(1, count - 1), known)
    if empty.size and random_sources(x.tensor for x in found.parameters if x.name == "cutpoints"):
        raise ModelError(
            f"No observation of '{name}' is in class {empty[0]}, so the cutpoints around it would "
            "meet. Leave that class and one cutpoint out, and number the other classes in order."
        )
    return found


@np.errstate(all="ignore")
def outcome_law(
    name: str,
    likelihood: Likelihood,
    values: Array,
    evaluate: Evaluate,
    label: Callable[[Shape, int], str],
) -> Law:
    """Check the parameters and the observations where there are any, and return their term."""
    subject, shape = f"The likelihood of '{name}'", likelihood.unit_shape(values.shape)
    parameters = evaluate([x.tensor for x in likelihood.parameters])
    outcome = likelihood.outcome(values, parameters, subject)
    present = ~np.isnan(outcome.y.reshape(len(outcome.y), -1)).any(axis=1)
    rows = slice(None) if present.all() else np.flatnonzero(present)

    def place(index: int) -> str:
        return label(shape, int(np.flatnonzero(present)[index]))

    own = zip(likelihood.parameters, parameters, strict=True)
    flat = {x.name: flatten(value, shape, subject, x.core)[rows] for x, value in own}
    check_parameters(flat, {x.name: x.rule for x in likelihood.parameters}, subject, place)
    if not (possible := outcome.is_possible()[rows]).all():
        found = outcome.y[rows][at := int(possible.argmin())]
        raise ModelError(
            f"{place(at)} is {found}, which its likelihood cannot give. Correct it, mark it as "
            "missing with NaN, or choose a likelihood whose range holds it."
        )
    law = Expansion(outcome)
    if isinstance(outcome, Censored) and not (finite := np.isfinite(law.loss.value[rows])).all():
        raise ModelError(
            f"{place(int(finite.argmin()))} is censored at the end of its likelihood's range, and "
            "so says nothing. Mark it as missing with NaN."
        )
    return law


def without_weights(
    rv: Variable, values: Array, evaluate: Evaluate
) -> tuple[Variable, Array | None, list[str]]:
    """Return the distribution inside a `CustomDist`, any weights on its logp, and their data."""
    node = rv.owner
    if not isinstance(node.op, CustomSymbolicDistRV):
        return rv, None, []
    graph = node.op.fgraph.unfreeze()
    inputs = dict(zip(graph.inputs, node.inputs, strict=True))
    [inner] = replaced([graph.outputs[rv.index]], inputs)
    inner.name, value = rv.name, rv.type()
    if family_of(inner).likelihood is None:
        return rv, None, []
    own, plain = (_unbroadcast(pm.logp(x, value, warn_rvs=False)) for x in (rv, inner))
    if equal_computations([own], [plain]):
        return inner, None, []
    factors = own.owner.inputs if is_elementwise(own.owner, ps.Mul) else []
    weights = [x for x in factors if not equal_computations([_unbroadcast(x)], [plain])]
    if len(factors) - len(weights) != 1 or value in sources(weights) or random_sources(weights):
        return rv, None, []
    found = flatten(evaluate([pt.mul(*weights)])[0], values.shape, f"The weight of '{rv.name}'")
    if not np.all((found >= 0) & (found < np.inf) | np.isnan(values.ravel())):
        raise ModelError(f"The weights of '{rv.name}' must be finite and not negative.")
    return inner, found.reshape(values.shape), [x.name for x in sources(weights) if x.name]


def _unbroadcast(x: Variable) -> Variable:
    return x.owner.inputs[0] if isinstance(x.owner_op, Alloc) else x


def as_regression(rv: Variable, data: Variable, values: Array) -> tuple[Variable, Array]:
    """Return an AR as a Normal about its lags, with no weight on the values that start it."""
    op, (rho, sigma, first, *_) = rv.owner.op, rv.owner.inputs
    order, length = op.ar_order, values.shape[-1]
    if random_sources(first.owner.inputs) or np.isnan(values).any() or length <= order:
        raise ModelError(
            f"The AR '{rv.name}' is fitted given its first {order} values. It needs more values "
            "than that, none of them missing, and an `init_dist` with fixed parameters. Otherwise "
            "write a pm.Normal whose mean holds the lagged data."
        )
    series = pt.as_tensor(data)
    terms = [
        rho[..., op.constant_term + lag - 1, None] * series[..., order - lag : -lag]
        for lag in range(1, order + 1)
    ]
    later = pt.add(*terms, rho[..., :1] if op.constant_term else 0.0)
    mean = pt.concatenate([series[..., :order], later], axis=-1)
    regression = pm.Normal.dist(mean, sigma[..., None])
    regression.name = rv.name
    return regression, np.broadcast_to(np.arange(length) >= order, values.shape).astype(float)
