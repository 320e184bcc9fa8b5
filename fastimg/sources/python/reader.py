"""Python objects: a dict of columns, arrays, an indexable dataset, or any iterable of rows."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageFile

from fastimg.errors import SourceError
from fastimg.options import BOX_FORMATS, Options
from fastimg.sources.annotations.box_columns import OBJECT_LABEL_NAMES, normalised_name
from fastimg.sources.combining import sampled_split, spread_rows
from fastimg.sources.files import reading
from fastimg.sources.huggingface.dataset import read_table
from fastimg.sources.identity import part_digest
from fastimg.sources.python.values import (
    LazyColumn,
    as_numpy,
    field_for,
    is_lazy_array,
    is_tensor,
    python_rows,
)
from fastimg.sources.rows import PART_BYTES, PART_ROWS, Field, Part, Source, rows_per_part, wanted_fields
from fastimg.system.units import listing

_TRANSFORMS = ("transform", "target_transform", "transforms", "batch_transform")
_REREAD_ROWS = 32  # a step that changes one image in five is missed once in 1,000 times


def accepts(source: object) -> bool:
    has_rows = _is_indexable(source) or isinstance(source, Iterable) or is_lazy_array(source)
    return has_rows and not isinstance(source, bytes | bytearray)


def _is_indexable(source: object) -> bool:
    return hasattr(source, "__getitem__") and hasattr(source, "__len__")


def read(source: Any, options: Options) -> Source:
    name = f"the {type(source).__name__}"
    if hasattr(source, "columns") and hasattr(source, "to_dict") and not isinstance(source, pa.Table):
        source = {column: _as_list(source[column]) for column in source.columns}  # pandas, polars
    if isinstance(source, pa.Table | pa.RecordBatch):
        return read_table(pa.table(source), name, options)
    if _is_array(source):
        source = (source,)
    is_tuple = isinstance(source, tuple) and source
    if is_tuple and all(isinstance(column, list) or _is_array(column) for column in source):
        first_values = [next(iter(column[:1]), None) for column in source]
        columns = dict(zip(_positional_names(first_values), source, strict=True))
        return columns_source(columns, name, options).reporting(_extra_items(columns))
    if isinstance(source, Mapping):
        return columns_source(source, name, options)
    if hasattr(source, "batch_size") and hasattr(source, "dataset"):
        advice = "Convert its .dataset instead."
        raise SourceError(f"{name} yields batches, which would be stored as rows. {advice}")
    refuse_transforms(source)
    if _is_plain_image_folder(source):
        paths, labels = zip(*source.samples, strict=True)
        fields = [torchvision_field(options), _with_classes(Field("label"), source)]
        return columns_source({"image": list(paths), "label": list(labels)}, name, options, fields)
    return _rows_source(source, name, options)


def _as_list(column: Any) -> list[object]:
    """A data frame's column as a list, with None where pandas has NaN or NA for a missing text."""
    if hasattr(column, "notna") and (not isinstance(column.dtype, np.dtype) or column.dtype.kind == "O"):
        column = column.astype(object).where(column.notna(), None)
    return list(column.to_list())


def torchvision_field(options: Options) -> Field:
    """An image column that is decoded as torchvision's datasets do, unless `mode=` or `masks=` asks otherwise."""
    is_plain = options.mode in (None, "RGB") and "image" not in options.masks
    image = Field("image", "image", mode="RGB", exif=False, as_torchvision=is_plain)
    return replace(image, allows_truncated=is_plain and bool(ImageFile.LOAD_TRUNCATED_IMAGES))


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value) or is_lazy_array(value)


def _extra_items(columns: Iterable[str]) -> list[str]:
    extra = [name for name in columns if str(name).startswith("column_")]
    note = f"each row has more than an image and a label, which is kept as {listing(extra)}"
    return [note] if extra else []


def columns_source(
    given: Mapping[str, object], name: str, options: Options, fields: list[Field] | None = None
) -> Source:
    """A source for a mapping of equally long columns. `fields` replaces the inferred column types."""
    columns = {column: _sliceable(column, values) for column, values in given.items()}
    lengths = {column: len(values) for column, values in columns.items()}
    if len(set(lengths.values())) != 1:
        raise SourceError(f"the columns of {name} must have one length, and have {lengths or 'none'}")
    count = max(lengths.values())
    fields = fields or [
        Field(column) if isinstance(values, pa.Array | pa.ChunkedArray) else field_for(column, values)
        for column, values in columns.items()
    ]
    first_bytes = sum(approximate_bytes(value) for values in columns.values() for value in values[:16])
    step = rows_per_part(first_bytes / max(min(count, 16), 1))
    # With boxes=, several lines may make one row, so the sample is taken later.
    chosen = spread_rows(count, None if options.boxes else options.limit)
    wanted = wanted_fields(fields, options.columns)

    def parts(_: Collection[str | None]) -> Iterator[Part]:
        for start in range(0, len(chosen), step):
            rows = chosen[start : start + step]
            with reading(name):
                taken = {field.name: _taken(columns[field.name], rows) for field in wanted}
            yield Part.holding(None, replace(python_rows(taken, wanted, name, int(rows[0])), numbers=rows))

    return Source(name, {None: sampled_split(fields, count, len(chosen))}, parts)


def _taken(values: Any, rows: np.ndarray) -> Any:
    if rows[-1] - rows[0] + 1 == len(rows):
        return values[int(rows[0]) : int(rows[-1]) + 1]
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.take(rows)
    pieces = [values[row : row + 1] for row in rows.tolist()]
    return np.concatenate(pieces) if isinstance(pieces[0], np.ndarray) else [piece[0] for piece in pieces]


def _sliceable(column: str, values: Any) -> Any:
    if is_lazy_array(values) and values.shape:
        return LazyColumn(values)
    if is_lazy_array(values) or isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise SourceError(f"column {column!r} must be a list or an array of values, not {values!r:.80}")
    if isinstance(values, list | tuple | range | np.ndarray | pa.Array | pa.ChunkedArray):
        return values
    return as_numpy(values) if is_tensor(values) else list(values)


def _rows_source(source: Any, name: str, options: Options) -> Source:
    """For an indexable dataset or an iterable. One thread reads it, as it may hold an open file or connection."""
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)
    count = len(source) if _is_indexable(source) and not is_stream else None
    numbers = spread_rows(count or 0, options.limit)

    def read_blocks() -> Iterator[list[dict[str, object]]]:
        return _blocks(iter(source) if count is None else map(source.__getitem__, map(int, numbers)), name)

    blocks = read_blocks()
    if (first := next(blocks, None)) is None:
        raise SourceError(f"{name} has no rows")
    fields = [field_for(column, (row.get(column) for row in first)) for column in first[0]]
    features = getattr(source, "features", None)
    for index, field in enumerate(fields):
        if field.kind == "value" and all(isinstance(row.get(field.name), int | np.integer) for row in first):
            if isinstance(features, Mapping):
                fields[index] = _with_classes(field, features.get(field.name))
            elif field.name == "label":
                fields[index] = _with_classes(field, source)
    is_fixed = count is None or type(source) in (list, tuple)
    varies = None if is_fixed else _randomness_warning(source, numbers, first, fields, name)
    unread = [itertools.chain([first], blocks)]

    def parts(_: Collection[str | None]) -> Iterator[Part]:
        start, wanted = 0, wanted_fields(fields, options.columns)
        for block in unread.pop() if unread else read_blocks():
            for number, row in enumerate(block, start):
                if len(row) != len(fields) or any(field.name not in row for field in fields):
                    raise SourceError(
                        f"{name}, row {number}: it has the columns {listing(row)}, "
                        f"and row 0 has {listing(field.name for field in fields)}"
                    )
            columns = {field.name: [row[field.name] for row in block] for field in wanted}
            rows = python_rows(columns, wanted, name, start)
            rows.numbers = None if count is None else numbers[start : start + len(block)]
            yield Part.holding(None, rows)
            start += len(block)

    split = sampled_split(fields, count, len(numbers))
    opened = Source(name, {None: split}, parts, repeatable=count is not None, varies=varies)
    opened = opened.reporting(_extra_items(first[0]))
    return opened if options.boxes else _with_stated_boxes(opened, first[0])


def _with_stated_boxes(source: Source, row: Mapping[str, Any]) -> Source:
    """torchvision's `BoundingBoxes` state their own format, so in a dict with labels they need no `boxes=`."""
    dicts = {name: value for name, value in row.items() if isinstance(value, dict)}
    cells = {f"{name}.{key}": cell for name, values in dicts.items() for key, cell in values.items()}
    boxes = [path for path, cell in cells.items() if type(cell).__name__ == "BoundingBoxes"]
    formats = {path: cells[path].format.name.lower() for path in boxes}
    has_labels = any(normalised_name(path.rpartition(".")[2]) in OBJECT_LABEL_NAMES for path in cells)
    if has_labels and len(formats) == 1 and set(formats.values()) <= set(BOX_FORMATS):
        return replace(source, boxes=formats.popitem())
    types = {type(cell).__name__ for cell in (*row.values(), *cells.values())}
    kinds = types & {"BoundingBoxes", "KeyPoints"}
    advice = "are stored as plain numbers, which transforms won't move with the image. boxes= and box_format= mark them"
    return source.reporting(warnings=[f"{kind} {advice}" for kind in sorted(kinds)])


def _randomness_warning(
    source: Any, numbers: np.ndarray, first: list[dict[str, object]], fields: list[Field], name: str
) -> str | None:
    """Reads some of the first rows again, and returns a message if their pixels come out differently."""
    for index in np.resize(spread_rows(len(first), _REREAD_ROWS), _REREAD_ROWS).tolist():
        number = int(numbers[index])
        ((again,),) = _blocks(map(source.__getitem__, [number]), f"{name}, at row {number}")
        for field in fields:
            if field.kind != "value" and field.name in again and field.name in first[index]:
                cells = first[index][field.name], again[field.name]
                both = (python_rows({field.name: [cell]}, [field], name, number) for cell in cells)
                if len({part_digest(None, [rows]) for rows in both}) > 1:
                    return (
                        f"{name} gave another {field.name!r} when row {number} was read again, so it draws at random, "
                        "and a store would keep one draw for good. Make it without its random steps, and pass those "
                        "to FastImageDataset as transform="
                    )
    return None


def _blocks(items: Iterator[object], name: str) -> Iterator[list[dict[str, object]]]:
    """Groups the items into lists of about one part, each item as a dict of copied values."""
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


def snapshot(value: Any) -> object:
    """A copy, since a generator may reuse its buffer, or close the file behind a lazy image."""
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int | float | str):
        return list(map(snapshot, value))
    if isinstance(value, np.ndarray | Image.Image | list):
        return value.copy()
    return value.clone() if is_tensor(value) else value


def _positional_names(values: Sequence[Any]) -> list[str]:
    """Column names for a tuple: `image`, then `mask` or `label`, then `column_2` and so on."""
    second = as_numpy(values[1]) if len(values) > 1 else None
    is_mask = isinstance(second, Image.Image)
    if isinstance(second, np.ndarray) and second.dtype.kind in "biu" and second.ndim > 1:
        first = values[0].size[::-1] if isinstance(values[0], Image.Image) else np.shape(values[0])
        is_mask = second.squeeze().shape in (first[:2], first[-2:])
    names = ["image", "mask" if is_mask else "label"]
    return [*names, *(f"column_{index}" for index in range(2, len(values)))][: len(values)]


def approximate_bytes(value: object) -> int:
    if isinstance(value, Image.Image):
        return value.width * value.height * len(value.mode)
    if isinstance(value, list | dict):
        return sum(map(approximate_bytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return max(len(value), 32768 * value.lower().endswith((".jpg", ".jpeg", ".png", ".webp")))
    return len(value) if isinstance(value, bytes) else int(getattr(value, "nbytes", 8))


def inner_datasets(dataset: object) -> list[object]:
    """The dataset, and all that it wraps, as `Subset` and `ConcatDataset` do."""
    attributes = getattr(dataset, "__dict__", {})
    inner = [attributes[key] for key in ("dataset", "_dataset") if key in attributes]
    if not inner and isinstance(attributes.get("datasets"), list | tuple):
        inner = attributes["datasets"]
    return [dataset, *(descendant for child in inner for descendant in inner_datasets(child))]


def refuse_transforms(source: object) -> None:
    for dataset in inner_datasets(source):
        for attribute in _TRANSFORMS:
            if callable(getattr(dataset, "__dict__", {}).get(attribute)):
                raise SourceError(
                    f"the {type(dataset).__name__} has a {attribute} attached, and converting would store one "
                    "random draw of it for good. Make the dataset without it, and pass it to FastImageDataset instead."
                )


def _with_classes(field: Field, owner: object) -> Field:
    datasets = inner_datasets(owner)
    found = (getattr(dataset, key, None) for dataset in datasets for key in ("classes", "names"))
    class_lists = {tuple(map(str, names)) for names in found if isinstance(names, list | tuple)}
    return replace(field, classes=class_lists.pop()) if len(class_lists) == 1 else field


def _is_plain_image_folder(source: Any) -> bool:
    """Whether it is torchvision's unmodified `ImageFolder`, whose files the workers can read for themselves."""
    module = "torchvision.datasets.folder"
    is_torchvisions = type(source).__module__ == module and type(source).__name__ == "ImageFolder"
    return is_torchvisions and getattr(source.loader, "__module__", "") == module and bool(source.samples)
