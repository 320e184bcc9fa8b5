"""Building a store under a fresh prefix of an object store, which has no locks and no renames."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from fastimg.errors import StoreError, UsageError
from fastimg.format.folder import Folder
from fastimg.format.manifest import ROOT
from fastimg.format.publish import Build
from fastimg.network.filesystems import Connection, StorageOptions, is_http
from fastimg.network.retries import Garbled

_WORK = ".building"
_CLAIM = f"{_WORK}/claim"
_BATCH_BYTES = 32 << 20
_BATCH_RANGES = 256


@dataclass(frozen=True, kw_only=True)
class Prefix(Folder):
    """A `Folder` in an object store, where uploads are atomic and the server checks the content."""

    connection: Connection

    def path(self, name: str) -> str:
        return f"{self.connection.url}/{self.root}{name}"

    def call(self, method: str, name: str, *arguments: Any, **options: Any) -> Any:
        """One of fsspec's methods, on one object or prefix."""
        system, key = self.connection.system(), self._key(name)
        return self.connection.retried(
            self.root + name, lambda: getattr(system, method)(key, *arguments, **options), "reach"
        )

    def reach(self) -> None:
        """Makes the first request, with few retries, so that a wrong address fails quickly."""
        system, key = self.connection.system(), self._key(ROOT)
        self.connection.retried(self.root, lambda: system.exists(key), "reach", is_first=True)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryDirectory(prefix="fastimg-") as folder:  # so that an upload can be retried
            with open(temporary := os.path.join(folder, "upload"), "xb", buffering=1 << 18) as file:
                yield file
            system = self.connection.system()
            self.connection.retried(
                self.root + name, lambda: system.put_file(temporary, self._key(name)), "write"
            )

    def read(self, name: str, start: int = 0, size: int = -1) -> bytes:
        return (
            next(self.read_each([(name, start, size)])) if size >= 0 else self.call("cat_file", name)[start:]
        )

    def read_each(self, ranges: Iterable[tuple[str, int, int]]) -> Iterator[bytes]:
        """Merges adjacent ranges into one request, and sends many requests at once."""
        requests: list[tuple[str, int, list[int]]] = []
        pending_bytes, end = 0, ("", 0)
        for name, start, size in ranges:
            if not requests or (name, start) != end:
                requests.append((name, start, []))
            requests[-1][2].append(size)
            pending_bytes, end = pending_bytes + size, (name, start + size)
            if pending_bytes >= _BATCH_BYTES or len(requests) >= _BATCH_RANGES:
                yield from self._fetch(requests)
                requests, pending_bytes = [], 0
        yield from self._fetch(requests)

    def view_each(self, ranges: Iterable[tuple[str, int, int]]) -> Iterator[pa.Buffer]:
        return map(pa.py_buffer, self.read_each(ranges))

    def is_intact(self, name: str, checksum: int) -> bool:
        return bool(self.call("info", name))

    def sizes(self, below: str = "") -> dict[str, int]:
        top = len(self._key(""))
        listed = self.call("find", f"{below}/" if below else "", detail=True)
        sizes = {key[top:]: info["size"] for key, info in listed.items() if len(key) > top}
        return {name: size for name, size in sizes.items() if not name.startswith(f"{_WORK}/")}

    def remove(self, names: Iterable[str]) -> None:
        if keys := list(map(self._key, names)):
            with suppress(FileNotFoundError):
                self.connection.retried(self.root, lambda: self.connection.system().rm(keys), "tidy")

    def _key(self, name: str) -> str:
        return self.connection.key(self.root + name)

    def _fetch(self, requests: list[tuple[str, int, list[int]]]) -> Iterator[bytes]:
        wanted = [
            (self._key(name), start, start + sum(sizes)) for name, start, sizes in requests if any(sizes)
        ]

        def attempt() -> list[bytes]:
            contents = self.connection.system().cat_ranges(*map(list, zip(*wanted, strict=True)))
            for (key, start, stop), content in zip(wanted, contents, strict=True):
                if isinstance(content, BaseException):
                    raise content
                if len(content) != stop - start:
                    raise Garbled(f"asked for {stop - start:,} bytes of {key}, and got {len(content):,}")
            return contents

        contents = iter(self.connection.retried(self.root, attempt) if wanted else ())
        for _, _, sizes in requests:
            content, start = next(contents) if any(sizes) else b"", 0
            for size in sizes:
                yield content[start : (start := start + size)]


class PrefixBuild(Build):
    """Uploads shards to their final keys. They become a store when the root `zarr.json` is written.

    A claim file, which only one writer can create, reserves the prefix for one source and its options.
    """

    store: Prefix
    scratch: Prefix
    is_local = False

    def __init__(self, url: str, storage_options: StorageOptions | None) -> None:
        if is_http(url):
            raise UsageError(
                f"{url} can't be written to. The destination is a path, or an object store's URL."
            )
        # Other processes write here too, so no listing may be remembered.
        connection = Connection(url, {"use_listings_cache": False, **(storage_options or {})})
        self.destination, self.root = connection.url, f"{connection.url}/{_WORK}"
        self.store = Prefix("", connection=connection)
        self.scratch = Prefix(f"{_WORK}/", connection=connection)
        self._is_claimed = False

    @contextmanager
    def locked(self, *, wait: bool) -> Iterator[None]:
        self.store.reach()
        if self.store.call("exists", ROOT):
            if self.store.call("exists", _CLAIM):  # its writer was cut short while tidying up
                self._drop_work()
            raise self._not_fresh()
        yield

    def begin(self, key: str) -> bool:
        if not (resumed := self.store.call("exists", _CLAIM)):
            if self.store.sizes():
                raise self._not_fresh()
            with suppress(FileExistsError):
                self.store.call("pipe_file", _CLAIM, key.encode(), mode="create")
        if self.store.read(_CLAIM) != key.encode():
            raise StoreError(
                f"{self.destination} is being written from another source or with other options, or was left "
                "unfinished. Choose a fresh prefix, or delete this one."
            )
        if self.store.call("exists", ROOT):  # another writer has finished meanwhile
            self._drop_work()
            raise self._not_fresh()
        self._is_claimed = True
        return bool(resumed)

    def discard(self) -> None:
        if self._is_claimed and not self.store.call("exists", ROOT):
            self.store.remove(self.store.sizes())
            self._drop_work()

    def publish(self, root: bytes | None = None) -> None:
        assert root is not None
        self.store.write(ROOT, root)
        with suppress(OSError, StoreError):
            self._drop_work()

    def _drop_work(self) -> None:
        self.scratch.remove(self.scratch.sizes().keys() - {"claim"})
        self.store.remove([_CLAIM])

    def _not_fresh(self) -> UsageError:
        return UsageError(
            f"{self.destination} is not empty. An object store can't replace a store in one step, "
            "so it takes only a fresh prefix."
        )
