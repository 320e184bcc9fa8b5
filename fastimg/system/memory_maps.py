"""Files as memory-mapped arrays. Python's `mmap` is not used, as it keeps a file descriptor open for each mapping.

There are two functions because neither can do the other's job. Stores must be readable on Windows too, so `map_file`
uses pyarrow. The file cache and shared memory need what pyarrow lacks: copy-on-write, alignment to a huge page, and
mapping past the end of a growing file. So `map_range` calls the C library, and works only on POSIX systems.
"""

import ctypes
import mmap
import os
import sys
from functools import cache, partial
from types import SimpleNamespace

import numpy as np

from fastimg.system.finalizers import OnDrop

HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_LINUX_ADVICE = {"MADV_POPULATE_READ": 22, "MADV_POPULATE_WRITE": 23, "MADV_COLLAPSE": 25}


def map_file(path: str) -> np.ndarray:
    """A whole file as read-only bytes."""
    import pyarrow as pa

    with pa.memory_map(path) as file:
        return np.frombuffer(memoryview(file.read_buffer()).toreadonly(), np.uint8)


@cache
def _libc() -> ctypes.CDLL:
    libc, span = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes, libc.mmap.restype = (*span, *[ctypes.c_int] * 3, ctypes.c_int64), ctypes.c_ssize_t
    libc.munmap.argtypes, libc.madvise.argtypes = span, (*span, ctypes.c_int)
    return libc


def _mmap(*arguments: int | None) -> int:
    if (address := _libc().mmap(*arguments)) == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return address


def map_range(path: str, offset: int, size: int, access: int) -> np.ndarray:
    """`access` is an `mmap.ACCESS_*` constant. The address is aligned, so that the system can use huge pages."""
    with open(path, "r+b" if access == mmap.ACCESS_WRITE else "rb", buffering=0) as file:
        reserved = _mmap(None, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        unmap = OnDrop(partial(_libc().munmap, reserved, size + HUGE_PAGE))
        is_read_only = access == mmap.ACCESS_READ
        protection = mmap.PROT_READ | (0 if is_read_only else mmap.PROT_WRITE)
        sharing = mmap.MAP_PRIVATE if access == mmap.ACCESS_COPY else mmap.MAP_SHARED
        address = _mmap(
            reserved + -reserved % HUGE_PAGE, size, protection, sharing | _MAP_FIXED, file.fileno(), offset
        )
    interface = {"data": (address, is_read_only), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, unmap=unmap))


def advise(mapped: np.ndarray, advice: str) -> bool:
    """Calls `madvise` with the constant of that name. False if the system lacks or refuses it."""
    number = getattr(mmap, advice, _LINUX_ADVICE.get(advice) if sys.platform == "linux" else None)
    before = mapped.ctypes.data % mmap.PAGESIZE
    return (
        number is not None
        and len(mapped) > 0
        and _libc().madvise(mapped.ctypes.data - before, len(mapped) + before, number) == 0
    )
