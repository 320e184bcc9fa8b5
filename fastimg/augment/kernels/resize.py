"""Resizing, by the nearest pixel or through a filter. A tap is one source pixel that a filter reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fastimg.augment.kernels.jit import inlined, part, spliced
from fastimg.augment.kernels.lanes import (
    I8,
    I16,
    I32,
    I64,
    LANES,
    U8,
    Total,
    Value,
    cases,
    constant,
    interleave,
    load,
    look_up,
    loop,
    minimum,
    multiply_high,
    multiply_pairs,
    narrow,
    prefetch,
    read,
    rounded,
    store,
    vector_of,
    vectorised,
    where,
    widen,
    widest,
)
from fastimg.augment.kernels.simd import LINE, f32, i32, u8, u16, u32
from fastimg.augment.kernels.views import (
    TILE,
    Axis,
    View,
    copy,
    copy_run,
    dense,
    list_rows,
    plane_of,
    to_columns,
    to_rows,
    window,
)
from fastimg.augment.kernels.weights import BITS, COUNT, FIRST, IS_PAIR, WEIGHTS, tap_table

# ---- Nearest-neighbour resizing, which every mask goes through ----


_GROUP = 32
"""That many bytes are picked at once, from up to `_PIECES` pieces of 16 bytes that lie side by side."""
_PIECES = 4


@vectorised
def _pick_from_32(target: Value, source: Value, places: Value) -> None:
    store(target, _picked(source, load(places), 2))


@vectorised
def _pick_from_64(target: Value, source: Value, places: Value) -> None:
    store(target, _picked(source, load(places), _PIECES))


def _picked(source: Value, places: Value, pieces: int) -> Value:
    values = look_up(load(source, U8, 16), places & 15)
    for piece in range(1, pieces):
        values = where(places >> 4 == piece, look_up(load(source + 16 * piece, U8, 16), places & 15), values)
    return values


@inlined
def _group(offsets: np.ndarray, starts: np.ndarray, places: np.ndarray, length: int) -> int:
    """Fills in where each group's bytes start in a line of that length, and their places from there.

    Returns how many bytes each group reads, or 0 if they lie too far apart.
    """
    count, reach = len(offsets), 32
    for x in range(count - _GROUP + 1):
        reach = max(reach, abs(offsets[x + _GROUP - 1] - offsets[x]) + 1)
    reach = 32 if reach == 32 else 16 * _PIECES if reach <= 16 * _PIECES else 0
    if not 0 < reach <= length:
        return 0
    for group in range(len(starts)):
        x = min(group * _GROUP, count - _GROUP)  # the last overlaps its neighbour, and so stays inside
        starts[group] = min(offsets[x], offsets[x + _GROUP - 1], length - reach)
        for n in range(_GROUP):
            places[group * _GROUP + n] = offsets[x + n] - starts[group]
    return reach


@part
def pick_pixels(target: View, source: View, down: Axis, across: Axis, ys: np.ndarray, xs: np.ndarray) -> None:
    """`ys` and `xs` name the source pixel of each resized one."""
    width, groups = target.width, (target.width + _GROUP - 1) // _GROUP
    offsets, starts, places = (
        np.empty(width, np.int64),
        np.empty(groups, np.int64),
        np.empty(groups * _GROUP, np.uint8),
    )
    for x in range(width):
        offsets[x] = xs[across.start + x * across.step] * source.pixel
    are_bytes = source.pixel == target.pixel == 1 and width >= _GROUP
    reach = _group(offsets, starts, places, source.width) if are_bytes else 0
    for channel in range(source.channels):
        previous = 0
        for y in range(target.height):
            start = source.address + channel * source.plane + ys[down.start + y * down.step] * source.row
            line = target.address + channel * target.plane + y * target.row
            if start == previous and target.pixel == target.size:
                copy_run(line, line - target.row, width * target.size)
            elif reach:
                for group in range(groups):
                    to, group_places = (
                        line + min(group * _GROUP, width - _GROUP),
                        np.int64(places.ctypes.data) + group * _GROUP,
                    )
                    if reach == 32:
                        _pick_from_32(to, start + starts[group], group_places)
                    else:
                        _pick_from_64(to, start + starts[group], group_places)
            else:
                for x in range(width):
                    to, at = line + x * target.pixel, start + offsets[x]
                    if source.size == 1:
                        u8(to)[0] = u8(at)[0]
                    elif source.size == 2:
                        u16(to)[0] = u16(at)[0]
                    else:
                        u32(to)[0] = u32(at)[0]
            previous = start


# ---- Filtered resizing ----
# Only the pixels that later crops keep are computed, and they are written already flipped.


_UNROLLED = (2, 3)  # the usual counts of pairs of taps
_PREFETCHES = 3


class Taps(NamedTuple):
    """The address of the table's column for the result's first place, and the bytes to the next place and row."""

    address: int
    step: int
    row: int


class Lines(NamedTuple):
    """Lines of bytes `row` apart, each in pieces that lie `piece` apart."""

    address: int
    row: int
    piece: int


@inlined
def _taps(axis: Axis, table: np.ndarray) -> Taps:
    return Taps(np.int64(table.ctypes.data) + 4 * axis.start, 4 * axis.step, table.strides[0])


@inlined
def _at(taps: Taps, place: int, row: int) -> int:
    return taps.address + place * taps.step + row * taps.row


@part
def _source_span(taps: Taps, places: int) -> tuple[int, int]:
    """The first source pixel that the result uses, and how many it spans."""
    first, stop = np.int64(i32(_at(taps, 0, FIRST))[0]), 0
    for place in range(places):
        start = i32(_at(taps, place, FIRST))[0]
        first, stop = min(first, start), max(stop, start + i32(_at(taps, place, COUNT))[0])
    return first, stop - first


def _times(taps: Value, weights: Value) -> Value:
    """`taps` has two lines, interleaved, and `weights` one word of their `_split` weights."""
    words = vector_of([weights] * (taps.lanes * taps.dtype.itemsize // 4))
    return multiply_pairs(taps, words.view(I8 if taps.dtype == U8 else I16))


def _products(halves: Sequence[Value], lows: Value, highs: Value) -> Iterator[Value]:
    """For each half, one vector of high parts and two of low parts, as narrow products are cheaper."""
    for half in halves:
        yield _times(half, highs)
        yield from (_times(quarter, lows) for quarter in widen(half, I16))


def _between(taps: Value, lows: Value, highs: Value) -> Value:
    """The weighted sum of a pair. Its low parts cancel, so only the taps' difference meets them."""
    rise = multiply_pairs(taps, constant([-1, 1] * (taps.lanes // 2), I8))
    return rounded(_times(taps, highs) + multiply_high(rise, lows >> 16), BITS - 16)


def _weighted_sums(
    vectors: Callable[[], Iterable[tuple[Value, Value, int]]],
    source: Value,
    row: Value,
    taps: Taps,
    is_padded: bool,
) -> None:
    """One place's sum of lines. `vectors` gives the target, the offset in a line and the lanes of each part of it.

    If the source `is_padded`, the line after its last may be read.
    """

    def number(line: Value | int) -> Value:
        return read(taps.address + line * taps.row, I32)

    count, is_pair = number(COUNT).to(I64), number(IS_PAIR)
    start, pairs = source + number(FIRST).to(I64) * row, count + 1 >> 1

    def weights(pair: Value | int) -> tuple[Value, Value]:
        return number(WEIGHTS + 2 * pair), number(WEIGHTS + 2 * pair + 1)

    def taps_at(at: Value, pair: Value | int, lanes: int) -> tuple[Value, Value]:
        second = (
            2 * pair + 1 if is_padded else minimum(count - 1, 2 * pair + 1)
        )  # an odd one has a weight of 0
        return interleave(*(load(start + line * row + at, U8, lanes) for line in (2 * pair, second)))

    is_unrolled = (pairs >= _UNROLLED[0]) & (pairs <= _UNROLLED[-1])
    for known in cases(where(is_pair != 0, 1, where(is_unrolled, pairs, 0)), (1, *_UNROLLED, 0)):
        firsts = [weights(pair) for pair in range(known or 1)]
        for to, at, lanes in vectors():
            if known == 1:
                store(to, narrow(*(_between(half, *firsts[0]) for half in taps_at(at, 0, lanes))))
                continue
            sums = list(map(Total, _products(taps_at(at, 0, lanes), *firsts[0])))
            for pair in range(1, known) if known else loop(1, pairs):
                own = firsts[pair] if isinstance(pair, int) else weights(pair)
                for total, product in zip(sums, _products(taps_at(at, pair, lanes), *own), strict=True):
                    total.add(product)
            values = [total.value for total in sums]
            halves = (values[n] + narrow(values[n + 1] >> 16, values[n + 2] >> 16) for n in (0, 3))
            store(to, narrow(*(rounded(half, BITS - 16) for half in halves)))


@vectorised
def _sum_rows(target: Lines, source: Lines, taps: Taps, places: Value, pieces: Value, length: Value) -> None:
    """Each line of `target` is a weighted sum of those of `source`. A piece has at least LANES bytes."""
    wide = widest()
    covered = where(length < wide, 0, length + LANES - 1 & -wide) if wide > LANES else length * 0

    def vectors(line: Value) -> Iterator[tuple[Value, Value, int]]:
        """The widest that fit, and then narrow ones. The last overlaps its neighbour, and so stays inside."""
        for piece in loop(0, pieces):
            for lanes, first, stop in [(wide, 0, covered)] * (wide > LANES) + [(LANES, covered, length)]:
                for done in loop(first, stop, lanes):
                    x = minimum(done, length - lanes)
                    yield line + piece * target.piece + x, piece * source.piece + x, lanes

    for place in loop(0, places):
        own = taps._replace(address=taps.address + place * taps.step)
        _weighted_sums(
            partial(vectors, target.address + place * target.row), source.address, source.row, own, False
        )


@vectorised
def _sum_columns(
    target: Value, source: Value, channels: Value, taps: Taps, places: Value, ahead: Lines
) -> None:
    """The same for a transposed strip. Its lines are short, so RGB's are unrolled.

    Meanwhile each place asks for `ahead.piece` cache lines of the next strip. Many at once would stall the core.
    """

    def vectors(line: Value, is_rgb: int) -> Iterator[tuple[Value, Value, int]]:
        if is_rgb:
            for start in range(0, 3 * LANES, widest()):
                yield line + start, constant(start, I64), min(widest(), 3 * LANES - start)
        else:
            yield from ((line + at, at, LANES) for at in loop(0, channels * LANES, LANES))

    for is_rgb in cases((channels == 3).to(I64), (1, 0)):
        pixel = 3 * LANES if is_rgb else channels * LANES
        for place in loop(0, places):
            for line in range(_PREFETCHES):
                prefetch(ahead.address + place * ahead.row + minimum(ahead.piece, line * LINE))
            own = taps._replace(address=taps.address + place * taps.step)
            _weighted_sums(partial(vectors, target + place * pixel, is_rgb), source, pixel, own, True)


@part
def _pass_across(target: View, source: View, left: int, taps: Taps) -> None:
    """`source` has its channels side by side, and starts at column `left` of the image.

    Neighbours along a row don't fit vector lanes, so this works on transposed strips of rows,
    where it is the same sum of whole lines as the pass down.
    """
    rows, channels, line, pixel = (
        source.height,
        source.channels,
        source.width * source.channels,
        source.channels * LANES,
    )
    work = np.empty((source.width + 1 + TILE) * pixel + 17 * LANES, np.uint8)
    source_rows = (np.int64(work.ctypes.data) + LANES - 1) // LANES * LANES
    target_rows, summed = source_rows + 8 * LANES, source_rows + 16 * LANES
    columns, places = summed + TILE * pixel, min(TILE, target.width)
    for top in range(0, rows, LANES):
        list_rows(source_rows, top, rows, source.row)
        list_rows(target_rows, top, rows, target.row)
        to_columns(columns, source.address, source_rows, line)
        for done in range(0, target.width, TILE):
            x = min(done, target.width - places)
            tile_taps, to = Taps(_at(taps, x, 0), taps.step, taps.row), target.address + x * target.pixel
            # The tiles take turns between the upper and the lower half of the next strip, from left to right.
            tile = done // TILE
            y, offset = top + LANES + tile % 2 * TILE, tile // 2 * _PREFETCHES * LINE
            ahead = Lines(source.address + y * source.row + offset, source.row, line + LINE - 1 - offset)
            if y >= rows or ahead.piece < 0:
                ahead = Lines(summed, 0, 0)
            _sum_columns(summed, columns - left * pixel, channels, tile_taps, places, ahead)
            if target.pixel == 1:
                for channel in range(channels):
                    to_rows(to + channel * target.plane, target_rows, summed + channel * LANES, pixel, places)
            else:
                to_rows(to, target_rows, summed, np.int64(LANES), places * channels)
    work[0] = 0  # keeps it alive: Numba frees an array after its last use by name


@inlined
def _padded(address: int, like: View, piece: int) -> View:
    """A view shaped as `like`, with each piece of a row padded to a whole vector."""
    return View(address, like.height, like.width, like.channels, 1, like.channels * LANES, like.pixel, piece)


@part
def _pass_down(target: View, source: View, top: int, taps: Taps) -> None:
    """Both have one layout, and `source` starts at row `top` of the image."""
    planar = target.pixel == 1
    pieces, length = (target.channels, target.width) if planar else (1, target.width * target.channels)
    is_short, result = length < LANES, target
    work = np.empty((source.height + target.height) * target.channels * LANES if is_short else 1, np.uint8)
    if is_short:  # a vector would reach past the line, so it works on copies
        padded = _padded(np.int64(work.ctypes.data), source, LANES if planar else 1)
        copy(padded, source)
        source, target = padded, _padded(padded.address + padded.height * padded.row, target, padded.plane)
    lines = Lines(source.address - top * source.row, source.row, source.plane)
    _sum_rows(
        Lines(target.address, target.row, target.plane),
        lines,
        taps,
        target.height,
        pieces,
        max(length, LANES),
    )
    if is_short:
        copy(result, target)
    work[0] = 0  # keeps it alive


@spliced
def _resize_bytes(
    target: View, source: View, down: Taps, across: Taps, down_first: bool, middle: int
) -> None:
    """Rounds to bytes between the passes, so their order is part of matching a library's result."""
    (top, rows), (left, columns) = _source_span(down, target.height), _source_span(across, target.width)
    needed = window(source, top, left, rows, columns)
    if down_first:
        halfway = dense(middle, target.height, columns, source.channels, source.size, source.pixel == 1)
        _pass_down(halfway, needed, top, down)
        _pass_across(target, halfway, left, across)
    else:
        halfway = dense(middle, rows, target.width, source.channels, source.size, target.pixel == 1)
        _pass_across(halfway, needed, left, across)
        _pass_down(target, halfway, top, down)


@part
def _resize_floats(target: View, source: View, down: Taps, across: Taps, middle: int) -> None:
    width, (top, rows) = target.width, _source_span(down, target.height)
    sums = np.empty(width, np.float32)
    for channel in range(source.channels):
        for y in range(rows):
            start, line = (
                source.address + channel * source.plane + (top + y) * source.row,
                f32(middle + 4 * y * width),
            )
            for x in range(width):
                at, total = start + i32(_at(across, x, FIRST))[0] * source.pixel, np.float32(0)
                for tap in range(i32(_at(across, x, COUNT))[0]):
                    total += f32(at + tap * source.pixel)[0] * f32(_at(across, x, WEIGHTS + tap))[0]
                line[x] = total
        for y in range(target.height):
            for x in range(width):
                sums[x] = 0
            for tap in range(i32(_at(down, y, COUNT))[0]):
                line = f32(middle + 4 * (i32(_at(down, y, FIRST))[0] - top + tap) * width)
                weight = f32(_at(down, y, WEIGHTS + tap))[0]
                for x in range(width):
                    sums[x] += line[x] * weight
            to = target.address + channel * target.plane + y * target.row
            for x in range(width):
                f32(to + x * target.pixel)[0] = sums[x]


@part
def interpolate_floats(
    target: View, source: View, down: Axis, across: Axis, kind: int, antialias: bool, middle: int
) -> int:
    ys = tap_table(source.height, down.length, kind, antialias, np.bool_(False), np.bool_(True))
    xs = tap_table(source.width, across.length, kind, antialias, np.bool_(False), np.bool_(True))
    _resize_floats(target, source, _taps(down, ys), _taps(across, xs), middle)
    # Numba frees an array after its last mention, so the result mentions those that are used by address.
    return len(ys) + len(xs)


@spliced
def interpolate_bytes(
    target: View, source: View, down: Axis, across: Axis,
    kind: int, antialias: bool, as_pillow: bool, down_first: bool, middle: int,
) -> None:  # fmt: skip
    ys = tap_table(source.height, down.length, kind, antialias, as_pillow, np.bool_(False))
    xs = tap_table(source.width, across.length, kind, antialias, as_pillow, np.bool_(False))
    y_taps, x_taps = _taps(down, ys), _taps(across, xs)
    is_whole = source.pixel == source.channels
    for channel in range(1 if is_whole else source.channels):
        to, plane = (target, source) if is_whole else (plane_of(target, channel), plane_of(source, channel))
        _resize_bytes(to, plane, y_taps, x_taps, down_first, middle)
    ys[0, 0] = xs[0, 0] = 0  # keeps them alive
