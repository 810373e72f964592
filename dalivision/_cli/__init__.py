"""The `dalivision` command."""
