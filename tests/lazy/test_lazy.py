"""With `lazy=True`, users' own code gives what it would without, and its known calls become steps."""

import copy
import dataclasses
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageSequence
import pytest
import torch
from PIL import ImageFilter, ImageOps
from torch.utils._pytree import tree_leaves
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from dalivision import Compose, Decode
from tests.support.catalogue import MEAN, STD
from tests.support.inputs import as_pil, detection_sample, noise, photo, photos
from tests.support.oracle import (
    EACH_KERNELS,
    LOWERINGS,
    ONE_LEVEL,
    assert_batch_ends_as_the_loop,
    assert_parity,
    assert_refused,
    assert_same,
    attempt,
)
from tests.support.own_code import LISTS

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")

F, F1, BICUBIC = v2.functional, v1.functional, PIL.Image.Resampling.BICUBIC
FLIP, PER_CHANNEL = v2.RandomHorizontalFlip(1), torch.tensor([0.3, 1.7, -2.0]).view(3, 1, 1)
NATIVE = {"lazy": True, "strict": True}


def lazily(code, *inputs, before=(FLIP,), **options):
    """Our result, which has to be torchvision's. The flip sees to it that the image has a step waiting."""
    return assert_parity([*before, code, FLIP], *inputs, lazy=True, **options)


@pytest.mark.parametrize("lowering", EACH_KERNELS)
@pytest.mark.parametrize("name", LISTS)
def test_each_style_of_code_needs_no_pixels_and_is_one_run(name, lowering, always_pipeline, runs):
    recipe, takes_pil, lazy = LISTS[name]
    compose = Compose([*recipe, v2.ToImage()], lazy=lazy, strict=True, **LOWERINGS[lowering])
    images = [as_pil(x) if takes_pil else x for x in photos(6, 260, 300)]
    compose.batch(images)
    assert_batch_ends_as_the_loop(compose, images, 0)
    runs.clear()
    compose.batch(images)
    assert len([graph for graph, _ in runs if (graph.gpu is not None) == (lowering == "cuda")]) == 1


PIL_CALLS = [
    lambda x: x.crop((3, 5, 60, 41)),
    lambda x: x.crop((-4, 7.6, 200.2, 50)),
    lambda x: x.crop(),
    *(lambda x, n=n: x.resize((np.int64(50), 170), n) for n in range(4)),
    lambda x: x.resize(x.size),
    lambda x: x.resize((31, 20)),
    *(lambda x, n=n: x.transpose(n) for n in PIL.Image.Transpose),
    *(
        lambda x, n=n: x.rotate(n, BICUBIC, expand=n > 50, translate=(3, 1) if n == 12 else None)
        for n in (0, 12, 90, 77)
    ),
    lambda x: x.transform(
        (80, 60), PIL.Image.Transform.AFFINE, (1, 0.2, 3, -0.1, 0.9, 4), 2, fillcolor=(9,) * len(x.mode)
    ),
    lambda x: x.transform((80, 60), PIL.Image.Transform.PERSPECTIVE, np.array([1, 0, 3, 0, 1, 4, 1e-3, 0])),
    *(lambda x, mode=mode: x.convert(mode) for mode in ("RGB", "L", None)),
    lambda x: x.copy(),
    *(lambda x, n=n: x.filter(ImageFilter.GaussianBlur(n)) for n in (0, 0.1, 1, 1.9, 2.7, 9, 30, 100)),
    lambda x: x.point(lambda level: level * 1.3 - 20),
    lambda x: x.point([n * 7 % 256 for n in range(256 * len(x.mode))]),
    *(ImageOps.mirror, ImageOps.flip, ImageOps.invert, ImageOps.solarize, ImageOps.grayscale),
    lambda x: ImageOps.posterize(x, 3),
    lambda x: ImageOps.crop(x, 5),
    lambda x: ImageOps.contain(x, (40, 40)),
    lambda x: F1.center_crop(F1.resize(x, 50), 44),
    lambda x: F1.resized_crop(F1.vflip(x), 3, 4, 50, 60, [20, 20]),
    lambda x: F1.affine(F1.rotate(x, 20), 5, [1, 2], 1.2, [3.0, 0.0], fill=7),
    lambda x: F.adjust_hue(F.pad(x, 3, 9), 0.2),
]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("number", range(len(PIL_CALLS)))
def test_pils_methods_are_steps_with_pils_pixels(number, channels):
    for image in (photo()[:channels], noise(channels, 67, 61)):
        for before in ((), (FLIP,)):
            lazily(PIL_CALLS[number], as_pil(image), before=before, strict=True)


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (9, 3), (5, 5), (40, 7), (3, 3000)])
def test_pils_blur_is_identical_at_every_size_and_radius(size):
    for radius in (0.3, 1.2, 1.6, 2.5, 4, 7.7, 26, 60):
        lazily(
            lambda x, n=radius: x.filter(ImageFilter.GaussianBlur(n)), as_pil(noise(3, *size)), strict=True
        )


def in_place(x):
    x = x.float()
    x /= 255
    x.mul_(2).sub_(PER_CHANNEL).clamp_(-1, 0.5)
    return x


TENSOR_CALLS = [
    lambda x: x.float() / 127.5 - 1,
    lambda x: (x / 255 - PER_CHANNEL) / PER_CHANNEL * 3,
    lambda x: 2 * x + 7,
    lambda x: 200 - x * 3,
    lambda x: PER_CHANNEL - x + PER_CHANNEL * 0.1,
    lambda x: -x * 0.3,
    lambda x: torch.clamp(x * 1.5, min=0.2).clip(max=200.0),
    lambda x: x.clamp(0, 1) - 300,
    lambda x: x.to(torch.float32, copy=True).to(dtype=torch.bfloat16).float(),
    lambda x: (x * 0.7).to(torch.uint8) // 3 % 17,
    lambda x: x.flip(-1, 1).flip([0]),
    lambda x: torch.flip(x, dims=(-2,)).contiguous().clone().detach(),
    lambda x: x[:, 3:-4][..., 5:50].contiguous()[:, :, -20:],
    lambda x: x[..., : x.size(-2) // 2, : x.shape[-1] // x.dim() + len(x)] * (1 + x.is_floating_point()),
    lambda x: tv_tensors.Image(x).as_subclass(torch.Tensor),
    lambda x: F1.normalize(F1.crop(F1.hflip(x), 1, 2, 30, 40) / 255, MEAN, STD),
    in_place,
]


@pytest.mark.parametrize("number", range(len(TENSOR_CALLS)))
def test_a_tensors_calls_are_steps_with_torchs_bits(number):
    for image in (noise(3, 67, 61), noise(3, 67, 61, dtype=torch.float32), tv_tensors.Image(photo())):
        recipe = [FLIP, TENSOR_CALLS[number]]
        assert_same(Compose(recipe, **NATIVE)(image), v2.Compose(recipe)(image))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.affine(x, 10, (1, 2), 1.5, 7),
        lambda x: F.gaussian_blur(x, 5),
        lambda x: F.gaussian_blur(x, [3, 7], (1.0, 2.0)),
        lambda x: F.resize(x, None, max_size=40),
        lambda x: F.crop(x, np.int64(-3), 2, 30, 400),
        lambda x: F.erase(x, 1, 2, 5, 6, torch.tensor(7)),
        lambda x: F.erase(x, 90, 2, 50, 6, torch.ones(3, 1, 1)),
        lambda x: F.permute_channels(x, [0, 0, -1]),
        lambda x: F.adjust_gamma(x, 0.5),
        lambda x: F.adjust_brightness(x, torch.tensor(1.2)),
        lambda x: F.five_crop(x, 20)[3],
        lambda x: tv_tensors.wrap(x + 1, like=x) if isinstance(x, tv_tensors.Image) else x,
    ],
)
def test_functionals_with_arguments_that_no_transform_gives(call):
    for value in (photo(), tv_tensors.Image(photo())):
        lazily(call, value, bound=ONE_LEVEL)


WRONG_FOR_TENSORS = [
    lambda x: F.resize(x, (0, 5)),
    lambda x: F.affine(x, 1, (1,), 1, 0),
    lambda x: F.pad(x, 1, fill=(1, 2)),
    lambda x: F.normalize(x, MEAN, STD),
    lambda x: F.gaussian_blur(x, 4),
    lambda x: F.crop(x, 1.5, 2, 3, 4),
    lambda x: F.resize(x, 5, colour=1),
    lambda x: x.flip(3),
    lambda x: x.flip(1, -2),
    lambda x: x.div_(2),
    lambda x: x[:, :, :, 1:],
    lambda x: x + torch.ones(2, 1, 1),
    lambda x: x.clamp(),
    lambda x: x + "1",
    lambda x: x[..., ::-1],
    lambda x: x.float() & 1,
    lambda x: x // 0,
    lambda x: x.nothing,
]
WRONG_FOR_PIL = [
    lambda x: x.crop((5, 5, 1, 9)),
    lambda x: x.resize((0, 5)),
    lambda x: x.resize((5, 5), 17),
    lambda x: x.resize((5.0, 5)),
    lambda x: x.transpose(9),
    lambda x: x.point([1, 2]),
    lambda x: x.nothing,
    lambda x: x.convert("nonsense"),
    lambda x: x.filter(ImageFilter.GaussianBlur(-1)),
    lambda x: F.normalize(x, [0], [1]),
    lambda x: x.transform((5, 5), 0, None),
    lambda x: x.rotate(5, PIL.Image.Resampling.LANCZOS),
]


@pytest.mark.parametrize("call", WRONG_FOR_TENSORS + WRONG_FOR_PIL)
def test_errors_have_torchvisions_type_and_come_from_the_same_call(call):
    def code(image):
        try:
            return call(image)
        except Exception as error:
            return type(error)

    value = as_pil(photo()) if call in WRONG_FOR_PIL else photo()
    plain = v2.Compose([FLIP, code])(value)
    if isinstance(plain, type):
        assert Compose([FLIP, code], lazy=True)(value) is plain
        assert_refused([FLIP, call], value, lazy=True)
    else:  # some releases take it
        lazily(call, value)


def test_isinstance_gives_what_it_would_have_and_dicts_find_their_entries():
    kinds = (
        torch.Tensor,
        tv_tensors.Image,
        tv_tensors.Video,
        tv_tensors.Mask,
        tv_tensors.TVTensor,
        PIL.Image.Image,
    )
    opened = PIL.Image.open(io.BytesIO(jpeg()))
    opened.load()
    for value in (photo(), tv_tensors.Image(photo()), tv_tensors.Video(photos(2)), as_pil(photo()), opened):
        expected = [isinstance(value, kind) for kind in (*kinds, type(value))]
        assert (
            Compose([lambda x, v=value: [isinstance(x, k) for k in (*kinds, type(v))]], **NATIVE)(value)
            == expected
        )
        pad = v2.Pad(2, {type(value): 200, "others": 3})
        assert_parity([lambda x, pad=pad: pad(x)], value, **NATIVE)
    to_dtype = v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)
    assert lazily(lambda x: to_dtype(x), tv_tensors.Image(photo()), strict=True).dtype is torch.float32


def write_to_a_view(x):
    early, view = x + 1, x[..., 5:30, 5:30]
    also = view * 2
    view[0].zero_()
    return early, also, x, view + 3


def write_under_a_view(x):
    view = x[..., 5:30, 5:30]
    early = view.flip(-1)
    x += 7
    return early, view, view.flip(-2), x.add_(1)


def write_through_numpy(x):
    early = x.flip(-1)
    x.numpy()[1] = 9
    return early, x.flip(-2)


def reshape_under_a_view(x):
    view = x[..., 5:30, 5:30]
    x.transpose_(-1, -2)
    return view + 1, x


def paint(x):
    early = x.crop((0, 0, 50, 50)), x.resize((30, 30))
    PIL.ImageDraw.Draw(x).rectangle((5, 5, 40, 40), "red")
    x.putpixel((1, 1), (1, 2, 3))
    return *early, x.transpose(0), x


def shrink(x):
    early = x.transpose(1)
    x.thumbnail((40, 40))
    x.info["note"] = 1
    return early, x.transpose(0), x.info["note"]


@pytest.mark.parametrize("before", [[], [FLIP], [v2.CenterCrop(60)]], ids=["input", "step", "window"])
@pytest.mark.parametrize(
    "code", [write_to_a_view, write_under_a_view, write_through_numpy, reshape_under_a_view, paint, shrink]
)
def test_a_write_reaches_the_input_and_later_steps_but_no_earlier_result(code, before):
    ours, theirs = (as_pil(photo()).copy() if code in (paint, shrink) else photo().clone() for _ in range(2))
    assert_same(Compose([*before, code], lazy=True)(ours), v2.Compose([*before, code])(theirs))
    assert_same(ours, theirs)


def test_results_share_their_memory_where_they_would_have():
    first, second = Compose([FLIP, lambda x: (x, x[..., :9, :9])], lazy=True)(photo())
    second.zero_()
    assert not first[:, :9, :9].any()
    image = photo()
    assert Compose([lambda x: x], **NATIVE)(image) is image
    assert Compose([lambda x: x[:, 1:]], **NATIVE)(image).data_ptr() == image[:, 1:].data_ptr()


@pytest.mark.parametrize("make", [torch.clone, lambda x: as_pil(x).copy()])
def test_a_write_to_the_input_from_elsewhere_reaches_no_earlier_result(make):
    def code(x):
        result = F.vertical_flip(x)
        image.zero_() if torch.is_tensor(image) else image.paste(0, (0, 0, 99, 99))
        return result

    image = make(photo())
    assert_same(Compose([code], lazy=True)(image), F.vertical_flip(make(photo())))
    image = make(photo())
    first, second = Compose([code], lazy=True).batch([image, image], collate=False)
    assert_same((first, second), (F.vertical_flip(make(photo())), F.vertical_flip(image)))


def on_another_thread(x):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(F.vertical_flip, [x] * 4))[-1]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("make", [torch.clone, tv_tensors.Image, as_pil])
@pytest.mark.parametrize(
    "keep",
    [lambda x: x, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), on_another_thread],
)
def test_an_image_that_is_kept_stays_right_after_the_input_has_changed(keep, make, fails):
    def code(x):
        kept.append(keep(F.invert(x)))
        return 1 / (not fails)

    kept, image = [], make(photo().clone())
    code(make(photo())) if not fails else attempt(code, [make(photo())], 0)
    assert (attempt(Compose([code], lazy=True), [image], 0).error is not None) == fails
    image.zero_() if torch.is_tensor(image) else image.paste(0, (0, 0, 99, 99))
    expected, found = (Compose([FLIP])(each) for each in kept)
    assert_same(found, expected)


@dataclasses.dataclass
class Record:
    image: object


@pytest.mark.parametrize("make", [torch.clone, tv_tensors.Image, as_pil])
@pytest.mark.parametrize("hold", [Record, lambda x: {"a": [(x,)]}, lambda x: iter([x])])
def test_callers_never_get_a_lazy_image(hold, make):
    result = Compose([FLIP, lambda x: hold(F.invert(x))], lazy=True)(make(photo()))
    image = (
        result.image if hold is Record else tree_leaves(result if type(result) is dict else list(result))[0]
    )
    assert type(image) is type(make(photo()))
    assert_same(image, F.invert(FLIP(make(photo()))))


def test_attributes_and_metadata_go_along():
    def code(x):
        result = F.invert(x)
        result.title, x.seen = x.title, True
        return result

    for image in (photo().clone(), as_pil(photo())):
        image.title = "cat"
        assert Compose([code], lazy=True)(image).title == "cat"
        assert image.seen
    image.info["dpi"] = (72, 72)
    assert Compose([lambda x: x.resize((5, 5))], **NATIVE)(image).info == image.info
    assert (
        Compose([lambda x: x.resize((5, 5)), lambda x: x.info.pop("dpi") and x], lazy=True)(image).info == {}
    )
    assert image.info


def test_draws_are_made_once_and_in_order_and_from_the_given_generator():
    def code(x):
        calls.append(shift := int(torch.randint(20, ())))
        return x[..., shift : shift + 40, :40] * torch.rand(1).item()

    calls, compose = [], Compose([v2.RandomVerticalFlip(), code, v2.RandomHorizontalFlip()], **NATIVE)
    ours = compose.batch(photos(5), generator=torch.Generator().manual_seed(3))
    assert len(calls) == 5
    assert_same(
        ours, attempt(lambda: torch.stack(list(map(v2.Compose(compose.transforms), photos(5)))), [], 3).value
    )


def test_no_name_in_torchvision_or_pil_is_rebound():
    modules = (PIL.Image, PIL.Image.Image, F, F1, v1.transforms, torch.Tensor, tv_tensors.Image)
    before = [dict(vars(each)) for each in modules]
    during = Compose([lambda x: [dict(vars(each)) for each in modules]], lazy=True)
    assert during(photo()) == during(as_pil(photo())) == before


@pytest.mark.parametrize("lowering", EACH_KERNELS)
def test_image_and_target_with_masks(lowering):
    def code(image, target):
        size, top = [int(torch.randint(60, 90, ())), 100], int(torch.randint(9, ()))
        steps = (lambda x: F.resize(x, size), F.horizontal_flip, lambda x: F.crop(x, top, 2, 50, 70))
        for step in steps:
            image, target = (
                step(image),
                {name: step(x) if isinstance(x, tv_tensors.TVTensor) else x for name, x in target.items()},
            )
        return image, target

    assert_parity([code, v2.Pad(2)], *detection_sample(), lowering=lowering, **NATIVE)
    pair = as_pil(photo()), as_pil(photo()[:1] // 64)
    assert_parity(
        [lambda x, y: (x.resize((30, 30)), y.resize((30, 30), 0))], *pair, lowering=lowering, **NATIVE
    )


def test_a_target_that_holds_no_image_is_the_callers_own():
    target = {"boxes": torch.ones(2, 4)}
    assert Compose([lambda x, y: y is target], **NATIVE)(photo(), target)


class WithOwnForward(Compose):
    def forward(self, image):
        for transform in self.transforms:
            image = transform(image)
        return super().forward(image * 2)


def test_the_forward_of_a_subclass_is_lazy_in_a_call_and_in_a_batch(always_pipeline, runs):
    recipe = [v2.RandomResizedCrop(30), v2.RandomInvert()]
    lazy, plain = WithOwnForward(recipe, lazy=True), v2.Compose([*recipe, lambda x: x * 2, *recipe])
    for ours, theirs in ((lazy, plain), (lazy.batch, lambda x: torch.stack(list(map(plain, x))))):
        runs.clear()
        assert_same(attempt(ours, [photos(4)], 0).value, attempt(theirs, [photos(4)], 0).value)
        assert len(runs) == 1


@pytest.mark.parametrize("make", [torch.clone, as_pil])
def test_views_by_own_code_and_composes_inside_it_are_one_run(make, always_pipeline, runs):
    def views(kind):
        inner = kind([v1.RandomResizedCrop(20), lambda x: F.invert(x), v2.ColorJitter(0.4), v2.ToImage()])
        return [FLIP, lambda x: [inner(x), inner(x), kind([v2.CenterCrop(9), v2.ToImage()])(F.invert(x))]]

    images = list(map(make, photos(4)))
    expected = attempt(Compose(views(Compose)).batch, [images], 0).value
    runs.clear()
    assert_same(attempt(Compose(views(Compose), **NATIVE).batch, [images], 0).value, expected)
    assert len(runs) == 1


def test_a_compose_inside_own_code_may_write_to_its_input_or_make_a_batch():
    inner = Compose([v2.Normalize(MEAN, STD, inplace=True)])
    lazily(lambda x: (inner(x), x + 0), photo() / 255)
    recipe = [FLIP, lambda x: Compose([v2.Pad(1)]).batch([x] * 5)]
    assert_same(Compose(recipe, lazy=True)(photo()), Compose(recipe)(photo()))


def jpeg():
    as_pil(photo()).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def test_only_the_kept_window_of_a_file_is_decoded(runs):
    recipe = [Decode(), lambda x: F.resize(x[..., 16:48, 32:96], [8, 8])]
    assert_same(Compose(recipe, **NATIVE).batch([jpeg()] * 2), torch.stack([v2.Compose(recipe)(jpeg())] * 2))
    ((_, inputs),) = runs
    assert inputs["window_shape"].tolist() == [[32, 64]] * 2


def test_an_image_that_is_still_to_be_read_may_be_drafted():
    recipe = [lambda x: x.draft("L", (30, 20)) and x.resize((20, 20))]
    assert_same(
        *(
            kind(PIL.Image.open(io.BytesIO(jpeg())))
            for kind in (Compose(recipe, lazy=True), v2.Compose(recipe))
        )
    )


def reads(image):
    image = image.flip(-1)
    return image - image.min()


def test_strict_raises_only_where_code_needs_pixels_even_if_that_catches_it():
    def catches(image):
        try:
            return reads(image)
        except Exception:
            return image

    line = reads.__code__.co_firstlineno + 2
    for code in (reads, catches):
        with pytest.raises(dalivision.UnsupportedTransform, match=rf"needs pixels at .*test_lazy.py:{line}"):
            Compose([code], **NATIVE)(photo())


def test_the_loader_and_dalis_operators_take_lazy_images():
    recipe = [v2.CenterCrop(30), lambda x: F.horizontal_flip(x) * 0.5]
    expected = torch.stack(list(map(v2.Compose(recipe), photos(4))))
    assert_same(Compose(recipe, lazy=True, operators="builtin").batch(photos(4)), expected)
    for workers in (0, 1):
        loader = dalivision.DataLoader(photos(4), 4, transform=Compose(recipe, **NATIVE), num_workers=workers)
        assert_same(list(loader), [expected])


def test_a_container_that_comes_twice_or_holds_itself():
    def code(first, second):
        first["image"] = first["image"] + 1
        return second["image"]

    sample = {"image": photo(), "polygon": [1.0] * 50}
    assert torch.equal(Compose([code], **NATIVE)(sample, sample), photo() + 1)
    (ring := []).append(ring)
    assert Compose([lambda x, y: y is ring], **NATIVE)(photo(), ring)
    result = Compose([lambda x: {**x, "image": x["image"] + 1}, FLIP], **NATIVE)(sample)
    assert_same(result, {**sample, "image": FLIP(photo() + 2)})  # `code` has written to the sample


def test_each_frame_of_an_animation_is_its_own():
    frames = [as_pil(photo(index=n)) for n in range(3)]
    frames[0].save(file := io.BytesIO(), "WebP", save_all=True, append_images=frames[1:])
    recipe = [lambda x: [each.resize((9, 9)) for each in PIL.ImageSequence.Iterator(x)]]
    assert_same(
        *(
            kind(PIL.Image.open(io.BytesIO(file.getvalue())))
            for kind in (Compose(recipe, lazy=True), v2.Compose(recipe))
        )
    )


def test_an_image_that_is_put_elsewhere_becomes_a_real_one():
    def code(x, record):
        record.image = x * 2
        return Record(type(x)(torch.ones(3, 2, 2))), isinstance(tv_tensors.Image(photo()), type(x))

    made, is_alike = Compose([code], lazy=True)(tv_tensors.Image(photo()), record := Record(None))
    assert is_alike
    assert (type(made.image) is tv_tensors.Image, type(record.image) is torch.Tensor) == (True, True)
    assert torch.equal(record.image, photo() * 2)
    assert not vars(record.image)


def test_pixels_that_are_first_needed_in_inference_mode_can_be_written_to():
    def code(x):
        x = x * 1.0
        with torch.inference_mode():
            most = x.max().item()
        return x.sub_(most)

    lazily(code, photo())


def test_a_strict_compose_inside_own_code_still_refuses():
    inner = Compose([FLIP, lambda x: x + 1], strict=True)
    with pytest.raises(dalivision.UnsupportedTransform):
        Compose([lambda x: inner(x)], lazy=True)(photo())
