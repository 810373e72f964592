"""Random small programs of known calls, unknown calls, writes and views give what their plain runs do."""

import copy
import random
import warnings

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageFilter, ImageOps
from torchvision import tv_tensors
from torchvision.transforms import v2

from dalivision import Compose
from tests.support.inputs import as_pil, noise
from tests.support.oracle import assert_same, attempt

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")

F, FLIP, INVERT = v2.functional, v2.RandomHorizontalFlip(1), Compose([v2.RandomInvert(), v2.RandomCrop(3, 1)])


def assign(x, y, n):
    x[..., : n + 1, :2] = n
    return x


# Each takes two of the images so far, and a small number. All are of steps whose bound is "identical".
FUNCTIONALS = [
    lambda x, y, n: F.horizontal_flip(x),
    lambda x, y, n: F.crop(x, n - 2, 1, 9, 11),
    lambda x, y, n: F.center_crop(x, 7 + n),
    lambda x, y, n: F.pad(x, n + 1, fill=n % 2),
    lambda x, y, n: F.resize(x, [5 + 3 * n, 12], v2.InterpolationMode.NEAREST),
    lambda x, y, n: F.invert(x),
    lambda x, y, n: copy.deepcopy(x),
]
OF_TENSORS = [
    lambda x, y, n: INVERT(x).contiguous(),  # as our Compose returns it for a real tensor
    lambda x, y, n: x * n,
    lambda x, y, n: n - x,
    lambda x, y, n: x / (n + 0.3) + 1,
    lambda x, y, n: x.float(),
    lambda x, y, n: x.clamp(n, 100),
    lambda x, y, n: x.flip(n % 3 - 3),
    lambda x, y, n: x.clone(),
    lambda x, y, n: x.detach(),
    lambda x, y, n: x[..., n:, : -1 - n],
    lambda x, y, n: x[..., 1:, :],
    lambda x, y, n: tv_tensors.Image(x),
    # These need pixels.
    lambda x, y, n: x + y,
    lambda x, y, n: x.transpose(-1, -2),
    lambda x, y, n: x[..., ::2],
    lambda x, y, n: x * float(y.max() > 9),
    lambda x, y, n: torch.cat([x, y], -1),
    lambda x, y, n: torch.from_numpy(x.numpy()),
    # These write.
    lambda x, y, n: x.add_(n),
    lambda x, y, n: x.mul_(n + 2),
    lambda x, y, n: x.copy_(y.clone()),
    lambda x, y, n: F.erase(x, 1, 1, 2, 2, torch.ones(1, 1, 1), inplace=True),
    assign,
]


def dim(x, n):
    return n % x.ndim


def shuffled(x, n):
    return random.Random(n).sample(range(x.ndim), x.ndim)


def along(x, n):
    """One value for each index of a dim."""
    return torch.arange(1.0, x.shape[dim(x, n)] + 1).view(-1, *[1] * (x.ndim - 1 - dim(x, n)))


def picked(x, n):
    return x[(*[slice(None)] * dim(x, n), [-1, 0, 0][: 1 + n % 3])]


pad, interpolate = torch.nn.functional.pad, torch.nn.functional.interpolate
VIEWS = [
    lambda x, y, n: x.permute(shuffled(x, n)),
    lambda x, y, n: x.transpose(0, 1),
    lambda x, y, n: x.movedim(-3, -1) if n % 2 else x.movedim(-1, -3),
    lambda x, y, n: x.unsqueeze(n % (x.ndim + 1)),
    lambda x, y, n: x[None],
    lambda x, y, n: x.squeeze() if n % 2 else x.squeeze(0),
    lambda x, y, n: x[n % 2 - 1],
    lambda x, y, n: x.unsqueeze(0)[..., 1:, :][0],
    lambda x, y, n: x[:, n % 2 :: 1 + n // 4],
    lambda x, y, n: x[..., :2, :, :],
    lambda x, y, n: x.unbind(dim(x, n))[-1],
    lambda x, y, n: list(x)[n % len(x)],
    lambda x, y, n: x.chunk(2, dim(x, n))[-1],
    lambda x, y, n: x.flatten(0, 1),
    lambda x, y, n: x.view(-1, *x.shape[-3:]),
    lambda x, y, n: x.reshape(2, -1, *x.shape[-2 - n % 2 :]),
]
COPIES = [
    lambda x, y, n: torch.stack([x, y]),
    lambda x, y, n: torch.stack([x, x * n, x.flip(-1)], n % (x.ndim + 1)),
    lambda x, y, n: torch.stack([torch.ones(x.shape, dtype=x.dtype), x]),
    lambda x, y, n: torch.stack([x]),
    lambda x, y, n: torch.cat([x, y]),
    lambda x, y, n: torch.cat([x, x + 1, torch.ones(x.shape, dtype=x.dtype)], dim(x, n)),
    lambda x, y, n: x.contiguous(),
    lambda x, y, n: x.contiguous(memory_format=torch.channels_last),
    lambda x, y, n: x.index_select(dim(x, n), torch.tensor([x.shape[dim(x, n)] - 1, 0, 0])),
    lambda x, y, n: picked(x, n),
    lambda x, y, n: x[0, [1, 0]] if n % 2 else x[..., [0, 0], :, 1:],
    lambda x, y, n: x.flip(dim(x, n), -1),
    lambda x, y, n: x * along(x, n),
    lambda x, y, n: x.mul_(along(x, n).to(x.dtype)),
    lambda x, y, n: torch.rot90(x, n, (-2, -1)),
    lambda x, y, n: pad(x, (n, 1, -1, 2), value=n),
    lambda x, y, n: pad(x, (1, 2, n % 3, 0), "reflect" if n % 2 else "replicate"),
    lambda x, y, n: interpolate(x, (5 + n, 9), mode="nearest-exact" if n % 2 else "nearest"),
    lambda x, y, n: interpolate(x, scale_factor=0.5 + n / 4),
    lambda x, y, n: F.to_dtype(x, torch.float32),
    lambda x, y, n: F.normalize(x, [1.0, 2.0, 3.0], [2.0, 4.0, 0.5], inplace=n > 2),
]
OF_PIL = [
    lambda x, y, n: INVERT(x),
    lambda x, y, n: x.crop((n - 1, 1, 12, 9 + n)),
    lambda x, y, n: x.resize((7 + n, 15), n % 4),
    lambda x, y, n: x.transpose(n),
    lambda x, y, n: x.rotate(17 * n, n % 2 * 2, expand=n > 3),
    lambda x, y, n: x.convert("L" if n % 2 else "RGB"),
    lambda x, y, n: x.filter(ImageFilter.GaussianBlur(n / 2)),
    lambda x, y, n: x.point(lambda level: level * n // 3),
    lambda x, y, n: ImageOps.solarize(x, 40 * n),
    # These need pixels.
    lambda x, y, n: x.filter(ImageFilter.SHARPEN),
    lambda x, y, n: x.convert("RGBA"),
    lambda x, y, n: PIL.Image.blend(x, y, 0.3),
    lambda x, y, n: PIL.Image.fromarray(np.array(x)),
    lambda x, y, n: x if x == y else y,
    # These write.
    lambda x, y, n: x.paste(y.copy(), (n, 1)) or x,
    lambda x, y, n: x.putpixel((0, 0), n) or x,
    lambda x, y, n: x.thumbnail((9, 9)) or x,
]


def programs(calls):
    lines = st.tuples(st.sampled_from(calls), *[st.integers(0, 9)] * 2, st.integers(0, 6))
    return st.tuples(
        st.lists(lines, min_size=1, max_size=7), st.lists(st.integers(0, 9), min_size=1, max_size=3)
    )


def memory_order(shape, strides):
    """The dims by their strides, which is the order in which noise is drawn."""
    return str(sorted((dim for dim, size in enumerate(shape) if size > 1), key=strides.__getitem__))


def as_callable(program):
    lines, returned = program

    def code(first):
        images, errors = [first], []  # the errors come with all else that the program observes
        for call, x, y, n in lines:
            try:
                images.append(call(images[-1 - x % len(images)], images[y % len(images)], n))
            except Exception as error:
                errors.append(type(error).__name__)
        results = [images[-1 - index % len(images)] for index in returned]
        if isinstance(first, torch.Tensor):
            errors += [memory_order(x.shape, x.stride()) for x in images]
            if returned[0] % 3 == 0:  # which materializes it
                errors.append(memory_order(results[0].shape, results[0].numpy().strides))
        return results, errors

    return code


def assert_same_as_the_plain_run(program, make, before, seed):
    recipe, results = [*before, as_callable(program)], []
    for compose in (Compose(recipe, lazy=True), Compose(recipe, device="cpu")):
        inputs = [make(noise(3, 14, 17, seed=seed + n)) for n in range(2)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outcome = attempt(lambda t=compose, x=inputs: t.batch([*x, x[0]], collate=False), [], seed)
        assert outcome.error is None
        results.append((outcome.value, inputs, outcome.state))
    assert_same(results[0][:2], results[1][:2])
    assert results[0][2] == results[1][2]


befores, seeds = st.sampled_from([[], [FLIP], [v2.CenterCrop(12)]]), st.integers(0, 999)


@given(
    programs(FUNCTIONALS + OF_TENSORS),
    st.sampled_from([torch.clone, tv_tensors.Image, lambda x: x / 255]),
    befores,
    seeds,
)
def test_programs_on_tensors(program, make, before, seed):
    assert_same_as_the_plain_run(program, make, before, seed)


def clip_of(x):
    return torch.stack([x, 255 - x, x // 2, x.flip(-1)])


LAYOUTS = [
    torch.clone,
    tv_tensors.Image,
    lambda x: x / 255,
    lambda x: x.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    lambda x: x[:1].clone(),
    tv_tensors.Mask,
    lambda x: tv_tensors.Mask(x[0].long()),
    lambda x: tv_tensors.Video(clip_of(x)),
    clip_of,
    lambda x: clip_of(x).contiguous(memory_format=torch.channels_last),
    lambda x: clip_of(x).permute(0, 2, 3, 1).contiguous(),
    lambda x: clip_of(x).transpose(0, 1).contiguous().float(),
]


@given(programs(VIEWS + COPIES * 2 + FUNCTIONALS + OF_TENSORS), st.sampled_from(LAYOUTS), befores, seeds)
def test_programs_with_stacks_and_views(program, make, before, seed):
    assert_same_as_the_plain_run(program, make, before, seed)


@given(programs(FUNCTIONALS + OF_PIL), befores, seeds)
def test_programs_on_pil_images(program, before, seed):
    assert_same_as_the_plain_run(program, lambda x: as_pil(x).copy(), before, seed)
