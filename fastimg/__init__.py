"""Decode an image dataset once, then train from it at the speed of memory."""

import importlib
from typing import TYPE_CHECKING, Any

from fastimg.errors import DataWarning, Error, SourceError, StoreError, UsageError
from fastimg.version import VERSION

if TYPE_CHECKING:
    from fastimg.access.load import load as load
    from fastimg.access.store import Store as Store
    from fastimg.access.store import open as open
    from fastimg.conversion.convert import convert as convert
    from fastimg.conversion.report import Report as Report
    from fastimg.launch import accelerate as accelerate
    from fastimg.loader import Loader as Loader
    from fastimg.torch.datasets.fast_image_dataset import FastImageDataset as FastImageDataset
    from fastimg.torch.datasets.image_folder import ImageFolder as ImageFolder
    from fastimg.torch.sampler import ChunkShuffleSampler as ChunkShuffleSampler

__version__ = VERSION

# Loaded on first use, so that importing fastimg costs nothing and needs no torch.
_LAZY = {
    "accelerate": "fastimg.launch",
    "convert": "fastimg.conversion.convert",
    "Report": "fastimg.conversion.report",
    "open": "fastimg.access.store",
    "Store": "fastimg.access.store",
    "load": "fastimg.access.load",
    "ChunkShuffleSampler": "fastimg.torch.sampler",
    "Loader": "fastimg.loader",
    "FastImageDataset": "fastimg.torch.datasets.fast_image_dataset",
    "ImageFolder": "fastimg.torch.datasets.image_folder",
}

# A star import leaves out `open`, which would hide the builtin, and the names that need torch.
__all__ = [
    "DataWarning",
    "Error",
    "Loader",
    "Report",
    "SourceError",
    "Store",
    "StoreError",
    "UsageError",
    "accelerate",
    "convert",
    "load",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fastimg' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY})
