"""The one place where a store's metadata and file sizes are checked, before anything trusts them."""

import json
import math
import re
from typing import Any

import numpy as np

from fastimg.errors import StoreError
from fastimg.format.columns import BOX_FORMATS, INDEX_WIDTH, MAX_KEYPOINTS, ObjectsSpec
from fastimg.format.layout import DTYPES, ArraySpec
from fastimg.format.manifest import (
    FILE_FORMS,
    FORMAT_VERSION,
    KINDS,
    ColumnSpec,
    Decoding,
    Manifest,
    SplitSpec,
    digest_of,
    is_safe_path,
)
from fastimg.options import MODES

MAX_CHANNELS = 65535  # as in TIFF
MAX_ROOT_BYTES = 256 << 20
_MAX_ARRAY_BYTES = 1 << 60
_MAX_DIMENSIONS = 32
_MAX_JSON_DEPTH = 100
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Invalid(Exception):
    pass


def is_text(value: object) -> bool:
    """Whether it is a string with no lone surrogates. JSON allows those, but printing and Arrow don't."""
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))


def is_shallow(value: object) -> bool:
    """Whether JSON is safe for what recurses into it, such as pickling and writing it out."""
    level = [value]
    for _ in range(_MAX_JSON_DEPTH):
        containers = (
            node.values() if isinstance(node, dict) else node
            for node in level
            if isinstance(node, dict | list)
        )
        if not (level := [item for container in containers for item in container]):
            return True
    return False


def fastimg_attributes(text: bytes, location: str) -> dict[str, Any]:
    """The `fastimg` attributes of a root `zarr.json`, unchecked."""
    try:
        root = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StoreError(f"{location} is damaged: its zarr.json is cut off or not JSON ({error})") from None
    attributes = root.get("attributes") if isinstance(root, dict) else None
    body = attributes.get("fastimg") if isinstance(attributes, dict) else None
    if not isinstance(body, dict):
        raise StoreError(
            f"{location} is not a fastimg store: its zarr.json has no 'fastimg' attributes. "
            "If it is one split or column of a store, open the store's top folder."
        )
    return body


def parse_manifest(text: bytes, location: str) -> Manifest:
    body = fastimg_attributes(text, location)
    try:
        version = _get(body, "format", int)
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{location} has format version {version}, and this fastimg reads up to "
                f"{FORMAT_VERSION}. Upgrade fastimg to open it."
            )
        _require(version >= 1, f"format version {version} does not exist")
        recorded = _get(body, "digest", str)
        actual = digest_of({key: value for key, value in body.items() if key != "digest"})
        _require(recorded == actual, f"the metadata has digest {actual}, but records {recorded}")
        splits = tuple(_split(split) for split in _get(body, "splits", list))
        _require(0 < len(splits) == len({split.name for split in splits}), "splits are missing or repeated")
        manifest = Manifest(splits, _get(body, "options", dict), _get(body, "decoders", dict))
        _require(version >= manifest.version, f"format version {version} can't hold these columns")
    except (_Invalid, RecursionError) as error:
        raise StoreError(f"{location} is damaged: in its zarr.json, {error}") from None
    vars(manifest)["digest"] = recorded  # just checked; spares hashing it again
    return manifest


def check_shard(spec: ArraySpec, shard: int, content: np.ndarray, location: str) -> None:
    name, expected = f"{location}/{spec.shard_name(shard)}", spec.shard_bytes(shard)
    if len(content) != expected:
        cause = "truncated" if len(content) < expected else "damaged"
        raise StoreError(
            f"{name} is {cause}: it has {len(content):,} bytes, and should have {expected:,}. "
            "Copy or convert the store again."
        )
    index = spec.shard_index(shard)
    if content[-len(index) :].tobytes() != index:
        raise StoreError(f"{name} is damaged: its chunk index is wrong. Copy or convert the store again.")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise _Invalid(problem)


def _get(entry: Any, key: str, kind: type, *, optional: bool = False) -> Any:
    _require(isinstance(entry, dict), f"expected an object with {key!r}, found {entry!r:.60}")
    value = entry.get(key)
    if value is not None or not optional:
        _require(type(value) is kind, f"{key!r} should be {kind.__name__}, and is {value!r:.60}")
    return value


def _name(entry: object) -> str:
    name = _get(entry, "name", str)
    _require(is_text(name), f"the name {name!r:.60} is not valid text")
    return name


def _path(entry: object) -> str:
    path = _get(entry, "path", str)
    _require(is_safe_path(path), f"the path {path!r:.60} is not allowed")
    return path


def _split(entry: object) -> SplitSpec:
    name, rows = _name(entry), _get(entry, "rows", int)
    _require(0 <= rows < _MAX_ARRAY_BYTES, f"split {name!r} has {rows} rows")
    columns = tuple(_column(column, rows) for column in _get(entry, "columns", list))
    names = {column.name for column in columns}
    _require(0 < len(names) == len(columns), f"split {name!r} lacks or repeats columns")
    return SplitSpec(name, _path(entry), rows, columns)


def _column(entry: dict[str, object], rows: int, *, are_originals: bool = False) -> ColumnSpec:
    name, kind = _name(entry), _get(entry, "kind", str)
    _require(kind in KINDS, f"column {name!r} has the unknown kind {kind!r:.60}")
    _require((kind == "bytes") == are_originals, f"column {name!r} can't have the kind {kind!r} in its place")
    index, starts, encoded = (_get(entry, key, dict, optional=True) for key in ("index", "starts", "encoded"))
    classes = _get(entry, "classes", list, optional=True)
    _require(all(map(is_text, classes or ())), f"column {name!r} has bad class names")
    _require(is_shallow(entry.get("feature")), f"the feature of column {name!r} is nested too deeply")
    column = ColumnSpec(
        name=name,
        kind=kind,
        path=_path(entry),
        data=_array(_get(entry, "data", dict)),
        item_shape=tuple(_get(entry, "item_shape", list)),
        index=None if index is None else _array(index),
        starts=None if starts is None else _array(starts),
        classes=None if classes is None else tuple(classes),
        feature=entry.get("feature"),
        encoded=None if encoded is None else _column(encoded, rows, are_originals=True),
        decoding=_decoding(_get(entry, "decoding", dict, optional=True), name),
        objects=_objects(_get(entry, "objects", dict, optional=True), name),
        palette=_palette(_get(entry, "palette", list, optional=True), name),
    )
    _require(
        column.objects is None or kind == "arrow", f"column {name!r} of kind {kind!r} can't hold objects"
    )
    is_indexed = kind == "mask" and column.dtype == "uint8" and len(column.item_shape) == 2
    _require(column.palette is None or is_indexed, f"column {name!r} can't have a palette")
    _require(_arrays_agree(column, rows), f"the arrays of column {name!r} don't fit its {rows} rows or kind")
    return column


def _objects(entry: dict[str, object] | None, name: str) -> ObjectsSpec | None:
    if entry is None:
        return None
    spec = ObjectsSpec(
        image=_get(entry, "image", str),
        boxes=_get(entry, "boxes", str),
        box_format=_get(entry, "box_format", str),
        labels=_get(entry, "labels", str, optional=True),
        keypoints=_get(entry, "keypoints", str, optional=True),
        keypoint_count=_get(entry, "keypoint_count", int),
        has_visibility=_get(entry, "has_visibility", bool),
    )
    count = spec.keypoint_count
    has_count = 0 <= count <= MAX_KEYPOINTS and (spec.keypoints is None) == (count == 0)
    _require(spec.box_format in BOX_FORMATS and has_count, f"column {name!r} describes its objects wrongly")
    return spec


def _palette(entry: list[int] | None, name: str) -> tuple[int, ...] | None:
    if entry is None:
        return None
    are_bytes = all(type(value) is int and 0 <= value < 256 for value in entry)
    _require(are_bytes and len(entry) in range(3, 769, 3), f"column {name!r} has a bad palette")
    return tuple(entry)


def _decoding(entry: dict[str, object] | None, name: str) -> Decoding | None:
    if entry is None:
        return None
    decoding = Decoding(
        _get(entry, "pixels", str),
        _get(entry, "dtype", str),
        _get(entry, "mode", str, optional=True),
        _get(entry, "max_pixels", int),
        _get(entry, "total_pixels", int),
    )
    is_known = decoding.pixels in FILE_FORMS and decoding.dtype in DTYPES and decoding.mode in (None, *MODES)
    is_in_range = 0 <= decoding.max_pixels <= decoding.total_pixels < _MAX_ARRAY_BYTES
    _require(is_known and is_in_range, f"column {name!r} has the unknown decoding {entry!r:.120}")
    return decoding


def _arrays_agree(column: ColumnSpec, rows: int) -> bool:
    data, index, starts, shape = column.data, column.index, column.starts, column.item_shape
    if len(shape) > _MAX_DIMENSIONS or not all(
        n is None or (type(n) is int and 0 <= n < _MAX_ARRAY_BYTES) for n in shape
    ):
        return False
    is_pixels = column.is_pixels
    if column.decoding:
        has_index = index and index.dtype == "int64" and index.shape[1:] == (INDEX_WIDTH,)
        if not (
            is_pixels and has_index and data.dtype == "uint8" and len(data.shape) == 1 and 0 not in shape
        ):
            return False
        if None not in shape and math.prod(filter(None, shape[:2])) != column.decoding.max_pixels:
            return False
    elif index is None:
        if data.shape[1:] != shape:
            return False
    elif (
        len(data.shape) != 1
        or index.dtype != "int64"
        or index.shape[1:] != (1 + len(shape),)
        or None not in shape
    ):
        return False
    has_channels = len(shape) == 2 or (len(shape) == 3 and 2 <= (shape[2] or 0) <= MAX_CHANNELS)
    if is_pixels and (not has_channels or "complex" in column.dtype):
        return False
    if column.kind in ("arrow", "bytes") and not (index and data.dtype == "uint8" and len(shape) == 1):
        return False
    if (originals := column.encoded) and not (
        is_pixels and originals.items == column.items and (originals.starts is None) == (starts is None)
    ):
        return False
    if starts is None:
        return column.kind != "arrow" and column.items == rows
    groups = column.items if column.kind == "arrow" else rows
    return column.kind != "array" and starts.dtype == "int64" and starts.shape == (groups + 1,)


def _array(entry: object) -> ArraySpec:
    path, dtype, shape = _path(entry), _get(entry, "dtype", str), _get(entry, "shape", list)
    chunk_rows, shard_chunks = _get(entry, "chunk_rows", int), _get(entry, "shard_chunks", int)
    _require(dtype in DTYPES, f"{path} has the unknown dtype {dtype!r:.60}")
    whole_numbers = 0 < len(shape) <= _MAX_DIMENSIONS and all(type(size) is int for size in shape)
    _require(
        whole_numbers and shape[0] >= 0 and min(shape[1:], default=1) > 0, f"{path} has shape {shape!r:.60}"
    )
    _require(chunk_rows > 0 and shard_chunks > 0, f"{path} has {shard_chunks} chunks of {chunk_rows} rows")
    largest = max(shape[0], chunk_rows * shard_chunks) * math.prod(shape[1:]) * np.dtype(dtype).itemsize
    _require(largest < _MAX_ARRAY_BYTES, f"{path} is impossibly large")
    return ArraySpec(path, dtype, tuple(shape), chunk_rows, shard_chunks, _get(entry, "digest", str))
