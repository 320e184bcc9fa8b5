"""The one reader of text tables, whether a table is the source or only lists a folder's images."""

import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import IO, TypeVar

import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.sources.objects.values import arrow_column
from fastimg.sources.rows import PART_BYTES, PART_ROWS
from fastimg.sources.tables import header
from fastimg.sources.tables.cells import CellType, as_cells
from fastimg.sources.tables.delimited import Delimited, Dialect, Spaced, TextLine, UnpairedQuotes
from fastimg.sources.text import ENCODING_ADVICE, NotText, encoding_of
from fastimg.system.units import counted

PROBED_LINES = 200
_MAX_EXAMINED_BYTES = 256 << 20  # a longer table is taken to be UTF-8
_Row = TypeVar("_Row", list[str], dict[str, object])
_Opener = Callable[[], AbstractContextManager[IO[bytes]]]


class TextTable:
    """A CSV, space-separated or JSON table. Call `survey` before `batches`."""

    def __init__(self, opener: _Opener, origin: str, encoding: str | None, knows: header.Knows) -> None:
        self._open, self._origin, self._knows = opener, origin, knows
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

    def survey(self, names_as_text: bool = False) -> None:
        """Reads the whole table for its length and its column types, which any row may change."""
        if self.is_json:
            return self._survey_json()
        try:
            self._survey_cells(names_as_text)
        except UnpairedQuotes as error:
            if not isinstance(self._dialect, Delimited) or self._dialect.delimiter != "\t":
                raise
            # Tab-separated files are mostly written with no quoting at all.
            with self._lines() as lines:
                start = list(itertools.islice(lines, PROBED_LINES))
                self._read_head(replace(self._dialect, has_quoting=False), start)
            self._survey_cells(names_as_text)
            self.notes.append(f"{error}, so quotes are read as plain text")

    def batches(self, most_rows: int | None = None) -> Iterator[pa.RecordBatch]:
        with self._lines() as lines:
            if self.is_json:
                for rows in _blocks(itertools.islice(_json_rows(lines, self._origin), most_rows)):
                    yield pa.RecordBatch.from_pylist(rows, self.schema)
                return
            for block in _blocks(itertools.islice(self._rows_of_cells(lines), most_rows)):
                columns = list(zip(*block, strict=True))
                arrays = [kind.converted(as_cells(columns[index])) for index, kind in self._types.items()]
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
        delimited_rows, spaced_rows = self._probe(delimited, start), self._probe(Spaced(), start)
        delimited_hits = sum(any(map(self._knows, cells)) for _, cells in delimited_rows)
        if delimited.width > 1 and delimited_hits >= max(len(delimited_rows) - 1, 2):
            return delimited
        spaced_hits = sum(any(map(self._knows, cells)) for _, cells in spaced_rows)
        has_more_cells = delimited.width == 1 and any(len(cells) > 1 for _, cells in spaced_rows)
        is_better = spaced_hits >= max(delimited_hits + (not has_more_cells), 1)
        if not is_better or (naming := header.first_naming(spaced_rows, self._knows)) is None:
            return delimited
        above = (cells for _, cells in spaced_rows[: naming[0]] if not cells[0].startswith("#"))
        widths = [len(" ".join(cells).split()) for cells in above]
        with self._lines() as lines:
            return Spaced().fitted(itertools.islice(lines, spaced_rows[naming[0]][0] - 1, None), widths)

    def _read_head(self, dialect: Dialect, start: list[str]) -> None:
        if not (lines := self._probe(dialect, start)):
            raise SourceError(f"{self._origin} has no rows")
        self._dialect = dialect
        self._header = head = header.find_header(lines, dialect, self._knows)
        body = [cells + [""] * head.width for number, cells in lines if number >= head.first_row]
        columns = [[cells[index] for cells in body] for index in range(head.width)]
        self.names_at = header.name_place(head.titles, columns, self._knows, self._origin)
        if head.titles is None:
            self._titles, self._doubt = header.default_titles(columns, self.names_at or 0, self._origin)
        else:
            doubt = f"{' '.join(head.titles)!r:.80} was taken as its header. If it is a row, add a header"
            self._titles, self._doubt = head.titles, doubt if head.is_doubtful else None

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

    def _survey_cells(self, names_as_text: bool) -> None:
        types = [CellType(name, self._dialect.delimiter) for name in header.unique_names(self._titles)]
        self.rows = 0
        with self._lines() as lines:
            for block in _blocks(self._rows_of_cells(lines)):
                for cell_type, cells in zip(types, zip(*block, strict=True), strict=True):
                    cell_type.add(as_cells(cells))
                self.rows += len(block)
        doubts = [self._doubt]
        for index, cell_type in enumerate(types):
            doubt = cell_type.settle()
            if names_as_text and index == self.names_at:
                cell_type.type, self.name_column = pa.string(), cell_type.name
            else:
                doubts.append(doubt)
        self._types = {index: kind for index, kind in enumerate(types) if self._titles[index] or kind.filled}
        self.schema = pa.schema([(cell_type.name, cell_type.type) for cell_type in self._types.values()])
        self.warnings += [f"{self._origin}: {doubt}" for doubt in doubts if doubt]
        if skipped := self._header.skipped:
            count, first = counted(len(skipped), "line"), " ".join(skipped[0][1]).strip()
            self.notes.append(f"{self._origin}: passed over {count} above its rows: {first!r:.60}")
        if repeats := self._repeated_headers:
            self.notes.append(f"{self._origin}: passed over {counted(repeats, 'repeated header')}")

    def _survey_json(self) -> None:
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
