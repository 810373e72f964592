"""A format 1 pickle of a DataLoader that has been iterated names `pack` here."""

from ._loader.transport import pack

__all__ = ["pack"]
