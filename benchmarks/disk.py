"""Putting files out of the page cache, and the disk's own rate. Linux only."""

import ctypes
import gc
import mmap
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

_LEFT_BYTES = 2 << 20


def files_at(path):
    return [
        own for own in (Path(path), *sorted(Path(path).rglob("*"))) if own.is_file() and own.stat().st_size
    ]


def evict(path):
    gc.collect()  # pages that are still mapped can't be dropped
    for _ in range(20):
        for own in files_at(path):
            with open(own, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if (left := resident_bytes(path)) < _LEFT_BYTES:
            return
        time.sleep(0.05)  # nor can those that are still being read
    sys.exit(f"{left:,} bytes of {path} can't be evicted")


def resident_bytes(path):
    total = 0
    for own in files_at(path):
        with open(own, "rb") as file:  # not through pyarrow, which would start to read it
            content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        pages = np.zeros(-(-len(content) // mmap.PAGESIZE), np.uint8)
        ctypes.CDLL(None).mincore(
            ctypes.c_void_p(content.ctypes.data), ctypes.c_size_t(len(content)), pages.ctypes
        )
        total += int((pages & 1).sum()) * mmap.PAGESIZE
    return total


def read_in_order(path):
    """The disk's sequential rate: large direct reads, so that no copy or cache is in the way."""
    buffer = mmap.mmap(-1, 16 << 20)
    for own in files_at(path):
        descriptor = os.open(own, os.O_RDONLY | os.O_DIRECT)
        while os.readv(descriptor, [buffer]) == len(buffer):
            pass
        os.close(descriptor)


def read_at_once(path, readers=8):
    """The most that the disk gives: several large direct reads in flight."""

    def read_share(reader):
        buffer = mmap.mmap(-1, step)
        for own in files_at(path):
            descriptor = os.open(own, os.O_RDONLY | os.O_DIRECT)
            for start in range(reader * step, own.stat().st_size, readers * step):
                os.preadv(descriptor, [buffer], start)
            os.close(descriptor)

    step = 4 << 20
    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(read_share, range(readers)))
