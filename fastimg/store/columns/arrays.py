"""Columns of arrays: dense where all items have one shape, and packed where they differ."""

import math
from functools import partial
from typing import Any

import numpy as np

from fastimg.augment.formats import Images
from fastimg.format.manifest import ColumnSpec
from fastimg.store.array import BlockArray
from fastimg.store.columns.base import Column, Extent
from fastimg.store.files import Files


class DenseColumn(Column):
    """Items of one shape: a Zarr array with a row each."""

    def __init__(self, files: Files, spec: ColumnSpec) -> None:
        super().__init__(files, spec, spec.items)
        self.data = BlockArray(files, spec.data)
        self._sizes = np.array([spec.item_shape[:2]], np.int64)

    def item(self, row: int) -> Any:
        value = self.data.row(row)
        return value if value.ndim else value.item()

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.data.take(rows)

    def span(self, start: int, stop: int) -> np.ndarray:
        return self.data.span(start, stop)

    def whole(self) -> np.ndarray | None:
        return self.data.whole()

    def find(self, rows: np.ndarray) -> Images:
        return Images(self._sizes, partial(self.data.addresses, rows))

    def locate(self, row: int) -> tuple[np.ndarray, int, int, int]:
        return *self.data.locate(row, 1), *self.spec.item_shape[:2]  # type: ignore[misc, return-value]

    def extent(self, first: int, last: int) -> Extent:
        return self.data, first, last + 1


class PackedColumn(Column):
    """Items of many shapes, back to back in a flat array. An index has each one's offset and shape."""

    def __init__(self, files: Files, spec: ColumnSpec) -> None:
        assert spec.index is not None
        super().__init__(files, spec, spec.items)
        self.data = BlockArray(files, spec.data)
        self.index = BlockArray(files, spec.index)
        self._fixed_axes = [(axis, size) for axis, size in enumerate(spec.item_shape) if size is not None]
        self._min_size = 1 if spec.is_pixels else 0  # an array may be empty, but no image is
        self._channels, self._values = list(spec.item_shape[2:]), spec.data.rows

    def item(self, row: int) -> np.ndarray:
        offset, *shape = self.index.row(row).tolist()
        stop, limit = offset + math.prod(shape), self.spec.data.rows
        if offset >= 0 and stop <= limit and all(shape[axis] == size for axis, size in self._fixed_axes):
            try:
                if min(shape) >= self._min_size:
                    return self.data.span(offset, stop).reshape(shape)
            except ValueError:  # an empty item with an absurd shape
                pass
        raise self.damaged(f"item {row} has offset {offset} and shape {shape}, in {limit:,} values")

    def find(self, rows: np.ndarray) -> Images:
        index = self.index.take(rows)
        offsets, sizes, block = index[:, 0], index[:, 1:3].copy(), self.data.block_rows
        channels = math.prod(filter(None, self.spec.item_shape[2:]))
        lengths = sizes[:, 0] * sizes[:, 1] * channels
        is_valid = (sizes > 0).all() and (sizes < 1 << 23).all() and (index[:, 3:] == channels).all()
        is_valid = is_valid and (offsets >= 0).all() and (offsets <= self.spec.data.rows - lengths).all()
        find_each = partial(super().find, rows)  # joins what lies in two blocks, and names what is damaged
        if not is_valid:
            return find_each()
        if (offsets % block + lengths > block).any():
            return Images(sizes, lambda: find_each().read())
        return Images(sizes, partial(self.data.addresses, offsets))

    def locate(self, row: int) -> tuple[np.ndarray, int, int, int]:
        offset, height, width, *channels = self.index.row(row).tolist()
        count = height * width * math.prod(channels)
        is_valid = height > 0 < width and channels == self._channels and 0 <= offset <= self._values - count
        found = self.data.locate(offset, count) if is_valid else None
        return super().locate(row) if found is None else (*found, height, width)

    def extent(self, first: int, last: int) -> Extent:
        (start, *_), (offset, *shape) = self.index.row(first).tolist(), self.index.row(last).tolist()
        limit = self.spec.data.rows
        return self.data, min(max(start, 0), limit), min(offset + math.prod(shape), limit)
