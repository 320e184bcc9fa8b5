"""From a path to a store's files, metadata and columns."""

import os
import re
from collections.abc import Callable

from fastimg.errors import UsageError
from fastimg.format.manifest import ColumnSpec, Manifest, SplitSpec, match_split
from fastimg.network.filesystems import StorageOptions, without_query
from fastimg.store.base_store import BaseStore
from fastimg.store.columns.arrays import DenseColumn, PackedColumn
from fastimg.store.columns.arrow import ArrowColumn
from fastimg.store.columns.base import Column, ListColumn
from fastimg.store.columns.image_files import ImageFileColumn
from fastimg.store.columns.objects import ObjectsColumn
from fastimg.store.files import Files, LocalFiles, is_store, read_manifest
from fastimg.system.units import listing

_ITEM_ENCODINGS: dict[str, Callable[[Files, ColumnSpec], Column]] = {
    "dense": DenseColumn,
    "packed": PackedColumn,
    "files": ImageFileColumn,
}
_FILE_URL = re.compile(
    r"\.(parquet|arrow|tar|zip|t?gz|bz2|xz|zst|csv|jsonl|npz|png|jpg)$|[*{]|::", re.IGNORECASE
)


def is_store_at(path: str, storage_options: StorageOptions | None = None) -> bool:
    if "://" not in path:
        return is_store(os.path.expanduser(path))
    from fastimg.store.remote import is_remote_store

    return not _FILE_URL.search(without_query(path)) and is_remote_store(path, storage_options)


def connect(
    path: str | os.PathLike[str],
    storage_options: StorageOptions | None = None,
    cache_limit: int | None = None,
) -> tuple[Files, Manifest]:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected the path of a store, and got {type(path).__name__}")
    path = os.fspath(path).removeprefix("file://")
    if "://" in path:
        from fastimg.store.remote import connect_remote

        files, manifest = connect_remote(path, storage_options, cache_limit)
    else:
        manifest = read_manifest(location := os.path.realpath(os.path.expanduser(path)))
        files = LocalFiles(location, manifest.digest)
    files.options = manifest.options
    return files, manifest


def find_split(manifest: Manifest, name: str | None, location: str) -> SplitSpec:
    splits = {split.name: split for split in manifest.splits}
    if name is None and len(splits) == 1:
        return manifest.splits[0]
    if name is None:
        raise UsageError(f"{location} has the splits {listing(splits)}. Choose one with split=")
    if (match := match_split(str(name), splits)) is None:
        raise UsageError(f"{location} has no split {name!r}; it has {listing(splits)}")
    return splits[match]


def check_last_shards(files: Files, split: SplitSpec) -> None:
    """Catches most unfinished copies at once, at a cost that doesn't grow with the store."""
    if isinstance(files, LocalFiles):
        for array in (array for column in split.columns for array in column.arrays() if array.shards):
            files.check_last_shard(array)


def build_store(files: Files, split: SplitSpec) -> BaseStore:
    columns = {spec.name: build_column(files, spec, split.rows) for spec in split.columns}
    originals = {
        spec.name: build_column(files, spec.encoded, split.rows) for spec in split.columns if spec.encoded
    }
    return BaseStore(columns, originals, files.location, split.name)


def build_column(files: Files, spec: ColumnSpec, rows: int) -> Column:
    if spec.encoding == "arrow":
        return (ObjectsColumn if spec.objects else ArrowColumn)(files, spec, rows)
    items = _ITEM_ENCODINGS[spec.encoding](files, spec)
    return ListColumn(items, rows) if spec.starts else items
