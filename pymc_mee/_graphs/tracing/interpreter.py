"""Walk a PyTensor graph, turning each variable into a constant or a symbolic value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.op import RNGConsumerOp

from pymc_mee._graphs.tracing.scalars import wide_dtype, widen
from pymc_mee._graphs.tracing.symbolic import Symbolic, Value
from pymc_mee._utils.errors import ModelError


class UntraceableError(Exception):
    """A shape or a number of steps depends on the parameters, or a value is not a real array."""


class UndrawnError(ModelError):
    """A random variable has no value."""


@dataclass
class Failure:
    """In place of a value that cannot be computed. It is harmless until an output needs it."""

    error: Exception
    last_row: Value = None  # of a scan whose length depends on the parameters


class Scope(dict[Any, Value]):
    """The values of a graph's variables. Data are read when they are first needed."""

    def __init__(self, known: Any) -> None:
        super().__init__(known)
        self.given = set(self)
        self._plans: list[tuple[Sequence[Variable], list[Any]]] = []

    def __missing__(self, variable: Any) -> Value:
        if isinstance(variable, Constant):
            value = widen(variable.data)
        elif isinstance(variable, SharedVariable):
            value = widen(variable.get_value(borrow=True))
        else:
            value = Failure(ModelError(f"The graph needs a value for its input '{variable}'."))
        self[variable] = value
        return value

    def compute(self, outputs: Sequence[Variable]) -> list[Value]:
        """Return the values of `outputs`, failures included."""
        self.run(self.schedule(outputs))
        return [self[output] for output in outputs]

    def schedule(self, outputs: Sequence[Variable]) -> list[Any]:
        """List, in order, the nodes that `outputs` still need."""
        nodes = list(toposort(outputs, blockers=self.keys()))
        self._plans.append((outputs, nodes))
        return nodes

    def is_wanted(self, variable: Variable) -> bool:
        """Whether a variable is an output, or is read by a node, of all that has been scheduled."""
        return any(
            variable in outputs or any(variable in node.inputs for node in nodes)
            for outputs, nodes in self._plans
        )

    def run(self, nodes: Sequence[Any]) -> None:
        for node in nodes:
            for variable, value in zip(node.outputs, self.results(node), strict=True):
                self.setdefault(variable, value)

    def results(self, node: Any) -> Sequence[Value]:
        values = [self[variable] for variable in node.inputs]
        try:
            if isinstance(node.op, RNGConsumerOp):
                results = self.draw(node, values)
            elif any(type(value) is Failure for value in values):
                results = lower_despite_failure(node.op, node, values, self)
            else:
                results = lower(node.op, node, values, self)
        except (ArithmeticError, AssertionError, IndexError, ValueError) as error:
            return [Failure(_explain(error, node))] * len(node.outputs)
        return [_typed(*pair) for pair in zip(results, node.outputs, strict=True)]

    def draw(self, node: Any, values: list[Value]) -> Sequence[Value]:
        """Return the outputs of a random node that was given no value."""
        raise UndrawnError(
            f"The graph depends on the random variable '{node.outputs[-1]}', which has no value "
            "here. Make it a named variable of the model, or replace it by data."
        )


def _typed(value: Value, variable: Any) -> Value:
    """Give its own type back to a constant that passed through a symbolic tensor as a float."""
    if type(value) is Symbolic or getattr(value, "dtype", None) != "float64":
        return value
    dtype = variable.type.dtype
    return value if dtype == "float64" else value.astype(wide_dtype(dtype), copy=False)


def _explain(error: Exception, node: Any) -> Exception:
    if isinstance(error, ModelError):
        return error
    names = ", ".join(f"'{variable.name}'" for variable in node.inputs if variable.name)
    subject = f"{node.op} of {names}" if names else node.op
    explained = ModelError(
        f"{subject} cannot be computed: {str(error).rstrip('. ')}. "
        "Check the shapes, indices and values of the data that it uses."
    )
    explained.__cause__ = error
    return explained


@singledispatch
def lower(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Return the values of a node's outputs. Each kind of Op registers its rule."""
    raise UntraceableError


@singledispatch
def lower_despite_failure(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    """Pass on an input's failure, unless the Op registers a way to do without that input."""
    error = next(value.error for value in values if type(value) is Failure)
    return [Failure(error)] * len(node.outputs)


def rule[F: Callable[..., Any]](*classes: type, despite_failure: bool = False) -> Callable[[F], F]:
    """Register a rule for some kinds of Op. One that is left out gets the general rule."""

    def register(function: F) -> F:
        for op_class in classes:
            lower.register(op_class, function)
            if despite_failure:
                lower_despite_failure.register(op_class, function)
        return function

    return register


def checked(values: list[Value]) -> list[Value]:
    """Return `values`, or raise the first failure among them."""
    for value in values:
        if type(value) is Failure:
            raise value.error
    return values


def require_constant(*values: Value) -> None:
    """Give up on the tape if any of `values` depends on the parameters."""
    if any(type(value) is Symbolic for value in values):
        raise UntraceableError
