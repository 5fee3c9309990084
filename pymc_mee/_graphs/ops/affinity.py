"""Whether a graph is affine in θ whatever its data, which may have no values or shapes yet.

This only picks the closed form of a normaliser while its graph is being built. Wherever the data
are known, ask a trace: `Trace.is_affine` or `Trace.is_linear_in`.
"""

from pytensor import scalar as ps
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_mee._graphs.op_classes import op_classes
from pymc_mee._graphs.traversal import core_op, moved_by_first_input

# Linear in their floating-point inputs together; the others are shapes, axes and indices.
_LINEAR = (
    ps.Add,
    ps.Sub,
    ps.Neg,
    ps.Identity,
    ps.Second,
    Sum,
    DimShuffle,
    basic.Alloc,
    basic.Join,
    basic.MakeVector,
    Reshape,
    SpecifyShape,
    subtensor.AdvancedIncSubtensor,
    subtensor.AdvancedSubtensor,
    subtensor.IncSubtensor,
    subtensor.Subtensor,
    *op_classes("tensor.basic", "ExtractDiag", "Split"),
    *op_classes("tensor.extra_ops", "Repeat"),
    *op_classes("tensor.reshape", "JoinDims", "SplitDims"),
)
_LINEAR_IN_EACH = (
    ps.Mul,
    Dot,
    *op_classes("tensor.einsum", "Einsum"),
    *op_classes("sparse.math", "Dot", "StructuredDot"),
)
_CUMULATIVE = op_classes("tensor.extra_ops", "CumOp")
_LINEAR_IN_FIRST = (ps.TrueDiv, CheckAndRaise)


def is_affine(graph: FrozenFunctionGraph) -> bool:
    """Tell whether a graph is plainly affine in its first input.

    A False costs only speed: the integrals find the same structure once they have the data.
    """
    return all(_keeps_affine(node, moved) for node, moved in moved_by_first_input(graph))


def _keeps_affine(node: Apply, moved: list[int]) -> bool:
    op = core_op(node)
    op = op.scalar_op if isinstance(op, Elemwise) else op
    if not all(getattr(y.type, "dtype", "").startswith("float") for y in node.outputs):
        return False  # integers round
    if isinstance(op, ps.Switch):
        return 0 not in moved
    if isinstance(op, _CUMULATIVE):
        return bool(op.mode == "add")
    if isinstance(op, _LINEAR_IN_EACH):
        return len(moved) == 1
    if isinstance(op, _LINEAR_IN_FIRST):
        return moved == [0]
    return isinstance(op, _LINEAR)
