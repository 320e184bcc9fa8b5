"""The files of a store behind an fsspec URL, fetched a chunk at a time."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import xxhash
from filelock import Timeout

from fastimg.errors import StoreError
from fastimg.format.folder import Folder
from fastimg.format.layout import CHECKSUMS, ArraySpec
from fastimg.format.manifest import ROOT, Manifest
from fastimg.format.validate import fastimg_attributes, parse_manifest
from fastimg.network.filesystems import Connection, StorageOptions
from fastimg.network.retries import Garbled
from fastimg.store.files import FEW_CHUNKS, Files, map_file
from fastimg.system.cache_settings import cache_folder, cache_limit
from fastimg.system.locks import file_lock
from fastimg.system.units import format_bytes

# ------------------------------------------------------------------------------------------------------------
# Downloaded chunks on the local disk, within a size limit, shared by all the machine's processes.


_TURN_FILES = 1024
_WAIT_SECONDS = 60
_POLL_SECONDS = 0.002
_writing = {os.getpid(): threading.Lock()}


class ChunkCache:
    """Files are named by their content's digest, so one can never stand for another store's data."""

    def __init__(self, folder: str, limit: int) -> None:
        self.folder = folder
        self.limit = limit

    def get(self, name: str) -> np.ndarray | None:
        path = os.path.join(self.folder, "chunks", name)
        try:
            content = map_file(path)  # the mapping outlives the file, should another process evict it
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        return content

    def put(self, name: str, content: bytes | memoryview) -> np.ndarray:
        if len(content) > self.limit:
            raise StoreError(
                f"a chunk of {format_bytes(len(content))} can't fit the cache's limit of {format_bytes(self.limit)}; "
                "cache_limit= raises it"
            )
        top = os.path.join(self.folder, "chunks")
        chunks = Folder(top, top, durable=False)  # what a crash leaves half written is evicted as a chunk is
        with self._explained(), self._exclusive():
            used = self._used()
            if used is None or used + len(content) > self.limit:
                # A tenth more than is needed goes, so that listing the files stays rare.
                used = self._evict_down_to(self.limit * 9 // 10 - len(content), self.limit - len(content))
            # Counted first: a crash then leaves the count too high, which the next eviction mends.
            with open(os.path.join(self.folder, "used"), "w", encoding="ascii") as file:
                file.write(str(used + len(content)))
            chunks.write(name, content)
            return map_file(chunks.path(name))

    def clear(self) -> None:
        """A reader keeps what it has mapped, and fetches the rest again."""
        with self._explained(), self._exclusive():
            self._evict_down_to(0)

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Keeps others from downloading the same thing meanwhile. It only saves work, so a timeout is ignored."""
        with self._explained():
            os.makedirs(os.path.join(self.folder, "turns"), exist_ok=True)
            lock = file_lock(
                os.path.join(self.folder, "turns", str(xxhash.xxh32_intdigest(name.encode()) % _TURN_FILES))
            )
            with suppress(Timeout):
                lock.acquire(timeout=_WAIT_SECONDS, poll_interval=5 * _POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()

    def files(self) -> list[tuple[float, int, str]]:
        """Last use, size and path of each, the oldest first."""
        listed = []
        with suppress(FileNotFoundError), os.scandir(os.path.join(self.folder, "chunks")) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    listed.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        return sorted(listed)

    def _evict_down_to(self, target: int, allowed: int = 0) -> int:
        """If more than `allowed` bytes are used, removes the oldest files. Returns the bytes left."""
        files = self.files()
        used = sum(size for _, size, _ in files)
        for _, size, path in files if used > allowed else ():
            if used <= target:
                break
            with suppress(OSError):
                os.unlink(path)
                used -= size
        return used

    def _used(self) -> int | None:
        try:
            with open(os.path.join(self.folder, "used"), encoding="ascii") as file:
                return int(file.read())
        except (FileNotFoundError, ValueError):
            return None

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        os.makedirs(os.path.join(self.folder, "chunks"), exist_ok=True)
        # By process, because a forked child may inherit a lock that a thread of its parent held.
        threads = _writing.setdefault(os.getpid(), threading.Lock())
        with threads, file_lock(os.path.join(self.folder, "lock")).acquire(_WAIT_SECONDS, _POLL_SECONDS):
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"can't write to the download cache {self.folder}: {error}. "
                "Free some space, lower cache_limit=, or point FASTIMG_CACHE at another disk."
            ) from error


# ------------------------------------------------------------------------------------------------------------
# The files of a store behind an fsspec URL, fetched a chunk at a time.


_DEFAULT_LIMIT = 100 << 30


class NoStore(StoreError):
    """The server answered, and has no store for us there."""


def _root(connection: Connection, *, is_first: bool = False) -> bytes:
    try:
        return connection.retried(ROOT, lambda: connection.read(ROOT), is_first=is_first)
    except (FileNotFoundError, NotADirectoryError):
        raise NoStore(f"there is no store at {connection.url}: it has no zarr.json") from None
    except PermissionError as error:
        raise NoStore(f"can't read {connection.url}: {error}. storage_options= takes credentials.") from error


def is_remote_store(url: str, options: StorageOptions | None) -> bool:
    try:
        return b'"fastimg"' in _root(Connection(url, options), is_first=True)
    except NoStore:
        return False


def connect_remote(url: str, options: StorageOptions | None, limit: int | None) -> tuple[Files, Manifest]:
    connection = Connection(url, options)
    manifest = parse_manifest(_root(connection, is_first=True), connection.url)
    return RemoteFiles(connection, manifest.digest, limit or cache_limit() or _default_limit()), manifest


def download_cache(limit: int) -> ChunkCache:
    return ChunkCache(os.path.join(cache_folder(), "remote"), limit)


def _default_limit() -> int:
    """By the disk's whole size, which unlike its free space is the same for every process."""
    folder = cache_folder()
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return min(_DEFAULT_LIMIT, shutil.disk_usage(folder).total // 10)


class RemoteFiles(Files):
    is_remote = True

    def __init__(self, connection: Connection, digest: str, limit: int) -> None:
        self.location = connection.url
        self.digest = digest
        self.limit = limit
        self._connection = connection
        self._cache = download_cache(limit)
        self._checksums: dict[str, np.ndarray] = {}
        self._ignores_ranges = False

    def __reduce__(self) -> tuple[type, tuple[Connection, str, int]]:
        return type(self), (self._connection, self.digest, self.limit)

    def block_rows(self, spec: ArraySpec) -> int:
        return spec.chunk_rows

    def max_blocks(self, spec: ArraySpec) -> int:
        # An evicted chunk keeps its room on the disk for as long as it is mapped.
        return min(
            super().max_blocks(spec),
            max(FEW_CHUNKS if spec.chunks <= FEW_CHUNKS else 2, self.limit // spec.chunk_bytes),
        )

    def read_block(self, spec: ArraySpec, block: int) -> np.ndarray:
        checksums, (shard, place) = self.checksums(spec), divmod(block, spec.shard_chunks)
        name, size = spec.shard_name(shard), spec.chunk_bytes

        def is_right(content: Any, chunk: int = block) -> bool:
            return len(content) == size and xxhash.xxh3_64_intdigest(content) == checksums[chunk]

        def download() -> memoryview:
            content = memoryview(self._connection.read(name, place * size, (place + 1) * size))
            if len(content) != spec.shard_bytes(shard):
                return content
            self._ignores_ranges = True  # we have paid for the whole shard, so keep what fits
            for chunk in (
                range(block - place, block - place + spec.chunks_in(shard))
                if 2 * len(content) <= self.limit
                else ()
            ):
                piece = content[(chunk - block + place) * size :][:size]
                if chunk != block and is_right(piece, chunk):
                    self._cache.put(_cache_name(spec, chunk), piece)
            return content[place * size :][:size]

        turn = f"{spec.digest} shard {shard}" if self._ignores_ranges else _cache_name(spec, block)
        return self._fetched(_cache_name(spec, block), name, turn, download, is_right)

    def checksums(self, spec: ArraySpec) -> np.ndarray:
        if spec.path not in self._checksums:
            key, name = _cache_name(spec, CHECKSUMS), f"{spec.path}/{CHECKSUMS}"
            content = self._fetched(key, name, key, lambda: self._connection.read(name), spec.owns)
            self._checksums[spec.path] = content.view("<u8")
        return self._checksums[spec.path]

    def _fetched(
        self,
        key: str,
        name: str,
        turn: str,
        download: Callable[[], bytes | memoryview],
        is_right: Callable[[Any], bool],
    ) -> np.ndarray:
        def attempt() -> Any:
            if not is_right(content := download()):
                self.check_root()
                raise Garbled("what arrives doesn't match its checksum, so the store may be damaged")
            return content

        if (content := self._cache.get(key)) is not None and is_right(content):
            return content
        with self._cache.turn(turn):
            if (content := self._cache.get(key)) is not None and is_right(content):
                return content
            try:
                return self._cache.put(key, self._connection.retried(name, attempt))
            except OSError as error:
                self.check_root()
                cause = "is missing" if isinstance(error, FileNotFoundError) else f"can't be read ({error})"
                raise StoreError(f"{self.location}/{name} {cause}") from error

    def read_bytes(self, name: str, start: int, stop: int) -> bytes:
        if start == stop:
            return b""
        content = self._connection.retried(name, lambda: self._connection.read(name, start, stop))
        return content[start:stop] if len(content) > stop - start else content  # a server may ignore ranges

    def size(self, name: str) -> int:
        return self._connection.retried(name, lambda: self._connection.size(name))

    def check_root(self) -> None:
        if fastimg_attributes(_root(self._connection), self.location).get("digest") != self.digest:
            raise self.replaced()


def _cache_name(spec: ArraySpec, piece: int | str) -> str:
    """The digest is hashed again, as a hostile store could put a path in it."""
    return f"{xxhash.xxh3_128_hexdigest(spec.digest.encode())}.{piece}"
