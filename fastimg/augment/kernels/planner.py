"""Draws each image's random parameters, as torchvision does, and works out its size after each line."""

import math

import numba
import numpy as np

from fastimg.augment import opcodes as ops
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import f64, i64

_ATTEMPTS = 10


@inlined
def mixed(value: np.uint64) -> np.uint64:
    """SplitMix64's output function."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inlined
def branch(stream: np.uint64, number: int) -> np.uint64:
    return mixed(stream + np.uint64(number + 1) * np.uint64(0x9E3779B97F4A7C15))


@inlined
def uniform(stream: np.uint64, draw: int) -> float:
    """The stream's `draw`th number in [0, 1). It has no state, so threads can't change it."""
    return float(np.int64(branch(stream, draw) >> np.uint64(11))) * 2.0**-53


@inlined
def _offset(stream: np.uint64, draw: int, slack: int) -> int:
    return min(int(uniform(stream, draw) * (slack + 1)), slack)


@inlined
def _rounded(value: float) -> int:
    """As Python's `round`, with anything absurd made a size that no check lets through."""
    return int(np.rint(value)) if 0 <= value <= ops.MOST_SIDE else ops.MOST_SIDE + 1


@part
def _random_box(line: np.ndarray, stream: np.uint64, height: int, width: int) -> tuple[int, int, int, int]:
    """Top, left, height and width; the height is 0 if no attempt fitted."""
    least_area, most_area = line[ops.ARGS], line[ops.ARGS + 1]
    least_ratio, most_ratio = math.log(line[ops.ARGS + 2]), math.log(line[ops.ARGS + 3])
    for attempt in range(_ATTEMPTS):
        area = height * width * (least_area + (most_area - least_area) * uniform(stream, 3 + 2 * attempt))
        ratio = math.exp(least_ratio + (most_ratio - least_ratio) * uniform(stream, 4 + 2 * attempt))
        box_width, box_height = _rounded(math.sqrt(area * ratio)), _rounded(math.sqrt(area / ratio))
        if line[ops.CODE] == ops.ERASE:
            box_height, box_width = box_width, box_height
            fits = box_height < height and box_width < width
        else:
            fits = 0 < box_height <= height and 0 < box_width <= width
        if fits:
            return (
                _offset(stream, 1, height - box_height),
                _offset(stream, 2, width - box_width),
                box_height,
                box_width,
            )
    return 0, 0, 0, 0


@part
def _area_crop(line: np.ndarray, stream: np.uint64, height: int, width: int) -> tuple[int, int, int, int]:
    top, left, box_height, box_width = _random_box(line, stream, height, width)
    if box_height:
        return top, left, box_height, box_width
    least, most = min(line[ops.ARGS + 2], line[ops.ARGS + 3]), max(line[ops.ARGS + 2], line[ops.ARGS + 3])
    box_height = _rounded(width / least) if width / height < least else height
    box_width = _rounded(height * most) if width / height > most else width
    return (height - box_height) // 2, (width - box_width) // 2, box_height, box_width


@inlined
def _padded(length: int, before: float, after: float, least: float, split: float) -> tuple[int, int]:
    """Padding before the image on one axis, and the length with all padding."""
    length += int(before) + int(after)
    short = max(int(least) - length, 0)
    return (int(before) + short // 2, length + short) if split else (int(before) + short, length + 2 * short)


@inlined
def _resized(line: np.ndarray, height: int, width: int) -> tuple[int, int]:
    if line[ops.ARGS]:
        return int(line[ops.ARGS]), int(line[ops.ARGS + 1])
    short, long, most = min(height, width), max(height, width), int(line[ops.ARGS + 3])
    if line[ops.ARGS + 2]:
        short, long = int(line[ops.ARGS + 2]), int(int(line[ops.ARGS + 2]) * long / short)
    if most and (long > most or not line[ops.ARGS + 2]):
        short, long = int(most * short / long), most
    return (long, short) if width <= height else (short, long)


@inlined
def borrowed(lines: np.ndarray, plans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Views with no owner. Each slice of an owned array is counted atomically, which waits for pending writes."""
    return (
        numba.carray(f64(np.int64(lines.ctypes.data)), lines.shape),
        numba.carray(i64(np.int64(plans.ctypes.data)), plans.shape),
    )


def plan_batch(
    lines: np.ndarray,
    sizes: np.ndarray,
    seed: np.uint64,
    keys: np.ndarray,
    plans: np.ndarray,
    results: np.ndarray,
) -> tuple[int, int, int, bool, int]:
    """Fills in `plans`, and each image's final size in `results`.

    Returns the image and the line that failed (-1 if none; the size that it met is in `results`),
    the most pixels that any step holds, whether all the results have one size, and their pixels in all.
    """
    lines, plans = borrowed(lines, plans)
    most_pixels, alike, pixels = 0, True, 0
    for image in range(len(keys)):
        height, width = sizes[image if len(sizes) > 1 else 0, 0], sizes[image if len(sizes) > 1 else 0, 1]
        results[image, 0], results[image, 1] = height, width
        if not (0 < height <= ops.MOST_SIDE and 0 < width <= ops.MOST_SIDE):
            return image, -1, 0, False, 0
        most_pixels, own_stream = max(most_pixels, height * width), branch(seed, keys[image])
        for number in range(len(lines)):
            line, stream = lines[number], branch(own_stream, int(lines[number, ops.STREAM]))
            kind, top, left, new_height, new_width = int(line[ops.CODE]), 0, 0, height, width
            if kind in (ops.CENTRE_CROP, ops.RANDOM_CROP, ops.AREA_CROP):
                new_height, new_width = int(line[ops.ARGS]), int(line[ops.ARGS + 1])
                if kind == ops.AREA_CROP:
                    top, left, new_height, new_width = _area_crop(line, stream, height, width)
                elif kind == ops.CENTRE_CROP:
                    top, left = _rounded((height - new_height) / 2), _rounded((width - new_width) / 2)
                else:
                    top, left = _offset(stream, 0, height - new_height), _offset(stream, 1, width - new_width)
                if not (0 <= top <= height - new_height and 0 <= left <= width - new_width):
                    return image, number, 0, False, 0
                kind = ops.WINDOW if (new_height, new_width) != (height, width) else ops.SKIP
            elif kind in (ops.FLIP_X, ops.FLIP_Y):
                kind = kind if uniform(stream, 0) < line[ops.ARGS] else ops.SKIP
            elif kind == ops.PAD:
                at = ops.ARGS
                top, new_height = _padded(height, line[at + 1], line[at + 3], line[at + 4], line[at + 6])
                left, new_width = _padded(width, line[at], line[at + 2], line[at + 5], line[at + 6])
                kind = kind if (new_height, new_width) != (height, width) else ops.SKIP
            elif kind == ops.RESIZE:
                new_height, new_width = _resized(line, height, width)
                kind = kind if (new_height, new_width) != (height, width) else ops.SKIP
            elif kind == ops.ERASE:
                if uniform(stream, 0) < line[ops.ARGS + 4]:
                    top, left, new_height, new_width = _random_box(line, stream, height, width)
                kind = kind if 0 < new_height < height and new_width > 0 else ops.SKIP

            plan = plans[image, number]
            plan[ops.KIND], plan[ops.TOP], plan[ops.LEFT] = kind, top, left
            plan[ops.HEIGHT], plan[ops.WIDTH] = new_height, new_width
            if line[ops.CODE] != ops.ERASE:
                if not (0 < new_height <= ops.MOST_SIDE and 0 < new_width <= ops.MOST_SIDE):
                    return image, number, 0, False, 0
                most_pixels = max(most_pixels, max(height, new_height) * max(width, new_width))
                height, width = new_height, new_width
                results[image, 0], results[image, 1] = height, width
        alike = alike and height == results[0, 0] and width == results[0, 1]
        pixels += height * width
    return -1, -1, most_pixels, alike, pixels
