"""Runs a planned program on each image in turn, from its source straight into its place in the batch."""

import numpy as np

from fastimg.augment import opcodes as ops
from fastimg.augment.kernels import values
from fastimg.augment.kernels.jit import compiled, inlined, part
from fastimg.augment.kernels.planner import borrowed, branch, plan_batch
from fastimg.augment.kernels.resample import Axis, can_resize, resize
from fastimg.augment.kernels.simd import finish_streaming, prefetch
from fastimg.augment.kernels.views import View, copy, dense, fill, flipped, is_dense, pad, place, window

_PREFETCH_IMAGES = 3
_PREFETCH_BYTES = 4096


@inlined
def _like(view: View, address: int, planar: bool) -> View:
    return dense(address, view.height, view.width, view.channels, view.size, planar)


@part
def _fold(plans: np.ndarray, number: int) -> tuple[int, int, int, Axis, Axis]:
    """Takes in the crops and flips after a resize or a padding. Returns their last line, the size, and the axes."""
    full_height, full_width = plans[number, ops.HEIGHT], plans[number, ops.WIDTH]
    height, width, top, left, down, across = full_height, full_width, 0, 0, 1, 1
    while number + 1 < len(plans):
        kind = plans[number + 1, ops.KIND]
        if kind == ops.WINDOW:
            top, left = top + down * plans[number + 1, ops.TOP], left + across * plans[number + 1, ops.LEFT]
            height, width = plans[number + 1, ops.HEIGHT], plans[number + 1, ops.WIDTH]
        elif kind == ops.FLIP_X:
            left, across = left + across * (width - 1), -across
        elif kind == ops.FLIP_Y:
            top, down = top + down * (height - 1), -down
        elif kind != ops.SKIP:
            break
        number += 1
    return number, height, width, Axis(full_height, top, down), Axis(full_width, left, across)


@inlined
def _start(axis: Axis, before: int, length: int) -> int:
    """Where a padded image begins in a window on it, which may be flipped."""
    return before - axis.start if axis.step > 0 else axis.start - (before + length - 1)


@part
def _run_image(
    view: View, lines: np.ndarray, plans: np.ndarray, constants: int, stream: np.uint64,
    result: int, planar: bool, work: int, area: int, streams: bool,
) -> None:  # fmt: skip
    last = len(lines) - 1  # the last line that moves pixels, which writes the result itself if it can
    while last >= 0 and plans[last, ops.KIND] in (ops.SKIP, ops.ERASE):
        last -= 1
    # Steps take turns between two work areas, and resizing has a third to itself.
    spare, middle, both = work, work + 2 * area, 2 * work + area
    owned, number = False, -1
    while number + 1 < len(lines):
        number += 1
        kind, top, left = plans[number, ops.KIND], plans[number, ops.TOP], plans[number, ops.LEFT]
        height, width = plans[number, ops.HEIGHT], plans[number, ops.WIDTH]
        if kind == ops.SKIP:
            continue
        if kind == ops.WINDOW:
            view = window(view, top, left, height, width)
            continue
        if kind in (ops.FLIP_X, ops.FLIP_Y):
            view = flipped(view, kind == ops.FLIP_X)
            continue

        own, first = constants + int(lines[number, ops.CONSTANTS]), int(lines[number, ops.ARGS])
        size, channels = int(lines[number, ops.ITEM_SIZE]), int(lines[number, ops.CHANNELS])
        fifth, sixth = int(lines[number, ops.ARGS + 4]), int(lines[number, ops.ARGS + 5])
        if kind == ops.ERASE:
            usable = view.address == result if number > last else owned
        elif kind == ops.RESIZE:
            usable = can_resize(view, fifth, planar)
        else:
            usable = (
                kind == ops.PAD or is_dense(view, planar) or (kind == ops.GREY and is_dense(view, not planar))
            )
        if not usable:
            target = _like(view, result if number > last else spare, planar)
            copy(target, view)
            view, spare, owned = target, both - spare, True

        if kind == ops.ERASE:
            if sixth:
                values.fill_with_noise(
                    window(view, top, left, height, width),
                    branch(stream, -2 - int(lines[number, ops.STREAM])),
                    int(lines[number, ops.ARGS + 6]),
                )
            else:
                fill(window(view, top, left, height, width), own)
            continue
        mode, down, across = int(lines[number, ops.ARGS + 7]), Axis(0, 0, 0), Axis(0, 0, 0)
        adapts = lines[number, ops.ARGS + 6] != 0
        if kind == ops.RESIZE or (kind == ops.PAD and mode == ops.CONSTANT):
            number, height, width, down, across = _fold(plans, number)
        target = dense(result if number >= last else spare, height, width, channels, size, planar)
        if kind == ops.RESIZE:
            resize(target, view, down, across, fifth, sixth, adapts, middle)
        elif kind == ops.PAD and mode == ops.CONSTANT:
            view = flipped(view, False) if down.step < 0 else view
            view = flipped(view, True) if across.step < 0 else view
            place(target, view, _start(down, top, view.height), _start(across, left, view.width), own)
        elif kind == ops.PAD:
            pad(target, view, top, left, mode)
        elif kind == ops.FORMULA:
            values.apply_formula(target, view, own, streams and number >= last)
        elif kind == ops.TABLE:
            values.look_up(target, view, own)
        elif kind == ops.NORMALIZE:
            values.normalize(target, view, own)
        elif kind == ops.NARROW:
            values.narrow(target, view, first)
        else:
            _grey(target, view, first, middle)
        view, spare, owned = target, both - spare, True
    if view.address != result:
        copy(_like(view, result, planar), view)


@part
def _grey(target: View, view: View, style: int, middle: int) -> None:
    if view.channels >= 3:
        single = dense(
            target.address if target.channels == 1 else middle, view.height, view.width, 1, view.size, True
        )
        values.grey(single, view, style)
        if target.channels == 1:
            return
        view = single
    copy(
        target,
        View(view.address, view.height, view.width, target.channels, view.size, view.row, view.pixel, 0),
    )


def run_batch(
    lines: np.ndarray,
    constants: np.ndarray,
    form: np.ndarray,
    sources: np.ndarray,
    sizes: np.ndarray,
    seed: np.uint64,
    keys: np.ndarray,
    plans: np.ndarray,
    results: np.ndarray,
    memory: np.ndarray,
    work: np.ndarray,
    streams: bool,
    start: int,
    stop: int,
) -> None:
    """Images `start` to `stop`, of a batch that lies back to back in `memory`.

    `form` is the sources' channels and value size, who is planar, and the bytes in a result's pixel.
    """
    channels, size, planar_source, planar = form[0], form[1], form[2] != 0, form[3] != 0
    lines, plans = borrowed(lines, plans)
    work_at, area = (np.int64(work.ctypes.data) + 63) // 64 * 64, (len(work) - 64) // 192 * 64
    result = np.int64(memory.ctypes.data)
    for image in range(start):
        result += results[image, 0] * results[image, 1] * form[4]
    for image in range(start, stop):
        # Shuffled small images each miss the cache, so several are kept on their way.
        ahead = image + _PREFETCH_IMAGES
        if ahead < stop:
            at = ahead if len(sizes) > 1 else 0
            length = sizes[at, 0] * sizes[at, 1] * channels * size
            for offset in range(0, length + 63 if length <= _PREFETCH_BYTES else 0, 64):
                prefetch(sources[ahead] + offset)
        at = image if len(sizes) > 1 else 0
        view = dense(sources[image], sizes[at, 0], sizes[at, 1], channels, size, planar_source)
        stream, constants_at = branch(seed, keys[image]), np.int64(constants.ctypes.data)
        _run_image(view, lines, plans[image], constants_at, stream, result, planar, work_at, area, streams)
        result += results[image, 0] * results[image, 1] * form[4]
    finish_streaming()


plan, run = compiled(
    {
        plan_batch: "(f8[:, ::1], i8[:, ::1], u8, i8[::1], i8[:, :, ::1], i8[:, ::1])",
        run_batch: "(f8[:, ::1], u1[::1], i8[::1], i8[::1], i8[:, ::1], u8, i8[::1], "
        "i8[:, :, ::1], i8[:, ::1], u1[::1], u1[::1], b1, i8, i8)",
    }
)
