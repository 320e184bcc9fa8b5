"""Rotating, shearing, shifting and scaling: steps that come to a 2×3 matrix for each image."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from enum import IntEnum

import numpy as np

from fastimg.augment.builder import Builder, Colour, Step, as_range, require
from fastimg.augment.distribution import Distribution
from fastimg.augment.formats import Backend
from fastimg.augment.kernels.amounts import draw_amount
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.draws import round_side
from fastimg.augment.kernels.jit import inlined
from fastimg.augment.kernels.views import View
from fastimg.augment.kernels.warp import Matrix, warp_nearest, warp_smoothly
from fastimg.augment.op import Constants, MaskRules, Op, Outcome, Parameters, Reads, Writes
from fastimg.augment.ops.adjustment import NO_AMOUNT, require_bytes
from fastimg.augment.ops.choices import RandomChoice

Range = float | Sequence[float]
_ONE = Distribution.fixed(1)
_MAX_COEFFICIENT = 2.0**40


class Convention(IntEnum):
    """Whose matrix the amounts give. They differ in signs, units and rounding."""

    ROTATE = 0
    """Pillow's `rotate`."""
    AFFINE = 1
    """torchvision's `affine`. Shears are in degrees, and shifts are rounded."""
    POLICY = 2
    """The same as its policies call it: shears are slopes, and shifts are cut."""
    TIMM = 3
    """The shears and shifts are the matrix's own entries."""


@dataclass(frozen=True)
class RandomRotation(Step):
    degrees: Range
    interpolation: str = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Colour = 0

    def add_to(self, builder: Builder) -> None:
        options = {"angle": _either_way(self.degrees), "expand": self.expand, "center": self.center}
        Move(Convention.ROTATE, self.interpolation, self.fill, **options).add_to(builder)


@dataclass(frozen=True)
class RandomAffine(Step):
    degrees: Range
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: Range | None = None
    interpolation: str = "nearest"
    fill: Colour = 0
    center: Sequence[float] | None = None

    def add_to(self, builder: Builder) -> None:
        shears = np.atleast_1d(self.shear or 0).tolist()
        require(self.scale is None or self.scale[0] > 0, "its scale must be positive")
        shift_x, shift_y = map(_either_way, self.translate or (0, 0))
        Move(
            Convention.AFFINE,
            self.interpolation,
            self.fill,
            angle=_either_way(self.degrees),
            shear_x=_either_way(shears[:2] if len(shears) > 1 else shears[0]),
            shear_y=_either_way(shears[2:] or 0),
            shift_x=shift_x,
            shift_y=shift_y,
            scale=Distribution.uniform(*self.scale) if self.scale else _ONE,
            is_relative=True,
            center=self.center,
        ).add_to(builder)


def _either_way(given: Range) -> Distribution:
    return Distribution.uniform(*as_range(given, lambda reach: (-reach, reach)))


@dataclass(frozen=True)
class Move(Step):
    convention: Convention
    interpolation: str | Sequence[str]
    """Of several, each image gets one."""
    fill: Colour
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
            choices = [replace(self, interpolation=one) for one in self.interpolation]
            return builder.each([RandomChoice(choices)])
        require(
            builder.backend is Backend.PILLOW, "its kernel has Pillow's arithmetic, and it gets a tensor here"
        )
        require_bytes(builder)
        require(self.interpolation in _WARPS, f"no kernel warps with {self.interpolation!r}")
        amounts = self.angle, self.shear_x, self.shear_y, self.shift_x, self.shift_y, self.scale
        x, y = (0, 0) if self.center is None else self.center
        frame = self.is_relative, self.expand, self.center is not None, x, y
        arguments = [self.convention, *(amount.encoded() for amount in amounts), *frame]
        builder.add(_WARPS[self.interpolation](*arguments, builder.pixel(self.fill, "fill")))  # type: ignore[call-arg]


@dataclass
class Motion(Parameters):
    angle: float
    shear_x: float
    shear_y: float
    shift_x: float
    shift_y: float
    scale: float
    # The result's point (x, y) is the source's (a x + b y + c, d x + e y + f).
    a: float
    b: float
    c: float
    d: float
    e: float
    f: float


@dataclass(frozen=True)
class _Warp(Op):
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
    colour: Constants

    is_random = True
    moves_pixels = True
    parameters = Motion

    def access(self) -> tuple[Reads, Writes]:
        return Reads.PLANES, Writes.IMAGE

    def for_masks(self, rules: MaskRules) -> Op:
        require(rules.backend is Backend.PILLOW, "no kernel samples a mask as torch does")
        return replace(WarpNearest(*astuple(self)), colour=rules.colour())

    def plan(self, motion: Motion, stream: np.uint64) -> int:
        height, width = motion.height, motion.width
        motion.angle, motion.scale = draw_amount(self.angle, stream, 0), draw_amount(self.scale, stream, 1)
        motion.shear_x, motion.shear_y = (
            draw_amount(self.shear_x, stream, 2),
            draw_amount(self.shear_y, stream, 3),
        )
        shift_x = draw_amount(self.shift_x, stream, 4) * (width if self.is_relative else 1)
        shift_y = draw_amount(self.shift_y, stream, 5) * (height if self.is_relative else 1)
        center = (self.center_x, self.center_y) if self.has_center else (width / 2, height / 2)
        shear = motion.shear_x, motion.shear_y
        if self.convention == Convention.ROTATE:
            matrix = _rotation(motion.angle, center)
            if self.expand:
                matrix, motion.height, motion.width = _expanded(matrix, height, width)
        elif self.convention == Convention.TIMM:
            matrix = Matrix(1.0, shear[0], shift_x, shear[1], 1.0, shift_y)
        else:
            if self.convention == Convention.POLICY:
                shear = math.degrees(math.atan(shear[0])), math.degrees(math.atan(shear[1]))
                shift_x, shift_y = np.trunc(shift_x), np.trunc(shift_y)
            shift_x, shift_y = np.rint(shift_x), np.rint(shift_y)
            matrix = _inverse_affine(motion.angle, shear, (shift_x, shift_y), motion.scale, center)
        motion.shift_x, motion.shift_y = shift_x, shift_y
        motion.a, motion.b, motion.c, motion.d, motion.e, motion.f = matrix
        for coefficient in matrix:
            if not abs(coefficient) < _MAX_COEFFICIENT:
                return Outcome.FAILED.value
        return Outcome.PLANNED.value

    def failure(self, height: int, width: int) -> str:
        return f"an image of {height}×{width} would be scaled or sheared beyond all bounds"


@dataclass(frozen=True)
class WarpNearest(_Warp):
    def run(self, m: Motion, target: View, source: View, context: Context) -> bool:
        warp_nearest(target, source, Matrix(m.a, m.b, m.c, m.d, m.e, m.f), self.colour)
        return True


@dataclass(frozen=True)
class WarpBilinear(_Warp):
    def run(self, m: Motion, target: View, source: View, context: Context) -> bool:
        warp_smoothly(target, source, Matrix(m.a, m.b, m.c, m.d, m.e, m.f), self.colour, np.bool_(False))
        return True


@dataclass(frozen=True)
class WarpBicubic(_Warp):
    def run(self, m: Motion, target: View, source: View, context: Context) -> bool:
        warp_smoothly(target, source, Matrix(m.a, m.b, m.c, m.d, m.e, m.f), self.colour, np.bool_(True))
        return True


_WARPS: dict[str, type[_Warp]] = {"nearest": WarpNearest, "bilinear": WarpBilinear, "bicubic": WarpBicubic}


# These keep each library's order of operations, since the last bit decides which pixel a tie falls on.
@inlined
def _rotation(degrees: float, center: tuple[float, float]) -> Matrix:
    angle = -math.radians(degrees % 360.0)
    cos, sin, (x, y) = round(math.cos(angle), 15), round(math.sin(angle), 15), center
    return Matrix(cos, sin, cos * -x + sin * -y + x, -sin, cos, -sin * -x + cos * -y + y)


@inlined
def _expanded(m: Matrix, height: int, width: int) -> tuple[Matrix, int, int]:
    """Moved so that the result holds all four corners, and that result's size."""
    is_square_turn = abs(m.a) + abs(m.b) == 1
    xs = m.c, m.a * width + m.c, m.b * height + m.c, m.a * width + m.b * height + m.c
    ys = m.f, m.d * width + m.f, m.e * height + m.f, m.d * width + m.e * height + m.f
    new_width = round_side(np.ceil(max(xs)) - np.floor(min(xs)))
    new_height = round_side(np.ceil(max(ys)) - np.floor(min(ys)))
    if is_square_turn and m.a * width / 2 + m.b * height / 2 + m.c == width / 2:  # Pillow transposes instead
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
) -> Matrix:
    angle, slant_x, slant_y = math.radians(degrees), math.radians(shear[0]), math.radians(shear[1])
    cos, sin, narrowing = math.cos(angle - slant_y), math.sin(angle - slant_y), math.cos(slant_y)
    a = (-sin * math.tan(slant_x) / narrowing + math.cos(angle)) / scale
    b = -(-cos * math.tan(slant_x) / narrowing - math.sin(angle)) / scale
    d, e = -(sin / narrowing) / scale, cos / narrowing / scale
    x, y = -center[0] - shift[0], -center[1] - shift[1]
    return Matrix(a, b, a * x + b * y + center[0], d, e, d * x + e * y + center[1])
