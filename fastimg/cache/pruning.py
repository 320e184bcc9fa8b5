"""Listing the whole cache, and removing what is too old, over the limit or superseded, unless it is in use."""

import json
import math
import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fastimg.cache.file_cache import list_segments, remove_segment
from fastimg.cache.stores import CachedStore
from fastimg.errors import StoreError
from fastimg.format.publish import Build, build_folder
from fastimg.store.chunk_cache import ChunkCache, chunks_folder
from fastimg.store.files import InUseLock
from fastimg.system.cache_settings import cache_folder, cache_limit
from fastimg.system.eviction import CacheItem, evict, files_in, total_bytes

_DOWNLOADS, FILES = "remote", "files"


@dataclass
class Listed(CacheItem):
    """A cached store, a segment of the file cache, or all downloaded chunks, as `fastimg cache` shows it."""

    kind: str
    origin: str
    parents: list[str] = field(default_factory=list)
    """The keys of the stores that this one was made from."""

    @property
    def key(self) -> str:
        return os.path.basename(self.path)


def list_cache() -> list[Listed]:
    """The least recently used item comes first."""
    listed = _list_stores()
    listed += [
        Listed(file.path, file.bytes, file.last_use, FILES, "decoded image files") for file in list_segments()
    ]
    size, last_use = _measure(chunks_folder())
    if size:
        listed.append(Listed(chunks_folder(), size, last_use, _DOWNLOADS, "chunks of remote stores"))
    return sorted(listed, key=lambda item: item.last_use)


def _list_stores() -> list[Listed]:
    """Unfinished stores are included."""
    listed = []
    for kind in ("load", "map"):
        names = [path.name for path in Path(cache_folder(), kind).glob("*") if path.is_dir()]
        for key in sorted({name.removeprefix(".").removesuffix(".building") for name in names}):
            entry = CachedStore.named(kind, key)
            (size, last_use), metadata = _measure(entry.path, build_folder(entry.path)), entry.metadata()
            with suppress(OSError):
                last_use = os.path.getmtime(entry.metadata_path)
            origin, parents = metadata.get("origin", "unfinished"), metadata.get("parents", [])
            listed.append(Listed(entry.path, size, last_use, kind, origin, parents))
    return listed


def _measure(*tops: str) -> tuple[int, float]:
    """The size and the last use of all files in these folders, at any depth."""
    files = [file for top in tops for folder, _, _ in os.walk(top) for file in files_in(folder)]
    return total_bytes(files), max((file.last_use for file in files), default=0.0)


def prune(*, older_than: float | None = None, max_bytes: int | None = None) -> list[Listed]:
    """Returns what was removed. `older_than` is in seconds since the last use."""
    return _evict(
        list_cache(),
        max_bytes=math.inf if max_bytes is None else max_bytes,
        last_used_by=-math.inf if older_than is None else time.time() - older_than,
    )


def enforce_limit() -> None:
    if (limit := cache_limit()) is not None:
        prune(max_bytes=limit)


def _evict(items: list[Listed], *, max_bytes: float = math.inf, last_used_by: float) -> list[Listed]:
    """A store stays while it is open, or while a remaining store was made from it."""
    children = Counter(key for item in items for key in item.parents)

    def remove(item: Listed) -> bool:
        if is_gone := _remove(item):
            children.subtract(item.parents)
        return is_gone

    return evict(
        items,
        max_bytes,
        last_used_by=last_used_by,
        is_in_use=lambda item: children[item.key] > 0,
        remove=remove,
    )


def _remove(item: Listed) -> bool:
    if item.kind == _DOWNLOADS:
        ChunkCache(limit=0).clear()
        return True
    if item.kind == FILES:
        return remove_segment(item)
    build = Build(item.path)
    try:
        with InUseLock(item.path, create=True, exclusive=True) as lock:
            if not lock.is_taken:
                return False
            with build.locked(wait=False):
                build.discard()
                if os.path.isdir(item.path):
                    # Renamed first, so that nobody sees a half-deleted store.
                    os.rename(item.path, os.path.join(build.root, "gone"))
                    build.discard()
            for path in (CachedStore(item.path).metadata_path, lock.path):
                with suppress(FileNotFoundError):
                    os.unlink(path)
    except (StoreError, OSError):
        return False
    return True


# ---- Superseded stores ----
# A store is superseded when its source has changed and been converted again. A marker file says so until it is removed.


def mark_superseded(key: str) -> None:
    with suppress(OSError):
        os.makedirs(_markers(), exist_ok=True)
        (_markers() / os.path.basename(key)).touch()


def remove_superseded() -> None:
    """The results of a store's `map` calls go with it. An open store stays marked, and a later `load` removes it."""
    if not (markers := list(_markers().glob("*"))):
        return
    wanted = _wanted_keys()
    for marker in markers:
        if marker.name in wanted or _remove_with_descendants(marker.name):
            with suppress(OSError):  # the cache may be read-only
                marker.unlink()


def _remove_with_descendants(key: str) -> bool:
    """Whether all of them are gone."""
    with InUseLock(CachedStore.named("load", key).path, create=True, exclusive=True) as lock:
        if not lock.is_taken:
            return False
    stores, keys = _list_stores(), {key}
    while children := {item.key for item in stores if not keys.isdisjoint(item.parents)} - keys:
        keys |= children
    family = [item for item in stores if item.key in keys]
    return len(_evict(family, last_used_by=math.inf)) == len(family)


def _markers() -> Path:
    return Path(cache_folder(), "superseded")


def _wanted_keys() -> set[str]:
    """The entries that some shortcut still leads to: a copy of the old source may lie at another path."""
    keys = set()
    for path in Path(cache_folder(), "sources").glob("*.json"):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            if (saved := json.loads(path.read_bytes())).get("is_named", True):
                keys.add(saved["entry"])
    return keys
