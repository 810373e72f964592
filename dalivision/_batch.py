"""Many samples, each with a draw of its own, computed together."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from ._encoded import is_encoded
from ._frames import copied
from ._options import Settings
from ._picture import PIL_IMAGE, Picture
from ._render import allocate_batch, render, render_into, render_stacked
from ._sample import Sample
from ._translate import trace

# With several threads, a batch is drawn in this many parts, each while the one before is computed.
_PARTS = 3
_MIN_VALUES_TO_OVERLAP = 3_000_000


def run(transforms: Sequence[Any], values: Iterable[Any], settings: Settings, collates: bool) -> Any:
    drawn = draw(transforms, values, settings)
    if not collates:
        return compute_each(list(drawn), settings)
    if settings.threads > 1 and isinstance(values, Sized):
        return _Overlap(drawn, len(values), settings).run()
    return compute_collated(list(drawn), settings)


def draw(
    transforms: Sequence[Any], values: Iterable[Any], settings: Settings, first_item: bool = False
) -> Iterator[Sample]:
    """Makes every draw and runs every foreign callable, sample after sample, as torchvision would.

    With `first_item`, the transforms get only the first item of a tuple or a list.
    """
    memo: dict[Any, Any] = {}
    for index, value in enumerate(_samples_of(values, settings)):
        is_split = first_item and type(value) in (tuple, list)
        sample = Sample(value[0] if is_split else value, settings)
        sample.index, sample.memo = index, memo
        if type(value) is Picture:
            sample.open()
        trace(transforms, sample)
        if sample.structure is None:
            sample.open()
        if is_split:
            sample.reopen(type(value)((sample.assemble(sample.leaves), *value[1:])))
        yield sample


def _samples_of(values: Iterable[Any], settings: Settings) -> Iterable[Any]:
    if isinstance(values, torch.Tensor):
        if values.ndim < 4:
            raise ValueError(
                f"a batch as one tensor has the shape (N, ..., C, H, W), not {tuple(values.shape)}"
            )
        return _rows(values, settings)
    if isinstance(values, dict | PIL_IMAGE) or is_encoded(values) or not isinstance(values, Iterable):
        raise TypeError(f"batch() takes a sequence of samples, not a single {type(values).__name__}")
    # Pixels are read later, and by then an iterator may have refilled the buffer that it yielded.
    return values if isinstance(values, list | tuple) else map(copied, values)


def _rows(batch: torch.Tensor, settings: Settings) -> Iterator[Any]:
    """The samples of a batch. They are all alike, so only the first is examined."""
    first = None
    for row in batch:
        if type(row) is not torch.Tensor:
            yield row
            continue
        first = first or Picture(row, settings.device, settings.builtin)
        picture = first.clone()
        picture.original = picture.source = row
        yield picture


def compute_each(samples: Sequence[Sample], settings: Settings) -> list[Any]:
    pictures = [sample.pictures() for sample in samples]
    results = iter(render(list(itertools.chain(*pictures)), settings))
    return [sample.close([next(results) for _ in own]) for sample, own in zip(samples, pictures, strict=True)]


def compute_collated(
    samples: Sequence[Sample], settings: Settings, images: torch.Tensor | None = None
) -> Any:
    """`images` is the batch of the samples' only targets, if that has been computed already."""
    if not samples:
        raise IndexError("an empty batch cannot be collated; collate=False gives an empty list")

    def stack(column: list[Any], *, collate_fn_map: object) -> Any:
        if images is not None and all(
            item is sample.only for item, sample in zip(column, samples, strict=True)
        ):
            return images
        if all(type(item) is Picture and item.kind is not PIL_IMAGE and not item.obstacle for item in column):
            if len({(picture.lead, picture.form) for picture in column}) > 1:
                _check_sizes([picture.shape for picture in column])
            return render_stacked(column, settings)
        results = iter(render([item for item in column if type(item) is Picture], settings))
        values = [next(results) if type(item) is Picture else item for item in column]
        _check_sizes([tuple(value.shape) for value in values if isinstance(value, torch.Tensor)])
        return default_collate(values)

    functions: dict[Any, Callable[..., Any]] = {**default_collate_fn_map, Picture: stack, torch.Tensor: stack}
    return collate([sample.assemble(sample.leaves) for sample in samples], collate_fn_map=functions)


def _check_sizes(shapes: list[tuple[int, ...]]) -> None:
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise RuntimeError(
                f"outputs of unequal size cannot be stacked: sample 0 gives {shapes[0]} and sample {index} "
                f"gives {shape}. Crop or resize them to one size, or get a list with batch(..., collate=False), "
                "or with a collate_fn in a DataLoader."
            )


class _Overlap:
    """Draws the next part of a batch while other threads compute the last. Drawing cannot be shared out."""

    def __init__(self, drawn: Iterator[Sample], count: int, settings: Settings) -> None:
        self.drawn, self.count, self.settings = drawn, count, settings
        self.samples: list[Sample] = []
        self.wanted = 0
        self.error: Exception | None = None

    def run(self) -> Any:
        images = self._compute_images()
        self.samples.extend(self.drawn)
        return compute_collated(
            self.samples, self.settings, images if len(self.samples) == self.count else None
        )

    def _compute_images(self) -> torch.Tensor | None:
        """None unless the samples turn out to be worth it, and to hold one image each, all alike."""
        self.samples.extend(itertools.islice(self.drawn, max(self.count // (2 * _PARTS), 1)))
        first = self.samples[0].only if self.samples else None
        if (
            first is None
            or first.builtin
            or first.form.values * first.frame_count * self.count < _MIN_VALUES_TO_OVERLAP
        ):
            return None
        images, done = allocate_batch(self.count, first), 0
        while part := [sample.only for sample in self.samples[done:]]:
            if not all(
                p
                and p.kind is not PIL_IMAGE
                and (p.lead, p.form, p.builtin) == (first.lead, first.form, False)
                for p in part
            ):
                return None
            self.wanted = min(len(self.samples) + self.count // _PARTS + 1, self.count)
            render_into(images[done : done + len(part)], part, self.settings, self._draw_ahead)  # type: ignore[arg-type]
            done += len(part)
            self._draw_ahead()
            if self.error is not None:
                raise self.error
        return images

    def _draw_ahead(self) -> None:
        try:
            self.samples.extend(itertools.islice(self.drawn, self.wanted - len(self.samples)))
        except Exception as error:  # it is the sample's, and must not pass for a failure of the run
            self.error = error
