"""From a path to a `Store`."""

import os
import re
from typing import Any

from fastimg.errors import UsageError
from fastimg.format.manifest import ColumnSpec, Manifest, SplitSpec
from fastimg.format.names import match_split
from fastimg.store.arrow_column import ArrowColumn
from fastimg.store.columns import Column, DenseColumn, ListColumn, PackedColumn
from fastimg.store.files import Files, LocalFiles, is_store, read_manifest
from fastimg.store.store import Store
from fastimg.units import listing, parse_bytes

_FILE_URL = re.compile(
    r"\.(parquet|arrow|tar|zip|t?gz|bz2|xz|zst|csv|jsonl|npz|png|jpg)$|[*?{]|::", re.IGNORECASE
)


def open(
    path: str | os.PathLike[str],
    split: str | None = None,
    *,
    storage_options: dict[str, Any] | None = None,
    cache_limit: int | str | None = None,
) -> Store:
    """Opens one split of a store. `split` may be left out if there is only one.

    For a URL, `storage_options` go to fsspec, and `cache_limit` bounds the downloaded chunks on disk.
    """
    files, manifest = connect(
        path, storage_options, None if cache_limit is None else parse_bytes("cache_limit", cache_limit)
    )
    spec = find_split(manifest, split, files.location)
    check_last_shards(files, spec)
    return build_store(files, spec)


def is_store_at(path: str) -> bool:
    if "://" not in path:
        return is_store(os.path.expanduser(path))
    from fastimg.store.remote import is_remote_store

    return not _FILE_URL.search(path) and is_remote_store(path)


def connect(
    path: str | os.PathLike[str],
    storage_options: dict[str, Any] | None = None,
    cache_limit: int | None = None,
) -> tuple[Files, Manifest]:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected the path of a store, and got {type(path).__name__}")
    path = os.fspath(path).removeprefix("file://")
    if "://" in path:
        from fastimg.store.remote import connect_remote

        return connect_remote(path, storage_options, cache_limit)
    location = os.path.realpath(os.path.expanduser(path))
    manifest = read_manifest(location)
    return LocalFiles(location, manifest.digest), manifest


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
            files.read_block(array, array.shards - 1)


def build_store(files: Files, split: SplitSpec) -> Store:
    columns = {spec.name: build_column(files, spec, split.rows) for spec in split.columns}
    originals = {
        spec.name: build_column(files, spec.encoded, split.rows) for spec in split.columns if spec.encoded
    }
    return Store(columns, originals, files.location, split.name)


def build_column(files: Files, spec: ColumnSpec, rows: int) -> Column:
    if spec.kind == "arrow":
        return ArrowColumn(files, spec, rows)
    items = PackedColumn(files, spec) if spec.index else DenseColumn(files, spec)
    return ListColumn(items, rows) if spec.starts else items
