"""Padding, with a colour or with the image's own pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastimg.augment.boxes import ImageObjects
from fastimg.augment.builder import Builder, Colour, Size, Step, whole_numbers
from fastimg.augment.kernels import targets
from fastimg.augment.kernels.calls import Context
from fastimg.augment.kernels.draws import slots, stretched, unit
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.views import Axis, View, copy, copy_values, fill, flipped, window
from fastimg.augment.op import Constants, MaskRules, Op, Outcome, Parameters, Reads, Writes, require
from fastimg.augment.plan import TORCH

MODES = ("constant", "edge", "reflect", "symmetric")
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)


@dataclass(frozen=True)
class Pad(Step):
    """Adds a border.

    Args:
        padding: Pixels to add: one number for all sides, two for left/right and top/bottom, or four for left,
            top, right and bottom.
        fill: The colour of "constant" padding: a number, or one for each channel.
        padding_mode: "constant", "edge", "reflect" (which doesn't repeat the edge pixel) or "symmetric"
            (which does). Images with boxes take only "constant".

    Example:
        step = augment.Pad(2, padding_mode="reflect")
    """

    padding: Size
    fill: Colour = 0
    padding_mode: str = "constant"

    def add_to(self, builder: Builder) -> None:
        add_padding(builder, self.padding, self.fill, self.padding_mode)


@dataclass(frozen=True)
class RandomZoomOut(Step):
    """Puts the image at a random place on a larger canvas of the same aspect ratio.

    Args:
        fill: The canvas's colour: a number, or one for each channel.
        side_range: The least and the most by which the sides are multiplied.
        p: The probability that an image is changed.

    Example:
        step = augment.RandomZoomOut(fill=(123, 117, 104), side_range=(1, 2))
    """

    fill: Colour = 0
    side_range: Sequence[float] = (1.0, 4.0)
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        in_order = len(self.side_range) == 2 and 1 <= self.side_range[0] <= self.side_range[1]
        require(in_order, "its side_range must be (least, most), and at least 1")
        colour = builder.pixel(self.fill, "fill")
        with builder.maybe(self.p):
            builder.add(ZoomOut(0, 0, 0, 0, 0, 0, False, CONSTANT, colour, *self.side_range))


@dataclass(frozen=True)
class RuntimePad(Step):
    """The first four slots have the padding: left, top, right and bottom."""

    fill: Colour
    padding_mode: str

    def add_to(self, builder: Builder) -> None:
        colour = builder.pixel(self.fill, "fill")
        builder.add(RuntimePadding(0, 0, 0, 0, 0, 0, False, MODES.index(self.padding_mode), colour))


def add_padding(
    builder: Builder,
    padding: Size,
    colour: Colour,
    mode: str,
    min_size: tuple[int, int] = (0, 0),
    centred: bool = False,
) -> None:
    require(mode in MODES, f"no kernel pads with {mode!r}")
    left, top, right, bottom = (whole_numbers(padding, (1, 2, 4), least=0) * 4)[:4]
    pixel = builder.pixel(colour if mode == "constant" else 0, "fill")
    builder.add(Padding(left, top, right, bottom, *min_size, centred, MODES.index(mode), pixel))


@dataclass
class Margins(Parameters):
    above: int
    before: int


@dataclass(frozen=True)
class Padding(Op):
    left: int
    top: int
    right: int
    bottom: int
    min_height: int
    min_width: int
    centred: bool
    """What an image lacks of the least size is split between its sides. Otherwise each side gets all of it."""
    mode: int
    colour: Constants

    moves_pixels = True
    parameters = Margins
    only_copies = True

    def access(self) -> tuple[Reads, Writes]:
        return Reads.ANY, Writes.PART if self.mode == CONSTANT else Writes.IMAGE

    def for_masks(self, rules: MaskRules) -> Op:
        require(0 <= rules.fill <= 255, "its fill for masks is outside 0 to 255")
        return replace(self, colour=rules.colour())

    def plan(self, margins: Margins, rng: int) -> int:
        size = margins.height, margins.width
        margins.above, margins.height = _padded(size[0], self.top, self.bottom, self.min_height, self.centred)
        margins.before, margins.width = _padded(size[1], self.left, self.right, self.min_width, self.centred)
        is_needless = self.min_height and (margins.height, margins.width) == size
        return Outcome.SKIPPED.value if is_needless else Outcome.PLANNED.value

    def why_boxes_cannot_follow(self) -> str | None:
        return None if self.mode == CONSTANT else "only constant padding has no copies of the objects in it"

    def move_boxes(self, margins: Margins, objects: ImageObjects, rng: int) -> int:
        taller, wider = margins.height - objects.height, margins.width - objects.width
        if self.centred:  # torchvision rounds half an odd margin down for pixels, but to even for boxes
            targets.shift(objects, np.rint(wider / 2), np.rint(taller / 2))
        else:
            targets.shift(objects, margins.before, margins.above)
        if taller or wider or not self.min_height:  # padding that is there only if needed may be left out
            targets.clamp(objects, margins.height, margins.width)
        return Outcome.PLANNED.value

    def run(self, margins: Margins, target: View, source: View, context: Context) -> bool:
        if self.mode != CONSTANT:
            _repeat(target, source, margins.above, margins.before, self.mode)
            return True
        source = flipped(source, False) if context.down.step < 0 else source
        source = flipped(source, True) if context.across.step < 0 else source
        top = _start(context.down, margins.above, source.height)
        left = _start(context.across, margins.before, source.width)
        # Only a part is wanted, so the source may reach over any edge of the target.
        fill(target, self.colour)
        y, x = max(top, 0), max(left, 0)
        height = min(top + source.height, target.height) - y
        width = min(left + source.width, target.width) - x
        if height > 0 and width > 0:
            copy(window(target, y, x, height, width), window(source, y - top, x - left, height, width))
        return True


@dataclass(frozen=True)
class RuntimePadding(Padding):
    def plan(self, margins: Margins, rng: int) -> int:
        sides = slots(rng)
        left, top, right, bottom = int(sides[0]), int(sides[1]), int(sides[2]), int(sides[3])
        margins.above, margins.height = top, margins.height + top + bottom
        margins.before, margins.width = left, margins.width + left + right
        return Outcome.FAILED.value if min(left, top, right, bottom) < 0 else Outcome.PLANNED.value


@dataclass(frozen=True)
class ZoomOut(Padding):
    min_factor: float
    max_factor: float

    def plan(self, margins: Margins, rng: int) -> int:
        height, width = margins.height, margins.width
        factor = stretched(rng, self.min_factor, self.max_factor)
        margins.height, margins.width = int(np.float32(height) * factor), int(np.float32(width) * factor)
        margins.before = int(np.float32(margins.width - width) * np.float32(unit(rng, TORCH)))
        margins.above = int(np.float32(margins.height - height) * np.float32(unit(rng, TORCH)))
        return Outcome.PLANNED.value


@inlined
def _padded(length: int, before: int, after: int, least: int, centred: bool) -> tuple[int, int]:
    """The padding before the image on one axis, and the length with all padding."""
    length += before + after
    short = max(least - length, 0)
    return (before + short // 2, length + short) if centred else (before + short, length + 2 * short)


@inlined
def _start(axis: Axis, before: int, length: int) -> int:
    """Where the image begins in the wanted part of the padded image, which may be flipped."""
    return before - axis.start if axis.step > 0 else axis.start - (before + length - 1)


@inlined
def _mirrored(place: int, length: int, mode: int) -> int:
    """The place inside an image that padding repeats at `place`."""
    if mode == EDGE or length == 1:
        return min(max(place, 0), length - 1)
    period = 2 * length - (2 if mode == REFLECT else 0)
    place %= period
    return place if place < length else period - place - (0 if mode == REFLECT else 1)


@part
def _repeat(target: View, source: View, top: int, left: int, mode: int) -> None:
    copy(window(target, top, left, source.height, source.width), source)
    for x in range(target.width):
        if not left <= x < left + source.width:
            inside = left + _mirrored(x - left, source.width, mode)
            for channel in range(target.channels):
                first = target.address + channel * target.plane + top * target.row
                to, start = first + x * target.pixel, first + inside * target.pixel
                copy_values(to, target.row, start, target.row, source.height, target.size)
    for y in range(target.height):
        if not top <= y < top + source.height:
            inside = top + _mirrored(y - top, source.height, mode)
            copy(window(target, y, 0, 1, target.width), window(target, inside, 0, 1, target.width))
