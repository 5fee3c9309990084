"""A fit in other forms: a DataTree, a saved group, text and a PyMC model."""
