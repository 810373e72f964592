"""The workloads: a recipe, its input, and how it is called."""

import io
from collections.abc import Callable
from typing import NamedTuple

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import dalivision
from tests.support.inputs import as_pil, photos

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORM = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def crop(size=224):
    return [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]


def simclr(size=224, window=23):
    return [
        *crop(size),
        v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        v2.RandomGrayscale(0.2),
        v2.RandomApply([v2.GaussianBlur(window)], p=0.5),
        *NORM,
    ]


def randaugment(size=224):
    return [*crop(size), v2.RandAugment(interpolation=v2.InterpolationMode.BILINEAR), *NORM]


CROP = crop()
EVAL = [v2.Resize(256), v2.CenterCrop(224), *NORM]
CIFAR = [v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), *NORM]
PIL = [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]


class Workload(NamedTuple):
    """`call` is "shared" for `t(x)`, "each" for `t.batch(x)`, and "fixed" for `t(x)` with no draws."""

    recipe: list
    make_input: Callable
    call: str


def usual(count=32):
    return photos(count, 375, 500)


def encode(image, **options):
    file = io.BytesIO()
    as_pil(image).save(file, "JPEG", quality=90, **options)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


WORKLOADS = {
    "eval": Workload(EVAL, usual, "fixed"),
    "video": Workload(CROP + NORM, lambda: usual(13), "shared"),
    "pil": Workload(PIL, lambda: as_pil(usual(1)[0]), "shared"),
    "call": Workload(CROP + NORM, lambda: usual(1)[0], "shared"),
    "train": Workload(CROP + NORM, usual, "each"),
    "simclr": Workload(simclr(), usual, "each"),
    "randaugment": Workload(randaugment(), usual, "each"),
    "cifar": Workload(CIFAR, lambda: photos(256, 32, 32), "each"),
    "jpeg": Workload([dalivision.Decode(), *CROP, *NORM], lambda: [encode(x) for x in usual()], "each"),
    "tiny": Workload(CIFAR, lambda: photos(1, 32, 32)[0], "shared"),
    "1080p-to-96": Workload([v2.RandomResizedCrop(96), *NORM], lambda: photos(16, 1080, 1920), "each"),
    "1080p-to-384": Workload([v2.RandomResizedCrop(384), *NORM], lambda: photos(16, 1080, 1920), "each"),
    "clip-of-32": Workload(CROP + NORM, usual, "shared"),
    "float32": Workload(CROP + NORM, lambda: usual() / 255, "each"),
    "deep": Workload(CROP + NORM, lambda: (usual().int() * 257).to(torch.uint16), "each"),
    "one-4k": Workload([v2.Resize(1080), *NORM], lambda: photos(1, 2160, 3840)[0], "shared"),
}
