"""User code gets the strides that torchvision would give it, since torch draws noise in memory order."""

import random

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from tests.support.catalogue import CASES
from tests.support.inputs import as_pil, noise
from tests.support.oracle import assert_parity, attempt

FLOAT = v2.ToDtype(torch.float32, scale=True)


def interleaved(tensor):
    return tensor.movedim(-3, -1).contiguous().movedim(-1, -3)


# The input, and the transforms that come before the one under test.
STARTS = {
    "PIL": (as_pil(noise(3, 70, 90)), []),
    "from PIL": (as_pil(noise(3, 70, 90)), [v2.ToImage()]),
    "floats from PIL": (as_pil(noise(3, 70, 90)), [v2.PILToTensor(), FLOAT]),
    "planar": (noise(3, 70, 90), []),
    "interleaved": (interleaved(noise(3, 70, 90)), []),
    "interleaved floats": (interleaved(noise(3, 70, 90) / 255), []),
    "cropped": (interleaved(noise(3, 80, 100))[:, 4:74, 5:95], []),
    "grey": (as_pil(noise(1, 70, 90)), [v2.ToImage()]),
    "video": (tv_tensors.Video(noise(4, 3, 70, 90)), []),
    "interleaved video": (tv_tensors.Video(interleaved(noise(4, 3, 70, 90))), []),
    "CTHW video": (noise(3, 4, 70, 90).transpose(0, 1), []),
}
OPTIONS = [{}, {"lazy": True}, {"device": "cpu"}]


def noise_like(value):
    """Returns what `rand_like` draws for each tensor."""
    if isinstance(value, tuple):
        return [drawn for item in value for drawn in noise_like(item)]
    return [torch.rand_like(value, dtype=torch.float32)] if torch.is_tensor(value) else []


def differences(transforms, start, seed):
    """Yields the options under which a later callable draws other noise than in torchvision."""
    image, first = STARTS[start]
    listed = [*first, *transforms, noise_like]
    theirs = attempt(v2.Compose(listed), [image], seed)
    for options in OPTIONS if theirs.error is None else ():
        ours = attempt(dalivision.Compose(listed, **options), [image], seed)
        if ours.state != theirs.state or not all(map(torch.equal, ours.value, theirs.value)):
            strides = [[each.stride() for each in x.value or ()][:1] for x in (ours, theirs)]
            yield start, options, ours.error or strides


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_noise_after_each_transform(case):
    assert [x for seed, start in enumerate(STARTS) for x in differences([case.transform], start, seed)] == []


@pytest.mark.parametrize("seed", range(200))
def test_noise_after_pairs_of_transforms(seed):
    rng = random.Random(seed)
    pair = [case.transform for case in rng.sample(CASES, 2)]
    assert [x for start in rng.sample(list(STARTS), 3) for x in differences(pair, start, seed)] == [], pair


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    "noisy",
    [
        torch.nn.Dropout(),
        lambda x: x.clone().uniform_(),
        lambda x: x + torch.randn_like(x, device=x.device),
        v2.GaussianNoise(),
    ],
)
@pytest.mark.parametrize("inner", [None, {}, {"num_threads": 3}, {"strict": True}, {"device": "cpu"}])
def test_noise_and_the_draws_after_it(noisy, options, inner):
    first, last = [v2.ToImage(), v2.Resize(40), FLOAT], [noisy, v2.RandomCrop(30)]
    ours = dalivision.Compose(
        [*(first if inner is None else [dalivision.Compose(first, **inner)]), *last], **options
    )
    image = STARTS["PIL"][0]
    expected = attempt(v2.Compose(first + last), [image], 0)
    for _ in range(40):  # until a list that can have a plan has one
        found = attempt(ours, [image], 0)
        assert found.state == expected.state
        assert torch.allclose(found.value, expected.value, atol=1e-6)


def test_a_result_that_no_user_code_gets_is_contiguous():
    assert assert_parity([v2.ToImage(), v2.Resize(40), FLOAT], STARTS["PIL"][0]).is_contiguous()
