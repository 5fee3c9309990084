"""I + AᵀA where A's columns fall into small independent groups, but for a few shared ones.

With B the groups' block diagonal and C their links to the shared columns, the Cholesky factor is
[[L, 0], [K, S]], for L Lᵀ = B and K = Cᵀ L⁻ᵀ. L⁻¹ is as sparse as B, so all work is linear in
the number of groups.
"""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from pymc_mee._numerics.dual.factorizations import covariance_root
from pymc_mee._utils.indexing import equal_runs
from pymc_mee._utils.matrices import best_storage, chunks, dense
from pymc_mee._utils.typing import Array, Matrix

_SHARED = 4  # a column with this many times the median's entries is shared among groups
_MOST_SHARED, _LARGEST_GROUP = 1000, 500  # beyond these, dense blocks cost more than other methods
_MOST_FILL = 50  # entries of the factor for each of A
_JITTER = 1e-15  # on each diagonal entry, times the order, for the I that rounding has taken


class Arrowhead:
    """The factors, given which columns are shared and the group of each other one."""

    def __init__(self, root: Matrix, shared: Array, labels: Array) -> None:
        self._shared, others = np.flatnonzero(shared), np.flatnonzero(~shared)
        own, hub = root[:, others], best_storage(root[:, self._shared])
        whitener, self.log_det = _block_whitener(own.T @ own, labels)
        self._links = whitener @ dense(own.T @ hub)
        # With empty columns for the shared ones, so that a solve need not gather the others.
        entries = whitener.data, others[whitener.indices], whitener.indptr
        self._whitener = sparse.csr_array(entries, shape=(len(others), len(shared)))
        schur = dense(hub.T @ hub) - self._links.T @ self._links
        np.fill_diagonal(schur, 1 + np.maximum(np.diag(schur), 0))
        self._schur_root = covariance_root(schur) if len(schur) else schur
        self.log_det += float(2 * np.log(np.diag(self._schur_root)).sum())

    @staticmethod
    def of(root: Matrix) -> "Arrowhead | None":
        """Factor I + rootᵀ root, given in CSC, if it has this pattern."""
        counts = np.diff(root.indptr)
        shared = counts > _SHARED * max(np.median(counts), 1)
        if shared.sum() > _MOST_SHARED:
            return None
        own = sparse.csr_array(root[:, np.flatnonzero(~shared)])
        first = np.repeat(own.indptr[:-1], np.diff(own.indptr))  # each entry's row begins here
        links = np.ones(own.nnz, bool), (own.indices[first], own.indices)
        graph = sparse.coo_array(links, shape=(own.shape[1],) * 2)
        labels = connected_components(graph, directed=False)[1]
        sizes = np.bincount(labels)
        fill = sizes @ sizes + shared.sum() * len(counts)
        if sizes.max() > _LARGEST_GROUP or fill > _MOST_FILL * (root.nnz + len(counts)):
            return None
        return Arrowhead(root, shared, labels)

    def solve(self, rhs: Array) -> Array:
        whitened = self._whitener @ rhs
        left = rhs[self._shared] - self._links.T @ whitened
        shared = linalg.cho_solve((self._schur_root, True), left, check_finite=False)
        whitened -= self._links @ shared
        solution = self._whitener.T @ whitened
        solution[self._shared] = shared
        return solution

    def inverse_form(self, rows: Matrix) -> Array:
        """Return the diagonal of rows · (I + AᵀA)⁻¹ · rowsᵀ."""
        rows = sparse.csr_array(rows)
        whitened, hub = rows @ self._whitener.T, rows[:, self._shared]
        form = whitened.power(2).sum(axis=1)
        for some in chunks(len(form), len(self._shared)):
            left = dense(hub[some]) - whitened[some] @ self._links
            left = linalg.solve_triangular(self._schur_root, left.T, lower=True, check_finite=False)
            form[some] += np.einsum("ij,ij->j", left, left)
        return form


def _block_whitener(gram: Matrix, labels: Array) -> tuple[Matrix, float]:
    """Return L⁻¹ and the log determinant, for L Lᵀ = I + a block diagonal matrix."""
    gram, triples, log_det = sparse.csr_array(gram), [], 0.0
    for members in equal_runs(labels):
        count, size = members.shape
        rows, columns = (
            a.ravel() for a in np.broadcast_arrays(members[..., None], members[:, None])
        )
        blocks = gram[rows, columns].reshape(count, size, size)
        blocks = blocks * (1 + _JITTER * size * np.eye(size)) + np.eye(size)
        lower = np.linalg.cholesky(blocks)
        pivots = np.diagonal(lower, axis1=1, axis2=2)[..., None]
        log_det += float(2 * np.log(pivots).sum())
        inverse = np.tril(np.linalg.inv(lower / pivots)) / pivots.transpose(0, 2, 1)
        triples.append((inverse.ravel(), rows, columns))
    data, rows, columns = map(np.concatenate, zip(*triples, strict=True))
    whitener = sparse.csr_array((data, (rows, columns)), shape=gram.shape)
    whitener.eliminate_zeros()
    return whitener, log_det
