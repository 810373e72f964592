"""A translator for each transform class, filed by family.

A *translator* stands for a class: it draws, branches and applies ops, all through its tracer. An *op* stands
for one of torchvision's functionals, whose name and arguments it has. It is pure: it returns steps, or
declines, and then the real functional runs on the same draws.
"""

from . import (  # noqa: F401
    color,
    containers,
    convert,
    crops,
    effects,
    elastic,
    files,
    iou_crop,
    policies,
    presets,
    resizes,
    timm_policies,
    warps,
    wrappers,
)
