"""Turning the hue."""

from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Step
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.formats import Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.colour import to_byte
from fastimg.augment.kernels.jit import inlined
from fastimg.augment.kernels.simd import multiply_add, u8
from fastimg.augment.kernels.views import View
from fastimg.augment.ops.adjustment import Adjust, Adjustment

_ONE, _FULL, _LEVEL = np.float32(1), np.float32(255), np.float32(1 / 255)


@dataclass(frozen=True)
class AdjustHue(Step):
    amount: Distribution

    def add_to(self, builder: Builder) -> None:
        if builder.channels > 1:
            Adjust(PillowHue if builder.backend is Backend.PILLOW else TorchHue, self.amount).add_to(builder)


@dataclass(frozen=True)
class PillowHue(Adjustment):
    """Through HSV in bytes. It rounds where Pillow does, as a tie would move a hue by a whole step."""

    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count, turn, hsv = source.height * source.width, np.int32(drawn.amount * 255), context.scratch
        reds, greens, blues = u8(source.address), u8(source.address + count), u8(source.address + 2 * count)
        hues, saturations, values = u8(hsv), u8(hsv + count), u8(hsv + 2 * count)
        for n in range(count):
            value, spread, start, ahead, behind = _sector(reds[n], greens[n], blues[n])
            lesser = (behind if ahead == spread else -ahead) / _larger(spread, _ONE)
            sixths = (start + _ONE if ahead == spread else start - _ONE) - lesser
            hue = (
                sixths / np.float32(6)
                if sixths >= np.float32(0)
                else np.float32(np.float64(sixths) * (1 / 6) + 1.0)
            )
            hues[n] = _level(hue) + turn
            saturations[n], values[n] = _level(spread / _larger(value, _ONE)), np.int32(value)
        reds, greens, blues = u8(target.address), u8(target.address + count), u8(target.address + 2 * count)
        half = np.float32(0.5)
        for n in range(count):
            value, sixths = np.float32(values[n]), np.float32(hues[n]) * np.float32(6)
            sector = np.floor(sixths * _LEVEL + np.float32(0.001))
            within, spread = sixths - sector * _FULL, value * np.float32(saturations[n]) * _LEVEL
            loss = (within if np.int32(sector) & 1 else _FULL - within) * _LEVEL
            middle, low = np.int32(value - spread * loss + half), np.int32(value - spread + half)
            reds[n], greens[n], blues[n] = _dealt(np.int32(sector), np.int32(value), middle, low)
        return True


@dataclass(frozen=True)
class TorchHue(Adjustment):
    def run(self, drawn: Amount, target: View, source: View, context: Context) -> bool:
        count, turn = source.height * source.width, np.float32(drawn.amount * 6 + 12)
        reds, greens, blues = u8(source.address), u8(source.address + count), u8(source.address + 2 * count)
        red, green, blue = u8(target.address), u8(target.address + count), u8(target.address + 2 * count)
        widen = np.float32(255.999 / 255)  # torchvision's way back from floats
        for n in range(count):
            value, spread, start, ahead, behind = _sector(reds[n], greens[n], blues[n])
            sixths = start + (ahead - behind) / _larger(spread, _ONE) + turn
            sixths -= np.floor(sixths / np.float32(6)) * np.float32(6)
            sector = np.floor(sixths)
            loss = sixths - sector if np.int32(sector) & 1 else _ONE - (sixths - sector)
            middle = np.int32(to_byte((value - spread * loss) * widen))
            red[n], green[n], blue[n] = _dealt(
                np.int32(sector), np.int32(value), middle, np.int32(value - spread)
            )
        return True


@inlined
def _level(share: np.float32) -> np.int32:
    """The whole part of 255 times `share`, even where that product would be rounded up to a whole number."""
    whole = np.floor(share * _FULL)
    return np.int32(whole - _ONE if multiply_add(share, _FULL, -whole) < np.float32(0) else whole)


@inlined
def _larger(first: np.float32, second: np.float32) -> np.float32:
    return first if first > second else second


@inlined
def _sector(red: np.uint8, green: np.uint8, blue: np.uint8) -> tuple[np.float32, ...]:
    """The largest channel, its lead over the least, its hue in sixths, and its leads over the two others."""
    r, g, b = np.float32(red), np.float32(green), np.float32(blue)
    value = _larger(r, _larger(g, b))
    spread = value + _larger(-r, _larger(-g, -b))
    start = np.float32(0) if r == value else np.float32(2) if g == value else np.float32(4)
    ahead = b if r == value else r if g == value else g
    behind = g if r == value else b if g == value else r
    return value, spread, start, value - ahead, value - behind


@inlined
def _dealt(sector: np.int32, high: np.int32, middle: np.int32, low: np.int32) -> tuple[np.int32, ...]:
    """Red, green and blue in each sixth of the circle. Sector 6 is sector 0."""
    red = middle if (sector == 1) | (sector == 4) else low if (sector == 2) | (sector == 3) else high
    green = high if (sector == 1) | (sector == 2) else low if (sector == 4) | (sector == 5) else middle
    blue = high if (sector == 3) | (sector == 4) else middle if (sector == 2) | (sector == 5) else low
    return red, green, blue
