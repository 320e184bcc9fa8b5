"""Steps that enclose others, and choose among them for each image."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastimg.augment.builder import Builder, Step, torch_chance
from fastimg.augment.distribution import Distribution
from fastimg.augment.formats import Library
from fastimg.augment.kernels.draws import draw_amount, slots
from fastimg.augment.op import Constants, Op, Outcome, Parameters, Reads, Writes, require
from fastimg.augment.plan import NUMPY, PYTHON, TORCH
from fastimg.augment.tree import Pick


@dataclass(frozen=True)
class Identity(Step):
    """Changes nothing, which is useful as an option in `RandomChoice`. It has no arguments.

    Example:
        step = augment.RandomChoice([augment.Identity(), augment.GaussianBlur(3)])
    """

    def add_to(self, builder: Builder) -> None:
        pass


@dataclass(frozen=True)
class Compose(Step):
    """Runs steps in turn, as one step. A `Loader` takes a plain list, so this is for nesting.

    Args:
        transforms: The steps.

    Example:
        zoom = augment.Compose([augment.CenterCrop(20), augment.Resize(28)])
        step = augment.RandomChoice([zoom, augment.RandomRotation(10)])
    """

    transforms: Sequence[Step]

    def add_to(self, builder: Builder) -> None:
        builder.each(self.transforms)


@dataclass(frozen=True)
class RandomApply(Step):
    """Runs all of some steps on an image, or none of them.

    Args:
        transforms: The steps. They must not change the images' type or number of channels.
        p: The probability that they run.

    Example:
        step = augment.RandomApply([augment.GaussianBlur(3)], p=0.2)
    """

    transforms: Sequence[Step]
    p: float = 0.5

    def add_to(self, builder: Builder) -> None:
        # v1 skips them if `p < torch.rand(1)`.
        When(self.transforms, torch_chance(self.p, builder.library is Library.V1), TORCH).add_to(builder)


@dataclass(frozen=True)
class RandomChoice(Step):
    """Runs one of some steps, drawn for each image.

    Args:
        transforms: The steps to choose from. They must not change the images' type or number of channels.
        p: A weight for each step. They need not add up to 1. None makes them equal.
        picks: How many different steps are drawn. They run in the order drawn.

    Example:
        step = augment.RandomChoice([augment.RandomRotation(15), augment.GaussianBlur(3)], p=[3, 1])
    """

    transforms: Sequence[Step]
    p: Sequence[float] | None = None
    picks: int = 1

    def add_to(self, builder: Builder) -> None:
        weights = [1.0] * len(self.transforms) if self.p is None else list(map(float, self.p))
        is_valid = (
            len(weights) == len(self.transforms) and 0 < sum(weights) < float("inf") and min(weights) >= 0
        )
        require(is_valid, "it needs some steps, and a weight of at least 0 for each")
        require(1 <= self.picks <= sum(weight > 0 for weight in weights), "it has too few steps to pick from")
        source, pick = {Library.V1: (PYTHON, Pick.WEIGHTED), Library.V2: (TORCH, Pick.RACE)}.get(
            builder.library if self.picks == 1 else Library.TIMM, (NUMPY, Pick.WEIGHTED)
        )
        builder.some_of(self.transforms, source, pick, weights, self.picks)


@dataclass(frozen=True)
class RandomOrder(Step):
    """Runs all of some steps, in an order drawn for each image.

    Args:
        transforms: The steps. They must not change the images' type or number of channels.

    Example:
        step = augment.RandomOrder([augment.RandomRotation(15), augment.RandomErasing()])
    """

    transforms: Sequence[Step]

    def add_to(self, builder: Builder) -> None:
        builder.shuffled(self.transforms, PYTHON if builder.library is Library.V1 else TORCH)


@dataclass(frozen=True)
class When(Step):
    """Runs the steps if the source's number is below `chance`."""

    steps: Sequence[Step]
    chance: float
    source: int

    def add_to(self, builder: Builder) -> None:
        with builder.maybe(self.chance, self.source):
            builder.each(self.steps)


@dataclass(frozen=True)
class OneOf(Step):
    """Runs the step whose index the source draws."""

    steps: Sequence[Step]
    source: int

    def add_to(self, builder: Builder) -> None:
        require(self.steps, "it has nothing to choose from")
        builder.some_of(self.steps, self.source, Pick.INDEX, [1] * len(self.steps))


@dataclass(frozen=True)
class DrawIntoSlot(Step):
    """Draws a number into a slot, for a library that draws its parameters in one order and uses them in another."""

    slot: int
    distribution: Distribution

    def add_to(self, builder: Builder) -> None:
        builder.add(DrawAhead(self.slot, self.distribution.encoded()), rng_mask=self.distribution.rng_mask)


@dataclass(frozen=True)
class DrawAhead(Op):
    slot: int
    distribution: Constants

    moves_pixels = False
    only_copies = True

    def access(self) -> tuple[Reads, Writes]:
        return Reads.ANY, Writes.NOTHING

    def plan(self, image: Parameters, rng: int) -> int:
        slots(rng)[self.slot] = draw_amount(self.distribution, rng, 1.0)
        return Outcome.SKIPPED.value
