"""The batch path for torchvision's own `MNIST`, `CIFAR10` and `ImageFolder`, in an accelerated run."""

import operator
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastimg.hooks.patching import is_foreign
from fastimg.torch.fusion.pipeline import Pipeline, pipeline_of
from fastimg.torch.images import PIL
from fastimg.torch.report import run_report
from fastimg.torch.samples.columns import SampleColumn
from fastimg.torch.samples.description import Description, no_store
from fastimg.torch.samples.file_columns import ArrayImages, ArrayLabels, FolderImages, Labels, LoadedColumn
from fastimg.torch.samples.file_images import lazy_rgb
from fastimg.torch.serving.batch_path import Batchable, Batcher, batcher_for

_MNIST, _CIFAR, _FOLDER = (
    f"torchvision.datasets.{name}.__getitem__"
    for name in ("mnist.MNIST", "cifar.CIFAR10", "folder.DatasetFolder")
)
# What each `__getitem__` reads besides the transforms. FashionMNIST, CIFAR100 and others inherit these methods.
_READS = {_MNIST: ("data", "targets"), _CIFAR: ("data", "targets"), _FOLDER: ("samples", "loader")}
_adapters: dict[int, "TorchvisionAdapter"] = {}


def is_pil_loader(loader: object) -> bool:
    """Whether it gives `Image.open(path).convert("RGB")`."""
    torchvision = sys.modules["torchvision"]
    folder = torchvision.datasets.folder
    if (
        loader is folder.default_loader
        and not is_foreign(loader)
        and torchvision.get_image_backend() == "PIL"
    ):
        loader = folder.pil_loader  # which it calls, patched or not
    return (
        getattr(loader, "__qualname__", "") == "pil_loader"
        and loader is folder.pil_loader
        and not is_foreign(loader)
    )


class TorchvisionAdapter(Batchable):
    """Describes a torchvision dataset. It holds the dataset's attributes only, so as not to keep the dataset alive."""

    _report = run_report

    def __init__(self, method: str, settings: list[Any]) -> None:
        self._method, self.settings = method, settings
        self._made: Batcher | None = None
        self._pipeline: Pipeline | None = None
        self._described: Description | None = None
        if columns := _columns(method, *settings[:2]):
            named = {column.name: column for column in columns}
            self._described = Description("", no_store, named, *columns, settings[2])

    def open_ahead(self, indices: Sequence[object]) -> dict[object, Image.Image | None]:
        """Opens a batch's cached files together. That is quicker than between kernels, which evict the CPU cache."""
        if self._method == _FOLDER:
            with suppress(Exception):  # the dataset itself will raise it
                paths = {self.settings[0][index][0] for index in indices}
                return {path: lazy_rgb(path) for path in paths if type(path) is str}
        return {}

    def _description(self) -> Description | None:
        return self._described

    def _batcher(self) -> Batcher | None:
        if self._described is not None and (self._pipeline is None or not self._pipeline.is_current()):
            self._pipeline = pipeline_of(self._described.transform)
            self._made = batcher_for(self._described, self._pipeline)
        return self._made


def _columns(method: str, images: Any, other: Any) -> tuple[SampleColumn, SampleColumn] | None:
    if method == _FOLDER:
        labels = Labels(images, operator.itemgetter(1))
        return LoadedColumn(FolderImages(images, other)), SampleColumn(labels, PIL)
    if method == _MNIST:
        images = images.numpy() if _is_plain(images, torch.uint8, 3) else None
        is_whole = _is_plain(other, torch.int64, 1)
        target = ArrayLabels(other.numpy()) if is_whole else Labels(other, int)
    else:
        target = Labels(other)
    shape_fits = type(images) is np.ndarray and images.ndim >= 3 and images.shape[3:] in ((), (3,))
    if shape_fits and images.dtype == np.uint8 and images.size and len(images) == len(target):
        return SampleColumn(ArrayImages(images), PIL), SampleColumn(target, PIL)
    return None


def _is_plain(tensor: object, dtype: torch.dtype, axes: int) -> bool:
    return type(tensor) is torch.Tensor and (tensor.dtype, tensor.ndim, tensor.is_cpu) == (dtype, axes, True)


def adapter_for(dataset: object) -> TorchvisionAdapter | None:
    """The dataset's adapter. None unless torchvision's own `__getitem__` makes its samples, from plain attributes."""
    kind = type(dataset)
    function = getattr(kind, "__getitem__", None)
    if type(function) is not FunctionType:
        return None
    method = f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
    if method not in _READS or hasattr(dataset, "__getitems__"):
        return None
    names, attributes = (*_READS[method], "transform", "target_transform"), vars(dataset)
    if any(name not in attributes or hasattr(getattr(kind, name, None), "__set__") for name in names):
        return None
    settings = [attributes[name] for name in names]
    if settings[3] is not None or (method == _FOLDER and not is_pil_loader(settings[1])):
        return None
    # `share_memory_` and `set_` move a tensor's values.
    places = [(value.data_ptr(), value.shape) for value in settings[:2] if isinstance(value, torch.Tensor)]
    found = _adapters.get(id(dataset))
    if found is None or not all(map(operator.is_, settings, found.settings)) or places != found.settings[4]:
        if found is None:
            weakref.finalize(dataset, _adapters.pop, id(dataset), None)
        found = _adapters[id(dataset)] = TorchvisionAdapter(method, [*settings, places])
    return found
