"""Erasing a random box, with a colour or with noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Colour, Step, require
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.draws import ATTEMPTS, box_sides, branch, uniform, up_to
from fastimg.augment.kernels.floats import half_bits
from fastimg.augment.kernels.jit import part
from fastimg.augment.kernels.simd import f32, u16
from fastimg.augment.kernels.views import View, fill, window
from fastimg.augment.op import Constants, Op, Outcome, Parameters, Reads, Writes
from fastimg.augment.ops.crop import box_limits


@dataclass(frozen=True)
class RandomErasing(Step):
    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: Colour | str = 0

    def add_to(self, builder: Builder) -> None:
        is_noise = isinstance(self.value, str) and self.value == "random"
        require(not is_noise or builder.dtype != "uint8", "random values need float images")
        colour = builder.pixel(0 if is_noise else self.value, "value")
        with builder.maybe(self.p):
            builder.add(
                Erase(*box_limits(self.scale, self.ratio), colour, is_noise, builder.dtype == "bfloat16")
            )


@dataclass
class Box(Parameters):
    top: int
    left: int
    box_height: int
    box_width: int
    noise_stream: int


@dataclass(frozen=True)
class Erase(Op):
    min_scale: float
    max_scale: float
    min_ratio: float
    max_ratio: float
    colour: Constants
    is_noise: bool
    is_bfloat16: bool

    is_random = True
    moves_pixels = False
    parameters = Box

    def access(self) -> tuple[Reads, Writes]:
        return Reads.ANY, Writes.IN_PLACE

    def plan(self, box: Box, stream: np.uint64) -> int:
        scale, ratio = (self.min_scale, self.max_scale), (self.min_ratio, self.max_ratio)
        for attempt in range(ATTEMPTS):
            box.box_height, box.box_width = box_sides(stream, attempt, box.height * box.width, scale, ratio)
            if box.box_height < box.height and box.box_width < box.width:
                box.top = up_to(stream, 1, box.height - box.box_height)
                box.left = up_to(stream, 2, box.width - box.box_width)
                box.noise_stream = branch(stream, -2)
                return Outcome.PLANNED.value if box.box_height and box.box_width else Outcome.SKIPPED.value
        return Outcome.SKIPPED.value

    def run(self, box: Box, target: View, source: View, context: Context) -> bool:
        erased = window(target, box.top, box.left, box.box_height, box.box_width)
        if self.is_noise:
            _fill_with_noise(erased, np.uint64(box.noise_stream), self.is_bfloat16)
        else:
            fill(erased, self.colour)
        return True


@part
def _fill_with_noise(target: View, stream: np.uint64, is_bfloat16: bool) -> None:
    """Standard normal values."""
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
                    u16(line + x * target.pixel)[0] = half_bits(value, is_bfloat16)
