"""Resizes, fixed and random."""

import functools
from collections.abc import Sequence

import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from ..._base.versions import TENSORS_HAVE_LANCZOS, resized_size, resizes_bytes_in_fixed_point
from ..._ir.columns import (
    both,
    is_int,
    is_known,
    mapped,
    negated,
    require,
)
from ..._ir.picture import IMAGE_DTYPES, PIL_IMAGE, Picture
from ..._ir.steps import Arithmetic, Crop, Resize, Step
from ..._random import samplers
from ..._registry.registry import Api, translates
from ..._trace.tracer import Tracer
from ..checks import (
    are_reals,
    arithmetic_of,
    by_torchvision,
    interpolation_name,
    is_pair,
    is_real,
    is_tensor_pair,
    optional,
    require_one_leading_dim,
    require_size,
)
from .crops import crop

_TENSOR_FILTERS = ("nearest", "nearest-exact", "bilinear", "bicubic", "lanczos")
_PIL_FILTERS = (*_TENSOR_FILTERS, "box", "hamming")
Size = Sequence[int] | int | None


def resize(
    picture: Picture, api: Api, size: Size, interpolation: object, antialias: object, max_size: object = None
) -> Sequence[Step]:
    require(api is Api.V2 or size is not None, "v1 needs a size")
    old = picture.form[1:3]
    return _scale(picture, api, old, _new_size(old, size, max_size), interpolation, antialias)


def resized_crop(
    picture: Picture,
    api: Api,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Size,
    interpolation: object,
    antialias: object,
) -> Sequence[Step]:
    return (
        *crop(picture, api, top, left, height, width),
        *_scale(
            picture, api, (height, width), _new_size((height, width), size, None), interpolation, antialias
        ),
    )


def _new_size(old: Sequence[int], size: Size, max_size: object) -> Sequence[int]:
    """Returns the height and width that `resize` gives an image of size `old`, or declines."""
    is_drawn = isinstance(size, list) and len(size) == 1 and not is_known(size[0])

    def compute(height: int, width: int, *drawn: int) -> Sequence[int]:
        new = by_torchvision(resized_size, (height, width), list(drawn) or size, max_size)
        require_size(*new)
        return new

    if isinstance(size, list | tuple) and len(size) == 2 and max_size is None:
        require_size(*size)
        return size
    is_one = size is None or isinstance(size, int) or (isinstance(size, list | tuple) and len(size) == 1)
    require(is_one, "the size is not one or two ints")
    return mapped(compute, (int, int), *old, *(size if is_drawn else ()))  # type: ignore[misc]


def _scale(
    picture: Picture,
    api: Api,
    old: Sequence[int],
    new: Sequence[int],
    interpolation: object,
    antialias: object,
) -> Sequence[Step]:
    """Returns the step that resizes from `old` to `new`, or none if they are equal, or declines."""
    arithmetic, name, (height, width) = (
        arithmetic_of(picture, api, IMAGE_DTYPES),
        interpolation_name(interpolation, api),
        new,
    )
    filters = _PIL_FILTERS if arithmetic is Arithmetic.PIL else _TENSOR_FILTERS
    require(name in filters, "the interpolation is not one for this type of image")
    if arithmetic is Arithmetic.PIL:
        require(
            antialias is not False,
            "PIL always antialiases, and torchvision warns of antialias=False; set it to True",
        )
        antialias = True
    elif name == "lanczos":
        require(
            TENSORS_HAVE_LANCZOS and api is Api.V2 and antialias,
            "Lanczos on a tensor takes v2 from torchvision 0.27, and antialias=True",
        )
    # In a batch, a resize to the size that a sample has leaves its pixels as they are.
    differs = (height != old[0]) | (width != old[1])
    if differs is False:
        return ()
    if api is Api.V1 and picture.kind not in (torch.Tensor, PIL_IMAGE) and old[0] is picture.form.height:
        require(differs, "v1 keeps the type of an image that has the size already")
    require_one_leading_dim(picture, arithmetic)
    require(antialias is None or type(antialias) is bool, "antialias is not a bool")
    if arithmetic is Arithmetic.V2 and name == "bilinear" and not _has_fixed_point_bilinear():
        arithmetic = Arithmetic.V1
    if arithmetic is not Arithmetic.PIL and not name.startswith("nearest"):
        require(
            negated(both(both(width == 1, height > 1), height != old[0])),
            "torch may give a one-column result one row's weights",
        )
    picture.check_size(height, width)
    return (Resize(height, width, name, bool(antialias), arithmetic, Crop(0, 0, height, width)),)


@functools.cache
def _has_fixed_point_bilinear() -> bool:
    """Returns whether v2 resizes uint8 in fixed point. On some CPUs it goes through floats, as v1 does."""
    return resizes_bytes_in_fixed_point(InterpolationMode.BILINEAR)


@translates(v1.Resize, v2.Resize)
def _resize(t: v1.Resize | v2.Resize, s: Tracer) -> None:
    s.apply(resize, size=t.size, interpolation=t.interpolation, max_size=t.max_size, antialias=t.antialias)


def _resize_to(size: Sequence[int], t: v2.Transform, s: Tracer) -> None:
    """Traces a resize to `size`, with the transform's interpolation and antialias."""
    s.apply(resize, size=list(size), interpolation=t.interpolation, antialias=t.antialias)


@translates(v2.RandomResize, min_size=is_int, max_size=is_int)
def _random_resize(t: v2.RandomResize, s: Tracer) -> None:
    _resize_to([t.min_size + s.below(t.max_size - t.min_size)], t, s)


@translates(v2.RandomShortestSize, min_size=are_reals, max_size=optional(is_real))
def _random_shortest_size(t: v2.RandomShortestSize, s: Tracer) -> None:
    def new_size(height: int, width: int, choice: int) -> tuple[int, int]:
        factor = t.min_size[choice] / min(height, width)
        factor = factor if t.max_size is None else min(factor, t.max_size / max(height, width))
        return int(height * factor), int(width * factor)

    _resize_to(mapped(new_size, (int, int), *s.size, s.below(len(t.min_size))), t, s)


@translates(v2.ScaleJitter, target_size=is_pair, scale_range=is_pair)
def _scale_jitter(t: v2.ScaleJitter, s: Tracer) -> None:
    def new_size(height: int, width: int, fraction: float) -> tuple[int, int]:
        least, most = t.scale_range
        scale = least + torch.tensor(fraction) * (most - least)  # a tensor, to be rounded as torchvision's is
        factor = min(t.target_size[1] / height, t.target_size[0] / width) * scale
        return int(height * factor), int(width * factor)

    _resize_to(mapped(new_size, (int, int), *s.size, s.uniform((0, 1))), t, s)


@translates(v1.RandomResizedCrop, scale=is_pair, ratio=is_pair)
@translates(v2.RandomResizedCrop, scale=is_pair, ratio=is_pair, _log_ratio=is_tensor_pair)
def _random_resized_crop(t: v1.RandomResizedCrop | v2.RandomResizedCrop, s: Tracer) -> None:
    log_ratio = t._log_ratio.tolist() if s.api is Api.V2 else logarithms(t.ratio)
    bounds = (t.scale[0], t.scale[1], min(t.ratio), max(t.ratio), log_ratio[0], log_ratio[1])
    top, left, height, width = s.draw(samplers.crop_window, *s.size, *bounds)
    s.apply(
        resized_crop,
        top=top,
        left=left,
        height=height,
        width=width,
        size=t.size,
        interpolation=t.interpolation,
        antialias=t.antialias,
    )


def logarithms(ratio: Sequence[float]) -> list[float]:
    """Returns the logarithms of a pair of aspect ratios, rounded to torch's default dtype as in v1."""
    return _logarithms(ratio[0], ratio[1], torch.get_default_dtype())


@functools.lru_cache(maxsize=16)
def _logarithms(low: float, high: float, dtype: torch.dtype) -> list[float]:
    return torch.tensor((low, high), dtype=dtype).log().tolist()
