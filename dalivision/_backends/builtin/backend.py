"""The backend that is made of DALI's own operators."""

from collections.abc import Sequence

import torch

from ..._base.errors import Declined, NotPlannable
from ..._base.options import Settings
from ..._ir.columns import maximum, require
from ..._ir.passes import fuse
from ..._ir.picture import Picture
from ..._ir.steps import (
    SIXTEEN_BITS,
    Arithmetic,
    Blur,
    Convert,
    Copy,
    Form,
    Hue,
    Mix,
    Mixing,
    Normalize,
    Resize,
    Step,
    Warp,
    with_forms,
)
from ..backend import Backend, Group, Schedule, describe_chunks
from . import runs
from .graphs import MAX_PLANES
from .stages import has_operator

_MAX_WARPED_SIDE = 2**15 - 3  # OpenCV, inside DALI's operator, indexes with 16 bits
_MAX_BLUR_WINDOW = 509


class Builtin(Backend):
    name = "DALI ops"
    takes_masks = reads_cache = False

    def check(self, steps: Sequence[Step], form: Form) -> None:
        for step, before in with_forms(steps, form):
            _check_step(step, before)

    def prepare(self, picture: Picture) -> None:
        raise NotPlannable("DALI's operators take each sample's own steps")

    def schedule(self, picture: Picture, settings: Settings) -> Schedule:
        chunks = describe_chunks(
            picture.frame_count, "frames", runs.chunks_per_clip(picture.device, 1, settings)
        )
        fused = fuse(picture.steps, picture.start, into_resize=False)
        return Schedule(f"DALI's operators on {picture.device}{chunks}", fused)

    def write(self, groups: Sequence[Group], settings: Settings) -> None:
        results = runs.compute([group.picture.with_source(group.sources[0]) for group in groups], settings)
        for group, frames in zip(groups, results, strict=True):
            group.outputs[0].copy_(frames.reshape(group.outputs[0].shape))


BUILTIN = Builtin()


def _check_step(step: Step, form: Form) -> None:
    if form.channels > MAX_PLANES:
        raise Declined("the image has more channels than a GPU can launch for")
    if not has_operator(step):
        raise Declined(f"DALI has no operator for the step {type(step).__name__}")
    if type(step) is Convert and step.dtype in (torch.uint16, torch.int16):
        raise Declined("DALI's operators are not used for images of 16 bits")
    is_from_half = isinstance(step, Convert | Normalize) and form.dtype.is_floating_point
    if form.dtype in SIXTEEN_BITS and not (is_from_half or type(step) is Copy):
        raise Declined("DALI's operators are not used for images of 16 bits")
    if type(step) is Mix and step.mixing is not Mixing.SUM:
        raise Declined("DALI has no match for timm's AugMix")
    if type(step) is Warp:
        side = maximum(maximum(form.height, form.width), maximum(step.height, step.width))
        require(side <= _MAX_WARPED_SIDE, "the image is too large")
    elif type(step) is Blur and max(step.height, step.width) > _MAX_BLUR_WINDOW:
        raise Declined(f"DALI blurs with a window of at most {_MAX_BLUR_WINDOW}")
    elif type(step) is Resize and step.filter == "bicubic" and not step.antialias:
        raise Declined("DALI has no match for bicubic without antialiasing")
    elif type(step) is Resize and (step.filter in ("box", "hamming") or step.box):
        raise Declined("DALI has no match for PIL's box and Hamming filters, or for its resize of a box")
    elif type(step) is Hue and step.arithmetic is Arithmetic.PIL:
        raise Declined("DALI has no match for PIL's hue, which is in bytes")
    elif isinstance(step, Convert | Normalize) and torch.bfloat16 in (
        form.dtype,
        getattr(step, "dtype", None),
    ):
        raise Declined("DALI has no bfloat16")
