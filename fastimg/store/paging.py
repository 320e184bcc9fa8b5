"""Bringing rows into memory ahead of their use, and letting them go afterwards."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from fastimg.store.array import BlockArray
from fastimg.store.arrow_column import ArrowColumn
from fastimg.store.columns import Column, DenseColumn, ListColumn, PackedColumn

Extent = tuple[BlockArray, int, int]
"""An array, and a run of its rows."""
_HINT_BYTES = 1 << 20  # the system cuts a longer read-ahead hint short


def extent_of(column: Column, first: int, last: int) -> Extent | None:
    """The data behind rows `first` to `last` of a column that is not a selection."""
    if isinstance(column, DenseColumn):
        return column.data, first, last + 1
    if isinstance(column, PackedColumn):
        (start, *_), (offset, *shape) = column.index.row(first).tolist(), column.index.row(last).tolist()
        limit = column.spec.data.rows
        return column.data, min(max(start, 0), limit), min(offset + int(np.prod(shape, dtype=float)), limit)
    if isinstance(column, ListColumn):
        start, stop = int(column.starts.row(first)), int(column.starts.row(last + 1))
        return extent_of(column.items, start, stop - 1) if 0 <= start < stop <= len(column.items) else None
    assert isinstance(column, ArrowColumn)
    return extent_of(column.blobs, *(np.searchsorted(column.starts, [first, last], "right") - 1).tolist())


def page_in(extent: Extent) -> None:
    """Returns once the rows are in memory, or for a remote store, on the local disk."""
    for array, block, start, stop in _pieces(extent):
        content = array.block(block)[start:stop].reshape(-1).view(np.uint8)
        if not array.files.is_remote:
            for done in range(0, len(content), _HINT_BYTES):
                _advise(content[done : done + _HINT_BYTES], "MADV_WILLNEED", inward=False)
            content[:: mmap.PAGESIZE].max()


def page_out(extent: Extent) -> None:
    for array, block, start, stop in _pieces(extent):
        if array.files.is_remote:
            array.forget(block)
            continue
        _advise(array.block(block)[start:stop], "MADV_DONTNEED", inward=True)
        if hasattr(os, "posix_fadvise"):
            path, size = (
                os.path.join(array.files.location, array.spec.shard_name(block)),
                array.spec.row_bytes,
            )
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), start * size, (stop - start) * size, os.POSIX_FADV_DONTNEED)


def _pieces(extent: Extent) -> Iterator[tuple[BlockArray, int, int, int]]:
    array, start, stop = extent
    size = array.block_rows
    for block in range(start // size, -(-stop // size)) if start < stop else ():
        yield array, block, max(start - block * size, 0), min(stop - block * size, size)


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def _advise(mapped: np.ndarray, advice: str, *, inward: bool) -> None:
    if hasattr(mmap, advice):
        start, stop, page = mapped.ctypes.data, mapped.ctypes.data + mapped.nbytes, mmap.PAGESIZE
        start, stop = (start + -start % page, stop - stop % page) if inward else (start - start % page, stop)
        if start < stop:
            _madvise()(start, stop - start, getattr(mmap, advice))
