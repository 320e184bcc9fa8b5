"""Exports a store as Hugging Face parquet files, laid out as on the Hub."""

import json
import math
import os
from collections import Counter
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import ExifTags

from fastimg.conversion.convert import writing
from fastimg.conversion.stored_files import lossless_file
from fastimg.decoding.pillow import opened
from fastimg.errors import UsageError
from fastimg.format.columns import tensor_fields
from fastimg.format.folder import Folder
from fastimg.format.manifest import ColumnSpec
from fastimg.format.publish import Build
from fastimg.sources.huggingface.features import class_names, nested_features
from fastimg.sources.rows import rows_per_part
from fastimg.store.base_store import BaseStore, originals_of
from fastimg.store.columns.arrow import arrow_values
from fastimg.store.columns.base import Column, row_bytes
from fastimg.store.nested import is_list, is_number, numpy_dtype
from fastimg.store.opening import build_store, connect, find_split
from fastimg.system.machine import usable_cores
from fastimg.system.progress import ProgressBar, progress_bar
from fastimg.system.threads import run_in_order

_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_PIXEL_BYTES_PER_FILE = 1 << 30
_MAX_EMPTY_LISTS = 1 << 20


def export(path: str, destination: str, split: str | None = None, *, progress: bool = True) -> dict[str, int]:
    """Returns the rows of each split. Images are their originals if kept, else the stored files or PNGs."""
    files, manifest = connect(path)
    splits = manifest.splits if split is None else [find_split(manifest, split, files.location)]
    build = Build(os.path.realpath(os.path.expanduser(destination)))
    if os.path.lexists(build.destination):
        raise UsageError(f"{build.destination} already exists. Choose a new path.")
    with writing(build.destination), build.locked(wait=False):
        build.discard()
        build.begin("export")
        try:
            with (
                ThreadPoolExecutor(usable_cores()) as pool,
                progress_bar("Exporting", sum(spec.rows for spec in splits), show=progress) as bar,
            ):
                written = {
                    s.name: _write_split(build_store(files, s), build.store, s.path, pool, bar)
                    for s in splits
                }
            data_files = [{"split": name, "path": paths} for name, paths in written.items()]
            configs = {"configs": [{"config_name": "default", "data_files": data_files}]}
            card = f"---\n{yaml.safe_dump(configs, sort_keys=False)}---\n"
            build.store.write("README.md", card.encode())
            build.publish()
        except pa.ArrowNotImplementedError as error:
            raise UsageError(f"{files.location} has values that parquet can't hold: {error}") from None
        finally:
            build.discard()
    return {spec.name: spec.rows for spec in splits}


def _write_split(store: BaseStore, folder: Folder, stem: str, pool: Executor, bar: ProgressBar) -> list[str]:
    size = max(sum(row_bytes(store[name]) for name in store.columns), 1)
    group_rows = rows_per_part(size)
    file_rows = group_rows * max(1, int(_PIXEL_BYTES_PER_FILE / size / group_rows))
    starts, names = range(0, max(len(store), 1), file_rows), []
    schema = _table(store.select(slice(0))).schema
    features = {
        name: feature
        for name in store.columns
        if (feature := _feature(store[name].spec, schema.field(name).type))
    }
    schema = schema.with_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    for number, start in enumerate(starts):
        names.append(f"data/{stem}-{number:05}-of-{len(starts):05}.parquet")
        rows = range(start, min(start + file_rows, len(store)), group_rows)
        tasks = (partial(_table, store.select(slice(first, first + group_rows))) for first in rows)
        with folder.create(names[-1]) as file, pq.ParquetWriter(file, schema) as writer:
            for _, table in run_in_order(pool.submit, tasks, lambda: usable_cores() + 1):
                writer.write_table(table)
                bar.update(len(table))
    return names


def _table(store: BaseStore) -> pa.Table:
    columns, has_boxes = {}, any(store[name].spec.objects for name in store.columns)
    for name in store.columns:
        column, originals = store[name], originals_of(store, name)
        if column.spec.is_pixels:
            files = column.stored_files() if originals is None else originals
            cells = [_cell(column, files, row, has_boxes) for row in range(len(store))]
            columns[name] = pa.array(cells, pa.list_(_IMAGE) if column.spec.starts else _IMAGE)
        elif column.spec.kind == "arrow":
            columns[name] = arrow_values(column, np.arange(len(store)))
        elif column.dtype.kind == "c":
            raise UsageError(f"column {name!r} has complex numbers, which parquet can't hold")
        elif None in column.shape:
            kind = pa.from_numpy_dtype(column.dtype)
            for _ in column.spec.item_shape:
                kind = pa.list_(kind)
            columns[name] = pa.array([_nested_lists(value, name) for value in column], kind)
        else:
            columns[name] = pa.array(column[:].ravel())
            for size in reversed(column.spec.item_shape):
                columns[name] = pa.FixedSizeListArray.from_arrays(columns[name], size)
    return pa.table(columns)


def _nested_lists(value: np.ndarray, name: str) -> object:
    # An empty array takes no room in a store, whatever its other axes claim.
    if not value.size and math.prod(value.shape[: value.shape.index(0)]) > _MAX_EMPTY_LISTS:
        raise UsageError(f"column {name!r} has an empty array of shape {value.shape}, too long for parquet")
    return value.tolist()


def _cell(column: Column, files: Column | None, row: int, has_boxes: bool) -> object:
    file = None if files is None else files[row]
    if isinstance(file, list):
        return [{"bytes": item.tobytes()} for item in file]
    # With boxes or a palette, a file is exported only if it shows the stored image.
    is_as_stored = not has_boxes and column.spec.palette is None
    if file is not None and (is_as_stored or _matches_stored(file.tobytes(), column, row)):
        return {"bytes": file.tobytes()}
    if isinstance(pixels := column[row], list):
        return [{"bytes": lossless_file(image, column.spec.palette)} for image in pixels]
    return {"bytes": lossless_file(pixels, column.spec.palette)}


def _matches_stored(file: bytes, column: Column, row: int) -> bool:
    """Whether every reader sees the image that the boxes are on. An original may be larger, or turned."""
    with suppress(Exception), opened(file) as image:  # Pillow raises anything for what it can't read
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        has_size = list(image.size[::-1]) == column.find(np.array([row])).sizes[0].tolist()
        return is_upright and has_size and (column.spec.palette is None or image.mode == "P")
    return False


def _objects_feature(spec: ColumnSpec, kind: pa.DataType) -> dict[str, object]:
    """Boxes and keypoints may have changed their type, so only the other fields keep the source's features."""
    assert spec.objects is not None
    names = {name: class_names(feature) for name, feature in nested_features(spec.feature).items()}
    names[spec.objects.labels or ""] = spec.classes
    return {field.name: _feature_of(field.type, names.get(field.name)) for field in kind}


def _feature_of(kind: pa.DataType, classes: tuple[str, ...] | None) -> object:
    if pa.types.is_struct(kind):
        return {field.name: _feature_of(field.type, None) for field in kind}
    if is_list(kind):
        length = kind.list_size if pa.types.is_fixed_size_list(kind) else -1
        return {"_type": "Sequence", "feature": _feature_of(kind.value_type, classes), "length": length}
    if classes and kind == pa.int64():
        # `datasets` refuses a name that comes twice, as Open Images has some.
        repeats = Counter(classes)
        names = [name if repeats[name] == 1 else f"{name} ({label})" for label, name in enumerate(classes)]
        return {"_type": "ClassLabel", "names": names}
    return {
        "_type": "Value",
        "dtype": numpy_dtype(kind).name if is_number(kind) else str(kind),
    }


def _feature(spec: ColumnSpec, kind: pa.DataType) -> object:
    """None where `datasets` can tell from the Arrow type."""
    if spec.objects is not None and pa.types.is_struct(kind):
        return _objects_feature(spec, kind)
    if spec.is_pixels:
        item: dict[str, object] = {"_type": "Image"}
    elif spec.classes is not None:
        item = {"_type": "ClassLabel", "names": spec.classes}
    else:
        is_ours = isinstance(spec.feature, dict) and ("shape" in spec.feature or tensor_fields(spec.feature))
        return None if is_ours else spec.feature
    return {"_type": "Sequence", "feature": item} if is_list(kind) else item
