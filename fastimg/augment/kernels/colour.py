"""The arithmetic on one pixel that colour ops share, as each library rounds it."""

import numpy as np

from fastimg.augment.formats import Backend
from fastimg.augment.kernels.jit import inlined
from fastimg.augment.kernels.simd import multiply_add


@inlined
def to_byte(value: np.float32) -> np.uint8:
    """Clips, and cuts off the fraction."""
    value = value if value > np.float32(0) else np.float32(0)
    return np.uint8(np.int32(value if value < np.float32(255) else np.float32(255)))


@inlined
def torch_luma(red: np.float32, green: np.float32, blue: np.float32, backend: int) -> np.float32:
    first = np.float32(0.2989) * red
    if backend == Backend.TORCH_V1:
        return first + np.float32(0.587) * green + np.float32(0.114) * blue
    return multiply_add(np.float32(0.114), blue, multiply_add(np.float32(0.587), green, first))


@inlined
def luma(red: np.uint8, green: np.uint8, blue: np.uint8, backend: int) -> np.int32:
    if backend == Backend.PILLOW:
        return np.int32(
            (np.int32(red) * 19595 + np.int32(green) * 38470 + np.int32(blue) * 7471 + 0x8000) >> 16
        )
    return np.int32(torch_luma(np.float32(red), np.float32(green), np.float32(blue), backend))


@inlined
def blend(value: np.uint8, other: np.float32, factor: np.float32, rest: np.float32, backend: int) -> np.uint8:
    """From `other` at factor 0 to `value` at 1, and beyond. `rest` is one minus the factor."""
    own = np.float32(value)
    if backend == Backend.PILLOW:
        return to_byte(other + factor * (own - other))
    if backend == Backend.TORCH_V1:
        return to_byte(factor * own + rest * other)
    return to_byte(multiply_add(other, rest, factor * own))
