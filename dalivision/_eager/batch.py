"""Traces a request's samples one by one, and keeps them pending until all have been traced."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from .._backends.render import group_of
from .._base.containers import Structure, flatten_around, item_of, with_item
from .._base.options import Settings, Transform
from .._base.versions import add_note
from .._io.encoded import FILE_ERRORS
from .._io.items import add_file_names
from .._ir.picture import Picture
from .._lazy import exchange
from .._lazy.session import ApplyTransform, Session
from .._random.rng import Rng
from .._registry.registry import KnownRules, members, walk
from .._trace import budget
from .._trace.sample import Arguments, Sample
from .._trace.template import Slot, Template
from .._trace.tracer import Observer
from .tracer import EagerTracer

_TRIAL_SAMPLES = 3  # after which a batch decides whether `lazy` pays
_UNPACK = "To call the transforms as t(image, target), give batch or the loader unpack=True."


class EagerBatch:
    """What the samples of one request share while they are traced.

    Pending samples have yet to read the caller's memory, to which user code may write: a callable, a
    transform that torchvision runs, or the iterator that yields the samples.

    Attributes:
        indices: the position in the request of each pending sample.
        rules: a cache of `rule_of`, which is cleared whenever user code may have edited a transform.
        is_nested: lazy code makes this call, and owns the `session`.
        holds_copies: whether pending samples may hold pixels other than the caller's.
        lazy_calls: how many calls of user code gained from lazy images, and how many needed pixels at once.
    """

    def __init__(
        self,
        settings: Settings,
        rng: Rng,
        apply: ApplyTransform,
        session: Session | None = None,
        observer: Observer | None = None,
        tracer: type[EagerTracer] = EagerTracer,
    ) -> None:
        self.settings, self.rng, self.session, self.observer = settings, rng, session, observer
        self._apply, self._tracer, self.is_nested = apply, tracer, session is not None
        self.indices: list[int] = []
        self.rules: KnownRules = {}
        self.lazy_calls = [0, 0]
        self.has_run_user_code = self.holds_copies = False
        self._pending: list[tuple[list[Any], Structure | None]] = []
        self._exposed: list[Picture] = []  # the pending pictures that may still read the caller's memory
        self._exposed_sources: set[int] = set()  # the addresses of the first `_listed_count` of those
        self._listed_count = 0
        self._latest: list[Picture] = []  # those of the last sample, until the budget has counted them
        self._held: list[Picture] = []
        self._held_bytes = 0

    def trace_single(self, transforms: Sequence[Transform], value: Any) -> list[Template]:
        """Traces one sample, and returns a one-item list of its result, with the pixels still pending."""
        return self._in_session(self._add, transforms, value, None, None)

    def trace_nested(self, transforms: Sequence[Transform], value: Any) -> Any:
        """Traces a call that user code makes on lazy images, and returns its result as lazy images."""
        sample = Sample(value, self.settings.device)
        self._tracer(sample, self).trace(transforms)
        self._open_for_device(sample)
        return exchange.with_lazy_images(self.open_session(), sample)

    def trace_all(
        self,
        transforms: Sequence[Transform],
        samples: Any,
        key_for: Callable[[Any], Hashable],
        prefetches: bool,
        faults: dict[int, Any] | None,
    ) -> list[Template]:
        """Traces the samples in turn and returns the pending results. Bad files go to `faults`, if given."""

        def trace() -> None:
            is_in_memory, count = isinstance(samples, list | tuple | torch.Tensor), 0
            for index, value in enumerate(self._rows(samples) if torch.is_tensor(samples) else samples):
                try:
                    is_skipped = prefetches and value is None
                    self._add(
                        () if is_skipped else transforms, value, None if is_skipped else key_for(value), count
                    )
                    self.indices[-1], count = index, count + (not is_skipped)
                except FILE_ERRORS as error:
                    if faults is None:
                        raise
                    faults[index] = error.with_traceback(None)
                except (TypeError, ValueError) as error:
                    add_file_names(error, value)
                    is_packed = isinstance(value, tuple | list) and type(value) is not Arguments
                    if is_packed and "required positional argument" in str(error):
                        add_note(error, _UNPACK)
                    raise
                if not is_in_memory:  # an iterator may refill a buffer
                    self.before_user_code()
                self._keep_within_budget()
                if index + 1 == _TRIAL_SAMPLES:
                    self._stop_lazy_if_wasted(transforms)
            if prefetches and self.has_run_user_code:  # it may run again while the batch is computed
                self.before_user_code()

        return self._in_session(trace)

    def open_session(self) -> Session:
        """Returns the session for this request's lazy images, starting it on first use."""
        if self.session is None:
            self.session = Session(self.settings, self._apply)
            self.session.start()
        return self.session

    def before_user_code(self) -> None:
        """Copies what pending samples have yet to read of memory that user code could write to."""
        self.has_run_user_code = self.holds_copies = True
        self.rules.clear()
        self._exposed_sources, self._listed_count = set(), 0
        while self._exposed:
            self._exposed.pop().snapshot_input()

    def is_pending_on(self, image: Any) -> bool:
        """Returns whether a pending sample has yet to read this real image."""
        unlisted = self._exposed[self._listed_count :]
        self._exposed_sources.update(_address_of(picture.first_source) for picture in unlisted)
        self._listed_count = len(self._exposed)
        return _address_of(image) in self._exposed_sources

    def _in_session(self, trace: Callable[..., None], *arguments: Any) -> list[Template]:
        """Calls `trace`, ends any lazy session that it began, and returns each sample's pending result."""
        try:
            trace(*arguments)
            self._finish_session()
            self._close_session()
        except Exception:
            if self.session is not None:
                self.session.close()
                self._pending.clear()
                exchange.abandon(self.session)
            raise
        finally:
            self._close_session()  # Ctrl-C may come before the calls above, or interrupt them
        return [
            Template([Slot(group_of(x)) if type(x) is Picture else x for x in leaves], structure)
            for leaves, structure in self._pending
        ]

    def _finish_session(self) -> None:
        """Unwraps the results' lazy images as pending ones, and materializes those that user code kept."""
        if self.session is not None:
            exchange.finish(self.session, [leaves for leaves, _ in self._pending])

    def _close_session(self) -> None:
        """Removes the hooks, if this request has started a session."""
        if self.session is not None:
            self.session.close()

    def _add(self, transforms: Sequence[Transform], value: Any, key: Hashable, index: int | None) -> None:
        """Traces one sample, or its item at `key`, and keeps the pending result. Errors name it `index`."""
        sample = Sample(value if key is None else item_of(value, key), self.settings.device)
        if type(value) is Picture:
            sample.open()
        self._tracer(sample, self, index).trace(transforms)
        self._open_for_device(sample)
        has_lazy_images = self.session is not None
        if index is not None and not has_lazy_images:
            sample.open()  # so that its images are written straight to their rows of the batch
        if key is not None or (has_lazy_images and not sample.is_bare):
            result = sample.value() if key is None else with_item(value, key, sample.value())
            leaves, structure = flatten_around(result, exchange.is_image)
        else:
            leaves, structure = (
                (sample.leaves, sample.structure) if sample.is_open else ([sample.value()], None)
            )
        self._pending.append((leaves, structure))
        self.indices.append(0)
        if index is not None:
            self._latest = list(exchange.pictures_among(leaves))
            self._exposed += self._latest

    def _open_for_device(self, sample: Sample) -> None:
        """Wraps a sample's images as pending ones if a `device` is set, so that they are moved there."""
        if self.settings.device is not None and not (self.session and exchange.holds_stack(sample.value())):
            sample.open()

    def _stop_lazy_if_wasted(self, transforms: Sequence[Transform]) -> None:
        """Turns `lazy` off for the rest of the batch if all user code so far has needed its pixels at once.

        Lazy images cost such code a copy of its input, and about 100 us a call.
        """
        gained, wasted = self.lazy_calls
        # A Track follows only lazy code, and a nested Compose is fused only if it has the same options.
        containers = (each for each in walk(transforms) if type(each).__module__ == "dalivision")
        if wasted and not (gained or self.settings.strict or any(map(members, containers))):
            self._finish_session()
            self._close_session()
            self.session, self.settings = None, self.settings._replace(lazy=False)

    def _keep_within_budget(self) -> None:
        """Computes pending images early once their sources take too much memory."""
        latest, self._latest = self._latest, []
        if self.holds_copies and (large := [x for x in latest if x.held_bytes > 0]):
            large = [x for x in large if not x.starts_from_files]
            self._held += large
            self._held_bytes += budget.held_bytes(large)
            if self._held_bytes > budget.MAX_HELD_BYTES:
                budget.compute_early(self._held, self.settings)
                self._held, self._held_bytes = [], 0

    def _rows(self, stacked: torch.Tensor) -> Iterator[torch.Tensor | Picture]:
        """Yields the samples of a batch that is one tensor. They are alike, so only the first is examined."""
        first = None
        for row in stacked:
            if type(row) is torch.Tensor:
                first = first or Picture(row, self.settings.device)
            yield row if first is None else first.with_source(row)


def _address_of(image: object) -> int:
    """Returns a number that two images share if they start at the same memory."""
    return image.data_ptr() if isinstance(image, torch.Tensor) else id(image)
