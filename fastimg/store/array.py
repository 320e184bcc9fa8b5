"""One Zarr array of a store, read as NumPy arrays over its memory-mapped blocks."""

from collections.abc import Iterator
from weakref import WeakValueDictionary

import numpy as np

from fastimg.format.layout import ArraySpec
from fastimg.store.files import Files


def groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct key, with the positions that hold it."""
    if len(keys):
        order = np.argsort(keys, kind="stable")
        bounds = [0, *(np.flatnonzero(np.diff(keys[order])) + 1).tolist()]
        for start, stop in zip(bounds, [*bounds[1:], len(keys)], strict=True):
            yield int(keys[order[start]]), order[start:stop]


class BlockArray:
    """A block is a run of rows that is contiguous in memory: a local shard, or a downloaded chunk.

    Callers pass rows that are in range and not negative.
    """

    def __init__(self, files: Files, spec: ArraySpec) -> None:
        self.files = files
        self.spec = spec
        self.block_rows = files.block_rows(spec)
        self.blocks = -(-spec.rows // self.block_rows)
        self._row_bytes = spec.row_bytes
        self._starts: dict[int, tuple[int, np.ndarray]] = {}
        """The address of each block, with the block itself."""
        self._mapped: dict[int, np.ndarray] = {}
        self._in_use: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        """Blocks that somebody still holds, which needn't be downloaded again even if the cache has dropped them."""
        self._origins: tuple[np.ndarray, object] | None = None
        """Once every local block is mapped: each one's address less its offset in the array, and the blocks."""

    def __reduce__(self) -> tuple[type, tuple[Files, ArraySpec]]:
        return type(self), (self.files, self.spec)

    def block(self, number: int) -> np.ndarray:
        block = self._mapped.get(number)
        if block is None:
            spec = self.spec
            if (block := self._in_use.get(number)) is None:
                rows = min(self.block_rows, spec.rows - number * self.block_rows)
                content = self.files.read_block(spec, number)[: rows * spec.row_bytes]
                block = self._in_use.setdefault(
                    number, content.view(spec.dtype).reshape(rows, *spec.shape[1:])
                )
            if self.blocks > 1 and len(self._mapped) >= self.files.max_blocks(spec):
                # Views that were handed out keep their own mappings alive.
                self._mapped, self._starts = {}, {}
            block = self._mapped.setdefault(number, block)  # another thread may have been faster
        return block

    def forget(self, number: int) -> None:
        """Drops our mapping of a block, unless it is the only one."""
        if self.blocks > 1:
            self._mapped.pop(number, None)
            self._starts.pop(number, None)

    def whole(self) -> np.ndarray | None:
        """The array as one view, if it lies in one block."""
        return self.block(0) if self.blocks == 1 else None

    def row(self, row: int) -> np.ndarray:
        block, place = divmod(row, self.block_rows)
        return self.block(block)[place]

    def span(self, start: int, stop: int) -> np.ndarray:
        """A view if the rows lie in one block, otherwise a copy; read-only either way."""
        size = self.block_rows
        first, last = start // size, (stop - 1) // size
        if stop <= start:
            joined = np.empty((0, *self.spec.shape[1:]), self.spec.dtype)
        elif first == last:
            return self.block(first)[start - first * size : stop - first * size]
        else:
            blocks = range(first, last + 1)
            joined = np.concatenate(
                [self.block(n)[max(start - n * size, 0) : stop - n * size] for n in blocks]
            )
        joined.flags.writeable = False
        return joined

    def addresses(self, rows: np.ndarray) -> tuple[np.ndarray, object]:
        """Where each row starts in memory, and an owner that must be kept alive while the addresses are used."""
        if self.blocks == 1:
            return rows * self._row_bytes + self._start_of(0)[0], self._starts[0]
        if self._origins is None and len(self._starts) == self.blocks and not self.files.is_remote:
            all_starts = [self._start_of(number) for number in range(self.blocks)]
            before = np.arange(self.blocks) * (self.block_rows * self._row_bytes)
            self._origins = np.array([start for start, _ in all_starts], np.int64) - before, all_starts
        if self._origins is not None:
            origins, kept = self._origins
            return origins.take(rows // self.block_rows) + rows * self._row_bytes, kept
        blocks, places = np.divmod(rows, self.block_rows)
        numbers = blocks.tolist()
        owners = {number: self._start_of(number) for number in set(numbers)}
        return np.array(
            [owners[number][0] for number in numbers], np.int64
        ) + places * self._row_bytes, owners

    def locate(self, start: int, count: int) -> tuple[np.ndarray, int] | None:
        """The block that has those rows, and the address of the first. None if they lie in two."""
        number, place = divmod(start, self.block_rows)
        if place + count > self.block_rows:
            return None
        address, block = self._starts.get(number) or self._start_of(number)
        return block, address + place * self._row_bytes

    def _start_of(self, number: int) -> tuple[int, np.ndarray]:
        if (known := self._starts.get(number)) is None:
            block = self.block(number)
            known = self._starts[number] = block.ctypes.data, block
        return known

    def take(self, rows: np.ndarray) -> np.ndarray:
        if self.blocks == 1:
            return self.block(0).take(rows, axis=0)
        gathered = np.empty((len(rows), *self.spec.shape[1:]), self.spec.dtype)
        blocks, places = np.divmod(rows, self.block_rows)
        for block, positions in groups(blocks):
            gathered[positions] = self.block(block).take(places[positions], axis=0)
        return gathered
