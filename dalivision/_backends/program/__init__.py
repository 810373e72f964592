"""Lowers steps to a `Launch`, which is all that a device needs to run a batch. It knows no device."""
