"""Walks the tree for each image, and records the ops that will run, with their parameters. It reads no pixel."""

import math

import numpy as np

from fastimg.augment.formats import MAX_SIDE
from fastimg.augment.kernels.calls import (
    ROW_BYTES,
    call_move_boxes,
    call_plan,
    objects_at,
    parameters_at,
    row_at,
    window_at,
)
from fastimg.augment.kernels.draws import below, mixed, rng_at, torch_double, unit
from fastimg.augment.kernels.jit import inlined, part
from fastimg.augment.kernels.simd import i64
from fastimg.augment.op import Outcome, Writes
from fastimg.augment.plan import ENTRIES, HEIGHT, PIXELS_BEFORE, TORCH, WIDTH
from fastimg.augment.tree import Kind, Pick


@inlined
def _is_size(height: int, width: int) -> bool:
    return 0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE


@inlined
def _is_inside(entry: int, height: int, width: int) -> bool:
    window = window_at(entry)
    return 0 <= window.top <= height - window.height and 0 <= window.left <= width - window.width


@inlined
def _share(table: int, child: int, stack: int, start: int, stop: int) -> float:
    """The child's share, or 0 if it is on the stack between those places."""
    for place in range(start, stop):
        if i64(stack)[place] == child:
            return 0.0
    return row_at(table + child * ROW_BYTES).share


@part
def _pick(stack: int, table: int, node: int, rng: int) -> None:
    """Draws children without replacement. The first goes on the stack last."""
    row, picked = row_at(table + node * ROW_BYTES), i64(stack)
    first, stop, lacking = row.first_child, row.first_child + row.children, row.picks
    if row.pick == Pick.INDEX:
        picked[0] = first + below(rng, row.source, row.children)
    elif row.pick == Pick.RACE:
        best, picked[0] = np.float32(-1), first
        for child in range(first, stop):
            score = np.float32(_share(table, child, stack, 0, 0)) / np.float32(
                -math.log1p(-torch_double(rng))
            )
            if score > best:
                best, picked[0] = score, child
    # Each round draws as many as are lacking, among those left at its start, and drops the repeats.
    while row.pick == Pick.WEIGHTED and lacking:
        wanted, total = lacking, 0.0
        for child in range(first, stop):
            total += _share(table, child, stack, wanted, row.picks)
        for _ in range(wanted):
            rest, chosen = unit(rng, row.source) * total, first
            for child in range(first, stop):
                share = _share(table, child, stack, wanted, row.picks)
                if share > 0 and rest >= 0:  # if rounding leaves some over, the last one stays chosen
                    chosen, rest = child, rest - share
            if _share(table, chosen, stack, lacking, wanted) > 0:
                lacking -= 1
                picked[lacking] = chosen


@inlined
def _shuffle(last: int, count: int, rng: int, source: int) -> None:
    """As `torch.randperm` or `random.shuffle`. The children lie backwards, from the address `last` down."""
    children = i64(last)
    for turn in range(count - 1):
        one = turn if source == TORCH else count - 1 - turn
        other = below(rng, source, count - turn) + (turn if source == TORCH else 0)
        children[-one], children[-other] = children[-other], children[-one]


def plan_batch(
    table: int, nodes: int, sizes: np.ndarray, record: np.ndarray, seed: np.uint64, keys: np.ndarray,
    objects: np.ndarray, used: int, entries: np.ndarray, results: np.ndarray,
) -> tuple[int, int, int, int, bool]:  # fmt: skip
    """Fills in `results`, and each image's `entries` after the first `used`. It moves the boxes in `objects`.

    Returns the image and the node that failed (-1 if none; the size that it met is in `results`),
    and then the last three fields of a `Plan`.
    """
    max_pixels, pixels, is_uniform, rng = 0, 0, True, np.int64(record.ctypes.data)
    words, stack = entries.shape[2], np.empty(nodes, np.int64)
    for image in range(len(keys)):
        line = image if len(sizes) > 1 else 0
        height, width = sizes[line, 0], sizes[line, 1]
        results[image, HEIGHT], results[image, WIDTH] = height, width
        if not _is_size(height, width):
            return image, 0, 0, 0, False
        max_pixels = max(max_pixels, height * width)
        if not rng_at(rng).is_global:
            rng_at(rng).counter, rng_at(rng).spare_normal = mixed(np.int64(seed), keys[image]), math.nan
        first = np.int64(entries.ctypes.data) + image * entries.shape[1] * words * 8
        stack[0], depth, count = 0, 1, used
        while depth:
            depth -= 1
            node = stack[depth]
            row, top = row_at(table + node * ROW_BYTES), np.int64(stack.ctypes.data) + 8 * depth
            if row.kind == Kind.SOME_OF:
                _pick(top, table, node, rng)
                depth += row.picks
                continue
            if row.kind != Kind.LEAF:
                if row.kind != Kind.MAYBE or unit(rng, row.source) < row.chance:
                    for child in range(row.children):  # a stack, so the first goes on last
                        stack[depth + child] = row.first_child + row.children - 1 - child
                    if row.kind == Kind.SHUFFLED:
                        _shuffle(top + 8 * (row.picks - 1), row.picks, rng, row.source)
                    depth += row.children
                continue

            entry = first + count * words * 8
            planned = parameters_at(entry)
            planned.row, planned.height, planned.width = table + node * ROW_BYTES, height, width
            count += 1
            if not (row.plan or row.move_boxes):
                continue
            for word in range(3, words):
                i64(entry)[word] = 0
            outcome = call_plan(row.plan, row.arguments, entry, rng) if row.plan else Outcome.PLANNED.value
            if row.move_boxes and len(objects) and outcome != Outcome.FAILED:
                boxes = objects_at(np.int64(objects.ctypes.data) + image * objects.strides[0])
                boxes.height, boxes.width = height, width
                outcome = min(outcome, call_move_boxes(row.move_boxes, row.arguments, entry, boxes, rng))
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
