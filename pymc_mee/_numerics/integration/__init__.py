"""Nodes for the parameters that have no closed form: cubature and particles."""
