"""`fastimg.ImageFolder`: torchvision's class, with its pixels served from the file cache or from a store."""

import os
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, Unpack

import numpy as np
import torchvision
from PIL import ExifTags, Image
from torchvision.datasets import folder
from torchvision.datasets.folder import default_loader, pil_loader

from fastimg.access.load import load
from fastimg.access.store import Store
from fastimg.augment.formats import Images
from fastimg.conversion.decode import decode_and_resize, decoder_for
from fastimg.decoding.decoder import unapplied_orientation
from fastimg.errors import DataWarning, UsageError, printable
from fastimg.hooks.decoders import patch_opencv, patch_torchvision, scope
from fastimg.hooks.patching import when_imported
from fastimg.hooks.pillow import Info
from fastimg.hooks.pillow_files import MARK, patch_pillow_files
from fastimg.options import ImageOptions, Options, shows_options
from fastimg.sources.files import read_file, reading
from fastimg.sources.python.image_list import IMAGE, LABEL, ORIENTATION, POSITION, ImageList, image_field
from fastimg.store.columns.base import Column
from fastimg.system import this_run
from fastimg.system.units import listing
from fastimg.torch.datasets.base import StoreDataset
from fastimg.torch.fusion.steps import Transform
from fastimg.torch.images import PIL, to_pil
from fastimg.torch.samples.columns import SampleColumn
from fastimg.torch.samples.description import Description, no_store
from fastimg.torch.samples.file_columns import FolderImages, Labels, LoadedColumn, PathsAndLabels
from fastimg.torch.serving.torchvision_datasets import is_pil_loader


class CachingLoader:
    """Wraps any loader, so that the decoders that it calls use the file cache."""

    def __init__(self, loader: Callable[[Any], Any]) -> None:
        self.__wrapped__ = loader
        patch_pillow_files()
        when_imported("cv2", patch_opencv)
        when_imported("torchvision.io.image", patch_torchvision)

    def __call__(self, path: object) -> Any:
        before, scope.is_cached = scope.is_cached, True
        try:
            image = self.__wrapped__(path)
        except Exception as error:
            error.add_note(printable(f"fastimg: while loading {path}"))
            raise
        finally:
            scope.is_cached = before
        if isinstance(image, Image.Image) and vars(image).get("_im", image) is None:
            vars(image)[MARK] = True  # a transform will load it
        return image

    def __reduce__(self) -> tuple[object, ...]:
        return CachingLoader, (self.__wrapped__,), (os.getpid(), this_run.started)

    def __setstate__(self, state: tuple[int, float]) -> None:
        if state[0] == os.getppid():  # a spawned worker is part of its parent's run
            this_run.started = state[1]


class StoreLoader:
    """Replaces torchvision's `loader`: returns a path's PIL image from a store, without decoding."""

    def __init__(self, root: str, paths: list[str], options: dict[str, Any]) -> None:
        self.root = root
        parsed = Options.parse(options)
        self._decoder = decoder_for(image_field(parsed), parsed)
        self._options = parsed
        self._has_warned = False
        if paths:
            self.store = load(ImageList(root, paths), **options)
        else:  # a store can't be empty, but a selection can
            blank = {IMAGE: [Image.new("RGB", (1, 1))], LABEL: [0], POSITION: [0], ORIENTATION: [1]}
            self.store = load(blank, mode=parsed.mode, progress=False).select([])
        self.rows = {paths[position]: row for row, position in enumerate(self.store[POSITION][:].tolist())}
        self._absolute_root = os.path.join(os.path.abspath(root), "")
        self.images = self.store[IMAGE]
        self._orientations: list[int] = self.store[ORIENTATION][:].tolist()
        self._unlisted_orientations: dict[str, int] = {}

    def __call__(self, path: str | os.PathLike[str]) -> Image.Image:
        image = to_pil(self.pixels(path))
        image.info = self.info(path)
        return image

    def pixels(self, path: str | os.PathLike[str]) -> np.ndarray:
        row = self.row_of(path)
        return self._decode_unlisted(os.fspath(path)) if row is None else self.images.item(row)

    def info(self, path: str | os.PathLike[str]) -> Info:
        """A new `info` for the file's PIL image. Its only metadata is an orientation that has yet to be applied."""
        if (row := self.row_of(path)) is not None:
            orientation = self._orientations[row]
        else:
            if (path := os.fspath(path)) not in self._unlisted_orientations:
                self._decode_unlisted(path)
            orientation = self._unlisted_orientations[path]
        return {} if orientation == 1 else {"exif": _exif_with(orientation)}

    def _decode_unlisted(self, path: str) -> np.ndarray:
        content = read_file(path)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{path} was not listed under {self.root} when the ImageFolder was made, so such files are decoded "
                "on every use. To serve another folder as fast, add its dataset: ImageFolder(a) + ImageFolder(b).",
                DataWarning,
                stacklevel=2,
            )
        seen: list[str] = []
        with reading(path, "an image"):
            pixels = decode_and_resize(self._decoder, content, self._options, seen)
        self._unlisted_orientations[path] = unapplied_orientation(seen)
        return np.ascontiguousarray(pixels)

    def row_of(self, path: str | os.PathLike[str]) -> int | None:
        if (row := self.rows.get(path)) is not None:  # type: ignore[arg-type]
            return row
        return self.rows.get(os.path.join(self.root, os.path.abspath(path).removeprefix(self._absolute_root)))


@cache
def _exif_with(orientation: int) -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


class ListedImages(Column):
    """A store's images in the order of `samples`, a list that a script may edit at any time."""

    def __init__(self, loader: StoreLoader, samples: PathsAndLabels) -> None:
        super().__init__(loader.images.files, loader.images.spec, len(samples))
        self.base, self.samples, self._loader = loader.images, samples, loader

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> np.ndarray:
        return self.item(row)

    def item(self, row: int) -> np.ndarray:
        path = self.samples[row][0]
        stored = self._loader.rows.get(path)
        return self._loader.pixels(path) if stored is None else self.base.item(stored)

    def locate(self, row: int) -> tuple[np.ndarray, int, int, int]:
        stored = self._loader.rows.get(self.samples[row][0])
        return super().locate(row) if stored is None else self.base.locate(stored)

    def info(self, row: int) -> Info:
        return self._loader.info(self.samples[row][0])

    def take(self, rows: np.ndarray) -> np.ndarray | list[np.ndarray]:
        stored = self._stored_rows(rows)
        return super().take(rows) if stored is None else self.base.take(stored)

    def find(self, rows: np.ndarray) -> Images:
        stored = self._stored_rows(rows)
        return super().find(rows) if stored is None else self.base.find(stored)

    def as_store(self) -> Store:
        if (stored := self._stored_rows(np.arange(len(self)))) is None:
            raise UsageError(
                f"a chunked shuffle needs all of `samples` to be files that {self._loader.root} listed"
            )
        return self._loader.store.select(stored)

    def _stored_rows(self, rows: np.ndarray) -> np.ndarray | None:
        """None if a path is not in the store."""
        samples, row_of = self.samples, self._loader.row_of
        stored = [row_of(samples[row][0]) for row in rows.tolist()]
        return None if None in stored else np.array(stored, np.int64)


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

    def __setattr__(self, name: str, value: object) -> None:
        if name == "loader" and callable(value) and not isinstance(value, StoreLoader | CachingLoader):
            if isinstance(current := vars(self).get("loader"), StoreLoader):
                _check_loader(value)
            self._given_loader = value
            value = current if isinstance(current, StoreLoader) else CachingLoader(value)
        super().__setattr__(name, value)

    def _describe_for_loading(self, by_chunks: bool) -> Description | None:
        """A chunked shuffle needs a store, so this converts the folder if it is still served from the file cache."""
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
        is_stock = inherited is not None and inherited.co_filename == default_loader.__code__.co_filename
        loader, image = getattr(self, "loader", None), None
        if is_stock and isinstance(loader, StoreLoader):
            _check_loader(self._given_loader)
            listed = ListedImages(loader, self.samples)
            image, path, store = SampleColumn(listed, PIL), loader.store.path, listed.as_store
        elif is_stock and isinstance(loader, CachingLoader):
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
