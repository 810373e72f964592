import gc
import os
import shutil

import pytest
import torch

# torch's idle threads spin, which starves other tests. This reaches the programs that tests start.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# On a processor with AVX512-FP16, oneDNN never returns from torchvision's blur of a float16 image.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_BF16"


def pytest_addoption(parser):
    parser.addoption(
        "--long", action="store_true", help="run more random examples, leak rounds and old releases"
    )
    parser.addoption(
        "--standin", action="store_true", help="with `-k cuda`, run the tests of GPU kernels on the stand-in"
    )


def pytest_configure(config):
    if config.getoption("--standin"):
        from tests.support.standin import torch_cuda

        torch_cuda.install()
        os.environ["DALIVISION_TESTS_STANDIN"] = "1"  # for the processes that tests start

    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=10_000 if config.getoption("--long") else 250,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each collection, in each forked worker too, walks all that the imports made


@pytest.fixture(autouse=True)
def one_torch_thread():
    torch.set_num_threads(1)


@pytest.fixture
def always_pipeline(monkeypatch):
    """Sends even the smallest call through DALI's threads, and cuts lone frames into bands."""
    monkeypatch.setattr("dalivision._backends.cpu.running.MIN_PIPELINE_VALUES", 0)


@pytest.fixture
def cuda_kernels_too(monkeypatch):
    """Whatever the CPU's kernels compute, the g++ build of the CUDA kernels has to give the same bits."""
    from dalivision._backends.cpu.backend import Kernels
    from dalivision._jit import processor
    from tests.support import cuda_on_cpu

    def write(backend, groups, settings, write=Kernels.write):
        write(backend, groups, settings)
        cuda_on_cpu.assert_same_as_the_cpu(groups)

    # Without fused multiply-adds, the CPU rounds in another way.
    if shutil.which("g++") and ("fma" in processor.features() or not processor.is_x86()):
        monkeypatch.setattr(Kernels, "write", write)


@pytest.fixture
def runs(monkeypatch):
    """The graph and the inputs of each DALI run."""
    from dalivision._backends.dali import pool

    seen, run = [], pool.run

    def record(graph, inputs, *args, **kwargs):
        seen.append((graph, inputs))
        return run(graph, inputs, *args, **kwargs)

    monkeypatch.setattr(pool, "run", record)
    return seen


@pytest.fixture(scope="session", autouse=True)
def the_compile_command_knows_each_kernel_that_was_used():
    yield
    from dalivision._cli.compile import every_kernel
    from dalivision._jit import compiler

    known = {compiler.name_of(kernel, *variant) for kernel, variant in every_kernel()}
    assert not {name for name, _ in compiler._libraries} - known
