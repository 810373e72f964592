"""Graphs of operators: what they are built from, and how one is run."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import torch
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from ..._base.options import Settings
from ..._io.frames import CPU
from ..dali import pool
from ..dali.decoder import decoded_window
from .ops.color import build_jpeg
from .ops.operator import TORCH_DTYPES, Operator, clamped

# GPU operators put a run's planes, or its tiles of 65,536 values, on an axis of the launch grid that
# ends at 65,535. Past that they leave their output unwritten, or abort the process.
MAX_PLANES, MAX_VALUES = 65_535, 2**31


class Node(NamedTuple):
    """An operator without the values of its parameters."""

    build: Callable[..., DataNode]
    fixed: tuple[Hashable, ...]
    inputs: tuple[tuple[str, bool], ...]  # the name of each parameter, and whether it is an operand


class Structure(NamedTuple):
    """The cache key of a graph of operators: its device, its input and its nodes."""

    device: str
    source: torch.dtype | Literal["files"]
    nodes: tuple[Node, ...]

    @property
    def is_jpeg(self) -> bool:
        return any(node.build is build_jpeg for node in self.nodes)


class MixStructure(NamedTuple):
    device: str
    dtype: torch.dtype
    terms: int


class Frames(NamedTuple):
    """FCHW samples that lie end to end in one flat tensor."""

    flat: torch.Tensor
    shapes: Sequence[tuple[int, ...]]

    def split(self) -> list[torch.Tensor]:
        parts = self.flat.split(list(map(math.prod, self.shapes)))
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]


def nodes_of(operators: Sequence[Operator]) -> tuple[Node, ...]:
    return tuple(
        Node(each.build, each.fixed, tuple((name, p.is_operand) for name, p in each.drawn.items()))
        for each in operators
    )


def dali_device(device: torch.device) -> str:
    return "cpu" if device == CPU else "gpu"


def input_name(position: int, name: str) -> str:
    return f"{name}_{position}"


def _frames_input(name: str, device: str, layout: str = "FCHW") -> DataNode:
    # Memory that DALI shares on a GPU, it reads without waiting for the stream that writes it.
    return fn.external_source(name=name, device=device, layout=layout, no_copy=device == "cpu")


def define(structure: Structure) -> DataNode:
    if structure.source == "files":
        image = fn.transpose(decoded_window(structure.device), perm=[2, 0, 1])
        frames = fn.expand_dims(image, axes=0, new_axis_names="F")
    else:
        frames = _frames_input("frames", structure.device, "FHWC" if structure.is_jpeg else "FCHW")
    owners = fn.external_source(name="owners")

    def parameter(name: str, is_operand: bool) -> DataNode:
        is_uploaded = is_operand and structure.device == "gpu"
        shared = pool.share_random_value(fn.external_source(name=name, no_copy=not is_uploaded), owners)
        return shared.gpu() if is_uploaded else shared

    for position, (build, fixed, inputs) in enumerate(structure.nodes):
        drawn = {name: parameter(input_name(position, name), is_operand) for name, is_operand in inputs}
        frames = build(frames, *fixed, **drawn)
    return frames


def define_mix(structure: MixStructure) -> DataNode:
    weights = fn.external_source(name="weights")
    products = [_frames_input(f"term_{n}", structure.device) * weights[n] for n in range(structure.terms)]
    total = sum(products[1:], products[0])
    return clamped(total, structure.dtype) if structure.dtype is torch.uint8 else total


def as_input(frames: torch.Tensor) -> pool.Array:
    # Given a CPU tensor, DALI would ask torch for a CUDA stream, which fails without a driver.
    return frames.contiguous() if frames.is_cuda else frames.contiguous().numpy()


def execute(
    structure: Structure | MixStructure, inputs: pool.Inputs, device: torch.device, settings: Settings
) -> Frames:
    capacity = pool.capacity_for(len(next(iter(inputs.values()))))
    definition = define if isinstance(structure, Structure) else define_mix
    graph = pool.Graph(definition, structure, settings.threads, capacity, device.index)
    return pool.run(graph, inputs, functools.partial(_read, device=device))


def _read(output: pool.Output, device: torch.device) -> Frames:
    shapes = output.shape()
    size = sum(map(math.prod, shapes))
    if device == CPU:
        return Frames(torch.from_dlpack(output.as_reshaped_tensor([size])), shapes)
    return Frames(pool.copied_to_torch(output, TORCH_DTYPES[output.dtype], device), shapes)
