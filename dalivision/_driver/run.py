"""The driver: every call, batch, preview and loader goes through `run`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._backends.render import on_their_devices, write
from .._base import availability
from .._base.errors import NotPlannable
from .._base.forks import no_fork
from .._base.options import Settings, Transform
from .._eager.batch import EagerBatch
from .._eager.profitability import gains_of
from .._io.encoded import is_file
from .._io.video.decode import DecodeVideo, index_ahead
from .._lazy.session import Session
from .._random.rng import Rng
from .._trace.sample import sample_of
from .._trace.template import Template
from .pending import PendingBatch
from .request import Request, Select

if availability.UNAVAILABLE_REASON is None:
    from .._plan import fingerprint, plans

# Fewer samples are traced one by one, so that a few large frames can be cut into bands.
MIN_PLANNED_SAMPLES = 4
_IN_MEMORY = (list, tuple, torch.Tensor)


def run(request: Request) -> Any:
    """Takes a request's samples through its transforms, and returns what `request.returns` says."""
    rng, settings = Rng(request.generator), request.settings
    transforms, samples = _prepare(request, rng)

    # 1. Open the files, if their sizes can be had for the whole batch at once.
    plan = try_cached_plan(request, transforms, samples)
    inputs = _open_files(plan, transforms, samples, settings)

    # 2. Draw the random parameters: from a cached plan, or else by tracing each sample.
    pending = _draw(plan, inputs, request, rng) or _trace_each(request, transforms, samples, rng)
    if request.session is not None:
        return pending.as_lazy_images(request.session)

    def compute() -> Any:
        # 3. Lower the steps to a launch, and run that.
        outputs = on_their_devices(lambda: _write(pending), pending.groups())
        # 4. Assemble the results.
        results = pending.assemble(outputs)
        return results[0] if request.returns == "sample" else results

    return (pending, compute) if request.prefetches else compute()


def run_lazily(transform: Transform, inputs: tuple[Any, ...], session: Session) -> Any:
    """Calls a stock transform for lazy code: its steps are appended to the lazy images among `inputs`."""
    return run(Request([transform], session.nested_settings, [sample_of(inputs)], session=session))


def try_cached_plan(request: Request, transforms: Sequence[Transform], samples: Any) -> "plans.Match | None":
    """Returns the plan for these samples, tracing it on a cache miss, or None if they cannot share one."""
    is_single = request.returns == "sample"
    if request.observer or request.session or availability.UNAVAILABLE_REASON or not transforms:
        return None
    if not is_single and not (isinstance(samples, _IN_MEMORY) and len(samples) >= MIN_PLANNED_SAMPLES):
        return None
    if is_single and not fingerprint.is_in_steady_use(transforms):
        return None
    try:
        with no_fork():
            return plans.match(transforms, samples, request.settings, request.key_for(samples[0]), is_single)
    except NotPlannable:
        if is_single:
            fingerprint.pause(transforms)
        return None


def _prepare(request: Request, rng: Rng) -> tuple[Sequence[Transform], Any]:
    """Checks the samples, and returns them with the transforms that are still to be traced."""
    transforms, samples, settings = request.transforms, request.samples, request.settings
    if request.returns != "sample":
        _check_samples(samples)
        if request.select is Select.EACH_ITEM:
            unpacked = (None if request.prefetches and x is None else _as_arguments(x) for x in samples)
            samples = list(unpacked) if isinstance(samples, _IN_MEMORY) else unpacked
    elif settings.may_skip_runs and not request.observer and gains_of(transforms):
        # With its leading fallbacks out of the way, the rest of a list can have a plan.
        transforms, value = EagerBatch(settings, rng, run_lazily).run_leading_fallbacks(
            transforms, samples[0]
        )
        samples = [value]
    return transforms, samples


def _open_files(plan: Any, transforms: Sequence[Transform], samples: Any, settings: Settings) -> Any:
    """Returns a plan's sources and their sizes, or None. Without a plan, videos are only indexed."""
    if plan is not None:
        try:
            with no_fork():
                return plan.open(transforms)
        except NotPlannable:
            return None
    first = next(iter(transforms), None)
    if type(first) is DecodeVideo and isinstance(samples, list | tuple) and len(samples) > 1:
        index_ahead(first, samples, settings.threads)
    return None


def _draw(plan: Any, inputs: Any, request: Request, rng: Rng) -> PendingBatch | None:
    """Draws all parameters in one compiled loop. Returns None, with the RNG untouched, if it cannot."""
    if inputs is None:
        return None
    try:
        with no_fork():
            template = plan.draw(inputs, rng)
    except NotPlannable:
        if request.returns == "sample":
            fingerprint.pause(request.transforms)
        return None
    return PendingBatch([template], range(template.size), request.settings, request.returns == "batch")


def _trace_each(request: Request, transforms: Sequence[Transform], samples: Any, rng: Rng) -> PendingBatch:
    """Traces the samples in turn, which runs every fallback and user's callable as a loop would."""
    batch = EagerBatch(request.settings, rng, run_lazily, request.session, request.observer, request.tracer)
    if request.returns == "sample":
        templates: list[Template] = batch.trace_single(transforms, samples[0])
    else:
        templates = batch.trace_all(transforms, samples, request.key_for, request.prefetches, request.faults)
    collates = request.returns == "batch"
    return PendingBatch(templates, batch.indices, request.settings, collates, batch.has_run_user_code)


def _write(pending: PendingBatch) -> Any:
    outputs, groups = pending.allocate()
    if groups:
        write(groups, pending.settings)
    return outputs


def _as_arguments(sample: object) -> object:
    if not isinstance(sample, Sequence) or is_file(sample) or not sample:
        kind = type(sample).__name__
        raise TypeError(f"unpack=True needs samples with items, such as (image, target), but one is a {kind}")
    return sample_of(tuple(sample))


def _check_samples(samples: object) -> None:
    if isinstance(samples, torch.Tensor):
        if samples.ndim < 4:
            shape = tuple(samples.shape)
            raise ValueError(f"a batch as one tensor has the shape (N, ..., C, H, W), not {shape}")
        return
    is_many = isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
    if isinstance(samples, dict) or is_file(samples) or not is_many:
        raise TypeError(f"batch() takes a sequence of samples, not a single {type(samples).__name__}")
