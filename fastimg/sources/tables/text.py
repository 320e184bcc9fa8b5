"""CSV, space-separated and JSON Lines tables: as a source, or as the metadata of a tree.

In a source, a column of image paths becomes a column of images.
"""

import io
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import IO, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from fastimg.errors import SourceError
from fastimg.options import Options
from fastimg.sources.file_types import extension, is_image_file, looks_like_image
from fastimg.sources.files import (
    File,
    FileSet,
    compression_of,
    decompressed,
    decompressed_head,
    exists,
    open_file,
    read_file,
)
from fastimg.sources.huggingface.features import image_value
from fastimg.sources.python.values import arrow_column
from fastimg.sources.rows import PART_BYTES, PART_ROWS, Field, ImageFile, Part, Source
from fastimg.sources.tables.delimited import (
    Delimited,
    Dialect,
    ImageNameTest,
    SpaceSeparated,
    TextLine,
    UnpairedQuotes,
    default_titles,
    find_header,
    find_name_column,
    first_image_name,
    unique_names,
)
from fastimg.sources.tables.table_file import TableFile, read_tables
from fastimg.sources.text import ENCODING_ADVICE, NotText, encoding_of, unicode_respellings
from fastimg.store.roles import LABEL_NAMES
from fastimg.system.units import counted

# ---- Inferring column types ----


# Whole numbers with leading zeros are codes, and stay text.
_WHOLE = r"[-+]?(0|[1-9][0-9]{0,17})"
# P stands for the decimal mark.
_REAL = r"[-+]?((0|[1-9][0-9]{0,14})(P[0-9]*)?|P[0-9]+)([eE][-+]?[0-9]{1,3})?|(?i:nan|[-+]?inf)"
_LIKE_A_NUMBER = r"[-+]?[0-9.,]+([eE][-+]?[0-9]+)?"
_GROUPED = r"[-+]?[1-9][0-9]{0,2}((,[0-9]{3})+(\.[0-9]+)?|(\.[0-9]{3})+,[0-9]+)"  # 1,250.5 or 1.250,5
_THOUSANDS = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"
_MAX_LABELS = 1 << 20


def _matching(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"^({pattern})$")


def _ungrouped(cells: pa.Array) -> pa.Array:
    """In `1,250.5` the comma can only mark thousands."""
    return pc.replace_substring_regex(cells, r"^([-+]?[1-9][0-9]{0,2}),([0-9]{3}\.[0-9]+)$", r"\1\2")


class _ColumnType:
    """Infers a column's type from all its text cells. Call `add` for each block, then `decide`, then `converted`."""

    def __init__(self, name: str, delimiter: str) -> None:
        self.name = name
        self.filled = 0
        self._is_label = name.lower() in LABEL_NAMES
        self._delimiter = delimiter
        real = _REAL.replace("P", r"\." if delimiter == "," else "[.,]")
        self._fitting = {pa.int64(): _WHOLE, pa.float64(): real, pa.bool_(): "(?i:true|false)"}
        self._words = self._commas = self._thousands = 0
        self._first_word: str | None = None
        self._labels: set[str] = set()

    def add(self, cells: pa.Array) -> None:
        values = cells.drop_null() if self._is_label else _ungrouped(cells.drop_null())
        self.filled += len(values)
        for arrow_type, pattern in list(self._fitting.items()):
            if _matching(values, pattern).false_count:
                del self._fitting[arrow_type]
        if self._is_label and len(self._labels) < _MAX_LABELS:
            self._labels.update(values.unique().to_pylist())
        if pa.int64() in self._fitting:
            return
        is_word = pc.or_(pc.invert(_matching(values, _LIKE_A_NUMBER)), _matching(values, _GROUPED))
        words = values.filter(is_word)
        self._words += len(words)
        self._first_word = self._first_word or next(iter(words[:1].to_pylist()), None)
        if self._fitting:
            self._commas += pc.match_substring(values, ",").true_count
            self._thousands += _matching(values, _THOUSANDS).true_count

    def decide(self) -> str | None:
        """Sets `type`. Returns a warning if a column of mostly numbers has to stay text."""
        self.type = next(iter(self._fitting), pa.string())
        self._respelt = unicode_respellings(self._labels)
        warning = None
        if self.type == pa.string() and 0 < 2 * self._words < self.filled:
            warning = f"because of {self._first_word!r:.60}"
        elif self.type == pa.float64():
            warning = self._why_not_floats()
        if warning:
            self.type = pa.string()
        return warning and f"column {self.name!r} is mostly numbers, but was kept as text {warning}"

    def _why_not_floats(self) -> str | None:
        if 0 < self._thousands == self._commas:
            return "because its commas may mark thousands or decimals"
        if self._is_label and self._commas and self._delimiter != ";":  # semicolons come with decimal commas
            return "because its commas may part several labels"
        seen: dict[float, str] = {}
        for label in sorted(self._labels):
            number = float(label.replace(",", "."))
            if number % 1 and (other := seen.setdefault(number, label)) != label:
                return f"because {other!r} and {label!r} would become one label"
        return None

    def converted(self, cells: pa.Array) -> pa.Array:
        if self.type != pa.string():
            with_points = pc.replace_substring(_ungrouped(cells), ",", ".")
            return pc.utf8_lower(pc.utf8_ltrim(with_points, "+")).cast(self.type)
        if self._respelt:
            return _as_cells([self._respelt.get(cell, cell) for cell in cells.to_pylist()])
        return cells


def _as_cells(texts: Sequence[str]) -> pa.Array:
    return pa.array([text or None for text in texts], pa.string())


# ---- Parsing a table ----


PROBED_LINES = 200
_MAX_EXAMINED_BYTES = 256 << 20  # a longer table is taken to be UTF-8
_Row = TypeVar("_Row", list[str], dict[str, object])
_Opener = Callable[[], AbstractContextManager[IO[bytes]]]


class TextTable:
    """A CSV, space-separated or JSON table. Call `scan` before `batches`."""

    def __init__(
        self, opener: _Opener, origin: str, encoding: str | None, names_image: ImageNameTest
    ) -> None:
        self._open, self._origin, self._names_image = opener, origin, names_image
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.schema, self.rows = pa.schema([]), 0
        self.names_at: int | None = None
        """The column that names images, as far as the first lines show."""
        self._encoding = encoding or self._find_encoding()
        with self._lines() as lines:
            start = list(itertools.islice(lines, 5 * PROBED_LINES))
        self.is_json = next((line.strip() for line in start if line.strip()), "{")[0] in "{["
        if not self.is_json:
            self._read_head(self._choose_dialect(start), start)

    def scan(self, names_as_text: bool = False) -> None:
        """Reads the whole table for its length and its column types, which any row may change."""
        if self.is_json:
            return self._scan_json()
        try:
            self._scan_cells(names_as_text)
        except UnpairedQuotes as error:
            if not isinstance(self._dialect, Delimited) or self._dialect.delimiter != "\t":
                raise
            # Tab-separated files are mostly written with no quoting at all.
            with self._lines() as lines:
                start = list(itertools.islice(lines, PROBED_LINES))
                self._read_head(replace(self._dialect, has_quoting=False), start)
            self._scan_cells(names_as_text)
            self.notes.append(f"{error}, so quotes are read as plain text")

    def batches(self, most_rows: int | None = None) -> Iterator[pa.RecordBatch]:
        with self._lines() as lines:
            if self.is_json:
                for rows in _blocks(itertools.islice(_json_rows(lines, self._origin), most_rows)):
                    yield pa.RecordBatch.from_pylist(rows, self.schema)
                return
            for block in _blocks(itertools.islice(self._rows_of_cells(lines), most_rows)):
                columns = list(zip(*block, strict=True))
                arrays = [kind.converted(_as_cells(columns[index])) for index, kind in self._types.items()]
                yield pa.record_batch(arrays, self.schema)

    def _find_encoding(self) -> str:
        with self._open() as stream:
            content = stream.read(_MAX_EXAMINED_BYTES + 1)
        encoding = "utf_8" if len(content) > _MAX_EXAMINED_BYTES else encoding_of(content, self._origin)
        if not encoding.startswith("utf"):
            advice = f"If its text looks wrong, {ENCODING_ADVICE}"
            self.warnings.append(f"{self._origin} is not Unicode, and was read as Windows-1252. {advice}")
        return encoding

    @contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        with self._open() as stream, io.TextIOWrapper(stream, self._encoding, newline="") as text:
            try:
                yield itertools.chain([text.readline().removeprefix("\ufeff")], text)
            except UnicodeError as error:
                message = f"{self._origin} is not in {self._encoding} ({error}); {ENCODING_ADVICE}"
                raise NotText(message) from None

    def _probe(self, dialect: Dialect, start: list[str]) -> list[TextLine]:
        return list(itertools.islice(dialect.rows(start, self._origin, strict=False), PROBED_LINES))

    def _choose_dialect(self, start: list[str]) -> Dialect:
        """Picks the splitting that finds more images: `my photo.jpg tabby, tabby cat` has a comma, and isn't CSV."""
        delimited = Delimited.sniff(start)
        delimited_rows, spaced_rows = self._probe(delimited, start), self._probe(SpaceSeparated(), start)
        delimited_hits = sum(any(map(self._names_image, cells)) for _, cells in delimited_rows)
        if delimited.width > 1 and delimited_hits >= max(len(delimited_rows) - 1, 2):
            return delimited
        spaced_hits = sum(any(map(self._names_image, cells)) for _, cells in spaced_rows)
        has_more_cells = delimited.width == 1 and any(len(cells) > 1 for _, cells in spaced_rows)
        is_better = spaced_hits >= max(delimited_hits + (not has_more_cells), 1)
        if not is_better or (naming := first_image_name(spaced_rows, self._names_image)) is None:
            return delimited
        above = (cells for _, cells in spaced_rows[: naming[0]] if not cells[0].startswith("#"))
        widths = [len(" ".join(cells).split()) for cells in above]
        with self._lines() as lines:
            return SpaceSeparated().fitted(
                itertools.islice(lines, spaced_rows[naming[0]][0] - 1, None), widths
            )

    def _read_head(self, dialect: Dialect, start: list[str]) -> None:
        if not (lines := self._probe(dialect, start)):
            raise SourceError(f"{self._origin} has no rows")
        self._dialect = dialect
        self._header = head = find_header(lines, dialect, self._names_image)
        body = [cells + [""] * head.width for number, cells in lines if number >= head.first_row]
        columns = [[cells[index] for cells in body] for index in range(head.width)]
        self.names_at = find_name_column(head.titles, columns, self._names_image, self._origin)
        if head.titles is None:
            self._titles, self._header_warning = default_titles(columns, self.names_at or 0, self._origin)
        else:
            warning = f"{' '.join(head.titles)!r:.80} was taken as its header. If it is a row, add a header"
            self._titles, self._header_warning = head.titles, warning if head.may_be_a_row else None

    def _rows_of_cells(self, lines: Iterator[str]) -> Iterator[list[str]]:
        titles, first_row, width = self._header.titles, self._header.first_row, self._header.width
        self._repeated_headers = 0
        for number, cells in self._dialect.rows(lines, self._origin):
            if number < first_row:
                continue
            if len(cells) != width:
                if any(cells[width:]):
                    raise SourceError(
                        f"{self._origin}, line {number}: it has {len(cells)} cells, and the lines above have {width}"
                    )
                cells = (cells + [""] * width)[:width]
            if cells == titles and width > 1:  # as when files were joined
                self._repeated_headers += 1
            else:
                yield cells

    def _scan_cells(self, names_as_text: bool) -> None:
        types = [_ColumnType(name, self._dialect.delimiter) for name in unique_names(self._titles)]
        self.rows = 0
        with self._lines() as lines:
            for block in _blocks(self._rows_of_cells(lines)):
                for cell_type, cells in zip(types, zip(*block, strict=True), strict=True):
                    cell_type.add(_as_cells(cells))
                self.rows += len(block)
        messages = [self._header_warning]
        for index, cell_type in enumerate(types):
            warning = cell_type.decide()
            if names_as_text and index == self.names_at:
                cell_type.type, self.name_column = pa.string(), cell_type.name
            else:
                messages.append(warning)
        self._types = {index: kind for index, kind in enumerate(types) if self._titles[index] or kind.filled}
        self.schema = pa.schema([(cell_type.name, cell_type.type) for cell_type in self._types.values()])
        self.warnings += [f"{self._origin}: {warning}" for warning in messages if warning]
        if skipped := self._header.skipped:
            count, first = counted(len(skipped), "line"), " ".join(skipped[0][1]).strip()
            self.notes.append(f"{self._origin}: passed over {count} above its rows: {first!r:.60}")
        if repeats := self._repeated_headers:
            self.notes.append(f"{self._origin}: passed over {counted(repeats, 'repeated header')}")

    def _scan_json(self) -> None:
        with self._lines() as lines:
            for block in _blocks(_json_rows(lines, self._origin)):
                schema = pa.schema(
                    (name, arrow_column([row.get(name) for row in block], name, self._origin, self.rows).type)
                    for name in dict.fromkeys(name for row in block for name in row)
                )
                try:
                    self.schema = pa.unify_schemas([self.schema, schema], promote_options="permissive")
                except pa.ArrowException as error:
                    where = f"{self._origin}, from row {self.rows} on"
                    raise SourceError(f"{where}: a column changes type: {error}") from None
                self.rows += len(block)


def _json_rows(lines: Iterator[str], origin: str) -> Iterator[dict[str, object]]:
    """The objects of a JSON Lines file, or of a file that is one JSON list."""
    is_first = True
    for number, line in enumerate(lines, 1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        is_list, is_first = is_first and line.startswith("["), False
        text = line + "".join(lines) if is_list else f"[{line}]"
        try:
            rows = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SourceError(f"{origin}, line {number}: it is not valid JSON ({error})") from None
        for row in rows:
            if not isinstance(row, dict):
                raise SourceError(f"{origin}, line {number}: expected a JSON object, and found {row!r:.60}")
            yield row


def _blocks(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    block: list[_Row] = []
    size = 0
    for row in rows:
        block.append(row)
        texts = row if isinstance(row, list) else (value for value in row.values() if isinstance(value, str))
        size += sum(map(len, texts))
        if len(block) == PART_ROWS or size > PART_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


# ---- A table as a source ----


_DELIMITED = ("csv", "tsv", "txt")


def claims(name: str) -> bool:
    return extension(name.removesuffix(".gz")) in ("csv", "tsv", "jsonl", "ndjson")


def accepts(head: bytes, name: str) -> bool:
    start = decompressed_head(head)
    # Only the punctuation matters here. It is ASCII in every encoding, and in UTF-16 has a zero beside it.
    text = start.replace(b"\0", b"").decode("ascii", "ignore")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not start.strip() or looks_like_image(start) or b"\0\0\0" in start[:512]:
        return False
    if extension(name.removesuffix(".gz")) in _DELIMITED:
        return True
    return bool(lines) and (lines[0][0] in "{[" or (len(lines) > 1 and Delimited.sniff(lines).width > 1))


def read(files: FileSet, options: Options) -> Source:
    return read_tables(_Text, files, options)


class _Text(TableFile):
    format_name = "a table"

    def __init__(self, file: File, options: Options) -> None:
        super().__init__(file, options)
        self._known: dict[str, bool] = {}
        self._table = table = TextTable(self._open, self.path, options.encoding, self._names_image)
        table.scan()
        self.schema, self.rows = table.schema, table.rows
        self.notes, self.warnings = table.notes, table.warnings

    def sample(self, column: str) -> list[object]:
        return next((batch[column].to_pylist() for batch in self._table.batches(32)), [])

    def fields(self, features: dict[str, object]) -> list[Field]:
        texts = [column.name for column in self.schema if pa.types.is_string(column.type)]
        paths = [name for name in texts if any(self._names_image(str(cell)) for cell in self.sample(name))]
        return super().fields({**{name: {"_type": "Image"} for name in paths}, **features})

    def parts(self, split: str | None, fields: list[Field]) -> Iterator[Part]:
        return (Part.holding(split, rows) for rows in self.rows_of(self._table.batches(), fields, 0))

    def _names_image(self, cell: str) -> bool:
        if cell not in self._known and is_image_file(cell):
            file = image_value(cell, os.path.dirname(self.path))
            self._known[cell] = isinstance(file, ImageFile) and looks_like_image(file) and exists(file.path)
        return self._known.get(cell, False)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        compression = compression_of(read_file(self.path, 8))
        with open_file(self.path) as raw:
            yield decompressed(raw, compression) if compression else raw
