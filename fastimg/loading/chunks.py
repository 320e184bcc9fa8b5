"""A store's rows, grouped by the chunk that they lie in, and the window of chunks that is in memory."""

import bisect
import math
import threading
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import cached_property, partial

import numpy as np
import xxhash

from fastimg.errors import DataWarning, UsageError
from fastimg.store.base_store import BaseStore
from fastimg.store.columns.base import Column, Extent, SelectedColumn, row_bytes
from fastimg.store.files import FEW_CHUNKS
from fastimg.store.indexing import as_array, compose
from fastimg.store.paging import blocks_of, huge_page_rows, page_in, page_out
from fastimg.store.roles import target_column
from fastimg.system.machine import memory_bytes, usable_cores
from fastimg.system.threads import Background, Pending
from fastimg.system.units import format_bytes, parse_bytes, require_int

_DEFAULT_WINDOW = 256
_LOCAL_THREADS, _REMOTE_THREADS = 8, 24
_MAX_TURN_SECONDS = 1  # the order of downloads is only a hint, and a forked child lacks the other threads
# Chunks with more rows than this keep the cores busy, so extra reader threads would only get in the way.
_MANY_ROWS = 256
_MAX_REPEATED_SHARE = 0.2  # the share of a remote store that an epoch may download twice
_MAX_CLASS_SKEW = 0.1
"""The chi-squared distance between a window's classes and the store's from which accuracy suffers."""


class Chunks:
    """Splits a store's rows where the widest column's chunks end, or at its huge pages where it has them.

    Only the boundaries are kept, unless the store is a selection whose rows are out of order.
    """

    def __init__(self, store: BaseStore, columns: list[str], *, may_join: bool = False) -> None:
        """`may_join` lets a remote store's chunks go several at a time, where that saves downloads."""
        self._columns: list[Column] = [store[name] for name in columns]
        widest = max(self._columns, key=row_bytes)
        base, data = getattr(widest, "base", widest), widest.spec.data
        is_dense = _has_array_row_per_item(widest)
        chunk_rows = data.chunk_rows if is_dense else max(1, data.chunk_rows * len(base) // max(data.rows, 1))
        shared = _shared_chunk_bytes(self._columns, widest) if may_join and widest.files.is_remote else 0
        all_bytes = chunk_rows * sum(map(row_bytes, self._columns))
        self.joined = max(1, math.ceil(shared / (_MAX_REPEATED_SHARE * max(all_bytes, 1))))
        chunk_rows *= self.joined
        self.rows = len(store)
        self.chunk_bytes = max(1, round(chunk_rows * row_bytes(widest)))
        self.download_bytes = round(self.joined * all_bytes) + shared if shared else self.chunk_bytes
        self._is_shared = bool(shared)
        self.remote_limit: int | None = getattr(widest.files, "limit", None)
        self._min_wide_bytes = row_bytes(widest) / 8
        self._paged = [
            (column, size)
            for column in self._columns
            if (size := row_bytes(column)) >= self._min_wide_bytes or column.files.is_remote
        ]
        """The columns that are read ahead, with the bytes of a row."""
        selected = widest.rows if isinstance(widest, SelectedColumn) else range(len(store))
        self.order: np.ndarray | None = None
        """The store's rows, chunk by chunk, unless they are in that order already."""
        edges = huge_page_rows(base)
        edges = np.arange(0, len(base), chunk_rows) if edges is None else edges
        if isinstance(selected, range) and selected.step == 1:
            inner_bounds = edges[(selected.start < edges) & (edges < selected.stop)] - selected.start
        else:
            chunk_of_row = np.searchsorted(edges, as_array(selected), "right")
            if (chunk_of_row[1:] < chunk_of_row[:-1]).any():
                self.order = np.argsort(chunk_of_row, kind="stable")
                chunk_of_row = chunk_of_row[self.order]
            inner_bounds = np.flatnonzero(np.diff(chunk_of_row)) + 1
        self.bounds = np.concatenate([[0], inner_bounds, [len(store)] if len(store) else []]).astype(np.int64)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def layout(self) -> str:
        """A hash of the boundaries. It differs between a local and a remote copy of a store, as their orders do."""
        return xxhash.xxh3_64_hexdigest(self.bounds.data)

    def rows_of(self, chunk: int) -> np.ndarray:
        start, stop = self.bounds[chunk : chunk + 2].tolist()
        return np.arange(start, stop) if self.order is None else self.order[start:stop]

    def extents(self, chunk: int) -> list[tuple[Extent, bool]]:
        """What to read for a chunk, and whether it is large enough to be worth releasing."""
        start, stop = self.bounds[chunk : chunk + 2].tolist()
        rows, extents = range(start, stop) if self.order is None else self.order[start:stop], []
        for column, size in self._paged:
            stored = compose(column.rows, rows) if isinstance(column, SelectedColumn) else rows
            first, last = sorted((stored[0], stored[-1])) if isinstance(stored, range) else _extremes(stored)
            # A column that a map added to a shuffled view is in another order, and is read on demand.
            if (last - first) * size <= 4 * self.chunk_bytes:
                extent = getattr(column, "base", column).extent(first, last)
                extents += [(extent, size >= self._min_wide_bytes)] if extent else []
        return extents

    def window(self, chunks: int | None, memory: int | str | None) -> int:
        """The window's size in chunks, from the user's `chunks=` or `memory=`."""
        if chunks is not None and memory is not None:
            raise UsageError("give either chunks= or memory=, not both")
        if memory is not None:
            if parse_bytes("memory", memory) < (smallest := self.chunk_bytes // self.joined):
                raise UsageError(
                    f"memory={memory!r} is smaller than one chunk, which has {format_bytes(smallest)}"
                )
            chunks = max(1, parse_bytes("memory", memory) // self.chunk_bytes)
        window = _DEFAULT_WINDOW if chunks is None else require_int("chunks", chunks)
        if self.remote_limit is None or self._room_for(window) <= self.remote_limit:
            return window
        message = (
            f"a window of {window} chunks needs {format_bytes(self._room_for(window))}, and the download cache "
            f"holds {format_bytes(self.remote_limit)}"
        )
        fitting = bisect.bisect_right(range(1, window), self.remote_limit, key=self._room_for)
        if not (self._is_shared and fitting):
            raise UsageError(f"{message}. Lower chunks= or memory=, or raise cache_limit=.")
        warnings.warn(f"{message}, so it has {fitting}. cache_limit= raises that", DataWarning, stacklevel=5)
        return fitting

    def _room_for(self, window: int) -> int:
        """The download cache that a window needs, with the chunks that come next and those still being read."""
        spare = 3 + window // 2 if self._is_shared else 2
        return min(window + spare, len(self)) * self.download_bytes


def _shared_chunk_bytes(columns: list[Column], widest: Column) -> int:
    """The bytes that two neighbouring chunks both download: a chunk of each array that is cut at other rows."""
    return sum(
        array.chunk_bytes
        for column in columns
        for array in filter(None, (column.spec.data, column.spec.index, column.spec.starts))
        if array.chunks
        > (1 if array is column.spec.data and row_bytes(column) >= row_bytes(widest) / 8 else FEW_CHUNKS)
        and not (
            _has_array_row_per_item(column)
            and _has_array_row_per_item(widest)
            and array.chunk_rows == widest.spec.data.chunk_rows
        )
    )


def _has_array_row_per_item(column: Column) -> bool:
    return column.spec.encoding == "dense" and column.spec.starts is None


def _extremes(rows: np.ndarray) -> tuple[int, int]:
    return int(rows.min()), int(rows.max())


class Pager:
    """Reads chunks on background threads, for one pass."""

    def __init__(self, chunks: Chunks, window: int, resident: dict[int, object]) -> None:
        """`resident` maps each chunk that is in memory to the objects that keep it there. EpochTracker share it."""
        self._chunks = chunks
        self._resident = resident
        self._reading: dict[int, Pending[None]] = {}
        self.ahead = max(1, window // 4)
        count = _LOCAL_THREADS
        if chunks.rows > _MANY_ROWS * len(chunks):
            count = min(max(usable_cores(), 2), count)
        if chunks.remote_limit is not None:  # downloads wait on the disk, so more can be under way
            room = chunks.remote_limit // chunks.download_bytes - window
            count, self.ahead = _REMOTE_THREADS, max(1, min(max(self.ahead, 2 * _REMOTE_THREADS), room // 3))
        self._threads = Background(count, "fastimg-reader")
        self._downloads = Background(_REMOTE_THREADS, "fastimg-download")
        self._last_queued: threading.Event | None = None

    def request(self, chunk: int) -> None:
        if chunk not in self._resident and chunk not in self._reading:
            before, self._last_queued = self._last_queued, threading.Event()
            self._reading[chunk] = self._threads.submit(
                partial(self._page_in, chunk, before, self._last_queued)
            )

    def wait_for(self, chunks: list[int]) -> None:
        for chunk in chunks:
            self.request(chunk)
        for chunk in chunks:
            if (reading := self._reading.pop(chunk, None)) is not None:
                reading.result()

    def release(self, chunk: int) -> None:
        if chunk in self._resident:
            del self._resident[chunk]
            self._threads.submit(partial(self._page_out, chunk))

    def keep_only(self, chunks: set[int]) -> None:
        for chunk in set(self._resident) - chunks:
            self.release(chunk)

    def stop(self) -> None:
        while self._reading:
            self._reading.popitem()[1].cancel()
        self._threads.stop()
        self._downloads.stop()
        self._last_queued = None

    def _page_in(self, chunk: int, before: threading.Event | None, queued: threading.Event) -> None:
        """Downloads queue in the order of the requests: after `before` is set, and then this sets `queued`.

        On a slow link, the chunk that is needed next would otherwise arrive no sooner than the last one ahead.
        """
        try:
            extents = [extent for extent, _ in self._chunks.extents(chunk)]
            blocks = [
                (extent[0], block)
                for extent in extents
                if extent[0].files.is_remote
                for block in blocks_of(extent)
            ]
            if blocks and before is not None:
                before.wait(_MAX_TURN_SECONDS)
            downloads = [self._downloads.submit(partial(array.block, block)) for array, block in blocks]
        finally:
            queued.set()
        for extent in extents:
            if not extent[0].files.is_remote:
                page_in(extent)
        self._resident[chunk] = [download.result() for download in downloads]  # they last while they are held

    def _page_out(self, chunk: int) -> None:
        for extent, is_wide in self._chunks.extents(chunk):
            if is_wide:
                page_out(extent)


def exceeds_memory(columns: Iterable[Column]) -> bool:
    return sum(row_bytes(column) * len(column) for column in columns) > memory_bytes()


def warn_of_full_shuffle(path: str) -> None:
    warnings.warn(
        f"{path} is larger than this machine's memory, so a full shuffle will wait on the disk for nearly "
        'every row. Use fastimg.ChunkShuffleSampler, or Loader(shuffle="chunks").',
        DataWarning,
        stacklevel=3,
    )


def warn_if_lopsided(store: BaseStore, chunks: Chunks, window: int, world_size: int) -> None:
    """Samples a few chunks, to see whether rows in one chunk share a label more often than rows in two."""
    try:
        name = target_column(store, "")
    except UsageError:
        return
    window *= world_size  # gradients are averaged over the ranks' windows
    if name is None or len(store[name].shape) > 1 or window >= len(chunks):
        return
    same_pairs = pairs = 0
    counts: Counter[str] = Counter()
    for chunk in np.unique(np.linspace(0, len(chunks) - 1, 32).astype(int)).tolist():
        rows = chunks.rows_of(chunk)
        labels = Counter(map(str, store[name].take(rows[:: len(rows) // 128 + 1])))
        same_pairs += sum(n * (n - 1) for n in labels.values())
        pairs += labels.total() * (labels.total() - 1)
        counts += labels
    by_chance = sum(n * n for n in counts.values()) / counts.total() ** 2
    expected = by_chance * pairs
    if same_pairs < expected + 6 * expected**0.5 + 8:  # no more than chance would give
        return
    classes = max(1 / by_chance, len(store[name].spec.classes or ()))
    if (same_pairs / pairs * classes - 1) * (1 / window - 1 / len(chunks)) > _MAX_CLASS_SKEW:
        warnings.warn(
            f"the rows of {store.path} are grouped by {name!r}, so batches from a window of {window} chunks will be "
            "lopsided, which costs accuracy. Convert with shuffle=SEED (--shuffle), or use a larger window.",
            DataWarning,
            stacklevel=3,
        )
