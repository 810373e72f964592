"""The kernel for arithmetic with numbers."""

from ....._ir import steps
from ....._ir.steps import ADD, AT_LEAST, AT_MOST, DIVIDE, MULTIPLY, Operands
from ....._jit.casts import f32
from ..instructions import Body, kernel
from ..memory import Frame, Pixel, Work, flat


@kernel(steps.CALCULATE, is_pointwise=True)
def calculate(pixel: Pixel) -> Body:
    def run(source: Frame, target: Frame, args: Operands, work: Work) -> None:
        count = source.channels
        for channel in range(count):
            values, out, own = flat(source, channel, pixel), flat(target, channel, f32), args.values[channel:]
            factor, divisor, addend = (
                f32(own[MULTIPLY * count]),
                f32(own[DIVIDE * count]),
                f32(own[ADD * count]),
            )
            least, most = f32(own[AT_LEAST * count]), f32(own[AT_MOST * count])
            for i in range(len(out)):
                value = f32(values[i]) * factor / divisor + addend
                value = least if value < least else value
                out[i] = most if value > most else value

    return run
