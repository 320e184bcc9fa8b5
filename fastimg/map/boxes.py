"""Boxes under `map`: they stay marked if the function returns them, and must not be left behind."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fastimg.errors import UsageError
from fastimg.format.columns import POLYGONS, RUN_LENGTHS, ObjectsSpec
from fastimg.format.manifest import ColumnSpec
from fastimg.sources.annotations.columns import in_stored_form
from fastimg.sources.objects.values import arrow_column, as_numpy
from fastimg.sources.rows import Field, Rows
from fastimg.sources.sampling import spread_rows
from fastimg.store.base_store import BaseStore
from fastimg.store.columns.base import Column
from fastimg.store.columns.objects import BOXES, KEYPOINTS, LABELS, VISIBILITY

_COMPARED_ROWS = 64


def returned_field(spec: ColumnSpec, values: Iterable[object]) -> Field | None:
    """None if the function has put something else in the column's place."""
    assert spec.objects is not None
    first = next(iter(values), None)
    if not isinstance(first, Mapping) or BOXES not in first:
        return None
    mark = ObjectsSpec(spec.objects.image, labels=LABELS if LABELS in first else None)
    if KEYPOINTS in first and spec.objects.keypoints:
        shape = np.shape(as_numpy(first[KEYPOINTS]))
        count = shape[1] if len(shape) == 3 and shape[1] else spec.objects.keypoint_count
        mark = replace(mark, keypoints=KEYPOINTS, keypoint_count=count, has_visibility=VISIBILITY in first)
    return Field(spec.name, classes=spec.classes if mark.labels else None, objects=mark)


def returned_objects(values: Iterable[object], field: Field, rows: Rows) -> pa.Array:
    assert field.objects is not None
    plain = []
    for row, value in enumerate(values):
        try:
            if not isinstance(value, Mapping) or BOXES not in value:
                raise ValueError(f"it is {value!r:.60}")
            arrays = {name: as_numpy(item) for name, item in value.items()}
            if field.objects.has_visibility and np.size(arrays[KEYPOINTS]):
                arrays[KEYPOINTS] = np.dstack([arrays[KEYPOINTS], arrays[VISIBILITY]])
        except (ValueError, KeyError) as error:
            raise UsageError(
                f"row {rows.number(row)}, column {field.name!r}: expected a dict like the one that was given ({error})"
            ) from None
        arrays.pop(VISIBILITY if field.objects.has_visibility else None, None)
        plain.append(arrays)
    return in_stored_form(arrow_column(plain, field.name, rows.origin, rows.first_row), field, rows, None)


def are_same(value: object, stored: object) -> bool:
    if isinstance(stored, dict):
        is_alike = isinstance(value, dict) and value.keys() == stored.keys()
        return (
            is_alike and isinstance(value, dict) and all(are_same(value[key], stored[key]) for key in stored)
        )
    if isinstance(stored, list):
        return isinstance(value, list) and len(value) == len(stored) and all(map(are_same, value, stored))
    if isinstance(stored, np.ndarray):
        return isinstance(value, np.ndarray) and np.array_equal(value, stored, equal_nan=True)
    return type(value) is type(stored) and value == stored


def _keeps_outlines(before: Column, after: Column) -> bool:
    """Whether, in a sample of rows, some have other boxes and the same outlines."""
    rows = spread_rows(len(after), _COMPARED_ROWS)
    for old, new in zip(before.take(rows), after.take(rows), strict=True) if before.spec.objects else ():
        kept = [
            key
            for key in (POLYGONS, RUN_LENGTHS)
            if isinstance(new.get(key), list) and any(new[key]) and are_same(new[key], old.get(key))
        ]
        if kept and old[BOXES].shape == new[BOXES].shape and not np.allclose(old[BOXES], new[BOXES], atol=1):
            return True
    return False


def left_behind(parent: BaseStore, result: BaseStore, returned: Collection[str]) -> list[str]:
    """A warning for boxes whose images the function has given another size."""
    warnings = []
    for name in result.columns:
        mark = result[name].spec.objects
        if (
            mark is not None
            and name in returned
            and name in parent.columns
            and _keeps_outlines(parent[name], result[name])
        ):
            warnings.append(
                f"the function moved the boxes in {name!r}, and left their outlines where they were, so masks from "
                f"them won't fit. Move {POLYGONS!r} and {RUN_LENGTHS!r} too, or leave them out"
            )
        if (
            mark is not None
            and name not in returned
            and mark.image in returned
            and mark.image in parent.columns
        ):
            new = result[mark.image]
            if (
                new.spec.is_pixels
                and not new.spec.starts
                and (new.sizes() != parent[mark.image].sizes()).any()
            ):
                warnings.append(
                    f"the function changed the size of {mark.image!r}, and left the boxes in {name!r} where they were. "
                    "Return them too, or convert with resize=, which moves them"
                )
    return warnings
