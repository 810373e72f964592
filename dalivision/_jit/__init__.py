"""Compiles Python to machine code with Numba, and keeps that on disk."""
