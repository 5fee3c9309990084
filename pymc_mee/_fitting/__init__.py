"""From a model's description to its solution, with the scales that the data must set."""
