"""Has other threads compute the samples of a batch while the caller draws those that follow."""

from collections.abc import Iterator
from typing import TypeGuard

import torch

from ._options import Settings
from ._picture import PIL_IMAGE, Picture
from ._render import render_streamed
from ._sample import Sample

# Less than this takes the kernels no longer than it takes to wake a thread, and to hand it a sample.
MIN_BATCH_VALUES, MIN_SAMPLE_VALUES = 1_500_000, 20_000


def overlap(
    drawn: Iterator[Sample], count: int, settings: Settings
) -> tuple[list[Sample], torch.Tensor | None]:
    """All `count` samples, and the batch of their images unless that is small or they are not alike."""
    if not settings.threads <= count <= (settings.batch_size or count):
        return list(drawn), None
    samples = [next(drawn)]
    first = samples[0].only
    if first is None or not _fits(first, first) or not _is_worth_it(first, count):
        return [*samples, *drawn], None

    def alike() -> Iterator[Picture]:
        yield first
        for sample in drawn:
            samples.append(sample)
            if not _fits(picture := sample.only, first):
                return
            yield picture

    images = render_streamed(alike(), first, count, settings.threads)
    is_whole = len(samples) == count and _fits(samples[-1].only, first)
    return [*samples, *drawn], images if is_whole else None


def _is_worth_it(picture: Picture, count: int) -> bool:
    values = picture.frame_count * max(picture.start.values, picture.form.values)
    return values >= MIN_SAMPLE_VALUES and values * count >= MIN_BATCH_VALUES


def _fits(picture: Picture | None, first: Picture) -> TypeGuard[Picture]:
    """Whether the kernels alone can write it to a row of the batch that `first` is in."""
    if (
        picture is None
        or picture.builtin
        or picture.kind is PIL_IMAGE
        or not isinstance(picture.source, torch.Tensor | PIL_IMAGE)
    ):
        return False
    return (picture.lead, picture.form) == (first.lead, first.form)
