"""Changes of type and dtype, decoding, and Normalize."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from .. import _availability
from .._decode import Decode, find_encoded
from .._encoded import inspect, read
from .._errors import Declined, require
from .._picture import CPU, PIL_IMAGE, PIXEL_DTYPES, Picture
from .._sample import BARE, Sample, exact_type
from .._steps import Channels, Convert, Copy, Dialect, Normalize, Step
from .._versions import optional_class
from .registry import translates
from .repeats import Redraw, same_steps

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_COPY = (Copy(),)


def to_dtype(picture: Picture, dialect: Dialect, dtype: torch.dtype, scale: bool) -> Sequence[Step]:
    require(picture.kind is not PIL_IMAGE, "a PIL image has no dtype")
    current = picture.form.dtype
    if dtype is current:
        return ()
    if dtype is torch.uint8:
        require(
            current is torch.float32,
            f"the conversion from {current} to uint8 is not translated; keep it float32 until then",
        )
        return (Convert(dtype, 255.999 if scale else 1.0),)
    if dtype not in _FLOATS:
        raise Declined(f"the conversion to {dtype} is not translated; convert after the Compose")
    _require_dali_dtypes(picture, dtype)
    if not scale or current is not torch.uint8:
        return (Convert(dtype),)
    return (Convert(dtype, divisor=255) if dialect is Dialect.V1 else Convert(dtype, 1 / 255),)


def convert_image_dtype(picture: Picture, dialect: Dialect, dtype: torch.dtype) -> Sequence[Step]:
    return to_dtype(picture, dialect, dtype, scale=True)


def normalize(
    picture: Picture, dialect: Dialect, mean: Any, std: Any, inplace: bool = False
) -> Sequence[Step]:
    channels, _, _, dtype = picture.form
    require(dtype in _FLOATS, "Normalize takes floats")
    _require_dali_dtypes(picture, dtype)
    is_widened = channels == 1 and dialect is Dialect.V2 and not inplace and len(mean) > 1  # by broadcasting
    count = len(mean) if is_widened and dtype is torch.float32 else channels
    step = Normalize(_per_channel(mean, count), _per_channel(std, count))
    require(min(map(abs, step.std)) > 1e-7, "a std is zero, or nearly")
    return (step,) if count == channels else (Channels((0,) * count), step)


def _require_dali_dtypes(picture: Picture, dtype: torch.dtype) -> None:
    require(
        not (picture.builtin and torch.bfloat16 in (dtype, picture.form.dtype)),
        "DALI has no bfloat16; use float16, or convert after the Compose",
    )


def _per_channel(values: Any, channels: int) -> tuple[float, ...]:
    if isinstance(values, torch.Tensor | np.ndarray):
        require(values.ndim < 2 and not getattr(values, "requires_grad", False), "mean and std are not flat")
        values = values.tolist()
    if not isinstance(values, list | tuple):
        values = (values,)
    require(len(values) in (1, channels), "mean and std do not match the channels")
    for value in values:
        if type(value) is not float:
            is_number = isinstance(value, int | np.number) or (torch.is_tensor(value) and value.ndim == 0)
            require(is_number, "mean and std are not numbers")
    return tuple(map(float, values)) * (channels // len(values))


@translates(v1.Normalize, v2.Normalize)
def _normalize(t: Any, sample: Sample) -> Redraw | None:
    if any(picture.kind is PIL_IMAGE for picture in ([sample.only] if sample.only else sample.pictures())):
        sample.hand_over(t, "Normalize takes no PIL images")
    elif not sample.leave_if_in_place(t):
        sample.apply(normalize, mean=t.mean, std=t.std, inplace=t.inplace)
    return None if t.inplace else same_steps  # the next picture may be the caller's own tensor


@translates(v1.ConvertImageDtype)
def _convert_image_dtype(t: Any, sample: Sample) -> Redraw:
    sample.apply(convert_image_dtype, dtype=t.dtype)
    return same_steps


@translates(v2.ToDtype, optional_class(v2, "ConvertImageDtype"))
def _to_dtype(t: Any, sample: Sample) -> Redraw:
    scale = type(t) is not v2.ToDtype or t.scale
    for index in sample.targets:
        leaf, dtype = sample.leaves[index], t.dtype
        if type(leaf) is not Picture:
            sample.leaves[index] = t.transform(leaf, {})
        elif leaf.kind is not PIL_IMAGE:
            if isinstance(dtype, dict):
                dtype = dtype.get(exact_type(leaf), dtype.get("others"))
            if dtype is None:
                sample.fall_back(
                    index, lambda value: t.transform(value, {}), "no dtype is given", by_design=True
                )
            else:
                sample.apply_to(index, to_dtype, {"dtype": dtype, "scale": scale})
    return same_steps


def _change_kinds(
    t: Any, sample: Sample, kinds: tuple[type, ...], change: Callable[[Picture, type], None]
) -> None:
    """Calls `change` with each target or NumPy array that is of one of `kinds`, and with that kind."""
    is_v1 = sample.dialect is Dialect.V1
    taken = [
        (index, kind)
        for index, leaf in enumerate(sample.leaves)
        if (kind := _kind_of(leaf)) in kinds and (kind is np.ndarray or index in sample.targets)
    ]
    if is_v1 and not (taken and sample.structure is BARE):
        sample.hand_over(t, "it does not take this input")
        return
    for index, kind in taken:
        leaf = sample.leaves[index]
        try:
            picture = _from_array(leaf, sample) if kind is np.ndarray else leaf
            require(picture.obstacle is None, picture.obstacle)
            change(picture, kind)
            sample.leaves[index] = picture
        except Declined as refusal:
            sample.fall_back(index, t if is_v1 else lambda value: t.transform(value, {}), str(refusal))
    sample.retarget()


def _kind_of(leaf: Any) -> type | None:
    """Which of the types that conversions tell apart the leaf is of."""
    if type(leaf) is not Picture:
        return np.ndarray if isinstance(leaf, np.ndarray) else None
    kinds = (PIL_IMAGE, tv_tensors.Image, tv_tensors.Video, torch.Tensor)
    return leaf.kind if leaf.kind in kinds else next(kind for kind in kinds if issubclass(leaf.kind, kind))


def _from_array(array: np.ndarray, sample: Sample) -> Any:
    is_image = type(array) is np.ndarray and array.ndim in (2, 3) and array.dtype in (np.uint8, np.float32)
    require(
        is_image and min(array.strides) >= 0,
        "the array is not HWC uint8 or float32 with positive strides; copy it to one that is",
    )
    return sample.picture(torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1))


@translates(v1.ToTensor, optional_class(v2, "ToTensor"), needs_picture=False)
def _to_tensor(t: Any, sample: Sample) -> Redraw | None:
    def change(picture: Picture, kind: type) -> None:
        picture.become(torch.Tensor)
        is_byte = picture.form.dtype is torch.uint8
        picture.extend((Convert(torch.get_default_dtype(), divisor=255),) if is_byte else _COPY)

    _change_kinds(t, sample, (PIL_IMAGE, np.ndarray), change)
    return same_steps if sample.structure is BARE else None  # it also converts arrays beside the picture


@translates(v1.PILToTensor, v2.PILToTensor, needs_picture=False)
def _pil_to_tensor(t: Any, sample: Sample) -> None:
    _change_kinds(t, sample, (PIL_IMAGE,), lambda picture, kind: picture.become(torch.Tensor))


@translates(v2.ToImage, needs_picture=False)
def _to_image(t: Any, sample: Sample) -> None:
    def change(picture: Picture, kind: type) -> None:
        picture.become(tv_tensors.Image)
        if kind is np.ndarray:
            picture.extend(_COPY)

    _change_kinds(t, sample, (PIL_IMAGE, np.ndarray, torch.Tensor), change)


@translates(v1.ToPILImage, v2.ToPILImage, needs_picture=False)
def _to_pil_image(t: Any, sample: Sample) -> None:
    def change(picture: Picture, kind: type) -> None:
        channels, _, _, dtype = picture.form
        require(not picture.lead and dtype in PIXEL_DTYPES, "the input is not one uint8 or float32 image")
        require(
            (channels, t.mode) in ((1, None), (1, "L"), (3, None), (3, "RGB")), "the mode is not RGB or L"
        )
        picture.become(PIL_IMAGE)
        picture.extend(_COPY if dtype is torch.uint8 else (Convert(torch.uint8, 255),))
        if sample.settings.device is None and picture.device != CPU:  # what follows is on the host
            picture.start_stage()
            picture.device, picture.builtin = CPU, sample.settings.builtin

    _change_kinds(t, sample, (np.ndarray, torch.Tensor, tv_tensors.Image), change)


@translates(v2.ToPureTensor, needs_picture=False)
def _to_pure_tensor(t: Any, sample: Sample) -> None:
    for index in sample.targets:
        leaf = sample.leaves[index]
        if type(leaf) is not Picture:
            sample.leaves[index] = t.transform(leaf, {})
        elif issubclass(leaf.kind, tv_tensors.TVTensor):
            if leaf.obstacle is None:
                leaf.become(torch.Tensor)
            else:
                sample.leaves[index] = t.transform(leaf.original, {})
    sample.retarget()


@translates(Decode, needs_picture=False)
def _decode(t: Any, sample: Sample) -> None:
    if _availability.OBSTACLE is not None:
        sample.hand_over(t, _availability.OBSTACLE)
        return
    leaves = [leaf.original if type(leaf) is Picture and leaf.obstacle else leaf for leaf in sample.leaves]
    index = find_encoded(leaves)
    picture = sample.picture(inspect(*read(leaves[index], sample.index), t.apply_exif_orientation))
    if picture.kind is PIL_IMAGE:
        sample.concede("PIL decodes this kind of file", by_design=True)
    picture.become(tv_tensors.Image)
    leaves[index] = picture
    sample.leaves = leaves
    sample.retarget()
