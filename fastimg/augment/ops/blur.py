"""torchvision's Gaussian blur, which is a convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Size, Step, as_range, height_and_width
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.draws import draw_amount
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.lanes import F32, I64, LANES, Total, Value, load, loop, read, store, vectorised
from fastimg.augment.kernels.simd import f32, i64, u8
from fastimg.augment.kernels.views import View, copy_run
from fastimg.augment.op import Constants, Op, Outcome, Reads, Writes, require

_NEGLIGIBLE = 1e-7  # of a weight: as little as float32 rounds away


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
        builder.add(Convolve(sigma.encoded(), down // 2, across // 2), sources=sigma.sources)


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
        height, width = source.height, source.width
        down, across = _weights(drawn.amount, self.reach_down), _weights(drawn.amount, self.reach_across)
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
                        reflected = min(abs(y + tap), 2 * (height - 1) - (y + tap))
                        i64(around)[tap] = sums + (1 + np.uint32(reflected) % np.uint32(ring)) * row
                    _convolve(sums, around, down, width)
                    _write_line(
                        target.address + channel * target.plane + y * target.row, sums, width, source.size
                    )
        work[0] = 0  # keeps it alive: Numba frees an array after its last use by name
        return True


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
