"""Resizing. Only the pixels that later crops keep are computed, already flipped."""

from typing import NamedTuple

import numpy as np

from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import (
    LANES,
    TILE,
    f32,
    prefetch,
    transpose_tile,
    u8,
    u16,
    u32,
    weigh_lanes,
)
from fastimg.augment.kernels.views import Axis, View, copy_run, dense, plane_of, window
from fastimg.augment.kernels.weights import axis_weights, fixed_point


class Taps(NamedTuple):
    """Addresses of the tables for the result's first place, with the steps to each next one."""

    firsts: int
    firsts_step: int
    weights: int
    weights_step: int
    length: int
    bits: int


@inlined
def _taps(axis: Axis, firsts: np.ndarray, weights: np.ndarray, length: int, bits: int) -> Taps:
    line = weights.strides[0]
    firsts_at, weights_at = np.int64(firsts.ctypes.data), np.int64(weights.ctypes.data)
    return Taps(
        firsts_at + 8 * axis.start,
        8 * axis.step,
        weights_at + line * axis.start,
        line * axis.step,
        length,
        bits,
    )


@inlined
def _first(taps: Taps, place: int) -> int:
    return np.int64(u32(taps.firsts + place * taps.firsts_step)[0])


@inlined
def _needed(taps: Taps, places: int) -> tuple[int, int]:
    """The first source pixel that the result uses, and how many it spans."""
    ends = _first(taps, 0), _first(taps, places - 1)
    return min(ends), max(ends) - min(ends) + taps.length


@part
def _transpose(target: int, target_row: int, source: int, source_row: int, rows: int, columns: int) -> None:
    if rows < TILE or columns < TILE:
        for y in range(rows):
            for x in range(columns):
                u8(target + x * target_row)[y] = u8(source + y * source_row)[x]
        return
    for top in range(0, rows, TILE):
        y = min(top, rows - TILE)  # the last tile overlaps its neighbour, and so stays inside
        for left in range(0, columns, TILE):
            x = min(left, columns - TILE)
            transpose_tile(target + x * target_row + y, target_row, source + y * source_row + x, source_row)


@inlined
def _weigh(target: int, source: int, stride: int, weights: int, taps: Taps) -> None:
    if taps.length == 2:  # spelled out, so that the common counts are unrolled
        weigh_lanes(target, source, stride, weights, 2, taps.bits)
    elif taps.length == 3:
        weigh_lanes(target, source, stride, weights, 3, taps.bits)
    else:
        weigh_lanes(target, source, stride, weights, taps.length, taps.bits)


@part
def _pass_across(target: View, source: View, left: int, taps: Taps) -> None:
    """`source` has its channels side by side, and starts at column `left` of the image.

    Neighbours along a row don't fit vector lanes, so this works on strips of rows turned on
    their side, where it is the same sum of whole lines as the pass down.
    """
    rows, channels, source_line = source.height, source.channels, source.width * source.channels
    pieces, length = (channels, target.width) if target.pixel == 1 else (1, target.width * channels)
    channel_step, pixel_step = (length * LANES, LANES) if target.pixel == 1 else (LANES, channels * LANES)
    strips = np.empty((source_line + pieces * length + 1) * LANES, np.uint8)
    turned = (np.int64(strips.ctypes.data) + LANES - 1) // LANES * LANES
    summed = turned + source_line * LANES
    for strip in range(0, rows, LANES):
        y = max(min(strip, rows - TILE), 0)
        count = min(LANES, rows - y)
        _transpose(turned, LANES, source.address + y * source.row, source.row, count, source_line)
        # Meanwhile the next strip comes from memory, a few cache lines for each pixel.
        ahead, ahead_row, ahead_x = min(strip + 2 * LANES, rows), strip + LANES, 0
        for x in range(target.width):
            for _ in range(2):
                if ahead_row < ahead:
                    prefetch(source.address + ahead_row * source.row + ahead_x)
                    ahead_x += 64
                    if ahead_x >= source_line + 63:
                        ahead_row, ahead_x = ahead_row + 1, 0
            start = turned + (_first(taps, x) - left) * channels * LANES
            weights = taps.weights + x * taps.weights_step
            for channel in range(channels):
                to = summed + channel * channel_step + x * pixel_step
                _weigh(to, start + channel * LANES, channels * LANES, weights, taps)
        for piece in range(pieces):
            to = target.address + piece * target.plane + y * target.row
            _transpose(to, target.row, summed + piece * length * LANES, LANES, length, count)
    strips[0] = 0  # Numba frees an array after its last mention


@part
def _pass_down(target: View, source: View, top: int, taps: Taps) -> None:
    """Both have one layout, and `source` starts at row `top` of the image."""
    planar = target.pixel == 1
    pieces, length = (target.channels, target.width) if planar else (1, target.width * target.channels)
    lines = np.empty((taps.length + 1) * LANES, np.uint8)
    short = np.int64(lines.ctypes.data)
    for piece in range(pieces):
        for y in range(target.height):
            weights = taps.weights + y * taps.weights_step
            start = source.address + piece * source.plane + (_first(taps, y) - top) * source.row
            to = target.address + piece * target.plane + y * target.row
            if length >= LANES:
                for done in range(0, length, LANES):
                    x = min(done, length - LANES)
                    _weigh(to + x, start + x, source.row, weights, taps)
            else:  # a vector would reach past the line, so it works on a copy
                for tap in range(taps.length):
                    copy_run(short + (tap + 1) * LANES, start + tap * source.row, length)
                weigh_lanes(short, short + LANES, LANES, weights, taps.length, taps.bits)
                copy_run(to, short, length)
    lines[0] = 0


@part
def _resize_bytes(
    target: View, source: View, down: Taps, across: Taps, down_first: bool, middle: int
) -> None:
    """Rounds to bytes between the passes, so their order is part of matching a library's result."""
    (top, rows), (left, columns) = _needed(down, target.height), _needed(across, target.width)
    needed = window(source, top, left, rows, columns)
    if down_first:
        between = dense(middle, target.height, columns, source.channels, source.size, source.pixel == 1)
        _pass_down(between, needed, top, down)
        _pass_across(target, between, left, across)
    else:
        between = dense(middle, rows, target.width, source.channels, source.size, target.pixel == 1)
        _pass_across(between, needed, left, across)
        _pass_down(target, between, top, down)


@part
def _resize_floats(target: View, source: View, down: Taps, across: Taps, middle: int) -> None:
    width, (top, rows) = target.width, _needed(down, target.height)
    sums = np.empty(width, np.float32)
    for channel in range(source.channels):
        for y in range(rows):
            start, line = (
                source.address + channel * source.plane + (top + y) * source.row,
                f32(middle + 4 * y * width),
            )
            for x in range(width):
                at, weights = (
                    start + _first(across, x) * source.pixel,
                    f32(across.weights + x * across.weights_step),
                )
                total = np.float32(0)
                for tap in range(across.length):
                    total += f32(at + tap * source.pixel)[0] * weights[tap]
                line[x] = total
        for y in range(target.height):
            for x in range(width):
                sums[x] = 0
            for tap in range(down.length):
                line = f32(middle + 4 * (_first(down, y) - top + tap) * width)
                weight = f32(down.weights + y * down.weights_step)[tap]
                for x in range(width):
                    sums[x] += line[x] * weight
            to = target.address + channel * target.plane + y * target.row
            for x in range(width):
                f32(to + x * target.pixel)[0] = sums[x]


@part
def pick_pixels(target: View, source: View, down: Axis, across: Axis, ys: np.ndarray, xs: np.ndarray) -> None:
    """Nearest resizing: `ys` and `xs` name the source pixel of each resized one."""
    for channel in range(source.channels):
        for y in range(target.height):
            start = source.address + channel * source.plane + ys[down.start + y * down.step] * source.row
            line = target.address + channel * target.plane + y * target.row
            for x in range(target.width):
                to, at = line + x * target.pixel, start + xs[across.start + x * across.step] * source.pixel
                if source.size == 1:
                    u8(to)[0] = u8(at)[0]
                elif source.size == 2:
                    u16(to)[0] = u16(at)[0]
                else:
                    u32(to)[0] = u32(at)[0]


@part
def _single(weights: np.ndarray) -> np.ndarray:
    narrow = np.empty(weights.shape, np.float32)
    for n in range(weights.shape[0]):
        for tap in range(weights.shape[1]):
            narrow[n, tap] = weights[n, tap]
    return narrow


@part
def interpolate_floats(
    target: View, source: View, down: Axis, across: Axis, kind: int, antialias: bool, middle: int
) -> int:
    ys, y_weights, y_count = axis_weights(source.height, down.length, kind, antialias, True)
    xs, x_weights, x_count = axis_weights(source.width, across.length, kind, antialias, True)
    y_single, x_single = _single(y_weights), _single(x_weights)
    y_taps, x_taps = _taps(down, ys, y_single, y_count, 0), _taps(across, xs, x_single, x_count, 0)
    _resize_floats(target, source, y_taps, x_taps, middle)
    # Numba frees an array after its last mention, so the result mentions those that are used by address.
    return len(ys) + len(xs) + len(y_single) + len(x_single)


@part
def interpolate_bytes(
    target: View, source: View, down: Axis, across: Axis,
    kind: int, antialias: bool, as_pillow: bool, down_first: bool, middle: int,
) -> int:  # fmt: skip
    ys, y_weights, y_count = axis_weights(source.height, down.length, kind, antialias, False)
    xs, x_weights, x_count = axis_weights(source.width, across.length, kind, antialias, False)
    (y_fixed, y_bits), (x_fixed, x_bits) = (
        fixed_point(y_weights, as_pillow),
        fixed_point(x_weights, as_pillow),
    )
    y_taps, x_taps = _taps(down, ys, y_fixed, y_count, y_bits), _taps(across, xs, x_fixed, x_count, x_bits)
    if source.pixel == source.channels:
        _resize_bytes(target, source, y_taps, x_taps, down_first, middle)
    else:
        for channel in range(source.channels):
            _resize_bytes(
                plane_of(target, channel), plane_of(source, channel), y_taps, x_taps, down_first, middle
            )
    return len(ys) + len(xs) + len(y_fixed) + len(x_fixed)  # keeps them alive, as above
