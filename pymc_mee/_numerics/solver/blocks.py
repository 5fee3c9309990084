"""Split a problem into groups of terms and observations that share nothing."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from pickle import PicklingError
from typing import NamedTuple

import cloudpickle
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_mee._numerics.problem import Factor, Problem
from pymc_mee._utils.indexing import members_by_label
from pymc_mee._utils.typing import Array


class Block(NamedTuple):
    """Indices of the balances, of the linear term's columns and of the factors."""

    rows: Array
    columns: Array
    factors: Array


def independent_blocks(problem: Problem) -> list[Block]:
    """Return the blocks. Everything that needs no nodes is solved together, in the first."""
    curve = problem.curve
    rows, n_columns = np.flatnonzero(problem.weights > 0), len(curve.linear.parameters)
    if not curve.factors:
        return [Block(rows, np.arange(n_columns), np.zeros(0, int))]

    # A graph whose vertices are the rows, then the columns, then the factors.
    n_rows, used = len(problem.weights), problem.weights > 0
    touched, columns = (curve.linear.design != 0).nonzero()
    edges = [(touched[used[touched]], n_rows + columns[used[touched]])]
    for index, factor in enumerate(curve.factors):
        own = factor.rows[used[factor.rows]]
        edges.append((own, np.full(len(own), n_rows + n_columns + index)))
    groups = [*problem.noise.groups, *(n_rows + group for group in curve.linear.law.groups)]
    edges += [(group[:-1], group[1:]) for group in groups]
    sources, targets = map(np.concatenate, zip(*edges, strict=True))
    size = n_rows + n_columns + len(curve.factors)
    graph = sparse.coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(size, size))
    labels = connected_components(graph, directed=False)[1]
    with_nodes = np.unique(labels[n_rows + n_columns :])
    labels = np.where(np.isin(labels, with_nodes), np.searchsorted(with_nodes, labels) + 1, 0)

    def members(indices: Array, own_labels: Array) -> list[Array]:
        return [indices[at] for at in members_by_label(own_labels, len(with_nodes) + 1)]

    blocks = map(
        Block,
        members(rows, labels[rows]),
        members(np.arange(n_columns), labels[n_rows : n_rows + n_columns]),
        members(np.arange(len(curve.factors)), labels[n_rows + n_columns :]),
    )
    return [block for block in blocks if any(map(len, block))]


def first_copies(factors: Sequence[Factor], by_row: Array | None = None) -> list[int]:
    """Return for each factor the first with the same formula, priors and rows.

    Such copies, like the peaks of a spectrum that share one range, have the same P*. Given some
    numbers `by_row`, rows that agree in those count as the same.
    """
    keys = [(x.rows if by_row is None else by_row[x.rows]).tobytes() for x in factors]
    counts, firsts, pickled = Counter(keys), dict[object, int](), dict[int, bytes]()

    def content(prior: object) -> bytes:
        return pickled.get(id(prior)) or pickled.setdefault(id(prior), _fingerprint(prior))

    def identity(position: int, factor: Factor) -> object:
        key = keys[position]
        if counts[key] > 1 and (formula := getattr(factor.evaluate, "formula", None)):
            with suppress(PicklingError, TypeError):  # a prior may hold any Op
                return key, _fingerprint(formula), *map(content, (factor.cube_map, factor.law))
        return position

    return [firsts.setdefault(identity(at, factor), at) for at, factor in enumerate(factors)]


class _Fingerprinter(cloudpickle.Pickler):
    def persistent_id(self, value: object) -> int | None:
        # To find the home of one of SciPy's, pickle asks every module, and PyMC's imports ArviZ.
        return id(value) if isinstance(value, np.ufunc) else None


def _fingerprint(value: object) -> bytes:
    """Return bytes that only equal values share, within this process."""
    _Fingerprinter(written := BytesIO()).dump(value)
    return written.getvalue()
