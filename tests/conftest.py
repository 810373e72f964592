import gc
import os

import pytest
import torch

from tests.support import sampling

# torch's idle threads spin, which starves other tests. This reaches the programs that tests start.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# On a processor with AVX512-FP16, oneDNN never returns from torchvision's blur of a float16 image.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_BF16"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case, and the tests that are marked full")
    parser.addoption("--rest", action="store_true", help="run only what --full adds to a plain run")
    parser.addoption(
        "--long", action="store_true", help="as --full, with more examples, leak rounds and old releases"
    )
    parser.addoption(
        "--standin", action="store_true", help="with `-k cuda`, run the tests of GPU kernels on the stand-in"
    )


def _extent(config):
    """Returns "plain", "full" or "long". Tests that are selected by name run in full."""
    if config.getoption("--long"):
        return "long"
    is_named = config.getoption("-k") or config.getoption("-m") or any("::" in arg for arg in config.args)
    is_full = config.getoption("--full") or config.getoption("--rest") or config.getoption("--lf", False)
    return "full" if is_named or is_full else "plain"


def pytest_configure(config):
    config.addinivalue_line("markers", "full: a plain run omits it, and --full runs it")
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
        max_examples=sampling.EXAMPLES[_extent(config)],
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m looks at the markers
def pytest_collection_modifyitems(config, items):
    from hypothesis import is_hypothesis_test

    for item in filter(sampling.is_slow, items):
        item.add_marker("full")
    kept = sampling.plain_run(items)
    if config.getoption("--rest"):  # a property test runs again, with all its examples
        kept = {item for item in items if item not in kept or is_hypothesis_test(item.obj)}
    elif _extent(config) != "plain":
        return
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_terminal_summary(terminalreporter, config):
    from tests.support import cuda_on_cpu

    if _extent(config) == "plain":
        terminalreporter.line("This was a seeded sample of the sweeps. `pytest --full` runs every case.")
    if reason := cuda_on_cpu.why_not_comparable():
        terminalreporter.line(f"The CUDA kernels were not compared with the CPU's: {reason}.", yellow=True)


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
    from tests.support import cuda_on_cpu

    def write(backend, groups, settings, write=Kernels.write):
        write(backend, groups, settings)
        cuda_on_cpu.assert_same_as_the_cpu(groups)

    if not cuda_on_cpu.why_not_comparable():  # which the summary reports, and --full fails for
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
