"""The distribution of an op's amount, such as a factor or an angle, in a form that compiled code can draw from."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from enum import IntEnum

import numpy as np

from fastimg.augment.formats import MAX_SIDE
from fastimg.augment.op import Constants, Parameters, record_dtype, require
from fastimg.augment.plan import FROM_SLOT, TORCH


class Family(IntEnum):
    FIXED = 0
    """It takes no random number, unlike a uniform whose ends are equal."""
    UNIT = 1
    """The source's number as it is: `torch.rand(1)`, or what a slot holds."""
    UNIFORM = 2
    STRETCHED = 3
    """`low + torch.rand(1) * (high - low)`, which rounds differently from `uniform_`."""
    INTEGER = 4
    NORMAL = 5
    CHOICE = 6


class Sign(IntEnum):
    """When an amount is negated. Each library tosses its coin in another way."""

    NEVER = 0
    IF_ODD = 1
    IF_LOW = 2
    IF_HIGH = 3


@dataclass(frozen=True)
class DrawRule:
    """How to draw an amount.

    A level is drawn and clipped. The amount is `level / unit * scale`, truncated if `is_whole`, negated by
    `sign`, plus `offset`, and clipped to `least` and `most`.
    """

    family: int
    first: float = 0
    """With `second`: a range's ends, or a normal's mean and deviation. For a choice, the number of values."""
    second: float = 0
    source: int = TORCH
    min_level: float = -math.inf
    max_level: float = math.inf
    unit: float = 1
    scale: float = 1
    is_whole: bool = False
    sign: int = Sign.NEVER
    offset: float = 0
    least: float = -math.inf
    most: float = math.inf
    start: float = math.nan
    """Unless NaN, the final amount is drawn uniformly between this and the amount above."""


@dataclass(frozen=True)
class Distribution:
    rule: DrawRule
    values: tuple[float, ...] = ()

    @classmethod
    def fixed(cls, value: float) -> "Distribution":
        return cls(DrawRule(Family.FIXED, value))

    @classmethod
    def unit(cls) -> "Distribution":
        return cls(DrawRule(Family.UNIT))

    @classmethod
    def from_slot(cls, slot: int) -> "Distribution":
        """What a `DrawIntoSlot` step has drawn, or a runtime input from the caller."""
        return cls(DrawRule(Family.UNIT, source=FROM_SLOT + slot))

    @classmethod
    def uniform(cls, low: float, high: float, family: Family = Family.UNIFORM) -> "Distribution":
        require(low <= high, f"its range {low, high} is not (least, most)")
        return cls(DrawRule(family, low, high))

    @classmethod
    def normal(cls, mean: float, deviation: float) -> "Distribution":
        return cls(DrawRule(Family.NORMAL, mean, deviation))

    @classmethod
    def choice(cls, values: Sequence[float]) -> "Distribution":
        require(len(values), "it has no magnitude to choose")
        return cls(DrawRule(Family.CHOICE, len(values)), tuple(values))

    @property
    def rng_mask(self) -> int:
        """A bit for the source that it draws from, if any."""
        rule = self.rule
        draws = rule.family != Family.FIXED or rule.sign != Sign.NEVER or not math.isnan(rule.start)
        return draws << rule.source

    def then(self, **changes: float) -> "Distribution":
        """A copy with these fields of its rule changed."""
        return replace(self, rule=replace(self.rule, **changes))  # type: ignore[arg-type]

    def encoded(self) -> Constants:
        """The rule as a record, and then the values."""
        rule = self.rule
        numbers = np.array([rule.first, rule.second, rule.scale, rule.offset, *self.values], np.float64)
        require((np.abs(numbers) <= MAX_SIDE).all(), "an argument is too large or not a number")
        return np.array(astuple(rule), record_dtype(DrawRule)).tobytes() + numbers[4:].tobytes()


@dataclass
class Amount(Parameters):
    amount: float
