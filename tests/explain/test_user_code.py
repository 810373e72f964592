"""`explain` lists each call that needs pixels, and recommends `lazy=True` only where that helps."""

import random
import re

import numpy as np
import PIL.ImageFilter
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import dalivision
from dalivision import Compose
from dalivision._lazy.forced import Forced, describe_forced
from dalivision._lazy.session import current_session
from tests.support import styles
from tests.support.inputs import as_pil, photo
from tests.support.oracle import assert_same

F = v2.functional


def explained(*recipe, image=None, **options):
    return " ".join(repr(Compose(recipe, **options).explain(image or photo())).split())


def reads(image):
    image = image.flip(-1)
    return image - image.min()


def forces_in_four_ways(image):
    array = np.asarray(image.resize((20, 20)))
    median = image.resize((30, 30)).filter(PIL.ImageFilter.MedianFilter())
    noise = torch.randn_like(v1.functional.to_tensor(image))
    return array, median, noise, random.random() < 0.3 and F.adjust_gamma(F.pil_to_tensor(image), 2)


@pytest.mark.parametrize("lazy", [False, True])
def test_every_call_that_forces_pixels_is_listed_once_with_its_place_and_cure(lazy):
    lines = Compose([forces_in_four_ways], lazy=lazy).explain(as_pil(photo())).forced
    first = forces_in_four_ways.__code__.co_firstlineno + 1
    assert [line.split(". ")[0] for line in lines] == [
        f"{name} at {__file__}:{first + n}"
        for n, name in enumerate(["np.array", "filter", "randn_like", "adjust_gamma"])
    ]
    assert "pil_to_tensor" in lines[0]
    assert "on the batch" in lines[2]


def test_a_stock_transform_that_falls_back_inside_user_code_is_named_with_its_reason():
    inner = v2.Compose([v2.RandomInvert(1), v2.ToDtype(torch.int32, scale=True)])
    (line,) = Compose([lambda x: inner(x)], lazy=True).explain(photo()).forced
    assert re.match(r"ToDtype at .*test_user_code.py:\d+\. .* to torch.int32 is not translated", line)


def test_strict_names_the_cure():
    with pytest.raises(dalivision.UnsupportedTransform, match=r"for min\. It reads the pixels' values"):
        Compose([reads], lazy=True, strict=True)(photo())


def test_forced_calls_are_timed_and_sorted_by_their_share():
    def code(image):
        reads(image)
        found.extend(current_session().forced)

    found = []
    Compose([code], lazy=True)(photo())
    assert [(each.operation, each.seconds > 0) for each in found] == [("min", True)]
    calls = [Forced("min", "torch", "a.py", 1, 0.1), *[Forced("max", "torch", "\x1b.py", 2, 0.25)] * 2]
    assert [line.split(". It")[0] for line in describe_forced(calls, 2.0)] == [
        r"max at \x1b.py:2 (2x, 25% of the time)",
        "min at a.py:1 (1x, 5% of the time)",
    ]


def test_lazy_is_recommended_where_it_helps():
    assert "With lazy=True it would make steps: resize." in explained(lambda x: F.resize(x, [9, 9]).min())
    assert "With lazy=True it would need no pixels" in explained(v2.ToPILImage(), lambda x: x.convert("RGB"))
    assert "would make steps: flip." in explained(lambda x: x.flip(-1) if random.random() < 0.3 else x)
    inner = v1.Compose([v1.Resize(20), v1.ColorJitter(0.2)])
    assert "would make steps: resize > brightness." in explained(lambda x: inner(x).numpy())
    assert "With lazy=True it would make steps" in explained(styles.MultiCrop(), image=as_pil(photo()))


@pytest.mark.parametrize(
    "recipe",
    [
        [reads],
        [torch.sort],
        [lambda x: x],
        [v2.Resize(30), lambda x: x.numpy()],
        [lambda x: F.resize(x, [9, 9]) if type(x) is torch.Tensor else 1 / 0],
        [lambda x: F.resize(x, [9, 9 + (type(x) is torch.Tensor)])],
    ],
)
def test_lazy_is_not_recommended_elsewhere(recipe):
    assert "lazy=True" not in explained(*recipe)


def test_the_rows_of_lazy_code_show_its_steps():
    assert "It needs pixels" in explained(lambda x: reads(x) if random.random() < 0.3 else x, lazy=True)
    row = r"own code reads It needs pixels at .*\.py:\d+, for min\. It makes steps: flip\."
    assert re.search(row, explained(reads, lazy=True))
    text = explained(v2.Resize(20), lambda x: x.float() * 2 - 1, lazy=True)
    assert "It makes steps: convert > calculate > calculate." in text
    assert "thread: resize > calculate batch()" in text


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("make", [torch.clone, as_pil])
def test_an_image_that_is_kept_during_the_trial_is_real_and_right_afterwards(make, fails):
    def code(image):
        kept.append(F.invert(image))
        if fails and type(image) is not type(make(photo())):
            raise TypeError("not the exact type")
        return image

    kept = []
    Compose([code]).explain(make(photo()))
    for image in kept:
        assert_same(image, F.invert(make(photo())))
