"""Small inputs that have broken other transform libraries, with the right values spelt out.

The traps of worker processes are in test_processes.py.
"""

import gc

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import dalivision
from tests.support.catalogue import MEAN, STD
from tests.support.inputs import as_pil, noise, photo, photos
from tests.support.oracle import EACH_LOWERING, LOWERINGS, ONE_LEVEL, assert_parity, assert_same, seed_all

pytestmark = [pytest.mark.usefixtures("cuda_kernels_too"), pytest.mark.parametrize("lowering", EACH_LOWERING)]


def row(values):
    return torch.tensor([[list(values)]], dtype=torch.uint8)


def run(lowering, transforms, *inputs, strict=True):
    return dalivision.Compose(transforms, strict=strict, **LOWERINGS[lowering])(*inputs)


def values(lowering, transform, image, **options):
    result = run(lowering, [transform], image, **options)
    return np.asarray(result.cpu() if torch.is_tensor(result) else result).flatten().tolist()


def test_filter_at_the_border(lowering):
    stripes = row([255, 0, 0, 0, 255, 0, 0, 0])
    assert values(lowering, v2.Resize((1, 2), antialias=False), stripes) == [0, 0]
    with pytest.warns(UserWarning, match="Anti-alias"):
        assert values(lowering, v2.Resize((1, 2), antialias=False), as_pil(stripes), strict=False) == [73, 46]
    if "builtin" not in lowering:  # DALI's own resize is exempt in the outermost ring
        assert values(lowering, v2.Resize((1, 2)), stripes) == [73, 46]
        assert values(lowering, v2.Resize((1, 2)), as_pil(stripes)) == [73, 46]


def test_size_rounding(lowering):
    assert run(lowering, [v2.Resize(4)], noise(1, 3, 5)).shape == (1, 4, 6)
    assert run(lowering, [v2.Resize(8, max_size=10)], noise(1, 8, 20)).shape == (1, 4, 10)


def test_centring(lowering):
    assert [values(lowering, v2.CenterCrop((1, 2)), row(range(w))) for w in (3, 5, 7)] == [
        [0, 1],
        [2, 3],
        [2, 3],
    ]
    assert values(lowering, v2.CenterCrop((1, 5)), row([7, 9])) == [0, 7, 9, 0, 0]


def test_two_nearest_rules(lowering):
    assert values(lowering, v2.Resize((1, 2), Mode.NEAREST), row(range(8))) == [0, 4]
    assert values(lowering, v2.Resize((1, 2), Mode.NEAREST_EXACT), row(range(8))) == [2, 6]
    assert values(lowering, v2.Resize((1, 2), Mode.NEAREST), as_pil(row(range(8)))) == [2, 6]


def test_x_and_y_are_not_swapped(lowering):
    ramp = torch.stack(torch.meshgrid(torch.arange(24) * 10, torch.arange(40) * 6, indexing="ij")).byte()
    for seed in range(8):
        crop = v2.RandomResizedCrop((30, 50), scale=(0.1, 0.2))
        assert_parity([crop], ramp, lowering=lowering, seed=seed, strict=True)
    assert_parity(
        [v2.GaussianBlur((3, 9), 3)], noise(3, 24, 40), bound=ONE_LEVEL, lowering=lowering, strict=True
    )


def test_hue_is_in_hsv(lowering):
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(3, 1, 1)
    assert values(lowering, v2.ColorJitter(hue=(1 / 3, 1 / 3)), red) == [0, 255, 0]


def test_contrast_pivots_on_each_frames_mean(lowering):
    flats = torch.tensor([20, 200], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 4, 4)
    assert values(lowering, v2.ColorJitter(contrast=(0.5, 0.5)), flats) == [19] * 48 + [199] * 48


def test_jitter_comes_in_either_order(lowering):
    seed_all(0)
    seen = {tuple(values(lowering, v2.ColorJitter((2, 2), (0.5, 0.5)), row([0, 200]))) for _ in range(20)}
    assert seen == {(63, 191), (100, 255)}


def test_direction_of_turning(lowering):
    square = torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8)
    assert values(lowering, v2.RandomRotation((90, 90)), square) == [2, 4, 1, 3]
    assert values(lowering, v2.RandomAffine((90, 90)), square) == [3, 1, 4, 2]


def test_arrays_are_native(lowering):
    array = noise(512, 960, 3).numpy()
    recipe = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
    assert_parity(recipe, array, scale=1 / min(STD), lowering=lowering, strict=True)
    assert_same(run(lowering, recipe, array), run(lowering, recipe, np.asfortranarray(array)))


def test_normalize_refuses_bytes(lowering):
    with pytest.raises(TypeError, match="float"):
        run(lowering, [v2.Normalize(MEAN, STD)], photo())


def test_outputs_outlive_the_compose(lowering, always_pipeline):
    compose = dalivision.Compose([v2.RandomResizedCrop(32), v2.ToDtype(torch.float32)], **LOWERINGS[lowering])
    outputs, copies = [], []
    for seed in range(10):
        outputs.append(compose(noise(2, 3, 40, 50, seed=seed)))
        copies.append(outputs[-1].clone())
    del compose
    gc.collect()
    assert_same(outputs, copies)


@pytest.mark.parametrize(
    "strided",
    [
        noise(3, 40, 100)[..., ::2],
        noise(40, 50, 3).permute(2, 0, 1),
        noise(40, 50, 4)[..., :3].permute(2, 0, 1),
        noise(1, 40, 50).expand(3, -1, -1),
        noise(5, 50, 3).permute(0, 2, 1).unsqueeze(-1),
    ],
)
def test_strides(lowering, strided):
    for transform in (v2.Resize((33, 35)), v2.RandomHorizontalFlip(1), v2.Pad(2), v2.RandomInvert(1)):
        result = run(lowering, [transform], strided)
        assert result.is_contiguous()
        assert_same(result, run(lowering, [transform], strided.contiguous()))


def test_nothing_is_fixed_at_the_first_call(lowering):
    recipe = [v2.CenterCrop((20, 30)), v2.RandomHorizontalFlip(1), v2.Pad(1)]
    ours, theirs = dalivision.Compose(recipe, **LOWERINGS[lowering]), v2.Compose(recipe)
    batches = [noise(count, 3, 24, 40) for count in (4, 1, 33, 0)]
    for value in (*batches, photo(), noise(2, 2, 1, 24, 40), as_pil(photo()), photo() / 255):
        result = ours(value)
        assert_same(result.cpu() if torch.is_tensor(result) else result, theirs(value))


@pytest.mark.parametrize("mode", ["P", "RGBA", "LA", "CMYK", "1", "F", "I;16", "I", "YCbCr", "HSV"])
def test_other_pil_modes(lowering, mode):
    image = as_pil(photo())
    image = image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode)
    for transform in (
        v2.Pad(1, padding_mode="edge"),
        v2.Resize(20),
        v2.ColorJitter(0.5),
        v2.ToImage(),
        v1.ToTensor(),
    ):
        assert_parity([transform], image, lowering=lowering, may_refuse=True)


def test_gradients_flow(lowering):
    ones = torch.ones(3, 4, 4, requires_grad=True)
    run(lowering, [v2.Resize(2), v2.Normalize([0], [0.5])], ones, strict=False).sum().backward()
    assert ones.grad.sum() == 24


def test_masks_keep_their_labels(lowering):
    mask = tv_tensors.Mask(torch.tensor([0, 25, 220])[noise(97, 131).long() % 3])
    recipe = [v2.RandomResizedCrop(64), v2.Pad(2, fill={tv_tensors.Image: 0, tv_tensors.Mask: 255})]
    image, mask = run(lowering, recipe, tv_tensors.Image(photo()), mask)
    assert mask.dtype is torch.int64
    assert mask[2:-2, 2:-2].unique().tolist() == [0, 25, 220]
    assert (mask[0].unique().tolist(), image[:, 0].unique().tolist()) == ([255], [0])


def test_only_the_first_plain_tensor_is_the_image(lowering):
    first, second = run(lowering, [v2.RandomHorizontalFlip(1)], row([1, 2]), row([1, 2]))
    assert (first.flatten().tolist(), second.flatten().tolist()) == ([2, 1], [1, 2])


def test_a_bad_sample_spoils_nothing(lowering):
    recipe = [v2.RandomCrop(4), v2.RandomInvert(1)]
    compose = dalivision.Compose(recipe, **LOWERINGS[lowering])
    with pytest.raises(ValueError, match="Required crop size"):
        compose(noise(3, 2, 2))
    seed_all(0)
    ours = compose(noise(3, 8, 8)).cpu()
    seed_all(0)
    assert_same(ours, v2.Compose(recipe)(noise(3, 8, 8)))


def test_edits_take_effect(lowering):
    compose = dalivision.Compose([v2.Resize((8, 8))], **LOWERINGS[lowering])
    for call in (compose, compose.batch):
        compose.transforms[:] = [v2.Resize((8, 8))]
        assert call(photos(2)).shape[-2:] == (8, 8)
        compose.transforms[0].size = [5, 6]
        assert call(photos(2)).shape[-2:] == (5, 6)
        compose.transforms.append(v2.Pad(1))
        assert call(photos(2)).shape[-2:] == (7, 8)


def test_subclasses_and_lambdas_run(lowering):
    class Blank(v2.Resize):
        def transform(self, inpt, params):
            return super().transform(inpt, params) * 0

    assert not run(lowering, [Blank(8)], photo(), strict=False).any()
    seen = []
    run(
        lowering,
        [v2.CenterCrop(8), lambda im: seen.append(im) or im.convert("RGB")],
        as_pil(photo()),
        strict=False,
    )
    assert [(type(image), image.size) for image in seen] == [(PIL.Image.Image, (8, 8))]


def test_only_the_kept_window_of_a_large_pil_image_is_copied(lowering, monkeypatch):
    image, copied, asarray = as_pil(noise(3, 2100, 2100)), [], np.asarray
    recipe = [v1.RandomCrop(64), v1.RandomHorizontalFlip(), v1.ToTensor()]
    compose = dalivision.Compose(recipe, **LOWERINGS[lowering])
    seed_all(0)
    expected = torch.stack([v1.Compose(recipe)(image) for _ in range(5)])
    monkeypatch.setattr(
        np, "asarray", lambda x, *args: copied.append(getattr(x, "width", 0)) or asarray(x, *args)
    )
    seed_all(0)
    ours = torch.cat([compose(image)[None], compose.batch([image] * 4)])
    assert max(copied, default=0) <= 64
    torch.testing.assert_close(ours.cpu(), expected)


def test_numpy_integers_do_not_wrap_around(lowering):
    size, ones = (np.uint16(33), np.uint16(21)), torch.ones(1, 16, 100)
    padded = run(
        lowering, [v2.RandomCrop(size, pad_if_needed=True), v2.RandomHorizontalFlip(1)], ones, strict=False
    )
    assert padded.shape == (1, 33, 21)
    assert padded.sum() == 16 * 21
    with pytest.raises(ValueError, match="Required crop size"):
        run(lowering, [v2.RandomCrop(size)], ones, strict=False)
