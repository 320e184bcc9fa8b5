"""Cuts a split's table into parts, and reads the files that their rows need."""

import io
import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.format.validate import is_text
from fastimg.sources.file_types import extension
from fastimg.sources.files import reading
from fastimg.sources.python.values import arrow_column, python_rows
from fastimg.sources.rows import PART_BYTES, PART_ROWS, Blank, Field, Part, Rows, Unreadable
from fastimg.sources.trees.containers import Container, Locator, Member, members_in, read_together
from fastimg.sources.trees.tree import Files, SplitTable

FILE_NAME = "file_name"
_MAX_WAITING_BYTES = 128 << 20
_FETCHED_AT_ONCE = 256
_Content = bytes | Unreadable


def _members_in_row(table: SplitTable, fields: list[Field], row: int) -> list[Member]:
    cells = (table.files[field.name][row] for field in fields if field.name in table.files)
    return list(members_in(cells))


@dataclass(frozen=True)
class _TableSlice:
    """A copy of some rows of a table, small enough to send to a worker."""

    fields: list[Field]
    files: Files
    values: dict[str, pa.Array]
    photos: list[Member]
    positions: np.ndarray
    numbers: np.ndarray
    optional: frozenset[str]

    @classmethod
    def of(cls, table: SplitTable, fields: list[Field], rows: list[int]) -> "_TableSlice":
        names = [field.name for field in fields]
        files = {name: [table.files[name][row] for row in rows] for name in names if name in table.files}
        values = {name: table.values[name].take(rows) for name in names if name in table.values}
        first_column, positions = table.first_members, np.array(rows)

        def photo(row: int) -> Member:
            cell = first_column[row]
            return cell if isinstance(cell, Member) else _members_in_row(table, table.fields, row)[0]

        photos = list(map(photo, rows))
        numbers = positions if table.numbers is None else table.numbers[positions]
        return cls(fields, files, values, photos, positions, numbers, table.optional)

    def read(self) -> Iterator[Rows]:
        yield self.rows(read_together(members_in(cell for column in self.files.values() for cell in column)))

    def rows(self, contents: dict[Member, _Content]) -> Rows:
        def content(cell: Member | list[Member] | None) -> object:
            return list(map(content, cell)) if isinstance(cell, list) else cell and contents[cell]

        origins = {photo.container.path for photo in self.photos}
        names = [photo.name if len(origins) == 1 else photo.full_name for photo in self.photos]
        origin = origins.pop() if len(origins) == 1 else "the archives"
        rows = Rows(dict(self.values), origin, int(self.numbers[0]), names, self.positions, self.numbers)
        for name, cells in self.files.items():
            rows.files[name] = [cell.name if isinstance(cell, Member) else None for cell in cells]
        for field in self.fields:
            if field.kind.startswith("image"):
                lacking = Unreadable(f"this sample has no file for {field.name!r}")
                missing = Blank() if field.name in self.optional else lacking
                cells = self.files[field.name]
                rows.columns[field.name] = [missing if cell is None else content(cell) for cell in cells]
            elif field.name in self.files:
                parsed = [member and _parsed(member, contents[member]) for member in self.files[field.name]]
                for row, value in enumerate(parsed):
                    if isinstance(value, str) and not is_text(value):
                        parsed[row] = value.encode(errors="surrogateescape").decode(errors="backslashreplace")
                        rows.not_unicode[field.name] += 1
                rows.columns |= python_rows({field.name: parsed}, [field], origin, rows.first_row).columns
            elif field.name not in self.values:
                rows.columns[FILE_NAME] = arrow_column(
                    [photo.name for photo in self.photos], FILE_NAME, origin
                )
        return rows


def _parsed(member: Member, content: _Content) -> object:
    """The value in a file that isn't an image, by its extension. Pickles, such as `.pth`, stay bytes."""
    if isinstance(content, Unreadable):
        raise SourceError(f"can't read {member.full_name}: {content.cause}")
    suffix = extension(member.name)
    encoding = member.container.encoding or "utf-8-sig"
    with reading(member.full_name, f"a .{suffix} file"):
        if suffix in ("cls", "cls2", "class", "label", "index", "id", "inx"):
            text = content.decode(encoding, "surrogateescape").strip()
            return int(text) if text.removeprefix("-").isdecimal() else text or None
        if suffix in ("txt", "text", "caption", "xml"):
            return content.decode(encoding, "surrogateescape")
        if suffix == "npy":
            try:
                return np.load(io.BytesIO(content), allow_pickle=False)
            except MemoryError as error:  # NumPy asks for what the header claims, before it reads
                raise ValueError(f"it has {len(content):,} bytes ({error})") from None
        return json.loads(content) if suffix in ("json", "jsn") else content


def _size(cell: Member | list[Member] | None) -> int:
    return cell.size if isinstance(cell, Member) else sum(map(_size, cell or ()))


def direct_parts(split: str | None, table: SplitTable, fields: list[Field]) -> Iterator[Part]:
    """Parts that each worker reads for itself, for folders and archives that can seek."""
    columns = [table.files[field.name] for field in fields if field.name in table.files]
    sizes = np.array([[0] * len(table), *(list(map(_size, cells)) for cells in columns)]).sum(axis=0)
    start = size = 0
    for row, row_size in enumerate(sizes.tolist()):
        size += row_size
        if size >= PART_BYTES or row + 1 - start == PART_ROWS or row + 1 == len(table):
            rows = list(range(start, row + 1))
            yield Part(split, _TableSlice.of(table, fields, rows).read, rows=len(rows))
            start, size = row + 1, 0


def streamed_parts(
    tables: dict[str | None, tuple[SplitTable, list[Field]]], containers: list[Container]
) -> Iterator[Part]:
    """Parts for all splits in one pass over the containers. A row is emitted once its last member has been read."""
    rank = {container: number for number, container in enumerate(containers)}

    def place(member: Member) -> tuple[int, Locator]:
        return rank[member.container], member.place

    uses: Counter[Member] = Counter()
    queue: list[tuple[tuple[int, Locator], str | None, int]] = []
    for split, (table, fields) in tables.items():
        for row in range(len(table)):
            members = _members_in_row(table, fields, row)
            uses.update(members)
            queue.append((max(map(place, members), default=(-1, 0)), split, row))
    queue.sort(key=lambda entry: entry[0])

    def read_in_order() -> Iterator[tuple[Member, _Content]]:
        for container, group in itertools.groupby(sorted(uses, key=place), lambda member: member.container):
            # Containers that can seek fetch all that they are asked for at once.
            while members := list(itertools.islice(group, None if container.is_stream else _FETCHED_AT_ONCE)):
                yield from zip(members, container.read(members), strict=True)

    batches: dict[str | None, tuple[list[int], dict[Member, _Content]]] = {}
    sizes: Counter[str | None] = Counter()

    def part(split: str | None) -> Part:
        rows, contents = batches.pop(split)
        sizes[split] = 0
        return Part.holding(split, _TableSlice.of(*tables[split], rows).rows(contents))

    with tempfile.SpooledTemporaryFile(max_size=1) as spill:  # no file is made until something is written
        waiting, incoming = _PendingMembers(spill), read_in_order()
        for _, split, row in queue:
            rows, contents = batches.setdefault(split, ([], {}))
            for member in _members_in_row(*tables[split], row):
                while member not in waiting:
                    waiting.put(*next(incoming))
                uses[member] -= 1
                contents[member] = waiting.get(member, last=not uses[member])
                sizes[split] += member.size
            rows.append(row)
            if sizes[split] >= PART_BYTES or len(rows) == PART_ROWS:
                yield part(split)
        yield from map(part, list(batches))


class _PendingMembers:
    """Content of members whose rows are not complete yet. Past a size limit, it spills to a temporary file."""

    def __init__(self, spill: IO[bytes]) -> None:
        self._held: dict[Member, _Content | int] = {}
        self._bytes = 0
        self._spill = spill

    def __contains__(self, member: Member) -> bool:
        return member in self._held

    def put(self, member: Member, content: _Content) -> None:
        if isinstance(content, bytes) and self._bytes > _MAX_WAITING_BYTES:
            self._held[member] = self._spill.seek(0, io.SEEK_END)
            self._spill.write(content)
        else:
            self._held[member] = content
            self._bytes += member.size

    def get(self, member: Member, *, last: bool) -> _Content:
        content = self._held.pop(member) if last else self._held[member]
        if not isinstance(content, int):
            self._bytes -= member.size * last
            return content
        self._spill.seek(content)
        return self._spill.read(member.size)
