"""The GPU's backend: the CPU's programs, run by CUDA kernels."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from ..._base.options import Settings
from ..._ir.columns import require
from ..._ir.picture import Picture
from ..._ir.steps import Form, Step, form_after
from ..backend import Backend, Group, Schedule, describe_chunks
from ..program.launch import lower, part_of
from ..program.programs import prepare, program_of
from . import running
from .compiling import interpreter_on
from .teams import share_out

_MAX_SIDE, _MAX_PIXELS = 2**28, 2**32 - 1  # the kernels have 32 bits for a coordinate, and for a count


class CudaKernels(Backend):
    name = "GPU kernels"
    takes_masks = reads_cache = True
    prepare = staticmethod(prepare)

    def check(self, steps: Sequence[Step], form: Form) -> None:
        for _, height, width, _ in (form, form_after(form, steps)):
            fits = (height <= _MAX_SIDE) & (width <= _MAX_SIDE) & (height * width <= _MAX_PIXELS)
            require(fits, "the image is too large")

    def schedule(self, picture: Picture, settings: Settings) -> Schedule:
        where = f"fused kernels in a DALI pipeline on {picture.device}"
        return Schedule(where + describe_chunks(picture.frame_count, "frames", 1), program_of(picture).steps)

    def write(self, groups: Sequence[Group], settings: Settings) -> None:
        by_device: dict[torch.device, tuple[list[Group], list[Group]]] = defaultdict(lambda: ([], []))
        for group in groups:
            is_there, device = getattr(group.sources[0], "is_cuda", False), group.picture.device
            by_device[device][is_there].append(group.with_sources_on(device) if is_there else group)
        for device, (from_host, others) in by_device.items():
            launch = lower(map(part_of, from_host + others))
            launch.keep_alive += [group.outputs for group in from_host + others]
            sharing = share_out(launch, interpreter_on(device).blocks)
            host_jobs = sum(group.table.count * group.picture.frame_count for group in from_host)
            running.run(launch, host_jobs, sharing, device, settings)


CUDA_KERNELS = CudaKernels()
