"""RandAugment, TrivialAugmentWide and AutoAugment: choices among other ops, with magnitudes from a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fastimg.augment.builder import Builder, Colour, Step, torch_chance
from fastimg.augment.distribution import Distribution, Sign
from fastimg.augment.formats import Backend, Library
from fastimg.augment.op import require
from fastimg.augment.ops.adjustment import NO_AMOUNT, Adjust
from fastimg.augment.ops.affine import Convention, Warp
from fastimg.augment.ops.choices import Compose, DrawIntoSlot, Identity, OneOf, When
from fastimg.augment.ops.colour import Brightness, Contrast, Saturation, Sharpness
from fastimg.augment.ops.levels import INVERT, Autocontrast, Equalize, Posterize, Solarize
from fastimg.augment.plan import FROM_SLOT, TORCH

Policy = Sequence[tuple[str, float, int | None]]
"""Ops to run in turn: each one's name, probability and index among the magnitudes."""

# The policies of Cubuk et al., "AutoAugment" (2019), as torchvision has them. Each is two ops, and an op has its
# chance and perhaps its index among ten magnitudes.
_TABLES = {
    "imagenet": """
        Posterize 0.4 8, Rotate 0.6 9; Solarize 0.6 5, AutoContrast 0.6;
        Equalize 0.8, Equalize 0.6; Posterize 0.6 7, Posterize 0.6 6;
        Equalize 0.4, Solarize 0.2 4; Equalize 0.4, Rotate 0.8 8;
        Solarize 0.6 3, Equalize 0.6; Posterize 0.8 5, Equalize 1.0;
        Rotate 0.2 3, Solarize 0.6 8; Equalize 0.6, Posterize 0.4 6;
        Rotate 0.8 8, Color 0.4 0; Rotate 0.4 9, Equalize 0.6;
        Equalize 0.0, Equalize 0.8; Invert 0.6, Equalize 1.0;
        Color 0.6 4, Contrast 1.0 8; Rotate 0.8 8, Color 1.0 2;
        Color 0.8 8, Solarize 0.8 7; Sharpness 0.4 7, Invert 0.6;
        ShearX 0.6 5, Equalize 1.0; Color 0.4 0, Equalize 0.6;
        Equalize 0.4, Solarize 0.2 4; Solarize 0.6 5, AutoContrast 0.6;
        Invert 0.6, Equalize 1.0; Color 0.6 4, Contrast 1.0 8;
        Equalize 0.8, Equalize 0.6;
    """,
    "cifar10": """
        Invert 0.1, Contrast 0.2 6; Rotate 0.7 2, TranslateX 0.3 9;
        Sharpness 0.8 1, Sharpness 0.9 3; ShearY 0.5 8, TranslateY 0.7 9;
        AutoContrast 0.5, Equalize 0.9; ShearY 0.2 7, Posterize 0.3 7;
        Color 0.4 3, Brightness 0.6 7; Sharpness 0.3 9, Brightness 0.7 9;
        Equalize 0.6, Equalize 0.5; Contrast 0.6 7, Sharpness 0.6 5;
        Color 0.7 7, TranslateX 0.5 8; Equalize 0.3, AutoContrast 0.4;
        TranslateY 0.4 3, Sharpness 0.2 6; Brightness 0.9 6, Color 0.2 8;
        Solarize 0.5 2, Invert 0.0; Equalize 0.2, AutoContrast 0.6;
        Equalize 0.2, Equalize 0.6; Color 0.9 9, Equalize 0.6;
        AutoContrast 0.8, Solarize 0.2 8; Brightness 0.1 3, Color 0.7 0;
        Solarize 0.4 5, AutoContrast 0.9; TranslateY 0.9 9, TranslateY 0.7 9;
        AutoContrast 0.9, Solarize 0.8 3; Equalize 0.8, Invert 0.1;
        TranslateY 0.7 9, AutoContrast 0.9;
    """,
    "svhn": """
        ShearX 0.9 4, Invert 0.2; ShearY 0.9 8, Invert 0.7;
        Equalize 0.6, Solarize 0.6 6; Invert 0.9, Equalize 0.6;
        Equalize 0.6, Rotate 0.9 3; ShearX 0.9 4, AutoContrast 0.8;
        ShearY 0.9 8, Invert 0.4; ShearY 0.9 5, Solarize 0.2 6;
        Invert 0.9, AutoContrast 0.8; Equalize 0.6, Rotate 0.9 3;
        ShearX 0.9 4, Solarize 0.3 3; ShearY 0.8 8, Invert 0.7;
        Equalize 0.9, TranslateY 0.6 6; Invert 0.9, Equalize 0.6;
        Contrast 0.3 3, Rotate 0.8 4; Invert 0.8, TranslateY 0.0 2;
        ShearY 0.7 6, Solarize 0.4 8; Invert 0.6, Rotate 0.8 4;
        ShearY 0.3 7, TranslateX 0.9 3; ShearX 0.1 6, Invert 0.6;
        Solarize 0.7 2, TranslateY 0.6 7; ShearY 0.8 4, Invert 0.8;
        ShearX 0.7 9, TranslateY 0.8 3; ShearY 0.8 5, AutoContrast 0.7;
        ShearX 0.7 2, Invert 0.1;
    """,
}


def _learned_policies(name: str) -> list[Policy]:
    policies = [[op.split() for op in policy.split(",")] for policy in _TABLES[name].split(";")[:-1]]
    return [
        [(op, float(chance), int(rest[0]) if rest else None) for op, chance, *rest in ops] for ops in policies
    ]


Space = Mapping[str, Sequence[float]]
"""The magnitudes of each op, by torchvision's name for it. Ops that take none have none."""

_FACTORS = {"Brightness": Brightness, "Color": Saturation, "Contrast": Contrast, "Sharpness": Sharpness}
_LEVELS = {"Posterize": Posterize, "AutoContrast": Autocontrast, "Equalize": Equalize}
_MOVES = {"ShearX": "shear_x", "ShearY": "shear_y", "TranslateX": "shift_x", "TranslateY": "shift_y"}
_SIGNED = {"Rotate", *_FACTORS, *_MOVES}
MAX_SHIFT = 150 / 331
_WITHOUT_MAGNITUDE = ("AutoContrast", "Equalize")


@dataclass(frozen=True)
class RandAugment(Step):
    """Runs a few randomly chosen ops on each image, all at one magnitude.

    Args:
        num_ops: How many ops are drawn. One may be drawn again.
        magnitude: The index of the magnitude, below `num_magnitude_bins`.
        num_magnitude_bins: How many magnitudes each op has, evenly spaced from weakest to strongest.
        interpolation: For rotations, shears and shifts: "nearest" or "bilinear", or for uint8 also "bicubic".
        fill: The colour of areas that the image no longer covers: a number, or one for each channel. None is
            black.
        space: Replaces the ops and their magnitudes, as a dict such as `{"Rotate": [0, 15, 30]}`, with
            torchvision's names for the ops. Shifts are fractions of the image's size.

    Example:
        step = augment.RandAugment(num_ops=2, magnitude=9)
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Colour | None = None
    space: Space | None = None

    def add_to(self, builder: Builder) -> None:
        space = self.space or _space(self.num_magnitude_bins, 0.3, MAX_SHIFT, 30, 0.9, 4)
        ops = [
            _op(name, _signed(name, _at(values, self.magnitude), builder), self.interpolation, self.fill)
            for name, values in space.items()
        ]
        builder.each([OneOf(ops, TORCH)] * self.num_ops)


@dataclass(frozen=True)
class TrivialAugmentWide(Step):
    """Runs one randomly chosen op on each image, at a random magnitude.

    Args:
        num_magnitude_bins: How many magnitudes each op has, evenly spaced from weakest to strongest.
        interpolation: For rotations, shears and shifts: "nearest" or "bilinear", or for uint8 also "bicubic".
        fill: The colour of areas that the image no longer covers: a number, or one for each channel. None is
            black.
        space: Replaces the ops and their magnitudes, as a dict such as `{"Rotate": [0, 15, 30]}`, with
            torchvision's names for the ops. Shifts are in pixels.

    Example:
        step = augment.TrivialAugmentWide(interpolation="bilinear")
    """

    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Colour | None = None
    space: Space | None = None

    def add_to(self, builder: Builder) -> None:
        space = self.space or _space(self.num_magnitude_bins, 0.99, 32, 135, 0.99, 6)
        amounts = {
            name: Distribution.choice(values) if values else NO_AMOUNT for name, values in space.items()
        }
        ops = [
            _op(name, _signed(name, amount, builder), self.interpolation, self.fill, is_relative=False)
            for name, amount in amounts.items()
        ]
        OneOf(ops, TORCH).add_to(builder)


@dataclass(frozen=True)
class AutoAugment(Step):
    """Runs one of a set of learned policies on each image.

    Args:
        policies: "imagenet", "cifar10" or "svhn", or a list of policies. A policy is a list of `(op name,
            probability, index of the magnitude or None)`, as in torchvision.
        interpolation: For rotations, shears and shifts: "nearest" or "bilinear", or for uint8 also "bicubic".
        fill: The colour of areas that the image no longer covers: a number, or one for each channel. None is
            black.
        space: Replaces each op's ten magnitudes, as a dict by the op's name. Shifts are fractions of the
            image's size.

    Example:
        step = augment.AutoAugment("cifar10")
    """

    policies: str | Sequence[Policy] = "imagenet"
    interpolation: str = "nearest"
    fill: Colour | None = None
    space: Space | None = None

    def add_to(self, builder: Builder) -> None:
        space = self.space or _space(10, 0.3, MAX_SHIFT, 30, 0.9, 4)

        # v1 draws both ops' coins and then both signs, whether or not it uses them.
        is_v1, coin, sign = builder.library is Library.V1, Distribution.unit(), Distribution.choice([-1, 1])
        ahead = [DrawIntoSlot(slot, amount) for slot, amount in enumerate([coin, coin, sign, sign])] * is_v1

        def maybe(turn: int, name: str, chance: float, place: int | None) -> Step:
            require(turn < 2 or not is_v1, "a policy has more than two ops")
            amount = NO_AMOUNT if place is None else _at(space.get(name, ()), place)
            if is_v1 and name in _SIGNED:
                amount = Distribution.from_slot(2 + turn).then(scale=amount.rule.first)
            op = _op(name, amount if is_v1 else _signed(name, amount, builder), self.interpolation, self.fill)
            return When([op], torch_chance(chance, is_inclusive=True), FROM_SLOT + turn if is_v1 else TORCH)

        policies = self.policies
        if isinstance(policies, str):
            require(policies in _TABLES, f"its policy is not one of {', '.join(_TABLES)}")
            policies = _learned_policies(policies)
        chains = [[maybe(turn, *entry) for turn, entry in enumerate(policy)] for policy in policies]
        OneOf([Compose([*ahead, *chain]) for chain in chains], TORCH).add_to(builder)


@dataclass(frozen=True)
class _SolarizeAtLevel(Step):
    """Its threshold is one of 255 levels, whatever the images' type."""

    level: Distribution

    def add_to(self, builder: Builder) -> None:
        is_bytes = builder.dtype == "uint8"
        require(is_bytes or builder.backend is not Backend.TORCH_V1, "v1's policies take no floats")
        Adjust(Solarize, self.level if is_bytes else self.level.then(unit=255)).add_to(builder)


def _space(bins: int, shear: float, shift: float, degrees: float, factor: float, lost_bits: int) -> Space:
    require(bins > 1, "it needs at least two magnitudes")
    shares = np.arange(bins) / (bins - 1)
    maxima = {"ShearX": shear, "ShearY": shear, "TranslateX": shift, "TranslateY": shift, "Rotate": degrees}
    return {
        "Identity": (),
        **{
            name: (shares * maximum).tolist()
            for name, maximum in (maxima | dict.fromkeys(_FACTORS, factor)).items()
        },
        "Posterize": (8 - np.rint(shares * lost_bits)).tolist(),
        "Solarize": np.linspace(255, 0, bins).tolist(),
        **dict.fromkeys(_WITHOUT_MAGNITUDE, ()),
    }


def _at(values: Sequence[float], place: int) -> Distribution:
    require(not values or -len(values) <= place < len(values), f"it has no magnitude {place}")
    return Distribution.fixed(values[place] if values else 0)


def _signed(name: str, amount: Distribution, builder: Builder) -> Distribution:
    sign = Sign.IF_ODD if builder.library is Library.V1 else Sign.IF_LOW
    return amount.then(sign=sign) if name in _SIGNED else amount


def _op(
    name: str, amount: Distribution, interpolation: str, fill: Colour | None, is_relative: bool = True
) -> Step:
    if name in ("Identity", "Invert"):
        return Identity() if name == "Identity" else INVERT
    if name == "Solarize":
        return _SolarizeAtLevel(amount)
    if name in _LEVELS:
        return Adjust(_LEVELS[name], amount)
    if name in _FACTORS:
        return Adjust(_FACTORS[name], amount.then(offset=1))
    if name == "Rotate":
        return Warp(Convention.ROTATE, interpolation, fill, amount)
    require(name in _MOVES, f"it has an unknown op {name!r}")
    options = {_MOVES[name]: amount, "is_relative": is_relative, "center": (0, 0)}
    return Warp(Convention.POLICY, interpolation, fill, **options)
