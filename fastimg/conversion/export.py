"""From a store back to Hugging Face parquet, laid out as on the Hub."""

import io
import json
import math
import os
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image

from fastimg.conversion.convert import writing
from fastimg.conversion.running import run_in_order
from fastimg.errors import UsageError
from fastimg.format.folder import Folder
from fastimg.format.manifest import PIXEL_KINDS
from fastimg.format.publish import Build
from fastimg.progress import progress_bar
from fastimg.sources.features import is_list
from fastimg.sources.rows import rows_per_part
from fastimg.store.arrow_column import arrow_values
from fastimg.store.columns import row_bytes
from fastimg.store.opening import build_store, connect, find_split
from fastimg.store.store import Store, originals_of
from fastimg.units import usable_cores

_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_PIXEL_BYTES_PER_FILE = 1 << 30
_MOST_EMPTY_LISTS = 1 << 20


def export(path: str, destination: str, split: str | None = None, *, progress: bool = True) -> dict[str, int]:
    """Returns the rows of each split. Images are their originals where those were kept, and else PNGs."""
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


def _write_split(store: Store, folder: Folder, stem: str, pool: Executor, bar: Any) -> list[str]:
    size = max(sum(row_bytes(store[name]) for name in store.columns), 1)
    group_rows = rows_per_part(size)
    file_rows = group_rows * max(1, int(_PIXEL_BYTES_PER_FILE / size / group_rows))
    starts, names = range(0, max(len(store), 1), file_rows), []
    schema = _table(store.select(slice(0))).schema
    features = {
        name: own for name in store.columns if (own := _feature(store[name].spec, schema.field(name).type))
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


def _table(store: Store) -> pa.Table:
    columns = {}
    for name in store.columns:
        column, originals = store[name], originals_of(store, name)
        if column.spec.kind in PIXEL_KINDS:
            cells = [
                _image(value, originals is not None) for value in (column if originals is None else originals)
            ]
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


def _nested_lists(value: np.ndarray, name: str) -> Any:
    # An empty array takes no room in a store, whatever its other axes claim.
    if not value.size and math.prod(value.shape[: value.shape.index(0)]) > _MOST_EMPTY_LISTS:
        raise UsageError(f"column {name!r} has an empty array of shape {value.shape}, too long for parquet")
    return value.tolist()


def _image(value: Any, is_original: bool) -> Any:
    if isinstance(value, list):
        return [_image(item, is_original) for item in value]
    if is_original:
        return {"bytes": value.tobytes()}
    if value.dtype == np.uint16:
        return {"bytes": bytes(imagecodecs.png_encode(value))}
    if value.dtype != np.uint8:
        return {"bytes": bytes(imagecodecs.tiff_encode(value))}
    file = io.BytesIO()
    Image.fromarray(value).save(file, "PNG", compress_level=3)
    return {"bytes": file.getvalue()}


def _feature(spec: Any, kind: pa.DataType) -> Any:
    """None where `datasets` can tell from the Arrow type."""
    if spec.kind in PIXEL_KINDS:
        item: dict[str, Any] = {"_type": "Image"}
    elif spec.classes is not None:
        item = {"_type": "ClassLabel", "names": spec.classes}
    else:
        return None if isinstance(spec.feature, dict) and "shape" in spec.feature else spec.feature
    return {"_type": "Sequence", "feature": item} if is_list(kind) else item
