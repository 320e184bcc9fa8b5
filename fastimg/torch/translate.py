"""One translation for each class of torchvision's and timm's that the kernels can run.

A translation reads the step's attributes, and adds the steps of `fastimg.augment` that give its exact result.
Where none would, it raises `Unsupported`, and the library runs that step itself.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastimg import augment
from fastimg.augment.builder import Unsupported, require
from fastimg.torch.images import NUMPY, PIL, TENSOR, TV_IMAGE, TV_MASK, dtype_name
from fastimg.torch.steps import TIMM, V1, V2, library_of
from fastimg.torch.translator import Translator

Translation = Callable[[Any, Translator], None]
_TRANSLATIONS: dict[tuple[str | None, str], Translation] = {}
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def has_translation(step: object) -> bool:
    return (library_of(step), type(step).__name__) in _TRANSLATIONS


def why_no_translation(step: object) -> str:
    parents = [kind.__name__ for kind in type(step).__mro__ if kind.__module__.startswith("torchvision")]
    if parents and any((library, parents[0]) in _TRANSLATIONS for library in (V1, V2)):
        return f"it is a subclassed or altered {parents[0]}, so it could do anything"
    return "it has no kernel"


def translate(before: Translator, step: object, position: int, joint: bool) -> Translator:
    """`before` with `step` added. `joint` says that the step gets the target too."""
    if not has_translation(step):
        raise Unsupported(why_no_translation(step))
    after = replace(before, step=step, position=position)
    require(after.is_v2 or not joint, "a v1 step takes no target")
    require(after.mask_container == TV_MASK, "the mask is no longer a tv_tensors.Mask")
    _TRANSLATIONS[library_of(step), type(step).__name__](step, after)
    return after


def _translates(*names: str, libraries: tuple[str, ...] = (V1, V2)) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        _TRANSLATIONS.update({(library, name): translation for library in libraries for name in names})
        return translation

    return register


@_translates("ToTensor")
def _to_tensor(step: Any, to: Translator) -> None:
    require(to.container in (PIL, NUMPY), "it gets no PIL image here")
    to.container = PIL  # for its arithmetic, which is the same for an array
    to.add(augment.ToDtype(dtype_name(torch.get_default_dtype()), scale=True))
    to.container = TENSOR


@_translates("PILToTensor")
def _pil_to_tensor(step: Any, to: Translator) -> None:
    require(to.container == PIL, "it gets no PIL image here")
    to.container = TENSOR


@_translates("MaybeToTensor", "MaybePILToTensor", libraries=(TIMM,))
def _to_tensor_unless_it_is_one(step: Any, to: Translator) -> None:
    if to.container not in (TENSOR, TV_IMAGE):
        (_to_tensor if type(step).__name__ == "MaybeToTensor" else _pil_to_tensor)(step, to)


@_translates("ToImage")
def _to_image(step: Any, to: Translator) -> None:
    to.container = TV_IMAGE


@_translates("ToPureTensor")
def _to_pure_tensor(step: Any, to: Translator) -> None:
    require(to.container in (TENSOR, TV_IMAGE), "it gets no tensor here")
    to.container = to.mask_container = TENSOR


@_translates("ToDtype", "ConvertImageDtype")
def _to_dtype(step: Any, to: Translator) -> None:
    from torchvision import tv_tensors

    to.require_tensor()
    require(to.container != NUMPY, "it gets a NumPy array here")
    is_convert = type(step).__name__ == "ConvertImageDtype"
    dtype, mask_dtype = step.dtype, step.dtype if is_convert else None
    if isinstance(dtype, dict):
        kinds = [to.image_class, *([tv_tensors.Mask] if to.mask else [])]
        require("others" in dtype or all(kind in dtype for kind in kinds), "its dict leaves out a type")
        dtype, mask_dtype = (dtype.get(kind, dtype.get("others")) for kind in (kinds[0], tv_tensors.Mask))
    if to.mask is not None and mask_dtype is not None:
        require(to.mask_dtype == torch.uint8, "the mask changes type twice")
        to.mask_dtype = mask_dtype
    if dtype is not None:
        to.add(augment.ToDtype(dtype_name(dtype), is_convert or step.scale))


@_translates("Normalize")
def _normalize(step: Any, to: Translator) -> None:
    to.require_tensor()
    to.add(augment.Normalize(step.mean, step.std))


@_translates("RandomHorizontalFlip", "RandomVerticalFlip")
def _flip(step: Any, to: Translator) -> None:
    to.add(getattr(augment, type(step).__name__)(step.p))


@_translates("Pad")
def _pad(step: Any, to: Translator) -> None:
    to.add(augment.Pad(step.padding, to.fill(), step.padding_mode))


@_translates("CenterCrop")
def _center_crop(step: Any, to: Translator) -> None:
    to.add(augment.CenterCrop(step.size))


@_translates("RandomCrop")
def _random_crop(step: Any, to: Translator) -> None:
    padding = step.padding
    if padding and to.is_v2:
        left, right, top, bottom = padding
        padding = left, top, right, bottom
    elif padding and step.pad_if_needed:  # v1 pads in two goes, so a reflection reflects the first padding
        to.add(augment.Pad(padding, to.fill(), step.padding_mode))
        padding = None
    to.add(augment.RandomCrop(step.size, padding, step.pad_if_needed, to.fill(), step.padding_mode))


@_translates("Resize")
def _resize(step: Any, to: Translator) -> None:
    to.add(augment.Resize(step.size, _filter(step, to), step.max_size, step.antialias))


@_translates("RandomResizedCrop")
def _random_resized_crop(step: Any, to: Translator) -> None:
    to.add(augment.RandomResizedCrop(step.size, step.scale, _ratio(step), _filter(step, to), step.antialias))


@_translates("RandomResizedCropAndInterpolation", libraries=(TIMM,))
def _timm_crop(step: Any, to: Translator) -> None:
    require(
        not isinstance(step.interpolation, tuple | list),
        'it draws a filter for each image; interpolation="bilinear" or "bicubic" would be fused',
    )
    require(np.shape(step.size) == (2,), "its size is not (height, width)")
    to.add(augment.RandomResizedCrop(step.size, step.scale, step.ratio, _filter(step, to)))


@_translates("Grayscale")
def _grayscale(step: Any, to: Translator) -> None:
    to.add(augment.Grayscale(step.num_output_channels))


@_translates("RandomErasing")
def _random_erasing(step: Any, to: Translator) -> None:
    to.require_tensor()
    value = "random" if to.is_v2 and step.value is None else step.value
    to.add(augment.RandomErasing(step.p, step.scale, _ratio(step), value))


def _filter(step: Any, to: Translator) -> str:
    chosen = getattr(step.interpolation, "value", step.interpolation)
    require(
        to.mask is None or chosen != "nearest-exact",
        "torchvision's versions differ on nearest-exact for masks",
    )
    return _PILLOW_FILTERS.get(chosen, chosen)


def _ratio(step: Any) -> tuple[float, float]:
    if hasattr(step, "_log_ratio"):  # v2 draws from this, which it works out once
        agree = np.allclose(step._log_ratio.exp().tolist(), step.ratio)
        require(agree and all(map(math.isfinite, step.ratio)), "its ratio was changed after it was made")
    return step.ratio
