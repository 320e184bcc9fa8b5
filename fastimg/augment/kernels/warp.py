"""Affine warps: sampling an image through a 2×3 matrix. A tap is one source pixel that a filter reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from fastimg.augment.kernels.jit import inlined, part, spliced
from fastimg.augment.kernels.lanes import (
    F32,
    F64,
    I32,
    I64,
    LANES,
    U8,
    Value,
    any_of,
    as_bytes,
    as_floats,
    cases,
    clip,
    constant,
    floor,
    fma,
    interleave,
    load,
    loop,
    minimum,
    read,
    rint,
    shuffle,
    store,
    vector_of,
    vectorised,
    when,
    where,
)
from fastimg.augment.kernels.simd import u8, u32
from fastimg.augment.kernels.views import (
    View,
    copy,
    copy_run,
    dense,
    fill,
    list_rows,
    plane_of,
    to_columns,
    window,
)

# ---- Whole-pixel shifts and nearest-neighbour warps, as in Pillow ----


_FIXED_ONE = 65536.0
_FIXED_LIMIT = 32768.0


class Matrix(NamedTuple):
    """The result's point (x, y) is the source's (a x + b y + c, d x + e y + f)."""

    a: float
    b: float
    c: float
    d: float
    e: float
    f: float


@part
def shifted(target: View, source: View, m: Matrix, colour: int) -> bool:
    """A shift by whole pixels is a copy, whatever the filter. Returns False for any other matrix."""
    if not (m.a == m.e == 1 and m.b == m.d == 0 and m.c == np.floor(m.c) and m.f == np.floor(m.f)):
        return False
    top, left = max(-int(m.f), 0), max(-int(m.c), 0)
    height = min(source.height - int(m.f), target.height) - top
    width = min(source.width - int(m.c), target.width) - left
    fill(target, colour)
    if height > 0 and width > 0:
        copy(
            window(target, top, left, height, width),
            window(source, top + int(m.f), left + int(m.c), height, width),
        )
    return True


@inlined
def _fixed(value: float) -> int:
    return int(np.floor(value * _FIXED_ONE + 0.5))


@inlined
def _fits_fixed_point(m: Matrix, x: int, y: int) -> bool:
    return abs(x * m.a + y * m.b + m.c) < _FIXED_LIMIT and abs(x * m.d + y * m.e + m.f) < _FIXED_LIMIT


@part
def warp_nearest(target: View, source: View, m: Matrix, colour: int) -> None:
    height, width = target.height, target.width
    # Pillow steps in 16.16 fixed point where the matrix turns or shears and that has room, and else adds up floats.
    is_fixed = (m.b != 0 or m.d != 0) and _fits_fixed_point(m, 0, 0) and _fits_fixed_point(m, width, height)
    is_fixed = is_fixed and _fits_fixed_point(m, 0, height) and _fits_fixed_point(m, width, 0)
    line_x, line_y = m.c + m.a * 0.5 + m.b * 0.5, m.f + m.d * 0.5 + m.e * 0.5
    first_x, first_y, places = _fixed(line_x), _fixed(line_y), np.empty(width, np.int64)
    for y in range(height):
        if is_fixed:
            start_x, start_y = first_x + y * _fixed(m.b), first_y + y * _fixed(m.e)
            step_x, step_y = _fixed(m.a), _fixed(m.d)
            for x in range(width):
                column, row = (start_x + x * step_x) >> 16, (start_y + x * step_y) >> 16
                is_inside = (column >= 0) & (column < source.width) & (row >= 0) & (row < source.height)
                places[x] = row * source.width + column if is_inside else -1
        else:
            at_x, at_y = line_x, line_y
            for x in range(width):
                is_inside = 0 <= at_x < source.width and 0 <= at_y < source.height
                places[x] = int(at_y) * source.width + int(at_x) if is_inside else -1
                at_x, at_y = at_x + m.a, at_y + m.d
            line_x, line_y = line_x + m.b, line_y + m.e
        for channel in range(source.channels):
            values, outside = u8(source.address + channel * source.plane), u8(colour)[channel]
            to = u8(target.address + channel * target.plane + y * target.row)
            for x in range(width):
                to[x] = values[places[x]] if places[x] >= 0 else outside


# ---- Filtered warps, with Pillow's filters or as in torch's `grid_sample` ----
# Scattered loads don't fit vector lanes, so pixels are first packed into words: one load then gets several taps.


NEAREST, BILINEAR, BICUBIC = 1, 2, 4
"""Each filter's taps along an axis."""
MAX_PIXELS = 1 << 28
"""Keeps the place of every word within 32 bits."""
DOUBT = 5e-4
"""A bound on a float32 sample's error. A sample this near a whole level is recomputed in Pillow's arithmetic."""
_STEP = 8  # samples in a vector
_MARGIN = 2  # around the words, as far as a filter reaches
_FLOATS = 0  # in place of the number of channels in a word


Mix = Callable[[Sequence[Value], Value], Value]


class Words(NamedTuple):
    """A packed image: up to three bytes of a pixel in each word, or one float."""

    address: int
    height: int
    width: int
    channels: int


class Line(NamedTuple):
    """The samples of one line of the result. All but the length are addresses of arrays."""

    length: int
    places: int
    across: int
    down: int
    cover: int
    """How much of each sample lies on the source."""


def interpolate(values: Sequence[Value], t: Value) -> Value:
    """At `t` past the middle of a pixel, in float64 and in Pillow's order, since Pillow cuts off the fraction."""
    if len(values) == BILINEAR:
        return values[0].to(F64) + (values[1] - values[0]).to(F64) * t
    v1, v2, v3, v4 = values
    p1, p2, p3, p4 = (term.to(F64) for term in (v2, v3 - v1, (v1 - v2) * 2 + v3 - v4, v2 - v1 - v3 + v4))
    return p1 + t * (p2 + t * (p3 + t * p4))


def filter_weights(t: Value, taps: int) -> list[Value]:
    """For a position that is `t` past the middle of a pixel. The cubic is the one in Pillow's warps."""
    if taps != BICUBIC:
        return [1 - t, t]
    rest = 1 - t
    return [t * rest * (t - 1), fma(t * t, t - 2, 1), fma(t * t, rest, t), t * t * (t - 1)]


def weighted_sum(values: Sequence[Value], weights: Sequence[Value]) -> Value:
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = fma(value, weight, total)
    return total


def _between(values: Sequence[Value], t: Value) -> Value:
    """In float32. A lone value is the nearest."""
    floats = [value.to(F32) for value in values]
    return (
        floats[0] if len(floats) == NEAREST else weighted_sum(floats, filter_weights(t.to(F32), len(floats)))
    )


def _store_positions(line: Line, words: Words, x: Value, left: Value, top: Value, *rest: Value) -> None:
    """Fills in `line` at `x`. `left` and `top` locate the first tap, and are clipped for samples off the source."""
    column, row = (
        clip(at, -_MARGIN, size).to(I32) + _MARGIN for at, size in ((left, words.width), (top, words.height))
    )
    place = row * (words.width + 2 * _MARGIN) + column
    for array, values in zip(line[1:], (place, *rest), strict=True):
        store(array + values.dtype.itemsize * x, values)


def _locate_as_pillow(line: Line, words: Words, m: Matrix, y: Value, taps: int) -> None:
    for x in loop(0, line.length, _STEP):
        xs, middle = constant(np.arange(_STEP) + 0.5, F64) + x, y.to(F64) + 0.5
        at_x, at_y = xs * m.a + middle * m.b + m.c, xs * m.d + middle * m.e + m.f
        is_on = (at_x >= 0) & (at_x < words.width) & (at_y >= 0) & (at_y < words.height)
        left, top = floor(at_x - 0.5), floor(at_y - 0.5)
        fractions = at_x - 0.5 - left, at_y - 0.5 - top
        firsts = (at.to(F32) - (taps // 2 - 1) for at in (left, top))
        _store_positions(line, words, x, *firsts, *fractions, is_on.to(F32))


def _locate_as_torch(line: Line, words: Words, m: Matrix, y: Value, height: Value, taps: int) -> None:
    """In float32 and in torch's order, from the middle of the image and in units of half its size."""
    middle_x, middle_y = line.length.to(F64) / 2, height.to(F64) / 2
    for x in loop(0, line.length, _STEP):
        xs, line_y = (
            constant(np.arange(_STEP) + 0.5, F32) + (x.to(F64) - middle_x),
            (y.to(F64) + 0.5 - middle_y).to(F32),
        )
        firsts, fractions, covers = [], [], []
        for (a, b, c), size in ((m[:3], words.width), (m[3:], words.height)):
            half = size.to(F32) / 2
            c = c + a * middle_x + b * middle_y - half.to(F64)
            a, b, c = (term.to(F32) / half for term in (a, b, c))
            at = clip((xs * a + line_y * b + c + 1) * half - 0.5, -_MARGIN, size)
            firsts.append(first := rint(at) if taps == NEAREST else floor(at))
            fractions.append(at - first)
            is_on = [((first + tap >= 0) & (first + tap < size)).to(F32) for tap in range(taps)]
            covers.append(_between(is_on, at - first))
        _store_positions(line, words, x, *firsts, *fractions, covers[0] * covers[1])


def _gathered(addresses: list[Value], taps: int) -> list[Value]:
    """The words at the addresses, then those one further, and so on."""
    if taps == NEAREST:
        return [vector_of([read(address, I32) for address in addresses])]
    runs = [load(address, I32, 4) for address in addresses]
    lines = [shuffle(range(_STEP), runs[n], runs[n + 4]) for n in range(4)]
    for _ in range(2):
        lines = [vector for n in range(2) for vector in interleave(lines[n], lines[n + 2])]
    return lines[:taps]


def _squares(line: Line, words: Words, x: Value, taps: int) -> Iterator[list[Value]]:
    """The words that a vector of samples reads, row by row."""
    starts = [words.address + 4 * read(line.places + 4 * (x + n), I32).to(I64) for n in range(_STEP)]
    for tap in range(taps):
        yield _gathered([start + 4 * tap * (words.width + 2 * _MARGIN) for start in starts], taps)


def _mixed(rows: Iterable[list[Value]], kind: int, across: Value, down: Value, mix: Mix) -> list[Value]:
    """The samples of each channel."""

    def channels(row: list[Value]) -> list[list[Value]]:
        return [[word >> 8 * channel & 255 for word in row] for channel in range(kind)] or [
            [word.view(F32) for word in row]
        ]

    lines = [[mix(values, across) for values in channels(row)] for row in rows]
    return [mix(values, down) for values in zip(*lines, strict=True)]


def _sample_as_torch(
    target: Value, plane: Value, line: Line, words: Words, colour: Value, taps: int, blends: Value
) -> None:
    for kind in cases(words.channels, (1, 3, _FLOATS)):
        fills = [read(colour + channel, U8).to(F32) for channel in range(kind)] or [read(colour, F32)]
        for x in loop(0, line.length, _STEP):
            across, down, cover = (load(array + 4 * x, F32) for array in line[2:])
            values = _mixed(_squares(line, words, x, taps), kind, across, down, _between)
            for channel, (value, outside) in enumerate(zip(values, fills, strict=True)):
                if taps == NEAREST:
                    value = where(cover > 0, value, outside)
                else:
                    value = where(blends != 0, (value - outside) * cover + outside, value)
                if kind == _FLOATS:
                    store(target + 4 * x, value)
                else:
                    store(target + channel * plane + x, clip(rint(value).to(I32), 0, 255).to(U8))


def _sample_as_pillow(
    target: Value, plane: Value, line: Line, words: Words, colour: Value, taps: int
) -> None:
    def write(x: Value, values: Iterable[Value]) -> None:
        for channel, value in enumerate(values):
            level = where(load(line.cover + 4 * x, F32) > 0, value.to(I32), read(colour + channel, U8))
            store(target + channel * plane + x, clip(level, 0, 255).to(U8))

    for kind in cases(words.channels, (1, 3)):
        for x in loop(0, line.length, _STEP):
            across, down = (load(array + 8 * x, F64, _STEP) for array in line[2:4])
            rows = list(_squares(line, words, x, taps))
            sums = _mixed(rows, kind, across, down, _between)
            write(x, (total + DOUBT for total in sums))  # which is right where the image is flat
            slopes = reduce(or_, (word ^ rows[0][0] for row in rows for word in row))
            doubts = (
                ((total + DOUBT).to(I32) != (total - DOUBT).to(I32)) & (slopes & 255 << 8 * channel != 0)
                for channel, total in enumerate(sums)
            )
            with when(any_of(reduce(or_, doubts))):
                write(x, _mixed(_squares(line, words, x, taps), kind, across, down, interpolate))


@part
def _pack(words: Words, source: View, first: int, repeats_edges: bool) -> None:
    """Packs `source` into `words`, from the channel `first` on. The margin is 0, unless it repeats the edges."""
    height, width, row = words.height, words.width, 4 * (words.width + 2 * _MARGIN)
    for y in range(-_MARGIN, height + _MARGIN):
        start = source.address + first * source.plane + min(max(y, 0), height - 1) * source.row
        line = words.address + (y + _MARGIN) * row + 4 * _MARGIN
        to, red, green, blue = u32(line), u8(start), u8(start + source.plane), u8(start + 2 * source.plane)
        if not (repeats_edges or 0 <= y < height):
            for x in range(width):
                to[x] = 0
        elif words.channels == 3:
            for x in range(width):
                to[x] = red[x] | green[x] << 8 | blue[x] << 16
        elif words.channels == 1:
            for x in range(width):
                to[x] = red[x]
        else:
            copy_run(line, start, 4 * width)
        for x in range(1, _MARGIN + 1):
            to[-x], to[width - 1 + x] = to[0] * repeats_edges, to[width - 1] * repeats_edges


def sampler(taps: int, as_torch: bool) -> Callable[[View, View, Matrix, int, int], None]:
    """Makes a warp kernel. Its last arguments are the fill's address, and whether torch blends that into edges."""

    @vectorised
    def sample_line(
        target: Value,
        plane: Value,
        line: Line,
        words: Words,
        m: Matrix,
        y: Value,
        height: Value,
        colour: Value,
        blends: Value,
    ) -> None:
        if as_torch:
            _locate_as_torch(line, words, m, y, height, taps)
            _sample_as_torch(target, plane, line, words, colour, taps, blends)
        else:
            _locate_as_pillow(line, words, m, y, taps)
            _sample_as_pillow(target, plane, line, words, colour, taps)

    def sample(target: View, source: View, m: Matrix, colour: int, blends: int) -> None:
        array_bytes, size = 8 * (target.width + _STEP), source.size
        # With rows to spare, for the taps of samples that are off the source.
        work = np.empty(
            5 * array_bytes + 4 * (source.height + 2 * _MARGIN + taps) * (source.width + 2 * _MARGIN) + 32,
            np.uint8,
        )
        results = np.int64(work.ctypes.data)
        line = Line(
            target.width,
            results + array_bytes,
            results + 2 * array_bytes,
            results + 3 * array_bytes,
            results + 4 * array_bytes,
        )
        together = 3 if source.channels == 3 and size == 1 else 1
        words = Words(
            results + 5 * array_bytes, source.height, source.width, together if size == 1 else _FLOATS
        )
        for first in range(0, source.channels, together):
            _pack(words, source, first, np.bool_(not as_torch))
            for y in range(target.height):
                sample_line(
                    results, array_bytes // 4, line, words, m, y, target.height, colour + first * size, blends
                )
                for channel in range(together):
                    to = target.address + (first + channel) * target.plane + y * target.row
                    copy_run(to, results + channel * (array_bytes // 4), target.width * size)
        work[0] = 0  # keeps it alive: Numba frees an array after its last use by name

    return spliced(sample, taps, as_torch)


# ---- Pillow's filtered shears and shifts ----
# Each row slides by its own distance, so its taps are plain vectors.


_LINE_MARGIN = 3  # of repeated pixels, as far as a filter reaches
_ROUNDING = 1e-6  # a bound on any position's float64 error


@part
def _covered(shift: float, length: int) -> tuple[int, int]:
    """The run of pixels whose middles lie on the source, when that is read `shift` further on."""
    first, stop = np.ceil(-0.5 - shift), np.ceil(length - 0.5 - shift)
    return int(min(max(first, 0.0), length)), int(min(max(stop, 0.0), length))


@part
def _slides_as_one(slope: float, offset: float, rows: int) -> bool:
    """Whether no row's shift is so near a whole or half pixel that rounding could take its samples to either side."""
    for y in range(rows):
        halves = 2 * (slope * (y + 0.5) + offset)
        is_exact = halves == np.rint(halves) and (slope == 0 or offset == 0)
        if not (is_exact or abs(halves - np.rint(halves)) > _ROUNDING) or abs(offset) * _ROUNDING > 1:
            return False
    return True


@part
def _transpose(target: View, source: View, offsets: int) -> None:
    """Transposes one plane. At `offsets` is room for a list of rows, and then for a strip."""
    strip = offsets + 8 * LANES
    for top in range(0, source.height, LANES):
        list_rows(offsets, top, source.height, source.row)
        to_columns(strip, source.address, offsets, source.width)
        for x in range(source.width):
            copy_run(
                target.address + x * target.row + top, strip + x * LANES, min(LANES, source.height - top)
            )


def shearer(taps: int) -> Callable[[View, View, Matrix, int], bool]:
    """Makes a kernel for matrices that move pixels along one axis only. For any other, it returns False."""

    @vectorised
    def sample(
        line: Value, first: Value, stop: Value, slant: Value, offset: Value, whole: Value, to: Value
    ) -> None:
        """It may read and write a vector past `stop`."""
        starts = [line + whole + tap + 1 - taps // 2 for tap in range(taps)]
        weights = [weight.to(F32) for weight in filter_weights(slant + offset - whole.to(F64), taps)]
        for done in loop(first, stop, LANES):
            lines = [load(start + done) for start in starts]
            sums = [weighted_sum(values, weights) for values in zip(*map(as_floats, lines), strict=True)]
            lower, upper = (as_bytes(total + gap for total in sums) for gap in (-DOUBT, DOUBT))
            store(to + done, upper)  # which is right where the image is flat
            slopes = reduce(or_, (values ^ lines[0] for values in lines[1:]))
            with when(any_of(minimum(lower ^ upper, slopes) != 0)):
                for x in loop(done, done + LANES, _STEP):
                    xs = constant(np.arange(_STEP) + 0.5, F64) + x
                    # The fraction is the same along a row but for its rounding, which decides some pixels.
                    fraction = xs + slant + offset - 0.5 - (xs - 0.5 + whole)
                    values = [load(start + x, U8, _STEP).to(I32) for start in starts]
                    store(to + x, clip(interpolate(values, fraction).to(I32), 0, 255).to(U8))

    def slide_rows(target: View, source: View, slope: float, offset: float, outside: int, line: int) -> None:
        """Shifts each row of one plane by `slope * y + offset`. It may work in place."""
        width, results = source.width, line + source.width + _LINE_MARGIN + LANES
        for y in range(source.height):
            shift, to = slope * (y + 0.5) + offset, u8(target.address + y * target.row)
            first, stop = _covered(shift, width)
            copy_run(line, source.address + y * source.row, width)
            for x in range(1, _LINE_MARGIN + 1):
                u8(line)[-x], u8(line)[width - 1 + x] = u8(line)[0], u8(line)[width - 1]
            for x in range(width):
                to[x] = outside
            if first < stop:
                sample(line, first, stop, slope * (y + 0.5), offset, int(np.floor(shift)), results)
                copy_run(target.address + y * target.row + first, results + first, stop - first)

    slide = part(slide_rows, taps)

    def shear(target: View, source: View, m: Matrix, colour: int) -> bool:
        height, width, is_across = source.height, source.width, m.d == 0 and m.f == 0
        if not (
            m.a == m.e == 1
            and (is_across or m.b == m.c == 0)
            and (target.height, target.width) == (height, width)
            and (_slides_as_one(m.b, m.c, height) if is_across else _slides_as_one(m.d, m.f, width))
        ):
            return False
        work = np.empty(height * width + (max(height, width) + 8) * LANES, np.uint8)
        transposed = dense(np.int64(work.ctypes.data), width, height, 1, 1, True)
        scratch = transposed.address + height * width
        for channel in range(source.channels):
            to, plane, outside = (
                plane_of(target, channel),
                plane_of(source, channel),
                np.int64(u8(colour)[channel]),
            )
            if is_across:
                slide(to, plane, m.b, m.c, outside, scratch + _LINE_MARGIN)
            else:
                _transpose(transposed, plane, scratch)
                slide(transposed, transposed, m.d, m.f, outside, scratch + _LINE_MARGIN)
                _transpose(to, transposed, scratch)
        work[0] = 0  # keeps it alive: Numba frees an array after its last use by name
        return True

    return spliced(shear, taps)
