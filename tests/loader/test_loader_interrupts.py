"""Wherever Ctrl-C lands in `next`, the loader stands after the last batch that its consumer received."""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.utils import data

import dalivision
from tests.loader.test_streams import WORKERS, Counting, Keeping, hugging_face, labels, with_noise

ROWS = [{"label": label} for label in range(12)]
LOADING = str(Path(dalivision.__file__).parent / "_loader")
SETUPS = {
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


def traced_next(batches, event, stop=None):
    """The loader's lines or bytecodes that `next` runs. Number `stop` raises KeyboardInterrupt."""
    steps = []

    def trace(frame, kind, argument):
        # Generators are left out, since Python swallows what is raised while one is finalized.
        if not frame.f_code.co_filename.startswith(LOADING) or frame.f_code.co_flags & inspect.CO_GENERATOR:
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
        next(batches, None)
    finally:
        sys.settrace(before)
    return steps


@pytest.mark.parametrize(
    ("name", "received", "event", "stride"),
    [
        ("no transform", 1, "opcode", 1),
        ("no transform", 3, "line", 1),  # this call ends the epoch
        ("shuffled", 0, "line", 5),
        ("shuffled", 1, "line", 1),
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
        batches = iter(loader := make(name))
        return loader, batches, labels(itertools.islice(batches, received))

    steps = traced_next(begun()[1], event)
    assert len(steps) > 10
    for stop in range(len(steps) - 1, -1, -1 if request.config.getoption("--long") else -stride):
        loader, batches, seen = begun()
        with pytest.raises(KeyboardInterrupt):
            traced_next(batches, event, stop)
        (resumed := make(name)).load_state_dict(loader.state_dict())
        assert sorted(seen + labels(resumed)) == list(range(12)), steps[stop]
        assert sorted(seen + labels(batches)) == list(range(12)), steps[stop]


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
