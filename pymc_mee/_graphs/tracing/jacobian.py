"""Forward derivatives of a tape, in which terms that do not interact share their directions.

This is forward mode with column compression (Curtis, Powell and Reid): it takes as many passes as
the largest term has parameters.
"""

import numpy as np
from scipy import sparse

from pymc_mee._graphs.tracing.coupling import UNCOUPLED
from pymc_mee._graphs.tracing.program import MAX_NUMBERS, Program
from pymc_mee._graphs.tracing.pruning import Needed
from pymc_mee._graphs.tracing.separation import separate
from pymc_mee._graphs.tracing.tape import Tape
from pymc_mee._utils.indexing import members_by_label
from pymc_mee._utils.matrices import dense, is_worth_sparse
from pymc_mee._utils.typing import Array, Matrix


class Jacobian:
    """The Jacobian whose `rows` belong to the elements `outputs`, given its constant columns."""

    def __init__(
        self, tape: Tape, outputs: Array, rows: Array, needed: Needed, labels: Array, design: Matrix
    ) -> None:
        own = labels[: tape.n_parameters]
        self.design, self.linear = design, np.flatnonzero(own == UNCOUPLED)
        self.coupled = np.flatnonzero(own != UNCOUPLED)
        if not len(self.coupled):
            return
        shares = separate(tape, outputs, needed, labels)
        self.program = Program(shares.tape, shares.ids, self.linear[:0], self.coupled)
        self.rows, self.labels = rows[shares.outputs], shares.labels
        # Direction k moves the k-th parameter of every term at once.
        terms = members_by_label(own, own.max() + 1)
        self.sizes = np.array([len(term) for term in terms])
        self.members, self.starts = np.concatenate(terms), self.sizes.cumsum() - self.sizes
        ranks = np.empty(len(own), int)
        ranks[self.members] = np.arange(len(self.members)) - self.starts.repeat(self.sizes)
        self.ranks = ranks[self.coupled]

    def __call__(self, theta: Array) -> Matrix:
        if not len(self.coupled):
            return self.design
        point, triples = theta[self.coupled, None], []
        count, stride = self.sizes.max(), max(1, MAX_NUMBERS // self.program.width)
        for first in range(0, count, stride):
            directions = np.arange(first, min(first + stride, count))[:, None]
            seeds = (self.ranks == directions).astype(float)
            tangents = self.program.differentiate(point[:0], point, seeds)[1][:, :, 0]
            exists = directions < self.sizes[self.labels]
            direction, share = exists.nonzero()
            columns = self.members[self.starts[self.labels[share]] + first + direction]
            triples.append(
                (np.broadcast_to(tangents, exists.shape)[exists], self.rows[share], columns)
            )
        data, rows, columns = map(np.concatenate, zip(*triples, strict=True))
        shape = self.design.shape[0], len(theta)
        if is_worth_sparse(shape, np.count_nonzero(data) + self.design.size):
            fixed = sparse.coo_array(self.design)
            index = np.append(rows, fixed.row), np.append(columns, self.linear[fixed.col])
            matrix = sparse.csr_array((np.append(data, fixed.data), index), shape=shape)
            matrix.eliminate_zeros()
            return matrix
        matrix = np.zeros(shape)
        matrix[:, self.linear] = dense(self.design)
        matrix[rows, columns] = data
        return matrix
