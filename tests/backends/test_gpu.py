"""What only a real GPU can show. The other tests that need one have "cuda" in their parameters."""

import pytest
import torch
from torchvision.transforms import v2

import dalivision
from dalivision._backends.cuda.trust import problem_on
from tests.backends.test_builtin_graphs import jpeg
from tests.support.inputs import photo, photos
from tests.support.oracle import NEEDS_HARDWARE

EACH_GPU = pytest.mark.parametrize("index", range(max(torch.cuda.device_count(), 1)))
EACH_WAY = pytest.mark.parametrize("operators", ["auto", "builtin"])
pytestmark = NEEDS_HARDWARE


@EACH_GPU
def test_the_kernels_give_their_known_results(index):
    assert problem_on(torch.device("cuda", index)) is None


@EACH_WAY
@EACH_GPU
def test_cuda_tensors_stay_on_their_device_and_stream(index, operators):
    compose = dalivision.Compose([v2.Pad(1), v2.RandomInvert(1)], operators=operators, strict=True)
    clip = photos(16, 375, 500)
    with torch.cuda.device(index), torch.cuda.stream(torch.cuda.Stream()):
        for offset in range(20):
            late = clip.cuda()
            torch.cuda._sleep(10_000_000)  # the input is not ready when the call is made
            result = compose(late.add_(offset)).clone()
            del late
            assert result.device == torch.device("cuda", index)
            assert torch.equal(result.cpu(), 255 - v2.Pad(1)(clip + offset))


@EACH_WAY
def test_nvjpeg_is_close_to_pil(operators):
    ours = dalivision.Compose([dalivision.Decode()], device="cuda", operators=operators).batch([jpeg()] * 3)
    assert ours.is_cuda
    assert (ours.cpu().float() - dalivision.Decode()(jpeg())).abs().mean() < 1


def test_results_live_where_they_are_asked_to():
    recipe, image = [v2.Pad(1), v2.RandomInvert(1)], photo()
    assert torch.equal(dalivision.Compose(recipe, device="cpu")(image.cuda()), v2.Compose(recipe)(image))
    assert dalivision.Compose([*recipe, v2.ToPILImage(), v2.PILToTensor()])(image.cuda()).is_cpu
    assert dalivision.Compose([v2.ToPILImage(), *recipe, v2.PILToTensor()], device="cuda")(image).is_cuda
