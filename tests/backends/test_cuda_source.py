"""The CUDA kernels' text: that it is complete, that NVRTC takes it, and that it stays inside its memory."""

import contextlib
import ctypes
import io
import locale
import os
import pickle
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import dalivision
from dalivision._backends.cpu import running
from dalivision._backends.cpu.backend import Kernels
from dalivision._backends.cpu.compiled.instructions import IMPLEMENTATIONS
from dalivision._backends.cuda import compiling, examples, source
from dalivision._backends.program.launch import lower, part_of
from dalivision._base.options import Settings
from dalivision._cli import compile
from dalivision._cli.main import main
from dalivision._io.frames import CPU
from dalivision._ir import steps
from dalivision._jit import processor, store
from tests.support import cuda_on_cpu, cuda_replay, other_libraries
from tests.support.catalogue import CASES
from tests.support.inputs import as_pil, noise
from tests.support.oracle import attempt

NEEDS_GXX = pytest.mark.skipif(not shutil.which("g++"), reason="there is no g++")


@pytest.fixture
def nvrtc():
    try:
        return compiling.architectures()
    except RuntimeError as error:
        pytest.skip(str(error))


def test_every_step_has_kernels_and_every_kernel_is_on_both_devices():
    kinds = [x for x in vars(steps).values() if isinstance(x, type) and issubclass(x, steps.Step)]
    assert {kind for kind in kinds if kind.encode is steps.Step.encode} == {steps.Step, steps.Jpeg}
    for kernel in {kernel for kernel, _ in steps.VARIANTS}:
        assert kernel in IMPLEMENTATIONS
        assert re.search(rf"\bKERNEL {kernel.name}\(", source.text()), kernel.name


@NEEDS_GXX
@pytest.mark.parametrize("team_size", [1, 2])
def test_the_checksums_are_current(team_size):
    launch, results = examples.launch_on(CPU)
    cuda_on_cpu.run(launch, team_size)
    assert not examples.wrong_kernels(results), "run `python -m tests.support.cuda_on_cpu`"


@pytest.mark.skipif("fma" not in processor.features(), reason="without it, the CPU rounds in another way")
def test_the_checksums_are_those_of_the_cpus_kernels():
    launch, results = examples.launch_on(CPU)
    running.run(launch, Settings(None, 1, None, False, False))
    assert not examples.wrong_kernels(results)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_nvrtc_compiles_it_without_a_warning(architecture, nvrtc, pytestconfig):
    """Optimizing takes most of the time, so without --long it is done in full for just one of them."""
    if architecture not in nvrtc:
        pytest.skip("this NVRTC is too old for it")
    is_full = (
        architecture == "sm_90" or pytestconfig.getoption("--long") or "sm_121" not in nvrtc
    )  # from 12.9
    encoding = locale.nl_langinfo(locale.CODESET)
    code, log = compiling.build(architecture, *[] if is_full else ["--Ofast-compile=max"])
    assert (code[:4], log) == (b"\x7fELF", "")
    assert locale.nl_langinfo(locale.CODESET) == encoding


def test_the_command_builds_for_a_gpu_that_is_not_here(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("DALIVISION_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(source, "text", lambda: 'extern "C" __global__ void interpret() {}')
    monkeypatch.setattr(compile, "every_kernel", list)
    triple, level = processor.description()[0], processor.levels()[0]
    with mock.patch.object(processor, "description", lambda: (triple, level, "")):
        with contextlib.redirect_stderr(io.StringIO()) as said:
            assert main(["compile", "--gpu", "H100"]) == 2
        assert re.search("sm_90.* and not 'H100'", said.getvalue())
        assert main(["compile", "--gpu", "sm_80", "--gpu", "sm_90"]) == 0
    monkeypatch.setattr(compiling, "build", None)
    assert compiling.cubin("sm_80") != compiling.cubin("sm_90")
    assert store.read(compiling.entry_name("sm_75")) is None


def with_sources(launch, team_size):
    """What `cuda_replay.replay` takes: the launch, and just those bytes that each job may read."""
    plan = cuda_on_cpu.plan(launch, team_size)
    jobs = plan["buffers"]["jobs"]
    counts, strides = ("channels", "height", "width"), ("channel_stride", "row_stride", "pixel_stride")
    sizes = jobs["itemsize"] + sum((jobs[n] - 1) * jobs[s] for n, s in zip(counts, strides, strict=True))
    sources = list(map(ctypes.string_at, jobs["address"].tolist(), sizes.tolist()))
    return plan, sources


@NEEDS_GXX
def test_the_catalogue_under_the_sanitizers(tmp_path, monkeypatch):
    def write(backend, groups, settings, write=Kernels.write):
        write(backend, groups, settings)
        launches.append(with_sources(lower(map(part_of, groups)), 1 + len(launches) % 3 // 2))

    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("g++ has no sanitizers here")
    launches = [with_sources(examples.launch_on(CPU)[0], team_size) for team_size in (1, 2)]
    monkeypatch.setattr(Kernels, "write", write)
    spoilt = noise(3, 67, 71, dtype=torch.float32)
    spoilt[0, 9, 9], spoilt[1, 30, 40] = float("nan"), float("inf")
    values = [noise(3, 67, 71), noise(2, 1, 70, 65), noise(3, 1, 2), spoilt, as_pil(noise(3, 66, 73))]
    values += [(noise(4, 66, 65).mT, tv_tensors.Mask(noise(65, 66).long() << 20))]
    extremes = [v2.RandomAffine(0, scale=(x, x), interpolation=n) for x in (1e-9, 1e9) for n in (0, 2)]
    extremes += [v2.Resize(size, n) for size in ((1, 1), (3, 900)) for n in (0, 2, 3)]
    for transform in [*(case.transform for case in (*CASES, *other_libraries.CASES)), *extremes]:
        for seed, value in enumerate(values):
            attempt(dalivision.Compose([transform]), [value], seed)
    assert len(launches) > 3 * len(CASES)

    library, pickled = tmp_path / "kernels.so", tmp_path / "launches"
    checks = "-fsanitize=address,undefined,float-cast-overflow"
    library.write_bytes(cuda_on_cpu.built("-O0", checks, "-fno-sanitize-recover=all"))
    pickled.write_bytes(pickle.dumps(launches))
    settings = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, cuda_replay.__file__, library, pickled]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.stdout == f"{len(launches)} launches\n", result.stderr
