"""The compiled parts of opening files."""
