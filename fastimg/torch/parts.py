"""The parts of a sample: its image, and the masks, boxes and keypoints that follow it, in any tuples and dicts."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import TreeSpec, tree_flatten

from fastimg.augment.formats import ITEM_SIZES, ImageFormat
from fastimg.augment.planned_image import PlannedImage
from fastimg.hooks.loaders import without_subclasses
from fastimg.hooks.pillow import MODES, loaded_plan_of, plan_of
from fastimg.torch.images import NUMPY, PIL, TENSOR, TV_IMAGE, dtype_name

XYXY = "XYXY"
IMAGE, MASK, BOXES, KEYPOINTS, VALUES = "Image", "Mask", "BoundingBoxes", "KeyPoints", "Tensor"
"""The roles of a sample's leaves, named after their classes. No step moves `VALUES`, but one may filter them."""


class Parts(NamedTuple):
    """The types of what a step receives or returns, as far as its translation depends on them."""

    container: str
    image: ImageFormat
    """For a tensor, `planar` is its order in memory."""
    is_nested: bool = False
    """The image comes with other values, as v2's steps allow."""
    mask_dtype: torch.dtype | None = None
    """None if there is no mask."""
    box_format: str | None = None
    """None if there are no boxes."""
    has_keypoints: bool = False
    is_pure: bool = False
    """The masks, boxes and keypoints have become plain tensors."""

    @property
    def has_geometry(self) -> bool:
        return self.box_format is not None or self.has_keypoints


PIL_PARTS = {mode: Parts(PIL, ImageFormat("uint8", len(mode), False)) for mode in MODES}


class Sample(NamedTuple):
    """A step's input, flattened into its image and its other values."""

    parts: Parts
    image: Any
    leaves: list[Any] | None = None
    """With `roles` and `spec`, all the values of a nested sample."""
    roles: list[str | None] | None = None
    spec: TreeSpec | None = None

    def planned(self) -> PlannedImage:
        """The image with an empty plan, unless it is lazy. A tensor or array isn't copied, so run the plan soon."""
        image, format = self.image, self.parts.image
        if (planned := plan_of(image)) is not None:
            return planned
        if isinstance(image, torch.Tensor):
            with without_subclasses():
                pixels = (image.view(torch.uint16) if format.dtype == "bfloat16" else image).numpy()
            image = pixels if format.planar else pixels.transpose(1, 2, 0)
        return PlannedImage.of(np.asarray(image), format)


def take_apart(value: object) -> Sample | str:
    """Flattens a step's input, or returns the reason why kernels can't read it."""
    if type(value) is Image.Image or isinstance(value, Image.Image | torch.Tensor | np.ndarray):
        parts = _parts_of_image(value)
        return parts if isinstance(parts, str) else Sample(parts, value)
    leaves, spec = tree_flatten(value)
    roles = list(map(_role, leaves))
    if IMAGE not in roles and VALUES in roles:  # v2 then takes the first plain tensor for the image
        roles[roles.index(VALUES)] = IMAGE
    if roles.count(IMAGE) != 1 or max(roles.count(BOXES), roles.count(KEYPOINTS)) > 1 or "" in roles:
        return "it gets other than one image with its masks, boxes and keypoints"
    image = leaves[roles.index(IMAGE)]
    if VALUES in (roles if isinstance(image, np.ndarray) else roles[: roles.index(IMAGE)]):
        return "torchvision may take another tensor for the image here"
    if isinstance(parts := _parts_of_image(image), str):
        return parts
    with without_subclasses():
        size = image.size[::-1] if parts.container == PIL else image.shape[parts.container != NUMPY :][:2]
        for leaf, role in zip(leaves, roles, strict=True):
            if role in (MASK, BOXES, KEYPOINTS) and (
                reason := _why_target_is_unsupported(leaf, role, tuple(size))
            ):
                return reason
    others = torch.uint8 if MASK in roles else None, XYXY if BOXES in roles else None, KEYPOINTS in roles
    return Sample(Parts(parts.container, parts.image, True, *others), image, leaves, roles, spec)


def _role(leaf: object) -> str | None:
    """The leaf's role. None if no step touches it, and "" if only the library can handle it."""
    kind = type(leaf)
    if not isinstance(leaf, torch.Tensor):
        return IMAGE if isinstance(leaf, Image.Image | np.ndarray) else None
    if kind is torch.Tensor:
        return VALUES
    is_stock = getattr(sys.modules.get("torchvision.tv_tensors"), kind.__name__, None) is kind
    return kind.__name__ if is_stock and kind.__name__ in (IMAGE, MASK, BOXES, KEYPOINTS) else ""


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_nested)


def _parts_of_image(image: object) -> Parts | str:
    if isinstance(image, Image.Image):
        loaded_plan_of(image)  # loading a file may change its mode
        return PIL_PARTS.get(image.mode) or f"no kernel takes a PIL image of mode {image.mode}"
    if type(image) is np.ndarray:
        if image.dtype == np.uint8 and image.ndim >= 2 and image.shape[2:] in ((), (1,), (2,), (3,), (4,)):
            return Parts(NUMPY, ImageFormat("uint8", (*image.shape, 1)[2], False))
    elif (role := _role(image)) in (VALUES, IMAGE) and isinstance(image, torch.Tensor):
        with without_subclasses():
            if _is_plain(image) and image.ndim == 3 and (dtype := dtype_name(image.dtype)) in ITEM_SIZES:
                channels, strides = len(image), image.stride()
                format = ImageFormat(dtype, channels, channels == 1 or strides[0] >= strides[2])
                if channels:
                    return Parts(TENSOR if role == VALUES else TV_IMAGE, format)
    return "what it gets here is nothing that a kernel reads"


def _why_target_is_unsupported(leaf: Any, role: str, size: tuple[int, ...]) -> str | None:
    dtype = torch.uint8 if role == MASK else torch.float32
    if not _is_plain(leaf) or leaf.dtype is not dtype:
        return f"the {role} here is not plain {dtype_name(dtype)}"
    if tuple(leaf.shape[-2:] if role == MASK else leaf.canvas_size) != size:
        return f"the {role} and the image differ in size"
    if role == MASK and leaf.ndim > 3:
        return "the Mask here has more than three axes"
    if role == BOXES and (leaf.format.name, getattr(leaf, "clamping_mode", None), leaf.shape[1:]) != (
        XYXY,
        "soft",
        (4,),
    ):
        return "the boxes here are not XYXY with the default clamping"
    return None


def as_boxes(boxes: np.ndarray, size: tuple[int, int], parts: Parts | None = None) -> torch.Tensor:
    """XYXY boxes on an image of that size, in the form that `parts` says. They may share the array's memory."""
    from torchvision import tv_tensors

    tensor, formats = torch.from_numpy(boxes), tv_tensors.BoundingBoxFormat
    format = formats[XYXY if parts is None else str(parts.box_format)]
    if format.name != XYXY:
        from torchvision.transforms.v2.functional import convert_bounding_box_format

        tensor = convert_bounding_box_format(tensor, formats.XYXY, format)
    return (
        tensor
        if parts and parts.is_pure
        else tv_tensors.BoundingBoxes(tensor, format=format, canvas_size=size)
    )


def as_keypoints(points: np.ndarray, size: tuple[int, int], parts: Parts | None = None) -> torch.Tensor:
    from torchvision import tv_tensors

    tensor = torch.from_numpy(points)
    return tensor if parts and parts.is_pure else tv_tensors.KeyPoints(tensor, canvas_size=size)


def as_mask(ids: torch.Tensor, parts: Parts | None = None) -> torch.Tensor:
    from torchvision import tv_tensors

    ids = ids.to(parts.mask_dtype) if parts else ids
    return ids if parts and parts.is_pure else ids.as_subclass(tv_tensors.Mask)
