"""Strings, lists and nested values: Arrow batches that are read in place."""

from bisect import bisect_right
from typing import Any

import numpy as np
import pyarrow as pa

from fastimg.format.manifest import ColumnSpec
from fastimg.store.array import BlockArray, groups
from fastimg.store.columns.arrays import PackedColumn
from fastimg.store.columns.base import Column, Extent, SelectedColumn
from fastimg.store.files import Files
from fastimg.store.indexing import as_array, compose

_MIN_ROWS_PER_TAKE = 32  # Arrow's take costs as much as that many single values, once for each batch
_BAD_VALUE = (pa.ArrowException, OSError, ValueError, OverflowError, IndexError, KeyError)


class ArrowColumn(Column):
    """Each batch is one item of `blobs`, and `starts` has the first row of each batch."""

    def __init__(self, files: Files, spec: ColumnSpec, length: int) -> None:
        super().__init__(files, spec, length)
        self.blobs = PackedColumn(files, spec)
        self._starts: np.ndarray | None = None
        self._batches: dict[int, pa.Array] = {}
        self._type: pa.DataType | None = None

    def __reduce__(self) -> tuple[type, tuple[Files, ColumnSpec, int]]:
        return type(self), (self.files, self.spec, len(self))

    @property
    def starts(self) -> np.ndarray:
        if self._starts is None:
            assert self.spec.starts is not None
            starts = BlockArray(self.files, self.spec.starts).span(0, self.spec.starts.rows)
            if (
                len(starts) < 2
                or starts[0] != 0
                or starts[-1] != len(self)
                or (starts[1:] < starts[:-1]).any()
            ):
                raise self.damaged(f"the batches don't add up to its {len(self):,} rows")
            self._starts = starts
        return self._starts

    def batch(self, number: int) -> pa.Array:
        values = self._batches.get(number)
        if values is None:
            blob = pa.py_buffer(self.blobs.item(number))
            try:
                values = pa.ipc.open_stream(blob).read_next_batch().column(0)
                values.validate(full=True)
                _check_names(values.type)
            except (*_BAD_VALUE, StopIteration) as error:
                raise self.damaged(f"batch {number} is not valid Arrow ({error})") from None
            if len(values) != self.starts[number + 1] - self.starts[number]:
                raise self.damaged(f"batch {number} has {len(values):,} rows, against its index")
            if self._type is None:
                self._type = values.type
            if values.type != self._type:
                raise self.damaged(f"batch {number} holds {values.type}, and another holds {self._type}")
            if len(self._batches) >= self.files.max_blocks(self.spec.data):
                self._batches = {}
            self._batches[number] = values
        return values

    def item(self, row: int) -> Any:
        starts = self.starts.data
        number = bisect_right(starts, row) - 1
        try:
            return self.batch(number)[row - starts[number]].as_py()
        except _BAD_VALUE as error:
            raise self.damaged(f"row {row} can't be read ({error})") from None

    def take(self, rows: np.ndarray) -> list[Any]:
        numbers = np.searchsorted(self.starts, rows, "right") - 1
        try:
            if len(rows) >= _MIN_ROWS_PER_TAKE * len(set(numbers.tolist())):
                return self.take_arrow(rows).to_pylist()
            places = zip(numbers.tolist(), (rows - self.starts[numbers]).tolist(), strict=True)
            return [self.batch(number)[place].as_py() for number, place in places]
        except _BAD_VALUE:
            return super().take(rows)  # names the row

    def extent(self, first: int, last: int) -> Extent:
        return self.blobs.extent(*(np.searchsorted(self.starts, [first, last], "right") - 1).tolist())

    def take_arrow(self, rows: np.ndarray) -> pa.Array:
        pieces, order = [self.batch(0)[:0]] if len(rows) == 0 else [], [rows[:0]]
        for number, positions in groups(np.searchsorted(self.starts, rows, "right") - 1):
            pieces.append(self.batch(number).take(rows[positions] - self.starts[number]))
            order.append(positions)
        return (
            pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces).take(np.concatenate(order).argsort())
        )


def _check_names(kind: pa.DataType) -> None:
    """Arrow validates text in values, but not in the names of fields."""
    for number in range(kind.num_fields):
        kind.field(number).name.encode()
        _check_names(kind.field(number).type)


def arrow_values(column: Column, rows: np.ndarray) -> pa.Array:
    """Rows of an Arrow column, or of a selection from one, with their Arrow type."""
    if isinstance(column, SelectedColumn):
        return arrow_values(column.base, as_array(compose(column.rows, rows)))
    assert isinstance(column, ArrowColumn)
    return column.take_arrow(rows)
