"""Listing the cache, and making it smaller without breaking anything that is in use."""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fastimg.cache.entries import Entry
from fastimg.cache.file_cache import SEGMENT, files_folder, remove_segment, sizes_in
from fastimg.errors import StoreError
from fastimg.format.publish import Build, build_folder
from fastimg.store.chunk_cache import ChunkCache, chunks_folder
from fastimg.store.files import Hold
from fastimg.system.cache_settings import cache_folder, cache_limit

DOWNLOADS, FILES = "remote", "files"


@dataclass
class Listed:
    """One entry of the cache, as `fastimg cache` shows it."""

    kind: str
    path: str
    bytes: int
    last_use: float
    origin: str
    parents: list[str] = field(default_factory=list)


def list_cache() -> list[Listed]:
    """The least recently used first. Unfinished work counts, and all downloaded chunks are one entry."""
    listed = []
    for kind in ("load", "map"):
        folder = os.path.join(cache_folder(), kind)
        names = (
            [entry.name for entry in os.scandir(folder) if entry.is_dir()] if os.path.isdir(folder) else []
        )
        for key in sorted({name.removeprefix(".").removesuffix(".building") for name in names}):
            entry = Entry.named(kind, key)
            (size, written), note = _measure(entry.path, build_folder(entry.path)), entry.note()
            with suppress(OSError):
                written = os.path.getmtime(entry.note_path)
            listed.append(
                Listed(
                    kind, entry.path, size, written, note.get("origin", "unfinished"), note.get("parents", [])
                )
            )
    for name, status in sizes_in(files_folder()).items():
        if name.endswith(SEGMENT):
            path = os.path.join(files_folder(), name)
            listed.append(Listed(FILES, path, status.st_blocks * 512, status.st_mtime, "decoded image files"))
    chunks = chunks_folder()
    if (measured := _measure(chunks))[0]:
        listed.append(Listed(DOWNLOADS, chunks, *measured, "chunks of remote stores"))
    return sorted(listed, key=lambda item: item.last_use)


def prune(*, older_than: float | None = None, max_bytes: int | None = None) -> list[Listed]:
    """Returns what was removed. A store stays while it is open, or while a remaining one was made from it."""
    remaining, removed, in_use = list_cache(), list[Listed](), set[str]()

    def is_due(item: Listed) -> bool:
        too_old = older_than is not None and time.time() - item.last_use >= older_than
        return too_old or (max_bytes is not None and total > max_bytes)

    while True:
        needed, total = (
            {key for item in remaining for key in item.parents},
            sum(item.bytes for item in remaining),
        )
        removable = (
            item
            for item in remaining
            if os.path.basename(item.path) not in needed and item.path not in in_use
        )
        if (item := next(filter(is_due, removable), None)) is None:
            return removed
        if remove(item):
            remaining.remove(item)
            removed.append(item)
        else:
            in_use.add(item.path)


def enforce_limit() -> None:
    if (limit := cache_limit()) is not None:
        prune(max_bytes=limit)


def _measure(*folders: str) -> tuple[int, float]:
    size, latest = 0, 0.0
    for folder, _, names in (level for top in folders for level in os.walk(top)):
        for name in names:
            with suppress(OSError):
                status = os.stat(os.path.join(folder, name))
                size, latest = size + status.st_size, max(latest, status.st_mtime)
    return size, latest


def remove(item: Listed) -> bool:
    if item.kind == DOWNLOADS:
        ChunkCache(limit=0).clear()
        return True
    if item.kind == FILES:
        return remove_segment(item.path)
    build = Build(item.path)
    try:
        with Hold(item.path, create=True, exclusive=True) as hold:
            if not hold.is_taken:
                return False
            with build.locked(wait=False):
                build.discard()
                if os.path.isdir(item.path):
                    # Renamed first, so that nobody sees a half-deleted store.
                    os.rename(item.path, os.path.join(build.root, "gone"))
                    build.discard()
            for path in (Entry(item.path).note_path, hold.path):
                with suppress(FileNotFoundError):
                    os.unlink(path)
    except (StoreError, OSError):
        return False
    return True


# ------------------------------------------------------------------------------------------------------------
# Removes the cached store of a source that has changed and been converted again, once nobody needs it.


def mark_superseded(key: str) -> None:
    with suppress(OSError):
        os.makedirs(_markers(), exist_ok=True)
        (_markers() / os.path.basename(key)).touch()


def remove_superseded() -> None:
    """A store that is open stays marked, and goes at a later `load`. What `map` made from it goes with it."""
    if not (markers := list(_markers().glob("*"))):
        return
    listed, wanted = {os.path.basename(item.path): item for item in list_cache()}, _wanted_keys()

    def is_free(key: str) -> bool:
        with Hold(Entry.named("load", key).path, create=True, exclusive=True) as hold:
            return hold.is_taken

    def remove_with_children(key: str) -> bool:
        children = [child for child, item in listed.items() if key in item.parents]
        is_gone = all(map(remove_with_children, children)) and (key not in listed or remove(listed[key]))
        if is_gone:
            listed.pop(key, None)
        return is_gone

    for marker in markers:
        if marker.name in wanted or (is_free(marker.name) and remove_with_children(marker.name)):
            with suppress(OSError):  # the cache may be read-only
                marker.unlink()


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
