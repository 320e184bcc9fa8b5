"""Calls an Albumentations `Compose` for a dataset, with the masks and boxes that belong to the image."""

import sys
from typing import Any

import numpy as np
import torch

from fastimg.errors import UsageError
from fastimg.format.columns import MASKS
from fastimg.loading.targets import BOXES, KEYPOINTS
from fastimg.torch.fusion.steps import Transform
from fastimg.torch.samples.targets import as_tensors

_OWN_CALL = 'Or call it in a function of your own, given as transforms=, with image_type="numpy".'


def is_albumentations(transform: object) -> bool:
    library = sys.modules.get("albumentations")
    return library is not None and isinstance(transform, (library.BaseCompose, library.BasicTransform))


def apply_albumentations(
    steps: Transform, image: object, followers: dict[str, Any]
) -> tuple[object, dict[str, Any]]:
    """Returns the image and `followers`, transformed. Each follower is a mask, a list of masks, or a target."""
    if isinstance(image, list) and not followers:
        return [steps(image=one)["image"] for one in image], {}
    targets = {name: value for name, value in followers.items() if isinstance(value, dict)}
    masks = {name: value for name, value in followers.items() if name not in targets}
    flat = [one for value in masks.values() for one in (value if isinstance(value, list) else [value])]
    flat += [one for target in targets.values() for one in target.get(MASKS, ())]
    inputs = {"mask": flat[0]} if len(flat) == 1 else {"masks": flat} if flat else {}
    made = steps(image=image, **inputs, **_box_inputs(steps, list(targets.values())))
    moved = iter([made["mask"]] if len(flat) == 1 else made.get("masks", ()))
    results = {
        name: [next(moved) for _ in value] if isinstance(value, list) else next(moved)
        for name, value in masks.items()
    }
    return made["image"], results | {
        name: _kept(target, made, list(moved)) for name, target in targets.items()
    }


def _box_inputs(steps: Transform, targets: list[dict[str, Any]]) -> dict[str, Any]:
    """The boxes, as arguments for the call. Each carries its index, which shows afterwards which ones were kept."""
    settings = getattr(getattr(steps, "processors", {}).get("bboxes"), "params", None)
    if not targets:
        return {}
    if len(targets) > 1 or KEYPOINTS in targets[0]:
        raise UsageError(
            "an Albumentations transform is given one column of boxes, without keypoints. "
            f"Leave the rest out with columns= or target_keys=. {_OWN_CALL}"
        )
    if settings is None or settings.format != "pascal_voc":
        raise UsageError(
            "this dataset's boxes are XYXY in pixels, so Albumentations moves them only in a Compose with "
            f'bbox_params=A.BboxParams("pascal_voc"). {_OWN_CALL}'
        )
    numbers = np.arange(len(boxes := targets[0][BOXES]), dtype=np.float32)
    labels = {name: [0] * len(boxes) for name in settings.label_fields or ()}
    return {"bboxes": np.column_stack([boxes, numbers]), **labels}


def _kept(target: dict[str, Any], made: dict[str, Any], masks: list[Any]) -> dict[str, Any]:
    image, count = made["image"], len(target[BOXES])
    size = image.shape[-2:] if isinstance(image, torch.Tensor) else image.shape[:2]
    if MASKS in target:
        target[MASKS] = np.array(list(map(np.asarray, masks)), target[MASKS].dtype).reshape(-1, *size)
    boxes = np.asarray(made["bboxes"], np.float32)
    boxes = boxes if len(boxes) else np.zeros((0, 5), np.float32)
    numbers = boxes[:, 4].astype(np.int64)
    for key, value in target.items():
        if (isinstance(value, list) and len(value) == count) or getattr(value, "shape", ())[:1] == (count,):
            target[key] = value[numbers] if isinstance(value, np.ndarray) else [value[own] for own in numbers]
    target[BOXES] = np.ascontiguousarray(boxes[:, :4])
    return as_tensors(target, (size[0], size[1])) if isinstance(image, torch.Tensor) else target
