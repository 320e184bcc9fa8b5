"""The encoding in which each item is an image file, decoded whenever it is read."""

import threading
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from fastimg.augment.formats import Addresses, Images
from fastimg.errors import StoreError
from fastimg.format.columns import CHECKSUM, FLAGS, HEIGHT, OFFSET, SIZE, WIDTH, file_checksum
from fastimg.format.manifest import ColumnSpec
from fastimg.store.array import BlockArray
from fastimg.store.columns.base import Column, Extent
from fastimg.store.files import Files

_GROUP_ITEMS, _GROUP_PIXELS = 256, 3 << 19
_MAX_SIDE = 1 << 31
_MAX_RECYCLED_BYTES = 64 << 20
_local = threading.local()


class _FileBytesColumn(Column):
    """The files as they are stored. Each is checked, since a damaged JPEG often decodes without complaint."""

    def __init__(self, files: Files, spec: ColumnSpec) -> None:
        assert spec.index is not None
        super().__init__(files, spec, spec.items)
        self.data = BlockArray(files, spec.data)
        self.index = BlockArray(files, spec.index)

    def item(self, row: int) -> np.ndarray:
        return np.frombuffer(self.content(row, self.index.row(row).tolist()), np.uint8)

    def content(self, row: int, entry: list[int]) -> bytes:
        offset, size = entry[OFFSET], entry[SIZE]
        if not 0 <= offset < offset + size <= self.spec.data.rows:
            raise self.damaged_file(
                row, f"has offset {offset} and size {size}, in {self.spec.data.rows:,} bytes"
            )
        content = self.data.span(offset, offset + size).tobytes()
        if file_checksum(content, entry[FLAGS]) != entry[CHECKSUM]:
            raise self.damaged_file(row, "doesn't match its checksum")
        return content

    def damaged_file(self, row: int, cause: str) -> StoreError:
        return self.damaged(f"the file of {'item' if self.spec.starts else 'row'} {row} {cause}")


class ImageFileColumn(Column):
    """Gives the pixels that a raw column of the same images would hold."""

    def __init__(self, files: Files, spec: ColumnSpec) -> None:
        from fastimg.decoding.decoder import StoredDecoder  # the codecs take long to import

        assert spec.decoding is not None
        super().__init__(files, spec, spec.items)
        self.stored = _FileBytesColumn(files, spec)
        self.index = self.stored.index
        self._max_pixels = spec.decoding.max_pixels
        self._decoder = StoredDecoder(spec.decoding.mode, spec.dtype, spec.channels, self._max_pixels)
        self._size = None if None in spec.item_shape else spec.item_shape[:2]
        self._last_axes = (spec.channels,) if spec.channels > 1 else ()
        # Images go a few at a time, as decoding one drives Python's own code out of the core's cache.
        typical = _GROUP_PIXELS * spec.items // (spec.decoding.total_pixels or 1)
        self._group_items = max(1, min(_GROUP_ITEMS, typical))

    def item(self, row: int) -> np.ndarray:
        rows = np.array([row])
        (pixels,) = self._decoded(rows, self._checked_entries(rows), _fresh_bytes)[1]
        pixels.flags.writeable = False  # as a raw store's rows are
        return pixels

    def take(self, rows: np.ndarray) -> np.ndarray | list[np.ndarray]:
        if self._size is None:
            return super().take(rows)
        entries = self._checked_entries(rows)
        batch = self._allocated(rows, entries, _fresh_bytes).view(self.dtype)
        batch = batch.reshape(len(rows), *filter(None, self.spec.item_shape))
        for start in range(0, len(rows), self._group_items):
            group = slice(start, start + self._group_items)
            self._fill(rows[group], entries[group], batch[group])
        return batch

    def find(self, rows: np.ndarray) -> Images:
        entries, find_each = self._checked_entries(rows), partial(super().find, rows)
        sizes = entries[:, HEIGHT : WIDTH + 1].copy()
        return Images(sizes, lambda: find_each().read(), partial(self._addresses, rows, entries))

    def extent(self, first: int, last: int) -> Extent:
        start, end = self.index.row(first).tolist(), self.index.row(last).tolist()
        limit = self.spec.data.rows
        return self.stored.data, min(max(start[OFFSET], 0), limit), min(end[OFFSET] + end[SIZE], limit)

    def stored_files(self) -> Column:
        return self.stored

    def _checked_entries(self, rows: np.ndarray) -> np.ndarray:
        """The rows' index entries. Their sizes are checked, as allocations and kernels rely on them."""
        entries = self.index.take(rows)
        for row, (height, width) in zip(rows.tolist(), entries[:, HEIGHT : WIDTH + 1].tolist(), strict=True):
            is_possible = (
                0 < height < _MAX_SIDE and 0 < width < _MAX_SIDE and height * width <= self._max_pixels
            )
            if not is_possible or self._size not in (None, (height, width)):
                raise self.stored.damaged_file(row, f"can't have {height}×{width} pixels, as the index says")
        return entries

    def _addresses(
        self, rows: np.ndarray, entries: np.ndarray, start: int, stop: int, bottoms: np.ndarray
    ) -> Iterator[Addresses]:
        """Decodes a group at a time into one buffer, which this thread's next group overwrites."""
        for first in range(start, stop, self._group_items):
            group = slice(first, min(first + self._group_items, stop))
            yield self._decoded(rows[group], entries[group], _recycled_bytes, bottoms[group])

    def _decoded(
        self,
        rows: np.ndarray,
        entries: np.ndarray,
        allocate: Callable[[int], np.ndarray],
        bottoms: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray | list[np.ndarray]]:
        """The addresses and the images, which lie back to back."""
        memory, dtype = self._allocated(rows, entries, allocate), self.dtype
        lengths = entries[:, HEIGHT] * entries[:, WIDTH] * (self.spec.channels * dtype.itemsize)
        offsets = lengths.cumsum() - lengths
        images: np.ndarray | list[np.ndarray]
        if self._size is None:
            places = zip(entries[:, HEIGHT : WIDTH + 1].tolist(), offsets.tolist(), strict=True)
            images = [np.ndarray((*size, *self._last_axes), dtype, memory, offset) for size, offset in places]
        else:
            images = np.ndarray((len(rows), *filter(None, self.spec.item_shape)), dtype, memory)
        self._fill(rows, entries, images, bottoms)
        return memory.ctypes.data + offsets, images

    def _allocated(
        self, rows: np.ndarray, entries: np.ndarray, allocate: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        areas = (entries[:, HEIGHT] * entries[:, WIDTH]).tolist()
        try:
            return allocate(sum(areas) * self.spec.channels * self.dtype.itemsize)
        except (MemoryError, ValueError):
            row = rows[areas.index(max(areas))]
            raise StoreError(
                f"there is no memory for the {max(areas):,} pixels of row {row} of {self.files.location}"
            ) from None

    def _fill(
        self,
        rows: np.ndarray,
        entries: np.ndarray,
        images: np.ndarray | list[np.ndarray],
        bottoms: np.ndarray | None = None,
    ) -> None:
        numbers, heights = rows.tolist(), (entries[:, HEIGHT] if bottoms is None else bottoms).tolist()
        files, flags = list(map(self.stored.content, numbers, entries.tolist())), entries[:, FLAGS].tolist()
        if isinstance(images, np.ndarray) and self._decoder.decode_stack(files, flags, images):
            return
        for row, file, file_flags, pixels, height in zip(numbers, files, flags, images, heights, strict=True):
            try:
                self._decoder.decode(file, file_flags, pixels, height)
            except MemoryError:
                raise
            except Exception as error:  # decoders raise anything at all for a damaged file
                raise self.stored.damaged_file(row, f"can't be decoded ({error})") from error


def _fresh_bytes(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)


def _recycled_bytes(size: int) -> np.ndarray:
    """Fresh pages from the system would cost a tenth as much as decoding into them."""
    if size > _MAX_RECYCLED_BYTES:
        return _fresh_bytes(size)
    if len(getattr(_local, "memory", ())) < size:
        _local.memory = _fresh_bytes(size)
    return _local.memory
