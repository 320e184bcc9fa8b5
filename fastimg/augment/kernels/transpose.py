"""Transposing strips of rows, so that a column of a strip is one vector."""

from collections.abc import Callable, Iterator

from fastimg.augment.kernels.jit import part
from fastimg.augment.kernels.lanes import (
    I64,
    LANES,
    U8,
    Value,
    interleave,
    load,
    read,
    shuffle,
    store,
    vectorised,
)
from fastimg.augment.kernels.simd import i64, u8

TILE = 16
"""How many columns are transposed at once."""


def _transposed(line: Callable[[int], Value]) -> Iterator[Value]:
    """Of the 16×16 square in each half of the vectors. Eight lines at a time fit into the registers."""
    halves = []
    for first in (0, TILE // 2):
        lines = [line(first + n) for n in range(TILE // 2)]
        for _ in range(3):  # perfect shuffles
            lines = [vector for n in range(4) for vector in interleave(lines[n], lines[n + 4])]
        halves.append(lines)
    for upper, lower in zip(*halves, strict=True):
        yield from (vector.view(U8) for vector in interleave(upper.view(I64), lower.view(I64)))


@vectorised
def _tile_to_columns(target: Value, source: Value, offsets: Value) -> None:
    def rows(n: int) -> Value:
        pair = (load(source + read(offsets + 8 * (n + half), I64), U8, TILE) for half in (0, TILE))
        return shuffle(range(LANES), *pair)

    for n, column in enumerate(_transposed(rows)):
        store(target + n * LANES, column)


@vectorised
def _tile_to_rows(target: Value, offsets: Value, source: Value, step: Value) -> None:
    for n, pair in enumerate(_transposed(lambda n: load(source + n * step))):
        for half in (0, TILE):
            store(target + read(offsets + 8 * (n + half), I64), shuffle(range(half, half + TILE), pair))


@part
def list_rows(offsets: int, first: int, rows: int, row: int) -> None:
    """Where the strip's LANES rows start. A short strip repeats its last, so it needs no special case."""
    for n in range(LANES):
        i64(offsets)[n] = min(first + n, rows - 1) * row


@part
def to_columns(target: int, source: int, offsets: int, columns: int) -> None:
    if columns < TILE:
        for n in range(LANES * columns):
            u8(target)[n] = u8(source + i64(offsets)[n % LANES])[n // LANES]
        return
    for left in range(0, columns, TILE):
        x = min(left, columns - TILE)  # the last tile overlaps its neighbour, and so stays inside
        _tile_to_columns(target + x * LANES, source + x, offsets)


@part
def to_rows(target: int, offsets: int, source: int, step: int, columns: int) -> None:
    """The columns lie `step` bytes apart."""
    if columns < TILE:
        for n in range(LANES * columns):
            u8(target + i64(offsets)[n % LANES])[n // LANES] = u8(source + n // LANES * step)[n % LANES]
        return
    for left in range(0, columns, TILE):
        x = min(left, columns - TILE)
        _tile_to_rows(target + x, offsets, source + x * step, step)
