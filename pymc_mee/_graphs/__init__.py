"""PyTensor graphs: walking them, tracing them to NumPy, and the ops that this package adds."""
