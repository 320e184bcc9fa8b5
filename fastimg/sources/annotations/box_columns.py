"""`boxes=`: finds the boxes, labels and keypoints among a table's columns, and converts them to the stored form."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fastimg.errors import ColumnError, SourceError, UsageError
from fastimg.format.columns import RELATIVE, ObjectsSpec
from fastimg.sources.annotations.common import (
    IMAGE_INFO,
    OBJECTS,
    ImageInfo,
    as_floats,
    class_key,
    class_list,
    image_info_array,
    numbered,
)
from fastimg.sources.combining import with_rows
from fastimg.sources.file_types import is_mask_name
from fastimg.sources.huggingface.features import class_names, nested_features
from fastimg.sources.python.values import arrow_column
from fastimg.sources.rows import Field, Part, Rows, Source, wanted_fields
from fastimg.store.boxes import boxes_in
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
from fastimg.store.roles import choose
from fastimg.system.units import listing

# ---- Converting values to the stored form ----


OBJECT_LABEL_NAMES = (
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


def _fields_in(values: pa.Array) -> dict[str, pa.Array]:
    """Each field as a list for each row, whether `values` is a struct of lists or a list of structs."""
    if pa.types.is_struct(values.type):
        return children(values)
    if not is_list(values.type) or not pa.types.is_struct(values.type.value_type):
        return {}
    counts = lengths(values)
    return {name: lists_of(items, counts) for name, items in children(values.flatten()).items()}


def normalised_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def corners_among(names: Iterable[str]) -> tuple[list[str], tuple[str, ...]] | None:
    """Four names that make a box, in a box's order, and its possible formats."""
    # `bbox_width` comes last, and so outranks the image's `width`.
    named = {re.sub("^b?box", "", normalised_name(name)): name for name in sorted(names, key=len)}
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
        items = {name: column.flatten() for name, column in columns.items()}
        return lists_of(as_boxes(items, box_format), lengths(first))
    if others:
        if (names := _in_box_order(columns, box_format)) and names != list(columns):
            raise UsageError(f'the order must be that of the format: give boxes="{",".join(names)}"')
        table = np.column_stack(list(map(_floats, columns.values())))
        is_blank = np.all(
            [np.asarray(column.is_null(nan_is_null=True)) for column in columns.values()], axis=0
        )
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
    """The four names in the order of a box's numbers. Raises if they contradict `box_format=`."""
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
        groups = [[entry[name] for name in _in_box_order(entry, box_format)] for entry in dicts]
    else:
        chunks = re.split(r"[][;|()]", text)
        groups = [chunk.replace(",", " ").split() for chunk in chunks if re.search(r"\d", chunk)]
        groups = [[word for (word,) in groups]] if [len(group) for group in groups] == [1] * 4 else groups
    return [[(as_floats([word]) or [np.nan])[0] for word in words] for words in groups]


def _object_counts(boxes: pa.Array) -> np.ndarray:
    return np.minimum(lengths(boxes), 1) if _is_one_box(boxes) else lengths(boxes)


def _keypoint_shape(keypoints: pa.Array, boxes: pa.Array) -> tuple[int, int] | None:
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
    fields, missing = _fields_in(values), pa.nulls(len(values))
    boxes = fields.get(spec.boxes, missing)
    if not pa.types.is_null(boxes.type) and not is_list(boxes.type):
        raise SourceError(f"{rows.where(0)}, column {field.name!r}: its boxes are {boxes.type}, not lists")
    objects = _Objects(_object_counts(boxes), _is_one_box(boxes))

    items = objects.items(boxes, "boxes")
    table, sizes = _as_matrix(items, 4)
    is_bad = (sizes != 4) | ~np.isfinite(table).all(axis=1)
    objects.flag(is_bad, items, "its box is {}, and not four numbers")
    fields[spec.boxes] = lists_of(fixed_lists(table), objects.counts)
    if spec.labels is not None:
        items = objects.items(fields.get(spec.labels, missing), "labels")
        names = (class_key(name or "") for name in items.to_pylist()) if ids is not None else ()
        labels = _floats(items if ids is None else pa.array(map(ids.get, names), pa.int64()))
        is_bad = ~(np.abs(labels) < 1 << 53) | (labels != np.round(labels))
        is_bad |= labels >= len(field.classes) if field.classes else False
        known = f"one of the {len(field.classes):,} classes" if field.classes else "a whole number"
        objects.flag(is_bad, items, f"its label {{}} is not {known}")
        labels = np.where(is_bad, -1, labels).astype(np.int64)
        fields[spec.labels] = lists_of(pa.array(labels), objects.counts)
    if spec.keypoints is not None:
        width = spec.keypoint_count * spec.keypoint_size
        items = objects.items(fields.get(spec.keypoints, missing), "keypoints", is_optional=True)
        table, sizes = _as_matrix(items, width)
        is_bad = (sizes != width) & (sizes > 0)
        objects.flag(is_bad, items, f"its keypoints are {{}}, and not {width} numbers")
        fields[spec.keypoints] = lists_of(fixed_lists(table), objects.counts)
    if objects.problems:
        stated = [ImageInfo(problem=objects.problems.get(row)) for row in range(len(values))]
        fields[IMAGE_INFO] = image_info_array(stated)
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

    def flag(self, are_bad: np.ndarray, items: pa.Array, problem: str) -> None:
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


def _as_matrix(items: pa.Array, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The items as a matrix, and how many numbers each has. An item without `width` numbers gives zeros."""
    ends = np.arange(len(items) + 1)
    while is_list(items.type):
        ends, items = starts_of(lengths(items))[ends], items.flatten()
    sizes = np.zeros(len(ends) - 1, np.int64) if pa.types.is_null(items.type) else np.diff(ends)
    table = np.zeros((len(sizes), width), np.float32)
    with np.errstate(over="ignore"):
        table[sizes == width] = _floats(items)[ends[:-1][sizes == width, None] + np.arange(width)]
    return table, sizes


# ---- Applying `boxes=` to a source ----


_KEYPOINT_NAMES = ("keypoints", "landmarks")
_MAX_PROBED_PIECES = 8


@dataclass(frozen=True)
class _BoxLocation:
    """Where the boxes are in the source."""

    box_format: str
    columns: tuple[str, ...]
    """One, or one for each of a box's four numbers."""
    field: str | None
    """None if the columns are the boxes themselves."""
    siblings: tuple[str, ...] = ()
    """For such columns, the others that may be about their objects."""

    @property
    def column(self) -> str:
        return self.columns[0]

    @property
    def name(self) -> str:
        """The field that the boxes get."""
        return self.field or (self.column if len(self.columns) == 1 else "bbox")

    def values(self, rows: Rows) -> pa.Array:
        boxes = {name: _as_arrow(rows, name) for name in self.columns}
        if self.field is None:
            fields = {name: _as_arrow(rows, name) for name in self.siblings}
        elif self.field in (fields := _fields_in(boxes[self.column])):
            boxes = {self.field: fields[self.field]}
        else:
            return boxes[self.column]
        return struct_of(fields | {self.name: as_boxes(boxes, self.box_format)})


@dataclass(frozen=True)
class _ObjectsConverter:
    """Rewrites a batch of rows with its objects in the stored form. A class, so that it can be pickled."""

    location: _BoxLocation
    marked: Field
    dropped: tuple[str, ...]
    ids: dict[str, int] | None

    def __call__(self, rows: Rows) -> Rows:
        if self.location.column not in rows.columns:
            return rows
        objects = in_stored_form(self.location.values(rows), self.marked, rows, self.ids)
        columns = {name: values for name, values in rows.columns.items() if name not in self.dropped}
        return replace(rows, columns={**columns, self.marked.name: objects})


def with_boxes(source: Source, path: str, box_format: str, given_classes: tuple[str, ...] | None) -> Source:
    """Applies `boxes=path`: replaces the source's box columns by one column of objects."""
    fields = {field.name: field for field in source.all_fields()}
    location = _locate_boxes(path, box_format, fields, source.name)
    source, probed = _first_objects(source, location)
    inner_fields, boxes = _fields_in(probed), location.name
    if boxes not in inner_fields and (inner_fields or not is_list(probed.type)):
        raise ColumnError(
            f"column {location.column!r} of {source.name} has no field {boxes!r}; it holds {probed.type}"
        )
    if inner_fields and not _may_be_numbers(inner_fields[boxes].type):
        inner_path = boxes_in(path, kind := inner_fields[boxes].type)
        example = f", as in {inner_path!r}" if inner_path else ""
        raise UsageError(f"boxes= must name lists of four numbers{example}, and {path!r} holds {kind}")

    features = nested_features(fields[location.column].feature)
    classes_of = {name: class_names(feature) for name, feature in features.items()}
    classes_of |= {name: fields[name].classes for name in location.siblings}
    if earlier := fields[location.column].objects:
        classes_of[earlier.labels or ""] = fields[location.column].classes
    labels = _label_field(inner_fields, boxes, classes_of)
    spec = ObjectsSpec(_image_of(fields, source.name), boxes, box_format, labels)
    for name in (name for name in _KEYPOINT_NAMES if name in inner_fields and spec.keypoints is None):
        if shape := _keypoint_shape(inner_fields[name], inner_fields[boxes]):
            spec = replace(spec, keypoints=name, keypoint_count=shape[0], has_visibility=shape[1] == 3)

    classes, ids = classes_of.get(labels or ""), None
    if labels is not None and pa.types.is_string(innermost(inner_fields[labels].type)[0]):
        classes = classes or given_classes or _classes_in(source, location, labels)
        ids = {class_key(name): number for number, name in enumerate(classes)}
    name, dropped = location.column, list[str]()
    if location.field is None:
        of_objects = {key for key in fields if fields[key].object_texts is not None}
        of_objects |= set(filter(None, (labels, spec.keypoints)))
        siblings = tuple(sibling for sibling in location.siblings if sibling in of_objects)
        location = replace(location, siblings=siblings)
        # The one label of an image with one box stays a column too, as a classifier wants it.
        dropped = [*location.columns, *(key for key in siblings if is_list(inner_fields[key].type))]
        name = location.column if OBJECTS in fields else OBJECTS
    marked = Field(name, classes=classes, feature=features or None, objects=spec)
    source = with_rows(source, _ObjectsConverter(location, marked, tuple(dropped), ids))
    source = source.with_fields(
        lambda _, split_fields: [
            marked if field.name == location.column else field
            for field in split_fields
            if field.name not in dropped[1:]
        ]
    )
    if labels is None:
        cause = "nothing beside them has class names or is called 'labels'"
        return source.reporting(warnings=[f"{name}: the boxes have no labels, as {cause}"])
    keypoints = f", and its keypoints from {spec.keypoints!r}" if spec.keypoints else ""
    return source.reporting([f"{name}: took each box's label from {labels!r}{keypoints}"])


def _locate_boxes(path: str, box_format: str, fields: dict[str, Field], origin: str) -> _BoxLocation:
    """In `column.field` the longest column name wins, as a column's name may have dots in it."""
    owners = sorted((name for name in fields if path.startswith(f"{name}.")), key=len)
    if not (columns := (whole := box_columns(path, fields)) or owners[-1:]):
        raise ColumnError(
            f"boxes= names {path!r}, and {origin} has only the columns {listing(fields, 50)}. It takes one, or four"
        )
    if fields[columns[0]].kind.startswith("image"):
        raise UsageError(f"boxes= names column {columns[0]!r}, which holds images")
    if not whole:
        return _BoxLocation(box_format, tuple(columns), path[len(columns[0]) + 1 :])
    others = (
        field for field in fields.values() if field.name not in columns and not field.kind.startswith("image")
    )
    usual = (*OBJECT_LABEL_NAMES, *_KEYPOINT_NAMES)
    siblings = (
        field.name
        for field in others
        if field.classes or field.object_texts is not None or normalised_name(field.name) in usual
    )
    return _BoxLocation(box_format, tuple(columns), None, tuple(siblings))


def _image_of(fields: dict[str, Field], origin: str) -> str:
    images = [name for name, field in fields.items() if field.kind == "image" and not field.mask]
    photos = [name for name in images if not is_mask_name(name)] or images
    if (image := choose(photos, ("image", "img"), "images that the boxes could be on", "columns=")) is None:
        raise UsageError(
            f"boxes= needs a column with one image in each row, and {origin} has {listing(fields, 50)}"
        )
    return image


def _as_arrow(rows: Rows, name: str) -> pa.Array:
    values = rows.columns.get(name)
    if values is None:  # a test split may lack the labels
        return pa.nulls(len(rows))
    return values if isinstance(values, pa.Array) else arrow_column(values, name, rows.origin, rows.first_row)


def _may_be_numbers(arrow_type: pa.DataType) -> bool:
    inner, depth = innermost(arrow_type)
    return pa.types.is_null(inner) or (depth in (1, 2) and (is_number(inner) or pa.types.is_string(inner)))


def _first_objects(source: Source, location: _BoxLocation) -> tuple[Source, pa.Array]:
    """Reads up to the first rows with objects, whose fields can then be inspected.

    A source that can be read only once is returned as one that replays those parts.
    """
    column = (location.column,)
    splits = [name for name, split in source.splits.items() if wanted_fields(split.fields, column)]
    parts = source.parts(splits if source.repeatable else list(source.splits))
    values, consumed = pa.array([], pa.list_(pa.null())), list[Part]()

    def probed_rows() -> Iterator[Rows]:
        for part in itertools.islice(parts, _MAX_PROBED_PIECES):
            consumed.append(part)
            yield from part.read() if part.split in splits else ()

    for values in map(location.values, probed_rows()):
        if _has_objects(values, location):
            break

    def replayed(_: Collection[str | None]) -> Iterator[Part]:
        while consumed:
            yield consumed.pop(0)
        yield from parts

    return source if source.repeatable else replace(source, parts=replayed), values


def _has_objects(values: pa.Array, location: _BoxLocation) -> bool:
    fields = _fields_in(values)
    if (boxes := fields.get(location.name)) is None:
        return bool(fields)
    return not _may_be_numbers(boxes.type) or bool(lengths(boxes).any())


def _label_field(
    fields: dict[str, pa.Array], boxes: str, classes_of: dict[str, tuple[str, ...] | None]
) -> str | None:
    """Picks the labels among the fields with one value for each box: by name, then by having class names."""

    def fits(values: pa.Array) -> bool:
        inner, depth = innermost(values.type)
        is_label = is_number(inner) or pa.types.is_string(inner) or pa.types.is_null(inner)
        return is_label and (depth == 1 or (depth == 0 and bool((_object_counts(fields[boxes]) <= 1).all())))

    rank = {
        name: OBJECT_LABEL_NAMES.index(normalised_name(name))
        for name in fields
        if normalised_name(name) in OBJECT_LABEL_NAMES
    }
    candidates = (name for name in fields if name != boxes and (classes_of.get(name) or name in rank))
    names = [name for name in candidates if fits(fields[name])]
    return min(
        names, key=lambda name: (name not in rank, not classes_of.get(name), rank.get(name, 0)), default=None
    )


def _classes_in(source: Source, location: _BoxLocation, labels: str) -> tuple[str, ...]:
    """Labels that are names are numbered in sorted order, which may take a pass over the source."""
    names = {
        text for field in source.all_fields() if field.name == labels for text in field.object_texts or ()
    }
    if not source.repeatable:
        raise SourceError(
            f"the labels in {source.name} are names, and it can be read only once. Give classes="
        )
    parts = () if names else source.parts(list(source.splits))
    for rows in (rows for part in parts for rows in part.read()):
        if (
            location.column in rows.columns
            and (values := _fields_in(location.values(rows)).get(labels)) is not None
        ):
            names.update(filter(None, (values.flatten() if is_list(values.type) else values).to_pylist()))
    return class_list(numbered({class_key(str(name)) for name in names} - {""})) or ()
