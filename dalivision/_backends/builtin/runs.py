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
from ..._ir.passes import fuse, split_leading_crop
from ..._ir.picture import PIL_IMAGE, Picture
from ..._ir.steps import SIXTEEN_BITS, Crop, Equalize, Form, Mix
from ..dali import pool
from ..dali.decoder import decoder_inputs
from ..dali.nvjpeg import goes_to_nvjpeg
from . import graphs
from .graphs import Frames, MixStructure, Structure
from .ops.equalize import equalized
from .ops.operator import Parameter
from .stages import Chain, Stage, is_chained, stages_of


class _File(NamedTuple):
    file: Encoded
    window: tuple[int, int, int, int]


@dataclasses.dataclass
class Clip:
    """FCHW frames, or a window of a file to decode, and the stages that are still to come."""

    source: torch.Tensor | _File
    device: torch.device
    stages: list[Stage]

    @property
    def frames(self) -> torch.Tensor:
        return cast(torch.Tensor, self.source)


def compute(pictures: Sequence[Picture], settings: Settings) -> list[torch.Tensor]:
    """Returns each picture's result, as FCHW frames."""
    clips = [_start(picture) for picture in pictures]
    _decode_on_cpu(clips, settings)
    _move(clips)
    return [clip.frames for clip in _complete(clips, settings)]


def chunks_per_clip(device: torch.device, clips: int, settings: Settings) -> int:
    """Returns how many DALI samples a clip is cut into: one on a GPU, and enough for all CPU threads."""
    return max(settings.threads_per_run // clips, 1) if device == CPU else 1


def _as_frames(tensor: torch.Tensor, selection: Sequence[int] | None) -> torch.Tensor:
    frames = tensor.detach().reshape(-1, *tensor.shape[-3:])
    # An index would have to be sent to a GPU first, which makes the host wait for it.
    return frames if selection is None else torch.stack([frames[index] for index in selection])


def _start(picture: Picture) -> Clip:
    """Returns the picture as a clip with its stages to come, and its leading crop applied if that pays."""
    source, form = picture.source, picture.start
    steps = fuse(picture.steps, form, into_resize=False)
    if isinstance(source, Encoded):
        crop, rest = split_leading_crop(steps, form)
        if not source.allows_window(crop.width):
            crop, rest = Crop(0, 0, form.height, form.width), steps
        stages = stages_of(rest, crop.form_after(form))
        file = _File(source, (crop.top, crop.left, crop.height, crop.width))
        return Clip(file, picture.device, stages if stages and is_chained(stages[0]) else [(), *stages])
    is_in_place = isinstance(source, torch.Tensor) and source.device == picture.device
    if is_in_place and source.is_contiguous() and form.dtype not in SIXTEEN_BITS:  # type: ignore[union-attr]
        return Clip(
            _as_frames(cast(torch.Tensor, source), picture.selection), picture.device, stages_of(steps, form)
        )
    # It has to be copied or uploaded, or DALI cannot crop its dtype. So take only what is needed.
    crop, rest = split_leading_crop(steps, form)
    bottom, right = crop.top + crop.height, crop.left + crop.width
    if isinstance(source, PIL_IMAGE):
        tensor = as_tensor(source.crop((crop.left, crop.top, right, bottom)))
    else:
        tensor = cast(torch.Tensor, source)[..., crop.top : bottom, crop.left : right]
    stages = stages_of(rest, crop.form_after(form))
    return Clip(_as_frames(tensor, picture.selection), picture.device, stages)


def _decode_on_cpu(clips: Sequence[Clip], settings: Settings) -> None:
    """Replaces the files that are bound for a GPU, but not for nvJPEG, with their windows in host memory."""
    decodings: dict[Hashable, Clip] = {}
    waiting = []
    for clip in clips:
        source = clip.source
        if isinstance(source, _File) and clip.device != CPU and not goes_to_nvjpeg(source.file, settings):
            key = id(source.file), source.window
            waiting.append((clip, decodings.setdefault(key, Clip(source, CPU, [()]))))
    _complete(list(decodings.values()), settings)
    for clip, decoded in waiting:
        # An empty chain was there only to decode the file.
        clip.source, clip.stages = decoded.frames, [stage for stage in clip.stages if stage != ()]


def _move(clips: Sequence[Clip]) -> None:
    """Puts each clip's frames on its device, with one upload for each GPU. Shared frames go up once."""
    uploads = defaultdict(list)
    for clip in clips:
        if isinstance(clip.source, torch.Tensor) and clip.source.device != clip.device:
            if clip.source.is_cpu:
                uploads[clip.device].append(clip)
            else:
                clip.source = clip.source.to(clip.device)
    for device, group in uploads.items():
        distinct = {id(clip.frames): clip.frames for clip in group}
        uploaded = dict(zip(distinct, cuda.upload(list(distinct.values()), device), strict=True))
        for clip in group:
            clip.source = uploaded[id(clip.frames)]


def _complete(clips: list[Clip], settings: Settings) -> list[Clip]:
    """Runs all the clips' stages, in place, batching the clips that are due for the same one."""
    while pending := [clip for clip in clips if clip.stages]:
        due = defaultdict(list)
        for clip in pending:
            # Some operators take only one number of channels in a run.
            channels = 3 if isinstance(clip.source, _File) else clip.source.shape[1]
            due[_next_run(clip), clip.device, channels].append(clip)
        # The longest way first, so that all meet for the last stage.
        (kind, *_), group = max(due.items(), key=lambda item: max(len(clip.stages) for clip in item[1]))
        for part in _runs(group, settings):
            if _is_too_much(*_extent(part[0])) and len(part[0].frames) > 1:
                _run_in_halves(part[0], settings)
            elif isinstance(kind, MixStructure):
                _mix(kind, part, settings)
            elif isinstance(kind, Structure):
                (_run_jpeg if kind.is_jpeg else _run_chain)(kind, part, settings)
            else:
                _equalize(part)
    return clips


def _next_run(clip: Clip) -> Hashable:
    """Returns a key that is equal for clips whose next stages can share one run."""
    stage, device = clip.stages[0], graphs.dali_device(clip.device)
    if isinstance(stage, Equalize):
        return stage, clip.frames.shape[2:], clip.frames.dtype
    if isinstance(stage, Mix):
        return MixStructure(device, clip.frames.dtype, len(stage.branches) + 1)
    return Structure(
        device, "files" if isinstance(clip.source, _File) else clip.source.dtype, graphs.nodes_of(stage)
    )


def _runs(clips: list[Clip], settings: Settings) -> list[list[Clip]]:
    """Splits the clips into as few runs as the limits allow. A clip that exceeds them gets its own."""
    runs: list[list[Clip]] = [[]]
    planes = values = 0
    for clip in clips:
        own_planes, own_values = _extent(clip)
        planes, values = planes + own_planes, values + own_values
        if runs[-1] and (len(runs[-1]) == settings.batch_size or _is_too_much(planes, values)):
            runs.append([])
            planes, values = own_planes, own_values
        runs[-1].append(clip)
    return runs


def _extent(clip: Clip) -> tuple[int, int]:
    """Returns how many planes and how many values the clip has."""
    if isinstance(clip.source, _File):
        return 3, 0
    return len(clip.source) * clip.source.shape[1], clip.source.numel()


def _is_too_much(planes: int, values: int) -> bool:
    return planes > graphs.MAX_PLANES or values > graphs.MAX_VALUES


def _run_in_halves(clip: Clip, settings: Settings) -> None:
    stage, halves = clip.stages.pop(0), []
    for first, last in split_evenly(len(clip.frames), 2):
        own = Mix(stage.branches, stage.weights[first:last]) if isinstance(stage, Mix) else stage
        halves.append(Clip(clip.frames[first:last], clip.device, [own]))
    clip.source = torch.cat([half.frames for half in _complete(halves, settings)])


def _run_chain(structure: Structure, clips: list[Clip], settings: Settings) -> None:
    inputs: dict[str, pool.Input]
    if structure.source == "files":
        files, windows = zip(*(cast(_File, clip.source) for clip in clips), strict=True)
        inputs, owners = decoder_inputs(files, windows), list(range(len(clips)))
    else:
        parts = chunks_per_clip(clips[0].device, len(clips), settings)
        bounds = [split_evenly(len(clip.frames), parts) for clip in clips]
        owners = [owner for owner, own in enumerate(bounds) for _ in own]
        chunks = [clip.frames[a:b] for clip, own in zip(clips, bounds, strict=True) for a, b in own]
        inputs = {"frames": [graphs.as_input(chunk) for chunk in chunks]}
    chains = [cast(Chain, clip.stages.pop(0)) for clip in clips]
    for position, operator in enumerate(chains[0]):
        for name in operator.drawn:
            draws = [chain[position].drawn[name] for chain in chains]
            # All inputs of a run have one batch size, so the draws are padded to it.
            padding = draws[:1] * (len(owners) - len(draws))
            inputs[graphs.input_name(position, name)] = _stacked(draws + padding)
            inputs["owners"] = np.array(owners, np.int32)
    _collect(graphs.execute(structure, inputs, clips[0].device, settings), owners, clips)


def _stacked(draws: list[Parameter]) -> pool.Input:
    if len({draw.shape for draw in draws}) > 1:
        return [np.array(draw.values, draw.dtype).reshape(draw.shape) for draw in draws]
    return np.array([draw.values for draw in draws], draws[0].dtype).reshape(-1, *draws[0].shape)


def _run_jpeg(structure: Structure, clips: list[Clip], settings: Settings) -> None:
    """Applies JPEG compression on the host. From a GPU the frames go there and back, in one copy each way."""
    sources = [clip.frames for clip in clips]
    if clips[0].device != CPU:
        flat = torch.cat([frames.flatten() for frames in sources]).cpu()
        sources = Frames(flat, [frames.shape for frames in sources]).split()
    on_host = [
        Clip(torch.stack(frames.unbind(1), dim=-1), CPU, [clip.stages.pop(0)])
        for frames, clip in zip(sources, clips, strict=True)
    ]
    _run_chain(structure._replace(device="cpu"), on_host, settings)
    for clip, done in zip(clips, on_host, strict=True):
        clip.source = done.frames.permute(0, 3, 1, 2)
    _move(clips)


def _equalize(clips: list[Clip]) -> None:
    shapes = [tuple(clip.frames.shape) for clip in clips]
    for clip in clips:
        clip.stages.pop(0)
    flat = equalized(torch.cat([clip.frames for clip in clips])).view(-1)
    _collect(Frames(flat, shapes), range(len(clips)), clips)


def _mix(structure: MixStructure, clips: list[Clip], settings: Settings) -> None:
    mixes, terms = [cast(Mix, clip.stages.pop(0)) for clip in clips], []
    for clip, mix in zip(clips, mixes, strict=True):
        form = Form._make((*clip.frames.shape[1:], clip.frames.dtype))
        chains = [stages_of(fuse(branch, form, into_resize=False), form) for branch in ((), *mix.branches)]
        terms.append([Clip(clip.frames, clip.device, stages) for stages in chains])
    _complete([term for own in terms for term in own], settings)
    inputs = {f"term_{n}": [graphs.as_input(own[n].frames) for own in terms] for n in range(structure.terms)}
    inputs["weights"] = [mix.weights.T[..., None, None, None].contiguous().numpy() for mix in mixes]
    _collect(graphs.execute(structure, inputs, clips[0].device, settings), range(len(clips)), clips)


def _collect(output: Frames, owners: Sequence[int], clips: list[Clip]) -> None:
    """Sets each clip's source to its part of a run's output. Sample i belongs to clip `owners[i]`."""
    shapes: dict[int, list[int]] = {}
    for owner, chunk_shape in zip(owners, output.shapes, strict=True):
        shapes.setdefault(owner, [0, *chunk_shape[1:]])[0] += chunk_shape[0]
    parts = output.flat.split([math.prod(shape) for shape in shapes.values()])
    for clip, part, shape in zip(clips, parts, shapes.values(), strict=True):
        clip.source = part.view(shape)
