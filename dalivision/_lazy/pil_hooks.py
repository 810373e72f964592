"""Hooks for the functions and classes of PIL that reach pixels without calling a method of the image."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import PIL.Image
from PIL import ImageColor, ImageEnhance, ImageOps

from .._base.errors import Declined
from .._ir.info import INFO_TO_GRAY, INFO_TO_RGB, copy_info, info_after
from .._ir.steps import Step
from .._registry.registry import Api
from .._rules.torchvision import color
from . import pil, pil_ops
from .hooks import hook

Function = Callable[..., Any]
_LARGEST_CANVAS = 2**28  # in pixels. A larger one is allocated at once, in case that fails.


@hook(PIL.Image, "new")
def _new(original: Function) -> Function:
    """Returns an `Image.new` whose RGB and L images are lazy, so that pasting onto one is a `Pad` step."""

    def new(mode: Any, size: Any, color: Any = 0) -> Any:
        is_size = type(size) in (tuple, list) and list(map(type, size)) == [int, int]
        if mode in ("RGB", "L") and is_size and min(size) > 0 and size[0] * size[1] < _LARGEST_CANVAS:
            try:
                colour = ImageColor.getcolor(color, mode) if type(color) is str else color
                levels = pil_ops.colour_levels(0 if colour is None else colour, len(mode))
            except Declined:
                return original(mode, size, color)
            canvas = pil.Canvas(functools.partial(original, mode, size := tuple(size), levels), levels)
            return pil.wrap_filler(canvas, mode, size, {})
        return original(mode, size, color)

    return new


class _Degenerate:
    """The filler of an enhancer's `degenerate`: the grey, black or blurred image that it blends with."""

    def __init__(self, image: Any, op: Callable[..., Sequence[Step]], make: Function) -> None:
        self.state, self.snapshot, self.op, self._make = pil.state_of(image), image.copy(), op, make

    def compute(self) -> Any:
        """Computes and returns the real grey, black or blurred image that an enhancer blends with."""
        return pil.materialize(self._make(pil.materialize(self.snapshot)))


def _hook_enhancer(cls: Any, op: Callable[..., Sequence[Step]]) -> None:
    """Hooks an `ImageEnhance` class's `__init__`, so that enhancing a lazy image records `op`'s steps."""

    @hook(cls, "__init__")
    def make(original: Function) -> Function:
        def real_degenerate(image: Any) -> Any:
            original(enhancer := object.__new__(cls), image)
            return enhancer.degenerate

        def initialize(self: Any, image: Any) -> None:
            if not (isinstance(image, pil.LazyPil) and pil.state_of(image)):
                return original(self, image)
            info = {} if cls in (ImageEnhance.Brightness, ImageEnhance.Contrast) else copy_info(image.info)
            if cls is ImageEnhance.Color:
                self.intermediate_mode = "L"
                info = info_after((INFO_TO_GRAY, INFO_TO_RGB), info) if image.mode == "RGB" else info
            self.image = image
            self.degenerate = pil.wrap_filler(
                _Degenerate(image, op, real_degenerate), image.mode, image.size, info
            )

        return initialize


_hook_enhancer(ImageEnhance.Brightness, color.adjust_brightness)
_hook_enhancer(ImageEnhance.Color, color.adjust_saturation)
_hook_enhancer(ImageEnhance.Contrast, color.adjust_contrast)
_hook_enhancer(ImageEnhance.Sharpness, color.adjust_sharpness)


@hook(PIL.Image, "blend")
def _blend(original: Function) -> Function:
    """Returns an `Image.blend` that records the blend of `ImageEnhance` on a lazy image as a step."""

    def blend(im1: Any, im2: Any, alpha: Any) -> Any:
        filler = pil.filler_of(im1)
        result = None
        if type(filler) is _Degenerate and isinstance(im2, pil.LazyPil) and pil.state_of(im2) is filler.state:
            result = pil.derive(filler.snapshot, filler.op, Api.V1, alpha)
        if result is None:
            return original(im1, im2, alpha)
        result.info = copy_info(im1.info)
        return result

    return blend


@hook(ImageOps, "exif_transpose")
def _exif_transpose(original: Function) -> Function:
    """Returns an `exif_transpose` that keeps a lazy image lazy with `in_place=True` too."""

    def exif_transpose(image: Any, *, in_place: bool = False) -> Any:
        is_proxied = in_place and isinstance(image, pil.LazyPil)
        return original(pil.InPlace(image) if is_proxied else image, in_place=in_place)

    return exif_transpose


def _with_default_options(op: Callable[..., Sequence[Step]], original: Function) -> Function:
    """Returns a function that runs `op` if it gets just a lazy image, and else calls `original`."""
    defaults = original.__defaults__ or ()

    def function(image: Any, *options: Any) -> Any:
        is_plain = isinstance(image, pil.LazyPil) and all(map(operator.is_, options, defaults))
        result = pil.derive(image, op, Api.V1) if is_plain else None
        return original(image, *options) if result is None else result

    return function


for _op in (color.autocontrast, color.equalize):
    hook(ImageOps, _op.__name__)(functools.partial(_with_default_options, _op))
