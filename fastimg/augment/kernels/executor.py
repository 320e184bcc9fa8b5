"""Runs each image's plan while the image is in the core's cache, from its source into its place in the batch."""

import numpy as np

from fastimg.augment.kernels.calls import Context, call_run, parameters_at, row_at, window_at
from fastimg.augment.kernels.jit import inlined, spliced
from fastimg.augment.kernels.lanes import prefetch, vectorised
from fastimg.augment.kernels.simd import finish_streaming
from fastimg.augment.kernels.views import (
    Axis,
    View,
    copy,
    copy_as_int64,
    copy_result,
    dense,
    flipped,
    has_rows,
    is_dense,
    window,
)
from fastimg.augment.op import Reads, Writes
from fastimg.augment.plan import ENTRIES, PIXELS_BEFORE

_PREFETCH_IMAGES = 3
_PREFETCH_BYTES = 4096
_prefetch = vectorised(prefetch)


@inlined
def _like(view: View, address: int, planar: bool) -> View:
    return dense(address, view.height, view.width, view.channels, view.size, planar)


@inlined
def _writes(shift: int, entry: int) -> int:
    return row_at(shift + parameters_at(entry).row).writes


@inlined
def _narrowed(axis: Axis, start: int, length: int, flip: bool) -> Axis:
    first = axis.start + axis.step * (start + (length - 1 if flip else 0))
    return Axis(axis.length, first, -axis.step if flip else axis.step)


@spliced
def _execute_image(
    view: View, shift: int, entry: int, end: int, stride: int,
    result: int, planar_result: bool, planar: bool, work: int, area: int, bypass_cache: bool,
    widens: bool,
) -> bool:  # fmt: skip
    """The image's plan lies from `entry` to `end`, with `stride` bytes for each op. Ops write `planar` images."""
    # The last op that makes a new image or view writes straight into the batch, which saves a copy.
    last = end - stride
    while last >= entry and _writes(shift, last) in (Writes.NOTHING.value, Writes.IN_PLACE.value):
        last -= stride
    if planar != planar_result or widens:
        last = end  # the layout or type still has to change, so no op can
    # Ops take turns between two work areas, and the third is their scratch space.
    spare, sum_of_areas, is_writable = work, 2 * work + area, False
    entry -= stride
    while entry + stride < end:
        entry += stride
        parameters, planned = entry, parameters_at(entry)
        row, height, width = row_at(shift + planned.row), planned.height, planned.width
        if row.writes == Writes.NOTHING:
            continue
        if row.writes == Writes.WINDOW:
            box = window_at(entry)
            view = window(view, box.top, box.left, height, width)
            view = flipped(view, False) if box.flip_y else view
            view = flipped(view, True) if box.flip_x else view
            continue

        if row.reads == Reads.DENSE or row.reads == Reads.PLANES:
            is_usable = is_dense(view, planar)
        else:
            is_usable = row.reads == Reads.ANY or has_rows(view, planar)
        if row.writes == Writes.IN_PLACE:
            is_usable = is_usable and (view.address == result if entry > last else is_writable)
        if not is_usable:
            target = _like(view, result if entry > last else spare, planar)
            copy(target, view)
            view, spare, is_writable = target, sum_of_areas - spare, True

        # Fold in the crops and flips that follow, so that the op computes only the pixels that they keep.
        down, across = Axis(height, 0, 1), Axis(width, 0, 1)
        while row.writes == Writes.PART and entry + stride < end:
            following = _writes(shift, entry + stride)
            if following == Writes.WINDOW:
                box = window_at(entry + stride)
                height, width = box.height, box.width
                down = _narrowed(down, box.top, height, box.flip_y)
                across = _narrowed(across, box.left, width, box.flip_x)
            elif following != Writes.NOTHING:
                break
            entry += stride

        target = view
        if row.writes != Writes.IN_PLACE and not (row.writes == Writes.OVER and is_writable and entry < last):
            address = result if entry >= last else spare
            target = dense(address, height, width, row.channels, row.item_size, planar)
            spare, is_writable = sum_of_areas - spare, True
        context = Context(down, across, work + 2 * area, np.int64(bypass_cache and entry >= last))
        if not call_run(row.run, row.arguments, parameters, target, view, context):
            return False
        view = target
    if widens:
        if not is_dense(view, planar_result):
            target = _like(view, spare, planar_result)
            copy(target, view)
            view = target
        copy_as_int64(result, view.address, view.height * view.width * view.channels, bypass_cache)
    elif view.address != result:
        copy_result(_like(view, result, planar_result), view, bypass_cache)
    return True


def execute_batch(
    shift: int, layout: np.ndarray, sources: np.ndarray, sizes: np.ndarray, entries: np.ndarray,
    results: np.ndarray, memory: np.ndarray, offset: int, work: np.ndarray, bypass_cache: bool,
    start: int, stop: int,
) -> bool:  # fmt: skip
    """Images `start` to `stop`. They lie back to back in `memory`, from `offset` on.

    `shift` leads from the rows that the entries name to those that are run, which differ for masks.
    `layout` is the sources' channels and item size, whether they and the results are planar, the bytes in a
    result's pixel, whether the images in between are planar, and whether bytes become int64 at the end.
    """
    channels, size, planar_source, planar = layout[0], layout[1], layout[2] != 0, layout[3] != 0
    planar_work = layout[5] != 0
    work_at, area = (np.int64(work.ctypes.data) + 63) // 64 * 64, (len(work) - 64) // 192 * 64
    stride, succeeded = entries.shape[2] * 8, True
    for image in range(start, stop):
        # Shuffled small images each miss the cache, so they are prefetched a few images ahead.
        ahead = image + _PREFETCH_IMAGES
        if ahead < stop:
            line = ahead if len(sizes) > 1 else 0
            length = sizes[line, 0] * sizes[line, 1] * channels * size
            for ahead_by in range(0, length + 63 if length <= _PREFETCH_BYTES else 0, 64):
                _prefetch(sources[ahead] + ahead_by)
        line = image if len(sizes) > 1 else 0
        view = dense(sources[image], sizes[line, 0], sizes[line, 1], channels, size, planar_source)
        result = np.int64(memory.ctypes.data) + offset + results[image, PIXELS_BEFORE] * layout[4]
        first = np.int64(entries.ctypes.data) + image * entries.shape[1] * stride
        end = first + results[image, ENTRIES] * stride
        succeeded &= _execute_image(
            view,
            shift,
            first,
            end,
            stride,
            result,
            planar,
            planar_work,
            work_at,
            area,
            bypass_cache,
            layout[6] != 0,
        )
    finish_streaming()
    return succeeded
