"""A column of a store, in each of its layouts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from fastimg.errors import StoreError, UsageError
from fastimg.format.manifest import PIXEL_KINDS, ColumnSpec
from fastimg.store.array import BlockArray
from fastimg.store.files import Files
from fastimg.store.indexing import Selection, as_array, compose, resolve

Found = tuple[np.ndarray, Callable[[], tuple[np.ndarray, object]]]
"""Some images' sizes, with one line if all are alike, and a function for their addresses and what owns those."""


class Column(ABC):
    """Indexed like a `Store`. The methods below `read` take rows that `resolve` has checked."""

    def __init__(self, files: Files, spec: ColumnSpec, length: int) -> None:
        self.files = files
        self.spec = spec
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and 0 <= key < self._length:
            return self.item(key)
        return self.read(resolve(key, self._length))

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self._length))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = self[:]
        if copy is False and self.whole() is None:
            raise UsageError(
                f"column {self.spec.name!r} is not contiguous, so it can't be had without a copy"
            )
        try:
            return np.array(values, dtype, copy=copy)
        except ValueError:
            raise UsageError(
                f"the rows of column {self.spec.name!r} differ in shape, so they don't form one array"
            ) from None

    # Elementwise, so that `store.select(store["label"] == 3)` means what it says.
    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other

    def __lt__(self, other: Any) -> Any:
        return np.asarray(self) < other

    def __le__(self, other: Any) -> Any:
        return np.asarray(self) <= other

    def __gt__(self, other: Any) -> Any:
        return np.asarray(self) > other

    def __ge__(self, other: Any) -> Any:
        return np.asarray(self) >= other

    def __repr__(self) -> str:
        return f"<Column {self.spec.name!r}: {len(self):,} rows, {describe(self.spec)}>"

    @property
    def classes(self) -> list[str] | None:
        return None if self.spec.classes is None else list(self.spec.classes)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """Rows, then the shape of a row, with None where rows differ."""
        if self.spec.kind == "arrow":
            return (len(self),)
        return (len(self), *([None] if self.spec.starts else []), *self.spec.item_shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(object if self.spec.kind == "arrow" else self.spec.data.dtype)

    @property
    def is_dense(self) -> bool:
        """Whether any rows form one array."""
        return self.spec.kind != "arrow" and None not in self.shape

    def read(self, rows: int | Selection) -> Any:
        if isinstance(rows, int):
            return self.item(rows)
        if isinstance(rows, range) and rows.step == 1:
            return self.span(rows.start, rows.stop)
        return self.take(as_array(rows))

    @abstractmethod
    def item(self, row: int) -> Any: ...

    def take(self, rows: np.ndarray) -> Any:
        return [self.item(row) for row in rows.tolist()]

    def span(self, start: int, stop: int) -> Any:
        return self.take(np.arange(start, stop))

    def whole(self) -> np.ndarray | None:
        """The column as one view, if it is one."""
        return None

    def find(self, rows: np.ndarray) -> Found:
        """For kernels, which plan from the sizes before they ask for the pixels."""
        images = [self.item(row) for row in rows.tolist()]
        addresses = np.array([image.ctypes.data for image in images], np.int64)
        return np.array([image.shape[:2] for image in images], np.int64), lambda: (addresses, images)

    def origin(self, row: int) -> object:
        """What the row stands for now. It changes only in a view that its user can edit."""
        return row

    def reader(self) -> Any:
        """The cheapest object that gives `self[i]` for an int. It may raise a bare IndexError."""
        whole = self.whole()
        if whole is None or whole.ndim > 1:
            return self if whole is None else whole
        # A memoryview yields Python numbers, in a third of the time of `ndarray.item`.
        return self if whole.dtype.char in "eFD" else whole.data

    def damaged(self, cause: str) -> StoreError:
        return StoreError(f"{self.files.location} is damaged: in column {self.spec.name!r}, {cause}")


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
        return self._sizes, partial(self.data.addresses, rows)


class PackedColumn(Column):
    """Items of many shapes, back to back."""

    def __init__(self, files: Files, spec: ColumnSpec) -> None:
        assert spec.index is not None
        super().__init__(files, spec, spec.items)
        self.data = BlockArray(files, spec.data)
        self.index = BlockArray(files, spec.index)
        self._fixed_axes = [(axis, size) for axis, size in enumerate(spec.item_shape) if size is not None]
        self._least_size = 1 if spec.kind in PIXEL_KINDS else 0  # an array may be empty, but no image is

    def item(self, row: int) -> np.ndarray:
        offset, *shape = self.index.row(row).tolist()
        stop, limit = offset + math.prod(shape), self.spec.data.rows
        if offset >= 0 and stop <= limit and all(shape[axis] == size for axis, size in self._fixed_axes):
            try:
                if min(shape) >= self._least_size:
                    return self.data.span(offset, stop).reshape(shape)
            except ValueError:  # an empty item with an absurd shape
                pass
        raise self.damaged(f"item {row} has offset {offset} and shape {shape}, in {limit:,} values")

    def find(self, rows: np.ndarray) -> Found:
        index = self.index.take(rows)
        offsets, sizes, block = index[:, 0], index[:, 1:3].copy(), self.data.block_rows
        channels = math.prod(filter(None, self.spec.item_shape[2:]))
        lengths = sizes[:, 0] * sizes[:, 1] * channels
        sound = (sizes > 0).all() and (sizes < 1 << 28).all() and (index[:, 3:] == channels).all()
        sound = sound and (offsets >= 0).all() and (offsets <= self.spec.data.rows - lengths).all()
        find_each = partial(super().find, rows)  # joins what lies in two blocks, and names what is damaged
        if not sound:
            return find_each()
        if (offsets % block + lengths > block).any():
            return sizes, lambda: find_each()[1]()
        return sizes, partial(self.data.addresses, offsets)


class ListColumn(Column):
    """Any number of items in each row."""

    def __init__(self, items: Column, length: int) -> None:
        assert items.spec.starts is not None
        super().__init__(items.files, items.spec, length)
        self.items = items
        self.starts = BlockArray(items.files, items.spec.starts)

    def item(self, row: int) -> list[Any]:
        start, stop = self.starts.span(row, row + 2).tolist()
        if not 0 <= start <= stop <= len(self.items):
            raise self.damaged(f"row {row} has items {start} to {stop} of {len(self.items):,}")
        return [self.items.item(item) for item in range(start, stop)]


class SelectedColumn(Column):
    """Some rows of another column."""

    def __init__(self, base: Column, rows: Selection) -> None:
        super().__init__(base.files, base.spec, len(rows))
        self.base = base
        self.rows = rows

    def item(self, row: int) -> Any:
        return self.base.item(int(self.rows[row]))

    def take(self, rows: np.ndarray) -> Any:
        return self.base.read(compose(self.rows, rows))

    def span(self, start: int, stop: int) -> Any:
        return self.base.read(compose(self.rows, range(start, stop)))

    def whole(self) -> np.ndarray | None:
        if isinstance(self.rows, range) and self.rows.step == 1 and (base := self.base.whole()) is not None:
            return base[self.rows.start : self.rows.stop]
        return None

    def find(self, rows: np.ndarray) -> Found:
        return self.base.find(as_array(compose(self.rows, rows)))

    def reader(self) -> Any:
        if self.whole() is not None:
            return super().reader()
        return _Indirect(self.base.reader(), self.rows if isinstance(self.rows, range) else self.rows.data)


class _Indirect:
    __slots__ = ("rows", "values")

    def __init__(self, values: Any, rows: range | memoryview) -> None:
        self.values = values
        self.rows = rows

    def __getitem__(self, row: int) -> Any:
        return self.values[self.rows[row]]


def row_bytes(column: Column) -> float:
    """Of an average row, whether selected or not."""
    data = column.spec.data
    return data.rows * data.row_bytes / max(len(getattr(column, "base", column)), 1)


def describe(spec: ColumnSpec) -> str:
    if spec.kind == "arrow":
        text = "Arrow values"
    else:
        shape = "×".join("*" if size is None else str(size) for size in spec.item_shape)
        kind = "" if spec.kind == "array" else f"{spec.kind}{' lists' if spec.starts else ''}"
        text = " ".join(filter(None, (kind, spec.data.dtype, shape)))
    if spec.classes is not None:
        text += f", {len(spec.classes):,} classes"
    return text + (", originals kept" if spec.encoded else "")
