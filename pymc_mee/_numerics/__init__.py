"""The problem, its laws, its dual and its solver, in NumPy and free of PyMC."""
