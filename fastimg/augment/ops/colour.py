"""Brightness, contrast, saturation and sharpness: each blends the image with a duller one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Step, as_range
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.formats import Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.colour import (
    BLEND_METHODS,
    FIXED_POINT,
    blend,
    blend_method,
    lumas,
    map_vectors,
    planes,
)
from fastimg.augment.kernels.jit import part
from fastimg.augment.kernels.lanes import (
    I16,
    I32,
    U16,
    Total,
    Value,
    cases,
    constant,
    lane,
    multiply_high,
    multiply_pairs,
    narrow,
    store,
    vectorised,
    widen,
    widest,
)
from fastimg.augment.kernels.simd import u8, u32
from fastimg.augment.kernels.views import View, copy_run
from fastimg.augment.op import Writes, require
from fastimg.augment.ops import float_adjustments as floats
from fastimg.augment.ops.adjustment import Adjust, Adjustment, add_by_chance
from fastimg.augment.ops.choices import Identity, Keep
from fastimg.augment.ops.hue import AdjustHue
from fastimg.augment.rng import TORCH

Jitter = float | Sequence[float] | None
_GREY = len(Backend)
_MAX_SUMMED_BYTES = 1 << 24  # bytes whose sum fits 32 bits


@dataclass(frozen=True)
class ColorJitter(Step):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: The range of the brightness factor as `(min, max)`, or a number `x` for `(max(0, 1 - x), 1
            + x)`. None leaves it alone.
        contrast: The same, for contrast.
        saturation: The same, for saturation.
        hue: The range of the shift, as a fraction of the colour circle within -0.5 to 0.5, or a number `x`
            for `(-x, x)`.

    Example:
        step = augment.ColorJitter(brightness=0.4, contrast=(0.8, 1.2))
    """

    brightness: Jitter = None
    contrast: Jitter = None
    saturation: Jitter = None
    hue: Jitter = None

    def add_to(self, builder: Builder) -> None:
        ranges = [
            _range(given, 1, 0, float("inf")) for given in (self.brightness, self.contrast, self.saturation)
        ]
        ranges.append(_range(self.hue, 0, -0.5, 0.5))
        # torchvision draws an order of all four, and then the amounts in a fixed order.
        changes = [kept_change(slot) if amount else Identity() for slot, amount in enumerate(ranges)]
        builder.shuffled(changes, TORCH, [Keep(slot, amount) for slot, amount in enumerate(ranges) if amount])


def kept_change(slot: int) -> Step:
    """Brightness, contrast, saturation or hue, for slots 0 to 3, by the amount in that slot."""
    amount = Distribution.kept(slot)
    return AdjustHue(amount) if slot == 3 else Adjust((Brightness, Contrast, Saturation)[slot], amount)


@dataclass(frozen=True)
class RandomAdjustSharpness(Step):
    """Sharpens or blurs some of the images.

    Args:
        sharpness_factor: 0 blurs, 1 changes nothing, and more sharpens.
        p: The probability that an image is changed.

    Example:
        step = augment.RandomAdjustSharpness(2, p=0.3)
    """

    sharpness_factor: float
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        require(self.sharpness_factor >= 0, "its factor is negative")
        add_by_chance(builder, self.p, Adjust(Sharpness, Distribution.fixed(self.sharpness_factor)))


def _range(given: Jitter, centre: float, least: float, most: float) -> Distribution | None:
    if given is None:
        return None
    low, high = as_range(given, lambda reach: (max(centre - reach, least), centre + reach))
    require(least <= low <= high <= most, f"the range {low, high} is not within {least, most}")
    return None if low == high == centre else Distribution.uniform(low, high)


@dataclass(frozen=True)
class Brightness(Adjustment):
    for_floats = floats.FloatBrightness
    writes = Writes.OVER
    matches_torch = True

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        _blend_with_grey(target, source, np.float32(0), drawn.amount, self.backend)
        return True


@dataclass(frozen=True)
class Contrast(Adjustment):
    for_floats = floats.FloatContrast
    writes = Writes.OVER

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count, total = source.height * source.width, 0
        for done in range(0, count, _MAX_SUMMED_BYTES):
            run, method = min(_MAX_SUMMED_BYTES, count - done), self.backend if source.channels > 1 else _GREY
            _sum_lumas(context.scratch, source.address + done, count, run, method)
            total += u32(context.scratch)[0]
        mean = np.floor(total / count + 0.5) if self.backend == Backend.PILLOW else total / count
        _blend_with_grey(target, source, np.float32(mean), drawn.amount, self.backend)
        return True


@dataclass(frozen=True)
class Saturation(Adjustment):
    for_floats = floats.FloatSaturation
    writes = Writes.OVER
    matches_torch = True

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count, method = source.height * source.width, blend_method(drawn.amount, self.backend)
        if source.channels > 1:
            _saturate(target.address, source.address, count, drawn.amount, method)
        elif target.address != source.address:
            copy_run(target.address, source.address, count)
        return True


@dataclass(frozen=True)
class Sharpness(Adjustment):
    for_floats = floats.FloatSharpness

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count, width, smooth = source.height * source.width, source.width, context.scratch
        for start in range(0, source.channels * count, count):
            values = source.address + start
            if source.height > 2 and width > 2:
                _smooth(smooth + width + 1, values + width + 1, width, count - 2 * width - 2)
            copy_run(smooth, values, width)  # the border stays as it is
            copy_run(smooth + count - width, values + count - width, width)
            for left in range(0, count, width):
                u8(smooth)[left], u8(smooth)[left + width - 1] = (
                    u8(values)[left],
                    u8(values)[left + width - 1],
                )
            _blend_planes(
                target.address + start,
                values,
                smooth,
                count,
                drawn.amount,
                blend_method(drawn.amount, self.backend),
            )
        return True


@part
def _blend_with_grey(target: View, source: View, grey: np.float32, amount: float, backend: int) -> None:
    count = source.height * source.width * source.channels
    _blend_with_level(target.address, source.address, grey, count, amount, blend_method(amount, backend))


@vectorised
def _sum_lumas(target: Value, source: Value, plane: Value, count: Value, method: Value) -> None:
    """Stores one uint32. The method is a backend, or `_GREY`."""
    total, ones = Total(constant([0] * (widest() // 4), I32)), constant([1] * (widest() // 2), I16)
    for case in cases(method, (*Backend, _GREY)):

        def add(*colours: Value, case: int = case) -> list[Value]:
            low, high = widen(colours[0], I16) if case == _GREY else lumas(colours, Backend(case))
            total.add(multiply_pairs(low + high, ones))
            return []

        map_vectors(add, [], [source] if case == _GREY else planes(source, plane), count)
    store(
        target, sum((lane(total.value, place) for place in range(1, ones.lanes // 2)), lane(total.value, 0))
    )


@vectorised
def _blend_with_level(
    target: Value, source: Value, level: Value, count: Value, amount: Value, method: Value
) -> None:
    for case in cases(method, BLEND_METHODS):
        map_vectors(
            lambda values, case=case: [blend(values, [level], amount, case)], [target], [source], count
        )


@vectorised
def _blend_planes(
    target: Value, source: Value, other: Value, count: Value, amount: Value, method: Value
) -> None:
    for case in cases(method, BLEND_METHODS):

        def blended(values: Value, others: Value, case: int = case) -> list[Value]:
            return [blend(values, widen(others, I16), amount, case)]

        map_vectors(blended, [target], [source, other], count)


@vectorised
def _saturate(target: Value, source: Value, count: Value, amount: Value, method: Value) -> None:
    for case in cases(method, BLEND_METHODS):

        def saturated(*colours: Value, case: int = case) -> list[Value]:
            greys = lumas(colours, Backend.PILLOW if case == FIXED_POINT else Backend(case))
            return [blend(values, greys, amount, case) for values in colours]

        map_vectors(saturated, planes(target, count), planes(source, count), count)


@vectorised
def _smooth(target: Value, source: Value, width: Value, count: Value) -> None:
    """Pillow's SMOOTH filter. Dividing by 13 never gives a tie, so all libraries round it alike."""

    def smoothed(*neighbours: Value) -> list[Value]:
        halves = zip(*(widen(values, U16) for values in neighbours), strict=True)
        return [
            narrow(*(multiply_high(sum(square, square[4] * 4 + 6), 5042) for square in halves))
        ]  # divides by 13

    map_vectors(smoothed, [target], [source + y * width + x for y in (-1, 0, 1) for x in (-1, 0, 1)], count)
