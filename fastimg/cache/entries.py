"""An entry of the cache: a store, with a note beside it of where it came from."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from fastimg.errors import StoreError, unsigned
from fastimg.format.folder import write_atomically
from fastimg.format.manifest import digest_of
from fastimg.store.base_store import BaseStore
from fastimg.store.files import Hold, LocalFiles, read_manifest
from fastimg.store.verify import find_damage
from fastimg.system.cache_settings import cache_folder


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
            self.note_path,
            json.dumps({"origin": unsigned(origin), "parents": parents or [], "stamp": self._stamp()}),
        )

    def _stamp(self) -> str:
        names = sorted(
            os.path.join(folder, name) for folder, _, names in os.walk(self.path) for name in names
        )
        return digest_of(
            [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, names)]
        )


def entries_of(store: BaseStore) -> list[str]:
    """The keys of the entries that a store's columns lie in."""
    locations = {store[name].files.location for name in store.columns}
    return sorted(
        os.path.basename(location) for location in locations if location.startswith(cache_folder() + os.sep)
    )
