"""Columns for data that isn't in a store: the files of an `ImageFolder`, and arrays and lists in memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from fastimg.augment.formats import Addresses, Images
from fastimg.augment.planned_image import PlannedImage, stored_image
from fastimg.augment.program import Program
from fastimg.augment.tree import Chain, Leaf
from fastimg.cache.file_cache import FileCache, file_cache
from fastimg.cache.image_files import find_entry
from fastimg.errors import SourceError
from fastimg.format.layout import ArraySpec
from fastimg.format.manifest import ColumnSpec
from fastimg.hooks.decoders import scope
from fastimg.hooks.generators import this_thread
from fastimg.hooks.pillow import pixels_of, plan_of
from fastimg.hooks.pillow_files import decoder_name, is_plain_rgb
from fastimg.store.columns.base import Column
from fastimg.system import this_run
from fastimg.torch.images import PIL
from fastimg.torch.parts import PIL_PARTS
from fastimg.torch.samples.columns import SampleColumn
from fastimg.torch.samples.file_images import find_shrunk

PathsAndLabels = Sequence[Sequence[Any]]
_RGB = PIL_PARTS["RGB"].image


class UnstoredColumn(Column):
    """It holds the dataset's own list or array, and no copy, because a script may edit that at any time."""

    def __init__(self, rows: Any, image_shape: tuple[int | None, ...] = ()) -> None:
        name, kind, dtype = ("image", "image", "uint8") if image_shape else ("label", "array", "int64")
        spec = ColumnSpec(name, kind, "", ArraySpec("", dtype, (0,), 1, 1, ""), image_shape)
        super().__init__(None, spec, len(rows))  # type: ignore[arg-type]
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Any:
        return self.item(row)

    def item(self, row: int) -> Any:
        return self.rows[row]


class Labels(UnstoredColumn):
    def __init__(self, rows: object, read: Callable[[Any], Any] = lambda label: label) -> None:
        super().__init__(rows)
        self._read = read

    def item(self, row: int) -> Any:
        return self._read(self.rows[row])

    def take(self, rows: np.ndarray) -> np.ndarray | list[Any]:
        labels = list(map(self._read, map(self.rows.__getitem__, rows.tolist())))
        return np.array(labels, np.int64) if set(map(type, labels)) == {int} else labels


class ArrayLabels(UnstoredColumn):
    def whole(self) -> np.ndarray:
        return self.rows


class ArrayImages(UnstoredColumn):
    def __init__(self, images: np.ndarray) -> None:
        super().__init__(images, images.shape[1:])
        # CIFAR's array is a channels-last view of planar memory.
        self.is_planar = images.ndim == 4 and images.transpose(0, 3, 1, 2).flags.c_contiguous
        self._in_order = images.transpose(0, 3, 1, 2) if self.is_planar else images
        self._sizes = np.array([images.shape[1:3]], np.int64)

    def find(self, rows: np.ndarray) -> Images:
        images = self._in_order
        if not images.flags.c_contiguous:
            images, rows = np.ascontiguousarray(images[rows]), np.arange(len(rows))
        return Images(self._sizes, lambda: (images.ctypes.data + rows * images[:1].nbytes, images))


class FolderImages(UnstoredColumn):
    """The images of `ImageFolder.samples`, as a loader that uses the file cache gives them."""

    def __init__(
        self,
        samples: PathsAndLabels,
        loader: Callable[[Any], Any],
        is_rgb: bool = True,
        resize: Program | None = None,
    ) -> None:
        """`is_rgb` means torchvision's own loader, which `find` needs. `find` applies `resize` where it shrinks."""
        super().__init__(samples, (None, None, 3))
        self.loader, self._is_rgb, self._resize = loader, is_rgb, resize

    def item(self, row: int) -> Any:
        return self.loader(self.rows[row][0])

    def for_program(self, program: Program) -> "FolderImages | None":
        """This column, with the program's leading fixed resize already applied. None if that can't be done.

        The program then skips that resize, as the images have its size.
        """
        from fastimg.augment.ops.resize import Resizing, Rule  # which imports Numba

        if not self._is_rgb:
            return None
        first = program.tree
        while isinstance(first, Chain) and first.children:
            first = first.children[0]
        if not (isinstance(first, Leaf) and isinstance(first.op, Resizing) and first.op.rule == Rule.FIXED):
            return self
        resize = Program(Chain((first,)), _RGB, _RGB)
        return None if first.op.max_longer else FolderImages(self.rows, self.loader, True, resize)

    def find(self, rows: np.ndarray) -> Images:
        paths = [self.rows[row][0] for row in rows.tolist()]
        cached = list(map(partial(self._cached, file_cache(), decoder_name()), paths))
        shapes = [
            self._size(path) if own is None else own[2:] for path, own in zip(paths, cached, strict=True)
        ]
        sizes = np.array(shapes, np.int64)

        def decode(start: int, stop: int, _: np.ndarray) -> Iterator[Addresses]:
            """One at a time, as a batch of large photos may not fit in memory."""
            for place in range(start, stop):
                pixels, address, *size = cached[place] or self._decoded(paths[place])
                if size != sizes[place].tolist():
                    raise SourceError(f"{os.fspath(paths[place])} changed its size while it was read")
                yield np.array([address], np.int64), pixels

        def read() -> Addresses:
            return np.array([own[1] for own in cached if own], np.int64), cached

        return Images(sizes, read, None if all(cached) else decode)

    def _shrunk(self, image: PlannedImage) -> PlannedImage:
        after = self._resize and this_thread.planner.plan(image, self._resize)
        return after if after and after.height * after.width < image.height * image.width else image

    def _cached(self, cache: FileCache, decoder: bytes, path: str) -> tuple[np.ndarray, int, int, int] | None:
        """Looks up a file's pixels. It avoids Pillow and makes few objects, as either would double a sample's time."""
        try:
            found = find_entry(cache, decoder, path)
        except (OSError, ValueError, TypeError):
            return None
        if found is None or not is_plain_rgb(found.details):
            return None
        width, height = found.details[1]
        pixels: np.ndarray | bytes | None
        if (
            self._resize
            and (small := self._shrunk(stored_image((None, 0, height, width, _RGB, False)))).entries
        ):
            (leaf,), height, width = self._resize.table.leaves.values(), small.height, small.width
            pixels = find_shrunk(cache, found.key, leaf.op, height, width, 3)
        else:
            entry = found if found.size else cache.get(found.key)  # its pixels may have been added since
            pixels = cache.view(entry) if entry and entry.size == 3 * height * width else None
        if not isinstance(pixels, np.ndarray):
            return None
        this_run.images[this_run.HIT] += 1
        return pixels, pixels.ctypes.data, height, width

    def _size(self, path: str) -> tuple[int, int]:
        try:
            with Image.open(path) as opened:
                width, height = opened.size
        except Exception:
            width, height = self.loader(path).size  # which raises the error that the script expects
        image = self._shrunk(stored_image((None, 0, height, width, _RGB, False)))
        return image.height, image.width

    def _decoded(self, path: object) -> tuple[np.ndarray, int, int, int]:
        scope.is_lazy = True
        try:
            image = self.loader(path)
        finally:
            scope.is_lazy = False
        pixels = pixels_of(self._shrunk(plan_of(image) or PlannedImage.of(np.asarray(image), _RGB)))
        return pixels, pixels.ctypes.data, pixels.shape[0], pixels.shape[1]


class LoadedColumn(SampleColumn):
    """A column whose value in a sample is whatever the folder's loader returns."""

    def __init__(self, column: FolderImages) -> None:
        super().__init__(column, PIL)
        self.mode, self.wrap = None, lambda image: image
