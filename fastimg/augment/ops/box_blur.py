"""Pillow's Gaussian blur, which is three box blurs across and three down."""

from dataclasses import dataclass

import numpy as np

from fastimg.augment.distribution import Amount
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import i64, u8, u32
from fastimg.augment.kernels.views import View, copy, copy_run
from fastimg.augment.ops.adjustment import Adjustment

MAX_RADIUS = 100
_PASSES = 3
_ONE = 1 << 24


@dataclass(frozen=True)
class BoxBlurs(Adjustment):
    """The amount is the radius of `ImageFilter.GaussianBlur`."""

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        radius = _box_radius(np.float32(min(abs(drawn.amount), MAX_RADIUS)))
        if not radius > 0:
            copy(target, source)
            return True
        height, width, reach = source.height, source.width, int(radius) + 1
        weight = np.uint32(np.float32(_ONE) / (radius * np.float32(2) + np.float32(1)))
        edge = np.uint32((_ONE - (2 * reach - 1) * np.int64(weight)) // 2)  # the two pixels that the box cuts
        work = np.empty(2 * reach + 1 + 2 * (width + reach), np.int64)
        taps = np.int64(work.ctypes.data)
        sums = taps + 8 * (2 * reach + 1)
        lines = sums + 4 * width + reach, sums + 5 * width + 3 * reach
        for channel in range(source.channels):
            first, second = context.scratch, target.address + channel * target.plane
            for y in range(height):
                copy_run(lines[0], source.address + channel * source.plane + y * width, width)
                for number in range(_PASSES):
                    line = lines[number % 2]
                    for tap in range(1, reach + 1):
                        u8(line)[-tap], u8(line)[width - 1 + tap] = u8(line)[0], u8(line)[width - 1]
                    for tap in range(2 * reach + 1):
                        i64(taps)[tap] = line + tap - reach
                    to = first + y * width if number == _PASSES - 1 else lines[1 - number % 2]
                    _box(to, taps, reach, width, weight, edge, sums)
            for _ in range(_PASSES):
                for y in range(height):
                    for tap in range(2 * reach + 1):
                        i64(taps)[tap] = first + min(max(y + tap - reach, 0), height - 1) * width
                    _box(second + y * width, taps, reach, width, weight, edge, sums)
                first, second = second, first
        work[0] = 0  # Numba frees an array after its last mention
        return True


@inlined
def _box_radius(sigma: np.float32) -> np.float32:
    """With which the passes together have this deviation, in Pillow's float32."""
    one, variance = np.float32(1), sigma * sigma / np.float32(_PASSES)
    whole = np.float32(
        np.floor((np.float64(np.float32(np.sqrt(12.0 * np.float64(variance) + 1.0))) - 1.0) / 2.0)
    )
    fraction = (whole + whole + one) * (whole * (whole + one) - np.float32(3) * variance)
    return whole + fraction / (np.float32(6) * (variance - (whole + one) * (whole + one)))


@inlined
def _weighed(inner: int, outer: int, weight: np.uint32, edge: np.uint32) -> np.uint32:
    return np.uint32(np.uint32(inner) * weight + np.uint32(outer) * edge + np.uint32(_ONE // 2)) >> np.uint32(
        24
    )


@part
def _box(
    target: int, taps: int, reach: int, width: int, weight: np.uint32, edge: np.uint32, sums: int
) -> None:
    """One line, from the lines at the addresses in `taps`."""
    to, first, last, middle = u8(target), u8(i64(taps)[0]), u8(i64(taps)[2 * reach]), u8(i64(taps)[reach])
    if reach == 1:  # spelled out, as this and the next are all that the usual radii need
        for x in range(width):
            to[x] = _weighed(middle[x], first[x] + last[x], weight, edge)
    elif reach == 2:
        before, after = u8(i64(taps)[1]), u8(i64(taps)[3])
        for x in range(width):
            to[x] = _weighed(before[x] + middle[x] + after[x], first[x] + last[x], weight, edge)
    else:
        totals = u32(sums)
        for x in range(width):
            totals[x] = 0
        for tap in range(1, 2 * reach):
            line = u8(i64(taps)[tap])
            for x in range(width):
                totals[x] += line[x]
        for x in range(width):
            to[x] = _weighed(totals[x], first[x] + last[x], weight, edge)
