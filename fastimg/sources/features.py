"""Hugging Face's Arrow tables and their features, read without the `datasets` library."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.format.validate import is_shallow
from fastimg.options import MODES
from fastimg.sources.files import is_url
from fastimg.sources.rows import PART_BYTES, PART_ROWS, Field, ImageFile, Rows, Unreadable, rows_per_part
from fastimg.sources.signatures import looks_like_image
from fastimg.units import listing

_LIST_FEATURES = ("Sequence", "List", "LargeList")
_MOST_LEVELS = 31  # with its rows, an array in a store has at most 32 axes; Arrow's own limit is 64
_MOST_FILLED_VALUES = 1 << 30


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def require_shallow(kind: pa.DataType, column: str) -> None:
    level = [kind]
    for _ in range(_MOST_LEVELS + 1):
        if not (level := [own.field(number).type for own in level for number in range(own.num_fields)]):
            return
    raise SourceError(f"{column} has values that are nested more than {_MOST_LEVELS} levels deep")


def plain_type(kind: pa.DataType) -> pa.DataType:
    """`kind` without dictionaries, views, extensions or field metadata, which a store doesn't keep."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_type), kind.list_size)
    if is_list(kind):
        return pa.list_(plain_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(child.name, plain_type(child.type)) for child in kind])
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return pa.string()
    if pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        return pa.binary()
    return kind


def schema_features(schema: pa.Schema) -> dict[str, Any]:
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    return features if isinstance(features, dict) else {}


def with_names(table: pa.Table, names: list[str]) -> pa.Table:
    """Arrow's own renaming drops the features."""
    features = schema_features(table.schema)
    kept = {new: features[old] for old, new in zip(table.column_names, names, strict=True) if old in features}
    return table.rename_columns(names).replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": kept}})}
    )


def fields_of(schema: pa.Schema, features: dict[str, Any], sample: Callable[[str], list[Any]]) -> list[Field]:
    """`sample` gives a column's first values, to tell images from other bytes where no feature does."""
    if len(set(schema.names)) < len(schema.names):
        raise SourceError(f"column names repeat: {listing(schema.names, 50)}")
    fields = []
    for name in schema.names:
        require_shallow(schema.field(name).type, f"column {name!r}")
        kind, feature = plain_type(schema.field(name).type), features.get(name)
        feature = feature if is_shallow(feature) else None
        item_kind = kind.value_type if is_list(kind) else kind
        item = _item_feature(feature) if is_list(kind) else feature
        item = item if isinstance(item, dict) else {}
        if item.get("_type") == "Image" or (_holds_files(item_kind, item) and _are_images(sample(name))):
            mode = item.get("mode") if item.get("mode") in MODES else None
            fields.append(Field(name, "images" if is_list(kind) else "image", mode=mode))
        elif item.get("_type") == "ClassLabel" and isinstance(item.get("names"), list):
            # JSON can spell half a character, which a store's names can't hold.
            classes = tuple(str(own).encode(errors="replace").decode() for own in item["names"])
            fields.append(Field(name, classes=classes))
        else:
            fields.append(Field(name, feature=feature))
    return fields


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
            images, paths = (
                parts[key].to_pylist() if key in parts else [None] * len(values) for key in ("bytes", "path")
            )
            rows.names = rows.names or paths
            rows.columns[field.name] = [
                image_value(path, base) if image is None else image
                for image, path in zip(images, paths, strict=True)
            ]
        else:
            rows.columns[field.name] = [image_value(value, base) for value in values.to_pylist()]
    return rows


def image_value(value: Any, base: str = "") -> Any:
    if isinstance(value, dict):
        value = value.get("path") if value.get("bytes") is None else value["bytes"]
    if isinstance(value, str | os.PathLike):
        path = os.fspath(value)
        # A row may point into a local zip, as `datasets` does, but may not send us to a server of its choosing.
        if is_url(path) and not re.fullmatch(r"zip://[^:]*::/[^:]*", path):
            return Unreadable(f"it is the URL {path}, and images are not fetched from URLs in a table")
        beside = path if is_url(path) or os.path.isabs(path) else os.path.join(base, path.replace("\\", "/"))
        return ImageFile(beside if is_url(base) or os.path.exists(beside) else path)
    return value


def part_sized(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """The same rows in tables of about one part each, however large or small the batches are."""
    held: list[pa.RecordBatch] = []
    size = count = 0
    for batch in batches:
        step = rows_per_part(batch.nbytes / max(len(batch), 1))
        for start in range(0, len(batch), step):
            held.append(batch.slice(start, step))
            size, count = size + held[-1].nbytes, count + len(held[-1])
            if size >= PART_BYTES // 2 or count >= PART_ROWS:
                yield pa.Table.from_batches(held)
                held, size, count = [], 0, 0
    if held:
        yield pa.Table.from_batches(held)


def require_same_fields(first: list[Field], other: list[Field], first_name: str, other_name: str) -> None:
    names, other_fields = [field.name for field in first], {field.name: field for field in other}
    if set(names) != set(other_fields):
        raise SourceError(
            f"{other_name} has the columns {listing(other_fields, 50)}, but {first_name} has "
            f"{listing(names, 50)}. Convert them apart, or keep the common ones with columns="
        )
    for field in first:
        if (field.kind, field.classes) != (other_fields[field.name].kind, other_fields[field.name].classes):
            raise SourceError(
                f"column {field.name!r} has another type or other class names in {other_name} "
                f"than in {first_name}, so their values can't share a split"
            )


def _item_feature(feature: Any) -> Any:
    if isinstance(feature, list) and len(feature) == 1:
        return feature[0]
    if isinstance(feature, dict) and feature.get("_type") in _LIST_FEATURES:
        return feature.get("feature")
    return None


def _holds_files(kind: pa.DataType, feature: dict[str, Any]) -> bool:
    if feature.get("_type") not in (None, "Value"):
        return False
    if pa.types.is_struct(kind):
        return set(kind.names) in ({"bytes", "path"}, {"bytes"}, {"path"})
    return pa.types.is_binary(kind)


def _are_images(values: list[Any]) -> bool:
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return any(looks_like_image(image_value(item)) for item in items)


def plain_values(values: pa.Array, feature: Any) -> pa.Array:
    while isinstance(values, pa.ExtensionArray):
        values = values.storage
    kind = plain_type(values.type)
    shape = feature.get("shape") if isinstance(feature, dict) else None
    if isinstance(shape, list | tuple) and all(type(size) is int for size in shape):  # Array2D and its kin
        # A null row takes no room in the source, and the whole shape once it is cast.
        if len(values) * math.prod(shape) > max(_MOST_FILLED_VALUES, 8 * values.nbytes):
            raise SourceError(f"a feature gives the shape {shape!r:.60}, which is far larger than its values")
        while is_list(kind):
            kind = kind.value_type
        for size in reversed(shape):
            kind = pa.list_(kind, size)
    return values if values.type.equals(kind, check_metadata=True) else values.cast(kind)
