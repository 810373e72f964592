"""The CPU backend: steps as programs of fused kernels, run on DALI's threads."""
