"""A script gives lazy code what the translators would: the same draws, steps, aliases and strides."""

from unittest import mock

import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from dalivision import Compose
from dalivision._lazy.state import STATE
from dalivision._plan import scripts
from tests.support import styles
from tests.support.catalogue import CASES, MEAN, STD
from tests.support.counting import count_calls
from tests.support.inputs import as_pil, photo, photos
from tests.support.oracle import assert_batch_ends_as_the_loop, assert_parity, assert_same, attempt

JITTER = [v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), v2.RandomGrayscale(0.3)]
TRANSFORMS = [case.transform for case in CASES if scripts._is_scripted(case.transform)] + [
    styles.train_list(),
    v2.Compose([v2.RandomResizedCrop(30), *JITTER, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
    *(api.Resize(size) for api in (v1, v2) for size in (97, (97, 131))),  # these change nothing
    *(api.RandomResizedCrop((97, 131), (1, 1), (131 / 97,) * 2) for api in (v1, v2)),
    v1.RandomCrop((97, 131)),
]
IMAGES = [
    photo,
    lambda: photo()[:1],
    lambda: tv_tensors.Image(photo() / 255),
    lambda: photos(2).contiguous(memory_format=torch.channels_last),
    lambda: as_pil(photo()),
    lambda: as_pil(photo()[:1]),
]


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(scripts, "PAUSE", 0)
    monkeypatch.setattr(scripts, "_COST_OF_A_TAPE", 1)
    monkeypatch.setattr(scripts, "_runs", scripts.Recent(256))


def describe(transform, image):
    """Calls the transform in lazy code, and returns its result and what else that code could tell."""

    def code(lazy):
        result = transform(lazy)
        state = vars(result).get(STATE)
        steps = state and [step for step in state.picture().steps if not step.holds_tensors]
        facts.extend((result is lazy, type(result).__name__, steps, state and state.base is not None))
        facts.append(result.stride() if torch.is_tensor(result) else result.info)
        return result

    facts = []
    return Compose([code], lazy=True)(image), facts


@pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda each: type(each).__name__)
def test_a_script_gives_what_the_translators_do(transform):
    for seed, make in enumerate(IMAGES * 2):
        scripted = attempt(describe, [transform, make()], seed)
        with mock.patch.object(scripts.Run, "is_due", return_value=False):
            traced = attempt(describe, [transform, make()], seed)
        assert (type(scripted.error), scripted.state) == (type(traced.error), traced.state)
        if traced.error is None:
            assert scripted.value[1] == traced.value[1]
            assert_same(scripted.value[0], traced.value[0])


def test_a_script_takes_less_work():
    compose, images = Compose([styles.MultiCrop()], lazy=True), [as_pil(photo(40, 40))] * 2
    scripted = count_calls(lambda: attempt(compose.batch, [images], 0))
    with mock.patch.object(scripts.Run, "is_due", lambda run: False):
        assert scripted < 0.8 * count_calls(lambda: attempt(compose.batch, [images], 0))
    assert_batch_ends_as_the_loop(compose, images, 0)


def test_edits_hooks_and_patches_take_effect_at_once():
    def check():
        for seed in range(3):
            assert_parity([lambda x: whole(x)], as_pil(photo()), seed=seed, lazy=True)

    whole = v1.Compose([v1.RandomResizedCrop(20), v1.ToTensor(), v1.Normalize(list(MEAN), STD)])
    check()
    whole.transforms[0].size = (9, 9)
    check()
    whole.transforms[2].mean[0] = 0.1
    check()
    with mock.patch.object(v1.RandomResizedCrop, "get_params", staticmethod(lambda *_: (1, 2, 30, 40))):
        check()
    check()
    with whole.transforms[2].register_forward_hook(lambda module, inputs, output: -output):
        check()
    check()
    whole.transforms.append(lambda x: x + 1)
    check()


def test_a_script_draws_from_the_given_generator():
    whole, images = styles.train_list(), [as_pil(photo())] * 3
    result = Compose([lambda x: whole(x)], lazy=True).batch(
        images, generator=torch.Generator().manual_seed(5)
    )
    assert_same(result, attempt(lambda: torch.stack(list(map(whole, images))), [], 5).value)


def test_an_edit_that_makes_normalize_write_in_place_is_honoured():
    normalize = v2.Normalize(MEAN, STD)
    for normalize.inplace in (False, False, True, True, True):
        ours, theirs = photo() / 255, photo() / 255
        assert_same(Compose([lambda x: normalize(x)], lazy=True)(ours), normalize(theirs))
        assert_same(ours, theirs)
