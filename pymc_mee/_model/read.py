"""Reading a PyMC model, and refusing what has no maximum entropy estimate."""

from collections import Counter
from collections.abc import Collection, Container, Iterable
from functools import partial
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc import AsymmetricLaplace, Model, modelcontext
from pymc.distributions.timeseries import AutoRegressiveRV
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pymc_mee._distributions.balance_ops import split_instruments
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._graphs.traversal import is_elementwise, random_sources, sources
from pymc_mee._model.description import Description
from pymc_mee._model.families import read_likelihood
from pymc_mee._model.formulas import from_bambi
from pymc_mee._model.instruments import Instruments
from pymc_mee._model.latents import Latent, Separation
from pymc_mee._model.observation import Observation
from pymc_mee._model.outcomes import as_regression, read_outcome, without_weights
from pymc_mee._model.scales import Scale, find_scales, spread_out
from pymc_mee._model.snapshot import Snapshot, take_snapshot
from pymc_mee._model.support import Givens, check_transform, only_orders
from pymc_mee._utils.axes import Axes
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.user_data import refuse_fractions, refuse_infinite

PRIOR_TILT = "prior_tilt"  # the Potential of `Fit.as_prior`


def resolve_model(model: Any) -> Model:
    """Return the PyMC model given, the one inside a Bambi model, or the enclosing one."""
    if hasattr(model, "backend") and hasattr(model, "formula") and not isinstance(model, Model):
        model = from_bambi(model)
    if model is None and Model.get_context(error_if_none=False) is None:
        raise ModelError("There is no model. Pass one, or call this inside `with model:`.")
    model = modelcontext(model)
    if not isinstance(model, Model):
        raise ModelError(f"`model` must be a pymc.Model, not {type(model).__name__}.")
    return model


def read_model(model: Model, scale_names: Collection[str] | None = None) -> Description:
    """Describe a model as it stands, without changing or compiling it.

    `scale_names` replace the scales that would be found.
    """
    _check_structure(model)
    source = take_snapshot(model)
    separation = Separation(source, scale_names)
    snapshot = separation.snapshot
    axes = Axes.of(model)
    observations = {
        name: _read_observation(name, rv, snapshot.values[name], axes, separation.stand_ins)
        for name, rv in snapshot.observed.items()
    }
    if all(np.isnan(x.values).all() for x in observations.values()):
        names = ", ".join(f"'{name}'" for name in observations)
        raise ModelError(f"There are no observations: {names} is empty or all NaN. Pass some data.")
    means = {name: x.curve for name, x in observations.items()}
    for name, tensor in (means | snapshot.deterministics).items():
        _check_named(name, tensor, separation)

    scales, spreads = find_scales(separation, list(means.values()), scale_names)
    ordered = _order_cutpoints(scales, observations.values(), model)
    for rv in model.free_RVs:
        if rv.name in snapshot.free and rv.name not in ordered:
            check_transform(rv, model.rvs_to_transforms[rv])
    position = {name: at for at, name in enumerate(snapshot.free)}
    scales = dict(sorted(scales.items(), key=lambda item: position[item[0]]))
    tilted = [x for x in separation.latents.values() if x.owner not in scales]
    latents = _by_name(sorted(tilted, key=lambda latent: position[latent.owner]))
    if not latents:
        raise ModelError(
            "The model has no parameter to estimate. Give the mean of its observations a free "
            "variable, such as pm.Uniform."
        )
    free = _reported(model, snapshot, scales)
    observed_data = sources(snapshot.values.values())
    return Description(
        axes,
        latents,
        scales,
        spreads,
        free,
        observations,
        {name: x for name, x in snapshot.deterministics.items() if name not in free},
        snapshot.data,
        [name for name, tensor in snapshot.data.items() if tensor not in observed_data],
        snapshot.dim_lengths,
        source,
    )


def _order_cutpoints(
    scales: dict[str, Scale], observations: Iterable[Observation], model: Model
) -> set[str]:
    """Start free cutpoints in order. Return those that the `ordered` transform may hold."""
    parameters = (x for own in observations if own.likelihood for x in own.likelihood.parameters)
    tensors, ordered = [x.tensor for x in parameters if x.name == "cutpoints"], set()
    for name, scale in scales.items():
        if scale.shape and any(set(random_sources([x])) == {scale.rv} for x in tensors):
            if only_orders(model.rvs_to_transforms[model[name]], model[name]):
                ordered.add(name)
            if name in ordered or scale.lower.max() < 0:
                scales[name] = spread_out(scale)
    return ordered


def _reported(model: Model, snapshot: Snapshot, scales: Container[str]) -> dict[str, Variable]:
    """Return the free variables, with those of `Fit.as_prior` in place of what it built them on."""
    parts = [x for x in model.deterministics if getattr(x.tag, "is_parameter", False)]
    hidden = {rv.name for rv in random_sources(parts) if not hasattr(rv.tag, "is_parameter")}
    return {x.name: snapshot.deterministics[x.name] for x in parts} | {
        name: x for name, x in snapshot.free.items() if name not in hidden or name in scales
    }


def _check_structure(model: Model) -> None:
    if any(PRIOR_TILT in potential.name for potential in model.potentials):
        raise ModelError(
            f"The model has the Potential '{PRIOR_TILT}' of an earlier fit, whose priors were not "
            "uniform and had no tilt in closed form. Fit both sets of data in one model, or sample "
            "this one with sample_bayes."
        )
    if model.potentials:
        names = ", ".join(f"'{potential.name}'" for potential in model.potentials)
        raise ModelError(
            f"The model has the Potential {names}, which is neither a prior nor a balance. Write a "
            "constraint on every draw into the prior, and one on the mean as a Balance."
        )
    if not model.observed_RVs:
        raise ModelError(
            "The model has no observations. Add Balance(name, mu, noise=..., observed=...)."
        )


def _read_observation(
    name: str, rv: Variable, data: Variable, axes: Axes, stand_ins: Givens
) -> Observation:
    if any(isinstance(x.type, RandomType) for x in sources([data])):
        raise ModelError(
            f"The observations of '{name}' are random, as a pm.Minibatch is. Pass all the data."
        )
    values = np.asarray(evaluate([data])[0], float)
    if data.dtype.startswith("int") and data.owner and is_elementwise(data.owner, ps.Cast):
        refuse_fractions(np.asarray(evaluate(data.owner.inputs)[0], float), name)
    axes.dims_of(name, values.shape)
    refuse_infinite(values, partial(axes.label, name, values.shape))
    rv = in_own_order(name, rv)
    rv.name = name
    if isinstance(rv.owner.op, AsymmetricLaplace):
        raise ModelError(
            f"The likelihood of '{name}' is AsymmetricLaplace, whose location is a quantile. "
            "Maximum entropy balances means, and would give another quantile. For quantile "
            "regression use sample_bayes. For skewed noise about a mean, give the `.dist()` to "
            "Balance as its `noise`."
        )
    known = partial(evaluate, givens=stand_ins)
    rv, weights, weight_data = without_weights(rv, values, known)
    if likelihood := read_outcome(rv, values, known, weights is not None):
        return Observation(
            rv, likelihood.curve, values, None, data, likelihood, weights, weight_data=weight_data
        )
    if isinstance(rv.owner.op, AutoRegressiveRV):
        rv, weights = as_regression(rv, data, values)
    mu, noise = read_likelihood(rv, np.isnan(values))
    mu, columns = split_instruments(mu)
    label = partial(axes.label, name, values.shape)
    instruments = (
        None if columns is None else Instruments.of(name, evaluate([columns])[0], values, label)
    )
    return Observation(rv, mu, values, noise, data, None, weights, instruments)


def in_own_order(name: str, rv: Variable) -> Variable:
    """Move the transposition that `pymc.dims` may add from a draw to its parameters."""
    if not isinstance(rv.owner.op, DimShuffle):
        return rv
    node = in_own_order(name, rv.owner.inputs[0]).owner
    if not isinstance(node.op, RandomVariable) or node.op.ndim_supp:
        raise ModelError(f"The dims of '{name}' transpose its distribution. Leave `dims` out.")
    parameters = map(rv.owner.op, node.op.dist_params(node))
    return node.op.make_node(node.inputs[0], None, *parameters).default_output()


def _check_named(name: str, tensor: Variable, separation: Separation) -> None:
    if any(rv not in separation.latents for rv in random_sources([tensor])):
        raise ModelError(
            f"'{name}' depends on a random variable that is not in the model, such as a `.dist()` "
            "or another model's variable. Make it a named variable of this model."
        )


def _by_name(latents: list[Latent]) -> dict[str, Latent]:
    """Name each latent after its free variable, with a number where that has several."""
    totals, seen = Counter(x.owner for x in latents), Counter[str]()
    named = {}
    for latent in latents:
        seen[latent.owner] += 1
        suffix = f" (part {seen[latent.owner]})" if totals[latent.owner] > 1 else ""
        named[latent.owner + suffix] = latent
    return named
