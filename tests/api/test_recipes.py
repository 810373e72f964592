"""Whole recipes that people train with, under the same seed as torchvision."""

import random

import numpy as np
import PIL.ImageFilter
import PIL.ImageOps
import pytest
import timm.data
import torch
from torchvision import models, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import dalivision
from dalivision._base.versions import TENSORS_HAVE_LANCZOS
from tests.support.catalogue import MEAN, STD
from tests.support.inputs import as_pil, detection_sample, photo, photos
from tests.support.oracle import (
    EACH_BUILTIN,
    EACH_KERNELS,
    LOWERINGS,
    assert_same,
    attempt,
    both,
    error_of,
    image_pairs,
)

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")

NORM = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CROP = [v2.RandomResizedCrop(176), v2.RandomHorizontalFlip()]
MASK_FILL = {tv_tensors.Mask: 255, "others": 0}


def usual(seed):
    return (photo(250, 333, seed),)


def clip(seed):
    return (tv_tensors.Video(photos(6, 120, 160)),)


def with_boxes(seed):
    return detection_sample(tv_tensors.Image(photo(240, 320, seed)))


def with_mask(seed):
    return tv_tensors.Image(photo(240, 320, seed)), tv_tensors.Mask(photo(240, 320, seed)[0] // 64)


def classification(*policy):
    return [*CROP, *policy, *NORM, v2.RandomErasing(0.5), v2.ToPureTensor()], usual


DETECTION_END = [
    v2.RandomHorizontalFlip(),
    *NORM,
    v2.ConvertBoundingBoxFormat("XYXY"),
    v2.SanitizeBoundingBoxes(),
]
RECIPES = {
    "classification": classification(),
    "classification, RandAugment": classification(v2.RandAugment(interpolation=Mode.BILINEAR)),
    "classification, TrivialAugment": classification(v2.TrivialAugmentWide(interpolation=Mode.BILINEAR)),
    "classification, AugMix": classification(v2.AugMix(interpolation=Mode.BILINEAR)),
    "classification, AutoAugment": classification(v2.AutoAugment(interpolation=Mode.BILINEAR)),
    "evaluation": ([v2.Resize(232), v2.CenterCrop(224), *NORM], usual),
    "video": (
        [NORM[0], v2.Resize((128, 171), antialias=False), v2.RandomHorizontalFlip(), NORM[1],
         v2.RandomCrop(112)],
        clip,
    ),
    "SSD": (
        [
            v2.RandomPhotometricDistort(),
            v2.RandomZoomOut(fill={tv_tensors.Image: (123, 117, 104), "others": 0}),
            v2.RandomIoUCrop(),
            *DETECTION_END,
        ],
        with_boxes,
    ),
    "large-scale jitter": (
        [v2.ScaleJitter((320, 320)), v2.RandomCrop(320, pad_if_needed=True, fill=MASK_FILL), *DETECTION_END],
        with_boxes,
    ),
    "segmentation": (
        [v2.RandomResize(130, 520), v2.RandomHorizontalFlip(),
         v2.RandomCrop(240, pad_if_needed=True, fill=MASK_FILL),
         v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True), NORM[1]],
        with_mask,
    ),
    "SimCLR": (
        [*CROP, v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8), v2.RandomGrayscale(0.2),
         v2.RandomApply([v2.GaussianBlur(23)]), *NORM],
        usual,
    ),
    "CIFAR": ([v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), *NORM], lambda seed: (photo(32, 32, seed),)),
    "diffusion": (
        [v2.Resize(256, Mode.LANCZOS if TENSORS_HAVE_LANCZOS else Mode.BICUBIC),
         v2.RandomCrop(256), v2.RandomHorizontalFlip(), NORM[0],
         v2.Normalize([0.5], [0.5])],
        usual,
    ),
}  # fmt: skip


def levels_apart(ours, theirs):
    """An upper bound on the difference in levels, since no recipe here has a std above 0.5."""
    pairs = image_pairs(ours, theirs)
    std = np.array(STD).reshape(3, 1, 1)
    return np.concatenate([(error_of(mine, other) * std * 255).ravel() for mine, other in pairs])


@pytest.mark.parametrize("lowering", EACH_KERNELS)
@pytest.mark.parametrize("name", RECIPES)
def test_recipe_is_native_and_matches(name, lowering):
    recipe, make = RECIPES[name]
    apart = v2.Compose([dalivision.Compose([transform], **LOWERINGS[lowering]) for transform in recipe])
    for seed in range(12):
        ours, theirs = both(recipe, *make(seed), seed=seed, lowering=lowering, strict=True)
        levels = levels_apart(ours, theirs) * (0.5 / min(STD) if name == "diffusion" else 1)
        assert (levels <= 1.001).mean() >= 0.995
        assert_same(ours, attempt(apart, make(seed), seed).value)


@pytest.mark.parametrize("lowering", EACH_BUILTIN)
@pytest.mark.parametrize("name", RECIPES)
def test_recipe_matches_with_dalis_operators(name, lowering):
    recipe, make = RECIPES[name]
    results = [both(recipe, *make(seed), seed=seed, lowering=lowering, strict=True) for seed in range(6)]
    levels = np.concatenate([levels_apart(*pair) for pair in results])
    assert levels.mean() < 0.5
    for bound, share in ((1, 0.9), (2, 0.98), (8, 0.995), (32, 0.9998)):
        assert (levels <= bound + 0.001).mean() >= share
    # A resize differs by up to 16 levels in its outermost ring. Only a policy's thresholds magnify that.
    assert levels.max() <= 16 or "Augment" in name


class PilBlur:
    def __init__(self, p):
        self.p = p

    def __call__(self, image):
        is_on = random.random() <= self.p
        return image.filter(PIL.ImageFilter.GaussianBlur(random.uniform(0.1, 2))) if is_on else image


def multi_crop(compose):
    """DINO's views: two global and several local, built from shared, nested Compose objects."""
    jitter = compose(
        [
            v1.RandomHorizontalFlip(),
            v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            v1.RandomGrayscale(0.2),
        ]
    )
    finish = compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])

    def view(size, scale, *effects):
        return compose(
            [v1.RandomResizedCrop(size, scale, interpolation=Mode.BICUBIC), jitter, *effects, finish]
        )

    solarize = v1.Lambda(lambda image: PIL.ImageOps.solarize(image) if random.random() < 0.2 else image)
    views = [view(224, (0.4, 1), PilBlur(1)), view(224, (0.4, 1), PilBlur(0.1), solarize)]
    views += [view(96, (0.05, 0.4), PilBlur(0.5))] * 4
    return lambda image: [each(image) for each in views]


def clip_preprocessing(compose):
    resize = [v1.Resize(224, Mode.BICUBIC), v1.CenterCrop(224)]
    return compose([*resize, lambda image: image.convert("RGB"), v1.ToTensor(), v1.Normalize(MEAN, STD)])


@pytest.mark.parametrize(
    "build",
    [
        multi_crop,
        clip_preprocessing,
        lambda compose: compose([models.ResNet50_Weights.DEFAULT.transforms()]),
        lambda compose: compose([models.ViT_B_16_Weights.IMAGENET1K_SWAG_E2E_V1.transforms()]),
        lambda compose: compose([models.segmentation.FCN_ResNet50_Weights.DEFAULT.transforms()]),
        lambda compose: compose([models.detection.SSD300_VGG16_Weights.DEFAULT.transforms()]),
    ],
)
def test_pil_recipes_of_other_projects_are_identical(build):
    for seed in range(8):
        image = as_pil(photo(250, 333, seed)).convert(
            "RGBA" if build is clip_preprocessing and seed % 2 else "RGB"
        )
        outcomes = [attempt(build(compose), [image], seed) for compose in (dalivision.Compose, v1.Compose)]
        assert outcomes[0].state == outcomes[1].state != ()
        assert_same(outcomes[0].value, outcomes[1].value)


def test_a_pretrained_model_gives_the_same_classes():
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except (OSError, RuntimeError) as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    recipe = timm.data.create_transform(**timm.data.resolve_model_data_config(model)).transforms
    images = [as_pil(photo(375, 500, index)) for index in range(4)]
    with torch.inference_mode():
        ours = model(dalivision.Compose(recipe).batch(images)).topk(5).indices
        theirs = model(torch.stack([v1.Compose(recipe)(image) for image in images])).topk(5).indices
    assert torch.equal(ours, theirs)
    assert 967 in ours[0]  # the first photo is of an espresso
