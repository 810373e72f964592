"""A translator for each transform class, filed by library and family.

A *translator* stands for a class: it draws random parameters, branches and applies ops, all through its
tracer. An *op* stands for one of torchvision's functionals, whose name and arguments it has. It is pure: it
returns steps, or raises `Declined`, and then the real functional runs with the same parameters.
"""

from . import files, timm, torchvision  # noqa: F401
