"""SSD's colour changes, and shuffling the channels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Step, torch_chance
from fastimg.augment.distribution import Distribution
from fastimg.augment.formats import Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.draws import below
from fastimg.augment.kernels.views import View, copy_run
from fastimg.augment.op import Op, Outcome, Parameters, Reads, Writes, require
from fastimg.augment.ops.choices import Compose, Keep, When
from fastimg.augment.ops.colour import kept_change
from fastimg.augment.rng import KEPT, TORCH
from fastimg.augment.tree import Pick


@dataclass(frozen=True)
class RandomPhotometricDistort(Step):
    """Changes brightness, contrast, saturation, hue and the order of the channels, each by chance.

    Contrast comes either before saturation and hue, or after them.

    Args:
        brightness: The least and the greatest factor.
        contrast: The same.
        saturation: The same.
        hue: The least and the greatest shift, as a fraction of the colour circle within -0.5 to 0.5.
        p: The probability of each change.

    Example:
        step = augment.RandomPhotometricDistort(hue=(-0.1, 0.1))
    """

    brightness: Sequence[float] = (0.875, 1.125)
    contrast: Sequence[float] = (0.5, 1.5)
    saturation: Sequence[float] = (0.5, 1.5)
    hue: Sequence[float] = (-0.05, 0.05)
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        ranges = [_within(ends, 0, np.inf) for ends in (self.brightness, self.contrast, self.saturation)]
        chance, changes = torch_chance(self.p), []
        # torchvision draws for all four before it draws the order. A change's coin is kept four slots on.
        for slot, amount in enumerate([*ranges, _within(self.hue, -0.5, 0.5)]):
            coin = slot + 4
            builder.each([Keep(coin, Distribution.unit()), When([Keep(slot, amount)], chance, KEPT + coin)])
            changes.append(When([kept_change(slot)], chance, KEPT + coin))
        brightness, contrast, saturation, hue = changes
        builder.each([brightness])
        orders = [Compose([contrast, saturation, hue]), Compose([saturation, hue, contrast])]
        builder.some_of(orders, TORCH, Pick.WEIGHTED, [1, 1])
        builder.each([When([RandomChannelPermutation()], chance, TORCH)])


def _within(ends: Sequence[float], least: float, most: float) -> Distribution:
    is_valid = np.shape(ends) == (2,) and least <= ends[0] <= ends[1] <= most
    require(is_valid, f"{ends} is not a range within {least, most}")
    return Distribution.uniform(*ends)


@dataclass(frozen=True)
class RandomChannelPermutation(Step):
    """Puts the channels in a random order. It has no arguments.

    Example:
        step = augment.RandomChannelPermutation()
    """

    def add_to(self, builder: Builder) -> None:
        require(builder.backend is not Backend.PILLOW or builder.channels % 2, "its kernel takes no alpha")
        if builder.channels > 1:
            builder.add(ShuffleChannels(builder.channels), sources=1 << TORCH)


@dataclass
class ChannelOrder(Parameters):
    order: int
    """The source of each of the result's channels, in a byte each from the lowest up."""


@dataclass(frozen=True)
class ShuffleChannels(Op):
    channels: int

    moves_pixels = False
    parameters = ChannelOrder

    def access(self) -> tuple[Reads, Writes]:
        return Reads.PLANES, Writes.IMAGE

    def plan(self, drawn: ChannelOrder, rng: int) -> int:
        drawn.order = 0x03020100
        for channel in range(self.channels - 1):  # as `torch.randperm` swaps them
            one, other = 8 * channel, 8 * (channel + below(rng, TORCH, self.channels - channel))
            change = (drawn.order >> one ^ drawn.order >> other) & 255
            drawn.order ^= change << one | change << other
        return Outcome.PLANNED.value

    def run(self, drawn: ChannelOrder, target: View, source: View, context: Context) -> bool:
        for channel in range(source.channels):
            start = source.address + (drawn.order >> 8 * channel & 255) * source.plane
            copy_run(target.address + channel * target.plane, start, source.plane)
        return True
