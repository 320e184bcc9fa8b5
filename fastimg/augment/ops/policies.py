"""RandAugment, TrivialAugmentWide and AutoAugment: choices among other ops, with magnitudes from a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Colour, Step, require
from fastimg.augment.distribution import Distribution
from fastimg.augment.ops.adjustment import Adjust
from fastimg.augment.ops.affine import Convention, Move
from fastimg.augment.ops.choices import Compose, Identity, RandomApply, RandomChoice
from fastimg.augment.ops.colour import Brightness, Contrast, Saturation, Sharpness
from fastimg.augment.ops.levels import Autocontrast, Equalize, Posterize, Solarize

Space = Mapping[str, Sequence[float]]
"""The magnitudes of each op, by torchvision's name for it. Ops that take none have none."""
Policy = Sequence[tuple[str, float, int | None]]
"""Ops in turn: each one's name, chance and place among the magnitudes."""

_FACTORS = {"Brightness": Brightness, "Color": Saturation, "Contrast": Contrast, "Sharpness": Sharpness}
_LEVELS = {"Posterize": Posterize, "Solarize": Solarize, "AutoContrast": Autocontrast, "Equalize": Equalize}
_MOVES = {"ShearX": "shear_x", "ShearY": "shear_y", "TranslateX": "shift_x", "TranslateY": "shift_y"}
_MAX_SHIFT = 150 / 331
_PLAIN = ("AutoContrast", "Equalize")


@dataclass(frozen=True)
class RandAugment(Step):
    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Colour | None = None
    space: Space | None = None
    """In place of the usual magnitudes. Shifts are shares of the image's size."""

    def add_to(self, builder: Builder) -> None:
        space = self.space or _space(self.num_magnitude_bins, 0.3, _MAX_SHIFT, 30, 0.9, 4)
        ops = [
            _op(name, _at(values, self.magnitude), self.interpolation, self.fill)
            for name, values in space.items()
        ]
        builder.each([RandomChoice(ops)] * self.num_ops)


@dataclass(frozen=True)
class TrivialAugmentWide(Step):
    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Colour | None = None
    space: Space | None = None
    """In place of the usual magnitudes. Shifts are in pixels."""

    def add_to(self, builder: Builder) -> None:
        space = self.space or _space(self.num_magnitude_bins, 0.99, 32, 135, 0.99, 6)
        ops = [
            _op(name, values, self.interpolation, self.fill, is_relative=False)
            for name, values in space.items()
        ]
        RandomChoice(ops).add_to(builder)


@dataclass(frozen=True)
class AutoAugment(Step):
    policies: Sequence[Policy]
    """As in the `policies` of torchvision's. Each image gets one."""
    interpolation: str = "nearest"
    fill: Colour | None = None
    space: Space | None = None

    def add_to(self, builder: Builder) -> None:
        space = self.space or _space(10, 0.3, _MAX_SHIFT, 30, 0.9, 4)

        def maybe(name: str, chance: float, place: int | None) -> Step:
            values = () if place is None else _at(space.get(name, ()), place)
            return RandomApply([_op(name, values, self.interpolation, self.fill)], chance)

        RandomChoice([Compose([maybe(*entry) for entry in policy]) for policy in self.policies]).add_to(
            builder
        )


def _space(bins: int, shear: float, shift: float, degrees: float, factor: float, lost_bits: int) -> Space:
    require(bins > 1, "it needs at least two magnitudes")
    shares = np.arange(bins) / (bins - 1)
    mosts = {"ShearX": shear, "ShearY": shear, "TranslateX": shift, "TranslateY": shift, "Rotate": degrees}
    return {
        **{
            name: (shares * most).tolist() for name, most in (mosts | dict.fromkeys(_FACTORS, factor)).items()
        },
        "Posterize": (8 - np.rint(shares * lost_bits)).tolist(),
        "Solarize": np.linspace(255, 0, bins).tolist(),
        **dict.fromkeys(("Identity", *_PLAIN), ()),
    }


def _at(values: Sequence[float], place: int) -> Sequence[float]:
    require(not values or -len(values) <= place < len(values), f"it has no magnitude {place}")
    return values and [values[place]]


def _op(
    name: str, values: Sequence[float], interpolation: str, fill: Colour | None, is_relative: bool = True
) -> Step:
    if name in ("Identity", "Invert"):
        return Identity() if name == "Identity" else Adjust(Solarize)
    amount = Distribution.choice(values or [0])
    if name in _LEVELS:
        return Adjust(_LEVELS[name], amount)
    if name in _FACTORS:
        return Adjust(_FACTORS[name], amount.then(is_signed=True, offset=1))
    if name == "Rotate":
        return Move(Convention.ROTATE, interpolation, fill or 0, amount.then(is_signed=True))
    require(name in _MOVES, f"it has an unknown op {name!r}")
    options = {_MOVES[name]: amount.then(is_signed=True), "is_relative": is_relative, "center": (0, 0)}
    return Move(Convention.POLICY, interpolation, fill or 0, **options)
