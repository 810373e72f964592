"""Operators that move pixels."""

import numpy as np
import torch
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode
from nvidia.dali.types import DALIDataType, DALIInterpType

from ...._ir.columns import as_float32
from ...._ir.steps import Arithmetic, Crop, Erase, Flip, Form, Pad, Resize, Warp
from .operator import DTYPES, Operator, Parameter, as_float, floats, ints, per_channel, rounded

_POLICIES = {"constant": "pad", "edge": "clamp", "reflect": "reflect_101", "symmetric": "reflect"}
_FILTERS = {
    "bilinear": DALIInterpType.INTERP_LINEAR,
    "bicubic": DALIInterpType.INTERP_CUBIC,
    "lanczos": DALIInterpType.INTERP_LANCZOS3,
}
_PLANES_PER_LAUNCH = 1024


def build_window(
    frames: DataNode, policy: str, fill: tuple[float, ...], start: DataNode, shape: DataNode
) -> DataNode:
    return fn.slice(
        frames, start=start, shape=shape, axes=[2, 3], out_of_bounds_policy=policy, fill_values=list(fill)
    )


def window(step: Crop | Pad, form: Form) -> Operator:
    fixed: tuple[str, tuple[float, ...]] = ("error", (0.0,))
    if type(step) is Pad:
        levels = tuple(float(int(level) if form.dtype is torch.uint8 else level) for level in step.fill)
        fixed = (_POLICIES[step.mode], levels[:1] if len(set(levels)) == 1 else levels)
    return Operator(
        build_window, fixed, {"start": ints(step.top, step.left), "shape": ints(step.height, step.width)}
    )


def build_mirror(frames: DataNode, dtype: torch.dtype, mirror: DataNode) -> DataNode:
    return fn.crop_mirror_normalize(frames, mirror=mirror, dtype=DTYPES[dtype], output_layout="FCHW")


def build_flip(frames: DataNode, **geometry: DataNode) -> DataNode:
    return build_resize(frames, None, False, **geometry)


def flip(step: Flip, form: Form) -> Operator:
    """`fn.flip` would make a launch for each sample. A resize flips an axis whose region is reversed."""
    if step.vertical is False:
        return Operator(build_mirror, (form.dtype,), {"mirror": ints(step.horizontal)})
    top, left = step.vertical * form.height, step.horizontal * form.width
    region = {"roi_start": floats(top, left), "roi_end": floats(form.height - top, form.width - left)}
    return Operator(build_flip, (), {"size": floats(form.height, form.width), **region})


def build_resize(frames: DataNode, name: str | None, antialias: bool, **geometry: DataNode) -> DataNode:
    interpolation = DALIInterpType.INTERP_NN if name is None else _FILTERS[name]
    return fn.resize(
        frames,
        interp_type=interpolation,
        antialias=antialias,
        subpixel_scale=False,
        minibatch_size=_PLANES_PER_LAUNCH,
        **geometry,
    )


def resize(step: Resize, form: Form) -> Operator:
    size = floats(step.height, step.width)
    if step.filter in _FILTERS:
        return Operator(build_resize, (step.filter, step.antialias), {"size": size})
    # DALI's rule is nearest-exact. The older rule samples half an output pixel earlier.
    is_exact = step.filter == "nearest-exact" or step.arithmetic is Arithmetic.PIL
    top, left = (
        0 if is_exact else as_float32((0.25 - 0.5 * old) / new)
        for old, new in ((form.height, step.height), (form.width, step.width))
    )
    region = {"roi_start": floats(top, left), "roi_end": floats(form.height + top, form.width + left)}
    return Operator(build_resize, (None, False), {"size": size, **region})


def _build_warp(
    frames: DataNode,
    dtype: torch.dtype,
    bilinear: bool,
    matrix: DataNode,
    size: DataNode,
    fill: DataNode = None,
) -> DataNode:
    def sample(planes: DataNode) -> DataNode:
        interpolation = DALIInterpType.INTERP_LINEAR if bilinear else DALIInterpType.INTERP_NN
        return fn.experimental.warp_perspective(planes, matrix=matrix, size=size, interp_type=interpolation)

    if fill is None and not bilinear:
        return sample(frames)
    values = sample(as_float(frames, dtype))
    if fill is not None:
        ones = fn.cast(frames[:1, :1], dtype=DALIDataType.UINT8) * 0.0 + 1.0
        cover = sample(fn.reshape(ones, layout="FCHW"))
        values = values * cover + fill * (1.0 - cover)
    return rounded(values, dtype)


def warp(step: Warp, form: Form) -> Operator:
    a, b, c, d, e, f, g, h = (*step.matrix, 0, 0)[:8]
    if len(step.matrix) == 6:  # it maps between the frames' centres, and DALI between their corners
        c = c + form.width / 2 - (a * step.width + b * step.height) / 2
        f = f + form.height / 2 - (d * step.width + e * step.height) / 2
    drawn = {
        "matrix": floats(a, b, c, d, e, f, g, h, 1, shape=(3, 3)),
        "size": floats(step.height, step.width),
    }
    if step.fill is not None and (step.bilinear or any(step.fill)):
        is_whole = form.dtype is torch.uint8 and not step.bilinear
        # torch rounds a half to even, and DALI up.
        drawn["fill"] = per_channel([round(level) for level in step.fill] if is_whole else step.fill)
    return Operator(_build_warp, (form.dtype, step.bilinear), drawn)


def _build_erase(
    frames: DataNode, dtype: torch.dtype, values: DataNode, shape: DataNode, start: DataNode, size: DataNode
) -> DataNode:
    """Selects by bits, which keeps NaN where it is. The GPU's `fn.erase` would make the host wait."""
    is_byte = dtype is torch.uint8
    patch = build_window(values, "clamp", (0.0,), [0, 0], shape)
    kept = build_window(patch ^ patch, "pad", (255.0 if is_byte else -1.0,), start, size)
    bits = frames if is_byte else fn.reinterpret(frames, dtype=DALIDataType.INT32, layout="FCHW")
    erased = (bits & kept) | build_window(patch, "pad", (0.0,), start, size)
    return erased if is_byte else fn.reinterpret(erased, dtype=DALIDataType.FLOAT, layout="FCHW")


def erase(step: Erase, form: Form) -> Operator:
    window, values = step.window, step.values.numpy()
    bits = values if form.dtype is torch.uint8 else values.view(np.int32)
    drawn = {
        "values": Parameter(bits.ravel(), bits.dtype.type, (1, *bits.shape), is_operand=True),  # type: ignore[arg-type]
        "shape": ints(window.height, window.width),
        "start": ints(-window.top, -window.left),
        "size": ints(form.height, form.width),
    }
    return Operator(_build_erase, (form.dtype,), drawn)
