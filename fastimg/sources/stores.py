"""Reads another fastimg store, or a view of one, as a source."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np

from fastimg.format.manifest import ColumnSpec
from fastimg.options import Options
from fastimg.sources.python.values import arrow_column
from fastimg.sources.rows import Field, Part, Rows, Source, Split, WithOriginal, rows_per_part, wanted_fields
from fastimg.store.base_store import BaseStore, fingerprint, originals_of
from fastimg.store.boxes import take_objects
from fastimg.store.columns.arrow import arrow_values
from fastimg.store.columns.base import decoded_row_bytes, row_bytes
from fastimg.store.opening import build_store, connect


def accepts(source: object) -> bool:
    return isinstance(source, BaseStore)


def read(store: BaseStore, options: Options) -> Source:
    return _source({store.split if options.split is None else None: store}, store.path, options)


def read_path(path: str, options: Options) -> Source:
    files, manifest = connect(path, options.credentials())
    return _source({split.name: build_store(files, split) for split in manifest.splits}, path, options)


def _source(stores: dict[str | None, BaseStore], name: str, options: Options) -> Source:
    splits, wants_files = {}, options.keep_encoded or options.pixels == "original"
    for split, store in stores.items():
        fields = [_field(store[column].spec, column) for column in store.columns]
        size = sum(row_bytes(store[column]) for column in store.columns)
        splits[split] = Split(fields, len(store), round(size * len(store)))

    def parts(wanted: Collection[str | None]) -> Iterator[Part]:
        for split in wanted:
            store, fields = stores[split], wanted_fields(splits[split].fields, options.columns)
            step = rows_per_part(sum(decoded_row_bytes(store[field.name]) for field in fields))
            for start in range(0, len(store), step):
                piece = store.select(slice(start, start + step))
                yield Part(split, partial(_read, piece, fields, start, wants_files), rows=len(piece))

    return Source(
        name, splits, parts, lambda: [[split, fingerprint(store)] for split, store in stores.items()]
    )


def _field(spec: ColumnSpec, name: str) -> Field:
    if spec.is_pixels:
        return Field(
            name, "images" if spec.starts else "image", mask=spec.kind == "mask", palette=spec.palette
        )
    is_array = spec.kind == "array" and bool(spec.item_shape)
    return Field(name, "array" if is_array else "value", spec.classes, spec.feature, objects=spec.objects)


def _read(store: BaseStore, fields: list[Field], first_row: int, wants_files: bool) -> Iterator[Rows]:
    rows = Rows({}, store.path, first_row)
    for field in fields:
        column = store[field.name]
        if column.spec.objects is not None:
            take_objects(column, np.arange(len(store)))  # refuses values that don't fit their mark
        if column.spec.kind == "arrow":
            rows.columns[field.name] = arrow_values(column, np.arange(len(store)))
        elif field.kind == "value":
            rows.columns[field.name] = arrow_column(column[:], field.name, store.path, first_row)
        elif wants_files and (originals := originals_of(store, field.name)) is not None:
            rows.columns[field.name] = list(map(_paired, column, originals))
        else:
            rows.columns[field.name] = column[:]
    yield rows


def _paired(pixels: np.ndarray | list[np.ndarray], original: Any) -> object:
    if isinstance(pixels, list):
        return list(map(_paired, pixels, original))
    return WithOriginal(pixels, original.tobytes())
