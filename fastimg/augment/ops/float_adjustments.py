"""The colour ops on float32 tensors, whose values torchvision takes to lie between 0 and 1."""

from dataclasses import dataclass

import numpy as np

from fastimg.augment.distribution import Amount
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.colour import equalize, map_vectors, planes, shift_hue, write_float_lumas
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.lanes import F32, U8, Value, vectorised
from fastimg.augment.kernels.simd import f32, u8
from fastimg.augment.kernels.views import View, copy, copy_run
from fastimg.augment.ops.adjustment import Adjustment

_ZERO, _ONE = np.float32(0), np.float32(1)


@inlined
def _clipped(value: np.float32) -> np.float32:
    return _ZERO if value < _ZERO else _ONE if value > _ONE else value


@inlined
def _pixels(image: View) -> int:
    return image.height * image.width


@part
def _blend_with_level(target: View, source: View, level: float, amount: float) -> None:
    values, to, factor, rest = (
        f32(source.address),
        f32(target.address),
        np.float32(amount),
        np.float32(level * (1 - amount)),
    )
    for n in range(_pixels(source) * source.channels):
        to[n] = _clipped(values[n] * factor + rest)


@part
def _blend_planes(target: int, source: int, other: int, count: int, amount: float) -> None:
    values, others, to, factor, rest = (
        f32(source),
        f32(other),
        f32(target),
        np.float32(amount),
        np.float32(1 - amount),
    )
    for n in range(count):
        to[n] = _clipped(values[n] * factor + others[n] * rest)


@dataclass(frozen=True)
class FloatBrightness(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        _blend_with_level(target, source, 0.0, drawn.amount)
        return True


@dataclass(frozen=True)
class FloatContrast(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        greys, sums = source.address, f32(target.address)
        if source.channels > 1:
            write_float_lumas(context.scratch, source.address, _pixels(source), self.backend)
            greys = context.scratch
        for y in range(source.height):  # down the columns, which fits vector lanes
            line = f32(greys + y * source.row)
            for x in range(source.width):
                sums[x] = sums[x] + line[x] if y else line[x]
        total = 0.0
        for x in range(source.width):
            total += sums[x]
        _blend_with_level(target, source, total / _pixels(source), drawn.amount)
        return True


@dataclass(frozen=True)
class FloatSaturation(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        if source.channels == 1:
            copy(target, source)
            return True
        write_float_lumas(context.scratch, source.address, _pixels(source), self.backend)
        for start in range(0, 3 * source.plane, source.plane):
            _blend_planes(
                target.address + start, source.address + start, context.scratch, _pixels(source), drawn.amount
            )
        return True


@dataclass(frozen=True)
class FloatSharpness(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        row, smooth = source.row, context.scratch
        if source.height <= 2 or source.width <= 2:
            copy(target, source)
            return True
        for start in range(0, source.channels * source.plane, source.plane):
            copy_run(smooth, source.address + start, source.plane)  # the border stays as it is
            for y in range(1, source.height - 1):
                at = source.address + start + y * row
                to, above, line, below = f32(smooth + y * row + 4), f32(at - row), f32(at), f32(at + row)
                for x in range(source.width - 2):
                    total = (
                        _sum_of_three(above, x)
                        + _sum_of_three(line, x)
                        + _sum_of_three(below, x)
                        + np.float32(4) * line[x + 1]
                    )
                    to[x] = total * np.float32(1 / 13)
            _blend_planes(
                target.address + start, source.address + start, smooth, _pixels(source), drawn.amount
            )
        return True


@inlined
def _sum_of_three(line: np.ndarray, x: int) -> np.float32:
    return line[x] + line[x + 1] + line[x + 2]


@dataclass(frozen=True)
class FloatHue(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        _shift_hues(target.address, source.address, source.plane, drawn.amount)
        return True


@vectorised
def _shift_hues(target: Value, source: Value, plane: Value, turn: Value) -> None:
    def floats(*colours: Value) -> list[Value]:
        return [
            channel.view(U8) for channel in shift_hue([channel.view(F32) for channel in colours], turn, 1)
        ]

    map_vectors(floats, planes(target, plane), planes(source, plane), plane)


@dataclass(frozen=True)
class FloatSolarize(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        values, to, threshold = f32(source.address), f32(target.address), np.float32(drawn.amount)
        for n in range(_pixels(source) * source.channels):
            to[n] = _ONE - values[n] if values[n] >= threshold else values[n]
        return True


@dataclass(frozen=True)
class FloatPosterize(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        values, to, levels = f32(source.address), f32(target.address), np.float32(2.0**drawn.amount)
        for n in range(_pixels(source) * source.channels):
            level = np.floor(values[n] * levels)
            to[n] = (_ZERO if level < _ZERO else levels - _ONE if level >= levels else level) / levels
        return True


@dataclass(frozen=True)
class FloatAutocontrast(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        for start in range(0, source.channels * source.plane, source.plane):
            values, to = f32(source.address + start), f32(target.address + start)
            low = high = values[0]
            for n in range(_pixels(source)):
                low, high = low if low < values[n] else values[n], high if high > values[n] else values[n]
            low, spread = (low, high - low) if high > low else (_ZERO, _ONE)
            for n in range(_pixels(source)):
                to[n] = _clipped((values[n] - low) / spread)
        return True


@dataclass(frozen=True)
class FloatEqualize(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count = _pixels(source)
        levels, equalized = u8(context.scratch), u8(context.scratch + count)
        for start in range(0, source.channels * source.plane, source.plane):
            values, to = f32(source.address + start), f32(target.address + start)
            for n in range(count):
                levels[n] = np.int32(values[n] * np.float32(255.999))  # torchvision's way to bytes
            equalize(context.scratch + count, context.scratch, count)
            for n in range(count):
                to[n] = np.float32(equalized[n]) * np.float32(1 / 255)
        return True
