"""A PIL result has the `info` that torchvision and Pillow give it."""

import io

import PIL.Image
import PIL.ImageOps
import pytest
from torch.utils._pytree import tree_leaves
from torchvision import transforms as v1
from torchvision.transforms import v2

from dalivision import Compose
from tests.support import other_libraries
from tests.support.catalogue import CASES
from tests.support.inputs import as_pil, noise
from tests.support.oracle import attempt


def tagged(channels, number=0):
    image = as_pil(noise(channels, 70, 90))
    image.info.update(number=number, comment=b"text", transparency=(9, 90, 200) if channels == 3 else 7)
    return image


def infos(outcome):
    return [leaf.info for leaf in tree_leaves(outcome.value) if isinstance(leaf, PIL.Image.Image)]


def assert_same_info(transforms, channels, **options):
    samples = [tagged(channels, number) for number in range(6)]
    expected = attempt(lambda: list(map(v2.Compose(transforms), samples)), [], 0)
    if expected.error is None:
        compose = Compose(transforms, **options)
        assert infos(attempt(lambda: list(map(compose, samples)), [], 0)) == infos(expected)
        assert infos(attempt(lambda: compose.batch(samples, collate=False), [], 0)) == infos(expected)


@pytest.mark.parametrize("case", [*CASES, *other_libraries.CASES], ids=lambda case: case.name)
def test_each_transform_in_calls_in_batches_and_on_lazy_images(case):
    for channels in (1, 3):
        assert_same_info([case.transform], channels)
        assert_same_info([lambda image: case.transform(image.copy())], channels, lazy=True)


def test_a_plan_drops_it_only_for_the_samples_that_take_the_branch():
    inner = v2.RandomChoice([v2.ColorJitter(brightness=0.4), v2.ColorJitter(saturation=0.4), v2.Pad(2)])
    transforms = [v2.Resize(40), v2.RandomApply([inner], 0.7)]
    samples, compose = [tagged(3, number) for number in range(24)], Compose(transforms, strict=True)
    assert "once" in compose.explain(samples[0]).batching
    found = infos(attempt(lambda: compose.batch(samples, collate=False), [], 0))
    assert found == infos(attempt(lambda: list(map(v2.Compose(transforms), samples)), [], 0))
    assert 0 < sum("number" in info for info in found) < len(samples)


@pytest.mark.parametrize(
    "transforms",
    [
        [v2.ToImage(), v2.ToPILImage(), v2.JPEG(50)],
        [v2.JPEG(50), v2.ToImage(), v2.ToPILImage()],
        [v2.Grayscale(), v2.RGB(), v2.FiveCrop(9)],
        [v2.CenterCrop(80)],
        [v1.CenterCrop(80)],
    ],
    ids=str,
)
def test_chains(transforms):
    assert_same_info(transforms, 3)


@pytest.mark.parametrize("lazy", [False, True])
def test_an_orientation_that_torchvision_drops_turns_nothing(lazy):
    exif, file = PIL.Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    tagged(3).save(file, "JPEG", exif=exif)
    for middle, size in ((v2.ColorJitter(0.4), (51, 40)), (v2.RandomInvert(1), (40, 51))):
        transforms = [v2.Resize(40), middle, PIL.ImageOps.exif_transpose]
        assert Compose(transforms, lazy=lazy)(PIL.Image.open(file)).size == size
