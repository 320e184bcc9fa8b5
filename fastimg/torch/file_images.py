"""Cached files as the sources of lazy images. Where a plan starts by shrinking to a fixed size, only that is kept."""

from collections import deque
from struct import Struct
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_128_digest

from fastimg.augment.formats import MAX_SIDE
from fastimg.augment.nodes import ROW_BYTES
from fastimg.augment.op import Op
from fastimg.augment.planned_image import ENTRY_BYTES, PlannedImage, stored_image
from fastimg.augment.tree import Leaf
from fastimg.hooks import pillow_files
from fastimg.hooks.decoders import scope
from fastimg.hooks.generators import this_thread
from fastimg.hooks.pillow import make_lazy
from fastimg.hooks.pillow_files import Decoded
from fastimg.loading.batches import copy_program
from fastimg.torch.parts import PIL_PARTS
from fastimg.torch.sample_path import current_fetch
from fastimg.version import VERSION

_FORMATS = {mode: parts.image for mode, parts in PIL_PARTS.items()} | {"P": PIL_PARTS["L"].image}
_first_entry = Struct("3q").unpack_from
_recent_sides: deque[set[int]] = deque(maxlen=8)
"""The heights and widths that the last calls of `Image.resize` have shrunk files to."""


class FilePixels:
    def __init__(self, decoded: Decoded) -> None:
        self._decoded, self.real = decoded, decoded.real

    def fetch(self, image: PlannedImage) -> PlannedImage:
        """The same result from pixels that are in memory. Its plan lacks a first op whose result is cached."""
        _, _, height, width, format, is_mask = image.source
        if (op := self._fixed_shrinking(image)) is None:
            pixels, entries = self._decoded.pixels(), image.entries
        else:
            _, height, width = _first_entry(image.entries)
            pixels, entries = self._shrunk(image, op, height, width), image.entries[ENTRY_BYTES:]
        source = pixels, pixels.ctypes.data, height, width, format, is_mask
        return PlannedImage(source, image.height, image.width, entries, *image[4:])

    def _shrunk(self, image: PlannedImage, op: Op, height: int, width: int) -> np.ndarray:
        file = self._decoded.file
        key = xxh3_128_digest(file.key + f"{VERSION} {op} {height} {width}".encode())
        if (entry := file.cache.get(key)) and (pixels := file.cache.view(entry)) is not None:
            return pixels
        whole, format = self._decoded.pixels(keep=False), image.source[4]
        source = whole, whole.ctypes.data, *image.source[2:]
        first = PlannedImage(
            source, height, width, image.entries[:ENTRY_BYTES], image.max_pixels, False, copy_program(format, False)
        )  # fmt: skip
        pixels = this_thread.planner.array(first).reshape(-1)
        file.keep([], pixels.data, key)
        return pixels

    def _fixed_shrinking(self, image: PlannedImage) -> Op | None:
        """The first op, if that is what it does. A call of `Image.resize` is fixed while one side stays the same."""
        if (op := _first_shrinking(image)) is None:
            return None
        from fastimg.augment.ops.resize import Rule  # which imports Numba

        if op.rule != Rule.GIVEN:
            return op if op.rule == Rule.FIXED else None
        _recent_sides.append(set(_first_entry(image.entries)[1:]))
        # A new worker has seen few calls. It guesses "fixed" only where it would have to decode the file anyway.
        is_enough = len(_recent_sides) == _recent_sides.maxlen or not self._decoded.is_cached
        return op if is_enough and set.intersection(*_recent_sides) else None


def _first_shrinking(image: PlannedImage) -> Any:
    """The first op, if it is a resize that shrinks."""
    if not image.entries:
        return None
    row, height, width = _first_entry(image.entries)
    if height * width >= image.source[2] * image.source[3]:
        return None
    while (earlier := image.kept[0]).entries:  # type: ignore[index]
        image = earlier
    table = image.program.table  # type: ignore[union-attr]
    leaf = table.nodes[(row - table.address) // ROW_BYTES]
    return leaf.op if isinstance(leaf, Leaf) and hasattr(leaf.op, "rule") else None


def planned_file(decoded: Decoded) -> PlannedImage:
    mode, (width, height) = decoded.details[:2]
    # A grey or palette image whose pixels are read is usually a mask, so that is no loss to report.
    return stored_image((FilePixels(decoded), 0, height, width, _FORMATS[mode], len(mode) == 1))


def _make_lazy(image: Image.Image, decoded: Decoded) -> object:
    is_wanted = scope.is_lazy or ((fetch := current_fetch()) is not None and fetch.is_fusing)
    fits = (
        image.mode in _FORMATS and (image.mode == "P") == bool(image.palette) and max(image.size) <= MAX_SIDE
    )
    return make_lazy(image, planned_file(decoded)) if is_wanted and fits else None


pillow_files.lazy_makers.append(_make_lazy)
