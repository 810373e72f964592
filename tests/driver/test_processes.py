"""Workers, forks, threads, interruptions and the kernel cache."""

import ast
import dis
import inspect
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import v2

import dalivision
from dalivision._backends.dali import pool
from dalivision._base.forks import no_fork
from tests.support import scenarios
from tests.support.inputs import photos
from tests.support.oracle import EACH_LOWERING, LOWERINGS
from tests.support.scenarios import run, run_forked

CPU_LOWERINGS = pytest.mark.parametrize("lowering", ["kernels", "builtin"])


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_worker_batches_are_torchvisions(start_method):
    (run if start_method == "forkserver" else run_forked)(scenarios.workers, start_method)


@CPU_LOWERINGS
def test_loader_settings_change_no_bit(lowering):
    run_forked(scenarios.loader_settings, lowering)


def fork_and_then_exit():
    for lowering in ("kernels", "builtin"):
        scenarios.fork_during_a_call(lowering)
    scenarios.exit_in_mid_epoch("kernels", "builtin")


def test_forks_and_exits():
    run(fork_and_then_exit)


class OperatorsOpenToForks(TorchDispatchMode):
    """Notes the operators that a fork could cut short, leaving torch's locks held in the child."""

    def __init__(self):
        super().__init__()
        self.guarded, self.open = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        is_watched = torch.Tag.nondeterministic_seeded in operator.tags or "empty" in operator.name()
        if is_watched and result.is_cpu:
            (self.guarded if no_fork()._is_owned() else self.open).add(operator.name())
        return result


@CPU_LOWERINGS
@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize("extra", [[], [v2.RandomOrder([v2.RandomInvert(1), v2.RandomRotation(9)])]])
def test_a_fork_waits_for_draws_and_for_pixels(lowering, count, extra):
    transforms = [v2.RandomResizedCrop(16), v2.RandomCrop(12), v2.ColorJitter(0.3, 0.3), *extra]
    compose, images = dalivision.Compose(transforms, strict=True, **LOWERINGS[lowering]), photos(count)
    with OperatorsOpenToForks() as seen:
        compose(images[0]), compose.batch(images), compose.batch(images, collate=False)
    assert {"aten::uniform_", "aten::randperm"} <= {name.split(".")[0] for name in seen.guarded}
    assert not seen.open


def test_a_gpu_transform_in_a_forked_worker_points_to_our_loader():
    run_forked(scenarios.gpu_in_a_worker)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_no_result_is_swapped_between_threads(lowering):
    run_forked(scenarios.threads, lowering)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_no_result_is_stale_after_an_interruption(lowering):
    run(scenarios.interruptions, lowering)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
def test_the_call_after_a_failure_inside_dali_is_right(lowering, always_pipeline, monkeypatch):
    compose = dalivision.Compose([v2.RandomInvert(1), v2.Pad(1)], num_threads=2, **LOWERINGS[lowering])
    first, second, real_run = photos(4), photos(4).flip(0), pool.run
    compose(first)
    with monkeypatch.context() as patch:
        # The last input has the wrong dtype, so those before it have been fed when DALI fails.
        patch.setattr(
            pool,
            "run",
            lambda graph, inputs, *a, **k: real_run(
                graph, {**inputs, "owners": inputs["owners"] + 0.5}, *a, **k
            ),
        )
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            compose(first)
    assert torch.equal(compose(second).cpu(), v2.Pad(1)(255 - second))


def code_within(code):
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from code_within(constant)


def blocks_that_clean_up(source):
    """The lines of each block with a `with`, a `finally` or a handler that takes Ctrl-C too."""
    for node in ast.walk(ast.parse(source)):
        caught = {getattr(handler.type, "id", None) for handler in getattr(node, "handlers", ())}
        takes_ctrl_c = caught & {"BaseException", "KeyboardInterrupt"}
        if type(node) is ast.With or getattr(node, "finalbody", None) or takes_ctrl_c:
            yield range(node.lineno, node.body[-1].end_lineno + 1)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the fault came with Python 3.12")
def test_ctrl_c_in_a_loop_cannot_skip_a_clean_up():
    """Python can leave a loop's jump back out of its block's handler, and then a lock stays held.

    The cure is to move the loop into a function or a generator.
    """
    unhandled = []
    for path in Path(dalivision.__file__).parent.rglob("*.py"):
        source = path.read_text()
        blocks = list(blocks_that_clean_up(source))
        for code in map(dis.Bytecode, code_within(compile(source, path, "exec"))):
            lines = {line for block in blocks if block.start > code.first_line for line in block}
            handled = {at for entry in code.exception_entries for at in range(entry.start, entry.end)}
            unhandled += [
                f"{path.name}:{jump.positions.lineno}"
                for jump in code
                if jump.opname == "JUMP_BACKWARD" and jump.positions.lineno in lines
                if jump.argval in handled and jump.offset not in handled
            ]
    assert not unhandled
