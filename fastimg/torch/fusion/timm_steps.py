"""Translations of timm's RandAugment, AutoAugment and RandomErasing, which are unlike torchvision's."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastimg import augment
from fastimg.augment.builder import Step
from fastimg.augment.distribution import Distribution, Sign
from fastimg.augment.op import require
from fastimg.augment.plan import FROM_SLOT, NUMPY, PYTHON
from fastimg.torch.fusion.steps import TIMM_ERASING, TIMM_POLICIES
from fastimg.torch.fusion.translator import IN_PLACE, Translator, filter_name, translates
from fastimg.torch.images import PIL

if TYPE_CHECKING:
    from timm.data.auto_augment import AugmentOp, AutoAugment, RandAugment
    from timm.data.random_erasing import RandomErasing

_TOP_LEVEL = 10
_MAX_BOXES = 16
_SIGNED = {"sign": Sign.IF_HIGH}
# What each of timm's level functions makes of a level, as changes to a distribution.
_LEVELS: dict[str, Callable[[dict[str, float]], dict[str, float]]] = {
    "_rotate_level_to_arg": lambda _: {"scale": 30, **_SIGNED},
    "_enhance_level_to_arg": lambda _: {"scale": 1.8, "offset": 0.1},
    "_enhance_increasing_level_to_arg": lambda _: {"scale": 0.9, "offset": 1, "least": 0.1, **_SIGNED},
    "_shear_level_to_arg": lambda _: {"scale": 0.3, **_SIGNED},
    "_translate_abs_level_to_arg": lambda settings: {
        "scale": settings.get("translate_const", math.nan),
        **_SIGNED,
    },
    "_translate_rel_level_to_arg": lambda settings: {"scale": settings.get("translate_pct", 0.45), **_SIGNED},
    "_posterize_level_to_arg": lambda _: {"scale": 4, "is_whole": True},
    "_posterize_increasing_level_to_arg": lambda _: {"scale": -4, "is_whole": True, "offset": 4},
    "_posterize_original_level_to_arg": lambda _: {"scale": 4, "is_whole": True, "offset": 4},
    "_solarize_level_to_arg": lambda _: {"scale": 256, "is_whole": True},
    "_solarize_increasing_level_to_arg": lambda _: {"scale": -256, "is_whole": True, "offset": 256},
    "_solarize_add_level_to_arg": lambda _: {"scale": 110, "is_whole": True, "most": 128},
    "_minmax_level_to_arg": lambda settings: _between(settings.get("min_val", 0), settings.get("max_val", 1)),
}


def _between(low: float, high: float) -> dict[str, float]:
    return {"scale": high - low, "offset": low, "least": low, "most": high}


@translates("RandAugment", libraries=(TIMM_POLICIES,))
def _rand_augment(step: "RandAugment", to: Translator) -> None:
    from fastimg.augment.ops.choices import OneOf

    ops, weights = to.enclosed(step.ops), step.choice_weights
    if weights is None:
        to.add(augment.Compose([OneOf(ops, NUMPY)] * step.num_layers))
    else:
        to.add(augment.RandomChoice(ops, list(weights), step.num_layers))


@translates("AutoAugment", libraries=(TIMM_POLICIES,))
def _auto_augment(step: "AutoAugment", to: Translator) -> None:
    from fastimg.augment.ops.choices import OneOf

    to.add(OneOf([augment.Compose(to.enclosed(ops)) for ops in step.policy], PYTHON))


@translates("AugmentOp", libraries=(TIMM_POLICIES,))
def _augment_op(step: "AugmentOp", to: Translator) -> None:
    from fastimg.augment.ops.choices import DrawIntoSlot

    require(to.container == PIL, "it gets no PIL image here")
    # The amount is drawn first, also by an op that takes none, and before any filter is.
    steps = [DrawIntoSlot(0, _amount(step)), _op(step, Distribution.from_slot(0))]
    to.add(_by_chance(steps, step.prob) if step.prob < 1 else augment.Compose(steps))


@translates("RandomErasing", libraries=(TIMM_ERASING,))
def _random_erasing(step: "RandomErasing", to: Translator) -> None:
    from fastimg.augment.ops.choices import OneOf
    from fastimg.augment.ops.erase import EraseBox

    to.require_tensor()
    require(torch.device(step.device).type == "cpu", "it makes its values on another device")
    require(1 <= step.min_count <= step.max_count <= _MAX_BOXES, "it erases no box, or very many")
    require(not to.may_alias, IN_PLACE)
    value = "random" if step.per_pixel else "random colour" if step.rand_color else 0
    counts: list[Step] = [
        augment.Compose(
            [EraseBox((step.min_area, step.max_area), step.log_aspect_ratio, value, count)] * count
        )
        for count in range(step.min_count, step.max_count + 1)
    ]
    to.add(_by_chance([OneOf(counts, PYTHON)] if counts[1:] else counts, step.probability))


def _by_chance(steps: list[Step], chance: float) -> Step:
    """timm skips them if `random.random() > chance`."""
    from fastimg.augment.ops.choices import When

    return When(steps, math.nextafter(chance, math.inf), PYTHON)


def _name_of(function: object) -> str:
    """The function's name, or "" if it isn't timm's own."""
    return getattr(function, "__name__", "") if getattr(function, "__module__", "") == TIMM_POLICIES else ""


def _amount(step: "AugmentOp") -> Distribution:
    level = Distribution.fixed(step.magnitude)
    if step.magnitude_std == math.inf:
        level = Distribution.uniform(0, step.magnitude)
    elif step.magnitude_std > 0:
        level = Distribution.normal(step.magnitude, step.magnitude_std)
    level = level.then(
        source=PYTHON, min_level=0, max_level=step.magnitude_max or _TOP_LEVEL, unit=_TOP_LEVEL
    )
    if step.level_fn is None:
        return level
    name = _name_of(getattr(step.level_fn, "func", step.level_fn))
    options = getattr(step.level_fn, "keywords", {})
    require(
        name in _LEVELS and options.keys() <= {"min_val", "max_val"},
        f"no kernel has the levels of its op {step.name}",
    )
    amount = level.then(**_LEVELS[name](options if name == "_minmax_level_to_arg" else step.hparams))
    rule, op = amount.rule, _name_of(step.aug_fn)
    if op.startswith("gaussian_blur"):
        from fastimg.augment.ops.blur import MAX_RADIUS

        require(2 * rule.most <= MAX_RADIUS, "its blur may be too wide")
    if op == "gaussian_blur_rand":  # a radius between 0.1 and twice the amount
        fields = ("scale", "offset", "least", "most")
        return amount.then(start=0.1, **{field: 2 * getattr(rule, field) for field in fields})
    return amount


def _op(step: "AugmentOp", amount: Distribution) -> Step:
    from fastimg.augment.ops import blur, colour, levels
    from fastimg.augment.ops.adjustment import Adjust
    from fastimg.augment.ops.affine import Convention, Warp
    from fastimg.augment.ops.choices import When

    name = _name_of(step.aug_fn)
    adjustments = {
        "auto_contrast": levels.Autocontrast, "equalize": levels.Equalize,
        "solarize": levels.Solarize, "solarize_add": levels.SolarizeAdd,
        "contrast": colour.Contrast, "color": colour.Saturation, "brightness": colour.Brightness,
        "sharpness": colour.Sharpness,
    }  # fmt: skip
    if name == "desaturate":
        return Adjust(colour.Saturation, amount.then(scale=-1, offset=1, least=0, most=1))
    if name in ("gaussian_blur", "gaussian_blur_rand"):
        return Adjust(blur.BoxBlurs, amount)
    if name == "posterize":  # with all 8 bits it returns the same image
        return When([Adjust(levels.Posterize, amount)], 8, FROM_SLOT)
    if name == "invert":
        return levels.INVERT
    if name in adjustments:
        return Adjust(adjustments[name], amount)
    moves = {"rotate": "angle", "shear_x": "shear_x", "shear_y": "shear_y"}
    moves |= {f"translate_{axis}_{how}": f"shift_{axis}" for axis in "xy" for how in ("rel", "abs")}
    require(
        name in moves and step.kwargs.keys() == {"fillcolor", "resample"}, f"its op {step.name} has no kernel"
    )
    # Pillow would read a lone number as a shade of red.
    require(isinstance(step.kwargs["fillcolor"], tuple), "its fill is not a tuple")
    convention = Convention.ROTATE if name == "rotate" else Convention.TIMM
    options: dict[str, Any] = {moves[name]: amount, "is_relative": name.endswith("_rel")}
    return Warp(convention, filter_name(step.kwargs["resample"]), step.kwargs["fillcolor"], **options)
