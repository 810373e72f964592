"""Wherever Ctrl-C lands in `next`, the loader stands after the last batch that its consumer received."""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

import dalivision
from tests.support.loaders import WORKERS, Counting, Keeping, hugging_face, labels, reloaded, with_noise
from tests.support.oracle import assert_same, seed_all

ROWS = [{"label": label} for label in range(12)]
LOADING = str(Path(dalivision.__file__).parent / "_loader")


class Shuffling(data.Sampler):
    def __init__(self):
        self.rng, self.order = np.random.default_rng(0), list(range(12))

    def __len__(self):
        return 12

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(self.order)


SETUPS = {
    "own generator": lambda: {
        "dataset": ROWS,
        "shuffle": True,
        "generator": torch.Generator().manual_seed(1),
    },
    "own sampler": lambda: {"dataset": ROWS, "sampler": Shuffling()},
    "shuffled": lambda: {"dataset": ROWS, "shuffle": True},
    "no transform": lambda: {"dataset": ROWS, "shuffle": True, "transform": None},
    "skipping": lambda: {
        "dataset": ROWS,
        "on_error": "skip",
        "collate_fn": lambda x: data.default_collate(x),
    },
    "counting stream": lambda: {"dataset": Counting()},
    "keeping stream": lambda: {"dataset": Keeping(), "transform": None},
    "persistent": lambda: {"dataset": ROWS, "shuffle": True, **WORKERS["persistent"]},
    "stream, workers": lambda: {"dataset": Counting(), **WORKERS["workers"]},
}


def make(name):
    return dalivision.DataLoader(**{"batch_size": 5, "transform": with_noise, **SETUPS[name]()})


def traced(step, event, stop=None):
    """The loader's lines or bytecodes that `step` runs. Number `stop` raises KeyboardInterrupt."""
    steps = []

    def trace(frame, kind, argument):
        # Generators are left out, since Python swallows what is raised while one is finalized.
        if not frame.f_code.co_filename.startswith(LOADING) or frame.f_code.co_flags & inspect.CO_GENERATOR:
            return None
        is_search = frame.f_code.co_filename.endswith("snapshots.py")  # many steps, which only read
        if is_search and frame.f_code.co_name not in ("take", "take_fields", "restore"):
            return None
        frame.f_trace_opcodes = event == "opcode"
        if kind in (event, "return"):
            if len(steps) == stop:
                raise KeyboardInterrupt
            steps.append((frame.f_code, frame.f_lasti, kind))
        return trace

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 has such events only if a frame asked before this
    sys.settrace(trace)
    try:
        step()
    finally:
        sys.settrace(before)
    return steps


def traced_next(batches, event, stop=None):
    return traced(lambda: next(batches, None), event, stop)


def rest_from_checkpoint(loader, new_loader):
    """Saves as the manual says. Returns two loops over a new loader that has loaded the checkpoint."""
    state, generator = reloaded(loader.state_dict()), torch.get_rng_state()
    seed_all(99)
    (resumed := new_loader()).load_state_dict(state)
    torch.set_rng_state(generator)
    return [*resumed, *resumed]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "received", "event", "stride"),
    [
        ("no transform", 1, "opcode", 3),
        ("no transform", 3, "line", 1),  # this call ends the epoch
        ("shuffled", 0, "line", 11),
        ("own generator", 0, "line", 7),
        ("own generator", 1, "line", 7),
        ("own sampler", 0, "line", 7),
        ("shuffled", 1, "line", 2),
        ("skipping", 2, "line", 3),
        ("skipping", 3, "line", 1),
        ("counting stream", 0, "line", 5),
        ("counting stream", 1, "line", 3),
        ("keeping stream", 2, "line", 2),
        ("persistent", 1, "line", 70),
        ("stream, workers", 1, "line", 70),
    ],
)
def test_an_interrupt_anywhere_in_next_loses_no_batch(name, received, event, stride, request):
    def begun():
        seed_all(0)
        batches = iter(loader := make(name))
        return loader, batches, list(itertools.islice(batches, received))

    loader, batches, seen = begun()
    rest = list(batches)
    assert sorted(labels(seen + rest)) == list(range(12))
    next_epoch, steps = list(loader), traced_next(begun()[1], event)
    assert len(steps) > 10
    for stop in range(len(steps) - 1, -1, -1 if request.config.getoption("--long") else -stride):
        loader, batches, _ = begun()
        with pytest.raises(KeyboardInterrupt):
            traced_next(batches, event, stop)
        generator = torch.get_rng_state()
        assert_same(rest_from_checkpoint(loader, lambda: make(name)), rest + next_epoch)
        torch.set_rng_state(generator)
        assert_same([*batches, *loader], rest + next_epoch)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "epochs", "stride"),
    [("shuffled", 0, 5), ("own generator", 1, 7), ("own sampler", 2, 7), ("persistent", 1, 150)],
)
def test_an_interrupt_anywhere_in_iter_changes_no_batch(name, epochs, stride):
    def begun():
        seed_all(0)
        loader = make(name)
        for _ in range(epochs):
            list(loader)
        return loader

    loader = begun()
    expected, steps = [*loader, *loader], traced(begun().__iter__, "line")
    for stop in range(len(steps) - 1, -1, -stride):
        with pytest.raises(KeyboardInterrupt):
            traced((loader := begun()).__iter__, "line", stop)
        assert_same(rest_from_checkpoint(loader, lambda: make(name)), expected)


@pytest.mark.parametrize("transform", [with_noise, None])
@pytest.mark.parametrize("index", [0, 5, 11])
def test_an_interrupt_in_getitem_changes_no_batch(index, transform):
    class Interrupting(list):
        stop = None

        def __getitem__(self, index):
            if index == self.stop:
                raise KeyboardInterrupt
            return {**super().__getitem__(index), "own": torch.rand(())}

    def new_loader():
        return dalivision.DataLoader(Interrupting(ROWS), 2, shuffle=True, transform=transform)

    seed_all(0)
    expected, seen = [*(loader := new_loader()), *loader], []
    seed_all(0)
    (loader := new_loader()).dataset.stop = index
    with pytest.raises(KeyboardInterrupt):
        seen.extend(loader)
    assert_same(seen + rest_from_checkpoint(loader, new_loader), expected)


def test_a_new_loop_after_an_interrupt_follows_a_new_seed():
    seed_all(1)
    expected = list(loader := make("shuffled"))
    with pytest.raises(KeyboardInterrupt):
        traced_next(iter(loader), "line", 80)
    seed_all(1)
    assert_same(list(loader), expected)


def test_a_stream_that_went_on_after_an_interrupt_is_whole_in_the_next_epoch():
    loader = dalivision.DataLoader(hugging_face(), 4, transform=with_noise)
    for received in (0, 1, 0):
        batches = iter(loader)
        seen = labels(itertools.islice(batches, received))
        with pytest.raises(KeyboardInterrupt):
            traced_next(batches, "line", 40)
        assert seen + labels(batches) == list(range(12))


def test_a_stream_without_a_state_goes_on_with_a_warning():
    class Plain(data.IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    batches = iter(dalivision.DataLoader(Plain(), 2, transform=with_noise))
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        traced_next(batches, "line", 40)
    with pytest.warns(UserWarning, match="may have lost"):
        assert labels(batches)[-6:] == list(range(6, 12))


class Stalling(list):
    """The first worker to be asked for sample 6 sends its parent and itself Ctrl-C, or else it hangs."""

    def __init__(self, interrupts):
        super().__init__(ROWS)
        self.interrupts, self.is_asked = interrupts, torch.multiprocessing.Event()
        self.has_stalled = torch.zeros((), dtype=torch.bool).share_memory_()

    def __getitem__(self, index):
        if index == 6 and not self.has_stalled:
            self.has_stalled.fill_(True)
            self.is_asked.wait()
            if self.interrupts:
                os.kill(os.getppid(), signal.SIGINT)
                raise KeyboardInterrupt
        return super().__getitem__(index)


@pytest.mark.parametrize("goes_on", [True, False], ids=["the same epoch", "a new epoch"])
def test_workers_that_ctrl_c_ended_are_replaced(goes_on):
    loader = dalivision.DataLoader(Stalling(interrupts=True), 3, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    seen = labels(itertools.islice(batches, 2))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, loader.dataset.is_asked.set).start()
            next(batches)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (seen + labels(batches) if goes_on else labels(loader)) == list(range(12))


def test_a_timeout_is_not_counted_as_a_batch():
    def patiently():  # on a busy machine, any batch may time out
        for _ in range(300):
            with contextlib.suppress(RuntimeError):
                return [next(batches)]

    loader = dalivision.DataLoader(Stalling(interrupts=False), 6, num_workers=1, timeout=0.2)
    batches, resumed = iter(loader), dalivision.DataLoader(ROWS, 6)
    assert labels(patiently()) == list(range(6))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    resumed.load_state_dict(loader.state_dict())
    loader.dataset.is_asked.set()
    assert labels(resumed) == labels(patiently()) == list(range(6, 12))
