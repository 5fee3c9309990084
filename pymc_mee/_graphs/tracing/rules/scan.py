"""The rule for `scan`, which is unrolled so that its structure shows like any other graph's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.scan.op import Scan

from pymc_mee._graphs.tracing.interpreter import (
    Failure,
    Scope,
    UntraceableError,
    checked,
    require_constant,
    rule,
)
from pymc_mee._graphs.tracing.rules.control import waive
from pymc_mee._graphs.tracing.symbolic import Symbolic, Value, apply, stack
from pymc_mee._graphs.tracing.tape import check_size

# A loop that stops by the parameters runs to its limit at every point, if that is this cheap.
MAX_MASKED_OPERATIONS = 20_000


class _ScanBody:
    """A scan's inner graph, with all that is the same at each step computed once."""

    def __init__(self, op: Any, fixed: list[Value]) -> None:
        inputs, self.outputs = op.inner_inputs, op.inner_outputs
        self.inputs = inputs[: len(inputs) - len(fixed)]
        self.scope = Scope(zip(inputs[len(self.inputs) :], fixed, strict=True))
        self.varying, self.body = set(self.inputs), []
        for node in self.scope.schedule(self.outputs):
            if self.varying.isdisjoint(node.inputs):
                self.scope.run([node])
            else:
                self.varying.update(node.outputs)
                self.body.append(node)

    def __call__(self, values: list[Value]) -> list[Value]:
        for variable in self.varying:
            self.scope.pop(variable, None)
        self.scope.update(zip(self.inputs, values, strict=True))
        self.scope.run(self.body)
        return checked([self.scope[output] for output in self.outputs])


def _tapped(buffers: list[Any], leads: list[int], taps: Sequence[Any]) -> list[tuple[Any, int]]:
    """Pair each tap's buffer with its row at the first step."""
    triples = zip(buffers, leads, taps, strict=True)
    return [(rows, lead + tap) for rows, lead, own in triples for tap in own]


@rule(Scan)
def _unroll(op: Any, node: Any, values: list[Value], scope: Scope) -> Sequence[Value]:
    require_constant(values[0])
    info, n_steps, remaining = op.info, int(values[0]), iter(values[1:])
    counts = (info.n_seqs, len(info.tap_array), info.n_untraced_sit_sot, info.n_nit_sot)
    sequences, initial, carried, _ = ([next(remaining) for _ in range(n)] for n in counts)
    advance = _ScanBody(op, list(remaining))
    operations = n_steps * len(advance.body)
    if not info.as_while:
        check_size(0, operations)

    buffers = [[buffer[row, ...] for row in range(buffer.shape[0])] for buffer in initial]
    collected: list[list[Value]] = [[] for _ in range(info.n_nit_sot)]
    leads = [-min(0, *taps) for taps in info.tap_array]  # the initial rows of each buffer
    reads = _tapped(buffers, leads, info.tap_array)
    writes = _tapped(
        buffers, leads, [*info.mit_mot_out_slices, *[(0,)] * (len(buffers) - info.n_mit_mot)]
    )
    stopped: Value = np.array(False)
    results: list[Value] = []
    for step in range(n_steps):
        state = [x[step, ...] for x in sequences] + [rows[step + at] for rows, at in reads]
        checks = stopped.tape.checks if type(stopped) is Symbolic else []
        earlier = len(checks)
        previous, results = results, advance(state + carried)
        if type(stopped) is Symbolic:
            waive(checks[earlier:], stopped)
            results = [
                apply(np.where, stopped, *pair) for pair in zip(previous, results, strict=True)
            ]
        each = iter(results)
        for rows, at in writes:
            rows[step + at] = next(each)
        for rows in collected:
            rows.append(next(each))
        carried = [next(each) for _ in carried]
        stopped = next(each, stopped)
        if type(stopped) is not Symbolic and stopped:
            buffers = [rows[: lead + step + 1] for rows, lead in zip(buffers, leads, strict=True)]
            break
        if type(stopped) is Symbolic and operations > MAX_MASKED_OPERATIONS:
            raise UntraceableError

    if type(stopped) is Symbolic:
        return [Failure(UntraceableError(), rows[-1]) for rows in buffers + collected] + carried
    outputs = zip(buffers + collected, node.outputs, strict=False)
    return [stack(rows) if rows else np.zeros((0,) * y.type.ndim) for rows, y in outputs] + carried
