"""Views: several crops of one image."""

import pickle

import pytest
import torch
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision.transforms import v2

import dalivision
from dalivision import Decode, Views
from tests.support.files import FILES, JPEG
from tests.support.inputs import as_pil, detection_sample, photo, photos
from tests.support.oracle import (
    EACH_LOWERING,
    LOWERINGS,
    assert_batch_ends_as_the_loop,
    assert_parity,
    assert_same,
    attempt,
)

LARGE = v2.Compose([v2.RandomCrop(40), v2.RandomHorizontalFlip(), v2.RandomSolarize(128)])
SMALL = v2.Compose([v2.RandomCrop(12), v2.RandomInvert()])
VIEWS = Views([LARGE, LARGE, SMALL])
RECIPES = {
    "tensor": ([VIEWS], photo()),
    "pair": ([VIEWS], (photo(), 3)),
    "dict": ([v2.Pad(2), VIEWS], {"label": 3, "image": photo()}),
    "file": ([Decode(), VIEWS], (JPEG, 3)),
    "PIL's file": ([Decode(), v2.RandomVerticalFlip(), VIEWS], (FILES["WebP"], 3)),
    "PIL": (
        [Views([v1.Compose([v1.RandomCrop(size), v1.PILToTensor()]) for size in (30, 9)])],
        as_pil(photo()),
    ),
    "followed": ([Decode(), VIEWS, v2.ToDtype(torch.float32)], (JPEG, 3)),
}


def test_it_is_a_list_of_what_each_view_gives():
    views, label = attempt(VIEWS, [photo(), 3], 0).value
    assert label == 3
    assert_same(views, attempt(lambda: [view(photo()) for view in (LARGE, LARGE, SMALL)], [], 0).value)
    assert repr(pickle.loads(pickle.dumps(VIEWS))) == repr(VIEWS)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize("name", RECIPES)
def test_calls_and_staged_batches_are_torchvisions(name, lowering):
    recipe, sample = RECIPES[name]
    assert_parity(recipe, sample, lowering=lowering, strict=True)
    compose = dalivision.Compose(recipe, **LOWERINGS[lowering])
    assert ("once" in compose.explain(sample).batching) == ("builtin" not in lowering)
    for samples in ([sample] * 2, [sample] * 6):
        assert_batch_ends_as_the_loop(compose, samples, 1)
        looped = attempt(lambda x: default_collate([compose(each) for each in x]), [samples], 1)
        assert_same(attempt(compose.batch, [samples], 1).value, looped.value)


@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize("operators", ["auto", "builtin"])
def test_a_file_is_decoded_once(count, operators, runs):
    dalivision.Compose([Decode(), VIEWS], operators=operators).batch([JPEG] * count)
    assert sum(len(inputs.get("encoded", ())) for _, inputs in runs) == count


@pytest.mark.parametrize(
    "recipe",
    [
        [Views([lambda x: x.add_(1), v2.CenterCrop(9)])],
        [Views([v2.Identity(), v2.RandomErasing(1, inplace=True), v2.CenterCrop(90)])],
        [Views([VIEWS, v2.FiveCrop(9)])],
        [Views([v2.CenterCrop(30), v2.RandomCrop(30)]), v2.RandomResizedCrop(9)],
    ],
)
def test_views_that_cannot_be_staged(recipe):
    assert_parity([Decode(), *recipe], JPEG)
    assert_batch_ends_as_the_loop(dalivision.Compose([Decode(), *recipe]), [JPEG] * 5, 0)


def test_what_views_cannot_take_is_refused():
    for sample in (detection_sample(), (JPEG, 3)):
        for call in (VIEWS, dalivision.Compose([VIEWS])):
            with pytest.raises(TypeError, match="Views takes one image"):
                call(sample)
    with pytest.raises(ValueError, match="at least one"):
        Views([])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("view", [v2.CenterCrop(8), v2.Identity(), v2.Normalize([0.5], [0.25])])
def test_views_of_any_dtype(dtype, view):
    recipe = [v2.ToDtype(dtype, scale=True), dalivision.Views([view, v2.Identity()])]
    assert_parity(recipe, photo())
    assert_batch_ends_as_the_loop(dalivision.Compose(recipe), photos(4), 0)
    assert_parity([recipe[0], v2.UniformTemporalSubsample(2), recipe[1]], photos(4))
    assert_same(
        dalivision.Compose(recipe).batch([photo()] * 2), default_collate([v2.Compose(recipe)(photo())] * 2)
    )
