"""A translator for each transform class, filed by family.

A *translator* stands for a class: it draws, branches and applies ops, all through its tracer. An *op* stands
for one of torchvision's functionals, whose name and arguments it has. It is pure: it returns steps, or
declines, and then the real functional runs on the same draws.
"""

from . import color, containers, convert, crops, effects, files, policies, presets, resizes, warps  # noqa: F401
