"""Code that reaches a lazy tensor's memory or graph gets the right result or an exception."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dalivision
from tests.support.inputs import noise
from tests.support.memory_access import MAY_RAISE, MUST_WORK, Scale, check_access

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", MUST_WORK)
def test_it_gives_the_real_result(name):
    check_access(MUST_WORK[name])


@pytest.mark.full
def test_nothing_crashes():
    script = "from tests.support.memory_access import check_all; check_all()"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert done.returncode == 0, done.stdout[-200:] + done.stderr[-2000:]
    assert done.stdout.splitlines() == list(MAY_RAISE)


def test_the_callers_own_tensor_gets_its_gradient():
    image = noise(3, 6, 7, dtype=torch.float32)
    dalivision.Compose([lambda x: x.requires_grad_().square().sum().backward()], lazy=True)(image)
    assert torch.equal(image.grad, 2 * image)


def test_a_graph_that_saved_a_lazy_tensor_works_after_the_call():
    image, weight = noise(3, 6, 7, dtype=torch.float32), torch.tensor(3.0, requires_grad=True)
    loss = dalivision.Compose([lambda x: Scale.apply(x + 1, weight).sum()], lazy=True)(image)
    assert torch.equal(torch.autograd.grad(loss, weight)[0], (image + 1).sum())
