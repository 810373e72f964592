"""PIL's own calls on lazy images, with Pillow on real images as the oracle."""

import random

import numpy as np
import PIL.Image
import pytest
from PIL import ImageOps
from PIL.Image import Resampling

from dalivision import Compose
from tests.support.inputs import as_pil, noise

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")
FILTERS = [Resampling(number) for number in range(6)]


def photo(channels=3, height=61, width=83):
    image = as_pil(noise(channels, height, width))
    image.info["dpi"] = (72, 72)
    return image


def described(value):
    if isinstance(value, list | tuple):
        return list(map(described, value))
    if isinstance(value, PIL.Image.Image):
        return type(value), value.mode, value.size, value.info, dict(value.getexif()), value.tobytes()
    return value


def outcome(function, image):
    try:
        result = function(image)
    except (TypeError, ValueError, IndexError) as error:
        return type(error)
    return described([result, image])


def assert_as_in_pillow(function, make=photo, *, stays_lazy):
    """Under `strict`, a need for pixels is an error."""
    expected = outcome(function, make())
    assert outcome(Compose([function], lazy=True, strict=stays_lazy), make()) == expected
    return expected


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("crop", [(1, 2, 30, 40)]),
        ("resize", [(9, 7)]),
        ("point", [lambda level: level // 2]),
        ("thumbnail", [(9, 9)]),
        ("paste", [7, (0, 0, 5, 5)]),
        ("__exit__", [None, None, None]),
        ("__eq__", [photo()]),
    ],
)
def test_a_bound_method_outlives_materialization(name, arguments):
    def function(image):
        image = image.copy()
        method = getattr(image, name)
        image.load()[0, 0] = (1, 2, 3)
        return method(*arguments), image

    assert isinstance(assert_as_in_pillow(function, stays_lazy=False), list)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.resize(side // 2 for side in x.size),
        lambda x: x.resize(size=reversed(x.size), resample=2, reducing_gap=np.float32(2)),
        lambda x: x.resize(iter((5, 5)), 99),
        lambda x: x.crop(side for side in (1, 2, 30, 40)),
        lambda x: x.reduce(2, iter((1, 2, 30, 0))),
        lambda x: x.point(level // 3 for level in range(768)),
        lambda x: x.transform((9, 9), 0, iter((1, 0, 0, 0, 1, 0))),
    ],
)
def test_an_iterator_is_consumed_once(function):
    assert_as_in_pillow(function, stays_lazy=False)


@pytest.mark.parametrize("kind", [list, np.array])
def test_an_argument_may_be_changed_after_the_call(kind):
    def function(image):
        size, box, matrix = kind([40, 30]), [1, 2, 70, 50], [1, 0.2, 0, 0, 1, 3]
        table = kind([level // 3 for level in range(768)])
        result = image.resize(size, box=box).point(table).transform((40, 30), 0, matrix).crop(box)
        for argument in (size, box, matrix, table):
            argument[1] += 5
        return result

    assert_as_in_pillow(function, stays_lazy=True)


def random_box(rng, size, number):
    (left, right), (top, bottom) = (
        (0, side) if rng.random() < 0.3 else (number(0, side // 2 - 1), number(side // 2, side))
        for side in size
    )
    return left, top, right, bottom


@pytest.mark.parametrize("resample", FILTERS, ids=lambda each: each.name)
def test_resize_with_a_box_and_a_reducing_gap(resample):
    rng = random.Random(resample)
    for _ in range(40):
        shape = rng.choice([1, 3]), rng.choice([2, 9, 64, 330]), rng.choice([3, 33, 130])
        size = rng.choice([1, 7, 40, shape[2]]), rng.choice([1, 8, 90, shape[1]])
        box = rng.choice(
            [None, *(random_box(rng, shape[:0:-1], each) for each in (rng.randint, rng.uniform))]
        )
        arguments = size, resample, box, rng.choice([None, 1, 2.5])
        assert_as_in_pillow(lambda x, a=arguments: x.resize(*a), lambda s=shape: photo(*s), stays_lazy=True)


@pytest.mark.parametrize("factor", [1, 2, 3, 7, (1, 4), (5, 2), 200])
def test_reduce(factor):
    for channels in (1, 3):
        for function in (lambda x: x.reduce(factor), lambda x: x.rotate(180).reduce(factor, (3, 5, 80, 44))):
            assert_as_in_pillow(function, lambda c=channels: photo(c), stays_lazy=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.resize((9, 9), box=(-1, 0, 9, 9)),
        lambda x: x.resize((9, 9), box=(0, 0, 84, 9)),
        lambda x: x.resize((9, 9), box=(5, 5, 5, 9)),
        lambda x: x.resize((9, 9), box=(0, 0, 9)),
        lambda x: x.resize((9, 9), reducing_gap=0.5),
        lambda x: x.resize((0, 9)),
        lambda x: x.reduce(0),
        lambda x: x.reduce(2.0),
        lambda x: x.reduce(2, (0.5, 0, 9, 9)),
        lambda x: x.crop((9, 9, 1, 1)),
        lambda x: x.convert("no such mode"),
    ],
)
def test_odd_arguments_are_left_to_pillow(function):
    assert_as_in_pillow(function, stays_lazy=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ImageOps.fit(x, (30, 40), bleed=0.03, centering=(0.2, 0.9)),
        lambda x: ImageOps.contain(x, (30, 40), Resampling.HAMMING),
        lambda x: (y := x.copy(), y.thumbnail((11, 30)))[0],
        lambda x: (y := x.copy(), y.thumbnail((100, 100)))[0],
        lambda x: (x.load(), y := x.rotate(9), y.load())[1],
    ],
)
def test_it_stays_lazy(function):
    for channels in (1, 3):
        assert_as_in_pillow(function, lambda c=channels: photo(c), stays_lazy=True)
