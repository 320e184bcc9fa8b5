"""What every source gives to the converter."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# A part is the unit of work. Its size depends on the source alone, never on the number of workers.
PART_BYTES = 8 << 20
PART_ROWS = 4096


def rows_per_part(row_bytes: float) -> int:
    return int(min(PART_ROWS, max(1, PART_BYTES // max(row_bytes, 1))))


@dataclass(frozen=True)
class Field:
    name: str
    kind: str = "value"
    """Arrow "value"s; an "image" or a list of "images" in each row; or NumPy "array"s."""
    classes: tuple[str, ...] | None = None
    feature: Any = None
    mode: str | None = None
    mask: bool = False
    exif: bool = True
    # A field's repr is part of the cache's keys. These two are left out of it, and put in the source's identity.
    as_torchvision: bool = field(default=False, repr=False)
    """Its images are what Pillow's `convert("RGB")` gives, even where that clips them."""
    allows_truncated: bool = field(default=False, repr=False)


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
    """Stands for an image that the source failed to deliver."""

    cause: str


@dataclass
class Rows:
    columns: dict[str, Any]
    """An Arrow array for each value column, and a sequence for the others.

    An image is bytes, an `ImageFile`, an array, a PIL image, `Unreadable` or None.
    """
    origin: str
    first_row: int = 0
    names: Sequence[str | None] | None = None
    """What the source calls each row, for messages."""
    positions: np.ndarray | None = None
    """Sort keys, where rows are not read in the order in which they belong."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def where(self, row: int) -> str:
        number = self.first_row + row if self.positions is None else self.positions[row]
        name = self.names[row] if self.names is not None else None
        return f"{self.origin}, row {number}" + (f" ({name})" if name else "")


@dataclass(frozen=True)
class Part:
    split: str | None
    read: Callable[[], Iterable[Rows]]
    in_memory: bool = False
    """The rows are held in `read` itself, as their stream has only one reader."""
    read_afar: Callable[[], Iterable[Rows]] | None = None
    """For rows in memory: a slower way to the same rows, which another process can take by itself."""
    member: int = 0
    """Tells apart the sources that were joined into one. Each numbers its rows' positions for itself."""

    @classmethod
    def holding(cls, split: str | None, rows: Rows) -> "Part":
        return cls(split, [rows].copy, in_memory=True)


@dataclass
class Split:
    fields: list[Field]
    rows: int | None
    source_bytes: int | None = None


@dataclass
class Source:
    name: str
    splits: dict[str | None, Split]
    """The key is None where the source names no split."""
    parts: Callable[[Collection[str | None]], Iterator[Part]]
    """The parts of the given splits, the same on every call."""
    identity: Callable[[], Any] = lambda: None
    """JSON that changes when the data does, or None where that can't be known."""
    paths: list[str] = field(default_factory=list)
    """Every file or folder that decides the result, even by being absent."""
    is_only_files: bool = False
    """The content of `paths` is all there is to it."""
    links_files: bool = False
    """Rows point to image files, which `paths` doesn't list."""
    repeatable: bool = True
    unnamed: bool = False
    """Its one split was named by the caller or by default."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def wanted_fields(fields: list[Field], columns: tuple[str, ...] | None) -> list[Field]:
    return fields if columns is None else [field for field in fields if field.name in columns]
