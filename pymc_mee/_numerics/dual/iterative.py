"""Conjugate gradients (Hestenes and Stiefel), for a matrix that is known by its products."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg.blas import daxpy

from pymc_mee._utils.monitor import count_call
from pymc_mee._utils.typing import Array


class Iteration(NamedTuple):
    """The last iterate, and the coefficients of the recurrence, which SciPy's `cg` drops."""

    solution: Array
    converged: bool
    lengths: list[float]
    ratios: list[float]

    def mean_log(self) -> float:
        """Return bᵀ log(A) b / bᵀb, by Gauss quadrature on the Lanczos matrix (Golub, Meurant)."""
        inverses, ratios = 1 / np.array(self.lengths), np.array(self.ratios[:-1])
        diagonal = inverses + np.append(0, ratios * inverses[:-1])
        values, vectors = linalg.eigh_tridiagonal(diagonal, np.sqrt(ratios) * inverses[:-1])
        return float(vectors[0] ** 2 @ np.log(values))


def conjugate_gradients(
    times: Callable[[Array], Array], rhs: Array, allowed: float, most_steps: int
) -> Iteration:
    """Solve A x = rhs for a positive definite A, until the residual's norm is `allowed`."""
    solution, residual, direction = np.zeros(len(rhs)), rhs.copy(), rhs.copy()
    squared = float(residual @ residual)
    lengths: list[float] = []
    ratios: list[float] = []
    while squared > allowed**2 and len(lengths) < most_steps:
        count_call()
        image = times(direction)
        if not (bend := float(direction @ image)) > 0:
            break
        lengths.append(squared / bend)
        solution = daxpy(direction, solution, a=lengths[-1])
        residual = daxpy(image, residual, a=-lengths[-1])
        before, squared = squared, float(residual @ residual)
        ratios.append(squared / before)
        direction *= ratios[-1]
        direction += residual
    return Iteration(solution, squared <= allowed**2, lengths, ratios)
