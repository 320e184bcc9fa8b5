"""Sampling planes of bytes through a 2×3 matrix, as Pillow does. Positions are float64, and values float32."""

from typing import NamedTuple

import numpy as np

from fastimg.augment.kernels.colour import to_byte
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import f32, i64, multiply_add, u8, u32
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


class Line(NamedTuple):
    """The samples of one line of the result. All but the length are the addresses of arrays."""

    length: int
    places: int
    across: int
    down: int
    taps: int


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
        f32(across)[n], f32(down)[n] = at_x - left, at_y - top
        i64(places)[n] = (np.int32(top) + _MARGIN) * row + np.int32(left) + _MARGIN
    return first, stop


@inlined
def _is_on(source: View, m: Matrix, x: float, line_x: float, line_y: float) -> bool:
    return 0 <= m.a * x + line_x + m.c < source.width and 0 <= m.d * x + line_y + m.f < source.height


@inlined
def _byte(word: np.uint32, place: int) -> np.float32:
    return np.float32(np.int32((word >> np.uint32(8 * place)) & np.uint32(255)))


@inlined
def _linear(first: np.float32, second: np.float32, t: np.float32) -> np.float32:
    return multiply_add(second - first, t, first)


@inlined
def _cubic(
    first: np.float32, second: np.float32, third: np.float32, fourth: np.float32, t: np.float32
) -> np.float32:
    cubed = second - first + (fourth - third)
    squared = first - second - cubed
    return multiply_add(multiply_add(multiply_add(cubed, t, squared), t, third - first), t, second)


@inlined
def _cubic_of(word: np.uint32, t: np.float32) -> np.float32:
    return _cubic(_byte(word, 0), _byte(word, 1), _byte(word, 2), _byte(word, 3), t)


@part
def _bilinear_line(target: int, plane: int, row: int, line: Line) -> None:
    to, places, across, down = u8(target), i64(line.places), f32(line.across), f32(line.down)
    upper, lower = u32(line.taps), u32(line.taps + 4 * line.length)
    for n in range(line.length):
        upper[n], lower[n] = u32(plane + places[n])[0], u32(plane + row + places[n])[0]
    for n in range(line.length):
        above = _linear(_byte(upper[n], 0), _byte(upper[n], 1), across[n])
        to[n] = np.int32(_linear(above, _linear(_byte(lower[n], 0), _byte(lower[n], 1), across[n]), down[n]))


@part
def _bicubic_line(target: int, plane: int, row: int, line: Line, m: Matrix) -> None:
    to, places, across, down, count = (
        u8(target),
        i64(line.places),
        f32(line.across),
        f32(line.down),
        line.length,
    )
    first, second = u32(line.taps), u32(line.taps + 4 * count)
    third, fourth = u32(line.taps + 8 * count), u32(line.taps + 12 * count)
    if m.d == 0 and m.e == 1 and m.f == np.floor(m.f):  # a shear or a shift across, which stays on its rows
        for n in range(count):
            second[n] = u32(plane + places[n] - 1)[0]
        for n in range(count):
            to[n] = to_byte(_cubic_of(second[n], across[n]))
    elif m.b == 0 and m.a == 1 and m.c == np.floor(m.c):  # or one down
        for n in range(count):
            values = u8(plane + places[n])
            second[n] = values[-row] | values[0] << 8 | values[row] << 16 | values[2 * row] << 24
        for n in range(count):
            to[n] = to_byte(_cubic_of(second[n], down[n]))
    else:
        for n in range(count):
            start = plane + places[n] - 1
            first[n], second[n] = u32(start - row)[0], u32(start)[0]
            third[n], fourth[n] = u32(start + row)[0], u32(start + 2 * row)[0]
        for n in range(count):
            t = across[n]
            upper, lower = (
                (_cubic_of(first[n], t), _cubic_of(second[n], t)),
                (_cubic_of(third[n], t), _cubic_of(fourth[n], t)),
            )
            to[n] = to_byte(_cubic(upper[0], upper[1], lower[0], lower[1], down[n]))


@part
def warp_smoothly(target: View, source: View, m: Matrix, colour: int, is_cubic: bool) -> None:
    """Scattered loads don't fit vector lanes, so each line's taps are first gathered, four bytes at a time."""
    if _shifted(target, source, m, colour):
        return
    width, row, planes = target.width, source.width + 2 * _MARGIN, _with_margin(source)
    work = np.empty(4 * width, np.int64)
    places = np.int64(work.ctypes.data)
    across, down, taps = places + 8 * width, places + 12 * width, places + 16 * width
    fill(target, colour)
    for y in range(target.height):
        first, stop = _locate(m, y, width, source, places, across, down)
        line = Line(stop - first, places, across, down, taps)
        for channel in range(source.channels):
            plane = np.int64(planes.ctypes.data) + channel * (source.height + 2 * _MARGIN) * row
            to = target.address + channel * target.plane + y * target.row + first
            if is_cubic:
                _bicubic_line(to, plane, row, line, m)
            else:
                _bilinear_line(to, plane, row, line)
    planes[0] = work[0] = 0  # Numba frees an array after its last mention
