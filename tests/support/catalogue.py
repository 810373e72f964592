"""Each translated transform, in the variants that are held to the parity contract."""

import warnings
from typing import NamedTuple

import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import _presets, v2

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Case(NamedTuple):
    """`kind` names the row of the contract that applies. `scale` is by how much floats are magnified."""

    transform: object
    kind: str
    scale: float = 1

    @property
    def name(self):
        module = type(self.transform).__module__
        api = module.split(".")[0] if not module.startswith("torch") else "v2" if ".v2." in module else "v1"
        return f"{api}.{type(self.transform).__name__}"


def _each(kind, name, *args, only=(v1, v2), scale_by=1, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # v2.ToTensor is deprecated
        return [
            Case(getattr(api, name)(*args, **kwargs), kind, scale_by) for api in only if hasattr(api, name)
        ]


def _containers():
    for api in (v1, v2):
        members = [api.RandomHorizontalFlip(), api.RandomCrop((60, 50)), api.Pad(3)]
        for container in (api.Compose, api.RandomApply, api.RandomChoice, api.RandomOrder):
            yield Case(container(members), "exact")
        yield Case(api.RandomChoice(members, p=[1, 5, 2]), "exact")
        yield Case(torch.nn.Sequential(*members), "exact")


RESIZE_KINDS = {
    Mode.NEAREST: "nearest resize",
    Mode.NEAREST_EXACT: "nearest resize",
    Mode.BILINEAR: "bilinear resize",
    Mode.BICUBIC: "cubic resize",
    Mode.LANCZOS: "cubic resize",
}


def _resizes():
    for mode, kind in RESIZE_KINDS.items():
        for antialias in (True, False) if mode in (Mode.BILINEAR, Mode.BICUBIC) else (True,):
            options = {"interpolation": mode, "antialias": antialias}
            yield from _each(kind, "Resize", (64, 70), **options)
            yield from _each(kind, "Resize", 150, max_size=180, **options)
            yield from _each(kind, "RandomResizedCrop", (66, 80), **options)
    for mode in (Mode.BOX, Mode.HAMMING):  # which only PIL images have
        yield from _each("exact", "Resize", (64, 170), interpolation=mode)
        yield from _each("exact", "RandomResizedCrop", (30, 41), interpolation=mode)
    yield from _each("bilinear resize", "Resize", (9, 200))
    yield from _each("bilinear resize", "Resize", None, max_size=50, only=[v2])
    yield from _each("nearest resize", "Resize", 40, interpolation=0)
    yield from _each("bilinear resize", "Resize", 40, interpolation=2)
    yield from _each("cubic resize", "RandomResizedCrop", 64, interpolation=3)
    yield from _each("bilinear resize", "RandomResize", 30, 120)
    yield from _each("bilinear resize", "RandomShortestSize", [40, 60, 110], max_size=120)
    yield from _each("bilinear resize", "ScaleJitter", (90, 100))


def _warps():
    for mode, kind in ((Mode.NEAREST, "nearest warp"), (Mode.BILINEAR, "blend")):
        yield from _each(kind, "RandomRotation", 180, interpolation=mode)
        yield from _each(kind, "RandomRotation", 60, interpolation=mode, expand=True, fill=1)
        yield from _each(kind, "RandomRotation", 60, interpolation=mode, center=(20, 45), fill=[1, 0, 0.5])
        yield from _each(
            kind, "RandomAffine", 30, (0.1, 0.3), (0.6, 1.5), (-9, 9, -20, 20), interpolation=mode
        )
        yield from _each(kind, "RandomAffine", 10, interpolation=mode, fill=None, center=(3, 50))
        yield from _each(kind, "RandomPerspective", 0.6, p=0.9, interpolation=mode, fill=1)
    yield from _each("blend", "RandomAffine", 30, shear=9, interpolation=Mode.BICUBIC, fill=1)
    yield from _each("blend", "ElasticTransform", 80.0, 3.0, fill=1)
    yield from _each("blend", "ElasticTransform", (9.0, 40.0), (1.0, 2.5))
    for angle in (0, 90, 180, -90):
        yield from _each("nearest warp", "RandomRotation", (angle, angle), expand=True)


CASES = [
    *_each("exact", "CenterCrop", (40, 51)),
    *_each("exact", "CenterCrop", (100, 80)),
    *_each("exact", "RandomCrop", (40, 51)),
    *_each("exact", "RandomCrop", (64, 70), padding=(4, 7), fill=1),
    *_each("exact", "RandomCrop", (100, 140), pad_if_needed=True, padding_mode="reflect"),
    *_each("exact", "Pad", (1, 2, 3, 4), fill=1),
    *_each("exact", "Pad", (5, -9), fill=(1, 0, 1)),
    *_each("exact", "Pad", (6, 2, 0, 9), padding_mode="edge"),
    *_each("exact", "Pad", (6, 2, 0, 9), padding_mode="reflect"),
    *_each("exact", "Pad", (6, 2, 0, 9), padding_mode="symmetric"),
    *_each("exact", "RandomZoomOut", fill=1, side_range=(1, 2), p=0.8),
    *_each("exact", "RandomHorizontalFlip", 0.7),
    *_each("exact", "RandomVerticalFlip", 0.7),
    *_each("exact", "FiveCrop", (30, 41)),
    *_each("exact", "TenCrop", (30, 41)),
    *_each("exact", "TenCrop", 32, vertical_flip=True),
    *_each("exact", "UniformTemporalSubsample", 3),
    *_each("exact", "RandomErasing", 0.9),
    *_each("exact", "RandomErasing", 0.9, value=(1, 0.5, 0)),
    *_each("exact", "RandomErasing", 0.9, value="random"),
    *_each("exact", "RandomErasing", 1, scale=(0.99, 1), ratio=(9, 9)),
    *_each("exact", "ToTensor"),
    *_each("exact", "PILToTensor"),
    *_each("exact", "ToImage"),
    *_each("exact", "ToPILImage"),
    *_each("exact", "ToPureTensor"),
    *_each("exact", "Identity"),
    *[
        case
        for dtype in (torch.uint8, torch.float32, torch.float16, torch.bfloat16, torch.float64)
        for case in (
            *_each("exact", "ConvertImageDtype", dtype),
            *_each("exact", "ToDtype", dtype, scale=True),
        )
    ],
    *_each("exact", "ToDtype", torch.float32),
    *_each("exact", "Normalize", MEAN, STD, scale_by=1 / min(STD)),
    *_each("exact", "Normalize", [0.5], [0.25], scale_by=4),
    *_each("exact", "RGB"),
    *_each("exact", "RandomChannelPermutation"),
    *_each("exact", "RandomInvert", 0.8),
    *_each("exact", "RandomPosterize", 3, 0.8),
    *_each("exact", "RandomSolarize", 0.6, 0.8),
    *_each("exact", "RandomSolarize", 120, 0.8),
    *_each("exact", "RandomAutocontrast", 0.8),
    *_each("exact", "RandomEqualize", 0.8),
    *_each("exact", "JPEG", (5, 95)),
    *_each("exact", "ColorJitter", brightness=0.8),
    *_each("blend", "ColorJitter", contrast=0.8),
    *_each("blend", "ColorJitter", saturation=0.8),
    *_each("blend", "ColorJitter", hue=0.5),
    *_each("chain", "ColorJitter", 0.4, 0.4, 0.4, 0.1),
    *_each("chain", "RandomPhotometricDistort", p=0.7),
    *_each("blend", "Grayscale"),
    *_each("blend", "Grayscale", 3),
    *_each("blend", "RandomGrayscale", 0.8),
    *_each("blend", "RandomAdjustSharpness", 0.3, 0.8),
    *_each("blend", "RandomAdjustSharpness", 2, 0.8),
    *_each("blend", "GaussianBlur", (3, 9), (0.5, 3)),
    *_each("blend", "GaussianBlur", 23),
    *_resizes(),
    *_warps(),
    *_containers(),
    *_each("chain", "AutoAugment"),
    *_each("chain", "AutoAugment", v1.AutoAugmentPolicy.SVHN, interpolation=Mode.BILINEAR, fill=1),
    *_each("chain", "RandAugment", interpolation=Mode.BILINEAR),
    *_each("chain", "TrivialAugmentWide"),
    *_each("chain", "AugMix"),
    *_each("chain", "AugMix", 7, mixture_width=2, chain_depth=2, all_ops=False),
    Case(_presets.ImageClassification(crop_size=64, resize_size=72), "preset", 1 / min(STD)),
    Case(_presets.VideoClassification(crop_size=(40, 50), resize_size=(48, 60)), "preset", 1 / 0.2169),
    Case(_presets.SemanticSegmentation(resize_size=64), "preset", 1 / min(STD)),
    Case(_presets.ObjectDetection(), "exact"),
]
