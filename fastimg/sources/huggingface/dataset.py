"""`datasets.Dataset` objects, and bare Arrow tables. A `DatasetDict` is a mapping of splits like any other."""

import sys
from collections.abc import Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from fastimg.options import Options
from fastimg.sources.files import reading
from fastimg.sources.huggingface import features
from fastimg.sources.rows import (
    Field,
    Part,
    Rows,
    Source,
    Split,
    cut_by_file_size,
    rows_per_part,
    wanted_fields,
)

if TYPE_CHECKING:
    from datasets import Dataset

_NAME = "the Dataset"


def accepts(source: object) -> bool:
    return "datasets" in sys.modules and isinstance(source, getattr(sys.modules["datasets"], "Dataset", ()))


def read(dataset: "Dataset", options: Options) -> Source:
    # A copy in Arrow format follows select, shuffle and filter, and drops any format or transform.
    stored = dataset.with_format("arrow")
    sample = partial(_sample, stored)
    fields = features.fields_of(stored.data.schema, stored.features.to_dict(), sample)
    wanted = wanted_fields(fields, options.columns)
    row_bytes = stored.data.nbytes / max(stored.data.num_rows, 1)
    step = rows_per_part(row_bytes)
    dataset_split = str(dataset.split) if dataset.split is not None else ""
    split = dataset_split if options.split is None and dataset_split.isidentifier() else None

    def parts(_: Collection[str | None]) -> Iterator[Part]:
        for start in range(0, max(len(stored), 1), step):
            stop = min(start + step, len(stored))
            yield Part(split, partial(_read, stored, wanted, start, stop), in_memory=True, rows=stop - start)

    splits = {split: Split(fields, len(stored), round(row_bytes * len(stored)))}
    source = Source(_NAME, splits, parts, paths=[file["filename"] for file in dataset.cache_files])
    return cut_by_file_size(source) if features.links_files(wanted, sample) else source


def read_table(table: pa.Table, name: str, options: Options) -> Source:
    sample = partial(_sample, table)
    fields = features.fields_of(table.schema, features.schema_features(table.schema), sample)

    def parts(_: Collection[str | None]) -> Iterator[Part]:
        start, wanted = 0, wanted_fields(fields, options.columns)
        for piece in features.part_sized(table.to_batches()):
            yield Part.holding(None, features.table_rows(piece, wanted, name, start))
            start += len(piece)

    source = Source(name, {None: Split(fields, len(table), table.nbytes)}, parts)
    return cut_by_file_size(source) if features.links_files(fields, sample) else source


def _sample(table: "pa.Table | Dataset", column: str) -> list[object]:
    return table[:32][column].to_pylist()


def _read(dataset: "Dataset", fields: list[Field], start: int, stop: int) -> Iterator[Rows]:
    with reading(f"rows {start} to {stop} of {_NAME}"):
        yield features.table_rows(dataset[start:stop], fields, _NAME, start)
