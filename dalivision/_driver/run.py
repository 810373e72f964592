"""The driver: every call, batch, preview and loader goes through `run`."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .._backends.render import on_their_devices, render, write
from .._base import availability
from .._base.errors import NotPlannable
from .._base.forks import no_fork
from .._base.options import Settings, Transform
from .._eager.batch import EagerBatch
from .._io.encoded import is_file
from .._io.video.decode import DecodeVideo, index_ahead
from .._lazy.session import Session
from .._random.rng import Rng
from .._trace.sample import sample_of
from .leading import run_leading_fallbacks
from .pending import PendingBatch
from .request import Request, Select, as_arguments, key_for
from .scripted import ScriptedTracer

if availability.UNAVAILABLE_REASON is None:
    from .._plan import fingerprint, plans

# Fewer samples are traced one by one, so that a few large frames can be cut into bands.
MIN_PLANNED_SAMPLES = 4
_IN_MEMORY = (list, tuple, torch.Tensor)


def run(request: Request) -> Any:
    """Transforms a request's samples, and returns one result, a list or a collated batch, as it asks."""
    if request.returns != "sample":
        request.samples = _checked_samples(request)
    elif request.settings.may_skip_runs and request.generator is None and request.observer is None:
        rest, value = run_leading_fallbacks(request.transforms, request.samples[0])
        if request.transforms and not rest and not request.settings.channels_last:
            return value
        request.transforms, request.samples = rest, [value]
    rng = Rng(request.generator)
    if request.session is not None:
        return _trace_nested(request.transforms, request.samples[0], request.settings, rng, request.session)

    template = None
    try:
        with no_fork():
            if plan := try_cached_plan(request):
                # 1. Open the files.
                inputs = plan.open(request.transforms)
                # 2. Draw the random parameters: in a plan's compiled loop, or else by tracing each sample.
                template = plan.draw(inputs, rng)
    except NotPlannable:  # the RNG is untouched
        if request.returns == "sample":
            fingerprint.pause(request.transforms)
    if template:
        pending = PendingBatch([template], range(template.size), request.settings, request.returns == "batch")
    else:
        pending = _trace_each(request, rng)
    if request.keeps_strides:
        return pending.fill(lambda pictures: render(pictures, request.settings))

    def compute() -> Any:
        # 3. Lower the steps to a launch, and run that.
        outputs = on_their_devices(functools.partial(_write, pending), pending.groups())
        # 4. Assemble the results.
        results = pending.assemble(outputs)
        return results[0] if request.returns == "sample" else results

    return (pending, compute) if request.prefetches else compute()


def run_lazily(transform: Transform, inputs: tuple[Any, ...], session: Session) -> Any:
    """Calls a stock transform for lazy code: its steps are appended to the lazy images among `inputs`."""
    return _trace_nested([transform], sample_of(inputs), session.nested_settings, Rng(), session)


def _trace_nested(
    transforms: Sequence[Transform], sample: Any, settings: Settings, rng: Rng, session: Session
) -> Any:
    """Traces a call that lazy code makes, and returns lazy images. The outer request computes them."""
    return EagerBatch(settings, rng, run_lazily, session, None, ScriptedTracer).trace_nested(
        transforms, sample
    )


def try_cached_plan(request: Request) -> "plans.Match | None":
    """Returns one cached trace that serves all samples, tracing on a miss, or None if it is not worth it.

    Raises `NotPlannable` if the samples cannot share one.
    """
    transforms, samples, is_single = request.transforms, request.samples, request.returns == "sample"
    needs_pictures = request.observer or request.keeps_strides
    if needs_pictures or availability.UNAVAILABLE_REASON or not transforms:
        return None
    if is_single:
        is_worthwhile = fingerprint.is_in_steady_use(transforms)
    else:
        is_worthwhile = isinstance(samples, _IN_MEMORY) and len(samples) >= MIN_PLANNED_SAMPLES
    if not is_worthwhile:
        return None
    key = None if is_single else key_for(samples[0], request.select)
    return plans.match(transforms, samples, request.settings, key, is_single)


def _trace_each(request: Request, rng: Rng) -> PendingBatch:
    """Traces the samples one by one, running fallbacks and user code, and returns the uncomputed batch."""
    transforms, samples, settings = request.transforms, request.samples, request.settings
    tracer = ScriptedTracer if settings.lazy and request.observer is None else request.tracer
    batch = EagerBatch(settings, rng, run_lazily, None, request.observer, tracer)
    if request.returns == "sample":
        templates = batch.trace_single(transforms, samples[0])
    else:
        first = next(iter(transforms), None)
        if type(first) is DecodeVideo and isinstance(samples, list | tuple) and len(samples) > 1:
            index_ahead(first, samples, settings.threads)
        key_of = functools.partial(key_for, select=request.select)
        templates = batch.trace_all(transforms, samples, key_of, request.prefetches, request.faults)
    collates = request.returns == "batch"
    return PendingBatch(templates, batch.indices, settings, collates, batch.has_run_user_code)


def _write(pending: PendingBatch) -> Any:
    """Allocates a batch's outputs, computes their pixels and returns them."""
    outputs, groups = pending.allocate()
    if groups:
        write(groups, pending.settings)
    return outputs


def _checked_samples(request: Request) -> Any:
    """Returns a batch's samples, as arguments if they are to be unpacked. Raises if they are no batch."""
    samples = request.samples
    if isinstance(samples, torch.Tensor):
        if samples.ndim < 4:
            shape = tuple(samples.shape)
            raise ValueError(f"a batch as one tensor has the shape (N, ..., C, H, W), not {shape}")
    elif type(samples) is not list:
        is_many = isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
        if isinstance(samples, Mapping) or is_file(samples) or not is_many:
            raise TypeError(f"batch() takes a sequence of samples, not a single {type(samples).__name__}")
    if request.select is not Select.EACH_ITEM:
        return samples
    unpacked = (None if request.prefetches and x is None else as_arguments(x) for x in samples)
    return list(unpacked) if isinstance(samples, _IN_MEMORY) else unpacked
