"""The steps that the kernels can run. Names and arguments follow torchvision."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np

from fastimg.augment import opcodes as ops
from fastimg.augment.builder import Builder, covered

Size = int | Sequence[int]
Colour = float | Sequence[float]


class Step(ABC):
    @abstractmethod
    def add_to(self, program: Builder, style: int) -> None:
        """`style` says whose arithmetic to match, where Pillow's and torch's differ."""


@dataclass(frozen=True)
class RandomHorizontalFlip(Step):
    p: float = 0.5

    def add_to(self, program: Builder, style: int) -> None:
        program.move(ops.FLIP_X, self.p)


@dataclass(frozen=True)
class RandomVerticalFlip(Step):
    p: float = 0.5

    def add_to(self, program: Builder, style: int) -> None:
        program.move(ops.FLIP_Y, self.p)


@dataclass(frozen=True)
class Pad(Step):
    padding: Size
    fill: Colour = 0
    padding_mode: str = "constant"

    def add_to(self, program: Builder, style: int) -> None:
        _pad(program, self.padding, self.fill, self.padding_mode)


@dataclass(frozen=True)
class CenterCrop(Step):
    size: Size

    def add_to(self, program: Builder, style: int) -> None:
        size = _pair(self.size)
        _pad(program, 0, 0, "constant", least=size, split=True)
        program.move(ops.CENTRE_CROP, *size)


@dataclass(frozen=True)
class RandomCrop(Step):
    size: Size
    padding: Size | None = None
    pad_if_needed: bool = False
    fill: Colour = 0
    padding_mode: str = "constant"

    def add_to(self, program: Builder, style: int) -> None:
        size = _pair(self.size)
        if self.padding or self.pad_if_needed:
            _pad(
                program,
                self.padding or 0,
                self.fill,
                self.padding_mode,
                size if self.pad_if_needed else (0, 0),
            )
        program.move(ops.RANDOM_CROP, *size)


@dataclass(frozen=True)
class Resize(Step):
    size: Size | None
    interpolation: str = "bilinear"
    max_size: int | None = None
    antialias: bool = True

    def add_to(self, program: Builder, style: int) -> None:
        sides = [] if self.size is None and self.max_size else _whole_numbers(self.size, (1, 2), least=1)
        (most,) = _whole_numbers(self.max_size or 0, (1,), least=0)
        covered(
            not most or not sides or (len(sides) == 1 and most > sides[0]),
            "its max_size doesn't fit its size",
        )
        covered(self.interpolation in ops.FILTERS, f"no kernel resizes with {self.interpolation!r}")
        kind, dtype = ops.FILTERS.index(self.interpolation), program.dtype
        covered(kind < ops.BILINEAR or dtype in ("uint8", "float32"), f"no kernel interpolates {dtype}")
        covered(
            kind < ops.BILINEAR or style != ops.PILLOW or program.channels % 2,
            "Pillow resizes alpha premultiplied",
        )
        # v1 resizes uint8 tensors as floats. Bicubic overshoots, so clipping only once shows there.
        through_floats = style == ops.TORCH_V1 and dtype == "uint8" and kind == ops.BICUBIC
        if style != ops.PILLOW or dtype != "uint8":
            style = ops.TORCH if self.antialias else ops.TORCH_ALIASED
        if through_floats:
            program.convert("float32", None)
        wanted = (*sides, 0, 0) if len(sides) == 2 else (0, 0, sides[0] if sides else 0, most)
        program.add(ops.RESIZE, *wanted, kind, style, style == ops.PILLOW and _pillow_adapts_its_order())
        if through_floats:
            program.add(ops.NARROW, ops.TO_UINT8, dtype="uint8")


@dataclass(frozen=True)
class RandomResizedCrop(Step):
    size: Size
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"
    antialias: bool = True

    def add_to(self, program: Builder, style: int) -> None:
        program.move(ops.AREA_CROP, *_box_limits(self.scale, self.ratio))
        Resize(_pair(self.size), self.interpolation, antialias=self.antialias).add_to(program, style)


@dataclass(frozen=True)
class Grayscale(Step):
    num_output_channels: int = 1

    def add_to(self, program: Builder, style: int) -> None:
        covered(self.num_output_channels in (1, 3), "num_output_channels must be 1 or 3")
        covered(program.dtype in ("uint8", "float32"), f"no kernel makes {program.dtype} grey")
        covered(
            style == ops.PILLOW or program.channels % 2, "a tensor to make grey must have 1 or 3 channels"
        )
        program.add(ops.GREY, style, channels=self.num_output_channels)


@dataclass(frozen=True)
class RandomErasing(Step):
    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: Colour | str = 0

    def add_to(self, program: Builder, style: int) -> None:
        is_noise = isinstance(self.value, str) and self.value == "random"
        covered(not is_noise or program.dtype != "uint8", "random values need float images")
        colour = program.pixel(0 if is_noise else self.value, "value")
        half = ops.TO_BFLOAT16 if program.dtype == "bfloat16" else ops.TO_FLOAT16
        program.add(ops.ERASE, *_box_limits(self.scale, self.ratio), self.p, is_noise, half, constants=colour)


@dataclass(frozen=True)
class ToDtype(Step):
    dtype: Any
    scale: bool = False
    """Bring uint8 values into the range 0 to 1."""

    def add_to(self, program: Builder, style: int) -> None:
        scaling = ("multiply" if style == ops.TORCH else "divide") if self.scale else None
        program.convert(self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name, scaling)


@dataclass(frozen=True)
class Normalize(Step):
    mean: Colour
    std: Colour

    def add_to(self, program: Builder, style: int) -> None:
        mean, deviation = (np.atleast_1d(np.asarray(values, np.float64)) for values in (self.mean, self.std))
        covered(mean.ndim == deviation.ndim == 1, "its mean or std is not a list of numbers")
        program.normalize(mean.tolist(), deviation.tolist())


def for_mask(step: Step, fill: Colour = 0) -> Step | None:
    """What `step` does to a mask beside the image: the same geometry, and no new values."""
    if isinstance(step, Resize | RandomResizedCrop):
        return replace(step, interpolation="nearest")
    if isinstance(step, Pad | RandomCrop):
        return replace(step, fill=fill)
    return step if isinstance(step, CenterCrop | RandomHorizontalFlip | RandomVerticalFlip) else None


@cache
def _pillow_adapts_its_order() -> bool:
    """Newer Pillows go down first for a mostly vertical shrink, which changes the rounding."""
    from PIL import Image

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 12), np.uint8))
    return image.resize((11, 9)) != image.resize((11, 24)).resize((11, 9))


def _whole_numbers(value: Any, lengths: tuple[int, ...], least: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    fits = len(values) in lengths and all(
        isinstance(number, Integral) and int(number) >= least for number in values
    )
    covered(fits, f"no kernel takes the size {value!r}")
    return list(map(int, values))


def _pair(size: Size) -> tuple[int, int]:
    sides = _whole_numbers(size, (1, 2), least=1)
    return sides[0], sides[-1]


def _box_limits(scale: Sequence[float], ratio: Sequence[float]) -> tuple[float, ...]:
    in_order = len(scale) == len(ratio) == 2 and 0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]
    covered(in_order, "its scale and ratio must each be (least, most)")
    return (*scale, *ratio)


def _pad(
    program: Builder,
    padding: Size,
    fill: Colour,
    mode: str,
    least: tuple[int, int] = (0, 0),
    split: bool = False,
) -> None:
    covered(mode in ops.PADDING_MODES, f"no kernel pads with {mode!r}")
    sides = (_whole_numbers(padding, (1, 2, 4), least=0) * 4)[:4]
    colour = program.pixel(fill if mode == "constant" else 0, "fill")
    program.add(ops.PAD, *sides, *least, split, ops.PADDING_MODES.index(mode), constants=colour)
