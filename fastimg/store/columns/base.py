"""`Column`, which every encoding implements, and two columns that wrap another: a selection of rows, and lists."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastimg.augment.formats import Images
from fastimg.errors import StoreError, UsageError
from fastimg.format.manifest import ColumnSpec
from fastimg.store.array import BlockArray
from fastimg.store.files import Files
from fastimg.store.indexing import Selection, as_array, compose, resolve

Extent = tuple[BlockArray, int, int]
"""An array, and a run of its rows."""


class RowReader(Protocol):
    def __getitem__(self, row: int, /) -> Any: ...


class Column(ABC):
    """Indexed like a `Store`. The methods below `read` take rows that `resolve` has checked."""

    is_planar = False
    """Whether `find` gives images with one plane for each channel. A store's own columns never do."""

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

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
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

    def __lt__(self, other: ArrayLike) -> np.ndarray:
        return np.asarray(self) < other

    def __le__(self, other: ArrayLike) -> np.ndarray:
        return np.asarray(self) <= other

    def __gt__(self, other: ArrayLike) -> np.ndarray:
        return np.asarray(self) > other

    def __ge__(self, other: ArrayLike) -> np.ndarray:
        return np.asarray(self) >= other

    def __repr__(self) -> str:
        return f"<Column {self.spec.name!r}: {len(self):,} rows, {describe(self.spec)}>"

    @property
    def classes(self) -> list[str] | None:
        return None if self.spec.classes is None else list(self.spec.classes)

    @property
    def palette(self) -> list[int] | None:
        """A palette mask's colours, as Pillow's `putpalette` takes them."""
        return None if self.spec.palette is None else list(self.spec.palette)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """Rows, then the shape of a row, with None where rows differ."""
        if self.spec.kind == "arrow":
            return (len(self),)
        return (len(self), *([None] if self.spec.starts else []), *self.spec.item_shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(object if self.spec.kind == "arrow" else self.spec.dtype)

    @property
    def is_dense(self) -> bool:
        """Whether all rows have one shape, so that several stack into an array."""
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
        """The whole column as one array without a copy, or None if it isn't contiguous."""
        return None

    def find(self, rows: np.ndarray) -> Images:
        """The images' sizes now, and their addresses on demand: kernels plan from the sizes before reading pixels."""
        images = [self.item(row) for row in rows.tolist()]
        addresses = np.array([image.ctypes.data for image in images], np.int64)
        return Images(np.array([image.shape[:2] for image in images], np.int64), lambda: (addresses, images))

    def locate(self, row: int) -> tuple[np.ndarray, int, int, int]:
        """`find` for one row: an array that holds the image, and the image's address, height and width."""
        image = np.ascontiguousarray(self.item(row))
        return image, image.ctypes.data, image.shape[0], image.shape[1]

    def sizes(self) -> np.ndarray:
        """Each image's height and width, as int64 `(rows, 2)`. No pixel is read."""
        if not self.spec.is_pixels or self.spec.starts:
            raise UsageError(f"column {self.spec.name!r} doesn't hold one image in each row")
        sizes = self.find(np.arange(len(self))).sizes if len(self) else np.empty((0, 2), np.int64)
        return np.broadcast_to(sizes, (len(self), 2)).copy()

    def extent(self, first: int, last: int) -> Extent | None:
        """The stored data behind rows `first` to `last`, where that is one run."""
        return None

    def stored_files(self) -> "Column | None":
        """The same rows as the bytes of image files, if that is how they are stored."""
        return None

    def reader(self) -> RowReader:
        """The cheapest object that gives `self[i]` for an int. It may raise a bare IndexError."""
        whole = self.whole()
        if whole is None or whole.ndim > 1:
            return self if whole is None else whole
        # A memoryview yields Python numbers, in a third of the time of `ndarray.item`.
        return self if whole.dtype.char in "eFD" else whole.data

    def damaged(self, cause: str) -> StoreError:
        return StoreError(f"{self.files.location} is damaged: in column {self.spec.name!r}, {cause}")


def row_bytes(column: Column) -> float:
    """The stored size of an average row. For a selection, the average is the whole column's."""
    data = column.spec.data
    return data.rows * data.row_bytes / max(len(getattr(column, "base", column)), 1)


def decoded_row_bytes(column: Column) -> float:
    if (decoding := column.spec.decoding) is None:
        return row_bytes(column)
    size = decoding.total_pixels * column.spec.channels * column.dtype.itemsize
    return size / max(len(getattr(column, "base", column)), 1)


def describe(spec: ColumnSpec) -> str:
    if (objects := spec.objects) is not None:
        keypoints = f" with {objects.keypoint_count} keypoints" if objects.keypoints else ""
        text = f"boxes{keypoints} on {objects.image}"
    elif spec.kind == "arrow":
        text = "Arrow values"
    else:
        shape = "×".join("*" if size is None else str(size) for size in spec.item_shape)
        kind = "" if spec.kind == "array" else f"{spec.kind}{' lists' if spec.starts else ''}"
        text = " ".join(filter(None, (kind, spec.dtype, shape)))
    if spec.decoding is not None:
        text += ", as JPEG" if spec.decoding.pixels == "jpeg" and spec.role == "image" else ", as files"
    if spec.palette is not None:
        text += ", with a palette"
    if spec.classes is not None:
        text += f", {len(spec.classes):,} classes"
    return text + (", originals kept" if spec.encoded else "")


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

    def find(self, rows: np.ndarray) -> Images:
        return self.base.find(as_array(compose(self.rows, rows)))

    def locate(self, row: int) -> tuple[np.ndarray, int, int, int]:
        return self.base.locate(int(self.rows[row]))

    def stored_files(self) -> Column | None:
        return None if (files := self.base.stored_files()) is None else SelectedColumn(files, self.rows)

    def reader(self) -> RowReader:
        if self.whole() is not None:
            return super().reader()
        return _Indirect(self.base.reader(), self.rows if isinstance(self.rows, range) else self.rows.data)


class _Indirect:
    """`values[rows[i]]`, without the checks of a `Column`."""

    __slots__ = ("rows", "values")

    def __init__(self, values: RowReader, rows: range | memoryview) -> None:
        self.values = values
        self.rows = rows

    def __getitem__(self, row: int) -> Any:
        return self.values[self.rows[row]]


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
        try:
            return [self.items.item(item) for item in range(start, stop)]
        except StoreError as error:  # which knows only the item's number
            raise StoreError(f"{error} (in row {row})") from error.__cause__

    def extent(self, first: int, last: int) -> Extent | None:
        start, stop = int(self.starts.row(first)), int(self.starts.row(last + 1))
        return self.items.extent(start, stop - 1) if 0 <= start < stop <= len(self.items) else None

    def stored_files(self) -> Column | None:
        return None if (files := self.items.stored_files()) is None else ListColumn(files, len(self))
