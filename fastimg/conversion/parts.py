"""Parts: the scratch files between the two steps of a conversion.

A part is a run of decoded rows. Its images keep their own shapes and dtypes until packing gives the column one type.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import IO, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from fastimg.conversion.disk_space import DiskSpace
from fastimg.conversion.events import EventCounts
from fastimg.errors import SourceError
from fastimg.format.columns import file_checksum
from fastimg.format.folder import Buffer, Folder
from fastimg.format.layout import DTYPES
from fastimg.format.writer import as_bytes
from fastimg.store.indexing import Selection, as_array

PIXELS, ORIGINALS, FILES, VALUES = "pixels", "originals", "files", "values"
_KeyT = TypeVar("_KeyT")
_DTYPE_CODES = {np.dtype(name): code for code, name in enumerate(DTYPES)}


def part_file(number: int, file_kind: str, column: int = 0) -> str:
    return f"parts/{number // 1000}/{number}.{column}.{file_kind}"


@dataclass
class ValueSlice:
    """Where one column's Arrow values lie in a part's values file."""

    offset: int
    size: int
    schema: str
    has_nulls: bool
    checksum: int

    @property
    def type(self) -> pa.DataType:
        return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(self.schema))).types[0]


@dataclass
class PartSummary:
    """What the packer needs to know of a part. Columns are known by their position."""

    number: int
    split: str
    where: str = ""
    """The place of its first row in the source, for messages."""
    member: int = 0
    rows: int = 0
    runs: dict[str, np.ndarray] = field(default_factory=dict)
    """For each file of items, a table with a line for each run of like items: count, dtype code, shape."""
    list_lengths: dict[int, np.ndarray] = field(default_factory=dict)
    file_checks: dict[int, np.ndarray] = field(default_factory=dict)
    """The flags and checksum of each image that is stored as a file."""
    values: dict[int, ValueSlice] = field(default_factory=dict)
    array_forms: dict[int, tuple[str, int]] = field(default_factory=dict)
    """The dtype and number of axes of each column of arrays."""
    positions: np.ndarray | None = None
    checksums: dict[str, int] = field(default_factory=dict)
    written_bytes: int = 0
    file_bytes: int = 0
    """The size of the image files that it was decoded from."""
    events: EventCounts = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)
    source_digest: str | None = None
    """A digest of the rows as they were read, where nothing else shows that the source is unchanged."""
    reused: bool = False
    """An earlier run decoded it."""
    deleted: list[str] = field(default_factory=list)
    """Scratch files that an earlier run deleted after packing them."""

    def content(self) -> list[object]:
        """JSON that identifies its rows, to be hashed."""
        tables = [
            *self.runs.values(),
            *self.list_lengths.values(),
            *self.file_checks.values(),
            self.positions,
        ]
        hashes = [xxhash.xxh3_64_intdigest(as_bytes(table)) for table in tables if table is not None]
        return [self.split, self.checksums, hashes]

    def to_json(self) -> str:
        plain = {
            **vars(self),
            "list_lengths": list(self.list_lengths.items()),
            "file_checks": list(self.file_checks.items()),
            "values": [(column, vars(piece)) for column, piece in self.values.items()],
            "array_forms": list(self.array_forms.items()),
            "events": list(self.events.items()),
        }
        return json.dumps(plain, default=np.ndarray.tolist)

    @classmethod
    def from_json(cls, text: str) -> "PartSummary":
        plain = json.loads(text)
        plain["runs"] = _as_arrays(plain["runs"])
        plain["list_lengths"] = _as_arrays(dict(plain["list_lengths"]))
        plain["file_checks"] = _as_arrays(dict(plain["file_checks"]))
        plain["values"] = {column: ValueSlice(**piece) for column, piece in plain["values"]}
        plain["positions"] = None if plain["positions"] is None else np.array(plain["positions"], np.int64)
        plain["array_forms"] = {column: tuple(form) for column, form in plain["array_forms"]}
        plain["events"] = Counter({tuple(key): count for key, count in plain["events"]})
        return cls(**plain)


def _as_arrays(tables: Mapping[_KeyT, Sequence[object]]) -> dict[_KeyT, np.ndarray]:
    return {key: np.array(table, np.int64) for key, table in tables.items()}


class CorruptScratch(OSError):
    def __str__(self) -> str:
        return f"{self.args[0]} doesn't read back as it was written, so the disk may be failing"


def with_checksum(text: str) -> bytes:
    """Scratch files aren't synced, so a record carries a checksum."""
    return xxhash.xxh3_64_digest(content := text.encode()) + content


def checked_text(content: bytes) -> str | None:
    """The text from `with_checksum`, or None if the checksum is wrong."""
    return content[8:].decode() if xxhash.xxh3_64_digest(content[8:]) == content[:8] else None


def save_summary(folder: Folder, summary: PartSummary) -> None:
    folder.write(part_file(summary.number, "summary"), with_checksum(summary.to_json()))


def saved_summary(folder: Folder, number: int) -> PartSummary | None:
    """The summary of a finished part, if those of its files that are still there are intact."""
    with suppress(OSError):
        if (text := checked_text(folder.read(part_file(number, "summary")))) is not None:
            summary = PartSummary.from_json(text)
            for name, checksum in summary.checksums.items():
                try:
                    if not folder.is_intact(name, checksum):
                        return None
                except FileNotFoundError:
                    summary.deleted.append(name)
            summary.reused = True
            return summary
    return None


class PartWriter(ExitStack):
    """Writes one part's scratch files, and builds its `PartSummary`."""

    def __init__(self, folder: Folder, number: int, split: str, space: DiskSpace | None = None) -> None:
        super().__init__()
        self.summary = PartSummary(number, split)
        self._space = space
        self._folder = folder
        self._files: dict[str, tuple[IO[bytes], xxhash.xxh3_64]] = {}
        self._runs: dict[str, list[list[int]]] = {}
        self._values: dict[int, list[pa.Array]] = {}
        self._list_lengths: dict[int, list[int]] = {}
        self._file_checks: dict[int, list[tuple[int, int]]] = {}
        self._positions: list[np.ndarray] = []

    def sample_row(self, pixel_bytes: int, file_bytes: int) -> None:
        """Call this before adding a row's raw pixels, so that the store's size can be estimated."""
        self.summary.file_bytes += file_bytes
        if self._space is not None:
            self._space.sample_row(self.summary.number, pixel_bytes, file_bytes)

    def add_items(self, file_kind: str, column: int, items: np.ndarray) -> None:
        """Adds `len(items)` items of one shape."""
        self._write(self._add_run(file_kind, column, items), items)

    def add_file(self, column: int, pixels: np.ndarray, content: bytes, flags: int) -> None:
        """Adds an image as a file. Only the shape and dtype of `pixels` are kept, to choose the column's type."""
        self._add_run(PIXELS, column, pixels.reshape(1, *pixels.shape[:2], -1))
        self.add_items(FILES, column, np.frombuffer(content, np.uint8)[None])
        self._file_checks.setdefault(column, []).append((flags, file_checksum(content, flags)))

    def _add_run(self, file_kind: str, column: int, items: np.ndarray) -> str:
        name = part_file(self.summary.number, file_kind, column)
        runs, form = self._runs.setdefault(name, []), [_DTYPE_CODES[items.dtype], *items.shape[1:]]
        if runs and runs[-1][1:] == form:
            runs[-1][0] += len(items)
        else:
            runs.append([len(items), *form])
        return name

    def add_list_length(self, column: int, length: int) -> None:
        self._list_lengths.setdefault(column, []).append(length)

    def add_values(self, column: int, values: pa.Array) -> None:
        self._values.setdefault(column, []).append(values)

    def add_positions(self, positions: np.ndarray) -> None:
        self._positions.append(positions)

    def finish(self) -> PartSummary:
        summary, offset = self.summary, 0
        for column, pieces in self._values.items():
            try:
                tables = [pa.table([piece], ["values"]) for piece in pieces]
                values = pa.concat_tables(tables, promote_options="permissive")[0].combine_chunks()
            except pa.ArrowException as error:
                raise SourceError(f"{summary.where} and after: a column changes type: {error}") from error
            content = serialized(values)
            schema = pa.schema([("values", values.type)]).serialize().to_pybytes().hex()
            summary.values[column] = ValueSlice(
                offset, len(content), schema, _has_nulls(values), xxhash.xxh3_64_intdigest(content)
            )
            self._write(part_file(summary.number, VALUES), content)
            offset += len(content)
        self.close()
        summary.checksums = {name: checksum.intdigest() for name, (_, checksum) in self._files.items()}
        summary.runs = _as_arrays(self._runs)
        summary.list_lengths = _as_arrays(self._list_lengths)
        summary.file_checks = _as_arrays(self._file_checks)
        summary.positions = np.concatenate(self._positions) if self._positions else None
        return summary

    def _write(self, name: str, content: Buffer) -> None:
        if name not in self._files:
            self._files[name] = self.enter_context(self._folder.create(name)), xxhash.xxh3_64()
        file, checksum = self._files[name]
        content = as_bytes(content)
        if self._space is not None:
            self._space.reserve(len(content))
        file.write(content)
        checksum.update(content)
        self.summary.written_bytes += len(content)


def changed_form_error(where: str, column: str, form: tuple[str, int], first: tuple[str, int]) -> SourceError:
    return SourceError(
        f"{where}, column {column!r}: its array is {form[1]}-dimensional {form[0]}, "
        f"and those before it are {first[1]}-dimensional {first[0]}"
    )


def serialized(values: pa.Array) -> memoryview:
    """An Arrow IPC stream of one batch, with one column."""
    batch, sink = pa.record_batch([values], ["values"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return memoryview(sink.getvalue())


def _has_nulls(values: pa.Array) -> bool:
    return bool(values.null_count) or (
        pa.types.is_fixed_size_list(values.type) and _has_nulls(values.flatten())
    )


# ---- One column's items, across all the parts of a split ----

# Columns of a table of runs. The shape takes all columns from SHAPE on.
PART, OFFSET, COUNT, DTYPE, SHAPE = range(5)
_ITEM_SIZES = np.array([np.dtype(name).itemsize for name in DTYPES])
BLOCK = 1 << 17
"""Tables with a line for each item are made this many lines at a time."""


def item_bytes(runs: np.ndarray) -> np.ndarray:
    return _ITEM_SIZES[runs[:, DTYPE]] * runs[:, SHAPE:].prod(axis=1)


@dataclass
class Items:
    file_kind: str
    """Which scratch files hold them: `PIXELS`, `ORIGINALS` or `FILES`."""
    column: int
    runs: np.ndarray
    """A line for each run of items that have one shape and dtype, and are adjacent in one part."""

    def __post_init__(self) -> None:
        self._firsts = np.concatenate([[0], np.cumsum(self.runs[:, COUNT])])

    @classmethod
    def gather(cls, parts: list[PartSummary], file_kind: str, column: int, ndim: int) -> "Items":
        """`ndim` is used only if there are no items at all."""
        tables = []
        for part in parts:
            if (part_runs := part.runs.get(part_file(part.number, file_kind, column))) is not None:
                runs = np.column_stack(
                    [np.full(len(part_runs), part.number), np.zeros(len(part_runs), np.int64), part_runs]
                )
                runs[1:, OFFSET] = np.cumsum(runs[:, COUNT] * item_bytes(runs))[:-1]
                tables.append(runs[runs[:, COUNT] > 0])
        return cls(
            file_kind, column, np.concatenate(tables) if tables else np.empty((0, SHAPE + ndim), np.int64)
        )

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def lines(self, items: Selection) -> Iterator[np.ndarray]:
        """Tables like `runs`, with a line for each of `items`."""
        for start in range(0, len(items), BLOCK):
            block = as_array(items[start : start + BLOCK])
            run = np.searchsorted(self._firsts, block, "right") - 1
            lines = self.runs[run]
            lines[:, OFFSET] += (block - self._firsts[run]) * item_bytes(lines)
            lines[:, COUNT] = 1
            yield lines

    def runs_of(self, items: Selection) -> np.ndarray:
        tables = [self.runs[:0]]
        for lines in self.lines(items):
            follows = lines[1:, OFFSET] == lines[:-1, OFFSET] + item_bytes(lines[:-1])
            follows &= lines[1:, PART] == lines[:-1, PART]
            follows &= (lines[1:, DTYPE:] == lines[:-1, DTYPE:]).all(axis=1)
            firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
            tables.append(lines[firsts])
            tables[-1][:, COUNT] = np.diff(firsts, append=len(lines))
        return np.concatenate(tables)
