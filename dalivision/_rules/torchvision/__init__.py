"""Translators and ops for torchvision's transforms."""

from . import color, containers, convert, crops, effects, elastic, iou_crop, policies, presets, resizes, warps  # noqa: F401
