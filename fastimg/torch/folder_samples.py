"""`ImageFolder`'s two loaders, and a store seen through `samples`, a list that scripts edit at any time."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from fastimg.access.load import load
from fastimg.access.store import Store
from fastimg.conversion.decode import decode_and_resize, decoder_for
from fastimg.decoding.decoder import unapplied_orientation
from fastimg.errors import DataWarning, UsageError, printable
from fastimg.hooks.decoders import patch_opencv, patch_torchvision, scope
from fastimg.hooks.patching import when_imported
from fastimg.hooks.pillow import Info
from fastimg.hooks.pillow_files import MARK, patch_pillow_files
from fastimg.options import Options
from fastimg.sources.files import read_file, reading
from fastimg.sources.python.image_list import IMAGE, LABEL, ORIENTATION, POSITION, ImageList, image_field
from fastimg.store.columns.base import Column, Found
from fastimg.system import this_run
from fastimg.torch.images import to_pil
from fastimg.torch.unstored_columns import PathsAndLabels


class CachingLoader:
    """Any loader, with the file cache behind the decoders that it calls."""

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
    """Takes the place of torchvision's `loader`: from a path to its PIL image, without decoding."""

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
        """A fresh `info` for the file's PIL image: of all its metadata, only an orientation that is left to apply."""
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

    def find(self, rows: np.ndarray) -> Found:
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
