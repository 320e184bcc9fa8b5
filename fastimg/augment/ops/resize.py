"""Resizing, in the arithmetic of the library that the step would have called."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from fastimg.augment.boxes import ImageObjects
from fastimg.augment.builder import Builder, DependsOnStrides, Size, Step, whole_numbers
from fastimg.augment.distribution import Distribution, Family
from fastimg.augment.formats import Backend
from fastimg.augment.kernels import targets
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.draws import draw_amount, slots
from fastimg.augment.kernels.jit import part, rounds_as_torch
from fastimg.augment.kernels.resize import interpolate_bytes, interpolate_floats, pick_pixels
from fastimg.augment.kernels.simd import multiply_add
from fastimg.augment.kernels.views import View
from fastimg.augment.kernels.weights import BICUBIC, BILINEAR, BOX, LANCZOS
from fastimg.augment.op import Constants, MaskRules, Op, Outcome, Parameters, Reads, Writes, require
from fastimg.augment.ops.choices import OneOf
from fastimg.augment.ops.dtype import Narrow, ToDtype
from fastimg.augment.plan import PYTHON, TORCH

FILTERS = {"bilinear": BILINEAR, "bicubic": BICUBIC, "lanczos": LANCZOS, "box": BOX}
_TORCH_SMALL_SIDES = 128  # up to this height plus width, torch resizes with a kernel that rounds differently


class Rule(IntEnum):
    """How an image's new size comes about."""

    FIXED = 0
    SHORTER_SIDE = 1
    """The shorter side is drawn, and the longer follows as it does in `Resize`."""
    SHORTEST_SIZE = 2
    """The shorter side is drawn, and both are multiplied by one factor, which the limit may lower."""
    JITTER = 3
    """The factor that fits the image into the height and width is multiplied by a drawn one."""
    RUNTIME = 4


class WantedSize(NamedTuple):
    """The first fields of the resizing ops."""

    height: int = 0
    width: int = 0
    shorter: int = 0
    max_longer: int = 0
    rule: int = Rule.FIXED
    distribution: Constants = Distribution.fixed(0).encoded()


@dataclass(frozen=True)
class Resize(Step):
    """Resizes to a fixed size, or by the shorter side while keeping the aspect ratio.

    Args:
        size: The height and width, or one number for the shorter side. With None, the longer side becomes
            `max_size`.
        interpolation: "nearest", "nearest-exact", "bilinear" or "bicubic", or for uint8 also "lanczos" or
            "box". From a list, one is drawn for each image.
        max_size: A limit for the longer side. It needs a `size` that is one smaller number, or None.
        antialias: Whether float images are antialiased when they shrink. uint8 images always are, as in
            Pillow.

    Example:
        step = augment.Resize((32, 32), interpolation="bicubic")
    """

    size: Size | WantedSize | None
    interpolation: str | Sequence[str] = "bilinear"
    max_size: int | None = None
    antialias: bool = True

    def add_to(self, builder: Builder) -> None:
        if isinstance(self.interpolation, list | tuple):
            choices = [replace(self, interpolation=name) for name in self.interpolation]
            return OneOf(choices, PYTHON).add_to(builder)
        size = self._sides()
        builder.rng_mask |= (size.rule not in (Rule.FIXED, Rule.RUNTIME)) << TORCH
        as_pillow = builder.backend is Backend.PILLOW
        if self.interpolation in ("nearest", "nearest-exact"):
            is_centred = self.interpolation == "nearest-exact"
            if is_centred and not as_pillow and builder.channels == 4:
                raise DependsOnStrides(
                    "torch's nearest-exact on four channels depends on the tensor's strides"
                )
            builder.add(ResizeNearest(*size, as_pillow, is_centred))
            return

        require(self.interpolation in FILTERS, f"no kernel resizes with {self.interpolation!r}")
        require(builder.dtype in ("uint8", "float32"), f"no kernel interpolates {builder.dtype}")
        require(not as_pillow or builder.channels % 2, "Pillow resizes alpha premultiplied")
        kind, antialias = FILTERS[str(self.interpolation)], as_pillow or bool(self.antialias)
        require(as_pillow or kind <= BICUBIC, f"no kernel resizes a tensor with {self.interpolation!r}")
        if builder.dtype == "float32":
            builder.add(ResizeFloats(*size, kind, antialias))
        elif builder.backend is Backend.TORCH_V1 and kind == BICUBIC:
            # v1 resizes uint8 tensors as floats. Bicubic overshoots, so clipping only once shows there.
            ToDtype("float32").add_to(builder)
            builder.add(ResizeFloats(*size, kind, antialias))
            builder.add(Narrow(is_bfloat16=False), dtype="uint8")
        else:
            adapts_order, is_v1 = (
                as_pillow and _pillow_adapts_its_order(),
                builder.backend is Backend.TORCH_V1,
            )
            builder.add(ResizeBytes(*size, kind, antialias, as_pillow, adapts_order, is_v1))

    def _sides(self) -> WantedSize:
        if isinstance(self.size, WantedSize):
            return self.size
        sides = [] if self.size is None and self.max_size else whole_numbers(self.size, (1, 2), least=1)
        (max_longer,) = whole_numbers(self.max_size or 0, (1,), least=0)
        require(
            not max_longer or not sides or (len(sides) == 1 and max_longer > sides[0]),
            "its max_size doesn't fit its size",
        )
        return (
            WantedSize(sides[0], sides[1])
            if len(sides) == 2
            else WantedSize(0, 0, sides[0] if sides else 0, max_longer)
        )


class RuntimeResize(Resize):
    """The first two slots have the height and the width."""

    def __init__(self, interpolation: str) -> None:
        super().__init__(WantedSize(rule=Rule.RUNTIME), interpolation)


@dataclass(frozen=True)
class Resizing(Op):
    """Plans a resize. Either `height` and `width` are set, or one or both of `shorter` and `max_longer`."""

    height: int
    width: int
    shorter: int
    max_longer: int
    rule: int
    distribution: Constants

    moves_pixels = True

    def access(self) -> tuple[Reads, Writes]:
        return Reads.ANY, Writes.PART

    def for_masks(self, rules: MaskRules) -> Op:
        as_pillow = rules.backend is Backend.PILLOW
        return ResizeNearest(*WantedSize(*astuple(self)[: len(WantedSize._fields)]), as_pillow, False)

    def plan(self, image: Parameters, rng: int) -> int:
        height, width, shorter = self.height, self.width, self.shorter
        short, long = min(image.height, image.width), max(image.height, image.width)
        drawn = 0.0 if self.rule == Rule.FIXED else draw_amount(self.distribution, rng, 1.0)
        if self.rule == Rule.RUNTIME:
            height, width = int(slots(rng)[0]), int(slots(rng)[1])
        elif self.rule == Rule.JITTER:
            jitter = np.float32(min(height / image.height, width / image.width)) * np.float32(drawn)
            height, width = int(np.float32(image.height) * jitter), int(np.float32(image.width) * jitter)
        elif self.rule == Rule.SHORTEST_SIZE:
            factor = min(drawn / short, self.max_longer / long) if self.max_longer else drawn / short
            height, width = int(image.height * factor), int(image.width * factor)
        elif not height:
            shorter = int(drawn) if self.rule == Rule.SHORTER_SIDE else shorter
            if shorter:
                short, long = shorter, int(shorter * long / short)
            if self.max_longer and (long > self.max_longer or not shorter):
                short, long = int(self.max_longer * short / long), self.max_longer
            height, width = (long, short) if image.width <= image.height else (short, long)
        if (height, width) == (image.height, image.width):
            return Outcome.SKIPPED.value
        image.height, image.width = height, width
        return Outcome.PLANNED.value

    def move_boxes(self, image: Parameters, objects: ImageObjects, rng: int) -> int:
        scale = image.width / objects.width, image.height / objects.height
        targets.scale_and_shift(objects, scale, (0.0, 0.0))
        return Outcome.PLANNED.value


@dataclass(frozen=True)
class ResizeBytes(Resizing):
    filter: int
    antialias: bool
    as_pillow: bool
    adapts_order: bool
    """A mostly vertical shrink goes down before it goes across."""
    stands_for_floats: bool
    """The library converts the bytes, resizes floats, and rounds those."""

    def is_exact(self) -> bool:
        return self.as_pillow or (not self.stands_for_floats and rounds_as_torch())

    def access(self) -> tuple[Reads, Writes]:
        return Reads.ROWS, Writes.PART

    def run(self, image: Parameters, target: View, source: View, context: Context) -> bool:
        is_vertical = source.height - image.height > max(2 * (source.width - image.width), 0)
        interpolate_bytes(
            target, source, context.down, context.across, self.filter, self.antialias != 0,
            self.as_pillow != 0, self.adapts_order != 0 and is_vertical, context.scratch,
        )  # fmt: skip
        return True


@dataclass(frozen=True)
class ResizeFloats(Resizing):
    filter: int
    antialias: bool

    def is_exact(self) -> bool:
        return False

    def run(self, image: Parameters, target: View, source: View, context: Context) -> bool:
        down, across = context.down, context.across
        interpolate_floats(target, source, down, across, self.filter, self.antialias != 0, context.scratch)
        return True


@dataclass(frozen=True)
class ResizeNearest(Resizing):
    as_pillow: bool
    is_centred: bool
    """As torch's "nearest-exact" is."""

    def run(self, image: Parameters, target: View, source: View, context: Context) -> bool:
        is_small = image.height + image.width <= _TORCH_SMALL_SIDES
        ys = _nearest(source.height, image.height, self.as_pillow, self.is_centred, is_small)
        xs = _nearest(source.width, image.width, self.as_pillow, self.is_centred, is_small)
        pick_pixels(target, source, context.down, context.across, ys, xs)
        return True


@part
def _nearest(old: int, new: int, as_pillow: bool, is_centred: bool, is_small: bool) -> np.ndarray:
    """The source pixel of each resized one. Where it lies between two, each library's rounding decides."""
    places, half = np.empty(new, np.int64), np.float32(0.5)
    step, single_step = old / new, np.float32(old) / np.float32(new)
    place = step * 0.5
    for n in range(new):
        if as_pillow:  # Pillow adds up its steps, rounding errors and all
            index, place = int(place), place + step
        elif is_centred and not is_small:
            index = int(max(multiply_add(single_step, np.float32(n + 0.5), -half), np.float32(0)) + half)
        else:
            index = int(np.float32(n + (0.5 if is_centred else 0.0)) * single_step)
        places[n] = min(index, old - 1)
    return places


@cache
def _pillow_adapts_its_order() -> bool:
    """Newer Pillows go down first for a mostly vertical shrink, which changes the rounding."""
    from PIL import Image

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 12), np.uint8))
    return image.resize((11, 9)) != image.resize((11, 24)).resize((11, 9))


# ---- Sizes that are drawn for each image ----


@dataclass(frozen=True)
class RandomResize(Step):
    """Resizes the shorter side to a random length, and keeps the aspect ratio.

    Args:
        min_size: The least length.
        max_size: One more than the greatest.
        interpolation: As for `Resize`.
        antialias: As for `Resize`.

    Example:
        step = augment.RandomResize(260, 1040)
    """

    min_size: int
    max_size: int
    interpolation: str = "bilinear"
    antialias: bool = True

    def add_to(self, builder: Builder) -> None:
        least, stop = whole_numbers((self.min_size, self.max_size), (2,), least=1)
        require(least < stop, "its min_size must be below its max_size")
        side = Distribution.uniform(least, stop, Family.INTEGER)
        sizing = WantedSize(rule=Rule.SHORTER_SIDE, distribution=side.encoded())
        Resize(sizing, self.interpolation, antialias=self.antialias).add_to(builder)


@dataclass(frozen=True)
class RandomShortestSize(Step):
    """Resizes the shorter side to one of some lengths, and keeps the aspect ratio.

    Args:
        min_size: The lengths to choose from, or one length.
        max_size: A limit for the longer side.
        interpolation: As for `Resize`.
        antialias: As for `Resize`.

    Example:
        step = augment.RandomShortestSize((480, 512, 544), max_size=1333)
    """

    min_size: Size
    max_size: int | None = None
    interpolation: str = "bilinear"
    antialias: bool = True

    def add_to(self, builder: Builder) -> None:
        given = self.min_size if isinstance(self.min_size, Sequence) else [self.min_size]
        side = Distribution.choice([whole_numbers(length, (1,), least=1)[0] for length in given])
        max_longer = 0 if self.max_size is None else whole_numbers(self.max_size, (1,), least=1)[0]
        sizing = WantedSize(max_longer=max_longer, rule=Rule.SHORTEST_SIZE, distribution=side.encoded())
        Resize(sizing, self.interpolation, antialias=self.antialias).add_to(builder)


@dataclass(frozen=True)
class ScaleJitter(Step):
    """Resizes to a random multiple of the size at which the image just fits a target, and keeps the aspect ratio.

    Args:
        target_size: The width and the height, in that order, as torchvision reads them.
        scale_range: The least and the greatest multiple.
        interpolation: As for `Resize`.
        antialias: As for `Resize`.

    Example:
        step = augment.ScaleJitter((1024, 1024), (0.1, 2.0))
    """

    target_size: Sequence[int]
    scale_range: Sequence[float] = (0.1, 2.0)
    interpolation: str = "bilinear"
    antialias: bool = True

    def add_to(self, builder: Builder) -> None:
        width, height = whole_numbers(self.target_size, (2,), least=1)
        require(len(self.scale_range) == 2 and self.scale_range[0] > 0, "it needs two scales above 0")
        factor = Distribution.uniform(self.scale_range[0], self.scale_range[1], Family.STRETCHED)
        sizing = WantedSize(height, width, rule=Rule.JITTER, distribution=factor.encoded())
        Resize(sizing, self.interpolation, antialias=self.antialias).add_to(builder)
