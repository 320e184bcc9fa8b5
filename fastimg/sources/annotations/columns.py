"""A table's boxes, labels and keypoints, checked and brought into the form that a store holds."""

import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import pyarrow as pa

from fastimg.errors import SourceError, UsageError
from fastimg.format.columns import RELATIVE
from fastimg.sources.annotations.model import STATED, Stated, as_floats, class_key, stated_array
from fastimg.sources.rows import Field, Rows
from fastimg.store.nested import (
    children,
    fixed_lists,
    innermost,
    is_list,
    is_number,
    lengths,
    lists_of,
    numbers,
    starts_of,
    struct_of,
)
from fastimg.system.units import listing

LABEL_NAMES = (
    *("labels", "label", "category", "categories", "categoryid", "categoryids", "class", "classes"),
    *("classid", "classids", "classlabels", "cls", "name", "names", "classname", "classnames"),
    *("labelname", "categoryname"),
)
# The usual names of a box's four numbers, with the formats that each can mean.
_CORNERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("xmin ymin xmax ymax", "left top right bottom"), ("xyxy",)),
    **dict.fromkeys(("x1 y1 x2 y2", "x0 y0 x1 y1"), ("xyxy",)),
    **dict.fromkeys(("cx cy w h", "xcenter ycenter w h", "xcenter ycenter width height"), ("cxcywh",)),
    **dict.fromkeys(("xmin ymin w h", "left top width height", "xmin ymin width height"), ("xywh",)),
    **dict.fromkeys(("x y w h", "x y width height"), ("xywh", "cxcywh")),
}


def fields_in(values: pa.Array) -> dict[str, pa.Array]:
    """Each field as a list for each row, whether `values` is a struct of lists or a list of structs."""
    if pa.types.is_struct(values.type):
        return children(values)
    if not is_list(values.type) or not pa.types.is_struct(values.type.value_type):
        return {}
    counts = lengths(values)
    return {name: lists_of(items, counts) for name, items in children(values.flatten()).items()}


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def corners_among(names: Iterable[str]) -> tuple[list[str], tuple[str, ...]] | None:
    """Four names that make a box, in a box's order, and its possible formats."""
    # `bbox_width` comes last, and so outranks the image's `width`.
    named = {re.sub("^b?box", "", plain_name(name)): name for name in sorted(names, key=len)}
    fitting = (scheme for scheme in _CORNERS if named.keys() >= set(scheme.split()))
    return next((([named[name] for name in scheme.split()], _CORNERS[scheme]) for scheme in fitting), None)


def box_columns(boxes: str, columns: Collection[str]) -> list[str]:
    """The one column or the four that `boxes=` names, or none."""
    spelling = {name.lower(): name for name in columns} | {name: name for name in columns}
    names = [boxes] if boxes in columns else [name.strip() for name in boxes.split(",")]
    names = [spelling.get(name) or spelling.get(name.lower(), "") for name in names]
    return names if len(names) in (1, 4) and all(name in columns for name in names) else []


def as_boxes(columns: Mapping[str, pa.Array], box_format: str) -> pa.Array:
    """Four columns, or one of text or of structs, as lists of four numbers. Anything else stays as it is."""
    first, *others = columns.values()
    if others and is_list(first.type):
        if any(not np.array_equal(lengths(first), lengths(other)) for other in others):
            raise SourceError(f"in some row, the lists in {listing(columns)} differ in length")
        items = {name: own.flatten() for name, own in columns.items()}
        return lists_of(as_boxes(items, box_format), lengths(first))
    if others:
        if (names := _in_box_order(columns, box_format)) and names != list(columns):
            raise UsageError(f'the order must be that of the format: give boxes="{",".join(names)}"')
        table = np.column_stack(list(map(_floats, columns.values())))
        is_blank = np.all([np.asarray(own.is_null(nan_is_null=True)) for own in columns.values()], axis=0)
        return fixed_lists(table).take(pa.array(np.arange(len(table)), mask=is_blank))
    if pa.types.is_string(first.type):
        boxes = [_boxes_in(text or "", box_format) for text in first.to_pylist()]
        return pa.array(boxes, pa.list_(pa.list_(pa.float64())))
    if is_list(first.type) and pa.types.is_struct(first.type.value_type):
        return lists_of(as_boxes({"": first.flatten()}, box_format), lengths(first))
    fields = children(first) if pa.types.is_struct(first.type) else {}
    names = _in_box_order(fields, box_format) if len(fields) == 4 else []
    return as_boxes({name: fields[name] for name in names}, box_format) if names else first


def _in_box_order(names: Iterable[str], box_format: str) -> list[str]:
    """Refuses a `box_format=` that the names contradict."""
    corners, formats = corners_among(names) or ([], ())
    relative, _, given = box_format.rpartition("_")
    if formats and given not in formats:
        raise UsageError(
            f"box_format= is {box_format!r}, and the boxes' own names are {listing(corners)}. "
            f'Give box_format="{relative and RELATIVE}{formats[0]}"'
        )
    return corners


def _boxes_in(text: str, box_format: str) -> list[list[float]]:
    """From text such as `[1, 2, 3, 4]`, `1 2 3 4;5 6 7 8` or a list of dicts. What isn't a number becomes NaN."""
    text = re.sub(r"np\.\w+\((.*?)\)", r"\1", text)
    if bodies := re.findall(r"\{([^{}]+)\}", text):
        dicts = [dict(re.findall(r"(\w+)\W?\s*:\s*['\"]?([^,\s'\"]+)", body)) for body in bodies]
        groups = [[own[name] for name in _in_box_order(own, box_format)] for own in dicts]
    else:
        groups = [
            own.replace(",", " ").split() for own in re.split(r"[][;|()]", text) if re.search(r"\d", own)
        ]
        groups = [[own for (own,) in groups]] if [len(own) for own in groups] == [1] * 4 else groups
    return [[(as_floats([word]) or [np.nan])[0] for word in words] for words in groups]


def object_counts(boxes: pa.Array) -> np.ndarray:
    return np.minimum(lengths(boxes), 1) if _is_one_box(boxes) else lengths(boxes)


def keypoint_shape(keypoints: pa.Array, boxes: pa.Array) -> tuple[int, int] | None:
    """The number of keypoints for an object, and of numbers in each. None if these aren't keypoints."""
    inner, depth = innermost(keypoints.type)
    if not is_number(inner) or not 0 < depth - (not _is_one_box(boxes)) <= 2:
        return None
    items = keypoints if _is_one_box(boxes) else keypoints.flatten()
    if not (longest := int(lengths(items).max(initial=0))):
        return None
    if is_list(items.type.value_type):
        size = int(lengths(items.flatten()).max())
        return (longest, size) if size in (2, 3) else None
    # Flat numbers are COCO's triples, unless their count or their values allow only pairs.
    if longest % 3 == 0 and (longest % 2 or np.isin(_floats(items.flatten())[2::3], (0, 1, 2)).all()):
        return longest // 3, 3
    return None if longest % 2 else (longest // 2, 2)


def in_stored_form(
    values: pa.Array, field: Field, rows: Rows, ids: Mapping[str, int] | None
) -> pa.StructArray:
    """Checks a column of objects, and converts it to a struct of lists.

    `ids` numbers labels that are names. A row with a fault is only marked here, and reported when it is
    decoded.
    """
    spec = field.objects
    assert spec is not None
    fields, missing = fields_in(values), pa.nulls(len(values))
    boxes = fields.get(spec.boxes, missing)
    if not pa.types.is_null(boxes.type) and not is_list(boxes.type):
        raise SourceError(f"{rows.where(0)}, column {field.name!r}: its boxes are {boxes.type}, not lists")
    objects = _Objects(object_counts(boxes), _is_one_box(boxes))

    items = objects.items(boxes, "boxes")
    table, sizes = _table(items, 4)
    is_bad = (sizes != 4) | ~np.isfinite(table).all(axis=1)
    objects.refuse(is_bad, items, "its box is {}, and not four numbers")
    fields[spec.boxes] = lists_of(fixed_lists(table), objects.counts)
    if spec.labels is not None:
        items = objects.items(fields.get(spec.labels, missing), "labels")
        names = (class_key(name or "") for name in items.to_pylist()) if ids is not None else ()
        labels = _floats(items if ids is None else pa.array(map(ids.get, names), pa.int64()))
        is_bad = ~(np.abs(labels) < 1 << 53) | (labels != np.round(labels))
        is_bad |= labels >= len(field.classes) if field.classes else False
        known = f"one of the {len(field.classes):,} classes" if field.classes else "a whole number"
        objects.refuse(is_bad, items, f"its label {{}} is not {known}")
        labels = np.where(is_bad, -1, labels).astype(np.int64)
        fields[spec.labels] = lists_of(pa.array(labels), objects.counts)
    if spec.keypoints is not None:
        width = spec.keypoint_count * spec.keypoint_size
        items = objects.items(fields.get(spec.keypoints, missing), "keypoints", is_optional=True)
        table, sizes = _table(items, width)
        is_bad = (sizes != width) & (sizes > 0)
        objects.refuse(is_bad, items, f"its keypoints are {{}}, and not {width} numbers")
        fields[spec.keypoints] = lists_of(fixed_lists(table), objects.counts)
    if objects.problems:
        stated = [Stated(problem=objects.problems.get(row)) for row in range(len(values))]
        fields[STATED] = stated_array(stated)
    return struct_of(fields)


class _Objects:
    """The objects of some rows, and the first fault in each row."""

    def __init__(self, counts: np.ndarray, is_one_box: bool) -> None:
        self.counts, self._is_one_box = counts, is_one_box
        self.problems: dict[int, str] = {}
        self._rows = np.repeat(np.arange(len(counts)), counts)
        self._places = np.arange(len(self._rows)) - starts_of(counts)[self._rows]

    def items(self, values: pa.Array, what: str, *, is_optional: bool = False) -> pa.Array:
        """A value for each object, which is null where a row has too few."""
        if not is_list(values.type) or (self._is_one_box and what != "labels"):
            sizes = np.full(len(values), int(not pa.types.is_null(values.type)))
            is_wrong = (sizes != self.counts) & (self.counts > 0)
        else:
            values, sizes = values.flatten(), lengths(values)
            is_wrong = sizes != self.counts
        for row in np.flatnonzero(is_wrong & ((sizes > 0) | (not is_optional))).tolist():
            self.problems.setdefault(row, f"it has {self.counts[row]} boxes and {sizes[row]} {what}")
        is_missing = self._places >= sizes[self._rows]
        return values.take(pa.array(starts_of(sizes)[self._rows] + self._places, mask=is_missing))

    def refuse(self, are_bad: np.ndarray, items: pa.Array, problem: str) -> None:
        """Records `problem` for the row of each bad item, with the item in place of `{}`."""
        for item in np.flatnonzero(are_bad).tolist():
            text = problem.format(f"{items[item].as_py()!r:.80}")
            self.problems.setdefault(int(self._rows[item]), f"object {self._places[item]}: {text}")


def _is_one_box(boxes: pa.Array) -> bool:
    """Whether a row is four numbers, and not a list of boxes."""
    inner, depth = innermost(boxes.type)
    return depth == 1 and not pa.types.is_null(inner)


def _floats(values: pa.Array) -> np.ndarray:
    """The values as float64, with NaN for whatever isn't a number."""
    if is_number(values.type):
        floats = numbers(values.cast(pa.float64(), safe=False).fill_null(float("nan")))
        assert floats is not None
        return floats
    return np.array([(as_floats([value]) or [np.nan])[0] for value in values.to_pylist()], np.float64)


def _table(items: pa.Array, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The items as a matrix, and how many numbers each has. An item without `width` numbers gives zeros."""
    ends = np.arange(len(items) + 1)
    while is_list(items.type):
        ends, items = starts_of(lengths(items))[ends], items.flatten()
    sizes = np.zeros(len(ends) - 1, np.int64) if pa.types.is_null(items.type) else np.diff(ends)
    table = np.zeros((len(sizes), width), np.float32)
    with np.errstate(over="ignore"):
        table[sizes == width] = _floats(items)[ends[:-1][sizes == width, None] + np.arange(width)]
    return table, sizes
