"""PIL's warps are identical, and the elastic warp keeps annotations in step."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

from tests.support.inputs import as_pil, detection_sample, noise, photo
from tests.support.oracle import ONE_LEVEL, assert_parity, both
from tests.support.strategies import apis, seeds, sizes

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")

MODES = [Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC]


@st.composite
def warps(draw):
    api, center = draw(apis), draw(st.sampled_from([None, None, (0, 0), (7.25, 30)]))
    options = {"interpolation": draw(st.sampled_from(MODES)), "fill": draw(st.sampled_from([0, 200, 7.9]))}
    degrees = draw(st.sampled_from([360, 360, *[(angle, angle) for angle in (0, 45, 90, 180, 270, -90)]]))
    scale, shear = draw(st.sampled_from([None, (0.05, 8), (0.5, 0.5)])), draw(st.sampled_from([None, 60]))
    transforms = [
        api.RandomRotation(degrees, expand=draw(st.booleans()), center=center, **options),
        api.RandomAffine(degrees, (0.5, 0.5), scale, shear, center=center, **options),
        api.RandomPerspective(draw(st.floats(0, 0.9)), 1, **options),
    ]
    return draw(st.sampled_from(transforms))


@given(warps(), st.sampled_from([1, 3]), sizes, seeds)
def test_pil_warps_are_identical(transform, channels, size, seed):
    assert_parity(
        [transform], as_pil(noise(channels, *size, seed=seed)), seed=seed, strict=True, may_refuse=True
    )


@pytest.mark.parametrize("mode", MODES)
def test_pil_warps_beyond_the_reach_of_fixed_point(mode):
    assert_parity([v2.RandomRotation(0.01, mode)], as_pil(noise(1, 9, 40_000)), strict=True)


@pytest.mark.parametrize("api", [v1, v2])
@pytest.mark.parametrize("name", ["AutoAugment", "RandAugment", "TrivialAugmentWide"])
def test_policies_on_pil_images_are_identical(api, name):
    for seed in range(60):
        policy = getattr(api, name)(interpolation=MODES[seed % 3], fill=seed)
        assert_parity([policy], as_pil(photo(index=seed)), seed=seed, strict=True)


def test_aug_mix_does_not_magnify_an_error():
    policy, image = v1.AugMix(severity=10, mixture_width=2, chain_depth=2, fill=(128,)), as_pil(photo()[:1])
    for seed in range(500):
        assert_parity([policy], image, bound=ONE_LEVEL, seed=seed, strict=True)


def test_elastic_keeps_boxes_identical_and_masks_within_ties():
    padded = [v2.Pad(1), v2.ElasticTransform()]  # older torchvision refuses a box that touches the edge
    assert_parity(padded, *detection_sample(), bound=ONE_LEVEL, strict=True)
    mask = tv_tensors.Mask(photo(300, 400)[0].long() // 32 * 25)
    (_, ours), (_, theirs) = both(
        [v2.ElasticTransform(200)], tv_tensors.Image(photo(300, 400)), mask, strict=True
    )
    assert (ours != theirs).sum() <= 3 < (theirs != mask).sum()
    assert torch.equal(ours.unique(), theirs.unique())


@pytest.mark.parametrize("side", [768, 1500])
def test_elastic_on_large_floats(side):
    assert_parity(
        [v2.ElasticTransform(sigma=2)], noise(1, 40, side, dtype=torch.float32), bound=ONE_LEVEL, strict=True
    )
