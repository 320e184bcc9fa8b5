"""Which source pixels make each resized pixel, and by how much, along one axis."""

import math

import numpy as np

from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import multiply_add

BILINEAR, BICUBIC, LANCZOS, BOX = range(4)
_REACHES = (1.0, 2.0, 3.0, 0.5)
_PILLOW_BITS = 22


@inlined
def _sinc(x: float) -> float:
    return math.sin(x * math.pi) / (x * math.pi) if x else 1.0


@inlined
def _filter(distance: float, kind: int, sharpness: float) -> float:
    x = abs(distance)
    if kind == BILINEAR:
        return max(1.0 - x, 0.0)
    if kind == BOX:
        return 1.0 if -0.5 < distance <= 0.5 else 0.0
    if kind == LANCZOS:
        return _sinc(distance) * _sinc(distance / 3) if -3.0 <= distance < 3.0 else 0.0
    if x < 1.0:
        return ((sharpness + 2.0) * x - (sharpness + 3.0)) * x * x + 1.0
    return (((x - 5.0) * x + 8.0) * x - 4.0) * sharpness if x < 2.0 else 0.0


@part
def axis_weights(
    old: int, new: int, kind: int, antialias: bool, single: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    """Each output's first source pixel, its weights from there on, and how many of those count.

    All outputs get the same count, and none reaches past `old`. `single` rounds positions to
    float32, as torch does for float images.
    """
    scale = float(np.float32(old) / np.float32(new)) if single else old / new
    reach = 1 if kind == BILINEAR else 2
    stretch = max(scale, 1.0) if antialias else 1.0
    support, shrink = _REACHES[kind] * stretch, 1.0 / stretch
    width = 2 * math.ceil(support) + 1
    firsts, counts, weights = np.empty(new, np.int64), np.empty(new, np.int64), np.empty((new, width))
    for n in range(new):
        for tap in range(width):
            weights[n, tap] = 0.0
        if not antialias:
            centre = scale * (n + 0.5) - 0.5
            if single:
                centre = float(multiply_add(np.float32(scale), np.float32(n + 0.5), np.float32(-0.5)))
            start = math.floor(centre) - reach + 1
            first = min(max(start, 0), old - 1)
            for place in range(start, start + 2 * reach):
                weights[n, min(max(place, 0), old - 1) - first] += _filter(place - centre, kind, -0.75)
            stop = max(min(start + 2 * reach, old), first + 1)
        else:
            centre = float(np.float32(scale * (n + 0.5))) if single else scale * (n + 0.5)
            first = min(max(int(centre - support + 0.5), 0), old - 1)
            stop, total = min(int(centre + support + 0.5), old, first + width), 0.0
            for place in range(first, stop):
                weights[n, place - first] = _filter((place - centre + 0.5) * shrink, kind, -0.5)
                total += weights[n, place - first]
            for tap in range(stop - first):
                weights[n, tap] /= total or 1.0
        firsts[n], counts[n] = first, stop - first
    taps = counts.max()
    for n in range(new):
        excess = firsts[n] + taps - old
        if excess > 0:
            firsts[n] -= excess
            for tap in range(taps - 1, -1, -1):
                weights[n, tap] = weights[n, tap - excess] if tap >= excess else 0.0
    return firsts, weights, taps


@part
def fixed_point(weights: np.ndarray, as_pillow: bool) -> tuple[np.ndarray, int]:
    """The weights as integers, and their bits of fraction, as each library rounds them for uint8."""
    count, width = weights.shape
    bits = _PILLOW_BITS
    if not as_pillow:  # torch takes as many bits as keep the largest weight in an int16
        largest = 0.0
        for n in range(count):
            for tap in range(width):
                largest = max(largest, weights[n, tap])
        while bits > 1 and int(0.5 + largest * (1 << bits)) >= 1 << 15:
            bits -= 1
    fixed, one = np.empty((count, width), np.int32), float(1 << bits)
    for n in range(count):
        for tap in range(width):
            fixed[n, tap] = int(weights[n, tap] * one + (-0.5 if weights[n, tap] < 0 else 0.5))
    return fixed, bits
