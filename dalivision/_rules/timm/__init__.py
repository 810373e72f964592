"""Translators for the transforms of timm and open_clip."""

from . import policies, transforms  # noqa: F401
