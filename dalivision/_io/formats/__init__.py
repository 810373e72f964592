"""Readers for the image files whose values PIL would rescale, truncate or drop."""
