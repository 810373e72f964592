"""Draws the next part of a batch while other threads compute the last, since drawing cannot be shared out."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ._options import Settings
from ._picture import PIL_IMAGE, Picture
from ._render import allocate_batch, render_into
from ._sample import Sample

_PARTS = 3
MIN_VALUES_TO_OVERLAP = 3_000_000


class Overlap:
    def __init__(self, drawn: Iterator[Sample], count: int, settings: Settings) -> None:
        self.drawn, self.count, self.settings = drawn, count, settings
        self.samples: list[Sample] = []
        self.wanted = max(count // (2 * _PARTS), 1)  # the first part is short: the other threads wait for it
        self.error: Exception | None = None

    def run(self) -> tuple[list[Sample], torch.Tensor | None]:
        """All the samples, and the batch of their images unless that is small or they are not alike."""
        images = self._compute_images()
        self.samples.extend(self.drawn)
        return self.samples, images

    def _compute_images(self) -> torch.Tensor | None:
        self._catch_up()
        first = self.samples[0].only if self.samples else None
        if first is None or not _fits(first, first):
            return None
        if first.form.values * first.frame_count * self.count < MIN_VALUES_TO_OVERLAP:
            return None
        images, done = allocate_batch(self.count, first), 0
        while done < self.count:
            part: list[Any] = [sample.only for sample in self.samples[done:]]
            if not all(_fits(picture, first) for picture in part):
                return None
            self.wanted = len(self.samples) + self.count // _PARTS + 1
            render_into(images[done : done + len(part)], part, self.settings, meanwhile=self._draw_ahead)
            done += len(part)
            self._catch_up()
        return images

    def _draw_ahead(self) -> None:
        try:
            self.samples.extend(itertools.islice(self.drawn, self.wanted - len(self.samples)))
        except Exception as error:  # it is the sample's, and must not pass for a failure of the run
            self.error = error

    def _catch_up(self) -> None:
        self._draw_ahead()
        if self.error is not None:
            raise self.error


def _fits(picture: Picture | None, first: Picture) -> bool:
    """Whether the kernels can write it to a row of the batch that `first` is in."""
    if picture is None or picture.builtin or picture.kind is PIL_IMAGE:
        return False
    return (picture.lead, picture.form) == (first.lead, first.form)
