"""Runs a launch on a GPU. The kernels are CUDA C++, which NVRTC compiles."""
