"""The mean and standard deviation of each channel, in one pass over a column."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import NamedTuple

import numpy as np

from fastimg.errors import UsageError
from fastimg.store.columns.base import Column, SelectedColumn, decoded_row_bytes
from fastimg.system.machine import usable_cores
from fastimg.system.progress import progress_bar

_PIECE_BYTES = 4 << 20
_LINES = 256  # float32 adds this many squares of uint8 values without rounding
_TILE_PIXELS = _LINES * 256


class ChannelStats(NamedTuple):
    """What `Store.channel_stats` returns: a number for each channel, in the order that `Normalize` takes them.

    Args:
        mean: Of all pixels.
        std: Their standard deviation, with the number of pixels as the divisor.

    Example:
        mean, std = store.channel_stats()
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]


class _Moments(NamedTuple):
    pixels: int
    mean: np.ndarray
    squares: np.ndarray
    """The sum of squared distances from the mean, which keeps its precision where the mean is large."""

    def merge(self, other: "_Moments") -> "_Moments":
        pixels, gap = self.pixels + other.pixels, other.mean - self.mean
        share = other.pixels / max(pixels, 1)
        squares = self.squares + other.squares + gap * gap * (self.pixels * share)
        return _Moments(pixels, self.mean + gap * share, squares)


def channel_stats(column: Column, *, progress: bool) -> ChannelStats:
    if not column.spec.is_pixels:
        raise UsageError(f"column {column.spec.name!r} holds no images")
    if isinstance(column, SelectedColumn) and isinstance(column.rows, np.ndarray):
        column = SelectedColumn(column.base, np.sort(column.rows))  # so that the disk is read in order
    channels = column.spec.channels
    nothing = total = _Moments(0, np.zeros(channels), np.zeros(channels))
    step = max(1, int(_PIECE_BYTES / max(decoded_row_bytes(column), 1)))
    pieces = [range(start, min(start + step, len(column))) for start in range(0, len(column), step)]

    def measure(rows: range) -> _Moments:
        with np.errstate(all="ignore"):  # a NaN or an infinity shows in the result
            return reduce(_Moments.merge, map(_moments, _tiles(column.read(rows), channels)), nothing)

    pool = ThreadPoolExecutor(usable_cores(), "fastimg-statistics")
    try:
        with progress_bar("Measuring", len(column), show=progress, delay=1) as bar, np.errstate(all="ignore"):
            for rows, moments in zip(pieces, pool.map(measure, pieces), strict=True):
                total = total.merge(moments)
                bar.update(len(rows))
    finally:
        pool.shutdown(cancel_futures=True)
    if not total.pixels:
        raise UsageError(f"column {column.spec.name!r} has no pixels to measure")
    white = np.iinfo(column.dtype).max if column.dtype.kind in "iu" else 1
    deviation = np.sqrt(total.squares / total.pixels)
    return ChannelStats(tuple((total.mean / white).tolist()), tuple((deviation / white).tolist()))


def _arrays(values: np.ndarray | Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    if isinstance(values, np.ndarray):
        yield values
    else:
        for inner in values:
            yield from _arrays(inner)


def _tiles(images: np.ndarray | Iterable[np.ndarray], channels: int) -> Iterator[np.ndarray]:
    """The images' pixels as `(pixels, channels)` arrays, in runs that fit the processor's cache."""
    arrays = [array.reshape(-1, channels) for array in _arrays(images)]
    for pixels in [np.concatenate(arrays)] if len(arrays) > 1 else arrays:
        for start in range(0, len(pixels), _TILE_PIXELS):
            yield pixels[start : start + _TILE_PIXELS]


def _moments(tile: np.ndarray) -> _Moments:
    pixels, channels = tile.shape
    if tile.dtype != np.uint8:
        planes = np.array(tile.T, np.float64, order="C")
        mean = planes.mean(axis=1)
        planes -= mean[:, None]
        return _Moments(pixels, mean, np.einsum("ij,ij->i", planes, planes))
    # NumPy is slow to add along a short axis, so many pixels share a line. Zeros fill the last, and add nothing.
    lines = np.empty((_LINES, -(-pixels // _LINES) * channels), np.float32)
    lines.reshape(-1)[: tile.size], lines.reshape(-1)[tile.size :] = tile.reshape(-1), 0
    sums, squares = (
        totals.reshape(-1, channels).sum(axis=0, dtype=np.float64)
        for totals in (np.einsum("ij->j", lines), np.einsum("ij,ij->j", lines, lines))
    )
    return _Moments(pixels, sums / pixels, (squares * pixels - sums * sums) / pixels)
