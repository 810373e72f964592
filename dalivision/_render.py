"""Computes the pixels of pictures, many at a time, by the lowering that each is meant for."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from . import _availability, _cuda
from ._encoded import Encoded, decode_with_pil
from ._frames import as_pil
from ._options import Settings
from ._picture import CPU, PIL_IMAGE, Picture
from ._steps import Crop

if _availability.OBSTACLE is None:
    from . import _decoder
    from ._builtin import run as builtin
    from ._kernels import run as kernels
    from ._kernels.jobs import Stream

Result = TypeVar("Result")


def render(pictures: Sequence[Picture], settings: Settings) -> list[Any]:
    """What torchvision would return for each picture."""
    results = [_without_computing(picture) for picture in pictures]
    pending = [picture for picture, result in zip(pictures, results, strict=True) if result is None]
    tensors = iter(_with_sources(_compute_each, pending, settings) if pending else ())
    return [
        _as_kind(picture, next(tensors).contiguous()) if result is None else result
        for picture, result in zip(pictures, results, strict=True)
    ]


def render_stacked(pictures: Sequence[Picture], settings: Settings) -> torch.Tensor:
    """Pictures of one shape as one batch, each written straight to its place."""
    first = pictures[0]
    if first.obstacle or len({(p.obstacle, p.form, p.builtin, p.device) for p in pictures}) > 1:
        return torch.stack(render(pictures, settings))
    if first.builtin:
        return _with_sources(builtin.run_stacked, pictures, settings)
    batch, rows = _allocate_batch(len(pictures), first)
    _with_sources(functools.partial(kernels.run, outputs=rows, owner=batch), pictures, settings)
    return batch


def render_streamed(pictures: Iterator[Picture], first: Picture, count: int, threads: int) -> torch.Tensor:
    """A batch of up to `count` pictures like `first`, each begun on another thread once it is yielded."""
    batch, rows = _allocate_batch(count, first)
    Stream(batch, count * first.frame_count).run(zip(pictures, rows, strict=False), threads)
    return batch


def _allocate_batch(count: int, picture: Picture) -> tuple[torch.Tensor, range]:
    """A batch for `count` such pictures, and the address of each."""
    batch = torch.empty((count, *picture.shape), dtype=picture.form.dtype, device=CPU)
    return batch, range(batch.data_ptr(), batch.data_ptr() + batch.nbytes, batch.nbytes // count)


def _without_computing(picture: Picture) -> Any:
    """The result if it is the input itself or a window of it, as in torchvision; or else None."""
    result = picture.original
    if result is None:
        is_pil = picture.kind is PIL_IMAGE and isinstance(picture.source, PIL_IMAGE)
        crops = [step for step in picture.steps if type(step) is Crop]
        if len(crops) < len(picture.steps) or not (is_pil or picture.is_view):
            return None
        top, left = sum(crop.top for crop in crops), sum(crop.left for crop in crops)
        bottom, right = top + picture.form.height, left + picture.form.width
        if is_pil:
            return picture.source.crop((left, top, right, bottom))
        result = _as_kind(picture, picture.source[..., top:bottom, left:right])
    if not isinstance(result, torch.Tensor) or result.device == picture.device:
        return result
    # The built-in lowering uploads all of a batch together.
    return None if picture.builtin and not picture.obstacle else _cuda.moved(result, picture.device)


def _as_kind(picture: Picture, tensor: torch.Tensor) -> Any:
    if picture.kind is PIL_IMAGE:
        return as_pil(tensor, picture.info or {})
    return tensor if picture.kind is torch.Tensor else tensor.as_subclass(picture.kind)


def _with_sources(compute: Callable[..., Result], pictures: Sequence[Picture], settings: Settings) -> Result:
    """Calls `compute` once earlier stages are done, and has PIL decode what DALI refuses to."""
    if staged := [picture for picture in pictures if type(picture.source) is Picture]:
        sources = _with_sources(_compute_each, [picture.source for picture in staged], settings)
        for picture, source in zip(staged, sources, strict=True):
            picture.source = source
    try:
        return compute(pictures, settings=settings)
    except _decoder.DALI_ERRORS:
        refused = [p for p in pictures if type(p.source) is Encoded and _decoder.is_refused(p.source)]
        if not refused:
            raise
    for picture in refused:
        picture.source = decode_with_pil(picture.source.data, picture.source.name)
    return compute(pictures, settings=settings)


def _compute_each(pictures: Sequence[Picture], settings: Settings) -> list[torch.Tensor]:
    fused = [picture for picture in pictures if not picture.builtin]
    outputs = [torch.empty(picture.shape, dtype=picture.form.dtype, device=CPU) for picture in fused]
    if fused:
        kernels.run(fused, [output.data_ptr() for output in outputs], outputs, settings)
    if len(fused) == len(pictures):
        return outputs
    ours, theirs = (
        iter(outputs),
        iter(builtin.run([picture for picture in pictures if picture.builtin], settings)),
    )
    return [next(theirs if picture.builtin else ours) for picture in pictures]
