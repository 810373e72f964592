"""Recipes as people write them, with one image for each call."""

import functools
import os
import subprocess
import sys

import PIL.ImageOps
import timm.data
import torch
from torch.utils._pytree import tree_leaves
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from tests.support.inputs import as_pil, photos

from .table import verify
from .timing import machine, parse_names, print_row, race, restart_keeping_memory
from .workloads import MEAN, NORM, STD, usual

BILINEAR, V1_NORM = v1.InterpolationMode.BILINEAR, [v1.ToTensor(), v1.Normalize(MEAN, STD)]
WITHOUT_AVX2 = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}
TIMM = {
    "auto_augment": "rand-m9-mstd0.5-inc1",
    "re_prob": 0.25,
    "re_mode": "pixel",
    "interpolation": "bicubic",
}


def pil_images(height=375, width=500):
    return [as_pil(image) for image in photos(32, height, width)]


def with_masks():
    """Twenty boxes on a grid, each with a mask that fills it."""
    boxes = [[x, y, x + 120, y + 110] for x in range(0, 400, 90) for y in range(0, 300, 85)]
    masks = torch.zeros(len(boxes), 375, 500, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = 1
    target = {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(375, 500), dtype=torch.float32),
        "masks": tv_tensors.Mask(masks),
        "labels": torch.arange(len(boxes)),
    }
    return [(tv_tensors.Image(image), target) for image in usual(16)]


RECIPES = {
    "timm": (timm.data.create_transform(224, is_training=True, **TIMM), pil_images),
    "pil-trivial": (
        v1.Compose([
            v1.RandomResizedCrop(176), v1.RandomHorizontalFlip(),
            v1.TrivialAugmentWide(interpolation=BILINEAR), *V1_NORM, v1.RandomErasing(),
        ]),
        pil_images,
    ),
    "pil-affine": (
        v1.Compose([
            v1.Resize((224, 224)), v1.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10, BILINEAR), *V1_NORM,
        ]),
        pil_images,
    ),
    "masks": (
        v2.Compose([
            v2.ScaleJitter((1024, 1024)), v2.RandomCrop(1024, pad_if_needed=True), v2.RandomHorizontalFlip(),
            v2.SanitizeBoundingBoxes(), *NORM,
        ]),
        with_masks,
    ),
    "elastic": (v2.Compose([v2.ElasticTransform(), *NORM]), lambda: list(photos(8, 224, 224))),
}  # fmt: skip


def mirror(image):
    return image.flip(-1) if torch.is_tensor(image) else PIL.ImageOps.mirror(image)


def mixed_lists(api):
    """The worst that we know of: light steps, between lambdas that are as light."""
    flips = [api.RandomHorizontalFlip(), api.RandomVerticalFlip()]
    return {
        "flips": [mirror, flips[0], mirror, flips[1], mirror],
        "crop and pad": [api.Pad(4), mirror, api.RandomCrop(30), mirror, *flips],
        "tones": [mirror, api.RandomInvert(), mirror, api.RandomPosterize(4), mirror],
        "grey": [mirror, api.RandomGrayscale(), mirror],
        "resize": [mirror, api.Resize(64), mirror],
        "lambdas": [mirror] * 3,
    }


def over(compose, samples):
    return [compose(sample) for sample in samples]


def times_of(theirs, samples, rounds):
    """Microseconds per sample: theirs, and ours."""
    calls = {each: functools.partial(over, each, samples) for each in (theirs, dalivision.Compose(theirs))}
    return [seconds * 1e6 / len(samples) for seconds in race(calls, rounds).values()]


def print_recipe(name, rounds):
    theirs, make = RECIPES[name]
    samples = make()

    def images(compose, samples):
        return torch.stack([tree_leaves(result)[0] for result in over(compose, samples)])

    ours = dalivision.Compose(theirs, strict=True)
    verify(name, functools.partial(images, ours), functools.partial(images, theirs), samples)
    other, own = times_of(theirs, samples, rounds)
    print_row(name, f"{other:,.0f}", f"{own:,.0f}", f"{other / own:.1f}x")


def print_mixed(rounds):
    sizes = ((32, 32), (224, 224), (375, 500))
    print_row("List", *(f"{kind}, {w}x{h}" for kind in ("PIL", "tensor") for h, w in sizes), is_heading=True)
    for name in mixed_lists(v1):
        cases = [(v1, pil_images(*size)) for size in sizes] + [
            (v2, list(photos(32, *size))) for size in sizes
        ]
        pairs = [times_of(api.Compose(mixed_lists(api)[name]), samples, 4 * rounds) for api, samples in cases]
        print_row(name, *(f"{other / own:.2f}x" for other, own in pairs))


def main():
    args = parse_names(__doc__, [*RECIPES, "mixed", "no-avx2"], rounds=15)
    restart_keeping_memory()
    torch.set_num_threads(1)
    print(f"{machine()}. Microseconds per image at one thread.\n")
    if RECIPES.keys() & args.names:
        print_row("Recipe", "Theirs", "dalivision", "Speed-up", is_heading=True)
    for name in args.names:
        if name == "mixed":
            print("\nLists with lambdas: their time over ours.\n")
            print_mixed(args.rounds)
        elif name == "no-avx2":
            print("\nOur kernels without AVX2, against torchvision with it.\n", flush=True)
            command = [sys.executable, "-m", "bench.table", "train", "--quick", f"--rounds={args.rounds}"]
            subprocess.run(command, env=os.environ | WITHOUT_AVX2, check=True)
        else:
            print_recipe(name, args.rounds)


if __name__ == "__main__":
    main()
