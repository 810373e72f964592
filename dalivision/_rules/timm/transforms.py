"""Translators for the crops, resizes, conversions and erasing of timm and open_clip."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import PIL.Image
import torch
from torchvision import transforms as v1

from ..._ir.columns import maximum, minimum
from ..._ir.info import INFO_TO_RGB
from ..._ir.picture import PIL_IMAGE, PIXEL_DTYPES, Picture
from ..._ir.steps import Channels, Copy
from ..._registry.registry import RULES, translates_named
from ..._trace.fallback import Fallback
from ..._trace.sample import as_meta
from ..._trace.tracer import Tracer
from ..torchvision.crops import crop, pad
from ..torchvision.effects import erase
from ..torchvision.resizes import resize, resized_crop

_TIMM, _NAFLEX, _CLIP = "timm.data.transforms", "timm.data.naflex_transforms", "open_clip.transform"
_WINDOW = ("top", "left", "height", "width")


def _interpolation(t: Any, s: Tracer) -> object:
    """Returns the transform's interpolation mode, drawing one if it has several."""
    is_drawn = isinstance(t.interpolation, tuple | list)
    return s.draw_with(lambda: random.choice(t.interpolation)) if is_drawn else t.interpolation


def _measurable(s: Tracer) -> object:
    """Returns a stand-in of the image's size for `get_params`. open_clip's may need a PIL image."""
    picture = s.argument
    return PIL.Image.new("L", s.size[::-1], None) if picture.kind is PIL_IMAGE else as_meta(picture)


def _resized_crop(s: Tracer, window: Sequence[int], size: object, interpolation: object) -> None:
    """Applies `resized_crop` with a window of (top, left, height, width)."""
    arguments = dict(zip(_WINDOW, window, strict=True))
    s.apply(resized_crop, **arguments, size=size, interpolation=interpolation, antialias=True)


@translates_named(f"{_TIMM}.RandomResizedCropAndInterpolation")
def _random_resized_crop(t: Any, s: Tracer) -> None:
    window = s.draw_with(lambda: t.get_params(as_meta(s.argument), t.scale, t.ratio))
    _resized_crop(s, window, t.size, _interpolation(t, s))


@translates_named(f"{_NAFLEX}.RandomResizedCropToSequence")
def _crop_to_sequence(t: Any, s: Tracer) -> None:
    """Traces timm's `RandomResizedCropToSequence`: its own `get_params`, and then a resized crop."""
    # max_ratio is not among them, since timm leaves it out.
    names = "scale ratio patch_h patch_w divisible_by_patch max_seq_len final_scale_range interpolation"
    options = {name: getattr(t, name) for name in names.split()}
    _resized_crop(s, *s.draw_with(lambda: t.get_params(_measurable(s), crop_attempts=t.attempts, **options)))


@translates_named(f"{_NAFLEX}.ResizeToSequence")
def _resize_to_sequence(t: Any, s: Tracer) -> None:
    """Traces timm's `ResizeToSequence`: a resize to a size whose patches fit `max_seq_len`."""
    measure, options = sys.modules[_NAFLEX].get_image_size_for_seq, (t.divisible_by_patch, t.max_ratio)
    _, size = s.draw_with(
        lambda: measure(
            s.size, t.patch_size, t.max_seq_len, divisible_by_patch=options[0], max_ratio=options[1]
        )
    )
    s.apply(resize, size=size, interpolation=_interpolation(t, s), antialias=True)


@translates_named(f"{_NAFLEX}.Patchify", needs_picture=False)
def _patchify(t: Any, s: Tracer) -> None:
    """Runs timm's `Patchify` itself, as a deliberate fallback."""
    s.fall_back_transform(
        Fallback("it is one or two tensor operations already", by_design=True, runs_in="timm")
    )


@translates_named(f"{_TIMM}.ResizeKeepRatio", f"{_CLIP}.ResizeKeepRatio")
def _resize_keeping_ratio(t: Any, s: Tracer) -> None:
    options = {name: value for name, value in vars(t).items() if name.startswith("random_")}
    size = s.draw_with(lambda: t.get_params(_measurable(s), t.size, t.longest, **options))
    s.apply(resize, size=size, interpolation=_interpolation(t, s), antialias=True)


def _pad_and_crop(t: Any, s: Tracer, padding: list[int], top: int, left: int) -> None:
    """Pads the image if any side needs it, and then crops it to the transform's size."""
    if any(padding):
        s.apply(pad, padding=padding, fill=t.fill, padding_mode=getattr(t, "padding_mode", "constant"))
    s.apply(crop, top=top, left=left, height=t.size[0], width=t.size[1])


@translates_named(f"{_TIMM}.CenterCropOrPad", f"{_CLIP}.CenterCropOrPad")
def _center_crop_or_pad(t: Any, s: Tracer) -> None:
    spare = [side - wanted for side, wanted in zip(s.size, t.size, strict=True)]
    rows, columns = (max(-each, 0) for each in spare)
    top, left = (round(max(each, 0) / 2) for each in spare)
    _pad_and_crop(t, s, [columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2], top, left)


@translates_named(f"{_TIMM}.RandomCropOrPad")
def _random_crop_or_pad(t: Any, s: Tracer) -> None:
    top, left = s.draw_with(lambda: t.get_params(_measurable(s), t.size))
    (rows, columns), bottom, right = s.size, top + t.size[0], left + t.size[1]
    before = [min(right, 0) - left, min(bottom, 0) - top]
    padding = [max(side, 0) for side in (*before, right - columns, bottom - rows)]
    _pad_and_crop(t, s, padding, max(top, 0), max(left, 0))


@translates_named(f"{_TIMM}.TrimBorder")
def _trim_border(t: Any, s: Tracer) -> None:
    height, width = (maximum(side - 2 * t.border_size, 0) for side in s.size)
    top, left = (minimum(side, t.border_size) for side in s.size)
    s.apply(crop, top=top, left=left, height=height, width=width)


@translates_named(
    f"{_TIMM}.MaybeToTensor", f"{_TIMM}.MaybePILToTensor", f"{_CLIP}.MaybeToTensor", needs_picture=False
)
def _maybe_to_tensor(t: Any, s: Tracer) -> None:
    """Traces `MaybeToTensor` or `MaybePILToTensor`, which convert an image that is no tensor yet."""
    first = s.argument
    if type(first) is not Picture or first.kind is PIL_IMAGE:
        RULES[v1.ToTensor if isinstance(t, v1.ToTensor) else v1.PILToTensor].translate(t, s)
    elif type(t).__module__ == _CLIP and first.form.dtype is not torch.float32:
        s.fall_back_transform(
            Fallback("its releases differ on such a tensor", by_design=True, runs_in="open_clip")
        )


@translates_named(f"{_CLIP}.MaybeConvertMode", f"{_CLIP}._convert_to_rgb")
def _convert_mode(t: Any, s: Tracer) -> None:
    """Traces open_clip's conversion of a PIL image to RGB, and falls back for any other mode."""
    picture = s.argument
    if picture.kind is PIL_IMAGE and getattr(t, "mode", "RGB") == "RGB":
        s.add(picture, (Copy(),) if s.channels == 3 else (Channels((0, 0, 0)), INFO_TO_RGB))
    elif picture.kind is PIL_IMAGE or not hasattr(t, "mode"):
        s.fall_back_transform(Fallback("it does not convert a PIL image to RGB"))


@translates_named(f"{_CLIP}.color_jitter", f"{_CLIP}.gray_scale")
def _by_pythons_chance(t: Any, s: Tracer) -> None:
    """Traces the wrapped transform with probability `p`, drawn from Python's RNG."""
    s.when(s.draw_with(random.random) < t.p, lambda: s.trace([t.transf]))


class _Canvas:
    """A stand-in for the tensor that timm's RandomErasing writes to. It records each assignment."""

    def __init__(self, picture: Picture) -> None:
        self.size, self.dtype = lambda: picture.shape, picture.form.dtype
        self.patches: list[tuple[slice, slice, torch.Tensor]] = []

    def __setitem__(self, window: tuple[slice, slice, slice], values: torch.Tensor) -> None:
        self.patches.append((window[1], window[2], values))


@translates_named("timm.data.random_erasing.RandomErasing")
def _random_erasing(t: Any, s: Tracer) -> None:
    """Traces timm's `RandomErasing` by recording the patches that its own code writes, or falls back."""
    picture = s.argument
    if (
        picture.kind is PIL_IMAGE
        or picture.lead
        or picture.form.dtype not in PIXEL_DTYPES
        or s.shares_input()
    ):
        s.fall_back_transform(Fallback("it changes its input in place", by_design=True, runs_in="timm"))
        return
    canvas = _Canvas(picture)
    s.draw_with(lambda: t(canvas))
    for rows, columns, values in canvas.patches:
        height, width = rows.stop - rows.start, columns.stop - columns.start
        s.apply(erase, i=rows.start, j=columns.start, h=height, w=width, v=values, inplace=True)
