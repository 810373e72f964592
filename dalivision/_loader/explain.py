"""`DataLoader.explain`: it takes a few samples through a lazy loader, and reports what that gains."""

import copy
import dataclasses
import functools
import itertools
import textwrap
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data

from .._base import randomness
from .._base.containers import leaves_of
from .._lazy.allocation import allocate
from .._lazy.forced import describe_forced
from . import snapshots
from .fetching import fetch_samples
from .recovery import is_plain_leaf
from .skipping import Unfetched
from .tracing import BatchTracer, Fetched

_SAMPLES, _ROUNDS = 8, 3


@dataclasses.dataclass
class LoaderExplanation:
    """What a lazy loader does with a few samples. It prints as text.

    Attributes:
        files: how many files stayed undecoded, and how many their own library decoded.
        images: how many of the batch's image tensors stayed lazy, and how many were computed in the worker.
        forced: a line for each call that materialized an image.
        seconds: the CPU time for a sample in torch's loader, in our worker, and in our main process.
        is_lazy: whether the loader has `lazy=True`.
    """

    samples: int
    files: tuple[int, int]
    images: tuple[int, int]
    steps: list[str]
    forced: list[str]
    seconds: tuple[float, float, float]
    is_lazy: bool = True

    @property
    def speedup(self) -> float:
        """torch's CPU time for a sample over ours."""
        return self.seconds[0] / sum(self.seconds[1:])

    def __repr__(self) -> str:
        theirs, worker, main = (f"{each * 1e6:,.0f} us" for each in self.seconds)
        lines = [] if self.is_lazy else ["This loader has lazy=False. What follows is for lazy=True."]
        lines.append(f"Of {self.samples} samples:")
        if any(self.files):
            lines.append(f"Files: {self.files[0]} of {sum(self.files)} were opened without being decoded.")
        if self.files[1]:
            lines[-1] += " Only sound RGB JPEGs and PNGs wait for the batch."
        lines.append(f"Image tensors in the batch: {self.images[0]} of {sum(self.images)} stayed lazy.")
        if self.steps:
            lines.append(f"Steps: {', '.join(self.steps)}.")
        elif not (self.forced or self.images[0]):
            lines.append(
                "Nothing could stay lazy: the dataset makes no call of PIL or torchvision on an image."
            )
        lines += ["These calls needed pixels:", *(f"  {line}" for line in self.forced)] if self.forced else []
        lines.append(
            f"A sample takes {theirs} of CPU time in torch's loader. Here it takes {worker} in a worker and "
            f"{main} in the main process: {self.speedup:.1f}x."
        )
        return "\n".join(
            textwrap.fill(x, 100, subsequent_indent="    ", break_long_words=False) for x in lines
        )


def explain(loader: data.DataLoader, tracer: BatchTracer, worker_init_fn: Any) -> LoaderExplanation:
    """Measures a few samples, in a worker of its own if the loader has workers. No RNG or position moves."""
    tracer.settings = tracer.settings._replace(device=None, threads=1)
    snapshot = snapshots.take(loader)
    try:
        with randomness.states_kept(loader.generator):
            dataset, indices = loader.dataset, None
            if not isinstance(dataset, data.IterableDataset):
                first = list(itertools.islice(loader._index_sampler, 1))
                if not first:
                    raise ValueError("explain needs a sample, but the loader has none")
                indices = list(first[0])[:_SAMPLES] if tracer.is_batched else first[0]
            elif not loader.num_workers:
                dataset = copy.deepcopy(dataset)
            probe = data.DataLoader(
                _Probe(dataset, indices, tracer),
                batch_size=None,
                num_workers=min(loader.num_workers, 1),
                worker_init_fn=worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
                generator=torch.Generator(),
            )
            return next(iter(probe))
    finally:
        snapshots.restore(loader, snapshot)


@dataclasses.dataclass
class _Probe(data.Dataset[LoaderExplanation]):
    """A dataset whose one item is the explanation. `indices` is None for an iterable dataset."""

    dataset: Any
    indices: Any
    tracer: BatchTracer

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> LoaderExplanation:
        tracer, session, lazy = self.tracer, self.tracer.session, self.tracer.wrap(self.dataset)
        if tracer.skips_errors and tracer.is_batched and self.indices is not None:
            fetch = functools.partial(tracer.fetch_one, self.dataset.__getitem__)
            self.indices = [index for index in self.indices if type(fetch(index)) is not Unfetched]
            if not self.indices:
                raise ValueError("explain needs a sample, but the first ones are all skipped")
        rounds = []
        for _ in range(_ROUNDS):  # the first may compile kernels
            with randomness.states_kept():
                _, plain = _timed(
                    lambda: tracer.collate_fn(self._fetch(self.dataset, tracer.transform_sample))
                )
            with randomness.states_kept():
                traced, worker = _timed(lambda: tracer(self._fetch(lazy)))
            main = _timed(traced.lowered.run, tracer.settings)[1] if traced.lowered else 0.0
            rounds.append((plain, worker, main))
        session.opened, session.on_forced = [0, 0], lambda forced: None
        start, samples = time.perf_counter(), self._fetch(lazy)
        samples = samples.samples if type(samples) is Fetched else samples
        count = len(samples) if tracer.is_batched else 1
        batch = tracer.run(tracer.collate, samples)
        seconds = time.perf_counter() - start
        # A class such as DETR's NestedTensor holds its images as attributes.
        leaves = [x if is_plain_leaf(x) else getattr(x, "__dict__", x) for x in leaves_of(batch, deep=True)]
        images = [x for x in leaves_of(leaves, deep=True) if isinstance(x, torch.Tensor) and x.ndim > 2]
        pending = sum(bool((allocate(image, {}) or (None, []))[1]) for image in images)
        plain, worker, main = (min(column) / count for column in zip(*rounds, strict=True))
        return LoaderExplanation(
            count,
            (session.opened[0], session.opened[1]),
            (pending, len(images) - pending),
            list(
                dict.fromkeys(
                    type(step).__name__.lower() for step in session.steps if type(step).__name__ != "Copy"
                )
            ),
            describe_forced(session.forced, seconds + main * count),
            (plain, worker, main),
        )

    def _fetch(self, dataset: Any, finish: Callable[[Any], Any] | None = None) -> Any:
        """Returns the samples as torch's fetcher would give them to the `collate_fn`."""
        finish, is_batched = finish or (lambda sample: sample), self.tracer.is_batched
        if self.indices is None:
            if not (samples := list(map(finish, itertools.islice(dataset, _SAMPLES if is_batched else 1)))):
                raise ValueError("explain needs a sample, but the dataset yields none")
            return samples if is_batched else samples[0]
        samples = fetch_samples(dataset, self.indices, is_batched)
        if not is_batched:
            return finish(samples)
        return list(map(finish, samples)) if type(samples) is list else samples


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Returns the function's result, and the CPU time that the process took for it."""
    start = time.process_time()
    return function(*arguments), time.process_time() - start
