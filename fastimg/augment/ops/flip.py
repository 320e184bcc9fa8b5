"""Mirroring."""

from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Step
from fastimg.augment.op import Op, Outcome, Reads, Window, Writes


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
class Flip(Op):
    horizontal: bool

    is_random = False
    moves_pixels = True
    parameters = Window

    def access(self) -> tuple[Reads, Writes]:
        return Reads.ANY, Writes.WINDOW

    def plan(self, window: Window, stream: np.uint64) -> int:
        window.flip_x, window.flip_y = self.horizontal, not self.horizontal
        return Outcome.PLANNED.value
