"""The interface between the readers and the converter.

A `Source` has named splits. Each `Split` has a `Field` for each column. The rows come in `Part`s, which are
the units of work for the workers, and reading a part gives batches of `Rows`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.format.columns import ObjectsSpec
from fastimg.network.filesystems import is_url
from fastimg.sources.files import file_at
from fastimg.system.units import listing

# A part is the unit of work. Its size depends on the source alone, never on the number of workers.
PART_BYTES = 8 << 20
PART_ROWS = 4096


FieldKind = Literal["value", "image", "images", "array"]


def rows_per_part(row_bytes: float) -> int:
    return int(min(PART_ROWS, max(1, PART_BYTES // max(row_bytes, 1))))


@dataclass(frozen=True)
class Field:
    """One column of a source. Its repr is part of cache keys, so it must show everything that affects the store."""

    name: str
    kind: FieldKind = "value"
    """What each row holds: an Arrow "value", one "image", a list of "images", or a NumPy "array"."""
    classes: tuple[str, ...] | None = None
    """The class names, for a column of labels."""
    feature: object = None
    """The column's Hugging Face feature, as JSON."""
    mode: str | None = None
    mask: bool = False
    exif: bool = True
    as_torchvision: bool = False
    """Decode as Pillow's `convert("RGB")` does, even where that clips the values."""
    allows_truncated: bool = False
    orientation_column: str | None = None
    """A column, initially all ones, in which the decoder records any EXIF orientation that it didn't apply."""
    objects: ObjectsSpec | None = None
    palette: tuple[int, ...] | None = None
    """For masks that come as arrays."""
    # Left out of the repr, as a set's order varies between runs. The labels' names end up in `classes`.
    object_texts: frozenset[str] | None = field(default=None, repr=False)
    """Not None if the column has a value for each object, from a table with a line for each box. For a column
    of labels, it holds all their names.
    """


@dataclass(frozen=True)
class ImageFile:
    """An image that a worker reads for itself."""

    path: str


@dataclass(frozen=True)
class WithOriginal:
    """An image that is already decoded, and the file that it came from."""

    pixels: np.ndarray
    original: bytes


@dataclass(frozen=True)
class Unreadable:
    """A placeholder for an image that the source failed to read."""

    cause: str


@dataclass(frozen=True)
class Blank:
    """A placeholder for a missing optional mask. It becomes zeros, in the size of the row's first image."""


@dataclass
class Rows:
    """A batch of rows, by column, with what an error message needs to point to one of them."""

    columns: dict[str, Any]
    """An Arrow array for each value column, and a sequence for the others.

    An image is bytes, an `ImageFile`, an array, a PIL image, `Unreadable`, `Blank` or None.
    """
    origin: str
    first_row: int = 0
    names: Sequence[str | None] | None = None
    """What the source calls each row, for messages."""
    positions: np.ndarray | None = None
    """Sort keys, where rows are not read in the order in which they belong."""
    numbers: np.ndarray | None = None
    """Each row's number for messages, if the rows are not consecutive from `first_row`."""
    files: dict[str, Sequence[str | None]] = field(default_factory=dict)
    """The name of each row's file, for the columns that come from files."""
    not_unicode: Counter[str] = field(default_factory=Counter)
    """For each column, the number of texts whose bytes had to be escaped."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def number(self, row: int) -> int:
        return self.first_row + row if self.numbers is None else int(self.numbers[row])

    def where(self, row: int) -> str:
        name = self.names[row] if self.names is not None else None
        return f"{self.origin}, row {self.number(row)}" + (f" ({name})" if name else "")

    def take(self, rows: np.ndarray) -> "Rows":
        """The rows at these indices. They keep their original numbers, for messages."""

        def taken(values: Any) -> Any:
            if isinstance(values, pa.Array):
                return values.take(rows)
            return values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows]

        return replace(
            self,
            columns={name: taken(values) for name, values in self.columns.items()},
            names=self.names and taken(self.names),
            files={name: taken(names) for name, names in self.files.items()},
            positions=None if self.positions is None else self.positions[rows],
            numbers=self.first_row + rows if self.numbers is None else self.numbers[rows],
        )


@dataclass(frozen=True)
class Part:
    """A unit of work: some rows of one split, and the way to read them."""

    split: str | None
    read: Callable[[], Iterable[Rows]]
    in_memory: bool = False
    """`read` holds the rows themselves, because several workers can't read their source."""
    read_in_other_process: Callable[[], Iterable[Rows]] | None = None
    """For rows in memory: reads them again from their file, so that they needn't be sent to another process."""
    member: int = 0
    """Which of several joined sources it comes from. `Rows.positions` start from 0 in each."""
    rows: int | None = None
    """The number of rows, if known, so that sampling can skip the part without reading it."""

    @classmethod
    def holding(cls, split: str | None, rows: Rows) -> "Part":
        """A part whose rows have already been read."""
        return cls(split, [rows].copy, in_memory=True)


@dataclass(frozen=True)
class Split:
    """The columns and size of one split. `rows` is None if the length is unknown."""

    fields: Sequence[Field]
    rows: int | None
    source_bytes: int | None = None
    is_sample: bool = False
    all_rows: int | None = None
    """For a sample: the number of rows that it was taken from, if known."""
    origin: str = ""
    """What put the rows in this split, for a dry run."""

    @property
    def total(self) -> int | None:
        return self.all_rows if self.is_sample else self.rows

    def sampled(self, rows: int | None) -> "Split":
        return replace(self, rows=rows, is_sample=True, all_rows=self.total)


Parts = Callable[[Collection[str | None]], Iterator[Part]]
"""Yields the parts of the given splits. Every call yields the same parts."""


@dataclass(frozen=True)
class Source:
    """An opened dataset: its splits and columns, the way to its rows, and what identifies it."""

    name: str
    splits: Mapping[str | None, Split]
    """The key is None where the source names no split."""
    parts: Parts
    identity: Callable[[], object] = lambda: None
    """JSON that changes when the data does, or None where that can't be known."""
    paths: Sequence[str] = ()
    """Every file or folder that affects the rows, including those that would if they existed."""
    is_only_files: bool = False
    """The content of `paths`, together with `joined`, fully determines the rows."""
    joined: str = ""
    """A digest of which files the lists and annotations were joined to. Moving a list can change that."""
    links_files: bool = False
    """Rows point to image files, which `paths` doesn't list."""
    repeatable: bool = True
    """False for a source that may be readable only once, such as a generator."""
    varies: str | None = None
    """A message, if reading one row twice gave different results."""
    unnamed: bool = False
    """The source named no split, so its one split has the caller's name or the default."""
    boxes: tuple[str, str] | None = None
    """Defaults for `boxes=` and `box_format=`, where the source's own types give them."""
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def reporting(self, notes: Iterable[str] = (), warnings: Iterable[str] = ()) -> "Source":
        """A copy with further notes and warnings."""
        return replace(self, notes=(*self.notes, *notes), warnings=(*self.warnings, *warnings))

    def all_fields(self) -> list[Field]:
        """The fields of every split, so a column may appear several times."""
        return [field for split in self.splits.values() for field in split.fields]

    def with_fields(self, change: Callable[[str | None, Sequence[Field]], Sequence[Field]]) -> "Source":
        splits = {
            name: replace(split, fields=change(name, split.fields)) for name, split in self.splits.items()
        }
        return replace(self, splits=splits)


def wanted_fields(fields: Sequence[Field], columns: tuple[str, ...] | None) -> list[Field]:
    return [field for field in fields if columns is None or field.name in columns]


def require_same_fields(first: list[Field], other: list[Field], first_name: str, other_name: str) -> None:
    names, other_fields = [column.name for column in first], {column.name: column for column in other}
    if set(names) != set(other_fields):
        raise SourceError(
            f"{other_name} has the columns {listing(other_fields, 50)}, but {first_name} has "
            f"{listing(names, 50)}. Convert them apart, or keep the common ones with columns="
        )
    meaning = attrgetter("kind", "classes", "objects")
    for column in first:
        if meaning(column) != meaning(other_fields[column.name]):
            raise SourceError(
                f"column {column.name!r} has another type or other class names in {other_name} "
                f"than in {first_name}, so their values can't share a split"
            )


_ASSUMED_REMOTE_BYTES = 128 << 10  # asking would take a request for each


def cut_by_file_size(source: Source) -> Source:
    """Regroups the rows of a table of image paths into parts by the size of those files.

    The table's own size says little about the work, and the disk space is estimated from the first part.
    """

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        for part in source.parts(wanted):
            for rows in part.read():
                sizes = _linked_bytes(rows)
                before = (np.cumsum(sizes) - sizes) // PART_BYTES
                before += np.arange(len(rows)) // PART_ROWS
                for indices in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(before)) + 1):
                    yield Part.holding(part.split, rows.take(indices))

    return replace(source, parts=parts, links_files=True)


def _linked_bytes(rows: Rows) -> np.ndarray:
    def size(cell: object) -> int:
        if isinstance(cell, ImageFile):
            return _ASSUMED_REMOTE_BYTES if is_url(cell.path) else file_at(cell.path).size
        return sum(map(size, cell)) if isinstance(cell, list) else 0

    columns = [list(map(size, cells)) for cells in rows.columns.values() if isinstance(cells, list)]
    return np.array([[0] * len(rows), *columns], np.int64).sum(axis=0)
