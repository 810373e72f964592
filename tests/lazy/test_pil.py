"""PIL's own calls on lazy images, with Pillow on real images as the oracle."""

import io
import pickle
import random
from unittest import mock

import numpy as np
import PIL.Image
import pytest
from PIL import ImageDraw, ImageEnhance, ImageFilter, ImageOps, PngImagePlugin
from PIL.Image import Resampling
from torchvision.transforms import functional as v1

from dalivision import Compose
from dalivision._base.versions import PILLOW
from dalivision._io.encoded import Encoded
from dalivision._ir.picture import Picture
from dalivision._lazy import pil
from dalivision._lazy.pil_calls import KNOWN_CALLS
from dalivision._lazy.session import current_session
from dalivision._lazy.state import LazyState
from tests.support.inputs import as_pil, noise

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")
FILTERS = [Resampling(number) for number in range(6)]
TAKES_ANY_SIZE = pytest.mark.skipif(PILLOW == (10, 4), reason="its resize takes only a tuple or a list")


def photo(channels=3, height=61, width=83):
    image = as_pil(noise(channels, height, width)).copy()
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
@TAKES_ANY_SIZE
def test_an_iterator_is_consumed_once(function):
    assert_as_in_pillow(function, stays_lazy=False)


@TAKES_ANY_SIZE
def test_a_generator_as_the_size_stays_lazy():
    assert_as_in_pillow(lambda x: x.resize(side // 2 for side in x.size), stays_lazy=True)


@pytest.mark.parametrize("kind", [list, pytest.param(np.array, marks=TAKES_ANY_SIZE)])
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


def in_place(change):
    """Returns a function that changes a copy of its image, and returns that."""
    return lambda image: (copy := image.copy(), change(copy))[0]


def pasted(image, size=(100, 70), box=(5, -3), mode=None, colour="teal"):
    canvas = PIL.Image.new(mode or image.mode, size, colour)
    canvas.paste(image, box)
    return canvas


def oriented(channels=3, orientation=6):
    image, exif = photo(channels), PIL.Image.Exif()
    exif[ORIENTATION], exif[0x010F] = orientation, "maker"
    image.info["exif"] = exif.tobytes()
    return image


ORIENTATION = 0x0112
EXAMPLES = {
    "Image.Image.convert": lambda x: (x.convert("L"), x.convert("RGB")),
    "Image.Image.copy": lambda x: x.copy(),
    "Image.Image.crop": lambda x: (x.crop((1.5, 2, 30, 40)), x.crop((-5, 2, 99, 40))),
    "Image.Image.filter": lambda x: x.filter(ImageFilter.GaussianBlur(1.5)),
    "Image.Image.getexif": lambda x: (y := x.copy(), y.getexif()[ORIENTATION]),
    "Image.Image.load": lambda x: (x.load(), y := x.rotate(9), y.load())[1],
    "Image.Image.paste": lambda x: [
        pasted(x),
        pasted(x, (20, 20), None, "RGB", 0x123456),
        pasted(x, (20, 20), (50, 50), "L", None),
        pasted(x, box=(1, 1, 84, 62), colour=(9,) * len(x.mode)).resize((30, 30)),
    ],
    "Image.Image.point": lambda x: x.point(lambda level: level * 1.3),
    "Image.Image.reduce": lambda x: x.reduce(3),
    "Image.Image.resize": lambda x: x.resize((41, 30)),
    "Image.Image.rotate": lambda x: x.rotate(30, Resampling.NEAREST, expand=True, fillcolor=200),
    "Image.Image.thumbnail": lambda x: [in_place(lambda y, n=n: y.thumbnail((n, 99)))(x) for n in (11, 99)],
    "Image.Image.transform": lambda x: x.transform((40, 50), 0, (1, 0.3, 2, 0, 1, 3)),
    "Image.Image.transpose": lambda x: list(map(x.transpose, range(7))),
    **{
        f"ImageEnhance.{name}": lambda x, name=name: list(
            map(getattr(ImageEnhance, name)(x).enhance, (0, 0.4, 1, 1.7))
        )
        for name in ("Brightness", "Color", "Contrast", "Sharpness")
    },
    **{
        f"ImageOps.{name}": lambda x, name=name: getattr(ImageOps, name)(x)
        for name in ("autocontrast", "equalize", "flip", "grayscale", "invert", "mirror", "solarize")
    },
    "ImageOps.contain": lambda x: ImageOps.contain(x, (30, 40), Resampling.HAMMING),
    "ImageOps.cover": lambda x: getattr(ImageOps, "cover", ImageOps.contain)(x, (30, 40)),  # from 10.1
    "ImageOps.crop": lambda x: ImageOps.crop(x, 4),
    "ImageOps.exif_transpose": lambda x: (
        ImageOps.exif_transpose(ImageOps.exif_transpose(x)),
        in_place(lambda y: ImageOps.exif_transpose(y, in_place=True))(x),
    ),
    "ImageOps.expand": lambda x: (ImageOps.expand(x, (1, 2, -3, 4), "white"), v1.pad(x, [3, 4], fill=7)),
    "ImageOps.fit": lambda x: ImageOps.fit(x, (30, 40), bleed=0.03, centering=(0.2, 0.9)),
    "ImageOps.pad": lambda x: (ImageOps.pad(x, (50, 50)), ImageOps.pad(x, (90, 20), color=99)),
    "ImageOps.posterize": lambda x: ImageOps.posterize(x, 3),
    "ImageOps.scale": lambda x: ImageOps.scale(x, 0.6),
}


@pytest.mark.parametrize("name", [call.name for call in KNOWN_CALLS])
def test_each_known_call_stays_lazy(name):
    for channels in (1, 3):
        expected = assert_as_in_pillow(EXAMPLES[name], lambda c=channels: oriented(c), stays_lazy=True)
        assert isinstance(expected, list)


@pytest.mark.parametrize("name", [call.name for call in KNOWN_CALLS])
def test_each_known_call_gives_pixels_at_once(name):
    assert_as_in_pillow(lambda x: described(EXAMPLES[name](x)), oriented, stays_lazy=False)


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation(orientation):
    assert_as_in_pillow(
        EXAMPLES["ImageOps.exif_transpose"], lambda: oriented(3, orientation), stays_lazy=True
    )


def scribble(image):
    ImageDraw.Draw(image).line((0, 0, 20, 9), fill="white")


def enhance_after_a_write(image):
    enhancers = [getattr(ImageEnhance, name)(image) for name in ("Color", "Contrast", "Sharpness")]
    image.paste("red", (0, 0, 30, 30))
    return [(each.enhance(0.5), each.degenerate) for each in enhancers]


def draw_around_a_paste(image):
    canvas = PIL.Image.new("RGB", (99, 99), "blue")
    draw = ImageDraw.Draw(canvas)
    canvas.paste(image, (3, 3))
    draw.point((5, 5))
    return canvas


def write_through_an_early_access(image):
    copy = image.copy()
    pixels, before = copy.load(), copy.rotate(180)
    pixels[1, 2], pixels[2, 1] = pixels[0, 0], (1, 2, 3)
    return before, copy, copy.rotate(180)


@pytest.mark.parametrize(
    "function",
    [
        enhance_after_a_write,
        draw_around_a_paste,
        write_through_an_early_access,
        lambda x: x.thumbnail((20, 20)),
        lambda x: ImageOps.exif_transpose(x, in_place=True),
        lambda x: (canvas := pasted(x), scribble(x), canvas.paste(x, (40, 40)))[0],
        lambda x: (y := x.copy(), y.getexif().pop(ORIENTATION))[0],
        lambda x: (y := x.copy(), y.close(), y.crop((0, 0, 5, 5))),
        lambda x: pasted(x, box=(0, 0, 9, 9)),
        lambda x: pasted(x, colour=(300, -1, 0)),
        lambda x: pasted(x, mode="RGBA"),
        lambda x: pickle.loads(pickle.dumps(PIL.Image.new("L", [4, 5], 3))),
        lambda x: PIL.Image.new("RGB", (4, 5), "no such colour"),
        lambda x: PIL.Image.new("RGB", (4, 5), "red"),
        lambda x: ImageEnhance.Contrast(x).enhance(-1),
        lambda x: ImageOps.autocontrast(x, cutoff=5),
        lambda x: ImageOps.expand(x.convert("P").resize((9, 9)), 2, 255),
    ],
)
def test_writes_aliases_and_calls_that_need_pixels(function):
    assert_as_in_pillow(function, oriented, stays_lazy=False)


def random_statement(rng):
    """Returns a function of two images. Its result, if any, joins the program's images."""
    a, b, factor, resample = rng.randint(1, 40), rng.randint(1, 40), rng.uniform(0, 2), rng.choice(FILTERS)
    enhancer = getattr(ImageEnhance, rng.choice(["Brightness", "Color", "Contrast", "Sharpness"]))
    return rng.choice(
        [
            lambda x, y: x,
            lambda x, y: x.copy(),
            lambda x, y: x.convert(y.mode),
            lambda x, y: x.convert("L"),
            lambda x, y: x.crop((a - 9, b - 9, a + b, 2 * b)),
            lambda x, y: x.resize((a, b), resample, reducing_gap=1 + factor),
            lambda x, y: x.resize(y.size, resample),
            lambda x, y: x.reduce((1 + a % 3, 1 + b % 3)),
            lambda x, y: x.transpose(a % 7),
            lambda x, y: x.rotate(9 * a, expand=b % 2, fillcolor=b),
            lambda x, y: enhancer(x).enhance(factor),
            lambda x, y: ImageOps.fit(x, (a, b), resample),
            lambda x, y: ImageOps.expand(x, (a % 5, b % 5), b),
            lambda x, y: ImageOps.solarize(x, 5 * a),
            lambda x, y: ImageOps.exif_transpose(x, in_place=a % 2),
            lambda x, y: PIL.Image.new(x.mode, (a, b), a),
            lambda x, y: pasted(x, y.size, (a - 20, b - 20), y.mode),
            lambda x, y: x.paste(y, (a - 20, b - 20)) if x is not y else None,
            lambda x, y: x.thumbnail((a, b), resample),
            lambda x, y: x.load() and None,
            lambda x, y: x.load().__setitem__((0, 0), a),
            lambda x, y: scribble(x),
            lambda x, y: x.info.update(note=a),
            lambda x, y: x.info.clear(),
            lambda x, y: PIL.Image.fromarray(np.array(x)).copy(),
        ]
    )


def random_program(seed):
    def program(image):
        rng, images = random.Random(seed), [image]
        for _ in range(rng.randint(1, 10)):
            result = random_statement(rng)(rng.choice(images[-3:]), rng.choice(images))
            images += [] if result is None else [result]
        return rng.choices(images[1:] or images, k=3)

    return program


def aliases(images):
    return [[each is other for each in images] for other in images]


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_random_programs(first_seed):
    for seed in range(first_seed, first_seed + 100):
        program, theirs, ours = (
            random_program(seed),
            *(oriented(1 + seed % 3 // 2 * 2, seed % 9) for _ in "ab"),
        )
        expected, found = program(theirs), Compose([program], lazy=True)(ours)
        assert described([found, ours]) == described([expected, theirs]), seed
        assert aliases(found) == aliases(expected), seed


def saved(kind):
    image, text, file = oriented(), PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text("author", "somebody")
    image.save(file, kind, exif=image.info["exif"], pnginfo=text)
    return file.getvalue()


def open_lazily(data):
    opened = PIL.Image.open(io.BytesIO(data))
    picture = Picture(Encoded(data, None, opened.height, opened.width, False), None)
    picture.kind, picture.original = PIL.Image.Image, opened
    return pil.wrap(LazyState(current_session(), picture))


def assert_file_as_in_pillow(function, kind, *, stays_lazy):
    data = saved(kind)
    compose = Compose([lambda _: function(open_lazily(data))], lazy=True, strict=stays_lazy)
    assert described(compose(photo())) == described(function(PIL.Image.open(io.BytesIO(data))))


def loaded(image):
    with image:
        image.load()
    return image


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("function", "stays_lazy"),
    [
        (lambda x: ImageOps.exif_transpose(loaded(x)).convert("RGB"), True),
        (lambda x: (ImageOps.exif_transpose(x, in_place=True), x.convert("L")), True),
        (lambda x: (x.thumbnail((50, 50)), x.copy(), x.format), True),
        (lambda x: (loaded(x).thumbnail((9, 9)), x.copy()), True),
        (lambda x: (x.copy(), x.close()), True),
        (lambda x: x, False),
        (lambda x: (loaded(x).getpixel((1, 1)), getattr(x, "text", None)), False),
        (lambda x: (x.thumbnail((9, 9)), x, getattr(x, "text", None)), False),
        (lambda x: (x.draft("L", (9, 9)), x.copy()), False),
        (lambda x: (y := x.copy(), x.copy().tobytes(), scribble(x), y.tobytes(), x), False),
    ],
)
def test_a_file_that_is_not_decoded_yet(kind, function, stays_lazy):
    assert_file_as_in_pillow(function, kind, stays_lazy=stays_lazy)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_random_programs_on_a_file(kind):
    for seed in range(60):
        assert_file_as_in_pillow(random_program(seed), kind, stays_lazy=False)


def test_the_patches_of_a_file_decode_it_once():
    def patches(_):
        image = open_lazily(saved("JPEG")).convert("RGB")
        crops = [image.crop((at, at, at + 9, at + 9)) for at in range(3)]
        return [np.asarray(each).shape for each in (*crops, image.resize((300, 300)))]

    with mock.patch.object(PIL.Image, "_getdecoder", wraps=PIL.Image._getdecoder) as get_decoder:
        assert Compose([patches], lazy=True)(photo()) == [(9, 9, 3)] * 3 + [(300, 300, 3)]
    assert [call.args[1] for call in get_decoder.call_args_list].count("jpeg") == 1


def test_a_canvas_that_is_kept_ends_as_a_real_image():
    kept = []
    Compose([lambda x: kept.append(PIL.Image.new("L", (3, 2), 7)) or x], lazy=True)(photo())
    assert type(kept[0]) is PIL.Image.Image
    assert kept[0].tobytes() == bytes([7] * 6)
