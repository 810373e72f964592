"""Each sampler, as plain Python and compiled, against torchvision's own draws."""

from array import array

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from dalivision._ir.columns import Scope
from dalivision._random import bulk, samplers
from dalivision._random.rng import Rng
from tests.support.inputs import photo, photos
from tests.support.oracle import ONE_LEVEL, assert_close, assert_parity, assert_refused, assert_same, attempt

DRAWS = 100_000
# In the last few, most attempts fail, or a crop has no room to move.
SIZES = np.array(
    [*np.random.default_rng(0).integers(300, 500, (45, 2)), (8, 8), (8, 9), (9, 8), (10, 800), (700, 9)]
)
IMAGES = [torch.empty(1, 1, 1).expand(1, *size) for size in SIZES.tolist()]
CROP, ERASING = v2.RandomResizedCrop(8), v2.RandomErasing(scale=(0.02, 0.9))


def by_erasing(image):
    *window, value = ERASING.make_params([image]).values()
    return (0,) * 5 if value is None else (1, *window)


def by_v2_crop(image, crop=v2.RandomCrop(8)):  # noqa: B008
    drawn = crop.make_params([image])
    return drawn["top"], drawn["left"]


def by_distortion(image):
    return (1, v2.ColorJitter._generate_value(0.5, 1.5)) if torch.rand(1) < 0.3 else (0, 0)


def by_race(image):
    score = torch.tensor(0.3).div(torch.empty(1).exponential_()).item()
    return (score, 2) if score > 0.4 else (0.4, 1)


# A sampler, its arguments for an image's height and width, and how torchvision makes that draw.
CASES = {
    "coin": (samplers.coin, lambda h, w: (0.3,), lambda image: (not torch.rand(1) >= 0.3,)),
    "coin with tie": (samplers.coin_with_tie, lambda h, w: (0.7,), lambda image: (not torch.rand(1) > 0.7,)),
    "uniform": (
        samplers.uniform,
        lambda h, w: (-0.3, 170),
        lambda image: (v1.GaussianBlur.get_params(-0.3, 170),),
    ),
    "uniform by chance": (samplers.uniform_by_chance, lambda h, w: (0.3, 0.5, 1.5), by_distortion),
    "below": (samplers.below, lambda h, w: (h * w,), lambda image: (int(torch.randint(image.numel(), ())),)),
    "race": (samplers.race, lambda h, w: (0.3, 2, 0.4, 1), by_race),
    "order": (
        samplers.order,
        lambda h, w: (4,),
        lambda image: v1.ColorJitter.get_params(*[None] * 4)[0].tolist(),
    ),
    "v1 corner": (
        samplers.crop_corner,
        lambda h, w: (h - 8, w - 8, True),
        lambda image: v1.RandomCrop.get_params(image, (8, 8))[:2],
    ),
    "v2 corner": (samplers.crop_corner, lambda h, w: (h - 8, w - 8, False), by_v2_crop),
    "crop window": (
        samplers.crop_window,
        lambda h, w: (h, w, *CROP.scale, *CROP.ratio, *CROP._log_ratio.tolist()),
        lambda image: tuple(CROP.make_params([image]).values()),
    ),
    "erased window": (
        samplers.erased_window,
        lambda h, w: (h, w, *ERASING.scale, *ERASING._log_ratio.tolist()),
        by_erasing,
    ),
}


def test_every_sampler_has_a_case():
    known = {each for each in vars(samplers).values() if isinstance(each, samplers.Sampler)}
    assert known == {sampler for sampler, _, _ in CASES.values()}


@pytest.mark.parametrize("name", CASES)
def test_draws_and_the_state_afterwards_are_torchvisions(name):
    sampler, arguments, by_torchvision = CASES[name]
    rounds = DRAWS // len(SIZES)
    torch.manual_seed(5)
    expected = np.array([by_torchvision(image) for image in IMAGES * rounds], np.float64)

    draws, each = Rng(torch.Generator().manual_seed(5)), [arguments(*size) for size in SIZES.tolist()]
    assert np.array_equal([sampler.function(draws, *own) for own in each * rounds], expected)
    assert torch.equal(draws.generator.get_state(), torch.get_rng_state())

    if name == "race" and not bulk._multinomial_uses_exponential_sampling():
        pytest.skip("this torch leaves that draw to MKL, so it is never compiled")
    scope, generator = Scope(), torch.Generator().manual_seed(5)
    results = bulk.add_draw(scope, sampler, arguments(scope.given(), scope.given()))
    table = bulk.run(scope.tape, DRAWS, array("q", SIZES.flat) * rounds, generator)
    assert np.array_equal(table.matrix(results, np.float64), expected)
    assert torch.equal(generator.get_state(), torch.get_rng_state())


@pytest.mark.parametrize(("sampler", "expected"), [(samplers.coin, False), (samplers.coin_with_tie, True)])
def test_a_chance_is_compared_in_float32(sampler, expected):
    first = torch.rand(1, generator=torch.Generator().manual_seed(0)).item()
    for chance in (first - 1e-10, first, first + 1e-10):
        assert bulk.draw_alone(sampler, (chance,), torch.Generator().manual_seed(0)) == [expected]
        assert sampler.function(Rng(torch.Generator().manual_seed(0)), chance) == (expected,)


def generator_with_next(word):
    """Mersenne Twister tempers each word of its state on the way out, so the state gets the inverse."""
    for shift, mask in ((-18, 2**32 - 1), (15, 0xEFC60000), (7, 0x9D2C5680), (-11, 2**32 - 1)):
        tempered = word
        for _ in range(5):
            word = tempered ^ (word << shift if shift > 0 else word >> -shift) & mask
    generator = torch.Generator().manual_seed(0)
    torch.rand(1, generator=generator)
    state = generator.get_state()
    state.numpy()[24:].view(np.uint64)[1] = word  # after the seed, two counters and a flag
    return generator.set_state(state)


@pytest.mark.parametrize("word", [0, 2**24 - 1])
@pytest.mark.parametrize(
    "transform", [v2.ColorJitter(hue=(0.25, 0.5)), v2.GaussianBlur(9, (1, 2)), v2.RandomRotation((100, 200))]
)
def test_a_draw_at_its_bound_is_torchs(transform, word):
    assert torch.rand(1, generator=generator_with_next(word)) == word / 2**24
    images, generator = photos(4, 20, 20), generator_with_next(word)
    if type(transform) is v2.ColorJitter:  # its order takes three words first
        state = generator.get_state()
        words = state.numpy()[24:].view(np.uint64)
        words[4] = words[1]
        generator.set_state(state)
    torch.set_rng_state(generator.get_state())
    expected = torch.stack([transform(image) for image in images])
    assert_close(dalivision.Compose([transform]).batch(images, generator=generator), expected, ONE_LEVEL)


@pytest.mark.parametrize("cls", [v1.RandomInvert, v2.RandomInvert, v1.RandomVerticalFlip, v1.RandomEqualize])
def test_a_draw_just_below_p_goes_as_in_torchvision(cls):
    word, images = int(np.float32(0.7) * 2**24), photos(4, 20, 20)  # as a float32, 0.7 is a little less
    torch.set_rng_state(generator_with_next(word).get_state())
    expected, compose = cls(0.7)(images[0]), dalivision.Compose([cls(0.7)])
    assert torch.equal(compose(images[0], generator=generator_with_next(word)), expected)
    assert torch.equal(compose.batch(images, generator=generator_with_next(word))[0], expected)


def test_a_size_that_hangs_on_the_last_bit_of_exp_is_torchvisions():
    """On so large an image, one size in a few is close enough to a tie."""
    side, crop, count = 2**21, v2.RandomResizedCrop(8, ratio=(0.1, 9)), 600
    torch.manual_seed(0)
    expected = [
        [*crop.make_params([IMAGES[0][:, :1, :1].expand(1, side, side)]).values()] for _ in range(count)
    ]
    scope, bounds = Scope(), (*crop.scale, *crop.ratio, *crop._log_ratio.tolist())
    window = bulk.add_draw(scope, samplers.crop_window, (side, side, *bounds))
    assert bulk.run(scope.tape, count, array("q"), torch.Generator().manual_seed(0)).rows(window) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize(
    "crop",
    [
        v2.RandomIoUCrop(trials=5),
        v2.RandomIoUCrop(0.1, 0.7, 0.9, 1.3, [0.2, 0.99999999, 0.35, 2], 9),
        v2.RandomIoUCrop(sampler_options=[0.0]),
    ],
)
def test_iou_crops_are_torchvisions_without_its_draws(crop, dtype, monkeypatch):
    generator, samples = torch.Generator().manual_seed(0), []
    for n in range(60):
        corners, sides = torch.rand(2, n % 5 + (len(crop.options) == 1), 2, generator=generator) * 45
        values = torch.cat([corners + 1, sides + corners * (n % 2) + 2], 1).to(dtype)
        boxes = tv_tensors.BoundingBoxes(values, format=["XYWH", "XYXY"][n % 2], canvas_size=(97, 131))
        samples.append((photo(), boxes))
    expected = attempt(lambda: list(map(crop, samples)), [], 0)
    monkeypatch.setattr("dalivision._trace.tracer.Tracer.make_params", None)
    ours = attempt(lambda: dalivision.Compose([crop]).batch(samples, collate=False), [], 0)
    assert (ours.error, ours.state) == (None, expected.state)
    assert_same(ours.value, expected.value)


def test_unusual_iou_crops_go_as_in_torchvision():
    def boxes(size, dtype):
        return tv_tensors.BoundingBoxes([[0, 0, 90, 80]], format="XYXY", canvas_size=size, dtype=dtype)

    for dtype in (torch.float64, torch.uint8, torch.bfloat16):
        assert_parity([v2.RandomIoUCrop(sampler_options=[0.1])], photo(), boxes((97, 131), dtype))
    assert_refused([v2.RandomIoUCrop(sampler_options=[0.1])], photo(1, 9), boxes((1, 9), torch.float32))
    assert_refused([v2.RandomIoUCrop(sampler_options=[])], photo(), boxes((97, 131), torch.float32))
