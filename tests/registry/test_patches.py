"""A transform is native only while it is what was translated, and a Compose only while it runs its list."""

import copy
import functools
import gc
import pickle
import random
import sys
import weakref
from unittest import mock

import PIL.Image
import PIL.ImageEnhance
import PIL.ImageOps
import pytest
import timm.data
import torch
from torch.nn.modules import module
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from dalivision._base.versions import KERNEL_REGISTRY, add_note
from dalivision._registry import patches
from dalivision._registry.registry import rule_of
from tests.support import scenarios
from tests.support.catalogue import CASES, MEAN, STD
from tests.support.inputs import as_pil, photo, photos
from tests.support.oracle import assert_parity, assert_same, attempt, error_of, image_pairs

IMAGES = list(photos(4, 20, 30))


def halved(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs) // 2

    return wrapper


def assert_runs_as_torchvision(transform):
    compose = dalivision.Compose([v2.RandomCrop(16), transform, v2.RandomInvert()])
    loop = attempt(lambda: torch.stack(list(map(v2.Compose(compose.transforms), IMAGES))), [], 0)
    for run in (compose.batch, lambda images: torch.stack(list(map(compose, images)))):
        ours = attempt(run, [IMAGES], 0)
        assert (ours.error, ours.state) == (None, loop.state)
        assert_same(ours.value, loop.value)


CORNER = {"top": 0, "left": 0, "height": 8, "width": 8, "needs_crop": True, "needs_pad": False}
FLIP, BASE = v2.RandomHorizontalFlip, v2.RandomHorizontalFlip.__mro__[1]
# A transform, and what to replace with what. An owner of None is the transform itself.
PATCHES = {
    "get_params": (v1.RandomCrop(8), v1.RandomCrop, "get_params", staticmethod(lambda *_: (0, 0, 8, 8))),
    "make_params": (v2.RandomCrop(8), v2.RandomCrop, "make_params", lambda *_: CORNER),
    "wrapped": (v1.RandomInvert(1), v1.RandomInvert, "forward", halved(v1.RandomInvert.forward)),
    "mock": (v1.RandomCrop(8), v1.RandomCrop, "get_params", mock.Mock(return_value=(0, 0, 8, 8))),
    "another class's": (FLIP(1), FLIP, "transform", v2.RandomVerticalFlip.transform),
    "base": (FLIP(1), BASE, "forward", halved(BASE.forward)),
    "inherited": (FLIP(1), FLIP, "_call_kernel", lambda self, functional, image: image),
    "call": (FLIP(1), FLIP, "__call__", lambda self, image: image),
    "container": (v1.Compose([FLIP(1)]), v1.Compose, "__call__", lambda self, image: image),
    "class's kinds": (FLIP(1), FLIP, "_transformed_types", (PIL.Image.Image,)),
    "functional": (v1.RandomHorizontalFlip(1), v1.functional, "hflip", v1.functional.vflip),
    "inner functional": (v1.RandomResizedCrop(8), v1.functional, "resize", halved(v1.functional.resize)),
    "v2 functional": (FLIP(1), v2.functional, "horizontal_flip", v2.functional.vertical_flip),
    "own kinds": (FLIP(1), None, "_transformed_types", (PIL.Image.Image,)),
    "own helper": (FLIP(1), None, "_needs_transform_list", lambda leaves: [False]),
    "compiled": (FLIP(1), None, "_compiled_call_impl", lambda image: image),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_takes_effect_and_so_does_its_removal(name):
    transform, owner, attribute, value = PATCHES[name]
    assert_runs_as_torchvision(transform)
    with mock.patch.object(owner or transform, attribute, value):
        assert_runs_as_torchvision(transform)
        with pytest.raises(dalivision.UnsupportedTransform, match=attribute):
            dalivision.Compose([transform], strict=True)(IMAGES[0])
    assert_parity([transform], IMAGES[0], strict=True)


def blank(image, *args, **kwargs):
    return PIL.Image.new("RGB", (9, 9))


def as_mask(image):
    return tv_tensors.Image(image), tv_tensors.Mask(image[0])


def timm_op(name):
    return timm.data.auto_augment.AugmentOp(name, 1.0)


def kernel(functional, kind, value):
    return mock.patch.dict(KERNEL_REGISTRY[functional], {kind: value})


F, Image = v2.functional, PIL.Image.Image
# A transform, a function that makes its input, and a patch that changes its result.
KERNEL_PATCHES = {
    "tensor kernel": (FLIP(1), torch.clone, kernel(F.horizontal_flip, torch.Tensor, torch.zeros_like)),
    "stock kernel": (FLIP(1), torch.clone, kernel(F.horizontal_flip, torch.Tensor, F.vertical_flip_image)),
    "PIL kernel": (v2.Resize(8), as_pil, kernel(F.resize, Image, blank)),
    "added kernel": (v2.RandomInvert(1), as_mask, kernel(F.invert, tv_tensors.Mask, torch.zeros_like)),
    "whole entry": (FLIP(1), torch.clone, mock.patch.dict(KERNEL_REGISTRY, {F.hflip: {torch.Tensor: abs}})),
    "kernel's helper": (FLIP(1), as_mask, mock.patch.object(F._geometry, "horizontal_flip_image", abs)),
    "v1 resize": (v1.Resize(8), as_pil, mock.patch.object(Image, "resize", blank)),
    "v2 resize": (v2.RandomResizedCrop(8), as_pil, mock.patch.object(Image, "resize", blank)),
    "inside rotate": (v2.RandomRotation((9, 9)), as_pil, mock.patch.object(Image, "transform", blank)),
    "ImageOps": (v2.RandomInvert(1), as_pil, mock.patch.object(PIL.ImageOps, "invert", blank)),
    "inside ImageOps": (v1.RandomPosterize(2, 1), as_pil, mock.patch.object(Image, "point", blank)),
    "enhance": (v2.ColorJitter(0.5), as_pil, mock.patch.object(PIL.ImageEnhance._Enhance, "enhance", blank)),
    "enhancer": (
        v1.ColorJitter((0.2, 0.3)),
        as_pil,
        mock.patch.object(PIL.ImageEnhance, "Brightness", PIL.ImageEnhance.Color),
    ),
    "timm": (timm_op("Solarize"), as_pil, mock.patch.object(PIL.ImageOps, "solarize", blank)),
}


@pytest.mark.parametrize("name", KERNEL_PATCHES)
def test_a_replaced_kernel_takes_effect_also_after_a_plan_was_cached(name):
    transform, make, patch = KERNEL_PATCHES[name]
    compose, samples = dalivision.Compose([transform]), [make(image) for image in IMAGES]
    for _ in range(3):
        compose.batch(samples, collate=False), list(map(compose, samples))
    with patch:
        expected = attempt(lambda: list(map(transform, samples)), [], 0).value
        assert len(expected) == len(samples)
        assert_same(attempt(lambda: compose.batch(samples, collate=False), [], 0).value, expected)
        assert_same(attempt(lambda: list(map(compose, samples)), [], 0).value, expected)
        assert not rule_of(transform)
    assert rule_of(transform)


def test_a_kernel_that_a_transform_does_not_use_leaves_it_native():
    class Depth(tv_tensors.TVTensor):
        pass

    with (
        mock.patch.object(Image, "resize", blank),
        mock.patch.object(Image, "transform", blank),
        mock.patch.object(PIL.Image, "open", blank),
        kernel(F.horizontal_flip, Depth, abs),
    ):
        assert_parity([FLIP(1)], as_pil(IMAGES[0]), strict=True)


def test_a_patch_behind_a_hook_for_lazy_images_is_found(monkeypatch):
    def while_hooked(image):
        monkeypatch.setattr(patches, "_snapshots", {})
        is_stock = bool(rule_of(v1.Resize(8)))
        with mock.patch.object(Image, "resize", blank):
            return is_stock, bool(rule_of(v1.Resize(8)))

    assert dalivision.Compose([while_hooked], lazy=True)(IMAGES[0]) == (True, False)


def test_no_users_subclass_is_kept_alive_by_the_checks():
    def use_a_subclass():
        class Crop(v2.RandomCrop):
            def make_params(self, inputs):
                return super().make_params(inputs)

        assert rule_of(Crop(8))
        assert list(patches.watched(Crop))
        return weakref.ref(Crop)

    references = [use_a_subclass() for _ in range(1500)]
    gc.collect()
    assert not any(reference() for reference in references)


def test_a_patch_that_a_callable_makes_within_a_batch_takes_effect():
    def patch(image):
        flip.forward = torch.zeros_like if flip.forward is not torch.zeros_like else torch.ones_like
        return image

    flip = v2.RandomHorizontalFlip(1)
    results = dalivision.Compose([flip, v2.RandomEqualize(0), patch]).batch(IMAGES)
    assert_same(
        results, torch.stack([IMAGES[0].flip(-1), *(torch.full_like(IMAGES[0], n) for n in (0, 1, 0))])
    )


@pytest.mark.full
def test_a_patch_that_is_older_than_our_import_is_found():
    program = """
import PIL.Image, torch
from torchvision.transforms import RandomCrop, v2
RandomCrop.get_params = staticmethod(lambda *_: (0, 0, 1, 1))
v2.RandomInvert._transformed_types = (PIL.Image.Image,)
import dalivision
image = torch.arange(99).view(1, 9, 11).byte()
assert dalivision.Compose([RandomCrop(8), v2.RandomInvert(1)])(image).tolist() == [[[0]]]
"""
    scenarios.launch([sys.executable, "-c", program])


def test_a_patch_that_no_call_reaches_leaves_it_native():
    with (
        mock.patch.object(FLIP, "extra_repr", lambda self: 1 / 0),
        mock.patch.object(FLIP, "x", abs, create=True),
    ):
        assert_parity([FLIP(1)], IMAGES[0], strict=True)
        assert_runs_as_torchvision(v2.RandomApply([FLIP(1), torch.clone]))


@pytest.mark.parametrize(
    ("register", "hook"),
    [
        (
            module.register_module_forward_hook,
            lambda m, args, result: result // 2 if type(m) is FLIP else None,
        ),
        (module.register_module_forward_pre_hook, lambda m, args: args[0] // 2 if type(m) is FLIP else None),
    ],
)
def test_a_global_hook_runs(register, hook):
    assert_runs_as_torchvision(FLIP())
    with register(hook):
        assert_runs_as_torchvision(FLIP())
    assert rule_of(FLIP())


def nonsense_for(value):
    yield from (float("nan"), float("inf"), -1, 0, None, "1", 2.5, torch.tensor(0.5), [], True)
    if isinstance(value, list | tuple) and value and not isinstance(value[0], tuple):
        for odd in (float("nan"), None, -1, "1", 0):
            yield from ([odd, *value[1:]], [*value[:-1], odd])
        yield from (value[::-1], value[:1], [*value, value[-1]])


@pytest.mark.parametrize("name", dict.fromkeys(case.name for case in CASES))
@pytest.mark.filterwarnings("ignore")
def test_an_edit_to_nonsense_ends_as_in_torchvision(name, request):
    """Each attribute is made NaN, and a few other things. `--long` tries them all."""
    hidden, choose = {*vars(torch.nn.Module()), "transforms"}, random.Random(0)
    attributes = {
        (attribute, type(value)): (case.transform, value)
        for case in CASES
        for attribute, value in vars(case.transform).items()
        if case.name == name and attribute not in hidden and attribute[0] != "_"
    }
    for (attribute, _), (original, usual) in attributes.items():
        first, *others = nonsense_for(usual)
        for value in (first, *(others if request.config.getoption("--long") else choose.sample(others, 3))):
            setattr(transform := copy.deepcopy(original), attribute, value)
            image = choose.choice([torch.clone, as_pil, lambda x: x / 255])(photo(70, 80))
            try:
                assert_ends_alike(transform, [image] * 4)
            except AssertionError as error:
                add_note(error, f"{attribute}={value!r} on {type(image).__name__}")
                raise


def assert_ends_alike(transform, images):
    compose = dalivision.Compose([transform])
    theirs = attempt(lambda: list(map(transform, images)), [], 1)
    for run in (lambda: list(map(compose, images)), lambda: compose.batch(images, collate=False)):
        ours = attempt(run, [], 1)
        assert (type(ours.error), ours.state) == (type(theirs.error), theirs.state)
        for mine, other in image_pairs(ours.value, theirs.value):
            # The catalogue bounds each value. Here it counts whether the same thing was done at all.
            assert (error_of(mine, other) > (0.02 if other.dtype.kind == "f" else 1)).mean() < 0.02


class Stopping(dalivision.Compose):
    is_on = False

    def forward(self, *inputs):
        return super().forward(*inputs) if self.is_on else inputs[0]


class Twice(dalivision.Compose):
    def __call__(self, sample):
        return super().__call__(super().__call__(sample))


def with_hook(recipe):
    compose = dalivision.Compose(recipe)
    compose.register_forward_pre_hook(lambda compose, inputs: v2.Pad(1)(*inputs))
    return compose


def switched_on(recipe):
    compose = Stopping(recipe, strict=True)
    compose.is_on = True
    return compose


@pytest.mark.parametrize("make", [Stopping, switched_on, Twice, with_hook])
def test_a_composes_own_code_runs_everywhere(make):
    compose = make([v2.RandomCrop(16), v2.RandomInvert(1)])
    expected = attempt(lambda: default_collate(list(map(compose, IMAGES))), [], 0).value
    assert_same(attempt(compose.batch, [IMAGES], 0).value, expected)
    assert_same(compose.batch(torch.stack(IMAGES), generator=torch.Generator().manual_seed(0)), expected)
    loader = dalivision.DataLoader(IMAGES, 4, transform=compose, generator=torch.Generator())
    assert_same(attempt(list, [loader], 0).value, [expected])
    (row,) = compose.explain(IMAGES[0]).rows
    assert row.runs_in == "its own code"
    as_function = dalivision.Compose([lambda image: compose(image)])
    assert compose.preview(IMAGES[0], n=2) == as_function.preview(IMAGES[0], n=2)


def test_the_preview_of_a_subclass_undoes_normalize_only_if_that_ran():
    recipe, image = [v2.Normalize(MEAN, STD)], photo() / 255
    assert switched_on(recipe).preview(image, n=1) == dalivision.Compose(recipe).preview(image, n=1)
    assert Stopping(recipe).preview(image, n=1) == dalivision.Compose([]).preview(image, n=1)


def test_a_forward_may_call_batch():
    class EachOnItsOwn(dalivision.Compose):
        def forward(self, images):
            return self.batch(images)

    recipe = [v2.RandomCrop(16)]
    ours, expected = (
        attempt(f, [IMAGES], 0) for f in (EachOnItsOwn(recipe), dalivision.Compose(recipe).batch)
    )
    assert_same(ours.value, expected.value)


class Preset(dalivision.Compose):
    def __init__(self, **options):
        super().__init__([v2.RandomCrop(16)], **options)


def test_a_subclass_that_only_builds_its_list_is_as_fast_as_ever():
    assert "once" in Preset().explain(IMAGES[0]).batching
    preset = Preset()
    preset.strict = True
    preset.transforms.append(abs)
    with pytest.raises(dalivision.UnsupportedTransform):
        pickle.loads(pickle.dumps(preset)).batch(IMAGES)


def v1_subclasses(base):
    class Uninitialized(base):
        def __init__(self):
            self.invert = v1.RandomInvert(1)
            self.transforms = [self.invert]

    class Early(base):
        def __init__(self):
            self.invert, self.device = v1.RandomInvert(1), "mps"
            super().__init__([self.invert])

    class Late(base):
        def __init__(self):
            self.invert = v1.RandomInvert(1)
            super().__init__([self.invert, abs])
            self.device, self.batch_size, self.strict, self.num_threads = "mps", 0, True, "all"

    class WithProperty(Uninitialized):
        device = property(lambda self: "mps")

    return Uninitialized, Early, Late, WithProperty


@pytest.mark.parametrize("number", range(4))
def test_a_subclass_that_was_written_for_v1_works(number):
    ours, theirs = (v1_subclasses(base)[number]() for base in (dalivision.Compose, v1.Compose))
    for compose in (ours, copy.deepcopy(ours)):
        assert torch.equal(compose(img=IMAGES[0]), theirs(img=IMAGES[0]))
        assert torch.equal(compose.batch(IMAGES), torch.stack(list(map(theirs, IMAGES))))
        assert compose.invert is compose.transforms[0]
        assert getattr(compose, "device", None) == getattr(theirs, "device", None)
        assert "RandomInvert" in repr(compose)
