"""Turns torchvision's transform objects into steps. All random numbers are drawn here.

Each family's module has two kinds of function. A *translator* stands for a transform class: it makes
that class's draws and applies twins. A *twin* stands for one of torchvision's functionals, whose name
and arguments it has: it returns steps, or declines, and then the real functional runs.
A translator may also spare the rest of a batch its work: see `repeats`.
"""

from . import color, containers, convert, crops, effects, policies, presets, resizes, warps  # noqa: F401
from .registry import trace

__all__ = ["trace"]
