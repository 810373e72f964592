"""A format 1 pickle of a DataLoader that has been iterated names `pack` here."""

from ._api.loading.transport import pack

__all__ = ["pack"]
