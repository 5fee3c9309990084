"""A private copy of a model's graph, as plain tensors, that later edits cannot reach."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np
import pytensor
from pymc import Model
from pymc.distributions.distribution import PartialObservedRV
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.tensor import constant
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.subtensor import AdvancedIncSubtensor
from pytensor.tensor.type import DenseTensorType

from pymc_mee._graphs.tracing import evaluate
from pymc_mee._graphs.traversal import has_named_dims, rebuild, sources
from pymc_mee._model.own_data import DataCopier

type Tensors = dict[str, Variable]


@dataclass(frozen=True)
class Snapshot:
    """The named tensors of a model, each group in the model's order."""

    free: Tensors
    observed: Tensors
    values: Tensors  # of the observed variables; NaN where missing
    deterministics: Tensors
    data: Tensors
    dim_lengths: Tensors

    @property
    def tensors(self) -> list[Variable]:
        return [tensor for group in self._groups() for tensor in group.values()]

    def map(self, function: Callable[[Variable], Variable]) -> "Snapshot":
        """Apply `function` to every tensor."""
        return Snapshot(*({k: function(v) for k, v in group.items()} for group in self._groups()))

    def _groups(self) -> list[Tensors]:
        return [getattr(self, group.name) for group in fields(self)]


def take_snapshot(model: Model) -> Snapshot:
    """Copy the graph's nodes and data, and give it shared variables of its own."""
    snapshot = named_tensors(model)
    if any(has_named_dims(tensor) for tensor in snapshot.tensors):
        snapshot = _lower(snapshot)
    return snapshot.map(rebuild(snapshot.tensors, partial(_detach, DataCopier(), {})).__getitem__)


def named_tensors(model: Model) -> Snapshot:
    """Return the model's own tensors, with those that PyMC split at missing values rejoined."""
    snapshot = Snapshot(
        free={rv.name: rv for rv in model.free_RVs},
        observed={rv.name: rv for rv in model.observed_RVs},
        values={rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs},
        deterministics={tensor.name: tensor for tensor in model.deterministics},
        data={tensor.name: tensor for tensor in model.data_vars},
        dim_lengths=dict(model.dim_lengths),
    )
    for name in list(snapshot.deterministics):
        if f"{name}_observed" in snapshot.observed and f"{name}_unobserved" in snapshot.free:
            snapshot = _rejoin(snapshot, name)
    return snapshot


def _lower(snapshot: Snapshot) -> Snapshot:
    """Turn the variables of `pymc.dims` into plain tensors."""
    snapshot = snapshot.map(lambda tensor: tensor.values if has_named_dims(tensor) else tensor)
    lowered = rewrite_graph(snapshot.tensors, include=("lower_xtensor",), clone=True)
    return snapshot.map(dict(zip(snapshot.tensors, lowered, strict=True)).__getitem__)


def _detach(
    copier: DataCopier, twins: dict[Variable, Variable], old: Variable, new: Variable
) -> Variable:
    """Replace a shared variable by a twin. `set_value` swaps arrays, so they can share one."""
    new = copier.variable(new)
    if has_named_dims(old):
        return new
    shared = old
    if old.owner and len(old.owner.inputs) == 1 and has_named_dims(old.owner.inputs[0]):
        [shared] = old.owner.inputs
    if not isinstance(shared, SharedVariable):
        return new
    if isinstance(old.type, RandomType):
        return pytensor.shared(np.random.default_rng(0), borrow=True)
    # Data of `pymc.dims` are converted anew at each use, and all uses must meet in one twin.
    if shared not in twins:
        shape = {"shape": old.type.shape} if isinstance(old.type, DenseTensorType) else {}
        value = copier.values(shared.get_value(borrow=True))
        twins[shared] = pytensor.shared(value, name=shared.name, borrow=True, **shape)
        twins[shared].tag = copy(shared.tag)  # which holds the encoding of a formula's term
    return twins[shared]


def _rejoin(snapshot: Snapshot, name: str) -> Snapshot:
    """Undo PyMC's split of a variable with missing values.

    An imputed predictor stays split: its missing values are parameters of other variables.
    """
    seen, unseen = f"{name}_observed", f"{name}_unobserved"
    part, joined = snapshot.observed[seen], snapshot.deterministics[name]
    others = [
        rv for k, rv in (snapshot.free | snapshot.observed).items() if k not in (seen, unseen)
    ]
    if snapshot.free[unseen] in sources(others):
        return snapshot

    node = part.owner
    if isinstance(node.op, PartialObservedRV):
        whole = node.inputs[0]
    else:
        # PyMC has indexed each parameter with the mask.
        parameters = [tensor.owner.inputs[0] for tensor in node.op.dist_params(node)]
        whole = node.op.make_node(node.inputs[0], None, *parameters).default_output()
    while not isinstance(joined.owner.op, AdvancedIncSubtensor):
        [joined] = joined.owner.inputs
    present, known = evaluate([joined.owner.inputs[2], snapshot.values[seen]])
    values = np.full(present.shape + known.shape[1:], np.nan)
    values[present] = known

    def renamed(group: Tensors, tensor: Variable) -> Tensors:
        return dict((name, tensor) if k == seen else (k, v) for k, v in group.items())

    snapshot = replace(
        snapshot,
        free={k: v for k, v in snapshot.free.items() if k != unseen},
        observed=renamed(snapshot.observed, whole),
        values=renamed(snapshot.values, constant(values)),
        deterministics={k: v for k, v in snapshot.deterministics.items() if k != name},
    )
    copies = rebuild(snapshot.tensors, lambda old, new: whole if old is joined else new)
    return snapshot.map(copies.__getitem__)
