"""Checks every file of a store, and finds the rows that any damage falls on."""

import json
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from fastimg.errors import StoreError
from fastimg.format.layout import CHECKSUMS, ArraySpec
from fastimg.format.manifest import ColumnSpec, Manifest, SplitSpec
from fastimg.store.array import BlockArray
from fastimg.store.files import Files
from fastimg.system.machine import usable_cores
from fastimg.system.progress import ProgressBar, progress_bar
from fastimg.system.units import counted

_MIN_THREADS = 4  # a disk is at its fastest with several reads under way
_TASK_CHUNKS = 16


@dataclass
class Damage:
    file: str
    cause: str
    split: str | None = None
    column: str | None = None
    rows: list[tuple[int, int]] = field(default_factory=list)
    """The first and last row of each run that can't be trusted."""


class _Fault(NamedTuple):
    file: str
    cause: str
    chunks: list[int]


def find_damage(files: Files, manifest: Manifest, *, progress: bool = False) -> list[Damage]:
    """Files are read instead of mapped, so that a bad sector is reported and doesn't crash the process."""
    damages: list[Damage] = []
    with (
        progress_bar("Verifying", manifest.stored_bytes, show=progress, unit="B") as bar,
        ThreadPoolExecutor(max(_MIN_THREADS, usable_cores()), "fastimg-verify") as pool,
    ):
        for split in manifest.splits:
            for column in split.with_originals():
                arrays = [array for array in (column.data, column.index, column.starts) if array]
                faults = {array: _ArrayCheck(files, array, bar).run(pool) for array in arrays}
                rows = _DamagedRows(files, split, column, {array for array in arrays if faults[array]})
                damages += [
                    Damage(fault.file, fault.cause, split.name, column.name, rows.of(array, fault.chunks))
                    for array in arrays
                    for fault in faults[array]
                ]
    for name, metadata in manifest.nodes().items():
        try:
            is_right = (
                json.loads(bytes(files.read_bytes(name, 0, min(files.size(name), 1 << 20)))) == metadata
            )
            cause = None if is_right else "differs from the root's metadata"
        except (OSError, ValueError, RecursionError) as error:
            cause = _cause(error)
        if cause is not None:
            damages.append(Damage(name, f"{cause}; other Zarr readers need it"))
    files.check_root()
    return damages


def _cause(error: Exception) -> str:
    return "is missing" if isinstance(error, FileNotFoundError) else f"can't be read ({error})"


class _ArrayCheck:
    def __init__(self, files: Files, spec: ArraySpec, bar: ProgressBar) -> None:
        self._files = files
        self._spec = spec
        self._bar = bar
        self._lock = threading.Lock()

    def run(self, pool: ThreadPoolExecutor) -> list[_Fault]:
        spec, name = self._spec, f"{self._spec.path}/{CHECKSUMS}"
        try:
            size = 8 * spec.chunks
            checksums = (
                bytes(self._files.read_bytes(name, 0, size)) if self._files.size(name) == size else None
            )
            cause = (
                None
                if checksums is not None and spec.has_checksums(checksums)
                else "doesn't match the root's digest"
            )
        except OSError as error:
            cause = _cause(error)
        if cause is not None:
            return [_Fault(name, f"{cause}, so the array can't be checked", [])]
        self._checksums = np.frombuffer(checksums or b"", "<u8")
        faults = dict(zip(range(spec.shards), pool.map(self._check_shard, range(spec.shards)), strict=True))
        runs = [
            range(first, min(first + _TASK_CHUNKS, self._chunks(shard).stop))
            for shard, fault in faults.items()
            if fault is None
            for first in self._chunks(shard)[::_TASK_CHUNKS]
        ]
        wrong: dict[int, dict[int, str]] = {}
        for chunks, causes in zip(runs, pool.map(self._check_chunks, runs), strict=True):
            if causes:
                wrong.setdefault(chunks[0] // spec.shard_chunks, {}).update(causes)
        for shard, causes in wrong.items():
            cause = f"{counted(len(causes), 'chunk')} {' or '.join(sorted(set(causes.values())))}"
            faults[shard] = _Fault(spec.shard_name(shard), cause, list(causes))
        return [fault for fault in faults.values() if fault is not None]

    def _chunks(self, shard: int) -> range:
        first = shard * self._spec.shard_chunks
        return range(first, first + self._spec.chunks_in(shard))

    def _check_shard(self, shard: int) -> _Fault | None:
        """A shard with a wrong size or index is refused by readers, so all its rows are lost."""
        name, expected = self._spec.shard_name(shard), self._spec.shard_bytes(shard)
        try:
            if (size := self._files.size(name)) != expected:
                cause = f"has {size:,} bytes, and should have {expected:,}"
            else:
                index = self._spec.shard_index(shard)
                if bytes(self._files.read_bytes(name, size - len(index), size)) == index:
                    return None
                cause = "has a wrong chunk index"
        except OSError as error:
            cause = _cause(error)
        return _Fault(name, cause, list(self._chunks(shard)))

    def _check_chunks(self, chunks: range) -> dict[int, str]:
        spec, size, causes = self._spec, self._spec.chunk_bytes, {}
        for chunk in chunks:
            shard, place = divmod(chunk, spec.shard_chunks)
            try:
                content = self._files.read_bytes(spec.shard_name(shard), place * size, (place + 1) * size)
                if xxhash.xxh3_64_intdigest(content) != self._checksums[chunk]:
                    causes[chunk] = "with a wrong checksum"
            except OSError as error:
                causes[chunk] = f"that {_cause(error)}"
        with self._lock:
            self._bar.update(len(chunks) * size)
        return causes


class _DamagedRows:
    """Finds the rows that an array's chunks hold. If the index is damaged too, all rows are reported."""

    def __init__(self, files: Files, split: SplitSpec, column: ColumnSpec, damaged: set[ArraySpec]) -> None:
        self._files = files
        self._count = split.rows
        self._column = column
        self._intact = {
            array: BlockArray(files, array)
            for array in (column.index, column.starts)
            if array and array not in damaged
        }

    def of(self, array: ArraySpec, chunks: list[int]) -> list[tuple[int, int]]:
        try:
            spans = list(self._spans(array, chunks)) if chunks else [(0, self._count)]
        except StoreError:
            spans = [(0, self._count)]
        runs: list[tuple[int, int]] = []
        for start, stop in ((max(start, 0), min(stop, self._count)) for start, stop in spans):
            if start < stop:
                runs.append((runs.pop()[0] if runs and start <= runs[-1][1] + 1 else start, stop - 1))
        return runs

    def _spans(self, array: ArraySpec, chunks: list[int]) -> Iterator[tuple[int, int]]:
        column = self._column
        for chunk in chunks:
            start, stop = chunk * array.chunk_rows, min((chunk + 1) * array.chunk_rows, array.rows)
            if array is column.starts:  # a line ends one group and starts the next
                start -= 1
                if column.kind == "arrow":  # which is read whole
                    start, stop = 0, self._count
            else:
                if array is column.data and column.index:
                    start, stop = self._groups(column.index, start, stop)
                if column.kind == "arrow":
                    start, stop = (self._first(column.starts, place) for place in (start, stop))
                elif column.starts:
                    start, stop = self._groups(column.starts, start, stop)
            yield start, stop

    def _groups(self, firsts: ArraySpec, start: int, stop: int) -> tuple[int, int]:
        """The range of groups that overlap `start` to `stop`. `firsts` holds where each group begins."""
        places = range(firsts.rows)
        key = partial(self._first, firsts)
        return bisect_right(places, start, key=key) - 1, bisect_left(places, stop, key=key)

    def _first(self, firsts: ArraySpec | None, place: int) -> int:
        if firsts not in self._intact:
            raise StoreError("damaged too")
        return int(self._intact[firsts].row(max(place, 0)).flat[0])
