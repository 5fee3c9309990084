"""The constant matrix through which some parameters enter a tape's outputs.

A small one comes from forward derivatives along every parameter. A large one is carried through
the linear instructions as a sum of sparse or dense parts. Where some instructions are operators,
their results count as further columns, and the design is a chain of them and of such matrices.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import sparse

from pymc_mee._graphs.tracing.program import Program
from pymc_mee._graphs.tracing.pruning import Needed
from pymc_mee._graphs.tracing.tape import Call, Dot, Tape, check_size, is_operator, used_columns
from pymc_mee._utils.indexing import as_slice
from pymc_mee._utils.matrices import embed, is_worth_sparse
from pymc_mee._utils.operators import MANY_UNKNOWNS, Operator
from pymc_mee._utils.typing import Array, Matrix

# Up to this many numbers a step, dense tangents cost less than the bookkeeping of sparse ones.
DENSE_TANGENTS_PER_STEP = 5_000
_SUM = 32  # inputs for each result, from which a product counts as a total


@dataclass
class _Part:
    """Some distinct columns of a Jacobian, which is the sum of its parts.

    The matrix is dense or CSR. A single row stands for all rows.
    """

    matrix: Matrix
    columns: Array

    def take(self, rows: Array) -> "_Part":
        index, height = as_slice(rows), self.matrix.shape[0]
        if height == 1 or (type(index) is slice and len(rows) == height):
            return self
        check_size(self.matrix.size * len(rows) // height)
        return _Part(self.matrix[index], self.columns)

    def scale(self, weights: Array) -> "_Part":
        if (weights == 1).all():
            return self
        if self.matrix.shape[0] == 1 and len(weights) > 1:
            return _Part(self.repeated(len(weights)), self.columns).scale(weights)
        scaled = self.matrix * weights[:, None]
        return _Part(scaled.tocsr() if sparse.issparse(scaled) else scaled, self.columns)

    def repeated(self, height: int) -> Matrix:
        return self.matrix if self.matrix.shape[0] == height else self.matrix[np.zeros(height, int)]

    def after(self, matrix: Matrix) -> "_Part":
        """Multiply from the left, which costs nothing where this part only selects columns."""
        own, columns = self.repeated(matrix.shape[1]), self.columns
        if sparse.issparse(own):
            used = used_columns(own)
            selects = len(used) == own.nnz == own.shape[0] and (np.diff(own.indptr) == 1).all()
            if selects and (own.data == 1).all():
                return _Part(matrix, columns[own.indices])
            own, columns = own[:, used], columns[used]
        if not (sparse.issparse(matrix) and sparse.issparse(own)):
            check_size(matrix.shape[0] * len(columns))
        return _Part(matrix @ own, columns)


def _merge(placed: Sequence[tuple[Any, _Part]], height: int, columns: Array) -> Matrix:
    """Add up parts, each on its own rows, into a matrix that has the sorted `columns`."""
    shape = height, len(columns)
    heights = [height if type(rows) is slice else len(rows) for rows, _ in placed]
    if len(placed) == 1 and np.array_equal(placed[0][1].columns, columns) and heights[0] == height:
        return placed[0][1].repeated(height)
    nonzeros = sum(
        part.matrix.size * own // part.matrix.shape[0]
        for (_, part), own in zip(placed, heights, strict=True)
    )
    check_size(nonzeros)
    if is_worth_sparse(shape, nonzeros):
        triples = [(np.empty(0), np.empty(0, int), np.empty(0, int))]
        for (rows, part), own in zip(placed, heights, strict=True):
            entries = sparse.coo_array(part.repeated(own))
            at = np.searchsorted(columns, part.columns[entries.col])
            triples.append((entries.data, entries.row if own == height else rows[entries.row], at))
        data, *entry = map(np.concatenate, zip(*triples, strict=True))
        return sparse.csr_array((data, tuple(entry)), shape=shape)
    merged, written = np.zeros(shape), np.zeros(len(columns), bool)
    for rows, part in placed:
        block, at = part.matrix, np.searchsorted(columns, part.columns)
        if sparse.issparse(block):
            used = used_columns(block)
            block, at = block[:, used].toarray(), at[used]
        if not len(at):
            continue
        index: Any = rows if type(rows) is slice else as_slice(rows), as_slice(at)
        if slice not in map(type, index):
            index = np.ix_(*index)
        if written[at].any():
            merged[index] += block
        else:
            merged[index] = block
        written[at] = True
    return merged


class _Chain:
    """Operators in turn. Each reads sums of matrices times the parameters and earlier results."""

    def __init__(self, n_parameters: int) -> None:
        self.starts = [0, n_parameters]  # of the columns that stand for each of those values
        self._operators: list[Operator] = []
        self._reads: list[dict[int, Operator]] = []

    def read(self, matrix: Matrix) -> None:
        """Take the matrix that gives the next operator's input, or at last the outputs."""
        matrix, terms = sparse.csr_array(matrix), {}
        for value, span in enumerate(map(slice, self.starts, self.starts[1:])):
            if (own := matrix[:, span]).nnz:
                terms[value] = _product_with(own)
        self._reads.append(terms or {0: Operator.of(matrix[:, : self.starts[1]])})

    def add(self, operator: Operator) -> Array:
        """Return the columns of an operator's results."""
        self._operators.append(operator)
        self.starts.append(self.starts[-1] + operator.shape[0])
        return np.arange(*self.starts[-2:])

    def forward(self, vector: Array) -> Array:
        values = [vector]
        for terms, operator in zip(self._reads, [*self._operators, None], strict=True):
            read = reduce(np.add, (term @ values[at] for at, term in terms.items()))
            values.append(read if operator is None else operator @ read)
        return values[-1]

    def adjoint(self, vector: Array) -> Array:
        pulls = {len(self._reads): vector}
        for value in range(len(self._reads), 0, -1):
            if (pull := pulls.pop(value, None)) is None:
                continue
            if value < len(self._reads):
                pull = self._operators[value - 1].adjoint(pull)
            for at, term in self._reads[value - 1].items():
                pulls[at] = pulls[at] + term.adjoint(pull) if at in pulls else term.adjoint(pull)
        return pulls[0]


def _product_with(matrix: Matrix) -> Operator:
    """Return a CSR matrix as an operator, which is quicker where the matrix is diagonal."""
    if matrix.shape == (matrix.nnz,) * 2 and (diagonal := matrix.diagonal()).all():
        scaled: Any = np.asarray if (diagonal == 1).all() else partial(np.multiply, diagonal)
        return Operator(matrix.shape, scaled, scaled)
    return Operator.of(matrix)


def _propagate(tape: Tape, outputs: Array, needed: Needed, parameters: Array) -> Matrix:
    """Carry the Jacobian forward in parts, so that a data matrix is never multiplied or copied."""
    every = np.arange(len(parameters))
    seed = embed(sparse.eye_array(len(every), format="csr"), parameters, tape.n_parameters)
    known = {0: (np.arange(tape.n_parameters), [_Part(seed, every)])}
    chain = _Chain(len(every))

    def gather(ids: Array) -> list[tuple[Any, _Part]]:
        placed = []
        for block, places, rows in tape.locate(ids):
            kept, parts = known.get(block, (rows, []))
            if parts and len(kept) <= kept[-1]:
                rows = np.searchsorted(kept, rows)
            placed += [(places, part.take(rows)) for part in parts]
        return [(places, part) for places, part in placed if part.matrix.size]

    def merged(placed: list[tuple[Any, _Part]], height: int) -> list[_Part]:
        if len(placed) <= 4 and all(type(places) is slice for places, _ in placed):
            return [part for _, part in placed]
        columns = np.unique(np.concatenate([part.columns for _, part in placed]))
        return [_Part(_merge(placed, height, columns), columns)]

    is_chained = any(is_operator(step) for *_, step in needed)
    for block, rows, step in needed:
        # A total of an image, if it were spread over the image again, would fill the matrix.
        if (
            is_chained
            and type(step) is Dot
            and len(step.ids) > max(MANY_UNKNOWNS, _SUM * len(rows))
        ):
            step = Call(Operator.of(sparse.csr_array(step.matrix)), step.ids)
        if type(step) is Dot:
            parts = [part.after(step.matrix) for part in merged(gather(step.ids), len(step.ids))]
        elif step.is_linear:
            terms = [(merged(gather(ids), len(ids)), weights) for ids, weights in step.terms()]
            parts = [part.scale(weights) for own, weights in terms for part in own]
        elif is_operator(step):
            chain.read(_merge(gather(step.ids), len(step.ids), np.arange(chain.starts[-1])))
            parts = [_Part(sparse.eye_array(len(rows), format="csr"), chain.add(step.function))]
        else:
            continue
        known[block] = rows, merged([(slice(None), part) for part in parts], len(rows))
    matrix = _merge(gather(outputs), len(outputs), np.arange(chain.starts[-1]))
    if chain.starts[-1] == len(every):
        return matrix
    chain.read(matrix)
    return Operator((len(outputs), len(every)), chain.forward, chain.adjoint)


def design_matrix(tape: Tape, outputs: Array, needed: Needed, parameters: Array) -> Matrix:
    """Return the Jacobian of `outputs` in the sorted `parameters`, which enter only linearly."""
    count = len(parameters)
    if not count or not len(outputs):
        return np.zeros((len(outputs), count))
    elements = tape.n_parameters + len(outputs) + sum(len(rows) for _, rows, _ in needed)
    is_large = count * elements > DENSE_TANGENTS_PER_STEP * len(needed)
    if is_large or any(is_operator(step) for *_, step in needed):
        return _propagate(tape, outputs, needed, parameters)
    others = np.setdiff1d(np.arange(tape.n_parameters), parameters, assume_unique=True)
    program = Program(tape, outputs, others, parameters, needed)
    _, columns = program.differentiate(
        np.ones((len(others), 1)), np.ones((count, 1)), np.eye(count)
    )
    return np.broadcast_to(columns[:, :, 0].T, (len(outputs), count)).copy()
