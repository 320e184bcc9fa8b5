"""Python objects: a dict of columns, arrays, an indexable dataset, or any iterable of rows."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from fastimg.errors import SourceError
from fastimg.options import Options
from fastimg.sources.features import fields_of, part_sized, schema_features, table_rows
from fastimg.sources.files import reading
from fastimg.sources.rows import (
    PART_BYTES,
    PART_ROWS,
    Field,
    Part,
    Source,
    Split,
    rows_per_part,
    wanted_fields,
)
from fastimg.sources.values import as_numpy, field_for, is_tensor, python_rows
from fastimg.units import listing

_TRANSFORMS = ("transform", "target_transform", "transforms", "batch_transform")


def accepts(source: Any) -> bool:
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return not isinstance(source, bytes | bytearray) and (indexable or isinstance(source, Iterable))


def read(source: Any, options: Options) -> Source:
    name = f"the {type(source).__name__}"
    if hasattr(source, "columns") and hasattr(source, "to_dict") and not isinstance(source, pa.Table):
        source = {column: source[column].to_list() for column in source.columns}  # pandas, polars
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _arrow_table(pa.table(source), name, options)
    if isinstance(source, np.ndarray) or is_tensor(source):
        source = (source,)
    if (
        isinstance(source, tuple)
        and source
        and all(isinstance(one, np.ndarray | list) or is_tensor(one) for one in source)
    ):
        source = dict(
            zip(_positional_names([own[0] if len(own) else None for own in source]), source, strict=True)
        )
    if isinstance(source, Mapping):
        return columns_source(source, name, options)
    if hasattr(source, "batch_size") and hasattr(source, "dataset"):
        raise SourceError(
            f"{name} yields batches, which would be stored as rows. Convert its .dataset instead."
        )
    _refuse_transforms(source)
    if _is_plain_image_folder(source):
        paths, labels = zip(*source.samples, strict=True)
        folder = columns_source({"image": list(paths), "label": list(labels)}, name, options)
        image, label = folder.splits[None].fields
        folder.splits[None].fields[:] = [
            Field(image.name, "image", mode="RGB", exif=False),
            _with_classes(label, source),
        ]
        return folder
    return _rows_source(source, name, options)


def columns_source(given: Mapping[str, Any], name: str, options: Options) -> Source:
    columns = {column: _sliceable(column, values) for column, values in given.items()}
    lengths = {column: len(values) for column, values in columns.items()}
    if len(set(lengths.values())) != 1:
        raise SourceError(f"the columns of {name} must have one length, and have {lengths or 'none'}")
    count = max(lengths.values())
    fields = [
        Field(column) if isinstance(values, pa.Array | pa.ChunkedArray) else field_for(column, values)
        for column, values in columns.items()
    ]
    step = rows_per_part(
        sum(approximate_bytes(value) for values in columns.values() for value in values[:16])
        / max(min(count, 16), 1)
    )

    def parts(_: Collection[str | None]) -> Iterator[Part]:
        for start in range(0, count, step):
            some = {column: values[start : start + step] for column, values in columns.items()}
            yield Part.holding(None, python_rows(some, wanted_fields(fields, options.columns), name, start))

    return Source(name, {None: Split(fields, count)}, parts)


def _sliceable(column: str, values: Any) -> Any:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise SourceError(f"column {column!r} must be a list or an array of values, not {values!r:.80}")
    if isinstance(values, list | tuple | range | np.ndarray | pa.Array | pa.ChunkedArray):
        return values
    return as_numpy(values) if is_tensor(values) else list(values)


def _arrow_table(table: pa.Table, name: str, options: Options) -> Source:
    fields = fields_of(
        table.schema, schema_features(table.schema), lambda column: table[column][:32].to_pylist()
    )

    def parts(_: Collection[str | None]) -> Iterator[Part]:
        first_row = 0
        for piece in part_sized(table.to_batches()):
            yield Part.holding(
                None, table_rows(piece, wanted_fields(fields, options.columns), name, first_row)
            )
            first_row += len(piece)

    return Source(name, {None: Split(fields, len(table), table.nbytes)}, parts)


def _rows_source(source: Any, name: str, options: Options) -> Source:
    """The object is used from one thread only, as it may hold an open archive or connection."""
    count: int | None = None
    items: Callable[[], Iterator[Any]] = lambda: iter(source)  # noqa: E731
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)
    if hasattr(source, "__getitem__") and hasattr(source, "__len__") and not is_stream:
        count = len(source)
        items = lambda: map(source.__getitem__, range(len(source)))  # noqa: E731
    blocks = _blocks(items(), name)
    first = next(blocks, None)
    if first is None:
        raise SourceError(f"{name} has no rows")
    fields = [field_for(column, (row.get(column) for row in first)) for column in first[0]]
    features = getattr(source, "features", None)
    for place, field in enumerate(fields):
        named = (
            features.get(field.name)
            if isinstance(features, Mapping)
            else source
            if field.name == "label"
            else None
        )
        if field.kind == "value" and all(isinstance(row.get(field.name), int | np.integer) for row in first):
            fields[place] = _with_classes(field, named)
    cells = [
        own for value in first[0].values() for own in (value.values() if isinstance(value, dict) else [value])
    ]
    kinds = {type(cell).__name__ for cell in cells} & {"BoundingBoxes", "KeyPoints"}
    warnings = [
        f"{kind} are stored as plain numbers, which transforms won't move with the image"
        for kind in sorted(kinds)
    ]
    unread = [itertools.chain([first], blocks)]

    def parts(_: Collection[str | None]) -> Iterator[Part]:
        start, wanted = 0, wanted_fields(fields, options.columns)
        for block in unread.pop() if unread else _blocks(items(), name):
            for number, row in enumerate(block, start):
                if len(row) != len(fields) or any(field.name not in row for field in fields):
                    raise SourceError(
                        f"{name}, row {number}: it has the columns {listing(row)}, "
                        f"and row 0 has {listing(field.name for field in fields)}"
                    )
            columns = {field.name: [row[field.name] for row in block] for field in wanted}
            yield Part.holding(None, python_rows(columns, wanted, name, start))
            start += len(block)

    return Source(name, {None: Split(fields, count)}, parts, repeatable=count is not None, warnings=warnings)


def _blocks(items: Iterator[Any], name: str) -> Iterator[list[dict[str, Any]]]:
    block, size, end = [], 0, object()
    for number in itertools.count():
        with reading(f"row {number} of {name}"):
            if (item := next(items, end)) is end:
                break
            if not isinstance(item, Mapping):
                values = item if isinstance(item, tuple | list) else (item,)
                names = getattr(item, "_fields", None) or _positional_names(values)
                item = dict(zip(names, values, strict=True))
            block.append({column: snapshot(value) for column, value in item.items()})
        size += sum(map(approximate_bytes, block[-1].values()))
        if len(block) == PART_ROWS or size >= PART_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


def snapshot(value: Any) -> Any:
    """A generator may fill one buffer again and again, or close the file behind a lazy image."""
    if isinstance(value, np.ndarray | Image.Image | list | dict):
        if isinstance(value, list) and value and not isinstance(value[0], int | float | str):
            return list(map(snapshot, value))
        return {key: snapshot(own) for key, own in value.items()} if isinstance(value, dict) else value.copy()
    return value.clone() if is_tensor(value) else value


def _positional_names(values: Any) -> list[str]:
    second = as_numpy(values[1]) if len(values) > 1 else None
    is_mask = isinstance(second, Image.Image)
    if isinstance(second, np.ndarray) and second.dtype.kind in "biu" and second.ndim > 1:
        first = values[0].size[::-1] if isinstance(values[0], Image.Image) else np.shape(values[0])
        is_mask = second.squeeze().shape in (first[:2], first[-2:])
    names = ["image", "mask" if is_mask else "label"]
    return [*names, *(f"column_{place}" for place in range(2, len(values)))][: len(values)]


def approximate_bytes(value: Any) -> int:
    if isinstance(value, Image.Image):
        return value.width * value.height * len(value.mode)
    if isinstance(value, list | dict):
        return sum(map(approximate_bytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return max(len(value), 32768 * value.lower().endswith((".jpg", ".jpeg", ".png", ".webp")))
    return len(value) if isinstance(value, bytes) else int(getattr(value, "nbytes", 8))


def _inner_datasets(dataset: Any) -> list[Any]:
    own = getattr(dataset, "__dict__", {})
    inner = [own["dataset"]] if "dataset" in own else own.get("datasets", [])
    return [
        dataset,
        *(one for some in inner if isinstance(inner, list | tuple) for one in _inner_datasets(some)),
    ]


def _refuse_transforms(source: Any) -> None:
    for dataset in _inner_datasets(source):
        for attribute in _TRANSFORMS:
            if callable(getattr(dataset, "__dict__", {}).get(attribute)):
                raise SourceError(
                    f"the {type(dataset).__name__} has a {attribute} attached, and converting would store one "
                    "random draw of it for good. Make the dataset without it, and pass it to FastImageDataset instead."
                )


def _with_classes(field: Field, owner: Any) -> Field:
    datasets = _inner_datasets(owner)
    found = {
        tuple(map(str, names))
        for one in datasets
        for key in ("classes", "names")
        if isinstance(names := getattr(one, key, None), list | tuple)
    }
    return replace(field, classes=found.pop()) if len(found) == 1 else field


def _is_plain_image_folder(source: Any) -> bool:
    """torchvision's `ImageFolder` as it comes, whose files can be read on all cores and needn't be hashed."""
    is_theirs = (type(source).__module__, type(source).__name__) == (
        "torchvision.datasets.folder",
        "ImageFolder",
    )
    return (
        is_theirs
        and getattr(source.loader, "__module__", "") == "torchvision.datasets.folder"
        and bool(source.samples)
    )
