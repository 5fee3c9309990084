"""Evaluate PyTensor graphs without compiling them: once, or at many parameter values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable, clone_get_equiv
from pytensor.graph.traversal import ancestors
from scipy import sparse

from pymc_mee._graphs.tracing.coupling import UNCOUPLED, Coupling
from pymc_mee._graphs.tracing.design import design_matrix
from pymc_mee._graphs.tracing.interpreter import Scope, UntraceableError, checked
from pymc_mee._graphs.tracing.jacobian import Jacobian
from pymc_mee._graphs.tracing.program import Program
from pymc_mee._graphs.tracing.pruning import Needed, needed_by
from pymc_mee._graphs.tracing.rules.opaque import PointByPoint, call_batched, probe_shapes
from pymc_mee._graphs.tracing.scalars import wide_dtype, widen
from pymc_mee._graphs.tracing.symbolic import (
    ByColumns,
    Symbolic,
    Value,
    concatenate,
    constants_of,
    ids_of,
)
from pymc_mee._graphs.tracing.tape import CONSTANT, Tape, is_operator
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.matrices import best_storage, embed
from pymc_mee._utils.operators import MANY_UNKNOWNS
from pymc_mee._utils.typing import Array, Matrix

NO_PARAMETERS = np.empty(0, int)
_FEW_OUTPUTS = 100  # whose slopes come from the adjoint, one by one
_MOST_REPEATED = 2**32  # inputs times outputs of a matrix that is repeated for each column


class Trace:
    """Tensors as a function of one flat vector of parameters, with the data frozen."""

    def __init__(
        self, tape: Tape, values: Sequence[Value], unroll: Callable[[], "Trace"] | None = None
    ) -> None:
        self.tape, self._unroll = tape, unroll
        self.shapes: list[tuple[int, ...]] = [value.shape for value in values]
        flat = concatenate([value.reshape(-1) for value in values]) if values else np.empty(0)
        self.size: int = flat.size
        self.n_parameters = tape.n_parameters
        self.constants = constants_of(flat)
        ids = ids_of(flat)
        self.rows = np.flatnonzero(ids != CONSTANT)  # the outputs that depend on a parameter
        self.ids = ids if len(self.rows) == self.size else ids[self.rows]
        self._design: tuple[Array, Matrix] | None = None  # the last one, which may be large

    @cached_property
    def needed(self) -> Needed:
        return needed_by(self.tape, self.ids)

    @cached_property
    def is_affine(self) -> bool:
        """Whether all outputs are affine in all parameters together."""
        return all(step.is_linear or is_operator(step) for *_, step in self.needed)

    @cached_property
    def _operators(self) -> list[Any]:
        return [step.function for *_, step in self.needed if is_operator(step)]

    @property
    def is_implicit(self) -> bool:
        """Whether the outputs are affine through operators, and best left without a matrix."""
        if not (self._unroll and self._operators and self.is_affine):
            return False
        # Products from one side leave small independent blocks, as in a regression of many outputs.
        own = [x for x in self._operators if type(x) is ByColumns]
        is_one_side = len(own) == len(self._operators) and (
            len(own) == 1 or sum(x.shape[1] for x in own) <= self.n_parameters
        )
        return not is_one_side or sum(math.prod(x.shape) for x in own) > _MOST_REPEATED

    @property
    def unrolled(self) -> "Trace":
        """The same with a matrix for each operator, which shows what interacts with what."""
        return self._unrolled if self._unroll and self._operators else self

    @cached_property
    def _unrolled(self) -> "Trace":
        assert self._unroll is not None
        return self._unroll()

    @cached_property
    def coupling(self) -> Coupling:
        return Coupling(self.tape, self.needed)

    @property
    def is_linear_in(self) -> Array:
        """Whether each parameter enters only through a constant column, whatever the others are."""
        return self.coupling.labels[: self.n_parameters] == UNCOUPLED

    def parameters_behind(self, row: int | None = None) -> list[int]:
        """Return the parameters that one output depends on, or that any does."""
        reached = np.zeros(self.tape.size, bool)
        reached[self.ids if row is None else self.ids[self.rows == row]] = True
        self.tape.mark_ancestors(reached)
        return np.flatnonzero(reached[: self.n_parameters]).tolist()

    def design(self, parameters: Array) -> Matrix:
        """Return the constant columns of `parameters`, which must enter only linearly."""
        if self._design is None or not np.array_equal(self._design[0], parameters):
            with np.errstate(all="ignore"):
                columns = design_matrix(self.tape, self.ids, self.needed, parameters)
            self._design = parameters, best_storage(embed(columns, self.rows, self.size))
        return self._design[1]

    @cached_property
    def _jacobian(self) -> Jacobian:
        linear = np.flatnonzero(self.is_linear_in)
        return Jacobian(
            self.tape, self.ids, self.rows, self.needed, self.coupling.labels, self.design(linear)
        )

    def jacobian(self, theta: Array) -> Matrix:
        """Return the derivatives ``(size, n)`` at one point, as CSR if large and mostly zero.

        The result may share memory with the data, and must not be written to.
        """
        if self.size <= _FEW_OUTPUTS and self.is_implicit:
            return np.eye(self.size) @ self.design(np.arange(self.n_parameters))
        with np.errstate(all="ignore"):
            return self.unrolled._jacobian(np.asarray(theta, float))

    @cached_property
    def _program(self) -> Program:
        return Program(
            self.tape, self.ids, np.arange(self.n_parameters), NO_PARAMETERS, self.needed
        )

    def __call__(self, theta: Array) -> Array:
        """Map points ``(N, n)`` to all outputs, flat and concatenated: ``(N, size)``."""
        theta = np.asarray(theta, float)
        result = np.empty((len(theta), self.size))
        rows: Any = slice(None)
        if len(self.rows) < self.size:
            result[:], rows = self.constants, self.rows
        with np.errstate(all="ignore"):
            for chunk in self._program.chunks(len(theta)):
                result[chunk, rows] = self._program(np.ascontiguousarray(theta[chunk].T)).T
        return result


def _variables(outputs: Sequence[Any]) -> list[Variable]:
    return [x if isinstance(x, Variable) else pt.as_tensor(np.asarray(x)) for x in outputs]


def _known(givens: Mapping[Any, Any] | None) -> dict[Any, Any]:
    return {
        variable: np.asarray(value, wide_dtype(variable.type.dtype))
        if hasattr(variable.type, "dtype") and not sparse.issparse(value)
        else value
        for variable, value in (givens or {}).items()
    }


def evaluate(outputs: Sequence[Any], givens: Mapping[Any, Any] | None = None) -> list[Array]:
    """Compute tensors once, as float64, int64 or bool.

    Shared data have their current values, and `givens` maps any variable to the value to use.
    """
    with np.errstate(all="ignore"):
        values = checked(Scope(_known(givens)).compute(_variables(outputs)))
    return [value.copy() if isinstance(value, np.ndarray) else value for value in values]


def trace(
    outputs: Sequence[Any],
    parameters: Sequence[Variable],
    givens: Mapping[Any, Any] | None = None,
    *,
    shapes: Sequence[Any] | None = None,
    is_log_density: bool = False,
    operators: bool = False,
) -> Trace:
    """Record `outputs` as a function of `parameters`, flattened and joined in that order.

    `shapes` are the parameters' own, and default to those that the graph declares. In a log
    density, a distribution whose parameters are out of their range gives −inf. With `operators`,
    large linear maps of many parameters are recorded whole.
    """
    outputs, known = _variables(outputs), _known(givens)
    if shapes is None:
        shapes = evaluate([pt.as_tensor(parameter.shape) for parameter in parameters], givens)
    ends = [0, *accumulate(int(math.prod(shape)) for shape in shapes)]
    tape = Tape(ends[-1], is_log_density=is_log_density)
    tape.takes_operators = operators and tape.n_parameters > MANY_UNKNOWNS
    symbols = {
        parameter: Symbolic(tape, np.arange(start, end).reshape(shape))
        if end > start
        else np.zeros(shape)
        for parameter, shape, start, end in zip(parameters, shapes, ends, ends[1:], strict=False)
    }
    with np.errstate(all="ignore"):
        try:
            values = checked(Scope(known | symbols).compute(outputs))
        except UntraceableError:
            tape.checks.clear()  # the call makes them
            values = _as_one_call(outputs, symbols, known)
    if any(np.iscomplexobj(value) for value in values if type(value) is not Symbolic):
        raise ModelError("The model has complex values. Take their real part or modulus.")
    unroll = partial(trace, outputs, parameters, givens, shapes=shapes)
    return Trace(tape, values, unroll if tape.takes_operators else None)


@dataclass
class _WholeGraph:
    """A whole graph, evaluated afresh at each point."""

    outputs: list[Any]
    parameters: list[Any]
    known: dict[Any, Any]

    def __call__(self, *values: Array) -> list[Array]:
        return evaluate(self.outputs, self.known | dict(zip(self.parameters, values, strict=True)))


def _as_one_call(outputs: list[Any], symbols: dict[Any, Value], known: dict[Any, Any]) -> list[Any]:
    """Record a graph whose inner shapes change with the parameters as a black box."""
    used = list(ancestors(outputs, blockers=[*symbols, *known]))
    data = {x: widen(x.get_value(borrow=True)) for x in used if isinstance(x, SharedVariable)}
    given = data | known | symbols
    copies = {x: x.type() for x in used if x in given}
    cloned = clone_get_equiv(list(copies), outputs, memo=dict(copies), copy_orphans=False)
    free = [x for x in copies if type(given[x]) is Symbolic]
    function = _WholeGraph(
        [cloned[output] for output in outputs],
        [copies[x] for x in free],
        {copies[x]: given[x] for x in copies if x not in free},
    )
    arguments = [given[x] for x in free]
    shapes = probe_shapes(outputs, Scope(known | symbols), function, [x.shape for x in arguments])
    return call_batched(PointByPoint(function, shapes, "the model"), arguments, shapes)
