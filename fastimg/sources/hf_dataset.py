"""`datasets.Dataset` objects. A `DatasetDict` is a mapping of splits like any other."""

import sys
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from fastimg.options import Options
from fastimg.sources.features import fields_of, table_rows
from fastimg.sources.files import reading
from fastimg.sources.rows import Field, Part, Rows, Source, Split, rows_per_part, wanted_fields

_NAME = "the Dataset"


def accepts(source: Any) -> bool:
    return "datasets" in sys.modules and isinstance(source, getattr(sys.modules["datasets"], "Dataset", ()))


def read(dataset: Any, options: Options) -> Source:
    # A copy in Arrow format follows select, shuffle and filter, and drops any format or transform.
    stored = dataset.with_format("arrow")
    fields = fields_of(
        stored.data.schema, stored.features.to_dict(), lambda name: stored[:32][name].to_pylist()
    )
    wanted = wanted_fields(fields, options.columns)
    row_bytes = stored.data.nbytes / max(stored.data.num_rows, 1)
    step = rows_per_part(row_bytes)
    own_split = str(dataset.split) if dataset.split is not None else ""
    split = own_split if options.split is None and own_split.isidentifier() else None

    def parts(_: Collection[str | None]) -> Iterator[Part]:
        for start in range(0, max(len(stored), 1), step):
            yield Part(split, partial(_read, stored, wanted, start, start + step), in_memory=True)

    splits = {split: Split(fields, len(stored), round(row_bytes * len(stored)))}
    return Source(_NAME, splits, parts, paths=[file["filename"] for file in dataset.cache_files])


def _read(dataset: Any, fields: list[Field], start: int, stop: int) -> Iterator[Rows]:
    with reading(f"rows {start} to {stop} of {_NAME}"):
        yield table_rows(dataset[start:stop], fields, _NAME, start)
