"""Rotating, shearing, shifting and scaling: steps that reduce to a 2×3 matrix for each image."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from enum import IntEnum
from functools import reduce
from operator import or_

import numpy as np

from fastimg.augment.boxes import ImageObjects
from fastimg.augment.builder import Builder, Colour, Step, as_range
from fastimg.augment.distribution import Distribution
from fastimg.augment.formats import Backend, Library
from fastimg.augment.kernels import targets
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.draws import draw_amount, round_side
from fastimg.augment.kernels.jit import IS_X86, inlined
from fastimg.augment.kernels.simd import multiply_add
from fastimg.augment.kernels.views import View
from fastimg.augment.kernels.warp import (
    BICUBIC,
    BILINEAR,
    MAX_PIXELS,
    NEAREST,
    Matrix,
    sampler,
    shearer,
    shifted,
    warp_nearest,
)
from fastimg.augment.op import Constants, MaskRules, Op, Outcome, Parameters, Reads, Writes, require
from fastimg.augment.ops.adjustment import NO_AMOUNT
from fastimg.augment.ops.choices import OneOf
from fastimg.augment.plan import PYTHON

# ---- Ops, and how each library computes their matrix ----


_MAX_COEFFICIENT = 2.0**40
_shear_bilinear, _shear_bicubic = shearer(BILINEAR), shearer(BICUBIC)
_bilinear, _bicubic = sampler(BILINEAR, as_torch=False), sampler(BICUBIC, as_torch=False)
_torch_nearest, _torch_bilinear = sampler(NEAREST, as_torch=True), sampler(BILINEAR, as_torch=True)


class Convention(IntEnum):
    """Whose matrix the amounts give. They differ in signs, units and rounding."""

    ROTATE = 0
    """Pillow's `rotate`."""
    AFFINE = 1
    """torchvision's `affine`. Shears are in degrees, and shifts are rounded."""
    POLICY = 2
    """The same as its policies call it: shears are slopes, and shifts are truncated."""
    TIMM = 3
    """The shears and shifts are the matrix's own entries."""


@dataclass
class WarpParameters(Parameters):
    """The entries of a `Matrix`."""

    a: float
    b: float
    c: float
    d: float
    e: float
    f: float


@dataclass(frozen=True)
class _WarpOp(Op):
    convention: int
    angle: Constants
    shear_x: Constants
    shear_y: Constants
    shift_x: Constants
    shift_y: Constants
    scale: Constants
    is_relative: bool
    expand: bool
    has_center: bool
    center_x: float
    center_y: float
    backend: int
    is_v2: bool
    has_fill: bool
    colour: Constants

    moves_pixels = True
    parameters = WarpParameters

    def access(self) -> tuple[Reads, Writes]:
        return Reads.PLANES, Writes.IMAGE

    def is_exact(self) -> bool:
        return type(self) is WarpNearest or (type(self) in PILLOW_WARPS.values() and IS_X86)

    def for_masks(self, rules: MaskRules) -> Op:
        as_pillow = rules.backend is Backend.PILLOW
        is_alike = as_pillow or self.backend != Backend.PILLOW
        require(
            is_alike or not self.expand,
            "Pillow and torch may expand an image and its mask to different sizes",
        )
        return replace((WarpNearest if as_pillow else TorchNearest)(*astuple(self)), colour=rules.colour())

    def plan(self, warp: WarpParameters, rng: int) -> int:
        height, width = warp.height, warp.width
        angle = draw_amount(self.angle, rng, 1.0)
        shift_x = draw_amount(self.shift_x, rng, width if self.is_relative else 1.0)
        shift_y = draw_amount(self.shift_y, rng, height if self.is_relative else 1.0)
        scale = draw_amount(self.scale, rng, 1.0)
        shear = draw_amount(self.shear_x, rng, 1.0), draw_amount(self.shear_y, rng, 1.0)
        center = (self.center_x, self.center_y) if self.has_center else (width / 2, height / 2)
        if self.convention == Convention.ROTATE:
            matrix = _rotation(angle, center)
            if self.expand:
                matrix, warp.height, warp.width = _expanded(
                    matrix, height, width, self.backend, self.has_center
                )
        elif self.convention == Convention.TIMM:
            matrix = Matrix(1.0, shear[0], shift_x, shear[1], 1.0, shift_y)
        else:
            if self.convention == Convention.POLICY:
                shear = math.degrees(math.atan(shear[0])), math.degrees(math.atan(shear[1]))
                # A shift that is whole in float32 may be just short of that here.
                shift_x, shift_y = np.trunc(shift_x * (1 + 1e-9)), np.trunc(shift_y * (1 + 1e-9))
            shift_x, shift_y = np.rint(shift_x), np.rint(shift_y)
            matrix = _inverse_affine(angle, shear, (shift_x, shift_y), scale, center, self.is_v2)
        warp.a, warp.b, warp.c, warp.d, warp.e, warp.f = matrix
        for coefficient in matrix:
            if not abs(coefficient) < _MAX_COEFFICIENT:
                return Outcome.FAILED.value
        return Outcome.PLANNED.value if height * width <= MAX_PIXELS else Outcome.FAILED.value

    def move_boxes(self, warp: WarpParameters, objects: ImageObjects, rng: int) -> int:
        # The matrix leads from the result to the source, and boxes go the other way.
        a, b, c, d, e, f = _matrix(warp)
        area = a * e - b * d
        targets.warp(
            objects,
            (e / area, -b / area, (b * f - c * e) / area),
            (-d / area, a / area, (c * d - a * f) / area),
        )
        targets.clamp(objects, warp.height, warp.width)
        return Outcome.PLANNED.value

    def failure(self, height: int, width: int) -> str:
        return f"an image of {height}×{width} is too large, or would be scaled or sheared beyond all bounds"


@inlined
def _matrix(m: WarpParameters) -> Matrix:
    return Matrix(m.a, m.b, m.c, m.d, m.e, m.f)


@dataclass(frozen=True)
class WarpNearest(_WarpOp):
    def run(self, warp: WarpParameters, target: View, source: View, context: Context) -> bool:
        if not shifted(target, source, _matrix(warp), self.colour):
            warp_nearest(target, source, _matrix(warp), self.colour)
        return True


@dataclass(frozen=True)
class WarpBilinear(_WarpOp):
    def run(self, warp: WarpParameters, target: View, source: View, context: Context) -> bool:
        m, colour = _matrix(warp), self.colour
        if not (shifted(target, source, m, colour) or _shear_bilinear(target, source, m, colour)):
            _bilinear(target, source, m, colour, self.has_fill)
        return True


@dataclass(frozen=True)
class WarpBicubic(_WarpOp):
    def run(self, warp: WarpParameters, target: View, source: View, context: Context) -> bool:
        m, colour = _matrix(warp), self.colour
        if not (shifted(target, source, m, colour) or _shear_bicubic(target, source, m, colour)):
            _bicubic(target, source, m, colour, self.has_fill)
        return True


@dataclass(frozen=True)
class TorchNearest(_WarpOp):
    def run(self, warp: WarpParameters, target: View, source: View, context: Context) -> bool:
        if not shifted(target, source, _matrix(warp), self.colour):
            _torch_nearest(target, source, _matrix(warp), self.colour, self.has_fill)
        return True


@dataclass(frozen=True)
class TorchBilinear(_WarpOp):
    def run(self, warp: WarpParameters, target: View, source: View, context: Context) -> bool:
        if not shifted(target, source, _matrix(warp), self.colour):
            _torch_bilinear(target, source, _matrix(warp), self.colour, self.has_fill)
        return True


PILLOW_WARPS: dict[str, type[_WarpOp]] = {
    "nearest": WarpNearest,
    "bilinear": WarpBilinear,
    "bicubic": WarpBicubic,
}
TORCH_WARPS: dict[str, type[_WarpOp]] = {"nearest": TorchNearest, "bilinear": TorchBilinear}


# These keep each library's order of operations, since the last bit decides which pixel a tie falls on.
@inlined
def _rotation(degrees: float, center: tuple[float, float]) -> Matrix:
    angle = -math.radians(degrees % 360.0)
    cos, sin, (x, y) = _rounded(math.cos(angle)), _rounded(math.sin(angle)), center
    return Matrix(cos, sin, cos * -x + sin * -y + x, -sin, cos, -sin * -x + cos * -y + y)


@inlined
def _rounded(value: float) -> float:
    """Python's `round(value, 15)`. Numba's own misses where the product has been rounded to a half."""
    scaled = value * 1e15
    lost = multiply_add(value, 1e15, -scaled)
    return (scaled + math.copysign(0.5, lost) if lost and scaled % 1 == 0.5 else np.rint(scaled)) / 1e15


@inlined
def _torch_side(a: float, b: float, c: float, height: int, width: int, side: int) -> int:
    """The expanded length for one row of the matrix. torch works in float32, from the middle, to four decimals."""
    across, down = np.float32(a) * np.float32(width / 2), np.float32(b) * np.float32(height / 2)
    reach, unit = abs(across) + abs(down), np.float32(1e-4)
    shift, half = np.float32(c + a * width / 2 + b * height / 2 - side / 2), np.float32(side / 2)
    last, first = (
        np.trunc((reach + shift + half) / unit) * unit,
        np.trunc((shift - reach + half) / unit) * unit,
    )
    return round_side(np.ceil(last) - np.floor(first))


@inlined
def _expanded(m: Matrix, height: int, width: int, backend: int, has_center: bool) -> tuple[Matrix, int, int]:
    """The matrix, shifted so that the result holds all four corners, and that result's height and width."""
    xs = m.c, m.a * width + m.c, m.b * height + m.c, m.a * width + m.b * height + m.c
    ys = m.f, m.d * width + m.f, m.e * height + m.f, m.d * width + m.e * height + m.f
    new_width = round_side(np.ceil(max(xs)) - np.floor(min(xs)))
    new_height = round_side(np.ceil(max(ys)) - np.floor(min(ys)))
    if backend != Backend.PILLOW:
        new_width = _torch_side(m.a, m.b, m.c, height, width, width)
        new_height = _torch_side(m.d, m.e, m.f, height, width, height)
    # Pillow and torchvision v2 do a rotation by a right angle as a transpose.
    if abs(m.a) + abs(m.b) == 1 and not has_center and backend != Backend.TORCH_V1:
        new_height, new_width = (height, width) if m.a else (width, height)
    x, y = -(new_width - width) / 2.0, -(new_height - height) / 2.0
    return Matrix(m.a, m.b, m.a * x + m.b * y + m.c, m.d, m.e, m.d * x + m.e * y + m.f), new_height, new_width


@inlined
def _inverse_affine(
    degrees: float,
    shear: tuple[float, float],
    shift: tuple[float, float],
    scale: float,
    center: tuple[float, float],
    is_v2: bool,
) -> Matrix:
    angle, slant_x, slant_y = math.radians(degrees), math.radians(shear[0]), math.radians(shear[1])
    cos, sin, narrowing = math.cos(angle - slant_y), math.sin(angle - slant_y), math.cos(slant_y)
    d, e, slope = -(sin / narrowing) / scale, cos / narrowing / scale, math.tan(slant_x)
    x, y = -center[0] - shift[0], -center[1] - shift[1]
    if is_v2:
        a = (math.cos(angle) - sin / narrowing * slope) / scale
        b = (cos / narrowing * slope + math.sin(angle)) / scale
        return Matrix(a, b, center[0] + a * x + b * y, d, e, center[1] + d * x + e * y)
    a = (-sin * slope / narrowing + math.cos(angle)) / scale
    b = -(-cos * slope / narrowing - math.sin(angle)) / scale
    return Matrix(a, b, a * x + b * y + center[0], d, e, d * x + e * y + center[1])


# ---- Steps ----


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
        Warp(Convention.ROTATE, self.interpolation, self.fill, **options).add_to(builder)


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
        Warp(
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
class Warp(Step):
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
        rng_mask = reduce(or_, (amount.rng_mask for amount in amounts))
        builder.add(warps[self.interpolation](*arguments), rng_mask=rng_mask)  # type: ignore[arg-type]
