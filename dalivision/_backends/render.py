"""Computes the pixels of pictures, many at a time, each on the backend that it is meant for."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .._base import availability, cuda
from .._base.forks import no_fork
from .._base.options import Settings
from .._io.frames import CPU, Pixels, as_pil
from .._ir.columns import ONE_SAMPLE
from .._ir.info import info_of
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Crop, Jpeg
from .._ir.strides import interleaved_strides
from .backend import Backend, Group, Schedule, Tensors
from .loading import give_back_memory, portions, sources_of, write_loaded
from .memory import with_huge_pages
from .waves import waves

if availability.UNAVAILABLE_REASON is None:
    from .builtin.backend import BUILTIN
    from .cpu.backend import KERNELS
    from .cuda.backend import CUDA_KERNELS
    from .cuda.trust import problem_on
    from .gpus import on_gpus

Result = TypeVar("Result")


def backend_for(device: torch.device, settings: Settings) -> Backend:
    """Returns our kernels for this device, or DALI's operators if they are asked for or needed."""
    if settings.builtin:
        return BUILTIN
    return KERNELS if device == CPU else BUILTIN if problem_on(device) else CUDA_KERNELS


def kernel_problem(device: torch.device) -> str | None:
    """Returns a sentence on why the kernels cannot be used on this device, or None if they can."""
    problem = device != CPU and problem_on(device)
    return f"The kernels cannot be used on {device}: {problem}." if problem else None


def render(pictures: Sequence[Picture], settings: Settings) -> list[Any]:
    """Materializes pictures as torchvision would have returned them: with its types, views and strides."""
    results = list(map(view_of_input, pictures))
    if indices := [index for index, result in enumerate(results) if result is None]:
        groups = [group_of(pictures[index]) for index in indices]

        def compute() -> list[torch.Tensor]:
            outputs = [_empty_like_torchvision(group.picture) for group in groups]
            write([Group(*group[:3], [x]) for group, x in zip(groups, outputs, strict=True)], settings)
            return outputs

        for index, tensor in zip(indices, on_their_devices(compute, groups), strict=True):
            results[index] = as_kind(pictures[index], _restrided(tensor, pictures[index]))
    return results


def _empty_like_torchvision(picture: Picture) -> torch.Tensor:
    """Allocates a result with torchvision's strides if the kernels can write those, and else contiguous."""
    if picture.kind is not PIL_IMAGE and not picture.is_mask:
        shape, strides = picture.shape, picture.torchvision_strides()
        if strides == interleaved_strides(shape):
            return with_huge_pages(
                torch.empty_strided(shape, strides, dtype=picture.form.dtype, device=picture.device)
            )
    return empty(picture, picture.shape)


def _restrided(tensor: torch.Tensor, picture: Picture) -> torch.Tensor:
    """Returns the tensor, or a copy of it, with torchvision's strides."""
    if picture.kind is PIL_IMAGE or (strides := picture.torchvision_strides()) == tensor.stride():
        return tensor
    stored = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    copy = torch.empty_strided(stored.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(stored)
    return copy.expand(tensor.shape) if 0 in strides else copy


def schedules(picture: Picture, settings: Settings) -> Iterator[tuple[Picture, Schedule]]:
    """Yields each segment of the picture, and how `render` would compute it if the picture were alone."""
    if view_of_input(picture) is None:
        segments = [_segmented(picture, settings)]
        while isinstance(earlier := segments[0].source, Picture):
            segments.insert(0, _segmented(earlier, settings))
        for segment in segments:
            yield segment, _backend_of(segment, settings).schedule(segment, settings)


def as_kind(picture: Picture, tensor: torch.Tensor, source: object = None, registers: Any = ()) -> Pixels:
    """Gives a result its type. In a plan, pass the sample's `source` and its row of `registers`."""
    if picture.kind is PIL_IMAGE:
        return as_pil(tensor, info_of(picture, source, registers))
    return tensor if picture.kind is torch.Tensor else tensor.as_subclass(picture.kind)


def view_of_input(picture: Picture) -> object:
    """Returns the result if it needs no kernel, being the input or a crop of it. Otherwise returns None."""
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


def group_of(picture: Picture) -> Group:
    """Returns a group of just this picture, with no outputs yet."""
    return Group(picture, [picture.first_source], ONE_SAMPLE)


def on_their_devices(compute: Callable[[], Result], groups: Sequence[Group]) -> Result:
    """Returns `compute()`, called on the right stream of each GPU that the groups use."""
    gpus = [gpu for group in groups for gpu in group.picture.gpus]
    with no_fork():
        if not gpus:
            return compute()
        return on_gpus(
            compute, set(gpus), not any(getattr(group.sources[0], "is_cuda", False) for group in groups)
        )


def with_outputs(group: Group, stacked: bool = False, channels_last: bool = False) -> Group:
    """Returns the group with unwritten outputs: a tensor for each sample, or one for all if `stacked`."""
    picture, sources, table, _ = group
    if stacked:
        outputs: Tensors = empty(picture, (table.count, *map(table.first, picture.shape)), channels_last)
    else:
        outputs = [empty(picture, size, channels_last) for size in table.rows(picture.shape)]
    return Group(picture, sources, table, outputs)


def empty(picture: Picture, size: Sequence[int], channels_last: bool = False) -> torch.Tensor:
    """Allocates a tensor with the picture's dtype and device. `channels_last` applies only to 4D images."""
    is_interleaved = channels_last and len(size) == 4 and not picture.is_mask
    layout = torch.channels_last if is_interleaved else None
    return with_huge_pages(
        torch.empty(size, dtype=picture.form.dtype, device=picture.device, memory_format=layout)
    )


def write(groups: Sequence[Group], settings: Settings) -> None:
    """Computes the groups into their outputs: a portion at a time, and each portion in waves of segments."""
    files, split = sources_of(groups), functools.partial(_segmented, settings=settings)
    for portion in portions(groups, files, settings):
        for wave in waves(portion, with_outputs, split, shares_decoding=not settings.builtin):
            _write_wave(wave, settings, bool(files))
    give_back_memory(files)


def _write_wave(groups: Sequence[Group], settings: Settings, has_files: bool) -> None:
    """Gives each backend its share of a wave."""
    by_backend: dict[Backend, list[Group]] = {}
    for group in groups:
        by_backend.setdefault(_backend_of(group.picture, settings), []).append(group)
    for backend, own in by_backend.items():
        if has_files:
            write_loaded(backend, own, settings)
        else:
            backend.write(own, settings)


def _segmented(picture: Picture, settings: Settings) -> Picture:
    """Returns the picture with each Jpeg step as a segment of its own, since the kernels have no codec."""
    is_split = Jpeg in map(type, picture.steps) and _backend_of(picture, settings) is not BUILTIN
    return picture.split_around(Jpeg) if is_split else picture


def _backend_of(segment: Picture, settings: Settings) -> Backend:
    is_lone_jpeg = len(segment.steps) == 1 and type(segment.steps[0]) is Jpeg
    return BUILTIN if is_lone_jpeg else backend_for(segment.device, settings)
