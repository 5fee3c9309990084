"""Find the part of a tape that some outputs need, at a cost in proportion to that part."""

import heapq
from typing import Any

import numpy as np
from scipy import sparse

from pymc_mee._graphs.tracing.tape import (
    Call,
    Dot,
    Map,
    Tape,
    distinct,
    holds_ids,
    pick,
    used_columns,
)
from pymc_mee._utils.typing import Array

type Needed = list[tuple[int, Array, Any]]  # a block, its sorted rows, and their instruction


def needed_by(tape: Tape, outputs: Array) -> Needed:
    """List, in order, the blocks that `outputs` need, each cut down to the rows needed."""
    pending: dict[int, list[Array]] = {}
    queue: list[int] = []

    def request(ids: Array) -> None:
        for block, _, rows in tape.locate(ids):
            if block and block not in pending:
                heapq.heappush(queue, -block)
            pending.setdefault(block, []).append(rows)

    request(outputs)
    needed = []
    while queue:
        block = -heapq.heappop(queue)
        instruction, size = tape.instructions[block], tape.starts[block + 1] - tape.starts[block]
        requests = pending.pop(block)
        if size == 1:
            rows = np.zeros(1, int)
        elif type(instruction) is Call:
            rows = np.arange(size)
        else:
            rows = distinct(np.concatenate(requests), size)
            if type(instruction) is Map:
                operands = [pick(operand, rows) for operand in instruction.operands]
                instruction = Map(instruction.function, operands)
        if type(instruction) is Dot:
            instruction = _narrowed(instruction, rows)
        for ids in instruction.operands if type(instruction) is Map else [instruction.ids]:
            if holds_ids(ids):
                request(ids)
        needed.append((block, rows, instruction))
    return needed[::-1]


def _narrowed(dot: Dot, rows: Array) -> Dot:
    matrix = dot.take_rows(rows)
    columns = used_columns(matrix)
    if sparse.issparse(matrix):
        shape = len(rows), len(columns)
        if shape[1] < matrix.shape[1]:
            indices = np.searchsorted(columns, matrix.indices)
            matrix = sparse.csr_array((matrix.data, indices, matrix.indptr), shape=shape)
        if matrix.nnz == shape[0] * shape[1]:
            matrix = matrix.toarray()
    elif len(columns) < matrix.shape[1]:
        matrix = matrix[:, columns]
    return Dot(matrix, dot.ids[columns])
