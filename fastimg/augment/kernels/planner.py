"""Walks the tree for each image, and notes the ops that it meets with their parameters. It reads no pixel."""

import numpy as np

from fastimg.augment.formats import MAX_SIDE
from fastimg.augment.kernels.calls import ROW_BYTES, call_plan, parameters_at, row_at, window_at
from fastimg.augment.kernels.draws import branch, uniform, up_to
from fastimg.augment.kernels.jit import inlined
from fastimg.augment.kernels.simd import i64
from fastimg.augment.nodes import Kind
from fastimg.augment.op import Outcome, Writes
from fastimg.augment.plan import ENTRIES, HEIGHT, PIXELS_BEFORE, WIDTH


@inlined
def _is_size(height: int, width: int) -> bool:
    return 0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE


@inlined
def _is_inside(entry: int, height: int, width: int) -> bool:
    window = window_at(entry)
    return 0 <= window.top <= height - window.height and 0 <= window.left <= width - window.width


def plan_batch(
    table: int, nodes: int, sizes: np.ndarray, seed: np.uint64, keys: np.ndarray,
    given: np.ndarray, entries: np.ndarray, results: np.ndarray,
) -> tuple[int, int, int, int, bool]:  # fmt: skip
    """Fills in `entries` and `results`.

    Returns the image and the node that failed (-1 if none; the size that it met is in `results`),
    and then the last three fields of a `Plan`.
    """
    max_pixels, pixels, is_uniform = 0, 0, True
    words, waiting = entries.shape[2], np.empty(nodes, np.int64)
    for image in range(len(keys)):
        line = image if len(sizes) > 1 else 0
        height, width = sizes[line, 0], sizes[line, 1]
        results[image, HEIGHT], results[image, WIDTH] = height, width
        if not _is_size(height, width):
            return image, 0, 0, 0, False
        max_pixels, image_stream = max(max_pixels, height * width), branch(seed, keys[image])
        first = np.int64(entries.ctypes.data) + image * entries.shape[1] * words * 8
        waiting[0], depth, count = 0, 1, 0
        while depth:
            depth -= 1
            node = waiting[depth]
            row = row_at(table + node * ROW_BYTES)
            stream = branch(image_stream, row.stream)
            if given.shape[1]:
                own = given[image, row.position]
                stream = np.uint64(own) if row.is_given else branch(stream, own)
            if row.kind == Kind.ONE_OF:
                chosen, draw = row.first_child, uniform(stream, 0)
                while row_at(table + chosen * ROW_BYTES).share <= draw:  # the last has 1
                    chosen += 1
                waiting[depth] = chosen
                depth += 1
                continue
            if row.kind != Kind.LEAF:
                if row.kind != Kind.MAYBE or uniform(stream, 0) < row.chance:
                    for child in range(row.children):  # a stack, so the first goes on last
                        waiting[depth + child] = row.first_child + row.children - 1 - child
                    for child in range(1, row.children if row.kind == Kind.SHUFFLED else 0):
                        one, other = depth + child, depth + up_to(stream, child, child)
                        waiting[one], waiting[other] = waiting[other], waiting[one]
                    depth += row.children
                continue

            entry = first + count * words * 8
            planned = parameters_at(entry)
            planned.node, planned.height, planned.width = node, height, width
            count += 1
            if not row.plan:
                continue
            for word in range(3, words):
                i64(entry)[word] = 0
            outcome = call_plan(row.plan, row.arguments, entry, stream)
            if outcome == Outcome.SKIPPED:
                count -= 1
                continue
            fits = row.writes != Writes.WINDOW or _is_inside(entry, height, width)
            if outcome != Outcome.PLANNED or not fits or not _is_size(planned.height, planned.width):
                return image, node, 0, 0, False
            # Resizing goes one axis at a time, so the image in between counts too.
            max_pixels = max(max_pixels, max(height, planned.height) * max(width, planned.width))
            height, width = planned.height, planned.width
            results[image, HEIGHT], results[image, WIDTH] = height, width
        results[image, ENTRIES], results[image, PIXELS_BEFORE] = count, pixels
        is_uniform = is_uniform and height == results[0, HEIGHT] and width == results[0, WIDTH]
        pixels += height * width
    return -1, -1, max_pixels, pixels, is_uniform
