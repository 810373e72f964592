"""Each known tensor call stays lazy, and gives torch's values, strides and aliasing."""

import PIL.Image
import pytest
import torch
from torch.nn.functional import interpolate, pad
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

from dalivision import Compose, DataLoader, Decode, DecodeVideo
from dalivision._lazy.tensor_calls import KNOWN_CALLS
from dalivision._lazy.tensors import LazyTensor
from tests.support.files import encode
from tests.support.inputs import as_pil, noise, photo, photos
from tests.support.oracle import (
    EACH_KERNELS,
    EACH_LOWERING,
    IDENTICAL,
    LOWERINGS,
    ONE_LEVEL,
    assert_close,
    assert_parity,
    assert_refused,
    attempt,
    moved,
)
from tests.support.tensor_styles import STYLES

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")

F, FLIP, WEIGHTS = v2.functional, v2.RandomHorizontalFlip(1), [0.3, 1.7, -2.0]


def frames(x):
    return torch.stack([x, x.flip(-2), 255 - x, x // 2])


def clip(x):
    return (frames(x).float() / 255).permute(1, 0, 2, 3)


def weights(x, *shape):
    return torch.tensor(WEIGHTS, device=x.device).view(shape)


def indices(x, *values):
    return torch.tensor(values, device=x.device)


CALLS = {
    "permute": lambda x: x.permute(1, 2, 0),
    "transposes": lambda x: x.transpose(0, 2).swapaxes(0, 1).swapdims(1, 2).mT,
    "movedim": lambda x: frames(x).movedim(1, -1).moveaxis(0, 1),
    "dims of 1": lambda x: x[None].unsqueeze(2).squeeze(0),
    "a frame": lambda x: frames(x)[-1],
    "a plane": lambda x: x.select(0, 1).t() * 2,
    "some frames": lambda x: frames(x)[1::2].narrow(1, 1, 2) + 1,
    "a list of frames": lambda x: clip(x)[:, [3, 0, 0]],
    "a list of channels": lambda x: x[[2, 1, 0]],
    "a list after ...": lambda x: x.permute(1, 2, 0)[..., indices(x, 2, 1, 0)],
    "index_select": lambda x: torch.index_select(clip(x), 1, indices(x, 2, 2, 1)),
    "unbind": lambda x: torch.stack(frames(x).unbind()[::-1], 1),
    "iteration": lambda x: torch.stack([frame + n for n, frame in enumerate(frames(x))]),
    "split": lambda x: torch.concat([frames(x).split(3)[1], frames(x).chunk(2)[0]]),
    "regrouped": lambda x: frames(x).view(2, 2, *x.shape).flatten(0, 1).unflatten(0, (1, 4)) * 2,
    "regrouped by a copy": lambda x: frames(x).view(2, 2, *x.shape).transpose(0, 1).reshape(-1, *x.shape) + 1,
    "channels of all frames": lambda x: frames(x).flatten(0, 1),
    "contiguous": lambda x: clip(x).contiguous(),
    "contiguous HWC": lambda x: x.permute(1, 2, 0).contiguous(),
    "channels last": lambda x: frames(x).contiguous(memory_format=torch.channels_last),
    "strides": lambda x: (clip(x).stride(), clip(x).is_contiguous(), x.stride(0)),
    "stack of clips": lambda x: default_collate([clip(x), clip(255 - x)]),
    "stack of channels-last": lambda x: torch.stack(
        [frames(x).contiguous(memory_format=torch.channels_last)] * 2
    ),
    "stack with a real one": lambda x: torch.stack([torch.ones(x.shape, dtype=x.dtype, device=x.device), x]),
    "cat": lambda x: torch.cat([frames(x), x[None]]),
    "cat of clips": lambda x: torch.concatenate([clip(x), clip(x)[:, :1]], 1),
    "per channel of a clip": lambda x: clip(x) * weights(x, 3, 1, 1, 1) - 1,
    "per channel of HWC": lambda x: weights(x, 3) - x.permute(1, 2, 0),
    "in place on a clip": lambda x: clip(x).sub_(weights(x, 3, 1, 1, 1)),
    "casts": lambda x: frames(x).to(torch.float32).clone().detach().requires_grad_(False).half().double(),
    "flip of frames": lambda x: clip(x).flip(0, 1, 3),
    **{f"rot90 {k}": lambda x, k=k: torch.rot90(x, k, (1, 2)) for k in range(4)},
    "colours after rot90": lambda x: F.normalize(x.rot90(1, (1, 2)).float(), WEIGHTS, [2, 4, 8]),
    "an int and a list": lambda x: frames(x).transpose(0, 1)[None][0, :, [1, 3]][1, [1, 0]],
    "a batch of one": lambda x: F.crop(x.float().unsqueeze(0), 1, 2, 5, 6)[0][None].mul(2)[0],
    "pad": lambda x: pad(clip(x), (2, 0, -1, 3), value=0.5),
    "reflect": lambda x: pad(frames(x).float(), (2, 0, 1, 3), "reflect"),
    "replicate": lambda x: pad(x.float(), (2, 0, 1, 3), "replicate"),
    "functionals of a stack": lambda x: F.normalize(F.center_crop(frames(x), 9).float(), WEIGHTS, [2, 4, 8]),
    "functionals of a clip": lambda x: F.pad(F.vertical_flip(clip(x)), 2),
    "a transform of a stack": lambda x: v2.RandomCrop(9, 2)(frames(x)),
    "normalize in place": lambda x: (F.normalize(y := x.float(), WEIGHTS, [2, 4, 8], inplace=True) is y, y),
    "erase in place": lambda x: F.erase(
        frames(x), 1, 2, 3, 4, weights(x, 3, 1, 1).abs().byte(), inplace=True
    ),
}


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_known_calls_need_no_pixels(lowering):
    strict = "builtin" not in lowering  # DALI's operators have no arithmetic
    for code in CALLS.values():
        assert_parity([FLIP, code], noise(3, 14, 17), lazy=True, strict=strict, lowering=lowering)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_materialized_results_have_torchs_strides(memory_format):
    def strides(code, x):
        return x.numpy().strides if torch.is_tensor(x := code(x)) else None

    image = noise(1, 3, 14, 17).contiguous(memory_format=memory_format)[0]
    for name, code in CALLS.items():
        for before in ([], [FLIP]):
            recipe = [*before, lambda x, code=code: strides(code, x)]
            assert Compose(recipe, lazy=True)(image) == v2.Compose(recipe)(image), name


def test_the_examples_cover_the_table(monkeypatch):
    seen, dispatch = set(), LazyTensor.__torch_function__.__func__

    def record(cls, function, *arguments):
        seen.add(function.__name__)
        return dispatch(cls, function, *arguments)

    monkeypatch.setattr(LazyTensor, "__torch_function__", classmethod(record))
    for code in (*CALLS.values(), lambda x: interpolate(x[None], 5).cpu()):
        Compose([FLIP, code], lazy=True, strict=True)(noise(3, 14, 17))
    assert [row.names for row in KNOWN_CALLS if seen.isdisjoint(row.names.split())] == []


@pytest.mark.parametrize("lowering", EACH_KERNELS)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolate(mode, lowering):
    sizes = [{"size": (31, 150)}, {"size": 64}, {"scale_factor": 2}, {"scale_factor": (0.5, 1.5)}]
    sizes += [{"scale_factor": 0.37, "recompute_scale_factor": True}, {"size": (96, 130)}]
    is_nearest = mode.startswith("nearest")
    for image in (photos(2, 96, 130), photos(5, 96, 130).transpose(0, 1) / 255):
        for options in sizes:
            for antialias in {False, not is_nearest}:
                recipe = [lambda x, a=antialias, o=options: interpolate(x, mode=mode, antialias=a, **o)]
                bound = IDENTICAL if is_nearest else ONE_LEVEL
                assert_parity(recipe, image, bound=bound, lazy=True, strict=True, lowering=lowering)


@pytest.mark.parametrize(
    "code",
    [
        lambda x: interpolate(x[None].float(), scale_factor=0.37),
        lambda x: interpolate(x[None].float(), 9, mode="bilinear", align_corners=True),
        lambda x: interpolate(x[None].float(), 9, mode="area"),
        lambda x: interpolate(x.float(), 9),
        lambda x: pad(x.float(), (1, 1, 1, 1), "circular"),
        lambda x: pad(x, (1, 1, 1, 1, 1, 0)),
        lambda x: pad(x, (1, 1), value=0.5),
        lambda x: torch.cat([x, x], -1),
        lambda x: torch.stack([x, x.float()]),
        lambda x: torch.stack([x, x], out=torch.empty(2, *x.shape, dtype=x.dtype)),
        lambda x: x[..., ::2] + 1,
        lambda x: x[[True, False, True]],
        lambda x: x[[0, 1], [2, 3]],
        lambda x: x[True],
        lambda x: x[:, [1, 0]],
        lambda x: x.view(torch.int8),
        lambda x: x.flatten(1),
        lambda x: frames(x)[:0],
        lambda x: frames(x) * torch.arange(4).view(4, 1, 1, 1).float(),
        lambda x: F.rgb_to_grayscale(frames(x)[:3].transpose(0, 1)),
    ],
)
def test_other_arguments_get_pixels(code):
    assert_parity([FLIP, code], noise(3, 14, 17), lazy=True)


@pytest.mark.parametrize(
    "code",
    [
        lambda x: torch.stack([x, x[:, 1:]]),
        lambda x: torch.stack([x, x], 4),
        lambda x: torch.cat([x[None], x]),
        lambda x: x.permute(0, 0, 1),
        lambda x: x.permute(1, 2, 0).view(3, 14, 17),
        lambda x: x[3],
        lambda x: x[[3]],
        lambda x: x.index_select(0, torch.tensor([-1])),
        lambda x: pad(x.float(), (17, 0, 0, 0), "reflect"),
        lambda x: interpolate(x[None].float(), 9, antialias=True),
        lambda x: F.rgb_to_grayscale(x, 3).add_(1),
    ],
)
def test_what_torch_refuses_is_refused(code):
    assert_refused([FLIP, code], noise(3, 14, 17), lazy=True)


def test_a_stack_copies_and_its_views_alias():
    def code(x):
        real = torch.ones(x.shape, dtype=x.dtype)
        stack = torch.stack([x, real])
        view = stack.transpose(0, 1)
        earlier = view + 1
        real.zero_(), x.add_(5), view.mul_(2)
        stack[1, 2, :3] = 7
        return x, stack, view, earlier

    _, stack, view, _ = assert_parity([FLIP, code], noise(3, 14, 17), lazy=True)
    assert stack.data_ptr() == view.data_ptr()


def test_a_view_of_the_input_aliases_it():
    image = noise(14, 17, 3)
    result = Compose([lambda x: x.permute(2, 0, 1)[None]], lazy=True, strict=True)(image)
    assert (result.data_ptr(), result.stride()) == (image.data_ptr(), image.permute(2, 0, 1)[None].stride())


def test_a_stack_of_masks_needs_no_pixels():
    sample = tv_tensors.Image(photo()), tv_tensors.Mask(photo()[0].long())

    def code(*leaves):
        return [torch.stack([x, F.vertical_flip(x)]) for x in leaves]

    assert_parity([FLIP, code], *sample, lazy=True, strict=True)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_files_and_pil_images_get_a_leading_dim(lowering, tmp_path):
    as_pil(photo()).save(path := tmp_path / "photo.jpg")
    for first, source in ((Decode(), path), (v2.PILToTensor(), PIL.Image.open(path).convert("RGB"))):
        for code in (
            lambda x: x[None].float(),
            lambda x: torch.stack([x, x.flip(-1)], 1)[:, None].float(),
            lambda x: x[:, 1:].permute(1, 2, 0).contiguous(),
        ):
            ours = Compose([first, code], lazy=True, strict=True, **LOWERINGS[lowering])(source)
            assert_close(ours.cpu(), code(first(source)))


def test_a_batch_of_stacks_is_one_run(always_pipeline, runs):
    compose, images = Compose([FLIP, clip], lazy=True, strict=True), list(photos(3))
    assert_close(compose.batch(images), default_collate([clip(FLIP(x)) for x in images]))
    assert len(runs) == 1


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * name.startswith("hf")) for name in STYLES]
)
def test_styles(name):
    if name.startswith("hf"):
        pytest.importorskip("transformers")
    recipe, make_inputs = STYLES[name]
    inputs = make_inputs(list(photos(5, 120, 160)))
    # Qwen2-VL cuts its result into patches, for which it needs the pixels.
    ours = attempt(Compose(recipe, lazy=True, strict="qwen" not in name).batch, [inputs], 0)
    theirs = attempt(lambda: default_collate(list(map(v2.Compose(recipe), inputs))), [], 0)
    assert (ours.error, ours.state) == (None, theirs.state)
    assert_close(ours.value, theirs.value, ONE_LEVEL, scale=5)


@pytest.mark.parametrize("lowering", EACH_KERNELS)
def test_a_batch_of_stacks_and_views_is_collated(lowering):
    def code(x):
        turned = x.rot90(1, (1, 2)).contiguous()
        return {"clip": clip(x), "HWC": (x + 1).permute(1, 2, 0), "turned": turned, "label": 3}

    images = list(photos(3, 14, 17))
    compose = Compose([FLIP, code], lazy=True, strict=True, **LOWERINGS[lowering])
    expected = [code(FLIP(x)) for x in images]
    assert_close(moved(compose.batch(images), "cpu"), default_collate(expected))
    listed = compose.batch(images, collate=False)
    assert_close(moved(listed, "cpu"), expected)
    assert all(listed[0][name].stride() == expected[0][name].stride() for name in ("clip", "turned"))


def test_a_batch_of_stacks_is_written_in_place(monkeypatch):
    monkeypatch.setattr("dalivision._driver.pending._collate", None)  # which would copy
    assert Compose([FLIP, clip], lazy=True).batch(list(photos(3))).shape == (3, 3, 4, 97, 131)


def test_a_bad_file_in_a_stack_is_skipped(tmp_path):
    data = encode(as_pil(photo()), "PNG")
    paths = [tmp_path / f"{n}.png" for n in range(3)]
    for n, path in enumerate(paths):
        path.write_bytes(data[: len(data) // 2] if n == 1 else data)
    compose = Compose([Decode(), clip], lazy=True, strict=True)
    (batch,) = DataLoader(paths, 3, transform=compose, on_error="skip")
    assert_close(batch, torch.stack([clip(photo())] * 2))


@pytest.mark.parametrize("is_long", [False, True])
def test_frames_of_a_video_file(is_long, tmp_path, monkeypatch):
    videos = pytest.importorskip("tests.support.videos")
    (path := tmp_path / "clip.mp4").write_bytes(videos.counting(12))
    if is_long:  # so that it is decoded in pieces
        monkeypatch.setattr("dalivision._backends.loading.BYTES_PER_THREAD", 1)
        monkeypatch.setattr("dalivision._backends.loading._BYTES_PER_PIECE", 40_000)
    decode = DecodeVideo(6, sampling="uniform")
    for code in (
        lambda x: x[4].float(),
        lambda x: x[None].float(),
        lambda x: x.permute(1, 0, 2, 3)[:, [5, 0, 2]].contiguous(),
        lambda x: torch.stack([x[::2], x[1::2]]),
        lambda x: x.view(2, 3, *x.shape[1:]).transpose(0, 1) + 1,
    ):
        assert_close(Compose([decode, code], lazy=True, strict=True)(path), code(decode(path)))


def test_frames_keep_their_own_weights_of_augmix():
    def code(x):
        return torch.stack([x[2], x[0]])

    assert_parity([v2.AugMix(all_ops=False), code], photos(3), bound=ONE_LEVEL, lazy=True, strict=True)
