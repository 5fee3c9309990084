"""The rule for PyMC's `DifferentialEquation`, whose right-hand side gets a tape of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.ode import DifferentialEquation

from pymc_mee._graphs.tracing.interpreter import Failure, Scope, UntraceableError, checked, rule
from pymc_mee._graphs.tracing.program import Program
from pymc_mee._graphs.tracing.rules.opaque import call_batched, lower_opaque
from pymc_mee._graphs.tracing.stepping import integrate
from pymc_mee._graphs.tracing.symbolic import (
    Symbolic,
    Value,
    concatenate,
    constants_of,
    find_tape,
    ids_of,
)
from pymc_mee._graphs.tracing.tape import CONSTANT, Tape
from pymc_mee._utils.typing import Array


@dataclass
class _Solver:
    """Maps the start and the parameters, joined in rows, to the states at the Op's times."""

    program: Program
    varying: Array  # the states whose slopes the program gives
    constants: Array  # the slopes of the others
    origin: float
    times: Array  # elapsed since the origin
    backward: bool
    reads_time: bool

    def __call__(self, inputs: Array) -> list[Array]:
        start, parameters = np.split(np.ascontiguousarray(inputs.T), [len(self.constants)])
        path = integrate(self._slope, start, parameters, self.times)
        return [path.transpose(2, 0, 1)]

    def _slope(self, state: Array, elapsed: Array, parameters: Array) -> Array:
        inputs = state
        if self.reads_time:
            time = self.origin - elapsed if self.backward else self.origin + elapsed
            inputs = np.concatenate([state, time[None]])
        slope = self.program(inputs, parameters)
        if slope.shape != state.shape:
            computed, slope = slope, np.tile(self.constants[:, None], len(elapsed))
            slope[self.varying] = computed
        return -slope if self.backward else slope


def _right_hand_side(op: Any) -> tuple[Tape, Value]:
    """Trace the slopes as a function of the states, the time and the parameters, in that order."""
    state, time, theta = (
        pt.vector(shape=(op.n_states,), dtype="float64"),
        pt.dscalar(),
        pt.dvector(),
    )
    slopes = op.func(state, time, theta)
    slopes = pt.atleast_1d(slopes) if isinstance(slopes, pt.TensorVariable) else pt.stack(slopes)
    tape = Tape(op.n_states + 1 + op.n_theta)
    inputs = Symbolic(tape, np.arange(tape.size))
    known = {state: inputs[: op.n_states], time: inputs[op.n_states]}
    return tape, checked(Scope(known | {theta: inputs[op.n_states + 1 :]}).compute([slopes]))[0]


@rule(DifferentialEquation)
def _lower_ode(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    times = np.array(op.times, float)
    gaps = np.diff(times, prepend=op.t0)
    one_way = gaps.any() and (np.all(gaps >= 0) or np.all(gaps <= 0))
    as_declared = [value.shape for value in values] == [(op.n_states,), (op.n_theta,)]
    # Even at known values, since the Op's first call compiles for many seconds.
    known = find_tape(values) is None
    if (known and scope.is_wanted(node.outputs[1])) or not (one_way and as_declared):
        return lower_opaque(op, node, values, scope)
    try:
        tape, slopes = _right_hand_side(op)
    except UntraceableError:
        return lower_opaque(op, node, values, scope)
    if tape.checks:  # only the Op's own solver makes them along the path
        return lower_opaque(op, node, values, scope)
    varying = np.flatnonzero(ids_of(slopes) != CONSTANT)
    outputs, read = ids_of(slopes)[varying], np.zeros(tape.size, bool)
    read[outputs] = True
    tape.mark_ancestors(read)
    reads_time, inputs = bool(read[op.n_states]), np.arange(tape.n_parameters)
    program = Program(tape, outputs, inputs[: op.n_states + reads_time], inputs[op.n_states + 1 :])
    elapsed, backward = np.abs(times - op.t0), times[-1] < op.t0
    solver = _Solver(program, varying, constants_of(slopes), op.t0, elapsed, backward, reads_time)
    states: Value
    if known:
        [[states]] = solver(np.concatenate(values, dtype=float)[None])
    else:
        [states] = call_batched(solver, [concatenate(values)], [(len(times), op.n_states)])
    return [states, Failure(UntraceableError())]  # the sensitivities need the Op's own solver
