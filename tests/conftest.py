import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run forty times as many property-based examples")


def pytest_configure(config):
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


@pytest.fixture(autouse=True)
def one_torch_thread():
    """torch's idle threads spin, which starves the other test processes."""
    torch.set_num_threads(1)
