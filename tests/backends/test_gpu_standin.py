"""The package's GPU branch, on the CUDA stand-in. Our kernels give real pixels here, and DALI's garbage."""

import contextlib
import io
import os
import tempfile

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from bench.workloads import WORKLOADS
from dalivision import Compose, Decode
from dalivision._backends.cuda import compiling, trust
from dalivision._backends.dali import pool
from dalivision._plan import plans
from tests.support import cuda_on_cpu
from tests.support.catalogue import CASES, MEAN, STD
from tests.support.inputs import INPUTS, as_pil, noise, photo, photos
from tests.support.oracle import attempt, moved, seed_all
from tests.support.standin import torch_cuda
from tests.support.standin.cuda_standin import (
    BadLaunch,
    Copy,
    DaliRun,
    HostWait,
    Launch,
    NvjpegDecode,
    TorchWork,
    Upload,
    control,
    happens_before,
)
from tests.support.standin.order import races
from tests.support.standin.process import missing_tool, on_standin
from tests.support.standin.torch_cuda import record

pytestmark = pytest.mark.skipif(bool(missing_tool()), reason=str(missing_tool()))

NORM = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CROP = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip()]
RECIPES = {
    "train": [*CROP, *NORM],
    "stages": [*CROP, v2.ColorJitter(0.4, 0.4), v2.GaussianBlur(3), *NORM, v2.RandomErasing(1)],
    "fallback": [*CROP, v2.Lambda(torch.neg, torch.Tensor), *NORM],
    "host stage": [*CROP, v2.JPEG(50), *NORM],
}
EACH_WAY = pytest.mark.parametrize("operators", ["auto", "builtin"])
EACH_STREAM = pytest.mark.parametrize("stream", ["default", "side"])


def jpeg(index=0):
    as_pil(photo(index=index)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def on(stream):
    return torch_cuda.on_stream(torch_cuda.new_stream()) if stream == "side" else contextlib.nullcontext()


def warm_record(step):
    """A pipeline's first run allocates and waits, which can order things by accident."""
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


def forms(value):
    return [(type(leaf), leaf.shape, leaf.dtype) if torch.is_tensor(leaf) else leaf.size for leaf in value]


@pytest.mark.parametrize("number", range(len(CASES)), ids=[case.name for case in CASES])
@on_standin
def test_dalis_operators_accept_the_catalogue(number):
    transform, accepted = CASES[number].transform, 0
    compose = Compose([transform], device="cuda", operators="builtin")
    for seed, name in enumerate(("photo", "gray", "float photo", "float videos", "pil photo")):
        value = INPUTS[name]()
        expected = attempt(lambda x=value: tree_leaves([transform(x) for _ in range(3)]), [], seed)
        if expected.error is None:
            with record() as recording:
                there = moved(value, "cuda")
                seed_all(seed)
                results = tree_leaves([compose(there), compose.batch([value, there], collate=False)])
            assert forms(results) == forms(expected.value), name
            assert all(leaf.is_cuda for leaf in results if torch.is_tensor(leaf)), name
            assert not recording.of(BadLaunch), name
            assert not races(recording), name
            assert not [copy for copy in recording.of(Copy) if copy.direction == "D2H"], name
            accepted += 1
    assert accepted


@EACH_WAY
@EACH_STREAM
@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize("call", ["__call__", "batch"])
@pytest.mark.parametrize("recipe", RECIPES)
@on_standin
def test_all_work_is_ordered_after_what_wrote_its_input(recipe, call, source, stream, operators):
    with on(stream):
        compose, clip = Compose(RECIPES[recipe], device="cuda", operators=operators), photos(4).to(source)
        recording = warm_record(lambda: getattr(compose, call)(clip + 1).sum())
    assert not races(recording)
    assert recording.of(Launch)
    assert all(happens_before(launch, recording.of(TorchWork)[-1]) for launch in recording.of(Launch))


@EACH_WAY
@EACH_STREAM
@pytest.mark.parametrize("source", ["cpu", "cuda", "file"])
@pytest.mark.parametrize("options", [{}, {"collate_fn": list}])
@on_standin
def test_the_loader_orders_its_work(options, source, stream, operators):
    class Made:
        def __len__(self):
            return 10  # two batches that are traced once, and one too small for that

        def __getitem__(self, index):
            return jpeg() if source == "file" else photo().to(source) + 1, index

    def epoch():
        batches = iter(loader)
        for number in range(3):
            with on(stream if number else "default"):  # not the stream on which the batch was drawn
                tree_leaves(next(batches))[0].sum()

    compose = Compose([Decode()] * (source == "file") + RECIPES["stages"], device="cuda", operators=operators)
    loader = dalivision.DataLoader(Made(), 4, transform=compose, **options)
    recording = warm_record(epoch)
    assert len(recording.of(DaliRun)) >= 3
    assert not races(recording)


@EACH_WAY
@EACH_STREAM
@pytest.mark.parametrize("through", ["batch", "loader"])
@pytest.mark.parametrize("recipe", ["train", "stages", "crop"])
@pytest.mark.parametrize("tracing", ["once", "in turn"])
@on_standin
def test_a_batch_is_one_upload_that_does_not_wait_for_the_training_step(
    tracing, recipe, through, stream, operators
):
    samples = [(photo(60 + n, 90 - n), n) for n in range(5)]
    samples += [(as_pil(photo()), 5)] * (tracing == "in turn")
    compose = Compose(
        [v2.ToImage(), *RECIPES.get(recipe, [v2.RandomCrop(30)])], device="cuda", operators=operators
    )

    def step():
        torch.ones(1, device="cuda")
        if through == "batch":
            return compose.batch(samples)
        return list(dalivision.DataLoader(samples, len(samples), transform=compose))

    with on(stream):
        recording = warm_record(step)
    training, (upload,) = recording.of(TorchWork)[0], recording.of(Upload)
    assert upload.is_pinned
    assert not [event for event in recording.events if happens_before(training, event)]
    # Between two of its own kernels, DALI may wait for a stream of its own.
    waits = {wait.on for wait in recording.of(HostWait) if wait.blocks}
    assert waits <= ({"stream"} if (recipe, operators) == ("stages", "builtin") else set())


@pytest.mark.parametrize("name", ["train", "simclr", "randaugment"])
@pytest.mark.parametrize("source", ["cpu", "cuda"])
@on_standin
def test_a_batch_is_one_launch_and_two_copies(source, name):
    compose, images = Compose(WORKLOADS[name].recipe, device="cuda"), photos(256, 40, 50).to(source)
    compose.batch(images[:1])
    with in_place_of_the_kernels(None):
        recording = warm_record(lambda: (torch.ones(1, device="cuda"), compose.batch(images)))
    assert [len(recording.of(kind)) for kind in (DaliRun, Launch, Upload, Copy)] == [1, 1, 1, 1]
    assert not [wait for wait in recording.of(HostWait) if wait.blocks]
    assert not races(recording)


@EACH_WAY
@on_standin
def test_masks_do_not_wait_for_the_training_step(operators):
    compose = Compose([v2.RandomHorizontalFlip(1)], device="cuda", operators=operators)
    mask = tv_tensors.Mask(photo()[0])
    recording = warm_record(lambda: (torch.ones(1, device="cuda"), compose(photo(), mask)))
    assert not [wait for wait in recording.of(HostWait) if wait.blocks]
    assert not races(recording)
    assert torch.equal(compose(photo(), mask)[1].cpu(), mask.flip(-1))


@EACH_WAY
@on_standin
def test_only_the_kept_bytes_are_uploaded_and_they_arrive(operators):
    images = [photo(41, 50), photo(index=1) / 255, photo(45, 33).flip(0).mT]
    with record() as recording:
        results = Compose([v2.CenterCrop((21, 31))], device="cuda", operators=operators).batch(
            images, collate=False
        )
        Compose([NORM[0], v2.CenterCrop((40, 60))], device="cuda", operators=operators)(photos(2))
    for result, image in zip(results, images, strict=True):
        assert torch.equal(result.cpu(), v2.CenterCrop((21, 31))(image))
    assert (
        0 <= recording.of(Upload)[1].nbytes - 2 * 3 * 40 * 60 <= (1280 if operators == "auto" else 0)
    )  # the jobs


@contextlib.contextmanager
def captured_stderr():
    """What the C++ libraries write too."""
    with tempfile.TemporaryFile() as file:
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield file
        finally:
            os.dup2(original, 2)
            os.close(original)


@EACH_WAY
@on_standin
def test_nvjpeg_gets_every_file_in_silence(operators):
    compose = Compose([Decode(), *CROP, *NORM], device="cuda", operators=operators)
    files = [jpeg(n) for n in range(16)]
    compose.batch(files)  # its first run tells of the codecs that the stand-in lacks
    with captured_stderr() as stderr:
        recording = warm_record(lambda: compose.batch(files))
        assert stderr.tell() == 0
    assert sum(call.images for call in recording.of(NvjpegDecode)) == 16
    assert sum(upload.nbytes for upload in recording.of(Upload)) < photo().nbytes


@EACH_WAY
@on_standin
def test_only_a_files_own_fault_sends_it_to_pil(operators):
    compose = Compose([Decode(), v2.CenterCrop(8), v2.Resize(4)], device="cuda", operators=operators)
    as_pil(photo()).save(file := io.BytesIO(), "PNG")
    with pytest.raises(OSError, match="sample 1 of the batch"):
        compose.batch([jpeg(), file.getvalue()[:200] + bytes(500) + file.getvalue()[700:]])

    def fail(pipeline, inputs, stream):
        if "encoded" in inputs:
            raise RuntimeError("CUDA error: an illegal memory access")
        return run(pipeline, inputs, stream)

    run = pool._run_on_stream
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "_run_on_stream", fail)
        with pytest.raises(RuntimeError, match="illegal memory access"):
            compose.batch([jpeg()] * 3)


@EACH_WAY
@on_standin
def test_jpeg_artefacts_are_torchvisions(operators):
    """The step runs on the host, so its pixels are real."""
    transform, images = v2.JPEG((5, 95)), photos(3)
    ours = attempt(
        Compose([transform], device="cuda", operators=operators, strict=True).batch, [images.cuda()], 0
    ).value
    assert ours.is_cuda
    assert torch.equal(ours.cpu(), attempt(lambda: torch.stack(list(map(transform, images))), [], 0).value)


@pytest.mark.parametrize("source", ["cpu", "cuda:1", "file"])
@EACH_WAY
@on_standin
def test_a_loader_on_gpu_1_leaves_gpu_0_alone(source, operators):
    dataset = [jpeg() if source == "file" else photo().to(source)] * 6
    options = {} if source == "cuda:1" else {"device": "cuda:1"}
    compose = Compose([Decode()] * (source == "file") + RECIPES["stages"], operators=operators, **options)
    drop_pipelines()  # so that building the pipelines counts too, and the first use of the kernels
    forget_the_kernels()
    control().control_take_contexts_used()
    batches = list(dalivision.DataLoader(dataset, 4, transform=compose))
    assert control().control_take_contexts_used() == 1 << 1
    assert [batch.device for batch in batches] == [torch.device("cuda:1")] * 2


@pytest.mark.parametrize(
    ("transform", "shape", "call"),
    [
        (v2.RandomHorizontalFlip(1), (21_846, 3, 2, 2), "__call__"),
        (v2.RandomRotation(30), (21_846, 3, 2, 2), "__call__"),
        (v2.RandomRotation(30), (3, 8_000, 3, 2, 2), "batch"),
        (v2.RandomRotation(30), (4, 6_000, 3, 2, 2), "batch"),
        (v2.RandomRotation(30), (66_000, 2, 2), "__call__"),
        (v2.RandomVerticalFlip(1), (1, 2_100_000, 2), "__call__"),
        *((v2.GaussianBlur((window, 1)), (3, 2, 600), "__call__") for window in (509, 1025)),
        *((v2.GaussianBlur((1, window)), (3, 600, 2), "__call__") for window in (509, 1025)),
    ],
)
@on_standin
def test_no_launch_of_dalis_is_past_cudas_limits(transform, shape, call):
    compose = Compose([transform], device="cuda", operators="builtin")
    with record() as recording:
        assert getattr(compose, call)(noise(*shape)).shape == shape
    assert not recording.of(BadLaunch)
    assert not races(recording)


@on_standin
def test_out_of_memory_releases_what_is_idle_and_tries_again():
    def enlarge(side, filter):
        return Compose([v2.Resize((side, side), filter)], device="cuda", operators="builtin")(noise(1, 8, 8))

    drop_pipelines()
    plenty = control().control_exchange_free_memory(2**30)
    try:
        # Each filter has a pipeline of its own, which keeps its buffers.
        for filter in (0, 2, 3, 0, 2, 3):
            assert enlarge(18_000, filter).shape == (1, 18_000, 18_000)
        with pytest.raises(torch.OutOfMemoryError, match="batch_size"):
            enlarge(40_000, 0)
        assert control().control_exchange_free_memory(2**30) >= 2**30
        assert enlarge(16, 0).shape == (1, 16, 16)
    finally:
        control().control_exchange_free_memory(plenty)


@on_standin
def test_the_stand_in_sees_a_race():
    with record() as recording:
        written = torch.ones(1, device="cuda")
        with on("side"):
            written + 1
    waiting, reusing = races(recording)
    assert "does not wait" in waiting
    assert "may reuse" in reusing
