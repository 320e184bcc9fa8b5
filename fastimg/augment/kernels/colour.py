"""The arithmetic that colour ops share, as each library rounds it, and running it over planes."""

from collections.abc import Callable, Sequence

import numpy as np

from fastimg.augment.formats import Backend
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.lanes import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    Value,
    as_bytes,
    as_floats,
    cases,
    clip,
    constant,
    floor,
    fma,
    interleave,
    load,
    look_up,
    loop,
    maximum,
    minimum,
    move,
    multiply_high,
    multiply_pairs,
    narrow,
    on_stack,
    store,
    vectorised,
    when,
    where,
    widen,
    widest,
)
from fastimg.augment.kernels.simd import u8
from fastimg.augment.kernels.views import copy_run
from fastimg.augment.kernels.weights import BITS

FIXED_POINT = len(Backend)
"""A way to blend in 16-bit integers. Each backend's float arithmetic is a method too, under its number."""
BLEND_METHODS = range(FIXED_POINT + 1)
_ROUNDING = 400  # bounds the gap between a float32 product and a fixed-point one, in units of the last bit
_MAX_FACTOR = 2.0**20  # it clips as any larger one would, and the results still fit int32


@inlined
def to_byte(value: np.float32) -> np.uint8:
    """Clips, and cuts off the fraction."""
    value = value if value > np.float32(0) else np.float32(0)
    return np.uint8(np.int32(value if value < np.float32(255) else np.float32(255)))


def map_vectors(
    function: Callable[..., Sequence[Value]], targets: Sequence[Value], sources: Sequence[Value], count: Value
) -> None:
    """`function` gets a vector of bytes from each source, and gives one for each target, which may be a source."""
    lanes = widest()
    whole, copies = count & -lanes, [[on_stack(lanes) for _ in addresses] for addresses in (sources, targets)]
    # A vector would reach past the end, so a second turn does the rest on copies, which are padded with zeros.
    for turn in loop(0, 1 + (whole < count).to(I64)):
        with when(turn == 1):
            for copy, source in zip(copies[0], sources, strict=True):
                store(copy, constant([0] * lanes, U8))
                move(copy, source + whole, count - whole)
        read, written = (
            [where(turn == 1, *pair) for pair in zip(own, addresses, strict=True)]
            for own, addresses in zip(copies, (sources, targets), strict=True)
        )
        for at in loop(0, where(turn == 1, lanes, whole), lanes):
            results = function(*(load(source + at, U8, lanes) for source in read))
            for target, result in zip(written, results, strict=True):
                store(target + at, result)
    with when(whole < count):
        for target, copy in zip(targets, copies[1], strict=True):
            move(target + whole, copy, count - whole)


def planes(address: Value, count: Value) -> list[Value]:
    return [address + channel * count for channel in range(3)]


def lerp(starts: Sequence[Value], ends: Sequence[Value], weight: Value) -> Value:
    """`start + (end - start) * weight` as bytes, rounded down, for inputs from `widen`.

    The weight is within ±2, with BITS of fraction. This is exact in 16 bits: the weight is taken in two halves,
    and flooring twice is the same as once.
    """
    high, low, halves = weight + 0x8000 >> 16, weight.to(I16), []
    for start, end in zip(starts, ends, strict=True):
        change = (end - start) * high + multiply_high(end - start, low)
        halves.append(start + (change >> BITS - 16))
    return narrow(*halves)


def luma(colours: Sequence[Value], backend: Backend) -> Value:
    """The brightness of float RGB, as torchvision rounds it."""
    red, green, blue = colours
    if backend is Backend.TORCH_V1:
        return red * 0.2989 + green * 0.587 + blue * 0.114
    return fma(blue, 0.114, fma(green, 0.587, red * 0.2989))


def lumas(colours: Sequence[Value], backend: Backend) -> list[Value]:
    """The brightness of a vector of bytes for each channel, as two halves in the order of `widen`."""
    if backend is not Backend.PILLOW:
        quarters = [luma(pixels, backend).to(I32) for pixels in zip(*map(as_floats, colours), strict=True)]
        return [narrow(*quarters[:2]), narrow(*quarters[2:])]
    red, green, blue = colours

    def times(pairs: Value, *factors: int) -> Value:
        return multiply_pairs(pairs, constant(factors * (pairs.lanes // 2), I8))

    halves = []
    for warm, cold in zip(interleave(red, green), interleave(blue, green), strict=True):
        # Pillow's weights are 19595, 38470 and 7471: here as 256 * upper + lower, with green's upper split in two.
        upper, lower = times(warm, 77, 51) + times(cold, 29, 99), times(warm, -117, 70) + times(cold, 47, 0)
        halves.append(((upper + (lower >> 8) + 128).view(U16) >> 8).view(I16))
    return halves


@part
def blend_method(amount: float, backend: int) -> int:
    """The backend, or FIXED_POINT where that gives Pillow's bytes too, as it does for most amounts."""
    if backend != Backend.PILLOW or not -1 < amount < 3:
        return backend
    weight, is_near_a_tie = np.int32((1 - np.float64(np.float32(amount))) * (1 << BITS)), False
    for difference in range(1, 256):
        is_near_a_tie |= (difference * weight + _ROUNDING) & ((1 << BITS) - 1) <= 2 * _ROUNDING
    return backend if is_near_a_tie else FIXED_POINT


def blend(values: Value, others: Sequence[Value], amount: Value, method: int) -> Value:
    """Bytes from `others` at the amount 0 to `values` at 1, and beyond.

    `others` is the two halves that `widen` gives, or one float.
    """
    if method == FIXED_POINT:
        weight = ((1 - amount.to(F32).to(F64)) * (1 << BITS)).to(I32)
        ends = others if len(others) > 1 else [others[0].to(I16)] * 2
        return lerp(widen(values, I16), ends, weight)
    amount = clip(amount, -_MAX_FACTOR, _MAX_FACTOR)
    floats = widened_to_floats(others) if len(others) > 1 else [others[0]] * 4
    factor, rest, pairs = amount.to(F32), (1 - amount).to(F32), zip(as_floats(values), floats, strict=True)
    if method == Backend.PILLOW:
        return as_bytes((value - other) * factor + other for value, other in pairs)
    if method == Backend.TORCH_V1:
        return as_bytes(value * factor + other * rest for value, other in pairs)
    return as_bytes(fma(other, rest, value * factor) for value, other in pairs)


def widened_to_floats(halves: Sequence[Value]) -> list[Value]:
    return [quarter.to(F32) for half in halves for quarter in widen(half, I32)]


def shift_hue(colours: Sequence[Value], turn: Value, white: float) -> list[Value]:
    """Shifts float RGB's hue by `turn` of the circle. As in torchvision, all channels but the largest are clipped."""
    value, spread, start, rising, falling = hue_sector(*colours)
    sixths = start + (rising - falling) / where(spread == 0, 1, spread) + (turn * 6).to(F32)
    channels = []
    for offset in (5, 3, 1):
        position = sixths + offset
        position = position - floor(position * (1 / 6)) * 6
        lesser = value - spread * clip(minimum(position, 4 - position), 0, 1)
        channels.append(where(position >= 4, value, clip(lesser, 0, white)))
    return channels


def hue_sector(red: Value, green: Value, blue: Value) -> tuple[Value, ...]:
    """The largest channel, its lead over the least, its hue in sixths, and the channels after and before it."""
    value = maximum(red, maximum(green, blue))

    def chosen(*options: Value) -> Value:
        return where(red == value, options[0], where(green == value, options[1], options[2]))

    zero = value * 0
    spread = value - minimum(red, minimum(green, blue))
    return value, spread, chosen(zero, zero + 2, zero + 4), chosen(green, blue, red), chosen(blue, red, green)


@vectorised
def _write_lumas(target: Value, source: Value, count: Value, backend: Value) -> None:
    for case in cases(backend, Backend):
        map_vectors(
            lambda *colours, case=case: [narrow(*lumas(colours, case))],
            [target],
            planes(source, count),
            count,
        )


@part
def write_lumas(target: int, source: int, count: int, backend: int) -> None:
    """From three dense planes of bytes."""
    _write_lumas(target, source, count, backend)


@vectorised
def write_float_lumas(target: Value, source: Value, count: Value, backend: Value) -> None:
    for case in cases(backend, Backend):

        def floats(*colours: Value, case: Backend = case) -> list[Value]:
            return [luma([colour.view(F32) for colour in colours], case).view(U8)]

        map_vectors(floats, [target], planes(source, 4 * count), 4 * count)


@vectorised
def _map_levels(target: Value, source: Value, count: Value, table: Value) -> None:
    def mapped(values: Value) -> list[Value]:
        options = [look_up(load(table + start, U8, 16), values & 15) for start in range(0, 256, 16)]
        for bit in range(4, 8):
            is_set = (values << 7 - bit) >= 128
            options = [
                where(is_set, odd, even) for even, odd in zip(options[::2], options[1::2], strict=True)
            ]
        return options

    map_vectors(mapped, [target], [source], count)


@part
def equalize(target: int, source: int, count: int) -> None:
    # Four histograms, as neighbouring pixels are often equal, and increments of one counter can't overlap.
    counts, table, values = np.empty(1024, np.uint64), np.empty(256, np.uint8), u8(source)
    for level in range(1024):
        counts[level] = 0
    for n in range(count // 4):
        for place in range(4):
            counts[np.uint64(values[4 * n + place] + 256 * place)] += np.uint64(1)
    for n in range(count // 4 * 4, count):
        counts[values[n]] += np.uint64(1)
    highest = 0
    for level in range(256):
        counts[level] += counts[level + 256] + counts[level + 512] + counts[level + 768]
        highest = level if counts[level] else highest
    step = (count - np.int64(counts[highest])) // 255
    if not step:
        copy_run(target, source, count)
        return
    below, share = step // 2, 1 / step
    for level in range(256):
        table[level] = min(int((below + 0.5) * share), 255)
        below += np.int64(counts[level])
    _map_levels(target, source, count, np.int64(table.ctypes.data))
    table[0] = 0  # keeps it alive: Numba frees an array after its last use by name
