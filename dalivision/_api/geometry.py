"""The public Geometry, and the ways back from a result to its input."""

import functools
from typing import Any, NamedTuple

import torch
from torch.nn.functional import grid_sample
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from .._base.about import PublicModule
from .._base.versions import KeyPoints, is_rotated_format

_WIDEST_ROW = 6  # of a detection. So narrow a tensor is a map only if its shape fits closely
_MIRRORED_CORNERS = [1, 0, 3, 2]  # which go clockwise again


class Geometry(NamedTuple):
    """What a `Track` did to positions. Collated, each of its tensors has a first dim for the batch.

    Attributes:
        matrix: 3x3 float64. It takes the input's (x, y, 1) to the result's, from the corner as boxes count.
        input_size, output_size: a height and a width.

    Example:
        >>> image, geometry = dalivision.Track([v2.Resize(50)])(torch.rand(3, 100, 200))
        >>> geometry.invert(torch.tensor([[10.0, 10, 30, 20]]))
        tensor([[20., 20., 60., 40.]])
    """

    matrix: torch.Tensor
    input_size: torch.Tensor
    output_size: torch.Tensor

    def invert(self, prediction: Any) -> Any:
        """Takes boxes, key points, a mask or a map from the result's canvas back to the input's.

        A plain tensor of shape (K, 4) is boxes as XYXY, and one of (K, 2) is points. Any other is a map
        (..., H, W), or a mask if it has whole numbers; those may be smaller than the result by a model's
        stride. What the result's canvas did not cover is 0.

        A collated geometry takes a batch or a list. It gives a list for a list, or if sizes differ.

        Example:
            >>> images, geometry = dalivision.Compose([dalivision.Track([v2.CenterCrop(32)])]).batch(
            ...     torch.rand(4, 3, 40, 50)
            ... )
            >>> geometry.invert(torch.ones(4, 21, 8, 8)).shape
            torch.Size([4, 21, 40, 50])
        """
        if self.matrix.ndim == 2:
            return _inverted(self, prediction)
        count, is_list = len(self.matrix), isinstance(prediction, list | tuple)
        if isinstance(prediction, tv_tensors.BoundingBoxes | KeyPoints):
            raise ValueError(
                f"this geometry is of {count} samples, so invert takes a list with an item for each"
            )
        if not (is_list or isinstance(prediction, torch.Tensor)):
            raise TypeError(f"invert takes a tensor or a list of them, not a {type(prediction).__name__}")
        if not (is_list or prediction.ndim > 2) or len(prediction) != count:
            what = f"{len(prediction)} items" if is_list else f"the shape {tuple(prediction.shape)}"
            raise ValueError(f"this geometry is of a batch of {count}, but invert's prediction has {what}")
        items = prediction if is_list else [each.as_subclass(type(prediction)) for each in prediction]
        results = [Geometry(*own).invert(item) for *own, item in zip(*self, items, strict=True)]
        if is_list or len({each.shape for each in results}) > 1:
            return results
        return torch.stack(results).as_subclass(type(prediction))


_first_line = vars(Geometry).get("__firstlineno__")  # Python 3.13 drops it when `__module__` is set
Geometry.__module__, Geometry.__firstlineno__ = PublicModule(__name__), _first_line  # type: ignore[attr-defined]


def _inverted(geometry: Geometry, prediction: Any) -> torch.Tensor:
    """Maps one sample's boxes, points, mask or dense map from the transformed image back to the input."""
    if not isinstance(prediction, torch.Tensor):
        kind = type(prediction).__name__
        advice = '. Of a detector\'s output, pass the "boxes"' if isinstance(prediction, dict) else ""
        raise TypeError(f"invert takes boxes, key points, a mask or a map, not a {kind}{advice}")
    canvas, size = (tuple(each.tolist()) for each in geometry[1:])
    plain, matrix = prediction.as_subclass(torch.Tensor), geometry.matrix.to(prediction.device, torch.float64)
    if isinstance(prediction, tv_tensors.BoundingBoxes | KeyPoints):
        if tuple(prediction.canvas_size) != size:
            raise ValueError(
                f"invert's prediction has a canvas of {prediction.canvas_size}, and the result {size}"
            )
        is_boxes = isinstance(prediction, tv_tensors.BoundingBoxes)
        move = functools.partial(_boxes, layout=prediction.format) if is_boxes else _points
        return tv_tensors.wrap(
            _like(move(plain.double(), matrix.inverse()), plain), like=prediction, canvas_size=canvas
        )
    if (
        type(prediction) is torch.Tensor
        and plain.ndim == 2
        and plain.shape[1] in (2, 4)
        and plain.shape != size
    ):
        move = (
            functools.partial(_boxes, layout=tv_tensors.BoundingBoxFormat.XYXY)
            if plain.shape[1] == 4
            else _points
        )
        return _like(move(plain.double(), matrix.inverse()), plain)
    may_be_detections = type(prediction) is torch.Tensor and plain.ndim == 2 and plain.shape[1] <= _WIDEST_ROW
    if (
        plain.ndim < 2
        or (may_be_detections and plain.shape != size)
        or not _has_shape_of(plain.shape[-2:], size)
    ):
        raise ValueError(
            f"invert's prediction has the shape {tuple(plain.shape)}, which is no map of a result of {size}. "
            "Boxes and key points of other shapes than (K, 4) and (K, 2) need their tv_tensors types. "
            "Of detections with scores, pass the first four columns."
        )
    is_image = isinstance(prediction, tv_tensors.Image | tv_tensors.Video)
    is_mask = isinstance(prediction, tv_tensors.Mask) or not (is_image or plain.is_floating_point())
    return _sampled(plain, matrix, canvas, size, is_mask).as_subclass(type(prediction))


def _has_shape_of(small: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Returns whether `small` could be `size` divided by one stride, however a model rounds the sides."""
    error = 1 if small[-1] > _WIDEST_ROW else 0.499
    lowest, highest = (
        [(own + slack) / side for own, side in zip(small, size, strict=True)] for slack in (-error, error)
    )
    return min(small) > 0 and max(lowest) <= min(highest)


def _like(values: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Casts `values` to `original`'s dtype, rounding first if that is no float."""
    return (values if original.is_floating_point() else values.round()).to(original.dtype)


def _points(points: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Returns (x, y) points mapped by a 3x3 projective matrix."""
    moved = points @ matrix[:, :2].T + matrix[:, 2]
    return moved[..., :2] / moved[..., 2:]


def _boxes(boxes: torch.Tensor, matrix: torch.Tensor, layout: Any) -> torch.Tensor:
    """Maps boxes in the format `layout` by a 3x3 matrix. An upright one becomes its corners' bounding box."""
    formats = tv_tensors.BoundingBoxFormat
    if is_rotated_format(layout):
        corners = _points(convert_bounding_box_format(boxes, layout, formats.XYXYXYXY).view(-1, 4, 2), matrix)
        corners = corners[:, _MIRRORED_CORNERS] if matrix.det() < 0 else corners
        return convert_bounding_box_format(corners.flatten(1), formats.XYXYXYXY, layout)
    upright = convert_bounding_box_format(boxes, layout, formats.XYXY)
    corners = _points(upright[:, [0, 1, 2, 1, 2, 3, 0, 3]].view(-1, 4, 2), matrix)
    return convert_bounding_box_format(torch.cat([corners.amin(1), corners.amax(1)], 1), formats.XYXY, layout)


def _sampled(
    values: torch.Tensor, matrix: torch.Tensor, canvas: tuple[int, ...], size: tuple[int, ...], is_mask: bool
) -> torch.Tensor:
    """Warps a mask or dense map back to the input's size, `canvas`, with 0 where the result did not reach."""
    rows, columns = (torch.arange(side, dtype=torch.float64, device=values.device) + 0.5 for side in canvas)
    x, y, depth = (a * columns + (b * rows + c)[:, None] for a, b, c in matrix)
    x, y = x / (depth * size[1]), y / (depth * size[0])  # from 0 to 1 within the result
    is_covered = (x >= 0) & (x < 1) & (y >= 0) & (y < 1)
    x, y, (height, width) = x.where(is_covered, 0), y.where(is_covered, 0), values.shape[-2:]
    if is_mask:
        sampled = values[..., (y * height).long(), (x * width).long()]
    else:
        planes = values.reshape(1, -1, height, width).to(torch.promote_types(values.dtype, torch.float32))
        grid = (torch.stack([x, y], -1)[None] * 2 - 1).to(planes.dtype)
        planes = grid_sample(planes, grid, padding_mode="border", align_corners=False)
        sampled = _like(planes, values).view(*values.shape[:-2], *canvas)
    return sampled.where(is_covered, sampled.new_zeros(()))
