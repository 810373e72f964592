"""What runs in torchvision, and how `strict` and `explain` tell of it."""

import functools
import random

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import _presets, v2

import dalivision
from tests.support.catalogue import MEAN, STD
from tests.support.inputs import as_pil, detection_sample, if_present, noise, photo, photos
from tests.support.oracle import (
    EACH_LOWERING,
    assert_batch_ends_as_the_loop,
    assert_parity,
    assert_same,
    random_state,
)


class Brighter(v2.RandomHorizontalFlip):
    def transform(self, inpt, params):
        return inpt // 2


class Tagged(torch.Tensor):
    pass


def hooked():
    transform = v2.RandomHorizontalFlip(1)
    transform.register_forward_hook(lambda module, inputs, output: output // 2)
    return transform


def patched():
    transform = v2.RandomHorizontalFlip(1)
    transform.transform = lambda inpt, params: inpt // 2
    return transform


UPSIDE_DOWN = photo().permute(1, 2, 0).numpy()[::-1]
FALLBACKS = {
    "no transform that dalivision knows": (lambda x: x + torch.randint(2, ()).byte(), photo()),
    "no transform": (v1.Lambda(lambda x: x // 2), photo()),
    "dalivision knows": (v2.Lambda(lambda x: x // 2), photo()),
    "subclass of RandomHorizontalFlip": (Brighter(1), photo()),
    "hook": (hooked(), photo()),
    "replaced method": (patched(), photo()),
    "dtype is torch.int16": (v2.RandomInvert(1), photo().short()),
    "mode is RGBA": (v2.Resize(30), as_pil(photo()).convert("RGBA")),
    "needs gradients": (v2.RandomInvert(1), (photo() / 255).requires_grad_()),
    "subclass of Tensor": (v2.RandomInvert(1), photo().as_subclass(Tagged)),
    "shape is": (v2.RandomInvert(1), photo()[0]),
    "one-column": (v2.Resize((9, 1)), photo() / 255),
    "torch.int32 is not translated": (v2.ToDtype(torch.int32, scale=True), photo()),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_fallback_gives_torchvisions_result_and_is_reported(reason):
    transform, value = FALLBACKS[reason]
    assert_parity([v2.RandomCrop(60), transform, v2.RandomVerticalFlip()], value)
    with pytest.raises(dalivision.UnsupportedTransform, match=reason) as refusal:
        dalivision.Compose([transform], strict=True)(value)
    assert getattr(transform, "__name__", type(transform).__name__) in str(refusal.value)
    plan = dalivision.Compose([transform]).explain(value)
    assert reason.lower() in " ".join(str(plan).lower().split())
    (row,) = plan.rows
    assert reason.lower() in row.note.lower()


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_steps_around_a_fallback_stay_native(lowering, always_pipeline, runs):
    assert_parity([v2.RandomAutocontrast(1), torch.clone, v2.ColorJitter(0.5)], photo(), lowering=lowering)
    assert len([graph for graph, _ in runs if (graph.gpu is not None) == ("cuda" in lowering)]) == 2


@pytest.mark.parametrize(
    ("recipe", "size", "places"),
    [
        ([torch.clone, v2.RandomHorizontalFlip(1), v2.RandomApply([v2.Pad(1)], 1), torch.clone], 400, "itti"),
        ([v2.Pad(1), torch.clone, v2.Pad(1), v2.Resize(9)], 400, "tikk"),
        ([v2.Pad(1), torch.clone, v2.Pad(1), v2.Resize(9)], 32, "titt"),
        ([torch.clone, v2.Resize(9), v2.ToDtype(torch.float32)], 32, "ikk"),
        ([v2.Pad(1), v2.Resize(9)], 32, "kk"),
    ],
)
def test_a_run_beside_a_fallback_is_made_only_if_it_pays(recipe, size, places, always_pipeline, runs):
    """The letters are those of "its own code", "torchvision" and "kernels"."""
    assert_parity(recipe, photo(size, size))
    assert len(runs) == ("k" in places)
    assert (
        "".join(row.runs_in[0] for row in dalivision.Compose(recipe).explain(photo(size, size)).rows)
        == places
    )


@pytest.mark.parametrize(
    ("transform", "inputs"),
    [
        (v2.MixUp(num_classes=5), (photos(3) / 255, torch.arange(3))),
        (v2.CutMix(num_classes=5), (photos(3), torch.arange(3))),
        (v2.GaussianNoise(), (photo() / 255,)),
        (v2.ElasticTransform(interpolation=Mode.BICUBIC), (photo(),)),
        (v1.ElasticTransform(interpolation=Mode.BICUBIC), (photo(),)),
        (v2.LinearTransformation(torch.eye(48), torch.ones(48)), (photo(4, 4) / 255,)),
        (v1.LinearTransformation(torch.eye(48), torch.ones(48)), (photo(4, 4) / 255,)),
        (_presets.OpticalFlow(), (tv_tensors.Image(photo()), tv_tensors.Image(photo(index=1)))),
        *((each, detection_sample()) for each in if_present("SetClampingMode", "hard")),
        *((each, detection_sample()) for each in if_present("SanitizeKeyPoints")),
        (v2.SanitizeBoundingBoxes(min_size=40, labels_getter=lambda s: s[1]["labels"]), detection_sample()),
    ],
)
def test_strict_accepts_what_stays_in_torchvision_by_design(transform, inputs):
    assert_parity([v2.RandomHorizontalFlip(1), transform], *inputs, strict=True)


@pytest.mark.parametrize(
    ("recipe", "value"),
    [
        ([v2.Resize(32), v2.Compose([v2.ToImage()]), v2.RandomHorizontalFlip(1)], as_pil(photo())),
        ([v2.Resize(32), v2.ColorJitter(0.5, hue=0.1)], noise(40, 50, 3).permute(2, 0, 1)),
        ([v2.RandomCrop(32), v2.RandomRotation((90, 90))], photo()),
        ([v2.Resize(32), v2.RandomCrop(20), v2.Grayscale(3)], photo()),
    ],
)
def test_noise_is_drawn_in_the_order_of_torchvisions_memory(recipe, value):
    for noisy in (v2.GaussianNoise(), v2.RandomApply([v2.GaussianNoise()], 1)):
        assert_parity([*recipe, v2.ToDtype(torch.float32, scale=True), noisy], value, strict=True)


def add_noise(image, scale=0.1):
    return image + scale * torch.randn_like(image)


class Speckle(torch.nn.Module):
    def forward(self, image):
        return image * self.field(v2.functional.horizontal_flip(image))

    @staticmethod
    def field(image):
        return torch.empty_like(image).normal_()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "noisy",
    [add_noise, v2.Lambda(add_noise), functools.partial(add_noise, scale=1), Speckle(), Speckle().field],
)
def test_so_is_the_noise_of_a_users_own_code(noisy, lazy):
    recipe = [v2.RandomResizedCrop(32), v2.ToImage(), lambda x: x / 255, noisy]
    assert_parity(recipe, as_pil(photo()), lazy=lazy)


def test_code_on_pil_images_stays_lazy_before_noise():
    recipe = [PIL.ImageOps.mirror, v1.ToTensor(), add_noise]
    assert "It makes steps: flip." in str(dalivision.Compose(recipe, lazy=True).explain(as_pil(photo())))
    assert_parity(recipe, as_pil(photo()), lazy=True)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("for_pil", [lambda image: image.convert("L"), v1.ToTensor()])
def test_a_list_for_pil_images_after_decode_is_told_what_it_lacks(for_pil, lazy):
    with pytest.raises((AttributeError, TypeError), match=r"v2.ToPILImage\(\) after Decode"):
        dalivision.Compose([dalivision.Decode(), for_pil], lazy=lazy)(as_pil(photo()))


def test_a_v1_transform_after_track_is_told_where_it_belongs():
    with pytest.raises(TypeError, match="Move this into the Track"):
        dalivision.Compose([dalivision.Track([v1.Resize(8)]), v1.ToTensor()])(as_pil(photo()))


def test_a_stacked_batch_leaves_to_torchvision_what_the_loop_does():
    compose = dalivision.Compose([v2.Resize((23, 31), Mode.BICUBIC), torch.clone])
    assert_batch_ends_as_the_loop(compose, noise(4, 3, 40, 50, dtype=torch.float32), 0)


def test_box_utilities_do_not_break_fusion(always_pipeline, runs):
    recipe = [v2.Resize(64), v2.SanitizeBoundingBoxes(), v2.ToDtype(torch.float32, scale=True)]
    dalivision.Compose(recipe)(*detection_sample())
    assert len(runs) == 1


def test_explain_pins_the_plan():
    recipe = [v2.Resize(64), v2.CenterCrop(56), v2.RandomHorizontalFlip(0.01), torch.clone]
    recipe += [v2.RandomApply([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)], p=0.01)]
    plan = dalivision.Compose(recipe, num_threads=3).explain(photos(7))
    assert [row.runs_in for row in plan.rows] == [
        *["kernels"] * 3,
        "its own code",
        "(container)",
        *["kernels"] * 2,
    ]
    assert plan.runs == [
        "fused kernels on the calling thread, 7 frames: resize+crop+flip",
        "fused kernels on the calling thread, 7 frames: convert+normalize",
    ]
    assert "each sample in turn, because of _VariableFunctionsClass.clone" in plan.batching
    assert "one by one up to transform 4" in plan.batching


@pytest.mark.parametrize(
    ("value", "threads", "schedule"),
    [
        (photos(7), 3, "on the calling thread, 7 frames:"),
        (noise(7, 3, 300, 400), 3, "in a DALI pipeline, 7 frames in chunks of 2 + 2 + 3:"),
        (noise(7, 3, 300, 400), 1, "in a DALI pipeline, 7 frames:"),
        (noise(3, 1200, 1600), 2, "in a DALI pipeline, 4 bands of rows in chunks of 2 + 2:"),
    ],
)
def test_explain_tells_the_schedule_that_runs(value, threads, schedule, runs):
    compose = dalivision.Compose([v2.Resize(64)], num_threads=threads)
    (told,) = compose.explain(value).runs
    compose(value)
    assert schedule in told
    assert ("DALI" in told) == bool(runs)


@pytest.mark.parametrize("error", [KeyError, TypeError, ValueError, ZeroDivisionError])
@pytest.mark.parametrize("call", ["__call__", "batch"])
def test_a_fault_of_ours_is_no_fallback(error, call, monkeypatch):
    def faulty(*arguments):
        raise error("our own fault")

    monkeypatch.setattr("dalivision._rules.torchvision.crops.fill_levels", faulty)
    with pytest.raises(error, match="our own fault"):
        getattr(dalivision.Compose([v2.Pad(17)]), call)(photos(4))


def test_explain_shows_every_choice_and_does_not_mind_strict():
    choice = v2.RandomChoice([v2.Pad(1), torch.clone, v2.RandomInvert()])
    plan = dalivision.Compose([choice], strict=True).explain(photo())
    assert sorted(row.runs_in for row in plan.rows) == ["(container)", "its own code", "kernels", "kernels"]
    (row,) = dalivision.Compose([v2.RandAugment(1)], operators="builtin").explain(as_pil(photo())).rows
    assert "no operator for the step PilWarp" in row.note


@pytest.mark.parametrize("method", ["explain", "preview"])
def test_looking_leaves_the_input_and_the_generators_alone(method):
    def noisy(image):
        return image.add_(random.random() * np.random.rand() * torch.rand(()))

    image = photo() / 255
    before = random_state(), np.random.get_state()[2], image.clone()
    getattr(dalivision.Compose([noisy, v2.RandomResizedCrop(8)]), method)(image)
    assert (random_state(), np.random.get_state()[2]) == before[:2]
    assert torch.equal(image, before[2])


@pytest.mark.parametrize(
    ("recipe", "value"),
    [
        ([v2.ToDtype(torch.float32)], photo().to(torch.int32)),
        ([v2.Resize(9)], PIL.Image.new("I", (20, 20), 999)),
        ([v2.Resize(30), lambda x: v2.functional.pad(x, 9), v2.RandomCrop(20)], photo()),
        *(([transform], value) for transform, value in FALLBACKS.values()),
    ],
)
def test_explain_gives_no_advice_that_would_change_the_result(recipe, value):
    (note,) = (row.note for row in dalivision.Compose(recipe, strict=True).explain(value).rows if row.note)
    assert "; " not in note
    assert note.count(". ") == 0


@pytest.mark.parametrize(
    ("advice", "before", "after"),
    [
        ("set it to True", (v2.Resize(9, antialias=False), as_pil(photo())), (v2.Resize(9), as_pil(photo()))),
        ("pass its copy()", (v1.ToPILImage(), UPSIDE_DOWN), (v1.ToPILImage(), UPSIDE_DOWN.copy())),
    ],
)
@pytest.mark.filterwarnings("ignore:Anti-alias")
def test_advice_ends_the_fallback_and_keeps_the_result(advice, before, after):
    with pytest.raises(dalivision.UnsupportedTransform, match=advice):
        dalivision.Compose(before[:1], strict=True)(before[1])
    assert_same(dalivision.Compose(after[:1], strict=True)(after[1]), before[0](before[1]))


def test_explain_escapes_names_in_html():
    class Sly:
        def __call__(self, image):
            return image

        def __repr__(self):
            return "<script>alert(1)</script>"

    page = dalivision.Compose([Sly()]).explain(photo())._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


def test_a_nested_compose_fuses_unless_it_has_options(always_pipeline, runs):
    for options, count in (({}, 1), ({"operators": "builtin"}, 2)):
        runs.clear()
        dalivision.Compose([v2.Resize(20), dalivision.Compose([v2.RandomInvert(1)], **options)], strict=True)(
            photo()
        )
        assert len(runs) == count


@pytest.mark.parametrize(
    ("transform", "value", "hint"),
    [
        (v1.Resize(8), "cat.jpg", "Decode"),
        (v2.RandomCrop(8), ("cat.jpg", 0), "Decode"),
        (v1.Resize(8), (photo(), 0), "use v2"),
        (v1.ToTensor(), photo(), "ToDtype"),
    ],
)
def test_errors_of_a_half_done_migration_name_the_cure(transform, value, hint):
    with pytest.raises(TypeError, match=hint):
        dalivision.Compose([transform])(value)
