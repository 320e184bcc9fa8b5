"""Brightness, contrast, saturation and sharpness: each blends the image with a duller one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Step, as_range, require
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.formats import Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.colour import blend, luma
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import u8
from fastimg.augment.kernels.views import View, copy, copy_run
from fastimg.augment.ops.adjustment import Adjust, Adjustment
from fastimg.augment.ops.hue import AdjustHue

Jitter = float | Sequence[float] | None


@dataclass(frozen=True)
class ColorJitter(Step):
    brightness: Jitter = None
    contrast: Jitter = None
    saturation: Jitter = None
    hue: Jitter = None

    def add_to(self, builder: Builder) -> None:
        factors = {Brightness: self.brightness, Contrast: self.contrast, Saturation: self.saturation}
        steps: list[Step] = [
            Adjust(op, amount)
            for op, given in factors.items()
            if (amount := _range(given, 1, 0, float("inf")))
        ]
        builder.shuffled(steps + [AdjustHue(amount) for amount in [_range(self.hue, 0, -0.5, 0.5)] if amount])


@dataclass(frozen=True)
class RandomAdjustSharpness(Step):
    sharpness_factor: float
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        require(self.sharpness_factor >= 0, "its factor is negative")
        with builder.maybe(self.p):
            Adjust(Sharpness, Distribution.fixed(self.sharpness_factor)).add_to(builder)


def _range(given: Jitter, centre: float, least: float, most: float) -> Distribution | None:
    if given is None:
        return None
    low, high = as_range(given, lambda reach: (max(centre - reach, least), centre + reach))
    require(least <= low <= high <= most, f"the range {low, high} is not within {least, most}")
    return None if low == high == centre else Distribution.uniform(low, high)


@dataclass(frozen=True)
class Brightness(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        _blend_with_grey(target, source, np.float32(0), drawn.amount, self.backend)
        return True


@dataclass(frozen=True)
class Contrast(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        total, backend, last = 0, self.backend, source.channels - 1
        for y in range(source.height):
            start, line = source.address + y * source.row, np.uint32(0)  # a line's sum fits 32 bits
            red, green, blue = (
                u8(start),
                u8(start + last // 2 * source.plane),
                u8(start + last * source.plane),
            )
            for x in range(source.width):
                line = np.uint32(
                    line + np.uint32(luma(red[x], green[x], blue[x], backend) if last else red[x])
                )
            total += np.int64(line)
        mean = total / (source.height * source.width)
        mean = np.floor(mean + 0.5) if backend == Backend.PILLOW else mean
        _blend_with_grey(target, source, np.float32(mean), drawn.amount, backend)
        return True


@dataclass(frozen=True)
class Saturation(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        if source.channels == 1:
            copy(target, source)
            return True
        count, backend, grey = source.height * source.width, self.backend, u8(context.scratch)
        red, green, blue = u8(source.address), u8(source.address + count), u8(source.address + 2 * count)
        for n in range(count):
            grey[n] = luma(red[n], green[n], blue[n], backend)
        for start in range(0, 3 * count, count):
            _blend_lines(
                target.address + start, source.address + start, context.scratch, count, drawn.amount, backend
            )
        return True


@dataclass(frozen=True)
class Sharpness(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count, width = source.height * source.width, source.width
        for start in range(0, source.channels * count, count):
            copy_run(context.scratch, source.address + start, count)  # the border stays as it is
            for inner in range(width + 1, count - width, width):
                _smooth_line(context.scratch + inner, source.address + start + inner, width)
            to, values = target.address + start, source.address + start
            _blend_lines(to, values, context.scratch, count, drawn.amount, self.backend)
        return True


@part
def _smooth_line(target: int, source: int, width: int) -> None:
    """All but its ends, by Pillow's SMOOTH filter. No thirteenth is a half, so all libraries round it alike."""
    to, above, line, below = u8(target), u8(source - width - 1), u8(source - 1), u8(source + width - 1)
    for x in range(width - 2):
        total = _three(above, x) + _three(line, x) + _three(below, x) + 4 * np.int32(line[x + 1])
        to[x] = np.uint32(np.uint32(np.uint16(total + 6)) * np.uint32(5042)) >> np.uint32(16)  # divides by 13


@inlined
def _three(line: np.ndarray, x: int) -> int:
    return np.int32(line[x]) + np.int32(line[x + 1]) + np.int32(line[x + 2])


@part
def _blend_lines(target: int, source: int, other: int, count: int, amount: float, backend: int) -> None:
    to, values, others, factor, rest = (
        u8(target),
        u8(source),
        u8(other),
        np.float32(amount),
        np.float32(1 - amount),
    )
    if backend == Backend.PILLOW:  # a loop of its own, which then has no branch
        for n in range(count):
            to[n] = blend(values[n], np.float32(others[n]), factor, rest, Backend.PILLOW.value)
        return
    for n in range(count):
        to[n] = blend(values[n], np.float32(others[n]), factor, rest, backend)


@part
def _blend_with_grey(target: View, source: View, grey: np.float32, amount: float, backend: int) -> None:
    values, to, factor, rest = (
        u8(source.address),
        u8(target.address),
        np.float32(amount),
        np.float32(1 - amount),
    )
    for n in range(source.height * source.width * source.channels):
        to[n] = blend(values[n], grey, factor, rest, backend)
