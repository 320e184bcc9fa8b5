"""torchvision's Gaussian blur, which is a convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Size, Step, as_range, height_and_width, require
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.kernels.amounts import draw_amount
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.colour import to_byte
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import f32, multiply_add, u8
from fastimg.augment.kernels.views import View
from fastimg.augment.op import Constants, Op, Outcome, Reads, Writes

_NEGLIGIBLE = 1e-6  # of a weight. Leaving those out moves no value by a hundredth of a level


@dataclass(frozen=True)
class GaussianBlur(Step):
    kernel_size: Size
    sigma: float | Sequence[float] = (0.1, 2.0)

    def add_to(self, builder: Builder) -> None:
        across, down = height_and_width(self.kernel_size)  # torchvision's order is (x, y)
        low, high = as_range(self.sigma, lambda sigma: (sigma, sigma))
        require(across % 2 and down % 2 and low > 0, "its kernel size must be odd, and its sigma positive")
        require(builder.dtype == "uint8", f"its kernel takes uint8, and it gets {builder.dtype} here")
        builder.add(Convolve(Distribution.uniform(low, high).encoded(), down // 2, across // 2))


@dataclass(frozen=True)
class Convolve(Op):
    sigma: Constants
    reach_down: int
    reach_across: int

    is_random = True
    moves_pixels = False
    parameters = Amount
    needs_room = True

    def access(self) -> tuple[Reads, Writes]:
        return Reads.PLANES, Writes.IMAGE

    def plan(self, drawn: Amount, stream: np.uint64) -> int:
        drawn.amount = draw_amount(self.sigma, stream, 0)
        fits = self.reach_down < drawn.height and self.reach_across < drawn.width
        return Outcome.PLANNED.value if fits else Outcome.FAILED.value

    def failure(self, height: int, width: int) -> str:
        return f"half the kernel is as large as the image, which is {height}×{width} there"

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        height, width, margin = source.height, source.width, self.reach_across
        down, across = _weights(drawn.amount, self.reach_down), _weights(drawn.amount, margin)
        lines = np.empty(2 * (width + margin), np.float32)
        start = np.int64(lines.ctypes.data) + 4 * margin
        line, sums = f32(start), f32(start + 4 * (width + margin))
        for channel in range(source.channels):
            plane = source.address + channel * source.plane
            for y in range(height):
                middle, weight = u8(plane + y * width), down[0]
                for x in range(width):
                    line[x] = np.float32(middle[x]) * weight
                for tap in range(1, len(down)):
                    above, below = (
                        u8(plane + abs(y - tap) * width),
                        u8(plane + _reflected(y + tap, height) * width),
                    )
                    weight = down[tap]
                    for x in range(width):
                        line[x] = multiply_add(np.float32(np.int32(above[x] + below[x])), weight, line[x])
                for tap in range(1, margin + 1):
                    line[-tap], line[width - 1 + tap] = line[tap], line[width - 1 - tap]
                weight = across[0]
                for x in range(width):
                    sums[x] = multiply_add(line[x], weight, np.float32(0.5))
                for tap in range(1, len(across)):
                    left, right, weight = f32(start - 4 * tap), f32(start + 4 * tap), across[tap]
                    for x in range(width):
                        sums[x] = multiply_add(left[x] + right[x], weight, sums[x])
                to = u8(target.address + channel * target.plane + y * width)
                for x in range(width):
                    to[x] = to_byte(sums[x])
        lines[0] = 0  # Numba frees an array after its last mention
        return True


@inlined
def _reflected(place: int, length: int) -> int:
    return place if place < length else 2 * (length - 1) - place


@part
def _weights(sigma: float, reach: int) -> np.ndarray:
    """From the middle outwards."""
    weights, total, count = np.empty(reach + 1, np.float32), -1.0, 0
    for tap in range(reach + 1):
        weight = math.exp(-0.5 * (tap / sigma) ** 2)
        if weight < _NEGLIGIBLE:
            break
        weights[tap], total, count = weight, total + 2 * weight, count + 1
    for tap in range(count):
        weights[tap] /= total
    return weights[:count]
