"""Mirroring."""

from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Step
from fastimg.augment.op import Outcome, Window, WindowOp


@dataclass(frozen=True)
class RandomHorizontalFlip(Step):
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        with builder.maybe(self.p):
            builder.add(Flip(horizontal=True))


@dataclass(frozen=True)
class RandomVerticalFlip(Step):
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        with builder.maybe(self.p):
            builder.add(Flip(horizontal=False))


@dataclass(frozen=True)
class Flip(WindowOp):
    horizontal: bool

    is_random = False

    def plan(self, window: Window, stream: np.uint64) -> int:
        window.flip_x, window.flip_y = self.horizontal, not self.horizontal
        return Outcome.PLANNED.value
