"""What the parquet, Arrow and text readers share: turning files with a schema into a source."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa

from fastimg.network.filesystems import is_url
from fastimg.options import Options
from fastimg.sources.file_types import is_image_file
from fastimg.sources.files import File, FileSet, reading
from fastimg.sources.huggingface.features import (
    fields_of,
    links_files,
    part_sized,
    plain_type,
    schema_features,
    table_rows,
)
from fastimg.sources.rows import (
    Field,
    Part,
    Rows,
    Source,
    Split,
    cut_by_file_size,
    require_same_fields,
    wanted_fields,
)
from fastimg.system.units import listing


class TableFile(ABC):
    """One file of a table. A subclass sets `schema`, and `rows` if it is known."""

    format_name: str
    schema: pa.Schema
    rows: int | None

    def __init__(self, file: File, options: Options) -> None:
        self.path = file.path
        self.notes: list[str] = []
        self.warnings: list[str] = []

    @abstractmethod
    def sample(self, column: str) -> list[object]:
        """The first few values of a column."""

    @abstractmethod
    def parts(self, split: str | None, fields: list[Field]) -> Iterator[Part]: ...

    def fields(self, features: dict[str, object]) -> list[Field]:
        return fields_of(self.schema, features, self.sample)

    def names_of_images(self, fields: list[Field]) -> list[str]:
        """The columns of text that look like paths of images."""
        values = [field.name for field in fields if field.kind == "value"]
        texts = [name for name in values if plain_type(self.schema.field(name).type) == pa.string()]
        return [name for name in texts if any(is_image_file(str(cell)) for cell in self.sample(name))]

    def rows_of(self, batches: Iterable[pa.RecordBatch], fields: list[Field], start: int) -> Iterator[Rows]:
        with reading(self.path, self.format_name):
            for table in part_sized(batches):
                table.validate(full=True)
                yield table_rows(table, fields, self.path, start, os.path.dirname(self.path))
                start += len(table)


def read_tables(kind: type[TableFile], files: FileSet, options: Options) -> Source:
    splits: dict[str | None, Split] = {}
    tables: dict[str | None, list[TableFile]] = {}
    is_linked, name_columns = False, list[str]()
    for split, members in files.splits.items():
        tables[split], fields = [], list[Field]()
        for file in members:
            with reading(file.path, kind.format_name):
                table = kind(file, options)
                features = {**schema_features(table.schema), **files.features, **files.config_features}
                file_fields = table.fields(features)
                if not fields:
                    table.warnings += _renamed_classes(schema_features(table.schema), features, file.name)
                if not (is_url(file.path) and fields):  # a look into every shard would cost a download each
                    is_linked |= links_files(file_fields, table.sample)
                if not name_columns and all(field.kind == "value" for field in file_fields):
                    name_columns = table.names_of_images(wanted_fields(file_fields, options.columns))
            if table.rows == 0 and fields:
                continue
            if any(earlier.rows != 0 for earlier in tables[split]):
                first, other = (wanted_fields(side, options.columns) for side in (fields, file_fields))
                require_same_fields(first, other, tables[split][0].path, file.path)
            else:
                tables[split], fields = [], file_fields
            tables[split].append(table)
        counts = [table.rows for table in tables[split]]
        rows = None if None in counts else sum(filter(None, counts))
        origin = listing((file.name for file in members), 3)
        splits[split] = Split(fields, rows, sum(file.size for file in members), origin=origin)

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        for split in wanted:
            for table in tables[split]:
                yield from table.parts(split, wanted_fields(splits[split].fields, options.columns))

    all_tables = [table for split_tables in tables.values() for table in split_tables]
    warnings = [warning for table in all_tables for warning in table.warnings]
    if name_columns:
        warnings.append(
            f"{files.name} gave no images: {listing(name_columns)} has their names, and stays text. To join them, "
            "convert the images' folder or archive, with this table as metadata= (--metadata)"
        )
    notes = [note for table in all_tables for note in table.notes]
    source = Source(files.name, splits, parts, notes=notes, warnings=warnings)
    return cut_by_file_size(source) if is_linked else source


def _renamed_classes(in_file: dict[str, Any], used: dict[str, Any], file: str) -> list[str]:
    return [
        f"the card and {file} give column {name!r} different class names, and the card's were taken, as `datasets` does"
        for name, feature in in_file.items()
        if isinstance(feature, dict) and feature.get("names") and feature["names"] != used[name].get("names")
    ]
