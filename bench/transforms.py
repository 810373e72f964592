"""Times each native transform on its own against torchvision's, on a batch of 32 at one thread."""

import argparse
import functools

import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import _presets, v2

import dalivision
from tests.support.inputs import photos

from .timing import machine, print_row, race, restart_keeping_memory
from .workloads import MEAN, STD

HEAVY = {
    "ColorJitter": v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "GaussianBlur(23)": v2.GaussianBlur(23),
    "GaussianBlur(5)": v2.GaussianBlur(5),
    "RandomRotation, nearest": v2.RandomRotation(30),
    "RandomRotation, bilinear": v2.RandomRotation(30, Mode.BILINEAR),
    "RandomAffine, nearest": v2.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10),
    "RandomAffine, bilinear": v2.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10, Mode.BILINEAR),
    "RandomPerspective": v2.RandomPerspective(p=1),
}
OTHERS = {
    "Resize, bilinear": v2.Resize(160),
    "Resize, bicubic": v2.Resize(160, Mode.BICUBIC),
    "Resize, Lanczos": v2.Resize(160, Mode.LANCZOS),
    "Resize, nearest": v2.Resize(160, Mode.NEAREST),
    "Resize, no antialias": v2.Resize(160, antialias=False),
    "RandomResizedCrop": v2.RandomResizedCrop(224),
    "RandomResize": v2.RandomResize(160, 320),
    "RandomShortestSize": v2.RandomShortestSize([160, 320]),
    "ScaleJitter": v2.ScaleJitter((256, 256)),
    "CenterCrop": v2.CenterCrop(160),
    "RandomCrop": v2.RandomCrop(160, 4),
    "Pad": v2.Pad(8),
    "Pad, reflect": v2.Pad(8, padding_mode="reflect"),
    "RandomZoomOut": v2.RandomZoomOut(side_range=(1, 2), p=1),
    "RandomIoUCrop": v2.RandomIoUCrop(),
    "FiveCrop": v2.FiveCrop(160),
    "TenCrop": v2.TenCrop(160),
    "RandomHorizontalFlip": v2.RandomHorizontalFlip(1),
    "RandomVerticalFlip": v2.RandomVerticalFlip(1),
    "UniformTemporalSubsample": v2.UniformTemporalSubsample(8),
    "RandomErasing": v2.RandomErasing(1),
    "ToDtype": v2.ToDtype(torch.float32, scale=True),
    "ToDtype, float16": v2.ToDtype(torch.float16, scale=True),
    "Normalize": v2.Normalize(MEAN, STD),
    "RandomPhotometricDistort": v2.RandomPhotometricDistort(p=1),
    "Grayscale": v2.Grayscale(),
    "RandomGrayscale": v2.RandomGrayscale(1),
    "RGB": v2.RGB(),
    "RandomChannelPermutation": v2.RandomChannelPermutation(),
    "RandomInvert": v2.RandomInvert(1),
    "RandomPosterize": v2.RandomPosterize(4, 1),
    "RandomSolarize": v2.RandomSolarize(128, 1),
    "RandomAutocontrast": v2.RandomAutocontrast(1),
    "RandomEqualize": v2.RandomEqualize(1),
    "RandomAdjustSharpness": v2.RandomAdjustSharpness(2, 1),
    "JPEG": v2.JPEG(50),
    "AutoAugment": v2.AutoAugment(),
    "RandAugment": v2.RandAugment(),
    "TrivialAugmentWide": v2.TrivialAugmentWide(),
    "AugMix": v2.AugMix(),
    "ImageClassification preset": _presets.ImageClassification(crop_size=224),
}


def input_for(name, batch):
    if name == "RandomIoUCrop":
        return batch, tv_tensors.BoundingBoxes(
            [[20, 20, 200, 200]], format="XYXY", canvas_size=batch.shape[-2:]
        )
    return batch / 255 if name == "Normalize" else batch[:, :1].contiguous() if name == "RGB" else batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the transforms whose names have one of these")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    restart_keeping_memory()
    torch.set_num_threads(1)
    batches = [photos(32, 224, 224), photos(32, 375, 500)]
    print(f"{machine()}. Milliseconds for 32 contiguous images.\n")
    print_row(
        "Transform",
        "224x224: torchvision",
        "ours",
        "Speed-up",
        "500x375: torchvision",
        "ours",
        "Speed-up",
        is_heading=True,
    )
    for name, transform in (HEAVY | OTHERS).items():
        if args.words and not any(word in name for word in args.words):
            continue
        cells = []
        for batch in batches:
            calls = {"theirs": v2.Compose([transform]), "ours": dalivision.Compose([transform], strict=True)}
            value = input_for(name, batch)
            theirs, ours = race(
                {k: functools.partial(call, value) for k, call in calls.items()}, args.rounds
            ).values()
            cells += [f"{theirs * 1e3:.2f}", f"{ours * 1e3:.2f}", f"{theirs / ours:.1f}x"]
        print_row(name, *cells)


if __name__ == "__main__":
    main()
