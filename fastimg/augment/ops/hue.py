"""Shifting the hue."""

from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Step
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.formats import Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.colour import hue_sector, map_vectors, planes, shift_hue, widened_to_floats
from fastimg.augment.kernels.jit import IS_X86
from fastimg.augment.kernels.lanes import (
    I16,
    U8,
    U16,
    Value,
    as_bytes,
    as_floats,
    constant,
    fma,
    look_up,
    maximum,
    multiply_high,
    narrow,
    vectorised,
    where,
    widen,
)
from fastimg.augment.kernels.views import View
from fastimg.augment.op import Writes
from fastimg.augment.ops.adjustment import Adjust, Adjustment
from fastimg.augment.ops.float_adjustments import FloatHue


@dataclass(frozen=True)
class AdjustHue(Step):
    amount: Distribution

    def add_to(self, builder: Builder) -> None:
        if builder.channels > 1:
            Adjust(PillowHue if builder.backend is Backend.PILLOW else TorchHue, self.amount).add_to(builder)


@dataclass(frozen=True)
class PillowHue(Adjustment):
    """Through HSV in bytes. It rounds where Pillow does, as a tie would move a hue by a whole step."""

    writes = Writes.OVER

    def is_exact(self) -> bool:
        return IS_X86

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        _shift_hues_as_pillow(
            target.address, source.address, source.height * source.width, np.int32(drawn.amount * 255)
        )
        return True


@dataclass(frozen=True)
class TorchHue(Adjustment):
    for_floats = FloatHue

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        _shift_hues_as_torch(target.address, source.address, source.height * source.width, drawn.amount)
        return True


@vectorised
def _shift_hues_as_pillow(target: Value, source: Value, count: Value, turn: Value) -> None:
    # Two loops, with HSV in between, as one would run out of registers.
    def to_hsv(red: Value, green: Value, blue: Value) -> list[Value]:
        hue, saturation, value = _pillow_hsv(red, green, blue)
        return [hue + turn, saturation, value]

    map_vectors(to_hsv, planes(target, count), planes(source, count), count)
    map_vectors(_pillow_rgb, planes(target, count), planes(target, count), count)


@vectorised
def _shift_hues_as_torch(target: Value, source: Value, count: Value, turn: Value) -> None:
    def to_bytes(*colours: Value) -> list[Value]:
        quarters = [shift_hue(pixels, turn, 255) for pixels in zip(*map(as_floats, colours), strict=True)]
        # torchvision's way back from floats
        return [
            as_bytes(quarter * (255.999 / 255) for quarter in channel)
            for channel in zip(*quarters, strict=True)
        ]

    map_vectors(to_bytes, planes(target, count), planes(source, count), count)


def _pillow_hsv(red: Value, green: Value, blue: Value) -> tuple[Value, Value, Value]:
    value, spread, start, rising, falling = hue_sector(red, green, blue)
    start, divisor = where((start == 0) & (rising < falling), start + 6, start), maximum(spread, 1)
    parts = zip(*(widen(vector, I16) for vector in (start, divisor, rising, falling)), strict=True)
    sixths = [first * size + up - down for first, size, up, down in parts]  # times the divisor
    hue = as_bytes(
        top * 42.5 / bottom for top, bottom in zip(widened_to_floats(sixths), as_floats(divisor), strict=True)
    )
    # Where the quotient is whole, Pillow's floats sometimes fall just short of it.
    checks = zip(sixths, widen(hue, I16), widen(divisor, I16), strict=True)
    is_whole = narrow(*(top * 85 - whole * size * 2 for top, whole, size in checks)) == 0
    table = np.packbits(_short_hues(), bitorder="little")
    low, high = (look_up(constant(half.tolist(), U8), hue >> 3 & 15) for half in np.split(table, 2))
    bit = look_up(constant([1 << n % 8 for n in range(16)], U8), hue & 7)
    is_short = is_whole & (where(hue < 128, low, high) & bit != 0)
    shares = zip(as_floats(spread), as_floats(maximum(value, 1)), strict=True)
    return hue - is_short.to(U8), as_bytes(top * 255 / bottom for top, bottom in shares), value


def _short_hues() -> np.ndarray:
    """For each hue: whether Pillow gives one less for the colours that have exactly that hue."""
    from PIL import Image

    # With a spread of 85, every hue is that of some colour.
    sixths = np.arange(256)[:, None] * 2 + np.array([5, 3, 1]) * 85
    colours = 85 - np.clip(np.minimum(sixths % 510, 340 - sixths % 510), 0, 85)
    hues = np.asarray(Image.fromarray(colours[None].astype(np.uint8)).convert("HSV"))[0, :, 0]
    return hues + 1 == np.arange(256)


def _pillow_rgb(hue: Value, saturation: Value, value: Value) -> list[Value]:
    sectors, losses, spreads = [], [], []
    for hue_half, saturation_half, value_half in zip(
        *(widen(vector, U16) for vector in (hue, saturation, value)), strict=True
    ):
        sectors.append(sector := multiply_high(hue_half * 6 + 1, 257))  # this divides by 255
        within = hue_half * 6 - sector * 255
        losses.append(where(sector & 1 == 1, within, 255 - within))
        spreads.append(saturation_half * value_half)
    low = value - narrow(*(multiply_high(spread + 128, 257) for spread in spreads))
    products = zip(widened_to_floats(spreads), widened_to_floats(losses), strict=True)
    middle = value - as_bytes(fma(spread * loss, 1 / 255**2, 0.5) for spread, loss in products)
    # Whether each channel is high, middle or low in each sixth of the circle. Sector 6 is sector 0.
    channels = []
    for roles in ("hmllmhh", "mhhmllm", "llmhhml"):
        role = look_up(constant(list(roles.ljust(16).encode()), U8), narrow(*sectors))
        channels.append(where(role == ord("h"), value, where(role == ord("m"), middle, low)))
    return channels
