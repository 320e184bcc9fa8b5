"""The files of a store behind an fsspec URL, fetched a chunk at a time."""

import os
import random
import shutil
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import xxhash

from fastimg.errors import StoreError, remote_hint
from fastimg.format.layout import CHECKSUMS, ArraySpec
from fastimg.format.manifest import ROOT, Manifest
from fastimg.format.validate import fastimg_attributes, parse_manifest
from fastimg.places import cache_folder, cache_limit
from fastimg.store.chunk_cache import ChunkCache
from fastimg.store.files import Files

_ATTEMPTS = 7
_FIRST_PAUSE_SECONDS = 0.1
_TIMEOUT_SECONDS = 20
_GIVE_UP_SECONDS = 45
_DEFAULT_LIMIT = 100 << 30
Result = TypeVar("Result")


class Connection:
    def __init__(self, url: str, options: dict[str, Any] | None) -> None:
        self.url = url.rstrip("/")
        self.options = options or {}
        self._systems: dict[int, tuple[Any, str]] = {}

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.url, self.options)

    def system(self) -> Any:
        return self._connected()[0]

    def key(self, name: str) -> str:
        return f"{self._connected()[1]}/{name}"

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        return self.system().cat_file(self.key(name), start=start, end=stop)

    def retried(self, name: str, attempt: Callable[[], Result], verb: str = "fetch") -> Result:
        """Raises FileNotFoundError and PermissionError at once, and StoreError when it gives up."""
        deadline = time.monotonic() + _GIVE_UP_SECONDS
        for number in range(1, _ATTEMPTS + 1):
            try:
                return attempt()
            except (FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError, StoreError):
                raise
            except Exception as error:  # every backend has errors of its own
                if getattr(error, "status", None) in (401, 403):
                    raise PermissionError(str(error)) from error
                if number == _ATTEMPTS or time.monotonic() > deadline:
                    cause = str(error) or type(error).__name__
                    raise StoreError(
                        f"can't {verb} {self.url}/{name}, after {number} attempts: {cause}"
                    ) from error
            time.sleep(_FIRST_PAUSE_SECONDS * 2**number * random.SystemRandom().uniform(0.25, 0.5))
        raise AssertionError

    def root(self) -> bytes:
        try:
            return self.retried(ROOT, lambda: self.read(ROOT))
        except (FileNotFoundError, NotADirectoryError):
            raise NoStore(f"there is no store at {self.url}: it has no zarr.json") from None
        except PermissionError as error:
            raise NoStore(
                f"access to {self.url} was refused: {error}. storage_options= takes credentials."
            ) from error

    def _connected(self) -> tuple[Any, str]:
        if os.getpid() not in self._systems:  # a parent's connections don't work in a forked child
            self._systems[os.getpid()] = self._connect()
        return self._systems[os.getpid()]

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        protocol, options = self.url.partition("://")[0], dict(self.options)
        try:
            # By default these clients wait for minutes, and retry beneath our own retries.
            if protocol in ("http", "https"):
                import aiohttp

                timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
                options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
            elif protocol in ("s3", "s3a"):
                limits = {"connect_timeout": _TIMEOUT_SECONDS, "read_timeout": _TIMEOUT_SECONDS}
                limits |= {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}  # type: ignore[dict-item]
                options["config_kwargs"] = {**limits, **options.get("config_kwargs", {})}
            system, root = fsspec.core.url_to_fs(self.url, **options)
        except (ImportError, ValueError, TypeError) as error:
            remedy = remote_hint(self.url) if isinstance(error, ImportError) else ""
            raise StoreError(f"can't open {self.url}: {error}{remedy}") from error
        if protocol in ("s3", "s3a"):
            system.retries = 1
        return system, root


class NoStore(StoreError):
    """The server answered, and has no store for us there."""


def is_remote_store(url: str) -> bool:
    try:
        return b'"fastimg"' in Connection(url, None).root()
    except NoStore:
        return False


def connect_remote(url: str, options: dict[str, Any] | None, limit: int | None) -> tuple[Files, Manifest]:
    connection = Connection(url, options)
    manifest = parse_manifest(connection.root(), connection.url)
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

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self._connection, self.digest, self.limit)

    def block_rows(self, spec: ArraySpec) -> int:
        return spec.chunk_rows

    def most_blocks(self, spec: ArraySpec) -> int:
        # An evicted chunk keeps its room on the disk for as long as it is mapped.
        return min(super().most_blocks(spec), max(2, self.limit // spec.chunk_bytes))

    def read_block(self, spec: ArraySpec, block: int) -> np.ndarray:
        checksums, (shard, place) = self.checksums(spec), divmod(block, spec.shard_chunks)
        name, size = spec.shard_name(shard), spec.chunk_bytes

        def is_right(content: Any, chunk: int = block) -> bool:
            return len(content) == size and xxhash.xxh3_64_intdigest(content) == checksums[chunk]

        def download() -> Any:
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
        self, key: str, name: str, turn: str, download: Callable[[], Any], is_right: Callable[[Any], bool]
    ) -> np.ndarray:
        def attempt() -> Any:
            if not is_right(content := download()):
                self.check_root()
                raise ValueError("what arrives doesn't match its checksum, so the store may be damaged")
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
        connection = self._connection
        return int(connection.retried(name, lambda: connection.system().size(connection.key(name))))

    def check_root(self) -> None:
        if fastimg_attributes(self._connection.root(), self.location).get("digest") != self.digest:
            raise self.replaced()


def _cache_name(spec: ArraySpec, piece: int | str) -> str:
    return f"{xxhash.xxh3_128_hexdigest(spec.digest.encode())}.{piece}"  # the digest itself is the store's to choose
