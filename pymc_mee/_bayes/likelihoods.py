"""The model that is sampled: the user's, with a density for every observed variable."""

from collections.abc import Container, Iterable, Mapping

import numpy as np
import pymc as pm
from pymc.model.fgraph import ModelObservedRV, fgraph_from_model, model_from_fgraph
from pymc.model.transform.conditioning import remove_value_transforms
from pytensor.graph.basic import Variable
from pytensor.xtensor.rewriting.vectorization import lower_rv
from pytensor.xtensor.vectorization import XRV

from pymc_mee._distributions.balance import Balance, balance_parts
from pymc_mee._distributions.balance_ops import AutoBalanceRV, BalanceRV, missing_density
from pymc_mee._distributions.families import family_of
from pymc_mee._distributions.missing import gaps_under
from pymc_mee._distributions.points import PointsRV
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._graphs.traversal import plain
from pymc_mee._model.families import split_likelihood
from pymc_mee._model.snapshot import named_tensors
from pymc_mee._model.support import constrains
from pymc_mee._utils.errors import ModelError


def require_densities(observed: Iterable[Variable]) -> None:
    """Refuse exact, one-sided and discrete noise, under which there is no posterior density."""
    for rv in observed:
        if not isinstance(rv.owner.op, BalanceRV):
            continue
        _, noise = balance_parts(rv)
        kind = None
        if isinstance(noise, tuple):
            kind = missing_density(rv.owner.op, *noise)
        elif not isinstance(noise, str):
            on_points = isinstance(noise.owner.op, (PointsRV, pm.DiracDelta))
            kind = "discrete noise" if on_points or not noise.dtype.startswith("float") else None
        if kind:
            raise ModelError(
                f"'{rv.name}' has {kind}, which gives no likelihood density, so there is no "
                "posterior to sample. Give it a positive, finite half-width or a continuous "
                "`.dist()`, or use pymc_mee.sample."
            )


def automatic(model: pm.Model) -> list[str]:
    """Return the names of the observed variables with ``noise="auto"``."""
    return [rv.name for rv in model.observed_RVs if isinstance(rv.owner.op, AutoBalanceRV)]


def with_half_widths(model: pm.Model, half_widths: Mapping[str, float]) -> pm.Model:
    """Return a model whose automatic Balances have these half-widths as noise."""
    if not half_widths:
        return model
    graph, _ = fgraph_from_model(_copyable(model))
    for node in graph.toposort():
        if isinstance(node.op, ModelObservedRV) and node.op.name in half_widths:
            rv, value = node.inputs
            mu, shape = balance_parts(rv)[0], tuple(plain([value])[0].shape)
            balance = Balance.dist(mu, noise=half_widths[node.op.name], shape=shape)
            observed = node.op(rv.type.filter_variable(balance), value)
            graph.replace(node.outputs[0], observed, import_missing=True)
    return model_from_fgraph(graph, mutate_fgraph=True)


def without_undefined_imputations(model: pm.Model) -> pm.Model:
    """Make a Balance of each variable that PyMC would impute from parameters that are NaN."""
    unseen = [rv for rv in model.free_RVs if rv.name.endswith("_unobserved") and gaps_under(rv)]
    if not unseen:
        return model
    model = _copyable(model).copy()
    whole = named_tensors(model)
    names = [rv.name.removesuffix("_unobserved") for rv in unseen]
    for name in (name for name in names if name in whole.observed):
        [values] = evaluate([whole.values[name]])
        whole.observed[name].name = name
        if not family_of(whole.observed[name]).moving:
            raise ModelError(
                f"Some missing observations of '{name}' have missing predictors too, so PyMC "
                "cannot impute them. Drop those rows."
            )
        mu, noise = split_likelihood(whole.observed[name], np.isnan(values))
        model.deterministics.remove(model.named_vars.pop(name))
        for suffix, group in (("_observed", model.observed_RVs), ("_unobserved", model.free_RVs)):
            group.remove(rv := model.named_vars.pop(name + suffix))
            del model.values_to_rvs[model.rvs_to_values.pop(rv)], model.rvs_to_transforms[rv]
            model.rvs_to_initial_values.pop(rv, None)
        with model:
            dims = model.named_vars_to_dims.pop(name, None)
            Balance(name, mu, noise=noise, observed=values, dims=dims)
    return model


def without_transforms(model: pm.Model, rvs: Iterable[Variable], kinds: Container[str]) -> pm.Model:
    """Return a model in which those of `rvs` with these `kinds` of transform are taken as they are.

    A transform stays if it is all that bounds its variable.
    """
    chosen = [
        rv
        for rv in rvs
        if getattr(transform := model.rvs_to_transforms.get(rv), "name", "") in kinds
        and not constrains(transform, rv)
    ]
    return remove_value_transforms(_copyable(model), chosen) if chosen else model


def _copyable(model: pm.Model) -> pm.Model:
    """Return a view of a model without its initial values, since PyMC copies none that has any."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), rvs_to_initial_values={}, _parent=None)
    return view


def positional(rv: Variable) -> Variable:
    """Return a distribution of `pymc.dims` as an ordinary one, on the same parents."""
    if not isinstance(rv.owner.op, XRV):
        return rv
    _, named = lower_rv.transform(None, rv.owner)
    return named.owner.inputs[0]
