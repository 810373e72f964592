"""Recipes, marks and assertions that the tests of the GPU branch share."""

import contextlib
import io

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision.transforms import v2

from dalivision import Compose
from dalivision._backends.cuda import compiling, trust
from dalivision._backends.dali import pool
from dalivision._plan import plans
from tests.support import cuda_on_cpu
from tests.support.catalogue import MEAN, STD
from tests.support.inputs import as_pil, photo
from tests.support.oracle import assert_same, attempt, moved, seed_all
from tests.support.standin import torch_cuda
from tests.support.standin.cuda_standin import (
    BadLaunch,
    Copy,
    Launch,
)
from tests.support.standin.order import races
from tests.support.standin.process import missing_tool
from tests.support.standin.torch_cuda import record

NEEDS_STANDIN = pytest.mark.skipif(bool(missing_tool()), reason=str(missing_tool()))
NORM = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CROP = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip()]
RECIPES = {
    "train": [*CROP, *NORM],
    "stages": [*CROP, v2.ColorJitter(0.4, 0.4), v2.GaussianBlur(3), *NORM, v2.RandomErasing(1)],
    "fallback": [*CROP, v2.Lambda(torch.neg, torch.Tensor), *NORM],
    "host stage": [*CROP, v2.JPEG(50), *NORM],
}
DECODERS = ("exact", "nvjpeg")
EACH_WAY = pytest.mark.parametrize("operators", ["auto", "builtin"])
EACH_STREAM = pytest.mark.parametrize("stream", ["default", "side"])


def jpeg(index=0):
    as_pil(photo(index=index)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def on(stream):
    return torch_cuda.on_stream(torch_cuda.new_stream()) if stream == "side" else contextlib.nullcontext()


def warm_record(step):
    """Records the third call of `step`. The first allocates and waits, which can order things by accident."""
    for _ in range(2):
        seed_all(0)
        step()
    seed_all(0)
    with record() as recording:
        step()
    return recording


def drop_pipelines():
    with torch_cuda.on_device(0):  # DALI leaves the last device that it visits current
        pool.release_gpu_memory()


def forget_the_kernels():
    trust._problems.clear()
    compiling.interpreter_on.cache_clear()
    plans._plans.clear()


@contextlib.contextmanager
def in_place_of_the_kernels(library):
    torch_cuda.execute(library)
    try:
        yield
    finally:
        torch_cuda.execute(cuda_on_cpu.library())


def assert_same_on_both_devices(recipe, use, seed=0, **options):
    """`use(compose, device)` gives the same bits, by our kernels alone. Returns the GPU's recording."""
    on_cpu = attempt(use, [Compose(recipe, device="cpu", **options), "cpu"], seed)
    Compose([v2.Pad(1)], device="cuda")(photo())  # the check at first use is no part of the recording
    with record() as recording:
        on_gpu = attempt(use, [Compose(recipe, device="cuda", **options), "cuda"], seed)
    assert (type(on_gpu.error), on_gpu.state) == (type(on_cpu.error), on_cpu.state), on_gpu.error
    assert all(leaf.is_cuda for leaf in tree_leaves(on_gpu.value) if getattr(leaf, "ndim", 0) > 2)
    assert_same(moved(on_gpu.value, "cpu"), on_cpu.value)
    assert {launch.kernel for launch in recording.of(Launch)} <= {"interpret"}
    assert not recording.of(BadLaunch)
    assert not races(recording)
    assert not [copy for copy in recording.of(Copy) if copy.direction == "D2H"]
    return recording
