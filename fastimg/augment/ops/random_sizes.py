"""Resizing to a size that is drawn for each image."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastimg.augment.builder import Builder, Size, Step, whole_numbers
from fastimg.augment.distribution import Distribution, Shape
from fastimg.augment.op import require
from fastimg.augment.ops.resize import Resize, Rule, WantedSize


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
        side = Distribution.uniform(least, stop, Shape.INTEGER)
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
        factor = Distribution.uniform(self.scale_range[0], self.scale_range[1], Shape.STRETCHED)
        sizing = WantedSize(height, width, rule=Rule.JITTER, distribution=factor.encoded())
        Resize(sizing, self.interpolation, antialias=self.antialias).add_to(builder)
