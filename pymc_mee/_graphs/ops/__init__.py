"""The normalisers, the balance equations and their root, as PyTensor graphs."""
