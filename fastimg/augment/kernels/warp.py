"""Sampling planes of bytes through a 2×3 matrix, in Pillow's arithmetic."""

from typing import NamedTuple

import numpy as np

from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import f64, i64, u8, u32
from fastimg.augment.kernels.views import View, copy, copy_run, fill, window

_FIXED_ONE = 65536.0
_FIXED_LIMIT = 32768.0
_MARGIN = 2  # of repeated pixels around a plane, as far as a bicubic filter reaches


class Matrix(NamedTuple):
    a: float
    b: float
    c: float
    d: float
    e: float
    f: float


@part
def _shifted(target: View, source: View, m: Matrix, colour: int) -> bool:
    """Does the work if the matrix only shifts by whole pixels, which every filter leaves as they are."""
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
def _is_near(m: Matrix, x: int, y: int) -> bool:
    return abs(x * m.a + y * m.b + m.c) < _FIXED_LIMIT and abs(x * m.d + y * m.e + m.f) < _FIXED_LIMIT


@part
def warp_nearest(target: View, source: View, m: Matrix, colour: int) -> None:
    if _shifted(target, source, m, colour):
        return
    height, width = target.height, target.width
    # Pillow steps in 16.16 fixed point where the matrix turns or shears and that has room, and else adds up floats.
    is_fixed = (m.b != 0 or m.d != 0) and _is_near(m, 0, 0) and _is_near(m, width, height)
    is_fixed = is_fixed and _is_near(m, 0, height) and _is_near(m, width, 0)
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


@part
def _with_margin(source: View) -> np.ndarray:
    """The planes with their edges repeated, so that a sample's taps need no checks."""
    height, width, row = source.height, source.width, source.width + 2 * _MARGIN
    planes = np.empty(source.channels * (height + 2 * _MARGIN) * row + 4, np.uint8)
    to = np.int64(planes.ctypes.data)
    for channel in range(source.channels):
        for y in range(-_MARGIN, height + _MARGIN):
            start = source.address + channel * source.plane + min(max(y, 0), height - 1) * source.row
            copy_run(to + _MARGIN, start, width)
            for x in range(_MARGIN):
                u8(to)[x], u8(to)[row - 1 - x] = u8(start)[0], u8(start)[width - 1]
            to += row
    return planes


@part
def _locate(
    m: Matrix, y: int, width: int, source: View, places: int, across: int, down: int
) -> tuple[int, int]:
    """For a line of the result: the run of it that lies on the source, with each sample's pixel and fractions."""
    line_x, line_y, row = m.b * (y + 0.5), m.e * (y + 0.5), source.width + 2 * _MARGIN
    first, stop = 0, width
    while first < stop and not _is_on(source, m, first + 0.5, line_x, line_y):
        first += 1
    while first < stop and not _is_on(source, m, stop - 0.5, line_x, line_y):
        stop -= 1
    # Rounding is monotonic, so all that lies between those two is on the source too.
    for n in range(stop - first):
        x = np.float64(np.int32(first + n)) + 0.5
        at_x, at_y = m.a * x + line_x + m.c - 0.5, m.d * x + line_y + m.f - 0.5
        left, top = np.floor(at_x), np.floor(at_y)
        f64(across)[n], f64(down)[n] = at_x - left, at_y - top
        i64(places)[n] = (np.int32(top) + _MARGIN) * row + np.int32(left) + _MARGIN
    return first, stop


@inlined
def _is_on(source: View, m: Matrix, x: float, line_x: float, line_y: float) -> bool:
    return 0 <= m.a * x + line_x + m.c < source.width and 0 <= m.d * x + line_y + m.f < source.height


@inlined
def _byte(word: np.uint32, place: int) -> np.int32:
    return np.int32((word >> np.uint32(8 * place)) & np.uint32(255))


@inlined
def _linear(word: np.uint32, fraction: float) -> float:
    return np.float64(_byte(word, 0)) + np.float64(np.int32(_byte(word, 1) - _byte(word, 0))) * fraction


@inlined
def _cubic(first: float, second: float, third: float, fourth: float, t: float) -> float:
    cubed = -first + second - third + fourth
    return second + t * (-first + third + t * (2 * (first - second) + third - fourth + t * cubed))


@inlined
def _cubic_of(word: np.uint32, t: float) -> float:
    """`_cubic` of four bytes, whose coefficients are whole numbers and so can use twice as many lanes."""
    first, second, third, fourth = _byte(word, 0), _byte(word, 1), _byte(word, 2), _byte(word, 3)
    squared = np.float64(np.int32(2 * (first - second) + third - fourth))
    cubed = np.float64(np.int32(second - first - third + fourth))
    return np.float64(second) + t * (np.float64(np.int32(third - first)) + t * (squared + t * cubed))


@inlined
def _warp_smoothly(target: View, source: View, m: Matrix, colour: int, taps: int) -> None:
    """Scattered loads don't fit vector lanes, so each line's taps are first gathered, four bytes at a time."""
    if _shifted(target, source, m, colour):
        return
    width, row, planes = target.width, source.width + 2 * _MARGIN, _with_margin(source)
    lines = np.empty(5 * width, np.int64)
    places = np.int64(lines.ctypes.data)
    across, down, gathered = places + 8 * width, places + 16 * width, places + 24 * width
    words = u32(gathered), u32(gathered + 4 * width), u32(gathered + 8 * width), u32(gathered + 12 * width)
    fill(target, colour)
    for y in range(target.height):
        first, stop = _locate(m, y, width, source, places, across, down)
        for channel in range(source.channels):
            plane = np.int64(planes.ctypes.data) + channel * (source.height + 2 * _MARGIN) * row
            to = u8(target.address + channel * target.plane + y * target.row + first)
            if taps == 2:
                for n in range(stop - first):
                    start = plane + i64(places)[n]
                    words[0][n], words[1][n] = u32(start)[0], u32(start + row)[0]
                for n in range(stop - first):
                    upper, lower = _linear(words[0][n], f64(across)[n]), _linear(words[1][n], f64(across)[n])
                    to[n] = np.int32(upper + (lower - upper) * f64(down)[n])
                continue
            for n in range(stop - first):
                start = plane + i64(places)[n] - 1
                words[0][n], words[1][n] = u32(start - row)[0], u32(start)[0]
                words[2][n], words[3][n] = u32(start + row)[0], u32(start + 2 * row)[0]
            for n in range(stop - first):
                t = f64(across)[n]
                value = _cubic(
                    _cubic_of(words[0][n], t), _cubic_of(words[1][n], t),
                    _cubic_of(words[2][n], t), _cubic_of(words[3][n], t), f64(down)[n],
                )  # fmt: skip
                to[n] = min(max(np.int32(value), np.int32(0)), np.int32(255))
    planes[0] = lines[0] = 0  # Numba frees an array after its last mention


@part
def warp_bilinear(target: View, source: View, m: Matrix, colour: int) -> None:
    _warp_smoothly(target, source, m, colour, 2)


@part
def warp_bicubic(target: View, source: View, m: Matrix, colour: int) -> None:
    _warp_smoothly(target, source, m, colour, 4)
