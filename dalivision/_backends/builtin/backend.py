"""The face of the backend that is made of DALI's own operators."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ..._base.errors import Declined
from ..._base.options import Settings
from ..._io.frames import CPU
from ..._ir.columns import maximum, require
from ..._ir.forms import with_forms
from ..._ir.passes import fuse
from ..._ir.picture import Picture
from ..._ir.steps import (
    Arithmetic,
    Blur,
    BoxBlur,
    Convert,
    Displace,
    Form,
    Hue,
    Lift,
    Mix,
    Mixing,
    Normalize,
    PilWarp,
    Resize,
    Step,
    Warp,
)
from ..backend import Backend, Lowered, Out, Schedule, describe_chunks
from . import tasks
from .gpus import on_gpus
from .graphs import MAX_PLANES
from .lowered import LoweredGraphs
from .tasks import Task

_MAX_WARPED_SIDE = 2**15 - 3  # OpenCV, inside DALI's operator, indexes with 16 bits
_MAX_BLUR_WINDOW = 509
_WITHOUT_OPERATOR = {
    PilWarp: "PIL's warps",
    BoxBlur: "PIL's blur",
    Lift: "timm's SolarizeAdd",
    Displace: "an elastic warp",
}
Result = TypeVar("Result")


class Builtin(Backend):
    name = "DALI ops"
    takes_masks = False

    def check(self, steps: Sequence[Step], form: Form) -> None:
        for step, before in with_forms(steps, form):
            _check_step(step, before)

    def schedule(self, picture: Picture, settings: Settings) -> Schedule:
        chunks = describe_chunks(
            picture.frame_count, "frames", tasks.chunks_per_task(picture.device, 1, settings)
        )
        fused = fuse(picture.steps, picture.start, into_resize=False)
        return Schedule(f"DALI's operators on {picture.device}{chunks}", fused)

    def run(self, pictures: Sequence[Picture], settings: Settings) -> list[torch.Tensor]:
        def separate(done: list[Task]) -> list[torch.Tensor]:
            # A part of a batch would keep all of it alive, and be saved with all of it.
            owned = [
                task.frames if _whole_batch([task]) is not None else task.frames.clone() for task in done
            ]
            return [frames.view(picture.shape) for frames, picture in zip(owned, pictures, strict=True)]

        return _compute(pictures, settings, separate)

    def run_stacked(self, pictures: Sequence[Picture], settings: Settings, out: Out = None) -> torch.Tensor:
        def stack(done: list[Task]) -> torch.Tensor:
            whole = _whole_batch(done)
            batch = torch.cat([task.frames for task in done]).contiguous() if whole is None else whole
            return batch.view(len(pictures), *pictures[0].shape)

        stacked = _compute(pictures, settings, stack)
        return stacked if out is None else out.copy_(stacked)

    def lower(self, picture: Picture) -> Lowered:
        return LoweredGraphs(picture)


BUILTIN = Builtin()


def _check_step(step: Step, form: Form) -> None:
    if form.channels > MAX_PLANES:
        raise Declined("the image has more channels than a GPU can launch for")
    if type(step) in _WITHOUT_OPERATOR:
        raise Declined(f"DALI has no match for {_WITHOUT_OPERATOR[type(step)]}")
    if type(step) is Mix and step.mixing is not Mixing.SUM:
        raise Declined("DALI has no match for timm's AugMix")
    if type(step) is Warp:
        side = maximum(maximum(form.height, form.width), maximum(step.height, step.width))
        require(side <= _MAX_WARPED_SIDE, "the image is too large")
    elif type(step) is Blur and max(step.height, step.width) > _MAX_BLUR_WINDOW:
        raise Declined(f"DALI blurs with a window of at most {_MAX_BLUR_WINDOW}")
    elif type(step) is Resize and step.filter == "bicubic" and not step.antialias:
        raise Declined("DALI has no match for bicubic without antialiasing")
    elif type(step) is Hue and step.arithmetic is Arithmetic.PIL:
        raise Declined("DALI has no match for PIL's hue, which is in bytes")
    elif isinstance(step, Convert | Normalize) and torch.bfloat16 in (
        form.dtype,
        getattr(step, "dtype", None),
    ):
        raise Declined("DALI has no bfloat16")


def _compute(
    pictures: Sequence[Picture], settings: Settings, finish: Callable[[list[Task]], Result]
) -> Result:
    gpus = {picture.device for picture in pictures} - {CPU}
    is_from_host = not any(isinstance(p.source, torch.Tensor) and p.source.is_cuda for p in pictures)
    return on_gpus(lambda: finish(tasks.compute(pictures, settings)), gpus, is_from_host)


def _whole_batch(done: Sequence[Task]) -> torch.Tensor | None:
    """The output of one run, if these tasks' frames are all of it."""
    batch = done[0].batch
    if batch is None or any(task.batch is not batch for task in done):
        return None
    return batch if sum(task.frames.numel() for task in done) == batch.numel() else None
