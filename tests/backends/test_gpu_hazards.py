"""NVRTC's releases, failed allocations and CUDA graph capture, on the CUDA stand-in."""

import contextlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torchvision.transforms import v2

import dalivision
from dalivision import Compose, Decode
from dalivision._backends.dali import pool
from dalivision._base import cuda
from dalivision._cli import compile
from dalivision._cli.main import main
from dalivision._jit import processor
from tests.support.inputs import photo
from tests.support.standin import nvrtc
from tests.support.standin.cuda_standin import control
from tests.support.standin.helpers import DECODERS, EACH_WAY, NEEDS_STANDIN, forget_the_kernels, jpeg
from tests.support.standin.process import on_standin
from tests.support.standin.torch_cuda import capture

pytestmark = NEEDS_STANDIN
RECIPE = [v2.RandomInvert(1), v2.Pad(1)]


def assert_the_kernels_are_used():
    compose = Compose(RECIPE, device="cuda")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(compose(photo()).cpu(), v2.Compose(RECIPE)(photo()))
    assert "GPU kernels" in repr(compose.explain(photo()))


@contextlib.contextmanager
def new_gpu(major, minor):
    forget_the_kernels()
    control().control_set_capability(major, minor)
    try:
        yield
    finally:
        control().control_set_capability(9, 0)
        forget_the_kernels()


@on_standin
def test_each_release_of_nvrtc_has_a_cubin_of_its_own():
    store, counts = {}, []
    for version in [(13, 0), (12, 8), (12, 4), (13, 0)]:
        with new_gpu(9, 0), nvrtc.installed(version, store) as compiled:
            assert_the_kernels_are_used()
        counts.append(len(compiled))
    assert counts == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("version", "capability", "target"),
    [
        ((12, 8), (12, 1), "sm_120"),
        ((12, 8), (10, 3), "sm_100"),  # sm_101 is a Tegra, whose code runs on no other GPU
        ((12, 8), (8, 8), "sm_86"),
        ((12, 8), (10, 1), "sm_101"),
        ((13, 0), (10, 3), "sm_103"),
        ((13, 0), (10, 7), "sm_103"),
    ],
)
@on_standin
def test_a_gpu_newer_than_nvrtc_gets_the_code_of_an_earlier_minor_version(version, capability, target):
    with new_gpu(*capability), nvrtc.installed(version, {}) as compiled:
        assert_the_kernels_are_used()
    assert compiled == [target]


@on_standin
def test_a_gpu_of_an_unknown_major_version_gets_dalis_operators():
    warning = pytest.warns(RuntimeWarning, match="sm_90, and not for sm_120.* DALI's operators")
    with new_gpu(12, 0), nvrtc.installed((12, 4), {}), warning:
        Compose(RECIPE, device="cuda")(photo())


@pytest.mark.parametrize(
    ("arguments", "status", "targets"),
    [([], 0, ["sm_120"]), (["--gpu=sm_103"], 0, ["sm_100"]), (["--gpu=sm_130"], 2, [])],
)
def test_the_compile_command_builds_for_gpus_newer_than_nvrtc(arguments, status, targets, monkeypatch):
    store, description = {}, (processor.description()[0], processor.levels()[0], "")
    monkeypatch.setattr(cuda, "architectures", lambda: ["sm_121", "sm_130"])
    monkeypatch.setattr(compile, "every_kernel", list)
    monkeypatch.setattr(compile, "_build_all", lambda tasks: list(map(compile._build, tasks)))
    monkeypatch.setattr(compile, "store", mock.Mock(read=store.get))
    monkeypatch.setattr(compile, "processor", mock.Mock(wraps=processor, description=lambda: description))
    with nvrtc.installed((12, 8), store) as compiled:
        assert main(["compile", *arguments]) == status
    assert compiled == targets


@pytest.mark.parametrize("is_first_use", [True, False])
@on_standin
def test_a_launch_that_cannot_allocate_gets_the_second_try(is_first_use):
    """DALI reports it as "CUDA allocation failed"."""
    assert_the_kernels_are_used()
    if is_first_use:
        forget_the_kernels()
    control().control_fail_launches_for_memory(2)
    with pytest.raises(torch.OutOfMemoryError, match="even after releasing"):
        Compose(RECIPE, device="cuda")(photo())
    control().control_fail_launches_for_memory(1)
    assert_the_kernels_are_used()


@on_standin
def test_pinned_memory_that_cannot_be_had_gets_the_second_try():
    def fail_once(*arguments, allocate=cuda.pinned_block):
        if errors:
            raise errors.pop()
        return allocate(*arguments)

    errors = [RuntimeError("CUDA error: out of memory")]
    with mock.patch.object(cuda, "pinned_block", fail_once):
        assert_the_kernels_are_used()
    assert not errors


@EACH_WAY
@pytest.mark.parametrize("source", ["cpu", "cuda", "file"])
@pytest.mark.parametrize("is_first_use", [True, False])
@on_standin
def test_a_call_inside_a_capture_raises_and_harms_nothing(is_first_use, source, operators):
    compose = Compose([Decode()] * (source == "file") + RECIPE, device="cuda", operators=operators)
    sample = jpeg() if source == "file" else photo().to(source)
    compose.batch([sample] * 4)
    if is_first_use:
        forget_the_kernels()
    with capture():
        for call in (compose, lambda each: compose.batch([each] * 4)):
            with pytest.raises(RuntimeError, match="inside a CUDA graph capture"):
                call(sample)
    assert_the_kernels_are_used()


@on_standin
def test_work_on_the_cpu_goes_on_inside_a_capture():
    assert_the_kernels_are_used()  # which leaves an idle pipeline on the GPU
    with mock.patch.object(pool, "MAX_IDLE_PIPELINES", 0), capture():
        result = Compose([Decode(), *RECIPE]).batch([jpeg()] * 4)
    assert torch.equal(result[0], v2.Compose(RECIPE)(Decode()(jpeg())))


@EACH_WAY
@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("helper_is", ["about to start", "halfway"])
@on_standin
def test_a_model_is_captured_while_the_loader_prefetches(helper_is, decoder, operators):
    """The helper is held until the capture is live, or for a moment if the capture waits for it."""

    def run_late(*arguments, run=pool._run_on_stream):
        if is_armed.is_set() and helper_is == "halfway":
            has_arrived.set()
            is_live.wait(0.2)
        return run(*arguments)

    def start_late(thread, run=threading.Thread.run):
        if is_armed.is_set() and helper_is == "about to start":
            has_arrived.set()
            is_live.wait(0.2)
        run(thread)

    is_armed, has_arrived, is_live = threading.Event(), threading.Event(), threading.Event()
    compose = Compose([Decode(), *RECIPE], device="cuda", operators=operators, decoder=decoder)
    batches = iter(dalivision.DataLoader([jpeg()] * 16, 4, transform=compose))
    first = next(batches)
    join_helpers()
    with mock.patch.object(pool, "_run_on_stream", run_late), mock.patch("threading.Thread.run", start_late):
        is_armed.set()
        next(batches)
        assert has_arrived.wait(60)
        with capture():
            is_live.set()
            join_helpers(0.3)
    rest = list(batches)
    assert [batch.shape for batch in rest] == [first.shape] * 2
    assert operators == "builtin" or all(torch.equal(batch, first) for batch in rest)


def join_helpers(timeout=None):
    for thread in threading.enumerate():
        if thread.name == "dalivision":
            thread.join(timeout)


@on_standin
def test_a_capture_that_never_ends_gives_other_threads_an_error():
    def call():
        with pytest.raises(RuntimeError, match="for a CUDA graph capture to end"):
            Compose(RECIPE, device="cuda")(photo())

    assert_the_kernels_are_used()
    with mock.patch.object(cuda, "_LONGEST_CAPTURE", 0.01), capture(), ThreadPoolExecutor(1) as other:
        other.submit(call).result()
    assert_the_kernels_are_used()


@on_standin
def test_the_stand_in_sees_what_invalidates_a_capture():
    with pytest.raises(RuntimeError, match="during capture"), capture():
        cuda.synchronize(0)
