"""Runs pictures with steps of their own through their stages. Those due for the same one go together."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch

from ..._base import cuda
from ..._base.options import Settings
from ..._io.encoded import Encoded
from ..._io.frames import CPU, as_tensor, split_evenly
from ..._ir.passes import fuse, split_decoded_window, split_leading_crop
from ..._ir.picture import PIL_IMAGE, Picture
from ..._ir.steps import Equalize, Form, Mix
from ..dali import pool
from ..dali.decoder import decoder_inputs
from . import graphs
from .graphs import Block, Frames, MixStructure, Structure
from .ops.equalize import equalized
from .ops.operator import Parameter
from .stages import Chain, Stage, is_chained, stages_of


class _File(NamedTuple):
    file: Encoded
    window: tuple[int, int, int, int]


@dataclasses.dataclass
class Task:
    """FCHW frames, or a window of a file to decode, and the stages that are still to come."""

    source: torch.Tensor | _File
    device: torch.device
    stages: list[Stage]
    batch: torch.Tensor | None = None  # the output of its last run, which its frames are a part of

    @property
    def frames(self) -> torch.Tensor:
        return cast(torch.Tensor, self.source)


def compute(pictures: Sequence[Picture], settings: Settings) -> list[Task]:
    tasks = [_start(picture) for picture in pictures]
    _move(tasks)
    return _complete(tasks, settings)


def chunks_per_task(device: torch.device, tasks: int, settings: Settings) -> int:
    """On a GPU each task is one sample. On the CPU there should be a chunk for each thread."""
    return max(settings.threads_per_run // tasks, 1) if device == CPU else 1


def as_frames(tensor: torch.Tensor, selection: Sequence[int] | None) -> torch.Tensor:
    frames = tensor.detach().reshape(-1, *tensor.shape[-3:])
    # An index would have to be sent to a GPU first, which makes the host wait for it.
    return frames if selection is None else torch.stack([frames[index] for index in selection])


def _start(picture: Picture) -> Task:
    source, form = picture.source, picture.start
    steps = fuse(picture.steps, form, into_resize=False)
    if isinstance(source, Encoded):
        crop, rest = split_decoded_window(steps, form, source.is_progressive)
        stages = stages_of(rest, form._replace(height=crop.height, width=crop.width))
        file = _File(source, (crop.top, crop.left, crop.height, crop.width))
        return Task(file, picture.device, stages if stages and is_chained(stages[0]) else [(), *stages])
    if isinstance(source, torch.Tensor) and source.device == picture.device and source.is_contiguous():
        return Task(as_frames(source, picture.selection), picture.device, stages_of(steps, form))
    # It has to be copied or uploaded, so take only what is needed.
    crop, rest = split_leading_crop(steps, form)
    bottom, right = crop.top + crop.height, crop.left + crop.width
    if isinstance(source, PIL_IMAGE):
        tensor = as_tensor(source.crop((crop.left, crop.top, right, bottom)))
    else:
        tensor = cast(torch.Tensor, source)[..., crop.top : bottom, crop.left : right]
    stages = stages_of(rest, form._replace(height=crop.height, width=crop.width))
    return Task(as_frames(tensor, picture.selection), picture.device, stages)


def _move(tasks: Sequence[Task]) -> None:
    """Puts each task's frames on its device, with one upload for each GPU."""
    uploads = defaultdict(list)
    for task in tasks:
        if isinstance(task.source, torch.Tensor) and task.source.device != task.device:
            task.batch = None
            if task.source.is_cpu:
                uploads[task.device].append(task)
            else:
                task.source = task.source.to(task.device)
    for device, group in uploads.items():
        for task, frames in zip(group, cuda.upload([task.frames for task in group], device), strict=True):
            task.source = frames


def _complete(tasks: list[Task], settings: Settings) -> list[Task]:
    while pending := [task for task in tasks if task.stages]:
        due = defaultdict(list)
        for task in pending:
            # Some operators take only one number of channels in a run.
            channels = 3 if isinstance(task.source, _File) else task.source.shape[1]
            due[_next_run(task), task.device, channels].append(task)
        # The longest way first, so that all meet for the last stage and leave it as one batch.
        (kind, *_), group = max(due.items(), key=lambda item: max(len(task.stages) for task in item[1]))
        for part in _runs(group, settings):
            if _is_too_much(*_load(part[0])) and len(part[0].frames) > 1:
                _run_in_halves(part[0], settings)
            elif isinstance(kind, MixStructure):
                _mix(kind, part, settings)
            elif isinstance(kind, Structure):
                (_run_jpeg if kind.is_jpeg else _run_chain)(kind, part, settings)
            else:
                _equalize(part)
    return tasks


def _next_run(task: Task) -> Hashable:
    """What tasks must have in common to go through their next stage together."""
    stage, device = task.stages[0], graphs.dali_device(task.device)
    if isinstance(stage, Equalize):
        return stage, task.frames.shape[2:], task.frames.dtype
    if isinstance(stage, Mix):
        return MixStructure(device, task.frames.dtype, len(stage.branches) + 1)
    blocks = (Block(graphs.nodes_of(stage)),)
    return Structure(device, "files" if isinstance(task.source, _File) else task.source.dtype, blocks, True)


def _runs(tasks: list[Task], settings: Settings) -> list[list[Task]]:
    """The tasks in as few runs as the limits allow. One that is too much by itself stands alone."""
    runs: list[list[Task]] = [[]]
    planes = values = 0
    for task in tasks:
        own_planes, own_values = _load(task)
        planes, values = planes + own_planes, values + own_values
        if runs[-1] and (len(runs[-1]) == settings.batch_size or _is_too_much(planes, values)):
            runs.append([])
            planes, values = own_planes, own_values
        runs[-1].append(task)
    return runs


def _load(task: Task) -> tuple[int, int]:
    """Its planes and its values."""
    if isinstance(task.source, _File):
        return 3, 0
    return len(task.source) * task.source.shape[1], task.source.numel()


def _is_too_much(planes: int, values: int) -> bool:
    return planes > graphs.MAX_PLANES or values > graphs.MAX_VALUES


def _run_in_halves(task: Task, settings: Settings) -> None:
    stage, halves = task.stages.pop(0), []
    for first, last in split_evenly(len(task.frames), 2):
        own = Mix(stage.branches, stage.weights[first:last]) if isinstance(stage, Mix) else stage
        halves.append(Task(task.frames[first:last], task.device, [own]))
    task.source, task.batch = torch.cat([half.frames for half in _complete(halves, settings)]), None


def _run_chain(structure: Structure, tasks: list[Task], settings: Settings) -> None:
    inputs: dict[str, pool.Input]
    if structure.source == "files":
        files, windows = zip(*(cast(_File, task.source) for task in tasks), strict=True)
        inputs, owners = decoder_inputs(files, windows), list(range(len(tasks)))
    else:
        parts = chunks_per_task(tasks[0].device, len(tasks), settings)
        bounds = [split_evenly(len(task.frames), parts) for task in tasks]
        owners = [owner for owner, own in enumerate(bounds) for _ in own]
        chunks = [task.frames[a:b] for task, own in zip(tasks, bounds, strict=True) for a, b in own]
        inputs = {"frames": [graphs.as_input(chunk) for chunk in chunks]}
    chains = [cast(Chain, task.stages.pop(0)) for task in tasks]
    for position, operator in enumerate(chains[0]):
        for name in operator.drawn:
            draws = [chain[position].drawn[name] for chain in chains]
            # All inputs of a run have one batch size, so the draws are padded to it.
            padding = draws[:1] * (len(owners) - len(draws))
            inputs[graphs.input_name(0, position, name)] = _stacked(draws + padding)
            inputs["owners"] = np.array(owners, np.int32)
    _collect(graphs.execute(structure, inputs, tasks[0].device, settings), owners, tasks)


def _stacked(draws: list[Parameter]) -> pool.Input:
    if len({draw.shape for draw in draws}) > 1:
        return [np.array(draw.values, draw.dtype).reshape(draw.shape) for draw in draws]
    return np.array([draw.values for draw in draws], draws[0].dtype).reshape(-1, *draws[0].shape)


def _run_jpeg(structure: Structure, tasks: list[Task], settings: Settings) -> None:
    """This stage is on the host, so from a GPU the frames go there and back, in one copy each way."""
    sources = [task.frames for task in tasks]
    if tasks[0].device != CPU:
        flat = torch.cat([frames.flatten() for frames in sources]).cpu()
        sources = Frames(flat, [frames.shape for frames in sources]).split()
    on_host = [
        Task(torch.stack(frames.unbind(1), dim=-1), CPU, [task.stages.pop(0)])
        for frames, task in zip(sources, tasks, strict=True)
    ]
    _run_chain(structure._replace(device="cpu"), on_host, settings)
    for task, done in zip(tasks, on_host, strict=True):
        task.source, task.batch = done.frames.permute(0, 3, 1, 2), None
    _move(tasks)


def _equalize(tasks: list[Task]) -> None:
    shapes = [tuple(task.frames.shape) for task in tasks]
    for task in tasks:
        task.stages.pop(0)
    flat = equalized(torch.cat([task.frames for task in tasks])).view(-1)
    _collect(Frames(flat, shapes), range(len(tasks)), tasks)


def _mix(structure: MixStructure, tasks: list[Task], settings: Settings) -> None:
    mixes, terms = [cast(Mix, task.stages.pop(0)) for task in tasks], []
    for task, mix in zip(tasks, mixes, strict=True):
        form = Form._make((*task.frames.shape[1:], task.frames.dtype))
        chains = [stages_of(fuse(branch, form, into_resize=False), form) for branch in ((), *mix.branches)]
        terms.append([Task(task.frames, task.device, stages) for stages in chains])
    _complete([term for own in terms for term in own], settings)
    inputs = {f"term_{n}": [graphs.as_input(own[n].frames) for own in terms] for n in range(structure.terms)}
    inputs["weights"] = [mix.weights.T[..., None, None, None].contiguous().numpy() for mix in mixes]
    _collect(graphs.execute(structure, inputs, tasks[0].device, settings), range(len(tasks)), tasks)


def _collect(output: Frames, owners: Sequence[int], tasks: list[Task]) -> None:
    """Gives each task the chunks that it owns."""
    shapes: dict[int, list[int]] = {}
    for owner, chunk_shape in zip(owners, output.shapes, strict=True):
        shapes.setdefault(owner, [0, *chunk_shape[1:]])[0] += chunk_shape[0]
    parts = output.flat.split([math.prod(shape) for shape in shapes.values()])
    for task, part, shape in zip(tasks, parts, shapes.values(), strict=True):
        task.source, task.batch = part.view(shape), output.flat
