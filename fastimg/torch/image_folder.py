"""`fastimg.ImageFolder`: torchvision's class, with its pixels served from the file cache or from a store."""

import os
from collections.abc import Callable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, Unpack

import torchvision
from torchvision.datasets import folder
from torchvision.datasets.folder import default_loader, pil_loader

from fastimg.errors import UsageError
from fastimg.options import ImageOptions, Options, shows_options
from fastimg.system.units import listing
from fastimg.torch.adopted import is_pil_loader
from fastimg.torch.columns import SampleColumn
from fastimg.torch.description import Description, no_store
from fastimg.torch.folder_samples import CachingLoader, ListedImages, StoreLoader
from fastimg.torch.images import PIL
from fastimg.torch.steps import Transform
from fastimg.torch.store_dataset import StoreDataset
from fastimg.torch.unstored_columns import FolderImages, Labels, LoadedColumn

_TRANSFORMS = ("transform", "target_transform")
_NEED_NO_STORE = ("classes", "workers", "progress")
_LAYOUT_OPTIONS = ("split", "columns", "metadata", "masks", "config", "revision", "token")


class ImageFolder(StoreDataset, torchvision.datasets.ImageFolder):
    """torchvision's `ImageFolder`, with each file decoded once, into the file cache, and the transform fused.

    The pixels are the loader's own. A file that changes is decoded again, and so are those that the cache has no
    room for. With an option of `fastimg.convert`, such as `pixels="raw"`, all the files go into a store at the start.

    Args:
        root: A folder with one folder of images for each class.
        transform: Takes and returns one image. Steps that can't be fused run sample by sample.
        target_transform: Takes and returns one label.
        loader: From a path to its image. A store holds only what torchvision's own loader gives.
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
    _given_loader: Callable[[str], Any] = pil_loader
    __options: Mapping[str, Any] = {"exif": False}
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
        classes = Options.parse(dict(options)).classes
        self.__options = {**options, "exif": bool(options.get("exif")), "classes": None}
        needs_store = any(
            value is not None and value is not False and name not in _NEED_NO_STORE
            for name, value in options.items()
        )
        if needs_store:
            _check_loader(loader)
        super().__init__(root, transform, target_transform, loader, is_valid_file, allow_empty)
        self.channels_last, self.fuse, self.batched = channels_last, fuse, batched
        if classes is not None:
            self.__renumber(list(classes))
        if needs_store:
            self.__convert()

    def __convert(self) -> None:
        paths = [os.fspath(sample[0]) for sample in self.samples]
        self.loader = StoreLoader(os.fspath(self.root), paths, dict(self.__options))
        if len(self.loader.rows) < len(set(paths)):  # on_error="skip" has left some out
            self.samples[:] = [sample for sample in self.samples if os.fspath(sample[0]) in self.loader.rows]
            self.targets = [sample[1] for sample in self.samples]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loader" and callable(value) and not isinstance(value, StoreLoader | CachingLoader):
            if isinstance(current := vars(self).get("loader"), StoreLoader):
                _check_loader(value)
            self._given_loader = value
            value = current if isinstance(current, StoreLoader) else CachingLoader(value)
        super().__setattr__(name, value)

    def _describe_for_loading(self, by_chunks: bool) -> Description | None:
        """A chunked shuffle reads a store in order, so it makes one."""
        if by_chunks and self._description() is not None and isinstance(self.loader, CachingLoader):
            _check_loader(self.loader.__wrapped__)
            self.__convert()
        return super()._describe_for_loading(by_chunks)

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
        loader, image = getattr(self, "loader", None), None
        if is_torchvisions and isinstance(loader, StoreLoader):
            _check_loader(self._given_loader)
            listed = ListedImages(loader, self.samples)
            image, path, store = SampleColumn(listed, PIL), loader.store.path, listed.as_store
        elif is_torchvisions and isinstance(loader, CachingLoader):
            files = FolderImages(self.samples, loader, is_pil_loader(loader.__wrapped__))
            image, path, store = LoadedColumn(files), "", no_store
        if image is None:
            return None
        target = SampleColumn(Labels(self.samples, itemgetter(1)), PIL)
        return Description(
            path,
            store,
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
    """A store holds only what torchvision's own loader gives."""
    if not is_pil_loader(loader):
        if loader is default_loader:
            loader = folder.pil_loader if torchvision.get_image_backend() == "PIL" else "the accimage backend"
        raise UsageError(
            f"a store can't stand in for {getattr(loader, '__qualname__', loader)} as the loader: it holds what "
            "Image.open(path).convert('RGB') gives. The file cache takes any loader, so leave out the options that "
            "need a store, and any chunked shuffle. Or store what your loader returns: "
            "FastImageDataset(torchvision.datasets.ImageFolder(root, loader=loader), transform=transform)"
        )
