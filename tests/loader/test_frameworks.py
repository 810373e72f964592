"""The loader inside the real accelerate and Lightning. Each check is a function of in_frameworks.py."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(
        not importlib.util.find_spec("lightning"), reason="the recipes extra is not installed"
    ),
]


@pytest.fixture(scope="module")
def launcher():
    """A process that imports the frameworks once, and forks the ranks of each check."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def run_check(*arguments):
    importlib.import_module("tests.support.in_frameworks").run(*arguments)


@pytest.mark.parametrize(
    ("check", "ranks"),
    [
        ("accelerate_gives_each_sample_once", 1),
        ("accelerate_gives_each_sample_once", 2),
        ("accelerate_skips_a_datasets_own_error", 1),
        ("accelerate_pins_no_cuda_tensors", 1),
        ("lightning_gives_each_sample_once", 1),
        ("lightning_gives_each_sample_once", 2),
        ("lightning_leaves_each_rank_its_own_generator", 2),
        ("lightning_resumes_a_samplers_own_rng", 1),
        ("lightning_resumes_a_samplers_own_rng", 2),
        ("lightning_treats_a_hidden_rng_as_with_torchs_loader", 1),
        ("lightning_treats_a_hidden_rng_as_with_torchs_loader", 2),
        ("lightning_resumes_under_its_limits", 1),
        ("lightning_resumes_a_stream", 1),
        ("lightning_starts_over_where_it_cannot_resume", 1),
        ("lightning_keeps_the_loader_lazy", 1),
        ("lightning_keeps_the_loader_lazy", 2),
        ("accelerate_gives_a_lazy_loaders_samples_once", 2),
        ("lightning_ends_persistent_workers", 1),
    ],
)
def test_in_frameworks(check, ranks, launcher, tmp_path):
    launcher.submit(run_check, check, ranks, str(tmp_path)).result()
