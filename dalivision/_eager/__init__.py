"""Traces one sample at a time, with concrete random parameters."""
