"""Checks annotations against their decoded images, and scales their coordinates when the images are resized."""

from collections import Counter

import numpy as np
import pyarrow as pa

from fastimg.conversion.events import BACKWARDS_BOXES, BOXES_OUTSIDE, RELATIVE_BOXES, ROTATED_BOXES
from fastimg.format.columns import POLYGONS, RUN_LENGTHS, SOURCE_SIZE, ObjectsSpec
from fastimg.sources.annotations.common import IMAGE_INFO, ImageInfo
from fastimg.store.columns.objects import as_xyxy
from fastimg.store.nested import (
    children,
    innermost,
    is_list,
    is_number,
    lengths,
    lists_of,
    numbers,
    struct_of,
)

_MARGIN = 0.05  # a fraction of the image's side: boxes often reach a little over the edge
_AREA = "area"


class ObjectsFitter:
    """Collects each row's image size with `fit`, then scales the column's boxes in one step with `values`."""

    def __init__(self, values: pa.StructArray, spec: ObjectsSpec) -> None:
        self.spec = spec
        self._fields = children(values)
        stated = self._fields.pop(IMAGE_INFO, None)
        self._stated = None if stated is None else [ImageInfo(**entry) for entry in stated.to_pylist()]
        self._before = np.ones((len(values), 2), np.int64)
        self._after = np.ones((len(values), 2), np.int64)
        self._are_turned = np.zeros(len(values), bool)
        self._has_sizes = False

    def problem(self, row: int) -> str | None:
        return self._stated[row].problem if self._stated else None

    def fit(self, row: int, before: tuple[int, int], after: tuple[int, int], is_turned: bool) -> str | None:
        """Notes the image's size before and after resizing. Returns a message if the annotation disagrees."""
        self._before[row], self._after[row], self._has_sizes = before, after, True
        self._are_turned[row] = is_turned
        stated = self._stated[row] if self._stated else ImageInfo()
        if stated.height is None or (stated.height, stated.width) == before:
            return None
        cause = ""
        if (stated.width, stated.height) == before:
            cause = (
                ". EXIF orientation turned it, and exif=False (--no-exif) leaves it as it was annotated"
                if is_turned
                else ". It may have been annotated after being turned by its EXIF orientation"
            )
        return (
            f"{stated.where} states a width of {stated.width} and a height of {stated.height}, and the image has "
            f"{before[1]} and {before[0]}{cause}"
        )

    def values(self, kept: np.ndarray, events: Counter[str]) -> pa.StructArray:
        """The kept rows, in pixels of the stored images. `events` counts what looks wrong."""
        fields = {
            name: lists if kept.all() else lists.filter(pa.array(kept))
            for name, lists in self._fields.items()
        }
        if not self._has_sizes:
            return struct_of(fields)
        spec, before, after = self.spec, self._before[kept, ::-1], self._after[kept, ::-1]
        counts = lengths(fields[spec.boxes])
        scales = after if spec.is_relative else after / before
        if spec.is_relative or (before != after).any():
            for name, size in ((spec.boxes, 2), (spec.keypoints, spec.keypoint_size), (POLYGONS, 2)):
                if name in fields:
                    fields[name] = _scaled(fields[name], scales, size)
        if _AREA in fields and (before != after).any() and not spec.is_relative:
            fields[_AREA] = _scaled(fields[_AREA], scales.prod(axis=1, keepdims=True), 1)

        if fields.keys() & {POLYGONS, RUN_LENGTHS}:
            sides = {"height": pa.array(before[:, 1]), "width": pa.array(before[:, 0])}
            fields.setdefault(SOURCE_SIZE, struct_of(sides))

        table = numbers(fields[spec.boxes].flatten())
        assert table is not None
        boxes = as_xyxy(table, spec.in_pixels().box_format)
        fractions = boxes / np.tile(np.repeat(after, counts, axis=0), 2)
        events[ROTATED_BOXES] += int((self._are_turned[kept] & (counts > 0)).sum())
        events[BACKWARDS_BOXES] += int((boxes[:, 2:] < boxes[:, :2]).any(axis=1).sum())
        events[BOXES_OUTSIDE] += int((np.abs(fractions - 0.5) > 0.5 + _MARGIN).any(axis=1).sum())
        in_source = fractions * np.tile(np.repeat(before, counts, axis=0), 2)
        if not spec.is_relative and len(boxes) and np.abs(in_source).max() <= 2 < before.min():
            events[RELATIVE_BOXES] += len(boxes)
        return struct_of(fields)


def _scaled(lists: pa.Array, scales: np.ndarray, size: int) -> pa.Array:
    """Scales nested lists, whose innermost hold points of `size` numbers. `scales` has a row for each list."""
    inner, depth = innermost(lists.type)
    if not depth or not is_number(inner):
        return lists
    counts, items = lengths(lists), lists.flatten()
    item_scales = np.repeat(scales, counts, axis=0)
    if is_list(items.type):
        scaled = _scaled(items, item_scales, size)
    elif (counts % size).any():
        return lists
    else:
        factors = np.ones((len(items) // size, size))
        factors[:, : item_scales.shape[1]] = item_scales[::size]
        kind = inner if pa.types.is_floating(inner) else pa.float64()
        values = items.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) * factors.ravel()
        scaled = pa.array(values, from_pandas=bool(items.null_count)).cast(kind, safe=False)
    if pa.types.is_fixed_size_list(lists.type) and not lists.null_count:
        return pa.FixedSizeListArray.from_arrays(scaled, lists.type.list_size)
    return lists_of(scaled, counts)
