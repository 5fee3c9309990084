"""The PyMC model behind a Bambi formula."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc import Binomial, CustomDist, Deterministic, Model, Multinomial
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.model.fgraph import (
    fgraph_from_model,
    model_deterministic,
    model_free_rv,
    model_from_fgraph,
)
from pytensor.compile.builders import SymbolicOp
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
    total_encoding,
    trials_encoding,
)
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import refuse_fractions

_CENTERED = "_centered"


def from_bambi(spec: Any) -> Model:
    """Return a copy of the model that takes new rows, and whose intercepts are Bambi's.

    Bambi centres the predictors and shifts the intercept back only after sampling. Here the free
    variable gets a suffix, and the shifted one is a Deterministic under the plain name. Bambi's
    graph holds the data as constants, so each predictor is written again on `pm.Data`.
    """
    if not spec.built:
        if Model.get_context(error_if_none=False) is not None:
            raise ModelError(
                "The Bambi model would be built into the enclosing PyMC model. Move this call out "
                "of the `with` block."
            )
        spec.build()
    original, parts = spec.backend.model, spec.backend.distributional_components
    if original[response := _name(spec.response_term)].dtype.startswith("int"):
        readings = np.asarray(spec.response_term.data, float)  # any weights follow the counts
        refuse_fractions(readings.reshape(len(readings), -1)[:, 0], response)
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

    design = parts[spec.family.likelihood.parent].component.design
    _redefine_as_in_results(spec, graph, variables)

    rewriter = _Rewriter(variables)
    replaced = rewriter.limits(variables[response], design)
    for part in parts.values():
        if isinstance(part.output, Variable):
            replaced |= _with_first_class(graph, copies[part.output], rewriter.predictor(part))
    weighted = partial(_weighted, spec) if spec.response_term.is_weighted else None
    changed = _with_replaced(graph, replaced, weighted)
    with model_from_fgraph(changed, mutate_fgraph=True) as model:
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


def _redefine_as_in_results(spec: Any, graph: Any, variables: dict[str, Variable]) -> None:
    """Give Deterministics the form that they have in Bambi's results, which its `predict` needs."""

    def redefine(name: str, value: Variable, dims: Sequence[str]) -> None:
        old, variables[name] = variables[name], variables[name].owner.inputs[0]
        graph.add_output(model_deterministic(value, name, *dims), import_missing=True)
        graph.replace(old, variables[name])

    parent, dims = (
        spec.parameters[spec.family.likelihood.parent],
        spec.backend.model.named_vars_to_dims,
    )
    if "threshold" in spec.family.likelihood.params:  # the model has the thresholds' probabilities
        node = variables[_name(spec.response_term)].owner.inputs[0].owner
        redefine(_name(parent), node.op.dist_params(node)[0], dims[_name(parent)])
    for name in map(_name, parent.group_specific_terms.values()):
        has_classes = len(dims[name]) == 2 and dims[name][1] in spec.response_term.coords
        if has_classes and spec.backend.model[name] in spec.backend.model.deterministics:
            redefine(name, variables[name].owner.inputs[0].T, dims[name][::-1])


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
            terms.append(self._term("offset", offset.term, design).ravel()[:, *classes])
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
        if isinstance(node.op, Binomial | Multinomial):
            trials, readings = node.op.dist_params(node)[0], design.response.design_matrix
            if isinstance(node.op, Binomial):
                values, encoding = readings[:, 1], trials_encoding(response, design)
            else:
                values, encoding = readings.sum(axis=1), total_encoding(response, design)
            return {trials: self._data("trials", values, encoding)}
        if not isinstance(node.op, CensoredRV):
            return {}
        # Bambi's limits are the censored readings themselves, so new rows have none.
        limits = zip(node.inputs[1:], ["lower", "upper"], [-np.inf, np.inf], strict=True)
        return {x: self._data(k, x.data, constant_encoding(k, end)) for x, k, end in limits}


_NO_HSGP = refusal(
    "The formula has an hsgp() term, whose basis only Bambi can extend to new rows. Pass "
    '`fit.sample(of="estimate")` and the rows to the Bambi model\'s own `predict`.'
)


def _with_first_class(graph: Any, old: Variable, predictor: Any) -> dict[Variable, Variable]:
    """Pair a predictor with what it replaces. For classes, that has a column of zeros in front."""
    if predictor.ndim == 1:
        return {old: predictor}
    [(broadcast, _)] = graph.clients[old]
    [(padding, _)] = graph.clients[broadcast.out]
    return {padding.out: pt.concatenate([pt.zeros_like(predictor[:, :1]), predictor], axis=1)}


def _weighted(spec: Any, size: Variable, *inputs: Variable) -> Any:
    """Return Bambi's weighted likelihood on other inputs, the last of which is its generator."""
    from bambi.backend import utils  # type: ignore[import-untyped]

    family = utils.get_distribution_from_likelihood(spec.family.likelihood)
    logp = partial(utils.make_weighted_logp(family), weights=spec.response_term.data[:, 1])
    return CustomDist.dist(*inputs[:-1], dist=utils.create_cdist(family), logp=logp, size=size)


def _with_replaced(
    graph: Any, replaced: Mapping[Variable, Variable], custom: Callable[..., Any] | None
) -> FunctionGraph:
    """Return a model's graph with some tensors replaced by others, whose length may be unknown.

    A `CustomDist` holds the lengths of its inputs, and keeps them unless `custom` makes it anew.
    """
    new = dict(replaced)
    for node in graph.toposort():
        if any(x in new for x in node.inputs):
            inputs = [new.get(x, x) for x in node.inputs]
            if isinstance(node.op, CustomSymbolicDistRV):
                kept = (x.type.filter_variable(y) for x, y in zip(node.inputs, inputs, strict=True))
                outputs = (custom(*inputs).owner if custom else node.op.make_node(*kept)).outputs
            elif isinstance(node.op, SymbolicOp):
                outputs = node.op(*inputs, return_list=True)
            else:
                outputs = node.op.make_node(*inputs).outputs
            for old, fresh in zip(node.outputs, outputs, strict=True):
                new.setdefault(old, fresh)
    changed: Any = FunctionGraph(outputs=[new.get(x, x) for x in graph.outputs], clone=False)
    changed._coords, changed._dim_lengths = graph._coords, graph._dim_lengths
    return changed


def _name(term: Any) -> str:
    return term.alias or term.name
