"""Computes the pixels of pictures, many at a time, each on the backend that it is meant for."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .._base import availability, cuda
from .._base.forks import no_fork
from .._base.options import Settings
from .._io.frames import CPU, Pixels, as_pil
from .._ir.columns import ONE_SAMPLE
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Crop, Jpeg
from .backend import Backend, Group, Schedule, Tensors
from .loading import give_back_memory, portions, sources_of, write_loaded

if availability.UNAVAILABLE_REASON is None:
    from .builtin.backend import BUILTIN
    from .cpu.backend import KERNELS
    from .cuda.backend import CUDA_KERNELS
    from .cuda.trust import problem_on
    from .gpus import on_gpus

Result = TypeVar("Result")


def backend_for(device: torch.device, settings: Settings) -> Backend:
    if settings.builtin:
        return BUILTIN
    return KERNELS if device == CPU else BUILTIN if problem_on(device) else CUDA_KERNELS


def kernel_problem(device: torch.device) -> str | None:
    """A sentence on why DALI's operators take the place of our kernels on this device, if they do."""
    problem = device != CPU and problem_on(device)
    return f"The kernels cannot be used on {device}: {problem}." if problem else None


def render(pictures: Sequence[Picture], settings: Settings, is_final: bool = False) -> list[object]:
    """What torchvision would return for each picture. Only final results get the settings' memory format."""
    results = list(map(_without_computing, pictures))
    if pending := [index for index, result in enumerate(results) if result is None]:
        groups = [_alone(pictures[index]) for index in pending]
        for index, (tensor,) in zip(pending, compute(groups, settings, is_final=is_final), strict=True):
            results[index] = as_kind(pictures[index], tensor)
    return results


def render_stacked(pictures: Sequence[Picture], settings: Settings) -> torch.Tensor:
    """Pictures of one shape, dtype and device as one batch, each written straight to its row."""

    def write() -> torch.Tensor:
        batch = _empty(pictures[0], (len(pictures), *pictures[0].shape), settings.channels_last)
        _write([Group(*group[:3], [row]) for group, row in zip(groups, batch, strict=True)], settings)
        return batch

    groups = list(map(_alone, pictures))
    return _on_their_devices(write, groups)


def compute(
    groups: Sequence[Group], settings: Settings, stacked: bool = False, is_final: bool = True
) -> list[Tensors]:
    """Each group's results: a tensor for each sample or, if they are of one size, the rows of one."""

    def write() -> list[Tensors]:
        ready = [_with_outputs(group, stacked, is_final and settings.channels_last) for group in groups]
        _write(ready, settings)
        return [group.outputs for group in ready]

    return _on_their_devices(write, groups)


def schedules(picture: Picture, settings: Settings) -> Iterator[tuple[Picture, Schedule]]:
    """What `render` would do for this picture alone, segment by segment."""
    if _without_computing(picture) is None:
        segments = [_segmented(picture, settings)]
        while isinstance(earlier := segments[0].source, Picture):
            segments.insert(0, _segmented(earlier, settings))
        for segment in segments:
            yield segment, _backend_of(segment, settings).schedule(segment, settings)


def as_kind(picture: Picture, tensor: torch.Tensor, source: object = None) -> Pixels:
    """Gives a result its type. `source` is for a picture that stands for many."""
    if picture.kind is PIL_IMAGE:
        source = picture.first_source if source is None else source
        return as_pil(tensor, getattr(source, "info", {}) if picture.keeps_info else {})
    return tensor if picture.kind is torch.Tensor else tensor.as_subclass(picture.kind)


def _without_computing(picture: Picture) -> object:
    """The result if it is the input itself or a window of it, as in torchvision; or else None."""
    result, source = picture.original, picture.source
    if result is None:
        crops: Any = picture.steps
        for step in crops:
            if type(step) is not Crop:
                return None
        top, left = sum(crop.top for crop in crops), sum(crop.left for crop in crops)
        bottom, right = top + picture.form.height, left + picture.form.width
        if isinstance(source, torch.Tensor):
            window = source[..., top:bottom, left:right]
            result = as_kind(picture, window.squeeze(-3) if picture.is_mask else window)
        elif isinstance(source, PIL_IMAGE) and picture.kind is PIL_IMAGE:
            result = source.crop((left, top, right, bottom))
    if not isinstance(result, torch.Tensor) or result.device == picture.device:
        return result
    # A GPU's backend uploads all of a batch together.
    is_uploaded = picture.device != CPU and not picture.unsupported_reason
    return None if is_uploaded else cuda.moved(result, picture.device)


def _alone(picture: Picture) -> Group:
    return Group(picture, [picture.first_source], ONE_SAMPLE)


def _on_their_devices(write: Callable[[], Result], groups: Sequence[Group]) -> Result:
    gpus = [gpu for group in groups for gpu in group.picture.gpus]
    with no_fork():
        if not gpus:
            return write()
        return on_gpus(
            write, set(gpus), not any(getattr(group.sources[0], "is_cuda", False) for group in groups)
        )


def _with_outputs(group: Group, stacked: bool = False, channels_last: bool = False) -> Group:
    picture, sources, table, _ = group
    if stacked:
        outputs: Tensors = _empty(picture, (table.count, *map(table.first, picture.shape)), channels_last)
    else:
        outputs = [_empty(picture, size, channels_last) for size in table.rows(picture.shape)]
    return Group(picture, sources, table, outputs)


def _empty(picture: Picture, size: Sequence[int], channels_last: bool) -> torch.Tensor:
    is_interleaved = channels_last and len(size) == 4 and not picture.is_mask
    layout = torch.channels_last if is_interleaved else None
    return torch.empty(size, dtype=picture.form.dtype, device=picture.device, memory_format=layout)


def _write(groups: Sequence[Group], settings: Settings) -> None:
    """The passes, in order: portions of bounded memory, earlier segments, the loading of files, a backend."""
    files = sources_of(groups)
    for portion in portions(groups, files, settings):
        _write_segments(portion, settings, bool(files))
    give_back_memory(files)


def _write_segments(groups: Sequence[Group], settings: Settings, has_files: bool) -> None:
    earlier: dict[Picture, Group] = {}  # views share the segment before them
    by_backend: dict[Backend, list[Group]] = {}
    for group in groups:
        picture = _segmented(group.picture, settings)
        if type(source := picture.source) is Picture:
            if source not in earlier:
                earlier[source] = _with_outputs(group._replace(picture=source))
            group = group._replace(picture=picture, sources=earlier[source].outputs)
        by_backend.setdefault(_backend_of(picture, settings), []).append(group)
    if earlier:
        _write_segments(list(earlier.values()), settings, has_files)
    for backend, own in by_backend.items():
        if has_files:
            write_loaded(backend, own, settings)
        else:
            backend.write(own, settings)


def _segmented(picture: Picture, settings: Settings) -> Picture:
    """The kernels have no JPEG codec, so there such a step is a segment for DALI's operator."""
    is_split = Jpeg in map(type, picture.steps) and _backend_of(picture, settings) is not BUILTIN
    return picture.split_around(Jpeg) if is_split else picture


def _backend_of(segment: Picture, settings: Settings) -> Backend:
    is_lone_jpeg = len(segment.steps) == 1 and type(segment.steps[0]) is Jpeg
    return BUILTIN if is_lone_jpeg else backend_for(segment.device, settings)
