"""What the ops that change uint8 values by one drawn amount have in common."""

from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Step, require
from fastimg.augment.distribution import Amount, Distribution
from fastimg.augment.kernels.amounts import draw_amount
from fastimg.augment.op import Constants, Op, Outcome, Reads, Writes

NO_AMOUNT = Distribution.fixed(0)


@dataclass(frozen=True)
class Adjustment(Op):
    """Subclasses add only `run`, which gets one or three dense planes."""

    distribution: Constants
    backend: int
    is_given: bool

    is_random = True
    moves_pixels = False
    parameters = Amount

    def access(self) -> tuple[Reads, Writes]:
        return Reads.PLANES, Writes.IMAGE

    def is_given_its_amount(self) -> bool:
        return self.is_given

    def plan(self, drawn: Amount, stream: np.uint64) -> int:
        drawn.amount = draw_amount(self.distribution, stream, 0)
        return Outcome.PLANNED.value


@dataclass(frozen=True)
class Adjust(Step):
    op: type[Adjustment]
    amount: Distribution = NO_AMOUNT

    def add_to(self, builder: Builder) -> None:
        require_bytes(builder)
        builder.add(self.op(self.amount.encoded(), builder.backend, self.amount == Distribution.given()))


def require_bytes(builder: Builder) -> None:
    require(builder.dtype == "uint8", f"its kernel takes uint8, and it gets {builder.dtype} here")
    require(builder.channels in (1, 3), "its kernel takes no alpha channel")
