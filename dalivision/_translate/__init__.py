"""Turns torchvision's transform objects into steps. All random numbers are drawn here."""

from . import rules  # noqa: F401
