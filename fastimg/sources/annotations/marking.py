"""`boxes=`: marks a column of a table, and brings its rows into the one form that a store holds."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from fastimg.errors import ColumnError, SourceError, UsageError
from fastimg.format.columns import ObjectsSpec
from fastimg.sources.annotations.columns import (
    LABEL_NAMES,
    as_boxes,
    box_columns,
    fields_in,
    in_stored_form,
    keypoint_shape,
    object_counts,
    plain_name,
)
from fastimg.sources.annotations.model import OBJECTS, class_key, class_list, numbered
from fastimg.sources.combining import with_rows
from fastimg.sources.huggingface.features import class_names, nested_features
from fastimg.sources.objects.values import arrow_column
from fastimg.sources.rows import Field, Part, Rows, Source
from fastimg.sources.signatures import is_mask_name
from fastimg.store.boxes import boxes_in
from fastimg.store.nested import innermost, is_list, is_number, lengths, struct_of
from fastimg.store.roles import choose
from fastimg.system.units import listing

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
        elif self.field in (fields := fields_in(boxes[self.column])):
            boxes = {self.field: fields[self.field]}
        else:
            return boxes[self.column]
        return struct_of(fields | {self.name: as_boxes(boxes, self.box_format)})


@dataclass(frozen=True)
class _Marker:
    """Rewrites a batch of rows with its objects in the stored form. A class, so that it can be pickled."""

    place: _BoxLocation
    marked: Field
    dropped: tuple[str, ...]
    ids: dict[str, int] | None

    def __call__(self, rows: Rows) -> Rows:
        if self.place.column not in rows.columns:
            return rows
        objects = in_stored_form(self.place.values(rows), self.marked, rows, self.ids)
        columns = {name: values for name, values in rows.columns.items() if name not in self.dropped}
        return replace(rows, columns={**columns, self.marked.name: objects})


def with_boxes(source: Source, path: str, box_format: str, given_classes: tuple[str, ...] | None) -> Source:
    fields = {field.name: field for field in source.all_fields()}
    place = _locate_boxes(path, box_format, fields, source.name)
    source, probed = _probed(source, place)
    inner_fields, boxes = fields_in(probed), place.name
    if boxes not in inner_fields and (inner_fields or not is_list(probed.type)):
        raise ColumnError(
            f"column {place.column!r} of {source.name} has no field {boxes!r}; it holds {probed.type}"
        )
    if inner_fields and not _may_be_numbers(inner_fields[boxes].type):
        inner_path = boxes_in(path, kind := inner_fields[boxes].type)
        example = f", as in {inner_path!r}" if inner_path else ""
        raise UsageError(f"boxes= must name lists of four numbers{example}, and {path!r} holds {kind}")

    features = nested_features(fields[place.column].feature)
    classes_of = {name: class_names(feature) for name, feature in features.items()}
    classes_of |= {name: fields[name].classes for name in place.siblings}
    if earlier := fields[place.column].objects:
        classes_of[earlier.labels or ""] = fields[place.column].classes
    labels = _label_field(inner_fields, boxes, classes_of)
    spec = ObjectsSpec(_image_of(fields, source.name), boxes, box_format, labels)
    for name in (name for name in _KEYPOINT_NAMES if name in inner_fields and spec.keypoints is None):
        if shape := keypoint_shape(inner_fields[name], inner_fields[boxes]):
            spec = replace(spec, keypoints=name, keypoint_count=shape[0], has_visibility=shape[1] == 3)

    classes, ids = classes_of.get(labels or ""), None
    if labels is not None and pa.types.is_string(innermost(inner_fields[labels].type)[0]):
        classes = classes or given_classes or _classes_in(source, place, labels)
        ids = {class_key(name): number for number, name in enumerate(classes)}
    name, dropped = place.column, list[str]()
    if place.field is None:
        of_objects = {own for own in fields if fields[own].object_texts is not None} | {
            labels,
            spec.keypoints,
        }
        place = replace(place, siblings=tuple(own for own in place.siblings if own in of_objects))
        # The one label of an image with one box stays a column too, as a classifier wants it.
        dropped = [*place.columns, *(own for own in place.siblings if is_list(inner_fields[own].type))]
        name = place.column if OBJECTS in fields else OBJECTS
    marked = Field(name, classes=classes, feature=features or None, objects=spec)
    source = with_rows(source, _Marker(place, marked, tuple(dropped), ids))
    source = source.with_fields(
        lambda _, own: [
            marked if field.name == place.column else field for field in own if field.name not in dropped[1:]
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
    others = (own for own in fields.values() if own.name not in columns and not own.kind.startswith("image"))
    usual = (*LABEL_NAMES, *_KEYPOINT_NAMES)
    siblings = (
        own.name
        for own in others
        if own.classes or own.object_texts is not None or plain_name(own.name) in usual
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


def _probed(source: Source, place: _BoxLocation) -> tuple[Source, pa.Array]:
    """Reads up to the first rows with objects, whose fields can then be inspected.

    A source that can be read only once is returned as one that replays those parts.
    """
    splits = [
        name for name, own in source.splits.items() if place.column in (field.name for field in own.fields)
    ]
    parts = source.parts(splits if source.repeatable else list(source.splits))
    values, consumed = pa.array([], pa.list_(pa.null())), list[Part]()

    def probed_rows() -> Iterator[Rows]:
        for part in itertools.islice(parts, _MAX_PROBED_PIECES):
            consumed.append(part)
            yield from part.read() if part.split in splits else ()

    for values in map(place.values, probed_rows()):
        if _has_objects(values, place):
            break

    def replayed(_: Collection[str | None]) -> Iterator[Part]:
        while consumed:
            yield consumed.pop(0)
        yield from parts

    return source if source.repeatable else replace(source, parts=replayed), values


def _has_objects(values: pa.Array, place: _BoxLocation) -> bool:
    fields = fields_in(values)
    if (boxes := fields.get(place.name)) is None:
        return bool(fields)
    return not _may_be_numbers(boxes.type) or bool(lengths(boxes).any())


def _label_field(
    fields: dict[str, pa.Array], boxes: str, classes_of: dict[str, tuple[str, ...] | None]
) -> str | None:
    """Picks the labels among the fields with one value for each box: by name, then by having class names."""

    def fits(values: pa.Array) -> bool:
        inner, depth = innermost(values.type)
        is_label = is_number(inner) or pa.types.is_string(inner) or pa.types.is_null(inner)
        return is_label and (depth == 1 or (depth == 0 and bool((object_counts(fields[boxes]) <= 1).all())))

    rank = {name: LABEL_NAMES.index(plain_name(name)) for name in fields if plain_name(name) in LABEL_NAMES}
    names = [
        own for own in fields if own != boxes and (classes_of.get(own) or own in rank) and fits(fields[own])
    ]
    return min(
        names, key=lambda own: (own not in rank, not classes_of.get(own), rank.get(own, 0)), default=None
    )


def _classes_in(source: Source, place: _BoxLocation, labels: str) -> tuple[str, ...]:
    """Labels that are names are numbered in sorted order, which may take a pass over the source."""
    names = {
        text for field in source.all_fields() if field.name == labels for text in field.object_texts or ()
    }
    if not source.repeatable:
        raise SourceError(
            f"the labels in {source.name} are names, and it can be read only once. Give classes="
        )
    for rows in (
        rows for part in ([] if names else source.parts(list(source.splits))) for rows in part.read()
    ):
        if place.column in rows.columns and (values := fields_in(place.values(rows)).get(labels)) is not None:
            names.update(filter(None, (values.flatten() if is_list(values.type) else values).to_pylist()))
    return class_list(numbered({class_key(str(name)) for name in names} - {""})) or ()
