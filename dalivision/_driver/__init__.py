"""The driver, which takes a request from its inputs to its results."""
