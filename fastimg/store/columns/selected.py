"""A view of some of a column's rows."""

from typing import Any

import numpy as np

from fastimg.store.columns.base import Column, Found
from fastimg.store.indexing import Selection, as_array, compose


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

    def locate(self, row: int) -> tuple[np.ndarray, int, int, int]:
        return self.base.locate(int(self.rows[row]))

    def stored_files(self) -> Column | None:
        return None if (files := self.base.stored_files()) is None else SelectedColumn(files, self.rows)

    def reader(self) -> Any:
        if self.whole() is not None:
            return super().reader()
        return _Indirect(self.base.reader(), self.rows if isinstance(self.rows, range) else self.rows.data)


class _Indirect:
    """`values[rows[i]]`, without the checks of a `Column`."""

    __slots__ = ("rows", "values")

    def __init__(self, values: Any, rows: range | memoryview) -> None:
        self.values = values
        self.rows = rows

    def __getitem__(self, row: int) -> Any:
        return self.values[self.rows[row]]
