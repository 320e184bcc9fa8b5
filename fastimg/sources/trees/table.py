"""The rows of one split of a tree, before any image is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastimg.sources.rows import Field

Files = dict[str, list[Any]]
"""Columns of members, or of lists of them."""


@dataclass
class Table:
    fields: list[Field] = field(default_factory=list)
    files: Files = field(default_factory=dict)
    values: dict[str, pa.Array] = field(default_factory=dict)
    optional: frozenset[str] = frozenset()
    """Columns of masks that are blank where a row has no file."""
    numbers: np.ndarray | None = None
    """In a sample, each row's number in the whole split."""
    origin: str = ""

    def __len__(self) -> int:
        return len(self.first_members)

    @property
    def first_members(self) -> list[Any]:
        return self.files[self.fields[0].name]

    def add_files(self, name: str, kind: str, cells: list[Any], masks: Sequence[str]) -> None:
        self.files[name] = cells
        self.fields.append(Field(name, kind, mask=kind == "image" and name in masks))

    def add_values(self, column: Field, values: pa.Array) -> None:
        """Adds a column, or replaces the one of that name."""
        self.values[column.name] = values
        self.fields = list(({other.name: other for other in self.fields} | {column.name: column}).values())

    def add_labels(self, names: Sequence[str | None], classes: Sequence[str], column: str = "label") -> None:
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
        labels = pa.array([numbers[name] for name in names], pa.int64())
        self.add_values(Field(column, classes=tuple(classes)), labels)

    def sample(self, rows: np.ndarray) -> "Table":
        files = {name: [cells[row] for row in rows] for name, cells in self.files.items()}
        values = {name: column.take(rows) for name, column in self.values.items()}
        return replace(self, files=files, values=values, numbers=rows)
