"""Resizing, in the arithmetic of the library that the step would have called."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from fastimg.augment.builder import Builder, DependsOnStrides, Size, Step, require, whole_numbers
from fastimg.augment.formats import Backend
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.jit import part
from fastimg.augment.kernels.resample import interpolate_bytes, interpolate_floats, pick_pixels
from fastimg.augment.kernels.simd import multiply_add
from fastimg.augment.kernels.views import View
from fastimg.augment.kernels.weights import BICUBIC, BILINEAR, BOX, LANCZOS
from fastimg.augment.op import MaskRules, Op, Outcome, Parameters, Reads, Writes
from fastimg.augment.ops.choices import RandomChoice
from fastimg.augment.ops.dtype import Narrow, ToDtype

FILTERS = {"bilinear": BILINEAR, "bicubic": BICUBIC, "lanczos": LANCZOS, "box": BOX}
_TORCH_SMALL_SIDES = 128  # up to this height plus width, torch resizes with a kernel that rounds otherwise


@dataclass(frozen=True)
class Resize(Step):
    size: Size | None
    interpolation: str | Sequence[str] = "bilinear"
    """Of several, each image gets one."""
    max_size: int | None = None
    antialias: bool = True

    def add_to(self, builder: Builder) -> None:
        if isinstance(self.interpolation, list | tuple):
            return builder.each(
                [RandomChoice([replace(self, interpolation=one) for one in self.interpolation])]
            )
        sides = [] if self.size is None and self.max_size else whole_numbers(self.size, (1, 2), least=1)
        (most,) = whole_numbers(self.max_size or 0, (1,), least=0)
        fits = not most or not sides or (len(sides) == 1 and most > sides[0])
        require(fits, "its max_size doesn't fit its size")
        size = (sides[0], sides[1], 0, 0) if len(sides) == 2 else (0, 0, sides[0] if sides else 0, most)
        as_pillow = builder.backend is Backend.PILLOW
        if self.interpolation in ("nearest", "nearest-exact"):
            is_exact = self.interpolation == "nearest-exact"
            if is_exact and not as_pillow and builder.channels == 4:
                raise DependsOnStrides(
                    "torch's nearest-exact on four channels depends on the tensor's strides"
                )
            builder.add(ResizeNearest(*size, as_pillow, is_exact))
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
            builder.add(
                ResizeBytes(*size, kind, antialias, as_pillow, as_pillow and _pillow_adapts_its_order())
            )


@dataclass(frozen=True)
class _Resizing(Op):
    """Either the height and width are given, or the shorter side, a limit for the longer, or both. The rest are 0."""

    height: int
    width: int
    shorter: int
    max_longer: int

    is_random = False
    moves_pixels = True

    def access(self) -> tuple[Reads, Writes]:
        return Reads.ANY, Writes.PART

    def for_masks(self, rules: MaskRules) -> Op:
        as_pillow = rules.backend is Backend.PILLOW
        return ResizeNearest(self.height, self.width, self.shorter, self.max_longer, as_pillow, False)

    def plan(self, image: Parameters, stream: np.uint64) -> int:
        height, width = self.height, self.width
        if not height:
            short, long = min(image.height, image.width), max(image.height, image.width)
            if self.shorter:
                short, long = self.shorter, int(self.shorter * long / short)
            if self.max_longer and (long > self.max_longer or not self.shorter):
                short, long = int(self.max_longer * short / long), self.max_longer
            height, width = (long, short) if image.width <= image.height else (short, long)
        if (height, width) == (image.height, image.width):
            return Outcome.SKIPPED.value
        image.height, image.width = height, width
        return Outcome.PLANNED.value


@dataclass(frozen=True)
class ResizeBytes(_Resizing):
    filter: int
    antialias: bool
    as_pillow: bool
    adapts_order: bool
    """A mostly vertical shrink goes down before it goes across."""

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
class ResizeFloats(_Resizing):
    filter: int
    antialias: bool

    def run(self, image: Parameters, target: View, source: View, context: Context) -> bool:
        down, across = context.down, context.across
        interpolate_floats(target, source, down, across, self.filter, self.antialias != 0, context.scratch)
        return True


@dataclass(frozen=True)
class ResizeNearest(_Resizing):
    as_pillow: bool
    is_exact: bool

    def run(self, image: Parameters, target: View, source: View, context: Context) -> bool:
        is_small = image.height + image.width <= _TORCH_SMALL_SIDES
        ys = _nearest(source.height, image.height, self.as_pillow, self.is_exact, is_small)
        xs = _nearest(source.width, image.width, self.as_pillow, self.is_exact, is_small)
        pick_pixels(target, source, context.down, context.across, ys, xs)
        return True


@part
def _nearest(old: int, new: int, as_pillow: bool, is_exact: bool, is_small: bool) -> np.ndarray:
    """The source pixel of each resized one. Where it lies between two, each library's rounding decides."""
    places, half = np.empty(new, np.int64), np.float32(0.5)
    step, single_step = old / new, np.float32(old) / np.float32(new)
    place = step * 0.5
    for n in range(new):
        if as_pillow:  # Pillow adds up its steps, rounding errors and all
            found, place = int(place), place + step
        elif is_exact and not is_small:
            found = int(max(multiply_add(single_step, np.float32(n + 0.5), -half), np.float32(0)) + half)
        else:
            found = int(np.float32(n + (0.5 if is_exact else 0.0)) * single_step)
        places[n] = min(found, old - 1)
    return places


@cache
def _pillow_adapts_its_order() -> bool:
    """Newer Pillows go down first for a mostly vertical shrink, which changes the rounding."""
    from PIL import Image

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 12), np.uint8))
    return image.resize((11, 9)) != image.resize((11, 24)).resize((11, 9))
