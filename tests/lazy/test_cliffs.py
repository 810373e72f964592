"""Ordinary code must not cost many times what it should. These tests count work, and time nothing."""

import collections
import dataclasses
from unittest import mock

import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from dalivision import Compose, Decode, Views
from dalivision._backends.cpu.backend import Kernels
from tests.support.counting import count_calls
from tests.support.files import JPEG
from tests.support.inputs import as_pil, detection_sample, noise, photo, photos
from tests.support.oracle import assert_batch_ends_as_the_loop, assert_parity, assert_same, attempt
from tests.support.own_code import CropWithoutRetries, SometimesBlur, SometimesIoUCrop

F, NATIVE = v2.functional, {"lazy": True, "strict": True}


@pytest.fixture
def launches(monkeypatch):
    """The groups of each launch of the CPU's kernels."""
    seen, write = [], Kernels.write
    monkeypatch.setattr(Kernels, "write", lambda *given: (seen.append(given[1]), write(*given))[1])
    return seen


@pytest.mark.parametrize("kind", [v1.Compose, Compose])
def test_a_v1_subclass_stays_native_in_a_compose_that_lazy_code_calls(kind, launches):
    inner = kind([v1.Resize(60), CropWithoutRetries(20), SometimesBlur(1), v1.ToTensor()])
    Compose([lambda x: [inner(x), inner(x)]], **NATIVE).batch(list(map(as_pil, photos(3))))
    assert list(map(len, launches)) == [6]


def test_a_subclass_of_iou_crop_that_is_applied_by_chance_gets_the_compiled_search():
    def over_seeds(compose):
        return [attempt(compose, detection_sample(), seed) for seed in range(8)]

    recipe = [v2.RandomHorizontalFlip(), SometimesIoUCrop(0.8), v2.SanitizeBoundingBoxes()]
    ours, theirs = Compose(recipe, **NATIVE), v2.Compose(recipe)
    for found, expected in zip(over_seeds(ours), over_seeds(theirs), strict=True):
        assert (found.error, found.state) == (None, expected.state)
        assert_same(found.value, expected.value)
    with mock.patch.object(torch, "rand", wraps=torch.rand) as rand:
        over_seeds(ours)
    assert rand.call_count == 8  # the subclass's own coin. torchvision's search draws twice in each trial


def test_a_patch_of_that_search_is_honoured():
    with mock.patch("torchvision.transforms.v2._geometry.box_iou", lambda *_: torch.ones(1)):
        for seed in range(4):
            assert_parity([SometimesIoUCrop(1)], *detection_sample(), seed=seed, lazy=True)


@pytest.mark.parametrize("make", [torch.clone, as_pil])
def test_views_with_lazy_code_compute_nothing_while_tracing(make, launches):
    def view(side):
        return v2.Compose([v2.RandomCrop(side), lambda x: F.invert(x), v2.ToImage()])

    compose = Compose([v2.RandomHorizontalFlip(), Views([view(30), view(9), F.to_image])], **NATIVE)
    compose.batch(list(map(make, photos(4))))
    assert len(launches) == 1
    assert_batch_ends_as_the_loop(compose, list(map(make, photos(4))), 0)


@pytest.mark.parametrize("convert", [v2.Identity(), v2.ToPILImage()])
def test_many_crops_of_one_file_decode_it_once(convert, runs):
    def patches(image):
        return [F.to_image(F.resized_crop(image, n, 2 * n, 16, 16, [8, 8])) for n in range(30)]

    recipe = [Decode(), convert, patches]
    result = Compose(recipe, **NATIVE)(JPEG)
    assert [len(inputs["window_shape"]) for _, inputs in runs if "window_shape" in inputs] == [1]
    assert_same(result, v2.Compose(recipe)(JPEG))


@pytest.mark.parametrize("before", [[], [v2.RandomInvert(1)]])
def test_returned_views_take_linear_work(before):
    def views(count):
        return Compose([*before, lambda x: [x[..., n % 9 :, :9] for n in range(count)]], **NATIVE)

    assert count_calls(views(1000), photo()) < 10.5 * count_calls(views(100), photo())
    first, *_, last = views(1000)(photo().clone())
    assert first.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()


@dataclasses.dataclass
class Target:
    masks: object
    size: object = None


def flip_both(image, target):
    target["masks"], target["size"] = F.horizontal_flip(target["masks"]), image.shape
    del target["stale"]
    return F.horizontal_flip(image), target


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: v2.RandomApply([v2.Compose([f])], 1)])
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_an_assignment_to_the_callers_target_reaches_it(kind, wrap, lazy):
    masks = tv_tensors.Mask(noise(2, 97, 131))
    target = kind(masks=masks, stale=1)
    _, result = Compose([wrap(flip_both)], lazy=lazy)(photo(), target)
    assert sorted(target) == sorted(result) == ["masks", "size"]
    for each in (target, result):
        assert type(each["masks"]) is tv_tensors.Mask
        assert torch.equal(each["masks"], masks.flip(-1))


def test_so_does_one_to_a_dataclass_or_a_list_even_if_the_code_then_raises():
    def code(image, target, frames):
        target.masks, target.size = target.masks + 1, 5
        frames.append(frames[0].flip(-1))
        raise KeyError

    target, frames = Target(photo()), [first := photo()]
    with pytest.raises(KeyError):
        Compose([code], lazy=True)(photo(), target, frames)
    assert (target.size, frames[0] is first) == (5, True)
    assert_same([target.masks, frames[1]], [photo() + 1, photo().flip(-1)])


def test_a_write_to_an_image_in_a_dict_reaches_the_result_and_the_next_transform():
    def brighten(sample):
        sample["image"].add_(1)
        return sample

    for after in ([], [v2.GaussianNoise(sigma=0)], [v2.RandomVerticalFlip(1)]):
        assert_parity([v2.RandomHorizontalFlip(1), brighten, *after], {"image": photo() / 255}, lazy=True)


def test_code_that_needs_pixels_at_once_costs_further_samples_what_it_does_without_lazy():
    def centred(image):
        kept.append(image)
        return image - image.min()

    recipe, images, kept = [v2.RandomCrop(20), centred, v2.RandomInvert()], list(photos(16, 30, 30)), []
    lazy, plain = (
        count_calls(call, images * 2) - count_calls(call, images)
        for call in (Compose(recipe, lazy=True).batch, Compose(recipe).batch)
    )
    assert lazy < 1.05 * plain
    assert all(type(image) is torch.Tensor for image in kept)
    assert_batch_ends_as_the_loop(Compose(recipe, lazy=True), images, 0)


def test_code_that_needs_only_its_masks_pixels_stays_lazy(launches):
    recipe = [v2.RandomHorizontalFlip(1), lambda image, mask: (image, mask.max()), v2.Pad(1)]
    samples = [(tv_tensors.Image(image), image[:1].clone()) for image in photos(6)]
    Compose(recipe, lazy=True).batch(samples, unpack=True)
    assert len(launches) == 1
