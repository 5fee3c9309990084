"""The checks that PyMC makes outside the curve: of priors' parameters, and in Deterministics."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle

from pymc_mee._graphs.tracing import require_checks
from pymc_mee._graphs.traversal import core_op, replaced, sources
from pymc_mee._model.description import Description, Scales
from pymc_mee._utils.typing import Array

_ALMOST_ZERO = 1e-100  # the data may put a scale at 0, as the limit of values that PyMC allows


def require_conditions(
    description: Description, scales: Scales, draw: Callable[[int, np.random.Generator], Array]
) -> None:
    """Refuse a model whose checks can fail under its priors, or do at the θ that `draw` gives."""
    latents = [latent.rv for latent in description.latents.values()]
    named = [*description.free.values(), *description.deterministics.values()]
    named += [observation.curve for observation in description.observations.values()]
    tensors = [x for x in named if _has_check([x], latents)] + list(_prior_checks(description))
    inside = {name: np.where(value == 0, _ALMOST_ZERO, value) for name, value in scales.items()}
    if tensors and (traced := description.trace(tensors, inside)).tape.checks:
        prior, label = description.prior(scales), description.parameters.label
        require_checks(traced, prior, label, lambda count: draw(count, np.random.default_rng(0)))


def _has_check(tensors: Sequence[Variable], stop: Sequence[Variable] = ()) -> bool:
    ops = {core_op(x.owner) for x in ancestors(tensors, stop) if x.owner and x not in stop}
    return any(
        isinstance(op, CheckAndRaise)
        or (isinstance(op, HasInnerGraph) and _has_check(op.inner_outputs))
        for op in ops
    )


def _prior_checks(description: Description) -> Iterator[Variable]:
    """Yield the checks that the logp of each dependent prior makes of its parameters."""
    source = description.source
    known = {rv: description.free[k] for k, rv in source.free.items() if k in description.free}
    known |= {rv: source.values[k].astype(rv.dtype) for k, rv in source.observed.items()}
    inputs = {rv: rv.type() for rv in known}  # so that PyMC takes the parents as given
    values = {inputs[rv]: tensor for rv, tensor in known.items()}
    for name, rv in source.free.items():
        while isinstance(rv.owner.op, DimShuffle):
            [rv] = rv.owner.inputs
        if sources(rv.owner.inputs, known).isdisjoint(known):
            continue
        parameters = replaced(rv.owner.inputs, inputs)
        given = rv.owner.clone_with_new_inputs(parameters).outputs[rv.index]
        value = rv.type()
        values[value] = pt.zeros_like(replaced([rv], known)[0], rv.dtype)
        for x in ancestors([pm.logp(given, value, warn_rvs=False)]):
            if getattr(x.owner_op, "can_be_replaced_by_ninf", False):
                check = Assert(f"{x.owner.op.msg}, in the prior of {name}")
                yield check(pt.zeros(()), *replaced(x.owner.inputs[1:], values))
