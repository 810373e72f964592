"""Operators that compute with pixels.

DALI's own colour operators will not do: they work in YIQ, and pivot contrast on a fixed grey.
"""

import numpy as np
import torch
from nvidia.dali import fn, math
from nvidia.dali.data_node import DataNode
from nvidia.dali.types import DALIDataType

from ...._ir import steps
from ...._ir.columns import as_float32
from ...._ir.steps import Arithmetic, Form
from .geometry import build_window
from .operator import Operator, as_float, clamped, floats, ints, per_channel, rounded, scalar


def _luma(frames: DataNode, dtype: torch.dtype, is_pil: bool) -> DataNode:
    red, green, blue = (frames[:, channel : channel + 1] for channel in range(3))
    if is_pil:
        return math.floor((red * 19595.0 + green * 38470.0 + blue * 7471.0 + 32768.0) * 2.0**-16)
    value = red * 0.2989 + green * 0.587 + blue * 0.114
    return math.floor(value) if dtype is torch.uint8 else value


def _build_gray(frames: DataNode, dtype: torch.dtype, is_pil: bool) -> DataNode:
    return rounded(_luma(frames, dtype, is_pil), dtype)


def gray(step: steps.Gray, form: Form) -> Operator:
    return Operator(_build_gray, (form.dtype, step.arithmetic is Arithmetic.PIL), {})


def _build_channels(frames: DataNode, count: int, order: DataNode) -> DataNode:
    return fn.cat(*[frames[:, order[i] : order[i] + 1] for i in range(count)], axis=1)


def channels(step: steps.Channels, form: Form) -> Operator:
    return Operator(
        _build_channels, (len(step.order),), {"order": ints(*step.order, shape=(len(step.order),))}
    )


def _build_brightness(frames: DataNode, dtype: torch.dtype, factor: DataNode) -> DataNode:
    return clamped(frames * factor, dtype)


def brightness(step: steps.Brightness, form: Form) -> Operator:
    return Operator(_build_brightness, (form.dtype,), {"factor": scalar(step.factor)})


def _build_saturation(frames: DataNode, dtype: torch.dtype, is_pil: bool, factor: DataNode) -> DataNode:
    dull = _luma(frames, dtype, is_pil)
    return clamped((frames - dull) * factor + dull, dtype)


def saturation(step: steps.Saturation, form: Form) -> Operator:
    return Operator(
        _build_saturation, (form.dtype, step.arithmetic is Arithmetic.PIL), {"factor": scalar(step.factor)}
    )


def _build_contrast(
    frames: DataNode, dtype: torch.dtype, is_pil: bool, is_rgb: bool, factor: DataNode
) -> DataNode:
    grays = _luma(frames, dtype, is_pil) if is_rgb else frames
    mean = fn.reductions.mean(grays, axes=[1, 2, 3], keep_dims=True, dtype=DALIDataType.FLOAT)
    mean = math.floor(mean + 0.5) if is_pil else mean
    return clamped(frames * factor + mean * (1.0 - factor), dtype)


def contrast(step: steps.Contrast, form: Form) -> Operator:
    fixed = (form.dtype, step.arithmetic is Arithmetic.PIL, form.channels == 3)
    return Operator(_build_contrast, fixed, {"factor": scalar(step.factor)})


def _build_hue(frames: DataNode, dtype: torch.dtype, phases: DataNode) -> DataNode:
    values = frames / 255.0 if dtype is torch.uint8 else frames
    red, green, blue = (values[:, channel : channel + 1] for channel in range(3))
    most = math.max(math.max(red, green), blue)
    spread = most - math.min(math.min(red, green), blue)
    is_red, is_green = most == red, (most != red) & (most == green)
    sixths = (
        is_red * (green - blue)
        + is_green * (blue - red + 2.0 * spread)
        + ((most != red) & (most != green)) * (red - green + 4.0 * spread)
    ) / (spread + (spread == 0.0))
    # Each channel is a trapezoid of the hue, a third of a turn from the next.
    sector = sixths + phases
    sector = sector - 6.0 * math.floor(sector / 6.0)
    dip = math.clamp(math.min(sector, 4.0 - sector), 0.0, 1.0)
    if dtype is torch.uint8:
        return clamped((most - spread * dip) * 255.999, dtype)
    return (dip == 0.0) * most + (dip > 0.0) * clamped(most - spread * dip, dtype)


def hue(step: steps.Hue, form: Form) -> Operator:
    sixths = as_float32(6 * step.turn)
    return Operator(
        _build_hue, (form.dtype,), {"phases": per_channel([phase + sixths for phase in (5, 3, 1)])}
    )


def _build_sharpness(frames: DataNode, dtype: torch.dtype, blur: DataNode, size: DataNode) -> DataNode:
    box = fn.gaussian_blur(frames, window_size=3, sigma=1e6, dtype=DALIDataType.FLOAT)  # as flat as a box
    dull = (box * 9.0 + frames * 4.0) / 13.0
    change = (math.floor(dull + 0.5) if dtype is torch.uint8 else dull) - frames
    return clamped(
        frames + build_window(change[:, :, 1:-1, 1:-1], "pad", (0.0,), [-1, -1], size) * blur, dtype
    )


def sharpness(step: steps.Sharpness, form: Form) -> Operator:
    drawn = {"blur": scalar(1 - step.factor), "size": ints(form.height, form.width)}
    return Operator(_build_sharpness, (form.dtype,), drawn)


def _build_solarize(frames: DataNode, dtype: torch.dtype, threshold: DataNode) -> DataNode:
    inverted = (255.0 if dtype is torch.uint8 else 1.0) - frames
    return rounded((frames >= threshold) * inverted + (frames < threshold) * frames, dtype)


def solarize(step: steps.Solarize, form: Form) -> Operator:
    return Operator(_build_solarize, (form.dtype,), {"threshold": scalar(step.threshold)})


def _build_invert(frames: DataNode, top: DataNode) -> DataNode:
    return top - frames


def invert(step: steps.Invert, form: Form) -> Operator:
    return Operator(
        _build_invert, (), {"top": scalar(255, np.uint8) if form.dtype is torch.uint8 else scalar(1)}
    )


def _build_mask_bits(frames: DataNode, mask: DataNode) -> DataNode:
    return frames & mask


def _build_posterize(frames: DataNode, levels: DataNode) -> DataNode:
    return math.clamp(math.floor(frames * levels), 0.0, levels - 1.0) / levels


def posterize(step: steps.Posterize, form: Form) -> Operator:
    levels, mask = 1 << step.bits, 0xFF00 >> step.bits & 0xFF
    if form.dtype is torch.uint8:
        return Operator(_build_mask_bits, (), {"mask": scalar(mask, np.uint8)})
    return Operator(_build_posterize, (), {"levels": scalar(levels)})


def _build_autocontrast(frames: DataNode, dtype: torch.dtype) -> DataNode:
    top = 255.0 if dtype is torch.uint8 else 1.0
    low = as_float(fn.reductions.min(frames, axes=[2, 3], keep_dims=True), dtype)
    spread = fn.reductions.max(frames, axes=[2, 3], keep_dims=True) - low
    return clamped((frames - low * (spread != 0.0)) / (spread * (1 / top) + (spread == 0.0)), dtype)


def autocontrast(step: steps.Autocontrast, form: Form) -> Operator:
    return Operator(_build_autocontrast, (form.dtype,), {})


def _build_blur(frames: DataNode, window: DataNode, sigma: DataNode) -> DataNode:
    return fn.gaussian_blur(frames, window_size=window, sigma=sigma)


def blur(step: steps.Blur, form: Form) -> Operator:
    return Operator(_build_blur, (), {"window": ints(step.height, step.width), "sigma": floats(step.sigma)})


def build_jpeg(frames: DataNode, quality: DataNode) -> DataNode:
    """It takes FHWC, and is for the host only: on a GPU it is another codec, up to 36 levels from libjpeg."""
    return fn.jpeg_compression_distortion(frames, quality=quality)


def jpeg(step: steps.Jpeg, form: Form) -> Operator:
    return Operator(build_jpeg, (), {"quality": ints(step.quality)})
