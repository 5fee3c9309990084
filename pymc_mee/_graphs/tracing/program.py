"""The part of a tape that some outputs need, as a flat list of NumPy calls."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special

from pymc_mee._graphs.tracing.grids import Axes, Step, on_distinct_points
from pymc_mee._graphs.tracing.kernels import (
    BlackBox,
    Merge,
    Multiply,
    Take,
    links,
    push,
)
from pymc_mee._graphs.tracing.pruning import Needed, needed_by
from pymc_mee._graphs.tracing.scalars import QUICKER_FORMS, cosine, sine
from pymc_mee._graphs.tracing.tape import Dot, Map, Tape, holds_ids
from pymc_mee._utils.indexing import as_slice
from pymc_mee._utils.matrices import runs
from pymc_mee._utils.typing import Array, Matrix

CACHED_NUMBERS = 16_384  # in a typical array of one chunk
MAX_NUMBERS = 4_000_000  # alive at once in one chunk
_BLACK_BOX_POINTS = 16_384
_SHORTEST_ROWS = 32  # points, from which NumPy runs along a row at about full speed
_DIVIDING = (np.divide, np.reciprocal, np.power, np.tan)
_SUMS, _MOVES = (np.add, np.subtract, np.negative), (Take, Merge, Multiply)
_WAVES = (np.sin, np.cos, sine, cosine)
_ENTIRE = (*_SUMS, *_WAVES, np.multiply, np.square, np.exp, np.tanh, special.expit)
_COSTLY = (*_WAVES, np.exp, np.expm1, np.log, np.tanh, special.expit, special.erf)
# A costly step repays a search for points that repeat if it is wide and cubature lays a grid.
_WIDE, _GRID_DIMENSIONS = 32, (2, 3, 4)
_GRID_POINTS = 3000  # four cells in three dimensions; a chunk must span a cell for points to repeat
_FEWEST_ON_GRID = 500  # points; fewer do not repay the search
_FEW_IDS = 8  # whose value is kept for the next use, since it takes little memory
_FIRST = np.zeros(1, int)


class Program:
    """Compute the elements `outputs` from two sets of parameters, in the order given.

    Derivatives are taken in the `moving` parameters only, and skip all that depends on the `held`
    ones alone. Values are laid out ``(elements, points)``.
    """

    def __init__(
        self, tape: Tape, outputs: Array, held: Array, moving: Array, needed: Needed | None = None
    ) -> None:
        builder = _ProgramBuilder(tape, held, moving)
        for block, rows, instruction in needed or needed_by(tape, outputs):
            builder.add(block, rows, instruction)
        result = builder.fetch(outputs)
        self.size = len(outputs)
        self._steps, self._registers, self._result, self.width = builder.allocate(result)
        self._sizes = [builder.sizes[target] for _, _, target, _ in builder.steps]
        self._n_held = len(held)
        self._may_gain_on_grids = len(held) in _GRID_DIMENSIONS and any(
            size >= _WIDE and kernel in _COSTLY
            for (kernel, *_), size in zip(self._steps, self._sizes, strict=True)
        )
        self._typical_width = max(1, sum(self._sizes) // max(1, len(self._sizes)))
        self._has_matrix = any(type(step[0]) is Multiply for step in self._steps)
        self.is_entire = all(k in _ENTIRE or isinstance(k, _MOVES) for k, *_ in self._steps)
        self.has_black_box = any(type(step[0]) is BlackBox for step in self._steps)

    @property
    def formula(self) -> tuple[Any, ...]:
        """All that determines the outputs, without the parameters' places in θ."""
        return self._steps, self._registers, self._result

    def chunks(self, count: int, directions: int = 0, by_rows: bool = False) -> Iterator[slice]:
        """Cut `count` points into runs that suit the cache and bound the memory.

        If the results are kept `by_rows`, single points would be scattered.
        """
        length = CACHED_NUMBERS // self._typical_width
        if by_rows:
            length = max(length, _SHORTEST_ROWS)
        elif length < 16:  # NumPy is slow along short rows, and matrix products on single columns
            length = 32 if self._has_matrix else 1
        if self.has_black_box:  # a solver of ODEs makes thousands of NumPy calls on each chunk
            length = max(length, _BLACK_BOX_POINTS)
        elif count >= _FEWEST_ON_GRID and self._reads:
            length = max(length, _GRID_POINTS)
        length = max(1, min(length, MAX_NUMBERS // (self.width * (1 + directions))))
        return runs(count, length)

    @cached_property
    def _reads(self) -> list[Axes]:
        """The held parameters behind each step, if a costly step depends on only some of them."""
        if not self._may_gain_on_grids or self.has_black_box:
            return []
        reads = [
            () if found is None else tuple(np.unique(found.nonzero()[1]).tolist())
            for found in self._reach(0, self._n_held)[:-1]
        ]
        gains = (
            size >= _WIDE and kernel in _COSTLY and len(axes) < self._n_held
            for (kernel, *_), size, axes in zip(self._steps, self._sizes, reads, strict=True)
        )
        return reads if any(gains) else []

    def _plan(self, held: Array, moving: Array | None) -> tuple[list[Step], list[Any]]:
        """Return the steps to run on some points, and the first registers."""
        registers = self._registers.copy()
        registers[:2] = held, moving
        repeat = held.shape[1] >= _FEWEST_ON_GRID and self._may_gain_on_grids
        if not (repeat and (held[:, 1:] == held[:, :-1]).any() and self._reads):
            return self._steps, registers
        steps = on_distinct_points(self._steps, self._reads, held, self._result, len(registers))
        return steps, registers + [None] * max(len(step[1]) for step in steps)

    def __call__(self, held: Array, moving: Array | None = None) -> Array:
        steps, registers = self._plan(held, moving)
        for kernel, sources, target, _ in steps:
            if len(sources) == 1:
                registers[target] = kernel(registers[sources[0]])
            elif len(sources) == 2:
                registers[target] = kernel(registers[sources[0]], registers[sources[1]])
            else:
                registers[target] = kernel(*[registers[source] for source in sources])
        return registers[self._result]

    def branch(self, held: Array, moving: Array) -> Array:
        """Return a number for each point that changes wherever a denominator changes sign."""
        branch = np.zeros(held.shape[1])
        if not any(step[0] in _DIVIDING for step in self._steps):
            return branch
        registers, rng = self._registers.copy(), np.random.default_rng(0)
        registers[:2] = held, moving
        for kernel, sources, target, _ in self._steps:
            arguments = [registers[source] for source in sources]
            if kernel in _DIVIDING:
                divisor = (
                    np.cos(arguments[0]) if kernel is np.tan else arguments[-(kernel is np.divide)]
                )
                branch += rng.integers(2**30, size=len(divisor)) @ (divisor < 0)
            registers[target] = kernel(*arguments)
        return branch

    def pattern(self, n_moving: int) -> Matrix:
        """Return which outputs depend on which moving parameters, as a sparse matrix."""
        if (found := self._reach(1, n_moving)[-1]) is None:
            return sparse.csr_array((self.size, n_moving), dtype=bool)
        return links(None, 0, found.shape[0], self.size) @ found

    def _reach(self, register: int, count: int) -> list[Any]:
        """Return how each step depends on the held parameters, and the result on a register's."""
        reach: list[Any] = [None] * len(self._registers)
        reach[register], each = sparse.eye_array(count, dtype=bool, format="csr"), []
        for (kernel, sources, target, moves), size in zip(self._steps, self._sizes, strict=True):
            found = None
            for place, source in enumerate(sources):
                if (moves or not register) and reach[source] is not None:
                    part = links(kernel, place, reach[source].shape[0], size) @ reach[source]
                    found = part if found is None else found + part
            reach[target] = found
            each.append(None if register else found)
        return [*each, reach[self._result]]

    @property
    def vanishes(self) -> bool:
        """Whether all outputs are sure to be zero where the moving parameters are."""
        zero = [value is not None and not value.any() for value in self._registers]
        zero[1] = True
        for kernel, sources, target, _ in self._steps:
            known = [zero[source] for source in sources]
            if kernel is np.multiply:
                zero[target] = any(known)
            elif kernel is np.divide:
                zero[target] = known[0]
            elif kernel is np.where:
                zero[target] = all(known[1:])
            else:
                zero[target] = all(known) and (kernel in _SUMS or isinstance(kernel, _MOVES))
        return zero[self._result]

    def differentiate(
        self,
        held: Array,
        moving: Array,
        seeds: Array,
        alter: Callable[[Any, Array], Array] | None = None,
    ) -> tuple[Array, Any]:
        """Return the outputs, and their derivatives along ``(directions, len(moving))``.

        `alter` is given each step's kernel and result, and returns the result to go on with.
        """
        steps, registers = self._plan(held, moving)
        tangents: list[Any] = [None] * len(registers)
        tangents[1] = seeds[:, :, None]
        for kernel, sources, target, moves in steps:
            arguments = [registers[source] for source in sources]
            result, tangent = kernel(*arguments), None
            if alter is not None:
                result = alter(kernel, result)
            if moves:
                known = [tangents[source] for source in sources]
                if any(entry is not None for entry in known):
                    tangent = push(kernel, result, arguments, known)
            registers[target], tangents[target] = result, tangent
        tangent = tangents[self._result]
        return registers[self._result], np.zeros((1, 1, 1)) if tangent is None else tangent


def _is_uniform(operand: Array) -> bool:
    return len(operand) == 1 or (operand[0] == operand[-1] and (operand == operand[0]).all())


class _ProgramBuilder:
    """Turn instructions into steps on numbered values. Values 0 and 1 are the parameters."""

    def __init__(self, tape: Tape, held: Array, moving: Array) -> None:
        self.tape = tape
        self.steps: list[tuple[Any, list[int], int, bool]] = []
        self.sizes = [len(held), len(moving)]
        self.constants: dict[int, Array] = {}
        # Which rows of each value depend on a moving parameter; None if none does.
        self.moves: list[Any] = [None, np.ones(len(moving), bool)]
        self.blocks: dict[int, tuple[int, Array]] = {}  # the value and the rows that it holds
        self.fetched: dict[tuple[Any, ...], int] = {}  # the value that holds just these few ids
        parameters = np.concatenate([held, moving])
        self.order = np.argsort(parameters)
        self.parameters = parameters[self.order]

    def new_value(self, size: int, moves: Any = None) -> int:
        self.sizes.append(size)
        self.moves.append(moves if moves is not None and np.count_nonzero(moves) else None)
        return len(self.sizes) - 1

    def emit(self, kernel: Any, sources: list[int], size: int, moves: Any) -> int:
        target = self.new_value(size, moves)
        self.steps.append((kernel, sources, target, self.moves[target] is not None))
        return target

    def constant(self, values: Array) -> int:
        value = self.new_value(len(values))
        self.constants[value] = values[:, None]
        return value

    def take(self, value: int, positions: Array) -> int:
        if len(positions) == self.sizes[value] == 1:
            return value
        rows, moves = as_slice(positions), self.moves[value]
        if type(rows) is slice and len(positions) == self.sizes[value]:
            return value
        return self.emit(
            Take(rows), [value], len(positions), moves if moves is None else moves[rows]
        )

    def positions(self, ids: Array) -> list[tuple[int, Any, Array]]:
        """Sort ids by the value that holds them: the value, places in `ids`, and its rows."""
        found = []
        for block, places, rows in self.tape.locate(ids):
            if block:
                value, kept = self.blocks[block]
                if self.sizes[value] == 1:
                    rows = _FIRST if len(rows) == 1 else np.zeros(len(rows), int)
                elif len(kept) <= kept[-1]:
                    rows = np.searchsorted(kept, rows)
                found.append((value, places, rows))
                continue
            rows = self.order[np.searchsorted(self.parameters, rows)]
            n_held = self.sizes[0]
            for value, among in enumerate([rows < n_held, rows >= n_held]):
                if among.any():
                    at = np.arange(len(ids))[places][among]
                    found.append((value, at, rows[among] - value * n_held))
        return found

    def fetch(self, ids: Array, *, may_broadcast: bool = False) -> int:
        """Return a value that holds `ids`, or just one row if allowed and all are the same."""
        if len(ids) > _FEW_IDS:
            return self._gathered(ids, may_broadcast)
        # By far the commonest case in an unrolled scan, which reads a state several times a step.
        may_broadcast = may_broadcast and len(ids) > 1
        key = (*ids.tolist(), may_broadcast)
        if key not in self.fetched:
            block = len(ids) == 1 and self.tape.block_of(ids.item())
            whole = block and self.sizes[self.blocks[block][0]] == 1
            value = self.blocks[block][0] if whole else self._gathered(ids, may_broadcast)
            self.fetched[key] = value
        return self.fetched[key]

    def _gathered(self, ids: Array, may_broadcast: bool) -> int:
        found = self.positions(ids)
        if not found:
            return self.constant(np.empty(0))
        if len(found) == 1:
            value, _, rows = found[0]
            return self.take(value, rows[:1] if may_broadcast and _is_uniform(rows) else rows)
        parts = [self.take(value, rows) for value, _, rows in found]
        merge = Merge([as_slice(places) for _, places, _ in found], len(ids))
        moves = np.zeros(len(ids), bool)
        for places, part in zip(merge.places, parts, strict=True):
            if self.moves[part] is not None:
                moves[places] = self.moves[part]
        return self.emit(merge, parts, len(ids), moves)

    def add(self, block: int, rows: Array, instruction: Any) -> None:
        kernel, moves = getattr(instruction, "function", None), None
        if kernel is np.positive:
            self.blocks[block] = self.fetch(instruction.operands[0], may_broadcast=True), rows
            return
        if type(instruction) is Map:
            sources = [
                self.fetch(operand, may_broadcast=True)
                if holds_ids(operand)
                else self.constant(operand[:1] if _is_uniform(operand) else operand)
                for operand in instruction.operands
            ]
            size = max(self.sizes[source] for source in sources)
            if size >= _WIDE and isinstance(kernel, np.ufunc):
                kernel = QUICKER_FORMS.get(kernel, kernel)
            for source in sources:
                if self.moves[source] is not None:
                    moves = self.moves[source] | (np.zeros(size, bool) if moves is None else moves)
        else:
            sources, size = [self.fetch(instruction.ids)], len(rows)
            is_dot = type(instruction) is Dot
            kernel = Multiply(instruction.matrix) if is_dot else BlackBox(instruction.function)
            if (inner := self.moves[sources[0]]) is not None:
                partly = is_dot and not inner.all()
                moves = (instruction.matrix != 0) @ inner if partly else np.ones(size, bool)
        self.blocks[block] = self.emit(kernel, sources, size, moves), rows

    def allocate(self, result: int) -> tuple[list[Any], list[Any], int, int]:
        """Reuse registers once their value is dead, which frees its memory.

        Returns the steps, the initial registers, the result's register and the most rows alive.
        """
        last_use = {source: at for at, step in enumerate(self.steps) for source in step[1]}
        last_use[result] = len(self.steps)
        registers = [None, None, *self.constants.values()]
        home = {value: at for at, value in enumerate([0, 1, *self.constants])}
        n_fixed, free, steps = len(registers), [], []
        alive = width = 1 + self.sizes[0] + self.sizes[1]
        for at, (kernel, sources, target, moves) in enumerate(self.steps):
            alive += self.sizes[target]
            width = max(width, alive)
            for source in set(sources):
                if last_use[source] == at and home[source] >= n_fixed:
                    free.append(home[source])
                    alive -= self.sizes[source]
            if not free:
                free.append(len(registers))
                registers.append(None)
            home[target] = free.pop()
            steps.append((kernel, tuple(home[source] for source in sources), home[target], moves))
        return steps, registers, home[result], width
