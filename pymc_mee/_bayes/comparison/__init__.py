"""Fits and posteriors side by side, on the same held-out observations."""

from pymc_mee._bayes.comparison.table import compare

__all__ = ["compare"]
