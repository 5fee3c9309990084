"""From a PyMC model to a frozen description of the estimation problem."""
