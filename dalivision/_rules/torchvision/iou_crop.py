"""The translator for RandomIoUCrop, whose draws depend on the sample's boxes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import convert_bounding_box_format

from ..._base import availability
from ..._base.errors import Declined, NotPlannable
from ..._base.versions import is_rotated_format
from ..._ir.columns import require
from ..._random.rng import has_usual_defaults
from ..._registry.registry import translates
from ..._trace.sample import as_meta
from ..._trace.tracer import Tracer
from .crops import crop

if availability.UNAVAILABLE_REASON is None:
    from ..._random.compiled.iou import iou_window

_UNUSUAL = "its boxes or its attributes are unusual"
_LARGEST_WHOLE = 2800  # up to here, float32 holds the sum of two areas exactly


@translates(v2.RandomIoUCrop)
def _iou_crop(t: v2.RandomIoUCrop, s: Tracer) -> None:
    s.draw_with(lambda: t.check_inputs([as_meta(leaf) for leaf in s.leaves]))
    try:
        window = compiled_params(t, s.targets, s.size, s.draw_compiled)
    except (Declined, NotPlannable):
        window = s.make_params()
    if window:
        is_kept = window.pop("is_within_crop_area")
        s.apply(crop, **window)
        for leaf in s.leaves:
            if isinstance(leaf, tv_tensors.BoundingBoxes):
                leaf.as_subclass(torch.Tensor)[~is_kept] = 0


def compiled_params(
    t: v2.RandomIoUCrop, targets: Sequence[Any], size: Sequence[int], draw: Callable[..., Sequence[int]]
) -> dict[str, Any]:
    """Returns what `make_params` would, by a compiled search. It declines unusual input before it draws."""
    height, width = size
    boxes, *others = [leaf for leaf in targets if isinstance(leaf, tv_tensors.BoundingBoxes)] or [None, None]
    require(not others, _UNUSUAL)
    bounds = (t.min_scale, t.max_scale, t.min_aspect_ratio, t.max_aspect_ratio)
    require({int, float}.issuperset(map(type, (*bounds, *t.options))) and type(t.trials) is int, _UNUSUAL)
    require(0 <= t.min_scale <= t.max_scale <= 1 and t.trials >= 0 and max(height, width) < 2**24, _UNUSUAL)
    require(not is_rotated_format(boxes.format) and has_usual_defaults(), _UNUSUAL)
    require(boxes.dtype in (torch.float32, torch.int32, torch.int64), _UNUSUAL)
    plain, upright = boxes.as_subclass(torch.Tensor), tv_tensors.BoundingBoxFormat.XYXY
    corners = convert_bounding_box_format(plain, boxes.format, upright).numpy(force=True)
    is_small = corners.min(initial=0) >= 0 and max(corners.max(initial=0), height, width) <= _LARGEST_WHOLE
    require(corners.dtype == np.float32 or is_small, _UNUSUAL)
    corners = np.ascontiguousarray(corners, np.float32)
    options = np.array([math.inf if each >= 1 else each for each in t.options], np.float32)
    arrays = (options.ctypes.data, len(options), corners.ctypes.data, len(corners))
    crops, top, left, rows, columns = draw(iou_window, height, width, *bounds, t.trials, *arrays)
    if not crops:
        return {}
    centres = np.float32(0.5) * (corners[:, :2] + corners[:, 2:])
    is_within = ((centres > (left, top)) & (centres < (left + columns, top + rows))).all(1)
    is_kept = torch.from_numpy(is_within).to(boxes.device)
    return {"top": top, "left": left, "height": rows, "width": columns, "is_within_crop_area": is_kept}
