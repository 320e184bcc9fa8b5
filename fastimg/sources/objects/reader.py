"""Python objects: a dict of columns, arrays, an indexable dataset, or any iterable of rows."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageFile

from fastimg.errors import SourceError
from fastimg.options import BOX_FORMATS, Options
from fastimg.sources.annotations.columns import LABEL_NAMES, plain_name
from fastimg.sources.files import reading
from fastimg.sources.huggingface.features import (
    fields_of,
    links_files,
    part_sized,
    schema_features,
    table_rows,
)
from fastimg.sources.identity import part_digest
from fastimg.sources.linked import cut_by_file_size
from fastimg.sources.objects.lazy_arrays import LazyColumn, is_lazy_array
from fastimg.sources.objects.values import as_numpy, field_for, is_tensor, python_rows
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
from fastimg.sources.sampling import spread_rows
from fastimg.units import listing

_TRANSFORMS = ("transform", "target_transform", "transforms", "batch_transform")
_REREAD_ROWS = 32  # a step that changes one image in five is missed once in 1,000 times


def accepts(source: object) -> bool:
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return not isinstance(source, bytes | bytearray) and (
        indexable or isinstance(source, Iterable) or is_lazy_array(source)
    )


def read(source: Any, options: Options) -> Source:
    name = f"the {type(source).__name__}"
    if hasattr(source, "columns") and hasattr(source, "to_dict") and not isinstance(source, pa.Table):
        source = {column: source[column].to_list() for column in source.columns}  # pandas, polars
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _arrow_table(pa.table(source), name, options)
    if _is_array(source):
        source = (source,)
    if (
        isinstance(source, tuple)
        and source
        and all(isinstance(column, list) or _is_array(column) for column in source)
    ):
        first_values = [next(iter(column[:1]), None) for column in source]
        columns = dict(zip(_positional_names(first_values), source, strict=True))
        return columns_source(columns, name, options).reporting(_extra_items(columns))
    if isinstance(source, Mapping):
        return columns_source(source, name, options)
    if hasattr(source, "batch_size") and hasattr(source, "dataset"):
        raise SourceError(
            f"{name} yields batches, which would be stored as rows. Convert its .dataset instead."
        )
    refuse_transforms(source)
    if _is_plain_image_folder(source):
        paths, labels = zip(*source.samples, strict=True)
        fields = [torchvision_field(options), _with_classes(Field("label"), source)]
        return columns_source({"image": list(paths), "label": list(labels)}, name, options, fields)
    return _rows_source(source, name, options)


def torchvision_field(options: Options) -> Field:
    """Files that are decoded as torchvision's datasets do it, unless `mode=` or `masks=` asks for something else."""
    is_plain = options.mode in (None, "RGB") and "image" not in options.masks
    return Field(
        "image",
        "image",
        mode="RGB",
        exif=False,
        as_torchvision=is_plain,
        allows_truncated=is_plain and bool(ImageFile.LOAD_TRUNCATED_IMAGES),
    )


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value) or is_lazy_array(value)


def _extra_items(columns: Iterable[str]) -> list[str]:
    extra = [name for name in columns if str(name).startswith("column_")]
    return (
        [f"each row has more than an image and a label, which is kept as {listing(extra)}"] if extra else []
    )


def columns_source(
    given: Mapping[str, object], name: str, options: Options, fields: list[Field] | None = None
) -> Source:
    columns = {column: _sliceable(column, values) for column, values in given.items()}
    lengths = {column: len(values) for column, values in columns.items()}
    if len(set(lengths.values())) != 1:
        raise SourceError(f"the columns of {name} must have one length, and have {lengths or 'none'}")
    count = max(lengths.values())
    fields = fields or [
        Field(column) if isinstance(values, pa.Array | pa.ChunkedArray) else field_for(column, values)
        for column, values in columns.items()
    ]
    step = rows_per_part(
        sum(approximate_bytes(value) for values in columns.values() for value in values[:16])
        / max(min(count, 16), 1)
    )

    # With boxes=, several lines may make one row, so the sample is taken later.
    chosen, wanted = (
        spread_rows(count, None if options.boxes else options.limit),
        wanted_fields(fields, options.columns),
    )

    def parts(_: Collection[str | None]) -> Iterator[Part]:
        for start in range(0, len(chosen), step):
            rows = chosen[start : start + step]
            with reading(name):
                taken = {field.name: _taken(columns[field.name], rows) for field in wanted}
            yield Part.holding(None, replace(python_rows(taken, wanted, name, int(rows[0])), numbers=rows))

    return Source(name, {None: _split(fields, count, len(chosen))}, parts)


def _split(fields: list[Field], count: int, taken: int) -> Split:
    return Split(fields, count) if taken == count else Split(fields, count).sampled(taken)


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


def _arrow_table(table: pa.Table, name: str, options: Options) -> Source:
    def sample(column: str) -> list[object]:
        return table[column][:32].to_pylist()

    fields = fields_of(table.schema, schema_features(table.schema), sample)

    def parts(_: Collection[str | None]) -> Iterator[Part]:
        first_row = 0
        for piece in part_sized(table.to_batches()):
            yield Part.holding(
                None, table_rows(piece, wanted_fields(fields, options.columns), name, first_row)
            )
            first_row += len(piece)

    source = Source(name, {None: Split(fields, len(table), table.nbytes)}, parts)
    return cut_by_file_size(source) if links_files(fields, sample) else source


def _rows_source(source: Any, name: str, options: Options) -> Source:
    """For an indexable dataset or an iterable. One thread reads it, as it may hold an open file or connection."""
    count: int | None = None
    items: Callable[[], Iterator[object]] = lambda: iter(source)  # noqa: E731
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)
    if hasattr(source, "__getitem__") and hasattr(source, "__len__") and not is_stream:
        numbers = spread_rows(count := len(source), options.limit)
        items = lambda: map(source.__getitem__, map(int, numbers))  # noqa: E731
    blocks = _blocks(items(), name)
    first = next(blocks, None)
    if first is None:
        raise SourceError(f"{name} has no rows")
    fields = [field_for(column, (row.get(column) for row in first)) for column in first[0]]
    features = getattr(source, "features", None)
    for index, field in enumerate(fields):
        named = (
            features.get(field.name)
            if isinstance(features, Mapping)
            else source
            if field.name == "label"
            else None
        )
        if field.kind == "value" and all(isinstance(row.get(field.name), int | np.integer) for row in first):
            fields[index] = _with_classes(field, named)
    is_fixed = count is None or type(source) in (list, tuple)
    varies = None if is_fixed else _randomness_warning(source, numbers, first, fields, name)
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
            rows = python_rows(columns, wanted, name, start)
            yield Part.holding(
                None, rows if count is None else replace(rows, numbers=numbers[start:][: len(block)])
            )
            start += len(block)

    split = Split(fields, None) if count is None else _split(fields, count, len(numbers))
    opened = Source(
        name, {None: split}, parts, repeatable=count is not None, varies=varies, notes=_extra_items(first[0])
    )
    return opened if options.boxes else _with_stated_boxes(opened, first[0])


def _with_stated_boxes(source: Source, row: Mapping[str, Any]) -> Source:
    """torchvision's `BoundingBoxes` state their own format, so in a dict with labels they need no `boxes=`."""
    cells = {
        f"{name}.{key}": cell
        for name, own in row.items()
        if isinstance(own, dict)
        for key, cell in own.items()
    }
    formats = {
        path: cell.format.name.lower()
        for path, cell in cells.items()
        if type(cell).__name__ == "BoundingBoxes"
    }
    has_labels = any(plain_name(path.rpartition(".")[2]) in LABEL_NAMES for path in cells)
    if has_labels and len(formats) == 1 and set(formats.values()) <= set(BOX_FORMATS):
        return replace(source, boxes=formats.popitem())
    kinds = {type(cell).__name__ for cell in (*row.values(), *cells.values())} & {
        "BoundingBoxes",
        "KeyPoints",
    }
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
                both = (
                    python_rows({field.name: [row[field.name]]}, [field], name, number)
                    for row in (first[index], again)
                )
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


def snapshot(value: Any) -> Any:
    """A copy, since a generator may reuse its buffer, or close the file behind a lazy image."""
    if isinstance(value, np.ndarray | Image.Image | list | dict):
        if isinstance(value, list) and value and not isinstance(value[0], int | float | str):
            return list(map(snapshot, value))
        return (
            {key: snapshot(item) for key, item in value.items()} if isinstance(value, dict) else value.copy()
        )
    return value.clone() if is_tensor(value) else value


def _positional_names(values: Any) -> list[str]:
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


def _inner_datasets(dataset: object) -> list[object]:
    """The dataset, and all that it wraps, as `Subset` and `ConcatDataset` do."""
    attributes = getattr(dataset, "__dict__", {})
    inner = [attributes[key] for key in ("dataset", "_dataset") if key in attributes] or attributes.get(
        "datasets", []
    )
    return [
        dataset,
        *(
            descendant
            for child in inner
            if isinstance(inner, list | tuple)
            for descendant in _inner_datasets(child)
        ),
    ]


def refuse_transforms(source: object) -> None:
    for dataset in _inner_datasets(source):
        for attribute in _TRANSFORMS:
            if callable(getattr(dataset, "__dict__", {}).get(attribute)):
                raise SourceError(
                    f"the {type(dataset).__name__} has a {attribute} attached, and converting would store one "
                    "random draw of it for good. Make the dataset without it, and pass it to FastImageDataset instead."
                )


def _with_classes(field: Field, owner: object) -> Field:
    datasets = _inner_datasets(owner)
    class_lists = {
        tuple(map(str, names))
        for dataset in datasets
        for key in ("classes", "names")
        if isinstance(names := getattr(dataset, key, None), list | tuple)
    }
    return replace(field, classes=class_lists.pop()) if len(class_lists) == 1 else field


def _is_plain_image_folder(source: Any) -> bool:
    """Whether it is torchvision's unmodified `ImageFolder`, whose files the workers can read for themselves."""
    is_torchvisions = (type(source).__module__, type(source).__name__) == (
        "torchvision.datasets.folder",
        "ImageFolder",
    )
    return (
        is_torchvisions
        and getattr(source.loader, "__module__", "") == "torchvision.datasets.folder"
        and bool(source.samples)
    )
