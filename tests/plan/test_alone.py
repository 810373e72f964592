"""A call on one sample uses its list's plan, once that list is in steady use."""

import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from dalivision import Compose
from dalivision._driver import run as driver
from dalivision._plan import fingerprint
from tests.support.catalogue import CASES
from tests.support.inputs import INPUTS, as_pil, detection_sample, photo, photos
from tests.support.oracle import ONE_LEVEL, assert_close, assert_same, attempt

FLOAT = v2.ToDtype(torch.float32, scale=True)


@pytest.fixture
def traced(monkeypatch):
    """There is no pause. It lists the calls that were traced on their own all the same."""
    calls, trace = [], driver._trace_each
    monkeypatch.setattr(fingerprint, "PAUSE", 0)
    monkeypatch.setattr(driver, "_trace_each", lambda *arguments: calls.append(1) or trace(*arguments))
    fingerprint._entries.clear()
    return calls


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_planned_call_ends_as_one_that_is_traced(case, traced):
    compose = Compose([case.transform, v2.RGB(), v2.Pad(1)])
    for seed, name in enumerate(("photo", "video", "float gray", "pil photo")):
        attempt(compose, [value := INPUTS[name]()], 0)
        ours = attempt(compose, [value], seed)
        expected = attempt(lambda x=value: compose.batch([x], collate=False)[0], [], seed)
        assert (type(ours.error), ours.state) == (type(expected.error), expected.state)
        assert_same(ours.value, expected.value)


def test_steady_calls_are_not_traced(traced):
    compose = Compose([v2.RandomResizedCrop(9), v2.RandomHorizontalFlip(), v2.ToImage(), FLOAT])
    for inputs in ([photo()], [as_pil(photo()), 3], [{"clip": tv_tensors.Video(photos(3)), "name": "a"}]):
        compose(*inputs)
        traced.clear()
        ours, theirs = (attempt(each, inputs, 1) for each in (compose, v2.Compose(compose.transforms)))
        assert (ours.state, traced) == (theirs.state, [])
        assert_close(ours.value, theirs.value, ONE_LEVEL._replace(floats=1.01 / 255))


def test_what_follows_a_leading_callable_has_a_plan(traced):
    recipe = [lambda image: image.convert("RGB"), v1.RandomResizedCrop(8), v1.ToTensor()]
    compose, image = Compose(recipe), as_pil(photo()).convert("RGBA")
    for seed in range(4):
        ours, theirs = (attempt(each, [image], seed) for each in (compose, v1.Compose(recipe)))
        assert ours.state == theirs.state
        assert_close(ours.value, theirs.value, ONE_LEVEL)
    assert len(traced) == 1


def test_what_a_plan_cannot_serve_is_still_right(traced):
    crop, convert = Compose([v2.CenterCrop(9)]), Compose([v2.RandomCrop(50), FLOAT])
    for _ in range(3):
        image = photo()
        assert crop(image).untyped_storage().data_ptr() == image.untyped_storage().data_ptr()
        assert convert(image).shape == (3, 50, 50)
        assert convert((image / 255).requires_grad_()).requires_grad
        assert convert(*detection_sample())[1]["boxes"].canvas_size == (50, 50)
        with pytest.raises(ValueError, match="larger than"):
            convert(photo(9, 9))


def test_every_kind_of_edit_takes_effect(traced, monkeypatch):
    class Wide(v2.Pad):
        padding_mode = "constant"

    pad, mean, inner = Wide([1, 2]), torch.zeros(3), torch.nn.Sequential(v2.RandomInvert(1))
    del pad.padding_mode
    compose = Compose([pad, inner, FLOAT, v1.Normalize(mean, [1.0] * 3)])
    for edit in (
        lambda: pad.padding.append(3) or pad.padding.append(4),
        lambda: pad.padding.__setitem__(0, 1.0),
        lambda: pad.padding.__setitem__(0, 5),
        lambda: pad._fill.update(others=9),
        lambda: setattr(Wide, "padding_mode", "edge"),
        lambda: mean.data.add_(1),
        lambda: inner.append(v2.RandomVerticalFlip(1)),
        lambda: setattr(inner[0], "__class__", v2.RandomAutocontrast),
        lambda: monkeypatch.setattr(v1.functional, "normalize", lambda x, *_: x),
        monkeypatch.undo,
        lambda: inner[1].register_forward_hook(lambda module, inputs, output: output // 2),
    ):
        for _ in range(40):
            attempt(compose, [photo(9, 9)], 0)
        edit()
        ours, theirs = (attempt(each, [photo(9, 9)], 0) for each in (compose, v2.Compose(compose.transforms)))
        assert type(ours.error) is type(theirs.error)
        assert_close(ours.value, theirs.value)


def test_a_list_that_is_edited_for_each_call_is_seldom_planned(monkeypatch):
    plans, trace, compose = [], driver.plans._trace, Compose([v2.Resize(9), FLOAT])
    monkeypatch.setattr(driver.plans, "_trace", lambda *arguments: plans.append(1) or trace(*arguments))
    for side in range(1, 100):
        compose.transforms[0].size = [side, 3]
        assert compose(photo()).shape == (3, side, 3)
    assert 2 <= len(plans) <= 4
