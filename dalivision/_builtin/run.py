"""Runs pictures through their stages, all those together that are due for the same graph."""

import ctypes
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from .. import _cuda, _executor
from .._decoder import decoder_inputs
from .._encoded import Encoded
from .._frames import as_tensor, split_evenly
from .._options import Settings
from .._picture import CPU, Picture
from .._plan import fuse, split_leading_crop
from .._steps import Crop, Form, Mix
from . import graphs
from .gpus import on_gpus
from .stages import Stage, is_chained, lower

# A pipeline's batch size is fixed when it is built. It holds this many samples, or a power of four more.
_SMALLEST_CAPACITY = 64
# GPU operators put a run's planes, or its tiles of 65,536 values, on an axis of the launch grid that
# ends at 65,535. Past that they leave their output unwritten, or abort the process.
MAX_PLANES, _MAX_VALUES = 65_535, 2**31

Result = TypeVar("Result")


@dataclasses.dataclass
class _Task:
    """FCHW frames, or a file and the window of it to decode, and the stages that are still to come."""

    frames: Any
    device: torch.device
    stages: list[Stage]
    window: Crop | None = None
    batch: torch.Tensor | None = None  # the output of its last run, which `frames` is a part of


def run(pictures: Sequence[Picture], settings: Settings) -> list[torch.Tensor]:
    """The results, which after a JPEG step are not contiguous."""

    def separate(tasks: list[_Task]) -> list[torch.Tensor]:
        # A part of a batch would keep all of it alive, and be saved with all of it.
        owned = [task.frames if _is_whole_batch([task]) else task.frames.clone() for task in tasks]
        return [frames.view(picture.shape) for frames, picture in zip(owned, pictures, strict=True)]

    return _compute(pictures, settings, separate)


def run_stacked(pictures: Sequence[Picture], settings: Settings) -> torch.Tensor:
    def stack(tasks: list[_Task]) -> torch.Tensor:
        batch: Any = (
            tasks[0].batch
            if _is_whole_batch(tasks) and tasks[0].frames.is_contiguous()
            else torch.cat([task.frames for task in tasks])
        )
        return batch.contiguous().view(len(pictures), *pictures[0].shape)

    return _compute(pictures, settings, stack)


def _compute(
    pictures: Sequence[Picture], settings: Settings, finish: Callable[[list[_Task]], Result]
) -> Result:
    def compute() -> Result:
        tasks = [_start(picture) for picture in pictures]
        _move(tasks, [task.device for task in tasks])
        return finish(_complete(tasks, settings))

    gpus = {picture.device for picture in pictures} - {CPU}
    is_from_host = not any(isinstance(p.source, torch.Tensor) and p.source.is_cuda for p in pictures)
    return on_gpus(compute, gpus, is_from_host) if gpus else compute()


def _is_whole_batch(tasks: Sequence[_Task]) -> bool:
    batch = tasks[0].batch
    is_shared = batch is not None and all(task.batch is batch for task in tasks)
    return is_shared and sum(task.frames.numel() for task in tasks) == batch.numel()  # type: ignore[union-attr]


def _start(picture: Picture) -> _Task:
    source, form = picture.source, picture.start
    steps: Any = fuse(picture.steps, form, into_resize=False)
    window, rest = source.split_window(steps) if type(source) is Encoded else split_leading_crop(steps, form)
    cropped = form._replace(height=window.height, width=window.width)
    if type(source) is Encoded:
        stages = lower(rest, cropped)
        return _Task(
            source, picture.device, stages if stages and is_chained(stages[0]) else [[], *stages], window
        )
    frames = as_tensor(source).detach()
    if frames.device != picture.device or not frames.is_contiguous():
        # It has to be copied or uploaded, so take only what is needed.
        frames = frames[
            ..., window.top : window.top + window.height, window.left : window.left + window.width
        ]
        steps, form = rest, cropped
    frames = frames.reshape(-1, *form[:3])
    if picture.selection is not None:
        # An index would have to be sent to a GPU first, which makes the host wait for it.
        frames = torch.stack([frames[index] for index in picture.selection])
    return _Task(frames, picture.device, lower(steps, form))


def _move(tasks: Sequence[_Task], devices: Sequence[torch.device]) -> None:
    """Puts each task's frames on its device, with one upload for each GPU."""
    uploads = defaultdict(list)
    for task, device in zip(tasks, devices, strict=True):
        if task.window is None and task.frames.device != device:
            task.batch = None
            if task.frames.is_cpu:
                uploads[device].append(task)
            else:
                task.frames = task.frames.to(device)
    for device, group in uploads.items():
        for task, frames in zip(group, _cuda.upload([task.frames for task in group], device), strict=True):
            task.frames = frames


def _complete(tasks: list[_Task], settings: Settings) -> list[_Task]:
    while pending := [task for task in tasks if task.stages]:
        due = defaultdict(list)
        for task in pending:
            # Some operators take only one number of channels in a run.
            channels = 3 if task.window else task.frames.shape[1]
            due[_next_structure(task), task.device, channels].append(task)
        # The longest way first, so that all meet for the last stage and leave it as one batch.
        (structure, *_), group = max(due.items(), key=lambda item: max(len(task.stages) for task in item[1]))
        for part in _runs(group, settings):
            if _is_too_much(_load(part[0])) and len(part[0].frames) > 1:
                _run_in_halves(part[0], settings)
            elif structure is None:
                _mix(part, settings)
            elif structure.device == _backend(part[0].device):
                _run_stage(structure, part, part[0].device, settings)
            else:
                _run_on_host(structure, part, settings)
    return tasks


def _runs(tasks: list[_Task], settings: Settings) -> list[list[_Task]]:
    """The tasks in as few runs as the limits allow. One that is too much by itself stands alone."""
    runs: list[list[_Task]] = [[]]
    planes = values = 0
    for task in tasks:
        own_planes, own_values = _load(task)
        planes, values = planes + own_planes, values + own_values
        if runs[-1] and (len(runs[-1]) == settings.batch_size or _is_too_much((planes, values))):
            runs.append([])
            planes, values = own_planes, own_values
        runs[-1].append(task)
    return runs


def _load(task: _Task) -> tuple[int, int]:
    """Its planes and its values."""
    if task.window:
        return 3, 0
    frames, channels, height, width = task.frames.shape
    return frames * channels, frames * channels * height * width


def _is_too_much(load: tuple[int, int]) -> bool:
    return load[0] > MAX_PLANES or load[1] > _MAX_VALUES


def _run_in_halves(task: _Task, settings: Settings) -> None:
    stage, halves = task.stages.pop(0), []
    for first, last in split_evenly(len(task.frames), 2):
        own = stage._replace(weights=stage.weights[first:last]) if isinstance(stage, Mix) else stage
        halves.append(_Task(task.frames[first:last], task.device, [own]))
    task.frames, task.batch = torch.cat([half.frames for half in _complete(halves, settings)]), None


def _run_on_host(structure: graphs.Structure, tasks: list[_Task], settings: Settings) -> None:
    """Takes the frames off the GPU for one stage, in one copy each way."""
    downloaded = torch.cat([task.frames.flatten() for task in tasks]).cpu()
    for task, part in zip(tasks, downloaded.split([task.frames.numel() for task in tasks]), strict=True):
        task.frames = part.view(task.frames.shape)
    _run_stage(structure, tasks, CPU, settings)
    _move(tasks, [task.device for task in tasks])


def _next_structure(task: _Task) -> graphs.Structure | None:
    stage = task.stages[0]
    if isinstance(stage, Mix):
        return None
    backend = "cpu" if stage and stage[0].is_host_only else _backend(task.device)
    return graphs.structure_of(stage, backend, None if task.window else task.frames.dtype)


def _backend(device: torch.device) -> str:
    return "gpu" if device.type == "cuda" else "cpu"


def _run_stage(
    structure: graphs.Structure, tasks: list[_Task], device: torch.device, settings: Settings
) -> None:
    inputs: dict[str, Any]
    if structure.dtype is None:
        windows: Any = [task.window for task in tasks]
        inputs, owners = decoder_inputs([task.frames for task in tasks], windows), list(range(len(tasks)))
    else:
        # On a GPU each task is one sample. On the CPU there should be a chunk for each thread.
        threads = min(settings.threads, settings.batch_size or settings.threads)
        parts = 1 if structure.device == "gpu" else max(threads // len(tasks), 1)
        chunks = [
            (n, t.frames[a:b]) for n, t in enumerate(tasks) for a, b in split_evenly(len(t.frames), parts)
        ]
        inputs, owners = (
            {"frames": [_as_input(chunk, structure.layout) for _, chunk in chunks]},
            [owner for owner, _ in chunks],
        )
    stages: list[Any] = [task.stages.pop(0) for task in tasks]
    for position, operator in enumerate(stages[0]):
        for name in operator.drawn:
            draws = [stage[position].drawn[name] for stage in stages]
            # All inputs of a run have one batch size, so the draws are padded to it.
            inputs[graphs.input_name(position, name)] = draws + draws[:1] * (len(owners) - len(draws))
            inputs["owners"] = np.array(owners, np.int32)
    _collect(_execute(graphs.define, structure, inputs, device, settings), owners, tasks)
    if structure.layout == "FHWC":
        for task in tasks:
            task.frames = task.frames.permute(0, 3, 1, 2)


def define_mix(structure: tuple[str, torch.dtype, int]) -> DataNode:
    backend, dtype, terms = structure
    weights = fn.external_source(name="weights")
    products = [graphs.frames_input(f"term_{term}", backend) * weights[term] for term in range(terms)]
    total = sum(products[1:], products[0])
    return graphs.clamped(total, dtype) if dtype is torch.uint8 else total


def _mix(tasks: list[_Task], settings: Settings) -> None:
    mixes: list[Any] = [task.stages.pop(0) for task in tasks]
    terms = []
    for task, mix in zip(tasks, mixes, strict=True):
        form = Form._make((*task.frames.shape[1:], task.frames.dtype))
        chains = [lower(fuse(branch, form, into_resize=False), form) for branch in ((), *mix.branches)]
        terms.append([_Task(task.frames, task.device, stages) for stages in chains])
    _complete([term for own in terms for term in own], settings)
    for task, mix, own in zip(tasks, mixes, terms, strict=True):
        inputs = {f"term_{number}": [_as_input(term.frames)] for number, term in enumerate(own)}
        inputs["weights"] = [mix.weights.T[..., None, None, None].contiguous().numpy()]
        structure = (_backend(task.device), task.frames.dtype, len(own))
        _collect(_execute(define_mix, structure, inputs, task.device, settings), [0], [task])


def _as_input(frames: torch.Tensor, layout: str = "FCHW") -> Any:
    frames = frames.contiguous() if layout == "FCHW" else torch.stack(frames.unbind(1), dim=-1)
    # Given a CPU tensor, DALI would ask torch for a CUDA stream, which fails without a driver.
    return frames if frames.is_cuda else frames.numpy()


def _execute(
    define: Any, structure: Any, inputs: dict[str, Any], device: torch.device, settings: Settings
) -> Any:
    capacity = _SMALLEST_CAPACITY
    while capacity < len(next(iter(inputs.values()))):
        capacity *= 4
    graph = _executor.Graph(define, structure, settings.threads, capacity, device.index)
    return _executor.run(graph, inputs, functools.partial(_read, device=device))


def _read(output: Any, device: torch.device) -> tuple[torch.Tensor, list[tuple[int, ...]]]:
    """An output's samples, which lie end to end, as one flat tensor; and their shapes."""
    shapes = output.shape()
    size = sum(map(math.prod, shapes))
    if device == CPU:
        return torch.from_dlpack(output.as_reshaped_tensor([size])), shapes
    # When a tensor that borrows DALI's GPU memory is freed, DALI makes the whole device synchronize.
    flat = torch.empty(size, dtype=graphs.TORCH_DTYPES[output.dtype], device=device)
    stream = ctypes.c_void_p(_cuda.current_stream(device).cuda_stream)
    output.copy_to_external(ctypes.c_void_p(flat.data_ptr()), stream, non_blocking=True)
    return flat, shapes


def _collect(
    output: tuple[torch.Tensor, list[tuple[int, ...]]], owners: list[int], tasks: list[_Task]
) -> None:
    """Gives each task the chunks that it owns."""
    batch, chunk_shapes = output
    shapes: dict[int, list[int]] = {}
    for owner, chunk_shape in zip(owners, chunk_shapes, strict=True):
        shapes.setdefault(owner, [0, *chunk_shape[1:]])[0] += chunk_shape[0]
    parts = batch.split([math.prod(shape) for shape in shapes.values()])
    for task, part, shape in zip(tasks, parts, shapes.values(), strict=True):
        task.frames, task.window, task.batch = part.view(shape), None, batch
