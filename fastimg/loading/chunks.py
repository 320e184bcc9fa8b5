"""A store's rows, grouped by the chunk that they lie in, and the window of chunks that is in memory."""

import warnings
from collections import Counter
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from fastimg.errors import DataWarning, UsageError
from fastimg.loading.background import Background, Pending
from fastimg.store.columns import Column, SelectedColumn, row_bytes
from fastimg.store.indexing import as_array, compose
from fastimg.store.paging import Extent, extent_of, huge_page_rows, page_in, page_out
from fastimg.store.store import Store, target_column
from fastimg.units import format_bytes, memory_bytes, parse_bytes, require_int, usable_cores

DEFAULT_WINDOW = 256
_LOCAL_THREADS, _REMOTE_THREADS = 8, 24
_MANY_ROWS = 256  # in a chunk. So many keep the cores busy, and more readers than cores only get in the way
_LOPSIDED = 0.1
"""The chi-squared distance between a window's classes and the store's from which accuracy suffers."""


class Chunks:
    """Chunks are those of the widest column, moved to its huge pages where it has them.

    Only their boundaries are kept, unless the store is a selection."""

    def __init__(self, store: Store, columns: list[str]) -> None:
        self._columns: list[Column] = [store[name] for name in columns]
        widest = max(self._columns, key=row_bytes)
        base, data = getattr(widest, "base", widest), widest.spec.data
        is_dense = widest.spec.index is None and widest.spec.starts is None
        unit = data.chunk_rows if is_dense else max(1, data.chunk_rows * len(base) // max(data.rows, 1))
        self.rows = len(store)
        self.chunk_bytes = max(1, round(unit * row_bytes(widest)))
        self.remote_limit: int | None = getattr(widest.files, "limit", None)
        self._wide = row_bytes(widest) / 8
        selected = widest.rows if isinstance(widest, SelectedColumn) else range(len(store))
        self.order: np.ndarray | None = None
        """The store's rows, chunk by chunk, unless they are in that order already."""
        edges = huge_page_rows(base)
        edges = np.arange(0, len(base), unit) if edges is None else edges
        if isinstance(selected, range) and selected.step == 1:
            inner = edges[(selected.start < edges) & (edges < selected.stop)] - selected.start
        else:
            numbers = np.searchsorted(edges, as_array(selected), "right")
            self.order = np.argsort(numbers, kind="stable") if (numbers[1:] < numbers[:-1]).any() else None
            inner = np.flatnonzero(np.diff(numbers if self.order is None else numbers[self.order])) + 1
        self.bounds = np.concatenate([[0], inner, [len(store)] if len(store) else []]).astype(np.int64)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def layout(self) -> str:
        """Differs between a local and a remote copy of a store, whose orders therefore differ too."""
        return xxhash.xxh3_64_hexdigest(self.bounds.data)

    def rows_of(self, chunk: int) -> np.ndarray:
        start, stop = self.bounds[chunk : chunk + 2].tolist()
        return np.arange(start, stop) if self.order is None else self.order[start:stop]

    def extents(self, chunk: int) -> list[tuple[Extent, bool]]:
        """What to read for a chunk, and whether it is large enough to be worth releasing."""
        rows, found = self.rows_of(chunk), []
        for column in self._columns:
            is_wide = row_bytes(column) >= self._wide
            if is_wide or column.files.is_remote:
                own = as_array(compose(column.rows, rows)) if isinstance(column, SelectedColumn) else rows
                first, last = int(own.min()), int(own.max())
                # A column that a map added to a shuffled view is in another order, and is read on demand.
                if (last - first) * row_bytes(column) <= 4 * self.chunk_bytes:
                    extent = extent_of(getattr(column, "base", column), first, last)
                    found += [(extent, is_wide)] if extent else []
        return found

    def window(self, chunks: Any, memory: Any) -> int:
        if chunks is not None and memory is not None:
            raise UsageError("give either chunks= or memory=, not both")
        if memory is not None and (chunks := parse_bytes("memory", memory) // self.chunk_bytes) < 1:
            raise UsageError(
                f"memory={memory!r} is smaller than one chunk, which has {format_bytes(self.chunk_bytes)}"
            )
        window = DEFAULT_WINDOW if chunks is None else require_int("chunks", chunks)
        needed = min(window + 2, len(self)) * self.chunk_bytes
        if self.remote_limit is not None and needed > self.remote_limit:
            raise UsageError(
                f"a window of {window} chunks needs {format_bytes(needed)}, and the download cache holds "
                f"{format_bytes(self.remote_limit)}. Lower chunks= or memory=, or raise cache_limit=."
            )
        return window


class Pager:
    """Reads chunks on background threads, for one pass."""

    def __init__(self, chunks: Chunks, window: int, resident: set[int]) -> None:
        """`resident` has the chunks that were read and not released. It goes from each pass to the next."""
        self._chunks = chunks
        self._resident = resident
        self._reading: dict[int, Pending[None]] = {}
        self.ahead = max(1, window // 4)
        count = _LOCAL_THREADS
        if chunks.rows > _MANY_ROWS * len(chunks):
            count = min(max(usable_cores(), 2), count)
        if chunks.remote_limit is not None:  # downloads wait on the disk, so more can be under way
            room = chunks.remote_limit // chunks.chunk_bytes - window
            count, self.ahead = _REMOTE_THREADS, max(1, min(max(self.ahead, 2 * _REMOTE_THREADS), room // 3))
        self._threads = Background(count, "fastimg-reader")

    def request(self, chunk: int) -> None:
        if chunk not in self._resident and chunk not in self._reading:
            self._reading[chunk] = self._threads.submit(partial(self._page_in, chunk))

    def wait(self, chunk: int) -> None:
        self.request(chunk)
        if (reading := self._reading.pop(chunk, None)) is not None:
            reading.result()

    def release(self, chunk: int) -> None:
        if chunk in self._resident:
            self._resident.discard(chunk)
            self._threads.submit(partial(self._page_out, chunk))

    def keep_only(self, chunks: set[int]) -> None:
        for chunk in self._resident - chunks:
            self.release(chunk)

    def stop(self) -> None:
        while self._reading:
            self._reading.popitem()[1].cancel()
        self._threads.stop()

    def _page_in(self, chunk: int) -> None:
        for extent, _ in self._chunks.extents(chunk):
            page_in(extent)
        self._resident.add(chunk)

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


def warn_if_lopsided(store: Store, chunks: Chunks, window: int, world_size: int) -> None:
    """Samples a few chunks, to see whether rows in one chunk share a label more often than rows in two."""
    try:
        name = target_column(store, "")
    except UsageError:
        return
    window *= world_size  # gradients are averaged over the ranks' windows
    if name is None or len(store[name].shape) > 1 or window >= len(chunks):
        return
    within = pairs = 0
    counts: Counter[str] = Counter()
    for chunk in np.unique(np.linspace(0, len(chunks) - 1, 32).astype(int)).tolist():
        rows = chunks.rows_of(chunk)
        own = Counter(map(str, store[name].take(rows[:: len(rows) // 128 + 1])))
        within, pairs = (
            within + sum(n * (n - 1) for n in own.values()),
            pairs + own.total() * (own.total() - 1),
        )
        counts += own
    by_chance = sum(n * n for n in counts.values()) / counts.total() ** 2
    expected = by_chance * pairs
    if within < expected + 6 * expected**0.5 + 8:
        return
    classes = max(1 / by_chance, len(store[name].spec.classes or ()))
    if (within / pairs * classes - 1) * (1 / window - 1 / len(chunks)) > _LOPSIDED:
        warnings.warn(
            f"the rows of {store.path} are grouped by {name!r}, so batches from a window of {window} chunks will be "
            "lopsided, which costs accuracy. Convert with shuffle=SEED (--shuffle), or use a larger window.",
            DataWarning,
            stacklevel=3,
        )
