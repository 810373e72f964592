"""The CPU lowering: fused Numba kernels, run on DALI's threads."""
