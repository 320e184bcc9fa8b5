"""Pillow's Gaussian blur, which is three box blurs across and three down."""

from dataclasses import dataclass

import numpy as np

from fastimg.augment.distribution import Amount
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import LANES, box_lanes, u8
from fastimg.augment.kernels.views import View, copy, copy_run
from fastimg.augment.ops.adjustment import Adjustment

MAX_RADIUS = 100
"""Keeps the sum of a box within 16 bits."""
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
        weight = int(np.float32(_ONE) / (radius * np.float32(2) + np.float32(1)))
        edge = (_ONE - (2 * reach - 1) * weight) // 2  # the two pixels that the box cuts
        # Each pass runs over a whole plane, whose margins repeat its edges. What it makes of those is overwritten.
        row = width + 2 * reach
        area = row * (height + 2 * reach) + LANES
        work = np.empty(2 * area, np.uint8)
        first = np.int64(work.ctypes.data) + reach * row + reach
        second, count = first + area, height * row - 2 * reach
        for channel in range(source.channels):
            for y in range(height):
                copy_run(first + y * row, source.address + channel * source.plane + y * width, width)
            for _ in range(_PASSES):
                for line in range(first, first + height * row, row):
                    for tap in range(1, reach + 1):
                        u8(line)[-tap], u8(line)[width - 1 + tap] = u8(line)[0], u8(line)[width - 1]
                _box(second, first, 1, reach, count, weight, edge)
                first, second = second, first
            for _ in range(_PASSES):
                for tap in range(1, reach + 1):
                    copy_run(first - tap * row, first, width)
                    copy_run(first + (height - 1 + tap) * row, first + (height - 1) * row, width)
                _box(second, first, row, reach, count, weight, edge)
                first, second = second, first
            for y in range(height):
                copy_run(target.address + channel * target.plane + y * width, first + y * row, width)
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


@part
def _box(target: int, source: int, step: int, reach: int, count: int, weight: int, edge: int) -> None:
    """One pass, whose taps lie `step` bytes apart. It may go up to a vector past its end."""
    for done in range(0, count, LANES):
        if reach == 1:  # spelled out, so that the usual radii are unrolled
            box_lanes(target + done, source + done, step, 1, weight, edge)
        elif reach == 2:
            box_lanes(target + done, source + done, step, 2, weight, edge)
        else:
            box_lanes(target + done, source + done, step, reach, weight, edge)
