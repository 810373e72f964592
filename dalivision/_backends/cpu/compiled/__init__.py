"""The CPU's kernels, and the interpreter that calls them."""
