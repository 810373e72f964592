"""The nearest recipes in other libraries. They do not give torchvision's pixels, and are only timed.

albumentations' resize does not antialias, so it does less work.
"""

import os

import numpy as np
import torch
from torchvision.io import decode_jpeg

from .workloads import MEAN, STD


def albumentations(name, batch, threads):
    if name not in ("eval", "train", "jpeg", "simclr", "cifar"):
        return None
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as a
    import cv2

    cv2.setNumThreads(threads)
    crop = [a.RandomResizedCrop((224, 224)), a.HorizontalFlip()]
    recipe = {
        "eval": [a.SmallestMaxSize(256), a.CenterCrop(224, 224)],
        "train": crop,
        "jpeg": crop,
        "simclr": [
            *crop,
            a.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8),
            a.ToGray(p=0.2),
            a.GaussianBlur((23, 23), (0.1, 2.0), p=0.5),
        ],
        "cifar": [a.Pad(4), a.RandomCrop(32, 32), a.HorizontalFlip()],
    }[name]
    compose = a.Compose([*recipe, a.Normalize(MEAN, STD), a.ToTensorV2()], seed=0)
    if name == "jpeg":
        files = [file.numpy() for file in batch]
        return lambda: torch.stack(
            [compose(image=cv2.imdecode(f, cv2.IMREAD_COLOR_RGB))["image"] for f in files]
        )
    images = [np.ascontiguousarray(image.permute(1, 2, 0).numpy()) for image in batch]
    return lambda: torch.stack([compose(image=image)["image"] for image in images])


def kornia(name, batch, device):
    import kornia.augmentation as k
    from kornia.augmentation.auto import RandAugment

    crop = [k.RandomResizedCrop((224, 224)), k.RandomHorizontalFlip()]
    recipe = {
        "eval": [k.Resize(256, antialias=True), k.CenterCrop(224)],
        "train": crop,
        "jpeg": crop,
        "simclr": [
            *crop,
            k.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8),
            k.RandomGrayscale(p=0.2),
            k.RandomGaussianBlur(23, (0.1, 2.0), p=0.5),
        ],
        "randaugment": [*crop, RandAugment(2, 9)],
        "cifar": [k.RandomCrop((32, 32), 4), k.RandomHorizontalFlip()],
    }.get(name)
    if recipe is None:
        return None
    modules = torch.nn.Sequential(*recipe, k.Normalize(MEAN, STD)).to(device)

    @torch.no_grad()
    def run():
        images = torch.stack(decode_jpeg(batch, device=device)) if name == "jpeg" else batch
        return modules(images / 255)

    return run
