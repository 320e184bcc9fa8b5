"""Reading a store's boxes, and recognising columns that hold boxes but aren't marked by `boxes=` or `annotations=`."""

import re

import numpy as np
import pyarrow as pa

from fastimg.store.base_store import BaseStore
from fastimg.store.columns.arrow import arrow_values
from fastimg.store.columns.base import Column, SelectedColumn
from fastimg.store.columns.objects import Objects, ObjectsColumn
from fastimg.store.indexing import as_array, compose
from fastimg.store.nested import innermost, is_number

_BOXES = re.compile(r"(^|[^a-z])(b|bnd|bounding)?box(es)?($|[^a-z])")
_POINTS = re.compile(r"points|polygon|segmentation|landmarks|masks")
_CORNER = re.compile(r"x_?min|x1")


def objects_column(store: BaseStore, image: str) -> str | None:
    """The column that holds the annotations of that image column."""
    marks = ((name, store[name].spec.objects) for name in store.columns)
    return next((name for name, mark in marks if mark is not None and mark.image == image), None)


def take_objects(column: Column, rows: np.ndarray, *, with_values: bool = False) -> Objects:
    """Checked rows of a marked column, or of a selection from one, in fresh arrays."""
    if isinstance(column, SelectedColumn):
        return take_objects(column.base, as_array(compose(column.rows, rows)), with_values=with_values)
    assert isinstance(column, ObjectsColumn)
    return column.objects(rows, with_values=with_values)


def per_object_keys(column: Column) -> frozenset[str]:
    """The keys with an entry for each object. It reads the whole column, also for a selection."""
    if isinstance(column, SelectedColumn):
        return per_object_keys(column.base)
    assert isinstance(column, ObjectsColumn)
    return column.per_object_keys()


def looks_like_boxes(column: Column) -> str | None:
    """What `boxes=` would be given, if the column is not marked and seems to hold boxes."""
    spec = column.spec
    if spec.kind == "array":
        return boxes_in_array(spec.name, spec.item_shape)
    if spec.kind != "arrow" or spec.objects is not None:
        return None
    return boxes_in(spec.name, arrow_values(column, np.empty(0, np.int64)).type)


def is_corner(name: str) -> bool:
    """Whether a column is named like one of a box's four numbers."""
    return name.lower() in ("xmin", "x_min")


def boxes_in_array(name: str, shape: tuple[int | None, ...]) -> str | None:
    return name if shape[-1:] in ((4,), (None,)) and is_named_like_boxes(name) else None


def boxes_in(name: str, kind: pa.DataType) -> str | None:
    """The path to lists of numbers that are named like boxes, or to a struct of corners."""
    inner, depth = innermost(kind)
    if not pa.types.is_struct(inner):
        return name if depth and is_number(inner) and is_named_like_boxes(name) else None
    is_named = is_named_like_boxes(name) or any(map(_CORNER.fullmatch, inner.names))
    if is_named and len(inner) == 4 and all(is_number(field.type) for field in inner):
        return name
    paths = (boxes_in(field.name, field.type) for field in inner)
    return next((f"{name}.{path}" for path in paths if path), None)


def has_points(name: str, kind: pa.DataType) -> bool:
    """Whether there are lists of numbers, at any depth, that are named like points, outlines or masks."""
    inner, depth = innermost(kind)
    if pa.types.is_struct(inner):
        return any(has_points(field.name, field.type) for field in inner)
    return depth > 0 and is_number(inner) and _POINTS.search(name.lower()) is not None


def is_named_like_boxes(name: str) -> bool:
    return _BOXES.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()) is not None
