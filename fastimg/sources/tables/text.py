"""CSV and JSON Lines tables as a source. A column of image paths becomes a column of images."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

from fastimg.options import Options
from fastimg.sources.compression import compression_of, decompressed, plain_head
from fastimg.sources.files import File, FileSet, exists, open_file, read_file
from fastimg.sources.huggingface.features import image_value
from fastimg.sources.rows import Field, ImageFile, Part, Source
from fastimg.sources.signatures import extension, is_image_file, looks_like_image
from fastimg.sources.tables.delimited import Delimited
from fastimg.sources.tables.table_file import TableFile, read_tables
from fastimg.sources.tables.text_table import TextTable

_DELIMITED = ("csv", "tsv", "txt")


def claims(name: str) -> bool:
    return extension(name.removesuffix(".gz")) in ("csv", "tsv", "jsonl", "ndjson")


def accepts(head: bytes, name: str) -> bool:
    start = plain_head(head)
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
        self._table = table = TextTable(self._open, self.path, options.encoding, self._knows)
        table.survey()
        self.schema, self.rows = table.schema, table.rows
        self.notes, self.warnings = table.notes, table.warnings

    def sample(self, column: str) -> list[Any]:
        return next((batch[column].to_pylist() for batch in self._table.batches(32)), [])

    def fields(self, features: dict[str, object]) -> list[Field]:
        texts = [column.name for column in self.schema if pa.types.is_string(column.type)]
        paths = [name for name in texts if any(map(self._knows, filter(None, self.sample(name))))]
        return super().fields({**{name: {"_type": "Image"} for name in paths}, **features})

    def parts(self, split: str | None, fields: list[Field]) -> Iterator[Part]:
        return (Part.holding(split, rows) for rows in self.rows_of(self._table.batches(), fields, 0))

    def _knows(self, cell: str) -> bool:
        if cell not in self._known and is_image_file(cell):
            file = image_value(cell, os.path.dirname(self.path))
            self._known[cell] = isinstance(file, ImageFile) and looks_like_image(file) and exists(file.path)
        return self._known.get(cell, False)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        compression = compression_of(read_file(self.path, 8))
        with open_file(self.path) as raw:
            yield decompressed(raw, compression) if compression else raw
