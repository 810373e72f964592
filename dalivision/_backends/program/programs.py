"""Steps as a program.

A program is a run of float64 words, which hold any size or offset exactly. Each instruction is a header
followed by its kernel's arguments. An interpreter takes a frame through the instructions in turn, and the
last one writes the result. If none does, as after a mere crop, the interpreter copies the frame there.
"""

import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._ir.columns import Column, Table, is_known
from ..._ir.passes import fuse, split_leading_crop
from ..._ir.picture import Picture
from ..._ir.steps import CROP, GATHER_BY_SIZE, Form, Step, encode, form_after

KERNEL, ARG_COUNT, CHANNELS, HEIGHT, WIDTH, ITEMSIZE = range(6)  # the last four describe what it writes
HEADER = 6
_ALIGNMENT = 8  # of each constant
_HOLDS_TENSORS, _IS_COPY = map(operator.attrgetter, ("holds_tensors", "is_as_fast_as_a_copy"))


class Program:
    """Every instruction that any sample may need. Where the steps hold columns, it has gaps for them.

    Attributes:
        steps: the fused steps.
        window: the part of the source that is read. A leading crop only moves a job's address.
        start, result: the forms of that part, and of the frames that it writes.
        size: about how many values are read and written for a frame, which is a measure of its time.
        kernels: the numbers of all that an interpreter may call for it.
        constants: the bytes of the tensors that the steps hold, in pieces that go end to end.
    """

    def __init__(self, steps: Sequence[Step], start: Form) -> None:
        self.steps = fuse(steps, start, into_resize=True)
        self.window, rest = split_leading_crop(self.steps, start)
        self.start = cropped = self.window.form_after(start)
        self.result = form_after(cropped, rest)
        self.size = cropped.values + self.result.values * self.result.dtype.itemsize // 2
        self.kernels, self.constants = {GATHER_BY_SIZE[start.dtype.itemsize]}, list[np.ndarray]()
        self.is_as_fast_as_a_copy = all(map(_IS_COPY, rest))
        words, flags, lengths = list[Any](), [], []
        for kernel, args, (channels, height, width, dtype), is_active in encode(rest, cropped):
            if is_active is not False:
                if args and type(args[-1]) is tuple:
                    args = (*args[:-1], *args[-1])
                words += (kernel, len(args), channels, height, width, dtype.itemsize, *args)
                flags.append(is_active)
                lengths.append(HEADER + len(args))
                self.kernels.add(GATHER_BY_SIZE[dtype.itemsize] if kernel == CROP else kernel)
        kinds = {*map(type, words), *map(type, flags)}
        if torch.Tensor in kinds:
            words = self._with_offsets(words)
        self._is_fixed = Column not in kinds
        if not self._is_fixed:
            self._flags, self._columns = flags, [word for word in words if type(word) is Column]
            self._lengths, self._gaps = np.array(lengths), np.flatnonzero([not is_known(x) for x in words])
            words = [word if is_known(word) else 0 for word in words]
        self._words = struct.pack(f"{len(words)}d", *words)

    def _with_offsets(self, words: list[Any]) -> list[Any]:
        """Moves the tensors among the words to the constants."""
        offsets = dict.fromkeys(word for word in words if type(word) is torch.Tensor)
        for tensor in offsets:
            offsets[tensor] = sum(map(len, self.constants))
            self.constants.append(tensor.numpy().ravel().view(np.uint8))
            if padding := -tensor.nbytes % _ALIGNMENT:
                self.constants.append(np.zeros(padding, np.uint8))
        return [offsets[word] if type(word) is torch.Tensor else word for word in words]

    def filled(self, table: Table) -> tuple[bytes, Any, Any]:
        """The programs of the table's samples end to end, the word at which each starts, and its length."""
        if self._is_fixed:
            return self._words, 0, len(self._words) // 8
        is_active, drawn = table.matrix(self._flags, np.bool_), table.matrix(self._columns, np.float64)
        lengths = is_active @ self._lengths
        # Frames that share a program also share a resize's weights.
        is_shared = (drawn == drawn[0]).all() and (is_active == is_active[0]).all()
        count = 1 if is_shared else table.count
        words = np.frombuffer(bytearray(self._words * count)).reshape(count, -1)
        words[:, self._gaps] = drawn[:count]
        starts = 0 if is_shared else lengths.cumsum() - lengths
        return words[is_active[:count].repeat(self._lengths, axis=1)].tobytes(), starts, lengths


# A recipe whose draws have few outcomes, as for small images or evaluation, is mostly lowered once.
# Without this, the row `tiny` of `bench.table` takes a sixth longer.
_recent_program = functools.lru_cache(maxsize=1024)(Program)


def prepare(picture: Picture) -> None:
    picture.program = Program(picture.steps, picture.start)


def program_of(picture: Picture) -> Program:
    if picture.program is not None:
        return picture.program
    is_worth_keeping = not any(map(_HOLDS_TENSORS, picture.steps))
    return (_recent_program if is_worth_keeping else Program)(picture.steps, picture.start)
