"""Which source pixels make each resized pixel, and by how much, along one axis."""

import math

import numpy as np

from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import multiply_add

BILINEAR, BICUBIC, LANCZOS, BOX = range(4)
BITS = 22
"""Fractional bits in the fixed-point weights for bytes."""
# The int32 rows of a table of taps: the first source pixel, the number of taps, whether they are a pair (at most
# two, whose low parts cancel), and then their weights. For bytes, each two rows of weights are `_split`.
FIRST, COUNT, IS_PAIR, WEIGHTS = range(4)
_SUPPORTS = (1.0, 2.0, 3.0, 0.5)


@inlined
def _sinc(x: float) -> float:
    return math.sin(x * math.pi) / (x * math.pi) if x else 1.0


@inlined
def _cubic(x: float, sharpness: float) -> float:
    near = ((sharpness + 2.0) * x - (sharpness + 3.0)) * x * x + 1.0
    far = (((x - 5.0) * x + 8.0) * x - 4.0) * sharpness
    return near if x < 1.0 else far if x < 2.0 else 0.0


@part
def _filter(values: np.ndarray, kind: int, sharpness: float) -> None:
    """From distances to weights, in place. Each filter has a separate loop, so that it is vectorised."""
    if kind == BILINEAR:
        for n in range(len(values)):
            values[n] = 1.0 - abs(values[n]) if abs(values[n]) < 1.0 else 0.0
    elif kind == BICUBIC:
        for n in range(len(values)):
            values[n] = _cubic(abs(values[n]), sharpness)
    elif kind == BOX:
        for n in range(len(values)):
            values[n] = 1.0 if -0.5 < values[n] <= 0.5 else 0.0
    else:
        for n in range(len(values)):
            values[n] = _sinc(values[n]) * _sinc(values[n] / 3) if -3.0 <= values[n] < 3.0 else 0.0


@part
def _antialiased(old: int, new: int, scale: float, kind: int, single: bool) -> tuple[np.ndarray, np.ndarray]:
    stretch = max(scale, 1.0)
    support, shrink = _SUPPORTS[kind] * stretch, 1.0 / stretch
    taps = 2 * math.ceil(support) + 1
    firsts, stops, centres, totals = np.empty(new), np.empty(new), np.empty(new), np.empty(new)
    weights = np.empty(taps * new)
    for n in range(new):
        centre = scale * (np.float64(np.int32(n)) + 0.5)
        centres[n] = centre = np.float64(np.float32(centre)) if single else centre
        first, stop = np.floor(centre - support + 0.5), np.floor(centre + support + 0.5)
        firsts[n] = 0.0 if first < 0.0 else first if first < old else old - 1.0
        stops[n], totals[n] = stop if stop < old else np.float64(old), 0.0
    for tap in range(taps):
        tap_weights = weights[tap * new :]
        for n in range(new):
            tap_weights[n] = (
                (firsts[n] + tap - centres[n] + 0.5) * shrink if firsts[n] + tap < stops[n] else np.inf
            )
    _filter(weights, kind, -0.5)
    for tap in range(taps):
        tap_weights = weights[tap * new :]
        for n in range(new):
            totals[n] += tap_weights[n]
    for tap in range(taps):
        tap_weights = weights[tap * new :]
        for n in range(new):
            tap_weights[n] /= totals[n] if totals[n] else 1.0
    return firsts, weights


@part
def _not_antialiased(
    old: int, new: int, scale: float, kind: int, single: bool
) -> tuple[np.ndarray, np.ndarray]:
    taps = 2 if kind == BILINEAR else 4
    firsts, weights, pixel_weights = np.empty(new), np.empty(taps * new), np.empty(taps)
    for n in range(new):
        centre = scale * (n + 0.5) - 0.5
        if single:
            centre = float(multiply_add(np.float32(scale), np.float32(n + 0.5), np.float32(-0.5)))
        start = math.floor(centre) - taps // 2 + 1
        firsts[n] = first = min(max(start, 0), old - 1)
        for tap in range(taps):
            pixel_weights[tap], weights[tap * new + n] = start + tap - centre, 0.0
        _filter(pixel_weights, kind, -0.75)
        for tap in range(taps):  # those beyond an edge fall on it
            weights[(min(max(start + tap, 0), old - 1) - first) * new + n] += pixel_weights[tap]
    return firsts, weights


@inlined
def _split(first: int, second: int) -> tuple[int, int]:
    """Each weight is `65536 * high + low`. Gives both lows as int16, and both highs as int8, twice over."""
    highs = (first + 0x8000 >> 16 & 255) | (second + 0x8000 >> 16 & 255) << 8
    return first & 0xFFFF | second << 16, highs | highs << 16


@part
def tap_table(
    old: int, new: int, kind: int, antialias: bool, as_pillow: bool, for_floats: bool
) -> np.ndarray:
    """A column for each resized pixel, rounded as its library rounds. No tap that counts reaches past `old`."""
    scale = float(np.float32(old) / np.float32(new)) if for_floats else old / new
    if antialias:
        firsts, weights = _antialiased(old, new, scale, kind, for_floats)
    else:
        firsts, weights = _not_antialiased(old, new, scale, kind, for_floats)
    bits, taps = BITS, len(weights) // new
    if not as_pillow:  # torch takes as many bits as keep the largest weight in an int16
        largest = 0.0
        for n in range(len(weights)):
            largest = max(largest, weights[n])
        while bits > 1 and int(0.5 + largest * (1 << bits)) >= 1 << 15:
            bits -= 1
    one, rest = float(1 << bits), np.int32(1 << BITS - bits)
    table = np.zeros((WEIGHTS + taps + taps % 2, new), np.int32)
    starts, counts, is_pair = table[FIRST], table[COUNT], table[IS_PAIR]
    for n in range(new):
        starts[n], counts[n] = firsts[n], 1
    for tap in range(taps):
        own, words = weights[tap * new :], table[WEIGHTS + tap]
        for n in range(new):
            fixed = np.int32(np.int32(own[n] * one + (-0.5 if own[n] < 0 else 0.5)) * rest)
            words[n] = word = np.float32(own[n]).view(np.int32) if for_floats else fixed
            counts[n] = tap + 1 if word & 0x7FFFFFFF else counts[n]  # a float's zero may have a sign
    for tap in range(0, 0 if for_floats else taps, 2):
        first, second = table[WEIGHTS + tap], table[WEIGHTS + tap + 1]
        for n in range(0 if tap else new):
            is_pair[n] = (counts[n] <= 2) & (np.int16(first[n]) + np.int16(second[n]) == 0)
        for n in range(new):
            first[n], second[n] = _split(first[n], second[n])
    return table
