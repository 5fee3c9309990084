"""Pull the linear end of a tape apart, so that each term's share of an output stands alone."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_mee._graphs.tracing.coupling import UNCOUPLED
from pymc_mee._graphs.tracing.pruning import Needed
from pymc_mee._graphs.tracing.tape import Dot, Map, Tape, check_size, holds_ids
from pymc_mee._utils.typing import Array


class Shares(NamedTuple):
    """Elements that depend on one term each. With `remainder` they sum to the outputs.

    They are sorted by output.
    """

    tape: Tape
    outputs: Array  # places among the outputs
    labels: Array
    ids: Array
    whole: Array  # which elements of the original tape are shares themselves


class _Separator:
    """Element e is the sum of the `count[e]` shares whose ids run on from `first[e]`."""

    def __init__(self, tape: Tape, labels: Array) -> None:
        self.tape = tape.copy()
        self.labels = np.full(tape.size, UNCOUPLED)
        self.labels[: len(labels)] = labels
        self.first = np.arange(tape.size)
        self.count = (self.labels != UNCOUPLED).astype(np.int32)
        self.n_terms = int(labels.max()) + 1

    def shares(self, ids: Array) -> tuple[Array, Array]:
        """Return for each share of `ids` its place in `ids`, and its own id."""
        counts = self.count[ids]
        check_size(int(counts.sum()))
        places = np.repeat(np.arange(len(ids)), counts)
        return places, np.arange(len(places)) + (self.first[ids] - counts.cumsum() + counts)[places]

    def keep_whole(self, instruction: Any, results: Array) -> bool:
        """Label results that need no separating, as all their operands lie in one term.

        An added constant is left out, so that a term may be proportional to its amplitude.
        """
        operands = instruction.operands if type(instruction) is Map else [instruction.ids]
        is_sum = type(instruction) is Map and instruction.function in (np.add, np.subtract)
        if is_sum and not all(map(holds_ids, operands)):
            return False
        labels = np.concatenate([self.labels[ids] for ids in operands if holds_ids(ids)])
        whole = labels[0] != UNCOUPLED and bool((labels == labels[0]).all())
        if whole:
            self.labels[results], self.count[results] = labels[0], 1
        return whole

    def separate(self, instruction: Any, start: int, rows: Array) -> None:
        if self._multiplies_one_term(instruction):  # so that a dense matrix is not taken apart
            ids = self.first[instruction.ids]
            new = self._record(Dot(instruction.matrix, ids), len(instruction.matrix))
            self.labels[new] = self.labels[ids[0]]
            self.first[start + rows], self.count[start + rows] = new[rows], 1
            return
        results, ids, weights = instruction.edges(rows, self.count)
        if not len(ids):
            return
        places, ids = self.shares(ids)
        keys = results[places].astype(np.int64) * self.n_terms + self.labels[ids]
        keys, leading, targets = np.unique(keys, return_index=True, return_inverse=True)
        weights = weights[places]
        share: Map | Dot
        if len(keys) < len(ids):
            read, columns = np.unique(ids, return_inverse=True)
            share = Dot(sparse.csr_array((weights, (targets, columns))), read)
        elif (weights == 1).all():
            share = Map(np.positive, [ids[leading]])
        else:
            share = Map(np.multiply, [ids[leading], weights[leading]])
        new = self._record(share, len(keys))
        results, self.labels[new] = np.divmod(keys, self.n_terms)
        results, leading, counts = np.unique(results, return_index=True, return_counts=True)
        self.first[start + results], self.count[start + results] = new[leading], counts

    def _multiplies_one_term(self, instruction: Any) -> bool:
        """Whether a dense product's operands have one share each, all of the same term."""
        if type(instruction) is not Dot or not isinstance(instruction.matrix, np.ndarray):
            return False
        ids = instruction.ids
        return bool((self.count[ids] == 1).all() and not np.ptp(self.labels[self.first[ids]]))

    def _record(self, share: Map | Dot, size: int) -> Array:
        new = self.tape.record(share, size)
        if self.tape.size > len(self.labels):
            self.labels = np.resize(self.labels, 2 * self.tape.size)
        return new


def separate(tape: Tape, outputs: Array, needed: Needed, labels: Array) -> Shares:
    """Split `outputs` among the terms by which `labels` marks the coupled elements."""
    separator = _Separator(tape, labels)
    for block, rows, instruction in needed:
        if not instruction.is_linear:
            continue
        start = tape.starts[block]
        open_rows = rows[separator.count[start + rows] == 0]
        if len(open_rows) and not separator.keep_whole(instruction, start + rows):
            separator.separate(tape.instructions[block], start, open_rows)
    places, ids = separator.shares(outputs)
    whole = separator.labels[: tape.size] != UNCOUPLED
    return Shares(separator.tape, places, separator.labels[ids], ids, whole)


def remainder(tape: Tape, outputs: Array, needed: Needed, whole: Array, theta: Array) -> Array:
    """Return `outputs` at `theta` with every share left out, so that nothing has to cancel."""
    values = np.zeros(tape.size)
    values[: len(theta)] = np.where(whole[: len(theta)], 0, theta)
    for block, rows, step in needed:
        results = tape.starts[block] + rows
        if not step.is_linear or whole[results].all():
            continue
        if type(step) is Dot:
            computed = step.matrix @ values[step.ids]
        else:
            computed = step.function(*(values[x] if holds_ids(x) else x for x in step.operands))
        values[results] = np.where(whole[results], 0, computed)
    return values[outputs]
