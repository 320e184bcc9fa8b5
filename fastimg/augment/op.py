"""What an op declares about itself. docs/architecture.md shows how to add one."""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import ClassVar, NamedTuple

import numpy as np

from fastimg.augment.formats import Backend
from fastimg.errors import UsageError

Constants = bytes
"""An op's table or colour. Compiled code sees its address."""


class Unsupported(UsageError):
    """No kernel gives this step's exact result for these images. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


class Reads(IntEnum):
    """The layout that an op's kernel needs. An image in another layout is copied first."""

    ANY = 0
    """Any strides, negative ones too."""
    ROWS = 1
    """The pixels of each row lie side by side, left to right."""
    DENSE = 2
    """No gaps, and the target's order of axes."""
    PLANES = 3
    """Dense, and planar, as the target then is too."""


class Writes(IntEnum):
    """What an op's kernel produces."""

    NOTHING = 0
    """The op has no kernel to run: it changes only boxes, or it changes only values and the image is a mask."""
    WINDOW = 1
    """It plans a `Window` and has no kernel: crops and flips only change strides."""
    IN_PLACE = 2
    IMAGE = 3
    PART = 4
    """A new image, of which it computes only what the windows after it keep."""
    OVER = 5
    """A new image, whose target may be its source. That keeps fewer bytes in the core's cache."""


class Outcome(IntEnum):
    """The result of planning an op for one image."""

    FAILED = 0
    SKIPPED = 1
    PLANNED = 2


@dataclass
class Parameters:
    """An op's entry in one image's plan. Subclasses add numbers, which start as 0."""

    row: int
    """The address of the op's row in its program's table."""
    height: int
    """With `width`, the image's size: before the op when `plan` is called, and after it from then on."""
    width: int


@dataclass
class Window(Parameters):
    top: int
    left: int
    flip_y: bool
    flip_x: bool


class MaskRules(NamedTuple):
    """How the masks beside an image are resized and padded."""

    backend: Backend
    fill: float = 0

    def colour(self) -> Constants:
        return bytes([int(self.fill)] * 4)


@dataclass(frozen=True)
class Op:
    """One operation on an image. Its fields are its arguments, and it may have three methods that Numba compiles:

    `plan(self, parameters, rng) -> Outcome` draws from `rng` and fills in the parameters. Without it,
    the op always runs and keeps the image's size.

    `run(self, parameters, target, source, context) -> True` writes `target`. A kernel that raises gives False.

    `move_boxes(self, parameters, objects, rng) -> Outcome` follows `plan` where the images have boxes. An op
    that chooses by the boxes fills in its parameters here.
    """

    # No default, because a wrong one would spoil masks in silence.
    moves_pixels: ClassVar[bool]
    """Whether the op is geometric. Masks then follow it through `for_masks`, and boxes through `move_boxes`."""
    library_hangs: ClassVar[bool] = False
    """Where planning this op fails, its library would loop for ever, so fastimg must not fall back on it."""

    parameters: ClassVar[type[Parameters]] = Parameters
    only_copies: ClassVar[bool] = False
    """Whether the op only copies values, and so takes any type and any number of channels."""

    def __init_subclass__(cls) -> None:
        if "is_abstract" in vars(cls):
            return
        missing = [name for name in ("moves_pixels", "access") if not _declares(cls, name)]
        if missing:
            raise TypeError(f"the op {cls.__name__} must declare {' and '.join(missing)}")

    def access(self) -> tuple[Reads, Writes]:
        raise NotImplementedError

    def is_exact(self) -> bool:
        """False if its values may differ a little from its library's."""
        return True

    def for_masks(self, rules: MaskRules) -> "Op":
        """The op that moves a mask as this one moves its image. It runs on this one's parameters."""
        raise TypeError(f"the op {type(self).__name__} moves pixels, so it must define for_masks")

    def why_boxes_cannot_follow(self) -> str | None:
        return (
            "no kernel moves boxes with it" if self.moves_pixels and not hasattr(self, "move_boxes") else None
        )

    def failure(self, height: int, width: int) -> str:
        return f"an image of {height}×{width} would become empty or impossibly large"


class WindowOp(Op):
    """A crop or a flip. It has a `plan` and no kernel."""

    is_abstract = True
    moves_pixels = True
    parameters = Window
    only_copies = True

    def access(self) -> tuple[Reads, Writes]:
        return Reads.ANY, Writes.WINDOW

    def for_masks(self, rules: MaskRules) -> Op:
        return self


def _declares(op: type[Op], name: str) -> bool:
    return any(name in vars(kind) for kind in op.__mro__ if kind is not Op)


def record_dtype(kind: type) -> np.dtype:
    """A dataclass as compiled code sees it: a record with the same names, and 8 bytes for each."""
    return np.dtype(
        [(field.name, "f8" if field.type is float else "i8") for field in fields(kind)], align=True
    )


wanted_ops: dict[type[Op], None] = {}
"""An ordered set of the ops that programs have used since compiling last started."""
