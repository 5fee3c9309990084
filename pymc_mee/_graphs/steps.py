"""Steps in a curve. Where one moves, an integral gains a term that no derivative shows."""

import numpy as np
from pytensor import scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.tensor import TensorType, floor_div

from pymc_mee._graphs.tracing import Trace
from pymc_mee._graphs.traversal import moved_by_first_input
from pymc_mee._utils.typing import Array

_ROUNDING = (ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero, ps.IntDiv)
_HALVINGS = 50  # which bring a chord down to rounding
_JUMP = 1e-6  # of φ's range, far more than a continuous φ changes over that distance


def steps_in(graph: FrozenFunctionGraph) -> list[Variable]:
    """Return the variables that are piecewise constant in θ, such as comparisons."""
    steps = (step_of(x) for node, _ in moved_by_first_input(graph) for x in node.outputs)
    return [step for step in steps if step is not None]


def step_of(variable: Variable) -> Variable | None:
    """Return what is piecewise constant and steps where an operation may make `variable` jump."""
    if variable.owner is None or not isinstance(variable.type, TensorType):
        return None
    operation = getattr(variable.owner.op, "scalar_op", None)
    if isinstance(operation, (*_ROUNDING, ps.Sign)) or not variable.dtype.startswith("float"):
        return variable
    return floor_div(*variable.owner.inputs) if isinstance(operation, ps.Mod) else None


def jumps_between(function: Trace, size: int, near: Array, far: Array) -> bool:
    """Whether the first `size` outputs jump where the others step, on chords between two rows."""
    start = function(near)
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        crossed = (function(middle) != start)[:, size:].any(axis=1, keepdims=True)
        near, far = np.where(crossed, near, middle), np.where(crossed, middle, far)
    gaps = np.abs(function(near) - function(far))[:, :size]
    return bool(np.any(gaps > _JUMP * np.nanmax(np.ptp(start[:, :size], axis=0))))
