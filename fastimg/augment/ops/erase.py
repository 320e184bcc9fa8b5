"""Erasing a random box, with a colour or with noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Colour, Step
from fastimg.augment.formats import Library
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.draws import ATTEMPTS, below, box_sides, plan_noise, room_for, write_noise
from fastimg.augment.kernels.jit import rounds_as_torch
from fastimg.augment.kernels.simd import half_bits, u16
from fastimg.augment.kernels.views import View, copy, dense, fill, window
from fastimg.augment.op import Constants, Op, Outcome, Parameters, Reads, Writes, require
from fastimg.augment.ops.crop import box_limits
from fastimg.augment.plan import PYTHON, TORCH


@dataclass(frozen=True)
class RandomErasing(Step):
    """Overwrites a random box in some of the images. Masks and bounding boxes stay as they are.

    Args:
        p: The probability that an image is changed.
        scale: The range of the box's area, as a fraction of the image's.
        ratio: The range of the box's height over its width.
        value: A number, or one for each channel. Float images also take "random", for standard normal noise,
            and "random colour", for one such value in each channel.

    Example:
        step = augment.RandomErasing(p=0.25, scale=(0.02, 0.2))
    """

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: Colour | str = 0

    def add_to(self, builder: Builder) -> None:
        box_limits(self.scale, self.ratio)
        with builder.maybe(self.p):
            EraseBox(self.scale, [math.log(end) for end in self.ratio], self.value).add_to(builder)


@dataclass(frozen=True)
class EraseBox(Step):
    """Erases one of `boxes` that share the area."""

    scale: Sequence[float]
    log_ratio: Sequence[float]
    value: Colour | str
    boxes: int = 1

    def add_to(self, builder: Builder) -> None:
        is_noise = isinstance(self.value, str) and self.value in ("random", "random colour")
        require(not is_noise or builder.dtype != "uint8", "random values need float images")
        (least, most), (low, high) = self.scale, self.log_ratio
        require(0 <= least <= most and low <= high, "its scale and ratio must each be (least, most)")
        source = PYTHON if builder.library is Library.TIMM else TORCH
        colour = builder.pixel(0 if is_noise else self.value, "value")
        noise = builder.channels * is_noise, is_noise and self.value != "random", builder.dtype == "bfloat16"
        builder.noises += is_noise
        erase = Erase(least, most, low, high, self.boxes, source, colour, *noise)
        builder.add(erase, rng_mask=1 << source | is_noise << TORCH)


@dataclass
class Box(Parameters):
    top: int
    left: int
    box_height: int
    box_width: int
    noise: int
    """From `plan_noise`."""


@dataclass(frozen=True)
class Erase(Op):
    min_scale: float
    max_scale: float
    min_log_ratio: float
    max_log_ratio: float
    boxes: int
    source: int
    colour: Constants
    noisy_channels: int
    """0 to erase with the colour."""
    is_flat: bool
    """The noise has one value for each channel."""
    is_bfloat16: bool

    moves_pixels = False
    parameters = Box

    def is_exact(self) -> bool:
        return not self.noisy_channels or rounds_as_torch()

    def access(self) -> tuple[Reads, Writes]:
        return Reads.ANY, Writes.IN_PLACE

    def plan(self, box: Box, rng: int) -> int:
        scale, log_ratio = (self.min_scale, self.max_scale), (self.min_log_ratio, self.max_log_ratio)
        for _ in range(ATTEMPTS):
            height, width = box_sides(rng, self.source, box.height * box.width, self.boxes, scale, log_ratio)
            if height < box.height and width < box.width:
                # timm places the box with another generator, so for it the order doesn't matter.
                if self.noisy_channels:
                    box.noise = plan_noise(rng, self.noisy_channels * (1 if self.is_flat else height * width))
                box.top = below(rng, self.source, box.height - height + 1)
                box.left = below(rng, self.source, box.width - width + 1)
                box.box_height, box.box_width = height, width
                return Outcome.PLANNED.value if height and width else Outcome.SKIPPED.value
        return Outcome.SKIPPED.value

    def run(self, box: Box, target: View, source: View, context: Context) -> bool:
        erased = window(target, box.top, box.left, box.box_height, box.box_width)
        if not self.noisy_channels:
            fill(erased, self.colour)
            return True
        count = target.channels * (1 if self.is_flat else box.box_height * box.box_width)
        values = np.empty(room_for(count), np.float32)
        address = np.int64(values.ctypes.data)
        write_noise(address, box.noise, count)
        for n in range(count if target.size == 2 else 0):
            u16(address)[n] = half_bits(values[n], self.is_bfloat16 != 0)
        if self.is_flat:
            fill(erased, address)
        else:
            copy(erased, dense(address, erased.height, erased.width, erased.channels, erased.size, True))
        values[0] = 0  # keeps it alive: Numba frees an array after its last use by name
        return True
