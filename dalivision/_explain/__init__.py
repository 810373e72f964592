"""`explain` and `preview`."""
