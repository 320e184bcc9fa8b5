"""What the ops that change values by one drawn amount have in common."""

from dataclasses import dataclass
from typing import ClassVar

from fastimg.augment.builder import Builder, Step
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.formats import Backend, Library
from fastimg.augment.kernels.draws import draw_amount
from fastimg.augment.kernels.jit import rounds_as_torch
from fastimg.augment.op import Constants, Op, Outcome, Reads, Unsupported, Writes, require
from fastimg.augment.plan import TORCH

NO_AMOUNT = Distribution.fixed(0)


@dataclass(frozen=True)
class Adjustment(Op):
    """Subclasses add only `run`, which gets one or three dense planes."""

    distribution: Constants
    backend: int

    moves_pixels = False
    parameters = Amount
    for_floats: ClassVar["type[Adjustment] | None"] = None
    """The op that does the same to float32 tensors."""
    v1_takes_floats: ClassVar[bool] = True
    writes: ClassVar[Writes] = Writes.IMAGE
    matches_torch: ClassVar[bool] = False
    """Whether it gives torchvision's very bytes on a tensor too."""

    def access(self) -> tuple[Reads, Writes]:
        return Reads.PLANES, self.writes

    def is_exact(self) -> bool:
        return self.backend == Backend.PILLOW or (self.matches_torch and rounds_as_torch())

    def plan(self, drawn: Amount, rng: int) -> int:
        drawn.amount = draw_amount(self.distribution, rng, 1.0)
        return Outcome.PLANNED.value


@dataclass(frozen=True)
class Adjust(Step):
    """Adds an `Adjustment`, in its version for the images' type."""

    op: type[Adjustment]
    amount: Distribution = NO_AMOUNT

    def add_to(self, builder: Builder) -> None:
        is_refused = builder.backend is Backend.TORCH_V1 and not self.op.v1_takes_floats
        op = {"uint8": self.op, "float32": None if is_refused else self.op.for_floats}.get(builder.dtype)
        if op is None:
            raise Unsupported(f"it gets {builder.dtype} here, which its kernel doesn't take")
        require(builder.channels in (1, 3), "its kernel takes no alpha channel")
        builder.add(op(self.amount.encoded(), builder.backend), rng_mask=self.amount.rng_mask)


def add_by_chance(builder: Builder, p: float, step: Step) -> None:
    """For the steps whose v1 form compares `torch.rand(1).item()` with `p`, and so doesn't round it."""
    with builder.maybe(p, TORCH if builder.library is Library.V1 else None):
        step.add_to(builder)
