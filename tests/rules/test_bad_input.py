"""What torchvision refuses we refuse alike, and what it accepts we accept."""

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import dalivision
from dalivision._base.versions import add_note
from tests.support import contract
from tests.support.catalogue import CASES
from tests.support.inputs import as_pil, noise, photo
from tests.support.oracle import (
    BUILTIN,
    EACH_LOWERING,
    LOWERINGS,
    ONE_LEVEL,
    assert_parity,
    attempt,
    both,
    error_of,
    image_pairs,
    limit_of,
)

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")

ODD_INPUTS = [
    *(
        noise(*shape)
        for shape in [(0, 3, 8, 9), (2, 0, 3, 8, 9), (3, 0, 9), (3, 8, 0), (0, 8, 9), (8, 9), (9,), ()]
    ),
    *(noise(*shape) for shape in [(3, 1, 1), (1, 1, 1), (3, 2, 1), (2, 70, 80), (4, 70, 80), (13, 70, 80)]),
    noise(3, 1, 1, dtype=torch.float32),
    noise(2, 1, 2, 1, 70, 80),
    *(
        noise(3, 70, 80, dtype=dtype)
        for dtype in (torch.bool, torch.int8, torch.int64, torch.float16, torch.float64)
    ),
    PIL.Image.new("RGB", (0, 4)),
    PIL.Image.new("RGB", (1, 1), (9, 99, 199)),
    np.zeros((8, 9), np.uint8),
    np.zeros((8, 9, 3), ">f4"),
    np.zeros((8, 9, 3), np.uint8)[::-1],
    np.zeros((2, 8, 9, 3), np.uint8),
    None,
    "photo.jpg",
]


def is_warp_of_halves(case, value):
    """torchvision's has a grid in half precision, so the contract names its float32 result."""
    warps = ("RandomRotation", "RandomAffine", "RandomPerspective", "ElasticTransform")
    return type(case.transform).__name__ in warps and getattr(value, "dtype", None) is torch.float16


@pytest.mark.parametrize("lowering", ["kernels", "builtin"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_odd_inputs(case, lowering):
    for value in ODD_INPUTS:
        try:
            pairs = image_pairs(*both([case.transform], value, lowering=lowering, seed=3, may_refuse=True))
            if lowering == "kernels" and pairs and is_warp_of_halves(case, value):
                exact = attempt(case.transform, [value.float()], 3).value
                pairs = [(pairs[0][0], exact.half().numpy())]
            if lowering == "builtin" and pairs and pairs[0][1].size:
                contract.check(case, value, lowering, 3, is_photo=False)
            for mine, other in pairs if lowering == "kernels" else ():
                limit = case.scale / 255 * 1.001 if other.dtype.kind == "f" else 1
                share = {"nearest warp": 0.02, "chain": 0.005}.get(case.kind, 0)
                assert (error_of(mine, other) > limit).sum() <= share * other.size
        except Exception as error:
            add_note(
                error, f"{case.transform} on {getattr(value, 'shape', value)} {getattr(value, 'dtype', '')}"
            )
            raise


def edited(transform, **attributes):
    vars(transform).update(attributes)
    return transform


@pytest.mark.parametrize("lowering", ["kernels", "builtin"])
@pytest.mark.parametrize("api", [v1, v2])
def test_odd_arguments(api, lowering):
    transforms = [
        *(api.Resize(size) for size in (0, -3, (0, 5), (4.0, 5.0), (np.int64(4), 5), [8])),
        api.Resize(20, max_size=10),
        api.Resize((8, 8), max_size=10),
        api.Resize(8, antialias=None),
        edited(api.Resize(8), interpolation="bilinear"),
        edited(api.Resize(8), interpolation=None),
        edited(api.Resize(8), size=None),
        edited(api.Resize(8), size=(1, 2, 3)),
        edited(api.RandomResizedCrop(8), size=12),
        edited(api.RandomResizedCrop(8), size=(0, 0)),
        api.RandomResizedCrop(8, scale=(2, 3), ratio=(3, 4)),
        api.RandomResizedCrop(8, scale=(2, 3), ratio=(0.1, 0.2)),
        *(api.CenterCrop(size) for size in (0, -2, (3.5, 2))),
        api.RandomCrop(0),
        *(
            api.Pad(p, padding_mode=m)
            for p in (-40, -20, -1, 0, 30, 31, 99)
            for m in ("constant", "reflect", "symmetric")
        ),
        *(api.Pad(1, fill=fill) for fill in (-1, 300, 0.7, (1, 2), (1,), [1, 2, 3], float("nan"), True)),
        api.Pad(1, fill=(1, 2, 3), padding_mode="edge"),
        api.FiveCrop(99),
        *(
            api.Normalize(mean, std)
            for mean, std in (([0], [0]), ([0, 0], [1, 1]), ([0], [1, 2, 3]), ([], []))
        ),
        api.Normalize(torch.tensor([0.1, 0.2, 0.3]), np.array([1, 2, 3])),
        api.Normalize(torch.zeros(3, 30, 40), torch.ones(3, 1, 1)),
        v1.Normalize(0.5, 2),
        api.GaussianBlur(61),
        api.GaussianBlur(1),
        api.Grayscale(2),
        *(api.RandomPosterize(bits, 1) for bits in (0, 8, 9, -1, 2.0)),
        *(api.RandomSolarize(threshold, 1) for threshold in (-1, 0, 1, 255, 256)),
        api.RandomAdjustSharpness(-1, 1),
        api.RandomErasing(1, value=(1, 2)),
        api.RandomErasing(1, scale=(0, 0)),
        api.RandomRotation(9, api.InterpolationMode.BICUBIC),
        api.RandomAffine(0, fill=(1, 2)),
        edited(api.RandomAffine(0), scale=(0, 0)),
        api.RandAugment(magnitude=99),
        api.RandAugment(2, 19.0),
        edited(api.GaussianBlur(3), kernel_size=(3, 3, 3)),
        edited(api.CenterCrop(3), size=(3, None)),
        edited(api.Pad(1), padding="1"),
        edited(api.RandomSolarize(1, 1), threshold=None),
        edited(api.RandomAdjustSharpness(1, 1), sharpness_factor="2"),
        edited(api.RandomRotation(9), center=(1,)),
        api.AugMix(interpolation=api.InterpolationMode.BICUBIC, chain_depth=9),
        api.ToPILImage("CMYK"),
        api.ToPILImage("HSV"),
        api.ConvertImageDtype(torch.int32),
        v2.UniformTemporalSubsample(0),
    ]
    for transform in transforms:
        for value in (photo(30, 40), photo(30, 40) / 255, as_pil(photo(30, 40))):
            try:
                for mine, other in image_pairs(*both([transform], value, lowering=lowering, may_refuse=True)):
                    error = error_of(mine, other)
                    if lowering == "builtin" and "Resize" in type(transform).__name__:
                        error = error[..., 1:-1, 1:-1]
                    assert error.max(initial=0) <= limit_of(
                        ONE_LEVEL if lowering == "kernels" else BUILTIN, other
                    )
            except Exception as error:
                add_note(error, f"{transform} on {type(value).__name__} {getattr(value, 'dtype', '')}")
                raise


@pytest.mark.parametrize("case", [case for case in CASES if case.kind != "chain"], ids=lambda case: case.name)
def test_nan_and_infinity_stay_where_they_are_in_torchvision(case):
    """Whether a spoilt value is NaN or infinite depends on the order of a sum, so that is left open."""
    image = photo() / 255
    image[0, 40, 50], image[1, 20, 90], image[2, 60, 60] = float("nan"), float("inf"), -float("inf")
    both([case.transform], image, lowering="builtin", seed=3, may_refuse=True)
    for mine, other in image_pairs(*both([case.transform], image, seed=3, may_refuse=True)):
        is_spoilt = ~np.isfinite(other)
        assert (~np.isfinite(mine) != is_spoilt).sum() <= 0.002 * other.size * (
            "resize" in case.kind or case.kind == "preset"
        )
        is_sound = ~is_spoilt & np.isfinite(mine)
        limit = 1e-4 * case.scale if other.dtype.kind == "f" else 0
        assert error_of(mine, other)[is_sound].max(initial=0) <= limit


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((1, 20_000), (1, 200)),
        ((20_000, 1), (200, 3)),
        ((1, 200), (2, 20_000)),
        ((3000, 2000), (30, 20)),
        ((5, 7), (500, 700)),
    ],
)
def test_strips_and_hundredfold_resizes(old, new, lowering):
    for value in (noise(3, *old), noise(1, *old, dtype=torch.float32), as_pil(noise(3, *old))):
        for mode in (Mode.BILINEAR, Mode.BICUBIC, Mode.NEAREST) if "builtin" not in lowering else ():
            assert_parity([v2.Resize(new, mode)], value, bound=ONE_LEVEL, lowering=lowering, strict=True)
        ((mine, other),) = image_pairs(*both([v2.Resize(new)], value, lowering=lowering, strict=True))
        assert error_of(mine, other)[:, 1:-1, 1:-1].max(initial=0) <= (
            1 / 255 if other.dtype.kind == "f" else 1
        )
    if 1 in old:
        for transform in (
            v2.RandomHorizontalFlip(1),
            v2.RandomRotation(3, Mode.BILINEAR),
            v2.ColorJitter(contrast=1),
        ):
            assert_parity([transform], noise(3, *old), bound=ONE_LEVEL, lowering=lowering)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize(
    "transform", [v2.Resize(10**6), v1.Pad(10**6), v2.CenterCrop(10**7), v2.Resize((2**40, 2**40))]
)
def test_an_absurd_size_is_an_error(transform, lowering):
    compose = dalivision.Compose([transform, v2.CenterCrop(4)], **LOWERINGS[lowering])
    with pytest.raises(RuntimeError, match="more than this process may use"):
        compose(photo())
    with pytest.raises(MemoryError, match="more than this process may use"):
        compose(as_pil(photo()))


@pytest.mark.parametrize("cls", [dalivision.Compose, dalivision.PipelineCHW])
@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("num_threads", 0, ValueError),
        ("num_threads", 10**6, ValueError),
        ("num_threads", 1.5, TypeError),
        ("num_threads", True, TypeError),
        ("batch_size", -1, ValueError),
        ("device", "tpu", ValueError),
        ("device", "meta", ValueError),
        ("device", "cuda:x", ValueError),
        ("device", 1.0, TypeError),
        ("operators", "fast", ValueError),
        ("strict", "no", TypeError),
        ("transforms", v2.Resize(8), TypeError),
        ("transforms", [v2.Resize(8), None], TypeError),
        ("transforms", [v2.RandomHorizontalFlip], TypeError),
    ],
)
def test_nonsense_options_are_refused_at_construction(cls, option, value, error):
    with pytest.raises(error, match=option):
        cls(**{"transforms": [v2.Resize(8)], option: value})


def test_a_gpu_that_is_not_there_is_one_plain_error():
    for device in (
        "cuda:99",
        *(["cuda", "gpu", torch.device("cuda")] if not torch.cuda.is_available() else []),
    ):
        with pytest.raises(RuntimeError, match=r"^device='cuda.*' was asked for, but torch finds"):
            dalivision.Compose([v2.Resize(8)], device=device)(photo())


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomRotation(50, Mode.BILINEAR),
        v1.RandomAffine(20, (0.1, 0.1), shear=9, interpolation=2),
        v2.RandomPerspective(p=1),
        *(v2.Resize((777, 3001), mode, antialias=on) for mode in (2, 3) for on in (True, False)),
    ],
)
def test_float_bounds_hold_in_large_images(transform):
    """There the last bit of a coordinate is more than the bound."""
    image = noise(1, 2160, 3840, dtype=torch.float32)
    assert_parity([transform], image, bound=ONE_LEVEL, strict=True)
