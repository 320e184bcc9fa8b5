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
    from fastimg.augment.steps import *  # noqa: F403


def __dir__() -> list[str]:
    return [name for name in vars(importlib.import_module("fastimg.augment.steps")) if name[0].isupper()]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The steps import Numba, so they are loaded on first use."""
        if name == "__all__":
            return __dir__()
        if name[:1].isupper() and name in __dir__():
            return getattr(importlib.import_module("fastimg.augment.steps"), name)
        raise AttributeError(f"module 'fastimg.augment' has no attribute {name!r}")
