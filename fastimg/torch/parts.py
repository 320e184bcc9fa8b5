"""Detection targets as torchvision's v2 transforms take them: dicts with `tv_tensors.BoundingBoxes` and the like."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from fastimg.loading.box_targets import BOXES, KEYPOINTS, Target

XYXY = "XYXY"


class TargetForm(NamedTuple):
    """What a target holds at some point of a transform."""

    keys: tuple[str, ...]
    tensors: frozenset[str]
    """The keys of plain tensors, such as the labels."""
    has_keypoints: bool
    box_format: str = XYXY
    is_pure: bool = False
    """Its boxes and keypoints have become plain tensors."""
    dropped_with_boxes: frozenset[str] | None = None
    """What `SanitizeBoundingBoxes` takes for the labels, once there has been one."""

    @property
    def has_plain_keypoints(self) -> bool:
        """torchvision leaves whatever it has taken for labels as a plain tensor, which no later step moves."""
        return KEYPOINTS in (self.dropped_with_boxes or ())

    @property
    def can_move(self) -> bool:
        return self.box_format == XYXY and not self.is_pure and not self.has_plain_keypoints


def as_tensors(target: Target, size: tuple[int, int], form: TargetForm | None = None) -> dict[str, Any]:
    """`size` is the image's. The tensors share the arrays' memory."""
    from torchvision import tv_tensors

    made = {
        key: torch.from_numpy(value) if type(value) is np.ndarray else value for key, value in target.items()
    }
    box_format = tv_tensors.BoundingBoxFormat[XYXY if form is None else form.box_format]
    if box_format.name != XYXY:
        from torchvision.transforms.v2.functional import convert_bounding_box_format

        made[BOXES] = convert_bounding_box_format(made[BOXES], tv_tensors.BoundingBoxFormat.XYXY, box_format)
    if form is None or not form.is_pure:
        made[BOXES] = tv_tensors.BoundingBoxes(made[BOXES], format=box_format, canvas_size=size)
        if KEYPOINTS in made and not (form and form.has_plain_keypoints):
            made[KEYPOINTS] = tv_tensors.KeyPoints(made[KEYPOINTS], canvas_size=size)
    return made


def as_arrays(target: Target) -> Target:
    """For a target that `examine_target` has accepted. Its boxes and keypoints are copied."""
    moving = [key for key in (BOXES, KEYPOINTS) if key in target]
    return {**target, **{key: target[key].as_subclass(torch.Tensor).numpy().copy() for key in moving}}


def examine_target(target: dict[str, Any], size: tuple[int, ...]) -> TargetForm | str:
    """The form of what a step has returned for an image of that size, or why kernels can't move it."""
    from torchvision import tv_tensors

    kinds = {BOXES: tv_tensors.BoundingBoxes} | (
        {KEYPOINTS: tv_tensors.KeyPoints} if KEYPOINTS in target else {}
    )
    for key, kind in kinds.items():
        value = target.get(key, ())
        if type(value) is not kind:
            return f"target[{key!r}] is no tv_tensors.{kind.__name__} here"
        plain = value.as_subclass(torch.Tensor)
        if plain.dtype is not torch.float32 or not plain.is_cpu or plain.requires_grad:
            return f"target[{key!r}] is not plain float32 here"
        if tuple(value.canvas_size) != size:
            return f"the canvas of target[{key!r}] differs from the image's size"
    boxes = target[BOXES]
    if boxes.format.name != XYXY or boxes.clamping_mode != "soft" or boxes.shape[1:] != (4,):
        return "the boxes here are not XYXY with the default clamping"
    others = {key: value for key, value in target.items() if key not in kinds}
    tensors = frozenset(key for key, value in others.items() if type(value) is torch.Tensor)
    for key in others.keys() - tensors:
        if not all(isinstance(leaf, int | float | str | None) for leaf in tree_leaves(others[key])):
            return f"target[{key!r}] holds something that steps may change, and that has no kernel"
    return TargetForm(tuple(target), tensors, KEYPOINTS in target)
