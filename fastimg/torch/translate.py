"""Reads torchvision's transforms, v1 and v2, and timm's into steps that the kernels can run."""

import math
import sys
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastimg.augment import opcodes as ops
from fastimg.augment import steps
from fastimg.augment.builder import Builder, NotCovered, covered
from fastimg.augment.program import Form

PIL, TENSOR, TV_IMAGE, NUMPY, TV_MASK = "pil", "tensor", "tv_tensors.Image", "numpy", "tv_tensors.Mask"

# The steps that are known, with the attributes that decide what each does.
_ATTRIBUTES = {
    "ToTensor": (),
    "PILToTensor": (),
    "ToImage": (),
    "ToPureTensor": (),
    "ToDtype": ("dtype", "scale"),
    "ConvertImageDtype": ("dtype",),
    "Normalize": ("mean", "std"),
    "RandomHorizontalFlip": ("p",),
    "RandomVerticalFlip": ("p",),
    "Pad": ("padding", "fill", "padding_mode"),
    "RandomCrop": ("size", "padding", "pad_if_needed", "fill", "padding_mode"),
    "CenterCrop": ("size",),
    "Resize": ("size", "interpolation", "max_size", "antialias"),
    "RandomResizedCrop": ("size", "scale", "ratio", "interpolation", "antialias"),
    "Grayscale": ("num_output_channels",),
    "RandomErasing": ("p", "scale", "ratio", "value"),
}
# timm's steps, with the v1 step that each acts as. Its ToTensor and RandomErasing are unlike torchvision's.
_TIMM = {
    "MaybeToTensor": "ToTensor",
    "MaybePILToTensor": "PILToTensor",
    "RandomResizedCropAndInterpolation": "RandomResizedCrop",
}
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def _version(step: Any) -> int:
    """1 or 2 if `step` is exactly a class of torchvision's or in `_TIMM`, with its behaviour untouched; else 0."""
    kind = type(step)
    v1 = "timm.data.transforms" if kind.__name__ in _TIMM else "torchvision.transforms"
    for version, name in ((1, v1), (2, "torchvision.transforms.v2")):
        if (module := sys.modules.get(name)) is not None and vars(module).get(kind.__name__) is kind:
            return 0 if _is_altered(step) else version
    return 0


def _name(step: Any) -> str:
    return _TIMM.get(type(step).__name__, type(step).__name__)


def _is_altered(step: Any) -> bool:
    own = vars(step)
    hooked = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return bool(hooked) or not own.keys().isdisjoint(("forward", "transform", "get_params", "make_params"))


def is_v2(transform: Any) -> bool:
    v2 = sys.modules.get("torchvision.transforms.v2")
    return v2 is not None and isinstance(transform, v2.Transform)


def is_known(step: Any) -> bool:
    return _name(step) in _ATTRIBUTES and bool(_version(step))


def _members(transform: Any, joint: bool) -> list[Any] | None:
    """The steps of a `Compose`. Only v2's passes an image and its target along together."""
    if type(transform).__name__ == "Compose" and _version(transform) > joint:
        return list(transform.transforms)
    if type(transform) is torch.nn.Sequential and not joint and not _is_altered(transform):
        return list(transform)
    return None


class Steps:
    """A transform as a flat list, with a cheap way to see that it has been edited, as schedules do."""

    def __init__(self, transform: Any, joint: bool) -> None:
        self.flat: list[Any] = []
        self._live: list[dict[str, Any]] = []
        if transform is not None:
            self._add(transform, joint)
        self._seen = [
            {name: value.copy() if isinstance(value, list | dict) else value for name, value in own.items()}
            for own in self._live
        ]
        values = [own.get(name) for own in self._live for name in ("mean", "std")]
        self._arrays = [
            (value, value.tolist()) for value in values if isinstance(value, torch.Tensor | np.ndarray)
        ]

    def are_current(self) -> bool:
        try:
            return self._live == self._seen and (
                not self._arrays or all(a.tolist() == b for a, b in self._arrays)
            )
        except (RuntimeError, ValueError):  # an array was replaced, and arrays don't compare
            return False

    def _add(self, transform: Any, joint: bool) -> None:
        members = _members(transform, joint)
        if members is not None or is_known(transform):
            self._live.append(vars(transform))
        if members is None:
            self.flat.append(transform)
        for member in members or ():
            self._add(member, joint)


def label(step: Any) -> str:
    text = getattr(step, "__qualname__", None) or " ".join(repr(step).split())
    return text if len(text) <= 100 else f"{text[:97]}..."


class Reader:
    """Follows what each step would receive, because torchvision treats PIL images and tensors differently."""

    def __init__(self, container: str, image: Form, mask: Form | None, joint: bool) -> None:
        self.container = container
        self.image = Builder(image)
        self.joint = joint
        self.mask = None if mask is None else Builder(mask)
        self.mask_container = TV_MASK
        self.mask_dtype = torch.uint8

    def after(self, step: Any, position: int) -> "Reader":
        """This reader with `step` added. Raises `NotCovered`, with the reason, if it can't be fused."""
        name, version = _name(step), _version(step)
        if not is_known(step):
            parents = [
                kind.__name__ for kind in type(step).__mro__ if kind.__module__.startswith("torchvision")
            ]
            if parents and parents[0] in _ATTRIBUTES:
                raise NotCovered(f"it is a subclassed or altered {parents[0]}, so it could do anything")
            raise NotCovered("it has no kernel")
        covered(version == 2 or not self.joint, "a v1 step takes no target")
        covered(self.mask_container == TV_MASK, "the mask is no longer a tv_tensors.Mask")
        if type(step).__name__.startswith("Maybe") and self.container in (TENSOR, TV_IMAGE):
            return self

        other = Reader(self.container, self.image.source, None, self.joint)
        vars(other).update(vars(self), image=self.image.copy(), mask=self.mask and self.mask.copy())
        for builder in filter(None, (other.image, other.mask)):
            builder.label, builder.stream = label(step), position
        if name in ("ToTensor", "PILToTensor", "ToImage", "ToPureTensor"):
            other._change_container(name)
        else:
            other._add(step, name, version)
        return other

    def _change_container(self, name: str) -> None:
        if name == "ToPureTensor":
            covered(self.container in (TENSOR, TV_IMAGE), "it gets no tensor here")
            self.mask_container = TENSOR
        elif name != "ToImage":
            takes = (PIL, NUMPY) if name == "ToTensor" else (PIL,)
            covered(self.container in takes, "it gets no PIL image here")
        if name == "ToTensor":
            self.image.convert("float32", "divide")
        self.container = TV_IMAGE if name == "ToImage" else TENSOR

    def _add(self, step: Any, name: str, version: int) -> None:
        covered(self.container != NUMPY, "it gets a NumPy array here")
        needs_tensor = name in ("ToDtype", "ConvertImageDtype", "Normalize", "RandomErasing")
        covered(self.container != PIL or not needs_tensor, "it gets a PIL image here, and needs a tensor")
        style = ops.PILLOW if self.container == PIL else (ops.TORCH_V1, ops.TORCH)[version - 1]
        if name in ("ToDtype", "ConvertImageDtype"):
            self._convert(step, name, style)
        else:
            own = self._translated(step, name, version)
            for piece in _as_v1_pads(own) if version == 1 and isinstance(own, steps.RandomCrop) else [own]:
                piece.add_to(self.image, style)
            if self.mask is not None:
                self._move_mask(step, own, self.mask)
        if version == 1 and self.container == TV_IMAGE:
            self.container = TENSOR

    def _translated(self, step: Any, name: str, version: int) -> steps.Step:
        if type(step).__name__ == "RandomResizedCropAndInterpolation":
            return _timm_crop(step)
        arguments = {attribute: getattr(step, attribute) for attribute in _ATTRIBUTES[name]}
        if "interpolation" in arguments:
            arguments["interpolation"] = _filter_of(step)
        if "fill" in arguments and version == 2:
            arguments["fill"] = _fill_for(step, self._image_class())
        elif "fill" in arguments:
            covered(
                self.container == PIL or isinstance(step.fill, Number),
                "v1 pads a tensor with one number only",
            )
        if name == "RandomCrop" and version == 2 and step.padding:
            left, right, top, bottom = step.padding
            arguments["padding"] = left, top, right, bottom
        if name == "Grayscale" and version == 1 and self.container != PIL and self.image.channels == 1:
            arguments["num_output_channels"] = 1  # v1 leaves a grey tensor as it is
        if name == "RandomErasing" and version == 2 and step.value is None:
            arguments["value"] = "random"
        if hasattr(step, "_log_ratio"):
            agree = np.allclose(step._log_ratio.exp().tolist(), step.ratio)
            covered(agree and all(map(math.isfinite, step.ratio)), "its ratio was changed after it was made")
        return getattr(steps, name)(**arguments)

    def _move_mask(self, step: Any, own: steps.Step, mask: Builder) -> None:
        from torchvision import tv_tensors

        exact = getattr(own, "interpolation", None) == "nearest-exact"
        covered(not exact, "torchvision's versions differ on nearest-exact for masks")
        fill = _fill_for(step, tv_tensors.Mask) if hasattr(step, "_fill") else 0
        covered(isinstance(fill, Number) and fill % 1 == 0, "a mask's fill must be one whole number")  # type: ignore[operator]
        if (moved := steps.for_mask(own, fill)) is not None:
            moved.add_to(mask, ops.TORCH)

    def _convert(self, step: Any, name: str, style: int) -> None:
        from torchvision import tv_tensors

        dtype, mask_dtype = step.dtype, step.dtype if name == "ConvertImageDtype" else None
        if isinstance(dtype, dict):
            kinds = [self._image_class(), *([tv_tensors.Mask] if self.mask else [])]
            covered("others" in dtype or all(kind in dtype for kind in kinds), "its dict leaves out a type")
            dtype, mask_dtype = (dtype.get(kind, dtype.get("others")) for kind in (kinds[0], tv_tensors.Mask))
        if self.mask is not None and mask_dtype is not None:
            covered(self.mask_dtype == torch.uint8, "the mask changes type twice")
            self.mask_dtype = mask_dtype
        if dtype is not None:
            steps.ToDtype(dtype_name(dtype), name != "ToDtype" or step.scale).add_to(self.image, style)

    def _image_class(self) -> type:
        from torchvision import tv_tensors

        return {PIL: Image.Image, TV_IMAGE: tv_tensors.Image}.get(self.container, torch.Tensor)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _filter_of(step: Any) -> str:
    chosen = getattr(step.interpolation, "value", step.interpolation)
    return _PILLOW_FILTERS.get(chosen, chosen)


def _timm_crop(step: Any) -> steps.RandomResizedCrop:
    covered(
        not isinstance(step.interpolation, tuple | list),
        'it draws a filter for each image; interpolation="bilinear" or "bicubic" would be fused',
    )
    covered(np.shape(step.size) == (2,), "its size is not (height, width)")
    return steps.RandomResizedCrop(step.size, step.scale, step.ratio, _filter_of(step))


def _fill_for(step: Any, kind: type) -> Any:
    return step._fill.get(kind, step._fill.get("others")) or 0


def _as_v1_pads(crop: steps.RandomCrop) -> list[steps.Step]:
    """v1 pads a small image in two goes, so a reflection reflects the first padding."""
    if not (crop.padding and crop.pad_if_needed):
        return [crop]
    rest = steps.RandomCrop(crop.size, None, True, crop.fill, crop.padding_mode)
    return [steps.Pad(crop.padding, crop.fill, crop.padding_mode), rest]
