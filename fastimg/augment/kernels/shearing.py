"""Pillow's smooth shears and shifts. Each row slides by its own distance, so its taps are plain vectors."""

from collections.abc import Callable

import numpy as np

from fastimg.augment.kernels.colour import map_vectors
from fastimg.augment.kernels.jit import part
from fastimg.augment.kernels.lanes import F32, LANES, Value, as_bytes, as_floats, vectorised
from fastimg.augment.kernels.sampling import filter_weights, weighted_sum
from fastimg.augment.kernels.simd import u8
from fastimg.augment.kernels.transpose import list_rows, to_columns
from fastimg.augment.kernels.views import View, copy_run, dense, plane_of
from fastimg.augment.kernels.warp import Matrix

_MARGIN = 3  # of repeated pixels, as far as a filter reaches


@part
def _covered(shift: float, length: int) -> tuple[int, int]:
    """The run of pixels whose middles lie on the source, when that is read `shift` further on."""
    first, stop = np.ceil(-0.5 - shift), np.ceil(length - 0.5 - shift)
    return int(min(max(first, 0.0), length)), int(min(max(stop, 0.0), length))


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
    def interpolate(target: Value, source: Value, count: Value, fraction: Value) -> None:
        weights = [weight.to(F32) for weight in filter_weights(fraction, taps)]

        def interpolated(*lines: Value) -> list[Value]:
            return [
                as_bytes(
                    weighted_sum(values, weights, True) for values in zip(*map(as_floats, lines), strict=True)
                )
            ]

        map_vectors(interpolated, [target], [source + (tap + 1 - taps // 2) for tap in range(taps)], count)

    def slide_rows(target: View, source: View, slope: float, offset: float, outside: int, line: int) -> None:
        """Shifts each row of one plane by `slope * y + offset`. It may work in place."""
        width = source.width
        for y in range(source.height):
            shift, to = slope * (y + 0.5) + offset, u8(target.address + y * target.row)
            first, stop = _covered(shift, width)
            copy_run(line, source.address + y * source.row, width)
            for x in range(1, _MARGIN + 1):
                u8(line)[-x], u8(line)[width - 1 + x] = u8(line)[0], u8(line)[width - 1]
            for x in range(width):
                to[x] = outside
            if first < stop:
                start = line + first + int(np.floor(shift))
                interpolate(
                    target.address + y * target.row + first, start, stop - first, shift - np.floor(shift)
                )

    slide = part(slide_rows, taps)

    def shear(target: View, source: View, m: Matrix, colour: int) -> bool:
        height, width, is_across = source.height, source.width, m.d == 0 and m.f == 0
        if not (
            m.a == m.e == 1
            and (is_across or m.b == m.c == 0)
            and (target.height, target.width) == (height, width)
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

    return part(shear, taps)
