"""The download cache: chunks of remote stores on the local disk, shared by all of the machine's processes."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import xxhash
from filelock import Timeout

from fastimg.errors import StoreError
from fastimg.format.folder import Folder
from fastimg.system.cache_settings import cache_folder, cache_limit
from fastimg.system.eviction import evict, files_in, total_bytes
from fastimg.system.locks import file_lock
from fastimg.system.memory_maps import map_file
from fastimg.system.units import format_bytes

_DEFAULT_LIMIT = 100 << 30
_DOWNLOAD_LOCKS = 1024
_WAIT_SECONDS = 60
_POLL_SECONDS = 0.002
_writing = {os.getpid(): threading.Lock()}


class ChunkCache:
    """A chunk's file is named by its array's digest, so it can never be mistaken for another store's data."""

    def __init__(self, limit: int) -> None:
        self._chunks = chunks_folder()
        self.folder = os.path.dirname(self._chunks)
        self.limit = limit

    def get(self, name: str) -> np.ndarray | None:
        path = os.path.join(self._chunks, name)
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
        # A temporary file that a crash leaves in this folder is evicted like any chunk.
        chunks = Folder(self._chunks, self._chunks, durable=False)
        with self._explaining_errors(), self._exclusive():
            used = self._used()
            if used is None or used + len(content) > self.limit:
                used = total_bytes(files := files_in(self._chunks))
                if used + len(content) > self.limit:
                    # Evict a tenth more than is needed, so that listing the files stays rare.
                    used -= total_bytes(evict(files, self.limit * 9 // 10 - len(content)))
            # Count before writing: a crash then leaves the count too high, which the next listing corrects.
            with open(os.path.join(self.folder, "used"), "w", encoding="ascii") as file:
                file.write(str(used + len(content)))
            chunks.write(name, content)
            return map_file(chunks.path(name))

    def clear(self) -> None:
        """A reader keeps what it has mapped, and fetches the rest again."""
        with self._explaining_errors(), self._exclusive():
            evict(files_in(self._chunks), 0)

    @contextmanager
    def download_lock(self, name: str) -> Iterator[None]:
        """Keeps other processes from downloading the same chunk. It only saves work, so a timeout is ignored."""
        with self._explaining_errors():
            os.makedirs(locks := os.path.join(self.folder, "turns"), exist_ok=True)
            lock = file_lock(
                os.path.join(locks, str(xxhash.xxh32_intdigest(name.encode()) % _DOWNLOAD_LOCKS))
            )
            with suppress(Timeout):
                lock.acquire(timeout=_WAIT_SECONDS, poll_interval=5 * _POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()

    def _used(self) -> int | None:
        """A running total of the bytes, which saves listing the files for each new chunk."""
        try:
            with open(os.path.join(self.folder, "used"), encoding="ascii") as file:
                return int(file.read())
        except (FileNotFoundError, ValueError):
            return None

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        os.makedirs(self._chunks, exist_ok=True)
        # By process, because a forked child may inherit a lock that a thread of its parent held.
        threads = _writing.setdefault(os.getpid(), threading.Lock())
        with threads, file_lock(os.path.join(self.folder, "lock")).acquire(_WAIT_SECONDS, _POLL_SECONDS):
            yield

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"can't write to the download cache {self.folder}: {error}. "
                "Free some space, lower cache_limit=, or point FASTIMG_CACHE at another disk."
            ) from error


def chunks_folder() -> str:
    return os.path.join(cache_folder(), "remote", "chunks")


def default_limit() -> int:
    """FASTIMG_CACHE_LIMIT, or a share of the disk's size. Free space would differ from one process to the next."""
    folder = cache_folder()
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return cache_limit() or min(_DEFAULT_LIMIT, shutil.disk_usage(folder).total // 10)
