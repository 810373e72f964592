"""Traces a batch once, with symbolic random parameters, and caches the plan."""
