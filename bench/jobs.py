"""Whole epochs of unchanged datasets: `DataLoader(lazy=True)` against torch's loader.

    python -m bench.jobs [STYLE ...]

Both have two persistent workers. The last column is how many of torch's workers the main process could keep
up with: torchvision's CPU time for a sample, over that of our training thread and of all our Python there.
"""

import itertools
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import torch
from torch.utils import data

import dalivision
from dalivision._base import threads
from tests.support.oracle import ONE_LEVEL, assert_close
from tests.support.styles import DATASETS

from .files import write_folder

BATCH, WORKERS, TURNS = 32, 2, 3
FILES = {"multicrop": 192, "detection": 256, "segmentation": 384, "tiles": 128, "frames": 384}
USUAL_FILES = 1024
ROWS = [*DATASETS, "cached"]


def loaders(style, paths, cache):
    dataset = DATASETS["folder" if style == "cached" else style](paths)
    batch = 8 if style in ("detection", "tiles") else BATCH
    options = {"num_workers": WORKERS, "persistent_workers": True, "collate_fn": dataset.collate_fn}
    ours = dalivision.DataLoader(
        dataset, batch, True, **options, lazy=True, cache=cache if style == "cached" else None
    )
    return data.DataLoader(dataset, batch, True, **options), ours


def first_batches(loader):
    torch.manual_seed(0), random.seed(0)
    return list(itertools.islice(loader, 2))


def epoch_seconds(loader):
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def main_process_seconds(loader):
    """The CPU time of an epoch on the training thread, and on the helper threads outside DALI's runs."""
    from dalivision._backends.cpu import running
    from dalivision._backends.dali import pool

    spent, local = [], threading.local()

    def timed(function, sign):
        def call(*arguments, **keywords):
            is_outermost = not getattr(local, str(sign), False)
            setattr(local, str(sign), True)
            start = time.thread_time()
            try:
                return function(*arguments, **keywords)
            finally:
                if is_outermost:
                    spent.append(sign * (time.thread_time() - start))
                    setattr(local, str(sign), False)

        return call

    def run_natively(pipeline, inputs, meanwhile, run=pool._run_on_cpu):
        # Feeding is Python, though it runs inside the part that is left out.
        feed = timed(pool._feed_from_host, 1.0)
        with mock.patch.object(pool, "_feed_from_host", feed):
            return timed(run, -1)(pipeline, inputs, meanwhile)

    with (
        mock.patch.object(threads.Task, "_run", timed(threads.Task._run, 1)),
        mock.patch.object(pool, "_run_on_cpu", run_natively),
        mock.patch.object(running._Run, "_work_here", timed(running._Run._work_here, -1)),
    ):
        start = time.thread_time()
        epoch_seconds(loader)
        return time.thread_time() - start + sum(spent)


def torchvision_seconds(dataset, count=32):
    torch.set_num_threads(1)
    start = time.process_time()
    for index in range(count):
        dataset[index % len(dataset)]
    return (time.process_time() - start) / count


def main(styles, scale=1.0):
    print(
        "| Style | torch's loader, samples/s | Ours | Speed-up | Main process, us a sample | Workers' worth |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    usual_threads = torch.get_num_threads()
    for style in styles:
        with tempfile.TemporaryDirectory() as scratch:
            count = max(round(FILES.get(style, USUAL_FILES) * scale), 8)
            paths = sorted(write_folder(Path(scratch, "photos"), count).glob("*/*.jpg"))
            theirs, ours = loaders(style, paths, Path(scratch, "cache"))
            # A level before Normalize and a doubling is up to 0.04 after them.
            assert_close(first_batches(ours), first_batches(theirs), ONE_LEVEL._replace(floats=0.04))
            epoch_seconds(ours)
            turns = [(epoch_seconds(theirs), epoch_seconds(ours)) for _ in range(TURNS)]
            slow, fast = (statistics.median(column) / count for column in zip(*turns, strict=True))
            main = main_process_seconds(ours) / count
            peer = torchvision_seconds(theirs.dataset)
            torch.set_num_threads(usual_threads)
            rates = f"{1 / slow:,.0f} | {1 / fast:,.0f} | {slow / fast:.2f}x"
            print(f"| {style} | {rates} | {main * 1e6:,.0f} | {peer / main:,.0f} |")
            del theirs, ours


if __name__ == "__main__":
    main(sys.argv[1:] or ROWS)
