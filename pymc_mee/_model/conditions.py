"""The checks that PyMC makes outside the curve: of priors' parameters, and in Deterministics."""

from collections.abc import Callable, Iterator, Sequence

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle

from pymc_mee._graphs.tracing import require_checks
from pymc_mee._graphs.traversal import core_op, rebuild, sources
from pymc_mee._model.description import Description, Scales
from pymc_mee._utils.typing import Array


def require_conditions(
    description: Description, scales: Scales, draw: Callable[[int], Array]
) -> None:
    """Refuse a model whose checks can fail under its priors, or do at the θ that `draw` gives."""
    latents = [latent.rv for latent in description.latents.values()]
    named = [*description.free.values(), *description.deterministics.values()]
    named += [observation.curve for observation in description.observations.values()]
    tensors = [x for x in named if _has_check([x], latents)] + list(_prior_checks(description))
    if tensors and (traced := description.trace(tensors, scales)).tape.checks:
        require_checks(traced, description.prior(scales), description.parameters.label, draw)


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
    for name, rv in source.free.items():
        while isinstance(rv.owner.op, DimShuffle):
            [rv] = rv.owner.inputs
        if sources(rv.owner.inputs, known).isdisjoint(known):
            continue
        logp = pm.logp(rv, pt.zeros(rv.shape, rv.dtype), warn_rvs=False)
        for x in ancestors([logp], [rv, *rv.owner.inputs]):
            if x not in rv.owner.inputs and getattr(x.owner_op, "can_be_replaced_by_ninf", False):
                message = f"{x.owner.op.msg}, in the prior of {name}"
                check = Assert(message)(pt.zeros(()), *x.owner.inputs[1:])
                yield rebuild([check], lambda old, new: known.get(old, new))[check]
