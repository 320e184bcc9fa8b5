"""Bringing rows into memory ahead of their use, and letting them go afterwards."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from fastimg.store.array import BlockArray
from fastimg.store.columns.arrays import DenseColumn, PackedColumn
from fastimg.store.columns.base import Column, Extent
from fastimg.store.columns.image_files import ImageFileColumn
from fastimg.system.memory_maps import HUGE_PAGE, advise, map_file

_MAX_SEARCHED_ROWS = 1 << 23
_HINT_BYTES = 1 << 20  # the system cuts a longer read-ahead hint short
_MAX_HUGE_MAPPINGS = 4096  # the system limits a process's mappings
_huge_mappings: WeakKeyDictionary[BlockArray, dict[int, np.ndarray]] = WeakKeyDictionary()


def huge_page_rows(column: Column) -> np.ndarray | None:
    """The first row in each huge page of a local column's files. None if reading by huge pages wouldn't pay.

    The system spends twenty times as long on a huge page's worth of small ones, which on a fast
    disk is what limits an epoch.
    """
    data = column.spec.data
    if column.files.is_remote or data.chunk_bytes < HUGE_PAGE // 2 or data.chunks < 2:
        return None
    in_shard = np.unique(-(-np.arange(0, data.shard_rows * data.row_bytes, HUGE_PAGE) // data.row_bytes))
    edges = (np.arange(data.shards)[:, None] * data.shard_rows + in_shard[in_shard < data.shard_rows]).ravel()
    if isinstance(column, PackedColumn | ImageFileColumn) and len(column) <= _MAX_SEARCHED_ROWS:
        return np.unique(np.searchsorted(column.index.span(0, len(column))[:, 0], edges))
    return edges if isinstance(column, DenseColumn) else None


def blocks_of(extent: Extent) -> list[int]:
    return [block for _, block, _, _ in _pieces(extent)]


def page_in(extent: Extent) -> None:
    """Brings a local store's rows into memory."""
    for array, block, start, stop in _pieces(extent):
        content = array.block(block).reshape(-1).view(np.uint8)
        start, stop, huge = _byte_range(array, start, stop)
        for first, last in ((start, huge.start), (huge.stop, stop)) if huge else ((start, stop),):
            for done in range(first, last, _HINT_BYTES):
                advise(content[done : min(done + _HINT_BYTES, last)], "MADV_WILLNEED")
        if huge and (whole := _mapped_for_huge_pages(array, block)) is not None:
            pages = whole[huge.start : huge.stop]
            # Unmapped at once, as the system doesn't evict a page that is mapped.
            advise(pages, "MADV_DONTNEED" if advise(pages, "MADV_POPULATE_READ") else "MADV_WILLNEED")
        elif huge:
            advise(content[huge.start : huge.stop], "MADV_WILLNEED")
        if not advise(content[start:stop], "MADV_POPULATE_READ"):
            content[start : stop : mmap.PAGESIZE].max()


def page_out(extent: Extent) -> None:
    """Drops the rows from this process's memory and from the page cache."""
    for array, block, start, stop in _pieces(extent):
        if array.files.is_remote:
            array.forget(block)
            continue
        start, stop, huge = _byte_range(array, start, stop)
        if huge:
            start, stop = min(start, huge.start), max(stop, huge.stop)
        else:
            start += -start % mmap.PAGESIZE
        advise(array.block(block).reshape(-1).view(np.uint8)[start:stop], "MADV_DONTNEED")
        if hasattr(os, "posix_fadvise") and start < stop:
            with suppress(OSError), open(_path(array, block), "rb", buffering=0) as file:
                os.posix_fadvise(
                    file.fileno(), start, stop - start + -stop % mmap.PAGESIZE, os.POSIX_FADV_DONTNEED
                )


def _mapped_for_huge_pages(array: BlockArray, shard: int) -> np.ndarray | None:
    """A second mapping of a shard, so that reads through the first stay small. None without huge pages."""
    mappings = _huge_mappings.setdefault(array, {})
    if (whole := mappings.get(shard)) is None:
        try:
            whole = map_file(_path(array, shard))
        except OSError:
            return None
        if not (advise(whole, "MADV_HUGEPAGE") and advise(whole, "MADV_RANDOM")):
            return None
        if len(mappings) < _MAX_HUGE_MAPPINGS:
            mappings[shard] = whole
    return whole


def _path(array: BlockArray, shard: int) -> str:
    return os.path.join(array.files.location, array.spec.shard_name(shard))


def _byte_range(array: BlockArray, start: int, stop: int) -> tuple[int, int, range]:
    """The rows' bytes in their file, and the bytes of the huge pages that they fill or nearly fill."""
    start, stop, slack = start * array.spec.row_bytes, stop * array.spec.row_bytes, HUGE_PAGE // 8
    first_page, last_page = -((slack - start) // HUGE_PAGE), (stop + slack) // HUGE_PAGE
    return start, stop, range(first_page * HUGE_PAGE, last_page * HUGE_PAGE)


def _pieces(extent: Extent) -> Iterator[tuple[BlockArray, int, int, int]]:
    """Each block of the extent, with the range of its rows that the extent covers."""
    array, start, stop = extent
    size = array.block_rows
    for block in range(start // size, -(-stop // size)) if start < stop else ():
        yield array, block, max(start - block * size, 0), min(stop - block * size, size)
