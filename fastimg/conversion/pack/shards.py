"""Packs images, arrays and originals: cuts them into shards, and copies each shard from the parts."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
import xxhash

from fastimg.conversion.column_types import ColumnType
from fastimg.conversion.pack.items import COUNT, OFFSET, PART, SHAPE, Items
from fastimg.conversion.parts import CorruptScratch, part_file, sealed, unsealed
from fastimg.decoding.decoder import conform
from fastimg.format.folder import Folder
from fastimg.format.layout import DTYPES
from fastimg.format.manifest import digest_of
from fastimg.format.writer import ArrayTarget, ShardWriter, as_bytes
from fastimg.store.indexing import Selection

RECEIPTS = "receipts"
_COPY_BYTES = 1 << 20  # read, checksummed and written while still in the cache


@dataclass(frozen=True)
class ShardTask:
    """Writes one shard, or several if it starts with an item that is larger than one."""

    scratch: Folder
    file_kind: str
    column: int
    runs: np.ndarray
    column_type: ColumnType
    target: ArrayTarget
    first_shard: int
    is_last: bool
    inputs: dict[str, int]
    """The checksum of each file that it reads."""

    @property
    def name(self) -> str:
        return f"{self.target.path}/{self.first_shard}"

    @property
    def size(self) -> int:
        """The bytes of its items, as they are stored."""
        values = self.runs[:, COUNT] * self.column_type.stored_shapes(self.runs[:, SHAPE:]).prod(axis=1)
        return int(values.sum()) * np.dtype(self.column_type.dtype).itemsize

    @cached_property
    def receipt(self) -> str:
        """The record that the task leaves when done. Its name follows from all that decides the shard's bytes."""
        target, runs = self.target, xxhash.xxh3_128_hexdigest(as_bytes(self.runs))
        place = [self.name, self.is_last, target.first_row, target.row_shape, astuple(target.grid)]
        return f"{RECEIPTS}/{digest_of([place, astuple(self.column_type), runs, self.inputs])}"

    def __call__(self) -> str:
        """Returns the chunks' checksums, in hex."""
        with ShardWriter(self.target, self.first_shard) as writer:
            for content in self._contents():
                writer.write(content)
            # Each part is checked once, by the task that takes its first item.
            for part in np.unique(self.runs[self.runs[:, OFFSET] == 0, PART]).tolist():
                name = part_file(part, self.file_kind, self.column)
                if not self.scratch.is_intact(name, self.inputs[name]):
                    raise CorruptScratch(self.scratch.path(name))
            if self.is_last:
                writer.end_array()
            else:
                writer.fill_shard()
        self.scratch.write(self.receipt, sealed(json.dumps([writer.checksums.hex(), writer.sizes])))
        return writer.checksums.hex()

    def _contents(self) -> Iterator[np.ndarray]:
        wanted, layouts = itertools.tee(self._pieces())
        contents = self.scratch.read_each(place for place, _, _ in wanted)
        for content, (_, dtype, shape) in zip(contents, layouts, strict=True):
            values = np.frombuffer(content, dtype)
            if self.column_type.channels is not None:
                values = conform(
                    values.reshape(-1, shape[-1]), self.column_type.dtype, self.column_type.channels
                )
            yield values

    def _pieces(self) -> Iterator[tuple[tuple[str, int, int], np.dtype, list[int]]]:
        for run in self.runs:
            part, offset, count, code, *shape = run.tolist()
            dtype, name = np.dtype(DTYPES[code]), part_file(part, self.file_kind, self.column)
            size = dtype.itemsize * math.prod(shape)
            step = max(1, _COPY_BYTES // max(size, 1))
            for done in range(0, count, step):
                yield (name, offset + done * size, min(step, count - done) * size), dtype, shape


def finished(tasks: list[ShardTask], scratch: Folder, store: Folder) -> dict[str, str]:
    """The results of those `tasks` that earlier runs finished, by name.

    All other receipts are removed for good, before their shards can be overwritten.
    """
    wanted, receipts = {task.receipt: task for task in tasks}, scratch.sizes(RECEIPTS)
    ranges = [(name, 0, size) for name, size in receipts.items() if name in wanted]
    sizes, results = store.sizes(), {}
    for (name, _, _), content in zip(ranges, scratch.read_each(ranges), strict=True):
        if (text := unsealed(content)) is not None:
            checksums, written = json.loads(text)
            if written.items() <= sizes.items():
                results[wanted[name].name] = checksums
                del receipts[name]
    replace(scratch, durable=True).remove(receipts)
    return results


def common_shape(items: Items, column_type: ColumnType) -> tuple[int | None, ...]:
    """The stored shape of an item, with None on the axes where items differ."""
    shapes = column_type.stored_shapes(items.runs[:, SHAPE:])
    if len(shapes) and column_type.kind != "bytes" and (shapes == shapes[0]).all() and shapes[0].all():
        return tuple(shapes[0].tolist())
    return (
        (None, None, column_type.channels) if (column_type.channels or 1) > 1 else (None,) * shapes.shape[1]
    )


def dense_cuts(count: int, target: ArrayTarget) -> list[tuple[int, int]]:
    """For each task, its first shard and first item."""
    size = target.grid.shard_rows
    return list(enumerate([0, *range(size - target.first_row % size, count, size)], target.first_shard))


def place_items(
    items: Items, order: Selection, column_type: ColumnType, target: ArrayTarget
) -> tuple[np.ndarray, list[tuple[int, int]], int]:
    """Lays items back to back, starting a new shard where one doesn't fit.

    Returns their index, the cuts as `dense_cuts` gives them, and the array's length.
    """
    blocks = [
        column_type.stored_shapes(lines[:, SHAPE:]).copy() for lines in (items.runs[:0], *items.lines(order))
    ]
    index = np.column_stack([np.zeros(len(order), np.int64), np.concatenate(blocks)])
    ends = np.concatenate([[0], np.cumsum(index[:, 1:].prod(axis=1))])
    shard_rows, first, position, cuts = target.grid.shard_rows, 0, target.first_row, []
    while True:
        cuts.append((position // shard_rows, first))
        first_size = int(ends[first + 1] - ends[first]) if first < len(order) else 0
        room = -position % shard_rows or shard_rows * max(1, -(-first_size // shard_rows))
        stop = int(np.searchsorted(ends, ends[first] + room, "right")) - 1
        index[first:stop, 0] = position + ends[first:stop] - ends[first]
        if stop == len(order):
            return index, cuts, position + int(ends[stop] - ends[first])
        position, first = position + room, stop
