"""The point estimate: the one curve that lies nearest to the ensemble's mean."""
