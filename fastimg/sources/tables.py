"""What parquet and Arrow files have in common: a schema, and rows in batches."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa

from fastimg.options import Options
from fastimg.sources.features import (
    fields_of,
    image_value,
    part_sized,
    require_same_fields,
    schema_features,
    table_rows,
)
from fastimg.sources.files import File, FileSet, reading
from fastimg.sources.rows import Field, ImageFile, Part, Rows, Source, Split, wanted_fields


class TableFile(ABC):
    format_name: str
    schema: pa.Schema
    rows: int | None

    def __init__(self, file: File) -> None:
        self.path = file.path
        self.warnings: list[str] = []

    @abstractmethod
    def sample(self, column: str) -> list[Any]:
        """The first few values of a column."""

    @abstractmethod
    def parts(self, split: str | None, fields: list[Field]) -> Iterator[Part]: ...

    def fields(self, features: dict[str, Any]) -> list[Field]:
        return fields_of(self.schema, features, self.sample)

    def links_files(self, fields: list[Field]) -> bool:
        cells = [cell for field in fields if field.kind != "value" for cell in self.sample(field.name)]
        items = (item for cell in cells for item in (cell if isinstance(cell, list) else [cell]))
        return any(isinstance(image_value(item), ImageFile) for item in items)

    def rows_of(
        self, batches: Iterable[pa.RecordBatch], fields: list[Field], first_row: int
    ) -> Iterator[Rows]:
        with reading(self.path, self.format_name):
            for table in part_sized(batches):
                table.validate(full=True)
                yield table_rows(table, fields, self.path, first_row, os.path.dirname(self.path))
                first_row += len(table)


def read_tables(kind: type[TableFile], files: FileSet, options: Options) -> Source:
    splits: dict[str | None, Split] = {}
    tables: dict[str | None, list[TableFile]] = {}
    links_files = False
    for split, members in files.splits.items():
        tables[split], fields = [], list[Field]()
        for file in members:
            with reading(file.path, kind.format_name):
                table = kind(file)
                features = {**files.features, **schema_features(table.schema)}
                own_fields = table.fields(features)
                links_files |= table.links_files(own_fields)
            if table.rows == 0 and fields:
                continue
            if any(earlier.rows != 0 for earlier in tables[split]):
                first, other = (wanted_fields(some, options.columns) for some in (fields, own_fields))
                require_same_fields(first, other, tables[split][0].path, file.path)
            else:
                tables[split], fields = [], own_fields
            tables[split].append(table)
        counts = [table.rows for table in tables[split]]
        rows = None if None in counts else sum(filter(None, counts))
        splits[split] = Split(fields, rows, sum(file.size for file in members))

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        for split in wanted:
            for table in tables[split]:
                yield from table.parts(split, wanted_fields(splits[split].fields, options.columns))

    warnings = [warning for own in tables.values() for table in own for warning in table.warnings]
    return Source(files.name, splits, parts, warnings=warnings, links_files=links_files)
