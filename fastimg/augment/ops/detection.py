"""Steps that need an image's boxes: cropping around them, clamping them and dropping them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.boxes import ImageObjects
from fastimg.augment.builder import Builder, Step
from fastimg.augment.distribution import Distribution
from fastimg.augment.kernels import targets
from fastimg.augment.kernels.draws import draw_amount, stretched, unit
from fastimg.augment.kernels.jit import inlined
from fastimg.augment.kernels.simd import f32, u8
from fastimg.augment.op import Constants, Op, Outcome, Parameters, Reads, Window, WindowOp, Writes, require
from fastimg.augment.ops.crop import box_limits, crop_boxes
from fastimg.augment.plan import TORCH

_MAX_TRIALS = 1_000_000  # torchvision never gives up, and so hangs where no crop will do
_NEEDS_BOXES = "it needs boxes, and there are none here"


@dataclass(frozen=True)
class RandomIoUCrop(Step):
    """SSD's crop, which holds the centre of at least one box. Boxes whose centre it misses become all zeros.

    Follow it with `SanitizeBoundingBoxes`, which drops those.

    Args:
        min_scale: The least share of each side that is kept.
        max_scale: The greatest.
        min_aspect_ratio: The crop's least width over height.
        max_aspect_ratio: Its greatest.
        sampler_options: One of these is drawn, as the intersection over union that the crop must reach with some
            box. From 1 up, the image stays whole. None is `(0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)`.
        trials: How many crops are tried before another option is drawn.

    Example:
        steps = [augment.RandomIoUCrop(min_scale=0.5), augment.SanitizeBoundingBoxes()]
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] | None = None
    trials: int = 40

    def add_to(self, builder: Builder) -> None:
        require(builder.has_boxes, _NEEDS_BOXES)
        require(self.max_scale <= 1 <= self.trials, "its max_scale is above 1, or it has no trials")
        limits = box_limits((self.min_scale, self.max_scale), (self.min_aspect_ratio, self.max_aspect_ratio))
        options = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1) if self.sampler_options is None else self.sampler_options
        builder.add(
            OverlapWindow(*limits, Distribution.choice(options).encoded(), self.trials), rng_mask=1 << TORCH
        )


@dataclass(frozen=True)
class SanitizeBoundingBoxes(Step):
    """Drops the boxes that are too small or reach outside the image, with their labels and other values.

    Args:
        min_size: The least width and height.
        min_area: The least area.

    Example:
        step = augment.SanitizeBoundingBoxes(min_size=2)
    """

    min_size: float = 1.0
    min_area: float = 1.0

    def add_to(self, builder: Builder) -> None:
        require(builder.has_boxes, _NEEDS_BOXES)
        builder.add(DropBoxes(self.min_size, self.min_area))


@dataclass(frozen=True)
class ClampBoundingBoxes(Step):
    """Cuts the boxes off at the image's edges. It has no arguments.

    Example:
        step = augment.ClampBoundingBoxes()
    """

    def add_to(self, builder: Builder) -> None:
        if builder.has_boxes:
            builder.add(Clamp(is_for_points=False))


@dataclass(frozen=True)
class ClampKeyPoints(Step):
    """Moves keypoints that are outside the image to its nearest pixel. It has no arguments.

    Example:
        step = augment.ClampKeyPoints()
    """

    def add_to(self, builder: Builder) -> None:
        if builder.has_boxes:
            builder.add(Clamp(is_for_points=True))


@dataclass(frozen=True)
class OverlapWindow(WindowOp):
    min_scale: float
    max_scale: float
    min_ratio: float
    max_ratio: float
    overlaps: Constants
    trials: int

    library_hangs = True

    def move_boxes(self, window: Window, objects: ImageObjects, rng: int) -> int:
        height, width = objects.height, objects.width
        for _ in range(_MAX_TRIALS // self.trials + 1):
            wanted = draw_amount(self.overlaps, rng, 1.0)
            if wanted >= 1:
                return Outcome.SKIPPED.value
            for _ in range(self.trials):
                window.width = int(np.float32(width) * stretched(rng, self.min_scale, self.max_scale))
                window.height = int(np.float32(height) * stretched(rng, self.min_scale, self.max_scale))
                if not (window.height and self.min_ratio <= window.width / window.height <= self.max_ratio):
                    continue
                window.left = int(np.float32(width - window.width) * np.float32(unit(rng, TORCH)))
                window.top = int(np.float32(height - window.height) * np.float32(unit(rng, TORCH)))
                if _overlaps(window, objects, wanted):
                    for number in range(objects.box_count):
                        if not _holds_centre(window, objects, number):
                            box = f32(objects.boxes + 16 * number)  # the crop takes this corner to 0
                            box[0], box[1], box[2], box[3] = window.left, window.top, window.left, window.top
                    return crop_boxes(window, objects)
        return Outcome.FAILED.value

    def failure(self, height: int, width: int) -> str:
        return "no crop overlaps a box enough; add 1.0 to sampler_options, which leaves such an image whole"


@inlined
def _holds_centre(window: Window, objects: ImageObjects, number: int) -> bool:
    left, top, right, bottom = targets.box_at(objects, number)
    x, y = (left + right) / 2, (top + bottom) / 2
    return window.left < x < window.left + window.width and window.top < y < window.top + window.height


@inlined
def _overlaps(window: Window, objects: ImageObjects, wanted: float) -> bool:
    """Whether it holds the centre of a box with which it has that intersection over union."""
    for number in range(objects.box_count):
        if u8(objects.is_kept)[number] and _holds_centre(window, objects, number):
            left, top, right, bottom = targets.box_at(objects, number)
            across = min(right, np.float32(window.left + window.width)) - max(left, np.float32(window.left))
            down = min(bottom, np.float32(window.top + window.height)) - max(top, np.float32(window.top))
            shared = max(across, np.float32(0)) * max(down, np.float32(0))
            union = (right - left) * (bottom - top) + np.float32(window.height * window.width) - shared
            if not shared / union < np.float32(wanted):
                return True
    return False


class _OnBoxes(Op):
    moves_pixels = False
    only_copies = True

    def access(self) -> tuple[Reads, Writes]:
        return Reads.ANY, Writes.NOTHING


@dataclass(frozen=True)
class DropBoxes(_OnBoxes):
    min_size: float
    min_area: float

    def move_boxes(self, image: Parameters, objects: ImageObjects, rng: int) -> int:
        for number in range(objects.box_count):
            left, top, right, bottom = targets.box_at(objects, number)
            width, height = right - left, bottom - top
            is_large = min(width, height) >= np.float32(self.min_size)
            is_inside = min(left, top) >= 0 and right <= image.width and bottom <= image.height
            if not (is_large and is_inside and width * height >= np.float32(self.min_area)):
                u8(objects.is_kept)[number] = 0
        return Outcome.PLANNED.value


@dataclass(frozen=True)
class Clamp(_OnBoxes):
    is_for_points: bool

    def move_boxes(self, image: Parameters, objects: ImageObjects, rng: int) -> int:
        if self.is_for_points:
            targets.clamp_corners(objects.points, objects.point_count, image.width - 1, image.height - 1)
        else:
            targets.clamp(objects, image.height, image.width)
        return Outcome.PLANNED.value
