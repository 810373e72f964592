"""What timm and open_clip build runs natively, to the same bits and the same states of the generators."""

import copy
import importlib
import subprocess
import sys

import PIL.Image
import pytest
import timm.data
import torch
from timm.data import auto_augment, random_erasing
from torchvision import transforms as v1
from torchvision.transforms import v2

import dalivision
from dalivision._registry import releases
from tests.support import old_timm, scenarios
from tests.support.files import JPEG
from tests.support.inputs import as_pil, noise, photo
from tests.support.oracle import (
    assert_batch_ends_as_the_loop,
    assert_parity,
    assert_refused,
    assert_same,
    attempt,
)
from tests.support.other_libraries import HAS_OPEN_CLIP

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")

POLICIES = [
    "rand-m9-mstd0.5-inc1", "rand-m20-mmax30-n4-mstd101", "rand-m7-tweights", "rand-t3aw-p1",
    "v0", "v0r-mstd0.5", "original", "originalr", "3a", "augmix-m5-w4-d2", "augmix-m9-b1",
]  # fmt: skip
TRAINING = [
    {},
    {"no_aug": True},
    {"interpolation": "random", "vflip": 0.5, "color_jitter_prob": 0.7, "grayscale_prob": 0.3},
    {"train_crop_mode": "rkrc"},
    {"train_crop_mode": "rkrr", "use_prefetcher": True},
    {"naflex": True, "patchify": True, "max_seq_len": 30},
    *({"re_prob": 0.8, "re_mode": mode, "re_count": 3} for mode in ("const", "rand", "pixel")),
    *({"auto_augment": policy, "interpolation": "random"} for policy in POLICIES),
    {"auto_augment": POLICIES[0], "interpolation": "nearest"},
]
EVALUATION = [
    {"interpolation": "bicubic"},
    {"crop_mode": "squash", "normalize": False},
    {"crop_mode": "border", "crop_border_pixels": 4},
    {"input_size": (3, 48, 80)},
    {"naflex": True, "max_seq_len": 30},
]


def assert_native_and_identical(theirs, seeds=30):
    ours = dalivision.Compose(theirs, strict=True)
    images = [as_pil(photo(90 + 20 * index, 131, index)) for index in range(5)]
    for seed in range(seeds):
        mine, other = (attempt(each, [images[seed % 5]], seed) for each in (ours, theirs))
        assert (mine.error, other.error, mine.state) == (None, None, other.state)
        assert_same(mine.value, other.value)
    assert_batch_ends_as_the_loop(ours, images, 0)


@pytest.mark.parametrize(
    "options", [{"is_training": True, **each} for each in TRAINING] + EVALUATION, ids=str
)
def test_all_that_timm_builds(options):
    assert_native_and_identical(timm.data.create_transform(**{"input_size": 64, **options}))


@pytest.mark.skipif(not HAS_OPEN_CLIP, reason="the recipes extra is not installed")
@pytest.mark.parametrize(
    "options",
    [
        {"is_train": False},
        {"is_train": False, "resize_mode": "longest", "fill_color": 9},
        {"is_train": False, "image_size": (48, 80)},
        {
            "is_train": True,
            "aug_cfg": {
                "color_jitter": (0.3, 0.3, 0.3, 0.1),
                "color_jitter_prob": 0.8,
                "gray_scale_prob": 0.3,
            },
        },
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Unused augmentation")
def test_open_clips_preprocessing(options):
    import open_clip

    theirs = open_clip.image_transform(**{"image_size": 64, **options})
    assert_native_and_identical(theirs)
    for mode in ("L", "RGBA", "P"):
        assert_parity(theirs.transforms, as_pil(photo()).convert(mode), strict=mode == "L")


@pytest.mark.parametrize("name", auto_augment.NAME_TO_OP)
def test_each_operation_at_each_magnitude(name):
    for magnitude in range(21):
        channels = 1 if magnitude % 3 == 0 else 3
        options = {"translate_const": 20, "img_mean": (9, 99, 199)[:channels], "magnitude_max": 15}
        op = auto_augment.AugmentOp(name, 1, magnitude * 0.73, options)
        for size in ((41, 57), (2, 1)):
            assert_parity([op], as_pil(noise(channels, *size)), seed=magnitude, strict=True)


def test_what_timm_refuses_or_reads_in_its_own_way_is_left_to_it():
    rotate = auto_augment.AugmentOp("Rotate", 1)
    assert_refused([rotate], as_pil(photo()[:1]))
    assert_refused([auto_augment.RandAugment([rotate])], photo())
    assert_parity(
        [auto_augment.AugmentOp("Rotate", 1, hparams={"img_mean": 128})], as_pil(photo())
    )  # red, to PIL
    own = copy.copy(rotate)
    own.aug_fn = lambda image, *amounts, **options: image.transpose(PIL.Image.Transpose.FLIP_TOP_BOTTOM)
    for seed in range(6):
        ops = [rotate, own, v1.RandomInvert()]
        for policy in (auto_augment.RandAugment(ops, 3), auto_augment.AugMixAugment(ops)):
            assert_parity([policy], as_pil(photo(64, 64)), seed=seed)


@pytest.mark.parametrize("policy", ["rand-m9-n3-p1", "3a", "augmix"])
def test_with_dalis_operators_the_draws_are_the_same(policy):
    recipe = timm.data.create_transform(64, is_training=True, auto_augment=policy, re_prob=1).transforms
    for seed in range(8):
        calls = (dalivision.Compose(recipe, operators="builtin"), v1.Compose(recipe))
        mine, other = (attempt(each, [as_pil(photo())], seed) for each in calls)
        assert (mine.error, mine.state) == (None, other.state)
        assert (mine.value - other.value).abs().median() < 0.02


def test_erasing_writes_to_the_callers_tensor_as_timm_does():
    erase = random_erasing.RandomErasing(1, mode="pixel", device="cpu")
    for shape in ((3, 40, 50), (2, 3, 40, 50)):
        mine, other = torch.ones(shape), torch.ones(shape)
        attempt(dalivision.Compose([erase], strict=True), [mine], 0)
        attempt(erase, [other], 0)
        assert torch.equal(mine, other)
        assert (mine != 1).any()


def test_a_timm_recipe_from_files_is_one_run():
    theirs = timm.data.create_transform(32, is_training=True, auto_augment=POLICIES[0], re_prob=1)
    recipe = [dalivision.Decode(), v2.ToPILImage(), theirs]
    assert_parity(recipe, JPEG, strict=True)
    assert len(dalivision.Compose(recipe).explain(JPEG).runs) == 1


def test_a_release_that_was_not_checked_falls_back(monkeypatch):
    recipe, image = timm.data.create_transform(32, is_training=True).transforms, as_pil(photo())
    monkeypatch.setitem(releases.CHECKED, "timm.data.transforms", "0123456789ab")
    monkeypatch.setattr(releases, "is_checked", releases.is_checked.__wrapped__)
    assert_parity(recipe, image)
    with pytest.raises(dalivision.UnsupportedTransform, match="has not checked the code of this timm"):
        dalivision.Compose(recipe, strict=True)(image)


def test_with_lazy_images_a_release_that_was_not_checked_still_makes_steps(monkeypatch):
    monkeypatch.setattr(releases, "is_checked", lambda module: False)
    geometry = timm.data.create_transform(32, is_training=True, color_jitter=0).transforms[:2]
    assert_parity(geometry, as_pil(photo()), lazy=True, strict=True)


@pytest.mark.parametrize("release", [f"1.0.{number}" for number in range(8, 20)])
def test_an_old_release_is_native(release, tmp_path, pytestconfig):
    if release != "1.0.8" and not pytestconfig.getoption("--long"):
        pytest.skip("it is for --long")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--retries=0"]
    if subprocess.run([*install, "--target", tmp_path, f"timm=={release}"], capture_output=True).returncode:
        pytest.skip("pip cannot fetch it")
    scenarios.run(old_timm.its_recipes_are_native, release, PYTHONPATH=tmp_path)


def test_neither_library_is_imported():
    program = """
import sys, torchvision  # whose older releases import av
before = set(sys.modules)
import dalivision
assert not {"timm", "open_clip", "av"} & (sys.modules.keys() - before)
"""
    scenarios.launch([sys.executable, "-c", program])


def test_a_compose_stands_for_its_list_unless_it_may_do_more():
    class Twice(v1.Compose):
        def __call__(self, image):
            return super().__call__(super().__call__(image))

    recipe = [v2.Pad(1)]
    for compose in (v1.Compose, v2.Compose, dalivision.Compose):
        assert dalivision.Compose(compose(recipe)).transforms is recipe
    assert dalivision.Compose(Twice(recipe))(photo()).shape == (3, 101, 135)


def test_a_file_has_the_digest_of_its_module(tmp_path, monkeypatch):
    """One release's file lacks its last newline."""
    (tmp_path / "unended.py").write_text("x = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(releases.CHECKED, "unended", releases.digest_of("x = 1"))
    importlib.import_module("unended")
    assert releases.is_checked("unended")
