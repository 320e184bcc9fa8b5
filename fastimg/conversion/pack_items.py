"""Packs images, arrays and originals: cuts them into shards, and copies each shard from the parts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastimg.conversion.forms import Form
from fastimg.conversion.items import PART, SHAPE, Items
from fastimg.conversion.parts import part_file
from fastimg.conversion.pixels import conform
from fastimg.format.folder import Folder
from fastimg.format.layout import DTYPES
from fastimg.format.writer import ArrayTarget, ShardWriter
from fastimg.store.indexing import Selection

_COPY_BYTES = 1 << 20  # read, checksummed and written while still in the cache


@dataclass(frozen=True)
class ShardTask:
    """Writes one shard, or several if it starts with an item that is larger than one."""

    scratch: Folder
    role: str
    column: int
    runs: np.ndarray
    form: Form
    target: ArrayTarget
    first_shard: int
    is_last: bool

    @property
    def name(self) -> str:
        return f"{self.target.path}/{self.first_shard}"

    @property
    def inputs(self) -> list[str]:
        return [part_file(part, self.role, self.column) for part in np.unique(self.runs[:, PART]).tolist()]

    def __call__(self) -> str:
        """Returns the chunks' checksums, in hex."""
        with ShardWriter(self.target, self.first_shard) as writer:
            for content in self._contents():
                writer.write(content)
            if self.is_last:
                writer.end_array()
            else:
                writer.fill_shard()
        return writer.checksums.hex()

    def _contents(self) -> Iterator[np.ndarray]:
        for run in self.runs:
            part, offset, count, code, *shape = run.tolist()
            dtype, name = np.dtype(DTYPES[code]), part_file(part, self.role, self.column)
            size = dtype.itemsize * math.prod(shape)
            step = max(1, _COPY_BYTES // max(size, 1))
            for done in range(0, count, step):
                content = self.scratch.read(name, offset + done * size, min(step, count - done) * size)
                values = np.frombuffer(content, dtype)
                if self.form.channels is not None:
                    values = conform(values.reshape(-1, shape[-1]), self.form.dtype, self.form.channels)
                yield values


def common_shape(items: Items, form: Form) -> tuple[int | None, ...]:
    """The stored shape of an item, with None on the axes where items differ."""
    shapes = form.stored_shapes(items.runs[:, SHAPE:])
    if len(shapes) and form.kind != "bytes" and (shapes == shapes[0]).all() and shapes[0].all():
        return tuple(shapes[0].tolist())
    return (None, None, form.channels) if (form.channels or 1) > 1 else (None,) * shapes.shape[1]


def dense_cuts(count: int, shard_rows: int) -> list[tuple[int, int]]:
    """For each task, its first shard and first item."""
    return list(enumerate(range(0, max(count, 1), shard_rows)))


def place_items(
    items: Items, order: Selection, form: Form, shard_rows: int
) -> tuple[np.ndarray, list[tuple[int, int]], int]:
    """Lays items back to back, starting a new shard where one doesn't fit.

    Returns their index, the cuts as `dense_cuts` gives them, and the array's length.
    """
    blocks = [form.stored_shapes(lines[:, SHAPE:]).copy() for lines in (items.runs[:0], *items.lines(order))]
    index = np.column_stack([np.zeros(len(order), np.int64), np.concatenate(blocks)])
    ends = np.concatenate([[0], np.cumsum(index[:, 1:].prod(axis=1))])
    shard, first, position, cuts = 0, 0, 0, []
    while True:
        cuts.append((shard, first))
        first_size = int(ends[first + 1] - ends[first]) if first < len(order) else 0
        room = shard_rows * max(1, -(-first_size // shard_rows))
        stop = int(np.searchsorted(ends, ends[first] + room, "right")) - 1
        index[first:stop, 0] = position + ends[first:stop] - ends[first]
        if stop == len(order):
            return index, cuts, position + int(ends[stop] - ends[first])
        position += room
        shard, first = position // shard_rows, stop
