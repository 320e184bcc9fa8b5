"""Mirroring."""

from dataclasses import dataclass

from fastimg.augment.boxes import ImageObjects
from fastimg.augment.builder import Builder, Step
from fastimg.augment.kernels import targets
from fastimg.augment.op import Outcome, Window, WindowOp


@dataclass(frozen=True)
class RandomHorizontalFlip(Step):
    """Mirrors some of the images left to right.

    Args:
        p: The probability that an image is flipped.

    Example:
        loader = fastimg.Loader(store, 64, transform=[augment.RandomHorizontalFlip()])
    """

    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        with builder.maybe(self.p):
            builder.add(Flip(horizontal=True))


@dataclass(frozen=True)
class RandomVerticalFlip(Step):
    """Mirrors some of the images top to bottom.

    Args:
        p: The probability that an image is flipped.

    Example:
        step = augment.RandomVerticalFlip(p=0.25)
    """

    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        with builder.maybe(self.p):
            builder.add(Flip(horizontal=False))


@dataclass(frozen=True)
class Mirror(Step):
    horizontal: bool

    def add_to(self, builder: Builder) -> None:
        builder.add(Flip(self.horizontal))


@dataclass(frozen=True)
class Flip(WindowOp):
    horizontal: bool

    def plan(self, window: Window, rng: int) -> int:
        window.flip_x, window.flip_y = self.horizontal, not self.horizontal
        return Outcome.PLANNED.value

    def move_boxes(self, window: Window, objects: ImageObjects, rng: int) -> int:
        targets.mirror(
            objects, 0 if self.horizontal else 1, window.width if self.horizontal else window.height
        )
        return Outcome.PLANNED.value
