"""Hugging Face's Arrow tables and their features, read without the `datasets` library."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.format.validate import is_shallow
from fastimg.network.filesystems import is_url
from fastimg.options import MODES
from fastimg.sources.file_types import looks_like_image
from fastimg.sources.rows import PART_BYTES, PART_ROWS, Field, ImageFile, Rows, Unreadable, rows_per_part
from fastimg.sources.text import escape_surrogates
from fastimg.store.nested import is_list
from fastimg.system.units import listing

_LIST_FEATURES = ("Sequence", "List", "LargeList")
_MAX_LEVELS = 31  # with its rows, an array in a store has at most 32 axes; Arrow's own limit is 64
_MAX_FILLED_VALUES = 1 << 30


def require_shallow(arrow_type: pa.DataType, column: str) -> None:
    level = [arrow_type]
    for _ in range(_MAX_LEVELS + 1):
        level = [parent.field(number).type for parent in level for number in range(parent.num_fields)]
        if not level:
            return
    raise SourceError(f"{column} has values that are nested more than {_MAX_LEVELS} levels deep")


def plain_type(arrow_type: pa.DataType) -> pa.DataType:
    """The type without dictionaries, views, extensions or field metadata, which a store doesn't keep."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return plain_type(arrow_type.storage_type)
    if pa.types.is_dictionary(arrow_type):
        return plain_type(arrow_type.value_type)
    if pa.types.is_fixed_size_list(arrow_type):
        return pa.list_(plain_type(arrow_type.value_type), arrow_type.list_size)
    if is_list(arrow_type):
        return pa.list_(plain_type(arrow_type.value_type))
    if pa.types.is_struct(arrow_type):
        return pa.struct([(child.name, plain_type(child.type)) for child in arrow_type])
    if pa.types.is_large_string(arrow_type) or pa.types.is_string_view(arrow_type):
        return pa.string()
    if pa.types.is_large_binary(arrow_type) or pa.types.is_binary_view(arrow_type):
        return pa.binary()
    return arrow_type


def schema_features(schema: pa.Schema) -> dict[str, Any]:
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    return features if isinstance(features, dict) else {}


def with_names(table: pa.Table, names: list[str]) -> pa.Table:
    """Renames the columns and their features. Arrow's `rename_columns` would drop the features."""
    features = schema_features(table.schema)
    kept = {new: features[old] for old, new in zip(table.column_names, names, strict=True) if old in features}
    metadata = {"huggingface": json.dumps({"info": {"features": kept}})}
    return table.rename_columns(names).replace_schema_metadata(metadata)


def fields_of(
    schema: pa.Schema, features: Mapping[str, object], sample: Callable[[str], list[object]]
) -> list[Field]:
    """`sample` gives a column's first values, to tell images from other bytes where no feature does."""
    if len(set(schema.names)) < len(schema.names):
        raise SourceError(f"column names repeat: {listing(schema.names, 50)}")
    fields = []
    for name in schema.names:
        require_shallow(schema.field(name).type, f"column {name!r}")
        arrow_type, feature = plain_type(schema.field(name).type), features.get(name)
        feature = feature if is_shallow(feature) else None
        item_type = arrow_type.value_type if is_list(arrow_type) else arrow_type
        item = _item_feature(feature) if is_list(arrow_type) else feature
        item = item if isinstance(item, dict) else {}
        is_label = item.get("_type") == "ClassLabel"
        files = _images_in(sample(name)) if _holds_files(item_type, item) else ()
        if item.get("_type") == "Image" or any(map(looks_like_image, files)):
            mode = item.get("mode") if item.get("mode") in MODES else None
            fields.append(Field(name, "images" if is_list(arrow_type) else "image", mode=mode))
        elif is_label and isinstance(item.get("names"), list) and arrow_type != pa.string():
            fields.append(Field(name, classes=class_names(item)))
        else:
            fields.append(Field(name, feature=None if is_label else feature))
    return fields


def class_names(feature: object) -> tuple[str, ...] | None:
    """The names of a `ClassLabel` feature, or of a list of them. None for any other feature."""
    item = _item_feature(feature) or feature
    if isinstance(item, dict) and item.get("_type") == "ClassLabel" and isinstance(item.get("names"), list):
        return tuple(escape_surrogates(str(name)) for name in item["names"])
    return None


def nested_features(feature: object) -> dict[str, object]:
    """The feature of each field of a struct. For a list of structs, each is wrapped in a `Sequence`."""
    if isinstance(item := _item_feature(feature), dict) and not isinstance(item.get("_type"), str):
        return {name: {"_type": "Sequence", "feature": child} for name, child in item.items()}
    return feature if isinstance(feature, dict) and not isinstance(feature.get("_type"), str) else {}


def links_files(fields: Sequence[Field], sample: Callable[[str], list[object]]) -> bool:
    """Whether the first rows have paths in place of their images."""
    cells = [cell for field in fields if field.kind != "value" for cell in sample(field.name)]
    return any(isinstance(image, ImageFile) for image in _images_in(cells))


def table_rows(table: pa.Table, fields: list[Field], origin: str, first_row: int, base: str = "") -> Rows:
    """`base` is the folder that images given by a relative path are looked for in."""
    rows = Rows({}, origin, first_row)
    for field in fields:
        values = table[field.name].combine_chunks()
        if field.kind == "value":
            rows.columns[field.name] = plain_values(values, field.feature)
        elif field.kind == "images":
            lists = values.to_pylist()
            rows.columns[field.name] = [row and [image_value(item, base) for item in row] for row in lists]
        elif pa.types.is_struct(values.type):
            parts = dict(zip(values.type.names, values.flatten(), strict=True))
            nulls = pa.nulls(len(values))
            images, paths = parts.get("bytes", nulls).to_pylist(), parts.get("path", nulls).to_pylist()
            rows.names = rows.names or paths
            rows.columns[field.name] = [
                image_value(path, base) if image is None else image
                for image, path in zip(images, paths, strict=True)
            ]
        else:
            rows.columns[field.name] = [image_value(value, base) for value in values.to_pylist()]
    return rows


def image_value(value: object, base: str = "") -> object:
    """A cell as bytes, an `ImageFile` or `Unreadable`. Anything that isn't a path or a dict stays as it is."""
    if isinstance(value, dict):
        value = value.get("path") if value.get("bytes") is None else value["bytes"]
    if isinstance(value, str | os.PathLike):
        path = os.fspath(value)
        # A row may point into a local zip, as `datasets` does, but must not make us contact a server.
        if is_url(path) and not re.fullmatch(r"zip://[^:]*::/[^:]*", path):
            return Unreadable(f"it is the URL {path}, and images are not fetched from URLs in a table")
        beside = path if is_url(path) or os.path.isabs(path) else os.path.join(base, path.replace("\\", "/"))
        return ImageFile(beside if is_url(base) or os.path.exists(beside) else path)
    return value


def part_sized(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """The same rows in tables of about one part each, however large or small the batches are."""
    pending: list[pa.RecordBatch] = []
    size = count = 0
    for batch in batches:
        step = rows_per_part(batch.nbytes / max(len(batch), 1))
        for start in range(0, len(batch), step):
            pending.append(batch.slice(start, step))
            size, count = size + pending[-1].nbytes, count + len(pending[-1])
            if size >= PART_BYTES // 2 or count >= PART_ROWS:
                yield pa.Table.from_batches(pending)
                pending, size, count = [], 0, 0
    if pending:
        yield pa.Table.from_batches(pending)


def _item_feature(feature: object) -> object:
    if isinstance(feature, list) and len(feature) == 1:
        return feature[0]
    if isinstance(feature, dict) and feature.get("_type") in _LIST_FEATURES:
        return feature.get("feature")
    return None


def _holds_files(arrow_type: pa.DataType, feature: dict[str, object]) -> bool:
    if feature.get("_type") not in (None, "Value"):
        return False
    if pa.types.is_struct(arrow_type):
        return set(arrow_type.names) in ({"bytes", "path"}, {"bytes"}, {"path"})
    return pa.types.is_binary(arrow_type)


def _images_in(cells: list[object]) -> Iterator[object]:
    return (image_value(item) for cell in cells for item in (cell if isinstance(cell, list) else [cell]))


def plain_values(values: pa.Array, feature: object) -> pa.Array:
    """The values cast to their `plain_type`, with fixed sizes where the feature gives a shape."""
    while isinstance(values, pa.ExtensionArray):
        values = values.storage
    arrow_type = plain_type(values.type)
    shape = feature.get("shape") if isinstance(feature, dict) else None
    if isinstance(shape, list | tuple) and all(type(size) is int for size in shape):  # Array2D and its kin
        # A null row takes no room in the source, and the whole shape once it is cast.
        if len(values) * math.prod(shape) > max(_MAX_FILLED_VALUES, 8 * values.nbytes):
            raise SourceError(f"a feature gives the shape {shape!r:.60}, which is far larger than its values")
        while is_list(arrow_type):
            arrow_type = arrow_type.value_type
        for size in reversed(shape):
            arrow_type = pa.list_(arrow_type, size)
    return values if values.type.equals(arrow_type, check_metadata=True) else values.cast(arrow_type)
