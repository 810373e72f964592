"""The jobs of a batch that was traced once, made with array operations."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from ..._base.options import Settings
from ..._io.encoded import Encoded
from ..._io.frames import CPU, Pixels, locate_all
from ..._ir.columns import Table
from ..._ir.passes import decodes_alike, fuse, split_leading_crop
from ..._ir.picture import Picture
from ..backend import Lowered, Out, Sources, split_sources
from . import jobs
from .jobs import Jobs
from .native.interpreter import JOB, READY, interpreter
from .program import Template


class LoweredPrograms(Lowered):
    def __init__(self, picture: Picture) -> None:
        self._picture = picture
        # A leading crop is no instruction: it moves the job's address, or is left to the decoder.
        fused = fuse(picture.steps, picture.start, into_resize=True)
        window, self._steps = split_leading_crop(fused, picture.start)
        self._geometry = (window.top, window.left, window.height, window.width, *picture.form[1:3])
        self._template = Template(
            self._steps, picture.start._replace(height=window.height, width=window.width)
        )

    def run(self, sources: Sources, table: Table, settings: Settings) -> list[torch.Tensor]:
        results = [self._allocate((), size) for size in table.matrix(self._picture.form[1:3], int).tolist()]
        self.write(sources, table, np.array([result.data_ptr() for result in results]), results, settings)
        return results

    def run_stacked(
        self, sources: Sources, table: Table, settings: Settings, out: Out = None
    ) -> torch.Tensor:
        size = table.matrix(self._picture.form[1:3], int)[0].tolist()
        batch = self._allocate((table.count,), size) if out is None else out
        outputs = batch.data_ptr() + np.arange(0, batch.nbytes, batch.nbytes // table.count)
        self.write(sources, table, outputs, batch, settings)
        return batch

    def _allocate(self, lead: tuple[int, ...], size: Sequence[int]) -> torch.Tensor:
        form = self._picture.form
        return torch.empty((*lead, *self._picture.lead, form.channels, *size), dtype=form.dtype, device=CPU)

    def write(
        self, sources: Sources, table: Table, outputs: np.ndarray, owner: object, settings: Settings
    ) -> None:
        """Writes each sample to its address in `outputs`, which `owner` keeps valid."""
        geometry = table.matrix(self._geometry, np.int64)
        words, starts, lengths = self._template.fill(table)
        programs = np.concatenate([[interpreter()], words])
        start, form, frames = self._picture.start, self._picture.form, self._picture.frame_count
        rows = np.empty((frames, table.count), JOB)  # its transpose is the order in which they run
        rows["channels"], rows["itemsize"], rows["state"] = start.channels, start.dtype.itemsize, READY
        rows["height"], rows["width"] = geometry[:, 2], geometry[:, 3]
        rows["program"], rows["length"] = starts + 1, lengths
        rows["output_channel_stride"] = plane_size = geometry[:, 4] * geometry[:, 5] * form.dtype.itemsize
        rows["output_size"] = size = plane_size * form.channels
        rows["frame_index"] = frame = np.arange(frames)[:, None]
        rows["output"] = outputs + frame * size
        for places, group in split_sources(sources):
            run = self._run_encoded if isinstance(group[0], Encoded) else self._run_in_memory
            run(group, rows[:, places], geometry[places, :4], programs, (self, owner), settings)

    def _run_in_memory(
        self,
        sources: Sources,
        rows: np.ndarray,
        windows: np.ndarray,
        programs: np.ndarray,
        owner: object,
        settings: Settings,
    ) -> None:
        frames, strides, memory = locate_all(
            cast(Sequence[Pixels], sources), self._picture.selection, windows
        )
        _point_to(rows, frames.T, strides, windows[:, :2])
        threads, count = settings.threads_per_run, settings.batch_size or len(sources)
        for first in range(0, len(sources), count):
            table = np.ascontiguousarray(rows[:, first : first + count].T).ravel()
            values = int(table["channels"] @ (table["height"] * table["width"]))
            is_small = jobs.is_small(values, int(table["output_size"].sum()), self._steps, threads)
            Jobs(programs, table, (owner, memory)).run(threads, is_small)

    def _run_encoded(
        self,
        sources: Sources,
        rows: np.ndarray,
        windows: np.ndarray,
        programs: np.ndarray,
        owner: object,
        settings: Settings,
    ) -> None:
        files = cast(Sequence[Encoded], sources)
        wholes = np.array([(0, 0, file.height, file.width, file.is_progressive) for file in files])
        is_window = np.asarray(decodes_alike(windows[:, 3], wholes[:, 4]))  # type: ignore[arg-type]
        decoded = np.where(is_window[:, None], windows, wholes[:, :4])
        # Addresses count from the start of the decoder's HWC output.
        strides = decoded[:, 3:] * (0, 3, 0) + (1, 0, 3)
        _point_to(rows, 0, strides, windows[:, :2] - decoded[:, :2])
        count = jobs.files_per_run(settings)
        for first in range(0, len(files), count):
            part = slice(first, first + count)
            Jobs(programs, rows[0, part].copy(), owner).run_on_files(
                files[part], decoded[part], settings.threads
            )


def _point_to(rows: np.ndarray, frames: np.ndarray | int, strides: np.ndarray, corners: np.ndarray) -> None:
    """Makes each job's source the window at this corner of its frame."""
    rows["channel_stride"], rows["row_stride"], rows["pixel_stride"] = strides.T
    rows["address"] = frames + (corners * strides[:, 1:]).sum(axis=1)
