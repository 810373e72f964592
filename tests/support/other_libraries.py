"""The catalogue's part for timm and open_clip, which stands apart since they are slow to import."""

import importlib.util

from timm.data import auto_augment, naflex_transforms, random_erasing, transforms

from tests.support.catalogue import Case

HAS_OPEN_CLIP = importlib.util.find_spec("open_clip") is not None


def _timm():
    yield Case(transforms.RandomResizedCropAndInterpolation((66, 80), interpolation="random"), "chain")
    yield Case(transforms.ResizeKeepRatio(70, 0.3, "random", 0.5, random_aspect_prob=0.5), "chain")
    yield Case(naflex_transforms.RandomResizedCropToSequence(8, 80), "chain")
    yield Case(naflex_transforms.ResizeToSequence(8, 80), "chain")
    yield Case(transforms.CenterCropOrPad((100, 80), fill=1), "exact")
    yield Case(transforms.RandomCropOrPad((100, 80), padding_mode="reflect"), "exact")
    yield Case(transforms.TrimBorder(5), "exact")
    yield Case(transforms.MaybeToTensor(), "exact")
    yield Case(transforms.MaybePILToTensor(), "exact")
    yield Case(auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1"), "exact")
    yield Case(auto_augment.auto_augment_transform("v0"), "exact")
    yield Case(auto_augment.augment_and_mix_transform("augmix-m5"), "exact")
    yield Case(random_erasing.RandomErasing(0, device="cpu"), "exact")


def _open_clip():
    from open_clip import transform

    yield Case(transform.ResizeKeepRatio(70, longest=1), "chain")
    yield Case(transform.CenterCropOrPad((100, 80), fill=1), "exact")
    yield Case(transform.color_jitter(0.4, 0.4, 0.4, p=0.8), "chain")
    yield Case(transform.gray_scale(0.8), "blend")
    yield from (Case(cls(), "exact") for name, cls in vars(transform).items() if name.startswith("Maybe"))


CASES = [*_timm(), *(_open_clip() if HAS_OPEN_CLIP else ())]
