"""The kernels. Each stands beside its arguments, and the function that encodes a step as those."""
