"""Fused image transforms for NumPy users: pass a list of these as `Loader(store, transform=[...])`.

With torch, keep your torchvision transforms: `FastImageDataset` translates them into these same steps.

The steps have torchvision's names. Their results match Pillow's while the images are uint8, and torchvision's
once they are floats. Masks, boxes and keypoints follow their image. A step checks its arguments when a `Loader`
is made with it.

Example:
    steps = [augment.RandomCrop(28, padding=4), augment.RandomHorizontalFlip()]
    loader = fastimg.Loader(store, batch_size=64, shuffle=True, transform=steps)
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastimg.augment.builder import Step
    from fastimg.augment.ops.affine import RandomAffine as RandomAffine
    from fastimg.augment.ops.affine import RandomRotation as RandomRotation
    from fastimg.augment.ops.blur import GaussianBlur as GaussianBlur
    from fastimg.augment.ops.choices import Compose as Compose
    from fastimg.augment.ops.choices import Identity as Identity
    from fastimg.augment.ops.choices import RandomApply as RandomApply
    from fastimg.augment.ops.choices import RandomChoice as RandomChoice
    from fastimg.augment.ops.choices import RandomOrder as RandomOrder
    from fastimg.augment.ops.colour import ColorJitter as ColorJitter
    from fastimg.augment.ops.colour import Grayscale as Grayscale
    from fastimg.augment.ops.colour import RandomAdjustSharpness as RandomAdjustSharpness
    from fastimg.augment.ops.colour import RandomChannelPermutation as RandomChannelPermutation
    from fastimg.augment.ops.colour import RandomGrayscale as RandomGrayscale
    from fastimg.augment.ops.colour import RandomPhotometricDistort as RandomPhotometricDistort
    from fastimg.augment.ops.crop import CenterCrop as CenterCrop
    from fastimg.augment.ops.crop import RandomCrop as RandomCrop
    from fastimg.augment.ops.crop import RandomResizedCrop as RandomResizedCrop
    from fastimg.augment.ops.detection import ClampBoundingBoxes as ClampBoundingBoxes
    from fastimg.augment.ops.detection import ClampKeyPoints as ClampKeyPoints
    from fastimg.augment.ops.detection import RandomIoUCrop as RandomIoUCrop
    from fastimg.augment.ops.detection import SanitizeBoundingBoxes as SanitizeBoundingBoxes
    from fastimg.augment.ops.dtype import Normalize as Normalize
    from fastimg.augment.ops.dtype import ToDtype as ToDtype
    from fastimg.augment.ops.erase import RandomErasing as RandomErasing
    from fastimg.augment.ops.flip import RandomHorizontalFlip as RandomHorizontalFlip
    from fastimg.augment.ops.flip import RandomVerticalFlip as RandomVerticalFlip
    from fastimg.augment.ops.levels import RandomAutocontrast as RandomAutocontrast
    from fastimg.augment.ops.levels import RandomEqualize as RandomEqualize
    from fastimg.augment.ops.levels import RandomInvert as RandomInvert
    from fastimg.augment.ops.levels import RandomPosterize as RandomPosterize
    from fastimg.augment.ops.levels import RandomSolarize as RandomSolarize
    from fastimg.augment.ops.pad import Pad as Pad
    from fastimg.augment.ops.pad import RandomZoomOut as RandomZoomOut
    from fastimg.augment.ops.policies import AutoAugment as AutoAugment
    from fastimg.augment.ops.policies import RandAugment as RandAugment
    from fastimg.augment.ops.policies import TrivialAugmentWide as TrivialAugmentWide
    from fastimg.augment.ops.resize import RandomResize as RandomResize
    from fastimg.augment.ops.resize import RandomShortestSize as RandomShortestSize
    from fastimg.augment.ops.resize import Resize as Resize
    from fastimg.augment.ops.resize import ScaleJitter as ScaleJitter

# Each step's file in ops/. Those import Numba, so they are loaded on first use.
_FILES = {
    "AutoAugment": "policies",
    "CenterCrop": "crop",
    "ClampBoundingBoxes": "detection",
    "ClampKeyPoints": "detection",
    "ColorJitter": "colour",
    "Compose": "choices",
    "GaussianBlur": "blur",
    "Grayscale": "colour",
    "Identity": "choices",
    "Normalize": "dtype",
    "Pad": "pad",
    "RandAugment": "policies",
    "RandomAdjustSharpness": "colour",
    "RandomAffine": "affine",
    "RandomApply": "choices",
    "RandomAutocontrast": "levels",
    "RandomChannelPermutation": "colour",
    "RandomChoice": "choices",
    "RandomCrop": "crop",
    "RandomEqualize": "levels",
    "RandomErasing": "erase",
    "RandomGrayscale": "colour",
    "RandomHorizontalFlip": "flip",
    "RandomInvert": "levels",
    "RandomIoUCrop": "detection",
    "RandomOrder": "choices",
    "RandomPhotometricDistort": "colour",
    "RandomPosterize": "levels",
    "RandomResize": "resize",
    "RandomResizedCrop": "crop",
    "RandomRotation": "affine",
    "RandomShortestSize": "resize",
    "RandomSolarize": "levels",
    "RandomVerticalFlip": "flip",
    "RandomZoomOut": "pad",
    "Resize": "resize",
    "SanitizeBoundingBoxes": "detection",
    "ScaleJitter": "resize",
    "ToDtype": "dtype",
    "TrivialAugmentWide": "policies",
}
__all__ = list(_FILES)


def __getattr__(name: str) -> "type[Step]":
    if name not in _FILES:
        raise AttributeError(f"module 'fastimg.augment' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastimg.augment.ops.{_FILES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
