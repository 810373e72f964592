"""Computes the pixels of pictures, many at a time, each on the backend that it is meant for."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from .._base import availability, cuda
from .._base.forks import no_fork
from .._base.options import Settings
from .._io.frames import CPU, Pixels, as_pil
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Crop, Jpeg
from .backend import Backend, Schedule
from .groups import give_back_memory, groups_of, with_loaded

if availability.UNAVAILABLE_REASON is None:
    from .builtin.backend import BUILTIN
    from .cpu.backend import KERNELS

Result = TypeVar("Result")


def backend_for(device: torch.device, settings: Settings) -> Backend:
    return BUILTIN if settings.builtin or device != CPU else KERNELS


def render(pictures: Sequence[Picture], settings: Settings) -> list[object]:
    """What torchvision would return for each picture."""
    with no_fork():  # from Python 3.12 on, Ctrl-C in a loop written here could leave the lock held
        return _rendered(pictures, settings)


def _rendered(pictures: Sequence[Picture], settings: Settings) -> list[object]:
    results = [_without_computing(picture) for picture in pictures]
    pending = [picture for picture, result in zip(pictures, results, strict=True) if result is None]
    tensors = iter(_compute_each(pending, settings) if pending else ())
    return [
        as_kind(picture, next(tensors).contiguous()) if result is None else result
        for picture, result in zip(pictures, results, strict=True)
    ]


def render_stacked(pictures: Sequence[Picture], settings: Settings) -> torch.Tensor:
    """Pictures of one shape, dtype and device as one batch, each written straight to its place."""
    first, sources = pictures[0], [picture.first_source for picture in pictures]
    run, groups = backend_for(first.device, settings).run_stacked, groups_of(sources, first.device, settings)
    with no_fork():
        if len(groups) == 1:
            batch = _compute(run, pictures, settings)
        else:
            batch = torch.empty((len(pictures), *first.shape), dtype=first.form.dtype, device=first.device)
            for group in groups:
                _compute(functools.partial(run, out=batch[group]), pictures[group], settings)
    give_back_memory(sources)
    return batch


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
        return as_pil(
            tensor,
            getattr(picture.first_source if source is None else source, "info", {})
            if picture.keeps_info
            else {},
        )
    return tensor if picture.kind is torch.Tensor else tensor.as_subclass(picture.kind)


def _without_computing(picture: Picture) -> object:
    """The result if it is the input itself or a window of it, as in torchvision; or else None."""
    result, source = picture.original, picture.source
    if result is None:
        crops = [step for step in picture.steps if type(step) is Crop]
        if len(crops) < len(picture.steps):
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


def _segmented(picture: Picture, settings: Settings) -> Picture:
    """The kernels have no JPEG codec, so there such a step is a segment for DALI's operator."""
    has_jpeg = Jpeg in map(type, picture.steps)
    return picture.split_around(Jpeg) if has_jpeg and _backend_of(picture, settings) is KERNELS else picture


def _backend_of(segment: Picture, settings: Settings) -> Backend:
    is_lone_jpeg = len(segment.steps) == 1 and type(segment.steps[0]) is Jpeg
    return BUILTIN if is_lone_jpeg else backend_for(segment.device, settings)


def _compute_each(pictures: Sequence[Picture], settings: Settings) -> list[torch.Tensor]:
    first = pictures[0]
    if len(pictures) == 1 and isinstance(first.source, Pixels) and Jpeg not in map(type, first.steps):
        return backend_for(first.device, settings).run(pictures, settings)  # the short way for the usual call
    sources = [picture.first_source for picture in pictures]
    groups = groups_of(sources, pictures[0].device, settings)
    tensors = [tensor for group in groups for tensor in _compute(_run_each, pictures[group], settings)]
    give_back_memory(sources)
    return tensors


def _compute(
    run: Callable[[Sequence[Picture], Settings], Result], pictures: Sequence[Picture], settings: Settings
) -> Result:
    """Calls `run` once earlier segments are done, and files are loaded."""
    ready = [_segmented(picture, settings) for picture in pictures]
    if earlier := list(dict.fromkeys(p.source for p in ready if isinstance(p.source, Picture))):
        done = dict(zip(earlier, _compute(_run_each, earlier, settings), strict=True))
        ready = [p.with_source(done[p.source]) if isinstance(p.source, Picture) else p for p in ready]

    def run_from(sources: Sequence[Pixels]) -> Result:
        pairs = zip(ready, sources, strict=True)
        return run([p if source is p.source else p.with_source(source) for p, source in pairs], settings)

    return with_loaded(run_from, [picture.source for picture in ready], settings)


def _run_each(pictures: Sequence[Picture], settings: Settings) -> list[torch.Tensor]:
    backends = [_backend_of(picture, settings) for picture in pictures]
    if len(set(backends)) == 1:
        return backends[0].run(pictures, settings)
    results = {
        backend: iter(
            backend.run([p for p, b in zip(pictures, backends, strict=True) if b is backend], settings)
        )
        for backend in set(backends)
    }
    return [next(results[backend]) for backend in backends]
