"""One translation for each class of torchvision's that the kernels can run.

A translation reads the step's attributes, and adds the steps of `fastimg.augment` that give its exact result.
Where none would, it raises `Unsupported`, and the library runs that step itself.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fastimg import augment
from fastimg.augment.builder import height_and_width, torch_chance
from fastimg.augment.op import require
from fastimg.augment.plan import TORCH
from fastimg.hooks.patching import is_foreign
from fastimg.torch.fusion.steps import NN, PRESETS, TIMM, V2, identify
from fastimg.torch.fusion.translator import Translator, filter_name, translates
from fastimg.torch.images import NUMPY, PIL, TENSOR, TV_IMAGE, dtype_name
from fastimg.torch.parts import XYXY

if TYPE_CHECKING:
    from torchvision import transforms as v1
    from torchvision.transforms import v2


@translates("ToTensor")
def _to_tensor(step: object, to: Translator) -> None:
    require(to.container in (PIL, NUMPY), "it gets no PIL image here")
    to.container = PIL  # for its arithmetic, which is the same for an array
    to.add(augment.ToDtype(dtype_name(torch.get_default_dtype()), scale=True))
    to.container, to.may_alias = TENSOR, False


@translates("PILToTensor")
def _pil_to_tensor(step: object, to: Translator) -> None:
    require(to.container == PIL, "it gets no PIL image here")
    to.container = TENSOR


@translates("MaybeToTensor", "MaybePILToTensor", libraries=(TIMM,))
def _to_tensor_unless_it_is_one(step: object, to: Translator) -> None:
    if to.container not in (TENSOR, TV_IMAGE):
        (_to_tensor if identify(step)[1] == "MaybeToTensor" else _pil_to_tensor)(step, to)


@translates("ToImage")
def _to_image(step: object, to: Translator) -> None:
    to.container = TV_IMAGE


@translates("ToPureTensor")
def _to_pure_tensor(step: object, to: Translator) -> None:
    require(to.container in (TENSOR, TV_IMAGE), "it gets no tensor here")
    has_others = to.parts.has_geometry or to.parts.mask_dtype is not None
    to.parts = to.parts._replace(container=TENSOR, is_pure=has_others)


@translates("ToDtype", "ConvertImageDtype")
def _to_dtype(step: "v2.ToDtype | v1.ConvertImageDtype", to: Translator) -> None:
    from torchvision import tv_tensors

    to.require_tensor()
    require(to.container != NUMPY, "it gets a NumPy array here")
    is_convert = identify(step)[1] == "ConvertImageDtype"
    dtype, mask_dtype = step.dtype, step.dtype if is_convert else None
    parts, has_masks = to.parts, to.parts.mask_dtype is not None
    if is_convert or isinstance(dtype, dict):  # these two forms reach boxes and keypoints too
        present = {"BoundingBoxes": parts.box_format, "KeyPoints": parts.has_keypoints}
        for kind in (getattr(tv_tensors, name) for name in present if present[name]):
            box_dtype = dtype if is_convert else dtype.get(kind, dtype.get("others", "none given"))
            require(box_dtype in (None, torch.float32), f"it doesn't leave {kind.__name__} as float32")
    if isinstance(dtype, dict):
        kinds = [to.image_class, *([tv_tensors.Mask] if has_masks else [])]
        require("others" in dtype or all(kind in dtype for kind in kinds), "its dict leaves out a type")
        dtype, mask_dtype = (dtype.get(kind, dtype.get("others")) for kind in (kinds[0], tv_tensors.Mask))
    if has_masks and mask_dtype is not None:
        require(parts.mask_dtype == torch.uint8, "the mask changes type twice")
        to.parts = parts._replace(mask_dtype=mask_dtype)
    if dtype is not None:
        to.may_alias &= dtype_name(dtype) == to.builder.dtype
        to.add(augment.ToDtype(dtype_name(dtype), is_convert or step.scale))


@translates("Normalize")
def _normalize(step: "v1.Normalize | v2.Normalize", to: Translator) -> None:
    to.require_tensor()
    to.add(augment.Normalize(step.mean, step.std))
    to.may_alias = False


@translates(
    "RandomHorizontalFlip",
    "RandomVerticalFlip",
    "RandomGrayscale",
    "RandomInvert",
    "RandomAutocontrast",
    "RandomEqualize",
)
def _by_chance(step: Any, to: Translator) -> None:
    to.add(getattr(augment, identify(step)[1])(step.p))


@translates("Pad")
def _pad(step: "v1.Pad | v2.Pad", to: Translator) -> None:
    to.add(augment.Pad(step.padding, to.fill(), step.padding_mode))


@translates("CenterCrop")
def _center_crop(step: "v1.CenterCrop | v2.CenterCrop", to: Translator) -> None:
    to.add(augment.CenterCrop(step.size))


@translates("RandomCrop")
def _random_crop(step: "v1.RandomCrop | v2.RandomCrop", to: Translator) -> None:
    padding = step.padding
    if padding and to.is_v2:
        left, right, top, bottom = padding
        padding = left, top, right, bottom
    elif padding and step.pad_if_needed:  # v1 pads in two goes, so a reflection reflects the first padding
        to.add(augment.Pad(padding, to.fill(), step.padding_mode))
        padding = None
    to.add(augment.RandomCrop(step.size, padding, step.pad_if_needed, to.fill(), step.padding_mode))


@translates("Resize")
def _resize(step: "v1.Resize | v2.Resize", to: Translator) -> None:
    to.add(augment.Resize(step.size, _filter_of(step, to), step.max_size, step.antialias))


@translates("RandomResizedCrop")
def _random_resized_crop(step: "v1.RandomResizedCrop | v2.RandomResizedCrop", to: Translator) -> None:
    from fastimg.augment.ops.crop import AreaCrop

    resize = augment.Resize(height_and_width(step.size), _filter_of(step, to), antialias=step.antialias)
    to.add(augment.Compose([AreaCrop(step.scale, step.ratio, _log_ratio(step, to)), resize]))


@translates("RandomResizedCropAndInterpolation", libraries=(TIMM,))
def _timm_crop(step: Any, to: Translator) -> None:
    require(np.shape(step.size) == (2,), "its size is not (height, width)")
    to.add(augment.RandomResizedCrop(step.size, step.scale, step.ratio, _filter_of(step, to)))


@translates("Grayscale")
def _grayscale(step: "v1.Grayscale | v2.Grayscale", to: Translator) -> None:
    to.add(augment.Grayscale(step.num_output_channels))


@translates("RandomErasing")
def _random_erasing(step: "v1.RandomErasing | v2.RandomErasing", to: Translator) -> None:
    from fastimg.augment.ops.choices import When
    from fastimg.augment.ops.erase import EraseBox

    to.require_tensor()
    value = "random" if step.value is None or isinstance(step.value, str) else step.value
    to.add(When([EraseBox(step.scale, _log_ratio(step, to), value)], torch_chance(step.p), TORCH))


@translates("RandomSolarize")
def _solarize(step: "v1.RandomSolarize | v2.RandomSolarize", to: Translator) -> None:
    to.add(augment.RandomSolarize(step.threshold, step.p))


@translates("RandomPosterize")
def _posterize(step: "v1.RandomPosterize | v2.RandomPosterize", to: Translator) -> None:
    to.add(augment.RandomPosterize(step.bits, step.p))


@translates("RandomAdjustSharpness")
def _sharpness(step: "v1.RandomAdjustSharpness | v2.RandomAdjustSharpness", to: Translator) -> None:
    to.add(augment.RandomAdjustSharpness(step.sharpness_factor, step.p))


@translates("ColorJitter")
def _color_jitter(step: "v1.ColorJitter | v2.ColorJitter", to: Translator) -> None:
    to.add(augment.ColorJitter(step.brightness, step.contrast, step.saturation, step.hue))


@translates("GaussianBlur")
def _gaussian_blur(step: "v1.GaussianBlur | v2.GaussianBlur", to: Translator) -> None:
    to.add(augment.GaussianBlur(step.kernel_size, step.sigma))


@translates("RandomRotation")
def _rotation(step: "v1.RandomRotation | v2.RandomRotation", to: Translator) -> None:
    require(
        not (to.parts.has_geometry and step.expand), "torchvision expands an image and its boxes differently"
    )
    to.add(
        augment.RandomRotation(step.degrees, _filter_of(step, to), step.expand, step.center, to.warp_fill())
    )


@translates("RandomAffine")
def _affine(step: "v1.RandomAffine | v2.RandomAffine", to: Translator) -> None:
    ranges = step.degrees, step.translate, step.scale, step.shear
    to.add(augment.RandomAffine(*ranges, _filter_of(step, to), to.warp_fill(), step.center))


@translates("Identity", libraries=(V2, NN))
def _identity(step: object, to: Translator) -> None:
    pass


@translates("RandomOrder")
def _in_any_order(step: "v1.RandomOrder | v2.RandomOrder", to: Translator) -> None:
    to.add(augment.RandomOrder(to.enclosed(step.transforms)))


@translates("Compose")
def _compose(step: "v1.Compose | v2.Compose", to: Translator) -> None:
    to.add_in_turn(step.transforms)


@translates("Sequential", libraries=(NN,))
def _sequential(step: torch.nn.Sequential, to: Translator) -> None:
    to.add_in_turn(step)


@translates("RandomApply", "RandomChoice")
def _apply_or_choice(step: "v2.RandomApply | v2.RandomChoice", to: Translator) -> None:
    to.add(getattr(augment, identify(step)[1])(to.enclosed(step.transforms), step.p))


@translates("RandAugment")
def _rand_augment(step: "v1.RandAugment | v2.RandAugment", to: Translator) -> None:
    bins = step.num_magnitude_bins
    to.add(augment.RandAugment(step.num_ops, step.magnitude, bins, *_policy_options(step, to, bins)))


@translates("TrivialAugmentWide")
def _trivial_augment(step: "v1.TrivialAugmentWide | v2.TrivialAugmentWide", to: Translator) -> None:
    bins = step.num_magnitude_bins
    to.add(augment.TrivialAugmentWide(bins, *_policy_options(step, to, bins, is_relative=False)))


@translates("AutoAugment")
def _auto_augment(step: "v1.AutoAugment | v2.AutoAugment", to: Translator) -> None:
    to.add(augment.AutoAugment(step._policies if to.is_v2 else step.policies, *_policy_options(step, to, 10)))


@translates("ImageClassification", libraries=(PRESETS,))
def _weights_transforms(step: Any, to: Translator) -> None:
    to.add(augment.Resize(step.resize_size, _filter_of(step, to), antialias=step.antialias))
    to.add(augment.CenterCrop(step.crop_size))
    to.container = TENSOR
    to.add(augment.ToDtype("float32", scale=True))
    to.add(augment.Normalize(step.mean, step.std))
    to.may_alias = False


def _policy_options(step: Any, to: Translator, bins: int, is_relative: bool = True) -> tuple[Any, ...]:
    """The filter, the fill, and the step's own magnitudes."""
    from fastimg.augment.ops.policies import MAX_SHIFT

    require(
        to.parts.mask_dtype is None and not to.parts.has_geometry,
        "torchvision's policies take no mask and no boxes",
    )
    require(bins > 1, "it needs at least two magnitudes")
    size = 1, 1
    if to.is_v2:
        tables = {name: make(bins, *size) for name, (make, _) in step._AUGMENTATION_SPACE.items()}
    else:
        space = step._augmentation_space(bins, size) if is_relative else step._augmentation_space(bins)
        tables = {name: table if table.ndim else None for name, (table, _) in space.items()}
    magnitudes: dict[str, list[float]] = {
        name: [] if table is None else table.tolist() for name, table in tables.items()
    }
    if to.is_v2:
        magnitudes["Solarize"] = [255 * share for share in magnitudes["Solarize"]]
    if is_relative:  # as exact shares of a side, since torchvision rounds only after it has multiplied
        magnitudes |= dict.fromkeys(("TranslateX", "TranslateY"), np.linspace(0, MAX_SHIFT, bins).tolist())
    return _filter_of(step, to), to.warp_fill(), magnitudes


def _filter_of(step: Any, to: Translator) -> Any:
    chosen = filter_name(step.interpolation)
    require(
        to.parts.mask_dtype is None or chosen != "nearest-exact",
        "torchvision's versions differ on nearest-exact for masks",
    )
    return chosen


def _log_ratio(step: Any, to: Translator) -> list[float]:
    """The logarithms of `ratio`. v2 computes them once, when the step is made, and v1 on each call."""
    return (step._log_ratio if to.is_v2 else torch.tensor(step.ratio, device="cpu").log()).tolist()


# ---- v2's steps for detection ----


@translates("RandomZoomOut", libraries=(V2,))
def _zoom_out(step: "v2.RandomZoomOut", to: Translator) -> None:
    to.add(augment.RandomZoomOut(to.fill(), step.side_range, step.p))


@translates("RandomIoUCrop", libraries=(V2,))
def _iou_crop(step: "v2.RandomIoUCrop", to: Translator) -> None:
    limits = step.min_scale, step.max_scale, step.min_aspect_ratio, step.max_aspect_ratio
    to.add(augment.RandomIoUCrop(*limits, step.options, step.trials))


@translates("RandomResize", libraries=(V2,))
def _random_resize(step: "v2.RandomResize", to: Translator) -> None:
    to.add(augment.RandomResize(step.min_size, step.max_size, _filter_of(step, to), step.antialias))


@translates("RandomShortestSize", libraries=(V2,))
def _shortest_size(step: "v2.RandomShortestSize", to: Translator) -> None:
    to.add(augment.RandomShortestSize(step.min_size, step.max_size, _filter_of(step, to), step.antialias))


@translates("ScaleJitter", libraries=(V2,))
def _scale_jitter(step: "v2.ScaleJitter", to: Translator) -> None:
    to.add(augment.ScaleJitter(step.target_size, step.scale_range, _filter_of(step, to), step.antialias))


@translates("RandomPhotometricDistort", libraries=(V2,))
def _photometric(step: "v2.RandomPhotometricDistort", to: Translator) -> None:
    to.add(
        augment.RandomPhotometricDistort(step.brightness, step.contrast, step.saturation, step.hue, step.p)
    )


@translates("RandomChannelPermutation", libraries=(V2,))
def _channel_permutation(step: "v2.RandomChannelPermutation", to: Translator) -> None:
    to.add(augment.RandomChannelPermutation())


@translates("ClampBoundingBoxes", libraries=(V2,))
def _clamp_boxes(step: "v2.ClampBoundingBoxes", to: Translator) -> None:
    require(step.clamping_mode in ("auto", "soft", "hard", None), "its clamping_mode is unknown")
    if step.clamping_mode is not None:
        to.add(augment.ClampBoundingBoxes())


@translates("ClampKeyPoints", libraries=(V2,))
def _clamp_keypoints(step: "v2.ClampKeyPoints", to: Translator) -> None:
    to.add(augment.ClampKeyPoints())


@translates("ConvertBoundingBoxFormat", libraries=(V2,))
def _convert_format(step: "v2.ConvertBoundingBoxFormat", to: Translator) -> None:
    if to.parts.box_format is not None:
        name = getattr(step.format, "name", str(step.format)).upper()
        require(name in (XYXY, "XYWH", "CXCYWH"), f"no kernel makes {name} boxes")
        require(to.parts.box_format in (XYXY, name), "the boxes change their format twice")
        to.parts = to.parts._replace(box_format=name)


@translates("SanitizeBoundingBoxes", libraries=(V2,))
def _sanitize(step: "v2.SanitizeBoundingBoxes", to: Translator) -> None:
    require(not is_foreign(step._labels_getter), "its labels_getter is your own code")
    # Boxes are dropped once, at the end, so all such steps have to drop the same values.
    is_same = to.find_labels is step._labels_getter and to.parts.mask_dtype is None
    require(to.find_labels is None or is_same, "an earlier one drops other values")
    to.add(augment.SanitizeBoundingBoxes(step.min_size, step.min_area))
    to.find_labels = step._labels_getter
