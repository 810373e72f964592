"""The `weights.transforms()` presets, which are modules that call v1's functionals."""

from typing import Any

import torch

from .. import _versions
from .._picture import PIL_IMAGE
from .._sample import Sample
from .convert import convert_image_dtype, normalize
from .crops import center_crop
from .registry import translates
from .repeats import Redraw, same_steps
from .resizes import resize


def _to_float(sample: Sample) -> None:
    if sample.leaves[0].kind is PIL_IMAGE:
        sample.leaves[0].become(torch.Tensor)
    sample.apply(convert_image_dtype, dtype=torch.float32)


@translates(_versions.ObjectDetection)
def _detection(t: Any, sample: Sample) -> Redraw:
    _to_float(sample)
    return same_steps


@translates(_versions.ImageClassification, _versions.SemanticSegmentation)
def _classification_or_segmentation(t: Any, sample: Sample) -> Redraw:
    if t.resize_size is not None:
        sample.apply(resize, size=t.resize_size, interpolation=t.interpolation, antialias=t.antialias)
    if hasattr(t, "crop_size"):
        sample.apply(center_crop, output_size=t.crop_size)
    _to_float(sample)
    sample.apply(normalize, mean=t.mean, std=t.std)
    return same_steps


@translates(_versions.VideoClassification)
def _video_classification(t: Any, sample: Sample) -> None:
    clips = sample.leaves[0]
    lead = clips.lead
    if len(lead) not in (1, 2) or len(t.crop_size) != 2:
        sample.hand_over(t, "the input is not a clip or a batch of clips")
        return
    if len(lead) == 2:
        sample.reopen(sample.close().view(-1, *clips.form[:3]))
    sample.apply(resize, size=t.resize_size, interpolation=t.interpolation, antialias=False)
    sample.apply(center_crop, output_size=t.crop_size)
    _to_float(sample)
    sample.apply(normalize, mean=t.mean, std=t.std)
    sample.reopen(sample.close().unflatten(0, lead).transpose(-4, -3).contiguous())
