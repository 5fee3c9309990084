"""Spectral norms of the derivatives of λ, without forming them."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator, eigsh

from pymc_mee._numerics.solver import Solution
from pymc_mee._utils.typing import Array

_SMALL = 64  # columns, up to which applying an operator to each is cheaper than Lanczos' method
_TOLERANCE = 1e-3  # on the Lanczos residual; the error of the norm is well below it


def spectral_norm(operator: LinearOperator | Array) -> float:
    """Return the largest singular value."""
    operator = aslinearoperator(operator)
    if operator.shape[0] < operator.shape[1]:
        operator = operator.H
    size, gram = operator.shape[1], operator.H @ operator
    if size <= 1 or operator.shape[0] <= _SMALL:
        return float(np.linalg.norm(operator @ np.eye(size), 2)) if size else 0.0
    start = np.random.default_rng(0).standard_normal(size)
    if not (unit := np.abs(gram @ start).max()):
        return 0.0
    top = eigsh(gram / unit, 1, v0=start, tol=_TOLERANCE, return_eigenvectors=False)[0]
    return float(np.sqrt(top * unit))


class BalanceJacobian:
    """The derivative of the balances in λ, which is minus the dual's Hessian H."""

    def __init__(self, solution: Solution) -> None:
        curvature, shape = solution.curvature, (solution.curvature.n_rows,) * 2
        self.inverse, self._hessian = (
            LinearOperator(shape, apply, apply, apply, float, apply)
            for apply in (curvature.solve, curvature.times)
        )
        # z = exp(−λ) overflows in small units, so its largest entry is factored out.
        self._log_top = float(np.max(-solution.multipliers))
        self._z = aslinearoperator(
            sparse.diags_array(np.exp(-solution.multipliers - self._log_top))
        )

    @cached_property
    def inverse_norm(self) -> float:
        return spectral_norm(self.inverse)

    @cached_property
    def condition(self) -> float:
        return spectral_norm(self._hessian) * self.inverse_norm

    @cached_property
    def z_inverse_norm(self) -> float:
        """The norm of the inverse of the balances' derivative in z."""
        return self.z_norm(self.inverse)

    @np.errstate(over="ignore", divide="ignore")
    def z_norm(self, of_multipliers: LinearOperator) -> float:
        """Return the norm of a derivative of z, given that of λ."""
        return float(np.exp(self._log_top + np.log(spectral_norm(self._z @ of_multipliers))))
