"""How the means under P* respond to the observations."""

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.terms import sparse_root
from pymc_mee._numerics.solver import Solution
from pymc_mee._utils.matrices import dense
from pymc_mee._utils.typing import Array, Matrix


def mean_response(solution: Solution, slopes: Matrix) -> Array:
    """Return the derivatives of ``slopes @ E[θ]`` in the observations."""
    slopes = sparse.csc_array(slopes)
    response = np.zeros((slopes.shape[0], solution.curvature.n_rows))
    for block in solution.curvature.blocks:
        own = slopes[:, block.parameters].tocsr()
        if (outputs := np.flatnonzero(np.diff(own.indptr))).size:
            loading = sparse.block_diag(list(map(sparse.coo_array, block.loadings)), format="csr")
            loading.resize(block.hessian.matrix.shape[1], len(block.parameters))
            shifts, size = loading @ own[outputs].T, len(block.rows)
            if size < len(outputs):  # one solve for each row or for each output, whichever is fewer
                solved = shifts.T @ block.hessian.solve(np.eye(size))[1]
            else:
                solved = block.hessian.solve(np.zeros((size, len(outputs))), dense(shifts))[0].T
            response[np.ix_(outputs, block.rows)] = solved
    return response


def fitted_response(solution: Solution, slopes: Array) -> Array:
    """Return the derivatives of ``slopes @ E[φ]`` in the observations."""
    root = noise_root(solution)
    return slopes - solution.curvature.solve(root @ (root.T @ slopes.T)).T


def noise_root(solution: Solution) -> Matrix:
    """Return a sparse root of the part of the dual's Hessian that comes from the noise."""
    weights = solution.problem.weights
    scale = np.divide(1, np.sqrt(weights), out=np.zeros(len(weights)), where=weights > 0)
    return sparse.diags_array(scale) @ sparse_root(solution.problem.noise, solution.noise_tilt)
