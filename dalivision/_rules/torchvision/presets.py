"""Translators for the `weights.transforms()` presets, which are modules that call v1's functionals."""

from typing import Any

import torch

from ..._base import versions
from ..._ir.picture import PIL_IMAGE
from ..._ir.steps import Copy
from ..._registry.registry import translates
from ..._trace.fallback import Fallback
from ..._trace.tracer import Tracer
from ..checks import are_reals, optional
from .convert import convert_image_dtype, normalize
from .crops import center_crop
from .resizes import resize


def _to_float(s: Tracer) -> None:
    """Converts the image to a float32 tensor in [0, 1], as the presets do."""
    if s.argument.kind is PIL_IMAGE:
        s.argument.become(torch.Tensor)
    s.apply(convert_image_dtype, dtype=torch.float32)


@translates(versions.ObjectDetection)
def _detection(t: Any, s: Tracer) -> None:
    """Traces the `ObjectDetection` preset, which only converts the image to float32 in [0, 1]."""
    _to_float(s)


def _is_size(size: object) -> bool:
    """Returns whether the value is a non-empty list of positive numbers."""
    return isinstance(size, list) and are_reals(size) and min(size, default=0) > 0


@translates(versions.ImageClassification, resize_size=_is_size, crop_size=_is_size)
@translates(versions.SemanticSegmentation, resize_size=optional(_is_size))
def _classification_or_segmentation(t: Any, s: Tracer) -> None:
    """Traces those presets: a resize, a centre crop for classification, float32 and Normalize."""
    if t.resize_size is not None:
        s.apply(resize, size=t.resize_size, interpolation=t.interpolation, antialias=t.antialias)
    if isinstance(t, versions.ImageClassification):
        s.apply(center_crop, output_size=t.crop_size)
    _to_float(s)
    s.apply(normalize, mean=t.mean, std=t.std)


@translates(versions.VideoClassification)
def _video_classification(t: Any, s: Tracer) -> None:
    """Traces that preset: resize, centre crop, float32, Normalize, and a swap to (..., C, T, H, W)."""
    clips = s.argument
    lead = clips.lead
    if len(lead) not in (1, 2) or len(t.crop_size) != 2:
        s.fall_back_transform(Fallback("the input is not a clip or a batch of clips"))
        return
    if len(lead) == 2:
        s.replace_sample(s.image_of(s.argument).view(-1, *clips.form[:3]))
    s.apply(resize, size=t.resize_size, interpolation=t.interpolation, antialias=False)
    s.apply(center_crop, output_size=t.crop_size)
    _to_float(s)
    s.apply(normalize, mean=t.mean, std=t.std)
    result = s.image_of(s.argument).unflatten(0, lead).transpose(-4, -3)
    if s.settings.lazy:
        s.close_sample(result)  # no picture can stand for a permuted lazy tensor
    else:
        s.replace_sample(result)
        s.argument.extend(
            (Copy(),)
        )  # so that a result is contiguous, while user code gets the view's strides
