"""The table of PIL's calls that keep an image lazy. The manual's list is generated from it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._ir.steps import Step
from . import pil_ops


class KnownCall(NamedTuple):
    """A method or a function of PIL that needs no pixels for a lazy image of mode RGB or L.

    Attributes:
        name: where it is, below `PIL`.
        op: for a method, the op from which the lazy one is made. A call without one is written out in
            `pil.py` or `pil_hooks.py`, or is made of other known calls by Pillow itself.
        condition: when it stays lazy, if not always.
    """

    name: str
    op: Callable[..., Sequence[Step]] | None = None
    condition: str = ""


_FILTERS = "with NEAREST, BOX, BILINEAR, HAMMING, BICUBIC or LANCZOS"
_OWN_IMAGE = "on an image that your code made or opened"
_MADE_OF_METHODS = "contain cover crop expand fit flip grayscale invert mirror pad posterize scale solarize"
KNOWN_CALLS = (
    KnownCall("Image.Image.convert", pil_ops.convert, "to RGB or L, without options"),
    KnownCall("Image.Image.copy", pil_ops.copy),
    KnownCall("Image.Image.crop", pil_ops.crop),
    KnownCall("Image.Image.filter", pil_ops.filter, "with a GaussianBlur of one radius"),
    KnownCall("Image.Image.getexif"),
    KnownCall("Image.Image.load", condition="until a pixel is read or written"),
    KnownCall("Image.Image.paste", condition="once onto a canvas from `Image.new`, without a mask"),
    KnownCall("Image.Image.point", pil_ops.point, "without a mode"),
    KnownCall("Image.Image.reduce", pil_ops.reduce),
    KnownCall("Image.Image.resize", pil_ops.resize, _FILTERS),
    KnownCall("Image.Image.rotate"),
    KnownCall(
        "Image.Image.thumbnail", condition=f"{_OWN_IMAGE}, unless Pillow decodes a JPEG at a smaller scale"
    ),
    KnownCall("Image.Image.transform", pil_ops.transform, "AFFINE or PERSPECTIVE"),
    KnownCall("Image.Image.transpose", pil_ops.transpose),
    *(
        KnownCall(f"ImageEnhance.{name}", condition="with a factor that is not negative")
        for name in ("Brightness", "Color", "Contrast", "Sharpness")
    ),
    *(KnownCall(f"ImageOps.{name}", condition="without options") for name in ("autocontrast", "equalize")),
    KnownCall("ImageOps.exif_transpose", condition=f"with `in_place=True`, only {_OWN_IMAGE}"),
    *(KnownCall(f"ImageOps.{name}") for name in _MADE_OF_METHODS.split()),
)
