"""Draws a sample's masks, boxes, labels and key points on one frame of a preview."""

import colorsys
from collections.abc import Iterator, Sequence
from typing import Any

import PIL.Image
import PIL.ImageDraw
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from .._base import versions
from .._base.containers import contents_of

_IGNORED, _STRIPE = 255, 4
_GOLDEN_SHARE = 0.381966  # of the hue circle; its multiples never meet, and the first ones lie far apart


def colour_of(number: int) -> tuple[int, ...]:
    """Returns a distinct RGB colour for an object's or a class's number."""
    shade = number // 8 % 3
    levels = colorsys.hsv_to_rgb(number * _GOLDEN_SHARE % 1, (0.8, 1, 0.45)[shade], (1, 0.65, 1)[shade])
    return tuple(round(255 * level) for level in levels)


def annotated(frame: torch.Tensor, value: object, objects: torch.Tensor | None, side: int) -> PIL.Image.Image:
    """Returns a frame as a PIL image whose longer side is `side`, with the sample's annotations drawn.

    `objects` are the indices that its boxes had in the input, which keep their colours the same.
    """
    size, named = tuple(frame.shape[-2:]), list(_named_leaves(value))
    leaves, scale = [leaf for _, leaf in named], side / max(size)
    all_boxes = [leaf for leaf in leaves if isinstance(leaf, tv_tensors.BoundingBoxes)]

    def numbers(count: int) -> list[int]:
        return objects.tolist() if objects is not None and len(objects) == count else list(range(count))

    for mask in (leaf for leaf in leaves if isinstance(leaf, tv_tensors.Mask) and leaf.shape[-2:] == size):
        layers = mask.cpu().reshape(-1, *size)
        if len(layers) == 1 and (mask.ndim == 2 or not all_boxes):
            frame = _with_classes(frame, layers[0].long(), scale)
        else:
            for number, layer in zip(numbers(len(layers)), layers, strict=True):
                frame = _tinted(frame, layer.bool(), colour_of(number))
    shrunk = [max(round(length * scale), 1) for length in reversed(size)]
    picture = functional.to_pil_image(frame).resize(shrunk, PIL.Image.Resampling.BICUBIC if scale < 2 else 0)
    pen = PIL.ImageDraw.Draw(picture)
    for boxes in all_boxes:
        for number, corners, label in zip(
            numbers(len(boxes)), _corners(boxes), _labels(named, len(boxes)), strict=True
        ):
            _draw_box(pen, [each * scale for each in corners], label, colour_of(number))
    for points in (leaf for leaf in leaves if isinstance(leaf, versions.KeyPoints)):
        for x, y in (points.reshape(-1, 2) * scale).tolist():
            pen.ellipse((x - 3, y - 3, x + 3, y + 3), fill="white", outline="black")
    return picture


def _named_leaves(value: object, path: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yields each leaf of a sample with its path of keys, indices and field names."""
    if not (contents := contents_of(value)) or id(value) in parents:
        yield path, value
        return
    for key, item in zip(getattr(value, "_fields", contents), contents.values(), strict=True):
        yield from _named_leaves(item, f"{path}/{key}", (*parents, id(value)))


def _tinted(frame: torch.Tensor, is_covered: torch.Tensor, colour: Sequence[int]) -> torch.Tensor:
    """Returns the frame with the covered pixels blended towards a colour."""
    return torch.where(is_covered, (frame * 0.55 + torch.tensor(colour).view(3, 1, 1) * 0.45).byte(), frame)


def _with_classes(frame: torch.Tensor, classes: torch.Tensor, scale: float) -> torch.Tensor:
    """Returns the frame tinted by class. Class 0 is left as it is, and the ignored label is striped."""
    for label in classes.unique().tolist():
        if label not in (0, _IGNORED):
            frame = _tinted(frame, classes == label, colour_of(label - 1))
    rows, columns = (torch.arange(length) for length in classes.shape)
    stripes = ((rows[:, None] + columns) * scale // _STRIPE % 2 * 80 + 100).byte()
    return torch.where(classes == _IGNORED, stripes, frame)


def _labels(named: Sequence[tuple[Any, Any]], count: int) -> list[str]:
    """Returns the boxes' labels: those under a key with "label" in it, or the only integers that fit."""
    fitting = {
        path.lower(): leaf
        for path, leaf in named
        if type(leaf) is torch.Tensor and leaf.shape == (count,) and not leaf.is_floating_point()
    }
    found = [leaf for key, leaf in fitting.items() if "label" in key or len(fitting) == 1]
    return list(map(str, found[0].tolist())) if found else [""] * count


def _draw_box(
    pen: PIL.ImageDraw.ImageDraw, corners: list[float], label: str, colour: tuple[int, ...]
) -> None:
    """Draws a box's outline, and its label at the first corner."""
    pen.polygon(corners, outline=colour, width=2)
    if label:
        corner, font = (max(corners[0], 0) + 2, max(corners[1], 0)), versions.default_font(11)
        left, top, right, bottom = pen.textbbox(corner, label, font)
        pen.rectangle((left - 2, top - 2, right + 2, bottom + 2), fill=colour)
        pen.text(corner, label, "black" if max(colour) == 255 else "white", font)


def _corners(boxes: tv_tensors.BoundingBoxes) -> list[list[float]]:
    """Returns the x and y of each box's four corners."""
    plain = boxes.as_subclass(torch.Tensor).float()
    if versions.is_rotated_format(boxes.format):
        return functional.convert_bounding_box_format(plain, boxes.format, "XYXYXYXY").tolist()
    upright = functional.convert_bounding_box_format(plain, boxes.format, "XYXY")
    return upright[:, [0, 1, 2, 1, 2, 3, 0, 3]].tolist()
