"""Operators that change the dtype and normalize."""

import torch
from nvidia.dali import fn, math
from nvidia.dali.data_node import DataNode
from nvidia.dali.types import DALIDataType

from ...._ir.steps import Convert, Crop, Form
from .operator import DTYPES, Operator, floats, ints, per_channel, scalar


def is_one_pass(step: Convert, form: Form) -> bool:
    """Whether `fn.crop_mirror_normalize` does it, and can so take in a crop and a flip too."""
    return form.dtype in (torch.uint8, torch.float32) and step.dtype in (torch.float32, torch.float16)


def _statistics(step: Convert, form: Form) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """A mean and a std for each channel, always, since samples with and without Normalize may share a run."""
    if step.normalize is None:
        return (0.0,) * form.channels, (1.0,) * form.channels
    return step.normalize.mean, step.normalize.std


def build_finish(frames: DataNode, dtype: torch.dtype, **drawn: DataNode) -> DataNode:
    return fn.crop_mirror_normalize(frames, dtype=DTYPES[dtype], output_layout="FCHW", **drawn)


def finish(step: Convert, form: Form, crop: Crop | None, mirror: bool) -> Operator:
    """Crops frames of `form`, mirrors them and converts them."""
    mean, std = _statistics(step, form)
    unit = step.divisor / step.factor
    drawn = {
        "mean": floats(*[m * unit for m in mean], shape=(len(mean),)),
        "std": floats(*[s * unit for s in std], shape=(len(std),)),
        "mirror": ints(mirror),
    }
    if crop is not None:
        drawn["crop"] = floats(crop.height, crop.width)
        drawn["crop_pos_y"] = floats(crop.top / max(form.height - crop.height, 1))
        drawn["crop_pos_x"] = floats(crop.left / max(form.width - crop.width, 1))
    return Operator(build_finish, (step.dtype,), drawn)


def _build_bytes(frames: DataNode, factor: DataNode) -> DataNode:
    """Truncates and wraps around, as torch's cast does."""
    values = frames * factor
    whole = math.max(math.floor(values), 0.0) + math.min(math.ceil(values), 0.0)
    return fn.cast(fn.cast(whole, dtype=DALIDataType.INT32) & 255, dtype=DALIDataType.UINT8)


def _build_cast(
    frames: DataNode, dtype: torch.dtype, unit: DataNode, mean: DataNode, std: DataNode
) -> DataNode:
    wide = fn.cast(frames, dtype=DALIDataType.FLOAT64)
    return fn.cast((wide / unit - mean) / std, dtype=DTYPES[dtype])


def convert(step: Convert, form: Form) -> Operator:
    if step.dtype is torch.uint8:
        return Operator(_build_bytes, (), {"factor": scalar(step.factor)})
    mean, std = _statistics(step, form)
    drawn = {"unit": scalar(step.divisor / step.factor), "mean": per_channel(mean), "std": per_channel(std)}
    return Operator(_build_cast, (step.dtype,), drawn)
