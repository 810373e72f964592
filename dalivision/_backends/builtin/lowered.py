"""Runs a batch that was traced once: one upload, stacked parameters, and one DALI run unless it equalizes."""

import functools
import itertools
import math
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from nvidia.dali.tensors import TensorGPU

from ..._base import cuda
from ..._base.errors import NotStaged
from ..._base.options import Settings
from ..._io.encoded import Encoded
from ..._io.frames import CPU
from ..._ir.columns import Table, maximum, require
from ..._ir.forms import form_after
from ..._ir.passes import decodes_alike, fuse, split_leading_crop
from ..._ir.picture import Picture
from ..._ir.steps import Equalize
from ..backend import Lowered, Out, Sources, split_sources
from ..cpu.lowered import LoweredPrograms
from ..dali import pool
from ..dali.decoder import decoder_inputs
from . import graphs
from .blocks import Guarded, blocks_of
from .gpus import on_gpus
from .graphs import Block, Frames, Structure
from .ops import geometry
from .ops.equalize import equalized
from .ops.operator import Parameter
from .tasks import as_frames

Result = TypeVar("Result")
Places = Sequence[int] | np.ndarray


class _Run(NamedTuple):
    """One graph's blocks and the parameters to feed it; and which samples are equalized after it."""

    blocks: tuple[Block, ...]
    parameters: dict[str, Parameter]
    equalizes: bool


class LoweredGraphs(Lowered):
    def __init__(self, picture: Picture) -> None:
        self._picture, start = picture, picture.start
        window, steps = split_leading_crop(fuse(picture.steps, start, into_resize=False), start)
        cropped = start._replace(height=window.height, width=window.width)
        self._window = (window.top, window.left, window.height, window.width)
        self._cropper = LoweredPrograms(picture.with_steps((window,)))
        blocks = blocks_of(steps, cropped)
        self._runs = _runs_of(blocks)
        # Where the source is read whole, the window is the graph's first operator.
        self._runs_from_whole = _runs_of([Guarded(True, (geometry.window(window, start),)), *blocks])
        self._has_window = window.height is not start.height or window.width is not start.width

        forms = list(
            itertools.accumulate(steps, lambda form, step: form_after(form, (step,)), initial=cropped)
        )
        self._planes = picture.frame_count * max(3, *(form.channels for form in forms))
        self._pixels = functools.reduce(maximum, [form.height * form.width for form in forms])
        if self._planes > graphs.MAX_PLANES:
            raise NotStaged("a sample has more frames than one run takes")
        require(self._pixels * self._planes <= graphs.MAX_VALUES, "a sample is larger than one run takes")

    def run(self, sources: Sources, table: Table, settings: Settings) -> list[torch.Tensor]:
        def separate(parts: list[tuple[Places, Frames]]) -> list[torch.Tensor]:
            # A part of a batch would keep all of it alive, and be saved with all of it.
            return [
                frames.clone().view(*self._picture.lead, *frames.shape[1:]) for frames in _in_order(parts)
            ]

        return self._compute(sources, table, settings, separate)

    def run_stacked(
        self, sources: Sources, table: Table, settings: Settings, out: Out = None
    ) -> torch.Tensor:
        def stack(parts: list[tuple[Places, Frames]]) -> torch.Tensor:
            first = parts[0][1]
            batch = first.flat if len(parts) == 1 else torch.cat(_in_order(parts))
            return batch.view(table.count, *self._picture.lead, *first.shapes[0][1:])

        stacked = self._compute(sources, table, settings, stack)
        return stacked if out is None else out.copy_(stacked)

    def _compute(
        self,
        sources: Sources,
        table: Table,
        settings: Settings,
        finish: Callable[[list[tuple[Places, Frames]]], Result],
    ) -> Result:
        most_values = self._planes * int(table.matrix([self._pixels], np.int64).max())
        count = min(graphs.MAX_PLANES // self._planes, graphs.MAX_VALUES // most_values)
        count = min(count, settings.batch_size or count)

        def compute() -> Result:
            parts: list[tuple[Places, Frames]] = []
            for places, group in split_sources(sources):
                for first in range(0, len(group), count):
                    own = np.arange(table.count)[places][first : first + count]
                    frames = self._run_part(group[first : first + count], table.of_samples(own), settings)
                    parts.append((own, frames))
            return finish(parts)

        return on_gpus(compute, {self._picture.device} - {CPU}, not _is_on_gpu(sources))

    def _run_part(self, sources: Sources, table: Table, settings: Settings) -> Frames:
        device, dtype = self._picture.device, self._picture.start.dtype
        if isinstance(sources[0], Encoded):
            runs, inputs = self._decoding(cast(Sequence[Encoded], sources), table)
        elif _is_on_gpu(sources):
            runs = self._runs_from_whole if self._has_window else self._runs
            inputs = {"frames": self._as_they_lie(cast(Sequence[torch.Tensor], sources))}
        else:
            frames = self._uploaded(sources, table, settings)
            runs, inputs = self._runs, {"frames": _as_input(frames)}
            if len(runs) == 1 and not runs[0].blocks and runs[0].equalizes is False:
                return frames
        for run in runs:
            for name, (values, value_type, shape, _) in run.parameters.items():
                inputs[name] = table.matrix(values, value_type).reshape(-1, *shape)
            structure = Structure(
                graphs.dali_device(device), dtype if "frames" in inputs else "files", run.blocks, False
            )
            frames = graphs.execute(structure, inputs, device, settings)
            if run.equalizes is not False:
                _equalize(frames, np.flatnonzero(table.matrix([run.equalizes], np.bool_)))
            if run is not runs[-1]:
                inputs, dtype = {"frames": _as_input(frames)}, frames.flat.dtype
        return frames

    def _decoding(self, files: Sequence[Encoded], table: Table) -> tuple[list[_Run], dict[str, pool.Input]]:
        windows = table.matrix(self._window, np.int32)
        is_progressive = np.array([file.is_progressive for file in files])
        # A GPU decodes whole files anyway.
        if self._picture.device != CPU or np.all(decodes_alike(windows[:, 3], is_progressive)):  # type: ignore[arg-type]
            return self._runs, decoder_inputs(files, windows)
        return self._runs_from_whole, decoder_inputs(
            files, [(0, 0, file.height, file.width) for file in files]
        )

    def _as_they_lie(self, tensors: Sequence[torch.Tensor]) -> pool.Input:
        device, selection = self._picture.device, self._picture.selection
        if isinstance(tensors, torch.Tensor) and selection is None:
            return graphs.as_input(tensors.detach().to(device).reshape(len(tensors), -1, *tensors.shape[-3:]))
        return [graphs.as_input(as_frames(tensor, selection).to(device)) for tensor in tensors]

    def _uploaded(self, sources: Sources, table: Table, settings: Settings) -> Frames:
        """The kernels gather just the kept windows into one block, whatever the sources' strides."""
        device, start = self._picture.device, self._picture.start
        shapes = table.matrix((self._picture.frame_count, start.channels, *self._window[2:]), np.int64)
        sizes = shapes.prod(axis=1) * start.dtype.itemsize
        total = int(sizes.sum())
        block = (
            torch.empty(total, dtype=torch.uint8, device=CPU)
            if device == CPU
            else cuda.pinned_block(total, device)
        )
        self._cropper.write(sources, table, block.data_ptr() + sizes.cumsum() - sizes, block, settings)
        flat = block if device == CPU else cuda.send(block, device)
        return Frames(flat.view(start.dtype), list(map(tuple, shapes.tolist())))


def _runs_of(blocks: Sequence[Guarded]) -> list[_Run]:
    runs, done = [], True
    for flag, work in blocks:
        if done:
            runs.append(_Run((), {}, False))
        run, done = runs[-1], isinstance(work, Equalize)
        if isinstance(work, Equalize):
            runs[-1] = run._replace(equalizes=flag)
            continue
        number = len(run.blocks)
        if flag is not True:
            run.parameters[graphs.flag_name(number)] = Parameter((flag,), np.bool_)
        for position, operator in enumerate(work):
            run.parameters.update(
                {graphs.input_name(number, position, n): p for n, p in operator.drawn.items()}
            )
        runs[-1] = run._replace(blocks=(*run.blocks, Block(graphs.nodes_of(work), flag is not True)))
    return runs or [_Run((), {}, False)]


def _is_on_gpu(sources: Sources) -> bool:
    return isinstance(sources[0], torch.Tensor) and sources[0].is_cuda


def _in_order(parts: list[tuple[Places, Frames]]) -> list[torch.Tensor]:
    by_place = {p: each for places, frames in parts for p, each in zip(places, frames.split(), strict=True)}
    return [by_place[place] for place in range(len(by_place))]


def _as_input(frames: Frames) -> pool.Input:
    flat, shapes = frames
    if len(set(shapes)) == 1:
        return graphs.as_input(flat.view(-1, *shapes[0]))
    if flat.is_cpu:
        return [graphs.as_input(part) for part in frames.split()]
    # A tensor of torch's for each would take four times as long to make and to feed.
    interface, device = {"version": 2, "typestr": flat.__cuda_array_interface__["typestr"]}, flat.device.index
    described, address, itemsize, samples = types.SimpleNamespace(), flat.data_ptr(), flat.itemsize, []
    described.owner, described.__cuda_array_interface__ = flat, interface
    for shape in shapes:
        interface["shape"], interface["data"] = shape, (address, False)
        samples.append(TensorGPU(described, "FCHW", device))
        address += math.prod(shape) * itemsize
    return samples


def _equalize(frames: Frames, chosen: np.ndarray) -> None:
    """Equalizes these samples in place, all those of one shape together."""
    if len(set(frames.shapes)) == 1 and len(chosen):
        rows = frames.flat.view(-1, *frames.shapes[0])
        index = cuda.moved(torch.from_numpy(chosen), rows.device)
        rows.index_copy_(0, index, equalized(rows.index_select(0, index)))
        return
    samples = frames.split() if len(chosen) else []
    for shape in {frames.shapes[place] for place in chosen}:
        alike = [samples[place] for place in chosen if frames.shapes[place] == shape]
        for sample, result in zip(alike, equalized(torch.stack(alike)), strict=True):
            sample.copy_(result)
