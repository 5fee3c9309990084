"""The PyMC model behind a Bambi formula."""

from typing import Any

import pytensor.tensor as pt
from pymc import Deterministic, Model
from pymc.model.fgraph import fgraph_from_model, model_free_rv, model_from_fgraph

from pymc_mee._utils.errors import ModelError

_CENTERED = "_centered"


def from_bambi(spec: Any) -> Model:
    """Return a copy of the model in which each intercept means what it does in Bambi's results.

    Bambi centres the predictors and shifts the intercept back only after sampling. Here the free
    variable gets a suffix, and the shifted one is a Deterministic under the plain name.
    """
    if spec.backend is None:
        raise ModelError("The Bambi model has not been built. Call its build() method first.")
    original = spec.backend.model
    centered = {
        _name(part.component.intercept_term): part
        for part in spec.backend.distributional_components.values()
        if spec.center_predictors and part.component.intercept_term and part.component.common_terms
    }
    if not centered:
        return _with_row_labels(original, spec)

    graph, copies = fgraph_from_model(original)
    for name in centered:
        old = copies[original[name]]
        (rv, value), op = old.owner.inputs, old.owner.op
        value.name = value.name.replace(name, name + _CENTERED, 1)
        graph.replace(old, model_free_rv(rv, value, op.transform, name + _CENTERED, *op.dims))
    with model_from_fgraph(graph, mutate_fgraph=True) as model:
        for name, part in centered.items():
            level = model[name + _CENTERED]
            slopes = [model[_name(term)] for term in part.component.common_terms.values()]
            stacked = pt.concatenate([pt.atleast_Nd(x, n=level.ndim + 1) for x in slopes])
            shift = part.design_matrix_without_intercept.mean(0) @ stacked
            Deterministic(name, level - shift, dims=original.named_vars_to_dims.get(name))
    # The copy lists its variables in graph order, and tables should follow the formula.
    order = [x.name + _CENTERED * (x.name in centered) for x in original.free_RVs]
    model.free_RVs.sort(key=lambda rv: order.index(rv.name))
    return _with_row_labels(model, spec)


def _with_row_labels(model: Model, spec: Any) -> Model:
    """Note the table's index on the observations, as `Balance` does, since Bambi numbers them."""
    for rv in model.observed_RVs:
        model.rvs_to_values[rv].tag.labels = [spec.data.index]
    return model


def _name(term: Any) -> str:
    return term.alias or term.name
