"""Pillow's smooth shears and shifts. Each row slides by its own distance, so its taps are plain vectors."""

from collections.abc import Callable
from functools import reduce
from operator import or_

import numpy as np

from fastimg.augment.kernels.jit import part, spliced
from fastimg.augment.kernels.lanes import (
    F32,
    F64,
    I32,
    LANES,
    U8,
    Value,
    any_of,
    as_bytes,
    as_floats,
    clip,
    constant,
    load,
    loop,
    minimum,
    store,
    vectorised,
    when,
)
from fastimg.augment.kernels.sampling import DOUBT, filter_weights, interpolate, weighted_sum
from fastimg.augment.kernels.simd import u8
from fastimg.augment.kernels.transpose import list_rows, to_columns
from fastimg.augment.kernels.views import View, copy_run, dense, plane_of
from fastimg.augment.kernels.warp import Matrix

_MARGIN = 3  # of repeated pixels, as far as a filter reaches
_STEP = 8  # samples in a vector
_ROUNDING = 1e-6  # more than float64 loses of any position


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
        width, results = source.width, line + source.width + _MARGIN + LANES
        for y in range(source.height):
            shift, to = slope * (y + 0.5) + offset, u8(target.address + y * target.row)
            first, stop = _covered(shift, width)
            copy_run(line, source.address + y * source.row, width)
            for x in range(1, _MARGIN + 1):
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
                slide(to, plane, m.b, m.c, outside, scratch + _MARGIN)
            else:
                _transpose(transposed, plane, scratch)
                slide(transposed, transposed, m.d, m.f, outside, scratch + _MARGIN)
                _transpose(to, transposed, scratch)
        work[0] = 0  # keeps it alive: Numba frees an array after its last use by name
        return True

    return spliced(shear, taps)
