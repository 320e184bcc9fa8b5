"""Rotating, shearing, shifting and scaling: steps that reduce to a 2×3 matrix for each image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import numpy as np

from fastimg.augment.builder import Builder, Colour, Step, as_range
from fastimg.augment.distribution import Distribution
from fastimg.augment.formats import Backend, Library
from fastimg.augment.op import require
from fastimg.augment.ops.adjustment import NO_AMOUNT
from fastimg.augment.ops.choices import OneOf
from fastimg.augment.ops.warp import PILLOW_WARPS, TORCH_WARPS, Convention
from fastimg.augment.rng import PYTHON

Range = float | Sequence[float]
_ONE = Distribution.fixed(1)


@dataclass(frozen=True)
class RandomRotation(Step):
    """Rotates by a random angle.

    Args:
        degrees: The range of angles as `(min, max)`, or a number `d` for `(-d, d)`. Positive is
            counter-clockwise.
        interpolation: "nearest" or "bilinear", or for uint8 also "bicubic".
        expand: Enlarge the result so that it holds the whole rotated image. Sizes then vary.
        center: The `(x, y)` to rotate about, in pixels from the top left. None is the image's centre.
        fill: The colour of areas that the image no longer covers: a number, or one for each channel.

    Example:
        step = augment.RandomRotation(15, interpolation="bilinear")
    """

    degrees: Range
    interpolation: str = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Colour | None = 0

    def add_to(self, builder: Builder) -> None:
        options = {"angle": _uniform_range(self.degrees), "expand": self.expand, "center": self.center}
        Move(Convention.ROTATE, self.interpolation, self.fill, **options).add_to(builder)


@dataclass(frozen=True)
class RandomAffine(Step):
    """Rotates, shifts, scales and shears by random amounts, and keeps the image's size.

    Args:
        degrees: The range of angles as `(min, max)`, or a number `d` for `(-d, d)`. Positive is clockwise.
        translate: The largest shifts along x and y, as fractions of the width and the height.
        scale: The range of the scale factor, as `(min, max)`.
        shear: In degrees: a number `d` for `(-d, d)` along x, a range along x, or four numbers for ranges
            along x and y.
        interpolation: "nearest" or "bilinear", or for uint8 also "bicubic".
        fill: The colour of areas that the image no longer covers: a number, or one for each channel.
        center: The `(x, y)` to rotate about, in pixels from the top left. None is the image's centre.

    Example:
        step = augment.RandomAffine(10, translate=(0.1, 0.1), scale=(0.9, 1.1))
    """

    degrees: Range
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: Range | None = None
    interpolation: str = "nearest"
    fill: Colour | None = 0
    center: Sequence[float] | None = None

    def add_to(self, builder: Builder) -> None:
        shears = [] if self.shear is None else np.atleast_1d(self.shear).tolist()
        require(self.scale is None or self.scale[0] > 0, "its scale must be positive")
        shift_x, shift_y = [NO_AMOUNT] * 2 if self.translate is None else map(_uniform_range, self.translate)
        Move(
            Convention.AFFINE,
            self.interpolation,
            self.fill,
            angle=_uniform_range(self.degrees),
            shear_x=_uniform_range(shears[:2] if len(shears) > 1 else shears[0]) if shears else NO_AMOUNT,
            shear_y=_uniform_range(shears[2:]) if shears[2:] else NO_AMOUNT,
            shift_x=shift_x,
            shift_y=shift_y,
            scale=Distribution.uniform(*self.scale) if self.scale else _ONE,
            is_relative=True,
            center=self.center,
        ).add_to(builder)


def _uniform_range(given: Range) -> Distribution:
    return Distribution.uniform(*as_range(given, lambda reach: (-reach, reach)))


@dataclass(frozen=True)
class Move(Step):
    """Any affine warp, with a distribution for each of its amounts. The public steps and policies build on it."""

    convention: Convention
    interpolation: str | Sequence[str]
    """From a list, one is drawn for each image."""
    fill: Colour | None
    """None is black too, but torch then doesn't blend it into the edges."""
    angle: Distribution = NO_AMOUNT
    shear_x: Distribution = NO_AMOUNT
    shear_y: Distribution = NO_AMOUNT
    shift_x: Distribution = NO_AMOUNT
    shift_y: Distribution = NO_AMOUNT
    scale: Distribution = _ONE
    is_relative: bool = False
    """The shifts are shares of the image's size."""
    expand: bool = False
    center: Sequence[float] | None = None

    def add_to(self, builder: Builder) -> None:
        if not isinstance(self.interpolation, str):
            choices = [replace(self, interpolation=name) for name in self.interpolation]
            return OneOf(choices, PYTHON).add_to(builder)
        as_pillow = builder.backend is Backend.PILLOW
        warps = PILLOW_WARPS if as_pillow else TORCH_WARPS
        require(
            self.interpolation in warps, f"no kernel warps this kind of image with {self.interpolation!r}"
        )
        require(
            builder.dtype == "uint8" or (builder.dtype == "float32" and not as_pillow),
            f"no kernel warps {builder.dtype}",
        )
        require(not as_pillow or builder.channels % 2, "Pillow warps alpha premultiplied")
        colour = builder.pixel(0 if self.fill is None else self.fill, "fill")
        is_whole = self.fill is None or not (np.asarray(self.fill) % 1).any()
        require(is_whole or builder.dtype != "uint8", "its fill is not a whole number")
        amounts = self.angle, self.shear_x, self.shear_y, self.shift_x, self.shift_y, self.scale
        x, y = (0, 0) if self.center is None else self.center
        frame = self.is_relative, self.expand, self.center is not None, x, y
        arguments = [self.convention, *(amount.encoded() for amount in amounts), *frame]
        arguments += [builder.backend, builder.library is Library.V2, self.fill is not None, colour]
        sources = reduce(or_, (amount.sources for amount in amounts))
        builder.add(warps[self.interpolation](*arguments), sources=sources)  # type: ignore[arg-type]
