"""Pillow's Gaussian blur, which is three box blurs across and three down."""

from dataclasses import dataclass

import numpy as np

from fastimg.augment.distribution import Amount
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.lanes import (
    I8,
    I16,
    MAX_LANES,
    U8,
    U16,
    Total,
    Value,
    cases,
    constant,
    interleave,
    load,
    loop,
    multiply_high,
    multiply_pairs,
    narrow,
    store,
    vectorised,
    when,
    where,
    widen,
    widest,
)
from fastimg.augment.kernels.simd import u8
from fastimg.augment.kernels.views import View, copy_run
from fastimg.augment.op import Writes
from fastimg.augment.ops.adjustment import Adjustment

MAX_RADIUS = 100
"""Keeps the sum of a box within 16 bits."""
_PASSES = 3
_ONE = 1 << 24


@dataclass(frozen=True)
class BoxBlurs(Adjustment):
    """The amount is the radius of `ImageFilter.GaussianBlur`."""

    writes = Writes.OVER

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        radius = _box_radius(np.float32(min(abs(drawn.amount), MAX_RADIUS)))
        if not radius > 0:
            if target.address != source.address:
                copy_run(target.address, source.address, source.channels * source.plane)
            return True
        height, width, reach = source.height, source.width, int(radius) + 1
        weight = int(np.float32(_ONE) / (radius * np.float32(2) + np.float32(1)))
        edge = (_ONE - (2 * reach - 1) * weight) // 2  # the two pixels that the box cuts
        if reach == 1 and _may_round_up(weight, edge):
            weight = _ONE - 2 * edge
        # Each pass runs over a whole plane, whose margins repeat its edges. The margins are refilled before each.
        row = width + 2 * reach
        area = row * (height + 2 * reach) + MAX_LANES
        work = np.empty(2 * area, np.uint8)
        first = np.int64(work.ctypes.data) + reach * row + reach
        second, count = first + area, height * row - 2 * reach
        for channel in range(source.channels):
            for y in range(height):
                copy_run(first + y * row, source.address + channel * source.plane + y * width, width)
            for _ in range(_PASSES):
                for tap in range(1, reach + 1):
                    for line in range(first, first + height * row, row):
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
        work[0] = 0  # keeps it alive: Numba frees an array after its last use by name
        return True


@inlined
def _box_radius(sigma: np.float32) -> np.float32:
    """The box radius at which the passes together have this deviation, rounded as in Pillow's float32."""
    one, variance = np.float32(1), sigma * sigma / np.float32(_PASSES)
    whole = np.float32(
        np.floor((np.float64(np.float32(np.sqrt(12.0 * np.float64(variance) + 1.0))) - 1.0) / 2.0)
    )
    fraction = (whole + whole + one) * (whole * (whole + one) - np.float32(3) * variance)
    return whole + fraction / (np.float32(6) * (variance - (whole + one) * (whole + one)))


@part
def _may_round_up(weight: int, edge: int) -> bool:
    """Whether three taps give the same bytes if their weights are made to add up to one, which saves products."""
    lacking, is_near_a_tie = 255 * (_ONE - weight - 2 * edge), False
    for curve in range(-510, 511):
        is_near_a_tie |= (curve * edge + _ONE // 2) & (_ONE - 1) < lacking
    return not is_near_a_tie


@part
def _box(target: int, source: int, step: int, reach: int, count: int, weight: int, edge: int) -> None:
    """One pass, whose taps lie `step` bytes apart. It may go up to a vector past its end."""
    _box_vectors(target, source, step, reach, count, weight, edge)


@vectorised
def _box_vectors(
    target: Value, source: Value, step: Value, reach: Value, count: Value, weight: Value, edge: Value
) -> None:
    def halves(address: Value) -> tuple[Value, Value]:
        pairs = load(address, U16, widest() // 2)
        return pairs & 255, pairs >> 8

    def weighted_sum(inner: Value, outer: Value) -> Value:
        """Bits 16 to 31 of the rounded sum, exactly, from 16-bit products."""
        low = inner * weight
        high = (
            inner * (weight >> 16)
            + outer * (edge >> 16)
            + multiply_high(inner, weight)
            + multiply_high(outer, edge)
        )
        return high + (low + outer * edge < low).to(U16) + 128

    def smoothed(before: Value, middle: Value, after: Value) -> Value:
        """A pixel moves by its share of the curve through it."""
        halves = []
        for sides, own in zip(interleave(before, after), widen(middle, I16), strict=True):
            curve = multiply_pairs(sides, constant([1] * sides.lanes, I8)) - own - own
            # It may wrap around, as only the change's low byte is needed.
            halves.append((curve * (edge + 0x8000 >> 16) + multiply_high(curve, edge) + 128).view(U16) >> 8)
        return middle + narrow(*halves)

    is_simple = (reach == 1) & (weight + 2 * edge == _ONE)
    with when(is_simple):
        for done in loop(0, count, widest()):
            store(
                target + done,
                smoothed(*(load(source + done + tap * step, U8, widest()) for tap in (-1, 0, 1))),
            )
    for known in cases(where(is_simple, 1, where(reach == 2, reach, 0)), (2, 0)):  # a usual reach is unrolled
        for done in loop(0, count, widest()):
            at = source + done
            inner = list(map(Total, halves(at)))
            for tap in range(1, known) if known else loop(1, reach):
                for total, before, after in zip(
                    inner, halves(at - tap * step), halves(at + tap * step), strict=True
                ):
                    total.add(before + after)
            outer = zip(inner, halves(at - reach * step), halves(at + reach * step), strict=True)
            even, odd = (weighted_sum(total.value, before + after) for total, before, after in outer)
            store(target + done, even >> 8 | odd & 0xFF00)
