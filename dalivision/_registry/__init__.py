"""Which classes are translated, and whether they have been patched."""
