"""A folder that is being written. Every file that a conversion makes goes through here."""

import ctypes
import errno
import io
import itertools
import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import IO

import numpy as np
import pyarrow as pa
import xxhash

Buffer = bytes | memoryview | np.ndarray
_SYNC_FILE_RANGE_WRITE = 2
_MIN_MAPPED_BYTES = 1 << 17
_BLOCK_BYTES = 1 << 18
# How network shares and FUSE mounts say that they have no way to sync a folder. Other errors are failures.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)


def sync_folder(path: str) -> None:
    if os.name == "nt":  # Windows can't open a folder, and journals its entries anyway
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)


@cache
def _sync_file_range() -> Callable[[int, int, int, int], int] | None:
    function = getattr(ctypes.CDLL(None), "sync_file_range", None) if sys.platform == "linux" else None
    if function is not None:
        function.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
    return function


def start_writing_back(file: IO[bytes]) -> None:
    """Asks the kernel to start writing the file to disk now, so that the final sync is short."""
    if (function := _sync_file_range()) is not None and isinstance(file, io.BufferedWriter):
        function(file.fileno(), 0, 0, _SYNC_FILE_RANGE_WRITE)


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=1, sort_keys=True).encode() + b"\n"


def write_atomically(path: str, text: str) -> None:
    """Doesn't sync, so use it only for a file that can be recreated."""
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    Folder(folder, folder, durable=False).write(name, text.encode())


@dataclass(frozen=True)
class Folder:
    """A file appears under its name only when it is whole, so a task may be killed, or run twice at once."""

    root: str
    temporary_folder: str = ""
    """Holds files while they are written. Once it is gone, a worker left from an old run can't write."""
    durable: bool = True
    """Sync each file as it is closed. Scratch files skip this, because they carry checksums."""

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        temporary = os.path.join(self.temporary_folder, secrets.token_hex(8))
        folder = os.path.dirname(self.path(name))
        try:
            with open(temporary, "xb", buffering=1 << 18) as file:
                yield file
                if self.durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.makedirs(folder, exist_ok=True)
            os.replace(temporary, self.path(name))
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        if self.durable:
            sync_folder(folder)

    def write(self, name: str, content: bytes | memoryview) -> None:
        with self.create(name) as file:
            file.write(content)

    def write_json(self, name: str, value: object) -> None:
        self.write(name, json_bytes(value))

    def link(self, name: str, source: "Folder") -> None:
        """Hard-links a file of `source`, or copies it if the filesystem has no hard links."""
        os.makedirs(os.path.dirname(self.path(name)), exist_ok=True)
        try:
            os.link(os.path.realpath(source.path(name)), self.path(name))
        except OSError:
            with open(source.path(name), "rb") as original, self.create(name) as copy:
                shutil.copyfileobj(original, copy, _BLOCK_BYTES)

    def read(self, name: str, start: int = 0, size: int = -1) -> bytes:
        with open(self.path(name), "rb") as file:
            file.seek(start)
            content = file.read(size)
        if len(content) < size:
            raise OSError(f"{self.path(name)} ends before byte {start + size:,}")
        return content

    def read_each(self, ranges: Iterable[tuple[str, int, int]]) -> Iterator[bytes]:
        return itertools.starmap(self.read, ranges)

    def view_each(self, ranges: Iterable[tuple[str, int, int]]) -> Iterator[pa.Buffer]:
        """Like `read_each`, but large content is mapped, and so takes no memory of its own."""
        for name, start, size in ranges:
            if size < _MIN_MAPPED_BYTES:
                yield pa.py_buffer(self.read(name, start, size))
            else:
                with pa.memory_map(self.path(name)) as file:
                    content = file.read_buffer()
                yield content[start : start + size]

    def is_intact(self, name: str, checksum: int) -> bool:
        """Raises FileNotFoundError if there is no such file."""
        hasher, block = xxhash.xxh3_64(), memoryview(bytearray(_BLOCK_BYTES))
        with open(self.path(name), "rb", buffering=0) as file:
            while size := file.readinto(block):
                hasher.update(block[:size])
        return hasher.intdigest() == checksum

    def sizes(self, below: str = "") -> dict[str, int]:
        """The size of every file, by name."""
        sizes, prefix = {}, f"{below}/" if below else ""
        try:
            entries = list(os.scandir(self.path(below)))
        except FileNotFoundError:
            return {}
        for entry in entries:
            name = prefix + entry.name
            sizes.update(self.sizes(name) if entry.is_dir() else {name: entry.stat().st_size})
        return sizes

    def remove(self, names: Iterable[str]) -> None:
        folders = set()
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(self.path(name))
                folders.add(os.path.dirname(self.path(name)))
        for folder in folders if self.durable else ():
            sync_folder(folder)

    def sync(self, below: str = "") -> None:
        """Makes the folders durable, and drops the empty ones."""
        with os.scandir(self.path(below)) as entries:
            folders = [os.path.join(below, entry.name) for entry in entries if entry.is_dir()]
        for folder in folders:
            self.sync(folder)
        if os.listdir(self.path(below)):
            sync_folder(self.path(below))
        else:
            os.rmdir(self.path(below))
