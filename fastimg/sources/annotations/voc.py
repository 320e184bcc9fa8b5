"""Pascal VOC's XML: a file for each image."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import pyarrow as pa

from fastimg.format.columns import ObjectsSpec
from fastimg.sources.annotations.common import (
    BACKGROUND,
    AnnotationProblems,
    Annotations,
    ImageInfo,
    as_floats,
    class_key,
    float_lists,
    numbered,
    objects_array,
)
from fastimg.sources.text import ENCODING_ADVICE

# The challenge's own classes, with the numbers that its masks and torchvision give them.
_CLASSES = numbered(
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "  # noqa: SIM905
    "pottedplant sheep sofa train tvmonitor".split()
)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = ("difficult", "truncated", "occluded")
_MAX_FIELDS = 64
_MAX_LEVELS = 8


def read(
    files: Iterable[tuple[str, bytes]], origin: str, problems: AnnotationProblems, encoding: str | None
) -> Annotations:
    """`files` has each image's file, as its name and its content."""
    rows, counts, boxes, names, extras = [], [], [], [], []
    for name, content in files:
        rows.append(row := ImageInfo(name))
        try:
            objects = _objects(_parse_xml(content, encoding), row)
        except ValueError as error:
            problems.add_for_row(row, f"{name}{error}")
            objects = []
        counts.append(len(objects))
        for box, label, extra in objects:
            boxes.append(box)
            names.append(label)
            extras.append(extra)
    classes = _CLASSES if set(names) - {BACKGROUND} <= set(_CLASSES.values()) else numbered(names)
    ids = {name: number for number, name in classes.items()}
    fields = {
        tag: _column([extra.get(tag) for extra in extras], tag)
        for tag in list(dict.fromkeys(tag for extra in extras for tag in extra))[:_MAX_FIELDS]
    }
    fields |= {"boxes": float_lists(boxes, 4), "labels": pa.array([ids[name] for name in names], pa.int64())}
    return Annotations(origin, objects_array(fields, counts, rows), ObjectsSpec("image"), classes)


def _parse_xml(content: bytes, encoding: str | None = None) -> Element:
    """Parses XML, and refuses entity declarations: an entity could stand for another file, or for gigabytes."""

    def refuse(name: str, *_: object) -> None:
        raise expat.ExpatError(f"it declares the entity {name!r}, and entities are never expanded")

    parser, builder = expat.ParserCreate(), TreeBuilder()
    parser.EntityDeclHandler = refuse
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(content.decode(encoding).lstrip("\ufeff \t\r\n") if encoding else content.lstrip(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        advice = "" if content.isascii() else f". If its encoding is the cause, {ENCODING_ADVICE}"
        raise ValueError(f": it can't be read as XML: {error}{advice}") from None
    return builder.close()


def _objects(root: Element, row: ImageInfo) -> list[tuple[list[float], str, dict[str, object]]]:
    if root.tag.lower() != "annotation":
        raise ValueError(f": it starts with <{root.tag:.60}>, and Pascal VOC's files with <annotation>")
    row.set_size(root.findtext("size/height"), root.findtext("size/width"))
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        texts = [element.findtext(f"bndbox/{corner}") for corner in _CORNERS]
        if (box := as_floats(texts)) is None:
            raise ValueError(f", object {number}: its bndbox is {texts!r:.80}, and not four numbers")
        if not (name := class_key(element.findtext("name", ""))):
            raise ValueError(f", object {number}: it has no name")
        extra = _children(element, _MAX_LEVELS)
        objects.append(
            (box, name, {tag: value for tag, value in extra.items() if tag not in ("name", "bndbox")})
        )
    return objects


def _children(element: Element, levels: int) -> dict[str, object]:
    """Text by tag. A tag with tags inside, such as a person's `part`, gives a list of those."""
    values: dict[str, object] = {}
    for child in element:
        if not len(child) or not levels:
            values[child.tag] = (child.text or "").strip()
        elif isinstance(earlier := values.setdefault(child.tag, []), list):
            earlier.append(_children(child, levels - 1))
    return values


def _column(values: list[object], tag: str) -> pa.Array:
    if tag in _FLAGS:
        values = [value or "0" for value in values]
    try:
        column = pa.array(values)
    except pa.ArrowException:
        return pa.array([None if value is None else str(value) for value in values])
    for arrow_type in (pa.int64(), pa.float64()) if pa.types.is_string(column.type) else ():
        try:
            return column.cast(arrow_type)
        except pa.ArrowInvalid:
            continue
    return column
