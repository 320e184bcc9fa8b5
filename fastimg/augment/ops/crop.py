"""Crops: at the centre, at a random place, and of a random area."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Colour, Size, Step, height_and_width, require
from fastimg.augment.kernels.draws import ATTEMPTS, box_sides, round_side, up_to
from fastimg.augment.op import Outcome, Window, WindowOp
from fastimg.augment.ops.pad import add_padding
from fastimg.augment.ops.resize import Resize


@dataclass(frozen=True)
class CenterCrop(Step):
    size: Size

    def add_to(self, builder: Builder) -> None:
        size = height_and_width(self.size)
        add_padding(builder, 0, 0, "constant", size, centred=True)
        builder.add(CenterWindow(*size))


@dataclass(frozen=True)
class RandomCrop(Step):
    size: Size
    padding: Size | None = None
    pad_if_needed: bool = False
    fill: Colour = 0
    padding_mode: str = "constant"

    def add_to(self, builder: Builder) -> None:
        size, padding = height_and_width(self.size), self.padding or 0
        if padding or self.pad_if_needed:
            add_padding(
                builder, padding, self.fill, self.padding_mode, size if self.pad_if_needed else (0, 0)
            )
        builder.add(RandomWindow(*size))


@dataclass(frozen=True)
class RandomResizedCrop(Step):
    size: Size
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: str | Sequence[str] = "bilinear"
    antialias: bool = True

    def add_to(self, builder: Builder) -> None:
        builder.add(AreaWindow(*box_limits(self.scale, self.ratio)))
        Resize(height_and_width(self.size), self.interpolation, antialias=self.antialias).add_to(builder)


def box_limits(scale: Sequence[float], ratio: Sequence[float]) -> tuple[float, float, float, float]:
    in_order = len(scale) == len(ratio) == 2 and 0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]
    require(in_order, "its scale and ratio must each be (least, most)")
    return scale[0], scale[1], ratio[0], ratio[1]


@dataclass(frozen=True)
class CenterWindow(WindowOp):
    height: int
    width: int

    is_random = False

    def plan(self, window: Window, stream: np.uint64) -> int:
        window.top = round_side((window.height - self.height) / 2)
        window.left = round_side((window.width - self.width) / 2)
        window.height, window.width = self.height, self.width
        return Outcome.PLANNED.value


@dataclass(frozen=True)
class RandomWindow(WindowOp):
    height: int
    width: int

    is_random = True
    needs_room = True

    def plan(self, window: Window, stream: np.uint64) -> int:
        window.top = up_to(stream, 0, window.height - self.height)
        window.left = up_to(stream, 1, window.width - self.width)
        window.height, window.width = self.height, self.width
        return Outcome.PLANNED.value

    def failure(self, height: int, width: int) -> str:
        return f"the crop is larger than the image, which is {height}×{width} there"


@dataclass(frozen=True)
class AreaWindow(WindowOp):
    min_scale: float
    max_scale: float
    min_ratio: float
    max_ratio: float

    is_random = True

    def plan(self, window: Window, stream: np.uint64) -> int:
        height, width = window.height, window.width
        scale, ratio = (self.min_scale, self.max_scale), (self.min_ratio, self.max_ratio)
        for attempt in range(ATTEMPTS):
            window.width, window.height = box_sides(stream, attempt, height * width, scale, ratio)
            if 0 < window.height <= height and 0 < window.width <= width:
                window.top = up_to(stream, 1, height - window.height)
                window.left = up_to(stream, 2, width - window.width)
                return Outcome.PLANNED.value
        # As torchvision does, fall back on the largest central box of an allowed shape.
        window.height = round_side(width / self.min_ratio) if width / height < self.min_ratio else height
        window.width = round_side(height * self.max_ratio) if width / height > self.max_ratio else width
        window.top, window.left = (height - window.height) // 2, (width - window.width) // 2
        return Outcome.PLANNED.value
