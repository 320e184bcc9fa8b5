"""Kernels that change values and leave them in place. Both images are dense and of one layout, unless noted."""

import math

import numpy as np

from fastimg.augment import opcodes as ops
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.planner import uniform
from fastimg.augment.kernels.simd import LINE, f32, multiply_add, stream_formula, u8, u16, u32
from fastimg.augment.kernels.views import View
from fastimg.augment.opcodes import PERIOD


@inlined
def _is_planar(view: View) -> bool:
    return view.pixel == view.size


@part
def look_up(target: View, source: View, tables: int) -> None:
    count, step = source.height * source.width, source.pixel
    for channel in range(source.channels):
        values, to = u8(source.address + channel * source.plane), target.address + channel * target.plane
        table = tables + 256 * channel * target.size
        if target.size == 2:
            for n in range(count):
                u16(to)[n * step] = u16(table)[values[n * step]]
        else:
            for n in range(count):
                u32(to)[n * step] = u32(table)[values[n * step]]


@inlined
def _scaled(value: np.float32, high: np.float32, low: np.float32) -> np.float32:
    """Multiplies by a number held as the sum of two, which rounds like the division that it stands for."""
    return multiply_add(value, high, value * low)


@part
def apply_formula(target: View, source: View, terms: int, streams: bool) -> None:
    """`terms` has five lines of PERIOD values, which cycle through the channels: see `Tone.formula`."""
    count, at = source.height * source.width, f32(terms)
    high, low = at[0], at[PERIOD]
    if _is_planar(source):
        for channel in range(source.channels):
            values, to = (
                u8(source.address + channel * source.plane),
                f32(target.address + channel * target.plane),
            )
            mean, gain, gain_low = (
                at[2 * PERIOD + channel],
                at[3 * PERIOD + channel],
                at[4 * PERIOD + channel],
            )
            start, line = source.address + channel * source.plane, target.address + channel * target.plane
            first = min(-line % LINE // 4, count) if streams else count
            stop = count - (count - first) % (LINE // 4)
            for n in range(first):
                to[n] = _scaled(_scaled(np.float32(values[n]), high, low) - mean, gain, gain_low)
            for n in range(first, stop, LINE // 4):
                stream_formula(line + 4 * n, start + n, (high, low, mean, gain, gain_low))
            for n in range(stop, count):
                to[n] = _scaled(_scaled(np.float32(values[n]), high, low) - mean, gain, gain_low)
        return
    count *= source.channels
    for done in range(0, count, PERIOD):
        values, to = u8(source.address + done), f32(target.address + 4 * done)
        for n in range(min(PERIOD, count - done)):
            centred = _scaled(np.float32(values[n]), high, low) - at[2 * PERIOD + n]
            to[n] = _scaled(centred, at[3 * PERIOD + n], at[4 * PERIOD + n])


@part
def normalize(target: View, source: View, terms: int) -> None:
    """`terms` has a line of PERIOD means and one of deviations, which cycle through the channels."""
    count, at = source.height * source.width, f32(terms)
    if _is_planar(source):
        for channel in range(source.channels):
            values, to = (
                f32(source.address + channel * source.plane),
                f32(target.address + channel * target.plane),
            )
            mean, deviation = at[channel], at[PERIOD + channel]
            for n in range(count):
                to[n] = (values[n] - mean) / deviation
        return
    count *= source.channels
    for done in range(0, count, PERIOD):
        values, to = f32(source.address + 4 * done), f32(target.address + 4 * done)
        for n in range(min(PERIOD, count - done)):
            to[n] = (values[n] - at[n]) / at[PERIOD + n]


@inlined
def _half_bits(value: np.float32, kind: int) -> int:
    """The nearest float16 or bfloat16, as bits: Numba has neither type."""
    bits = int(np.float32(value).view(np.uint32))
    sign, size = (bits >> 16) & 0x8000, bits & 0x7FFFFFFF
    if size > 0x7F800000:
        return 0x7FFF
    if kind == ops.TO_BFLOAT16:
        return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    if size < 0x38800000:  # subnormal in float16: adding a half leaves its bits at the bottom
        return sign | (int(np.float32(abs(value) + np.float32(0.5)).view(np.uint32)) - 0x3F000000)
    return sign | min((size - 0x38000000 + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)


@part
def narrow(target: View, source: View, kind: int) -> None:
    count, values = source.height * source.width * source.channels, f32(source.address)
    if kind == ops.TO_UINT8:
        for n in range(count):
            u8(target.address)[n] = np.uint8(np.rint(min(max(values[n], np.float32(0)), np.float32(255))))
    else:
        for n in range(count):
            u16(target.address)[n] = _half_bits(values[n], kind)


@inlined
def _torch_grey(red: np.float32, green: np.float32, blue: np.float32, style: int) -> np.float32:
    first = np.float32(0.2989) * red
    if style == ops.TORCH_V1:
        return first + np.float32(0.587) * green + np.float32(0.114) * blue
    return multiply_add(np.float32(0.114), blue, multiply_add(np.float32(0.587), green, first))


@part
def grey(target: View, source: View, style: int) -> None:
    """`source` has at least three channels. `target` has one, and the same layout is not needed."""
    count, step = source.height * source.width, source.pixel // source.size
    first, second, third = source.address, source.address + source.plane, source.address + 2 * source.plane
    if source.size == 4:
        for n in range(count):
            f32(target.address)[n] = _torch_grey(
                f32(first)[n * step], f32(second)[n * step], f32(third)[n * step], style
            )
        return
    red, green, blue, to = u8(first), u8(second), u8(third), u8(target.address)
    if style == ops.PILLOW:
        for n in range(count):
            at = n * step
            to[n] = (
                np.int32(red[at]) * 19595 + np.int32(green[at]) * 38470 + np.int32(blue[at]) * 7471 + 0x8000
            ) >> 16
    else:
        for n in range(count):
            at = n * step
            to[n] = np.uint8(
                _torch_grey(np.float32(red[at]), np.float32(green[at]), np.float32(blue[at]), style)
            )


@part
def fill_with_noise(target: View, stream: np.uint64, kind: int) -> None:
    """Standard normal values. `target` may have any strides."""
    draw = 0
    for channel in range(target.channels):
        for y in range(target.height):
            line, spare = target.address + channel * target.plane + y * target.row, np.float32(0)
            for x in range(target.width):
                value = spare
                if x % 2 == 0:  # Marsaglia's polar method gives two at a time
                    a, b, square = 0.0, 0.0, 0.0
                    while not 0.0 < square < 1.0:
                        a, b = 2.0 * uniform(stream, draw) - 1.0, 2.0 * uniform(stream, draw + 1) - 1.0
                        square, draw = a * a + b * b, draw + 2
                    factor = math.sqrt(-2.0 * math.log(square) / square)
                    value, spare = np.float32(a * factor), np.float32(b * factor)
                if target.size == 4:
                    f32(line + x * target.pixel)[0] = value
                else:
                    u16(line + x * target.pixel)[0] = _half_bits(value, kind)
