"""The nearest recipes in other libraries. They do not give torchvision's pixels, and are only timed.

albumentations' resize does not antialias, so it does less work.
"""

import os

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug import rand_augment
from nvidia.dali.plugin.pytorch import DALIGenericIterator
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

    mode = {"cropping_mode": "slice" if device == "cpu" else "resample"}  # the faster on each
    crop = [k.RandomResizedCrop((224, 224), **mode), k.RandomHorizontalFlip()]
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
        "cifar": [k.RandomCrop((32, 32), 4, **mode), k.RandomHorizontalFlip()],
    }.get(name)
    if recipe is None:
        return None
    modules = torch.nn.Sequential(*recipe, k.Normalize(MEAN, STD)).to(device)

    @torch.no_grad()
    def run():
        images = torch.stack(decode_jpeg(batch, device=device)) if name == "jpeg" else batch
        return modules(images / 255)

    return run


def _dali_steps(name, images):
    """What follows the first crop, in DALI's own operators and draws."""

    def drawn(low, high):
        return fn.random.uniform(range=(low, high))

    if name == "simclr":
        factors = {each: drawn(0.2, 1.8) for each in ("brightness", "contrast", "saturation")}
        images = fn.color_twist(images, hue=drawn(-72, 72), **factors)
        images = fn.hsv(images, saturation=1.0 * fn.random.coin_flip(probability=0.8))
        if fn.random.coin_flip():
            images = fn.gaussian_blur(images, window_size=23, sigma=drawn(0.1, 2))
    if name == "randaugment":
        images = rand_augment.rand_augment(
            images, n=2, m=9, shape=(224, 224), interp_type=types.INTERP_LINEAR
        )
    window = {"crop": (224, 224)} if name == "eval" else {"mirror": fn.random.coin_flip()}
    return fn.crop_mirror_normalize(
        images, mean=[255 * x for x in MEAN], std=[255 * x for x in STD], **window
    )


def _dali_decoded(files, gpu):
    images = fn.decoders.image_random_crop(
        files, device="cpu" if gpu is None else "mixed", random_area=[0.08, 1]
    )
    return fn.resize(images, size=[224, 224])


def dali(name, batch, device, threads):
    """A pipeline as DALI's manual would have it written. It prefetches, so a call overlaps with the next."""
    gpu = torch.device(device).index
    if name == "jpeg":
        data = [file.numpy() for file in batch]
    else:
        data = batch.permute(0, 2, 3, 1).contiguous()
        data = data if data.is_cuda else (data if gpu is None else data.pin_memory()).numpy()

    @pipeline_def(batch_size=len(batch), num_threads=threads, device_id=gpu, enable_conditionals=True)
    def graph():
        if name == "jpeg":
            return _dali_steps(name, _dali_decoded(fn.external_source(lambda: data, no_copy=True), gpu))
        place = "gpu" if torch.is_tensor(data) else "cpu"
        images = fn.external_source(lambda: data, layout="HWC", device=place, no_copy=True)
        images = images if gpu is None else images.gpu()
        if name == "eval":
            images = fn.resize(images, resize_shorter=256)
        elif name == "cifar":
            corner = fn.random.uniform(values=list(range(-4, 5)), shape=2, dtype=types.INT32)
            images = fn.slice(images, start=corner, shape=[32, 32], axes=[0, 1], out_of_bounds_policy="pad")
        else:
            images = fn.random_resized_crop(images, size=224)
        return _dali_steps(name, images)

    return graph().run


class _Pairs(DALIGenericIterator):
    def __next__(self):
        (batch,) = super().__next__()
        return batch["images"], batch["labels"]


def dali_loader(root, batch_size, device, threads):
    """The train recipe over a folder, with DALI's own reader."""
    gpu = torch.device(device).index

    @pipeline_def(batch_size=batch_size, num_threads=threads, device_id=gpu)
    def graph():
        files, labels = fn.readers.file(file_root=str(root), random_shuffle=True, name="files")
        return _dali_steps("train", _dali_decoded(files, gpu)), labels

    return _Pairs(graph(), ["images", "labels"], reader_name="files", auto_reset=True)
