"""Every kernel that a step can be encoded as, for building them ahead of time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..._ir.steps import Arithmetic
from .native import callbacks, draws, interpreter, jpeg, reading
from .native.kernels import blends, blur, box_blur, convert, hue, layout, mix, pil_warp, resize, tones, warp

Variant = tuple[Callable[..., int], tuple[Any, ...]]  # a kernel, and what it is specialized for

_PIXELS, _FLAGS = (np.uint8, np.float32), (False, True)
_ARITHMETICS = [*itertools.product(_PIXELS, (Arithmetic.V1, Arithmetic.V2)), (np.uint8, Arithmetic.PIL)]
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def every_variant() -> Iterator[Variant]:
    """The slowest to compile come first."""
    yield from _each(
        [resize.resample], [*itertools.product([np.uint8], Arithmetic), (np.float32, Arithmetic.V1)]
    )
    yield from _each([warp.warp], itertools.product(_PIXELS, _FLAGS))
    yield from _each([pil_warp.pil_warp], zip(pil_warp.TAPS.values()))
    yield from _each([layout.gather], zip([*_PIXELS, np.uint16, np.int64]))
    yield from _each([layout.flip, layout.pad, resize.nearest], zip([*_PIXELS, np.int64]))
    by_pixel = [
        blur.blur,
        blends.brightness,
        tones.solarize,
        tones.posterize,
        layout.pick_channels,
        layout.erase,
        mix.mix,
    ]
    yield from _each(by_pixel, zip(_PIXELS))
    yield from _each(
        [blends.gray, blends.saturation, blends.contrast, blends.sharpness, tones.autocontrast], _ARITHMETICS
    )
    yield from _each([hue.hue], _ARITHMETICS[:-1])
    yield from _each([convert.convert], _conversions())
    yield from _each([hue.pil_hue, box_blur.box_blur, tones.equalize, tones.lift], [()])
    yield from _each(
        [interpreter.interpreter, callbacks.operator_setup, callbacks.operator_run, draws.draw_loop], [()]
    )
    yield from _each([jpeg.jpeg_headers, reading.file_reader, reading.file_collector], [()])


def _each(kernels: list[Callable[..., int]], variants: Any) -> Iterator[Variant]:
    return itertools.product(kernels, variants)


def _conversions() -> Iterator[tuple[torch.dtype, torch.dtype, bool, bool]]:
    yield from itertools.product([torch.uint8], _FLOATS, _FLAGS, _FLAGS)
    yield from itertools.product(_FLOATS, _FLOATS, [False], _FLAGS)
    yield from itertools.product([torch.bool], (torch.uint8, torch.float32, torch.int64), [False], [False])
    yield from itertools.product([torch.float32], (torch.uint8, torch.int64), [False], [False])
    yield from (
        (*pair, False, False) for pair in itertools.pairwise((torch.uint8, torch.int64, torch.float32))
    )
