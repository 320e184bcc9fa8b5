"""YOLO's text: a file for each image, with a line for each object, in fractions of the image's size."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import pyarrow as pa
import yaml

from fastimg.errors import SourceError
from fastimg.format.columns import MAX_KEYPOINTS, ObjectsSpec
from fastimg.sources.annotations.common import (
    MAX_CLASSES,
    AnnotationProblems,
    Annotations,
    ImageInfo,
    as_floats,
    float_lists,
    objects_array,
)
from fastimg.sources.file_types import extension
from fastimg.sources.files import reading
from fastimg.sources.text import NotText, text_of
from fastimg.system.units import listing

_SPEC = ObjectsSpec("image", box_format="relative_cxcywh")
_MAX_FRACTION = 2  # a box may reach over the edge, but beyond this its numbers are pixels
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_KEYS = {"names", "nc", "kpt_shape", "train"}
_NULLS = ("", "~", "null", "None")


@dataclass
class Settings:
    """What a `data.yaml` or a list of names says."""

    origin: str = ""
    names: dict[int, str] = field(default_factory=dict)
    count: int = 0
    """`nc`, the number of classes."""
    keypoints: tuple[int, int] | None = None
    """`kpt_shape`: the number of keypoints, and of numbers in each."""
    splits: dict[str, list[str]] = field(default_factory=dict)
    """For each split, its folders and list files."""
    yaml: str = ""
    """The YAML file that it is from, if any."""


def is_yaml(name: str) -> bool:
    return extension(name) in ("yaml", "yml")


def is_settings_file(name: str) -> bool:
    is_list = name.rpartition("/")[2].lower() in ("classes.txt", "_darknet.labels")
    return is_list or name.lower().endswith((".yaml", ".yml", ".names"))


def settings_in(content: bytes, origin: str, encoding: str | None) -> Settings | None:
    """None for a YAML file that is about something else, such as a model. Its `download` is never run."""
    with reading(origin, "a list of classes"):
        text = text_of(content, origin, encoding)
        if not is_yaml(origin):
            return Settings(origin, dict(enumerate(filter(None, map(str.strip, text.splitlines())))))
        document = yaml.load(text, yaml.BaseLoader)  # only text, so that a class called "no" stays one
        if not isinstance(document, dict) or "backbone" in document or not document.keys() & _KEYS:
            return None
        document = {key: value for key, value in document.items() if value not in _NULLS}
        settings = Settings(origin, count=int(float(document.get("nc", 0))), yaml=origin)
        if isinstance(names := document.get("names"), list | dict):
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            settings.names = {int(number): name for number, name in pairs}
        if not all(isinstance(name, str) for name in settings.names.values()):
            raise SourceError(f"{origin}: its names are not all text")
        if not 0 <= settings.count < MAX_CLASSES:
            raise SourceError(f"{origin}: its nc is {settings.count}, and not a number of classes")
        if "kpt_shape" in document:
            count, size = settings.keypoints = int(document["kpt_shape"][0]), int(document["kpt_shape"][1])
            if not 0 < count <= MAX_KEYPOINTS or size not in (2, 3):
                raise SourceError(f"{origin}: its kpt_shape is [{count}, {size}], not [points, 2 or 3]")
        for key in (key for key in _SPLIT_KEYS if isinstance(document.get(key), str | list)):
            entries = [document[key]] if isinstance(document[key], str) else document[key]
            paths = (posixpath.join(document.get("path", ""), entry.replace("\\", "/")) for entry in entries)
            settings.splits[key] = [posixpath.normpath(path.replace("\\", "/")) for path in paths]
        return settings


def combined(stated: list[Settings], *, has_names: bool) -> Settings:
    """Merges settings files, taking each setting from the first that has it.

    Classes with no names get Ultralytics' defaults, unless `has_names` says that the caller gave `classes=`.
    """
    named = max(
        stated,
        key=lambda settings: (bool(settings.names), bool(settings.count and not settings.names)),
        default=Settings(),
    )
    main = max(stated, key=lambda settings: (bool(settings.splits), bool(settings.yaml)), default=Settings())
    names = named.names or {number: f"class_{number}" for number in range(0 if has_names else named.count)}
    keypoints = next((settings.keypoints for settings in stated if settings.keypoints), None)
    return Settings(named.origin, names, named.count or main.count, keypoints, main.splits, main.yaml)


def looks_like_labels(content: bytes) -> bool:
    """Whether a text file looks like YOLO labels, going by its first line."""
    lines = [line.split() for line in content[:4096].decode("utf-8-sig", "replace").splitlines()]
    words = next(filter(None, lines), [])
    numbers = as_floats(words) or []
    return len(numbers) >= 5 and numbers[0].is_integer() and max(map(abs, numbers[1:5])) <= _MAX_FRACTION


def read(
    files: Iterable[tuple[str, bytes]],
    origin: str,
    settings: Settings,
    problems: AnnotationProblems,
    encoding: str | None,
) -> Annotations:
    """`files` has each image's file, as its name and its content."""
    rows, lines = [], list[list[list[float]]]()
    for name, content in files:
        rows.append(row := ImageInfo(name))
        lines.append([])
        try:
            lines[-1] = _lines(text_of(content, name, encoding), settings)
        except (NotText, UnicodeError) as error:
            problems.add_for_row(row, f"{name}: it can't be read as text ({error})")
        except ValueError as error:
            problems.add_for_row(row, f"{name}, {error}")
    objects, warnings = [line for file_lines in lines for line in file_lines], []
    shape = settings.keypoints or _keypoint_shape(objects)
    polygons = [line[1:] if len(line) > 6 and not shape else None for line in objects]
    for row, file_lines in zip(rows, lines, strict=True):
        if not shape and (odd := [line for line in file_lines if len(line) > 6 and len(line) % 2 == 0]):
            raise SourceError(
                f"{row.where} has a line that is neither a box nor a polygon. {_keypoint_advice(odd[0])}"
            )
    if settings.names and settings.count not in (0, len(settings.names)):
        warnings.append(
            f"{settings.yaml} has nc: {settings.count}; took the {len(settings.names)} names in {settings.origin}"
        )
    boxes = [_bounding_box(line[1:]) if len(line) > 6 and not shape else line[1:5] for line in objects]
    labels = pa.array([int(line[0]) for line in objects], pa.int64())
    fields = {"boxes": float_lists(boxes, 4), "labels": labels}
    spec = _SPEC
    if shape:
        fields["keypoints"] = float_lists([line[5:] for line in objects], shape[0] * shape[1])
        spec = replace(spec, keypoints="keypoints", keypoint_count=shape[0], has_visibility=shape[1] == 3)
    if any(polygons):
        arrow_type = pa.list_(pa.list_(pa.float32()))
        fields["segmentation"] = pa.array([[polygon] if polygon else [] for polygon in polygons], arrow_type)
        # Keypoints make every line as long as the others. Ultralytics takes a YAML file without them for polygons.
        if not settings.yaml and len(set(map(len, objects))) == 1:
            warnings.append(f"{origin}: long lines were read as polygons. {_keypoint_advice(objects[0])}")
    if any(len(line) == 6 for line in objects):
        fields["score"] = pa.array([line[5] if len(line) == 6 else None for line in objects], pa.float32())
    notes = [f"took the class names from {settings.origin}"] if settings.names else []
    array = objects_array(fields, list(map(len, lines)), rows)
    return Annotations(origin, array, spec, settings.names, settings.origin, notes=notes, warnings=warnings)


def _lines(text: str, settings: Settings) -> list[list[float]]:
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := line.split()):
            continue
        if (numbers := as_floats(words)) is None or len(numbers) < 5:
            raise ValueError(f"line {number}: {line!r:.80} is not a class and four numbers")
        label, names = numbers[0], settings.names
        if not (label.is_integer() and 0 <= label < 1 << 31) or (names and label not in names):
            known = f"one of the {len(settings.names):,} in {settings.origin}" if settings.names else "an id"
            raise ValueError(f"line {number}: its class {words[0]:.60} is not {known}")
        if max(map(abs, numbers[1:5])) > _MAX_FRACTION:
            raise ValueError(
                f"line {number}: its box {listing(numbers[1:5])} is not in fractions of the image"
            )
        if (shape := settings.keypoints) and len(numbers) not in (5, 5 + shape[0] * shape[1]):
            raise ValueError(
                f"line {number}: it has {len(numbers) - 5} numbers after its box, against kpt_shape {list(shape)}"
            )
        lines.append(numbers)
    return lines


def _keypoint_shape(objects: list[list[float]]) -> tuple[int, int] | None:
    """Guesses `kpt_shape`: all lines have one length, and every third number after the box is a visibility."""
    sizes = {len(line) - 5 for line in objects}
    if len(sizes) != 1 or not (size := sizes.pop()) or size % 3:
        return None
    return (size // 3, 3) if all(set(line[7::3]) <= {0, 1, 2} for line in objects) else None


def _keypoint_advice(line: list[float]) -> str:
    size = 3 if len(line) % 2 == 0 else 2
    return f"For keypoints, put a data.yaml beside the labels with kpt_shape: [{(len(line) - 5) // size}, {size}]"


def _bounding_box(polygon: list[float]) -> list[float]:
    left, right, top, bottom = (edge(polygon[axis::2]) for axis in (0, 1) for edge in (min, max))
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
