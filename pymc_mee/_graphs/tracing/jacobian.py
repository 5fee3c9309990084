"""Forward derivatives of a tape, in which terms that do not interact share their directions.

This is forward mode with column compression (Curtis, Powell and Reid): it takes as many passes as
the largest term has parameters or, if those are many, as it takes layers to pack their columns.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from pymc_mee._graphs.tracing.coupling import UNCOUPLED
from pymc_mee._graphs.tracing.program import MAX_NUMBERS, Program
from pymc_mee._graphs.tracing.pruning import Needed
from pymc_mee._graphs.tracing.separation import separate
from pymc_mee._graphs.tracing.tape import Tape
from pymc_mee._utils.indexing import members_by_label
from pymc_mee._utils.matrices import dense, is_worth_sparse, runs
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array, Matrix

_COLUMNS_A_LAYER = 16  # with fewer, packing saves too little to repay finding the pattern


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
        self.ranks, self.packing = ranks[self.coupled], None
        if (most_layers := self.sizes.max() // _COLUMNS_A_LAYER) > 1:
            self.packing = Packing.of(self.program.pattern(len(self.coupled)), most_layers)

    def _directions(self) -> Iterator[tuple[Array, Array]]:
        """Yield batches of seeds, and for each output the parameter that a seed moves, or −1."""
        stride = max(1, MAX_NUMBERS // self.program.width)
        if self.packing is not None:
            seeds, owners = self.packing.seeds, self.packing.owners
            for run in runs(len(seeds), stride):
                yield seeds[run], np.where(owners[run] < 0, -1, self.coupled[owners[run]])
            return
        for run in runs(self.sizes.max(), stride):
            directions = np.arange(run.start, run.stop)[:, None]
            members = self.members.take(self.starts[self.labels] + directions, mode="clip")
            exists = directions < self.sizes[self.labels]
            yield (self.ranks == directions).astype(float), np.where(exists, members, -1)

    def __call__(self, theta: Array) -> Matrix:
        if not len(self.coupled):
            return self.design
        point, triples = theta[self.coupled, None], []
        for seeds, moved in self._directions():
            tangents = self.program.differentiate(point[:0], point, seeds)[1][:, :, 0]
            exists = moved >= 0
            slopes = np.broadcast_to(tangents, exists.shape)[exists]
            triples.append((slopes, self.rows[exists.nonzero()[1]], moved[exists]))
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
