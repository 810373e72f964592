"""A function for each kind of step, which returns the operator that computes it."""
