"""Kernels for detection targets: boxes, keypoints and run-length masks."""

import numpy as np

from fastimg.augment.boxes import ImageObjects
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import f32

# ---- Boxes and keypoints, rounded to float32 wherever torchvision rounds them ----


Pair = tuple[float, float]
"""Along x, and along y."""


@inlined
def box_at(objects: ImageObjects, number: int) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    box = f32(objects.boxes + 16 * number)
    return box[0], box[1], box[2], box[3]


@inlined
def scale_and_shift(objects: ImageObjects, scale: Pair, shift: Pair) -> None:
    for address, count in ((objects.boxes, 2 * objects.box_count), (objects.points, objects.point_count)):
        for n in range(2 * count):
            f32(address)[n] = f32(address)[n] * np.float32(scale[n % 2]) + np.float32(shift[n % 2])


@inlined
def shift(objects: ImageObjects, right: float, down: float) -> None:
    scale_and_shift(objects, (1.0, 1.0), (float(right), float(down)))


@inlined
def clamp_corners(address: int, count: int, right: int, bottom: int) -> None:
    for n in range(2 * count):
        f32(address)[n] = min(max(f32(address)[n], np.float32(0)), np.float32(bottom if n % 2 else right))


@inlined
def clamp(objects: ImageObjects, height: int, width: int) -> None:
    """Only boxes: a keypoint outside the image stays where it is, so that it can be told from one on the edge."""
    clamp_corners(objects.boxes, 2 * objects.box_count, width, height)


@inlined
def mirror(objects: ImageObjects, axis: int, length: int) -> None:
    """Axis 0 is x. A box's sides lie between pixels, while a keypoint names a pixel."""
    boxes, points = f32(objects.boxes), f32(objects.points)
    for n in range(axis, 4 * objects.box_count, 4):
        boxes[n], boxes[n + 2] = np.float32(length) - boxes[n + 2], np.float32(length) - boxes[n]
    for n in range(axis, 2 * objects.point_count, 2):
        points[n] = np.float32(length - 1) - points[n]


@part
def warp(objects: ImageObjects, to_x: tuple[float, float, float], to_y: tuple[float, float, float]) -> None:
    """By the two lines of a matrix. A box becomes the smallest one that holds its four corners."""
    for number in range(objects.box_count):
        (left, top, right, bottom), box = box_at(objects, number), f32(objects.boxes + 16 * number)
        for axis, (a, b, c) in enumerate((to_x, to_y)):
            box[axis] = min(a * left, a * right) + min(b * top, b * bottom) + c
            box[axis + 2] = max(a * left, a * right) + max(b * top, b * bottom) + c
    for number in range(objects.point_count):
        point = f32(objects.points + 8 * number)
        x, y = point[0], point[1]
        point[0], point[1] = to_x[0] * x + to_x[1] * y + to_x[2], to_y[0] * x + to_y[1] * y + to_y[2]


# ---- Masks from COCO's run lengths ----
# pycocotools draws pixel by pixel and column by column, which with the transpose takes longer than all the transforms.


def draw_mask(text: np.ndarray, rows: np.ndarray, columns: np.ndarray, mask: np.ndarray) -> bool:
    """`text` is the runs in COCO's compressed form. Returns whether they cover the source exactly.

    Source row `y` becomes the mask's rows from `rows[y]` up to `rows[y + 1]`, and likewise for columns.
    """
    height, pixels = len(rows) - 1, (len(rows) - 1) * (len(columns) - 1)
    mask[:] = 0
    at = start = runs = last = before_last = 0
    while at < len(text):
        # A number is groups of five bits, lowest first. From the fourth on, it is the change from two runs back.
        length, shift, group = 0, 0, 32
        while group & 32:
            if at == len(text) or shift > 55:
                return False
            group = np.int64(text[at]) - 48
            length, shift, at = length | (group & 31) << shift, shift + 5, at + 1
        length += (before_last if runs > 2 else 0) - ((group & 16) << shift >> 4)
        if not 0 <= length <= pixels - start:
            return False
        stop = start + length
        # Runs go down the columns. Only their ends are marked here, as rows are quicker to fill.
        for x in range(start // height, (stop + height - 1) // height if runs % 2 else 0):
            for y in (rows[max(start - x * height, 0)], rows[min(stop - x * height, height)]):
                for column in range(columns[x], columns[x + 1] if y < len(mask) else 0):
                    mask[y, column] ^= 1
        start, runs, last, before_last = stop, runs + 1, length, last
    for y in range(1, len(mask)):
        above, line = mask[y - 1], mask[y]
        for x in range(len(line)):
            line[x] ^= above[x]
    return start == pixels
