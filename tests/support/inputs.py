"""Pictures to test with: scikit-image's photos, and seeded noise."""

import functools

import numpy as np
import PIL.Image
import skimage.data
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from dalivision._base.versions import KeyPoints

HAS_POINTS = hasattr(tv_tensors, "KeyPoints")  # and rotated boxes
PHOTOS = ("coffee", "chelsea", "astronaut", "rocket")


@functools.cache
def _photo(name):
    return PIL.Image.fromarray(getattr(skimage.data, name)())


@functools.lru_cache(256)
def _resized(name, size):
    return _photo(name).resize(size, PIL.Image.Resampling.LANCZOS)


def photo(height=97, width=131, index=0):
    image = _resized(PHOTOS[index % len(PHOTOS)], (width, height))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()


def photos(count, height=97, width=131):
    return torch.stack([photo(height, width, index).roll(index, -1) for index in range(count)])


def noise(*shape, dtype=torch.uint8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.rand(shape, generator=generator).to(dtype)
    return torch.randint(0, 256, shape, generator=generator).to(dtype)


def as_pil(image):
    return PIL.Image.fromarray(image.permute(1, 2, 0).squeeze(2).contiguous().numpy())


def _clip():
    return photos(4, 77, 91).view(2, 2, 3, 77, 91)


# Every transform meets each of these. None is square.
INPUTS = {
    "photo": photo,
    "noise": lambda: noise(3, 83, 71),
    "gray": lambda: photo(index=1)[1:2].clone(),
    "float photo": lambda: photo(index=2) / 255,
    "float noise": lambda: noise(3, 71, 83, dtype=torch.float32),
    "float gray": lambda: photo(index=3)[:1] / 255,
    "batch": lambda: photos(3).contiguous(memory_format=torch.channels_last),
    "image": lambda: tv_tensors.Image(photo(131, 97)),
    "video": lambda: tv_tensors.Video(photos(5, 77, 91)),
    "float videos": lambda: tv_tensors.Video(_clip() / 255),
    "pil photo": lambda: as_pil(photo()),
    "pil noise": lambda: as_pil(noise(3, 83, 71)),
    "pil gray": lambda: as_pil(photo(index=1)[:1]).copy(),
}


def if_present(name, *args):
    """A list of that v2 transform, which is empty if the installed torchvision has none."""
    return [getattr(v2, name)(*args)] if hasattr(v2, name) else []


def detection_sample(image=None, box_format="XYXY"):
    from torchvision.transforms.v2.functional import convert_bounding_box_format, get_size

    image = tv_tensors.Image(photo(120, 160)) if image is None else image
    height, width = get_size(image)
    corners = torch.tensor([[0.1, 0.1, 0.6, 0.7], [0.4, 0.3, 0.95, 0.9], [0.0, 0.6, 0.2, 1.0]])
    corners = (corners * torch.tensor([width, height] * 2)).round()
    masks = torch.zeros(3, height, width, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, corners.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(height, width))
    if "R" in box_format or box_format == "XYXYXYXY":
        turned = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2], torch.full((3, 1), 10.0)], dim=1)
        boxes = tv_tensors.BoundingBoxes(turned, format="XYWHR", canvas_size=(height, width))
    return image, {
        "boxes": convert_bounding_box_format(boxes, new_format=box_format),
        "masks": tv_tensors.Mask(masks),
        **({"points": KeyPoints(corners.view(3, 2, 2), canvas_size=(height, width))} if HAS_POINTS else {}),
        "labels": torch.tensor([4, 7, 9]),
        "name": "a sample",
    }
