"""An entry of the cache: a store, with a note beside it of where it came from."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from fastimg.errors import StoreError
from fastimg.format.manifest import digest_of
from fastimg.places import cache_folder
from fastimg.store.files import LocalFiles, read_manifest
from fastimg.store.holds import Hold
from fastimg.store.store import Store
from fastimg.store.verify import find_damage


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
        """Its modification time is the entry's last use."""
        return f"{self.path}.json"

    def exists(self) -> bool:
        return os.path.isdir(self.path)

    def note(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError), open(self.note_path, encoding="utf-8") as file:
            return dict(json.load(file))
        return {}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the entry from being pruned, until a `Store` opened meanwhile takes over."""
        with Hold(self.path, create=True):
            yield
            with suppress(OSError):
                os.utime(self.note_path)

    def is_whole(self) -> bool:
        """Checksums are read only if a file has been touched since they were last known to be right."""
        try:
            stamp, note = self._stamp(), self.note()
            if note.get("stamp") != stamp:
                manifest = read_manifest(self.path)
                if find_damage(LocalFiles(self.path, manifest.digest), manifest):
                    return False
                with suppress(OSError):
                    write_atomically(self.note_path, json.dumps({**note, "stamp": stamp}))
        except (StoreError, OSError):
            return False
        return True

    def describe(self, origin: str, parents: list[str] | None = None) -> None:
        write_atomically(
            self.note_path, json.dumps({"origin": origin, "parents": parents or [], "stamp": self._stamp()})
        )

    def _stamp(self) -> str:
        names = sorted(
            os.path.join(folder, name) for folder, _, names in os.walk(self.path) for name in names
        )
        return digest_of([(own.st_size, own.st_mtime_ns, own.st_ctime_ns) for own in map(os.stat, names)])


def entries_of(store: Store) -> list[str]:
    """The keys of the entries that a store's columns lie in."""
    places = {store[name].files.location for name in store.columns}
    return sorted(os.path.basename(place) for place in places if place.startswith(cache_folder() + os.sep))
