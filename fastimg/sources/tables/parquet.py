"""Parquet files."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from fastimg.options import Options
from fastimg.sources.file_types import extension
from fastimg.sources.files import File, FileSet, open_file, prefetch
from fastimg.sources.rows import PART_BYTES, PART_ROWS, Field, Part, Rows, Source, rows_per_part
from fastimg.sources.tables.table_file import TableFile, read_tables

# The footer's sizes understate repeated values, so batches stay small even where it says that rows are tiny.
_MAX_BATCH_ROWS = 256
_MAX_PART_BYTES = 8 * PART_BYTES


def claims(name: str) -> bool:
    return extension(name) in ("parquet", "parq", "pq")


def accepts(head: bytes, name: str) -> bool:
    return head.startswith(b"PAR1")


def read(files: FileSet, options: Options) -> Source:
    return read_tables(_Parquet, files, options)


class _Parquet(TableFile):
    format_name = "parquet"

    def __init__(self, file: File, options: Options) -> None:
        super().__init__(file, options)
        with open_file(self.path, read_ahead=False) as stream:
            parquet = pq.ParquetFile(stream)
            self.schema, self.rows = parquet.schema_arrow, parquet.metadata.num_rows
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            self._groups = [(group.num_rows, group.total_byte_size) for group in groups]

    def sample(self, column: str) -> list[object]:
        batches = self._batches(range(len(self._groups)), [column], most_rows=32)
        return next((batch[column].to_pylist() for batch in batches), [])

    def parts(self, split: str | None, fields: list[Field]) -> Iterator[Part]:
        first_row = 0
        for groups in self._runs():
            rows, size = map(sum, zip(*self._groups[groups.start : groups.stop], strict=True))
            read_run = partial(self._read, groups, fields, first_row)
            if size <= _MAX_PART_BYTES and rows <= 2 * PART_ROWS:
                yield Part(split, read_run, rows=rows)
            else:  # a row group can only be read from its start, so one reader feeds all the workers
                yield from (Part.holding(split, piece) for piece in read_run())
            first_row += rows

    def _runs(self) -> Iterator[range]:
        """Consecutive row groups that add up to about one part."""
        start = rows = size = 0
        for group, (group_rows, group_size) in enumerate(self._groups):
            if rows and (rows + group_rows > PART_ROWS or size + group_size > PART_BYTES):
                yield range(start, group)
                start, rows, size = group, 0, 0
            rows, size = rows + group_rows, size + group_size
        if rows:
            yield range(start, len(self._groups))

    def _read(self, groups: range, fields: list[Field], first_row: int) -> Iterator[Rows]:
        batches = self._batches(groups, [field.name for field in fields], _MAX_BATCH_ROWS)
        return self.rows_of(batches, fields, first_row)

    def _batches(self, groups: range, columns: list[str], most_rows: int) -> Iterator[pa.RecordBatch]:
        with open_file(self.path, read_ahead=False) as stream:
            parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            total_size = sum(size for _, size in self._groups[groups.start : groups.stop])
            if most_rows == _MAX_BATCH_ROWS and total_size <= _MAX_PART_BYTES:
                prefetch(stream, _spans(parquet.metadata, groups, columns))
            for group in groups:
                rows, size = self._groups[group]
                if rows:
                    batch_rows = min(most_rows, rows_per_part(size / rows))
                    yield from parquet.iter_batches(batch_rows, [group], columns, use_threads=False)


def _spans(metadata: pq.FileMetaData, groups: range, columns: list[str]) -> Iterator[tuple[int, int]]:
    """The byte ranges of these columns in these row groups."""
    for group in map(metadata.row_group, groups):
        for chunk in map(group.column, range(group.num_columns)):
            if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                yield start, start + chunk.total_compressed_size
