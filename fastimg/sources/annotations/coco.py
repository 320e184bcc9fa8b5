"""COCO's JSON: images, categories, and annotations that point to both by id."""

import json
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.format.columns import MAX_KEYPOINTS, ObjectsSpec
from fastimg.sources.annotations.common import (
    AnnotationProblems,
    Annotations,
    ImageInfo,
    as_floats,
    float_lists,
    objects_array,
)
from fastimg.sources.annotations.formats import unsupported_message
from fastimg.sources.files import reading
from fastimg.sources.huggingface.features import require_shallow
from fastimg.sources.text import escape_surrogates
from fastimg.store.nested import lists_of
from fastimg.system.units import listing

_JsonObject = Mapping[str, object]
_SPEC = ObjectsSpec("image", "bbox", "xywh", "category_id")
_SPECIAL_FIELDS = ("bbox", "category_id", "keypoints", "segmentation", "image_id")
_MAX_FIELDS = 64
_OTHER_KINDS = {"caption": "COCO captions", "segments_info": "COCO panoptic"}


def parse(content: bytes, origin: str, encoding: str | None) -> object:
    with reading(origin, "JSON"):
        text = content.decode(encoding).lstrip("\ufeff") if encoding else content
        return json.loads(text, object_hook=lambda entry: _compacted(_with_whole_ids(entry)))


def read(document: object, origin: str, problems: AnnotationProblems) -> tuple[list[str], Annotations]:
    """The images' file names, and their annotations. Rows are sorted by image id, as in torchvision."""
    images, entries, categories = (
        _entries(document, key, origin) for key in ("images", "annotations", "categories")
    )
    if not images:
        raise SourceError(f'{origin} is not a COCO file: it has no list of "images"')
    if entries and not any("bbox" in entry for entry in entries):
        kind = next((kind for key, kind in _OTHER_KINDS.items() if key in entries[0]), None)
        no_boxes = f"has no boxes: its annotations have only {listing(entries[0])}"
        raise SourceError(f"{origin} {unsupported_message(kind) if kind else no_boxes}")
    names = _class_names(categories, origin)
    images = sorted(_by_id(images, "image", origin).values(), key=_id_order)
    row_of = {str(image["id"]): row for row, image in enumerate(images)}
    rows = [ImageInfo(f"{origin}, image {image['id']!r:.60}") for image in images]
    for row, image in zip(rows, images, strict=True):
        row.set_size(image.get("height"), image.get("width"))

    by_image: list[list[_JsonObject]] = [[] for _ in images]
    ids = names or [entry.get("category_id") for entry in entries]
    labels = {str(label): label for label in ids if type(label) is int and abs(label) < 1 << 62}
    for index, entry in enumerate(entries):
        owner = row_of.get(str(entry.get("image_id")))
        if owner is not None and (fault := _fault(entry, labels)) is None:
            by_image[owner].append(entry)
            continue
        where = f"{origin}, annotation " + (f"{entry['id']!r:.60}" if "id" in entry else f"number {index}")
        if owner is None:
            image_id = entry.get("image_id")
            problems.add_orphan(f"{where}: its image_id {image_id!r:.60} is not among the images")
        else:
            problems.add_for_row(rows[owner], f"{where}: {fault}")

    ordered = [entry for image_entries in by_image for entry in image_entries]
    fields = {
        "bbox": float_lists([_floats(entry["bbox"]) for entry in ordered], 4),
        "category_id": pa.array([labels[str(entry["category_id"])] for entry in ordered], pa.int64()),
    }
    spec = _SPEC
    if width := max((len(_floats(entry.get("keypoints"))) for entry in ordered), default=0):
        fields["keypoints"] = float_lists([_floats(entry.get("keypoints")) for entry in ordered], width)
        spec = replace(spec, keypoints="keypoints", keypoint_count=width // 3, has_visibility=True)
    fields = _other_fields(ordered, _SPECIAL_FIELDS, origin) | _outlines(ordered) | fields
    if "iscrowd" in fields and pa.types.is_integer(fields["iscrowd"].type):
        fields["iscrowd"] = fields["iscrowd"].fill_null(0)
    values = {
        {"id": "image_id", "image": "image_value", "objects": "objects_value"}.get(name, name): column
        for name, column in _other_fields(images, ("image_id",), origin).items()
    }
    objects = objects_array(fields, list(map(len, by_image)), rows)
    files = [_file_name(image, row.where) for image, row in zip(images, rows, strict=True)]
    return files, Annotations(origin, objects, spec, names, values=values)


def _with_whole_ids(entry: dict[str, object]) -> dict[str, object]:
    """Turns ids such as 7.0, which pandas and detectors write, into integers. Beyond 2**53 a float may be rounded."""
    for key in ("id", "image_id", "category_id"):
        if isinstance(value := entry.get(key), float) and value.is_integer() and abs(value) < 2**53:
            entry[key] = int(value)
    return entry


def _compacted(entry: dict[str, object]) -> dict[str, object]:
    """Packs polygons, which are most of a file. They stay float64, as rounding would move the edges of masks."""
    if isinstance(polygons := entry.get("segmentation"), list) and array not in map(type, polygons):
        with suppress(TypeError, OverflowError):
            entry["segmentation"] = [array("d", polygon) for polygon in polygons]
    return entry


def _entries(document: object, key: str, origin: str) -> list[_JsonObject]:
    entries = (document.get(key) if isinstance(document, Mapping) else None) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise SourceError(f"{origin} is not a COCO file: its {key!r} is not a list of objects")
    return entries


def _by_id(entries: list[_JsonObject], what: str, origin: str) -> dict[str, _JsonObject]:
    """Ids are compared as text, since some tools write 7 in one place and "7" in another."""
    by_id: dict[str, _JsonObject] = {}
    for index, entry in enumerate(entries):
        if type(entry.get("id")) not in (int, str):
            cause = f"its id is {entry.get('id')!r:.60}, and not a whole number or a text"
            raise SourceError(f"{origin}, {what} number {index}: {cause}")
        if by_id.setdefault(str(entry["id"]), entry) != entry:
            raise SourceError(f"{origin}, {what} {entry['id']!r:.60}: another {what} has the same id")
    return by_id


def _id_order(image: _JsonObject) -> tuple[int, str]:
    return (image_id, "") if isinstance(image_id := image["id"], int) else (0, str(image_id))


def _class_names(categories: list[_JsonObject], origin: str) -> dict[int, str]:
    names = {}
    for text, category in _by_id(categories, "category", origin).items():
        if not (text.isascii() and text.removeprefix("-").isdecimal() and len(text) < 19):
            raise SourceError(f"{origin}, category {text!r:.60}: its id is not a whole number")
        names[int(text)] = text if category.get("name") is None else str(category["name"])
    return names


def _file_name(image: _JsonObject, where: str) -> str:
    """LVIS gives only a URL, which ends in the folder and the name."""
    name = image.get("file_name") or "/".join(str(image.get("coco_url", "")).split("/")[-2:])
    if not name:
        raise SourceError(f"{where}: it has no file_name")
    return str(name)


def _fault(entry: _JsonObject, labels: Mapping[str, int]) -> str | None:
    if len(as_floats(entry.get("bbox")) or ()) != 4:
        return f"its bbox is {entry.get('bbox')!r:.80}, and not four numbers"
    if str(entry.get("category_id")) not in labels:
        label = f"{entry.get('category_id')!r:.60}"
        return f"its category_id {label} is not among the categories, {listing(labels.values())}"
    points = as_floats(entry.get("keypoints") or [])
    if points is None or len(points) % 3 or len(points) > 3 * MAX_KEYPOINTS:
        return f"its keypoints are {entry['keypoints']!r:.80}, and not three numbers for each"
    return None


def _floats(checked: object) -> Sequence[float]:
    return checked if isinstance(checked, list | tuple) else ()


def _other_fields(
    entries: Sequence[_JsonObject], excluded: Sequence[str], origin: str
) -> dict[str, pa.Array]:
    """A column for each key of the entries. Values that share no Arrow type are kept as JSON text."""
    names = dict.fromkeys(name for entry in entries for name in entry if name not in excluded)
    if len(names) > _MAX_FIELDS:
        raise SourceError(f"{origin} has entries with {len(names):,} different fields: {listing(names)}")
    fields = {}
    for name in names:
        values = [entry.get(name) for entry in entries]
        try:
            column = pa.array(values)
        except (pa.ArrowException, TypeError, ValueError, OverflowError):
            column = None
        if column is None or "struct<>" in str(column.type):  # parquet has no empty struct
            column = pa.array([None if value is None else _as_json(value) for value in values], pa.string())
        require_shallow(column.type, f"{origin}, field {name!r}")
        fields[escape_surrogates(name)] = column
    return fields


def _outlines(entries: Sequence[_JsonObject]) -> dict[str, pa.Array]:
    """Polygons in `segmentation`. Anything else there, such as a crowd's run lengths, is JSON text in `rle`."""
    if not any(entry.get("segmentation") for entry in entries):
        return {}
    points, sizes, counts, rles = array("d"), list[int](), [], []
    for entry in entries:
        outline = _compacted({"segmentation": entry.get("segmentation") or []})["segmentation"]
        polygons = outline if isinstance(outline, list) else []
        if not all(isinstance(polygon, array) and len(polygon) % 2 == 0 for polygon in polygons):
            polygons = []
        for polygon in polygons:
            points += polygon
        sizes += map(len, polygons)
        counts.append(len(polygons))
        rles.append(_as_json(outline) if outline and not polygons else None)
    fields = {"segmentation": lists_of(lists_of(pa.array(np.frombuffer(points)), sizes), counts)}
    return fields | ({"rle": pa.array(rles, pa.string())} if any(rles) else {})


def _as_json(value: object) -> str:
    # pycocotools keeps compressed run lengths as bytes.
    return json.dumps(value, default=lambda item: item.decode() if isinstance(item, bytes) else item.tolist())
