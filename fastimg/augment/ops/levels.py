"""Ops that map each of the 256 levels to another: solarize, posterize, invert, autocontrast and equalize."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np

from fastimg.augment.builder import Builder, Step, require
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.formats import Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.colour import to_byte
from fastimg.augment.kernels.jit import inlined
from fastimg.augment.kernels.simd import u8
from fastimg.augment.kernels.views import View, copy_run
from fastimg.augment.ops.adjustment import Adjust, Adjustment


@dataclass(frozen=True)
class RandomSolarize(Step):
    threshold: float
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        fits = builder.backend is Backend.PILLOW or 0 <= self.threshold <= 255
        require(fits, "its threshold is outside 0 to 255")
        with builder.maybe(self.p):
            Adjust(Solarize, Distribution.fixed(self.threshold)).add_to(builder)


@dataclass(frozen=True)
class RandomPosterize(Step):
    bits: int
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        require(isinstance(self.bits, Integral) and 1 <= self.bits <= 8, "its bits are not from 1 to 8")
        with builder.maybe(self.p):
            Adjust(Posterize, Distribution.fixed(self.bits)).add_to(builder)


@dataclass(frozen=True)
class RandomInvert(Step):
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        with builder.maybe(self.p):
            Adjust(Solarize).add_to(builder)  # from level 0


@dataclass(frozen=True)
class RandomAutocontrast(Step):
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        with builder.maybe(self.p):
            Adjust(Autocontrast).add_to(builder)


@dataclass(frozen=True)
class RandomEqualize(Step):
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        with builder.maybe(self.p):
            Adjust(Equalize).add_to(builder)


@inlined
def _count(image: View) -> int:
    return image.height * image.width * image.channels


@dataclass(frozen=True)
class Solarize(Adjustment):
    """Inverts the levels from the amount up."""

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        values, to, first = (
            u8(source.address),
            u8(target.address),
            np.int16(min(max(np.ceil(drawn.amount), 0), 256)),
        )
        for n in range(_count(source)):
            to[n] = values[n] if np.int16(values[n]) < first else np.uint8(255 - values[n])
        return True


@dataclass(frozen=True)
class SolarizeAdd(Adjustment):
    """Adds the amount to the lower half of the levels."""

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        values, to, gain = u8(source.address), u8(target.address), np.uint8(min(max(drawn.amount, 0), 128))
        for n in range(_count(source)):
            to[n] = np.uint8(values[n] + gain) if values[n] < 128 else values[n]
        return True


@dataclass(frozen=True)
class Posterize(Adjustment):
    """Keeps that many bits."""

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        values, to, mask = (
            u8(source.address),
            u8(target.address),
            np.uint8(0xFF00 >> min(max(int(drawn.amount), 0), 8)),
        )
        for n in range(_count(source)):
            to[n] = values[n] & mask
        return True


@dataclass(frozen=True)
class Autocontrast(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count = source.height * source.width
        for channel in range(source.channels):
            start, end = source.address + channel * count, target.address + channel * count
            values, to, low, high = u8(start), u8(end), np.uint8(255), np.uint8(0)
            for n in range(count):
                low, high = min(low, values[n]), max(high, values[n])
            lowest, spread = np.float32(low), np.float32(high) - np.float32(low)
            if not spread:
                copy_run(end, start, count)
            elif self.backend == Backend.PILLOW:
                scale = 255.0 / np.float64(spread)
                offset = -np.float64(lowest) * scale
                for n in range(count):
                    to[n] = np.int32(np.float64(values[n]) * scale + offset)
            elif self.backend == Backend.TORCH_V1:
                gain = np.float32(1) / spread * np.float32(255)
                for n in range(count):
                    to[n] = to_byte((np.float32(values[n]) - lowest) * gain)
            else:
                step = spread * np.float32(1 / 255)
                for n in range(count):
                    to[n] = to_byte((np.float32(values[n]) - lowest) / step)
        return True


@dataclass(frozen=True)
class Equalize(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count, counts, table = source.height * source.width, np.empty(512, np.int64), np.empty(256, np.uint8)
        for channel in range(source.channels):
            start, end = source.address + channel * count, target.address + channel * count
            values, to = u8(start), u8(end)
            for level in range(512):
                counts[level] = 0
            for n in range(
                count
            ):  # in two halves, as neighbours are alike and would wait for each other's count
                counts[values[n] + (n & 1) * 256] += 1
            highest = 255
            while not counts[highest] + counts[highest + 256]:
                highest -= 1
            step = (count - counts[highest] - counts[highest + 256]) // 255
            if not step:
                copy_run(end, start, count)
                continue
            below, share = step // 2, 1 / step
            for level in range(256):
                table[level] = min(int((below + 0.5) * share), 255)
                below += counts[level] + counts[level + 256]
            for n in range(count):
                to[n] = table[values[n]]
        return True
