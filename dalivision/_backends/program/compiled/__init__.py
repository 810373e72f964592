"""The compiled part of lowering."""
