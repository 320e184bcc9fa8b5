"""How an array is laid out: rows form chunks, which are checksummed, and chunks form shards, which are files."""

import math
from dataclasses import dataclass

import numpy as np
import xxhash

DTYPES = (
    *("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
)
CHECKSUMS = "checksums"
_INDEX_ENTRY_BYTES = 16
# Narrow columns get short chunks, so that one label never costs a download of megabytes.
_MAX_CHUNK_ROWS = 32768


@dataclass(frozen=True)
class Grid:
    chunk_rows: int
    shard_chunks: int

    @property
    def shard_rows(self) -> int:
        return self.chunk_rows * self.shard_chunks

    def shrunk_to(self, rows: int) -> "Grid":
        """The grid for an array of `rows` in all: one that fills less than a shard is not padded out."""
        rows = max(rows, 1)
        return Grid(min(self.chunk_rows, rows), min(self.shard_chunks, -(-rows // self.chunk_rows)))


@dataclass(frozen=True)
class Sizing:
    chunk_bytes: int = 2 << 20
    shard_bytes: int = 256 << 20

    def grid(self, dtype: str, row_shape: tuple[int, ...], *, packed: bool = False) -> Grid:
        """`packed` arrays hold items back to back, so their rows are single values."""
        row_bytes = np.dtype(dtype).itemsize * math.prod(row_shape)
        chunk_rows = max(1, self.chunk_bytes // row_bytes)
        if not packed:
            chunk_rows = min(chunk_rows, _MAX_CHUNK_ROWS)
        return Grid(chunk_rows, max(1, self.shard_bytes // (chunk_rows * row_bytes)))


SIZING = Sizing()


def shard_name(path: str, shard: int, ndim: int) -> str:
    return f"{path}/c.{shard}" + ".0" * (ndim - 1)


def shard_index(chunks: int, chunk_bytes: int, slots: int) -> bytes:
    """The end of a shard file: offset and size of each chunk, all ones for the unused slots."""
    index = np.full((slots, 2), 2**64 - 1, "<u8")
    index[:chunks, 0] = np.arange(chunks) * chunk_bytes
    index[:chunks, 1] = chunk_bytes
    return index.tobytes()


@dataclass(frozen=True)
class ArraySpec:
    path: str
    dtype: str
    shape: tuple[int, ...]
    chunk_rows: int
    shard_chunks: int
    digest: str

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape[1:])

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def grid(self) -> Grid:
        return Grid(self.chunk_rows, self.shard_chunks)

    @property
    def shard_rows(self) -> int:
        return self.chunk_rows * self.shard_chunks

    @property
    def chunks(self) -> int:
        return -(-self.rows // self.chunk_rows)

    @property
    def shards(self) -> int:
        return -(-self.rows // self.shard_rows)

    @property
    def stored_bytes(self) -> int:
        return self.chunks * (self.chunk_bytes + 8) + self.shards * self.shard_chunks * _INDEX_ENTRY_BYTES

    def shard_name(self, shard: int) -> str:
        return shard_name(self.path, shard, len(self.shape))

    def chunks_in(self, shard: int) -> int:
        return min(self.shard_chunks, self.chunks - shard * self.shard_chunks)

    def shard_bytes(self, shard: int) -> int:
        return self.chunks_in(shard) * self.chunk_bytes + self.shard_chunks * _INDEX_ENTRY_BYTES

    def shard_index(self, shard: int) -> bytes:
        return shard_index(self.chunks_in(shard), self.chunk_bytes, self.shard_chunks)

    def files(self) -> dict[str, int]:
        shards = {self.shard_name(shard): self.shard_bytes(shard) for shard in range(self.shards)}
        return {f"{self.path}/{CHECKSUMS}": 8 * self.chunks, **shards}

    def has_checksums(self, checksums: bytes | memoryview) -> bool:
        """Whether this is the content of the array's `checksums` file."""
        return len(checksums) == 8 * self.chunks and xxhash.xxh3_128_hexdigest(checksums) == self.digest

    def zarr_metadata(self) -> dict[str, object]:
        raw = [{"name": "bytes", "configuration": {"endian": "little"}}]
        sharding = {
            "chunk_shape": [self.chunk_rows, *self.shape[1:]],
            "codecs": raw,
            "index_codecs": raw,
            "index_location": "end",
        }
        grid = {"chunk_shape": [self.shard_rows, *self.shape[1:]]}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": grid},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0, 0]}.get(np.dtype(self.dtype).kind, 0),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": {},
        }
