"""Turns steps, which are transforms as users know them, into a tree of ops, which are what kernels run."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from numbers import Integral
from typing import Protocol

import numpy as np

from fastimg.augment.formats import MAX_SIDE, Backend, ImageFormat, Library, to_bytes
from fastimg.augment.op import Constants, MaskRules, Op, Unsupported, Writes, require, wanted_ops
from fastimg.augment.plan import TORCH
from fastimg.augment.program import Program
from fastimg.augment.tree import Chain, Leaf, Maybe, Node, Pick, Shuffled, SomeOf, leaves
from fastimg.errors import UsageError

Size = int | Sequence[int]
Colour = float | Sequence[float]


class DependsOnStrides(Unsupported):
    """The step's result depends on its input's strides. Fusing earlier steps would change those, so none is fused."""


class Step(ABC):
    """A transform as users know it, with torchvision's name and arguments. It expands to one or more ops."""

    @abstractmethod
    def add_to(self, builder: "Builder") -> None: ...


@dataclass(frozen=True)
class Configured(Step):
    """A step with its name for messages, and the arithmetic and the draws that it has to match."""

    step: Step
    label: str
    backend: Backend
    masks: MaskRules | None = None
    library: Library = Library.V2

    def add_to(self, builder: "Builder") -> None:
        builder.configure(self.label, self.backend, self.masks, self.library)
        self.step.add_to(builder)


class Deferred(Protocol):
    """A change of values that is put off, so that it can absorb the next ones and run after any crops."""

    def to_op(self) -> Op: ...


class Builder:
    """Steps add their ops to it. `dtype`, `channels` and `backend` describe the images at that point."""

    def __init__(self, source: ImageFormat, *, has_boxes: bool = False) -> None:
        self.source = source
        self.has_boxes = has_boxes
        self.dtype = source.dtype
        self.channels = source.channels
        self.deferred: Deferred | None = None
        self.backend = Backend.PILLOW
        self.library = Library.V2
        self.rng_mask = 0
        """A bit for each generator that the ops draw from."""
        self.noises = 0
        """How many ops make noise."""
        self._masks: MaskRules | None = None
        self._label = ""
        self._deferred_by = ""
        self._nodes: tuple[Node, ...] = ()

    def after(self, step: Step) -> "Builder":
        """A builder with `step` added. This one stays as it is, also if the step is refused."""
        other = copy.copy(self)
        step.add_to(other)
        return other

    def configure(self, label: str, backend: Backend, masks: MaskRules | None, library: Library) -> None:
        self._label, self.backend, self._masks, self.library = label, backend, masks, library

    def add(self, op: Op, dtype: str = "", channels: int = 0, rng_mask: int = 0) -> None:
        """`dtype` and `channels` are those of the op's result, where it changes them."""
        self.rng_mask |= rng_mask
        if not op.only_copies:
            self._require_picture()
        numbers = [value for value in astuple(op) if not isinstance(value, Constants)]
        require(all(abs(value) <= MAX_SIDE for value in numbers), "an argument is too large or not a number")
        mask_op = op.for_masks(self._masks) if op.moves_pixels and self._masks else None
        if self.has_boxes and (reason := op.why_boxes_cannot_follow()):
            raise Unsupported(reason)
        dtype, channels = dtype or self.dtype, channels or self.channels
        self._append(Leaf(op, mask_op, dtype, channels, self._label, self.has_boxes))
        self.dtype, self.channels = dtype, channels
        wanted_ops[type(op)] = None

    def defer(self, change: Deferred, dtype: str) -> None:
        """`change` replaces any deferred change, so it must include that one. Its result has `dtype`."""
        self._require_picture()
        self.deferred, self._deferred_by, self.dtype = change, self._label, dtype

    @contextmanager
    def maybe(self, chance: float, source: int | None = None) -> Iterator[None]:
        """The ops added within the block run if `torch.rand(1) < chance`.

        With a `source`, they run if its number is below `chance`, which is then not rounded to float32.
        """
        require(abs(chance) <= MAX_SIDE, "its chance is not a number")
        chance, source = (torch_chance(chance), TORCH) if source is None else (chance, source)
        with self._enclosing() as nodes:
            yield
        self._append(Maybe(tuple(nodes), source, chance), source)

    def each(self, steps: Sequence[Step]) -> None:
        """Adds steps that are enclosed by the current one."""
        for step in steps:
            require(isinstance(step, Step), f"{step!r} is not a step from fastimg.augment")
            outer = self._label, self.backend, self._masks, self.library
            step.add_to(self)
            self.configure(*outer)

    def some_of(
        self, steps: Sequence[Step], source: int, pick: Pick, weights: Sequence[float], picks: int = 1
    ) -> None:
        self._append(SomeOf(self._branches(steps), source, pick, tuple(weights), picks), source)

    def shuffled(self, steps: Sequence[Step], source: int, first: Sequence[Step] = ()) -> None:
        """The order of `steps` is drawn, then the `first` run, and then `steps`."""
        self._append(Shuffled(self._branches([*first, *steps]), source, len(steps)), source)

    def pixel(self, value: Colour | str, what: str) -> Constants:
        """A number, or one for each channel, as a pixel of the current type."""
        try:
            values = np.array(value, np.float64)
        except (TypeError, ValueError):
            raise Unsupported(f"its {what} is not a number or a list of numbers") from None
        require(
            values.shape in ((), (1,), (self.channels,)), f"its {what} doesn't fit {self.channels} channels"
        )
        if "int" in self.dtype:
            least, most = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
            require(((values >= least) & (values <= most)).all(), f"its {what} is outside {least} to {most}")
        return to_bytes(np.resize(values, self.channels), self.dtype)

    @property
    def tree(self) -> Node:
        """The ops added so far, without the deferred change."""
        return Chain(self._nodes)

    def build(self, *, planar: bool) -> Program:
        done = copy.copy(self)
        done._add_deferred()
        result = ImageFormat(self.dtype, self.channels, planar)
        return Program(Chain(done._nodes), self.source, result, self.rng_mask, self.noises)

    def _require_picture(self) -> None:
        source = self.source
        reason = (
            f"only crops, flips and padding have kernels for {source.dtype} with {source.channels} channel(s)"
        )
        require(source.is_picture, reason)

    @contextmanager
    def _enclosing(self) -> Iterator[list[Node]]:
        """Diverts the nodes that the block adds into the list. They will run on only some images."""
        outer, before = (self._nodes, self.deferred, self._deferred_by), (self.dtype, self.channels)
        self._nodes, self.deferred = (), None
        nodes: list[Node] = []
        yield nodes
        require((self.dtype, self.channels) == before, "it changes the type or channels of only some images")
        self._add_deferred()
        nodes += self._nodes
        self._nodes, self.deferred, self._deferred_by = outer

    def _branches(self, steps: Sequence[Step]) -> tuple[Node, ...]:
        branches = []
        for step in steps:
            with self._enclosing() as nodes:
                self.each([step])
            branches.append(nodes[0] if len(nodes) == 1 else Chain(tuple(nodes)))
        return tuple(branches)

    def _append(self, node: Node, source: int | None = None) -> None:
        self.rng_mask |= 0 if source is None else 1 << source
        # Crops and flips don't read values, so a deferred change can move past them and touch fewer pixels.
        if any(leaf.op.access()[1] not in (Writes.WINDOW, Writes.NOTHING) for leaf in leaves(node)):
            self._add_deferred()
        self._nodes += (node,)

    def _add_deferred(self) -> None:
        if self.deferred is not None:
            self._nodes += (Leaf(self.deferred.to_op(), None, self.dtype, self.channels, self._deferred_by),)
            self.deferred = None


def compile_steps(
    steps: Sequence[Step], source: ImageFormat, *, planar: bool, has_boxes: bool = False
) -> Program:
    """For arrays: the results are Pillow's while the images are uint8, and torchvision's once they are floats."""
    builder = Builder(source, has_boxes=has_boxes)
    for step in steps:
        backend = Backend.PILLOW if builder.dtype == "uint8" else Backend.TORCH_V2
        try:
            builder = builder.after(Configured(step, repr(step), backend, MaskRules(Backend.PILLOW)))
        except UsageError as error:
            raise UsageError(f"{step!r} can't run: {error}") from None
    return builder.build(planar=planar)


def torch_chance(p: float, is_inclusive: bool = False) -> float:
    """The number that a draw is below if `torch.rand(1) < p`, or `<= p`. torch compares in float32."""
    rounded = float(np.float32(p))
    return math.nextafter(rounded, math.inf) if is_inclusive else rounded


def as_range(
    given: float | Sequence[float], around: Callable[[float], tuple[float, float]]
) -> tuple[float, float]:
    """torchvision takes `(least, most)`, or one number that stands for a range."""
    low, high = around(float(given)) if np.ndim(given) == 0 else given  # type: ignore[arg-type, misc]
    return float(low), float(high)


def whole_numbers(value: Size | None, lengths: tuple[int, ...], least: int) -> list[int]:
    """`value` as a list of ints of at least `least`, whose length is one of `lengths`."""
    values: list[object] = list(value) if isinstance(value, Sequence) else [value]
    numbers = [int(number) for number in values if isinstance(number, Integral)]
    fits = len(numbers) == len(values) and len(numbers) in lengths and min(numbers) >= least
    require(fits, f"no kernel takes the size {value!r}")
    return numbers


def height_and_width(size: Size) -> tuple[int, int]:
    sides = whole_numbers(size, (1, 2), least=1)
    return sides[0], sides[-1]
