"""Solve a problem: split it into blocks, and alternate between λ and the nodes in each."""

from pymc_mee._numerics.solver.ensemble import Ensemble
from pymc_mee._numerics.solver.solution import Solution
from pymc_mee._numerics.solver.solve import integrate, solve

__all__ = ["Ensemble", "Solution", "integrate", "solve"]
