"""The multipliers as a differentiable root of the balance equations F(λ, a) = 0.

By the implicit function theorem ∂λ/∂a = H⁻¹ ∂F/∂a, where H = −∂F/∂λ is the dual's Hessian. The
solver has H in factored form, so a pullback needs neither a Jacobian nor a second solve.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FrozenFunctionGraph, FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import vectorize_node_fallback
from pytensor.tensor.optimize import RootOp

from pymc_mee._graphs.ops.arguments import read_data, require_length
from pymc_mee._graphs.ops.curve_graph import CurveGraph, aliases, partial_derivatives
from pymc_mee._graphs.ops.density import density_of, read_box
from pymc_mee._graphs.ops.host import HostOp
from pymc_mee._graphs.ops.interpreted import interpreted
from pymc_mee._graphs.ops.normalizers import imbalance
from pymc_mee._graphs.ops.numerical import FrozenArrays, solution_of
from pymc_mee._numerics.solver import Solution
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array


class _OfSolution(HostOp):
    """The arguments are the box, the ends of the noise, the data of φ, and the observations."""

    @property
    def phi(self) -> FrozenFunctionGraph:
        return self.graphs[0]

    def solution(self, arguments: Sequence[Array]) -> Solution:
        lower, upper, low, high, *data, observed = arguments
        box, balances = FrozenArrays.of(lower, upper), FrozenArrays.of(low, high, observed)
        return solution_of((self.phi, FrozenArrays.of(*data)), box, balances)

    def equations(self, lam: TensorVariable, arguments: Sequence[Variable]) -> TensorVariable:
        lower, upper, low, high, *data, observed = arguments
        density = density_of(CurveGraph(self.phi, tuple(data)), lam, lower, upper)
        return imbalance(density, low, high, observed)


class Multipliers(_OfSolution):
    """λ."""

    def compute(self, *values: Array) -> Array:
        return self.solution(values).multipliers

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        pulled = InverseCurvature(self.phi)(*inputs, cotangents[0])
        lam, weights, *arguments = known = aliases([outputs[0], pulled, *inputs])
        gradients = partial_derivatives(self.equations(lam, arguments), arguments[:-1], weights)
        pairs = zip(gradients, arguments[:-1], strict=True)
        return [*(interpreted(gradient, known, like) for gradient, like in pairs), -pulled]


class InverseCurvature(_OfSolution):
    """H⁻¹v, for a vector v that follows the arguments; 0 on the rows that do not bind."""

    def compute(self, *values: Array) -> Array:
        return self.solution(values[:-1]).curvature.solve(values[-1])

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        pulled = self(*inputs[:-1], cotangents[0])
        arguments = aliases(inputs[:-1])
        lam = Multipliers(self.phi)(*arguments)
        [slope] = partial_derivatives(self.equations(lam, arguments), [lam], outputs[0])
        return [*partial_derivatives(slope, arguments, pulled), pulled]


class BalanceRoot(RootOp):
    """A root of the balance equations, found by the dual solver. Failure raises.

    The solver never calls the equations, but a `RootOp` is compared, hashed and printed by them.
    """

    def __init__(self, multipliers: Multipliers, arguments: Sequence[TensorVariable]) -> None:
        lam, *inner = (tensor.type() for tensor in (arguments[-1], *arguments))
        equations = multipliers.equations(lam, inner)
        super().__init__(lam, *inner, equations=equations, method="dual Newton", jac=False)
        self.multipliers = multipliers

    def make_node(self, *inputs: TensorVariable) -> Apply:
        return Apply(self, inputs, [inputs[0].type(), ps.bool("success")])

    def split_inputs(self, inputs: Sequence[Variable]) -> tuple[list, list]:
        """Keep rewrites from folding arguments into the equations: the solver needs them all."""
        return list(inputs[:1]), list(inputs[1:])

    def make_thunk(self, *args: Any, **kwargs: Any) -> Any:
        """Leave the equations uncompiled, as the solver does not call them."""
        return Op.make_thunk(self, *args, **kwargs)

    def prepare_node(self, *args: Any, **kwargs: Any) -> None:
        """Leave the equations uncompiled here too."""

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False  # left to `Multipliers`

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        outputs[0][0], outputs[1][0] = self.multipliers.run(*inputs[1:]), np.True_

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [shapes[0], ()]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False, False]] + [[True, False] for _ in node.inputs[1:]]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        return [disconnected_type(), *self.multipliers.pullback(inputs[1:], outputs, cotangents)]


@node_rewriter([BalanceRoot])
def _drop_equations(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    """Spare the backend an inner graph that never runs."""
    return [node.op.multipliers(*node.inputs[1:]), ps.constant(True)]


optdb.register("pymc_mee_root", dfs_rewriter(_drop_equations), "minimum_compile", position=0)


@_vectorize_node.register(BalanceRoot)
def _vectorize(op: BalanceRoot, node: Apply, *inputs: TensorVariable) -> list[Variable]:
    core = op.multipliers.make_node(*node.inputs[1:])
    return [*vectorize_node_fallback(core.op, core, *inputs[1:]).outputs, ps.constant(True)]


def solve_lambda(
    phi: Callable, lower: Any, upper: Any, *, noise: Any, observed: Any
) -> TensorVariable:
    """Return the multipliers λ at which :func:`balance_equations` vanish.

    The result is the output of a :class:`~pytensor.tensor.optimize.RootOp` that runs the solver
    of :func:`fit`. It is differentiable in the observations, the noise, the bounds and the tensors
    inside `phi`.

    Parameters
    ----------
    phi : callable
        Maps a tensor of shape ``(n,)`` to one of shape ``(r,)``. It is called once, and may close
        over other tensors.
    lower, upper : tensor_like, shape (n,)
        The corners of the box.
    noise, observed
        As in :func:`balance_equations`.

    Returns
    -------
    TensorVariable
        λ, of shape ``(r,)``. It is 0 for a missing observation and for a slack inequality.

    Raises
    ------
    InfeasibleError
        When the graph is evaluated on data that no density can match.

    Examples
    --------
    >>> import pymc_mee as mee
    >>> mee.solve_lambda(lambda a: a, [0.0], [1.0], noise=0, observed=[0.01]).eval().round(6)
    array([100.])
    """
    curve, lower, upper = read_box(phi, lower, upper)
    if max(lower.ndim, upper.ndim) > 1:
        raise ModelError(
            "`lower` and `upper` must be vectors with one entry for each parameter. "
            "Use `pytensor.graph.vectorize_graph` to solve a batch of problems."
        )
    low, high, observed = read_data(noise, observed)
    require_length("observed", observed.type.shape[0], curve.length)
    arguments = (lower, upper, low, high, *curve.data, observed)
    return BalanceRoot(Multipliers(curve.graph), arguments)(pt.zeros_like(observed), *arguments)[0]
