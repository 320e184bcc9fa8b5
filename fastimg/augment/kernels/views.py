"""An image as an address and strides: crops and flips only change those. Also copying, filling and transposing."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastimg.augment.kernels.jit import inlined, part, spliced
from fastimg.augment.kernels.lanes import (
    I64,
    LANES,
    U8,
    U32,
    Value,
    cases,
    interleave,
    load,
    move,
    read,
    shuffle,
    store,
    stream,
    vectorised,
    where,
)
from fastimg.augment.kernels.simd import LINE, i64, u8, u16, u32


class View(NamedTuple):
    address: int
    height: int
    width: int
    channels: int
    size: int
    """Bytes in a value. The three strides below are in bytes too."""
    row: int
    pixel: int
    plane: int


class Axis(NamedTuple):
    """Part of an axis of `length` pixels: pixel `n` of the part is pixel `start + n * step` of the axis."""

    length: int
    start: int
    step: int


@inlined
def dense(address: int, height: int, width: int, channels: int, size: int, planar: bool) -> View:
    if planar or channels == 1:
        return View(address, height, width, channels, size, width * size, size, height * width * size)
    return View(address, height, width, channels, size, width * channels * size, channels * size, size)


@inlined
def is_dense(view: View, planar: bool) -> bool:
    wanted = dense(view.address, view.height, view.width, view.channels, view.size, planar)
    same_planes = view.channels == 1 or view.plane == wanted.plane
    return view.row == wanted.row and view.pixel == wanted.pixel and same_planes


@inlined
def has_rows(view: View, planar: bool) -> bool:
    """Whether the pixels of a row lie side by side: interleaved, or in planes if `planar`."""
    interleaved = view.pixel == view.channels * view.size and (view.channels == 1 or view.plane == view.size)
    return interleaved or (planar and view.pixel == view.size)


@inlined
def window(view: View, top: int, left: int, height: int, width: int) -> View:
    address = view.address + top * view.row + left * view.pixel
    return View(address, height, width, view.channels, view.size, view.row, view.pixel, view.plane)


@inlined
def flipped(view: View, across: bool) -> View:
    corner = window(view, 0 if across else view.height - 1, view.width - 1 if across else 0, 1, 1).address
    row, pixel = (view.row, -view.pixel) if across else (-view.row, view.pixel)
    return View(corner, view.height, view.width, view.channels, view.size, row, pixel, view.plane)


@inlined
def plane_of(view: View, channel: int) -> View:
    address = view.address + channel * view.plane
    return View(address, view.height, view.width, 1, view.size, view.row, view.pixel, view.plane)


copy_bytes = vectorised(move)


@vectorised
def copy_16(target: Value, source: Value, backwards: Value) -> None:
    values = load(source, U8, 16)
    store(target, where(backwards != 0, shuffle(range(15, -1, -1), values), values))


@vectorised
def split_16(target: Value, plane: Value, source: Value, backwards: Value) -> None:
    """Splits 16 interleaved RGB pixels into three planes."""
    mixed = load(source, U8, 48)
    for is_backwards in cases(backwards, (False, True)):
        for channel in range(3):
            store(
                target + channel * plane, shuffle(range(channel, 48, 3)[:: -1 if is_backwards else 1], mixed)
            )


@vectorised
def merge_16(target: Value, source: Value, plane: Value, size: Value) -> None:
    """Interleaves 16 bytes from each of three planes, whose values have that size."""
    for known in cases(size, (1, 2, 4)):
        count = 16 // known
        red, green, blue = (
            load(source + channel * plane, np.dtype(f"u{known}"), count) for channel in range(3)
        )
        both, last = shuffle(range(2 * count), red, green), shuffle(range(2 * count), blue, blue)
        store(target, shuffle([n // 3 + n % 3 * count for n in range(3 * count)], both, last))


@vectorised
def split_floats(target: Value, plane: Value, source: Value) -> None:
    """Splits 8 interleaved RGB pixels of 4-byte values into three planes."""
    mixed = load(source, U32, 24)
    for channel in range(3):
        store(target + channel * plane, shuffle(range(channel, 24, 3), mixed))


@inlined
def copy_run(target: int, source: int, count: int) -> None:
    if 16 <= count <= 128:  # too short to be worth a call
        for done in range(0, count - 16, 16):
            copy_16(target + done, source + done, 0)
        copy_16(target + count - 16, source + count - 16, 0)
    else:
        copy_bytes(target, source, count)


@part
def copy_values(target: int, target_step: int, source: int, step: int, count: int, size: int) -> None:
    if size == 1:
        for n in range(count):
            u8(target + n * target_step)[0] = u8(source + n * step)[0]
    elif size == 2:
        for n in range(count):
            u16(target + n * target_step)[0] = u16(source + n * step)[0]
    else:
        for half in range(0, size, 4):
            for n in range(count):
                u32(target + half + n * target_step)[0] = u32(source + half + n * step)[0]


@inlined
def _split_rgb(target: int, plane: int, source: int, step: int, count: int) -> None:
    """`step` is 3, or -3 for a flipped line."""
    if count < 16:
        for channel in range(3):
            copy_values(target + channel * plane, 1, source + channel, step, count, 1)
        return
    for start in range(0, count, 16):
        x = min(start, count - 16)  # the last 16 overlap their neighbours, and so stay inside
        split_16(target + x, plane, source + step * (x + 15 * (step < 0)), step < 0)


@part
def copy(target: View, source: View) -> None:
    height, width, channels, size = target.height, target.width, target.channels, target.size
    line = width * channels * size
    if source.pixel == target.pixel == channels * size and (
        channels == 1 or source.plane == target.plane == size
    ):
        if source.row == target.row == line:
            copy_bytes(target.address, source.address, height * line)
        else:
            for y in range(height):
                copy_run(target.address + y * target.row, source.address + y * source.row, line)
    elif channels == 3 and size == target.pixel == source.plane == 1 and abs(source.pixel) == 3:
        if source.pixel == 3 and source.row == line and target.row == width:
            height, width = 1, height * width
        for y in range(height):
            _split_rgb(
                target.address + y * target.row,
                target.plane,
                source.address + y * source.row,
                source.pixel,
                width,
            )
    elif (
        channels == 3 and source.pixel == target.plane == size < 8 and target.pixel == 3 * size and line >= 48
    ):
        for y in range(height):
            for done in range(0, width * size, 16):
                at = min(done, width * size - 16)
                merge_16(
                    target.address + y * target.row + 3 * at,
                    source.address + y * source.row + at,
                    source.plane,
                    size,
                )
    elif channels == 3 and size == target.pixel == source.plane == 4 and source.pixel == 12 and width >= 8:
        for y in range(height):
            for done in range(0, width, 8):
                x = min(done, width - 8)
                to = target.address + y * target.row + 4 * x
                split_floats(to, target.plane, source.address + y * source.row + 12 * x)
    else:
        for channel in range(channels):
            for y in range(height):
                to = target.address + channel * target.plane + y * target.row
                start = source.address + channel * source.plane + y * source.row
                if source.pixel == target.pixel == size:
                    copy_run(to, start, width * size)
                elif target.pixel == -source.pixel == 1 and width >= 16:
                    for done in range(0, width - 16, 16):
                        copy_16(to + done, start - done - 15, 1)
                    copy_16(to + width - 16, start - width + 1, 1)
                else:
                    copy_values(to, target.pixel, start, source.pixel, width, size)


@vectorised
def _stream_as_int64(target: Value, source: Value) -> None:
    stream(target, load(source, U8, LINE // 8).to(I64))


@vectorised
def _stream_planes(target: Value, plane: Value, source: Value) -> None:
    halves = [load(source + 96 * half, U32, 24) for half in range(2)]
    for channel in range(3):
        stream(target + channel * plane, shuffle(range(channel, 48, 3), *halves))


@spliced
def copy_result(target: View, source: View, bypass_cache: bool) -> None:
    """Into the batch. Stacking float images that have their channels last can go past the cache."""
    is_split = source.channels == 3 and source.size == target.pixel == 4 and is_dense(source, False)
    if bypass_cache and is_split and (target.address | target.plane) % LINE == 0:
        for done in range(0, target.plane, LINE):
            _stream_planes(target.address + done, target.plane, source.address + 3 * done)
    else:
        copy(target, source)


@part
def copy_as_int64(target: int, source: int, count: int, bypass_cache: bool) -> None:
    """Widens bytes to int64, which is the type that loss functions want for a mask's ids."""
    first = min(-target % LINE // 8, count) if bypass_cache else count
    stop = count - (count - first) % (LINE // 8)
    for n in range(first):
        i64(target)[n] = u8(source)[n]
    for n in range(first, stop, LINE // 8):
        _stream_as_int64(target + 8 * n, source + n)
    for n in range(stop, count):
        i64(target)[n] = u8(source)[n]


@part
def fill(target: View, colour: int) -> None:
    """`colour` is the address of one pixel."""
    size = target.size
    whole_planes = target.row == target.width * target.pixel
    height, width = (1, target.height * target.width) if whole_planes else (target.height, target.width)
    for channel in range(target.channels):
        for y in range(height):
            to = target.address + channel * target.plane + y * target.row
            if size == target.pixel == 1:
                line, value = u8(to), u8(colour)[channel]
                for x in range(width):
                    line[x] = value
            else:
                copy_values(to, target.pixel, colour + channel * size, 0, width, size)


# ---- Transposing strips of rows, so that a column of a strip is one vector ----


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
