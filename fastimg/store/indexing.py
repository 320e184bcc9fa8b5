"""Turns whatever a caller indexes with into checked row numbers."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastimg.errors import RowError

Selection = range | np.ndarray
_ROW, _UNSIGNED = np.dtype(np.int64), np.dtype(np.uint64)


def out_of_range(row: int, length: int) -> RowError:
    return RowError(f"row {row} is out of range for {length:,} rows")


def resolve(key: object, length: int) -> int | Selection:
    """A row, or rows as a range or a fresh int64 array; all in range and none negative."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        if not -length <= key < length:
            raise out_of_range(int(key), length)
        return int(key) % length
    if (rows := plain_rows(key, length)) is not None:
        return rows
    try:
        if isinstance(key, slice):
            return range(length)[key]
        if isinstance(key, range) and (not key or (0 <= key[0] < length and 0 <= key[-1] < length)):
            return key if key else range(0)
        if isinstance(key, tuple):
            raise TypeError("a tuple is ambiguous; use a list for several rows")
        rows = np.asarray(key)
    except (TypeError, ValueError) as error:
        raise RowError(f"can't use {key!r:.80} as an index: {error}") from None
    if rows.dtype == bool and rows.ndim == 1:
        if len(rows) != length:
            raise RowError(f"the mask has {len(rows):,} entries, and there are {length:,} rows")
        return np.flatnonzero(rows)
    if rows.shape == (0,):
        return np.empty(0, np.int64)
    if rows.dtype.kind not in "iu" or rows.ndim > 1:
        raise RowError(
            f"can't use {key!r:.80} as an index: give an integer, a slice, a list of integers or a boolean mask"
        )
    if rows.ndim == 0:
        return resolve(int(rows), length)
    lowest, highest = int(rows.min()), int(rows.max())
    if lowest < -length or highest >= length:
        raise out_of_range(highest if highest >= length else lowest, length)
    rows = rows.astype(np.int64)
    return rows % length if lowest < 0 else rows


def plain_rows(key: object, length: int) -> np.ndarray | None:
    """A fast path for a sampler's list of ints, which takes half the time. None for any other key."""
    if type(key) is not list or not key or type(key[0]) is not int:
        return None
    try:
        rows = array("Q", key)  # which refuses negative rows
    except (OverflowError, TypeError):
        return None
    return np.frombuffer(rows, _ROW) if rows[np.frombuffer(rows, _UNSIGNED).argmax()] < length else None


def resolve_rows(key: object, length: int) -> Selection:
    rows = resolve(list(key) if isinstance(key, tuple) else key, length)
    if isinstance(rows, int):
        raise RowError(f"expected several rows, and got the single index {key!r}")
    return rows


def index_array(indices: Sequence[Any]) -> np.ndarray:
    """Unchecked indices as int64, or as objects if they aren't integers: a dataset may take other keys."""
    try:
        return np.frombuffer(array("q", indices), _ROW)
    except (OverflowError, TypeError):
        return np.fromiter(indices, object, len(indices))


def checked_rows(indices: np.ndarray, length: int) -> np.ndarray:
    if indices.dtype == _ROW and len(indices) and indices.view(_UNSIGNED).max() < length:
        return indices
    return as_array(resolve_rows(indices.tolist() if indices.dtype == object else indices, length))


def as_array(rows: Selection) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def compose(outer: Selection, inner: Selection) -> Selection:
    """`outer[inner]`, which stays a range where both are."""
    if not isinstance(outer, range):
        return outer[as_array(inner)]
    if not isinstance(inner, range):
        return outer.start + inner * outer.step
    start, step = outer.start + inner.start * outer.step, outer.step * inner.step
    return range(start, start + len(inner) * step, step)
