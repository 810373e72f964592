"""The CPU backend: it decides how to share out the work, and has it lowered and run."""

from collections.abc import Iterator, Sequence

from ..._base.options import Settings
from ..._io.encoded import Encoded
from ..._io.frames import CPU, split_evenly
from ..._ir.columns import ONE_SAMPLE, require
from ..._ir.passes import is_divisible
from ..._ir.picture import Picture
from ..._ir.steps import SIXTEEN_BITS, Crop, Form, Step
from ..backend import Backend, Group, Schedule, describe_chunks
from ..program.launch import Part, lower, part_of
from ..program.programs import prepare, program_of
from . import running

_MAX_WARPED_PIXELS = 2**30  # the kernel indexes with 32 bits


class Kernels(Backend):
    name = "kernels"
    takes_masks = reads_cache = True
    prepare = staticmethod(prepare)

    def check(self, steps: Sequence[Step], form: Form) -> None:
        for step in steps:
            if step.is_warp:  # what an op does before a warp keeps the size
                require((form.height + 4) * (form.width + 4) < _MAX_WARPED_PIXELS, "the image is too large")

    def schedule(self, picture: Picture, settings: Settings) -> Schedule:
        program, threads = program_of(picture), settings.threads_per_run
        if isinstance(picture.source, Encoded):
            return Schedule("fused kernels after DALI's decoder", program.steps)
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
        threads = settings.threads_per_run
        idle_threads = threads if len(groups) < threads else 0
        launch = lower([part for group in groups for part in _parts(group, idle_threads)])
        launch.keep_alive.append(groups)
        running.run(launch, settings)


KERNELS = Kernels()


def _parts(group: Group, threads: int) -> Iterator[Part]:
    """Yields the group as one part, or as bands of rows if that keeps `threads` otherwise idle ones busy."""
    whole = part_of(group.with_sources_on(CPU) if getattr(group.sources[0], "is_cuda", False) else group)
    picture, (channels, height, width, dtype) = group.picture, group.picture.form
    bands = (
        _band_count(picture, threads)
        if threads and group.table is ONE_SAMPLE and not (whole.memory.files or whole.memory.locators)
        else 1
    )
    if bands == 1:
        yield whole
        return
    row_size = width * dtype.itemsize * (channels if whole.is_interleaved else 1)
    for top, bottom in split_evenly(height, bands):
        band = program_of(picture.with_steps((*picture.steps, Crop(top, 0, bottom - top, width))))
        yield whole._replace(program=band, outputs=[whole.outputs[0] + top * row_size], height=height)


def _band_count(picture: Picture, threads: int) -> int:
    """Returns how many bands of rows to cut each frame into, which is 1 unless they are few and large."""
    is_large = picture.start.values + picture.form.values >= 2 * running.MIN_PIPELINE_VALUES
    is_cut = is_large and picture.frame_count < threads and is_divisible(program_of(picture).steps)
    is_cut &= picture.start.dtype not in SIXTEEN_BITS  # each band would convert the whole frame
    return min(2 * threads, picture.form.height) if is_cut else 1
