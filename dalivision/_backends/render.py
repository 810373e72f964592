"""Computes the pixels of pictures, many at a time, each on the backend that it is meant for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from .._base import availability, cuda
from .._base.options import Settings
from .._io.encoded import Encoded, decode_with_pil
from .._io.frames import CPU, Pixels, as_pil
from .._ir.picture import PIL_IMAGE, Picture
from .._ir.steps import Crop, Jpeg
from .backend import Backend, Schedule, Sources

if availability.UNAVAILABLE_REASON is None:
    from .builtin.backend import BUILTIN
    from .cpu.backend import KERNELS
    from .dali import decoder

Result = TypeVar("Result")


def backend_for(device: torch.device, settings: Settings) -> Backend:
    return BUILTIN if settings.builtin or device != CPU else KERNELS


def render(pictures: Sequence[Picture], settings: Settings) -> list[object]:
    """What torchvision would return for each picture."""
    results = [_without_computing(picture) for picture in pictures]
    pending = [picture for picture, result in zip(pictures, results, strict=True) if result is None]
    tensors = iter(_compute(_run_each, pending, settings) if pending else ())
    return [
        as_kind(picture, next(tensors).contiguous()) if result is None else result
        for picture, result in zip(pictures, results, strict=True)
    ]


def render_stacked(pictures: Sequence[Picture], settings: Settings) -> torch.Tensor:
    """Pictures of one shape, dtype and device as one batch, each written straight to its place."""
    return _compute(backend_for(pictures[0].device, settings).run_stacked, pictures, settings)


def render_lowered(run: Callable[[Sources], Result], sources: Sources) -> Result:
    """Calls one of a `Lowered`'s ways to run, and has PIL decode the files that DALI refuses."""
    try:
        return run(sources)
    except decoder.DALI_ERRORS:
        decoded = _decode_refused(sources)
        if not decoded:
            raise
    return run([decoded.get(index, source) for index, source in enumerate(sources)])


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
            result = as_kind(picture, source[..., top:bottom, left:right])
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


def _compute(
    run: Callable[[Sequence[Picture], Settings], Result], pictures: Sequence[Picture], settings: Settings
) -> Result:
    """Calls `run` once earlier segments are done, and has PIL decode the files that DALI refuses."""
    ready = [_segmented(picture, settings) for picture in pictures]
    if earlier := [picture.source for picture in ready if isinstance(picture.source, Picture)]:
        done = iter(_compute(_run_each, earlier, settings))
        ready = [p.with_source(next(done)) if isinstance(p.source, Picture) else p for p in ready]
    try:
        return run(ready, settings)
    except decoder.DALI_ERRORS:
        decoded = _decode_refused([picture.source for picture in ready])
        if not decoded:
            raise
    return run([p.with_source(decoded[n]) if n in decoded else p for n, p in enumerate(ready)], settings)


def _decode_refused(sources: Iterable[object]) -> dict[int, Pixels]:
    """PIL's pixels, by index, for the files that are themselves the reason why a run failed."""
    return {
        index: decode_with_pil(source.data, source.name)
        for index, source in enumerate(sources)
        if isinstance(source, Encoded) and decoder.is_refused(source)
    }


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
