"""What the annotation readers share: their result type, error handling, and the merging of class lists."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from fastimg.errors import SourceError
from fastimg.format.columns import ObjectsSpec
from fastimg.options import Options
from fastimg.sources.files import reading
from fastimg.sources.rows import Field
from fastimg.sources.text import escape_surrogates, nfc
from fastimg.store.nested import children, fixed_lists, lengths, lists_of, starts_of, struct_of
from fastimg.system.units import counted, listing

OBJECTS = "objects"
BACKGROUND = "__background__"
IMAGE_INFO = "__stated__"
"""A temporary field of a row's objects that holds its `ImageInfo`. It is checked at decoding, and not stored."""
SKIP_ADVICE = 'To leave such rows out, use on_error="skip" (--on-error skip).'
_IMAGE_INFO_TYPE = pa.struct(
    [("where", pa.string()), ("height", pa.int64()), ("width", pa.int64()), ("problem", pa.string())]
)
MAX_CLASSES = 1 << 20
_MAX_SIDE = 1 << 31
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass
class ImageInfo:
    """What an annotation file says about one image, to be checked when the image is decoded."""

    where: str = ""
    """The file and the image's id in it."""
    height: int | None = None
    width: int | None = None
    problem: str | None = None
    """Why the row must be left out."""

    def set_size(self, height: object, width: object) -> None:
        """Labelling tools write 0, or nothing, for a size that they don't know."""
        sides = as_floats([height, width])
        if sides is not None and all(1 <= side < _MAX_SIDE for side in sides):
            self.height, self.width = map(round, sides)


@dataclass(eq=False)
class Annotations:
    """The result of an annotation reader, with a row for each image."""

    origin: str
    objects: pa.StructArray
    spec: ObjectsSpec
    names: dict[int, str]
    """The class names, by id."""
    names_origin: str = ""
    """The file that the class names came from, if it isn't `origin`."""
    values: dict[str, pa.Array] = field(default_factory=dict)
    """Columns about the images themselves."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class AnnotationProblems:
    """Collects faults in annotations. The first stops the conversion before it starts, unless `on_error="skip"`."""

    def __init__(self, options: Options) -> None:
        self._may_skip = options.on_error == "skip"
        self._first: str | None = None
        self._dropped: list[str] = []

    def add_for_row(self, row: ImageInfo, problem: str) -> None:
        """Records a fault that makes one image's row unusable."""
        row.problem, self._first = row.problem or problem, self._first or problem

    def add_orphan(self, problem: str) -> None:
        """Records an annotation that belongs to no image."""
        self._dropped.append(problem)

    def raise_or_warn(self, pieces: Iterable[Annotations]) -> list[str]:
        """Raises, or returns warnings if rows may be skipped. Always raises if no object at all could be read."""
        if self._first and not any(lengths(piece.objects.field(piece.spec.boxes)).any() for piece in pieces):
            raise SourceError(f"{self._first}. No object at all can be read, so its format may be another.")
        if (first := self._first or next(iter(self._dropped), None)) and not self._may_skip:
            raise SourceError(f"{first}. {SKIP_ADVICE}")
        dropped = counted(len(self._dropped), "annotation")
        return [f"left out {dropped} with no image. The first: {first}" for first in self._dropped[:1]]


def as_floats(values: object) -> list[float] | None:
    """A list of finite numbers, which may be written as text."""
    if not isinstance(values, list | tuple) or bool in map(type, values):
        return None
    try:
        floats = list(map(float, values))
    except (TypeError, ValueError, OverflowError):
        return None
    return floats if sum(map(abs, floats)) < _MAX_FLOAT32 else None  # false for NaN


def float_lists(values: Sequence[Sequence[float]], width: int) -> pa.Array:
    """Lists of `width` floats. Shorter ones are padded with zeros, which marks a keypoint as not labelled."""
    table = np.zeros((len(values), width), np.float32)
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    flat = (number for numbers in values for number in numbers)
    table[np.arange(width) < sizes[:, None]] = np.fromiter(flat, np.float32, sizes.sum())
    return fixed_lists(table)


def image_info_array(rows: Sequence[ImageInfo]) -> pa.Array:
    text = escape_surrogates
    items = [(text(row.where), row.height, row.width, row.problem and text(row.problem)) for row in rows]
    return pa.array(items, _IMAGE_INFO_TYPE)


def objects_array(
    fields: Mapping[str, pa.Array], counts: np.ndarray | Sequence[int], rows: Sequence[ImageInfo]
) -> pa.StructArray:
    """`fields` have an entry for each object, and `counts` says how many of those each row has."""
    lists = {name: lists_of(items, counts) for name, items in fields.items()}
    return struct_of({**lists, IMAGE_INFO: image_info_array(rows)})


def numbered(names: Iterable[str]) -> dict[int, str]:
    """Ids for labels that are only names. Detectors keep 0 for the background."""
    return dict(enumerate([BACKGROUND, *sorted(set(names) - {BACKGROUND})]))


def class_list(names: Mapping[int, str]) -> tuple[str, ...] | None:
    """The names indexed by id, so that labels keep their numbers. None if an id is negative or huge."""
    if not names or not 0 <= min(names) <= max(names) < MAX_CLASSES:
        return None
    return tuple(
        escape_surrogates(names.get(number, f"(unused {number})")) for number in range(max(names) + 1)
    )


def class_key(name: str) -> str:
    """Names with the same key are one class."""
    return nfc(name.strip())


def match_classes(pieces: Sequence[Annotations]) -> tuple[tuple[str, ...] | None, list[str]]:
    """Merges the class lists by name, and renumbers the pieces' labels in place. Returns the list and warnings."""
    names: dict[int, str] = {}
    warnings = []
    for piece in pieces:
        ids, moved = {class_key(name): number for number, name in reversed(names.items())}, dict[int, int]()
        for number, name in piece.names.items():
            if number not in names or class_key(names[number]) != class_key(name):
                free = max(*names, *piece.names) + 1 if number in names else number
                names.setdefault(new := ids.get(class_key(name), free), name)
                moved |= {number: new} if new != number else {}
        if moved and piece.spec.labels:
            fields, (old, new) = children(piece.objects), next(iter(moved.items()))
            labels = fields[piece.spec.labels]
            items = pa.array([moved.get(label, label) for label in labels.flatten().to_pylist()], pa.int64())
            piece.objects = struct_of(fields | {piece.spec.labels: lists_of(items, lengths(labels))})
            warnings.append(
                f"{pieces[0].names_origin or pieces[0].origin} and {piece.names_origin or piece.origin} number their "
                f"classes differently, so they were matched by name: the latter's {names[new]!r:.60} is {new}, and "
                f"not {old}. classes= (--classes) sets the numbers"
            )
    if names and not class_list(names):
        warnings.append(f"kept no class names, as their ids run from {min(names):,} to {max(names):,}")
    return class_list(names), warnings


def annotation_columns(
    rows: Sequence[tuple[Annotations, int]], classes: tuple[str, ...] | None, image: str
) -> list[tuple[Field, pa.Array]]:
    """Gathers the given rows of several `Annotations` into columns, with the objects first."""
    pieces = list(dict.fromkeys(piece for piece, _ in rows))
    origins = listing(dict.fromkeys(piece.origin for piece in pieces))
    if len({piece.spec for piece in pieces}) > 1:
        raise SourceError(f"{origins} differ in their format or their keypoints, so they can't share a split")
    starts = dict(zip(pieces, starts_of([len(piece.objects) for piece in pieces]).tolist(), strict=False))
    with reading(origins):
        tables = [pa.table({OBJECTS: piece.objects, **piece.values}) for piece in pieces]
        table = pa.concat_tables(tables, promote_options="permissive")
    table = table.take([starts[piece] + row for piece, row in rows])
    marked = Field(OBJECTS, classes=classes, objects=replace(pieces[0].spec, image=image))
    return [
        (column, table[column.name].combine_chunks())
        for column in (marked, *map(Field, table.column_names[1:]))
    ]
