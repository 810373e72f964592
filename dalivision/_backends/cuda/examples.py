"""Each variant of each kernel on a small picture, and the checksums of what that should give.

After a change to a kernel, `python -m tests.support.cuda_on_cpu` writes the checksums again.
"""

import dataclasses
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._base import cuda
from ..._io.frames import CPU
from ..._ir.columns import ONE_SAMPLE
from ..._ir.steps import AVERAGE_BLOCKS, CALCULATE, SCATTER, VARIANTS, Form, Instruction, Kernel, Reduce, Step
from ..._jit.compiler import name_of
from ..program.launch import Launch, Part, lower
from ..program.programs import Program
from ..program.sources import locate

CHECKSUMS = Path(__file__).with_name("checksums.json")
_SHAPE = (3, 37, 41)  # more pixels than a block has threads
_DTYPES = {np.uint8: torch.uint8, np.uint16: torch.float16, np.float32: torch.float32, np.int64: torch.int64}


@dataclasses.dataclass
class _Example(Step):
    instruction: Instruction

    def form_after(self, form: Form) -> Form:
        return self.instruction.result

    def encode(self, form: Form) -> Iterator[Instruction]:
        yield self.instruction


def launch_on(device: torch.device) -> tuple[Launch, torch.Tensor]:
    """Returns a launch of every variant's example, and the tensor that gets a row for each result."""
    index = np.arange(np.prod(_SHAPE)).reshape(_SHAPE)
    levels = torch.from_numpy(index * index // 7 % 223 + 9)
    dtypes = [_dtypes_of(*each) for each in VARIANTS]
    kinds = list({source for source, _ in dtypes})
    pictures = [(levels.double() / 256 if kind.is_floating_point else levels).to(kind) for kind in kinds]
    sources = dict(zip(kinds, pictures if device == CPU else cuda.upload(pictures, device), strict=True))
    results, parts = torch.zeros(len(VARIANTS), levels.numel(), dtype=torch.int64, device=device), []
    for number, ((kernel, _), (source, target)) in enumerate(zip(VARIANTS, dtypes, strict=True)):
        step: Step = _Example(Instruction(number, kernel.example, Form(*_SHAPE, target)))
        if kernel is AVERAGE_BLOCKS:  # its arguments decide the result's size
            step = Reduce(*kernel.example)
        program = Program([] if kernel is SCATTER else [step], Form(*_SHAPE, source))
        memory = locate([sources[source]], None, program.window, ONE_SAMPLE)
        output = results[number].data_ptr()
        parts.append(Part(program, ONE_SAMPLE, memory, [output], kernel is SCATTER))
    launch = lower(parts)
    launch.keep_alive.append(results)
    return launch, results


def checksums_of(results: torch.Tensor) -> dict[str, int]:
    rows = zip(VARIANTS, results.cpu().numpy(), strict=True)
    return {name_of(kernel, *variant): zlib.crc32(row) for (kernel, variant), row in rows}


def wrong_kernels(results: torch.Tensor) -> list[str]:
    known = json.loads(CHECKSUMS.read_text())
    return [name for name, checksum in checksums_of(results).items() if checksum != known.get(name)]


def _dtypes_of(kernel: Kernel, variant: tuple[Any, ...]) -> tuple[torch.dtype, torch.dtype]:
    """Returns the dtypes of a variant's source and target, which are uint8 unless it names others."""
    named = [_DTYPES.get(each, each) for each in variant]
    named = [each for each in named if isinstance(each, torch.dtype)] or [torch.uint8]
    return named[0], torch.float32 if kernel is CALCULATE else named[-1]
