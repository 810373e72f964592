"""What only a real GPU can show. The other tests that need one have "cuda" in their parameters."""

import pytest
import torch
from torchvision.transforms import v2

import dalivision
from dalivision._backends.cuda.trust import problem_on
from tests.support.inputs import photo, photos
from tests.support.jpegs import ODD_FILES, PLAIN_JPEGS
from tests.support.oracle import NEEDS_HARDWARE
from tests.support.standin.helpers import jpeg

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
@pytest.mark.parametrize("decoder", ["exact", "nvjpeg"])
@pytest.mark.parametrize("name", PLAIN_JPEGS | ODD_FILES)
def test_files_have_pils_pixels_or_nvjpegs_close_to_them(name, decoder, operators):
    file = (PLAIN_JPEGS | ODD_FILES)[name]()
    compose = dalivision.Compose([dalivision.Decode()], device="cuda", operators=operators, decoder=decoder)
    ours = compose.batch([file] * 3)
    error = (ours.cpu().float() - dalivision.Decode()(file)).abs().mean()
    assert ours.is_cuda
    assert error < 1 if decoder == "nvjpeg" and name in PLAIN_JPEGS else error == 0


def test_a_capture_refuses_our_calls_and_survives_our_loader():
    compose = dalivision.Compose([dalivision.Decode(), v2.Resize(8)], device="cuda")
    batches, ones = iter(dalivision.DataLoader([jpeg()] * 512, 256, transform=compose)), torch.ones(8).cuda()
    first, graph = next(batches), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="inside a CUDA graph capture"):
            compose(jpeg())
        twos = ones * 2
    graph.replay()
    assert twos.tolist() == [2] * 8
    assert torch.equal(next(batches), first)


def test_results_live_where_they_are_asked_to():
    recipe, image = [v2.Pad(1), v2.RandomInvert(1)], photo()
    assert torch.equal(dalivision.Compose(recipe, device="cpu")(image.cuda()), v2.Compose(recipe)(image))
    assert dalivision.Compose([*recipe, v2.ToPILImage(), v2.PILToTensor()])(image.cuda()).is_cpu
    assert dalivision.Compose([v2.ToPILImage(), *recipe, v2.PILToTensor()], device="cuda")(image).is_cuda
