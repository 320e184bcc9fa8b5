"""An entry of the cache: a store, with a note beside it of where it came from."""

import json
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastimg.errors import StoreError
from fastimg.places import cache_folder
from fastimg.store.files import read_manifest
from fastimg.store.store import Store


def write_atomically(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    passing = f"{path}.{secrets.token_hex(4)}.tmp"
    with open(passing, "w", encoding="utf-8") as file:
        file.write(text)
    os.replace(passing, path)


@dataclass(frozen=True)
class Entry:
    path: str

    @classmethod
    def named(cls, kind: str, key: str) -> "Entry":
        return cls(os.path.join(cache_folder(), kind, os.path.basename(key)))

    @property
    def key(self) -> str:
        return os.path.basename(self.path)

    @property
    def note_path(self) -> str:
        return f"{self.path}.json"

    def is_whole(self) -> bool:
        """Whether its metadata is sound, and every shard is there at its full size."""
        try:
            shards = ((array, n) for array in read_manifest(self.path).arrays() for n in range(array.shards))
            return all(
                os.path.getsize(os.path.join(self.path, a.shard_name(n))) == a.shard_bytes(n)
                for a, n in shards
            )
        except (StoreError, OSError):
            return False

    def describe(self, origin: str, **more: Any) -> None:
        write_atomically(self.note_path, json.dumps({"origin": origin, **more}))


def hold(store: Store, entry: Entry) -> Store:
    with suppress(OSError):  # the note's time is the entry's last use
        os.utime(entry.note_path)
    return store
