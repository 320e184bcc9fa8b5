"""`fastimg.ImageFolder`: torchvision's class, with its pixels served from a store."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Unpack

import torchvision
from torchvision.datasets import folder
from torchvision.datasets.folder import default_loader, pil_loader

from fastimg.errors import UsageError
from fastimg.hooks.patching import is_foreign
from fastimg.option_hints import ImageOptions, shows_options
from fastimg.options import Options
from fastimg.torch.columns import SampleColumn
from fastimg.torch.description import Description
from fastimg.torch.folder_samples import ListedImages, ListedLabels, StoreLoader
from fastimg.torch.images import PIL
from fastimg.torch.steps import Transform
from fastimg.torch.store_dataset import StoreDataset
from fastimg.units import listing

_TRANSFORMS = ("transform", "target_transform")
_LAYOUT_OPTIONS = ("split", "columns", "metadata", "masks", "config", "revision", "token")


class ImageFolder(StoreDataset, torchvision.datasets.ImageFolder):
    """torchvision's `ImageFolder`, with the files decoded once, into the cache, and the transform fused.

    The pixels are those of `Image.open(path).convert("RGB")`. The files are decoded again when one changes.

    Args:
        root: A folder with one folder of images for each class.
        transform: Takes and returns one image. Steps that can't be fused run sample by sample.
        target_transform: Takes and returns one label.
        loader: Only torchvision's `default_loader` or `pil_loader`, whose results the cache holds.
        is_valid_file: Takes a path, and says whether to list that file. Default: by its extension.
        allow_empty: Accept class folders that have no images.
        channels_last: Fused batches are in that memory format.
        fuse: False runs every step through torchvision.
        batched: False makes a loader fetch one item at a time, unfused.
        **options: Those of `fastimg.convert` that don't describe the source's layout, such as `resize=256`,
            `mode="L"` or `on_error="skip"`. As in torchvision, `exif` is false by default.

    Attributes:
        samples: A `(path, label)` for each item. It decides what is served, and may be filtered, reordered or
            relabelled at any time. As in torchvision, edits to `targets` have no effect.
        classes: The class names in the order of their labels.
        class_to_idx: The label of each class name.

    Example:
        transform = T.Compose([T.RandomResizedCrop(224), T.ToTensor()])
        photos = fastimg.ImageFolder("photos", transform, resize=256)
        images, labels = next(iter(DataLoader(photos, batch_size=4, shuffle=True)))
    """

    _DESCRIBED: ClassVar[tuple[str, ...]] = (
        "samples",
        "loader",
        "transform",
        "target_transform",
        "fuse",
        "channels_last",
    )
    _DESCRIBED += ("_module.ImageFolder.__getitem__", "_module.pil_loader")  # which scripts patch
    _module = folder
    _has_default_loader = False
    loader: Any
    classes: list[str]
    class_to_idx: dict[str, int]
    fuse = True
    channels_last = False

    @shows_options
    def __init__(
        self,
        root: str | Path,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        channels_last: bool = False,
        fuse: bool = True,
        batched: bool = True,
        **options: Unpack[ImageOptions],
    ) -> None:
        if refused := [name for name in _LAYOUT_OPTIONS if options.get(name) is not None]:
            raise UsageError(
                f"ImageFolder takes a folder of class folders as it is, so {listing(refused)} can't apply. "
                "Give it that folder, or use FastImageDataset, which takes every option."
            )
        options = {**options, "exif": bool(options.get("exif"))}
        classes = Options.parse(dict(options)).classes
        _check_loader(loader)
        super().__init__(root, transform, target_transform, default_loader, is_valid_file, allow_empty)
        self._has_default_loader = loader is default_loader
        self.channels_last, self.fuse, self.batched = channels_last, fuse, batched
        if classes is not None:
            self.__renumber(list(classes))
        paths = [os.fspath(sample[0]) for sample in self.samples]
        self.loader = StoreLoader(os.fspath(self.root), paths, {**options, "classes": None})
        if len(self.loader.rows) < len(paths):  # on_error="skip" has left some out
            self.samples[:] = [sample for sample in self.samples if os.fspath(sample[0]) in self.loader.rows]
            self.targets = [sample[1] for sample in self.samples]

    def __setattr__(self, name: str, value: object) -> None:
        if name == "loader" and isinstance(current := vars(self).get("loader"), StoreLoader):
            _check_loader(value)
            value = value if isinstance(value, StoreLoader) else current  # it gives what torchvision's would
        super().__setattr__(name, value)

    def _description(self) -> Description | None:
        # A property may draw a transform each time that it is read, so only torchvision's code may read it.
        is_computed = any(hasattr(getattr(type(self), name, None), "__set__") for name in _TRANSFORMS)
        return None if is_computed else super()._description()

    def _describe_samples(self) -> Description | None:
        # A subclass may skip `__init__`, and so have no store, or have a second parent with a `__getitem__`.
        inherited = getattr(super(StoreDataset, self).__getitem__, "__code__", None)
        is_torchvisions = (
            inherited is not None and inherited.co_filename == default_loader.__code__.co_filename
        )
        if not is_torchvisions or not isinstance(getattr(self, "loader", None), StoreLoader):
            return None
        if self._has_default_loader:
            _check_loader(default_loader)
        listed = ListedImages(self.loader, self.samples)
        image, target = SampleColumn(listed, PIL), SampleColumn(ListedLabels(self.loader, self.samples), PIL)
        return Description(
            self.loader.store.path,
            listed.as_store,
            {image.name: image, target.name: target},
            image,
            target,
            self.transform,
            self.target_transform,
            fuse=self.fuse,
            channels_last=self.channels_last,
        )

    def __renumber(self, classes: list[str]) -> None:
        if unknown := [name for name in self.classes if name not in classes]:
            raise UsageError(
                f"{self.root} has the class folders {listing(unknown)}, which classes= doesn't list"
            )
        numbers = {name: number for number, name in enumerate(classes)}
        labels = {label: numbers[name] for name, label in self.class_to_idx.items()}
        self.classes, self.class_to_idx = classes, numbers
        self.samples[:] = [(path, labels[label]) for path, label in self.samples]
        self.targets = [label for _, label in self.samples]


def _check_loader(loader: object) -> None:
    if loader is default_loader and torchvision.get_image_backend() == "PIL":
        loader = folder.pil_loader  # which it calls, patched or not
    if not ((loader is pil_loader and not is_foreign(loader)) or isinstance(loader, StoreLoader)):
        name = (
            "the accimage backend"
            if loader is default_loader
            else getattr(loader, "__qualname__", repr(loader))
        )
        raise UsageError(
            f"fastimg can't stand in for {name} as the loader: it stores what Image.open(path).convert('RGB') gives. "
            'If yours does no more, leave out loader=. For grey images pass mode="L", for EXIF rotation exif=True, '
            'and for broken files on_error="skip". For anything else, store what your loader returns: '
            "FastImageDataset(torchvision.datasets.ImageFolder(root, loader=loader), transform=transform)"
        )
