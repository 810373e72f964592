"""Runs a launch on a GPU: its files are decoded there, and all else that it needs goes up in one copy."""

import itertools

import numpy as np
import torch

from ..._base import cuda
from ..._base.options import Settings
from ..._ir.steps import GATHER_BY_SIZE
from ..cpu import running as on_cpu
from ..dali import decoder
from ..program.launch import Launch
from . import operator
from .teams import COUNTER, Sharing, aligned


def run(launch: Launch, host_jobs: int, sharing: Sharing, device: torch.device, settings: Settings) -> None:
    """The sources of the first `host_jobs` are files, or lie in the host's memory."""
    jobs, programs = launch.jobs, launch.programs
    uploaded = np.arange(host_jobs)
    if launch.files:
        launch.keep_alive.append(_decode(launch, jobs, device, settings))
        uploaded = np.delete(uploaded, list(launch.files))
    windows = _as_copies(jobs[uploaded])
    calls = sharing.calls
    with np.errstate(over="ignore"):
        rounded = programs.astype(np.float32)
    contents = {
        "calls": calls,
        "programs": programs,
        "rounded_programs": rounded,
        "constants": launch.constants,
        "jobs": jobs,
        "counter": COUNTER,
    }
    *starts, pixels = itertools.accumulate((aligned(each.nbytes) for each in contents.values()), initial=0)
    size = pixels + int(aligned(windows["output_size"]).sum())
    pinned, block = cuda.pinned_block(size, device), torch.empty(size, dtype=torch.uint8, device=device)
    scratch = torch.empty(sharing.scratch_size, dtype=torch.uint8, device=device)

    calls["scratch"] = scratch.data_ptr()
    for name, start in itertools.islice(zip(contents, starts, strict=True), 1, None):
        calls[name] += block.data_ptr() + start
    if len(windows):
        _point_at(jobs, uploaded, windows, block.data_ptr() + pixels)
        _gather(windows, pinned.data_ptr() + pixels, (launch, pinned), settings)
    contents["jobs"], memory = jobs[sharing.order], pinned.numpy()
    for content, start in zip(contents.values(), starts, strict=True):
        memory[start : start + content.nbytes] = content.view(np.uint8)
    block.copy_(pinned, non_blocking=True)
    operator.run(block[: calls.nbytes].view(torch.int64).view(len(calls), -1), (launch.keep_alive, scratch))


def _as_copies(jobs: np.ndarray) -> np.ndarray:
    """Turns these into jobs that just copy their sources, end to end from address 0."""
    jobs["length"] = jobs["is_interleaved"] = 0
    jobs["output_channel_stride"] = plane = jobs["height"] * jobs["width"] * jobs["itemsize"]
    jobs["output_size"] = sizes = plane * jobs["channels"]
    padded = aligned(sizes)
    jobs["output"] = padded.cumsum() - padded
    return jobs


def _point_at(jobs: np.ndarray, chosen: np.ndarray, copies: np.ndarray, address: int) -> None:
    jobs["address"][chosen] = copies["output"] + address
    jobs["channel_stride"][chosen] = copies["output_channel_stride"]
    jobs["row_stride"][chosen] = copies["width"] * copies["itemsize"]
    jobs["pixel_stride"][chosen] = copies["itemsize"]


def _gather(copies: np.ndarray, address: int, keep_alive: object, settings: Settings) -> None:
    copies["output"] += address
    launch = Launch()
    launch.words, launch.address, launch.job_count = copies.view(np.float64), copies.ctypes.data, len(copies)
    launch.reads_cache = bool(copies["locator"].any())
    launch.kernels.update(GATHER_BY_SIZE[size] for size in set(copies["itemsize"].tolist()))
    launch.size = int(copies["output_size"].sum())
    launch.keep_alive.append(keep_alive)
    on_cpu.run(launch, settings)


def _decode(launch: Launch, jobs: np.ndarray, device: torch.device, settings: Settings) -> torch.Tensor:
    """nvJPEG decodes each file whole and once, and its jobs are pointed at their windows in that."""
    files = {id(file): file for file, _ in launch.files.values()}
    pixels = decoder.decode_on_gpu(list(files.values()), device, settings.threads)
    sizes = (3 * file.height * file.width for file in files.values())
    starts = dict(zip(files, itertools.accumulate(sizes, initial=pixels.data_ptr()), strict=False))
    places = [
        (starts[id(file)] + 3 * (top * file.width + left), 3 * file.width)
        for file, (top, left, _, _) in launch.files.values()
    ]
    indices, (addresses, row_strides) = list(launch.files), np.array(places).T
    jobs["address"][indices] += addresses
    jobs["row_stride"][indices] = row_strides
    return pixels
