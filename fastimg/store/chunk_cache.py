"""Downloaded chunks on the local disk, within a size limit, shared by all the machine's processes."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from fastimg.errors import StoreError
from fastimg.store.files import map_file
from fastimg.units import format_bytes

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
        path, passing = os.path.join(self.folder, "chunks", name), os.path.join(self.folder, "incoming")
        with self._explained(), self._exclusive():
            used = self._used()
            if used is None or used + len(content) > self.limit:
                used = self._make_room(len(content))
            # Counted first: a crash then leaves the count too high, which the next eviction mends.
            with open(os.path.join(self.folder, "used"), "w", encoding="ascii") as file:
                file.write(str(used + len(content)))
            try:
                with open(passing, "wb") as file:
                    file.write(content)
                os.replace(passing, path)
            finally:
                with suppress(OSError):
                    os.unlink(passing)
            return map_file(path)

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Keeps others from downloading the same thing meanwhile. It saves work, and guards nothing."""
        with self._explained():
            os.makedirs(os.path.join(self.folder, "turns"), exist_ok=True)
            lock = FileLock(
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
        found = []
        with suppress(FileNotFoundError), os.scandir(os.path.join(self.folder, "chunks")) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        return sorted(found)

    def _make_room(self, size: int) -> int:
        """Evicts a tenth more than it must, so that listing the files stays rare. Returns the bytes left."""
        files = self.files()
        used = sum(own for _, own, _ in files)
        for _, own, path in files if used + size > self.limit else ():
            if used + size <= self.limit * 9 // 10:
                break
            with suppress(OSError):
                os.unlink(path)
                used -= own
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
        with threads, FileLock(os.path.join(self.folder, "lock")).acquire(_WAIT_SECONDS, _POLL_SECONDS):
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
