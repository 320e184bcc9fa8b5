"""A folder that is being written. Every file that a conversion makes goes through here."""

import ctypes
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

import numpy as np
import pyarrow as pa

Buffer = bytes | memoryview | np.ndarray
_SYNC_FILE_RANGE_WRITE = 2
_LEAST_MAPPED_BYTES = 1 << 17


def sync_folder(path: str) -> None:
    if os.name == "nt":  # Windows can't open a folder, and journals its entries anyway
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@cache
def _sync_file_range() -> Any:
    function = getattr(ctypes.CDLL(None), "sync_file_range", None) if sys.platform == "linux" else None
    if function is not None:
        function.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
    return function


def start_writing_back(file: IO[bytes]) -> None:
    """Lets the disk work while we do, so that the final sync has little left to wait for. Only a hint."""
    if (function := _sync_file_range()) is not None and isinstance(file, io.BufferedWriter):
        function(file.fileno(), 0, 0, _SYNC_FILE_RANGE_WRITE)


@dataclass(frozen=True)
class Folder:
    root: str
    durable: bool = True
    """Sync each file as it is closed. Scratch files, which carry checksums, go without."""

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        os.makedirs(os.path.dirname(self.path(name)), exist_ok=True)
        self.remove(name)  # a leftover may be a hard link into a live store
        with open(self.path(name), "xb", buffering=1 << 18) as file:
            yield file
            if self.durable:
                file.flush()
                os.fsync(file.fileno())

    def write(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1, sort_keys=True).encode() + b"\n")

    def read(self, name: str, start: int = 0, size: int = -1) -> bytes:
        with open(self.path(name), "rb") as file:
            file.seek(start)
            content = file.read(size)
        if len(content) < size:
            raise OSError(f"{self.path(name)} ends before byte {start + size:,}")
        return content

    def view(self, name: str, start: int, size: int) -> pa.Buffer:
        """Like `read`, but large content is mapped, and so takes no memory of its own."""
        if size < _LEAST_MAPPED_BYTES:
            return pa.py_buffer(self.read(name, start, size))
        with pa.memory_map(self.path(name)) as file:
            return file.read_buffer()[start : start + size]

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def sync(self) -> None:
        for folder, _, _ in os.walk(self.root, topdown=False):
            sync_folder(folder)
