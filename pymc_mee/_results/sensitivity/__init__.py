"""Derivatives of the solution in the data, and their limits as data accumulate."""
