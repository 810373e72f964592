"""Transforms and datasets in the styles of real projects, for the tests and the benchmarks.

None of them knows of dalivision. Each dataset takes a list of JPEG paths.
"""

import io
import random
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageFilter
import PIL.ImageOps
import torch
import torchvision
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.transforms import functional as F
from torchvision.transforms import v2

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
BICUBIC, NEAREST = v1.InterpolationMode.BICUBIC, v1.InterpolationMode.NEAREST


def train_list():
    return v1.Compose(
        [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    )


class Blur:
    def __init__(self, chance):
        self.chance = chance

    def __call__(self, image):
        if random.random() > self.chance:
            return image
        return image.filter(PIL.ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


class Solarize:
    def __call__(self, image):
        return PIL.ImageOps.solarize(image) if random.random() < 0.2 else image


class MultiCrop:
    """Self-supervised views: two crops of 224 and six of 96, each by a v1 Compose of its own."""

    def __init__(self):
        jitter = v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
        colours = v1.Compose([v1.RandomHorizontalFlip(), jitter, v1.RandomGrayscale(0.2)])
        to_floats = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])

        def view(side, scale, *effects):
            return v1.Compose(
                [v1.RandomResizedCrop(side, scale, interpolation=BICUBIC), colours, *effects, to_floats]
            )

        self.views = [view(224, (0.4, 1), Blur(1)), view(224, (0.4, 1), Blur(0.1), Solarize())]
        self.views += [view(96, (0.05, 0.4), Blur(0.5)) for _ in range(6)]

    def __call__(self, image):
        return [view(image) for view in self.views]


def detection(image, target):
    """A flip and a resize to one of several sizes, by v1's functionals, with the boxes moved by hand."""
    (width, height), target = image.size, target.copy()
    if random.random() < 0.5:
        image = F.hflip(image)
        target["boxes"] = target["boxes"][:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1]) + torch.tensor(
            [width, 0, width, 0]
        )
    scale = min(random.choice(range(480, 801, 32)) / min(width, height), 1333 / max(width, height))
    size = [round(height * scale), round(width * scale)]
    image = F.resize(image, size)
    target["boxes"], target["size"] = target["boxes"] * scale, torch.tensor(size)
    return F.normalize(F.to_tensor(image), MEAN, STD), target


def segmentation(image, mask, side=480):
    """A random scale, a flip, padding and a crop, of an image and its PIL mask."""
    size = random.randint(260, 1040)
    image, mask = F.resize(image, size), F.resize(mask, size, interpolation=NEAREST)
    if random.random() < 0.5:
        image, mask = F.hflip(image), F.hflip(mask)
    if min(image.size) < side:
        padding = [0, 0, max(side - image.width, 0), max(side - image.height, 0)]
        image, mask = F.pad(image, padding), F.pad(mask, padding, fill=255)
    window = v1.RandomCrop.get_params(image, (side, side))
    image, mask = F.crop(image, *window), F.crop(mask, *window)
    return F.normalize(F.to_tensor(image), MEAN, STD), torch.as_tensor(np.array(mask), dtype=torch.int64)


class Tiles:
    """A vision-language model's input: six tiles of the resized image and a thumbnail, stacked."""

    def __init__(self, side=448):
        to_rgb = v1.Lambda(lambda image: image if image.mode == "RGB" else image.convert("RGB"))
        resize = v1.Resize((side, side), BICUBIC)
        self.side, self.each = side, v1.Compose([to_rgb, resize, v1.ToTensor(), v1.Normalize(MEAN, STD)])

    def __call__(self, image):
        side, (columns, rows) = self.side, (3, 2) if image.width >= image.height else (2, 3)
        large = image.resize((columns * side, rows * side))
        corners = [(n % columns * side, n // columns * side) for n in range(columns * rows)]
        tiles = [large.crop((left, top, left + side, top + side)) for left, top in corners]
        return torch.stack([self.each(tile) for tile in [*tiles, image.resize((side, side))]])


def open_rgb(path):
    with open(path, "rb") as file:
        return PIL.Image.open(file).convert("RGB")


class Files(Dataset):
    collate_fn = None

    def __init__(self, paths):
        self.paths = list(paths)

    def __len__(self):
        return len(self.paths)


def folder(paths):
    dataset = torchvision.datasets.ImageFolder(Path(paths[0]).parents[1], train_list())
    dataset.collate_fn = None
    return dataset


class Bytes(Files):
    transform = train_list()

    def __getitem__(self, index):
        image = PIL.Image.open(io.BytesIO(Path(self.paths[index]).read_bytes()))
        image = PIL.ImageOps.exif_transpose(image).convert("RGB")
        return {"pixels": self.transform(image) * 2 - 1, "caption": f"photo number {index}"}


class Tensors(Files):
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )

    def __getitem__(self, index):
        return self.transform(torchvision.io.decode_image(str(self.paths[index]), mode="RGB")), index


class MultiCropFiles(Files):
    transform = MultiCrop()

    def __getitem__(self, index):
        return self.transform(open_rgb(self.paths[index])), index


def zip_samples(samples):
    return tuple(zip(*samples, strict=True))


def boxes_for(image, index):
    corners = torch.rand(1 + index % 7, 2, 2, generator=torch.Generator().manual_seed(index)).sort(1).values
    return {"boxes": (corners * torch.tensor(image.size)).flatten(1), "labels": torch.arange(len(corners))}


class Detection(Files):
    collate_fn = staticmethod(zip_samples)

    def __getitem__(self, index):
        image = open_rgb(self.paths[index])
        return detection(image, boxes_for(image, index))


def mask_for(size):
    """A palette image of a few classes."""
    rows, columns = np.ogrid[: size[1], : size[0]]
    mask = PIL.Image.fromarray(((rows // 90 + columns // 120) % 5).astype(np.uint8))
    mask.putpalette(list(range(256)) * 3)
    return mask


class Segmentation(Files):
    """Each mask is a PNG beside its photo."""

    def __init__(self, paths):
        super().__init__(paths)
        for path in map(Path, self.paths):
            if not path.with_suffix(".mask").exists():
                with PIL.Image.open(path) as image:
                    mask_for(image.size).save(path.with_suffix(".mask"), "PNG")

    def __getitem__(self, index):
        path = Path(self.paths[index])
        return segmentation(open_rgb(path), PIL.Image.open(path.with_suffix(".mask")))


class TiledFiles(Files):
    transform = Tiles()

    def __getitem__(self, index):
        return self.transform(open_rgb(self.paths[index])), index


class Frames(Files):
    """Four files with one crop, as a clip of (C, T, H, W)."""

    def __getitem__(self, index):
        frames = [open_rgb(self.paths[index]) for _ in range(4)]
        window = v1.RandomResizedCrop.get_params(frames[0], (0.3, 1), (3 / 4, 4 / 3))
        clip = torch.stack([F.pil_to_tensor(F.resized_crop(frame, *window, [224, 224])) for frame in frames])
        return (clip.float() / 255).permute(1, 0, 2, 3), index


class Opaque(Files):
    """albumentations, where nothing can stay lazy."""

    def __init__(self, paths):
        import albumentations as A
        from albumentations.pytorch import ToTensorV2

        super().__init__(paths)
        self.transform = A.Compose(
            [A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.Normalize(), ToTensorV2()]
        )

    def __getitem__(self, index):
        self.transform.set_random_seed(index)
        return self.transform(image=np.array(open_rgb(self.paths[index])))["image"], index


DATASETS = {
    "folder": folder,
    "bytes": Bytes,
    "tensors": Tensors,
    "multicrop": MultiCropFiles,
    "detection": Detection,
    "segmentation": Segmentation,
    "tiles": TiledFiles,
    "frames": Frames,
    "opaque": Opaque,
}
