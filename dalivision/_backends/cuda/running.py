"""Runs a launch on a GPU. All that it needs from the host, pixels included, goes up in one pinned copy."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from ..._base import cuda
from ..._base.options import Settings
from ..._io.encoded import Encoded
from ..._ir.steps import GATHER_BY_SIZE
from ..cpu import running as on_cpu
from ..dali import decoder
from ..dali.nvjpeg import goes_to_nvjpeg
from ..program.launch import Launch, with_merged_windows
from ..program.sources import Window
from . import operator
from .teams import COUNTER, Sharing, aligned

Files = Mapping[int, tuple[Encoded, Window]]  # keyed by the index of a job


class _Staging(NamedTuple):
    """How the host's pixels get into the uploaded block, and where the GPU's jobs then find them."""

    copies: np.ndarray  # CPU jobs that each write a planar window, at an offset from the first
    files: Files  # what the copies decode
    readers: np.ndarray  # the indices of the launch's jobs that read a copy
    copy_of: np.ndarray  # for each reader, the index of its copy
    offsets: np.ndarray  # and of its first pixel within that copy


def run(launch: Launch, host_jobs: int, sharing: Sharing, device: torch.device, settings: Settings) -> None:
    """Queues the launch on the current stream, without waiting for the GPU.

    The first `host_jobs` jobs read files or host memory. No argument is modified, so a failed run can be
    repeated.
    """
    launch = with_merged_windows(launch)
    jobs, programs, calls = launch.jobs.copy(), launch.programs, sharing.calls.copy()
    for_nvjpeg = {n: each for n, each in launch.files.items() if goes_to_nvjpeg(each[0], settings)}
    readers, decoded = np.arange(host_jobs), None
    if for_nvjpeg:
        decoded = _decode_with_nvjpeg(for_nvjpeg, jobs, device, settings)
        readers = np.delete(readers, list(for_nvjpeg))
    staging = _plan_staging(jobs, readers, launch.files)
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
    size = pixels + int(aligned(staging.copies["output_size"]).sum())
    pinned, block = cuda.pinned_block(size, device), torch.empty(size, dtype=torch.uint8, device=device)
    scratch = torch.empty(sharing.scratch_size, dtype=torch.uint8, device=device)

    calls["scratch"] = scratch.data_ptr()
    for name, start in itertools.islice(zip(contents, starts, strict=True), 1, None):
        calls[name] += block.data_ptr() + start
    if len(readers):
        _point_at(jobs, staging, block.data_ptr() + pixels)
        _run_copies(staging, pinned.data_ptr() + pixels, (launch, pinned), settings)
    contents["jobs"], memory = jobs[sharing.order], pinned.numpy()
    for content, start in zip(contents.values(), starts, strict=True):
        memory[start : start + content.nbytes] = content.view(np.uint8)
    block.copy_(pinned, non_blocking=True)
    keep_alive = launch.keep_alive, scratch, decoded
    operator.run(block[: calls.nbytes].view(torch.int64).view(len(calls), -1), keep_alive)


def _plan_staging(jobs: np.ndarray, readers: np.ndarray, files: Files) -> _Staging:
    """Plans a copy of the pixels that each reader reads. Readers of one file may share one."""
    copies, copy_of, offsets = jobs[readers], np.arange(len(readers)), np.zeros(len(readers), np.int64)
    own_files = {row: files[n] for row, n in enumerate(readers.tolist()) if n in files} if files else {}
    rows_by_file: dict[int, list[int]] = defaultdict(list)
    for row, (file, _) in own_files.items():
        rows_by_file[id(file)].append(row)
    if len(rows_by_file) < len(own_files):
        for rows in rows_by_file.values():
            if len(rows) > 1 and (places := _widen_first_copy(copies, rows)) is not None:
                copy_of[rows], offsets[rows] = rows[0], places
        kept, copy_of = np.unique(copy_of, return_inverse=True)
        copies = copies[kept]
        own_files = {new: own_files[row] for new, row in enumerate(kept.tolist()) if row in own_files}
    copies["length"] = copies["is_interleaved"] = 0
    copies["output_channel_stride"] = plane = copies["height"] * copies["width"] * copies["itemsize"]
    copies["output_size"] = sizes = plane * copies["channels"]
    padded = aligned(sizes)
    copies["output"] = padded.cumsum() - padded
    return _Staging(copies, own_files, readers, copy_of, offsets)


def _widen_first_copy(copies: np.ndarray, rows: list[int]) -> np.ndarray | None:
    """Widens the first of these copies from one decoded window to cover all, and returns their offsets in it.

    Returns None, and changes nothing, if separate copies are smaller.
    """
    own = copies[rows]
    tops, lefts = own["address"] // own["row_stride"], own["address"] % own["row_stride"] // 3
    top, left = tops.min(), lefts.min()
    height, width = (tops + own["height"]).max() - top, (lefts + own["width"]).max() - left
    if height * width > (own["height"] * own["width"]).sum():
        return None
    first = copies[rows[0]]
    first["address"], first["height"], first["width"] = top * first["row_stride"] + 3 * left, height, width
    return (tops - top) * width + lefts - left


def _point_at(jobs: np.ndarray, staging: _Staging, address: int) -> None:
    """Makes the readers read their copies, which will start at `address` on the GPU."""
    readers, copies = staging.readers, staging.copies[staging.copy_of]
    jobs["address"][readers] = copies["output"] + staging.offsets + address
    jobs["channel_stride"][readers] = copies["output_channel_stride"]
    jobs["row_stride"][readers] = copies["width"] * copies["itemsize"]
    jobs["pixel_stride"][readers] = copies["itemsize"]


def _run_copies(staging: _Staging, address: int, keep_alive: object, settings: Settings) -> None:
    """Decodes and copies the host's pixels to `address`, on the CPU's threads."""
    copies, launch = staging.copies, Launch()
    copies["output"] += address
    launch.words, launch.address, launch.job_count = copies.view(np.float64), copies.ctypes.data, len(copies)
    launch.files.update(staging.files)
    launch.reads_cache = bool(copies["locator"].any())
    launch.kernels.update(GATHER_BY_SIZE[size] for size in set(copies["itemsize"].tolist()))
    launch.size = int(copies["output_size"].sum())
    launch.keep_alive.append(keep_alive)
    on_cpu.run(launch, settings)


def _decode_with_nvjpeg(
    files: Files, jobs: np.ndarray, device: torch.device, settings: Settings
) -> torch.Tensor:
    """Decodes each file whole and once, points its jobs at their windows, and returns the pixels."""
    distinct = {id(file): file for file, _ in files.values()}
    pixels = decoder.decode_on_gpu(list(distinct.values()), device, settings.threads)
    sizes = (3 * file.height * file.width for file in distinct.values())
    starts = dict(zip(distinct, itertools.accumulate(sizes, initial=pixels.data_ptr()), strict=False))
    places = [
        (starts[id(file)] + 3 * (top * file.width + left), 3 * file.width)
        for file, (top, left, _, _) in files.values()
    ]
    indices, (addresses, row_strides) = list(files), np.array(places).T
    rows, bytes_into_row = np.divmod(jobs["address"][indices], jobs["row_stride"][indices])
    jobs["address"][indices] = addresses + rows * row_strides + bytes_into_row
    jobs["row_stride"][indices] = row_strides
    return pixels
