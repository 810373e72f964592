"""The lazy loader's side in the main process: it computes the batches that the workers have lowered."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from .._backends.memory import MemoryPool
from .._backends.shipping import LoweredBatch
from .._base import cuda, randomness
from .._base.options import Options, Settings, resolve, set_options
from .._io.encoded import FILE_ERRORS
from .._io.frames import CPU
from .skipping import Skips
from .tracing import BatchTracer, TracedBatch


def resolve_options(options: dict[str, Any]) -> Settings:
    """Validates some options of a Compose, and returns their settings. The CPU counts as no device."""
    set_options(holder := Options(), options)
    settings = resolve(holder)
    return settings._replace(device=None) if settings.device == CPU else settings


@dataclasses.dataclass
class _Started:
    """A lowered batch, and where to compute it."""

    traced: TracedBatch
    settings: Settings
    pins_on: torch.device | bool
    pool: MemoryPool
    samples: dict[int, Any] | None = None  # those that are left, if a file has failed to decode
    is_self_contained = True

    @property
    def is_empty(self) -> bool:
        """Whether all its samples have been skipped."""
        return self.traced.lowered is None or self.samples == {}

    @property
    def stream(self) -> cuda.Stream | None:
        """The stream that it is computed on, beside the model's."""
        return cuda.side_stream(self.settings.device) if self.settings.device else None

    def compute(self) -> list[torch.Tensor] | None:
        """Returns the buffers of the batch's tensors, or None if it has to be collated again, or is empty."""
        traced = self.traced
        if traced.lowered is None:
            return None
        try:
            with cuda.using(self.stream) if self.stream else contextlib.nullcontext():
                return traced.lowered.run(self.settings, self.pins_on, self.pool)
        except FILE_ERRORS:
            if traced.spare is None:
                raise
            self.samples, faults = traced.spare.compute()
            traced.faults.update(faults)
            return None
        finally:
            self.pool.trim()


@dataclasses.dataclass
class LazyStage:
    """The stage of a loader with `lazy=True`. All draws have been made by the time that it gets a batch."""

    tracer: BatchTracer
    skips: Skips | None
    prefetches: bool
    pins: bool
    uses_gpu: bool
    uses_rng: bool = False
    pool: MemoryPool = dataclasses.field(default_factory=MemoryPool)

    def start(self, fetched: TracedBatch) -> _Started:
        """Chooses the device and the pinning for a worker's batch, and returns it ready to be computed."""
        settings = self.tracer.settings
        if fetched.options and settings.device is None:
            settings = resolve_options(fetched.options)
        pins = self.pins and settings.device is None and cuda.is_available()
        return _Started(fetched, settings, pins and torch.device("cuda", cuda.current_device()), self.pool)

    def finish(self, pending: _Started, result: Any) -> Any:
        """Returns the batch around its computed tensors, or None if it is empty. Records skipped samples."""
        traced, settings = pending.traced, pending.settings
        if self.skips is not None:
            self.skips.note(traced.faults, traced.size, traced.indices)
        if pending.is_empty or traced.lowered is None:
            return None
        if pending.samples:
            with randomness.states_kept():  # the worker's `collate_fn` has made this batch's draws already
                batch = self.tracer.collate_rows(pending.samples)
            batch = LoweredBatch(batch, (), settings).compute(settings) if settings.device else batch
        else:
            if pending.stream:
                cuda.deliver(result, pending.stream)
            batch = traced.lowered.assemble(result)
            batch = traced.rebuild(batch) if traced.rebuild else batch
        return pin_memory(batch) if pending.pins_on else batch  # for objects with a `pin_memory` of their own
