"""Translations of torchvision v2's steps for detection. `torchvision_steps.py` says what a translation does."""

from typing import TYPE_CHECKING

from fastimg import augment
from fastimg.augment.op import require
from fastimg.hooks.patching import is_foreign
from fastimg.torch.parts import XYXY
from fastimg.torch.steps import V2
from fastimg.torch.translating.torchvision_steps import chosen_filter
from fastimg.torch.translating.translator import Translator, translates

if TYPE_CHECKING:
    from torchvision.transforms import v2


@translates("RandomZoomOut", libraries=(V2,))
def _zoom_out(step: "v2.RandomZoomOut", to: Translator) -> None:
    to.add(augment.RandomZoomOut(to.fill(), step.side_range, step.p))


@translates("RandomIoUCrop", libraries=(V2,))
def _iou_crop(step: "v2.RandomIoUCrop", to: Translator) -> None:
    limits = step.min_scale, step.max_scale, step.min_aspect_ratio, step.max_aspect_ratio
    to.add(augment.RandomIoUCrop(*limits, step.options, step.trials))


@translates("RandomResize", libraries=(V2,))
def _random_resize(step: "v2.RandomResize", to: Translator) -> None:
    to.add(augment.RandomResize(step.min_size, step.max_size, chosen_filter(step, to), step.antialias))


@translates("RandomShortestSize", libraries=(V2,))
def _shortest_size(step: "v2.RandomShortestSize", to: Translator) -> None:
    to.add(augment.RandomShortestSize(step.min_size, step.max_size, chosen_filter(step, to), step.antialias))


@translates("ScaleJitter", libraries=(V2,))
def _scale_jitter(step: "v2.ScaleJitter", to: Translator) -> None:
    to.add(augment.ScaleJitter(step.target_size, step.scale_range, chosen_filter(step, to), step.antialias))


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
