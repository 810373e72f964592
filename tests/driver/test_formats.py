"""Results with their channels last, and images of 16 bits."""

import pickle

import pytest
import torch
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import dalivision
from dalivision import Compose
from tests.support.inputs import noise, photo, photos
from tests.support.oracle import EACH_KERNELS, EACH_LOWERING, LOWERINGS, assert_same, attempt, both

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")
LAST = {"memory_format": torch.channels_last}
FLOAT = v2.ToDtype(torch.float32, scale=True)
DEEP = [torch.uint16, torch.int16, torch.float16, torch.bfloat16]


def is_last(tensor):
    return tensor.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@pytest.mark.parametrize(
    "recipe",
    [
        [v2.RandomResizedCrop(21), v2.RandomHorizontalFlip(), FLOAT, v2.Normalize([0.4], [0.2])],
        [v2.RandomCrop(30)],
        [v2.GaussianBlur(3), v2.RandomCrop(30), v2.ToDtype(torch.float16)],
        [v2.ToDtype(torch.float64), v2.Normalize([0.4], [0.2])],
        [v2.Resize(20), lambda x: x + 1],
        [lambda x: x + 1],
        [],
    ],
)
def test_channels_last_has_the_same_values(recipe, lowering):
    last, plain = (Compose(recipe, **options, **LOWERINGS[lowering]) for options in (LAST, {}))
    for images in (photos(5, 41, 47), noise(2, 5, 33, 40), noise(4, 1, 33, 40)):
        for call in (lambda t, x: t(x), Compose.batch, lambda t, x: t.batch([x] * 4, collate=False)[3]):
            ours, expected = (attempt(call, [each, images], 0).value for each in (last, plain))
            assert_same(ours, expected)
            assert is_last(ours)


@pytest.mark.parametrize("lowering", EACH_KERNELS)
def test_channels_last_is_written_at_once_also_in_bands(lowering, always_pipeline, monkeypatch):
    recipe, images = [v2.Resize(30), FLOAT], photos(4)
    expected = Compose(recipe, **LOWERINGS[lowering])(images)
    compose = Compose(recipe, num_threads=3, **LAST, **LOWERINGS[lowering])
    compose(images)
    monkeypatch.setattr(torch.Tensor, "contiguous", None)
    for result in (compose(images), compose.batch(images), compose(images[:1]), compose.batch(images[:2])):
        assert is_last(result)
        assert torch.equal(result, expected[: len(result)])


@pytest.mark.parametrize("end", [[], [lambda x: x]])
def test_only_images_of_four_dims_get_channels_last(end):
    compose = pickle.loads(pickle.dumps(Compose([v2.Resize(20)], **LAST), protocol=2))
    compose.transforms += end
    sample = (tv_tensors.Mask(noise(2, 97, 131)), tv_tensors.Image(photo()), noise(3, 4, 4))
    masks, images, others = compose.batch([sample] * 4)
    assert (masks.is_contiguous(), is_last(images), others.is_contiguous()) == (True, True, True)
    assert compose(photo()).is_contiguous()
    assert compose.batch([photos(2)] * 4).is_contiguous()
    clip = compose(tv_tensors.Video(photos(2)))
    assert (type(clip), is_last(clip)) == (tv_tensors.Video, True)
    assert is_last(next(iter(dalivision.DataLoader(photos(4), 4, transform=compose))))
    views = Compose([dalivision.Views([v2.Resize(9), *end, v2.Resize(12)])], **LAST).batch(photos(4))
    assert all(map(is_last, views))


def test_code_in_the_list_sees_the_usual_layout():
    seen = []
    Compose([v2.Resize(20), v2.ColorJitter(0.1), lambda x: seen.append(x) or x], **LAST)(photos(2))
    assert seen[0].is_contiguous()


@pytest.mark.parametrize("value", ["channels_last", None, torch.preserve_format, torch.channels_last_3d])
def test_other_memory_formats_are_refused(value):
    with pytest.raises(ValueError, match="memory_format"):
        Compose([], memory_format=value)


def deep(dtype, channels=5):
    values = torch.cat([photo(), photo(index=1)])[:channels] / 256 + noise(97, 131, dtype=torch.float32) / 256
    return (values if dtype.is_floating_point else values * torch.iinfo(dtype).max).to(dtype)


def geometry(api):
    """Each transform, and whether it computes with the values."""
    return [
        (api.RandomCrop(120, 9, pad_if_needed=True, fill=1), False),
        (api.Pad(4, padding_mode="symmetric"), False),
        (api.RandomVerticalFlip(1), False),
        (api.Resize(50, Mode.NEAREST), False),
        (api.RandomResizedCrop(50), True),
        (api.Resize(150, antialias=False), True),
        (api.RandomAffine(30, (0.1, 0.1), interpolation=Mode.BILINEAR, fill=1), True),
        (api.RandomPerspective(p=1), True),
    ]


@pytest.mark.parametrize("lowering", EACH_KERNELS)
@pytest.mark.parametrize("dtype", DEEP)
@pytest.mark.parametrize("api", [v1, v2])
def test_geometry_on_16_bits(api, dtype, lowering):
    for transform, computes in geometry(api):
        image, options = deep(dtype), {"strict": True, **LOWERINGS[lowering]}
        # torchvision's own half-precision warps have a half-precision grid, and older ones lack uint16.
        exact = attempt(transform, [image.float()], 0)
        ours = attempt(Compose([transform], **options), [image], 0)
        assert (ours.error, ours.state, ours.value.dtype) == (None, exact.state, dtype)
        unit = torch.finfo(dtype).eps if dtype.is_floating_point else 1 + 1e-4 * torch.iinfo(dtype).max
        assert (ours.value.cpu().float() - exact.value).abs().max() <= unit * computes
        theirs = attempt(transform, [image], 0).value
        if theirs is not None and not dtype.is_floating_point:
            errors = (ours.value.cpu().float() - theirs.float()).abs()
            assert errors.max() <= unit * computes
            assert errors.mean() < 0.2


@pytest.mark.parametrize("lowering", EACH_KERNELS)
@pytest.mark.parametrize("source", [torch.uint8, torch.float32, *DEEP])
def test_conversions_of_16_bits_are_identical(source, lowering):
    for target in (torch.uint8, torch.float32, torch.float64, *DEEP):
        recipes = [[v2.ToDtype(target, scale=True)], [v1.ConvertImageDtype(target)]]
        if target.is_floating_point:
            recipes += [[v2.ToDtype(target)], [*recipes[0], v2.Normalize([0.3] * 5, [0.7] * 5)]]
        for recipe in recipes:
            # A half's 1.0 overflows the whole numbers, which is undefined.
            image = deep(source) * 0.9 if source.is_floating_point else deep(source)
            if attempt(recipe[0], [image], 0).error is None:
                assert_same(*both(recipe, image, lowering=lowering, strict=True))


def test_a_batch_of_16_bits_is_traced_once(monkeypatch):
    compose = Compose([v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.RandomRotation(9), FLOAT])
    samples = [deep(torch.uint16, 4)[:, n:] for n in range(6)]
    expected = attempt(lambda: default_collate(list(map(compose, samples))), [], 0).value
    monkeypatch.setattr("dalivision._driver.run._trace_each", None)
    assert_same(attempt(compose.batch, [samples], 0).value, expected)


def test_plain_tensors_get_channels_last_however_the_batch_is_traced():
    for count in (2, 5):
        assert all(map(is_last, Compose([v2.Resize(9)], **LAST).batch([(photo(), photo())] * count)))
