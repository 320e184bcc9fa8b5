"""Steps that enclose others, and choose among them for each image."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastimg.augment.builder import Builder, Step, require


@dataclass(frozen=True)
class Identity(Step):
    def add_to(self, builder: Builder) -> None:
        pass


@dataclass(frozen=True)
class Compose(Step):
    transforms: Sequence[Step]

    def add_to(self, builder: Builder) -> None:
        builder.each(self.transforms)


@dataclass(frozen=True)
class RandomApply(Step):
    transforms: Sequence[Step]
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        with builder.maybe(self.p):
            builder.each(self.transforms)


@dataclass(frozen=True)
class RandomChoice(Step):
    transforms: Sequence[Step]
    p: Sequence[float] | None = None

    def add_to(self, builder: Builder) -> None:
        weights = [1.0] * len(self.transforms) if self.p is None else list(map(float, self.p))
        is_sound = (
            len(weights) == len(self.transforms) and 0 < sum(weights) < float("inf") and min(weights) >= 0
        )
        require(is_sound, "it needs some steps, and a weight of at least 0 for each")
        builder.one_of(self.transforms, weights)


@dataclass(frozen=True)
class RandomOrder(Step):
    transforms: Sequence[Step]

    def add_to(self, builder: Builder) -> None:
        builder.shuffled(self.transforms)
