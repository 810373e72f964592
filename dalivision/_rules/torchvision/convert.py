"""Ops and translators for conversions of type and dtype, and for Normalize."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from ..._base.errors import Declined
from ..._base.versions import is_pure_tensor, optional_class
from ..._io.frames import CPU
from ..._ir.columns import require
from ..._ir.info import DROP_INFO
from ..._ir.picture import PIL_IMAGE, PIXEL_DTYPES, Picture
from ..._ir.steps import FLOATS, Channels, Convert, Copy, Normalize, Rounding, Step
from ..._registry.registry import Api, acts_on, translates
from ..._trace import masks
from ..._trace.fallback import Fallback
from ..._trace.sample import exact_type
from ..._trace.tracer import Tracer

_COPY = (Copy(),)
_NO_ENTRY = object()
_LEVELS = {torch.uint8: 2**8, torch.int16: 2**15, torch.uint16: 2**16}  # from 0 up
_ARRAY_DTYPES = (np.uint8, np.uint16, np.int16, np.float16, np.float32)


def to_dtype(picture: Picture, api: Api, dtype: torch.dtype, scale: bool) -> Sequence[Step]:
    """Returns the steps that cast a picture, and with `scale` rescale it, rounding as torchvision does."""
    require(picture.kind is not PIL_IMAGE, "a PIL image has no dtype")
    current = picture.form.dtype
    if dtype is current:
        return ()
    if not (dtype in FLOATS or (dtype in _LEVELS and current is not torch.float64)):
        raise Declined(f"the conversion from {current} to {dtype} is not translated")
    if dtype in FLOATS:
        return _to_floats(current, dtype, api, scale) if current in _LEVELS else (Convert(dtype),)
    widened = (Convert(torch.float32),) * (current is not torch.float32)
    if not scale:
        return (*widened, Convert(dtype))
    if current in FLOATS:  # the product is rounded to the dtype that it has
        factor = _LEVELS[dtype] - 1e-3
        return (Convert(current, factor), *widened, Convert(dtype)) if widened else (Convert(dtype, factor),)
    require(api is Api.V2 or current is not torch.uint16, "v1 cannot narrow uint16")
    return (*widened, Convert(dtype, _LEVELS[dtype] / _LEVELS[current], rounding=Rounding.DOWN))


def _to_floats(current: torch.dtype, dtype: torch.dtype, api: Api, scale: bool) -> Sequence[Step]:
    """Returns the steps from an integer dtype to a float one."""
    top = _LEVELS[current] - 1 if scale else 1
    last = Convert(dtype, divisor=top) if api is Api.V1 else Convert(dtype, 1 / top)
    if current is torch.uint8 or dtype is torch.float32:
        return (last,)
    if not scale or dtype is torch.float64:
        return (Convert(torch.float32), last)
    return (Convert(torch.float32), Convert(dtype), Convert(torch.float32), last)  # it rounds, then scales


def convert_image_dtype(picture: Picture, api: Api, dtype: torch.dtype) -> Sequence[Step]:
    return to_dtype(picture, api, dtype, scale=True)


def normalize(
    picture: Picture, api: Api, mean: Sequence[float], std: Sequence[float], inplace: bool = False
) -> Sequence[Step]:
    channels, _, _, dtype = picture.form
    require(dtype in FLOATS, "Normalize takes floats")
    mean, std = _numbers(mean), _numbers(std)
    is_widened = channels == 1 and api is Api.V2 and not inplace and len(mean) > 1  # by broadcasting
    count = len(mean) if is_widened and dtype is torch.float32 else channels
    require({len(mean), len(std)} <= {1, count}, "mean and std do not match the channels")
    step = Normalize(mean * (count // len(mean)), std * (count // len(std)))
    require(min(map(abs, step.std)) > 1e-7, "a std is zero, or nearly")
    return (step,) if count == channels else (Channels((0,) * count), step)


def _numbers(values: Any) -> tuple[float, ...]:
    """Returns a mean or std as a tuple of floats, or declines."""
    if isinstance(values, torch.Tensor | np.ndarray):
        require(values.ndim < 2 and not getattr(values, "requires_grad", False), "mean and std are not flat")
        values = values.tolist()
    if not isinstance(values, list | tuple):
        values = (values,)
    for value in values:
        is_scalar = isinstance(value, int | float | np.number) or (torch.is_tensor(value) and value.ndim == 0)
        require(is_scalar, "mean and std are not numbers")
    return tuple(map(float, values))


def leaves_input_alone(
    t: v1.Normalize | v2.Normalize | v1.RandomErasing | v2.RandomErasing, s: Tracer
) -> bool:
    """Returns whether the transform can be translated without missing a write to the caller's tensor.

    If `inplace=True` would make such a write, it runs the transform in torchvision and returns False.
    """
    if t.inplace and s.shares_input():
        s.fall_back_transform(Fallback("it changes its input in place", by_design=True))
        return False
    return True


@translates(v1.Normalize, v2.Normalize)
def _normalize(t: v1.Normalize | v2.Normalize, s: Tracer) -> None:
    if PIL_IMAGE in [leaf.kind for leaf in s.leaves if type(leaf) is Picture]:
        s.fall_back_transform(Fallback("Normalize takes no PIL images"))
    elif leaves_input_alone(t, s):
        s.apply(normalize, mean=t.mean, std=t.std, inplace=t.inplace)


@translates(v1.ConvertImageDtype)
def _convert_image_dtype(t: v1.ConvertImageDtype, s: Tracer) -> None:
    s.apply(convert_image_dtype, dtype=t.dtype)


def _is_dtype(dtype: object) -> bool:
    """Returns whether the value is a dtype or a dict, as `ToDtype` takes."""
    return isinstance(dtype, torch.dtype | dict)


@translates(v2.ToDtype, dtype=_is_dtype, **acts_on(torch.Tensor))
@translates(optional_class(v2, "ConvertImageDtype"), dtype=_is_dtype)
def _to_dtype(t: v2.ToDtype, s: Tracer) -> None:
    scale = not isinstance(t, v2.ToDtype) or t.scale

    def converted(leaf: object) -> object:
        if type(leaf) is not Picture:
            return t.transform(leaf, {})
        if leaf.is_mask:
            return _converted_mask(t, s, leaf)
        dtype = t.dtype
        if isinstance(dtype, dict):
            dtype = dtype.get(exact_type(leaf), dtype.get("others", _NO_ENTRY))
        if leaf.kind is PIL_IMAGE or (dtype is None and not scale):
            return leaf
        if dtype is _NO_ENTRY or dtype is None:  # torchvision raises, or warns
            fallback = Fallback("no dtype is given for the image", by_design=True)
            return s.fall_back_leaf(leaf, lambda value: t.transform(value, {}), fallback)
        return s.applied(to_dtype, leaf, {"dtype": dtype, "scale": scale})

    if s.image and s.image.kind is not PIL_IMAGE and type(t.dtype) is torch.dtype:
        s.apply(to_dtype, dtype=t.dtype, scale=scale)
    else:
        s.map_targets(converted)


def _converted_mask(t: v2.ToDtype, s: Tracer, mask: Picture) -> object:
    """Returns a mask after ToDtype, which casts it only if its dict of dtypes has an entry for it."""
    dtypes = (
        t.dtype if isinstance(t.dtype, dict) else {"others": None if isinstance(t, v2.ToDtype) else t.dtype}
    )
    key = next((key for key in (tv_tensors.Mask, "others") if key in dtypes), None)
    if key is None or (steps := masks.conversion(mask, dtypes[key])) is None:
        return t.transform(s.materialize(mask), {})
    mask.extend(steps)
    return mask


def _change_kinds(
    t: v2.Transform, s: Tracer, kinds: tuple[type, ...], change: Callable[[Picture, type], None]
) -> None:
    """Converts each image or array whose type is in `kinds` by `change(image, type)`, or falls back."""
    is_v1 = s.api is Api.V1

    def changed(leaf: Any) -> object:
        if (kind := _kind_of(leaf)) not in kinds:
            return leaf
        try:
            picture = _from_array(leaf, s) if kind is np.ndarray else leaf
            if picture.unsupported_reason:
                raise Declined(picture.unsupported_reason)
            change(picture, kind)
            return picture
        except Declined as refusal:
            fallback = Fallback(str(refusal))
        return s.fall_back_leaf(leaf, t if is_v1 else lambda value: t.transform(value, {}), fallback)

    if is_v1 and _kind_of(s.argument) not in kinds:
        s.fall_back_transform(Fallback("it does not take this input"))
    else:
        s.map_targets(changed, with_arrays=True)


def _kind_of(leaf: object) -> type | None:
    """Returns the type that conversions dispatch on for a leaf, or None if they leave it alone."""
    if type(leaf) is not Picture or leaf.is_mask:
        return np.ndarray if isinstance(leaf, np.ndarray) else None
    kinds = (PIL_IMAGE, tv_tensors.Image, tv_tensors.Video, torch.Tensor)
    return leaf.kind if leaf.kind in kinds else next(kind for kind in kinds if issubclass(leaf.kind, kind))


def _from_array(array: np.ndarray, s: Tracer) -> Picture:
    """Wraps an HWC NumPy array as a pending image, or declines."""
    is_image = type(array) is np.ndarray and array.ndim in (2, 3) and array.dtype in _ARRAY_DTYPES
    require(is_image, "the array is not HWC, of uint8, float32 or 16 bits")
    require(min(array.strides) >= 0, "the array has negative strides; pass its copy()")
    return s.open_array(array)


@translates(
    v1.ToTensor, optional_class(v2, "ToTensor"), needs_picture=False, **acts_on(PIL_IMAGE, np.ndarray)
)
def _to_tensor(t: v1.ToTensor, s: Tracer) -> None:
    def change(picture: Picture, kind: type) -> None:
        is_byte = picture.form.dtype is torch.uint8
        steps = (Convert(torch.get_default_dtype(), divisor=255),) if is_byte else _COPY
        s.check(picture, steps)
        s.convert(picture, torch.Tensor, steps)

    _change_kinds(t, s, (PIL_IMAGE, np.ndarray), change)


@translates(v1.PILToTensor, v2.PILToTensor, needs_picture=False, **acts_on(PIL_IMAGE))
def _pil_to_tensor(t: v1.PILToTensor | v2.PILToTensor, s: Tracer) -> None:
    _change_kinds(t, s, (PIL_IMAGE,), lambda picture, kind: s.convert(picture, torch.Tensor))


@translates(v2.ToImage, needs_picture=False, **acts_on(is_pure_tensor, PIL_IMAGE, np.ndarray))
def _to_image(t: v2.ToImage, s: Tracer) -> None:
    def change(picture: Picture, kind: type) -> None:
        s.convert(picture, tv_tensors.Image, _COPY if kind is np.ndarray else ())

    _change_kinds(t, s, (PIL_IMAGE, np.ndarray, torch.Tensor), change)


@translates(
    v1.ToPILImage, v2.ToPILImage, needs_picture=False, **acts_on(is_pure_tensor, tv_tensors.Image, np.ndarray)
)
def _to_pil_image(t: v1.ToPILImage | v2.ToPILImage, s: Tracer) -> None:
    def change(picture: Picture, kind: type) -> None:
        channels, _, _, dtype = picture.form
        require(not picture.lead and dtype in PIXEL_DTYPES, "the input is not one uint8 or float32 image")
        require(
            (channels, t.mode) in ((1, None), (1, "L"), (3, None), (3, "RGB")), "the mode is not RGB or L"
        )
        picture.become(PIL_IMAGE)
        picture.extend((DROP_INFO,) if dtype is torch.uint8 else (Convert(torch.uint8, 255), DROP_INFO))
        if s.settings.device is None and picture.device != CPU:  # what follows is on the host
            picture.start_segment(CPU)

    _change_kinds(t, s, (np.ndarray, torch.Tensor, tv_tensors.Image), change)


@translates(v2.ToPureTensor, needs_picture=False, **acts_on(tv_tensors.TVTensor))
def _to_pure_tensor(t: v2.ToPureTensor, s: Tracer) -> None:
    def unwrapped(leaf: object) -> object:
        if type(leaf) is Picture and not issubclass(leaf.kind, tv_tensors.TVTensor):
            return leaf
        if type(leaf) is not Picture or leaf.is_mask or leaf.unsupported_reason:
            return t.transform(s.materialize(leaf), {})
        leaf.become(torch.Tensor)
        return leaf

    s.map_targets(unwrapped)
