"""Crops: at the centre, at a random place, and of a random area."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.boxes import ImageObjects
from fastimg.augment.builder import Builder, Colour, Size, Step, height_and_width
from fastimg.augment.formats import Library
from fastimg.augment.kernels import targets
from fastimg.augment.kernels.draws import ATTEMPTS, below, box_sides, round_side, slots
from fastimg.augment.kernels.jit import inlined
from fastimg.augment.op import Outcome, Window, WindowOp, require
from fastimg.augment.ops.pad import add_padding
from fastimg.augment.ops.resize import Resize
from fastimg.augment.plan import PYTHON, TORCH


@dataclass(frozen=True)
class CenterCrop(Step):
    """Crops the centre. An image that is too small is padded with zeros.

    Args:
        size: The height and width, or one number for a square.

    Example:
        step = augment.CenterCrop(24)
    """

    size: Size

    def add_to(self, builder: Builder) -> None:
        size = height_and_width(self.size)
        add_padding(builder, 0, 0, "constant", size, centred=True)
        builder.add(CenterWindow(*size))


@dataclass(frozen=True)
class CenterCropWithin(Step):
    """As `transformers` crops: an odd margin is smaller before the crop. It fails where padding would be needed."""

    size: Size

    def add_to(self, builder: Builder) -> None:
        builder.add(CenterWindow(*height_and_width(self.size), rounds_down=True))


@dataclass(frozen=True)
class RuntimeCrop(Step):
    """The first four slots have the box: top, left, height and width."""

    def add_to(self, builder: Builder) -> None:
        builder.add(RuntimeWindow())


@dataclass(frozen=True)
class RandomCrop(Step):
    """Crops at a random position, after any padding.

    Args:
        size: The height and width, or one number for a square.
        padding: Pixels to add: one number for all sides, two for left/right and top/bottom, or four for left,
            top, right and bottom.
        pad_if_needed: Pad an image that is smaller than `size`. Otherwise such an image is an error.
        fill: The colour of "constant" padding: a number, or one for each channel.
        padding_mode: "constant", "edge", "reflect" (which doesn't repeat the edge pixel) or "symmetric"
            (which does). Images with boxes take only "constant".

    Example:
        loader = fastimg.Loader(store, 64, transform=[augment.RandomCrop(28, padding=4)])
    """

    size: Size
    padding: Size | None = None
    pad_if_needed: bool = False
    fill: Colour = 0
    padding_mode: str = "constant"

    def add_to(self, builder: Builder) -> None:
        size, padding = height_and_width(self.size), self.padding or 0
        if np.any(padding) or self.pad_if_needed:
            add_padding(
                builder, padding, self.fill, self.padding_mode, size if self.pad_if_needed else (0, 0)
            )
        builder.add(RandomWindow(*size, builder.library is Library.V2), rng_mask=1 << TORCH)


@dataclass(frozen=True)
class RandomResizedCrop(Step):
    """Crops a box of random area and aspect ratio, and resizes it.

    Args:
        size: The result's height and width, or one number for a square.
        scale: The range of the box's area, as a fraction of the image's.
        ratio: The range of the box's width over its height.
        interpolation: "nearest", "nearest-exact", "bilinear" or "bicubic", or for uint8 also "lanczos" or
            "box". From a list, one is drawn for each image.
        antialias: Whether float images are antialiased when they shrink. uint8 images always are, as in
            Pillow.

    Example:
        step = augment.RandomResizedCrop(24, scale=(0.5, 1.0))
    """

    size: Size
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: str | Sequence[str] = "bilinear"
    antialias: bool = True

    def add_to(self, builder: Builder) -> None:
        AreaCrop(self.scale, self.ratio).add_to(builder)
        Resize(height_and_width(self.size), self.interpolation, antialias=self.antialias).add_to(builder)


@dataclass(frozen=True)
class AreaCrop(Step):
    """The crop of `RandomResizedCrop`."""

    scale: Sequence[float]
    ratio: Sequence[float]
    log_ratio: Sequence[float] | None = None
    """As the library has rounded it."""

    def add_to(self, builder: Builder) -> None:
        limits, source = (
            box_limits(self.scale, self.ratio),
            PYTHON if builder.library is Library.TIMM else TORCH,
        )
        low, high = self.log_ratio or map(math.log, self.ratio)
        builder.add(AreaWindow(*limits, low, high, source), rng_mask=1 << source)


def box_limits(scale: Sequence[float], ratio: Sequence[float]) -> tuple[float, float, float, float]:
    in_order = len(scale) == len(ratio) == 2 and 0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]
    require(in_order, "its scale and ratio must each be (least, most)")
    return scale[0], scale[1], ratio[0], ratio[1]


@inlined
def crop_boxes(window: Window, objects: ImageObjects) -> int:
    targets.shift(objects, -window.left, -window.top)
    targets.clamp(objects, window.height, window.width)
    return Outcome.PLANNED.value


class Crop(WindowOp):
    is_abstract = True

    def move_boxes(self, window: Window, objects: ImageObjects, rng: int) -> int:
        return crop_boxes(window, objects)


@dataclass(frozen=True)
class CenterWindow(Crop):
    height: int
    width: int
    rounds_down: bool = False

    def plan(self, window: Window, rng: int) -> int:
        above, before = window.height - self.height, window.width - self.width
        window.top = above // 2 if self.rounds_down else round_side(above / 2)
        window.left = before // 2 if self.rounds_down else round_side(before / 2)
        window.height, window.width = self.height, self.width
        return Outcome.PLANNED.value


@dataclass(frozen=True)
class RuntimeWindow(Crop):
    unused: int = 0  # a record can't be empty

    def plan(self, window: Window, rng: int) -> int:
        box = slots(rng)
        window.top, window.left, window.height, window.width = box[0], box[1], box[2], box[3]
        return Outcome.PLANNED.value


@dataclass(frozen=True)
class RandomWindow(WindowOp):
    height: int
    width: int
    is_v2: bool

    def plan(self, window: Window, rng: int) -> int:
        spare_down, spare_across = window.height - self.height, window.width - self.width
        window.height, window.width = self.height, self.width
        if not (spare_down or spare_across):  # nothing is drawn, and only v1 makes a copy
            return Outcome.SKIPPED.value if self.is_v2 else Outcome.PLANNED.value
        window.top = below(rng, TORCH, spare_down + 1) if spare_down or not self.is_v2 else 0
        window.left = below(rng, TORCH, spare_across + 1) if spare_across or not self.is_v2 else 0
        return Outcome.PLANNED.value

    def move_boxes(self, window: Window, objects: ImageObjects, rng: int) -> int:
        is_whole = window.height == objects.height and window.width == objects.width
        return Outcome.PLANNED.value if is_whole else crop_boxes(window, objects)  # as torchvision skips it

    def failure(self, height: int, width: int) -> str:
        return f"the crop is larger than the image, which is {height}×{width} there"


@dataclass(frozen=True)
class AreaWindow(Crop):
    min_scale: float
    max_scale: float
    min_ratio: float
    max_ratio: float
    min_log_ratio: float
    max_log_ratio: float
    source: int

    def plan(self, window: Window, rng: int) -> int:
        height, width = window.height, window.width
        scale, log_ratio = (self.min_scale, self.max_scale), (self.min_log_ratio, self.max_log_ratio)
        least = 1 if self.source == TORCH else 0  # timm takes an empty box, and then fails
        for _ in range(ATTEMPTS):
            window.width, window.height = box_sides(rng, self.source, height * width, 1, scale, log_ratio)
            if least <= window.height <= height and least <= window.width <= width:
                window.top = below(rng, self.source, height - window.height + 1)
                window.left = below(rng, self.source, width - window.width + 1)
                return Outcome.PLANNED.value
        # As torchvision does, fall back on the largest central box of an allowed shape.
        window.height = round_side(width / self.min_ratio) if width / height < self.min_ratio else height
        window.width = round_side(height * self.max_ratio) if width / height > self.max_ratio else width
        window.top, window.left = (height - window.height) // 2, (width - window.width) // 2
        return Outcome.PLANNED.value
