"""Whether a graph is affine in θ whatever its data, which may have no values or shapes yet."""

from pytensor import scalar as ps
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.sparse.math import Dot as SparseDot
from pytensor.sparse.math import StructuredDot
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape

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
    basic.ExtractDiag,
    basic.Join,
    basic.MakeVector,
    basic.Split,
    extra_ops.Repeat,
    JoinDims,
    SplitDims,
    Reshape,
    SpecifyShape,
    subtensor.AdvancedIncSubtensor,
    subtensor.AdvancedSubtensor,
    subtensor.IncSubtensor,
    subtensor.Subtensor,
)
_LINEAR_IN_EACH = (ps.Mul, Dot, Einsum, SparseDot, StructuredDot)
_LINEAR_IN_FIRST = (ps.TrueDiv, CheckAndRaise)


def is_affine(graph: FrozenFunctionGraph) -> bool:
    """Tell whether a graph is plainly affine in its first input.

    A False costs only speed: the integrals find the same structure once they have the data.
    """
    return all(_keeps_affine(node, moved) for node, moved in moved_by_first_input(graph))


def _keeps_affine(node: Apply, moved: list[int]) -> bool:
    op = core_op(node)
    op = op.scalar_op if isinstance(op, Elemwise) else op
    if isinstance(op, ps.Switch):
        return 0 not in moved
    if isinstance(op, extra_ops.CumOp):
        return bool(op.mode == "add")
    if isinstance(op, _LINEAR_IN_EACH):
        return len(moved) == 1
    if isinstance(op, _LINEAR_IN_FIRST):
        return moved == [0]
    return isinstance(op, _LINEAR)
