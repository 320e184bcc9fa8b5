"""Mapping files through the C library. Python's own mmap keeps a descriptor open, and can't reach past a file's end."""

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
    """`access` is one of mmap's. The mapping starts on a huge page, so that the system can use those."""
    with open(path, "r+b" if access == mmap.ACCESS_WRITE else "rb", buffering=0) as file:
        room = _mmap(None, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        unmap, is_read_only = (
            OnDrop(partial(_libc().munmap, room, size + HUGE_PAGE)),
            access == mmap.ACCESS_READ,
        )
        protection = mmap.PROT_READ | (0 if is_read_only else mmap.PROT_WRITE)
        sharing = mmap.MAP_PRIVATE if access == mmap.ACCESS_COPY else mmap.MAP_SHARED
        address = _mmap(
            room + -room % HUGE_PAGE, size, protection, sharing | _MAP_FIXED, file.fileno(), offset
        )
    interface = {"data": (address, is_read_only), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, unmap=unmap))


def advise(mapped: np.ndarray, advice: str) -> bool:
    """Whether the system took the advice."""
    number = getattr(mmap, advice, _LINUX_ADVICE.get(advice) if sys.platform == "linux" else None)
    before = mapped.ctypes.data % mmap.PAGESIZE
    return (
        number is not None
        and len(mapped) > 0
        and _libc().madvise(mapped.ctypes.data - before, len(mapped) + before, number) == 0
    )
