"""A store in the cache. A JSON file beside it says where it came from, and which stores it was made from."""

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
from fastimg.store.files import InUseLock, LocalFiles, read_manifest
from fastimg.store.verify import find_damage
from fastimg.system.cache_settings import cache_folder


@dataclass(frozen=True)
class CachedStore:
    path: str

    @classmethod
    def named(cls, kind: str, key: str) -> "CachedStore":
        return cls(os.path.join(cache_folder(), kind, os.path.basename(key)))

    @property
    def key(self) -> str:
        return os.path.basename(self.path)

    @property
    def metadata_path(self) -> str:
        """The file's modification time is the store's last use."""
        return f"{self.path}.json"

    def exists(self) -> bool:
        return os.path.isdir(self.path)

    def metadata(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError), open(self.metadata_path, encoding="utf-8") as file:
            return dict(json.load(file))
        return {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the store from being pruned. A `Store` that is opened meanwhile takes a lock of its own."""
        with InUseLock(self.path, create=True):
            yield
            with suppress(OSError):
                os.utime(self.metadata_path)

    def is_intact(self) -> bool:
        """Checksums are verified only if a file's size or times have changed since the last check."""
        try:
            stamp, metadata = self._stamp(), self.metadata()
            if metadata.get("stamp") != stamp:
                manifest = read_manifest(self.path)
                if find_damage(LocalFiles(self.path, manifest.digest), manifest):
                    return False
                with suppress(OSError):
                    write_atomically(self.metadata_path, json.dumps({**metadata, "stamp": stamp}))
        except (StoreError, OSError):
            return False
        return True

    def write_metadata(self, origin: str, parents: list[str] | None = None) -> None:
        write_atomically(
            self.metadata_path,
            json.dumps({"origin": unsigned(origin), "parents": parents or [], "stamp": self._stamp()}),
        )

    def _stamp(self) -> str:
        """A digest of the sizes and times of the store's files."""
        names = sorted(
            os.path.join(folder, name) for folder, _, names in os.walk(self.path) for name in names
        )
        return digest_of(
            [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, names)]
        )


def cache_keys_of(store: BaseStore) -> list[str]:
    """The keys of the cached stores that hold this store's columns."""
    locations = {store[name].files.location for name in store.columns}
    return sorted(
        os.path.basename(location) for location in locations if location.startswith(cache_folder() + os.sep)
    )
