"""Fused image transforms for NumPy users: pass a list of these as `Loader(store, transform=[...])`.

With torch, keep your torchvision transforms: `FastImageDataset` reads them into these same steps.
"""

from fastimg.augment.steps import (
    CenterCrop,
    Grayscale,
    Normalize,
    Pad,
    RandomCrop,
    RandomErasing,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
    ToDtype,
)

__all__ = [
    "CenterCrop",
    "Grayscale",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
    "ToDtype",
]
