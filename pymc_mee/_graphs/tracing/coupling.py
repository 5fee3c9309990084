"""Which parameters interact, and which of them a tape is jointly affine in.

Terms are the connected components of the elements that feed a nonlinear operation. Within a term,
the affine parameters are a greedy independent set in the graph of those that multiply each other.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_mee._graphs.tracing.pruning import Needed
from pymc_mee._graphs.tracing.tape import Dot, Map, Tape, holds_ids
from pymc_mee._utils.indexing import members_by_label
from pymc_mee._utils.typing import Array

UNCOUPLED = -1


def _components(size: int, links: Sequence[tuple[Array, Array]], members: Array) -> Array:
    """Give linked `members` equal labels from 0 up, and all others UNCOUPLED."""
    labels = np.full(size, UNCOUPLED, np.int32)
    if not members.any():
        return labels
    pairs = [(a, b) if len(a) == len(b) else np.broadcast_arrays(a, b) for a, b in links]
    ends = np.concatenate([np.empty((2, 0), int), *pairs], axis=1)
    graph = sparse.coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(size, size))
    found = connected_components(graph, directed=False)[1][members]
    labels[members] = (np.cumsum(np.bincount(found) > 0) - 1)[found]
    return labels


class Coupling:
    """The elements that pass through a nonlinear operation, labelled by the term they belong to.

    All parameters behind one such element interact, so the terms are the connected components of
    these elements. Everything else on the tape is a linear map of them and of the other parameters.
    """

    def __init__(self, tape: Tape, needed: Needed) -> None:
        self.tape = tape
        nonlinear = [step for step in needed if not step[2].is_linear]
        size = tape.size if nonlinear else tape.n_parameters
        coupled, self.curved = np.zeros((2, size), bool)  # no output is affine in a curved element
        links = []
        if nonlinear:
            for block, rows, instruction in nonlinear:
                coupled[tape.starts[block] + rows] = True
                for ids in instruction.curved_operands:
                    self.curved[ids] = True
            links = tape.mark_ancestors(coupled)
            tape.mark_ancestors(self.curved)
        self.labels = _components(size, links, coupled)

    def terms(self, groups: Sequence[Array], apart: Array) -> Array:
        """Return labels that also keep `groups` together and give a term to those set `apart`."""
        n = self.tape.n_parameters
        own = self.labels[:n]
        coupled = np.flatnonzero(own != UNCOUPLED)
        members = np.concatenate(
            [(own != UNCOUPLED) | apart, np.ones(own.max(initial=-1) + 1, bool)]
        )
        links = [(coupled, n + own[coupled])]
        for group in groups:
            if members[group].any():
                members[group] = True
                links.append((group[:1], group))
        merged = _components(len(members), links, members)
        labels = np.append(merged[n:], UNCOUPLED)[self.labels]
        labels[:n] = merged[:n]
        return labels

    def affine(self, labels: Array, groups: Sequence[Array], allowed: Array, first: Array) -> Array:
        """Choose among the `allowed` parameters many that each term is jointly affine in.

        Parameters that multiply each other exclude each other. Those with the fewest rivals are
        taken first, and among equals those marked `first`. A group is taken whole or not at all.
        """
        n = self.tape.n_parameters
        allowed = allowed & (labels[:n] != UNCOUPLED) & ~self.curved[:n]
        leader = np.arange(n)
        for group in groups:
            allowed[group], leader[group] = allowed[group].all(), group[0]
        leaders = np.flatnonzero(allowed & (leader == np.arange(n)))
        if not len(leaders) or len(labels) == n:
            return allowed
        units = [leaders[at] for at in members_by_label(labels[leaders], labels[:n].max() + 1)]
        sizes, chosen = np.bincount(leader), allowed.copy()
        for label, rivals in self._rivals(labels, units, leader).items():
            own, taken = units[label], 0
            weights = sizes[own].tolist()
            grouped = [bit for bit, weight in enumerate(weights) if weight > 1]
            costs = {
                bit: (mask.bit_count() + sum(weights[g] - 1 for g in grouped if mask >> g & 1))
                / weights[bit]
                for bit, mask in rivals.items()
            }
            for bit in sorted(rivals, key=lambda bit: (costs[bit], not first[own[bit]], bit)):
                if rivals[bit] & (taken | 1 << bit):
                    chosen[own[bit]] = False
                else:
                    taken |= 1 << bit
        return allowed & chosen[leader]

    def _rivals(
        self, labels: Array, units: list[Array], leader: Array
    ) -> dict[int, dict[int, int]]:
        """For each term, map each unit's bit to the bits of those that it is multiplied by."""
        masks = np.zeros(len(labels), np.int64 if max(map(len, units)) < 63 else object)
        for own in units:
            masks[own] = [1 << bit for bit in range(len(own))]
        masks[: len(leader)] = masks[leader]
        products: set[tuple[int, int, int]] = set()
        open_elements = (self.labels != UNCOUPLED) & ~self.curved
        for instruction, start, rows in self.tape.blocks(open_elements):
            if type(instruction) is Dot:
                [(results, ids)] = instruction.links(rows)
                np.bitwise_or.at(masks, start + results, masks[ids])
            elif type(instruction) is Map:
                results = start + rows
                sides = [masks[ids] for _, ids in instruction.links(rows)]
                for side in sides:
                    masks[results] |= side
                if instruction.function is np.multiply and all(
                    map(holds_ids, instruction.operands)
                ):
                    products.update(_distinct_products(labels[results], *sides))
        rivals: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for label, left, right in products:
            for mask, other in (left, right), (right, left):
                for bit in _bits(mask):
                    rivals[label][bit] |= other
        return rivals


def _distinct_products(labels: Array, left: Array, right: Array) -> Iterator[tuple[int, int, int]]:
    both = (left != 0) & (right != 0)
    if not both.any():
        return iter(())
    triples = np.array(np.broadcast_arrays(labels, left, right))
    keep = np.broadcast_to(both, labels.shape).copy()
    keep[1:] &= (triples[:, 1:] != triples[:, :-1]).any(axis=0)
    return zip(*triples[:, keep].tolist(), strict=True)


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (bit := mask.bit_length() - 1)
        mask ^= 1 << bit
