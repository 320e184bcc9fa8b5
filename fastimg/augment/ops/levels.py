"""Ops that map each of the 256 levels to another: solarize, posterize, invert, autocontrast and equalize."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np

from fastimg.augment.builder import Builder, Step
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.formats import MAX_SIDE, Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.colour import equalize, to_byte
from fastimg.augment.kernels.jit import inlined
from fastimg.augment.kernels.simd import u8
from fastimg.augment.kernels.views import View, copy_run
from fastimg.augment.op import require
from fastimg.augment.ops import float_adjustments as floats
from fastimg.augment.ops.adjustment import Adjust, Adjustment, add_by_chance


@dataclass(frozen=True)
class RandomSolarize(Step):
    """Inverts the bright values in some of the images.

    Args:
        threshold: Values from this one up are inverted. It is out of 255 for uint8, and out of 1 for floats.
        p: The probability that an image is changed.

    Example:
        step = augment.RandomSolarize(128, p=0.2)
    """

    threshold: float
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        most = 255 if builder.dtype == "uint8" else 1
        require(
            builder.backend is Backend.PILLOW or 0 <= self.threshold <= most,
            f"its threshold is outside 0 to {most}",
        )
        add_by_chance(builder, self.p, Adjust(Solarize, Distribution.fixed(self.threshold)))


@dataclass(frozen=True)
class RandomPosterize(Step):
    """Keeps only the highest bits of each value in some of the images.

    Args:
        bits: How many bits are kept, from 1 to 8.
        p: The probability that an image is changed.

    Example:
        step = augment.RandomPosterize(4)
    """

    bits: int
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        require(isinstance(self.bits, Integral) and 1 <= self.bits <= 8, "its bits are not from 1 to 8")
        add_by_chance(builder, self.p, Adjust(Posterize, Distribution.fixed(self.bits)))


@dataclass(frozen=True)
class RandomInvert(Step):
    """Inverts some of the images: `255 - value` for uint8, and `1 - value` for floats.

    Args:
        p: The probability that an image is changed.

    Example:
        step = augment.RandomInvert(p=0.1)
    """

    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        add_by_chance(builder, self.p, INVERT)


@dataclass(frozen=True)
class RandomAutocontrast(Step):
    """Stretches each channel to the full range of values in some of the images.

    Args:
        p: The probability that an image is changed.

    Example:
        step = augment.RandomAutocontrast(p=0.3)
    """

    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        add_by_chance(builder, self.p, Adjust(Autocontrast))


@dataclass(frozen=True)
class RandomEqualize(Step):
    """Equalizes each channel's histogram in some of the images.

    Args:
        p: The probability that an image is changed.

    Example:
        step = augment.RandomEqualize(p=0.3)
    """

    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        add_by_chance(builder, self.p, Adjust(Equalize))


@inlined
def _count(image: View) -> int:
    return image.height * image.width * image.channels


@dataclass(frozen=True)
class Solarize(Adjustment):
    """Inverts the levels from the amount up."""

    for_floats = floats.FloatSolarize
    matches_torch = True

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        threshold = drawn.amount if self.backend == Backend.PILLOW else np.float64(np.float32(drawn.amount))
        values, to, first = (
            u8(source.address),
            u8(target.address),
            np.int16(min(max(np.ceil(threshold), 0), 256)),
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

    for_floats = floats.FloatPosterize
    matches_torch = True
    v1_takes_floats = False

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
    for_floats = floats.FloatAutocontrast
    matches_torch = True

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
    for_floats = floats.FloatEqualize
    matches_torch = True
    v1_takes_floats = False

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count = source.height * source.width
        for start in range(0, source.channels * count, count):
            equalize(target.address + start, source.address + start, count)
        return True


INVERT = Adjust(Solarize, Distribution.fixed(-MAX_SIDE))
"""The threshold is far below 0, because normalised floats can be negative."""
