"""Access to a store's files: the `Files` interface, and `LocalFiles`, which maps them from a local disk."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import MappingProxyType

import numpy as np

from fastimg.errors import StoreError
from fastimg.format.layout import ArraySpec
from fastimg.format.manifest import ROOT, Manifest
from fastimg.format.validate import MAX_ROOT_BYTES, check_shard, fastimg_attributes, parse_manifest
from fastimg.system.finalizers import OnDrop
from fastimg.system.memory_maps import map_file

try:
    import fcntl
except ImportError:  # Windows refuses by itself to move a folder with mapped files
    fcntl = None  # type: ignore[assignment]


class InUseLock:
    """Marks a cached store as in use. Readers share the lock, and pruning needs it exclusively.

    It is an `flock` on a file beside the store, so it ends with its process, however that happens.
    """

    def __init__(self, store: str, *, create: bool = False, exclusive: bool = False) -> None:
        """Without `create`, nothing is locked if the lock file is missing: such a store isn't in the cache."""
        self.path = f"{store}.use"
        self._closer: OnDrop | None = None
        self.is_taken = fcntl is None
        with suppress(OSError):
            if create:
                os.makedirs(os.path.dirname(store), exist_ok=True)
            while not self.is_taken:
                self.release()
                descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o666)
                self._closer = OnDrop(partial(os.close, descriptor))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
                self.is_taken = os.fstat(descriptor).st_nlink > 0  # else it was pruned while we waited

    def __enter__(self) -> "InUseLock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._closer = None


FEW_CHUNKS = 32
"""A remote array of at most this many chunks, such as a column of labels, stays mapped whole."""


def _read_root(path: str) -> bytes:
    try:
        with open(os.path.join(path, ROOT), "rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_ROOT_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        if not os.path.exists(path):
            raise StoreError(f"there is no store at {path}: the path does not exist") from None
        raise StoreError(
            f"{path} is not a fastimg store: it has no zarr.json. Make one with: fastimg convert SOURCE DEST"
        ) from None
    except OSError as error:
        raise StoreError(f"can't read {path}: {error}") from error


def read_manifest(path: str) -> Manifest:
    return parse_manifest(_read_root(path), path)


def is_store(path: str) -> bool:
    """Whether fastimg wrote this folder, whatever its state or format version."""
    try:
        fastimg_attributes(_read_root(path), path)
    except StoreError:
        return False
    return True


class Files(ABC):
    """Serves a store's arrays in blocks: runs of rows that are contiguous in memory."""

    location: str
    digest: str
    is_remote = False
    options: Mapping[str, object] = MappingProxyType({})
    """The conversion's options. They aren't pickled, so that workers repeat no warning about them."""

    def max_blocks(self, spec: ArraySpec) -> int:
        """How many blocks of one array may stay mapped. Linux allows a process 65,530 mappings."""
        return 16384

    @abstractmethod
    def block_rows(self, spec: ArraySpec) -> int: ...

    @abstractmethod
    def read_block(self, spec: ArraySpec, block: int) -> np.ndarray:
        """The block's bytes, perhaps with padding after them."""

    @abstractmethod
    def read_bytes(self, name: str, start: int, stop: int) -> bytes | memoryview:
        """Verifies no checksum, and bypasses fastimg's caches. The result is valid until this thread's next call."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def check_root(self) -> None:
        """Raises if the location now has another store."""

    def replaced(self) -> StoreError:
        return StoreError(
            f"{self.location} was replaced or appended to after it was opened. Open it again to go on."
        )


class LocalFiles(Files):
    def __init__(self, location: str, digest: str) -> None:
        self.location = location
        self.digest = digest
        self._checked_root = b""
        self._hold = InUseLock(location)
        self._buffers = threading.local()

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.location, self.digest)

    def block_rows(self, spec: ArraySpec) -> int:
        return spec.shard_rows

    def read_block(self, spec: ArraySpec, block: int) -> np.ndarray:
        path = os.path.join(self.location, spec.shard_name(block))
        # Checked before and after mapping, so that the shard can't come from a store that replaced this one.
        self.check_root()
        try:
            content = map_file(path)
        except OSError as error:
            self.check_root()
            cause = "is missing" if isinstance(error, FileNotFoundError) else f"can't be read ({error})"
            raise StoreError(f"{path} {cause}. Copy or convert the store again.") from error
        self.check_root()
        check_shard(spec, block, content, self.location)
        return content

    def check_last_shard(self, spec: ArraySpec) -> None:
        """Checks only the shard's size, which costs far less than mapping it. The rest is checked when it is read."""
        shard = spec.shards - 1
        with suppress(OSError):
            if self.size(spec.shard_name(shard)) == spec.shard_bytes(shard):
                return
        self.read_block(spec, shard)  # raises, with the cause

    def read_bytes(self, name: str, start: int, stop: int) -> memoryview:
        if len(getattr(self._buffers, "view", b"")) < stop - start:  # fresh memory costs more than the read
            self._buffers.view = memoryview(bytearray(stop - start))
        with open(os.path.join(self.location, name), "rb") as file:
            if start >= stop:
                return memoryview(b"")
            file.seek(start)
            buffer = self._buffers.view[: stop - start]
            return buffer[: file.readinto(buffer)]

    def size(self, name: str) -> int:
        return os.path.getsize(os.path.join(self.location, name))

    def check_root(self) -> None:
        root = _read_root(self.location)
        if root != self._checked_root:
            if fastimg_attributes(root, self.location).get("digest") != self.digest:
                raise self.replaced()
            self._checked_root = root
