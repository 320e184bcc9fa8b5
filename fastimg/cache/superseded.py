"""Removes the cached store of a source that has changed and been converted again, once nobody needs it."""

import json
import os
from contextlib import suppress
from pathlib import Path

from fastimg.cache.entries import Entry
from fastimg.cache.pruning import list_cache, remove
from fastimg.store.holds import Hold
from fastimg.system.cache_settings import cache_folder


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
