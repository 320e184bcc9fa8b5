"""The encoding for items of one shape."""

from functools import partial
from typing import Any

import numpy as np

from fastimg.format.manifest import ColumnSpec
from fastimg.store.array import BlockArray
from fastimg.store.columns.base import Column, Extent, Found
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

    def find(self, rows: np.ndarray) -> Found:
        return Found(self._sizes, partial(self.data.addresses, rows))

    def locate(self, row: int) -> tuple[np.ndarray, int, int, int]:
        return *self.data.locate(row, 1), *self.spec.item_shape[:2]  # type: ignore[misc, return-value]

    def extent(self, first: int, last: int) -> Extent:
        return self.data, first, last + 1
