"""The PyMC model behind a Bambi formula."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc import Binomial, Deterministic, Model
from pymc.distributions.censored import CensoredRV
from pymc.model.fgraph import fgraph_from_model, model_free_rv, model_from_fgraph
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph

from pymc_mee._model.formula_data import (
    ROWS,
    Encoding,
    constant_encoding,
    encoded_data,
    group_encoding,
    refusal,
    term_encoding,
    trials_encoding,
)
from pymc_mee._utils.typing import Array

_CENTERED = "_centered"


def from_bambi(spec: Any) -> Model:
    """Return a copy of the model that takes new rows, and whose intercepts are Bambi's.

    Bambi centres the predictors and shifts the intercept back only after sampling. Here the free
    variable gets a suffix, and the shifted one is a Deterministic under the plain name. Bambi's
    graph holds the data as constants, so each predictor is written again on `pm.Data`.
    """
    if not spec.built:
        spec.build()
    original, parts = spec.backend.model, spec.backend.distributional_components
    graph, copies = fgraph_from_model(original)
    variables = {name: copies[x] for name, x in original.named_vars.items()}
    centered = {
        _name(part.component.intercept_term): part
        for part in parts.values()
        if part.design_matrix_without_intercept is not None
    }
    for name in centered:
        (rv, value), op = variables[name].owner.inputs, variables[name].owner.op
        value.name = value.name.replace(name, name + _CENTERED, 1)
        renamed = model_free_rv(rv, value, op.transform, name + _CENTERED, *op.dims)
        graph.replace(variables[name], renamed)
        variables[name] = renamed

    design, rewriter = parts[spec.family.likelihood.parent].component.design, _Rewriter(variables)
    replaced = {copies[part.output]: rewriter.predictor(part) for part in parts.values()}
    replaced |= rewriter.limits(variables[_name(spec.response_term)], design)
    with model_from_fgraph(_with_replaced(graph, replaced), mutate_fgraph=True) as model:
        for data in rewriter.data:
            columns = {f"{data.name}_column": range(width) for width in data.type.shape[1:]}
            model.add_coords(columns)
            model.register_data_var(data, (ROWS, *columns))
        for name, part in centered.items():
            level = model[name + _CENTERED]
            slopes = [model[_name(term)] for term in part.component.common_terms.values()]
            stacked = pt.concatenate([pt.atleast_Nd(x, n=level.ndim + 1) for x in slopes])
            shift = part.design_matrix_without_intercept.mean(0) @ stacked
            Deterministic(name, level - shift, dims=original.named_vars_to_dims.get(name))
    # The copy lists its variables in graph order, and tables should follow the formula.
    order = [x.name + _CENTERED * (x.name in centered) for x in original.free_RVs]
    model.free_RVs.sort(key=lambda rv: order.index(rv.name))
    for rv in model.observed_RVs:  # Bambi numbers the rows; note their index, as `Balance` does
        model.rvs_to_values[rv].tag.labels = [design.data.index]
    return model


class _Rewriter:
    """Writes the parts of a model that vary by row on `data`, given its named `variables`."""

    def __init__(self, variables: Mapping[str, Variable]) -> None:
        self.variables = variables
        self.data: list[Variable] = []

    def _data(self, stem: str, values: Array, encoding: Encoding) -> Any:
        name = f"{stem}_data"
        while name in self.variables or any(x.name == name for x in self.data):
            name += "_"
        self.data.append(encoded_data(name, values, encoding))
        return self.data[-1]

    def _term(self, stem: str, term: Any, design: Any) -> Any:
        values = np.array(term.data, float)
        return self._data(stem, values, term_encoding(term, design, values.shape[1:]))

    def predictor(self, part: Any) -> Variable:
        """Return the linear predictor of one parameter, with a last axis for any classes."""
        component, design = part.component, part.component.design
        classes = (None,) * (part.output.ndim - 1)
        terms = [self.variables[_name(x)] for x in [component.intercept_term] if x]
        for offset in component.offset_terms.values():
            terms.append(self._term(offset.name, offset.term, design)[:, *classes])
        if common := list(component.common_terms.values()):
            columns = [self._term(_name(x), x.term, design) for x in common]
            matrix = pt.concatenate([pt.atleast_2d(x, left=False) for x in columns], axis=1)
            if part.design_matrix_without_intercept is not None:
                matrix -= part.design_matrix_without_intercept.mean(0)
            slopes = [pt.atleast_Nd(self.variables[_name(x)], n=1 + len(classes)) for x in common]
            terms.append(matrix @ pt.concatenate(slopes))
        for term in component.group_specific_terms.values():
            name, written = _name(term), term.term
            groups = np.array(term.group_index)
            effects = self.variables[name][
                self._data(f"{name}_group", groups, group_encoding(written.factor, design))
            ]
            if written.kind != "intercept":
                values = self._term(name, written.expr, design)
                if effects.ndim > 1 + len(classes):
                    effects = (effects * values[..., *classes]).sum(axis=1)
                else:
                    effects *= values.ravel()[:, *classes]
            terms.append(effects)
        terms += [self.variables[_name(x)] for x in component.hsgp_terms.values()]
        if component.hsgp_terms or len(terms) == bool(component.intercept_term):
            encoding = _NO_HSGP if component.hsgp_terms else constant_encoding(component.name, 0)
            zeros = self._data(component.name, np.zeros(len(design.data)), encoding)
            terms.append(zeros[:, *classes])
        return pt.add(*terms)

    def limits(self, observed: Variable, design: Any) -> dict[Variable, Variable]:
        """Return data in place of the trials or the censoring of the `observed` variable."""
        node, response = observed.owner.inputs[0].owner, design.response.term.term
        if isinstance(node.op, Binomial):
            trials = node.op.dist_params(node)[0]
            values = design.response.design_matrix[:, 1]
            return {trials: self._data("trials", values, trials_encoding(response, design))}
        if not isinstance(node.op, CensoredRV):
            return {}
        # Bambi's limits are the censored readings themselves, so new rows have none.
        limits = zip(node.inputs[1:], ["lower", "upper"], [-np.inf, np.inf], strict=True)
        return {x: self._data(k, x.data, constant_encoding(k, end)) for x, k, end in limits}


_NO_HSGP = refusal(
    "The formula has an hsgp() term, whose basis only Bambi can extend to new rows. Pass "
    '`fit.sample(of="estimate")` and the rows to the Bambi model\'s own `predict`.'
)


def _with_replaced(graph: Any, replaced: Mapping[Variable, Variable]) -> FunctionGraph:
    """Return a model's graph with some tensors replaced by others, whose length may be unknown."""
    new = dict(replaced)
    for node in graph.toposort():
        if any(x in new for x in node.inputs):
            inputs = [new.get(x, x) for x in node.inputs]
            outputs = node.clone_with_new_inputs(inputs, strict=False).outputs
            new = dict(zip(node.outputs, outputs, strict=True)) | new
    changed: Any = FunctionGraph(outputs=[new.get(x, x) for x in graph.outputs], clone=False)
    changed._coords, changed._dim_lengths = graph._coords, graph._dim_lengths
    return changed


def _name(term: Any) -> str:
    return term.alias or term.name
