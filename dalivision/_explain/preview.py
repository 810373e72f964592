"""A contact sheet of an input and of several draws."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from .._base import versions
from .._base.containers import leaves_of
from .._base.options import Options, Settings, Transform
from .._base.randomness import states_kept
from .._driver.request import Request
from .._driver.run import run
from .._io.decode import Decode
from .._io.frames import copied
from .._io.video.decode import DecodeVideo
from .._random.rng import Rng
from .._registry.registry import rule_of, walk
from .._trace.sample import Arguments, Sample
from .._trace.targets import find_result_images
from .._trace.tracer import Observer
from .annotations import annotated

_TILE, _STRIP_TILE, _MAX_FRAMES = 224, 128, 8
_SHEET_WIDTH, _GAP, _CAPTION = 1160, 6, 18
_NORMALIZERS = (
    v1.Normalize,
    v2.Normalize,
    versions.ImageClassification,
    versions.SemanticSegmentation,
    versions.VideoClassification,
)


class _Seen(Observer):
    """Records the transforms that a sample goes through."""

    objects: torch.Tensor | None = None  # the numbers of the boxes that are left, once some may be gone
    is_guessed = False  # whether it lists transforms that may not have run

    def __init__(self) -> None:
        self.transforms: list[Transform] = []

    def entered(self, transform: Transform, sample: Sample) -> None:
        """Records a transform about to run, and which boxes remain if it is `SanitizeBoundingBoxes`."""
        self.transforms.append(transform)
        if isinstance(transform, Options) and not rule_of(transform):  # a Compose with code of its own
            self.transforms.extend(walk(transform.transforms))
            self.is_guessed = True
        boxes = [x for x in leaves_of(sample.value()) if isinstance(x, tv_tensors.BoundingBoxes)]
        if isinstance(transform, v2.SanitizeBoundingBoxes) and boxes:
            limits = {"min_size": transform.min_size, "min_area": transform.min_area}
            _, is_kept = functional.sanitize_bounding_boxes(boxes[0], **limits)
            is_known = self.objects is not None and len(self.objects) == len(is_kept)
            self.objects = (self.objects if is_known else torch.arange(len(is_kept)))[is_kept.cpu()]  # type: ignore[index]


def preview(transforms: Sequence[Transform], settings: Settings, value: object, n: int) -> PIL.Image.Image:
    """Returns a contact sheet of a sample and of `n` random results."""
    if isinstance(n, bool) or not isinstance(n, int) or n < 1:
        raise ValueError(f"n must be a whole number of draws, at least 1, not {n!r}")
    # A last ToPureTensor would only hide which tensors are boxes and masks.
    shown = transforms[:-1] if transforms and type(transforms[-1]) is v2.ToPureTensor else transforms
    tiles = []
    with states_kept(Rng().generator):
        for number in range(1, n + 1):
            seen = _Seen()
            result = run(Request(shown, settings, [copied(value)], observer=seen))
            tiles.append(_tile(f"draw {number}", result, seen))
        value = tuple(value) if type(value) is Arguments else value
        for decoder in (
            transform for transform in seen.transforms if type(transform) in (Decode, DecodeVideo)
        ):
            value = decoder(value)
    return _sheet([_tile("input", value, _Seen()), *tiles])


def _tile(name: str, value: object, seen: _Seen) -> tuple[str, PIL.Image.Image]:
    """Returns a caption, and an image of the sample's annotated frames side by side."""
    leaves = [
        leaf.detach().cpu() if type(leaf) is torch.Tensor else leaf for leaf in leaves_of(value, deep=True)
    ]
    frames = [frame for image in _images(leaves) for frame in _as_rgb_frames(image, seen)]
    if not frames:
        raise TypeError("preview found no image in the sample")
    side = _TILE if len(frames) == 1 else _STRIP_TILE
    chosen = np.linspace(0, len(frames) - 1, min(len(frames), _MAX_FRAMES)).round().astype(int)
    pictures = [annotated(frames[index], value, seen.objects, side) for index in chosen]
    strip = PIL.Image.new(
        "RGB", (sum(p.width + 1 for p in pictures) - 1, max(p.height for p in pictures)), "white"
    )
    left = 0
    for picture in pictures:
        strip.paste(picture, (left, 0))
        left += picture.width + 1
    count = f"{len(frames)} frames of " if len(frames) > 1 else ""
    return f"{name}: {count}{frames[0].shape[2]}x{frames[0].shape[1]}", strip


def _images(leaves: list[Any]) -> list[Any]:
    """Returns the leaves to show: the images, or failing that arrays, or the first 2-D leaf."""
    plain = [leaf for leaf in leaves if type(leaf) in (torch.Tensor, np.ndarray)]
    images = [leaves[index] for index in find_result_images(leaves)]
    return images or [x for x in plain if x.ndim > 2] or [x for x in plain if x.ndim == 2][:1]


def _as_rgb_frames(image: Any, seen: _Seen) -> Iterator[torch.Tensor]:
    """Yields an image's frames as uint8 RGB, undoing each Normalize that the sample went through."""
    if isinstance(image, PIL.Image.Image):
        image = image.convert("RGB")
    frames = functional.to_image(image).as_subclass(torch.Tensor).detach().cpu()
    if frames.shape[-1] == 3 and frames.shape[-3] > 4:  # a callable has made it HWC
        frames = frames.movedim(-1, -3)
    transform: Any
    for transform in () if seen.is_guessed and frames.min() >= 0 else reversed(seen.transforms):
        if isinstance(transform, versions.VideoClassification):
            frames = frames.transpose(-4, -3)
        if isinstance(transform, _NORMALIZERS) and frames.is_floating_point():
            mean, std = (torch.as_tensor(x).cpu().reshape(-1, 1, 1) for x in (transform.mean, transform.std))
            frames = frames * std + mean
    if frames.is_floating_point():
        is_in_levels = frames.nan_to_num().max() > 16  # converted without scaling
        frames = (frames.float().nan_to_num() * (1 if is_in_levels else 255)).round().clamp(0, 255).byte()
    frames = functional.to_dtype(frames, torch.uint8, scale=True)
    for frame in frames.reshape(-1, *frames.shape[-3:]):
        yield frame[:3] if len(frame) >= 3 else frame[:1].expand(3, -1, -1)


def _sheet(tiles: list[tuple[str, PIL.Image.Image]]) -> PIL.Image.Image:
    """Returns the captioned tiles laid out in a grid."""
    font = versions.default_font(12)
    width = max(max(tile.width, round(font.getlength(caption))) for caption, tile in tiles) + _GAP
    height = max(tile.height for _, tile in tiles) + _CAPTION + _GAP
    rows = math.ceil(len(tiles) / max(_SHEET_WIDTH // width, 1))
    columns = math.ceil(len(tiles) / rows)
    sheet = PIL.Image.new("RGB", (columns * width + _GAP, rows * height), "white")
    pen = PIL.ImageDraw.Draw(sheet)
    for number, (caption, tile) in enumerate(tiles):
        left, top = number % columns * width + _GAP, number // columns * height
        pen.text((left, top + 2), caption, fill="black", font=font)
        sheet.paste(tile, (left, top + _CAPTION))
    return sheet
