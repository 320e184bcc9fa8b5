"""The tasks that `pack.py` plans: each copies from the parts' scratch files into its own files of the store."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import xxhash

from fastimg.conversion.column_types import ColumnType
from fastimg.conversion.parts import (
    BLOCK,
    COUNT,
    OFFSET,
    PART,
    SHAPE,
    VALUES,
    CorruptScratch,
    Items,
    PartSummary,
    ValueSlice,
    checked_text,
    part_file,
    serialized,
    with_checksum,
)
from fastimg.decoding.decoder import conform
from fastimg.errors import SourceError
from fastimg.format.folder import Folder
from fastimg.format.layout import DTYPES, ArraySpec
from fastimg.format.manifest import ColumnSpec, digest_of
from fastimg.format.writer import ArrayMaker, ArrayTarget, ShardWriter, as_bytes
from fastimg.store.array import groups
from fastimg.store.indexing import Selection
from fastimg.store.nested import is_number, numbers, numpy_dtype

# ---- Images, arrays and original files, copied from the parts shard by shard ----

_RECEIPTS = "receipts"
_COPY_BYTES = 1 << 20  # small enough to stay in the CPU cache from read to write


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
        """The file that marks this task as done, named by a hash of everything that determines its output."""
        target, runs = self.target, xxhash.xxh3_128_hexdigest(as_bytes(self.runs))
        place = [self.name, self.is_last, target.first_row, target.row_shape, astuple(target.grid)]
        return f"{_RECEIPTS}/{digest_of([place, astuple(self.column_type), runs, self.inputs])}"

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
        self.scratch.write(self.receipt, with_checksum(json.dumps([writer.checksums.hex(), writer.sizes])))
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

    All other receipts are deleted durably, because their shards are about to be overwritten.
    """
    wanted, receipts = {task.receipt: task for task in tasks}, scratch.sizes(_RECEIPTS)
    ranges = [(name, 0, size) for name, size in receipts.items() if name in wanted]
    sizes, results = store.sizes(), {}
    for (name, _, _), content in zip(ranges, scratch.read_each(ranges), strict=True):
        if (text := checked_text(content)) is not None:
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


# ---- Arrow values: stored as a Zarr array if they are plain numbers, and otherwise as Arrow batches ----

_BATCH_BYTES = 1 << 18
_BATCH_ROWS = 8192


@dataclass(frozen=True)
class ValuesTask:
    scratch: Folder
    maker: ArrayMaker
    column_name: str
    path: str
    pieces: list[tuple[int, int, ValueSlice]]
    """Number, row count and place of the values of each part."""
    type: pa.DataType
    order: np.ndarray | None
    earlier: ColumnSpec | None
    """The stored column that these values are appended to."""
    first_row: int

    @property
    def name(self) -> str:
        return self.path

    @property
    def inputs(self) -> list[str]:
        return [part_file(part, VALUES) for part, _, _ in self.pieces]

    @property
    def numeric_form(self) -> tuple[str, tuple[int, ...]] | None:
        """The dtype and row shape, if the values go into a Zarr array."""
        if self.earlier is not None and self.earlier.kind == "arrow":
            return None
        kind, shape = self.type, list[int]()
        while pa.types.is_fixed_size_list(kind):
            kind, shape = kind.value_type, [*shape, kind.list_size]
        if not is_number(kind) or 0 in shape or any(piece.has_nulls for _, _, piece in self.pieces):
            return None
        return numpy_dtype(kind).name, tuple(shape)

    def __call__(self) -> tuple[ArraySpec, ArraySpec | None, ArraySpec | None]:
        """Returns the column's data, index and starts."""
        if (form := self.numeric_form) is not None:
            return self.maker.write(self.path, *form, map(_flattened, self._values())), None, None
        index, lengths = [], []
        target = self.maker.target(f"{self.path}/data", "uint8", (), packed=True)
        with ShardWriter(target, target.first_shard) as writer:
            for batch in self._batches():
                content = serialized(batch)
                index.append((writer.write_item(content), len(content)))
                lengths.append(len(batch))
            data = target.finish(writer.end_array(), bytes(writer.checksums))
        return (
            data,
            self.maker.write(f"{self.path}/index", "int64", (2,), [np.array(index, np.int64)]),
            self.maker.write_starts(f"{self.path}/starts", self.first_row, np.array(lengths, np.int64)),
        )

    def _batches(self) -> Iterator[pa.Array]:
        empty = True
        for values in self._values():
            step = min(_BATCH_ROWS, max(1, _BATCH_BYTES * len(values) // max(values.nbytes, 1)))
            for start in range(0, len(values), step):
                empty = False
                yield values[start : start + step]
        if empty:  # one batch always exists, to carry the type
            yield pa.array([], self.type)

    def _values(self) -> Iterator[pa.Array]:
        if self.order is None:
            yield from map(self._cast, self._parts())
            return
        parts = list(self._parts())
        firsts = np.cumsum([0, *map(len, parts)])
        row_bytes = sum(piece.size for _, _, piece in self.pieces) // max(len(self.order), 1)
        step = max(1, min(BLOCK, (64 << 20) // max(row_bytes, 1)))
        for start in range(0, len(self.order), step):
            rows = self.order[start : start + step]
            by_part = list(groups(np.searchsorted(firsts, rows, "right") - 1))
            taken = [self._cast(parts[part].take(rows[places] - firsts[part])) for part, places in by_part]
            yield pa.concat_arrays(taken).take(np.concatenate([places for _, places in by_part]).argsort())

    def _parts(self) -> Iterator[pa.Array]:
        places = [(part_file(part, VALUES), piece.offset, piece.size) for part, _, piece in self.pieces]
        for (part, _, piece), content in zip(self.pieces, self.scratch.view_each(places), strict=True):
            if xxhash.xxh3_64_intdigest(memoryview(content)) != piece.checksum:
                raise CorruptScratch(self.scratch.path(part_file(part, VALUES)))
            yield pa.ipc.open_stream(content).read_next_batch().column(0)

    def _cast(self, values: pa.Array) -> pa.Array:
        try:
            return values if values.type == self.type else values.cast(self.type)
        except pa.ArrowException as error:
            raise SourceError(
                f"the values of column {self.column_name!r} don't all fit its type, {self.type}: {error}"
            ) from error


def common_type(name: str, column: int, parts: list[PartSummary]) -> pa.DataType:
    schema, seen = pa.schema([("values", pa.null())]), set()
    for part in parts:
        if (piece := part.values.get(column)) and piece.schema not in seen:
            seen.add(piece.schema)
            try:
                schema = pa.unify_schemas(
                    [schema, pa.schema([("values", piece.type)])], promote_options="permissive"
                )
            except pa.ArrowException:
                raise SourceError(
                    f"{part.where}: column {name!r} holds {piece.type} from here on, and {schema.types[0]} before"
                ) from None
    return schema.types[0]


def _flattened(values: pa.Array) -> np.ndarray:
    array = numbers(values)
    assert array is not None
    return array.reshape(-1)
