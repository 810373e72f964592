"""The CPU backend's face: it turns pictures into jobs, and runs them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch

from ..._base.options import Settings
from ..._io.encoded import Encoded
from ..._io.frames import CPU, Memory, Pixels, is_copied_to_be_read, locate, locate_window, split_evenly
from ..._ir.columns import require
from ..._ir.forms import with_forms
from ..._ir.passes import fuse, is_divisible, split_decoded_window, split_leading_crop
from ..._ir.picture import Picture
from ..._ir.steps import Crop, Displace, Form, PilWarp, Step, Switch, Warp
from ..backend import Backend, Lowered, Out, Schedule, describe_chunks
from . import jobs
from .jobs import Jobs, Part
from .lowered import LoweredPrograms

_MAX_WARPED_PIXELS = 2**30  # the kernel indexes with 32 bits
_MAY_WARP = frozenset({Warp, PilWarp, Displace, Switch})
Placed = tuple[Picture, int]  # a picture, and the address of its result


class _Division(NamedTuple):
    """How one run's work is shared out: into how many bands of rows each picture's frames are cut."""

    threads: int
    bands: list[int]
    is_small: bool


class Kernels(Backend):
    name = "kernels"
    takes_masks = True

    def check(self, steps: Sequence[Step], form: Form) -> None:
        if not _MAY_WARP.isdisjoint(map(type, steps)):
            for step, (_, height, width, _) in with_forms(steps, form):
                is_indexed = type(step) not in _MAY_WARP or (height + 4) * (width + 4) < _MAX_WARPED_PIXELS
                require(is_indexed, "the image is too large")

    def schedule(self, picture: Picture, settings: Settings) -> Schedule:
        fused = fuse(picture.steps, picture.start, into_resize=True)
        if isinstance(picture.source, Encoded):
            return Schedule("fused kernels in a DALI pipeline", fused)
        threads, (bands,), is_small = _divide([picture], settings)
        place = "on the calling thread" if is_small else "in a DALI pipeline"
        count, unit = picture.frame_count * bands, "frames" if bands == 1 else "bands of rows"
        return Schedule(
            f"fused kernels {place}{describe_chunks(count, unit, 1 if is_small else threads)}", fused
        )

    def run(self, pictures: Sequence[Picture], settings: Settings) -> list[torch.Tensor]:
        results = [torch.empty(picture.shape, dtype=picture.form.dtype, device=CPU) for picture in pictures]
        _write(pictures, [result.data_ptr() for result in results], results, settings)
        return results

    def run_stacked(self, pictures: Sequence[Picture], settings: Settings, out: Out = None) -> torch.Tensor:
        shape, dtype = (len(pictures), *pictures[0].shape), pictures[0].form.dtype
        batch = torch.empty(shape, dtype=dtype, device=CPU) if out is None else out
        start = batch.data_ptr()
        _write(pictures, range(start, start + batch.nbytes, batch.nbytes // len(pictures)), batch, settings)
        return batch

    def lower(self, picture: Picture) -> Lowered:
        return LoweredPrograms(picture)


KERNELS = Kernels()


def _write(pictures: Sequence[Picture], outputs: Sequence[int], owner: object, settings: Settings) -> None:
    """Writes each picture to its address in `outputs`, which `owner` keeps valid."""
    first = pictures[0]
    values = first.start.values + first.form.values * first.form.dtype.itemsize
    if (
        len(pictures) == 1
        and not first.lead
        and values < jobs.MIN_PIPELINE_VALUES
        and type(first.source) is not Encoded
    ):
        part = Part(first.steps, first.start, _memory_of(first), outputs[0], first.form, first.form.height)
        Jobs.of([part], owner).run(1, is_small=True)  # planning would take longer than such an image
        return
    placed = list(zip(pictures, outputs, strict=True))
    in_memory = [pair for pair in placed if type(pair[0].source) is not Encoded]
    for group in _groups(in_memory, settings.batch_size or len(placed)):
        _run_in_memory(group, owner, settings)
    if len(in_memory) < len(placed):
        encoded = [pair for pair in placed if type(pair[0].source) is Encoded]
        for group in _groups(encoded, jobs.files_per_run(settings)):
            _run_encoded(group, owner, settings)


def _groups(placed: list[Placed], size: int) -> Iterator[list[Placed]]:
    return (placed[start : start + size] for start in range(0, len(placed), size))


def _divide(pictures: Sequence[Picture], settings: Settings) -> _Division:
    threads, bands, values, size = settings.threads_per_run, [], 0, 0
    for picture in pictures:
        frames, start, form = picture.frame_count, picture.start.values, picture.form
        values, size = values + frames * start, size + frames * form.values * form.dtype.itemsize
        # A few large frames would leave threads idle.
        is_cut = (
            max(len(pictures), frames) < threads
            and start + form.values >= 2 * jobs.MIN_PIPELINE_VALUES
            and is_divisible(fuse(picture.steps, picture.start, into_resize=True))
        )
        bands.append(min(2 * threads, form.height) if is_cut else 1)
    return _Division(threads, bands, jobs.is_small(values, size, pictures[0].steps, threads))


def _run_in_memory(placed: list[Placed], owner: object, settings: Settings) -> None:
    division, parts = _divide([picture for picture, _ in placed], settings), []
    for (picture, output), bands in zip(placed, division.bands, strict=True):
        memory, result = _memory_of(picture), picture.form
        for top, bottom in split_evenly(result.height, bands):
            steps = (
                picture.steps if bands == 1 else (*picture.steps, Crop(top, 0, bottom - top, result.width))
            )
            address = output + top * result.width * result.dtype.itemsize
            parts.append(Part(steps, picture.start, memory, address, result, bottom - top))
    Jobs.of(parts, owner).run(division.threads, division.is_small)


def _memory_of(picture: Picture) -> Memory:
    if not is_copied_to_be_read(picture.source):
        return locate(cast(Pixels, picture.source), picture.selection)
    window, _ = split_leading_crop(fuse(picture.steps, picture.start, into_resize=True), picture.start)
    return locate_window(picture.source, window.top, window.left, window.height, window.width)


def _run_encoded(placed: list[Placed], owner: object, settings: Settings) -> None:
    files, windows, parts = [cast(Encoded, picture.source) for picture, _ in placed], [], []
    for (picture, output), file in zip(placed, files, strict=True):
        fused = fuse(picture.steps, picture.start, into_resize=False)
        window, steps = split_decoded_window(fused, picture.start, file.is_progressive)
        start = picture.start._replace(height=window.height, width=window.width)
        memory = Memory([0], (1, 3 * window.width, 3), None)  # from the start of the decoder's HWC output
        parts.append(Part(tuple(steps), start, memory, output, picture.form, picture.form.height))
        windows.append((window.top, window.left, window.height, window.width))
    Jobs.of(parts, owner).run_on_files(files, windows, settings.threads)
