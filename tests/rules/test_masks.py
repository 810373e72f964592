"""Masks go through the kernels, and come out identical to torchvision's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import dalivision
from tests.support.inputs import as_pil, detection_sample, if_present, noise, photo
from tests.support.oracle import assert_parity, assert_same, attempt, both
from tests.support.strategies import resizes, seeds, sizes, windows

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")

DTYPES = [torch.bool, torch.uint8, torch.int64]
JITTER = [
    v2.ScaleJitter((100, 100), (0.3, 2)),
    v2.RandomCrop(100, pad_if_needed=True),
    v2.RandomHorizontalFlip(),
    v2.SanitizeBoundingBoxes(),
]
OTHERS = [
    v2.RandomRotation(90, expand=True, fill=1),
    v2.RandomRotation((90, 90), expand=True),
    v2.RandomAffine(20, shear=9, fill=255),
    v2.Pad(2, fill=-100),
    v2.Pad(2, fill=[1]),
    v2.RandomInvert(1),
    v2.ToImage(),
    *if_present("ConvertImageDtype"),
    v2.ToPureTensor(),
    v2.UniformTemporalSubsample(2),
    *(v2.ToDtype({tv_tensors.Mask: dtype, "others": None}) for dtype in (*DTYPES, torch.float32, None)),
]


def labels(shape, dtype, seed=0):
    """Some of the int64 are too large for the float32 that torchvision takes them through."""
    levels = noise(*shape, seed=seed)
    return tv_tensors.Mask(
        levels > 127 if dtype is torch.bool else levels.to(dtype) ** (1 + 3 * (dtype is torch.int64))
    )


geometry = (
    st.one_of(resizes(), windows())
    .map(lambda case: case.transform)
    .filter(lambda t: isinstance(t, v2.Transform))
)


@given(
    st.lists(geometry | st.sampled_from(OTHERS), min_size=1, max_size=4),
    st.sampled_from([(), (1,), (3,), (2, 2), (0,)]),
    sizes,
    st.sampled_from([*DTYPES, *DTYPES, torch.float32, torch.int32]),
    seeds,
)
def test_masks_are_identical(recipe, lead, size, dtype, seed):
    mask = labels((*lead, *size), dtype, seed)
    ours, theirs = both(recipe, as_pil(noise(1, *size)), mask, seed=seed, may_refuse=True)
    if theirs is not None:
        assert (type(ours[1]), ours[1].dtype) == (type(theirs[1]), theirs[1].dtype)
        assert torch.equal(ours[1], theirs[1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_detection_recipe_is_one_fused_run_for_the_masks(dtype, monkeypatch):
    image, target = detection_sample()
    target["masks"] = labels(target["masks"].shape, dtype)
    counts = {
        len(assert_parity(JITTER, image, target, seed=seed, strict=True)[1]["masks"]) for seed in range(40)
    }
    assert len(counts) > 1
    for name in ("resize_image", "pad_image", "crop_image", "horizontal_flip_image"):
        monkeypatch.setattr(v2.functional._geometry, name, None)
    plan = dalivision.Compose(JITTER).explain(image, target)
    assert [row.masks for row in plan.rows[:3]] == ["Masks run in the kernels."] * 3
    assert [run.startswith("masks, in fused kernels") for run in plan.runs] == [False, True]


@pytest.mark.parametrize(("dtype", "options"), [(torch.int32, {}), (torch.uint8, {"operators": "builtin"})])
def test_explain_says_when_masks_run_in_torchvision(dtype, options):
    compose = dalivision.Compose([v2.Resize(20)], strict=True, **options)
    sample = tv_tensors.Image(photo()), labels((97, 131), dtype)
    assert "Masks run in torchvision: " in " ".join(str(compose.explain(*sample)).split())
    assert torch.equal(compose(*sample)[1], v2.Resize(20)(sample[1]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_mask_is_converted_after_its_steps_as_before_them(dtype):
    for conversion in (v2.ToDtype(torch.float32), *if_present("ConvertImageDtype")):
        assert_parity(
            [v2.Pad(1), conversion], tv_tensors.Image(photo()), labels((97, 131), dtype), strict=True
        )


def test_sanitizing_keeps_a_map_of_labels_and_may_drop_every_mask():
    image, target = detection_sample()
    target["map"] = labels(image.shape[1:], torch.uint8)
    for min_size, count in ((1, 3), (500, 0)):
        recipe = [v2.Resize(60, Mode.NEAREST_EXACT), v2.SanitizeBoundingBoxes(min_size)]
        result = assert_parity(recipe, image, target, may_refuse=True)
        assert result is None or len(result[1]["masks"]) == count


def test_converting_the_mask_alone_leaves_the_images_run_whole():
    only_masks = {tv_tensors.Mask: torch.int64, "others": None}
    sample = tv_tensors.Image(photo()), labels((97, 131), torch.uint8, 0)
    recipe = [v2.Resize(32), v2.ToDtype(only_masks), v2.ToDtype(torch.float32, scale=True)]
    assert_parity(recipe, *sample, strict=True)
    assert " torchvision " not in str(dalivision.Compose(recipe).explain(*sample))
    with pytest.warns(UserWarning, match="no scaling will be done"):
        dalivision.Compose([v2.ToDtype(only_masks, scale=True)])(*sample)
    with pytest.raises(ValueError, match="No dtype was specified"):
        dalivision.Compose([v2.ToDtype({tv_tensors.Mask: torch.int64})])(*sample)


def test_masks_are_collated_and_are_safe_from_a_refilled_buffer():
    recipe = [v2.RandomResizedCrop(32), v2.ToDtype({tv_tensors.Mask: torch.int64, "others": None})]
    samples = [(tv_tensors.Image(photo()), labels((97, 131), torch.uint8, seed)) for seed in range(5)]

    def refilled():
        buffer = samples[0][1].clone()
        for image, mask in samples:
            buffer.copy_(mask)
            yield image, buffer

    expected = attempt(lambda: default_collate(list(map(v2.Compose(recipe), samples))), [], 0).value
    for given_samples in (samples, refilled()):
        assert_same(attempt(dalivision.Compose(recipe).batch, [given_samples], 0).value, expected)
