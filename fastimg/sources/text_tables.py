"""CSV and JSON Lines tables. A column of image paths becomes a column of images."""

import io
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.options import Options
from fastimg.sources.compression import compression_of, decompressed, plain_head
from fastimg.sources.delimited import Dialect, nearly_numeric, text_lines, unique_names
from fastimg.sources.features import image_value
from fastimg.sources.files import File, FileSet, exists, open_file, read_file
from fastimg.sources.rows import PART_BYTES, PART_ROWS, Field, Part, Source
from fastimg.sources.signatures import extension, looks_like_image
from fastimg.sources.tables import TableFile, read_tables
from fastimg.sources.values import arrow_column

_DELIMITED = ("csv", "tsv", "txt")
_SNIFFED_BYTES = 1 << 18


def claims(name: str) -> bool:
    return extension(name.removesuffix(".gz")) in ("csv", "tsv", "jsonl", "ndjson")


def accepts(head: bytes, name: str) -> bool:
    start = plain_head(head)
    lines = [line.strip() for line in _head_lines(start) if line.strip()]
    if not lines or looks_like_image(start) or "\0" in lines[0]:
        return False
    named = extension(name.removesuffix(".gz")) in _DELIMITED
    return lines[0][0] in "{[" or named or (len(lines) > 1 and Dialect.sniff(start).width > 1)


def read(files: FileSet, options: Options) -> Source:
    return read_tables(_Text, files, options)


def json_rows(lines: Iterator[str], origin: str) -> Iterator[dict[str, Any]]:
    """The objects of a JSON Lines file, or of a file that is one JSON list."""
    is_first = True
    for number, line in enumerate(lines, 1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        is_list, is_first = is_first and line.startswith("["), False
        try:
            rows = json.loads(line + "".join(lines)) if is_list else [json.loads(line)]
        except (ValueError, RecursionError) as error:
            raise SourceError(f"{origin}, line {number}: it is not valid JSON ({error})") from None
        for row in rows:
            if not isinstance(row, dict):
                raise SourceError(f"{origin}, line {number}: expected a JSON object, and found {row!r:.60}")
            yield row


def _head_lines(head: bytes) -> list[str]:
    return list(text_lines(io.BytesIO(head)))


def _blocks(rows: Iterable[Any]) -> Iterator[list[Any]]:
    block, size = [], 0
    for row in rows:
        block.append(row)
        size += sum(
            len(value) for value in (row.values() if isinstance(row, dict) else row) if isinstance(value, str)
        )
        if len(block) == PART_ROWS or size > PART_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


class _Text(TableFile):
    """Read twice: first for its columns and their types, which any row may change."""

    format_name = "a table"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        head = plain_head(read_file(self.path, _SNIFFED_BYTES), _SNIFFED_BYTES)
        is_json = next(line.strip() for line in _head_lines(head) if line.strip())[0] in "{["
        self._dialect = None if is_json else Dialect.sniff(head)
        self.rows, self.schema = 0, pa.schema([])
        if self._dialect is None:
            self._survey_json()
        else:
            self._survey_delimited(self._dialect)

    def sample(self, column: str) -> list[Any]:
        return next((batch[column].to_pylist() for batch in self._batches(32)), [])

    def fields(self, features: dict[str, Any]) -> list[Field]:
        def names_images(column: str) -> bool:
            files = [image_value(name, os.path.dirname(self.path)) for name in self.sample(column) if name]
            return any(looks_like_image(file) and exists(file.path) for file in files)

        paths = [own.name for own in self.schema if pa.types.is_string(own.type) and names_images(own.name)]
        return super().fields({**{name: {"_type": "Image"} for name in paths}, **features})

    def parts(self, split: str | None, fields: list[Field]) -> Iterator[Part]:
        return (Part.holding(split, rows) for rows in self.rows_of(self._batches(), fields, 0))

    @contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        compression = compression_of(read_file(self.path, 8))
        with open_file(self.path) as raw:
            yield text_lines(decompressed(raw, compression) if compression else raw)

    def _survey_json(self) -> None:
        count = 0
        with self._lines() as lines:
            for block in _blocks(json_rows(lines, self.path)):
                names = dict.fromkeys(name for row in block for name in row)
                kinds = [
                    (n, arrow_column([row.get(n) for row in block], n, self.path, count).type) for n in names
                ]
                try:
                    self.schema = pa.unify_schemas(
                        [self.schema, pa.schema(kinds)], promote_options="permissive"
                    )
                except pa.ArrowException as error:
                    raise SourceError(
                        f"{self.path}, from row {count} on: a column changes type: {error}"
                    ) from None
                count += len(block)
        self.rows = count

    def _survey_delimited(self, dialect: Dialect) -> None:
        with self._lines() as lines:
            rows = self._cells(dialect, lines)
            header, count = next(rows), 0
            kinds, used = [dialect.fitting_kinds([])] * len(header), list(map(bool, header))
            for block in _blocks(rows):
                for place, cells in enumerate(zip(*block, strict=True)):
                    fitting = dialect.fitting_kinds(list(cells)) if kinds[place] else []
                    if kinds[place] and not fitting:
                        self.warnings += nearly_numeric(header[place], list(cells), self.path)
                    kinds[place], used[place] = (
                        [kind for kind in kinds[place] if kind in fitting],
                        used[place] or any(cells),
                    )
                count += len(block)
        self.rows, self._places = count, [place for place in range(len(header)) if used[place]]
        names = unique_names(header)
        self.schema = pa.schema(
            [(names[place], next(iter(kinds[place]), pa.string())) for place in self._places]
        )

    def _cells(self, dialect: Dialect, lines: Iterator[str]) -> Iterator[list[str]]:
        """The header, below any title, and then rows of its width."""
        rows = dialect.rows(lines, self.path)
        start = list(itertools.islice(rows, 20))
        filled = max(sum(map(bool, cells)) for _, cells in start)
        is_title = [len(cells) < dialect.width or (filled > 1 and not any(cells[1:])) for _, cells in start]
        first = is_title.index(False) if False in is_title else 0
        header = start[first][1]
        yield header
        for number, cells in itertools.chain(start[first + 1 :], rows):
            if any(cells[len(header) :]):
                raise SourceError(
                    f"{self.path}, line {number}: it has {len(cells)} cells, and the header has {len(header)}"
                )
            if cells != header or len(header) == 1:
                yield (cells + [""] * len(header))[: len(header)]

    def _batches(self, most_rows: int | None = None) -> Iterator[pa.RecordBatch]:
        with self._lines() as lines:
            if (dialect := self._dialect) is None:
                for block in _blocks(itertools.islice(json_rows(lines, self.path), most_rows)):
                    yield pa.RecordBatch.from_pylist(block, self.schema)
                return
            for block in _blocks(
                itertools.islice(self._cells(dialect, lines), 1, most_rows and most_rows + 1)
            ):
                columns = zip(self._places, self.schema.types, strict=True)
                arrays = [dialect.converted([row[place] for row in block], kind) for place, kind in columns]
                yield pa.record_batch(arrays, self.schema)
