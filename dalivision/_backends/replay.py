"""Runs recorded launches on this process's memory, on the CPU or on a GPU."""

import ctypes
import functools
import pickle
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch

from .._base.options import Settings
from .._base.records import address_of
from .._base.threads import map_on_threads
from .._io import images
from .._io.encoded import Deferred, Encoded
from .._io.frames import CPU, Pixels, as_tensor
from .cpu import running as on_cpu
from .cuda import running as on_gpu
from .cuda.compiling import interpreter_on
from .cuda.teams import share_out
from .dali import decoder
from .loading import decoded_by_pil, give_back_memory
from .program.launch import Launch
from .recording import BLOCK, FIRST_OUTPUT, INTERMEDIATES, Portion, RecordedLaunch

_ALL_BYTES = ctypes.c_ubyte * 2**47  # one type for blocks of any size


def replay(
    portions: Sequence[Portion],
    memory: memoryview,
    outputs: Sequence[torch.Tensor],
    device: torch.device,
    settings: Settings,
) -> None:
    """Runs the portions' launches, which read the block's `memory` and write `outputs` on `device`."""
    origins = np.array([0] * FIRST_OUTPUT + list(map(torch.Tensor.data_ptr, outputs)))
    origins[BLOCK] = address = address_of(memory)
    # An idle DALI pipeline holds on to its last input. Through this view, that does not keep the block open.
    unowned = memoryview(_ALL_BYTES.from_address(address)).cast("B")[: len(memory)]
    decoded: list[Encoded] = []
    for launches, size in portions:
        intermediates = torch.empty(size, dtype=torch.uint8, device=device)
        origins[INTERMEDIATES] = intermediates.data_ptr()
        for recorded in launches:
            files = files_of(recorded, unowned)
            launch = _relocated(recorded, origins, files)
            launch.keep_alive += (memory, outputs, intermediates)
            host_jobs = launch.job_count if recorded is launches[0] else 0
            try:
                _run(launch, host_jobs, device, settings)
            except decoder.DALI_ERRORS:
                if not _decode_what_failed(launch, recorded, memory, settings):
                    raise
                _run(launch, host_jobs, device, settings)
            decoded += files
        del intermediates, launch
    give_back_memory(decoded)


def files_of(recorded: RecordedLaunch, memory: memoryview) -> list[Encoded]:
    """Returns the files that a launch has DALI decode."""
    return [Encoded(memory[place], *fields) for place, fields in recorded.files]


def _relocated(recorded: RecordedLaunch, origins: np.ndarray, files: list[Encoded]) -> Launch:
    """Returns a launch with real addresses, given the address of each region."""
    launch = recorded.launch.copy()
    jobs = launch.jobs
    jobs["address"] += origins[recorded.source_regions]
    jobs["output"] += origins[recorded.output_regions]
    if launch.reads_cache:
        jobs["locator"] += origins[BLOCK] * (jobs["locator"] != 0)
    reads = zip(map(files.__getitem__, recorded.file_numbers), recorded.windows, strict=True)
    launch.files.update(zip(recorded.file_jobs, reads, strict=True))
    return launch


def _run(launch: Launch, host_jobs: int, device: torch.device, settings: Settings) -> None:
    if device == CPU:
        on_cpu.run(launch, settings)
    else:
        on_gpu.run(launch, host_jobs, share_out(launch, interpreter_on(device).blocks), device, settings)


def _decode_what_failed(
    launch: Launch, recorded: RecordedLaunch, memory: memoryview, settings: Settings
) -> bool:
    """Gives pixels to the jobs whose file DALI refuses or is cached, and returns whether there were any.

    Loading a cached file rebuilds its entry if that is missing or damaged.
    """
    replaced = [*_refused_files(launch), *_cached_files(recorded, memory, settings.threads)]
    for indices, pixels in replaced:
        jobs = launch.jobs[indices]
        rows, bytes_into_row = np.divmod(jobs["address"], jobs["row_stride"])
        columns = bytes_into_row // jobs["pixel_stride"]
        channel_stride, row_stride, pixel_stride = (each * pixels.itemsize for each in pixels.stride())
        jobs["address"] = pixels.data_ptr() + rows * row_stride + columns * pixel_stride
        jobs["channel_stride"], jobs["row_stride"] = channel_stride, row_stride
        jobs["pixel_stride"], jobs["locator"] = pixel_stride, 0
        launch.jobs[indices] = jobs
        for index in indices:
            launch.files.pop(index, None)
    launch.keep_alive.append(replaced)
    return bool(replaced)


def _refused_files(launch: Launch) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Yields each job whose file DALI refuses, and its window as PIL decodes it."""
    for indices in launch.jobs_by_file():
        if decoder.is_refused(file := launch.files[indices[0]][0]):
            by_pil = Deferred(functools.partial(decoded_by_pil, file), file.name, file.shape, "PIL")
            pixels = _load_pixels(by_pil)
            for index in indices:
                top, left, _, _ = launch.files[index][1]
                yield [index], pixels[:, top:, left:]


def _cached_files(
    recorded: RecordedLaunch, memory: memoryview, threads: int
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Returns the jobs of each cached file, and its pixels."""
    entries = pickle.loads(recorded.cached_files) if recorded.cached_files else []
    files = [
        Deferred(
            functools.partial(images.decode, memory[place], name, reading), name, shape, "PIL", None, dtype
        )
        for _, place, name, reading, shape, dtype in entries
    ]
    pixels = map_on_threads(_load_pixels, files, threads)
    return zip((entry[0] for entry in entries), pixels, strict=True)


def _load_pixels(file: Deferred) -> torch.Tensor:
    return as_tensor(cast(Pixels, file.load()))
