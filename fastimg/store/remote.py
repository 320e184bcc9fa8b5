"""The files of a store behind an fsspec URL, fetched a chunk at a time."""

from collections.abc import Callable

import numpy as np
import xxhash

from fastimg.errors import StoreError
from fastimg.format.layout import CHECKSUMS, ArraySpec
from fastimg.format.manifest import ROOT, Manifest
from fastimg.format.validate import fastimg_attributes, parse_manifest
from fastimg.network.filesystems import Connection, StorageOptions
from fastimg.network.retries import Garbled
from fastimg.store.chunk_cache import ChunkCache, default_limit
from fastimg.store.files import FEW_CHUNKS, Files


class _NoStore(StoreError):
    """The server answered, and has no store there that we may read."""


def _root(connection: Connection, *, is_first: bool = False) -> bytes:
    try:
        return connection.retried(ROOT, lambda: connection.read(ROOT), is_first=is_first)
    except (FileNotFoundError, NotADirectoryError):
        raise _NoStore(f"there is no store at {connection.url}: it has no zarr.json") from None
    except PermissionError as error:
        raise _NoStore(
            f"can't read {connection.url}: {error}. storage_options= takes credentials."
        ) from error


def is_remote_store(url: str, options: StorageOptions | None) -> bool:
    try:
        return b'"fastimg"' in _root(Connection(url, options), is_first=True)
    except _NoStore:
        return False


def connect_remote(url: str, options: StorageOptions | None, limit: int | None) -> tuple[Files, Manifest]:
    connection = Connection(url, options)
    manifest = parse_manifest(_root(connection, is_first=True), connection.url)
    return RemoteFiles(connection, manifest.digest, limit or default_limit()), manifest


class RemoteFiles(Files):
    is_remote = True

    def __init__(self, connection: Connection, digest: str, limit: int) -> None:
        self.location = connection.url
        self.digest = digest
        self.limit = limit
        self._connection = connection
        self._cache = ChunkCache(limit)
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

        def is_valid(content: bytes | memoryview, chunk: int = block) -> bool:
            return len(content) == size and xxhash.xxh3_64_intdigest(content) == checksums[chunk]

        def download() -> memoryview:
            content = memoryview(self._connection.read(name, place * size, (place + 1) * size))
            if len(content) != spec.shard_bytes(shard):
                return content
            # The server ignored the range and sent the whole shard, so cache its other chunks too, if they fit.
            self._ignores_ranges = True
            for other in range(spec.chunks_in(shard) if 2 * len(content) <= self.limit else 0):
                chunk, piece = block - place + other, content[other * size :][:size]
                if chunk != block and is_valid(piece, chunk):
                    self._cache.put(_cache_name(spec, chunk), piece)
            return content[place * size :][:size]

        lock_name = f"{spec.digest} shard {shard}" if self._ignores_ranges else _cache_name(spec, block)
        return self._fetch(_cache_name(spec, block), name, lock_name, download, is_valid)

    def checksums(self, spec: ArraySpec) -> np.ndarray:
        if spec.path not in self._checksums:
            key, name = _cache_name(spec, CHECKSUMS), f"{spec.path}/{CHECKSUMS}"
            content = self._fetch(key, name, key, lambda: self._connection.read(name), spec.has_checksums)
            self._checksums[spec.path] = content.view("<u8")
        return self._checksums[spec.path]

    def _fetch(
        self,
        key: str,
        name: str,
        lock_name: str,
        download: Callable[[], bytes | memoryview],
        is_valid: Callable[[bytes | memoryview], bool],
    ) -> np.ndarray:
        """Returns the cached content if it is right, and otherwise downloads file `name` and caches it as `key`."""

        def attempt() -> bytes | memoryview:
            if not is_valid(content := download()):
                self.check_root()
                raise Garbled("what arrives doesn't match its checksum, so the store may be damaged")
            return content

        if (content := self._cache.get(key)) is not None and is_valid(content.data):
            return content
        with self._cache.download_lock(lock_name):
            if (content := self._cache.get(key)) is not None and is_valid(content.data):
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
