"""Lazy images whose pixels come from the file cache.

If a plan starts by shrinking the image to a fixed size, only the shrunk pixels are cached. Importing this module makes
Pillow's `load` and torchvision's `pil_loader` return such images while a batch is being fused.
"""

from collections import deque
from functools import lru_cache
from struct import Struct
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_128_digest

from fastimg.augment.formats import MAX_SIDE, ImageFormat
from fastimg.augment.op import Op
from fastimg.augment.planned_image import ENTRY_BYTES, PlannedImage, Source, stored_image
from fastimg.cache.file_cache import FileCache
from fastimg.hooks import pillow_files
from fastimg.hooks.decoders import scope, uses_file_cache
from fastimg.hooks.generators import this_thread
from fastimg.hooks.patching import Function, is_foreign, patch_function, when_imported
from fastimg.hooks.pillow import lazy_image, make_lazy
from fastimg.hooks.pillow_files import Decoded, cached_rgb_jpeg
from fastimg.hooks.transforms import current_listener
from fastimg.loading.batches import copy_program
from fastimg.system import this_run
from fastimg.torch.parts import PIL_PARTS
from fastimg.version import VERSION

_FORMATS = {mode: parts.image for mode, parts in PIL_PARTS.items()} | {"P": PIL_PARTS["L"].image}
_first_entry = Struct("3q").unpack_from
_new, _shown = tuple.__new__, lru_cache(64)(repr)
_recent_sides: deque[set[int]] = deque(maxlen=8)
"""The heights and widths that the last calls of `Image.resize` have shrunk files to."""


class FilePixels:
    """The source of a lazy image whose pixels are fetched from the cache, or decoded, when its plan runs."""

    __slots__ = ("_decoded", "_whole", "real")

    def __init__(self, decoded: Decoded) -> None:
        self._decoded, self.real = decoded, decoded.real
        self._whole: Source | None = None

    def fetch(self, image: PlannedImage) -> PlannedImage:
        """An equivalent plan on pixels that are in memory. A first op whose result is cached is left out of it."""
        if (op := self._fixed_shrinking(image)) is None:
            self._whole = self._whole or _source(self._decoded.pixels(), *image.source[2:])
            return _new(PlannedImage, (self._whole, *image[1:]))
        file, (_, height, width) = self._decoded.file, _first_entry(image.entries)
        found = find_shrunk(file.cache, file.key, op, height, width, image.source[4].channels)
        pixels = self._shrink(image, height, width, found) if isinstance(found, bytes) else found
        source = _source(pixels, height, width, *image.source[4:])
        return _new(
            PlannedImage, (source, image.height, image.width, image.entries[ENTRY_BYTES:], *image[4:])
        )

    def _shrink(self, image: PlannedImage, height: int, width: int, key: bytes) -> np.ndarray:
        """Runs only the plan's first op, and caches its result under `key`."""
        source = _source(self._decoded.pixels(keep=False), *image.source[2:])
        first = PlannedImage(
            source, height, width, image.entries[:ENTRY_BYTES], image.max_pixels, False, copy_program(source[4], False)
        )  # fmt: skip
        pixels = this_thread.planner.array(first).reshape(-1)
        self._decoded.file.keep([], pixels.data, key)
        return pixels

    def _fixed_shrinking(self, image: PlannedImage) -> Op | None:
        """The first op, if it shrinks to a fixed size. `Image.resize` counts if recent calls share a side."""
        if (op := _first_shrinking(image)) is None:
            return None
        if op.rule.name != "RUNTIME":  # by name, as its module imports Numba
            return op if op.rule.name == "FIXED" else None
        _recent_sides.append(set(_first_entry(image.entries)[1:]))
        # A new worker has seen few calls. It guesses "fixed" only where it would have to decode the file anyway.
        is_enough = len(_recent_sides) == _recent_sides.maxlen or not self._decoded.is_cached
        return op if is_enough and set.intersection(*_recent_sides) else None


def find_shrunk(
    cache: FileCache, file_key: bytes, op: Op, height: int, width: int, channels: int
) -> np.ndarray | bytes:
    """A file's cached pixels after the resize `op`. On a miss, returns the key to cache them under."""
    key = xxh3_128_digest(file_key + f"{VERSION} {_shown(op)} {height} {width}".encode())
    entry = cache.get(key)
    pixels = cache.view(entry) if entry and entry.size == height * width * channels else None
    return key if pixels is None else pixels


def _source(pixels: np.ndarray, height: int, width: int, format: ImageFormat, is_mask: bool) -> Source:
    return pixels, pixels.ctypes.data, height, width, format, is_mask


def _first_shrinking(image: PlannedImage) -> Any:
    """The first op, if it is a resize that shrinks."""
    if not image.entries:
        return None
    row, height, width = _first_entry(image.entries)
    if height * width >= image.source[2] * image.source[3]:
        return None
    while (earlier := image.kept[0]).entries:  # type: ignore[index]
        image = earlier
    op = image.program.table.leaves[row].op  # type: ignore[union-attr]
    return op if hasattr(op, "rule") else None


def _planned_file(decoded: Decoded) -> PlannedImage:
    mode, (width, height) = decoded.details[:2]
    # A grey or palette image is usually a mask, so reading its pixels isn't reported as unfused.
    return stored_image((FilePixels(decoded), 0, height, width, _FORMATS[mode], len(mode) == 1))


def _make_lazy(image: Image.Image, decoded: Decoded) -> object:
    is_wanted = scope.is_lazy or ((fetch := current_listener()) is not None and fetch.is_fusing)
    fits = (
        image.mode in _FORMATS and (image.mode == "P") == bool(image.palette) and max(image.size) <= MAX_SIDE
    )
    return make_lazy(image, _planned_file(decoded)) if is_wanted and fits else None


def lazy_rgb(path: str) -> Image.Image | None:
    """`Image.open(path).convert("RGB")` for a cached JPEG, in a third of the time. None for any other file."""
    if not (uses_file_cache() and pillow_files.has_stock_jpeg_plugin()) or is_foreign(Image.open):
        return None
    try:
        decoded = cached_rgb_jpeg(path)
    except OSError:
        return None
    if decoded is None:
        return None
    decoded.file.count(is_hit=True)
    return lazy_image(_planned_file(decoded), "RGB", None, pillow_files.info_of(decoded.details[4]))


def _loading_lazily(original: Function) -> Function:
    def pil_loader(path: object) -> object:
        is_wanted = this_run.is_accelerated and (fetch := current_listener()) is not None and fetch.is_fusing
        image = (fetch.opened.pop(path, None) or lazy_rgb(path)) if is_wanted and type(path) is str else None  # type: ignore[union-attr]
        return image or original(path)

    return pil_loader


def _patch_loader(folder: ModuleType) -> None:
    patch_function(folder.pil_loader, _loading_lazily)


pillow_files.lazy_makers.append(_make_lazy)
when_imported("torchvision.datasets.folder", _patch_loader)
