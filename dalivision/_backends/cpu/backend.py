"""The CPU backend: it decides how to share out the work, and has it lowered and run."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..._base.options import Settings
from ..._io.encoded import Encoded
from ..._io.frames import split_evenly
from ..._ir.columns import ONE_SAMPLE, require
from ..._ir.passes import is_divisible
from ..._ir.picture import Picture
from ..._ir.steps import Crop, Form, Step
from ..backend import Backend, Group, Schedule, Sources, Tensors, describe_chunks
from ..program.launch import Part, lower
from ..program.programs import Program, program_of
from ..program.sources import locate
from . import running

_MAX_WARPED_PIXELS = 2**30  # the kernel indexes with 32 bits


class Kernels(Backend):
    name = "kernels"
    takes_masks = True

    def check(self, steps: Sequence[Step], form: Form) -> None:
        for step in steps:
            if step.is_warp:  # what an op does before a warp keeps the size
                require((form.height + 4) * (form.width + 4) < _MAX_WARPED_PIXELS, "the image is too large")

    def prepare(self, picture: Picture) -> None:
        picture.program = Program(picture.steps, picture.start)

    def schedule(self, picture: Picture, settings: Settings) -> Schedule:
        program, threads = program_of(picture), settings.threads_per_run
        if isinstance(picture.source, Encoded):
            return Schedule("fused kernels in a DALI pipeline", program.steps)
        bands = _band_count(picture, threads)
        size = picture.frame_count * program.size
        is_small = running.is_small(size, program.is_as_fast_as_a_copy, threads)
        unit, where = (
            "frames" if bands == 1 else "bands of rows",
            "on the calling thread" if is_small else "in a DALI pipeline",
        )
        chunks = describe_chunks(picture.frame_count * bands, unit, 1 if is_small else threads)
        return Schedule(f"fused kernels {where}{chunks}", program.steps)

    def write(self, groups: Sequence[Group], settings: Settings) -> None:
        idle_threads = settings.threads_per_run if len(groups) < settings.threads_per_run else 0
        launch = lower([part for group in groups for part in _parts(group, idle_threads)])
        launch.keep_alive.append(groups)
        running.run(launch, settings)


KERNELS = Kernels()


def _parts(group: Group, threads: int) -> Iterator[Part]:
    picture, sources, table, outputs = group
    program, result, output = program_of(picture), picture.form, _addresses(outputs)
    memory = locate(_on_host(sources), picture.selection, program.window, table)
    bands = _band_count(picture, threads) if threads and table is ONE_SAMPLE and not memory.files else 1
    if bands == 1:
        yield Part(program, table, memory, output, result)
        return
    for top, bottom in split_evenly(result.height, bands):
        band = program_of(picture.with_steps((*picture.steps, Crop(top, 0, bottom - top, result.width))))
        yield Part(band, table, memory, output + top * result.width * result.dtype.itemsize, result)


def _band_count(picture: Picture, threads: int) -> int:
    """A few large frames would leave threads idle, so they are cut into bands of rows."""
    is_large = picture.start.values + picture.form.values >= 2 * running.MIN_PIPELINE_VALUES
    is_cut = is_large and picture.frame_count < threads and is_divisible(program_of(picture).steps)
    return min(2 * threads, picture.form.height) if is_cut else 1


def _on_host(sources: Sources) -> Sources:
    if not getattr(sources[0], "is_cuda", False):
        return sources
    return sources.cpu() if isinstance(sources, torch.Tensor) else [each.cpu() for each in sources]


def _addresses(tensors: Tensors) -> int | np.ndarray:
    if isinstance(tensors, torch.Tensor):
        return tensors.data_ptr() + np.arange(len(tensors)) * (tensors.nbytes // len(tensors))
    return (
        tensors[0].data_ptr()
        if len(tensors) == 1
        else np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64)
    )
