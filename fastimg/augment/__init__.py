"""Fused image transforms for NumPy users: pass a list of these as `Loader(store, transform=[...])`.

With torch, keep your torchvision transforms: `FastImageDataset` translates them into these same steps.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastimg.augment.builder import Step
    from fastimg.augment.ops.crop import CenterCrop as CenterCrop
    from fastimg.augment.ops.crop import RandomCrop as RandomCrop
    from fastimg.augment.ops.crop import RandomResizedCrop as RandomResizedCrop
    from fastimg.augment.ops.dtype import Normalize as Normalize
    from fastimg.augment.ops.dtype import ToDtype as ToDtype
    from fastimg.augment.ops.erase import RandomErasing as RandomErasing
    from fastimg.augment.ops.flip import RandomHorizontalFlip as RandomHorizontalFlip
    from fastimg.augment.ops.flip import RandomVerticalFlip as RandomVerticalFlip
    from fastimg.augment.ops.grayscale import Grayscale as Grayscale
    from fastimg.augment.ops.pad import Pad as Pad
    from fastimg.augment.ops.resize import Resize as Resize

# Each step's file in ops/. Those import Numba, so they are loaded on first use.
_FILES = {
    "CenterCrop": "crop",
    "Grayscale": "grayscale",
    "Normalize": "dtype",
    "Pad": "pad",
    "RandomCrop": "crop",
    "RandomErasing": "erase",
    "RandomHorizontalFlip": "flip",
    "RandomResizedCrop": "crop",
    "RandomVerticalFlip": "flip",
    "Resize": "resize",
    "ToDtype": "dtype",
}
__all__ = list(_FILES)


def __getattr__(name: str) -> "type[Step]":
    if name not in _FILES:
        raise AttributeError(f"module 'fastimg.augment' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastimg.augment.ops.{_FILES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
