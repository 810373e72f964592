"""What the transforms that are left to torchvision cost, beside the part that no kernel could spare."""

import functools

import torch
from torchvision import tv_tensors
from torchvision.transforms import _presets, v2

from tests.support.inputs import photos

from .timing import machine, print_row, race, restart_keeping_memory, rounds_option


def cases():
    """Each has a call, the name of its unavoidable part, and that part."""
    batch, labels = photos(32, 224, 224) / 255, torch.arange(32) % 10
    image, small, matrix = batch[0], photos(32, 32, 32) / 255, torch.rand(3072, 3072)
    boxes = tv_tensors.BoundingBoxes(torch.rand(20, 4) * 99, format="XYWH", canvas_size=(224, 224))
    copy = "one copy of the pixels"
    return {
        "GaussianNoise": (v2.GaussianNoise(), [image], "torch's noise", lambda: torch.randn_like(image)),
        "LinearTransformation": (
            v2.LinearTransformation(matrix, matrix[0]), [small],
            "the product", lambda: small.flatten(1) @ matrix,
        ),
        "MixUp": (v2.MixUp(num_classes=10), [batch, labels], copy, batch.clone),
        "CutMix": (v2.CutMix(num_classes=10), [batch, labels], copy, batch.clone),
        "OpticalFlow": (_presets.OpticalFlow(), [image, image], copy, batch[:2].clone),
        "SanitizeBoundingBoxes": (v2.SanitizeBoundingBoxes(labels_getter=None), [boxes], "none", None),
        "ClampBoundingBoxes": (v2.ClampBoundingBoxes(), [boxes], "none", None),
    }  # fmt: skip


def main():
    rounds = rounds_option(__doc__, 15)
    restart_keeping_memory()
    torch.set_num_threads(1)
    print(f"{machine()}.\n")
    print_row("Transform", "Milliseconds", "What cannot be spared", "Its share", is_heading=True)
    for name, (transform, inputs, part, run_part) in cases().items():
        seconds = race({"all": functools.partial(transform, *inputs), "part": run_part or tuple}, rounds)
        share = f"{seconds['part'] / seconds['all']:.0%}" if run_part else ""
        print_row(name, f"{seconds['all'] * 1e3:.2f}", part, share)


if __name__ == "__main__":
    main()
