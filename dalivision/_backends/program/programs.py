"""Steps as a program.

A program is a run of float64 words, which hold any size or offset exactly. Each instruction is a header
followed by its kernel's arguments. An interpreter takes a frame through the instructions in turn, and the
last one writes the result. If none does, as after a mere crop, the interpreter copies the frame there.
"""

import functools
import operator
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._base.records import record
from ..._ir.columns import Column
from ..._ir.passes import fuse, split_leading_crop
from ..._ir.picture import Picture
from ..._ir.steps import CROP, GATHER_BY_SIZE, Form, Step, encode, form_after

KERNEL, ARG_COUNT, CHANNELS, HEIGHT, WIDTH, ITEMSIZE = range(6)  # the last four describe what it writes
HEADER = 6
# The window of the source that a program reads, the frames that it writes, and its `size`.
OUTLINE = record(
    "top", "left", "channels", "height", "width", "itemsize",
    "result_channels", "result_height", "result_width", "result_itemsize", "size",
)  # fmt: skip
_ALIGNMENT = 8  # of each constant
_HOLDS_TENSORS, _IS_COPY = map(operator.attrgetter, ("holds_tensors", "is_as_fast_as_a_copy"))


class Program:
    """Every instruction that any sample may need.

    Attributes:
        steps: the fused steps.
        window: the part of the source that is read. A leading crop only moves a job's address.
        start, result: the forms of that part, and of the frames that it writes.
        size: about how many values are read and written for a frame, which is a measure of its time.
        kernels: the numbers of all that an interpreter may call for it.
        constants: the bytes of the tensors that the steps hold, in pieces that go end to end.
        template: an OUTLINE, and then each instruction after a word that says whether a sample needs it.
            If it `has_columns`, it holds the registers of those words.
    """

    def __init__(self, steps: Sequence[Step], start: Form) -> None:
        self.steps = fuse(steps, start, into_resize=True)
        self.window, rest = split_leading_crop(self.steps, start)
        self.start = cropped = self.window.form_after(start)
        self.result = form_after(cropped, rest)
        self.size = cropped.values + self.result.values * self.result.dtype.itemsize // 2
        self.kernels = {GATHER_BY_SIZE[start.dtype.itemsize]}
        self.constants: list[np.ndarray] = []
        self.is_as_fast_as_a_copy = all(map(_IS_COPY, rest))
        window, result = self.window, self.result
        words: list[Any] = [window.top, window.left, *cropped[:3], cropped.dtype.itemsize]
        words += (*result[:3], result.dtype.itemsize, self.size)
        for kernel, args, (channels, height, width, dtype), is_active in encode(rest, cropped):
            if is_active is not False:
                if args and type(args[-1]) is tuple:
                    args = (*args[:-1], *args[-1])
                words += (is_active, kernel, len(args), channels, height, width, dtype.itemsize, *args)
                self.kernels.add(GATHER_BY_SIZE[dtype.itemsize] if kernel == CROP else kernel)
        kinds = set(map(type, words))
        if torch.Tensor in kinds:
            words = self._with_offsets(words)
        self.has_columns = Column in kinds
        if self.has_columns:
            scope = next(word.scope for word in words if type(word) is Column)
            self.template: array[Any] = array("q", map(scope.register_of, words))
        else:
            self.template = array("d", words)

    def _with_offsets(self, words: list[Any]) -> list[Any]:
        """Moves the tensors among the words to the constants."""
        offsets = dict.fromkeys(word for word in words if type(word) is torch.Tensor)
        for tensor in offsets:
            offsets[tensor] = sum(map(len, self.constants))
            self.constants.append(tensor.numpy().ravel().view(np.uint8))
            if padding := -tensor.nbytes % _ALIGNMENT:
                self.constants.append(np.zeros(padding, np.uint8))
        return [offsets[word] if type(word) is torch.Tensor else word for word in words]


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
