"""The kernel that changes the dtype and normalizes, in one pass."""

from typing import Any

import numpy as np
import torch

from ....._ir import steps
from ....._ir.steps import Rounding, Scaling
from ....._jit.casts import f32, i32, i64, u16, u32
from ....._jit.compiler import helper
from ..instructions import Body, kernel
from ..memory import Frame, Work, flat

_NEAREST, _DOWN = Rounding.NEAREST.value, Rounding.DOWN.value


@helper
def _same(value: float) -> float:
    return value


@helper
def _truncated(value: float) -> int:
    """Truncates to an integer, which wraps around in a narrower dtype as torch's cast does."""
    return i32(value if abs(value) < f32(2**31) else f32(0))


@helper
def _to_whole(value: float) -> int:
    return i64(value)


@helper
def _to_bfloat16(value: float) -> int:
    bits = f32(value).view(u32)
    rounded = u32(bits + u32(0x7FFF) + ((bits >> u32(16)) & u32(1))) >> u32(16)
    return u16(rounded if value == value else u32(0x7FC0))


@helper
def _from_bfloat16(bits: int) -> float:
    return u32(u32(bits) << u32(16)).view(f32)


@helper
def _to_float16(value: float) -> int:
    bits, size = f32(abs(value)).view(u32), abs(value)
    # Adding 0.5 leaves a subnormal's rounded mantissa in the low bits.
    subnormal = u32(f32(size + f32(0.5)).view(u32) - u32(0x3F000000))
    normal = u32(bits - u32(112 << 23) + u32(0xFFF) + ((bits >> u32(13)) & u32(1))) >> u32(13)
    finite = subnormal if size < f32(2**-14) else u32(normal)
    overflow = u32(0x7C00) if size == size else u32(0x7E00)
    sign = (f32(value).view(u32) >> u32(16)) & u32(0x8000)
    return u16(sign | (finite if size < f32(65536) else overflow))


@helper
def _from_float16(bits: int) -> float:
    shifted = u32((u32(bits) & u32(0x7FFF)) << u32(13))
    finite = shifted.view(f32) * f32(2.0**112)
    size = finite if shifted < u32(0x7C00 << 13) else u32(shifted | u32(0x7F800000)).view(f32)
    return -size if bits & 0x8000 else size


# For each dtype: how it is stored, what it is computed in, and the ways between the two.
# Only masks are bool or int64.
_DTYPES: dict[torch.dtype, tuple[Any, Any, Any, Any]] = {
    torch.uint8: (np.uint8, f32, _same, _truncated),
    torch.uint16: (np.uint16, f32, _same, _truncated),
    torch.int16: (np.int16, f32, _same, _truncated),
    torch.bool: (np.uint8, f32, _same, _same),
    torch.int64: (np.int64, f32, _same, _to_whole),
    torch.float32: (f32, f32, _same, _same),
    torch.float64: (np.float64, np.float64, _same, _same),
    torch.float16: (np.uint16, f32, _from_float16, _to_float16),
    torch.bfloat16: (np.uint16, f32, _from_bfloat16, _to_bfloat16),
}


@kernel(steps.CONVERT, is_pointwise=True)
def convert(source_dtype: torch.dtype, target_dtype: torch.dtype, divides: bool, normalizes: bool) -> Body:
    """Rounds to the target's dtype after each operation, so that fusing changes no bit."""
    source_pixel, _, read, _ = _DTYPES[source_dtype]
    target_pixel, real, reread, write = _DTYPES[target_dtype]
    rounds = source_dtype.is_floating_point and write is _truncated

    def run(source: Frame, target: Frame, args: Scaling, work: Work) -> None:
        scale, rounding = real(args.scale), args.rounding
        for channel in range(source.channels):
            values, out = flat(source, channel, source_pixel), flat(target, channel, target_pixel)
            mean = std = real(0)
            if normalizes:
                mean = real(reread(write(real(args.statistics[channel]))))
                std = real(reread(write(real(args.statistics[source.channels + channel]))))
            for i in range(len(out)):
                value = real(read(values[i]))
                value = value / scale if divides else value * scale
                if rounds:
                    value = np.rint(value) if rounding == _NEAREST else value
                    value = np.floor(value) if rounding == _DOWN else value
                result = write(value)
                if normalizes:
                    result = write(reread(write(reread(result) - mean)) / std)
                out[i] = result

    return run
