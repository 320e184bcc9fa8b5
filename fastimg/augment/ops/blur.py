"""Gaussian blur, as torchvision and as Pillow compute it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastimg.augment.builder import Builder, Size, Step, as_range, height_and_width
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.draws import draw_amount, rng_at, slots
from fastimg.augment.kernels.jit import inlined, part, rounds_as_torch
from fastimg.augment.kernels.lanes import (
    F32,
    I8,
    I16,
    I64,
    LANES,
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
    read,
    store,
    vectorised,
    when,
    where,
    widen,
    widest,
)
from fastimg.augment.kernels.simd import f32, i64, multiply_add, u8
from fastimg.augment.kernels.views import View, copy_run, plane_of
from fastimg.augment.op import Constants, Op, Outcome, Parameters, Reads, Writes, require
from fastimg.augment.ops.adjustment import NO_AMOUNT, Adjustment
from fastimg.augment.plan import NOISE_BYTES

# ---- torchvision's blur: a convolution ----


_NEGLIGIBLE = 1e-7  # of a weight: as little as float32 rounds away
_UNFELT = 1e-18  # the product of two smaller weights is a denormal number, which is slow
# In levels for each tap along a side: ten times the rounding error that torch's sum usually gathers.
_DRIFT = 4e-5
_MAX_EXACT_SIDE = 63
_SCANNED = 64


@dataclass(frozen=True)
class GaussianBlur(Step):
    """Blurs with a Gaussian kernel. The image is reflected at its edges.

    Args:
        kernel_size: The kernel's width and height, in that order, or one number for both. They must be odd.
        sigma: The range of the standard deviation in pixels as `(min, max)`, or one fixed value.

    Example:
        step = augment.GaussianBlur(5, sigma=(0.1, 1.0))
    """

    kernel_size: Size
    sigma: float | Sequence[float] = (0.1, 2.0)

    def add_to(self, builder: Builder) -> None:
        across, down = height_and_width(self.kernel_size)  # torchvision's order is (x, y)
        low, high = as_range(self.sigma, lambda sigma: (sigma, sigma))
        require(across % 2 and down % 2 and low > 0, "its kernel size must be odd, and its sigma positive")
        require(builder.dtype in ("uint8", "float32"), f"no kernel blurs {builder.dtype}")
        sigma = Distribution.uniform(low, high)
        builder.add(Convolve(sigma.encoded(), down // 2, across // 2), rng_mask=sigma.rng_mask)


@dataclass(frozen=True)
class Convolve(Op):
    sigma: Constants
    reach_down: int
    reach_across: int

    moves_pixels = False
    parameters = Amount

    def is_exact(self) -> bool:
        return False

    def access(self) -> tuple[Reads, Writes]:
        return Reads.PLANES, Writes.IMAGE

    def plan(self, drawn: Amount, rng: int) -> int:
        drawn.amount = draw_amount(self.sigma, rng, 1.0)
        fits = self.reach_down < drawn.height and self.reach_across < drawn.width
        return Outcome.PLANNED.value if fits else Outcome.FAILED.value

    def failure(self, height: int, width: int) -> str:
        return f"half the kernel is as large as the image, which is {height}×{width} there"

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        down, across = _weights(drawn.amount, self.reach_down), _weights(drawn.amount, self.reach_across)
        _blur(target, source, down, across, Kernel(0, 0, 0, 0))
        return True


@dataclass(frozen=True)
class RuntimeBlur(Step):
    """For one call to torchvision. The first two slots have the addresses of its float32 weights, across and down."""

    width: int
    height: int

    def add_to(self, builder: Builder) -> None:
        require(
            rounds_as_torch() and max(self.width, self.height) <= _MAX_EXACT_SIDE, "its rounding isn't known"
        )
        builder.noises += 1  # for room to keep the weights in
        builder.add(ExactConvolve(NO_AMOUNT.encoded(), self.height // 2, self.width // 2))


@dataclass
class Weights(Parameters):
    address: int


@dataclass(frozen=True)
class ExactConvolve(Convolve):
    """Bytes, to the bit. torch's `exp` can't be copied, so only torch can work out the weights."""

    parameters = Weights  # type: ignore[assignment]

    def is_exact(self) -> bool:
        return True

    def plan(self, kept: Weights, rng: int) -> int:  # type: ignore[override]
        kept.address, across = rng_at(rng).noise, 8 * self.reach_across + 4
        rng_at(rng).noise += NOISE_BYTES
        copy_run(kept.address, int(slots(rng)[0]), across)
        copy_run(kept.address + across, int(slots(rng)[1]), 8 * self.reach_down + 4)
        fits = self.reach_down < kept.height and self.reach_across < kept.width
        return Outcome.PLANNED.value if fits else Outcome.FAILED.value

    def run(self, kept: Weights, target: View, source: View, context: Context) -> bool:  # type: ignore[override]
        across, down = (
            kept.address + 4 * self.reach_across,
            kept.address + 8 * self.reach_across + 4 + 4 * self.reach_down,
        )
        reaches = _reach(down, self.reach_down, _UNFELT), _reach(across, self.reach_across, _UNFELT)
        _blur(
            target, source, _half(down, reaches[0]), _half(across, reaches[1]), Kernel(down, across, *reaches)
        )
        return True


class Kernel(NamedTuple):
    """The addresses of the middle weights, which are 0 if it needn't be exact, and how far they reach."""

    down: int
    across: int
    reach_down: int
    reach_across: int


@part
def _reach(middle: int, reach: int, least: float) -> int:
    while reach and not f32(middle)[reach] >= least:
        reach -= 1
    return reach


@part
def _half(middle: int, reach: int) -> np.ndarray:
    weights = np.empty(_reach(middle, reach, _NEGLIGIBLE / 100) + 1, np.float32)
    copy_run(np.int64(weights.ctypes.data), middle, 4 * len(weights))
    return weights


@inlined
def _reflected(place: int, length: int) -> int:
    return min(abs(place), 2 * (length - 1) - place)


@part
def _settle_ties(target: int, sums: int, plane: View, y: int, kernel: Kernel, doubt: np.float32) -> None:
    """Where a row's sum is within `doubt` of half a level, adds up the whole square again in torch's order."""
    values, half = f32(sums), np.float32(0.5)
    for start in range(0, plane.width, _SCANNED):
        stop, has_tie = min(start + _SCANNED, plane.width), False
        for x in range(start, stop):
            has_tie |= abs(values[x] - np.floor(values[x]) - half) < doubt
        for x in range(start, stop if has_tie else 0):
            if abs(values[x] - np.floor(values[x]) - half) < doubt:
                total = np.float32(0)
                for down in range(-kernel.reach_down, kernel.reach_down + 1):
                    line = u8(plane.address + _reflected(y + down, plane.height) * plane.row)
                    for across in range(-kernel.reach_across, kernel.reach_across + 1):
                        weight = f32(kernel.down)[down] * f32(kernel.across)[across]
                        total = multiply_add(
                            np.float32(line[_reflected(x + across, plane.width)]), weight, total
                        )
                u8(target)[x] = np.int32(np.rint(total))


@part
def _blur(target: View, source: View, down: np.ndarray, across: np.ndarray, exact: Kernel) -> None:
    height, width, doubt = source.height, source.width, np.float32(_DRIFT * (len(down) + len(across) + 1))
    reach, margin, row = len(down) - 1, len(across) - 1, 4 * (width + 2 * len(across) + LANES)
    # Rows are blurred across into a ring, which holds those that the blur down needs next.
    ring = 2 * reach + 1
    work = np.empty((ring + 2) * row + 8 * (ring + 2 * margin + 1), np.uint8)
    line, sums = np.int64(work.ctypes.data) + 4 * margin, np.int64(work.ctypes.data) + row
    beside = sums + (ring + 1) * row + 8 * margin
    around = beside + 8 * (margin + 1 + reach)
    for tap in range(-margin, margin + 1):
        i64(beside)[tap] = line + 4 * tap
    for channel in range(source.channels):
        for y in range(-reach, height):
            if y + reach < height:
                _read_line(
                    line,
                    source.address + channel * source.plane + (y + reach) * source.row,
                    width,
                    source.size,
                )
                for tap in range(1, margin + 1):
                    f32(line)[-tap], f32(line)[width - 1 + tap] = (
                        f32(line)[tap],
                        f32(line)[width - 1 - tap],
                    )
                _convolve(sums + (1 + (y + reach) % ring) * row, beside, across, width)
            if y >= 0:
                for tap in range(-reach, reach + 1):
                    reflected = _reflected(y + tap, height)
                    i64(around)[tap] = sums + (1 + np.uint32(reflected) % np.uint32(ring)) * row
                _convolve(sums, around, down, width)
                to = target.address + channel * target.plane + y * target.row
                _write_line(to, sums, width, source.size)
                if exact.down:
                    _settle_ties(to, sums, plane_of(source, channel), y, exact, doubt)
    work[0] = 0  # keeps it alive: Numba frees an array after its last use by name


@part
def _read_line(target: int, source: int, width: int, size: int) -> None:
    if size == 4:
        copy_run(target, source, 4 * width)
        return
    to, values = f32(target), u8(source)
    for x in range(width):
        to[x] = np.float32(values[x])


@part
def _write_line(target: int, source: int, width: int, size: int) -> None:
    if size == 4:
        copy_run(target, source, 4 * width)
        return
    to, values = u8(target), f32(source)
    for x in range(width):
        to[x] = np.int32(values[x] + np.float32(0.5))


@inlined
def _convolve(target: int, lines: int, weights: np.ndarray, width: int) -> None:
    _sum_lines(target, lines, np.int64(weights.ctypes.data), len(weights), width)


@vectorised
def _sum_lines(target: Value, lines: Value, weights: Value, taps: Value, width: Value) -> None:
    """`lines` points to the middle one's address, among those of the others. It may go LANES floats past the end."""
    for at in loop(0, 4 * width, 4 * LANES):
        total = Total(load(read(lines, I64) + at, F32, LANES) * read(weights, F32))
        for tap in loop(1, taps):
            before, after = (load(read(lines + side * tap, I64) + at, F32, LANES) for side in (-8, 8))
            total.add((before + after) * read(weights + 4 * tap, F32))
        store(target + at, total.value)


@part
def _weights(sigma: float, reach: int) -> np.ndarray:
    """Half of the Gaussian kernel, from the middle outwards."""
    weights, total, count = np.empty(reach + 1, np.float32), -1.0, 0
    for tap in range(reach + 1):
        weight = math.exp(-0.5 * (tap / sigma) ** 2)
        if weight < _NEGLIGIBLE:
            break
        weights[tap], total, count = weight, total + 2 * weight, count + 1
    for tap in range(count):
        weights[tap] /= total
    return weights[:count]


# ---- Pillow's blur: three box blurs across and three down ----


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
