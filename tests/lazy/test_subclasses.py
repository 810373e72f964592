"""A subclass of a stock transform is native if it only builds itself, or makes its own draws."""

import copy

import pytest
import torch
from PIL.Image import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from dalivision._registry.registry import RULES
from tests.support import contract
from tests.support.catalogue import CASES
from tests.support.counting import count_calls
from tests.support.inputs import as_pil, detection_sample, noise, photo, photos
from tests.support.oracle import ONE_LEVEL, assert_batch_ends_as_the_loop, assert_parity, assert_same, attempt
from tests.support.own_code import CropWithoutRetries, SometimesBlur

TORCHVISIONS = [case for case in CASES if type(case.transform).__module__.startswith("torchvision")]


def as_subclass(transform, **members):
    """The same transform, of a class that adds these."""
    cls, new = type(transform), copy.deepcopy(transform)
    new.__class__ = type(
        cls.__name__, (cls,), {"describe": lambda self: "", "extra_repr": lambda self: "", **members}
    )
    return new


def with_own_draws(transform):
    cls = type(transform)
    if isinstance(transform, v2.Transform):
        return as_subclass(transform, make_params=lambda self, inputs: cls.make_params(self, inputs))
    return as_subclass(transform, get_params=staticmethod(lambda *a, **k: cls.get_params(*a, **k)))


@pytest.mark.parametrize("case", TORCHVISIONS, ids=lambda case: case.name)
def test_a_subclass_that_only_adds_is_its_base(case):
    ours, stock = (
        dalivision.Compose([each], strict=True) for each in (as_subclass(case.transform), case.transform)
    )
    for seed, images in enumerate((photos(4), photos(4) / 255, list(map(as_pil, photos(4))))):
        first, second = (
            attempt(lambda t=t, x=images: t.batch(x, collate=False), [], seed) for t in (ours, stock)
        )
        assert (type(first.error), first.state) == (type(second.error), second.state), first.error
        assert_same(first.value, second.value)
    if attempt(stock, [photo()], 0).error is None:
        assert ("once" in ours.explain(photo()).batching) == ("once" in stock.explain(photo()).batching)


DRAWING = [
    case
    for case in TORCHVISIONS
    if "make_params" in vars(type(case.transform))
    or (case.name[:2] == "v1" and hasattr(case.transform, "get_params"))
]


@pytest.mark.parametrize("case", DRAWING, ids=lambda case: case.name)
def test_a_subclass_with_its_own_draws_gives_its_bases_bits_and_computes_nothing_early(case):
    own = dalivision.Compose([with_own_draws(case.transform), v2.Pad(1)])
    stock = dalivision.Compose([case.transform, v2.Pad(1)])
    for seed, image in enumerate((photo(), photo() / 255, as_pil(photo()), tv_tensors.Image(photo()))):
        first, second = (attempt(each, [image], seed) for each in (own, stock))
        assert (type(first.error), first.state) == (type(second.error), second.state), first.error
        if "Elastic" in case.name:  # its own code blurs the field, as ours does not to the bit
            contract.check(case._replace(transform=own.transforms[0]), image, "kernels", seed)
        else:
            assert_same(first.value, second.value)
    if "Erasing" not in case.name and attempt(stock, [photo()], 0).error is None:
        assert "needs pixels" not in repr(own.explain(photo()))


def test_own_draws_are_made_by_their_own_code():
    for image in (photo(), as_pil(photo())):
        assert_parity(
            [CropWithoutRetries(20), v1.RandomHorizontalFlip()], image, bound=ONE_LEVEL, strict=True
        )


def test_draws_that_read_pixels_get_them():
    class TowardsTheLight(v2.RandomCrop):
        def make_params(self, inputs):
            brightest = int(inputs[0].float().sum((0, 1))[:-30].argmax())
            return super().make_params(inputs) | {"left": brightest}

    recipe = [v2.RandomHorizontalFlip(), TowardsTheLight(30), v2.RandomInvert()]
    assert_parity(recipe, *detection_sample(), strict=True)
    assert_batch_ends_as_the_loop(dalivision.Compose(recipe), photos(5), 0)


def test_a_container_that_only_builds_its_list_is_traced_once():
    compose = dalivision.Compose([v1.RandomResizedCrop(30), SometimesBlur()], strict=True)
    assert "once" in compose.explain(photo()).batching
    assert_batch_ends_as_the_loop(compose, photos(8), 0)


def test_an_edit_to_a_subclasses_class_takes_effect():
    class Flip(v2.RandomHorizontalFlip):
        p = 1.0

        def __init__(self):
            torch.nn.Module.__init__(self)

    compose = dalivision.Compose([Flip()], strict=True)
    assert torch.equal(compose.batch(photos(4)), photos(4).flip(-1))
    Flip.p = 0.0
    assert torch.equal(compose.batch(photos(4)), photos(4))


class Both(v2.RandomHorizontalFlip, v2.RandomInvert):
    transform = v2.RandomInvert.transform


class Wavering(v2.RandomHorizontalFlip):
    p = property(lambda self: float(torch.rand(1)), lambda self, value: None)


class Answering(v2.RandomHorizontalFlip):
    def __getattribute__(self, name):
        return float(torch.rand(1)) if name == "p" else super().__getattribute__(name)


@pytest.mark.parametrize("cls", [Both, Wavering, Answering])
def test_any_other_override_runs_as_it_is(cls):
    assert cls not in RULES
    for seed in range(4):
        assert_parity([cls(0.5)], photo(), seed=seed)
    assert_batch_ends_as_the_loop(dalivision.Compose([cls(0.5)]), photos(6), 0)
    with pytest.raises(dalivision.UnsupportedTransform, match="subclass of RandomHorizontalFlip"):
        dalivision.Compose([cls(0.5)], strict=True)(photo())


def test_a_container_may_keep_its_list_on_its_class_or_in_a_module():
    class OnTheClass(v1.Compose):
        transforms = (v1.CenterCrop(6),)

        def __init__(self):
            pass

    class InAModule(v1.Compose, torch.nn.Module):
        def __init__(self):
            torch.nn.Module.__init__(self)
            self.transforms = torch.nn.ModuleList([v1.CenterCrop(6)])

    for container in (OnTheClass(), InAModule()):
        assert assert_parity([container], photo()).shape == (3, 6, 6)
        assert_batch_ends_as_the_loop(dalivision.Compose([container]), photos(4), 0)


def test_draws_that_could_tell_a_lazy_image_get_a_real_one():
    class ByType(v1.RandomCrop):
        @staticmethod
        def get_params(image, size):
            return 9 * (type(image) is torch.Tensor), 0, *size

    assert_parity([v1.RandomHorizontalFlip(1), ByType(5)], photo())


def test_a_policys_own_magnitudes_are_asked_for_each_time():
    class Ramping(v2.TrivialAugmentWide):
        def __init__(self):
            super().__init__()
            self._AUGMENTATION_SPACE = {
                "Rotate": (lambda count, *size: torch.full((count,), angles[-1]), False)
            }

    angles, policy = [], Ramping()
    for angle in (0.0, 180.0):
        angles.append(angle)
        assert_parity([policy], photo())
        assert_batch_ends_as_the_loop(dalivision.Compose([policy]), photos(4), 0)


def test_draws_that_write_to_their_image_change_no_earlier_result():
    class Marking(v2.RandomResizedCrop):
        def make_params(self, inputs):
            before = inputs[0].flip(-1)
            inputs[0][0] += 1
            assert torch.equal(before.flip(-1)[0] + 1, inputs[0][0])
            return super().make_params(inputs)

    recipe, ours, theirs = [Marking(20)], photo().clone(), photo().clone()
    expected = attempt(lambda: torch.stack([v2.Compose(recipe)(theirs) for _ in range(5)]), [], 0).value
    assert_same(attempt(dalivision.Compose(recipe).batch, [[ours] * 5], 0).value, expected)
    assert_same(ours, theirs)


def real_types(*images):
    """Whether each is of its real class. A lazy image's class is only equal to that."""
    return all(any(type(x) is kind for kind in (torch.Tensor, tv_tensors.Image, Image)) for x in images)


@pytest.mark.parametrize("make", [torch.clone, tv_tensors.Image, as_pil])
def test_without_lazy_all_user_code_gets_real_images(make):
    def look(image):
        seen.append(real_types(image))
        return image

    class Looking(v2.RandomCrop):
        def make_params(self, inputs):
            look(inputs[0])
            return super().make_params(inputs)

    class LookingV1(v1.RandomCrop):
        @staticmethod
        def get_params(image, size):
            return v1.RandomCrop.get_params(look(image), size)

    after = [look, v2.Lambda(look), v2.RandomApply([look], 1), dalivision.Views([look, look])]
    for own in (Looking(60), LookingV1(60)):
        for code in after:
            seen, compose = [], dalivision.Compose([v2.RandomInvert(1), own, own, code])
            compose(make(photo()))
            compose.batch([make(photo())] * 2, collate=False)
            assert len(seen) >= 9
            assert all(seen)


def test_a_subclass_with_its_own_draws_takes_linear_work_for_a_batch():
    compose = dalivision.Compose([CropWithoutRetries(4)])
    small, large = (count_calls(compose.batch, list(noise(count, 3, 8, 8))) for count in (40, 400))
    assert large < 11 * small
