"""Writes arrays: streams their bytes into shard files, and checksums each chunk."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

import numpy as np
import xxhash

from fastimg.errors import StoreError
from fastimg.format.folder import Buffer, Folder, start_writing_back
from fastimg.format.layout import CHECKSUMS, ArraySpec, Grid, Sizing, shard_index, shard_name

_WRITE_BACK_BYTES = 8 << 20


def as_bytes(content: Buffer) -> memoryview:
    if isinstance(content, np.ndarray):
        return np.ascontiguousarray(content).reshape(-1).view(np.uint8).data
    return memoryview(content).cast("B")


@dataclass(frozen=True)
class ExistingArray:
    """The rows that an array already has, in the store that is appended to."""

    folder: Folder
    spec: ArraySpec

    def checksums(self) -> bytes:
        name = f"{self.spec.path}/{CHECKSUMS}"
        if not self.spec.has_checksums(content := self.folder.read(name)):
            raise self._damaged(name)
        return content

    def rows_from(self, first_shard: int) -> Iterator[bytes]:
        """Verifies each chunk as it is read, because a copy would give damaged rows new, valid checksums."""
        spec, checksums = self.spec, np.frombuffer(self.checksums(), "<u8").tolist()
        for chunk in range(first_shard * spec.shard_chunks, spec.chunks):
            shard, place = divmod(chunk, spec.shard_chunks)
            content = self.folder.read(spec.shard_name(shard), place * spec.chunk_bytes, spec.chunk_bytes)
            if xxhash.xxh3_64_intdigest(content) != checksums[chunk]:
                raise self._damaged(spec.shard_name(shard))
            yield content[: (spec.rows - chunk * spec.chunk_rows) * spec.row_bytes]

    def _damaged(self, name: str) -> StoreError:
        return StoreError(
            f"{self.folder.path(name)} is damaged, so nothing was appended. `fastimg verify` names the rows."
        )


@dataclass(frozen=True)
class ArrayTarget:
    """An array that is about to be written, by one writer or by several that each take whole shards."""

    folder: Folder
    path: str
    dtype: str
    row_shape: tuple[int, ...]
    grid: Grid
    existing: ExistingArray | None = None

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.row_shape)

    @property
    def first_row(self) -> int:
        return self.existing.spec.rows if self.existing else 0

    @property
    def first_shard(self) -> int:
        """The shards before it are full, and are reused unchanged."""
        return self.first_row // self.grid.shard_rows

    def finish(self, rows: int, checksums: bytes) -> ArraySpec:
        """Writes the array's checksums, given those of the new shards, which start at `first_shard`."""
        if self.existing:
            checksums = self.existing.checksums()[: 8 * self.first_shard * self.grid.shard_chunks] + checksums
        grid, digest = self.grid.shrunk_to(rows), xxhash.xxh3_128_hexdigest(checksums)
        shape = (rows, *self.row_shape)
        spec = ArraySpec(self.path, self.dtype, shape, grid.chunk_rows, grid.shard_chunks, digest)
        assert spec.has_checksums(checksums)
        self.folder.write(f"{self.path}/{CHECKSUMS}", checksums)
        return spec


class ShardWriter(ExitStack):
    """Writes an array from `first_shard` on. In an append, it first copies that shard's existing rows."""

    def __init__(self, target: ArrayTarget, first_shard: int) -> None:
        super().__init__()
        self.target = target
        self.checksums = bytearray()
        self.sizes: dict[str, int] = {}
        """The size of each finished file, by name."""
        self._chunk_bytes = target.grid.chunk_rows * target.row_bytes
        self._shard_bytes = self._chunk_bytes * target.grid.shard_chunks
        self._first_shard = first_shard
        self._position = first_shard * self._shard_bytes
        self._hash = xxhash.xxh3_64()
        self._file: IO[bytes] | None = None
        self._name = ""

    def __enter__(self) -> "ShardWriter":
        if self.target.existing and self._first_shard == self.target.first_shard:
            with ExitStack() as unless_it_fails:
                unless_it_fails.push(self)
                for content in self.target.existing.rows_from(self._first_shard):
                    self.write(content)
                unless_it_fails.pop_all()
        return self

    @property
    def rows(self) -> int:
        """Rows of the whole array up to the writing position."""
        return self._position // self.target.row_bytes

    def write(self, content: Buffer) -> None:
        rest = as_bytes(content)
        while len(rest):
            if self._file is None:
                target, shard = self.target, self._position // self._shard_bytes
                self._name = shard_name(target.path, shard, 1 + len(target.row_shape))
                self._file = self.enter_context(target.folder.create(self._name))
            room = self._chunk_bytes - self._position % self._chunk_bytes
            piece, rest = rest[:room], rest[room:]
            self._file.write(piece)
            self._hash.update(piece)
            self._position += len(piece)
            if len(piece) == room:
                self._end_chunk()
                if self._position % _WRITE_BACK_BYTES < self._chunk_bytes:
                    start_writing_back(self._file)
                if self._position % self._shard_bytes == 0:
                    self._end_shard(self.target.grid.shard_chunks, self.target.grid)

    def write_item(self, content: Buffer) -> int:
        """Writes `content` so that it lies in one shard if any can hold it. Returns its first row."""
        content = as_bytes(content)
        if len(content) > -self._position % self._shard_bytes:
            self.fill_shard()
        first_row = self.rows
        self.write(content)
        return first_row

    def fill_shard(self) -> None:
        while missing := -self._position % self._shard_bytes:
            self.write(bytes(min(missing, self._chunk_bytes)))

    def end_array(self) -> int:
        """Pads and closes the last shard. Returns the array's length."""
        rows = self.rows
        grid = self.target.grid.shrunk_to(rows)
        if 0 < rows < self.target.grid.chunk_rows:
            self._end_chunk()
        else:
            self.write(bytes(-self._position % self._chunk_bytes))
        if self._file is not None:
            self._end_shard(math.ceil(self._position % self._shard_bytes / self._chunk_bytes), grid)
        return rows

    def _end_chunk(self) -> None:
        self.checksums += self._hash.intdigest().to_bytes(8, "little")
        self._hash.reset()

    def _end_shard(self, chunks: int, grid: Grid) -> None:
        assert self._file is not None
        self._file.write(shard_index(chunks, grid.chunk_rows * self.target.row_bytes, grid.shard_chunks))
        self.sizes[self._name] = self._file.tell()
        self._file = None
        self.close()


@dataclass(frozen=True)
class ArrayMaker:
    """Creates a store's arrays. One whose path is in `existing` is appended to that array."""

    folder: Folder
    sizing: Sizing
    existing: dict[str, ExistingArray]

    def target(
        self, path: str, dtype: str, row_shape: tuple[int, ...], *, packed: bool = False
    ) -> ArrayTarget:
        grid, existing = self.sizing.grid(dtype, row_shape, packed=packed), self.existing.get(path)
        if existing is not None:
            assert (existing.spec.dtype, existing.spec.shape[1:]) == (dtype, row_shape)
            if (
                existing.spec.shards > 1 or existing.spec.rows >= grid.shard_rows
            ):  # else its grid was shrunk to fit
                grid = existing.spec.grid
        return ArrayTarget(self.folder, path, dtype, row_shape, grid, existing)

    def write(
        self, path: str, dtype: str, row_shape: tuple[int, ...], blocks: Iterable[np.ndarray]
    ) -> ArraySpec:
        target = self.target(path, dtype, row_shape)
        with ShardWriter(target, target.first_shard) as writer:
            for block in blocks:
                writer.write(block)
            return target.finish(writer.end_array(), bytes(writer.checksums))

    def write_starts(self, path: str, first: int, lengths: np.ndarray) -> ArraySpec:
        opening = np.zeros(0 if path in self.existing else 1, np.int64)
        return self.write(path, "int64", (), [opening, first + np.cumsum(lengths, dtype=np.int64)])
