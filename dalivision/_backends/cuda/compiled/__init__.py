"""What Numba compiles for the host's part of a launch."""
